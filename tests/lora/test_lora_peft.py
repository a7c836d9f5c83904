"""Models that real PEFT has wrapped, whole and under FSDP2, judged by PEFT's own logits."""

import json
import sys
import warnings
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests.support import adapters, models
from tests.support.adapters import ATTENTION, CONFIG, MLP, STACKS, WEIGHTS, assert_close, logits_of
from tests.support.dtensors import shard_model
from tests.support.loading import assert_same, blanks, load, refusal, stored
from tests.support.models import VOCAB
from tests.support.mounts import before_each_change, sequential_only
from tests.support.saving import pretrained, read_json, refused, save

TWO = {"num_hidden_layers": 2}
PLAIN = {"target_modules": ATTENTION + MLP, "r": 4, "lora_alpha": 6}
OTHER = {"target_modules": ["q_proj", "c_attn"], "r": 2, "modules_to_save": ["input_layernorm"]}


def tuned(checkpoint, **settings):
    model = adapters.wrap(pretrained(checkpoint.path), tuned=PLAIN | settings, other=OTHER)
    return adapters.randomize(model)


def load_and_save(checkpoint, settings, ranks, folder):
    model = adapters.wrap(models.blank(checkpoint.config), tuned=PLAIN | settings, other=OTHER)
    shard_model(model.base_model.model, {"fsdp": ranks})
    state = model.state_dict()
    load(state, folder / "peft" / "tuned", HFLoadPlanner(model=model, adapter="tuned"))
    factors = {name: t.to_local().clone() for name, t in state.items() if ".lora_" in name}
    load(state, checkpoint.path)
    assert_same({name: state[name].to_local() for name in factors}, factors)
    load(state, folder / "peft" / "tuned", HFLoadPlanner(model=model, adapter="tuned"))

    alone = HFSavePlanner(model=model, adapter="tuned")
    merging = HFSavePlanner(model=model, adapter="tuned", merge_adapter=True)
    save(state, folder / "adapter", alone)
    report = save(state, folder / "merged", merging, source=checkpoint.path)
    with sequential_only():
        save(state, folder / "staged", alone, memory_budget="8KiB")
    logits = logits_of(model)
    writer = dcp_hf.HFWriter(folder / "async", source=checkpoint.path)
    future = dcp.async_save({"model": state}, storage_writer=writer, planner=merging)
    for tensor in state.values():
        tensor.zero_()
    future.result()
    return logits, report


@pytest.mark.representative("dense")
@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        (
            "qwen2",
            {
                "target_modules": [*ATTENTION, *MLP, "embed_tokens"],
                "modules_to_save": ["lm_head"],
                "rank_pattern": {"o_proj": 2},
                "alpha_pattern": {"up_proj": 11},
                "use_rslora": True,
            },
            3,
        ),
        ("qwen3_moe", {"target_modules": [*ATTENTION, "gate"], "target_parameters": STACKS}, 3),
    ],
    ids=["dense", "stacked experts and the router"],
)
def test_fsdp2_loads_saves_and_merges_as_peft_does(saved, tmp_path, family, settings, ranks):
    checkpoint = saved(family, **TWO)
    model = tuned(checkpoint, **settings)
    model.save_pretrained(tmp_path / "peft")
    expected = logits_of(model)
    adapters.assert_far(expected, checkpoint.logits)

    results = worlds.run(ranks, load_and_save, checkpoint, settings, ranks, tmp_path)

    assert_close(results[0][0], expected)
    for way in ("adapter", "staged"):
        assert_close(adapters.peft_logits(checkpoint, tmp_path / way), expected)
        theirs = load_file(tmp_path / "peft" / "tuned" / WEIGHTS)
        assert_same(load_file(tmp_path / way / WEIGHTS), theirs)
    merged = model.merge_and_unload().state_dict()
    for way in ("merged", "async"):
        torch.testing.assert_close(pretrained(tmp_path / way).state_dict(), merged)
    assert all(report.bytes_staged for _, report in results[:2])


def saving(model, **options):
    return HFSavePlanner(model=model, adapter="tuned", **options)


def loading(model, **options):
    return HFLoadPlanner(model=model, adapter="tuned", **options)


def fresh(checkpoint, **settings):
    return adapters.wrap(pretrained(checkpoint.path), tuned=PLAIN | settings)


@pytest.fixture
def llama(saved):
    return saved("llama", **TWO)


def test_a_merge_into_bf16_rounds_once_and_is_reported(llama, tmp_path):
    model = tuned(llama).bfloat16()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    report = save(
        model.state_dict(), tmp_path, saving(model, merge_adapter=True), source=llama.path
    )

    layer = model.base_model.model.model.layers[1].mlp.up_proj
    w, a, b = (
        m.weight.double() for m in (layer.base_layer, layer.lora_A.tuned, layer.lora_B.tuned)
    )
    found = stored(tmp_path)["model.layers.1.mlp.up_proj.weight"]
    assert torch.equal(found, (w + 1.5 * b @ a).bfloat16())
    assert not torch.equal(found, w.bfloat16() + (1.5 * b @ a).bfloat16())
    assert report.inexact == sorted(name for name in llama.state if "_proj" in name)
    assert_same(model.state_dict(), before)


def test_a_merge_is_quantized_as_the_merged_model_would_be(llama, tmp_path):
    model, options = tuned(llama), {"source": llama.path, "quantize": "fp8-channel"}
    save(model.state_dict(), tmp_path / "ours", saving(model, merge_adapter=True), **options)
    save(model.merge_and_unload().state_dict(), tmp_path / "peft", **options)
    ours, theirs = (stored(tmp_path / way) for way in ("ours", "peft"))
    assert any(tensor.dtype == torch.float8_e4m3fn for tensor in ours.values())
    torch.testing.assert_close(*({n: t.float() for n, t in x.items()} for x in (ours, theirs)))


def test_layers_that_hold_their_weight_transposed_and_trained_biases(tmp_path):
    config = transformers.GPT2Config(vocab_size=VOCAB, n_embd=16, n_layer=1, n_head=2)
    models.randomize(transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path / "base")
    base = models.Saved(tmp_path / "base", config, {}, None)
    model = tuned(base, target_modules=["c_proj"], fan_in_fan_out=True, bias="lora_only")
    model.base_model.model.transformer.h[0].attn.c_proj.base_layer.bias.data += torch.arange(16)
    save(model.state_dict(), tmp_path / "adapter", saving(model))
    save(
        model.state_dict(), tmp_path / "merged", saving(model, merge_adapter=True), source=base.path
    )
    assert_close(adapters.peft_logits(base, tmp_path / "adapter"), logits_of(model))
    assert_close(logits_of(pretrained(tmp_path / "merged")), logits_of(model))


def test_a_tied_head_is_merged_only_if_it_may_be_untied(saved, tmp_path):
    checkpoint = saved("llama", tie_word_embeddings=True, **TWO)
    model = tuned(checkpoint, modules_to_save=["lm_head"])
    arguments = model.state_dict(), tmp_path, saving(model, merge_adapter=True)
    assert "tie_word_embeddings" in refused(*arguments, source=checkpoint.path)
    save(*arguments, source=checkpoint.path, config={"tie_word_embeddings": False})
    assert_close(logits_of(pretrained(tmp_path)), logits_of(model))


def test_a_scale_that_was_changed_on_the_model_is_the_one_saved(llama, tmp_path):
    model = tuned(llama)
    model.base_model.model.model.layers[0].mlp.down_proj.set_scale("tuned", 3.0)
    save(model.state_dict(), tmp_path, saving(model), dtype="float64")
    assert_close(adapters.peft_logits(llama, tmp_path), logits_of(model))
    assert {tensor.dtype for tensor in load_file(tmp_path / WEIGHTS).values()} == {torch.float64}


@pytest.mark.parametrize("stripped", [False, True], ids=["whole dict", "PEFT's own dict"])
def test_without_the_model_the_scaling_comes_from_the_given_config(llama, tmp_path, stripped):
    settings = {"alpha_pattern": {"v_proj": 1}, "modules_to_save": ["lm_head"]}
    model, planner = tuned(llama, **settings), HFSavePlanner(adapter="tuned")
    state = model.state_dict()
    if stripped:
        state = peft.get_peft_model_state_dict(model, adapter_name="tuned")
    assert "never guessed" in refused(state, tmp_path, planner)
    wrong = refused(state, tmp_path, saving(model), config={"lora_alpha": 7})
    assert "q_proj has rank 4 and the scaling 1.5" in wrong

    # The tensors decide which layers are adapted.
    config = peft.LoraConfig(**PLAIN | settings | {"target_modules": ["q_proj"]})
    save(state, tmp_path, planner, config=config, source=llama.path)
    assert_close(adapters.peft_logits(llama, tmp_path), logits_of(model))
    assert read_json(tmp_path / CONFIG)["base_model_name_or_path"] == str(llama.path)


def test_a_wrapped_model_is_not_saved_as_its_base_unasked(llama, tmp_path):
    state = tuned(llama).state_dict()
    assert "merge_adapter=True" in refused(state, tmp_path, source=llama.path)
    base = {name: tensor for name, tensor in state.items() if not adapters.is_adapters(name)}
    save(base, tmp_path / "base", source=llama.path)
    assert_same(stored(tmp_path / "base"), llama.state)

    assert 'layout="plain"' in refused(state, tmp_path / "as it is")
    save(state, tmp_path / "as it is", HFSavePlanner(layout="plain"))
    load(blank := blanks(state), tmp_path / "as it is")
    assert_same(blank, state)


def test_base_weights_reach_the_copies_and_keep_the_factors(llama):
    model = adapters.wrap(
        models.blank(llama.config), tuned=PLAIN | {"modules_to_save": ["lm_head"]}
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        report = load(model.state_dict(), llama.path)
    assert torch.equal(logits_of(model), llama.logits)
    assert (report.missing, report.unused) == ([], [])


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"lora_alpha": 8}, "q_proj: 2 (alpha 8, rank 4) in the model, 1.5 (alpha 6, rank 4) in"),
        ({"use_rslora": True}, "3 (alpha 6, rank 4, rsLoRA) in the model"),
        ({"r": 2, "lora_alpha": 3}, "q_proj.lora_A.weight has 4 rows, not 2"),
        ({"target_modules": ATTENTION}, "no rank uses"),
        ({"modules_to_save": ["lm_head"]}, "base_model.model.lm_head.weight"),
        ({"use_dora": True}, "with the use_dora of"),
    ],
    ids=["alpha", "rsLoRA", "rank", "fewer layers", "an absent copy", "DoRA"],
)
def test_a_model_that_is_wrapped_otherwise_is_refused_untouched(llama, tmp_path, settings, said):
    adapters.trained(llama, tmp_path, **PLAIN)
    model = fresh(llama, **settings)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert said in refusal(model.state_dict(), tmp_path, loading(model))
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"use_dora": True}, "with the use_dora of"),
        ({"lora_bias": True}, "lora_bias (a bias on B)"),
        ({"peft_type": "IA3"}, "only 'LORA'"),
        ({"init_lora_weights": "pissa"}, "changes the base weights"),
        ({"lora_alpha": "6"}, "must be a number"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"rank_pattern": {"a{99999999999}": 2}}, "not a regular expression"),
        ({"rank_pattern": {"(.*)*!": 2}}, "too long to match"),
        ({"alpha_pattern": {"(.|.)" * 40 + "!": 2}}, "too long to match"),
        ({"alpha_pattern": {".*" * 20 + "!": 2}}, "too long to match"),
    ],
)
def test_an_adapter_config_that_cannot_be_honored_is_refused(llama, tmp_path, fields, said):
    adapters.trained(llama, tmp_path, **PLAIN)
    (tmp_path / CONFIG).write_text(json.dumps(read_json(tmp_path / CONFIG) | fields))
    model = fresh(llama)
    assert said in refusal(model.state_dict(), tmp_path, loading(model))


def test_a_load_that_mixes_up_adapter_and_base_says_what_to_pass(llama, tmp_path):
    expected, model = adapters.trained(llama, tmp_path, **PLAIN), fresh(llama)
    state = model.state_dict()
    assert "adapter='tuned'" in refusal(state, tmp_path)
    assert "leave out adapter=" in refusal(state, llama.path, loading(model))
    assert "['tuned']" in refusal(state, tmp_path, HFLoadPlanner(model=model, adapter="default"))
    assert "model=model" in refusal(state, tmp_path, HFLoadPlanner(adapter="tuned"))
    own = peft.get_peft_model_state_dict(model, adapter_name="tuned")
    assert "adapter='tuned'" in refusal(own, tmp_path, HFLoadPlanner(model=model))
    load(state, tmp_path, loading(model))
    assert torch.equal(logits_of(model), expected)


def test_saves_that_could_not_be_right_are_refused(llama, tmp_path):
    model, out, source = tuned(llama), tmp_path / "out", {"source": llama.path}
    state, merging = model.state_dict(), saving(model, merge_adapter=True)
    assert "['other', 'tuned']" in refused(state, out, HFSavePlanner(model=model, adapter="typo"))
    assert "say which" in refused(state, out, HFSavePlanner(model=model, merge_adapter=True))
    assert "No rank's" in refused(llama.state, out, HFSavePlanner(merge_adapter=True), **source)
    blind = HFSavePlanner(adapter="tuned", merge_adapter=True)
    assert "model=model" in refused(state, out, blind, **source)
    assert "leave out quantize" in refused(state, out, saving(model), quantize="fp8")
    assert "folder of its own" in refused(state, llama.path, saving(model), overwrite=True)
    assert not out.exists()

    save(state, out, saving(model))
    assert "overwrite=True" in refused(state, out, saving(model))
    assert "add that adapter" in refused(state, out, merging, overwrite=True, **source)
    model.merge_adapter()
    assert "unmerge_adapter" in refused(state, tmp_path / "twice", merging, **source)
    other = fresh(llama, lora_bias=True)
    for planner in (saving(other), saving(other, merge_adapter=True)):
        assert "(lora_bias)" in refused(other.state_dict(), tmp_path / "bias", planner, **source)


@pytest.mark.parametrize("mount", [nullcontext, sequential_only])
@pytest.mark.parametrize("alpha", [6, 9], ids=["the same config", "another"])
def test_no_state_that_an_overwrite_passes_through_is_a_mix(llama, tmp_path, mount, alpha):
    def contents(folder):
        return tuple(
            p.read_bytes() if p.exists() else None for p in (folder / CONFIG, folder / WEIGHTS)
        )

    old, new, seen = tuned(llama), fresh(llama, lora_alpha=alpha), set()
    save(old.state_dict(), tmp_path, saving(old))
    before = contents(tmp_path)
    with mount(), before_each_change(lambda: seen.add(contents(tmp_path))):
        save(new.state_dict(), tmp_path, saving(new), overwrite=True)
    after = contents(tmp_path)

    assert after != before and {before, after} <= seen
    # Without a config, or with one that is still empty, no loader takes the weights.
    broken = seen - {before, after}
    assert not any(config for config, _ in broken)
    assert not broken or mount is sequential_only or alpha != 6
    assert {file.name for file in tmp_path.iterdir()} == {WEIGHTS, CONFIG}


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_an_adapter_is_saved_replaced_and_loaded_in_an_object_store(llama, place, tmp_path):
    old, new, blank = fresh(llama, lora_alpha=1), tuned(llama), fresh(llama)
    options = {"storage_options": place.options}
    for model in (old, new):
        save(model.state_dict(), place.url, saving(model), overwrite=True, **options)
    assert place.objects().keys() == {WEIGHTS, CONFIG}
    assert_close(adapters.peft_logits(llama, place.download(tmp_path)), logits_of(new))
    load(blank.state_dict(), place.url, loading(blank), **options)
    assert torch.equal(logits_of(blank), logits_of(new))


@pytest.mark.parametrize("with_model", [False, True])
def test_a_model_without_adapters_runs_only_the_check_for_them(llama, tmp_path, with_model):
    model, package, entered = pretrained(llama.path), Path(dcp_hf.__file__).parent / "lora", set()

    def record(frame, event, _):
        if event == "call" and (file := Path(frame.f_code.co_filename)).parent == package:
            entered.add(file.name)

    planners = (
        (HFLoadPlanner(model=model), HFSavePlanner(model=model)) if with_model else [None] * 2
    )
    writer, previous = dcp_hf.HFWriter(tmp_path, source=llama.path), sys.getprofile()
    sys.setprofile(record)
    try:
        load(model.state_dict(), llama.path, planners[0])
        dcp.save(model.state_dict(), storage_writer=writer, planner=planners[1])
    finally:
        sys.setprofile(previous)
    assert entered == {"wrappers.py"}
    assert_same(stored(tmp_path), llama.state)


def test_wrappers_that_only_rename_puts_on_are_taken_off(llama):
    state = blanks(llama.state)
    load(state, llama.path, HFLoadPlanner(rename=lambda name: f"base_model.model.{name}"))
    assert_same(state, llama.state)

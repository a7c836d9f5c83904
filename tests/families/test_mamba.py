"""The families with Mamba-2 layers, in megatron-core's own `HybridModel`, against transformers."""

import argparse
import copy
import math
import re
import warnings

import pytest
import torch
import transformers

import dcp_hf
from dcp_hf.cli import main
from harness import worlds
from tests.support import megatron_training, zoo
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.megatron_training import Job
from tests.support.models import TOKENS, VOCAB, pinned_megatron, randomize
from tests.support.saving import assert_stores, pretrained, read_json, save
from tests.support.training import ADAM

KINDS = {"M": "linear_attention", "*": "full_attention", "E": "moe", "-": "mlp"}
DECAY = "backbone.layers.0.mixer.A_log"
SHARDED = {"tp": 2, "pp": 2, "ep": 2, "etp": 1}


def layers(pattern):
    return {"layers_block_type": tuple(KINDS[symbol] for symbol in pattern)}


def built(path, *, folded=False, **parallel):
    from harness import cpu_mamba, cpu_megatron

    return cpu_mamba.build(path, cpu_megatron.Parallel(**parallel), folded=folded)


def assert_logits(results, expected):
    (*last,) = (logits for logits in results if logits is not None)
    assert last
    for logits in last:
        assert (logits[:, : expected.shape[1], :VOCAB] - expected).abs().max() < 1e-4


def load_and_save(path, folder, parallel):
    from harness import cpu_megatron

    chunks = built(path, **parallel)
    load(dcp_hf.megatron.state_dict(chunks), path)
    save(dcp_hf.megatron.state_dict(chunks), folder, source=path)
    return cpu_megatron.logits(chunks, TOKENS)


def stack_as_nemo_does(tensors):
    start = "llm.model.layers.2.mixer.experts."
    for module, stack in (("up_proj", "gate_and_up_projs"), ("down_proj", "down_projs")):
        names = (f"{start}{number}.{module}.weight" for number in range(8))
        tensors[start + stack] = torch.stack([tensors.pop(name).T for name in names])


@pytest.mark.long
@pytest.mark.parametrize("family", ["nemotron_h_omni", "nemo_speechlm"])
def test_a_multimodal_model_gives_its_language_model_and_keeps_its_towers(
    family, specimen, tmp_path
):
    checkpoint = specimen(family)
    edit = stack_as_nemo_does if family == "nemo_speechlm" else None
    path = rewrite(checkpoint.path, tmp_path / "in", edit)
    results = worlds.run(4, load_and_save, path, tmp_path / "out", SHARDED)
    assert_logits(results, zoo.logits_of(pretrained(path, zoo.model_class(family))))
    assert_stores(tmp_path / "out", stored(path))


@pytest.mark.long
@pytest.mark.newer_megatron
@pytest.mark.parametrize(
    "parallel",
    [{"tp": 4}, {"tp": 2, "pp": 2, "vpp": 2}, {"tp": 2, "dp": 2, "ep": 2, "etp": 2}, {"pp": 4}],
    ids=str,
)
def test_stages_may_be_uneven_and_the_config_in_its_published_spelling(
    parallel, specimen, tmp_path
):
    checkpoint = specimen("nemotron_h", **layers("MEM*E-M"), moe_latent_size=None)
    published = {"layers_block_type": None, "hybrid_override_pattern": "MEM*E-M"}
    path = rewrite(checkpoint.path, tmp_path / "in", time_step_limit=[0, math.inf], **published)
    results = worlds.run(4, load_and_save, path, tmp_path / "out", parallel)
    assert_logits(results, checkpoint.logits)
    assert_stores(tmp_path / "out", stored(path))


@pytest.mark.long
def test_a_model_without_mamba_layers_is_not_taken_for_pairs(specimen, tmp_path):
    checkpoint = specimen("nemotron_h", **layers("*E*-"))
    results = worlds.run(1, load_and_save, checkpoint.path, tmp_path, {})
    assert_logits(results, checkpoint.logits)


def decays_for_inference(path):
    (model,) = built(path)
    cache, state, found = (
        model.decoder.layers[0].mixer._inference_cache,
        dcp_hf.megatron.state_dict(model),
        [],
    )
    load(state, path)
    found.append(cache.A_neg_exp.clone())
    tensors = stored(path)
    resharder = dcp_hf.Resharder(send=tensors, receive=state, source=path)
    for _ in range(2):
        tensors[DECAY] += 1
        resharder.sync(send=tensors, receive=state)
        found.append(cache.A_neg_exp.clone())
    return found


@pytest.mark.newer_megatron
def test_a_load_and_a_sync_renew_what_the_mixer_keeps_for_inference(specimen):
    path = specimen("nemotron_h").path
    (found,) = worlds.run(1, decays_for_inference, path)
    torch.testing.assert_close(found, [-(stored(path)[DECAY] + n).exp() for n in range(3)])


def adapt(path, folder):
    from harness import cpu_lora, cpu_megatron

    chunks = built(path, tp=2)
    load(dcp_hf.megatron.state_dict(chunks), path)
    # The mixer asks its projection for this, and Megatron-Bridge's own wrapper has it.
    cpu_lora.BridgeLayer.weight = property(lambda layer: layer.to_wrap.weight)
    wrapped = cpu_lora.wrap_with_bridge(chunks, ["in_proj", "out_proj"], r=4, lora_alpha=6)
    for factor in cpu_lora.adapter_weights(wrapped).values():
        factor.detach().zero_()
    cpu_lora.randomize(wrapped)
    save(
        dcp_hf.megatron.state_dict(wrapped),
        folder,
        dcp_hf.HFSavePlanner(merge_adapter=True),
        source=path,
    )
    return cpu_megatron.logits(chunks, TOKENS)


@pytest.mark.long
def test_an_adapter_on_the_mixer_merges_into_the_rows_that_it_changed(specimen, tmp_path):
    checkpoint = specimen("nemotron_h")
    results = worlds.run(2, adapt, checkpoint.path, tmp_path)
    merged = zoo.logits_of(pretrained(tmp_path))
    assert_logits(results, merged)
    assert (merged - checkpoint.logits).abs().max() > 1e-2


def with_mtp(checkpoint, folder, pattern, depth):
    """Returns a copy with MTP layers, and the logits of the last that they are sure of.

    transformers has no such layers, so they are put together from its blocks here.
    """
    model = pretrained(checkpoint.path, attn_implementation="eager")
    config, body, width = copy.deepcopy(model.config), model.model, model.config.hidden_size
    config.layers_block_type = [KINDS[symbol] for symbol in pattern]
    causal = torch.full((TOKENS.shape[1],) * 2, -math.inf).triu(1)[None, None]
    tensors, hidden = {}, body(TOKENS, use_cache=False).last_hidden_state
    for step in range(depth):
        blocks = [type(body.layers[0])(config, index) for index in range(len(pattern))]
        first, last = blocks[0], blocks[-1]
        first.enorm, first.hnorm, last.final_layernorm = (
            torch.nn.RMSNorm(width, config.layer_norm_epsilon) for _ in range(3)
        )
        first.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        blocks = randomize(torch.nn.ModuleList(blocks), seed=step + 1)
        embedded = body.embeddings(TOKENS.roll(-step - 1, 1))
        hidden = first.eh_proj(torch.cat([first.enorm(embedded), first.hnorm(hidden)], -1))
        for index, (block, symbol) in enumerate(zip(blocks, pattern, strict=True)):
            hidden = block(hidden, attention_mask=causal if symbol == "*" else None)
            start = f"mtp.layers.{step * len(pattern) + index}."
            for name, tensor in block.state_dict().items():
                if stack := re.fullmatch(r"(mixer\.experts)\.(\w+)", name):
                    for number, each in enumerate(tensor):
                        tensors[f"{start}{stack[1]}.{number}.{stack[2]}.weight"] = each.clone()
                else:
                    tensors[start + name] = tensor
        hidden = last.final_layernorm(hidden)
    fields = {"num_nextn_predict_layers": depth, "mtp_layers_block_type": config.layers_block_type}
    path = rewrite(checkpoint.path, folder, lambda held: held.update(tensors), **fields)
    return path, model.lm_head(hidden)[:, :-depth].detach()


def predict(path, folder, depth):
    from harness import cpu_megatron

    (model,) = chunks = built(path, tp=2, config={"mtp_num_layers": depth})
    load(dcp_hf.megatron.state_dict(model), path)
    save(dcp_hf.megatron.state_dict(model), folder, config=read_json(path / "config.json"))
    outputs = []
    model.mtp.register_forward_hook(lambda _, __, hidden: outputs.append(hidden))
    cpu_megatron.logits(chunks, TOKENS, labels=TOKENS)
    return model.output_layer(outputs[0].chunk(depth + 1)[-1])[0].detach().transpose(0, 1)


@pytest.mark.newer_megatron
@pytest.mark.parametrize(("pattern", "depth"), [("*E", 1), ("M*-", 2)])
def test_mtp_layers_that_span_several_stored_layers(pattern, depth, specimen, tmp_path):
    path, expected = with_mtp(specimen("nemotron_h"), tmp_path / "in", pattern, depth)
    assert_logits(worlds.run(2, predict, path, tmp_path / "out", depth), expected)
    assert_stores(tmp_path / "out", stored(path))
    assert main(["plan", str(path), "--tp", "2", "--mtp-layers", str(depth), "--save"]) == 0


def through_torch_dist(path, folder, depth):
    from harness import cpu_megatron, cpu_training  # noqa: F401

    # isort: split
    from megatron.core import dist_checkpointing, parallel_state

    if pinned_megatron():
        (model,) = chunks = built(path, folded=True, **SHARDED)
    else:
        from harness import cpu_mamba, stock_hybrid  # noqa: F401

        parallel = cpu_megatron.Parallel(**SHARDED, config={"mtp_num_layers": depth or None})
        parallel.config["sequence_parallel"] = False
        (model,) = chunks = stock_hybrid.build(path, parallel)
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {"model": model.sharded_state_dict(metadata={"dp_cp_group": group})}
    loaded, unread, absent = dist_checkpointing.load(
        state, str(folder / "ours" / "release"), strict="return_all"
    )
    model.load_state_dict(loaded["model"])
    assert not absent
    assert all("._extra_state" in key for key in unread), unread
    state = {"model": model.sharded_state_dict(metadata={"dp_cp_group": group})}
    arguments = argparse.Namespace(apply_layernorm_1p=False, mtp_num_layers=depth, spec=None)
    dist_checkpointing.save(state | {"args": arguments}, str(folder / "theirs"))
    return None if depth else cpu_megatron.logits(chunks, TOKENS)


@pytest.mark.parametrize(
    ("family", "depth"),
    [
        ("nemotron_h", 0),
        pytest.param("nemotron_h", 2, marks=pytest.mark.newer_megatron),
        pytest.param("nemotron_h_omni", 0, marks=pytest.mark.long),
        pytest.param("nemo_speechlm", 0, marks=pytest.mark.long),
    ],
)
def test_megatron_loads_the_converted_checkpoint_and_its_own_converts_back(
    family, depth, specimen, tmp_path
):
    checkpoint = specimen(family)
    path = with_mtp(checkpoint, tmp_path / "in", "*E", depth)[0] if depth else checkpoint.path
    dcp_hf.convert(path, tmp_path / "ours", to="megatron")
    (tmp_path / "theirs").mkdir()

    results = worlds.run(4, through_torch_dist, path, tmp_path, depth)

    if not depth:
        assert_logits(results, checkpoint.logits)
    dcp_hf.convert(tmp_path / "theirs", tmp_path / "back", layout="megatron", source=path)
    assert_stores(tmp_path / "back", stored(path))


def misbuilt(path, folder):
    from harness import cpu_megatron

    older = "override" if pinned_megatron() else "layer"
    models = {
        # The tensors have the same shapes.
        "mamba_num_groups is 2": {"config": {"mamba_num_groups": 2, "mamba_state_dim": 10}},
        "gives RoPE": {"arguments": {"position_embedding_type": "rope"}},
        "activation_func is gelu": {"config": {"activation_func": torch.nn.functional.gelu}},
        "scaling_factor is 1,": {"config": {"moe_router_topk_scaling_factor": None}},
        "layers.0.mixer.q_proj": {"arguments": {f"hybrid_{older}_pattern": "*ME-"}},
    }
    configs = {
        "mixer.norm is 1e-05": {"layer_norm_epsilon": 1e-3},
        "time_step_limit": {"time_step_limit": [0.0, 0.5]},
        "'gelu', and not SiLU": {"mamba_hidden_act": "gelu"},
    }
    for words, parallel in models.items():
        chunks = built(path, **parallel)
        assert words in refusal(dcp_hf.megatron.state_dict(chunks), path)
    for number, (words, fields) in enumerate(configs.items()):
        other = rewrite(path, folder / str(number), **fields)
        chunks = built(other)
        assert words in refusal(dcp_hf.megatron.state_dict(chunks), other)
        with pytest.raises(dcp_hf.Error, match="Mamba mixer"):
            dcp_hf.megatron.config(other)
    return all(tensor.isnan().all() for tensor in cpu_megatron.weights(chunks).values())


def test_a_model_that_would_compute_something_else_is_refused(specimen, tmp_path):
    assert worlds.run(1, misbuilt, specimen("nemotron_h").path, tmp_path) == [True]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"layers_block_type": ["mamba", "rnn", "moe", "mlp"]}, "'rnn' in layers_block_type"),
        ({"layers_block_type": [["mamba"]]}, "in layers_block_type"),
        ({"layers_block_type": None, "hybrid_override_pattern": 4}, "hybrid_override_pattern"),
        ({"layers_block_type": None, "hybrid_override_pattern": "M" * 2001}, "limit of 2,000"),
        ({"time_step_limit": "0"}, "time_step_limit"),
    ],
)
def test_a_damaged_config_is_named(fields, words, specimen, tmp_path):
    path = rewrite(specimen("nemotron_h").path, tmp_path / "in", **fields)
    with pytest.raises(dcp_hf.Error, match=words):
        dcp_hf.megatron.config(path)


def train_and_resume(source, folder, first, second):
    warnings.simplefilter("ignore")
    jobs = (Job(each, distributed=True, builder="cpu_mamba") for each in (first, second))
    return [
        megatron_training.run(folder, source, megatron_training.build(source, job), 3, saves)[0]
        for job, saves in zip(jobs, ([1], []), strict=True)
    ]


@pytest.mark.long
@pytest.mark.parametrize(
    ("pattern", "first", "second"),
    [("M*M-", {"tp": 2}, {"pp": 2}), ("M*E-", {"ep": 2}, {"pp": 2, "ep": 2})],
)
def test_the_distributed_optimizer_resumes_at_other_sizes(
    pattern, first, second, specimen, tmp_path
):
    source, run = specimen("nemotron_h", **layers(pattern), vocab_size=128).path, tmp_path / "run"

    unbroken, resumed = worlds.run(4, train_and_resume, source, run, first, second)[0]

    assert resumed == pytest.approx(unbroken[1:], abs=1e-5)
    # After one step, Adam's first moment is a fixed share of the gradient.
    model, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(source),
        megatron_training.batch(1),
    )
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    for parameter in model.parameters():
        parameter.data = (1 - ADAM["betas"][0]) * parameter.grad
    model.save_pretrained(tmp_path / "expected")
    expected = {n: t for n, t in stored(tmp_path / "expected").items() if "score_corr" not in n}
    moments = stored(run / "step-1" / "training_state" / "exp_avg")
    torch.testing.assert_close(moments, expected, rtol=1e-3, atol=1e-6)

"""Megatron models that do not match their checkpoint, and the other ways to hold or load one."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.profiler import profile

import dcp_hf
from dcp_hf import HFLoadPlanner
from harness import worlds
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.megatron_models import build, error_from_logits, weights

TIED = {"tie_word_embeddings": True}
NORM = "model.layers.1.input_layernorm.weight"


def untouched(chunks):
    return all(tensor.isnan().all() for tensor in weights(chunks).values())


def refusals(checkpoint, path, parallel, options):
    """The error with no planner and with ours, under which no rank may have touched anything."""
    chunks = build(checkpoint, parallel, **options)
    raw = {str(index): chunk.sharded_state_dict() for index, chunk in enumerate(chunks)}
    with_planner = refusal(raw, path, HFLoadPlanner(model=chunks))
    assert untouched(chunks)
    return with_planner, refusal(dcp_hf.megatron.state_dict(chunks), path)


MISMATCHES = {
    "fewer layers": ("llama", {}, {"hf": {"num_hidden_layers": 2}}, "model.layers.2."),
    "more layers": ("llama", {}, {"hf": {"num_hidden_layers": 6}}, "model.layers.4."),
    "no biases": ("qwen2", {"add_qkv_bias": False}, {}, "self_attn.k_proj.bias"),
    "biases that are not stored": ("llama", {"add_qkv_bias": True}, {}, "self_attn.q_proj.bias"),
    "no QK norms": ("qwen3", {"qk_layernorm": False}, {}, "self_attn.k_norm.weight"),
    "QK norms that are not stored": ("llama", {"qk_layernorm": True}, {}, "q_layernorm.weight"),
    "no expert bias": (
        "deepseek_v3",
        {"moe_router_enable_expert_bias": False},
        {},
        "e_score_correction_bias",
    ),
    "tied against an untied file": ("llama", {}, {"tied": True}, "lm_head.weight"),
    "other heads of the same total size": (
        "qwen3",
        {"num_attention_heads": 16, "num_query_groups": 4, "kv_channels": 4},
        {},
        "num_attention_heads is 16, but config.json gives 8",
    ),
    "other latent sizes of the same total": (
        "deepseek_v3",
        {"qk_head_dim": 8, "v_head_dim": 6, "qk_pos_emb_head_dim": 2},
        {},
        "qk_head_dim is 8, but config.json gives 6",
    ),
    "fewer experts": ("qwen3_moe", {"num_moe_experts": 2}, {}, "num_moe_experts is 2"),
    "experts against a dense file": ("qwen3", {"num_moe_experts": 2}, {}, "num_moe_experts is 2"),
    "another width": ("llama", {"ffn_hidden_size": 64}, {}, "is (128, 32) in the model"),
}


@pytest.mark.representative("fewer layers")
@pytest.mark.parametrize(
    ("family", "config", "options", "named"), MISMATCHES.values(), ids=MISMATCHES
)
def test_a_model_that_differs_from_the_checkpoint_fails_on_every_rank(
    saved, family, config, options, named
):
    checkpoint, parallel = saved(family), {"pp": 2, "config": config}
    for messages in worlds.run(2, refusals, checkpoint, checkpoint.path, parallel, options):
        assert all(named in message for message in messages), messages


def refusal_without_collectives(checkpoint, config, options):
    chunks = build(checkpoint, {"tp": 2, "config": config}, **options)
    return refusal(dcp_hf.megatron.state_dict(chunks), checkpoint.path, no_dist=True)


@pytest.mark.parametrize("case", ["fewer layers", "no biases", "tied against an untied file"])
def test_one_rank_alone_still_sees_what_no_rank_can_be_using(saved, case):
    family, config, options, named = MISMATCHES[case]
    for message in worlds.run(2, refusal_without_collectives, saved(family), config, options):
        assert named in message


def load_two_models(checkpoint):
    whole, other, biasless = (
        dcp_hf.megatron.state_dict(build(checkpoint, {"config": {"add_qkv_bias": bias}}))
        for bias in (True, True, False)
    )
    report = load({"actor": whole, "reference": other}, checkpoint.path)
    nameless = refusal(whole, checkpoint.path, HFLoadPlanner(rename={}.get, allow_unused="*"))
    return report, nameless, refusal({"actor": whole, "reference": biasless}, checkpoint.path)


def test_nothing_hides_that_a_model_goes_without_its_weights(saved):
    checkpoint = saved("qwen2")
    ((report, nameless, biasless),) = worlds.run(1, load_two_models, checkpoint)
    assert report.bytes_needed == 2 * sum(tensor.nbytes for tensor in checkpoint.state.values())
    assert "rename gave None" in nameless
    assert "q_proj.bias" in biasless


def drop(name):
    return lambda tensors: tensors.pop(name)


def store(name, make):
    return lambda tensors: tensors.update({name: make(tensors)})


DAMAGE = {
    "a tensor of the last stage gone": (drop("model.norm.weight"), {}, "model.norm.weight"),
    "an untied head gone": (drop("lm_head.weight"), {}, "lm_head.weight"),
    "a config that contradicts the files": (None, {"vocab_size": 120}, "is (101, 32), not (120"),
    "a family with no rules": (None, {"model_type": "gpt2"}, "'gpt2'"),
    "a size typed as text": (None, {"hidden_size": "32"}, "hidden_size to '32'"),
    "a size left out": (None, {"intermediate_size": None}, "does not set intermediate_size"),
    "FP8": (store(NORM, lambda t: t[NORM].to(torch.float8_e4m3fn)), {}, f"{NORM} is float8"),
}


@pytest.mark.parametrize(("edit", "config", "named"), DAMAGE.values(), ids=DAMAGE)
def test_a_checkpoint_that_cannot_fill_the_model_fails_on_every_rank(
    saved, tmp_path, edit, config, named
):
    checkpoint = saved("llama")
    path = rewrite(checkpoint.path, tmp_path, edit, **config)
    for messages in worlds.run(2, refusals, checkpoint, path, {"pp": 2}, {}):
        assert all(named in message for message in messages), messages


def load_and_compare(checkpoint, path, parallel, options):
    chunks = build(checkpoint, parallel, **options)
    report = load({"model": dcp_hf.megatron.state_dict(chunks)}, path)
    return error_from_logits(chunks, checkpoint), report.unused


def without_prefix(tensors):
    tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)})


EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    ("edit", "options"),
    [
        (None, {"tied": False}),
        (store("lm_head.weight", lambda tensors: tensors[EMBEDDING].clone()), {}),
        (store("lm_head.weight", lambda tensors: tensors.pop(EMBEDDING)), {}),
        (without_prefix, {}),
    ],
    ids=["into an untied model", "head stored too", "only the head stored", "base model's names"],
)
def test_a_tied_checkpoint_loads_however_it_was_stored(saved, tmp_path, edit, options):
    checkpoint = saved("llama", **TIED)
    path = rewrite(checkpoint.path, tmp_path, edit)
    for error, unused in worlds.run(2, load_and_compare, checkpoint, path, {"pp": 2}, options):
        assert error < 1e-4
        assert unused == []


def test_a_stored_head_that_is_not_the_embedding_is_never_dropped(saved, tmp_path):
    checkpoint = saved("llama", **TIED)
    tuned = checkpoint.state[EMBEDDING].clone()
    tuned[90, 3] += 1e-3
    path = rewrite(checkpoint.path, tmp_path, store("lm_head.weight", lambda _: tuned))
    for messages in worlds.run(4, refusals, checkpoint, path, {"pp": 2, "tp": 2}, {}):
        assert all("ties weights that differ" in message for message in messages)


def add_mtp_layer(tensors):
    last = {name: tensor for name, tensor in tensors.items() if ".layers.3." in name}
    tensors.update({name.replace(".3.", ".4.", 1): t.clone() for name, t in last.items()})
    tensors["model.layers.4.eh_proj.weight"] = torch.ones(32, 64)
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(2)


def test_mtp_layers_may_go_unused_but_are_never_taken_for_ordinary_ones(saved, tmp_path):
    checkpoint = saved("deepseek_v3")
    path = rewrite(checkpoint.path, tmp_path, add_mtp_layer, num_nextn_predict_layers=1)

    ((error, unused),) = worlds.run(1, load_and_compare, checkpoint, path, {}, {})
    assert error < 1e-4
    assert set(unused) == stored(path).keys() - stored(checkpoint.path).keys()

    (messages,) = worlds.run(1, refusals, checkpoint, path, {}, {"hf": {"num_hidden_layers": 5}})
    assert all("has a layer 4, but config.json gives 4 layers" in each for each in messages)


def misuse(checkpoint):
    chunks = build(checkpoint, {"pp": 2, "vpp": 2})
    path, lenient = checkpoint.path, dcp.DefaultLoadPlanner(allow_partial_load=True)
    messages = [
        refusal(state, path, planner)
        for planner in (None, lenient)
        for state in (chunks[0].sharded_state_dict(), chunks[0].state_dict())
    ]
    messages.append(refusal(chunks[0].state_dict(), path, HFLoadPlanner()))
    forgotten = refusal(dcp_hf.megatron.state_dict(chunks[0]), path)
    assert untouched(chunks)
    with pytest.raises(dcp_hf.Error, match="hold no data"):
        next(iter(dcp_hf.megatron.state_dict(chunks).values())).clone()
    chunks[0].config.moe_single_grouped_weight = True
    with pytest.raises(dcp_hf.Error, match="moe_single_grouped_weight"):
        dcp_hf.megatron.state_dict(chunks)
    return messages, forgotten


def test_a_dict_that_cannot_be_placed_never_seems_to_load(saved):
    for messages, forgotten in worlds.run(2, misuse, saved("llama")):
        for message in messages:
            assert "dcp_hf.megatron.state_dict(model)" in message
            assert "HFLoadPlanner(model=model)" in message
        assert "every virtual-pipeline chunk" in forgotten


def load_watching_collectives(checkpoint):
    chunks = build(checkpoint, {"tp": 2, "dp": 2, "ep": 2, "etp": 2})

    def collectives(**options):
        with profile() as recorded:
            report = load(dcp_hf.megatron.state_dict(chunks), checkpoint.path, **options)
        return report, [e.name for e in recorded.events() if e.name.startswith(("c10d", "gloo"))]

    report, alone = collectives(no_dist=True)
    error = error_from_logits(chunks, checkpoint)
    _, ours = collectives()
    with profile() as recorded:
        dist.gather_object(0, [0] * 4 if dist.get_rank() == 0 else None)
        dist.scatter_object_list([0], [0] * 4)
        dist.all_gather_object([0] * 4, 0)
    dcps_own = [e.name for e in recorded.events() if e.name.startswith(("c10d", "gloo"))]
    return error, report.unused, alone, sorted(ours), sorted(dcps_own)


def test_a_sharded_load_adds_no_collective_and_with_no_dist_calls_none(saved):
    results = worlds.run(4, load_watching_collectives, saved("deepseek_v3"))
    for error, unused, alone, ours, dcps_own in results:
        assert error < 1e-4
        assert (unused, alone) == (None, [])
        assert ours == dcps_own != []


def load_from_meta(checkpoint):
    chunks = build(checkpoint, {"tp": 2}, device="meta")
    state = dcp_hf.megatron.state_dict(chunks)
    message = refusal(state, checkpoint.path)
    chunks[0].to_empty(device="cpu")
    load(state, checkpoint.path)
    reference = build(checkpoint, {"tp": 2})
    load(dcp_hf.megatron.state_dict(reference), checkpoint.path)
    torch.testing.assert_close(weights(chunks), weights(reference), rtol=0, atol=0)
    return message, error_from_logits(reference, checkpoint)


def test_a_dict_made_on_the_meta_device_finds_the_tensors_that_to_empty_makes(saved):
    for message, error in worlds.run(2, load_from_meta, saved("deepseek_v3")):
        assert "to_empty" in message
        assert error < 1e-4


def load_wrapped(checkpoint):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.transformer.module import Float16Module

    (model,) = build(checkpoint, {"dp": 2})
    early = dcp_hf.megatron.state_dict(model)
    model.config.bf16 = True
    half = Float16Module(model.config, model)
    # The distributed optimizer moves every parameter's data into one buffer.
    settings = DistributedDataParallelConfig(use_distributed_optimizer=True)
    with mock.patch("torch.cuda.current_stream"), mock.patch("torch.cuda.Stream"):
        wrapped = DistributedDataParallel(model.config, settings, half)
    results = []
    for state in (dcp_hf.megatron.state_dict(wrapped), early):
        for tensor in weights([model]).values():
            tensor.fill_(torch.nan)
        router = model.decoder.layers[1].mlp.router
        router.expert_bias = router.expert_bias.bfloat16()  # As a cast of the model leaves it.
        report = load(state, checkpoint.path)
        layer = model.decoder.layers[1]
        values = (layer.input_layernorm.weight, layer.mlp.router.expert_bias)
        results.append(([value.detach().clone() for value in values], report.inexact))
    return results


def test_wrapped_bf16_models_load_and_the_expert_bias_stays_fp32(saved):
    checkpoint = saved("deepseek_v3")
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    for results in worlds.run(2, load_wrapped, checkpoint):
        for (norm, expert_bias), inexact in results:
            assert torch.equal(norm, checkpoint.state[NORM].bfloat16())
            assert torch.equal(expert_bias, checkpoint.state[bias])
            assert NORM in inexact
            assert bias not in inexact


def load_zero_centred(checkpoint):
    (model,) = build(checkpoint, {"config": {"layernorm_zero_centered_gamma": True}})
    report = load(model.sharded_state_dict(), checkpoint.path, HFLoadPlanner(model=model))
    return error_from_logits([model], checkpoint), report.inexact


def test_zero_centred_norms_are_loaded_less_one(saved):
    checkpoint = saved("qwen3")
    ((error, inexact),) = worlds.run(1, load_zero_centred, checkpoint)
    assert error < 1e-4
    assert inexact == sorted(name for name in checkpoint.state if "norm" in name)


def without_tower(name):
    return name.removeprefix("language_model.")


def load_with_options(checkpoint):
    (model,) = build(checkpoint, {"tp": 2}, hf={"num_hidden_layers": 2})
    model.value_head = torch.nn.Linear(32, 1)
    initial = model.value_head.weight.detach().clone()
    state = model.sharded_state_dict(prefix="language_model.")
    planner = HFLoadPlanner(
        model=model,
        rename=without_tower,
        allow_missing=["value_head.*"],
        allow_unused=["model.layers.[23].*"],
    )
    report = load(state, checkpoint.path, planner)
    assert torch.equal(model.value_head.weight, initial)
    return report, model.decoder.layers[1].input_layernorm.weight.detach()


def test_the_planners_options_admit_a_renamed_shortened_model_with_a_new_head(saved):
    checkpoint = saved("llama")
    for report, norm in worlds.run(2, load_with_options, checkpoint):
        assert torch.equal(norm, checkpoint.state[NORM])
        assert report.missing == ["value_head.bias", "value_head.weight"]
        assert {name.split(".")[2] for name in report.unused} == {"2", "3"}


@contextlib.contextmanager
def handing_out(model, edit):
    """Makes the model's sharded_state_dict pass through `edit`, as a custom module's might."""
    real = model.sharded_state_dict

    def edited(**options):
        state = real(**options)
        edit(state)
        return state

    with mock.patch.object(model, "sharded_state_dict", edited):
        yield


def load_from_odd_modules(checkpoint):
    (model,) = build(checkpoint)
    proj, fc1 = (
        f"decoder.layers.0.{n}.weight" for n in ("self_attention.linear_proj", "mlp.linear_fc1")
    )

    def copied(state):
        state[proj] = replace(state[proj], data=state[proj].data.clone())

    with handing_out(model, copied):
        with pytest.raises(dcp_hf.Error, match="would be lost"):
            dcp_hf.megatron.state_dict(model)
        assert "would be lost" in refusal(
            model.sharded_state_dict(), checkpoint.path, HFLoadPlanner(model=model)
        )

    def halved(state):
        build_both = state[fc1].build_fn
        state[fc1] = replace(state[fc1], build_fn=lambda *arguments: build_both(*arguments)[:1])

    with handing_out(model, halved):
        assert "exactly once" in refusal(dcp_hf.megatron.state_dict(model), checkpoint.path)

    def in_views(state):
        state["first"], state["second"] = state.pop(fc1).build()

    with handing_out(model, in_views):
        load(dcp_hf.megatron.state_dict(model), checkpoint.path)
    return error_from_logits([model], checkpoint)


def test_views_of_a_parameter_load_while_copies_and_gaps_are_refused(saved):
    assert worlds.run(1, load_from_odd_modules, saved("llama"))[0] < 1e-4


def test_a_megatron_model_needs_the_config(saved, tmp_path):
    checkpoint = saved("llama")
    (rewrite(checkpoint.path, tmp_path) / "config.json").unlink()
    (messages,) = worlds.run(1, refusals, checkpoint, tmp_path, {}, {})
    assert all("needs the checkpoint's config.json" in message for message in messages)

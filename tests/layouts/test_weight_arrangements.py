"""Weights that files, or Megatron's implementations, arrange in more than one way."""

from functools import partial
from unittest import mock

import pytest
import torch
import transformers

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests.support import fp8, zoo
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.megatron_models import as_bridge
from tests.support.models import TOKENS, VOCAB
from tests.support.saving import assert_stores, pretrained, refused, save

FIELD = "dsa_indexer_rope_interleaved"


def build(path, edit=None, fields=None, **parallel):
    from harness import cpu_megatron

    parallel = cpu_megatron.Parallel(**parallel, config=fields or {})
    return cpu_megatron.build(path, parallel, vocab=128, edit=edit)[0]


def run(model):
    from harness import cpu_megatron

    return cpu_megatron.logits([model], TOKENS)[..., :VOCAB]


def round_trip(path, folder, options, attributes=None, source=None):
    model = build(path, **options)
    vars(model.config).update(attributes or {})
    report = load(dcp_hf.megatron.state_dict(model), path)
    save(dcp_hf.megatron.state_dict(model), folder, source=path, **source or {})
    return run(model), report.inexact


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5_text"])
@pytest.mark.parametrize("delta_net", ["ByKeyHead", "SplitByKeyHead", "transformers"])
def test_delta_net_fused_or_split_and_gates_by_head(specimen, tmp_path, family, delta_net):
    checkpoint = specimen(family)
    if delta_net == "transformers":
        model = pretrained(checkpoint.path)
        delta_net = type(model.model.layers[0].linear_attn)
    options = {"tp": 2, "edit": partial(as_bridge, delta_net, checkpoint.config)}
    for logits, inexact in worlds.run(2, round_trip, checkpoint.path, tmp_path, options):
        assert (logits - checkpoint.logits).abs().max() < 1e-4
        assert len(inexact) == (2 if isinstance(delta_net, str) else 0)
    original = stored(checkpoint.path)
    assert_stores(tmp_path, original | {name: original[name] - 1 + 1 for name in inexact})


def with_leading_indexer(layer):
    from harness import hybrids

    if not hybrids.STOCK_LEADS:
        indexer = layer.self_attention.submodules.core_attention.submodules.indexer
        indexer.module = hybrids.LeadingIndexer


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.parametrize("adjacent", [False, True])
def test_an_indexer_whose_rotary_rows_lead(specimen, tmp_path, family, adjacent):
    checkpoint, attributes = specimen(family), {FIELD: adjacent}
    options = {"edit": with_leading_indexer}
    ((logits, _),) = worlds.run(1, round_trip, checkpoint.path, tmp_path, options, attributes)
    assert (logits - checkpoint.logits).abs().max() < 1e-4
    assert_stores(tmp_path, stored(checkpoint.path))


def misled(path):
    model = build(path)
    settings = vars(model.config)
    with mock.patch.dict(settings, {FIELD: not settings.get(FIELD, True)}):
        load(dcp_hf.megatron.state_dict(model), path)
    return run(model)


def test_another_order_of_the_indexers_rows_would_show_in_the_logits(specimen):
    checkpoint = specimen("deepseek_v32")
    assert (worlds.run(1, misled, checkpoint.path)[0] - checkpoint.logits).abs().max() > 0.1


def test_centred_files_fill_plain_norms_and_say_so(specimen, tmp_path):
    checkpoint = specimen("gemma3_text")
    options = {"tp": 2, "fields": {"layernorm_zero_centered_gamma": False}}
    for logits, inexact in worlds.run(2, round_trip, checkpoint.path, tmp_path, options):
        assert (logits - checkpoint.logits).abs().max() < 1e-4
        assert inexact == sorted(name for name in stored(checkpoint.path) if "norm" in name)


def without_the_model(path, folder):
    model = build(path)
    load(model.sharded_state_dict(), path, HFLoadPlanner(model=model))
    state = model.sharded_state_dict()
    messages = (
        refusal(state, path, HFLoadPlanner()),
        refused(state, folder, HFSavePlanner(), source=path),
    )
    return run(model), messages


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next", "deepseek_v32"])
def test_what_a_raw_dict_cannot_tell_is_never_guessed(specimen, tmp_path, family):
    checkpoint = specimen(family)
    ((logits, messages),) = worlds.run(1, without_the_model, checkpoint.path, tmp_path)
    assert (logits - checkpoint.logits).abs().max() < 1e-4
    assert all("model=model" in message for message in messages)


class OwnNorm(torch.nn.RMSNorm):
    pass


def with_own_norm_and_rule(path):
    model = build(path, fields={"layernorm_zero_centered_gamma": False})
    norm = model.decoder.final_layernorm = OwnNorm(32, 1e-6)
    message = refusal(dcp_hf.megatron.state_dict(model), path)
    norm.zero_centered_gamma = False
    roles = {"decoder.final_layernorm.weight": "final_norm", "output_layer.weight": "head"}
    planner = HFLoadPlanner(layout=lambda name, c: c.tensor(roles[name]) if name in roles else None)
    load(dcp_hf.megatron.state_dict(model), path, planner)
    return message, run(model)


def test_a_norm_of_the_callers_own_must_say_how_it_computes(specimen):
    checkpoint = specimen("gemma3_text")
    ((message, logits),) = worlds.run(1, with_own_norm_and_rule, checkpoint.path)
    assert "zero_centered_gamma" in message
    assert (logits - checkpoint.logits).abs().max() < 1e-4


def refusal_of(path, fields):
    model = build(path, fields=fields)
    if "linear_num_key_heads" in fields:
        model.config.experimental_attention_variant = "gdn"  # As from megatron-core 0.21.
    return refusal(dcp_hf.megatron.state_dict(model), path)


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("glm4", {"rotary_interleaved": False}, "rotary_interleaved is False"),
        ("phi3", {"rotary_interleaved": True}, "rotary_interleaved is True"),
        (
            "qwen3_next",
            {"linear_num_key_heads": 4, "linear_key_head_dim": 3},
            "linear_num_key_heads",
        ),
        ("qwen3_next", {"attention_output_gate": False}, "linear_qkv"),
        ("qwen3_next", {"mtp_num_layers": 2}, "one MTP projection"),
        ("gpt_oss", {"softmax_type": "vanilla"}, "sinks"),
        ("qwen2_moe", {"moe_shared_expert_gate": False}, "shared_expert_gate"),
    ],
)
def test_a_model_that_would_compute_otherwise_is_refused(specimen, family, fields, named):
    assert named in worlds.run(1, refusal_of, specimen(family).path, fields)[0]


def each_expert(tensors):
    for name in [name for name in tensors if name.endswith(".gate_up_proj")]:
        module, stack = name.removesuffix("gate_up_proj"), tensors.pop(name)
        turn = (lambda t: t.mT) if "feed_forward" in name else (lambda t: t)
        for index, down in enumerate(turn(tensors.pop(module + "down_proj"))):
            parts = zip(("gate", "up", "down"), (*turn(stack)[index].chunk(2), down), strict=True)
            tensors |= {
                f"{module}{index}.{n}_proj.weight": t.contiguous().clone() for n, t in parts
            }


def turned(tensors):
    tensors |= {name: t.mT.contiguous() for name, t in tensors.items() if ".experts." in name}


def square(size):
    return {
        "text_config": zoo.ZOO["qwen3_vl_moe"].settings["text_config"]
        | {"moe_intermediate_size": size}
    }


@pytest.mark.parametrize(
    ("family", "settings", "edit"),
    [
        ("llama4_text", {}, each_expert),
        ("qwen3_5_moe", {}, each_expert),
        ("qwen3_vl_moe", {}, turned),
        *(("qwen3_vl_moe", square(size), edit) for size in (16, 32) for edit in (None, turned)),
    ],
)
def test_experts_however_the_file_keeps_them(tmp_path, family, settings, edit):
    checkpoint = zoo.save(tmp_path / "saved", family, **settings)

    def as_published(tensors):
        # transformers leaves a square stack as it is in memory; the published files have [in, out].
        for name in tensors if settings else ():
            if ".experts." in name:
                tensors[name] = checkpoint.state[name].mT.contiguous()
        edit and edit(tensors)

    path = rewrite(checkpoint.path, tmp_path / "in", as_published)
    for logits, _ in worlds.run(2, round_trip, path, tmp_path / "out", {"tp": 2}):
        assert (logits - checkpoint.logits).abs().max() < 1e-4
    original = stored(path)
    lossy = {n: t - 1 + 1 for n, t in original.items() if n.endswith("linear_attn.norm.weight")}
    assert_stores(tmp_path / "out", original | lossy)


def test_gpt_oss_in_mxfp4(reference, tmp_path):
    folder, _ = reference("mxfp4")
    dequantizing = {
        "quantization_config": transformers.Mxfp4Config(dequantize=True),
        "dtype": torch.float32,
    }
    # Older releases leave the experts in bfloat16, which holds their values exactly.
    expected = zoo.logits_of(pretrained(folder, **dequantizing).float())
    again = {"quantize": "source"}

    for logits, _ in worlds.run(2, round_trip, folder, tmp_path, {"dp": 2, "ep": 2}, None, again):
        assert (logits - expected[..., :VOCAB]).abs().max() < 1e-4
    assert torch.equal(zoo.logits_of(pretrained(tmp_path, **dequantizing).float()), expected)


@pytest.mark.parametrize("family", ["qwen3_next", "phi3", "deepseek_v32"])
def test_fp8_blocks_under_fused_and_permuted_rows(specimen, tmp_path, family):
    quantized, plain = fp8.quantized_and_plain(specimen(family).path, tmp_path, (8, 8))
    expected = zoo.logits_of(pretrained(plain))
    for logits, _ in worlds.run(2, round_trip, quantized, tmp_path / "out", {"tp": 2}):
        assert (logits - expected).abs().max() < 1e-4


def rejection(model):
    with pytest.raises(dcp_hf.Error) as caught:
        dcp_hf.megatron.state_dict(model)
    return str(caught.value)


def arranged_unseen(path):
    model, messages = build(path), []
    state = model.sharded_state_dict()
    state["embedding.word_embeddings.weight"].gtp_pad_length = 8
    messages.append(refusal(state, path, HFLoadPlanner(model=model)))
    with mock.patch.object(type(model.config), "moe_mlp_glu_interleave_size", 32, create=True):
        assert "model=model" in refusal(model.sharded_state_dict(), path, HFLoadPlanner())
        model.config.moe_mlp_glu_interleave_size = 32
        messages.append(rejection(model))
    model.config.moe_mlp_glu_interleave_size = None
    mlp = model.decoder.layers[1].mlp
    mlp.__class__ = type("TEFusedMLPWithGroupedLinear", (type(mlp),), {})
    return [*messages, rejection(model)]


def test_arrangements_that_keep_names_and_shapes_are_refused(saved):
    ((padded, experts, dense),) = worlds.run(1, arranged_unseen, saved("llama").path)
    assert "gtp_weight_remat_size" in padded
    assert "moe_mlp_glu_interleave_size" in experts
    assert "use_grouped_gemm_for_dense_mlp" in dense

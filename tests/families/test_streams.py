"""DeepSeek-V4, GLM-5.3-Flash and Ling 3.0 in megatron-core's `HybridModel`, against transformers.

`test_families.py` compares their logits for a few tokens, and their saves.
"""

import json
import re
import warnings
from copy import deepcopy

import pytest
import torch
import transformers
from torch.distributed.checkpoint import FileSystemReader
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import dcp_hf
from dcp_hf import HFLoadPlanner
from dcp_hf.cli import main
from dcp_hf.config_overrides.fields import overridden
from dcp_hf.layouts.megatron.settings.translation import translate
from dcp_hf.model_config import with_mtp_layers
from harness import worlds
from tests.support import fp8, megatron_training, zoo
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.megatron_training import Job
from tests.support.models import TOKENS, VOCAB, randomize
from tests.support.quantized import mxfp4
from tests.support.saving import assert_stores, pretrained, read_json, save
from tests.support.training import ADAM

V4, GLM, LING = FAMILIES = ("deepseek_v4", "glm5_next", "bailing_hybrid")
pytestmark = pytest.mark.skipif(not zoo.ZOO.keys() >= set(FAMILIES), reason="transformers is old")
newer, long = pytest.mark.newer_megatron, pytest.mark.long

# A heavily compressed layer makes one key of every 128 tokens.
LONG = torch.randint(VOCAB, (1, 264), generator=torch.Generator().manual_seed(0))
QUANTIZED = re.compile(r"\.(w[123]|wq_[ab]|wo_[ab]|attn\.wkv|[eh]_proj)\.weight$")
# These are the keys with which DeepSeek's own config.json gives what transformers rewrites.
PUBLISHED = {
    **dict.fromkeys(("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters")),
    "partial_rotary_factor": None,
    **{
        key: zoo.ZOO[V4].settings[key]
        for key in ("compress_ratios", "num_hash_layers", "rope_scaling")
        if V4 in zoo.ZOO
    },
}


def theirs(path, tokens=TOKENS):
    kind = zoo.model_class(read_json(path / "config.json")["model_type"])
    with torch.no_grad():
        model = kind.from_pretrained(path, attn_implementation="eager").eval()
        return model(input_ids=tokens, use_cache=False).logits


def built(path, sizes=None, **fields):
    from harness import cpu_megatron, stock_hybrid

    attributes = {name: fields.pop(name) for name in list(fields) if name.startswith("kda_")}
    parallel = cpu_megatron.Parallel(**sizes or {}, config=fields, attributes=attributes)
    return stock_hybrid.build(path, parallel)


def ours(cases):
    from harness import cpu_megatron

    found = []
    for path, sizes, tokens in cases:
        chunks = built(path, sizes)
        load(dcp_hf.megatron.state_dict(chunks), path)
        found.append(cpu_megatron.logits(chunks, tokens))
    return found


def assert_close(logits, expected):
    assert (logits[..., :VOCAB] - expected).abs().max() < 1e-4


@newer
def test_long_sequences_in_both_spellings_of_the_config_and_of_the_names(specimen, tmp_path):
    checkpoint = specimen(V4, index_topk=8)
    published = rewrite(checkpoint.path, tmp_path / "published", **PUBLISHED)
    model = transformers.DeepseekV4ForCausalLM(checkpoint.config)
    model.load_state_dict(checkpoint.state)
    model.save_pretrained(resaved := tmp_path / "resaved")
    assert "model.layers.0.attn.norm.weight" in stored(resaved)

    cases = [(published, {"pp": 2, "vpp": 2}, LONG), (resaved, {"dp": 2, "ep": 2}, LONG)]
    _, found = worlds.run(2, ours, cases)

    for logits in found:
        assert_close(logits, theirs(published, LONG))


@newer
def test_gates_without_a_bound_and_queries_without_a_low_rank(specimen, tmp_path):
    unbounded = {"num_heads": 4, "head_dim": 6, "gate_lower_bound": None, "safe_gate": False}
    text = zoo.ZOO[GLM].settings["text_config"] | {"linear_attn_config": unbounded}
    paths = [
        specimen(LING, q_lora_rank=None, kda_safe_gate=False).path,
        zoo.save(tmp_path, GLM, text_config=text).path,
    ]
    found, _ = worlds.run(2, ours, [(path, {"tp": 2}, LONG[:, :32]) for path in paths])
    for logits, path in zip(found, paths, strict=True):
        assert_close(logits, theirs(path, LONG[:, :32]))


def with_mtp(checkpoint, folder):
    """Returns a copy of DeepSeek-V4 with an MTP layer, and its logits for all but the last token.

    transformers has no such layer, so a model of one layer is given MTP's input as its streams.
    """
    settings = zoo.ZOO[V4].settings | {"num_hidden_layers": 1, "num_hash_layers": 0}
    config = transformers.DeepseekV4Config(**settings | {"compress_ratios": [0]})
    config.moe_intermediate_size = checkpoint.config.moe_intermediate_size
    predictor = randomize(transformers.DeepseekV4ForCausalLM(config), 7)
    main_model, generator = pretrained(checkpoint.path), torch.Generator().manual_seed(8)
    predictor.lm_head, seen = main_model.lm_head, {}
    own = {
        **{n: 1 + 0.3 * torch.randn(32, generator=generator) for n in ("enorm", "hnorm")},
        **{n: 0.2 * torch.randn(32, 32, generator=generator) for n in ("e_proj", "h_proj")},
    }

    def project(hidden, kind):
        return torch.rms_norm(hidden, [32], own[kind + "norm"], 1e-6) @ own[kind + "_proj"].T

    main_model.model.hc_head.register_forward_pre_hook(lambda _, x: seen.update(streams=x[0]))
    with torch.no_grad():
        main_model(TOKENS, use_cache=False)
        embedded = project(main_model.model.embed_tokens(TOKENS.roll(-1, 1)), "e")
        streams = project(seen["streams"], "h") + embedded[:, :, None]
        predictor.model.layers[0].register_forward_pre_hook(lambda _, x: (streams, *x[1:]))
        logits = predictor(TOKENS, use_cache=False).logits[:, :-1]

    predictor.save_pretrained(folder / "predictor")
    tensors = {f"mtp.0.{name}.weight": tensor for name, tensor in own.items()}
    for name, tensor in stored(folder / "predictor").items():
        name = (
            name.removeprefix("model.").removeprefix("layers.0.").replace("hc_head.hc", "hc_head")
        )
        tensors["mtp.0." + name.replace("attn.norm", "attn.kv_norm")] = tensor
    del tensors["mtp.0.embed_tokens.weight"]
    # DeepSeek-V4-Flash-Base has this copy, and one of the head.
    tensors["mtp.0.emb.tok_emb.weight"] = stored(checkpoint.path)["embed.weight"]
    fields = PUBLISHED | {"num_nextn_predict_layers": 1, "compress_ratios": [0, 4, 128, 4, 0]}
    return rewrite(checkpoint.path, folder / "mtp", lambda t: t.update(tensors), **fields), logits


def predict(path, folder):
    from harness import cpu_megatron

    (model,) = chunks = built(path, {"pp": 2}, mtp_num_layers=1)
    load(dcp_hf.megatron.state_dict(model), path)
    outputs = []
    if model.post_process:
        model.mtp.layers[0].final_layernorm.register_forward_hook(lambda *x: outputs.append(x[2]))
    cpu_megatron.logits(chunks, TOKENS, compute_mtp_loss=True, labels=TOKENS)
    model.embedding.word_embeddings.weight.data += 1
    save(dcp_hf.megatron.state_dict(model), folder, source=path)
    return outputs and model.output_layer(outputs[0])[0].detach().transpose(0, 1)


@newer
def test_the_mtp_layer_predicts_and_its_copy_of_the_embedding_stays_one(specimen, tmp_path):
    path, expected = with_mtp(specimen(V4), tmp_path)

    _, logits = worlds.run(2, predict, path, tmp_path / "out")

    assert_close(logits[:, :-1], expected)
    tensors = stored(path)
    trained = {name: tensors[name] + 1 for name in ("embed.weight", "mtp.0.emb.tok_emb.weight")}
    assert_stores(tmp_path / "out", tensors | trained)
    assert main(["plan", str(path), "--pp", "2", "--ep", "2", "--mtp-layers", "1"]) == 0


def ling_with_mtp(checkpoint, folder):
    """Returns a copy of Ling with an MTP layer, and its logits for all but the last token."""
    settings = {"num_hidden_layers": 1, "layer_group_size": 1, "first_k_dense_replace": 0}
    config = transformers.AutoConfig.for_model(LING, **zoo.ZOO[LING].settings | settings)
    predictor = randomize(zoo.model_class(config)._from_config(config), 7)
    main_model, generator = pretrained(checkpoint.path), torch.Generator().manual_seed(8)
    own = {name: 1 + 0.3 * torch.randn(32, generator=generator) for name in ("enorm", "hnorm")}
    own["eh_proj"] = 0.2 * torch.randn(32, 64, generator=generator)
    with torch.no_grad():
        halves = {
            "enorm": main_model.model.embed_tokens(TOKENS.roll(-1, 1)),
            "hnorm": main_model.model(TOKENS, use_cache=False).last_hidden_state,
        }
        normed = [torch.rms_norm(x, [32], own[n], config.rms_norm_eps) for n, x in halves.items()]
        inputs = torch.cat(normed, -1) @ own["eh_proj"].T
        hidden = predictor.model(inputs_embeds=inputs, use_cache=False).last_hidden_state
        logits = main_model.lm_head(hidden)[:, :-1]

    predictor.save_pretrained(folder / "predictor")
    own["final_layernorm"] = predictor.model.norm.weight.data
    tensors = {f"model.layers.4.{name}.weight": tensor for name, tensor in own.items()}
    layer = {n: t for n, t in stored(folder / "predictor").items() if ".layers.0." in n}
    tensors |= {name.replace("layers.0.", "layers.4."): tensor for name, tensor in layer.items()}
    fields = with_mtp_layers(read_json(checkpoint.path / "config.json"), 1)
    return rewrite(checkpoint.path, folder / "mtp", lambda t: t.update(tensors), **fields), logits


@newer
def test_lings_mtp_layer_predicts(specimen, tmp_path):
    path, expected = ling_with_mtp(specimen(LING), tmp_path)

    _, logits = worlds.run(2, predict, path, tmp_path / "out")

    assert_close(logits[:, :-1], expected)
    tensors, embedding = stored(path), "model.word_embeddings.weight"
    assert_stores(tmp_path / "out", tensors | {embedding: tensors[embedding] + 1})


def glm_with_mtp(checkpoint, folder):
    """Returns a copy with an MTP layer that has the last layer's shapes, but no mixes."""
    base, generator = "model.language_model.", torch.Generator().manual_seed(2)
    shapes = {
        name.replace("layers.3.", "layers.4."): tensor.shape
        for name, tensor in stored(checkpoint.path).items()
        if name.startswith(base + "layers.3.") and ".hc_" not in name
    }
    own = {"enorm": (32,), "hnorm": (32,), "shared_head.norm": (32,), "eh_proj": (32, 64)}
    shapes |= {f"{base}layers.4.{name}.weight": shape for name, shape in own.items()}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    config = with_mtp_layers(read_json(checkpoint.path / "config.json"), 1)
    return rewrite(checkpoint.path, folder, lambda held: held.update(tensors), **config)


def into_mtp_with_mixes(path):
    (model,) = built(path, {"tp": 2}, mtp_num_layers=1)
    message = refusal(dcp_hf.megatron.state_dict(model), path)
    load(dcp_hf.megatron.state_dict(model), path, HFLoadPlanner(allow_missing="*.layers.4.hc_*"))
    (layer,) = model.mtp.layers
    return message, torch.cat([layer.e_proj.weight, layer.h_proj.weight], 1).detach()


@newer
def test_glms_mtp_layer_has_no_hyper_connections(specimen, tmp_path):
    path = glm_with_mtp(specimen(GLM), tmp_path / "in")

    messages, halves = zip(*worlds.run(2, into_mtp_with_mixes, path), strict=True)
    dcp_hf.convert(path, tmp_path / "converted", to="megatron")

    assert "layers.4.hc_attn_fn" in messages[0]
    projection = stored(path)["model.language_model.layers.4.eh_proj.weight"]
    assert torch.equal(torch.cat(halves), projection)
    keys = FileSystemReader(tmp_path / "converted" / "release").read_metadata().state_dict_metadata
    assert {key.partition(".")[0] for key in keys} == {"embedding", "decoder", "output_layer"}


# Each model is refused with these words. Its save then writes a config that describes it.
OTHER_SETTINGS = {
    V4: {
        "csa_window_size is 5": {"csa_window_size": 5},
        "dsa_indexer_topk is 2": {"dsa_indexer_topk": 2},
        "rotary_base is 70": {"rotary_base": 70.0},
        "rotary_base is 900": {"csa_compress_rotary_base": 900.0},
        "RoPE's scaling is": {"rotary_scaling_factor": 16.0},
        "mhc_sinkhorn_iterations is 1": {"mhc_sinkhorn_iterations": 1},
        "activation_func_clamp_value is 0.5": {"activation_func_clamp_value": 0.5},
        "moe_router_topk_scaling_factor is 2": {"moe_router_topk_scaling_factor": 2.0},
    },
    GLM: {
        "kda_lower_bound is -4": {"kda_lower_bound": -4.0},
        "kda_lower_bound is None": {"kda_lower_bound": None, "kda_safe_gate": False},
        "layernorm_epsilon is 0.1": {"layernorm_epsilon": 0.1},
    },
    LING: {
        "kda_lower_bound is -4": {"kda_lower_bound": -4.0},
        "kda_lower_bound is None": {"kda_lower_bound": None, "kda_safe_gate": False},
    },
}


def differing(path, cases, folder):
    from harness import cpu_megatron

    right = built(path)
    load(dcp_hf.megatron.state_dict(right), path)
    found = []
    for number, fields in enumerate(cases):
        (model,) = chunks = built(path, **fields)
        message = refusal(dcp_hf.megatron.state_dict(model), path)
        model.load_state_dict(right[0].state_dict())
        save(dcp_hf.megatron.state_dict(model), folder / str(number), source=path)
        found.append((message, cpu_megatron.logits(chunks, LONG[:, :16])))
    return found


@newer
@pytest.mark.parametrize(
    ("family", "fields"),
    [(V4, PUBLISHED), *(pytest.param(each, {}, marks=long) for each in FAMILIES)],
    ids=["published", *FAMILIES],
)
def test_other_settings_are_refused_by_a_load_and_written_by_a_save(
    family, fields, specimen, tmp_path
):
    path, cases = rewrite(specimen(family).path, tmp_path / "in", **fields), OTHER_SETTINGS[family]

    (found,) = worlds.run(1, differing, path, list(cases.values()), tmp_path)

    for number, (words, (message, logits)) in enumerate(zip(cases, found, strict=True)):
        assert words in message
        assert_close(logits, theirs(tmp_path / str(number), LONG[:, :16]))


def refusals(cases):
    from harness import cpu_megatron, stock_hybrid

    found = [refusal(dcp_hf.megatron.state_dict(built(p, **f)), p) for p, f in cases[:-1]]
    ungated = stock_hybrid.build(cases[-1][0], cpu_megatron.Parallel(), gated=False)
    return [*found, refusal(dcp_hf.megatron.state_dict(ungated), cases[-1][0])]


@newer
def test_a_model_that_no_config_describes_is_refused(specimen, tmp_path):
    v4, glm, ling = (specimen(family).path for family in FAMILIES)
    limited = rewrite(ling, tmp_path / "limited", expert_swiglu_limit_list=[0, 0, 0, 4])
    cases = {
        "its hc_eps is not": (rewrite(v4, tmp_path / "eps", hc_eps=0.01), {}),
        "attention_latent_norm_epsilon is 0.1": (v4, {"attention_latent_norm_epsilon": 0.1}),
        "layers.1.ffn.gate.tid2eid": (v4, {"moe_num_hash_layers": 2}),
        "layers.1.attn.indexer.wq_b.weight": (v4, {"csa_dense_mode": True}),
        "score_function is sigmoid": (v4, {"moe_router_score_function": "sigmoid"}),
        "select_tail is False": (glm, {"dsa_indexer_kpool_always_select_tail": False}),
        "hc_head_fn": (v4, {"mhc_learned_output_contract": False}),
        "mhc_norm_eps_inside_sqrt is False": (glm, {"mhc_norm_eps_inside_sqrt": False}),
        "dsa_indexer_k_norm_epsilon is 0.01": (glm, {"dsa_indexer_k_norm_epsilon": None}),
        "clamp their gates after the activation": (limited, {}),
        "layers.1.attention.g_proj.weight": (ling, {}),
    }
    (messages,) = worlds.run(1, refusals, list(cases.values()))
    for words, message in zip(cases, messages, strict=True):
        assert words in message


def through_torch_dist(path, folder, sizes, fields):
    from harness import cpu_megatron, cpu_training  # noqa: F401

    # isort: split
    from megatron.core import dist_checkpointing

    (model,) = chunks = built(path, sizes, **fields)
    place = str(folder / "converted" / "release")
    state, unread, absent = dist_checkpointing.load(
        {"model": model.sharded_state_dict()}, place, strict="return_all"
    )
    model.load_state_dict(state["model"])
    dist_checkpointing.save(model.sharded_state_dict(), str(folder / "theirs"))
    return unread, absent, cpu_megatron.logits(chunks, TOKENS, compute_mtp_loss=False)


@newer
@pytest.mark.parametrize(("family", "sizes"), [(V4, {"dp": 2, "ep": 2}), (GLM, {"tp": 2})])
def test_megatron_loads_a_conversion_and_its_own_save_converts_back(
    family, sizes, specimen, tmp_path
):
    checkpoint, fields = specimen(family), {"mtp_num_layers": 1} if family == V4 else {}
    path = with_mtp(checkpoint, tmp_path)[0] if fields else checkpoint.path
    (tmp_path / "theirs").mkdir()

    dcp_hf.convert(path, tmp_path / "converted", to="megatron")
    results = worlds.run(2, through_torch_dist, path, tmp_path, sizes, fields)
    dcp_hf.convert(
        tmp_path / "theirs", tmp_path / "back", layout="megatron", source=path, norms="plain"
    )

    for unread, absent, logits in results:
        # The stand-in for Transformer Engine's grouped experts has no extra state.
        assert all(".experts." in key and "_extra_state" in key for key in unread)
        assert not absent
        assert_close(logits, checkpoint.logits)
    assert_stores(tmp_path / "back", stored(path))


def as_released(tensors):
    """Quantizes as DeepSeek does: experts to FP4, and most other linear layers to FP8."""
    for name in [name for name in tensors if QUANTIZED.search(name)]:
        if ".ffn.experts." in name:
            qdata, scales = mxfp4(tensors[name])
            qdata, scales = qdata.flatten(1).view(torch.int8), scales.view(torch.float8_e8m0fnu)
        else:
            qdata, scales = fp8.quantize(tensors[name], exponents=True)
        tensors[name] = qdata
        tensors[name.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)


def through_quantized(path, folder):
    from harness import cpu_megatron

    chunks = built(path, {"dp": 2, "ep": 2}, mtp_num_layers=1)
    load(dcp_hf.megatron.state_dict(chunks), path)
    for quantize in ("source", "fp8"):
        state = dcp_hf.megatron.state_dict(chunks)
        save(state, folder / quantize, source=path, quantize=quantize)
    return cpu_megatron.logits(chunks, TOKENS, compute_mtp_loss=False)


@newer
def test_the_released_fp8_and_fp4_weights_load_and_are_saved_so(specimen, tmp_path):
    plain, _ = with_mtp(specimen(V4, moe_intermediate_size=32), tmp_path)
    scheme = {"expert_dtype": "fp4", "quantization_config": fp8.settings(scale_fmt="ue8m0")}
    path = rewrite(plain, tmp_path / "released", as_released, **scheme)
    released, decode = stored(path), Fp8Dequantize(None)._dequantize_one
    decoded = {
        name: decode(qdata, released[name.replace(".weight", ".scale")].float()).float()
        for name, qdata in released.items()
        if QUANTIZED.search(name)
    }
    expected = theirs(rewrite(plain, tmp_path / "decoded", lambda held: held.update(decoded)))

    for logits in worlds.run(2, through_quantized, path, tmp_path):
        assert_close(logits, expected)

    saved = stored(tmp_path / "source")
    assert {n: t.dtype for n, t in saved.items()} == {n: t.dtype for n, t in released.items()}
    for name, values in decoded.items():
        scales = saved[name.replace(".weight", ".scale")].float()
        assert torch.equal(decode(saved[name], scales).float(), values), name
    in_fp8 = {name for name, tensor in stored(tmp_path / "fp8").items() if tensor.dtype == fp8.E4M3}
    assert in_fp8 == decoded.keys()


def train_and_resume(source, folder, first, second):
    warnings.simplefilter("ignore")
    fields = {"moe_router_bias_update_rate": 0.0, "sequence_parallel": False}
    jobs = (
        Job(s, distributed=True, builder="stock_hybrid", config=fields) for s in (first, second)
    )
    return [
        megatron_training.run(folder, source, megatron_training.build(source, job), 3, saves)[0]
        for job, saves in zip(jobs, ([1], []), strict=True)
    ]


@newer
@long
@pytest.mark.parametrize(
    ("family", "settings", "first"),
    [(V4, {}, {"ep": 2}), (LING, {"first_k_dense_replace": 4, "layer_group_size": 5}, {"tp": 2})],
    ids=[V4, LING],
)
def test_the_distributed_optimizer_resumes_at_other_sizes(
    family, settings, first, specimen, tmp_path
):
    source, run = specimen(family, vocab_size=128, **settings).path, tmp_path / "run"

    unbroken, resumed = worlds.run(2, train_and_resume, source, run, first, {"pp": 2})[0]

    assert resumed == pytest.approx(unbroken[1:], abs=1e-4)
    # After one step, Adam's first moment is a fixed share of the gradient.
    model, tokens = pretrained(source, attn_implementation="eager"), megatron_training.batch(1)
    logits = model(tokens[:, :-1], use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:]).backward()
    moments = stored(run / "step-1" / "training_state" / "exp_avg")
    as_weights = rewrite(source, tmp_path / "moments", lambda held: held.update(moments))
    found = dict(pretrained(as_weights).named_parameters())
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert len(gradients) > 50
    for name, gradient in gradients.items():
        expected = (1 - ADAM["betas"][0]) * gradient
        torch.testing.assert_close(found[name].data, expected, rtol=1e-3, atol=1e-5, msg=name)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("to", ["vllm", "mindspeed", "trtllm", "mindformers"])
def test_the_layouts_that_lack_these_layers_refuse_them(family, to, specimen, tmp_path):
    with pytest.raises(dcp_hf.Error, match=family):
        dcp_hf.convert(specimen(family).path, tmp_path / "out", to=to)


def shares(main, compress):
    """Returns DeepSeek-V4's `rope_parameters`, with the share of a head that each RoPE rotates."""
    return {
        kind: {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": share}
        for kind, share in (("main", main), ("compress", compress))
    }


def test_the_rotated_share_is_read_where_transformers_reads_it(specimen, tmp_path):
    path = rewrite(specimen(V4).path, tmp_path / "wider", rope_parameters=shares(0.5, 0.5))

    fields = translate(read_json(path / "config.json")).fields

    pairs = len(pretrained(path).model.rotary_emb.main_inv_freq)
    assert fields["qk_pos_emb_head_dim"] == 2 * pairs == 8


@pytest.mark.parametrize(
    ("family", "fields", "words"),
    [
        (V4, PUBLISHED | {"compress_ratios": [0, 4, 7, 4]}, "compress_ratios must give each layer"),
        (V4, PUBLISHED | {"compress_ratios": [0, 4]}, "compress_ratios must give each layer"),
        (V4, {"layer_types": [[], 1, None, 2]}, "layer_types must give each layer"),
        (V4, PUBLISHED | {"partial_rotary_factor": "half"}, "partial_rotary_factor"),
        (V4, {"rope_parameters": "yarn"}, "rope_parameters to 'yarn'"),
        (V4, {"rope_parameters": shares(0.25, 0.5)}, "differ in their partial_rotary_factor"),
        (V4, {"mlp_bias": True}, "biases on these layers alone"),
        (V4, {"hc_sinkhorn_iters": 0}, "hc_sinkhorn_iters"),
        (V4, {"compress_rates": {"heavily_compressed_attention": 64}}, "compresses 64 tokens"),
        (V4, {"mlp_layer_types": ["moe", "hash_moe"] * 2}, "are not the first ones"),
        (V4, {"rms_norm_eps": 0.01}, "adds hc_eps"),
        (LING, {"kda_lower_bound": 3}, "must be a negative number"),
    ],
)
def test_a_config_that_is_damaged_or_beyond_megatron_is_named(family, fields, words, specimen):
    with pytest.raises(dcp_hf.Error, match=words):
        dcp_hf.megatron.config(read_json(specimen(family).path / "config.json") | fields)


@pytest.mark.parametrize("spelling", [{}, PUBLISHED], ids=["rewritten", "published"])
@pytest.mark.parametrize(
    "fields",
    [
        {"rope_theta": 70.0},
        {"compress_rope_theta": 900.0},
        {
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 8,
                "original_max_position_embeddings": 64,
            }
        },
        {"rope_scaling": None},
        {"num_hash_layers": 2},
        {"compress_ratios": [4, 4, 0, 128]},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_of_config_takes_effect_in_transformers(fields, spelling, specimen):
    stated = read_json(specimen(V4).path / "config.json") | spelling
    stated = {key: value for key, value in stated.items() if value is not None}
    configs = (overridden(stated, fields), zoo.ZOO[V4].settings | fields)
    found, expected = (transformers.DeepseekV4Config.from_dict(deepcopy(c)) for c in configs)
    for name in ("rope_parameters", "layer_types", "mlp_layer_types"):
        assert getattr(found, name) == getattr(expected, name)


def patterns(config, cases):
    return [dcp_hf.megatron.config(config, **each)[1]["hybrid_layer_pattern"] for each in cases]


@newer
def test_stages_hold_whole_layers_and_the_first_has_all_that_route_by_token(specimen):
    layers = {"num_hidden_layers": 7, "compress_ratios": [0, 0, 4, 128, 4, 128, 4, 0]}
    config = read_json(specimen(V4).path / "config.json") | PUBLISHED | layers
    cases = [{"pp": 2, "mtp_num_layers": 1}, {"pp": 2, "vpp": 2}]

    (found,) = worlds.run(1, patterns, config | {"num_hash_layers": 3}, cases)

    assert found == ["WEWECE|HECEHECE/WE", "WEWECE|HE|CE|HECE"]


def test_a_plan_refuses_to_split_compressed_attention(specimen, capsys):
    assert main(["plan", str(specimen(V4).path), "--tp", "2"]) != 0
    assert "cannot split compressed attention" in capsys.readouterr().err


def test_ling_2_5_is_told_from_ling_3(specimen, tmp_path, capsys):
    def as_lightning(tensors):
        for layer in (f"model.layers.{number}.attention." for number in range(4)):
            if layer + "A_log" not in tensors:
                del tensors[layer + "g_proj.weight"]
                continue
            for name in [n for n in tensors if n.startswith(layer) and "g_proj" not in n]:
                del tensors[name]
            shapes = {"query_key_value": (120, 32), "dense": (32, 40), "g_norm": (40,)}
            shapes |= {"query_layernorm": (10,), "key_layernorm": (10,)}
            tensors |= {f"{layer}{n}.weight": torch.ones(shape) for n, shape in shapes.items()}

    older = {"architectures": ["BailingMoeV2_5ForCausalLM"]}
    path = rewrite(specimen(LING).path, tmp_path / "in", as_lightning, **older)

    main(["inspect", "--json", str(path)])
    assert json.loads(capsys.readouterr().out)["problems"] == []
    with pytest.raises(dcp_hf.Error, match="lightning"):
        dcp_hf.megatron.config(path)
    with pytest.raises(dcp_hf.Error, match="lightning"):
        dcp_hf.convert(path, tmp_path / "out", to="megatron")

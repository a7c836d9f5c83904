"""The `trtllm` layout for float weights, against tests/support/trtllm.py."""

from fnmatch import fnmatchcase
from itertools import product

import pytest
import torch

import dcp_hf
from dcp_hf.cli import main
from tests.support import mindformers
from tests.support.loading import assert_same, rewrite, stored
from tests.support.saving import assert_stores, read_json
from tests.support.trtllm import expected, ranks_in

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


def convert(source, out, **options):
    dcp_hf.convert(source, out, to="trtllm", **options)
    return read_json(out / "config.json")


def assert_holds(folder, ranks):
    for found, wanted in zip(ranks_in(folder), ranks, strict=True):
        assert_same(found, wanted)


@pytest.fixture
def checkpoint(saved, specimen):
    def path(family, **settings):
        if family == "qwen2_moe":
            return specimen(family, mlp_only_layers=(), **settings).path
        return (specimen if family == "mixtral" else saved)(family, **settings).path

    return path


@pytest.mark.representative("llama-settings1-options1", "qwen3_moe-settings9-options9")
@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"tp": 4, "pp": 3}),
        ("llama", {"tie_word_embeddings": True}, {"tp": 2, "pp": 2, "split_embedding": "hidden"}),
        ("mistral", {}, {"tp": 2, "cp": 2}),
        ("qwen2", {}, {"tp": 8, "split_embedding": "vocab"}),
        ("qwen3", {}, {"tp": 2, "pp": 4}),
        ("mixtral", {}, {"tp": 4, "ep": 2, "pp": 2}),
        ("mixtral", {}, {"tp": 2, "cp": 2}),
        ("qwen2_moe", {}, {"tp": 4, "etp": 2}),
        ("qwen3_moe", {}, {"tp": 4, "ep": 4}),
    ],
)
def test_each_rank_there_and_back(checkpoint, tmp_path, family, settings, options):
    source = checkpoint(family, **settings)
    config = convert(source, tmp_path / "trt", **options)
    tp, pp, cp = (options.get(name, 1) for name in ("tp", "pp", "cp"))
    ep = options.get("ep", tp // options.get("etp", tp))
    split = options.get("split_embedding")
    assert_holds(tmp_path / "trt", expected(stored(source), tp=tp, pp=pp, ep=ep, split=split))
    sizes = {"world": tp * pp * cp, "tp": tp, "pp": pp, "cp": cp, "moe_tp": tp // ep, "moe_ep": ep}
    assert config["mapping"] == {f"{name}_size": size for name, size in sizes.items()}
    assert config["use_parallel_embedding"] == bool(split)
    assert config["embedding_sharding_dim"] == (split == "hidden")
    assert config["attn_bias"] == (family.startswith("qwen2") or "attention_bias" in settings)
    assert config["mlp_bias"] == ("mlp_bias" in settings)

    dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    assert_stores(tmp_path / "back", stored(source))


def test_stacked_experts_are_cast_and_the_router_stays_in_fp32(saved, tmp_path):
    paths = [str(saved("qwen3_moe", stacked=True).path), str(tmp_path)]
    assert main(["convert", *paths, "--to", "trtllm", "--tp", "2", "--dtype", "bf16"]) == 0
    hf = stored(saved("qwen3_moe").path)
    cast = {name: t if ".gate." in name else t.bfloat16() for name, t in hf.items()}
    assert_holds(tmp_path, expected(cast, tp=2))
    assert read_json(tmp_path / "config.json")["dtype"] == "bfloat16"


def test_a_shared_embedding_stands_for_the_head(checkpoint, tmp_path):
    source = checkpoint("llama", tie_word_embeddings=True)
    options = {"tp": 2, "split_embedding": "vocab", "share_embedding": True}
    assert convert(source, tmp_path / "trt", **options)["share_embedding_table"]
    ranks = expected(stored(source), tp=2, split="vocab")
    for rank in ranks:
        assert torch.equal(rank.pop("lm_head.weight"), rank["transformer.vocab_embedding.weight"])
    assert_holds(tmp_path / "trt", ranks)
    dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    assert_stores(tmp_path / "back", stored(source))


@pytest.mark.parametrize(
    ("family", "options", "windows"),
    [
        ("gemma2", {"tp": 2, "pp": 2}, [3, 32, 3, 32]),
        ("gemma3_text", {}, [3, 3, 32, 3]),
        ("gemma3", {"tp": 2}, [3, 32, 3, 32]),
    ],
)
def test_gemma_gets_plain_norms_and_its_windows(specimen, tmp_path, family, options, windows):
    source = specimen(family).path
    config = convert(source, tmp_path / "trt", **options)
    hf = {
        name.removeprefix("language_model."): tensor + 1 if "norm" in name else tensor
        for name, tensor in stored(source).items()
        if not name.startswith(("vision", "multi"))
    }
    ranks, stage = expected(hf, split="vocab", **options), 4 // options.get("pp", 1)
    for index, rank in enumerate(ranks):
        for layer, kind in product(range(stage), ("pre", "post")):
            name, first = f"{kind}_feedforward_layernorm.weight", index // 2 * stage
            rank[f"transformer.layers.{layer}.{name}"] = hf[f"model.layers.{first + layer}.{name}"]
    assert_holds(tmp_path / "trt", ranks)
    wanted = {
        "architecture": f"Gemma{family[5]}ForCausalLM",
        "hidden_act": "gelu",
        "query_pre_attn_scalar": 12,
        "use_parallel_embedding": "tp" in options,
        "runtime_defaults": {"max_attention_window": windows},
    }
    if family == "gemma2":
        wanted |= {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    else:
        wanted |= {"rotary_base": 1e6, "rope_local_base_freq": 1e4, "sliding_window": 3}
        wanted |= {"_sliding_window_pattern": windows.index(32) + 1}
    assert {key: config[key] for key in wanted} == wanted

    given = {"layout": "trtllm", "source": source, **options}
    dcp_hf.convert(tmp_path / "trt", tmp_path / "back", **given)
    torch.testing.assert_close(stored(tmp_path / "back"), stored(source), rtol=0, atol=2e-7)


def test_the_config_describes_the_model(checkpoint, tmp_path):
    new = {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}
    old = {"rope_parameters": None, "rope_scaling": LLAMA3, "rope_theta": 5e5}
    for index, rope in enumerate((new, old)):
        source = rewrite(checkpoint("mistral"), tmp_path / str(index), rms_norm_eps=3e-5, **rope)
        config = convert(source, tmp_path / f"trt{index}")
        wanted = {
            "architecture": "MistralForCausalLM",
            "dtype": "float32",
            "vocab_size": 101,
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 4,
            "num_attention_heads": 8,
            "num_key_value_heads": 2,
            "head_size": 6,
            "hidden_act": "silu",
            "norm_epsilon": 3e-5,
            "max_position_embeddings": 32,
            "position_embedding_type": "rope_gpt_neox",
            "rotary_base": 5e5,
            "rotary_scaling": LLAMA3 | {"type": "llama3"},
            "quantization": {"quant_algo": None, "kv_cache_quant_algo": None},
        }
        assert {key: config[key] for key in wanted} == wanted

    for family, renormalized, wanted in (
        ("mixtral", 1, {"intermediate_size": 48, "rotary_base": 1e6, "rotary_scaling": None}),
        ("qwen2_moe", 0, {"qwen_type": "qwen2_moe", "moe_shared_expert_intermediate_size": 24}),
        ("qwen3_moe", 1, {"architecture": "Qwen3MoeForCausalLM", "moe_intermediate_size": 20}),
    ):
        config = convert(checkpoint(family), tmp_path / family)
        assert config["moe"] == {"num_experts": 4, "top_k": 2, "normalization_mode": renormalized}
        assert config["hidden_act"] == "swiglu"
        assert {key: config[key] for key in wanted} == wanted


@pytest.mark.parametrize(("bits", "algorithm"), [("int8", "W8A16"), ("int4", "W4A16")])
def test_weight_only_pads_the_mlps_and_names_what_stays_float(
    checkpoint, tmp_path, bits, algorithm
):
    source = checkpoint("qwen2_moe", hidden_size=128, num_attention_heads=2, num_hidden_layers=2)
    options = {"weight_only": bits, "exclude": ["*.1.mlp.proj", "*dense"], "kv_cache": "fp8"}
    config = convert(source, tmp_path / "trt", tp=2, dtype="float16", **options)
    hf = {n: t if ".gate." in n else t.half() for n, t in stored(source).items()}
    ranks = expected(hf, tp=2, multiple=64)
    for rank in ranks:
        for layer in (0, 1):
            rank[f"transformer.layers.{layer}.attention.kv_cache_scaling_factor"] = torch.ones(1)
    assert_holds(tmp_path / "trt", ranks)
    assert config["moe_intermediate_size"] == config["moe_shared_expert_intermediate_size"] == 128

    globs = config["quantization"].pop("exclude_modules")
    assert config["quantization"] == {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    matrices = [name for name, tensor in ranks[0].items() if tensor.ndim > 1]
    modules = ("attention.qkv", "mlp.shared_expert.fc", "mlp.shared_expert.proj")
    quantized = {f"{n}.{module}" for n in (0, 1) for module in modules} | {"0.mlp.fc", "0.mlp.proj"}
    # The loader matches tensors' names, and the model its modules'.
    for names in (matrices, [name.removesuffix(".weight") for name in matrices]):
        left = [name for name in names if not any(fnmatchcase(name, glob) for glob in globs)]
        assert {name.split(".", 2)[2].removesuffix(".weight") for name in left} == quantized
    holders = [f"transformer.layers.{layer}.mlp" for layer in (0, 1)]
    assert [any(fnmatchcase(name, glob) for glob in globs) for name in holders] == [False, True]

    dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    assert_same(stored(tmp_path / "back"), hf)


def test_what_tensorrt_llm_could_not_load_or_would_compute_wrongly_is_refused(
    checkpoint, specimen, tmp_path
):
    llama, mixtral, out = checkpoint("llama"), checkpoint("mixtral"), tmp_path / "out"
    tied = checkpoint("llama", tie_word_embeddings=True)
    int8 = {"weight_only": "int8", "dtype": "float16"}
    gemma, linear = specimen("gemma3_text").path, {"rope_type": "linear", "factor": 8.0}
    kinds = ["full_attention", "sliding_attention"]
    rowwise = tmp_path / "rowwise"
    dcp_hf.convert(specimen("gemma2").path, rowwise, quantize="fp8-channel")

    def edited(source, **config):
        return rewrite(source, tmp_path / str(len(list(tmp_path.iterdir()))), **config)

    for named, source, options in (
        ("cannot be spread evenly", llama, {"tp": 3}),
        ("cannot be spread evenly", llama, {"tp": 4, "cp": 4}),
        ("cannot fill 5 stages", llama, {"pp": 5}),
        ("0 experts", llama, {"tp": 2, "ep": 2}),
        ("4 experts", mixtral, {"tp": 8, "ep": 8}),
        ("must equal tp", mixtral, {"ep": 2}),
        ("must equal tp", mixtral, {"tp": 4, "ep": 2, "etp": 1}),
        ("cp with ep", mixtral, {"tp": 2, "ep": 2, "cp": 2}),
        ("choose another etp", checkpoint("qwen3_moe"), {"tp": 8}),
        ("does not tie", llama, {"share_embedding": True}),
        ("same rows", tied, {"share_embedding": True, "tp": 2}),
        ("same rows", tied, {"share_embedding": True, "pp": 2}),
        ("vocab or hidden", llama, {"split_embedding": "rows"}),
        ("no effect", llama, {"exclude": "*qkv"}),
        ("match no module", llama, int8 | {"exclude": "*q_proj"}),
        ("same name in their stages", llama, int8 | {"exclude": "*.0.*", "pp": 2}),
        ("multiple of 64", llama, int8),
        ("in float32", llama, {"weight_only": "int4"}),
        ("is deepseek_v3", mindformers.write(tmp_path / "v3", mindformers.weights()), {}),
        ("some have none", specimen("qwen2_moe").path, {}),
        ("sliding_window", edited(mixtral, sliding_window=8), {}),
        ("within the pattern", gemma, {"pp": 2}),
        ("evenly spaced", edited(gemma, layer_types=kinds * 2), {}),
        ("engine has one", edited(gemma, rope_parameters=None, rope_scaling=linear), {}),
        ("engine has one", edited(gemma, rope_parameters={"full_attention": linear}), {}),
        ("bidirectional", edited(gemma, use_bidirectional_attention=True), {}),
        ("a norm after them", rowwise, {}),
        ("is yarn", edited(llama, rope_parameters={"rope_type": "yarn", "factor": 2.0}), {}),
        ("is partial", edited(llama, partial_rotary_factor=0.5), {}),
        ("is gelu", edited(llama, hidden_act="gelu"), {}),
        ("output has a bias", checkpoint("qwen3", attention_bias=True), {}),
        ("rms_norm_eps", edited(llama, rms_norm_eps="small"), {}),
        ("config.json implies", edited(llama, intermediate_size=24), {}),
    ):
        with pytest.raises(dcp_hf.Error, match=named):
            convert(source, out, **options)
        assert not out.exists()

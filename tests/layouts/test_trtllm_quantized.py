"""A quantized source's weights must dequantize to the same values in the `trtllm` layout."""

import json
import shutil
from fnmatch import fnmatchcase

import pytest
import torch
import transformers

import dcp_hf
from dcp_hf.layouts.trtllm import sharding
from tests.support import fp8
from tests.support.loading import rewrite, stored
from tests.support.saving import assert_stores, pretrained, read_json
from tests.support.trtllm import FP4, decoded, expected, ranks_in

ROWWISE, SMOOTH_QUANT = "FP8_PER_CHANNEL_PER_TOKEN", "W8A8_SQ_PER_CHANNEL"
LAYER, HF_LAYER = "transformer.layers.0.", "model.layers.0."
# Half the step between FP8 numbers, at its widest.
ROUNDING = 1 / 16


@pytest.fixture(autouse=True)
def narrow_bands(monkeypatch):
    monkeypatch.setattr(sharding, "BAND_ELEMENTS", 20_000)


def convert(source, out, **options):
    dcp_hf.convert(source, out, to="trtllm", **options)
    return read_json(out / "config.json")["quantization"]


def assert_decodes(folder, ranks, rounded=(), rtol=1e-6):
    """The modules that end in one of `rounded` have had their scale changed."""
    for found, wanted in zip(map(decoded, ranks_in(folder)), ranks, strict=True):
        assert found.keys() == wanted.keys()
        for name, tensor in wanted.items():
            loose = name.removesuffix(".weight").endswith(rounded)
            # Below 2^-6, FP8 has even steps.
            floor = float(tensor.abs().max()) / 448 / 2**9 if loose else 0
            limits = {"rtol": ROUNDING * 1.001 if loose else rtol, "atol": floor}
            torch.testing.assert_close(found[name], tensor.float(), **limits, msg=name)


def own(tensors, *modules, kind):
    return torch.stack(
        [tensors[f"{HF_LAYER}{each}.{kind}"].float().reshape(()) for each in modules]
    )


QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
FUSED = ("qkv", "mlp.fc", "mlp.gate")


@pytest.mark.parametrize(
    ("case", "algorithm", "rounded", "cache"),
    [
        ("modelopt-fp8", "FP8", FUSED, "FP8"),
        ("modelopt-fp8-side-file", "FP8", FUSED, "FP8"),
        ("ct-fp8-tensor", "FP8", FUSED, None),
        ("fp8-tensor-static", "FP8", FUSED, None),
        ("fp8-tensor", ROWWISE, (), None),
        ("modelopt-fp8-channel", ROWWISE, (), None),
        ("ct-fp8-channel", ROWWISE, (), None),
        ("modelopt-nvfp4", "NVFP4", (), None),
        ("ct-nvfp4", "NVFP4", FUSED, None),
    ],
)
def test_fp8_and_nvfp4_with_kv_heads_repeated(reference, tmp_path, case, algorithm, rounded, cache):
    source, values = reference(case)
    settings = convert(source, tmp_path, tp=4)
    assert (settings["quant_algo"], settings["kv_cache_quant_algo"]) == (algorithm, cache)
    assert_decodes(tmp_path, expected(values, tp=4), rounded)
    rank = ranks_in(tmp_path)[3]
    assert (f"{LAYER}attention.kv_cache_scaling_factor" in rank) == bool(cache)
    assert rank[f"{LAYER}mlp.proj.weight"].dtype.itemsize == 1


def test_fused_parts_get_their_largest_scale_and_reciprocals_are_turned(reference, tmp_path):
    for case, weight, inputs, theirs, power in (
        ("ct-fp8-tensor", "weight_scale", "input_scale", "weights_scaling_factor", 1),
        ("ct-nvfp4", "weight_global_scale", "input_global_scale", "weights_scaling_factor_2", -1),
    ):
        source, _ = reference(case)
        convert(source, tmp_path / case, tp=2)
        hf, rank = stored(source), ranks_in(tmp_path / case)[1]
        for module, parts in (
            ("attention.qkv", QKV),
            ("mlp.fc", ("mlp.gate_proj", "mlp.up_proj")),
            ("mlp.gate", ("mlp.gate_proj", "mlp.up_proj")),
            ("mlp.proj", ("mlp.down_proj",)),
        ):
            for kind, name in ((weight, theirs), (inputs, "activation_scaling_factor")):
                scales = own(hf, *parts, kind=kind) ** power
                assert len(scales.unique()) == len(parts)
                assert rank[f"{LAYER}{module}.{name}"] == scales.max()


@pytest.mark.parametrize(
    ("case", "zeros", "smoothed"),
    [
        ("modelopt-w4a16-awq", False, True),
        ("modelopt-w4a8-awq", False, True),
        ("ct-int4-group", False, False),
        ("awq", True, False),
    ],
)
def test_int4_is_repacked_and_its_mlp_padded(reference, tmp_path, case, zeros, smoothed):
    source, values = reference(case)
    settings = convert(source, tmp_path, tp=2)
    algorithm = "W4A8_AWQ" if "w4a8" in case else "W4A16_AWQ"
    wanted = {"quant_algo": algorithm, "has_zero_point": zeros, "pre_quant_scale": smoothed}
    assert {key: settings[key] for key in wanted} == wanted
    ranks = expected(values, tp=2, multiple=settings["group_size"])
    config = read_json(tmp_path / "config.json")
    assert config["intermediate_size"] == 2 * len(ranks[0][f"{LAYER}mlp.fc.weight"])
    assert config["dtype"] in ("float16", "bfloat16")
    for rank, wanted in zip(ranks_in(tmp_path), ranks, strict=True):
        assert (f"{LAYER}attention.qkv.prequant_scaling_factor" in rank) == smoothed
        found = decoded(rank)
        for name, tensor in wanted.items():
            # Zero points, input scales and float weights are rounded to the engine's 16 bits.
            rounding = torch.finfo(getattr(torch, config["dtype"])).eps * (zeros or smoothed)
            limit = rounding * float(tensor.abs().max())
            torch.testing.assert_close(found[name], tensor, rtol=1e-6, atol=limit, msg=name)


def test_w4a8_has_the_largest_second_scale_of_fused_parts(reference, tmp_path):
    def spread(tensors):
        tensors[f"{HF_LAYER}self_attn.k_proj.weight_scale_2"] *= 2
        tensors[f"{HF_LAYER}self_attn.v_proj.input_scale"] *= 3

    source = rewrite(reference("modelopt-w4a8-awq")[0], tmp_path / "hf", spread)
    convert(source, tmp_path / "trt", tp=2)
    hf, rank = stored(source), ranks_in(tmp_path / "trt")[1]
    for module, parts in (("attention.qkv", QKV), ("mlp.proj", ("mlp.down_proj",))):
        for kind, name in (
            ("weight_scale_2", "weights_scaling_factor_2"),
            ("input_scale", "activation_scaling_factor"),
        ):
            assert rank[f"{LAYER}{module}.{name}"].tolist() == [own(hf, *parts, kind=kind).max()]


def test_smoothquant_keeps_its_integers_and_needs_a_symmetric_input_scale(reference, tmp_path):
    source, values = reference("modelopt-int8-smoothquant")
    assert convert(source, tmp_path / "trt", tp=4)["quant_algo"] == SMOOTH_QUANT
    assert_decodes(tmp_path / "trt", expected(values, tp=4))
    found = ranks_in(tmp_path / "trt")[3][f"{LAYER}attention.qkv.activation_scaling_factor"]
    assert found.tolist() == [own(stored(source), *QKV, kind="input_scale").max()]

    point = {f"{HF_LAYER}mlp.down_proj.input_zero_point": torch.ones(1, dtype=torch.int8)}
    shifted = rewrite(source, tmp_path / "hf", lambda tensors: tensors.update(point))
    for refused in (shifted, reference("modelopt-int8")[0]):
        with pytest.raises(dcp_hf.Error, match=r"quantized otherwise(.|\n)*mlp.proj"):
            convert(refused, tmp_path / "out")


def test_mixed_precision_lists_its_layers_and_an_exclusion_dequantizes(reference, tmp_path):
    source, values = reference("modelopt-mixed")
    with pytest.raises(dcp_hf.Error, match=r"quantized otherwise(.|\n)*layers.1.mlp.proj"):
        convert(source, tmp_path)
    settings = convert(source, tmp_path, tp=2, exclude=["*.1.mlp.*"], kv_cache="fp8")
    assert settings == {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8"}
    layers = {f"{LAYER}attention.{name}": {"quant_algo": "FP8"} for name in ("qkv", "dense")}
    for name in ("fc", "gate", "proj"):
        layers[f"{LAYER}mlp.{name}"] = {"quant_algo": "NVFP4", "group_size": 16}
    assert read_json(tmp_path / "quant_cfg.json") == settings | {"quantized_layers": layers}
    values = {n: t.bfloat16() if ".1.mlp" in n else t for n, t in values.items()}
    assert_decodes(tmp_path, expected(values, tp=2), ("0.attention.qkv",))


@pytest.mark.parametrize("case", ["ct-fp8-channel", "modelopt-fp8-channel"])
def test_fp8_by_row_converts_back_bit_for_bit(reference, tmp_path, case):
    source, _ = reference(case)
    assert convert(source, tmp_path / "trt", tp=2)["quant_algo"] == ROWWISE
    dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    assert_stores(tmp_path / "back", stored(source))


ATTENTION = [f"{HF_LAYER}self_attn.{name}_proj" for name in "koqv"]


def assert_transformers_loads(folder, values):
    """transformers finds every tensor that the config implies, and decodes them to `values`."""
    decoding = transformers.CompressedTensorsConfig(run_compressed=False)
    state = pretrained(folder, dtype=torch.float32, quantization_config=decoding).state_dict()
    for name, tensor in values.items():
        # The weights that were dequantized have been rounded to bfloat16.
        torch.testing.assert_close(state[name].float(), tensor.float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("named", [False, True], ids=["by its manifest", "with a source"])
def test_excluded_modules_come_back_listed_or_else_quantized_again(reference, tmp_path, named):
    (source, values), options = reference("ct-fp8-channel"), {"exclude": "*.attention.*"}
    convert(source, tmp_path / "trt", **options)
    back = {"layout": "trtllm", "source": source, "quantize": "source", **options} if named else {}
    dcp_hf.convert(tmp_path / "trt", tmp_path / "back", **back)
    settings = read_json(tmp_path / "back/config.json")["quantization_config"]
    assert settings["ignore"] == ["lm_head", *([] if named else ATTENTION)]
    assert_transformers_loads(tmp_path / "back", values)


def test_a_quantized_head_comes_back_listed_as_unquantized(reference, tmp_path):
    source, values = reference("ct-fp8-channel")
    head = values["lm_head.weight"].float()
    scale = head.abs().amax(1, keepdim=True) / 448
    tensors = {"lm_head.weight": (head / scale).to(fp8.E4M3), "lm_head.weight_scale": scale}
    settings = read_json(source / "config.json")["quantization_config"] | {"ignore": []}
    hf = rewrite(source, tmp_path / "hf", lambda t: t.update(tensors), quantization_config=settings)
    convert(hf, tmp_path / "trt")
    dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    head = tensors["lm_head.weight"].float() * scale
    assert_transformers_loads(tmp_path / "back", values | {"lm_head.weight": head})


@pytest.mark.parametrize("in_config", [True, False])
def test_modelopts_own_file_lists_the_excluded_modules_too(reference, tmp_path, in_config):
    source = shutil.copytree(reference("modelopt-fp8-channel")[0], tmp_path / "hf")
    config = read_json(source / "config.json")
    if not in_config:
        del config["quantization_config"]
        (source / "config.json").write_text(json.dumps(config))
    convert(source, tmp_path / "trt", exclude="*.attention.*")
    dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    wanted = read_json(source / "hf_quant_config.json")
    wanted["quantization"]["exclude_modules"] += ATTENTION
    assert read_json(tmp_path / "back/hf_quant_config.json") == wanted
    if in_config:
        config["quantization_config"]["ignore"] += ATTENTION
    found = read_json(tmp_path / "back/config.json")
    assert found.get("quantization_config") == config.get("quantization_config")


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("ct-fp8-channel", {"exclude": "*"}),
        ("modelopt-fp8-side-file", {"exclude": "*"}),
        ("modelopt-fp8-side-file", {"dtype": "bfloat16", "kv_cache": "fp8"}),
    ],
)
def test_a_model_that_was_wholly_dequantized_comes_back_without_settings(
    reference, tmp_path, case, options
):
    source, values = reference(case)
    convert(source, tmp_path / "trt", **options)
    dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    assert "quantization_config" not in read_json(tmp_path / "back/config.json")
    assert not (tmp_path / "back/hf_quant_config.json").exists()
    state = pretrained(tmp_path / "back", dtype=torch.float32).state_dict()
    for name, tensor in values.items():
        torch.testing.assert_close(state[name], tensor.float(), rtol=2**-7, atol=0)


@pytest.mark.parametrize("case", ["modelopt-fp8", "modelopt-fp8-side-file", "cache only"])
def test_merged_kv_cache_scales_are_given_as_the_reason_for_a_refusal(reference, tmp_path, case):
    if case == "cache only":
        source, values = reference("modelopt-fp8")
        scales = {n: t for n, t in stored(source).items() if n.endswith(("k_scale", "v_scale"))}
        source = rewrite(source, tmp_path / "hf", lambda t: (t.clear(), t.update(values | scales)))
    else:
        source, _ = reference(case)
    convert(source, tmp_path / "trt", **({} if case == "cache only" else {"exclude": "*.mlp.*"}))
    with pytest.raises(dcp_hf.Error, match="do not keep these weights or scales") as refusal:
        dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    assert "k_proj.k_scale" in str(refusal.value)
    assert "does not know" not in str(refusal.value)


@pytest.mark.parametrize("dropped", ["cache", "inputs"])
def test_the_way_back_promises_no_scale_that_the_rank_files_dropped(reference, tmp_path, dropped):
    source, values = reference("ct-fp8-channel")
    settings = read_json(source / "config.json")["quantization_config"]
    static = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    modules = [n.removesuffix(".weight_scale") for n in stored(source) if n.endswith("_scale")]
    if dropped == "cache":
        settings["kv_cache_scheme"], options = static, {"kv_cache": "float"}
        names = [f"{m[:-5]}_scale" for m in modules if m.endswith(("k_proj", "v_proj"))]
    else:
        settings["config_groups"]["group_0"]["input_activations"], options = static, {}
        names = [f"{module}.input_scale" for module in modules]
    added = {name: torch.tensor([0.25]) for name in names}
    hf = rewrite(source, tmp_path / "hf", lambda t: t.update(added), quantization_config=settings)
    assert convert(hf, tmp_path / "trt", **options)["quant_algo"] == ROWWISE

    dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    assert_transformers_loads(tmp_path / "back", values)
    found = read_json(tmp_path / "back/config.json")["quantization_config"]
    inputs = found["config_groups"]["group_0"]["input_activations"]
    assert (found["kv_cache_scheme"], inputs["dynamic"], inputs["strategy"]) == (
        None,
        True,
        "token",
    )


def test_modelopts_own_file_promises_no_dropped_scale_either(reference, tmp_path):
    source = shutil.copytree(reference("modelopt-fp8-channel")[0], tmp_path / "hf")
    stated = read_json(source / "hf_quant_config.json")
    stated["quantization"] |= {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    (source / "hf_quant_config.json").write_text(json.dumps(stated))
    config = read_json(source / "config.json")
    del config["quantization_config"]
    (source / "config.json").write_text(json.dumps(config))
    convert(source, tmp_path / "trt", kv_cache="float")
    dcp_hf.convert(tmp_path / "trt", tmp_path / "back")
    found = read_json(tmp_path / "back/hf_quant_config.json")
    changed = {"quant_algo": ROWWISE, "kv_cache_quant_algo": None}
    assert found["quantization"] == stated["quantization"] | changed


def test_a_tensors_scale_that_was_repeated_for_each_row_does_not_convert_back(reference, tmp_path):
    assert convert(reference("fp8-tensor")[0], tmp_path / "trt")["quant_algo"] == ROWWISE
    with pytest.raises(dcp_hf.Error, match="do not keep these weights or scales"):
        dcp_hf.convert(tmp_path / "trt", tmp_path / "back")


def test_rowwise_excludes_whole_blocks_with_their_norms(reference, tmp_path):
    source, _ = reference("ct-fp8-channel")
    with pytest.raises(dcp_hf.Error, match="only for whole"):
        convert(source, tmp_path, exclude="*.qkv")
    globs = convert(source, tmp_path, exclude="*.attention.*")["exclude_modules"]
    modules = ("input_layernorm", "attention", "post_layernorm", "mlp")
    excluded = [any(fnmatchcase(LAYER + name, glob) for glob in globs) for name in modules]
    assert excluded == [True, True, False, False]
    assert ranks_in(tmp_path)[0][f"{LAYER}attention.qkv.weight"].dtype == torch.bfloat16


def test_kv_cache_scales_are_merged_and_never_used_for_another_type(reference, tmp_path):
    source, _ = reference("ct-fp8-tensor")
    scheme = read_json(source / "config.json")["quantization_config"]

    def with_cache(folder, scales, **cache):
        added = {f"{HF_LAYER}self_attn.{n}_scale": torch.tensor([s]) for n, s in scales.items()}
        settings = scheme | {"kv_cache_scheme": {"num_bits": 8, "symmetric": True} | cache}
        return rewrite(
            source, tmp_path / folder, lambda t: t.update(added), quantization_config=settings
        )

    floats = with_cache("floats", {"k": 0.25, "v": 0.75}, type="float")
    integers = with_cache("integers", {"k": 0.5, "v": 0.125}, type="int")
    for hf, options, algorithm, scale in (
        (floats, {}, "FP8", [0.75]),
        (floats, {"kv_cache": "float"}, None, []),
        (floats, {"dtype": "float16"}, None, []),
        (floats, {"dtype": "float16", "kv_cache": "fp8"}, "FP8", [0.75]),
        (integers, {}, "INT8", [0.5]),
        (integers, {"kv_cache": "fp8"}, "FP8", [1.0]),
        (integers, {"dtype": "float16", "kv_cache": "int8"}, "INT8", [0.5]),
    ):
        settings = convert(hf, tmp_path / "out", overwrite=True, **options)
        found = ranks_in(tmp_path / "out")[0].get(f"{LAYER}attention.kv_cache_scaling_factor", [])
        assert (settings["kv_cache_quant_algo"], list(found)) == (algorithm, scale)
    for named, hf in (
        ("is float4", with_cache("fp4", {"k": 1.0, "v": 1.0}, type="float", num_bits=4)),
        ("lacks the scales", with_cache("bare", {}, type="int")),
    ):
        with pytest.raises(dcp_hf.Error, match=named):
            convert(hf, tmp_path / "refused")
    with pytest.raises(dcp_hf.Error, match="calibrated for one"):
        convert(floats, tmp_path / "refused", kv_cache="int8")


def encode(algorithm, shape, generator):
    """Returns random quantized data and scales as ModelOpt stores them, and their values."""

    def scales(*shape):
        return 0.01 + 0.01 * torch.rand(shape, generator=generator)

    rows, columns = shape
    nibbles = torch.randint(16, shape, generator=generator, dtype=torch.uint8)
    if algorithm == "W4A16_AWQ":
        scale, factors = scales(rows, columns // 64), torch.linspace(1, 2, columns).half().float()
        values = (nibbles - 16.0 * (nibbles > 7)) * scale.repeat_interleave(64, 1) * factors
        qdata = nibbles[::2] + 16 * nibbles[1::2]
        return {"weight": qdata, "weight_scale": scale, "pre_quant_scale": factors}, values
    whole, inputs = scales(), {"input_scale": scales()}
    if algorithm == SMOOTH_QUANT:
        qdata, scale = nibbles.to(torch.int8), scales(rows)
        return {"weight": qdata, "weight_scale": scale, **inputs}, qdata * scale[:, None]
    if algorithm == "FP8":
        qdata = (100 * torch.randn(shape, generator=generator)).clamp(-448, 448).to(fp8.E4M3)
        return {"weight": qdata, "weight_scale": whole, **inputs}, qdata.float() * whole
    blocks, qdata = (
        (1000 * scales(rows, columns // 16)).to(fp8.E4M3),
        nibbles[:, ::2] + 16 * nibbles[:, 1::2],
    )
    values = FP4[nibbles.long()] * (blocks.float() * whole).repeat_interleave(16, 1)
    return {"weight": qdata, "weight_scale": blocks, "weight_scale_2": whole, **inputs}, values


def quantized_moe(specimen, folder, algorithm):
    """Qwen2-MoE with its attention left in float, and the values of its weights."""
    widths = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
    plain = specimen(
        "qwen2_moe", mlp_only_layers=(), hidden_size=256, num_hidden_layers=2, **widths
    )
    values, generator = {n: t.half() for n, t in stored(plain.path).items()}, torch.Generator()

    def edit(tensors):
        tensors.update(values)
        for name in sorted(n for n in values if "expert" in n and n.endswith("_proj.weight")):
            parts, values[name] = encode(algorithm, values[name].shape, generator)
            tensors.update({name.removesuffix("weight") + k: t for k, t in parts.items()})

    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 64}
    return rewrite(plain.path, folder, edit, quantization_config=settings, dtype="float16"), values


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4", "W4A16_AWQ"])
def test_each_expert_has_a_scale_and_all_share_their_input_scale(specimen, tmp_path, algorithm):
    source, values = quantized_moe(specimen, tmp_path / "hf", algorithm)
    settings = convert(source, tmp_path / "trt", tp=4, ep=2, pp=2)
    assert settings["quant_algo"] == algorithm
    assert f"{LAYER}attention.qkv*" in settings["exclude_modules"]
    rounded = () if algorithm == "W4A16_AWQ" else ("fc",)
    assert_decodes(tmp_path / "trt", expected(values, tp=4, ep=2, pp=2), rounded)
    if rounded:
        hf, rank = stored(source), ranks_in(tmp_path / "trt")[1]
        experts = [[f"mlp.experts.{n}.{part}_proj" for part in ("up", "gate")] for n in range(4)]
        suffix = "_2" * (algorithm == "NVFP4")
        scales = [own(hf, *parts, kind=f"weight_scale{suffix}").max() for parts in experts[2:]]
        assert list(rank[f"{LAYER}mlp.fc.weights_scaling_factor{suffix}"].flatten()) == scales
        inputs = max(own(hf, *parts, kind="input_scale").max() for parts in experts)
        assert rank[f"{LAYER}mlp.fc.activation_scaling_factor"] == inputs
    with pytest.raises(dcp_hf.Error, match="do not keep these weights"):
        dcp_hf.convert(tmp_path / "trt", tmp_path / "back")


def test_what_tensorrt_llm_has_no_kernel_for_is_refused(reference, specimen, tmp_path):
    def lacking(suffix):
        return lambda tensors: [
            tensors.pop(name) for name in list(tensors) if name.endswith(suffix)
        ]

    def dequantize_k(tensors):
        lacking(("k_proj.weight_scale", "k_proj.input_scale"))(tensors)
        tensors[f"{HF_LAYER}self_attn.k_proj.weight"] = torch.randn(128, 256)

    def resmooth(tensors):
        tensors[f"{HF_LAYER}mlp.experts.3.up_proj.pre_quant_scale"] *= 2

    static, out = reference("ct-fp8-tensor")[0], tmp_path / "out"
    awq, _ = quantized_moe(specimen, tmp_path / "awq", "W4A16_AWQ")
    moe, _ = quantized_moe(specimen, tmp_path / "moe", "FP8")
    nvfp4 = reference("modelopt-nvfp4")[0]
    others = (
        "fp8-block",
        "ct-mxfp4",
        "ct-int8-channel",
        "ct-int4-group-asymmetric",
        "gptq-desc-act",
    )
    for named, source, options in (
        *(("quantized otherwise", reference(case)[0], {}) for case in others),
        ("quantized otherwise", rewrite(nvfp4, tmp_path / "a", lacking("input_scale")), {}),
        ("not quantized alike", rewrite(static, tmp_path / "b", dequantize_k), {}),
        ("without experts", rewrite(moe, tmp_path / "c", lacking("input_scale")), {}),
        ("config.json implies", rewrite(static, tmp_path / "d", intermediate_size=256), {}),
        ("for routed experts", quantized_moe(specimen, tmp_path / "f", SMOOTH_QUANT)[0], {}),
        ("starts from float", static, {"weight_only": "int8"}),
        ("multiple of 128", reference("modelopt-w4a16-awq")[0], {"tp": 4}),
    ):
        with pytest.raises(dcp_hf.Error, match=named):
            convert(source, out, **options)
        assert not out.exists()
    with pytest.raises(dcp_hf.Error, match="differ in their pre_quant_scale"):
        convert(rewrite(awq, tmp_path / "e", resmooth), out)
    assert not list(out.glob("*.safetensors"))

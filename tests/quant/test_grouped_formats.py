"""Saves in INT4, NVFP4 and MXFP8, judged by compressed-tensors and by plain torch."""

import json
import math
import random

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import dcp_hf
from dcp_hf.cli import main
from tests.support import fp8
from tests.support.hosts import save_as, states_of
from tests.support.loading import blanks, load, stored
from tests.support.quantized import SIZES, cut_at_random, quantized
from tests.support.saving import assert_stores, files_of, pretrained, read_json, refused, save

PRESETS = {"int4": "W4A16", "nvfp4": "NVFP4A16", "mxfp8": "MXFP8"}
ATTENTION = [f"a.{each}_proj.weight" for each in "qkvo"]


@pytest.mark.parametrize("quantize", ["int4-g32", "nvfp4", "mxfp8"])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.long) for n in range(2, 16))]
)
def test_the_bytes_do_not_depend_on_how_groups_and_fused_weights_are_cut(quantize, seed, tmp_path):
    chance = random.Random(seed)
    tensors = {
        name: (chance.random() * fp8.uneven(chance.randint(1, 9), 96, seed=seed + n)).bfloat16()
        for n, name in enumerate(ATTENTION)
    }
    tensors[ATTENTION[3]][:, : 96 * (seed % 2) + 40] = 0
    states = states_of(tensors, cut_at_random(tensors, 3, chance), 3)

    save_as(
        states, "aab", tmp_path, quantize=quantize, memory_budget=chance.choice(["4KiB", "1GB"])
    )

    assert_stores(tmp_path, quantized(tensors, quantize))


def test_fused_weights_on_different_ranks_share_a_scale_and_stage_three_numbers(tmp_path):
    tensors = {name: fp8.uneven(4, 32, seed=n) * 3**n for n, name in enumerate(ATTENTION[:3])}
    boxes = [(name, (slice(0, 4), slice(0, 32)), {n}) for n, name in enumerate(tensors)]

    reports = save_as(states_of(tensors, boxes, 3), "aaa", tmp_path, quantize="nvfp4")

    scales = {stored(tmp_path)[f"{name}_global_scale"].item() for name in tensors}
    assert scales == {(torch.tensor(448 * 6.0) / tensors[ATTENTION[2]].abs().max()).item()}
    assert [report.bytes_staged for report in reports] == [12] * 3


def decompressed(state, scheme, format):
    return BaseCompressor.get_value_from_registry(format).decompress(state, scheme)["weight"]


@pytest.mark.parametrize("quantize", PRESETS)
@pytest.mark.parametrize("kind", ["normal", "uneven", "heavy tails"])
def test_the_error_is_no_larger_than_that_of_compressed_tensors(quantize, kind, tmp_path):
    weight = torch.randn(128, 1024, generator=torch.Generator().manual_seed(1))
    weight = {"normal": weight, "uneven": fp8.uneven(128, 1024), "heavy tails": weight**3}[kind]
    weight = (0.02 * weight).bfloat16()

    save({"a.weight": weight}, tmp_path, quantize=quantize, config={"dtype": "bfloat16"})

    settings = read_json(tmp_path / "config.json")["quantization_config"]
    (written,) = QuantizationConfig.model_validate(settings).config_groups.values()
    scheme, format = preset_name_to_scheme(PRESETS[quantize], ["Linear"]), settings["format"]
    for field in ("num_bits", "type", "strategy", "group_size", "symmetric", "scale_dtype"):
        assert getattr(written.weights, field) == getattr(scheme.weights, field)
    low, high = weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    state = {"weight": weight}
    if quantize == "nvfp4":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    state["weight_scale"], _ = calculate_qparams(
        low, high, scheme.weights, state.get("weight_global_scale")
    )
    theirs = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
    ours = {name.removeprefix("a."): tensor for name, tensor in stored(tmp_path).items()}
    assert {n: (t.shape, t.dtype) for n, t in ours.items()} == {
        n: (t.shape, t.dtype) for n, t in theirs.items()
    }
    read, rounded = decompressed(ours, written, format), decompressed(theirs, scheme, format)
    assert (read.double() - weight).norm() <= (rounded.double() - weight).norm()
    load(found := {"a.weight": torch.empty_like(weight)}, tmp_path)
    assert torch.equal(found["a.weight"], read)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_the_command_writes_nvfp4_that_transformers_reads(saved, tmp_path):
    checkpoint = saved("qwen3", **SIZES)

    assert not main(["convert", str(checkpoint.path), str(tmp_path), "--quantize", "nvfp4"])

    assert_stores(tmp_path, quantized(stored(checkpoint.path), "nvfp4"))
    dequantizing = transformers.CompressedTensorsConfig(run_compressed=False)
    theirs = pretrained(tmp_path, dtype=torch.bfloat16, quantization_config=dequantizing)
    load(ours := blanks(theirs.state_dict()), tmp_path)
    torch.testing.assert_close(ours, theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("quantize", ["nvfp4", "mxfp8"])
def test_a_save_warns_of_the_experts_that_transformers_misreads(quantize, tmp_path):
    state = {f"mlp.experts.{n}.up_proj.weight": fp8.uneven(4, 32, seed=n) for n in range(2)}
    with pytest.warns(UserWarning, match="transformers 5.27"):
        save(state, tmp_path, quantize=quantize)
    assert_stores(tmp_path, quantized(state, quantize))


@pytest.mark.parametrize("quantize", PRESETS)
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_value_that_is_not_finite_is_refused_on_every_rank(quantize, value, tmp_path):
    tensors = {"a.weight": torch.ones(4, 128)}
    tensors["a.weight"][3, 100] = value
    boxes = [
        ("a.weight", (slice(0, 4), slice(*at)), {r}) for r, at in enumerate([(0, 99), (99, 128)])
    ]

    with pytest.raises(dcp_hf.Error, match=r"a\.weight holds a NaN or an infinity"):
        save_as(states_of(tensors, boxes, 2), "aa", tmp_path, quantize=quantize)

    assert files_of(tmp_path) == {}


def test_tiny_values_in_fp16_get_a_scale_above_zero(tmp_path):
    weight = torch.full((1, 32), 2**-24, dtype=torch.float16)
    save({"a.weight": weight}, tmp_path, quantize="int4-g32")
    load(found := blanks({"a.weight": weight}), tmp_path)
    assert torch.equal(found["a.weight"], weight)


@pytest.mark.parametrize(
    ("quantize", "inputs", "remedy"),
    [("int4", 192, "int4-g64"), ("mxfp8", 48, "nvfp4"), ("nvfp4", 40, "fp8")],
)
def test_a_shape_without_whole_groups_is_refused_with_a_scheme_that_fits(
    quantize, inputs, remedy, tmp_path
):
    state = {"a.weight": torch.ones(2, 128), "b.weight": torch.ones(2, inputs)}
    state["embed.weight"] = torch.ones(2, 7)

    message = refused(state, tmp_path, quantize=quantize)

    assert f"b.weight has {inputs}" in message and repr(remedy) in message
    assert "a.weight" not in message and "embed" not in message and not files_of(tmp_path)
    save(state, tmp_path, quantize=remedy)
    assert "b.weight_scale" in json.dumps(list(stored(tmp_path)))


@pytest.mark.parametrize("quantize", ["awq", "gptq", "int4-awq", "w4a8", "smoothquant"])
def test_a_scheme_that_needs_calibration_is_refused_by_name(quantize, tmp_path, capsys):
    with pytest.raises(dcp_hf.Error, match=f"'{quantize}' needs calibration data"):
        dcp_hf.HFWriter(tmp_path, quantize=quantize)
    assert main(["convert", str(tmp_path), str(tmp_path / "out"), "--quantize", quantize]) == 2
    assert "needs calibration data" in capsys.readouterr().err

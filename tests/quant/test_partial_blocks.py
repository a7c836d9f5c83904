"""On a CPU, transformers reads an FP8 save of any width, or else the save is refused."""

import warnings

import pytest
import torch

import dcp_hf
from tests.support import fp8
from tests.support.loading import stored
from tests.support.saving import pretrained, read_json, save

SIZES = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


def block_of(folder):
    return read_json(folder / "config.json")["quantization_config"]["weight_block_size"]


@pytest.mark.parametrize("width", [192, 576])
def test_an_odd_multiple_of_64_gets_blocks_that_transformers_reads(width, saved, tmp_path):
    checkpoint = saved("llama", **SIZES, hidden_size=width, intermediate_size=320)

    with warnings.catch_warnings(action="error"):
        dcp_hf.convert(checkpoint.path, tmp_path / "once", quantize="fp8")
        dcp_hf.convert(tmp_path / "once", tmp_path / "twice", quantize="fp8")

    assert block_of(tmp_path / "once") == block_of(tmp_path / "twice") == [64, 64]
    assert sum(tensor.dtype == fp8.E4M3 for tensor in stored(tmp_path / "twice").values()) == 7
    found = pretrained(tmp_path / "twice", dtype=torch.float32).state_dict()
    # E4M3 has three bits after the point, and its subnormal steps are far below the tolerance.
    torch.testing.assert_close(found, checkpoint.state, rtol=2**-4 * 1.001, atol=1e-5)


def test_an_export_keeps_the_blocks_that_an_engine_has(saved, tmp_path):
    checkpoint = saved("llama", **SIZES, hidden_size=192, intermediate_size=320)
    dcp_hf.convert(checkpoint.path, tmp_path, quantize="fp8")
    for source, grid in ((checkpoint.path, (3, 2)), (tmp_path, (5, 3))):
        buckets = dcp_hf.export_weights(checkpoint.state, source=source, quantize="fp8")
        tensors = {name: tensor for bucket in buckets for name, tensor in dict(bucket).items()}
        assert tensors["model.layers.0.mlp.up_proj.weight_scale_inv"].shape == grid


def test_data_in_blocks_of_128_keeps_its_bytes(tmp_path):
    qdata, scales = fp8.quantize(fp8.uneven(192, 192))
    state, config = {"a.weight": qdata, "a.weight_scale_inv": scales}, {"hidden_size": 192}

    save(state, tmp_path / "held", config=config, quantize="fp8")
    dcp_hf.convert(tmp_path / "held", tmp_path / "carried", quantize="fp8")

    assert all(fp8.same_bits(t, stored(tmp_path / "carried")[n]) for n, t in state.items())


def assert_loads(checkpoint, folder):
    with warnings.catch_warnings(action="error"):
        dcp_hf.convert(checkpoint.path, folder, quantize="fp8")
    found = pretrained(folder, dtype=torch.float32).state_dict()
    torch.testing.assert_close(found, checkpoint.state, rtol=2**-4 * 1.001, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "sizes", "side"),
    [
        ("llama", {"hidden_size": 160}, 32),
        ("qwen3_moe", {"hidden_size": 128, "moe_intermediate_size": 192}, 64),
    ],
)
def test_blocks_shrink_to_fit_the_width_and_the_experts(family, sizes, side, saved, tmp_path):
    assert_loads(saved(family, **SIZES, **sizes), tmp_path)
    assert block_of(tmp_path) == [side, side]


def test_a_width_that_no_block_fits_is_refused_with_a_remedy(saved, tmp_path):
    checkpoint = saved("llama", **SIZES, hidden_size=136)
    with pytest.raises(dcp_hf.Error, match=r"partial blocks.*136.*fp8-channel"):
        dcp_hf.convert(checkpoint.path, tmp_path, quantize="fp8")
    dcp_hf.convert(checkpoint.path, tmp_path, quantize="fp8-channel")


def latent(saved, rows):
    return saved("deepseek_v3", kv_lora_rank=rows - 64, qk_rope_head_dim=64)


def scaled_layers(folder):
    return {name.split(".")[-2] for name in stored(folder) if "scale_inv" in name}


def test_a_latent_projection_that_transformers_would_misread_is_left(saved, tmp_path):
    assert_loads(latent(saved, 288), tmp_path)
    assert {"q_a_proj", "kv_a_proj_with_mqa", "o_proj"} & scaled_layers(tmp_path) == {"o_proj"}


def test_deepseeks_own_latent_projection_is_quantized_and_never_misread(saved, tmp_path):
    with pytest.warns(UserWarning, match=r"partial block.*fp8-channel.*\n.*kv_a_proj_with_mqa"):
        dcp_hf.convert(latent(saved, 576).path, tmp_path / "once", quantize="fp8")
    with warnings.catch_warnings(action="error"):
        dcp_hf.convert(tmp_path / "once", tmp_path / "twice", quantize="fp8")

    assert {"q_a_proj", "kv_a_proj_with_mqa"} <= scaled_layers(tmp_path / "twice")
    with pytest.raises(RuntimeError, match="conversion"):
        pretrained(tmp_path / "twice")

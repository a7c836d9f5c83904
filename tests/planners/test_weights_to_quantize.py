"""`quantize=` leaves what models' own releases leave, and lists it."""

import json

import pytest
import torch

import dcp_hf
from tests.support import fp8
from tests.support.loading import rewrite, stored
from tests.support.saving import read_json, save

LAYER = "model.layers.0."
LEFT = [
    *("mtp.fc", "mtp.fc_hidden", "model.layers.61.eh_proj", "model.mtp_linear_proj.0"),
    *("model.mtp_layers.0.input_proj", "model.layers.61.shared_head.head"),
    *(LAYER + name for name in ("mlp.gate", "mlp.gate.wg", "mlp.router", "mlp.shared_expert_gate")),
    *(LAYER + f"linear_attn.in_proj_{name}" for name in ("a", "b", "ba")),
    *(LAYER + f"self_attn.{name}_proj" for name in ("b", "f_a", "f_b", "g_a", "g_b")),
    *(LAYER + f"self_attn.{name}" for name in ("indexer.weights_proj", "compressor.wkv")),
    *("model.visual.blocks.0.attn.qkv", "mlp1.1", "vpm.encoder.layers.0.mlp.fc1"),
    *("transformer.output_layer", "v_head.summary", "lm_head"),
]
QUANTIZED = [
    *("mtp.layers.0.self_attn.q_proj", "model.mtp_block.0.mlp.up_proj"),
    *(LAYER + f"mlp.{name}" for name in ("gate_proj", "shared_expert.gate_proj", "fc1", "c_fc")),
    *(LAYER + f"linear_attn.{name}" for name in ("in_proj_qkvz", "in_proj_z", "out_proj")),
    *(LAYER + f"self_attn.{name}" for name in ("q_a_proj", "kv_b_proj", "indexer.wk")),
]


def quantized_in(folder):
    tensors = stored(folder).items()
    return {n.rpartition(".")[0] for n, t in tensors if "scale" not in n and t.itemsize == 1}


def listed_in(folder):
    settings = read_json(folder / "config.json")["quantization_config"]
    return set(settings.get("modules_to_not_convert") or settings["ignore"])


@pytest.mark.parametrize("quantize", ["fp8", "fp8-channel", "mxfp4"])
def test_what_releases_leave_is_left_and_listed(tmp_path, quantize):
    state = {f"{name}.weight": fp8.uneven(8, 32).bfloat16() for name in [*LEFT, *QUANTIZED]}
    save(state, tmp_path, quantize=quantize)
    assert quantized_in(tmp_path) == set(QUANTIZED)
    assert listed_in(tmp_path) == set(LEFT)


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_a_projection_that_is_trained_in_fp8_is_still_saved_as_values(tmp_path, quantize):
    qdata, scales = fp8.quantize(fp8.uneven(8, 32))
    state = {"norm.weight": torch.ones(32)}
    for name in ("mtp.fc", "mtp.layers.0.mlp.up_proj"):
        state |= {f"{name}.weight": qdata.clone(), f"{name}.weight_scale_inv": scales.clone()}
    save(state, tmp_path, config={"hidden_size": 32}, quantize=quantize)
    assert quantized_in(tmp_path) == {"mtp.layers.0.mlp.up_proj"}
    assert "mtp.fc" in listed_in(tmp_path)
    assert torch.equal(stored(tmp_path)["mtp.fc.weight"], fp8.dequantize(qdata, scales))


def test_what_an_fp8_source_leaves_is_left_in_another_fp8_scheme(saved, tmp_path):
    def encode(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            tensors[name], tensors[f"{name}_scale_inv"] = fp8.quantize(tensors[name])

    source = saved("llama").path
    release = rewrite(source, tmp_path / "in", encode, quantization_config=fp8.settings())
    dcp_hf.convert(release, tmp_path / "out", quantize="fp8-channel")
    assert quantized_in(tmp_path / "out") == quantized_in(release)
    assert f"{LAYER}self_attn.q_proj" in listed_in(tmp_path / "out")


def test_a_new_layer_joins_the_exclusions_of_modelopt_s_own_file(tmp_path):
    qdata, scale = fp8.quantize(fp8.uneven(8, 32))
    state = {"up.weight": qdata, "up.weight_scale": scale.reshape(())}
    source = fp8.write(tmp_path / "in", state)
    settings = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
    (source / "hf_quant_config.json").write_text(json.dumps(settings))
    save(state | {"new.weight": torch.ones(2, 32)}, tmp_path / "out", source=source)
    written = read_json(tmp_path / "out" / "hf_quant_config.json")["quantization"]
    assert written == {"quant_algo": "FP8", "exclude_modules": ["lm_head", "new"]}

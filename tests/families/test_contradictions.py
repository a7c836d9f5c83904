"""The error for a tensor that contradicts config.json names the tensor and the field."""

import json

import pytest
import torch

import dcp_hf
from dcp_hf.cli import main
from harness import worlds
from tests.support.loading import refusal, rewrite


def with_field(source, folder, key, value):
    """Copies a checkpoint with one of its language model's fields changed, or removed if None."""
    config = json.loads((source / "config.json").read_text())
    text = config.get("text_config", config)
    text.pop(key) if value is None else text.update({key: value})
    (rewrite(source, folder) / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("family", "key", "value", "tensor", "fields"),
    [
        ("hy_v3", "num_shared_experts", 3, "shared_mlp.up_proj", "num_shared_experts=3"),
        ("hy_v3", "num_key_value_heads", None, "k_proj", "num_key_value_heads=8 by default"),
        ("nemotron_h", "ssm_state_size", 7, "mixer.in_proj", "ssm_state_size=7"),
        ("deepseek_v4", "o_lora_rank", 8, "attn.wo_b", "o_lora_rank=8"),
        ("gemma4", "moe_intermediate_size", 9, "experts.down", "text_config.moe_intermediate_size"),
    ],
)
def test_inspect_names_them(family, key, value, tensor, fields, specimen, tmp_path, capsys):
    path = with_field(specimen(family).path, tmp_path / "copy", key, value)

    assert main(["inspect", str(path)]) != 0

    line = next(line for line in capsys.readouterr().out.splitlines() if tensor in line)
    assert fields in line
    # That is the size of the tensor's other dimension.
    assert "hidden_size" not in line


def refused_by_megatron(path):
    from harness import cpu_megatron

    chunks = cpu_megatron.build(path, cpu_megatron.Parallel())
    return refusal(dcp_hf.megatron.state_dict(chunks), path)


def test_a_load_and_a_conversion_name_them(specimen, tmp_path):
    path = with_field(specimen("hy_v3").path, tmp_path / "copy", "intermediate_size", 50)

    (loading,) = worlds.run(1, refused_by_megatron, path)
    with pytest.raises(dcp_hf.Error) as converting:
        dcp_hf.convert(path, tmp_path / "out", to="megatron")

    for message in (loading, str(converting.value)):
        line = next(line for line in message.splitlines() if "layers.0.mlp.up_proj.weight" in line)
        assert line.endswith("not (50, 32) (from intermediate_size=50)")


@pytest.mark.parametrize(
    ("family", "key", "value", "ending"),
    [
        ("hy_v3", "num_hidden_layers", 5, "input_layernorm.weight (from num_hidden_layers=5)"),
        ("mixtral", "num_local_experts", 5, "experts.4.w1.weight (from num_local_experts=5)"),
        ("glm4_moe", "first_k_dense_replace", 0, "gate.weight (from first_k_dense_replace=0)"),
        ("gemma2", "attention_bias", True, "q_proj.bias (from attention_bias=true)"),
        ("gemma2", "tie_word_embeddings", False, "head.weight (from tie_word_embeddings=false)"),
    ],
)
def test_an_absent_tensor_is_named_with_its_field(
    family, key, value, ending, specimen, tmp_path, capsys
):
    path = with_field(specimen(family).path, tmp_path / "copy", key, value)

    assert main(["inspect", str(path)]) != 0

    assert ending in capsys.readouterr().out


def test_a_load_names_the_field_for_an_absent_tensor(specimen, tmp_path):
    path = with_field(specimen("gemma2").path, tmp_path / "copy", "attention_bias", True)
    message = refusal({"model.layers.0.self_attn.k_proj.bias": torch.zeros(16)}, path)
    assert "k_proj.bias (from attention_bias=true)" in message

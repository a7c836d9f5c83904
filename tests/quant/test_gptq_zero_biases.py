"""GPTQ exporters store an all-zero bias for each linear layer, though the model has none."""

import pytest
import torch

import dcp_hf
from harness import worlds
from tests.support.loading import assert_same, load, refusal, rewrite, stored
from tests.support.saving import save

ODD = "model.layers.1.mlp.up_proj.bias"
SETTINGS = {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": False}


@pytest.fixture
def gptq(saved, tmp_path):
    """Folders with zero biases and with one that is not zero, and the weights' values."""
    source, generator, values = saved("llama", num_hidden_layers=2), torch.Generator(), {}

    def pack(tensors):
        generator.manual_seed(0)
        for name in sorted(name for name in tensors if name.endswith("proj.weight")):
            (rows, columns), stem = tensors.pop(name).shape, name.removesuffix("weight")
            qdata = torch.randint(16, (columns // 8, 8, rows), generator=generator)
            scales = torch.rand(columns // 16, rows, generator=generator) / 16
            tensors[f"{stem}qweight"] = (qdata << 4 * torch.arange(8)[:, None]).sum(1).int()
            tensors[f"{stem}qzeros"] = torch.full((columns // 16, rows // 8), 0x77777777).int()
            tensors |= {f"{stem}scales": scales, f"{stem}bias": torch.zeros(rows)}
            values[name] = ((qdata.flatten(0, 1) - 8) * scales.repeat_interleave(16, 0)).T

    zero = rewrite(source.path, tmp_path / "zero", pack, quantization_config=SETTINGS)
    odd = rewrite(zero, tmp_path / "odd", lambda tensors: tensors[ODD][3].fill_(0.5))
    return zero, odd, source, stored(source.path) | values


def test_a_conversion_leaves_out_only_biases_that_are_zero(gptq, tmp_path):
    zero, odd, _, values = gptq
    dcp_hf.convert(zero, tmp_path / "there", to="megatron", dtype="float32")
    dcp_hf.convert(tmp_path / "there", tmp_path / "back", source=zero)
    assert_same(stored(tmp_path / "back"), values)
    with pytest.raises(dcp_hf.Error, match=f"would be lost:\n  {ODD}\n.*drop="):
        dcp_hf.convert(odd, tmp_path / "refused", to="megatron", dtype="float32")
    save({}, tmp_path / "copy", dcp_hf.HFSavePlanner(carry=["*"], drop=[ODD]), source=odd)
    dcp_hf.convert(tmp_path / "copy", tmp_path / "remedied", to="megatron", dtype="float32")


def _load_and_save(zero, odd, config, out):
    from harness import cpu_megatron

    chunks = cpu_megatron.build(config, cpu_megatron.Parallel(tp=2), vocab=128)
    state = dcp_hf.megatron.state_dict(chunks)
    message = refusal(state, odd)
    load(state, zero, no_dist=True)
    load(state, zero)
    save(state, out, source=zero)
    return message


def test_a_megatron_model_without_biases_loads_and_saves(gptq, tmp_path):
    zero, odd, source, values = gptq
    for message in worlds.run(2, _load_and_save, zero, odd, source.config, tmp_path / "out"):
        assert message.endswith(f":\n  {ODD}")
    assert_same(stored(tmp_path / "out"), values)

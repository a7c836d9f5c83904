"""This module runs AutoGPTQ layer by layer, since its models need a GPU and an older
transformers.
"""

import importlib.util
import json
import sys
from functools import partial

import torch

from harness.references import tiny

# Entered without running its `__init__`, which imports every model.
sys.modules["auto_gptq"] = importlib.util.module_from_spec(importlib.util.find_spec("auto_gptq"))


def write(folder, bits=4, group_size=64, sym=False, desc_act=False, wraps=False):
    """Writes a case. With `wraps`, some groups have no negative weight, so their zero
    point is 0.
    """
    from auto_gptq.nn_modules.qlinear import qlinear_cuda, qlinear_cuda_old

    # The library's choice too. The older layer ignores g_idx.
    layer = (qlinear_cuda if desc_act else qlinear_cuda_old).QuantLinear
    model = tiny.model(dtype=torch.float16)
    names, decoded = list(model.state_dict()), {}
    for name, linear in tiny.projections(model).items():
        inputs, outputs = linear.in_features, linear.out_features
        packed = layer(bits, group_size, inputs, outputs, bias=False)
        g_idx = packed.g_idx[torch.randperm(inputs)] if desc_act else packed.g_idx
        if wraps:
            # Last in its word: elsewhere, packing -1 also overwrites the zero points above it.
            linear.weight[32 // bits - 1 :: 32].abs_()
        packed.pack(linear, *_round(linear.weight, g_idx, bits, sym), g_idx)
        model.set_submodule(name, packed)
        decoded[f"{name}.weight"] = packed.float()(torch.eye(inputs)).T
        packed.half()
    config = {
        "bits": bits,
        "group_size": group_size,
        "damp_percent": 0.01,
        "desc_act": desc_act,
        "static_groups": False,
        "sym": sym,
        "true_sequential": True,
        "model_name_or_path": None,
        "model_file_base_name": "model",
        "is_marlin_format": False,
        "quant_method": "gptq",
    }
    model.config.quantization_config = config
    tiny.save(folder, model.config, model.state_dict())
    (folder / "checkpoint" / "quantize_config.json").write_text(json.dumps(config, indent=2))
    tiny.expect(folder, names, decoded)


def _round(weight, g_idx, bits, sym):
    """Moves `weight` to the nearest points of its groups' grids; returns their scales and zeros."""
    from auto_gptq.quantization.quantizer import Quantizer

    quantizer = Quantizer()
    quantizer.configure(bits, perchannel=True, sym=sym)
    scales, zeros = [], []
    for group in g_idx.unique():
        columns = weight[:, g_idx == group].float()
        quantizer.find_params(columns, weight=True)
        weight[:, g_idx == group] = quantizer.quantize(columns).to(weight.dtype)
        scales.append(quantizer.scale)
        zeros.append(quantizer.zero)
    return torch.cat(scales, 1), torch.cat(zeros, 1)


WRITERS = {
    "gptq-symmetric": partial(write, sym=True, group_size=128),
    "gptq-asymmetric": write,
    "gptq-desc-act": partial(write, desc_act=True, group_size=32),
    "gptq-8bit": partial(write, bits=8),
    "gptq-channel": partial(write, group_size=-1),
    "gptq-zero-wraps": partial(write, wraps=True),
}

"""This module runs AutoAWQ layer by layer, since its model classes need an older transformers."""

import importlib
import importlib.util
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from harness.references import tiny

# These two packages are entered without running their `__init__`, which imports every model.
for package in ("awq", "awq.models"):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
# Only the search for activation scales uses these.
for absent in ("awq.utils.calib_data", "awq.quantize.scale"):
    sys.modules[absent] = mock.Mock()

GROUP = 64


def write(folder):
    from awq.models._config import AwqConfig
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    model = tiny.model(dtype=torch.float16)
    names, decoded = list(model.state_dict()), {}
    quantizer = SimpleNamespace(group_size=GROUP, zero_point=True, w_bit=4)
    for name, linear in tiny.projections(model).items():
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(quantizer, linear.weight)
        linear.weight.copy_(rounded)
        packed = WQLinear_GEMM.from_linear(
            linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
        )
        model.set_submodule(name, packed)
        decoded[f"{name}.weight"] = dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP
        ).T
    model.config.quantization_config = AwqConfig(q_group_size=GROUP).to_transformers_dict()
    tiny.save(folder, model.config, model.state_dict())
    tiny.expect(folder, names, decoded)


WRITERS = {"awq": write}

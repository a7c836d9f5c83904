"""This module gives the stored tensors and the `quantization_config` of each saved format."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.pieces import Shape
from dcp_hf.quant.encoding import QuantFormat
from dcp_hf.quant.schemes.mxfp4 import GROUP
from dcp_hf.quant.weights import BLOCK, CHANNEL, TENSOR, grid_of

_MXFP4 = QuantFormat((1, GROUP), torch.uint8, torch.uint8, power_of_two=True)
# gpt-oss holds its experts with the inputs first.
MXFP4_STACKS = _MXFP4._replace(block_shape=(GROUP, 1))
# The formats that `quantize=` can name.
FORMATS = {"fp8": QuantFormat(BLOCK), "fp8-channel": QuantFormat(CHANNEL), "mxfp4": _MXFP4}

_STACK = re.compile(r"(?:^|\.)experts\.(?:gate_up|gate|up|down)_proj$")


def format_for(quantize: str, tensors: Mapping[str, TensorInfo]) -> QuantFormat:
    """Returns the format that `quantize` names for a model with these tensors.

    Only gpt-oss has stacks of experts with biases. It gets the `mxfp4` method, which was made for
    it, and other models get compressed-tensors' MXFP4.
    """
    stacks = (name for name in tensors if _STACK.search(name))
    biased = any(f"{name}_bias" in tensors for name in stacks)
    return MXFP4_STACKS if quantize == "mxfp4" and biased else FORMATS[quantize]


def is_stack(name: str, shape: Shape) -> bool:
    """Returns whether a tensor holds the same projection of several experts."""
    return len(shape) == 3 and bool(_STACK.search(name))


def can_hold(name: str, shape: Shape, format: QuantFormat) -> bool:
    """Returns whether the format has a way to store a weight of this name and shape."""
    stack = is_stack(name, shape)
    matrix = len(shape) == 2 and f".{name}".endswith(".weight")
    if format == MXFP4_STACKS:
        return stack and shape[1] % GROUP == 0
    if _is_compressed_tensors(format):
        return matrix and name != "weight" and (format != _MXFP4 or shape[1] % GROUP == 0)
    return matrix or stack


def stored_as(name: str, shape: Shape, format: QuantFormat) -> dict[str, TensorInfo]:
    """Returns the tensors that store a weight in the format: its quantized data and its scales."""
    grid = grid_of(shape, format.block_shape)
    if format == MXFP4_STACKS:
        grid = (*grid[:-2], grid[-1], grid[-2])
        qdata, scale = {f"{name}_blocks": (*grid, GROUP // 2)}, f"{name}_scales"
    elif format == _MXFP4:
        qdata, scale = {f"{name}_packed": (shape[0], shape[1] // 2)}, f"{name}_scale"
    else:
        qdata, scale = (
            {name: shape},
            f"{name}_scale" + ("" if _is_compressed_tensors(format) else "_inv"),
        )
    stored = {part: TensorInfo(sizes, format.qdata_dtype) for part, sizes in qdata.items()}
    return stored | {scale: TensorInfo(grid, format.scale_dtype)}


def settings_for(format: QuantFormat, excluded: list[str]) -> dict[str, Any]:
    """Returns the `quantization_config` of the format, with the modules that are not quantized.

    It has activations quantized as the model runs, so that nothing has to be calibrated.
    """
    if format == MXFP4_STACKS:
        return {"quant_method": "mxfp4", "modules_to_not_convert": excluded}
    if not _is_compressed_tensors(format):
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            **({"fmt": "e4m3"} if format.qdata_dtype == FORMATS["fp8"].qdata_dtype else {}),
            "weight_block_size": None if format.block_shape == TENSOR else list(format.block_shape),
            **({"scale_fmt": "ue8m0"} if format.power_of_two else {}),
            "modules_to_not_convert": excluded,
        }
    common = {"type": "float", "symmetric": True, "num_bits": 8, "dynamic": False}
    weights = common | {"strategy": "channel"}
    stored, inputs = "float-quantized", [common | {"strategy": "token", "dynamic": True}]
    if format == _MXFP4:
        weights |= {"num_bits": 4, "strategy": "group", "group_size": GROUP}
        weights |= {"scale_dtype": "torch.uint8"}
        stored, inputs = "mxfp4-pack-quantized", []
    group = {"targets": ["Linear"], "format": stored, "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": stored,
        "config_groups": {"group_0": group | {"input_activations": next(iter(inputs), None)}},
        "ignore": excluded,
    }


def _is_compressed_tensors(format: QuantFormat) -> bool:
    """Returns whether the format is saved under the `compressed-tensors` method."""
    return format.block_shape == CHANNEL or format == _MXFP4

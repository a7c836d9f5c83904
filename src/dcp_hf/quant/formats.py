"""This module gives the stored tensors and the `quantization_config` of each saved format."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from dcp_hf.catalog import TensorInfo, commonest_float
from dcp_hf.errors import Error
from dcp_hf.pieces import Shape
from dcp_hf.quant.encoding import QuantFormat
from dcp_hf.quant.schemes.mxfp4 import GROUP
from dcp_hf.quant.weights import BLOCK, CHANNEL, E4M3, TENSOR, BlockShape, grid_of

_MXFP4 = QuantFormat((1, GROUP), torch.uint8, torch.uint8, power_of_two=True)
# gpt-oss holds its experts with the inputs first.
MXFP4_STACKS = _MXFP4._replace(block_shape=(GROUP, 1))
_MXFP8 = _MXFP4._replace(qdata_dtype=E4M3)
_NVFP4 = QuantFormat((1, 16), torch.uint8, E4M3)
_INT4 = QuantFormat((1, 128), torch.int32, torch.bfloat16, integer_bits=4)
# The formats that `quantize=` can name.
FORMATS = {
    "fp8": QuantFormat(BLOCK),
    "fp8-channel": QuantFormat(CHANNEL),
    "mxfp8": _MXFP8,
    "mxfp4": _MXFP4,
    "nvfp4": _NVFP4,
    "int4": _INT4,
    "int4-g64": _INT4._replace(block_shape=(1, 64)),
    "int4-g32": _INT4._replace(block_shape=(1, 32)),
}
# These are the words by which other tools name schemes that are fitted to sample inputs.
_CALIBRATED = re.compile(r"awq|gptq|smooth|(?<![a-z])sq|svd|auto.?round|static|w[48]a[48]|kv", re.I)

_STACK = re.compile(r"(?:^|\.)experts\.(?:gate_up|gate|up|down)_proj$")
_STEP_STACK = re.compile(r"\.moe\.(?:gate|up|down)_proj\.weight$")
# Inference engines run each of these groups of sibling layers as one, with one tensor scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("wq_a", "wkv_a", "wkv_a_with_mqa", "wkv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
    ("in_proj_qkv", "in_proj_z"),
)
_FIRST_OF_FUSED = {layer: group[0] for group in _FUSED for layer in group}


def check_scheme(quantize: object) -> None:
    """Raises unless `quantize=` can take this value."""
    if quantize in (None, *FORMATS, "source"):
        return
    known = f"quantize must be one of {', '.join(FORMATS)} or source"
    if isinstance(quantize, str) and _CALIBRATED.search(quantize):
        raise Error(
            f"{quantize!r} needs calibration data, which a save does not have. Save in bf16 and "
            f"run llm-compressor or ModelOpt on the result. Here, {known}."
        )
    raise Error(f"{known}, not {quantize!r}.")


def format_for(quantize: str, tensors: Mapping[str, TensorInfo]) -> QuantFormat:
    """Returns the format that `quantize` names for a model with these tensors.

    Only gpt-oss has stacks of experts with biases. It gets the `mxfp4` method, which was made for
    it, and other models get compressed-tensors' MXFP4. Integers have scales in the model's dtype,
    to which loaders would otherwise round them.
    """
    format = FORMATS[quantize]
    if format.integer_bits:
        dtype = commonest_float(tensors.values())
        return format._replace(scale_dtype=dtype or format.scale_dtype)
    stacks = (name for name in tensors if _STACK.search(name))
    biased = any(f"{name}_bias" in tensors for name in stacks)
    return MXFP4_STACKS if quantize == "mxfp4" and biased else format


def fused_name(name: str) -> str:
    """Returns a name that is the same for all weights that inference engines fuse with this one."""
    *parent, layer = name.removesuffix(".weight").split(".")
    return ".".join([*parent, _FIRST_OF_FUSED.get(layer, layer)])


def input_multiple(format: QuantFormat) -> int:
    """Returns the number that has to divide a weight's number of inputs."""
    grouped = format == MXFP4_STACKS or _is_compressed_tensors(format)
    return max(format.block_shape) if grouped and format.block_shape != CHANNEL else 1


def is_stack(name: str, shape: Shape) -> bool:
    """Returns whether a tensor holds the same projection of several experts."""
    return len(shape) == 3 and bool(_STACK.search(name) or _STEP_STACK.search(name))


def is_expert(name: str, shape: Shape) -> bool:
    """Returns whether a tensor is one projection of one routed expert."""
    return len(shape) == 2 and ".experts." in name and name.endswith(".weight")


def has_partial_block(shape: Shape, block_shape: BlockShape) -> bool:
    """Returns whether a weight has whole blocks and then a partial one, along either side."""
    sides = zip(shape[-2:], block_shape, strict=True)
    return any(size > side and size % side for size, side in sides)


def stack_names(names: Iterable[str]) -> list[str]:
    """Returns those of the names that stacks of experts have."""
    return [name for name in names if name.endswith("_proj") and _STACK.search(name)]


def can_hold(name: str, shape: Shape, format: QuantFormat) -> bool:
    """Returns whether the format has a way to store a weight of this name and shape."""
    stack = is_stack(name, shape)
    matrix = len(shape) == 2 and f".{name}".endswith(".weight")
    if format == MXFP4_STACKS:
        return stack and shape[1] % GROUP == 0
    if _is_compressed_tensors(format):
        return matrix and name != "weight" and shape[1] % input_multiple(format) == 0
    return matrix or stack


def stored_as(name: str, shape: Shape, format: QuantFormat) -> dict[str, TensorInfo]:
    """Returns the tensors that store a weight in the format: its quantized data and its scales."""
    grid, dtype = grid_of(shape, format.block_shape), format.qdata_dtype
    qdata, scale = {name: shape}, f"{name}_scale"
    if format == MXFP4_STACKS:
        grid = (*grid[:-2], grid[-1], grid[-2])
        qdata, scale = {f"{name}_blocks": (*grid, GROUP // 2)}, f"{name}_scales"
    elif not format.is_fp8:
        qdata = {f"{name}_packed": (shape[0], shape[1] // (2 * dtype.itemsize))}
    elif not _is_compressed_tensors(format):
        scale += "_inv"
    stored = {part: TensorInfo(sizes, dtype) for part, sizes in qdata.items()}
    stored[scale] = TensorInfo(grid, format.scale_dtype)
    if format.has_tensor_scale:
        stored[f"{name}_global_scale"] = TensorInfo((1,), torch.float32)
    if format.integer_bits:
        stored[f"{name}_shape"] = TensorInfo((2,), torch.int64)
    return stored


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
    stored, weights, inputs = _compressed_tensors_group(format)
    group = {"targets": ["Linear"], "format": stored, "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": stored,
        "config_groups": {"group_0": group | {"input_activations": inputs}},
        "ignore": excluded,
    }


def _compressed_tensors_group(
    format: QuantFormat,
) -> tuple[str, dict[str, Any], dict[str, Any] | None]:
    """Returns that library's name for a format, and its settings for weights and for inputs."""
    common = {"type": "float", "symmetric": True, "num_bits": 8, "dynamic": False}
    if format.block_shape == CHANNEL:
        inputs = common | {"strategy": "token", "dynamic": True}
        return "float-quantized", common | {"strategy": "channel"}, inputs
    weights = common | {"num_bits": 4, "strategy": "group", "group_size": format.block_shape[1]}
    if format.integer_bits:
        return "pack-quantized", weights | {"type": "int"}, None
    weights["scale_dtype"] = str(format.scale_dtype)
    if format == _NVFP4:
        return "nvfp4-pack-quantized", weights | {"strategy": "tensor_group"}, None
    if format == _MXFP4:
        return "mxfp4-pack-quantized", weights, None
    weights["num_bits"] = 8
    return "mxfp8-quantized", weights, weights | {"dynamic": True}


def _is_compressed_tensors(format: QuantFormat) -> bool:
    """Returns whether the format is saved under the `compressed-tensors` method."""
    grouped = format.integer_bits or format in (_MXFP4, _MXFP8, _NVFP4)
    return format.block_shape == CHANNEL or bool(grouped)

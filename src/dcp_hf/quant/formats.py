"""The formats that a save writes: for a form, the stored tensors and the `quantization_config`."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.pieces import Shape
from dcp_hf.quant.encoding import Form
from dcp_hf.quant.schemes.mxfp4 import GROUP
from dcp_hf.quant.weights import BLOCK, CHANNEL, TENSOR, grid_of

_MXFP4 = Form((1, GROUP), torch.uint8, torch.uint8, exponents=True)
# gpt-oss holds its experts with the inputs first.
MXFP4_STACKS = _MXFP4._replace(block_shape=(GROUP, 1))
FORMS = {"fp8": Form(BLOCK), "fp8-channel": Form(CHANNEL), "mxfp4": _MXFP4}

_STACK = re.compile(r"(?:^|\.)experts\.(?:gate_up|gate|up|down)_proj$")


def form_for(quantize: str, tensors: Mapping[str, TensorInfo]) -> Form:
    """Only gpt-oss has stacks of experts with biases, and the `mxfp4` format is made for it."""
    stacks = (name for name in tensors if _STACK.search(name))
    biased = any(f"{name}_bias" in tensors for name in stacks)
    return MXFP4_STACKS if quantize == "mxfp4" and biased else FORMS[quantize]


def is_stack(name: str, shape: Shape) -> bool:
    return len(shape) == 3 and bool(_STACK.search(name))


def can_hold(name: str, shape: Shape, form: Form) -> bool:
    stack = is_stack(name, shape)
    matrix = len(shape) == 2 and f".{name}".endswith(".weight")
    if form == MXFP4_STACKS:
        return stack and shape[1] % GROUP == 0
    if _is_compressed(form):
        return matrix and name != "weight" and (form != _MXFP4 or shape[1] % GROUP == 0)
    return matrix or stack


def stored_as(name: str, shape: Shape, form: Form) -> dict[str, TensorInfo]:
    grid = grid_of(shape, form.block_shape)
    if form == MXFP4_STACKS:
        grid = (*grid[:-2], grid[-1], grid[-2])
        qdata, scale = {f"{name}_blocks": (*grid, GROUP // 2)}, f"{name}_scales"
    elif form == _MXFP4:
        qdata, scale = {f"{name}_packed": (shape[0], shape[1] // 2)}, f"{name}_scale"
    else:
        qdata, scale = {name: shape}, f"{name}_scale" + ("" if _is_compressed(form) else "_inv")
    stored = {each: TensorInfo(sizes, form.qdata) for each, sizes in qdata.items()}
    return stored | {scale: TensorInfo(grid, form.scale)}


def settings_for(form: Form, excluded: list[str]) -> dict[str, Any]:
    """Activations are quantized as the model runs, so nothing has to be calibrated."""
    if form == MXFP4_STACKS:
        return {"quant_method": "mxfp4", "modules_to_not_convert": excluded}
    if not _is_compressed(form):
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            **({"fmt": "e4m3"} if form.qdata == FORMS["fp8"].qdata else {}),
            "weight_block_size": None if form.block_shape == TENSOR else list(form.block_shape),
            **({"scale_fmt": "ue8m0"} if form.exponents else {}),
            "modules_to_not_convert": excluded,
        }
    common = {"type": "float", "symmetric": True, "num_bits": 8, "dynamic": False}
    weights = common | {"strategy": "channel"}
    stored, inputs = "float-quantized", [common | {"strategy": "token", "dynamic": True}]
    if form == _MXFP4:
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


def _is_compressed(form: Form) -> bool:
    return form.block_shape == CHANNEL or form == _MXFP4

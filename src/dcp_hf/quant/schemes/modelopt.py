"""This module reads `modelopt`: FP8, INT8, NVFP4, MXFP4 and INT4."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.quant.schemes.scheme import (
    SCALES,
    Scheme,
    UnsupportedSettings,
    WeightTensors,
    beside_weight,
    positive_int,
)
from dcp_hf.quant.weights import (
    CHANNEL,
    E4M3,
    ELEMENT,
    EXPONENTS,
    TENSOR,
    WHOLE,
    Operand,
    Packing,
    QuantizedWeight,
    Role,
)

_SCALE, _GLOBAL, _COLUMNS = ".weight_scale", ".weight_scale_2", ".pre_quant_scale"
_ALGORITHMS = {
    *("NONE", "MIXED_PRECISION", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8"),
    *("W8A16", "W8A8_SQ_PER_CHANNEL", "W4A16_AWQ", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"),
    *("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "W4A8_AWQ"),
}
SIDE_FILE = "hf_quant_config.json"


class ModelOpt(Scheme):
    """In this scheme the dtypes of a weight and of its scale tell which algorithm it has."""

    suffixes: ClassVar = beside_weight(*(suffix[1:] for suffix in (_SCALE, _GLOBAL, _COLUMNS)))
    exclusions = ("ignore", "exclude_modules")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        nested, layers = settings.get("quantization"), settings.get("quantized_layers")
        if isinstance(nested, dict):
            settings, layers = nested, nested.get("quantized_layers")
        entries = [settings, *(layers.values() if isinstance(layers, dict) else ())]
        self._sizes: set[int] = set()
        for entry in entries:
            algorithm = entry.get("quant_algo") if isinstance(entry, dict) else entry
            if str(algorithm).upper() not in _ALGORITHMS:
                raise UnsupportedSettings(f"ModelOpt's {algorithm!r}")
            if isinstance(entry, dict) and (size := entry.get("group_size")):
                self._sizes.add(positive_int(size, "group_size"))

    def weight(self, tensors: WeightTensors) -> QuantizedWeight:
        (*stack, rows, columns), dtype = tensors.info("", [E4M3, torch.int8, torch.uint8], 2)
        scales = tensors.info(_SCALE, [*SCALES, E4M3]).dtype
        groups = [(1, size) for size in sorted({16, 32, 64, 128} | self._sizes)]
        packing, block_shapes = None, groups
        if dtype != torch.uint8 and scales not in EXPONENTS:
            block_shapes = [
                TENSOR,
                CHANNEL,
                *((size, size) for size in sorted(self._sizes | {128})),
            ]
        elif dtype == torch.uint8 and scales in FLOATS:
            packing, rows = Packing(0, 4, "signed"), 2 * rows
        elif dtype == torch.uint8:
            packing, columns = Packing(1, 4, "fp4"), 2 * columns
        shape = (*stack, rows, columns)
        if block_shapes is groups:
            block_shapes = [block_shape for block_shape in groups if columns % block_shape[1] == 0]
        operands: dict[Role, Operand] = {
            "qdata": tensors.grid("", shape, [ELEMENT], [dtype], packing=packing),
            "scale": tensors.grid(_SCALE, shape, block_shapes, [scales]),
        }
        kernel_scale = None
        if scales == E4M3:
            operands["factor"] = tensors.grid(_GLOBAL, shape, [TENSOR], FLOATS)
        elif packing and packing.kind == "signed" and _GLOBAL in tensors:
            kernel_scale = tensors.grid(_GLOBAL, shape, [TENSOR], FLOATS)
        else:
            tensors.refuse_others("", _SCALE, _COLUMNS)
        if _COLUMNS in tensors:
            operands["column_factor"] = tensors.grid(_COLUMNS, shape, [(WHOLE, 1)], FLOATS)
        return QuantizedWeight(
            tensors.name,
            shape,
            operands,
            power_of_two=scales in EXPONENTS,
            kernel_scale=kernel_scale,
        )


def excluding(settings: Mapping[str, Any], modules: list[str]) -> dict[str, Any]:
    """Returns the content of `SIDE_FILE` with more modules listed as not quantized."""
    if isinstance(inner := settings.get("quantization"), dict):
        return {**settings, "quantization": excluding(inner, modules)}
    key = "ignore" if "ignore" in settings else "exclude_modules"
    listed = settings.get(key)
    return {**settings, key: [*(listed if isinstance(listed, list) else ["lm_head"]), *modules]}

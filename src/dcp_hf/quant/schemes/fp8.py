"""This module reads `fp8` and `fbgemm_fp8`."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from dcp_hf.quant.schemes.mxfp4 import GROUP
from dcp_hf.quant.schemes.scheme import (
    SCALES,
    Scheme,
    WeightTensors,
    beside_weight,
    parse_block_shape,
)
from dcp_hf.quant.weights import (
    BLOCK,
    CHANNEL,
    ELEMENT,
    EXPONENTS,
    FP8,
    TENSOR,
    Operand,
    Packing,
    QuantizedWeight,
    Role,
)

# `_scale_inv` follows any name, because a stack of experts is not called `weight`. Despite its
# name, the data is multiplied by it.
_SCALES = {"_scale_inv": "", **beside_weight("weight_scale", "qscale_weight", "scale")}
# Other formats have these beside the same data and scale. They would change the values, so a weight
# that has one is refused.
_FOREIGN = beside_weight("pre_quant_scale", "weight_scale_2", "weight_zero_point")


class Fp8(Scheme):
    """In this scheme the FP8 data has the weight's name, and is multiplied by a scale beside it."""

    suffixes: ClassVar = _SCALES | _FOREIGN
    ambiguous: ClassVar[tuple[str, ...]] = (".scale",)
    exclusions = ("modules_to_not_convert", "ignored_layers")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if (size := settings.get("weight_block_size")) is not None:
            self.block_shapes = [parse_block_shape(size, "weight_block_size")]
        # The block shapes to try if the settings state none.
        self._unstated = [TENSOR, CHANNEL, *([] if "weight_block_size" in settings else [BLOCK])]

    def recognizes(self, tensors: WeightTensors) -> bool:
        # A norm may have a `scale` of its own.
        if tensors.names.keys() != {"", ".scale"}:
            return "" in tensors
        return tensors.catalog.info(tensors.name).dtype.itemsize == 1

    def weight(self, tensors: WeightTensors) -> QuantizedWeight:
        suffix = next((suffix for suffix in _SCALES if suffix in tensors), "_scale_inv")
        tensors.refuse_others("", suffix)
        fp4 = [torch.int8] if self.settings.get("expert_dtype") == "fp4" else []
        shape, dtype = tensors.info("", [*FP8, *fp4], 2)
        packing, block_shapes = None, self.block_shapes or self._unstated
        if dtype in fp4:
            shape, packing, block_shapes = (
                (*shape[:-1], 2 * shape[-1]),
                Packing(1, 4, "fp4"),
                [(1, GROUP)],
            )
        scale = tensors.grid(suffix, shape, block_shapes, SCALES)
        qdata = tensors.grid("", shape, [ELEMENT], [dtype], packing=packing)
        power_of_two = scale.info.dtype in EXPONENTS or self.settings.get("scale_fmt") == "ue8m0"
        operands: dict[Role, Operand] = {"qdata": qdata, "scale": scale}
        return QuantizedWeight(tensors.name, shape, operands, power_of_two=power_of_two)


class Undeclared(Fp8):
    """This is the scheme of a checkpoint with no settings, where only FP8 data marks a weight."""

    ambiguous = tuple(Fp8.suffixes)

    def recognizes(self, tensors: WeightTensors) -> bool:
        return "" in tensors and tensors.catalog.info(tensors.name).dtype in FP8

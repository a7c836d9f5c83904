"""This module reads `mxfp4`, the format of gpt-oss."""

from typing import ClassVar

import torch

from dcp_hf.quant.schemes.scheme import Scheme, WeightTensors
from dcp_hf.quant.weights import ELEMENT, EXPONENTS, Operand, Packing, QuantizedWeight

GROUP = 32


class Mxfp4(Scheme):
    """In this scheme stacks of experts are stored transposed, in blocks of 32 FP4 numbers."""

    suffixes: ClassVar = {"_blocks": "", "_scales": ""}
    packed = ("_blocks",)
    ambiguous = ("_scales",)

    def recognizes(self, tensors: WeightTensors) -> bool:
        return "_blocks" in tensors

    def weight(self, tensors: WeightTensors) -> QuantizedWeight:
        tensors.refuse_others("_blocks", "_scales")
        info = tensors.info("_blocks", [torch.uint8], 4)
        *experts, outputs, groups, block_bytes = info.shape
        if block_bytes != GROUP // 2:
            raise tensors.error(f"its blocks have {block_bytes} bytes, not {GROUP // 2}")
        shape, stored = (
            (*experts, groups * GROUP, outputs),
            (*experts, outputs, groups * block_bytes),
        )
        qdata = Operand(tensors.names["_blocks"], info, stored, ELEMENT, True, Packing(0, 4, "fp4"))
        scale = tensors.grid("_scales", shape, [(GROUP, 1)], EXPONENTS, transposed=True)
        return QuantizedWeight(
            tensors.name, shape, {"qdata": qdata, "scale": scale}, power_of_two=True
        )

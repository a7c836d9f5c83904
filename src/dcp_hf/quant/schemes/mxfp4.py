"""`mxfp4`, as gpt-oss has it: stacks of experts, each transposed, in blocks of 32 FP4 codes."""

from typing import ClassVar

import torch

from dcp_hf.quant.schemes.scheme import Members, Scheme
from dcp_hf.quant.weights import ELEMENT, EXPONENTS, Operand, Packing, Quantized

GROUP = 32


class Mxfp4(Scheme):
    suffixes: ClassVar = {"_blocks": "", "_scales": ""}
    packed = ("_blocks",)

    def recognizes(self, members: Members) -> bool:
        return "_blocks" in members

    def weight(self, members: Members) -> Quantized:
        members.refuse_others("_blocks", "_scales")
        info = members.info("_blocks", [torch.uint8], 4)
        *experts, outputs, groups, octets = info.shape
        if octets != GROUP // 2:
            raise members.misfit(f"its blocks have {octets} bytes, not {GROUP // 2}")
        shape, stored = (*experts, groups * GROUP, outputs), (*experts, outputs, groups * octets)
        qdata = Operand(members.names["_blocks"], info, stored, ELEMENT, True, Packing(0, 4, "fp4"))
        scale = members.grid("_scales", shape, [(GROUP, 1)], EXPONENTS, transposed=True)
        return Quantized(members.name, shape, {"qdata": qdata, "scale": scale}, exponents=True)

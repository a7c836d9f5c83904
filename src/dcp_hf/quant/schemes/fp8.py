"""`fp8` and `fbgemm_fp8`: codes under the weight's name, and a scale to multiply them by."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from dcp_hf.quant.schemes.mxfp4 import GROUP
from dcp_hf.quant.schemes.scheme import SCALES, Members, Scheme, block, of_weight
from dcp_hf.quant.weights import (
    BLOCK,
    CHANNEL,
    ELEMENT,
    EXPONENTS,
    FP8,
    TENSOR,
    Operand,
    Packing,
    Quantized,
    Role,
)

# A stack of experts is not called `weight`. Despite its name, `scale_inv` is not inverted.
_SCALES = {"_scale_inv": "", **of_weight("weight_scale", "qscale_weight", "scale")}
# Other formats have these beside the same codes and scale, and they change the values.
_FOREIGN = of_weight("pre_quant_scale", "weight_scale_2", "weight_zero_point")


class Fp8(Scheme):
    suffixes: ClassVar = _SCALES | _FOREIGN
    exclusions = ("modules_to_not_convert", "ignored_layers")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        if (size := settings.get("weight_block_size")) is not None:
            self.cells = [block(size, "weight_block_size")]
        self._unstated = [TENSOR, CHANNEL, *([] if "weight_block_size" in settings else [BLOCK])]

    def recognizes(self, members: Members) -> bool:
        # A norm may have a `scale` of its own.
        if members.names.keys() != {"", ".scale"}:
            return "" in members
        return members.catalog.info(members.name).dtype.itemsize == 1

    def weight(self, members: Members) -> Quantized:
        suffix = next((each for each in _SCALES if each in members), "_scale_inv")
        members.refuse_others("", suffix)
        fp4 = [torch.int8] if self.settings.get("expert_dtype") == "fp4" else []
        shape, dtype = members.info("", [*FP8, *fp4], 2)
        packing, cells = None, self.cells or self._unstated
        if dtype in fp4:
            shape, packing, cells = (*shape[:-1], 2 * shape[-1]), Packing(1, 4, "fp4"), [(1, GROUP)]
        scale = members.grid(suffix, shape, cells, SCALES)
        qdata = members.grid("", shape, [ELEMENT], [dtype], packing=packing)
        exponents = scale.info.dtype in EXPONENTS or self.settings.get("scale_fmt") == "ue8m0"
        operands: dict[Role, Operand] = {"qdata": qdata, "scale": scale}
        return Quantized(members.name, shape, operands, exponents=exponents)


class Undeclared(Fp8):
    """For a checkpoint with no `quantization_config`: only FP8 codes show that it is quantized."""

    def recognizes(self, members: Members) -> bool:
        return "" in members and members.catalog.info(members.name).dtype in FP8

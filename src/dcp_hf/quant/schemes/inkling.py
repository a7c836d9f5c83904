"""This module reads the stacks of experts in Inkling's releases, in MXFP8 or NVFP4."""

from collections.abc import Iterable
from typing import ClassVar

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.quant.schemes.mxfp4 import GROUP
from dcp_hf.quant.schemes.scheme import Scheme, WeightTensors
from dcp_hf.quant.weights import (
    E4M3,
    ELEMENT,
    EXPONENTS,
    TENSOR,
    Operand,
    Packing,
    QuantizedWeight,
    Role,
)

_STACKS = (".w13_weight", ".w2_weight")
_SCALE, _AMAX, _DIVISOR = "_scale", "_amax", "_outer_scale_denominator"


def has_quantized_stacks(names: Iterable[str]) -> bool:
    """Tells from a checkpoint's names, since its config need not mention the format."""
    # Every quantized checkpoint is asked, and one search is ten times as fast as one in each name.
    joined = "\n".join(names) + "\n"
    return any(f"{stack}{_SCALE}\n" in joined for stack in _STACKS)


class InklingExperts(Scheme):
    """In this scheme a stack has a scale for each group, and in NVFP4 a factor for each expert."""

    suffixes: ClassVar = {
        stack + part: stack for stack in _STACKS for part in (_SCALE, _AMAX, _DIVISOR)
    }

    def weight(self, tensors: WeightTensors) -> QuantizedWeight:
        stack = tensors.name[tensors.name.rindex(".") :]
        shape, dtype = tensors.info("", [E4M3, torch.uint8], 3)
        operands: dict[Role, Operand]
        if dtype == E4M3:
            tensors.refuse_others("", stack + _SCALE)
            operands = {
                "qdata": tensors.grid("", shape, [ELEMENT], [dtype]),
                "scale": tensors.grid(stack + _SCALE, shape, [(1, GROUP)], EXPONENTS),
            }
            return QuantizedWeight(tensors.name, shape, operands, power_of_two=True)
        shape = (*shape[:-1], 2 * shape[-1])
        amax = tensors.info(stack + _AMAX, FLOATS)
        if amax.shape != shape[:-2]:
            raise tensors.error(f"its amax is {amax.shape}, and not one number for each expert")
        operands = {
            "qdata": tensors.grid("", shape, [ELEMENT], [dtype], packing=Packing(1, 4, "fp4")),
            "scale": tensors.grid(stack + _SCALE, shape, [(1, 16)], [E4M3]),
            "factor": Operand(tensors.names[stack + _AMAX], amax, (*amax.shape, 1, 1), TENSOR),
            "divisor": tensors.grid(stack + _DIVISOR, shape, [TENSOR], FLOATS),
        }
        return QuantizedWeight(tensors.name, shape, operands)

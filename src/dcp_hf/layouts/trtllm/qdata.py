"""This module finds the stored quantized data and scales under a rank's boxes."""

from collections.abc import Callable

import torch

from dcp_hf.errors import Error
from dcp_hf.families import Place
from dcp_hf.layouts.framework import ConversionSource, CopiedEntry
from dcp_hf.layouts.trtllm.sharding import LinearShard, WeightBox, padded_box
from dcp_hf.pieces import Expr, Stored, concat, stack
from dcp_hf.quant.weights import WHOLE, QuantizedWeight, Role

# These are the names of input scales. The last one holds a reciprocal.
_INPUT_SCALES = ("input_scale", "activation_scale", "input_global_scale")


def weight_of(source: ConversionSource, role: str, place: Place) -> QuantizedWeight:
    """Returns the stored weight of a role that is known to be quantized."""
    weight = source.catalog.quantized(source.architecture.name(role, place))
    assert weight is not None
    return weight


def input_scale_of(source: ConversionSource, weight: QuantizedWeight) -> str | None:
    """Returns the name of the scale that calibration found for a weight's inputs, if any."""
    names = (weight.name.removesuffix("weight") + suffix for suffix in _INPUT_SCALES)
    return next((name for name in names if name in source.catalog.stored.names), None)


def has_input_zero_point(source: ConversionSource, weight: QuantizedWeight) -> bool:
    """Returns whether calibration made the range of a weight's inputs asymmetric."""
    return weight.name.removesuffix("weight") + "input_zero_point" in source.catalog.stored.names


def grid(
    source: ConversionSource, part: WeightBox, role: Role, dtype: torch.dtype | None = None
) -> CopiedEntry:
    """Returns one operand's stored elements under a box, as a matrix oriented as the weight is."""
    weight = weight_of(source, part.role, part.place)
    operand = weight.operands[role]
    expr = Stored(operand.name, operand.info.shape).reshape(operand.shape)
    box = []
    for span, group in zip((part.rows, part.columns), operand.span, strict=True):
        if group < WHOLE and (span.start % group or span.stop % group):
            raise Error(
                f"A rank would hold {len(span)} rows or columns of {weight.name}, which is "
                f"quantized in groups of {group}: choose another tp, or exclude the module."
            )
        box.append(range(span.start // group, -(-span.stop // group)))
    oriented = expr.transpose(0, 1) if operand.transposed else expr
    return CopiedEntry(padded_box(oriented, box), dtype or operand.info.dtype, as_stored=True)


def assembled(linear: LinearShard, expr_of: Callable[[WeightBox], Expr]) -> Expr:
    """Joins the boxes of each matrix by rows, and stacks the matrices if they are experts'."""
    matrices = [concat(list(map(expr_of, matrix)), 0) for matrix in linear.matrices]
    return stack(matrices, 0) if linear.module.routed else matrices[0]


def copied(
    source: ConversionSource, linear: LinearShard, role: Role, dtype: torch.dtype
) -> CopiedEntry:
    """Returns the entry that has one operand of a whole shard, just as it is stored."""
    return CopiedEntry(
        assembled(linear, lambda part: grid(source, part, role).expr), dtype, as_stored=True
    )

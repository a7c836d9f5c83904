"""The stored codes and scales behind a rank's parts."""

from collections.abc import Callable

import torch

from dcp_hf.errors import Error
from dcp_hf.families import Place
from dcp_hf.layouts.framework import ConversionSource, CopiedEntry
from dcp_hf.layouts.trtllm.sharding import LinearShard, WeightBox, padded_box
from dcp_hf.pieces import Expr, Stored, concat, stack
from dcp_hf.quant.weights import WHOLE, QuantizedWeight, Role

# The last is a reciprocal.
_INPUT_SCALES = ("input_scale", "activation_scale", "input_global_scale")


def weight_of(source: ConversionSource, role: str, place: Place) -> QuantizedWeight:
    weight = source.catalog.quantized(source.architecture.name(role, place))
    assert weight is not None
    return weight


def input_scale_of(source: ConversionSource, weight: QuantizedWeight) -> str | None:
    """The name of the scale that calibration found for a weight's inputs."""
    names = (weight.name.removesuffix("weight") + each for each in _INPUT_SCALES)
    return next((name for name in names if name in source.catalog.stored.names), None)


def grid(
    source: ConversionSource, part: WeightBox, role: Role, dtype: torch.dtype | None = None
) -> CopiedEntry:
    """The stored elements under a part, as a matrix that lies as the weight does."""
    weight = weight_of(source, part.role, part.place)
    operand = weight.operands[role]
    expr = Stored(operand.name, operand.info.shape).reshape(operand.shape)
    box = []
    for span, block_shape in zip((part.rows, part.columns), operand.span, strict=True):
        if block_shape < WHOLE and (span.start % block_shape or span.stop % block_shape):
            raise Error(
                f"A rank would hold {len(span)} rows or columns of {weight.name}, which is "
                f"quantized in groups of {block_shape}: choose another tp, or exclude the module."
            )
        box.append(range(span.start // block_shape, -(-span.stop // block_shape)))
    turned = expr.transpose(0, 1) if operand.transposed else expr
    return CopiedEntry(padded_box(turned, box), dtype or operand.info.dtype, as_stored=True)


def assembled(linear: LinearShard, each: Callable[[WeightBox], Expr]) -> Expr:
    """The parts of each matrix joined by rows, and the matrices stacked if they are experts'."""
    matrices = [concat(list(map(each, matrix)), 0) for matrix in linear.matrices]
    return stack(matrices, 0) if linear.module.routed else matrices[0]


def copied(
    source: ConversionSource, linear: LinearShard, role: Role, dtype: torch.dtype
) -> CopiedEntry:
    return CopiedEntry(
        assembled(linear, lambda part: grid(source, part, role).expr), dtype, as_stored=True
    )

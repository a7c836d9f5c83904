"""This module declares the tensors of FP8 and NVFP4 modules.

Weights that the engine fuses must share a per-tensor scale, and get the largest of theirs.
"""

from collections.abc import Callable
from functools import partial

import torch

from dcp_hf.layouts.framework import (
    ComputedEntry,
    ComputeStep,
    ConversionSource,
    CopiedEntry,
    FileEntries,
)
from dcp_hf.layouts.trtllm import qdata
from dcp_hf.layouts.trtllm.algorithms import NVFP4_GROUP
from dcp_hf.layouts.trtllm.modules import experts_of
from dcp_hf.layouts.trtllm.sharding import LinearShard, WeightBox
from dcp_hf.pieces import Expr, Stored, concat
from dcp_hf.quant.weights import E4M3, TENSOR, Role

# This is a function from stored numbers to the scales that they stand for.
_Scales = Callable[[torch.Tensor], torch.Tensor]


def fp8(source: ConversionSource, linear: LinearShard) -> FileEntries:
    """Returns the tensors of a module in FP8 with one scale for each matrix."""
    return {
        "weight": _rescaled(source, linear, "qdata", linear.columns),
        "weights_scaling_factor": weight_scales(source, linear, (*linear.stack, 1)),
        "activation_scaling_factor": input_scale(source, linear, (1,)),
    }


def nvfp4(source: ConversionSource, linear: LinearShard) -> FileEntries:
    """Returns the tensors of a module in NVFP4.

    A shared scale changes only the blocks' scales. They move too little for another 4-bit value to
    be nearer to the weight.
    """
    return {
        "weight": qdata.copied(source, linear, "qdata", torch.uint8),
        "weights_scaling_factor": _rescaled(source, linear, "scale", linear.columns // NVFP4_GROUP),
        "weights_scaling_factor_2": weight_scales(source, linear, linear.stack),
        "activation_scaling_factor": input_scale(source, linear, (1,) * len(linear.stack)),
    }


def rowwise(source: ConversionSource, linear: LinearShard) -> FileEntries:
    """Returns the tensors of a module in FP8 by row."""
    return {
        "weight": qdata.copied(source, linear, "qdata", E4M3),
        "per_channel_scale": row_scales(source, linear),
    }


def row_scales(source: ConversionSource, linear: LinearShard) -> CopiedEntry | ComputedEntry:
    """Returns the entry that has a scale for each row. A per-tensor scale is repeated."""

    def repeated(part: WeightBox) -> ComputeStep:
        scales = qdata.grid(source, part, "scale", torch.float32)
        return ComputeStep([scales], lambda stored: stored.expand(len(part.rows), 1).clone())

    def column(part: WeightBox) -> Expr:
        return qdata.grid(source, part, "scale").expr.select(1, 0)

    weights = [qdata.weight_of(source, part.role, part.place) for part in linear.parts]
    if any(weight.scale.block_shape == TENSOR for weight in weights):
        return ComputedEntry((linear.rows,), torch.float32, list(map(repeated, linear.parts)))
    return CopiedEntry(concat(list(map(column, linear.parts)), 0), torch.float32, as_stored=True)


def _fused(linear: LinearShard) -> tuple[str, ...]:
    """Returns the roles that share the module's scale."""
    return (*linear.module.roles, *linear.module.beside)


def _scalars(
    source: ConversionSource, stored: list[tuple[str, bool]]
) -> tuple[CopiedEntry, _Scales]:
    """Returns an entry that joins stored scalars, and the function that makes scales of it.

    `stored` has the name of each scalar, and whether it holds a reciprocal.
    """
    inverted = torch.tensor([reciprocal for _, reciprocal in stored], device="cpu")
    # A tensor that has more than one element is then reported as having the wrong shape.
    single = [Stored(n, (1,) * len(source.as_stored(n).shape)).reshape([1]) for n, _ in stored]
    entry = CopiedEntry(concat(single, 0), torch.float32, as_stored=True)
    return entry, lambda values: torch.where(inverted, values.reciprocal(), values)


def _tensor_scales(
    source: ConversionSource, linear: LinearShard, part: WeightBox
) -> tuple[CopiedEntry, _Scales]:
    """Returns the per-tensor scales of `part` and of the weights that it is fused with."""
    stored = []
    for role in _fused(linear):
        weight = qdata.weight_of(source, role, part.place)
        scale = weight.kernel_scale or weight.tensor_scale or weight.scale
        stored.append((scale.name, "divisor" in weight.operands))
    return _scalars(source, stored)


def _largest(scales: _Scales, stored: torch.Tensor) -> torch.Tensor:
    return scales(stored).max()


def weight_scales(
    source: ConversionSource, linear: LinearShard, shape: tuple[int, ...]
) -> ComputedEntry:
    """Returns the entry that has the shared scale of each of the module's matrices."""
    per_matrix = (_tensor_scales(source, linear, matrix[0]) for matrix in linear.matrices)
    steps = [ComputeStep([entry], partial(_largest, scales)) for entry, scales in per_matrix]
    return ComputedEntry(shape, torch.float32, steps)


def input_scale(
    source: ConversionSource, linear: LinearShard, shape: tuple[int, ...]
) -> ComputedEntry:
    """Returns the entry of the input scale, which all experts on all ranks share."""
    stored = []
    for place in linear.module.places(linear.layer, experts_of(source)):
        for role in _fused(linear):
            name = qdata.input_scale_of(source, qdata.weight_of(source, role, place))
            assert name is not None
            stored.append((name, name.endswith("global_scale")))
    entry, scales = _scalars(source, stored)
    return ComputedEntry(shape, torch.float32, [ComputeStep([entry], partial(_largest, scales))])


def _rescaled(
    source: ConversionSource, linear: LinearShard, role: Role, columns: int
) -> CopiedEntry | ComputedEntry:
    """Returns the FP8 values that a per-tensor scale multiplies, adjusted to the shared scale."""
    fused = _fused(linear)
    if len(fused) == 1:
        return qdata.copied(source, linear, role, E4M3)
    steps = []
    for part in linear.parts:
        entry, scales = _tensor_scales(source, linear, part)
        shrink = partial(_shrunk, scales, fused.index(part.role))
        steps += [
            ComputeStep([qdata.grid(source, band, role), entry], shrink) for band in part.bands()
        ]
    return ComputedEntry((*linear.stack, linear.rows, columns), E4M3, steps)


def _shrunk(
    scales_of: _Scales, own: int, numbers: torch.Tensor, stored: torch.Tensor
) -> torch.Tensor:
    """Converts FP8 values from the scale with the index `own` to the largest of the scales."""
    scales = scales_of(stored)
    if scales[own] == scales.max():
        return numbers
    return numbers.float().mul_(scales[own] / scales.max()).to(E4M3)

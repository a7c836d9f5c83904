"""FP8 and NVFP4. Weights that are multiplied together get the largest of their tensors' scales."""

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

# From stored numbers to the scales that they stand for.
_Scales = Callable[[torch.Tensor], torch.Tensor]


def fp8(source: ConversionSource, linear: LinearShard) -> FileEntries:
    return {
        "weight": _rescaled(source, linear, "qdata", linear.columns),
        "weights_scaling_factor": _weight_scales(source, linear, (*linear.stack, 1)),
        "activation_scaling_factor": _input_scale(source, linear, (1,)),
    }


def nvfp4(source: ConversionSource, linear: LinearShard) -> FileEntries:
    """Only the blocks' scales change: they move too little for another code to be nearer."""
    return {
        "weight": qdata.copied(source, linear, "qdata", torch.uint8),
        "weights_scaling_factor": _rescaled(source, linear, "scale", linear.columns // NVFP4_GROUP),
        "weights_scaling_factor_2": _weight_scales(source, linear, linear.stack),
        "activation_scaling_factor": _input_scale(source, linear, (1,) * len(linear.stack)),
    }


def rowwise(source: ConversionSource, linear: LinearShard) -> FileEntries:
    """A scale for the whole tensor is repeated."""

    def repeated(part: WeightBox) -> ComputeStep:
        scales = qdata.grid(source, part, "scale", torch.float32)
        return ComputeStep([scales], lambda stored: stored.expand(len(part.rows), 1).clone())

    def column(part: WeightBox) -> Expr:
        return qdata.grid(source, part, "scale").expr.select(1, 0)

    weights = [qdata.weight_of(source, part.role, part.place) for part in linear.parts]
    scales: CopiedEntry | ComputedEntry
    if any(weight.scale.block_shape == TENSOR for weight in weights):
        scales = ComputedEntry((linear.rows,), torch.float32, list(map(repeated, linear.parts)))
    else:
        scales = CopiedEntry(
            concat(list(map(column, linear.parts)), 0), torch.float32, as_stored=True
        )
    return {"weight": qdata.copied(source, linear, "qdata", E4M3), "per_channel_scale": scales}


def _fused(linear: LinearShard) -> tuple[str, ...]:
    return (*linear.module.roles, *linear.module.beside)


def _scalars(
    source: ConversionSource, stored: list[tuple[str, bool]]
) -> tuple[CopiedEntry, _Scales]:
    """For names, each with whether it holds a reciprocal: an input, and what makes scales of it."""
    inverted = torch.tensor([each for _, each in stored], device="cpu")
    # One that has more than one element is then reported as having the wrong shape.
    single = [Stored(n, (1,) * len(source.as_stored(n).shape)).reshape([1]) for n, _ in stored]
    entry = CopiedEntry(concat(single, 0), torch.float32, as_stored=True)
    return entry, lambda values: torch.where(inverted, values.reciprocal(), values)


def _tensor_scales(
    source: ConversionSource, linear: LinearShard, part: WeightBox
) -> tuple[CopiedEntry, _Scales]:
    """Those of the weights that `part` is fused with, and its own."""
    stored = []
    for role in _fused(linear):
        operands = qdata.weight_of(source, role, part.place).operands
        whole = operands.get("factor") or operands.get("divisor") or operands["scale"]
        stored.append((whole.name, "divisor" in operands))
    return _scalars(source, stored)


def _largest(scales: _Scales, stored: torch.Tensor) -> torch.Tensor:
    return scales(stored).max()


def _weight_scales(
    source: ConversionSource, linear: LinearShard, shape: tuple[int, ...]
) -> ComputedEntry:
    found = (_tensor_scales(source, linear, matrix[0]) for matrix in linear.matrices)
    steps = [ComputeStep([entry], partial(_largest, scales)) for entry, scales in found]
    return ComputedEntry(shape, torch.float32, steps)


def _input_scale(
    source: ConversionSource, linear: LinearShard, shape: tuple[int, ...]
) -> ComputedEntry:
    """One serves all experts, whichever rank they are on."""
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
    """The FP8 numbers that a tensor's scale multiplies, for the scale that it is to share."""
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
    scales = scales_of(stored)
    if scales[own] == scales.max():
        return numbers
    return numbers.float().mul_(scales[own] / scales.max()).to(E4M3)

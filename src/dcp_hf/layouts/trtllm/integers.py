"""This module declares the tensors of modules in INT4 by groups, and in INT8 by rows.

TensorRT-LLM computes `(q * scale + zero) * prequant`. Its 4-bit values `q` are signed, and two
neighboring rows share a byte.
"""

from functools import partial

import torch

from dcp_hf.errors import Error
from dcp_hf.layouts.framework import (
    ComputedEntry,
    ComputeStep,
    ConversionSource,
    CopiedEntry,
    FileEntries,
)
from dcp_hf.layouts.trtllm import floats, qdata
from dcp_hf.layouts.trtllm.quantization import QuantizationSettings
from dcp_hf.layouts.trtllm.sharding import LinearShard, WeightBox
from dcp_hf.quant.decoding import unpacked
from dcp_hf.quant.weights import Packing, QuantizedWeight

# Subtracting this turns an unsigned 4-bit value into a signed one.
_MIDDLE = 8


def awq(
    source: ConversionSource,
    linear: LinearShard,
    settings: QuantizationSettings,
    dtype: torch.dtype,
) -> FileEntries:
    """Returns the tensors of a module for the W4A16_AWQ algorithm."""
    stack, rows, columns = linear.stack, linear.rows, linear.columns
    steps = []
    for part in linear.parts:
        repack = partial(_repacked, qdata.weight_of(source, part.role, part.place).qdata.packing)
        steps += [ComputeStep([qdata.grid(source, band, "qdata")], repack) for band in part.bands()]
    scales = qdata.copied(source, linear, "scale", torch.float32)
    tensors: dict[str, CopiedEntry | ComputedEntry] = {
        "weight": ComputedEntry((*stack, rows // 2, columns), torch.int8, steps),
        "weights_scaling_factor": scales,
    }
    if settings.has_zero_points:
        # The loader transposes and casts the scales, and leaves these as they are.
        steps = [_zeros(source, matrix, dtype) for matrix in linear.matrices]
        tensors["zero"] = ComputedEntry((*stack, scales.shape[-1], rows), dtype, steps)
    if settings.has_input_factors:
        shape = (*stack, columns)
        tensors["prequant_scaling_factor"] = ComputedEntry(
            shape, dtype, [_input_factors(source, linear, dtype)]
        )
    return tensors


def awq_fp8(
    source: ConversionSource,
    linear: LinearShard,
    settings: QuantizationSettings,
    dtype: torch.dtype,
) -> FileEntries:
    """Returns the tensors of a module for W4A8_AWQ, whose kernel multiplies in FP8.

    The loader divides the groups' scales by the second scale, so fused parts can share the largest.
    """
    return {
        **awq(source, linear, settings, dtype),
        "weights_scaling_factor_2": floats.weight_scales(source, linear, (1,)),
        "activation_scaling_factor": floats.input_scale(source, linear, (1,)),
    }


def smooth_quant(
    source: ConversionSource,
    linear: LinearShard,
    settings: QuantizationSettings,
    dtype: torch.dtype,
) -> FileEntries:
    """Returns the tensors of a module for W8A8_SQ_PER_CHANNEL, which always has input factors."""
    factors = [_input_factors(source, linear, dtype)]
    return {
        "weight": qdata.copied(source, linear, "qdata", torch.int8),
        "weights_scaling_factor": floats.row_scales(source, linear),
        "activation_scaling_factor": floats.input_scale(source, linear, (1,)),
        "prequant_scaling_factor": ComputedEntry((linear.columns,), dtype, factors),
    }


def _repacked(packing: Packing | None, words: torch.Tensor) -> torch.Tensor:
    """Converts packed 4-bit values from the source's packing to TensorRT-LLM's."""
    assert packing is not None
    if packing == Packing(0, 4, "signed"):
        return words.view(torch.int8)
    signed = unpacked(words, packing).to(torch.uint8) ^ _MIDDLE
    return (signed[0::2] | signed[1::2] << 4).view(torch.int8)


def _zeros(source: ConversionSource, parts: list[WeightBox], dtype: torch.dtype) -> ComputeStep:
    """Returns the step that turns a matrix's zero points into TensorRT-LLM's additive zeros."""
    weights = [qdata.weight_of(source, part.role, part.place) for part in parts]
    inputs = [qdata.grid(source, part, "scale", torch.float32) for part in parts]
    for part, weight in zip(parts, weights, strict=True):
        inputs += [qdata.grid(source, part, "zero")] if "zero" in weight.operands else []

    def compute(*stored: torch.Tensor) -> torch.Tensor:
        points = iter(stored[len(parts) :])
        offsets = [
            scales
            * (_MIDDLE - _zero_points(weight, next(points)) if "zero" in weight.operands else 0)
            for weight, scales in zip(weights, stored, strict=False)
        ]
        return torch.cat(offsets).T.to(dtype)

    return ComputeStep(inputs, compute)


def _zero_points(weight: QuantizedWeight, stored: torch.Tensor) -> torch.Tensor:
    """Returns the unsigned 4-bit values that stand for zero."""
    if packing := weight.operands["zero"].packing:
        return (unpacked(stored, packing).float() + weight.zero) % (1 << packing.bits)
    return stored.float() + weight.zero


def _input_factors(
    source: ConversionSource, linear: LinearShard, dtype: torch.dtype
) -> ComputeStep:
    """Returns the step that gives the factors by which the module's input is scaled.

    All of a module's parts and experts get the same input, so their factors must be equal.
    """
    weights = [qdata.weight_of(source, part.role, part.place) for part in linear.parts]
    inputs = [
        qdata.grid(source, part, "column_factor", dtype)
        for part, weight in zip(linear.parts, weights, strict=True)
        if "column_factor" in weight.operands
    ]

    def compute(*stored: torch.Tensor) -> torch.Tensor:
        ones = torch.ones((1, linear.columns), dtype=dtype, device="cpu")
        first, *others = *stored, *([ones] if len(stored) < len(weights) else [])
        if not all(torch.equal(first, other) for other in others):
            raise Error(
                f"{weights[0].name} and the weights that it is fused with differ in their "
                "pre_quant_scale, and rounding them again would cost accuracy: export the model "
                f"with ModelOpt's export_hf_checkpoint, or exclude {linear.module.name}."
            )
        return first.repeat(len(linear.matrices), 1)

    return ComputeStep(inputs, compute)

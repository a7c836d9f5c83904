"""From values to FP8 or MXFP4 codes and their scales, for a box of one matrix.

A cell's scale depends only on its *peak*, its largest magnitude, and a code only on its value and
its cell's scale. So the bytes are the same however the weight is cut up, and on any device.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from dcp_hf.errors import Error
from dcp_hf.pieces import Box
from dcp_hf.quant.decoding import by_block
from dcp_hf.quant.weights import BLOCK, E4M3, EXPONENTS, BlockShape, Quantized

_FP4_MAX = 6.0
_SMALLEST_SCALE = 2.0**-126


class Form(NamedTuple):
    """How a weight is to be encoded. Codes of uint8 hold two FP4 numbers each."""

    block_shape: BlockShape
    qdata: torch.dtype = E4M3
    scale: torch.dtype = torch.float32
    # Whether every scale is a power of two.
    exponents: bool = False

    @classmethod
    def of(cls, weight: Quantized) -> "Form | None":
        """None for a weight that has more than codes and a scale, or that has integer codes."""
        qdata, scale = weight.qdata, weight.scale
        fp4 = qdata.packing and qdata.packing.kind == "fp4" and weight.exponents
        if weight.is_fp8_pair or (fp4 and len(weight.operands) == 2):
            return cls(
                scale.block_shape,
                torch.uint8 if fp4 else qdata.info.dtype,
                scale.info.dtype,
                weight.exponents,
            )
        return None

    @property
    def largest(self) -> float:
        return _FP4_MAX if self.qdata == torch.uint8 else torch.finfo(self.qdata).max


def amax_of(values: torch.Tensor, block_shape: BlockShape) -> torch.Tensor:
    """For a box that starts at the corner of a cell. A NaN prevails."""
    peaks = values.abs()
    # The dimension that is not contiguous goes first, which is faster.
    for dim in (0, 1) if peaks.stride(0) >= peaks.stride(1) else (1, 0):
        size = min(block_shape[dim], peaks.shape[dim])
        if size > 1:
            whole, rest = peaks.tensor_split([peaks.shape[dim] // size * size], dim)
            parts = [whole.unflatten(dim, (-1, size)).amax(dim + 1)]
            parts += [rest.amax(dim, keepdim=True)] if rest.numel() else []
            peaks = torch.cat(parts, dim)
    return peaks


def scales_for(name: str, peaks: torch.Tensor, form: Form) -> torch.Tensor:
    """In fp32, and rounded up to what the form can store, so that no value is clipped."""
    if not peaks.isfinite().all():
        raise Error(f"{name} holds a NaN or an infinity, which cannot be quantized: check it.")
    # CUDA would multiply by the reciprocal of a Python number, which rounds differently.
    scales = (peaks / peaks.new_full((1,), form.largest)).clamp_(min=_SMALLEST_SCALE)
    scales.masked_fill_(peaks == 0, 1.0)
    if form.exponents:
        return scales.view(torch.int32).add_(0x7FFFFF).bitwise_and_(0x7F800000).view(torch.float32)
    if form.scale.itemsize != 2:
        return scales
    narrow = scales.to(form.scale)
    narrow = (narrow.view(torch.int16) + (narrow.float() < scales)).view(form.scale)
    if not narrow.isfinite().all():
        raise Error(f"{name} holds values too large for scales of {form.scale}: check it.")
    return narrow.float()


def stored_scales(name: str, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """fp32 scales in a dtype that must hold them exactly."""
    if dtype not in EXPONENTS:
        return scales.to(dtype)
    check_exponents(name, scales)
    return (scales.view(torch.int32) >> 23).to(torch.uint8).view(dtype)


def check_exponents(name: str, scales: torch.Tensor) -> None:
    # The smallest exponent, 2^-127, is a subnormal number in fp32.
    if (((scales.view(torch.int32) & ~0x7F800000) != 0) & (scales != 2.0**-127)).any():
        raise Error(
            f"The scales of {name} are said to be powers of two (ue8m0), and are not. Correct "
            'scale_fmt in config.json, or save with quantize="fp8".'
        )


def qdata_for(values: torch.Tensor, box: Box, scales: torch.Tensor, form: Form) -> torch.Tensor:
    """Rounds to the nearest, ties to even. Overwrites `values`. FP4 codes take a byte each."""
    by_block(torch.Tensor.div_, values, box, scales, form.block_shape)
    values.clamp_(-form.largest, form.largest)
    if form.qdata != torch.uint8:
        return values.to(form.qdata)
    sizes = values.abs()
    # FP4 has steps of a half below 2, of one below 4, and of two from there.
    qdata = torch.minimum((sizes * 2).round_(), sizes.round().add_(2))
    qdata = torch.minimum(qdata, sizes.mul_(0.5).round_().add_(4)).to(torch.uint8)
    return qdata.add_(values.signbit(), alpha=8)


def packed(qdata: torch.Tensor, dim: int) -> torch.Tensor:
    """FP4 codes two to a byte, the first in the low half."""
    pairs: torch.Tensor = qdata.unflatten(dim, (-1, 2))
    return pairs.select(dim + 1, 0).add(pairs.select(dim + 1, 1), alpha=16)


class Scaled(NamedTuple):
    """A matrix as contiguous FP8 codes, with a scale for each 128 x 128 block from its corner."""

    qdata: torch.Tensor
    scales: torch.Tensor
    # Whether its quantizer makes only powers of two, and whether its device can use no others.
    makes_exponents: bool = False
    needs_exponents: bool = False
    # To be called once both have been written. None if they cannot be.
    refresh: Callable[[], None] | None = None

    def values(self) -> list[torch.Tensor]:
        values = self.qdata.float()
        by_block(torch.Tensor.mul_, values, tuple(map(range, values.shape)), self.scales, BLOCK)
        return [values]

"""This module rounds fp32 tiles to the numbers of narrow formats, and packs those into bytes.

All rounding is to the nearest number, with ties to even. It is done by adding a constant so large
that the last bit of the sum is worth one step of the format. torch's casts and comparisons are many
times slower on a CPU than such arithmetic, and it has no cast to FP4 or INT4.
"""

import torch

from dcp_hf.quant.tile_buffers import TileBuffers

_EXPONENT_BITS = 0x7F800000
# Added to a number of either sign, this leaves the nearest integer in the low bits.
_INTEGER_SHIFT = 1.5 * 2**23


def round_sizes_(
    sizes: torch.Tensor, mantissa_bits: int, smallest_normal: float, temporary: torch.Tensor
) -> torch.Tensor:
    """Rounds magnitudes in place to those of a floating-point format. They must be in its range."""
    powers, shift = _powers(sizes, smallest_normal, temporary), 2 ** (23 - mantissa_bits)
    return sizes.add_(powers, alpha=shift).sub_(powers, alpha=shift)


def fp4_codes(values: torch.Tensor, buffers: TileBuffers) -> torch.Tensor:
    """Returns a byte with the FP4 code of each value, and overwrites the values."""
    temporary = buffers.take_like("temporary", values, torch.float32)
    top = torch.bitwise_right_shift(values.view(torch.int32), 28, out=temporary.view(torch.int32))
    signs = buffers.take_like("bytes", values, torch.uint8).copy_(top).bitwise_and_(8)
    # From 2^e on, FP4 has steps of 2^(e-1), and a number's code is its count of steps plus 2e.
    # Below 1 it is as if e were 0.
    powers = _powers(values.abs_(), 1, temporary)
    steps = values.add_(powers, alpha=2**22).view(torch.int32)
    # Only the low byte is kept, in which the exponent's bias counts as -2.
    steps.add_(powers.view(torch.int32).bitwise_right_shift_(22))
    return buffers.take_like("temporary", values, torch.uint8).copy_(steps).add_(signs).add_(2)


def integer_codes(values: torch.Tensor, zero: int, buffers: TileBuffers) -> torch.Tensor:
    """Returns the low byte of each rounded value plus an even `zero`, and overwrites the values."""
    integers = values.add_(_INTEGER_SHIFT + zero).view(torch.int32)
    return buffers.take_like("temporary", values, torch.uint8).copy_(integers)


def packed_pairs(codes: torch.Tensor, dim: int, buffers: TileBuffers) -> torch.Tensor:
    """Packs two neighbors along `dim` into a byte, the first in the low half.

    The codes are bytes below 16, and are overwritten.
    """
    if dim == 1 and codes.stride() == (codes.shape[1], 1):
        # The product has both halves in its high byte.
        pairs = codes.view(torch.int16).mul_(0x110).bitwise_right_shift_(8)
        return buffers.take_like("bytes", pairs, torch.uint8).copy_(pairs)
    low, high = codes.unflatten(dim, (-1, 2)).unbind(dim + 1)
    return torch.add(low, high, alpha=16, out=buffers.take_like("bytes", low, torch.uint8))


def _powers(sizes: torch.Tensor, least: float, out: torch.Tensor) -> torch.Tensor:
    """Returns the power of two at or below each magnitude, or `least` if that is larger."""
    torch.clamp(sizes, min=least, out=out).view(torch.int32).bitwise_and_(_EXPONENT_BITS)
    return out

"""This module quantizes values to FP8 or MXFP4, a tile at a time and on any device.

A block's scale depends only on its amax, the largest magnitude in it, and a quantized element only
on its value and its block's scale. So the bytes are the same however the weight is cut into tiles,
and whichever device computes them.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import torch

from dcp_hf.pieces import Box
from dcp_hf.quant.decoding import by_block
from dcp_hf.quant.tile_buffers import TileBuffers
from dcp_hf.quant.tiles import block_row_tiles
from dcp_hf.quant.value_checks import require
from dcp_hf.quant.weights import (
    E4M3,
    EXPONENTS,
    BlockShape,
    QuantizedWeight,
    blocks_under,
    grid_of,
    part_of,
)

_FP4_MAX = 6.0
_SMALLEST_SCALE = 2.0**-126
# Reducing blocks of up to this many elements is slow, so it is done once, over absolute values.
_SMALL_BLOCK = 128


class QuantFormat(NamedTuple):
    """A `QuantFormat` says how a weight is quantized: its block shape and its two dtypes."""

    block_shape: BlockShape
    # uint8 stands for FP4, with two numbers in each byte.
    qdata_dtype: torch.dtype = E4M3
    scale_dtype: torch.dtype = torch.float32
    # Whether every scale is a power of two.
    power_of_two: bool = False

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "QuantFormat | None":
        """Returns the format of a stored weight, or None if `TileEncoder` cannot produce it.

        That is so for integer data, and for a weight that has more than data and scales.
        """
        qdata, scale = weight.qdata, weight.scale
        fp4 = qdata.packing and qdata.packing.kind == "fp4" and weight.power_of_two
        if weight.is_fp8_pair or (fp4 and len(weight.operands) == 2):
            dtype = torch.uint8 if fp4 else qdata.info.dtype
            return cls(scale.block_shape, dtype, scale.info.dtype, weight.power_of_two)
        return None

    @property
    def is_fp4(self) -> bool:
        return self.qdata_dtype == torch.uint8

    @property
    def needs_second_tile(self) -> bool:
        """Whether encoding a tile takes a temporary of its size in fp32."""
        return self.is_fp4 or math.prod(self.block_shape) <= _SMALL_BLOCK

    @property
    def largest(self) -> float:
        """The largest number that the quantized data can hold."""
        return _FP4_MAX if self.is_fp4 else torch.finfo(self.qdata_dtype).max


class TileEncoder(NamedTuple):
    """A `TileEncoder` quantizes tiles of the weight `name`. A tile is a matrix of fp32 values.

    `encode` does all the work for a tile of whole blocks. A caller that has only part of a block,
    or that wants the scales and the data at different times, takes the steps one by one: `amax`,
    `scales` and `qdata`. Their temporaries come from `buffers`.
    """

    name: str
    format: QuantFormat
    # For FP4, the dimension along which neighbors share a byte.
    packed_dim: int = 1

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "TileEncoder":
        """Returns the encoder that produces the stored tensors of `weight`."""
        format, packing = QuantFormat.of(weight), weight.qdata.packing
        assert format is not None
        return cls(weight.name, format, packing.dim if packing else 1)

    def encode(
        self, values: torch.Tensor, buffers: TileBuffers | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the quantized data and the scales, in their stored dtypes.

        The tile must start at the corner of a block. Its values are overwritten.
        """
        buffers = buffers or TileBuffers()
        scales = self.scales(self.amax(values, buffers))
        qdata = self.qdata(values, tuple(map(range, values.shape)), scales, buffers)
        return qdata, stored_scales(self.name, scales, self.format.scale_dtype)

    def amax(self, values: torch.Tensor, buffers: TileBuffers) -> torch.Tensor:
        """Returns the amax of each block of a tile that starts at the corner of a block.

        The amax of a block that holds a NaN is NaN. The result may lie in `buffers`.
        """
        if self.format.needs_second_tile:
            sizes = torch.abs(values, out=buffers.take_like("temporary", values, values.dtype))
            return self._reduced(torch.amax, sizes)
        highest, lowest = (self._reduced(reduce, values) for reduce in (torch.amax, torch.amin))
        return torch.maximum(highest.abs(), lowest.abs())

    def _reduced(self, reduce: Callable[..., torch.Tensor], values: torch.Tensor) -> torch.Tensor:
        """Returns one number for each block of a tile."""
        # It is faster to reduce the dimension that is not contiguous first.
        for dim in (0, 1) if values.stride(0) >= values.stride(1) else (1, 0):
            size = min(self.format.block_shape[dim], values.shape[dim])
            if size > 1:
                whole, rest = values.tensor_split([values.shape[dim] // size * size], dim)
                parts = [reduce(whole.unflatten(dim, (-1, size)), dim + 1)]
                parts += [reduce(rest, dim, keepdim=True)] if rest.numel() else []
                values = torch.cat(parts, dim) if len(parts) > 1 else parts[0]
        return values

    def scales(self, amax: torch.Tensor) -> torch.Tensor:
        """Returns the fp32 scale for each amax.

        Scales are rounded up to what the format can store, so that no value is clipped.
        """
        name, format = self.name, self.format
        message = f"{name} holds a NaN or an infinity, which cannot be quantized: check it."
        require(amax.isfinite(), message)
        # CUDA would multiply by the reciprocal of a Python number, which rounds differently.
        scales = (amax / amax.new_full((1,), format.largest)).clamp_(min=_SMALLEST_SCALE)
        scales.masked_fill_(amax == 0, 1.0)
        if format.power_of_two:
            bits = scales.view(torch.int32).add_(0x7FFFFF).bitwise_and_(0x7F800000)
            return bits.view(torch.float32)
        if format.scale_dtype.itemsize != 2:
            return scales
        narrow = scales.to(format.scale_dtype)
        narrow = (narrow.view(torch.int16) + (narrow.float() < scales)).view(format.scale_dtype)
        message = f"{name} holds values too large for scales of {format.scale_dtype}: check it."
        require(narrow.isfinite(), message)
        return narrow.float()

    def qdata(
        self, values: torch.Tensor, box: Box, scales: torch.Tensor, buffers: TileBuffers
    ) -> torch.Tensor:
        """Returns the quantized data of the tile `box`, given the scales of the blocks under it.

        It rounds to the nearest number, with ties to even. The tile's values are overwritten, and
        the result lies in `buffers`.
        """
        format = self.format
        by_block(torch.Tensor.div_, values, box, scales, format.block_shape)
        values.clamp_(-format.largest, format.largest)
        if format.is_fp4:
            return _to_fp4(values, self.packed_dim, buffers)
        return buffers.take_like("temporary", values, format.qdata_dtype).copy_(values)


def _to_fp4(values: torch.Tensor, dim: int, buffers: TileBuffers) -> torch.Tensor:
    """Rounds to FP4, and packs two neighbors along `dim` into a byte, the first in the low half."""
    signs = torch.signbit(values, out=buffers.take_like("bytes", values, torch.bool))
    # From 2^e on, FP4 has steps of 2^(e-1), and a number's code is its count of steps plus 2e.
    # Below 1 it is as if e were 0.
    powers = buffers.take_like("temporary", values, values.dtype)
    exponents = torch.clamp(values.abs_(), min=1, out=powers).view(torch.int32)
    exponents.bitwise_and_(0x7F800000)
    # The last bit of this sum is worth one step, so its low bits are the rounded count.
    steps = values.add_(powers, alpha=2**22).view(torch.int32).bitwise_and_(7)
    codes = steps.add_(exponents.bitwise_right_shift_(22)).sub_(2 * 127)
    numbers = buffers.take_like("temporary", values, torch.uint8).copy_(codes)
    pairs = numbers.add_(signs.view(torch.uint8), alpha=8).unflatten(dim, (-1, 2))
    low, high = pairs.select(dim + 1, 0), pairs.select(dim + 1, 1)
    return torch.add(low, high, alpha=16, out=buffers.take_like("bytes", low, torch.uint8))


def encode_weight(
    weight: QuantizedWeight, values: torch.Tensor, limit: int
) -> list[tuple[str, torch.Tensor]]:
    """Quantizes all values of a weight, on their device, and returns what a save would store.

    The result has the name and the tensor of the quantized data, and then those of the scales. At
    most `limit` values are held in fp32 at a time, unless one row of blocks has more.
    """
    encoder, operands = TileEncoder.of(weight), (weight.qdata, weight.scale)
    block_shape, whole = weight.scale.block_shape, tuple(map(range, weight.shape))
    stored = [values.new_empty(grid_of(weight.shape, o.span), dtype=o.info.dtype) for o in operands]
    buffers = TileBuffers()
    for index in product(*whole[:-2]):
        blocks = blocks_under(whole[-2:], block_shape)
        for box in block_row_tiles(blocks, block_shape, weight.shape, limit):
            given = part_of(values[index], whole[-2:], box)
            tile = buffers.take_like("values", given, torch.float32).copy_(given)
            encoded = encoder.encode(tile, buffers)
            for operand, tensor, part in zip(operands, stored, encoded, strict=True):
                rows = blocks_under(box, operand.span)[0]
                tensor[index][rows.start : rows.stop] = part.view(tensor.dtype)
    return [
        (o.name, (tensor.mT if o.transposed else tensor).contiguous().view(o.info.shape))
        for o, tensor in zip(operands, stored, strict=True)
    ]


def stored_scales(name: str, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Converts fp32 scales to their stored dtype, which must be able to hold them exactly."""
    if dtype not in EXPONENTS:
        return scales.to(dtype)
    check_exponents(name, scales)
    return (scales.view(torch.int32) >> 23).to(torch.uint8).view(dtype)


def check_exponents(name: str, scales: torch.Tensor) -> None:
    """Raises unless each of these fp32 scales is a power of two."""
    # The smallest exponent, 2^-127, is a subnormal number in fp32.
    require(
        ((scales.view(torch.int32) & ~0x7F800000) == 0) | (scales == 2.0**-127),
        f"The scales of {name} are said to be powers of two (ue8m0), and are not. Correct "
        'scale_fmt in config.json, or save with quantize="fp8".',
    )

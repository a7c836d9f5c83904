"""This module quantizes values to FP8, FP4 or integers, a tile at a time and on any device.

A block's scale depends only on maxima, such as its amax, the largest magnitude in it. A quantized
element depends only on its value and its block's scale. So the bytes are the same however the
weight is cut into tiles, and whichever device computes them.

NVFP4 also has a *tensor scale*: one fp32 number for a whole matrix, which brings the scales of
its blocks into the range of FP8.

Values that were loaded from a quantized checkpoint do not reveal its scales, and under other scales
they would be rounded a second time. So a block can keep the scale that it had, if its *misfit* is
small: the largest distance of its values from the numbers that this scale can represent.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.pieces import Box
from dcp_hf.quant.decoding import by_block
from dcp_hf.quant.rounding import fp4_codes, integer_codes, packed_pairs, round_sizes_
from dcp_hf.quant.tile_buffers import TileBuffers
from dcp_hf.quant.value_checks import require
from dcp_hf.quant.weights import E4M3, EXPONENTS, FP8, TENSOR, BlockShape, QuantizedWeight

_FP4_MAX, _E4M3_MAX = 6.0, 448.0
# NVFP4 maps a block's amax to this. Clipping it a little makes the other steps finer, which lowers
# the squared error by 0.7% for normal and heavy-tailed weights alike.
_NVFP4_AMAX = 6.0625
_SMALLEST_SCALE = 2.0**-126
# Reducing blocks of up to this many elements is slow, so it is done once, over absolute values.
_SMALL_BLOCK = 128
# A block keeps its scale up to this misfit, as a share of its amax. With 8 bits it is what rounding
# to bf16 can cause. With 4 bits it is still below the mean error that a new scale would bring.
_MISFIT_OF_8_BITS, _MISFIT_OF_4_BITS = 2.0**-8 * 1.01, 2.0**-5
# If an amax fills less of the range of FP8 than this, many numbers beside it are subnormal.
_LEAST_FILL = 2.0**-8


class QuantFormat(NamedTuple):
    """A `QuantFormat` says how a weight is quantized: its block shape and its two dtypes."""

    block_shape: BlockShape
    # Unless the data is integers, uint8 stands for FP4, with two numbers in each byte.
    qdata_dtype: torch.dtype = E4M3
    # E4M3 stands for NVFP4, which has a tensor scale.
    scale_dtype: torch.dtype = torch.float32
    # Whether every scale is a power of two.
    power_of_two: bool = False
    # The width of the data's integers, or 0 if it is floating-point.
    integer_bits: int = 0

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "QuantFormat | None":
        """Returns the format of a stored weight, or None if `obstacle_to_encoding` finds one."""
        if not weight.is_fp8_pair and obstacle_to_encoding(weight):
            return None
        dtype, packing, scale = weight.qdata.info.dtype, weight.qdata.packing, weight.scale
        if packing and packing.kind == "fp4":
            dtype, bits = torch.uint8, 0
        else:
            bits = 0 if dtype in FP8 else packing.bits if packing else 8
        return cls(scale.block_shape, dtype, scale.info.dtype, weight.power_of_two, bits)

    @property
    def is_fp8(self) -> bool:
        return self.qdata_dtype in FP8

    @property
    def has_tensor_scale(self) -> bool:
        return self.scale_dtype == E4M3

    @property
    def needs_second_tile(self) -> bool:
        """Whether encoding a tile takes a temporary of its size in fp32."""
        return not self.is_fp8 or math.prod(self.block_shape) <= _SMALL_BLOCK

    @property
    def bounds(self) -> tuple[float, float]:
        """The smallest and the largest number that the quantized data can hold."""
        if self.integer_bits:
            half = 1 << (self.integer_bits - 1)
            return -half, half - 1
        largest = torch.finfo(self.qdata_dtype).max if self.is_fp8 else _FP4_MAX
        return -largest, largest


def obstacle_to_encoding(weight: QuantizedWeight) -> str | None:
    """Says what keeps a save from computing a weight's stored tensors from its values alone."""
    roles, qdata, scale = weight.operands.keys(), weight.qdata, weight.scale
    packing, tensor_scale, record = qdata.packing, weight.tensor_scale, weight.shape_record
    fp4 = packing is not None and packing.kind == "fp4"
    if "column_factor" in roles or weight.kernel_scale:
        return "scales of its inputs, from AWQ or SmoothQuant, which need calibration data"
    if "groups" in roles or ("zero" in roles and qdata.transposed):
        return "GPTQ or AWQ, which need calibration data"
    if "zero" in roles:
        return "zero points"
    if weight.shares_scale:
        return "a scale that it shares with the other parts of its table"
    if packing and packing.bits < 4:
        return f"integers of {packing.bits} bits"
    if (tensor_scale or scale.info.dtype == E4M3) and not (
        fp4 and tensor_scale and scale.info.dtype == E4M3
    ):
        return "two levels of scales, and not as in NVFP4"
    if fp4 and not (tensor_scale or weight.power_of_two):
        return "FP4 data, and not as in MXFP4 or NVFP4"
    if scale.block_shape == TENSOR and qdata.info.dtype not in FP8:
        return "one scale for all its integers"
    if (tensor_scale or scale.block_shape == TENSOR) and len(weight.shape) > 3:
        return "tensor scales for a stack of stacks"
    if any(max(sides) % min(sides) for sides in zip(scale.block_shape, qdata.span, strict=True)):
        return "groups that end within a packed word"
    if record and (record.info.shape != (len(weight.shape),) or record.info.dtype in FLOATS):
        return "a weight_shape that is not a shape"
    return None


class TileEncoder(NamedTuple):
    """A `TileEncoder` quantizes tiles of the weight `name`. A tile is a matrix of fp32 values.

    `encode` does all the work for a tile of whole blocks. A caller that has only part of a block,
    or that wants the scales and the data at different times, takes the steps one by one: `amax`,
    `scales` and `qdata`. Their temporaries come from `buffers`.

    Scales are passed as the numbers that are stored, in fp32. For NVFP4, the caller first sets
    `tensor_scale`.
    """

    name: str
    format: QuantFormat
    # The dimension along which neighbors share a stored element.
    packed_dim: int = 1
    # This is added to integers before they are stored.
    zero: int = 0
    # compressed-tensors divides the scales by the tensor scale, and ModelOpt multiplies them.
    divides: bool = False
    tensor_scale: torch.Tensor | None = None
    # Inkling stores the amax as its tensor scale, and this constant to divide that by.
    denominator: torch.Tensor | None = None

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "TileEncoder":
        """Returns the encoder that produces the stored tensors of `weight`."""
        format, packing = QuantFormat.of(weight), weight.qdata.packing
        assert format is not None
        dim, divides = packing.dim if packing else 1, "factor" not in weight.operands
        return cls(weight.name, format, dim, weight.zero, divides)

    def with_denominator(self, stored: torch.Tensor) -> "TileEncoder":
        """Returns the encoder with a source's denominator, or with the usual one for a NaN."""
        return self._replace(denominator=stored.nan_to_num(_FP4_MAX * _E4M3_MAX))

    def encode(
        self, values: torch.Tensor, buffers: TileBuffers | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the quantized data and the scales, in their stored dtypes.

        The tile must start at the corner of a block. Its values are overwritten.
        """
        buffers = buffers or TileBuffers()
        scales = self.scales(self.amax(values, buffers), buffers)
        qdata = self.qdata(values, tuple(map(range, values.shape)), scales, buffers)
        return qdata, stored_scales(self.name, scales, self.format.scale_dtype)

    def amax(self, values: torch.Tensor, buffers: TileBuffers) -> torch.Tensor:
        """Returns the amax of each block of a tile that starts at the corner of a block.

        The amax of a block that holds a NaN is NaN. The result may lie in `buffers`.
        """
        if self.format.needs_second_tile:
            sizes = torch.abs(values, out=buffers.take_like("temporary", values, values.dtype))
            return self._largest(sizes, "amax", buffers)
        highest, lowest = (self._reduced(reduce, values) for reduce in (torch.amax, torch.amin))
        return torch.maximum(highest.abs(), lowest.abs())

    def _largest(self, sizes: torch.Tensor, purpose: str, buffers: TileBuffers) -> torch.Tensor:
        """Returns the largest of each block's magnitudes, which may lie in the buffer `purpose`."""
        # Magnitudes are ordered as their bits are, with NaN last, and integers reduce faster.
        bits, (height, width) = sizes.view(torch.int32), self.format.block_shape
        if height > 1 or bits.shape[1] % width:
            return self._reduced(torch.amax, bits).view(torch.float32)
        groups = bits.unflatten(1, (-1, width))
        out = buffers.take(purpose, groups.shape[:2], torch.int32, bits.device)
        return torch.amax(groups, 2, out=out).view(torch.float32)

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

    def scales(self, amax: torch.Tensor, buffers: TileBuffers) -> torch.Tensor:
        """Returns the scale for each amax. The result may lie in `buffers`.

        For FP8 and MXFP4 it is rounded up to what the format can store, so that no value is
        clipped. For integers and NVFP4, whose steps are coarse, it is rounded to the nearest.
        """
        format, (least, largest) = self.format, self.format.bounds
        self._check_finite(amax)
        scales = buffers.take_like("scales", amax, torch.float32)
        if format.has_tensor_scale:
            unit = self._effective(amax.new_ones((1, 1)), buffers) * _NVFP4_AMAX
            return self._to_e4m3_(torch.div(amax, unit, out=scales), buffers)
        # CUDA would multiply by the reciprocal of a Python number, which rounds differently.
        torch.div(amax, amax.new_full((1,), (largest - least) / 2), out=scales)
        scales.clamp_(min=_SMALLEST_SCALE).masked_fill_(amax == 0, 1.0)
        if format.power_of_two:
            return _up_to_power_of_two_(scales)
        if format.scale_dtype.itemsize != 2:
            return scales
        narrow = scales.to(format.scale_dtype)
        if format.integer_bits:
            narrow.view(torch.int16).clamp_(min=1)
        else:
            narrow.view(torch.int16).add_(narrow.float() < scales)
        message = f"holds values too large for scales of {format.scale_dtype}: check it."
        require(scales.copy_(narrow).max().isfinite(), f"{self.name} {message}")
        return scales

    def tensor_scale_for(self, amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Returns the tensor scale under which `amax` needs the largest of all block scales."""
        self._check_finite(amax)
        whole = amax.new_full((1,), _FP4_MAX * _E4M3_MAX)
        if self.denominator is not None:
            whole = whole / self.denominator
        amax = torch.where(amax > 0, amax.clamp(min=2.0**-100), whole)
        limits, scale = torch.finfo(dtype), whole / amax if self.divides else amax / whole
        return scale.clamp_(limits.tiny, limits.max).to(dtype).float()

    def fill(self, amax: torch.Tensor) -> torch.Tensor:
        """Returns how much of the range that the tensor scale allows is taken by `amax`."""
        return amax / self._effective(torch.full_like(amax, _FP4_MAX * _E4M3_MAX), TileBuffers())

    def rescaled(
        self, fill: torch.Tensor, largest_scale: torch.Tensor, dtype: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the tensor scale to keep, and what its block scales must then be divided by.

        `largest_scale` is the largest of those. If the values have outgrown the range or become
        tiny in it, the tensor scale changes by a power of two, so that blocks can still keep their
        values. The second result is NaN if the tensor scale cannot be kept at all.
        """
        assert self.tensor_scale is not None
        shrunk = (fill < largest_scale * (_LEAST_FILL / _E4M3_MAX)) & (fill > 0)
        serves = (fill <= 1 + _MISFIT_OF_4_BITS) & ~shrunk
        growth = _up_to_power_of_two_(fill.nan_to_num(1).clamp_(0, 2.0**100)).masked_fill_(
            serves, 1
        )
        scale = self.tensor_scale / growth if self.divides else self.tensor_scale * growth
        usable = fill.isfinite() & scale.isfinite() & (scale > 0) & (scale.to(dtype) == scale)
        return scale, growth.masked_fill_(~usable, math.nan)

    def is_block_scale(self, scales: torch.Tensor, buffers: TileBuffers) -> torch.Tensor:
        """Returns whether NVFP4 can store each of these scales."""
        return self._to_e4m3_(scales.clone(), buffers) == scales

    def _to_e4m3_(self, scales: torch.Tensor, buffers: TileBuffers) -> torch.Tensor:
        temporary = buffers.take_like("grid", scales, scales.dtype)
        return round_sizes_(scales.clamp_(2.0**-9, _E4M3_MAX), 3, 2.0**-6, temporary)

    def misfit(
        self, values: torch.Tensor, amax: torch.Tensor, scales: torch.Tensor, buffers: TileBuffers
    ) -> torch.Tensor:
        """Returns the misfit of each block of a tile under `scales`, or NaN for an unusable scale.

        The tile starts at the corner of a block, and the result may lie in `buffers`. It may be 0
        for FP8 blocks that `keeps` judges by their amax, which spares a CPU the work.
        """
        format, scales = self.format, self._effective(scales, buffers)
        if format.is_fp8 and amax.is_cpu and not self._fills_little(amax / scales).any():
            return scales * 0
        exact = buffers.take_like("exact", values, torch.float32).copy_(values)
        box, nearest = (
            tuple(map(range, values.shape)),
            buffers.take_like("near", exact, exact.dtype),
        )
        by_block(torch.Tensor.div_, exact, box, scales, format.block_shape)
        torch.clamp(exact, *format.bounds, out=nearest)
        if format.integer_bits:
            nearest.round_()
        elif format.is_fp8:
            nearest.copy_(buffers.take_like("bytes", exact, format.qdata_dtype).copy_(nearest))
        else:
            exact.abs_()
            round_sizes_(nearest.abs_(), 1, 1, buffers.take_like("temporary", exact, exact.dtype))
        return self._largest(exact.sub_(nearest).abs_(), "misfit", buffers).mul(scales).abs_()

    def keeps(self, scales: torch.Tensor, amax: torch.Tensor, misfit: torch.Tensor) -> torch.Tensor:
        """Returns whether each block keeps the scale under which it has that misfit.

        FP8 is as precise under one scale as under another, unless its numbers become subnormal. So
        a block that fills enough of the range is judged by its amax alone.
        """
        format = self.format
        eight_bits = format.is_fp8 or format.integer_bits == 8
        fits = misfit <= amax * (_MISFIT_OF_8_BITS if eight_bits else _MISFIT_OF_4_BITS)
        if not format.is_fp8:
            return fits
        exact = amax / scales
        nearest = exact.clamp(*format.bounds).to(format.qdata_dtype).float()
        amax_fits = (exact - nearest).abs_() <= exact.abs() * _MISFIT_OF_8_BITS
        return torch.where(self._fills_little(exact), fits, amax_fits & (misfit >= 0))

    def _fills_little(self, scaled_amax: torch.Tensor) -> torch.Tensor:
        size = scaled_amax.abs()
        return (size < self.format.bounds[1] * _LEAST_FILL) & (size > 0)

    def qdata(
        self, values: torch.Tensor, box: Box, scales: torch.Tensor, buffers: TileBuffers
    ) -> torch.Tensor:
        """Returns the quantized data of the tile `box`, given the scales of the blocks under it.

        It rounds to the nearest number, with ties to even. The tile's values are overwritten, and
        the result lies in `buffers`.
        """
        format, dim = self.format, self.packed_dim
        by_block(
            torch.Tensor.div_, values, box, self._effective(scales, buffers), format.block_shape
        )
        values.clamp_(*format.bounds)
        if format.is_fp8:
            return buffers.take_like("temporary", values, format.qdata_dtype).copy_(values)
        if not format.integer_bits:
            return packed_pairs(fp4_codes(values, buffers), dim, buffers)
        codes, in_word = (
            integer_codes(values, self.zero, buffers),
            8 * format.qdata_dtype.itemsize // format.integer_bits,
        )
        if dim == 1 and (spare := -codes.shape[1] % in_word):
            # The last word of a row is not full.
            codes = torch.nn.functional.pad(codes, (0, spare))
        if format.integer_bits == 4:
            codes = packed_pairs(codes if self.zero else codes.bitwise_and_(15), dim, buffers)
        return codes.reshape(-1).view(format.qdata_dtype).view(len(codes), -1)

    def _effective(self, scales: torch.Tensor, buffers: TileBuffers) -> torch.Tensor:
        """Returns what a reader multiplies the data by, which is computed as a reader does."""
        if self.tensor_scale is None:
            return scales
        combine = torch.div if self.divides else torch.mul
        out = buffers.take_like("effective", scales, torch.float32)
        combine(scales, self.tensor_scale, out=out)
        return out if self.denominator is None else out.div_(self.denominator)

    def _check_finite(self, amax: torch.Tensor) -> None:
        message = f"{self.name} holds a NaN or an infinity, which cannot be quantized: check it."
        require(amax.max().isfinite(), message)


def _up_to_power_of_two_(sizes: torch.Tensor) -> torch.Tensor:
    sizes.view(torch.int32).add_(0x7FFFFF).bitwise_and_(0x7F800000)
    return sizes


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

"""This module computes the values of a box of one quantized matrix from its stored elements.

The arithmetic is done in fp32, on the device that holds those elements.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch

from dcp_hf.errors import Error
from dcp_hf.pieces import Box
from dcp_hf.quant.tile_buffers import TileBuffers
from dcp_hf.quant.weights import (
    E4M3,
    EXPONENTS,
    TENSOR,
    BlockShape,
    Operand,
    Packing,
    QuantizedWeight,
    Role,
    blocks_under,
    part_of,
)

# A scale below this can be multiplied by a conversion's unit without overflowing bf16 or fp32.
_FOLDABLE_SCALE = 2.0**100

# An in-place operation, such as `torch.Tensor.mul_`.
Update = Callable[[torch.Tensor, torch.Tensor], object]


class OperandData(NamedTuple):
    """`OperandData` holds an operand's stored elements `box`, in the weight's orientation."""

    operand: Operand
    tensor: torch.Tensor
    box: Box

    def flipped(self) -> "OperandData":
        return OperandData(self.operand.flipped(), self.tensor.T, self.box[::-1])


class ScratchBuffer:
    """A `ScratchBuffer` is the memory in which one tile at a time is decoded.

    It is reused because memory from the allocator would be out of the cache, or not yet mapped.

    Attributes:
        buffers: Where its memory comes from. They also hold unpacked data and fp32 scales.
    """

    def __init__(
        self, elements: int, device: torch.device, buffers: TileBuffers | None = None
    ) -> None:
        self.buffers = buffers or TileBuffers()
        self._bits = self.buffers.take("bits", [elements], torch.int16, device)
        self._values = self.buffers.take("values", [elements], torch.float32, device)
        self._views: tuple[torch.Tensor, ...] = ()

    def views(self, like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns three views in the shape of `like`: int16, the same memory as fp16, and fp32."""
        if not self._views or self._views[0].shape != like.shape:
            bits, values = (t[: like.numel()].view(like.shape) for t in (self._bits, self._values))
            self._views = bits, bits.view(torch.float16), values
        return self._views

    def as_bf16(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
        """Returns a view of the memory as bf16, with room for twice a tile's elements."""
        return self._values.view(torch.bfloat16).as_strided(shape, strides)


# Converts quantized data to fp32 in a scratch buffer. The result is in the conversion's own unit.
_Convert = Callable[[torch.Tensor, ScratchBuffer], torch.Tensor]


class _Grid(NamedTuple):
    """A `_Grid` has one number, such as a scale, for each of `blocks`.

    If there are `groups`, they say which column of numbers each column of the weight takes.
    """

    numbers: torch.Tensor
    blocks: Box
    block_shape: BlockShape
    groups: torch.Tensor | None = None


class _Operands:
    """`_Operands` has all operands under one box, transposed if `flipped`, and unpacks them.

    `checked` says that the group indices have been checked in another copy of the operands.
    """

    def __init__(
        self, data: Mapping[Role, OperandData], box: Box, *, flipped: bool, checked: bool = False
    ) -> None:
        self._checked = checked
        self.data = {role: held.flipped() for role, held in data.items()} if flipped else data
        self.box, self.flipped = box[::-1] if flipped else box, flipped

    def scales(self, buffers: TileBuffers) -> _Grid:
        """Returns the scales for the whole box, as a contiguous copy in fp32."""
        grid = self.grid("scale")
        stored = _as_numbers(grid.numbers)
        scale = buffers.take("scales", stored.shape, torch.float32, stored.device).copy_(stored)
        # The two scales of NVFP4 are combined first, as its libraries do.
        if "factor" in self.data:
            scale.mul_(self.numbers("factor", self.box).float())
        if "divisor" in self.data:
            scale.div_(self.numbers("divisor", self.box).float())
        return grid._replace(numbers=scale)

    def numbers(self, role: Role, box: Box, buffers: TileBuffers | None = None) -> torch.Tensor:
        """Returns an operand's number for each of its blocks under a box, unpacked."""
        operand, tensor, stored_box = self.data[role]
        stored = blocks_under(box, operand.span)
        numbers = part_of(tensor, stored_box, stored)
        if (packing := operand.packing) is None:
            return numbers
        dim, count = packing.dim, 8 * tensor.element_size() // packing.bits
        wanted = blocks_under(box, operand.block_shape)[dim]
        first = wanted.start - stored[dim].start * count
        return unpacked(numbers, packing, buffers).narrow(dim, first, len(wanted))

    def grid(self, role: Role) -> _Grid:
        """Returns an operand's numbers for the whole box."""
        operand, _, stored_box = self.data[role]
        box, block_shape, index = list(self.box), operand.block_shape, None
        if "groups" in self.data:
            dim = int(not self.flipped)
            box[dim] = range(
                stored_box[dim].start * block_shape[dim], stored_box[dim].stop * block_shape[dim]
            )
            index = self.numbers("groups", self.box).flatten().long() - stored_box[dim].start
            if not self._checked and not 0 <= index.min() <= index.max() < len(stored_box[dim]):
                raise Error(
                    f"{self.data['groups'].operand.name} names groups that its scales, or the "
                    "quantization_config of config.json, do not allow: fetch the checkpoint again."
                )
        return _Grid(
            self.numbers(role, tuple(box)),
            blocks_under(tuple(box), block_shape),
            block_shape,
            index,
        )


class Decoder:
    """A `Decoder` computes the values of a box, tile by tile, from operands that have been read.

    The constructor does all the work that does not depend on the tile. If `flipped` is set, it
    computes the transpose and returns a transposed view of that, because packed data is cheaper to
    transpose than values are. No value's magnitude exceeds `bound`, which may be infinite or NaN.

    If operands on a device come with their copies `on_host`, nothing has to be read back. The
    decoder needs `scratch` to itself until its last tile.
    """

    def __init__(
        self,
        weight: QuantizedWeight,
        box: Box,
        operands: Mapping[Role, OperandData],
        scratch: ScratchBuffer,
        *,
        flipped: bool,
        on_host: Mapping[Role, OperandData] | None = None,
    ) -> None:
        self._scratch, self._flipped, self.bound = scratch, flipped, math.inf
        self._operands = held = _Operands(operands, box, flipped=flipped, checked=bool(on_host))
        self._steps: list[tuple[Update, _Grid]] = []
        if "scale" not in operands:
            self._convert: _Convert = lambda stored, _: scale_values(stored)
            return
        readable = held if on_host is None else _Operands(on_host, box, flipped=flipped)
        grid = readable.scales(scratch.buffers)
        largest = float(torch.linalg.vector_norm(grid.numbers, math.inf))
        if on_host is not None:
            grid = held.scales(scratch.buffers)

        self._convert, unit, largest_qdata = _conversion(held.data["qdata"])
        if "zero" in operands:
            zero = held.grid("zero")
            points = zero.numbers.float() + weight.zero
            if packing := operands["zero"].operand.packing:
                points %= 2**packing.bits
            self._add(torch.Tensor.sub_, zero, points / unit)
        elif weight.zero:
            self._add_constant(torch.Tensor.sub_, weight.zero)

        if not (folded := largest < _FOLDABLE_SCALE):
            self._add_constant(torch.Tensor.mul_, unit)
        self._add(
            torch.Tensor.mul_,
            grid,
            grid.numbers.mul_(unit) if folded and unit != 1 else grid.numbers,
        )
        if "column_factor" in operands:
            columns = held.grid("column_factor")
            self._add(torch.Tensor.mul_, columns, columns.numbers.float())
        else:
            self.bound = 2 * largest_qdata * largest

    def values(self, box: Box) -> torch.Tensor:
        """Returns the values of a tile. They are valid until the next one is decoded."""
        box, scratch = box[::-1] if self._flipped else box, self._scratch
        values = self._convert(self._operands.numbers("qdata", box, scratch.buffers), scratch)
        for update, (numbers, blocks, block_shape, index) in self._steps:
            wanted = blocks_under(box, block_shape)
            if index is None:
                by_block(update, values, box, part_of(numbers, blocks, wanted), block_shape)
                continue
            dim = int(not self._flipped)
            rows = part_of(
                numbers, blocks, (wanted[0], blocks[1]) if dim else (blocks[0], wanted[1])
            )
            chosen = rows.index_select(dim, part_of(index, (self._operands.box[dim],), (box[dim],)))
            by_block(
                update, values, box, chosen, (block_shape[0], 1) if dim else (1, block_shape[1])
            )
        return values.T if self._flipped else values

    def _add(self, update: Update, grid: _Grid, numbers: torch.Tensor) -> None:
        self._steps.append((update, grid._replace(numbers=numbers.contiguous())))

    def _add_constant(self, update: Update, number: float) -> None:
        numbers = self._operands.data["qdata"].tensor.new_full((1, 1), number, dtype=torch.float32)
        self._steps.append((update, _Grid(numbers, (range(1), range(1)), TENSOR)))


def decode_fp8_blocks(
    operands: Mapping[Role, OperandData],
    on_host: Mapping[Role, OperandData],
    out: torch.Tensor,
    scratch: ScratchBuffer,
) -> bool:
    """Decodes an FP8 pair into the matrix `out` with two kernels, and returns whether it could.

    It gives what a `Decoder` would, with a fraction of the calls and the memory traffic, but only
    for blocks of one size whose values cannot overflow. The operands are contiguous.
    """
    (stored, qdata, box), (grid, scales, _) = operands["qdata"], operands["scale"]
    down, across = (list(_runs(*each)) for each in zip(box, grid.block_shape, strict=True))
    if len(down) > 1 or len(across) > 1 or stored.transposed or grid.transposed:
        return False
    largest = float(torch.linalg.vector_norm(scale_values(on_host["scale"].tensor), math.inf))
    if not 2 * torch.finfo(qdata.dtype).max * largest < torch.finfo(out.dtype).max:
        return False
    (*_, rows, height), (*_, columns, width) = down[0], across[0]
    shape, row, (below, beside) = (rows, height, columns, width), columns * width, out.stride()
    strides = height * row, row, width, 1
    factors = scales.view(rows, 1, columns, 1)
    # bf16 holds every FP8 number, and the product with an fp32 scale is computed in fp32.
    numbers = scratch.as_bf16(shape, strides).copy_(qdata.as_strided(shape, strides))
    blocks = out.as_strided(shape, (height * below, below, width * beside, beside))
    torch.mul(numbers, scale_values(factors), out=blocks)
    return True


def scale_values(stored: torch.Tensor) -> torch.Tensor:
    """Returns stored scales in fp32."""
    return _as_numbers(stored).float()


def _as_numbers(scales: torch.Tensor) -> torch.Tensor:
    return scales.view(EXPONENTS[0]) if scales.dtype in EXPONENTS else scales


def by_block(
    update: Update,
    values: torch.Tensor,
    box: Box,
    grid: torch.Tensor,
    block_shape: BlockShape,
) -> None:
    """Updates the values of `box` in place, each with the number that `grid` has for its block."""
    (down, across), (below, beside) = values.stride(), grid.stride()
    for row, first_row, rows, height in _runs(box[0], block_shape[0]):
        for column, first_column, columns, width in _runs(box[1], block_shape[1]):
            part = values.as_strided(
                (rows, height, columns, width),
                (height * down, down, width * across, across),
                values.storage_offset() + row * down + column * across,
            )
            at = grid.storage_offset() + first_row * below + first_column * beside
            update(part, grid.as_strided((rows, 1, columns, 1), (below, 0, beside, 0), at))


def _runs(span: range, size: int) -> Iterator[tuple[int, int, int, int]]:
    """Divides a span into a partial first block, the whole blocks, and a partial last block.

    For each run it yields the first element and the first block, both counted from the start of the
    span, then the number of blocks and their length.
    """
    head = min(len(span), -span.start % size)
    whole, tail = divmod(len(span) - head, size)
    element = block = 0
    for count, length in ((1, head), (whole, size), (1, tail)):
        if count and length:
            yield element, block, count, length
            element, block = element + count * length, block + count


def _conversion(qdata: OperandData) -> tuple[_Convert, float, float]:
    """Returns the conversion for some data, the unit of its results, and their largest value.

    A CPU converts from fp16 many times faster than from FP8. So the bits of an FP8 or FP4 number
    are moved to fp16's sign, the end of its exponent and the start of its mantissa. Read as fp16,
    they are the number divided by a power of two, which is the unit.
    """
    tensor, packing = qdata.tensor, qdata.operand.packing
    if packing and packing.kind == "fp4":
        return _from_fp4, 2.0**14, 6.0
    if tensor.dtype == E4M3 and tensor.is_cpu:
        raw = tensor.view(torch.uint8).numpy()
        # The fast conversion would turn the two NaNs into numbers.
        if raw.max() < 0xFF and raw.view("i1").max() < 0x7F:
            return _from_e4m3, 2.0**8, 448.0
    if packing and packing.kind == "signed":
        half = 1 << (packing.bits - 1)
        return lambda numbers, scratch: _from_any(numbers ^ half, scratch).sub_(half), 1.0, 256.0
    largest_qdata = torch.finfo(tensor.dtype).max if tensor.is_floating_point() else 256.0
    return _from_any, 1.0, largest_qdata


def _from_any(qdata: torch.Tensor, scratch: ScratchBuffer) -> torch.Tensor:
    return scratch.views(qdata)[2].copy_(qdata)


def _from_fp4(qdata: torch.Tensor, scratch: ScratchBuffer) -> torch.Tensor:
    bits, halves, values = scratch.views(qdata)
    bits.copy_(qdata).mul_(1 << 12).bitwise_right_shift_(3).bitwise_and_(0x8E00 - 0x10000)
    return values.copy_(halves)


def _from_e4m3(qdata: torch.Tensor, scratch: ScratchBuffer) -> torch.Tensor:
    bits, halves, values = scratch.views(qdata)
    bits.copy_(qdata.view(torch.int8)).mul_(1 << 7).bitwise_and_(0xBFFF - 0x10000)
    return values.copy_(halves)


def unpacked(
    words: torch.Tensor, packing: Packing, buffers: TileBuffers | None = None
) -> torch.Tensor:
    """Returns the numbers that are packed into a matrix of `words`, one in each element."""
    dim, bits, _, slots = packing
    take = partial((buffers or TileBuffers()).take, device=words.device)
    if not words.is_contiguous():
        words = take("words", words.shape, words.dtype).copy_(words)
    if dim == 1 and not slots and bits >= 4:
        # Memory is little-endian, so a word's bytes are already in the order of their numbers.
        # A single word counts as contiguous whatever its strides, so they are set here.
        raw = words.as_strided((words.numel(),), (1,)).view(torch.uint8).view(len(words), -1)
        if bits == 8:
            return raw
        pairs = take("unpacked", raw.shape, torch.int16).copy_(raw)
        shifted = torch.mul(pairs, 16, out=take("words", raw.shape, torch.int16))
        pairs.bitwise_or_(shifted).bitwise_and_(0x0F0F)
        return pairs.view(-1).view(torch.uint8).view(len(words), -1)
    order = slots or range(8 * words.element_size() // bits)
    shifts = _shifts(tuple(slot * bits for slot in order), words.dtype, words.device)
    shape = (*words.shape[: dim + 1], len(order), *words.shape[dim + 1 :])
    spread = take("unpacked", shape, words.dtype)
    shifts = shifts[:, None] if dim == 0 else shifts
    torch.bitwise_right_shift(words.unsqueeze(dim + 1), shifts, out=spread)
    return spread.bitwise_and_((1 << bits) - 1).flatten(dim, dim + 1)


@cache
def _shifts(shifts: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns the shifts as a tensor. It is kept, since making one waits for the device."""
    return torch.tensor(shifts, dtype=dtype, device=device)

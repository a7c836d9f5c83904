"""From stored elements to values, for a box of one matrix. In fp32, on the operands' device."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from dcp_hf.errors import Error
from dcp_hf.pieces import Box
from dcp_hf.quant.weights import (
    E4M3,
    EXPONENTS,
    TENSOR,
    BlockShape,
    Operand,
    Packing,
    Quantized,
    Role,
    blocks_under,
    part_of,
)

# A scale up to here can take a unit's place in its exponent, and cannot overflow bf16 or fp32.
_TAME = 2.0**100

Update = Callable[[torch.Tensor, torch.Tensor], object]


class Fetched(NamedTuple):
    """The stored elements `box` of an operand, in the weight's orientation."""

    operand: Operand
    tensor: torch.Tensor
    box: Box

    def flipped(self) -> "Fetched":
        return Fetched(self.operand.flipped(), self.tensor.T, self.box[::-1])


class Bench:
    """Memory for one tile at a time. The allocator's would be cold, or not yet mapped."""

    def __init__(self, elements: int, device: torch.device) -> None:
        self._bits = torch.empty(elements, dtype=torch.int16, device=device)
        self._values = torch.empty(elements, dtype=torch.float32, device=device)
        self._views: tuple[torch.Tensor, ...] = ()

    def views(self, like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """16 bits for each of its elements, the same as fp16, and an fp32 value for each."""
        if not self._views or self._views[0].shape != like.shape:
            bits, values = (t[: like.numel()].view(like.shape) for t in (self._bits, self._values))
            self._views = bits, bits.view(torch.float16), values
        return self._views


# From codes to their values, in some unit, on a bench.
_Convert = Callable[[torch.Tensor, Bench], torch.Tensor]


class _Grid(NamedTuple):
    """The numbers of `cells`. If there are `groups`, they name each column's column of them."""

    numbers: torch.Tensor
    cells: Box
    block_shape: BlockShape
    groups: torch.Tensor | None = None


class Decoder:
    """For a box whose operands have been fetched. What does not depend on the tile is done first.

    If `flipped`, it computes the transpose, since packed codes are cheaper to turn than values.
    `bound` is at least any value's magnitude, and may be infinite or NaN.
    """

    def __init__(
        self, weight: Quantized, box: Box, fetched: Mapping[Role, Fetched], *, flipped: bool
    ) -> None:
        self._weight, self._flipped, self.bound = weight, flipped, math.inf
        self._box = box = box[::-1] if flipped else box
        self._fetched = fetched = {r: f.flipped() if flipped else f for r, f in fetched.items()}
        self._steps: list[tuple[Update, _Grid]] = []
        if "scale" not in fetched:
            self._convert: _Convert = lambda stored, _: scale_values(stored)
            return
        self._convert, unit, most = _conversion(fetched["qdata"])
        if "zero" in fetched:
            zero = self._grid("zero")
            points = zero.numbers.float() + weight.zero
            if packing := fetched["zero"].operand.packing:
                points %= 2**packing.bits
            self._add(torch.Tensor.sub_, zero, points / unit)
        elif weight.zero:
            self._add_constant(torch.Tensor.sub_, weight.zero)

        grid = self._grid("scale")
        scale = scale_values(grid.numbers)
        # The two scales of NVFP4 are combined first, as its libraries do.
        if "factor" in fetched:
            scale = scale * self._numbers("factor", box).float()
        if "divisor" in fetched:
            scale = scale / self._numbers("divisor", box).float()
        largest = float(torch.linalg.vector_norm(scale, math.inf))
        if not (tame := largest < _TAME):
            self._add_constant(torch.Tensor.mul_, unit)
        self._add(torch.Tensor.mul_, grid, scale * unit if tame else scale)
        if "column_factor" in fetched:
            columns = self._grid("column_factor")
            self._add(torch.Tensor.mul_, columns, columns.numbers.float())
        else:
            self.bound = 2 * most * largest

    def values(self, box: Box, bench: Bench) -> torch.Tensor:
        """They last until the bench is used again."""
        box = box[::-1] if self._flipped else box
        values = self._convert(self._numbers("qdata", box), bench)
        for update, (numbers, cells, block_shape, index) in self._steps:
            wanted = blocks_under(box, block_shape)
            if index is None:
                by_block(update, values, box, part_of(numbers, cells, wanted), block_shape)
                continue
            dim = int(not self._flipped)
            rows = part_of(numbers, cells, (wanted[0], cells[1]) if dim else (cells[0], wanted[1]))
            chosen = rows.index_select(dim, part_of(index, (self._box[dim],), (box[dim],)))
            by_block(
                update, values, box, chosen, (block_shape[0], 1) if dim else (1, block_shape[1])
            )
        return values.T if self._flipped else values

    def _add(self, update: Update, grid: _Grid, numbers: torch.Tensor) -> None:
        self._steps.append((update, grid._replace(numbers=numbers.contiguous())))

    def _add_constant(self, update: Update, number: float) -> None:
        numbers = self._fetched["qdata"].tensor.new_full((1, 1), number, dtype=torch.float32)
        self._steps.append((update, _Grid(numbers, (range(1), range(1)), TENSOR)))

    def _numbers(self, role: Role, box: Box) -> torch.Tensor:
        """One for each of the operand's cells under the box."""
        operand, tensor, held = self._fetched[role]
        stored = blocks_under(box, operand.span)
        numbers = part_of(tensor, held, stored)
        if (packing := operand.packing) is None:
            return numbers
        dim, count = packing.dim, 8 * tensor.element_size() // packing.bits
        wanted = blocks_under(box, operand.block_shape)[dim]
        first = wanted.start - stored[dim].start * count
        return unpacked(numbers.contiguous(), packing).narrow(dim, first, len(wanted))

    def _grid(self, role: Role) -> _Grid:
        operand, _, held = self._fetched[role]
        box, block_shape, index = list(self._box), operand.block_shape, None
        if "groups" in self._fetched:
            dim = int(not self._flipped)
            box[dim] = range(held[dim].start * block_shape[dim], held[dim].stop * block_shape[dim])
            index = self._numbers("groups", self._box).flatten().long() - held[dim].start
            if not 0 <= int(index.min()) <= int(index.max()) < len(held[dim]):
                raise Error(
                    f"{self._fetched['groups'].operand.name} names groups that its scales, or the "
                    "quantization_config of config.json, do not allow: fetch the checkpoint again."
                )
        return _Grid(
            self._numbers(role, tuple(box)),
            blocks_under(tuple(box), block_shape),
            block_shape,
            index,
        )


def scale_values(stored: torch.Tensor) -> torch.Tensor:
    return (stored.view(EXPONENTS[0]) if stored.dtype in EXPONENTS else stored).float()


def by_block(
    update: Update,
    values: torch.Tensor,
    box: Box,
    grid: torch.Tensor,
    block_shape: BlockShape,
) -> None:
    """Updates the values of a box in place, each with the number of its cell in `grid`."""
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
    """A cut first cell, the whole ones, and a cut last one: where in the box and in its cells each
    run starts, its number of cells, and their length.
    """
    head = min(len(span), -span.start % size)
    whole, tail = divmod(len(span) - head, size)
    at = block_shape = 0
    for count, length in ((1, head), (whole, size), (1, tail)):
        if count and length:
            yield at, block_shape, count, length
            at, block_shape = at + count * length, block_shape + count


def _conversion(qdata: Fetched) -> tuple[_Convert, float, float]:
    """What gives the codes' values in some unit, that unit, and the largest possible value.

    A CPU converts from fp16 many times faster than from FP8. Moved to fp16's sign, and to the end
    of its exponent and the start of its mantissa, a code's bits give its value over a power of two.
    """
    tensor, packing = qdata.tensor, qdata.operand.packing
    if packing and packing.kind == "fp4":
        return _from_fp4, 2.0**14, 6.0
    if tensor.dtype == E4M3 and tensor.is_cpu:
        octets = tensor.view(torch.uint8).numpy()
        # The two NaNs would come out as numbers.
        if octets.max() < 0xFF and octets.view("i1").max() < 0x7F:
            return _from_e4m3, 2.0**8, 448.0
    if packing and packing.kind == "signed":
        half = 1 << (packing.bits - 1)
        return lambda numbers, bench: _from_any(numbers ^ half, bench).sub_(half), 1.0, 256.0
    most = torch.finfo(tensor.dtype).max if tensor.is_floating_point() else 256.0
    return _from_any, 1.0, most


def _from_any(qdata: torch.Tensor, bench: Bench) -> torch.Tensor:
    return bench.views(qdata)[2].copy_(qdata)


def _from_fp4(qdata: torch.Tensor, bench: Bench) -> torch.Tensor:
    bits, halves, values = bench.views(qdata)
    bits.copy_(qdata).mul_(1 << 12).bitwise_right_shift_(3).bitwise_and_(0x8E00 - 0x10000)
    return values.copy_(halves)


def _from_e4m3(qdata: torch.Tensor, bench: Bench) -> torch.Tensor:
    bits, halves, values = bench.views(qdata)
    bits.copy_(qdata.view(torch.int8)).mul_(1 << 7).bitwise_and_(0xBFFF - 0x10000)
    return values.copy_(halves)


def unpacked(words: torch.Tensor, packing: Packing) -> torch.Tensor:
    dim, bits, _, slots = packing
    if dim == 1 and not slots and bits >= 4:
        # Bytes lie in the order of their numbers, and so do the halves of a 16-bit word.
        octets = words.view(-1).view(torch.uint8).view(len(words), -1)
        if bits == 8:
            return octets
        pairs = octets.to(torch.int16)
        pairs = pairs.bitwise_or_(pairs * 16).bitwise_and_(0x0F0F)
        return pairs.view(-1).view(torch.uint8).view(len(words), -1)
    order = slots or range(8 * words.element_size() // bits)
    shifts = torch.tensor([slot * bits for slot in order], dtype=words.dtype, device=words.device)
    spread = words.unsqueeze(dim + 1) >> (shifts[:, None] if dim == 0 else shifts)
    return spread.bitwise_and_((1 << bits) - 1).flatten(dim, dim + 1)

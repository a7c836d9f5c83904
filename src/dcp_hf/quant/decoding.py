"""From stored elements to values, for a box of one matrix. In fp32, on the operands' device."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from dcp_hf.errors import Error
from dcp_hf.pieces import Box
from dcp_hf.quant.weights import (
    E4M3,
    EXPONENTS,
    Cell,
    Operand,
    Packing,
    Quantised,
    Role,
    cells_under,
    part_of,
)

# A scale up to here can take a unit's place in its exponent, and cannot overflow bf16 or fp32.
_TAME = 2.0**100


class Fetched(NamedTuple):
    """The stored elements `box` of an operand, in the weight's orientation."""

    operand: Operand
    tensor: torch.Tensor
    box: Box

    def flipped(self) -> "Fetched":
        return Fetched(self.operand.flipped(), self.tensor.T, self.box[::-1])


class Decoder:
    """If `flipped`, it computes the transpose: packed codes are cheaper to turn than values."""

    def __init__(self, weight: Quantised, fetched: Mapping[Role, Fetched], flipped: bool) -> None:
        self._weight, self._flipped = weight, flipped
        self._fetched = {role: f.flipped() if flipped else f for role, f in fetched.items()}

    def values(self, box: Box) -> tuple[torch.Tensor, float]:
        """Those of the box, and a bound on their magnitude that may be infinite or NaN."""
        values, bound = self._values(box[::-1] if self._flipped else box)
        return values.T if self._flipped else values, bound

    def _values(self, box: Box) -> tuple[torch.Tensor, float]:
        fetched, codes = self._fetched, self._numbers("codes", box)
        if "scale" not in fetched:
            return scale_values(codes), float("inf")
        values, unit, most = _code_values(codes, fetched["codes"].operand.packing)
        if "zero" in fetched:
            zero, cell = self._grid("zero", box)
            if packing := fetched["zero"].operand.packing:
                zero = (zero.int() + self._weight.zero) % (1 << packing.bits)
            by_cell(torch.Tensor.sub_, values, box, zero.float() / unit, cell)
        elif self._weight.zero:
            values.sub_(self._weight.zero)

        stored, cell = self._grid("scale", box)
        scale = scale_values(stored)
        # The two scales of NVFP4 are combined first, as its libraries do.
        if "factor" in fetched:
            scale = scale * self._numbers("factor", box).float()
        if "divisor" in fetched:
            scale = scale / self._numbers("divisor", box).float()
        largest = float(scale.abs().max())
        if largest < _TAME:
            scale = scale * unit
        else:
            values.mul_(unit)
        by_cell(torch.Tensor.mul_, values, box, scale, cell)
        if "column_factor" in fetched:
            return values.mul_(self._numbers("column_factor", box).float()), float("inf")
        return values, 2 * most * largest

    def _numbers(self, role: Role, box: Box) -> torch.Tensor:
        """One for each of the operand's cells under the box."""
        operand, tensor, held = self._fetched[role]
        stored = cells_under(box, operand.span)
        numbers = part_of(tensor, held, stored)
        if (packing := operand.packing) is None:
            return numbers
        dim, count = packing.dim, 8 * tensor.element_size() // packing.bits
        wanted = cells_under(box, operand.cell)[dim]
        first = wanted.start - stored[dim].start * count
        return _unpacked(numbers.contiguous(), packing).narrow(dim, first, len(wanted))

    def _grid(self, role: Role, box: Box) -> tuple[torch.Tensor, Cell]:
        """Scales or zero points, and their cell."""
        operand, _, held = self._fetched[role]
        if "groups" not in self._fetched:
            return self._numbers(role, box).contiguous(), operand.cell
        dim, cell, wide = int(not self._flipped), list(operand.cell), list(box)
        wide[dim] = range(held[dim].start * cell[dim], held[dim].stop * cell[dim])
        index = self._numbers("groups", box).flatten().long() - held[dim].start
        if not 0 <= int(index.min()) <= int(index.max()) < len(held[dim]):
            raise Error(
                f"{self._fetched['groups'].operand.name} names groups that its scales, or the "
                "quantization_config of config.json, do not allow: fetch the checkpoint again."
            )
        cell[dim] = 1
        return self._numbers(role, tuple(wide)).index_select(dim, index), (cell[0], cell[1])


def scale_values(stored: torch.Tensor) -> torch.Tensor:
    return (stored.view(EXPONENTS[0]) if stored.dtype in EXPONENTS else stored).float()


def by_cell(
    update: Callable[[torch.Tensor, torch.Tensor], object],
    values: torch.Tensor,
    box: Box,
    grid: torch.Tensor,
    cell: Cell,
) -> None:
    """Updates the values of a box in place, each with the number of its cell in `grid`."""
    for rows, grid_rows, height in _runs(box[0], cell[0]):
        for columns, grid_columns, width in _runs(box[1], cell[1]):
            part = values[rows, columns].unflatten(1, (-1, width)).unflatten(0, (-1, height))
            update(part, grid[grid_rows, None, grid_columns, None])


def _runs(span: range, size: int) -> Iterator[tuple[slice, slice, int]]:
    """A cut first cell, the whole ones, and a cut last one: their elements, cells and length."""
    head = min(len(span), -span.start % size)
    whole, tail = divmod(len(span) - head, size)
    at = cell = 0
    for count, length in ((1, head), (whole, size), (1, tail)):
        if count and length:
            yield slice(at, at + count * length), slice(cell, cell + count), length
            at, cell = at + count * length, cell + count


def _code_values(codes: torch.Tensor, packing: Packing | None) -> tuple[torch.Tensor, float, float]:
    """New memory with the codes' values in some unit, that unit, and the largest possible value.

    A CPU converts from fp16 many times faster than from FP8. Moved to fp16's sign, and to the end
    of its exponent and the start of its mantissa, a code's bits give its value over a power of two.
    """
    if packing and packing.kind == "fp4":
        bits = codes.to(torch.int16, memory_format=torch.contiguous_format)
        bits.mul_(1 << 12).bitwise_right_shift_(3).bitwise_and_(0x8E00 - 0x10000)
        return bits.view(torch.float16).float(), 2.0**14, 6.0
    if codes.dtype == E4M3 and codes.is_cpu:
        signed = codes.view(torch.int8).contiguous()
        # The two NaNs would come out as numbers.
        if signed.max() < 0x7F and signed.view(torch.uint8).max() < 0xFF:
            bits = signed.to(torch.int16).mul_(1 << 7).bitwise_and_(0xBFFF - 0x10000)
            return bits.view(torch.float16).float(), 2.0**8, 448.0
    if packing and packing.kind == "signed":
        half = 1 << (packing.bits - 1)
        return (codes ^ half).float().sub_(half), 1.0, 256.0
    most = torch.finfo(codes.dtype).max if codes.is_floating_point() else 256.0
    return codes.to(torch.float32, memory_format=torch.contiguous_format), 1.0, most


def _unpacked(words: torch.Tensor, packing: Packing) -> torch.Tensor:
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

"""This module cuts a tensor into blocks, and computes the checksum of each.

A tensor's bytes are taken as rows, and each row as *segments* of about a kilobyte. A segment's
64-bit words are added up, and the result is multiplied by one odd weight for its row and another
for its place in the row. A block's sum is the sum of these products, modulo 2**64. Adding words is
up to twice as fast as a CRC, and takes one numpy call for any number of rows.

The sum is linear in every byte. So the *term* of any part of a tensor is the sum of a tensor that
is zero outside that part, and terms add up in any order, on any thread and on any rank.

There are two sets of blocks, each of which covers the tensor. *Bands* of whole rows serve row
shards. The crossings of taller *groups* of rows with *strips* of columns serve column shards.

docs/storage.md defines all of this. Only `Grid.choose` may change without a new format version.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_hf.pieces import Shape

Bytes = NDArray[np.uint8]
Sums = NDArray[np.uint64]
WORD = np.dtype("<u8")

# The format allows no more, which bounds the work that a checksum file can cause.
_MAX_STRIPS = 256

# This is the smallest band of a large tensor. It keeps the sums under 0.01% of the weights.
_BAND_BYTES = 256 << 10
# A smaller tensor still has this many bands, for as many TP ranks, if each is a page or more.
_FEW_BANDS, _PAGE = 8, 4 << 10
# Tensors with so many bands get twice the strips, as do stacks, which often fuse two matrices.
_MANY_BANDS, _STRIPS = 1024, 8
# Smaller matrices are mostly experts, which are numerous and are seldom cut both ways.
_GROUPED_BYTES = 32 << 20
# Shorter segments are slower to add up. Longer ones let more words change places unnoticed.
_MIN_SEGMENT, _MAX_SEGMENT = 64, 1024
# A dozen numpy calls cost more than copying a tensor of this size, so such tensors are gathered.
_SMALL_BYTES, GATHERED_BYTES = 128 << 10, 256 << 10
# Each segment takes a few words of temporary memory, so no more than these are summed in one pass.
_SEGMENTS_AT_ONCE = 1 << 14
# The weights of this many rows are computed once.
_KEPT_WEIGHTS = 1 << 16


class Grid(NamedTuple):
    """A `Grid` says how a tensor is cut into blocks. The first three fields are in bytes.

    Its sums are those of the bands, and then, unless there is only one strip, those of each group's
    strips.
    """

    size: int
    # The length of a row. The last row may be shorter, and so may the last segment of each row.
    width: int
    segment: int
    bands: int
    groups: int
    strips: int

    @staticmethod
    @lru_cache(maxsize=4096)
    def choose(shape: Shape, itemsize: int) -> "Grid":
        """Returns the grid of a save, whose edges lie where TP, EP and FSDP usually cut."""
        size = math.prod(shape) * itemsize
        if size <= _MAX_SEGMENT:
            return Grid(size, 8, 8, 1, 1, 1)
        outer, width = list(shape[:-1]), shape[-1] * itemsize
        while outer and width < _MIN_SEGMENT:
            width *= outer.pop()
        if flat := width == size:
            width = _MAX_SEGMENT if size >= _FEW_BANDS * _PAGE else _MIN_SEGMENT
        is_stack = not flat and len(outer) > 1 and size // outer[0] >= _BAND_BYTES
        matrices = outer[0] if is_stack else 1

        # These are for each matrix of a stack.
        bands = size // matrices // _BAND_BYTES
        bands = bands if is_stack else max(bands, min(_FEW_BANDS, size // _PAGE))
        bands = _power_of_two(min(bands, size // matrices // width))
        strips = 1 if flat else min(bands, _STRIPS * (2 if is_stack or bands >= _MANY_BANDS else 1))
        while strips > 1 and (width % (8 * strips) or width < strips * _MIN_SEGMENT):
            strips //= 2
        groups = bands // strips if strips > 1 and size >= _GROUPED_BYTES else 1
        segment = _segment_of(width // strips, exact=strips > 1)
        return Grid(size, width, segment, matrices * bands, matrices * groups, strips)

    @property
    def rows(self) -> int:
        return max(1, -(-self.size // self.width))

    @property
    def segments(self) -> int:
        """The number of segments in a row."""
        return -(-self.width // self.segment)

    @property
    def strip_width(self) -> int:
        """The bytes of a row that a strip has. The last strip may have fewer."""
        return self.segments // self.strips * self.segment

    @property
    def blocks(self) -> int:
        """The number of sums."""
        return self.bands + (self.groups * self.strips if self.strips > 1 else 0)

    @property
    def is_small(self) -> bool:
        """Whether whole tensors are best summed by `sums_of_small`."""
        return 0 < self.size <= _SMALL_BYTES

    def is_valid(self) -> bool:
        """Tells whether the format allows this grid."""
        return (
            min(self[1:]) > 0
            and self.segment % 8 == 0
            and self.segment - 8 < self.width <= max(8, self.size)
            and self.width >= 8
            and self.bands <= self.rows
            and self.strips <= _MAX_STRIPS
            and self.bands % self.groups == self.segments % self.strips == 0
        )

    def first_rows(self, parts: int) -> NDArray[np.int64]:
        """Returns the first row of each band or group, given how many there are."""
        return np.array([-(part * -self.rows // parts) for part in range(parts)], np.int64)


class Patch(NamedTuple):
    """A `Patch` is the bytes from `column` on, of rows that are `step` apart from `row` on."""

    row: int
    step: int
    column: int
    data: Bytes


class Term(NamedTuple):
    """A `Term` is what a part of a tensor adds to each crossing of a band and a strip."""

    band: int
    strip: int
    # This is a matrix, whose first element belongs to that band and that strip.
    cells: Sums

    def add_to(self, sums: Sums, grid: Grid) -> None:
        """Adds the term to the sums of a tensor's blocks."""
        band, strip, cells = self
        sums[band : band + len(cells)] += np.add.reduce(cells, 1)
        if grid.strips > 1:
            height = grid.bands // grid.groups
            starts = [0, *range(height - band % height, len(cells), height)]
            crossings = sums[grid.bands :].reshape(grid.groups, grid.strips)[band // height :]
            by_group = np.add.reduceat(cells, starts)
            crossings[: len(starts), strip : strip + cells.shape[1]] += by_group


def patches(width: int, offset: int, step: int, runs: Bytes) -> Iterator[Patch]:
    """Yields runs of a tensor's bytes as patches. They begin at `offset`, and are `step` apart."""
    number, length = runs.shape
    row, column = divmod(offset, width)
    if number == 1 or (step == length and runs.flags.c_contiguous):
        run = runs.reshape(-1)
        head = min(len(run), -column % width)
        body = (len(run) - head) // width * width
        if head:
            yield Patch(row, 1, column, run[None, :head])
        if body:
            yield Patch(row + bool(head), 1, 0, run[head : head + body].reshape(-1, width))
        if head + body < len(run):
            yield Patch((offset + head + body) // width, 1, 0, run[None, head + body :])
    elif step < length or length // width >= number:
        for index in range(number if step else 1):
            yield from patches(width, offset + index * step, 0, runs[index : index + 1])
    elif step % width:
        # Runs that are a period apart begin in the same column.
        period = width // math.gcd(step, width)
        for index in range(min(period, number)):
            yield from patches(width, offset + index * step, period * step, runs[index::period])
    else:
        for at in range(-column, length, width):
            yield Patch(row, step // width, max(0, -at), runs[:, max(0, at) : at + width])
            row += 1


def terms_of(grid: Grid, offset: int, step: int, runs: Bytes) -> list[Term]:
    """Returns the terms of runs of a tensor's bytes, as `patches` takes them."""
    width, segment = grid.width, grid.segment
    contiguous = len(runs) == 1 or (step == runs.shape[1] and runs.flags.c_contiguous)
    if runs.size > (limit := _SEGMENTS_AT_ONCE * segment):
        if contiguous:
            run = runs.reshape(1, -1)
            parts = [(at, run[:, at : at + limit]) for at in range(0, runs.size, limit)]
        else:
            count = max(1, limit // runs.shape[1])
            parts = [(at * step, runs[at : at + count]) for at in range(0, len(runs), count)]
        return [term for at, part in parts for term in terms_of(grid, offset + at, step, part)]
    if not contiguous or width % segment or runs.size < width:
        return [term_of(grid, patch) for patch in patches(width, offset, step, runs)]
    # The rows at either end need no patches of their own, since no segment spans two rows.
    row, column = divmod(offset, width)
    sums = np.zeros((1, -(-(column + runs.size) // width) * grid.segments), WORD)
    _sum_segments(runs.reshape(1, -1), column, segment, sums)
    return [_weighted(grid, row, 1, 0, sums.reshape(-1, grid.segments))]


def term_of(grid: Grid, patch: Patch, chosen: NDArray[np.bool_] | None = None) -> Term:
    """Returns the term of a patch, or of the `chosen` ones of its rows."""
    row, step, column, data = patch
    strip, column = divmod(column, grid.strip_width)
    strips = -(-(column + data.shape[1]) // grid.strip_width)
    sums = np.zeros((len(data), strips * grid.segments // grid.strips), WORD)
    _sum_segments(data, column, grid.segment, sums)
    if chosen is not None:
        sums[~chosen] = 0
    return _weighted(grid, row, step, strip, sums)


def sums_of_small(grid: Grid, tensors: Bytes) -> Sums:
    """Returns a row of sums for each of many small tensors, given a row of bytes for each."""
    count, rows, segments = len(tensors), grid.rows, grid.segments
    if missing := rows * grid.width - grid.size:
        tensors = np.concatenate([tensors, np.zeros((count, missing), np.uint8)], axis=1)
    if grid.width == 8:
        sums = tensors.view(WORD)
    else:
        sums = np.zeros((count * rows, segments), WORD)
        _sum_segments(tensors.reshape(count * rows, grid.width), 0, grid.segment, sums)
    weights = np.outer(_weights(0, 2, rows), _weights(1, 2, segments))
    if grid.blocks == 1:
        return sums.reshape(count, -1) @ weights.reshape(-1, 1)
    weighted = sums.reshape(count, rows, segments) * weights
    by_strip = np.einsum("trsk->trs", weighted.reshape(count, rows, grid.strips, -1))
    bands = np.add.reduceat(np.einsum("trs->tr", by_strip), grid.first_rows(grid.bands), 1)
    crossings = np.add.reduceat(by_strip, grid.first_rows(grid.groups), 1).reshape(count, -1)
    return np.concatenate([bands, crossings], axis=1)[:, : grid.blocks]


def _sum_segments(data: Bytes, column: int, segment: int, out: Sums) -> None:
    """Puts into `out` the sum of each segment of rows whose bytes from `column` on are `data`."""
    length, first = data.shape[1], -(-column // segment)
    head = min(length, -column % segment)
    whole = (length - head) // segment
    tail = head + whole * segment
    if head:
        out[:, first - 1] = _sum_words(data[:, :head], column % 8)
    if whole:
        words = data[:, head:tail].view(WORD).reshape(len(data), whole, -1)
        # This is where the time goes. `einsum` adds short rows faster than `sum` does.
        np.einsum("rsw->rs", words, out=out[:, first : first + whole])
    if tail < length:
        out[:, first + whole] = _sum_words(data[:, tail:], 0)


def _sum_words(data: Bytes, skew: int) -> Sums:
    """Returns the sum of the words of each row, which begins `skew` bytes into a word."""
    head = min(data.shape[1], -skew % 8)
    tail = data.shape[1] - (data.shape[1] - head) % 8
    sums: Sums = np.add.reduce(data[:, head:tail].view(WORD), 1)
    for at, part in ((skew, data[:, :head]), (0, data[:, tail:])):
        if part.size:
            word = np.zeros((len(data), 8), np.uint8)
            word[:, at : at + part.shape[1]] = part
            sums += word.view(WORD)[:, 0]
    return sums


def _weighted(grid: Grid, row: int, step: int, strip: int, sums: Sums) -> Term:
    """Returns the term of the sums of whole strips' segments, in rows that are `step` apart."""
    count, rows, bands = len(sums), grid.rows, grid.bands
    sums *= _weights(2 * row, 2 * step, count)[:, None]
    first, last = row * bands // rows, (row + (count - 1) * step) * bands // rows
    if step == 1:
        starts = [0, *(-(band * -rows // bands) - row for band in range(first + 1, last + 1))]
        by_band = np.add.reduceat(sums, starts)
    else:
        by_band = np.zeros((last + 1 - first, sums.shape[1]), WORD)
        np.add.at(by_band, (row + step * np.arange(count)) * bands // rows - first, sums)
    each = grid.segments // grid.strips
    by_band *= _weights(2 * strip * each + 1, 2, sums.shape[1])
    if each > 1:
        by_band = np.add.reduce(by_band.reshape(len(by_band), -1, each), 2)
    return Term(first, strip, by_band)


def _weights(first: int, step: int, count: int) -> Sums:
    """Returns weights by their numbers. Rows have the even ones, and segments the odd ones."""
    if (stop := first + step * count) <= 2 * _KEPT_WEIGHTS:
        return _kept_weights()[first:stop:step]
    return _splitmix(np.arange(first, stop, step, dtype=WORD))


@lru_cache(maxsize=1)
def _kept_weights() -> Sums:
    return _splitmix(np.arange(2 * _KEPT_WEIGHTS, dtype=WORD))


def _splitmix(numbers: Sums) -> Sums:
    """Returns those outputs of the generator SplitMix64 with the seed 0, each made odd."""
    mixed: Sums = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    mixed |= np.uint64(1)
    return mixed


def _power_of_two(limit: int) -> int:
    """Returns the largest power of two that is at most `limit`, or 1."""
    return 1 << max(0, limit.bit_length() - 1)


def _segment_of(width: int, *, exact: bool) -> int:
    """Returns the length of a strip's segments. If `exact`, it has to divide the strip's width."""
    lengths = range(_MAX_SEGMENT, _MIN_SEGMENT - 1, -8)
    otherwise = width if exact else min(_MAX_SEGMENT, width + -width % 8)
    return next((length for length in lengths if width % length == 0), otherwise)

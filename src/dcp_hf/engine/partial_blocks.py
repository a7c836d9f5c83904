"""This module follows which parts of a tensor have been summed, and which blocks that completes.

A set of rows is an integer with a bit for each, so rows that are read at intervals cost no more
than a range. The tensors of a model's layers and experts are mostly read alike, and what follows
from one's coverage is kept for the others.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache, reduce
from itertools import pairwise
from operator import and_, or_
from threading import Lock
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_hf.storage.blocks import WORD, Bytes, Grid, Patch, Sums, patches, term_of, terms_of


class Gap(NamedTuple):
    """A `Gap` is `number` runs of a tensor's bytes that are still to be read, `step` apart."""

    offset: int
    length: int
    number: int
    step: int

    @property
    def span(self) -> int:
        return (self.number - 1) * self.step + self.length

    def split(self, limit: int) -> "Iterator[Gap]":
        """Yields parts that each span at most `limit` bytes."""
        offset, length, number, step = self
        together = max(1, (limit - length) // max(1, step) + 1)
        for first in range(0, number, together):
            taken = min(together, number - first)
            for at in range(0, length, limit):
                yield Gap(offset + first * step + at, min(limit, length - at), taken, step)


class _Blocks(NamedTuple):
    """`_Blocks` says what has been read of the blocks in one of a grid's two sets."""

    complete: NDArray[np.bool_]
    # For each block that has been begun but is not complete, a box that has the rest.
    gaps: tuple[Gap, ...]


class PartialBlocks:
    """`PartialBlocks` has the terms of those parts of one stored tensor that have been read.

    Attributes:
        summed: The number of bytes whose terms are done.
    """

    def __init__(self, file: str, grid: Grid, expected: Sums) -> None:
        self.file, self._grid, self._expected = file, grid, expected
        self.summed, self._sums = 0, np.zeros(grid.blocks, WORD)
        # The columns from `_edges[i]` up to the next edge have been claimed in the rows `_rows[i]`.
        self._edges, self._rows = [0, grid.width], [0]
        # Whether ranks have read parts that overlap, so that their terms cannot be added.
        self._overlaps = False
        if last_row := grid.size % grid.width:
            self._claim(last_row, grid.width, 1 << (grid.rows - 1))

    def add(self, offset: int, step: int, runs: Bytes, lock: Lock) -> None:
        """Sums what is new in runs that begin at `offset` and are `step` bytes apart."""
        grid = self._grid
        parts = [(patch, _rows_of(patch)) for patch in patches(grid.width, offset, step, runs)]
        with lock:
            claims = [
                self._claim(patch.column, patch.column + patch.data.shape[1], rows)
                for patch, rows in parts
            ]
        size = sum((stop - start) * new.bit_count() for each in claims for start, stop, new in each)
        if size == runs.size:
            terms = terms_of(grid, offset, step, runs)
        else:
            terms = [
                term_of(
                    grid,
                    patch._replace(column=start, data=_columns(patch, start, stop)),
                    _as_array(new >> patch.row, len(patch.data) * patch.step)[:: patch.step],
                )
                for (patch, _), each in zip(parts, claims, strict=True)
                for start, stop, new in each
            ]
        with lock:
            for term in terms:
                term.add_to(self._sums, grid)
            self.summed += size

    def merge(self, other: "PartialBlocks") -> None:
        """Adds the parts that another rank has read, unless they are all known."""
        ranges = zip(pairwise(other._edges), other._rows, strict=True)
        claims = [new for columns, rows in ranges for new in self._claim(*columns, rows)]
        size = sum((stop - start) * rows.bit_count() for start, stop, rows in claims)
        if size == other.summed:
            self._sums += other._sums
            self.summed += size
        elif size:
            self._overlaps = True

    def gaps(self, least: int) -> tuple[int, tuple[Gap, ...]]:
        """Returns the cheapest reads that complete what has been begun, after their cost.

        A read costs its span, and at least `least` bytes.
        """
        options = (blocks.gaps for blocks in self._blocks())
        return min((sum(max(least, gap.span) for gap in gaps), gaps) for gaps in options)

    def check(self) -> bool | None:
        """Returns whether what was read is intact, or None if complete blocks do not cover it."""
        if self._overlaps:
            return None
        wrong = self._sums != self._expected
        if self.summed == self._grid.size:
            return not wrong.any()
        sets = self._blocks()
        if (wrong & np.concatenate([blocks.complete for blocks in sets])).any():
            return False
        return None if all(blocks.gaps for blocks in sets) else True

    def _blocks(self) -> tuple[_Blocks, ...]:
        return _block_sets(self._grid, tuple(self._edges), tuple(self._rows))

    def _claim(self, start: int, stop: int, rows: int) -> list[tuple[int, int, int]]:
        """Marks some rows' columns as read. Returns the ranges of columns that have new rows."""
        edges, known = self._edges, self._rows
        for column in (start, stop):
            if edges[at := bisect_left(edges, column)] != column:
                edges.insert(at, column)
                known.insert(at, known[at - 1])
        first, last, claimed = bisect_left(edges, start), at, []
        for at in range(first, last):
            if new := (rows | known[at]) ^ known[at]:
                claimed.append((edges[at], edges[at + 1], new))
                known[at] |= new
        for at in range(min(last, len(known) - 1), max(first, 1) - 1, -1):
            if known[at] == known[at - 1]:
                del edges[at], known[at]
        return claimed


@lru_cache(maxsize=64)
def _block_sets(grid: Grid, edges: tuple[int, ...], rows: tuple[int, ...]) -> tuple[_Blocks, ...]:
    """Returns what a coverage means for the bands, and for the strips if there are several."""
    ranges = list(zip(pairwise(edges), rows, strict=True))
    bands = _blocks_in(grid, ranges, grid.bands, grid.width)
    if grid.strips == 1:
        return (bands,)
    return bands, _blocks_in(grid, ranges, grid.groups, grid.strip_width)


def _blocks_in(
    grid: Grid, ranges: list[tuple[tuple[int, int], int]], parts: int, width: int
) -> _Blocks:
    """Describes the blocks that cut the rows into `parts`, and the columns every `width` bytes."""
    first_rows, complete, gaps = grid.first_rows(parts), [], []
    row_edges = [*first_rows.tolist(), grid.rows]
    padding = grid.size % grid.width or grid.width
    for left in range(0, grid.width, width):
        right = min(grid.width, left + width)
        own = [
            (max(left, start), min(right, stop), rows)
            for (start, stop), rows in ranges
            if start < right and stop > left
        ]
        # What a short last row lacks counts as read, but does not begin a block.
        real = (rows if start < padding else rows & ~(1 << grid.rows - 1) for start, _, rows in own)
        begun = np.logical_or.reduceat(_as_array(reduce(or_, real), grid.rows), first_rows)
        full_rows = _as_array(reduce(and_, (rows for _, _, rows in own)), grid.rows)
        complete.append(np.logical_and.reduceat(full_rows, first_rows))
        for part in np.flatnonzero(begun & ~complete[-1]).tolist():
            top, bottom = row_edges[part : part + 2]
            missing = np.flatnonzero(~full_rows[top:bottom])
            wanted = (1 << bottom) - (1 << top)
            lacking = [(start, stop) for start, stop, rows in own if rows & wanted != wanted]
            box = top + int(missing[0]), top + int(missing[-1]) + 1, lacking[0][0], lacking[-1][1]
            gaps += _gaps_of_box(grid, *box)
    return _Blocks(np.stack(complete, 1).ravel(), tuple(gaps))


def _gaps_of_box(grid: Grid, top: int, bottom: int, left: int, right: int) -> list[Gap]:
    """Returns the bytes that the tensor has in a box."""
    offset, width = top * grid.width + left, grid.width
    if right - left == width or bottom - top == 1:
        end = min(grid.size, (bottom - 1) * width + right)
        return [Gap(offset, end - offset, 1, 0)] if offset < end else []
    if (bottom - 1) * width + right > grid.size:
        above = _gaps_of_box(grid, top, bottom - 1, left, right)
        return above + _gaps_of_box(grid, bottom - 1, bottom, left, right)
    return [Gap(offset, right - left, bottom - top, width)]


def _columns(patch: Patch, start: int, stop: int) -> Bytes:
    return patch.data[:, start - patch.column : stop - patch.column]


def _rows_of(patch: Patch) -> int:
    count = len(patch.data)
    if patch.step == 1:
        return ((1 << count) - 1) << patch.row
    rows = np.zeros(count * patch.step, np.bool_)
    rows[:: patch.step] = True
    return int.from_bytes(np.packbits(rows, bitorder="little").tobytes(), "little") << patch.row


def _as_array(rows: int, count: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(rows.to_bytes(-(-count // 8), "little"), np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)

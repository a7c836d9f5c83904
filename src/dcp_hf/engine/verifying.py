"""Checks tensors against their recorded CRC-32 as they are read, in any order and on any thread.

Each read is summed where it landed, while it is still in the CPU's cache. A CRC is linear (see
`saving/sums.py`), so the sums of parts that make up a tensor exactly once give the tensor's. Ranks
that each read a part of a tensor pass on their `PartialSums`, and one of them combines those.
"""

import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import xor

import numpy as np
from zlib_ng.zlib_ng import crc32

from dcp_hf.engine import sums
from dcp_hf.engine.tiles import Bytes, Tile
from dcp_hf.pieces import View, Window, tiles
from dcp_hf.storage.blocks import Block
from dcp_hf.storage.checksums import damaged
from dcp_hf.storage.remote.inflow import Memory
from dcp_hf.storage.scatter import Rows
from dcp_hf.tensors.copy import Copy

# Rows of this length are summed where they lie. Shorter ones are packed first, which saves calls.
_LONG_ROW = 64 << 10
# Summing rows with gaps between them may allocate their whole span, so they go in groups.
_SPAN_BYTES = 1 << 20


@dataclass
class PartialSum:
    """The parts of one stored tensor that have been summed, by their bytes within the tensor."""

    file: str
    size: int
    expected: int
    terms: dict[View, int] = field(default_factory=dict)

    def check(self, name: str) -> bool:
        """Tells whether the parts make up the tensor, and raises if they do and it is damaged."""
        if not tiles(self.terms, View(0, ((self.size, 1),))):
            return False
        if sums.total(reduce(xor, self.terms.values()), self.size) != self.expected:
            raise damaged(self.file, name)
        return True


# By the tensor's name.
PartialSums = dict[str, PartialSum]


class Verifier:
    """Sums what one rank reads. Tensors in `sharded` will not be read whole, and are passed by."""

    def __init__(self) -> None:
        self.sharded: Container[str] = ()
        self._verified: set[str] = set()
        self._begun: dict[str, tuple[PartialSum, _Coverage]] = {}
        self._lock = threading.Lock()

    def wants(self, block: Block) -> bool:
        """Tells whether the block's tensor has a checksum that is still to be checked."""
        if block.chunk.crc32 is None:
            return False
        return block.name not in self.sharded and block.name not in self._verified

    def add(self, blocks: Iterable[tuple[Block, list[Rows]]]) -> None:
        """Sums the reads of each block, and checks its tensor if they complete it."""
        for block, reads in blocks:
            self._add(block, reads)

    def _add(self, block: Block, reads: list[Rows]) -> None:
        name, chunk, size = block.name, block.chunk, block.chunk.size
        assert chunk.crc32 is not None
        if reads[0].length == size:
            if crc32(_memory(reads[0])[0]) != chunk.crc32:
                raise damaged(chunk.file.path, name)
            return
        with self._lock:
            if name in self._verified:
                return
            if name not in self._begun:
                self._begun[name] = PartialSum(str(chunk.file.path), size, chunk.crc32), _Coverage()
            partial, coverage = self._begun[name]
            parts = (part for rows in reads for part in _parts(rows, chunk.position))
            new = [each for part in parts for each in coverage.claim(*part)]
        terms = {
            view: sums.term(Tile(Window.of(view), 1, np.ascontiguousarray(data).ravel()), size)
            for view, data in new
        }
        with self._lock:
            partial.terms |= terms
            coverage.summed += sum(view.numel for view in terms)
            if terms and coverage.summed == size and partial.check(name):
                self._verified.add(name)
                del self._begun[name]

    def unfinished(self) -> PartialSums:
        """Returns the sums of the tensors whose parts have not made up the whole."""
        return {name: partial for name, (partial, _) in self._begun.items()}

    def overlapping(self) -> list[str]:
        """Returns the tensors that may have been read whole, but in parts that overlap."""
        return [n for n, (each, coverage) in self._begun.items() if coverage.summed >= each.size]


def sharded_in(copies: Iterable[Copy]) -> set[str]:
    """Returns the stored tensors of which these copies take only a part."""
    lacking: dict[str, int] = {}
    for copy in copies:
        if stored := copy.stored:
            name = copy.weight.qdata.name if copy.weight else stored.name
            lacking[name] = lacking.get(name, math.prod(stored.shape)) - copy.window.numel
    return {name for name, count in lacking.items() if count > 0}


def combine(ranks: Iterable[PartialSums]) -> list[str]:
    """Checks the tensors that the ranks' parts make up, and returns the names of the others."""
    combined: PartialSums = {}
    for partials in ranks:
        for name, each in partials.items():
            whole = combined.setdefault(name, PartialSum(each.file, each.size, each.expected))
            whole.terms |= each.terms
    return [name for name, each in combined.items() if not each.check(name)]


class _Coverage:
    """The bytes of one tensor that some thread has undertaken to sum."""

    def __init__(self) -> None:
        self.summed = 0
        # The start and the end of each contiguous range in turn, in ascending order.
        self._edges: list[int] = []
        self._strided: set[View] = set()

    def claim(self, view: View, data: Bytes) -> list[tuple[View, Bytes]]:
        """Returns what is new in a part. Scales, for one, are often read several times."""
        if len(view.axes) > 1:
            known = view in self._strided
            self._strided.add(view)
            return [] if known else [(view, data)]
        start, end, edges = view.offset, view.offset + view.numel, self._edges
        first, last = bisect_left(edges, start), bisect_right(edges, end)
        # An odd position in the list lies within a range.
        before, after = [start] * (1 - first % 2), [end] * (1 - last % 2)
        gaps = [*before, *edges[first:last], *after]
        edges[first:last] = [*before, *after]
        if gaps == [start, end]:
            return [(view, data)]
        return [
            (View(low, ((high - low, 1),)), data.ravel()[low - start : high - start])
            for low, high in zip(gaps[::2], gaps[1::2], strict=True)
            if low < high
        ]


def _parts(rows: Rows, origin: int) -> Iterator[tuple[View, Bytes]]:
    """Cuts a read into parts to sum, each with its bytes in the tensor that starts at `origin`."""
    position, _, length, number, step, stride = rows
    if number > 1 and step == length == stride:
        together = number
    elif number == 1 or length >= _LONG_ROW or step < length:
        together = 1
    else:
        together = math.ceil(_SPAN_BYTES / step)
    memory = _memory(rows)
    for first in range(0, number, together):
        data, offset = memory[first : first + together], position - origin + first * step
        whole = len(data) == 1 or step == length
        yield View(offset, ((data.size, 1),) if whole else ((length, 1), (len(data), step))), data


def _memory(rows: Rows) -> Bytes:
    buffer = memoryview(Memory.from_address(rows.address))
    strides = (rows.stride if rows.number > 1 else rows.length, 1)
    return np.ndarray((rows.number, rows.length), np.uint8, buffer, 0, strides)

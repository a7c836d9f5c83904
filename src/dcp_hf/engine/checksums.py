"""This module computes the checksums of the tensor data that the engine reads and writes.

A checkpoint records the CRC-32 of each tensor (see `storage/checksums.py`). Without its initial and
final inversion, a CRC is linear. So the *term* of a tile is defined as the CRC of a tensor that is
zero outside the tile, and the terms of all tiles XOR to the CRC of the whole. Tiles can therefore
be checksummed in any order, on any thread and on any rank, while they are in the CPU's cache.

A save sends its terms to the coordinator. A load gives its reads to a `Verifier`. Ranks that each
read a part of a tensor pass on their `PartialSums`, and one of them combines those.
"""

import math
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from io import BufferedReader, FileIO
from operator import xor
from typing import NamedTuple

import numpy as np
import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from dcp_hf.engine.buffers import allocate_bytes
from dcp_hf.engine.extents import Extent
from dcp_hf.engine.scatter import Rows
from dcp_hf.engine.tiles import Bytes, Tile
from dcp_hf.pieces import View, Window, covers_once
from dcp_hf.storage.checksums import damaged
from dcp_hf.storage.files import File, reopened
from dcp_hf.storage.threads import thread_pool
from dcp_hf.tensors.copy import Copy

_ONES = 0xFFFFFFFF
# Shorter runs are cheaper to scatter over zeros than to checksum with a call each.
_MIN_RUN = 2048
# Rows of this length are checksummed where they lie. Shorter ones are packed, which saves calls.
_LONG_ROW = 64 << 10
# The term of rows with gaps between them may allocate their whole span, so they go in groups.
_SPAN_BYTES = 1 << 20

# A scan of a whole file needs several requests in flight, however few cores there are.
_SCAN_THREADS = 8
# A thread's batch is large enough to repay opening the file, and still divides a large tensor.
_SCAN_BATCH_BYTES = 16 << 20
# What has been read should still be in the CPU's cache when it is checksummed.
_SCAN_BUFFER_BYTES = 1 << 20
# Small tensors share a read of this size, since the kernel is told not to read ahead.
_SCAN_MIN_READ = 128 << 10

# An odd number with well-mixed bits, which turns a position into its weight in `weighted_sum`.
_MIXER = 0x2545F4914F6CDD1D
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def crc_term(tile: Tile, size: int) -> int:
    """Returns the term of a tile in a tensor of `size` bytes."""
    state = _ONES
    if tile.run_length == len(tile.data):
        state = crc32(tile.data, state)
    elif tile.run_length >= _MIN_RUN and (gaps := _gaps_before_runs(tile)) and min(gaps) >= 0:
        for gap, row in zip(gaps, tile.runs()[1], strict=True):
            state = crc32(row, crc32_combine(state ^ _ONES, _ONES, gap))
    else:
        padded = np.zeros(tile.end - tile.start, np.uint8)
        tile.scatter(padded, 0)
        state = crc32(padded, state)
    return crc32_combine(state ^ _ONES, 0, size - tile.end)


def crc_of_terms(terms: int, size: int) -> int:
    """Returns what `zlib.crc32` gives for the tensor of `size` bytes whose terms XOR to `terms`."""
    return terms ^ crc32_combine(_ONES, _ONES, size)


def _gaps_before_runs(tile: Tile) -> list[int]:
    return [0, *(np.diff(tile.runs()[0]) - tile.run_length).tolist()]


@dataclass
class PartialSum:
    """A `PartialSum` has the terms of those parts of one stored tensor that have been read."""

    file: str
    size: int
    # The CRC that was saved with the tensor.
    expected: int
    # Each term's key is the bytes of the tensor that it covers.
    terms: dict[View, int] = field(default_factory=dict)

    def check(self, name: str) -> bool:
        """Returns whether the parts make up the tensor. Raises if they do and it is damaged."""
        if not covers_once(self.terms, View(0, ((self.size, 1),))):
            return False
        if crc_of_terms(reduce(xor, self.terms.values()), self.size) != self.expected:
            raise damaged(self.file, name)
        return True


# The keys are the tensors' names.
PartialSums = dict[str, PartialSum]


class Verifier:
    """A `Verifier` checks what one rank reads against the saved checksums, on any thread.

    It ignores the tensors that are named in `skipped`.
    """

    def __init__(self, skipped: Container[str] = ()) -> None:
        self._skipped = skipped
        self._verified: set[str] = set()
        self._begun: dict[str, tuple[PartialSum, _Coverage]] = {}
        self._lock = threading.Lock()

    @classmethod
    def for_whole_tensors(cls, copies: Iterable[Copy]) -> "Verifier":
        """Returns a verifier that skips the tensors of which these copies read only a part."""
        unread: dict[str, int] = {}
        for copy in copies:
            if stored := copy.stored:
                name = copy.weight.qdata.name if copy.weight else stored.name
                unread[name] = unread.get(name, math.prod(stored.shape)) - copy.window.numel
        return cls({name for name, count in unread.items() if count > 0})

    def wants(self, extent: Extent) -> bool:
        """Returns whether the extent's tensor has a checksum that is still to be checked."""
        if extent.chunk.crc32 is None:
            return False
        return extent.name not in self._skipped and extent.name not in self._verified

    def add(self, extents: Iterable[tuple[Extent, list[Rows]]]) -> None:
        """Checksums what was read for each extent, and checks its tensor if that is complete."""
        for extent, reads in extents:
            self._add(extent, reads)

    def unfinished(self) -> PartialSums:
        """Returns the partial sums of the tensors whose parts have not made up the whole."""
        return {name: partial_sum for name, (partial_sum, _) in self._begun.items()}

    def overlapping(self) -> list[str]:
        """Returns the tensors that may have been read whole, but in parts that overlap."""
        return [
            name
            for name, (partial_sum, coverage) in self._begun.items()
            if coverage.summed >= partial_sum.size
        ]

    def _add(self, extent: Extent, reads: list[Rows]) -> None:
        name, chunk, size = extent.name, extent.chunk, extent.chunk.size
        assert chunk.crc32 is not None
        if reads[0].length == size:
            if crc32(reads[0].memory()[0]) != chunk.crc32:
                raise damaged(chunk.file.path, name)
            return
        with self._lock:
            if name in self._verified:
                return
            if name not in self._begun:
                self._begun[name] = PartialSum(str(chunk.file.path), size, chunk.crc32), _Coverage()
            partial_sum, coverage = self._begun[name]
            parts = (part for rows in reads for part in _parts_of(rows, chunk.position))
            claimed = [new for part in parts for new in coverage.claim(*part)]
        terms = {
            view: crc_term(Tile(Window.of(view), 1, np.ascontiguousarray(data).ravel()), size)
            for view, data in claimed
        }
        with self._lock:
            partial_sum.terms |= terms
            coverage.summed += sum(view.numel for view in terms)
            if terms and coverage.summed == size and partial_sum.check(name):
                self._verified.add(name)
                del self._begun[name]


def combine_partial_sums(ranks: Iterable[PartialSums]) -> list[str]:
    """Checks the tensors that the ranks' parts make up, and returns the names of the others."""
    combined: PartialSums = {}
    for partial_sums in ranks:
        for name, part in partial_sums.items():
            whole = combined.setdefault(name, PartialSum(part.file, part.size, part.expected))
            whole.terms |= part.terms
    return [name for name, whole in combined.items() if not whole.check(name)]


class _Coverage:
    """A `_Coverage` records which bytes of one tensor some thread has undertaken to checksum."""

    def __init__(self) -> None:
        # The number of bytes whose terms are done.
        self.summed = 0
        # The start and the end of each contiguous range in turn, in ascending order.
        self._edges: list[int] = []
        self._strided: set[View] = set()

    def claim(self, view: View, data: Bytes) -> list[tuple[View, Bytes]]:
        """Returns what is new in a part. Scales, for example, are often read several times."""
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


def _parts_of(rows: Rows, tensor_start: int) -> Iterator[tuple[View, Bytes]]:
    """Splits a read into parts to checksum, each with the bytes of the tensor that it covers."""
    position, _, length, number, step, stride = rows
    if number > 1 and step == length == stride:
        together = number
    elif number == 1 or length >= _LONG_ROW or step < length:
        together = 1
    else:
        together = math.ceil(_SPAN_BYTES / step)
    memory = rows.memory()
    for first in range(0, number, together):
        data, offset = memory[first : first + together], position - tensor_start + first * step
        dense = len(data) == 1 or step == length
        yield View(offset, ((data.size, 1),) if dense else ((length, 1), (len(data), step))), data


class _SpanPart(NamedTuple):
    """A `_SpanPart` is the part of the span with the number `span` that lies in one batch."""

    span: int
    position: int
    size: int


def crc_of_spans(file: File, sizes: Sequence[int]) -> list[int]:
    """Returns the CRC-32 of each of the spans that follow one another from a file's first byte.

    It scans the file with several threads, which have one small buffer each.
    """
    crcs, batches = [0] * len(sizes), list(_scan_batches(sizes))
    scan = _scan_remote if file.path.is_remote else _scan_local
    with thread_pool(_SCAN_THREADS) as pool:
        for batch, found in zip(batches, pool.map(partial(scan, file), batches), strict=True):
            for part, crc in zip(batch, found, strict=True):
                crcs[part.span] = crc32_combine(crcs[part.span], crc, part.size)
    return crcs


def _scan_batches(sizes: Sequence[int]) -> Iterator[list[_SpanPart]]:
    batch, position = [], 0
    for span, size in enumerate(sizes):
        end = position + size
        while position < end:
            taken = min(end - position, _SCAN_BATCH_BYTES - position % _SCAN_BATCH_BYTES)
            batch.append(_SpanPart(span, position, taken))
            position += taken
            if position % _SCAN_BATCH_BYTES == 0:
                yield batch
                batch = []
    if batch:
        yield batch


def _scan_local(file: File, batch: list[_SpanPart]) -> list[int]:
    """Returns the CRC of each part of a batch in a local file."""
    buffer, crcs = allocate_bytes(_SCAN_BUFFER_BYTES), []
    with reopened(file) as descriptor:
        stream = BufferedReader(FileIO(descriptor, closefd=False), _SCAN_MIN_READ)
        stream.seek(batch[0].position)
        for part in batch:
            crc = 0
            for done in range(0, part.size, _SCAN_BUFFER_BYTES):
                view = buffer[: part.size - done]
                if stream.readinto(view) != len(view):
                    raise EOFError
                crc = crc32(view, crc)
            crcs.append(crc)
    return crcs


def _scan_remote(file: File, batch: list[_SpanPart]) -> list[int]:
    """Returns the CRC of each part of a batch, which is one request, computed as it arrives."""
    crcs, current = [0] * len(batch), 0

    def receive(position: int, piece: memoryview) -> None:
        nonlocal current
        while piece:
            left = batch[current].position + batch[current].size - position
            taken, piece = piece[:left], piece[left:]
            crcs[current] = crc32(taken, crcs[current])
            position += len(taken)
            current += len(taken) == left

    file.path.fetch(batch[0].position, batch[-1].position + batch[-1].size, receive)
    return crcs


def as_integers(values: torch.Tensor) -> torch.Tensor:
    """Returns a view of the values' bits as integers, of the same width if there are such."""
    return values.view(_INTEGERS.get(values.element_size(), values.dtype))


def weighted_sum(values: torch.Tensor, window: Window) -> int:
    """Returns a checksum of the values under a flat window, computed on the values' own device.

    Each element's bits are weighted by its position in the stored tensor. So the sums of a tensor's
    shards add up to the same number, modulo 2**64, however it is sharded. A weight sync compares
    tied weights by this, since a CRC would need them on the host.
    """
    weights = torch.tensor(window.start[0] + 1, device=values.device)
    for size, _, step, _ in window.axes:
        weights = weights[..., None] + step * torch.arange(size, device=values.device)
    weights *= _MIXER
    weights ^= weights >> 29
    return int(weights.bitwise_or_(1).mul_(as_integers(values)).sum())

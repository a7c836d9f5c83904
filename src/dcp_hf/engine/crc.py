"""This module verifies tensors against version 1 of the checksum file, which has a CRC-32 of each.

Without its initial and final inversion, a CRC is linear. So the *term* of a part is defined as the
CRC of a tensor that is zero outside the part, and the terms of all parts XOR to the CRC of the
whole. A tensor can therefore be verified in any order, but only once all of it has been read.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from io import BufferedReader, FileIO
from operator import xor
from threading import Lock
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from dcp_hf.engine.buffers import allocate_bytes
from dcp_hf.engine.tiles import Bytes, Tile
from dcp_hf.pieces import View, Window, covers_once
from dcp_hf.storage.files import File, reopened
from dcp_hf.storage.threads import thread_pool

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


class PartialCrc:
    """A `PartialCrc` has the terms of those parts of one stored tensor that have been read."""

    def __init__(self, file: str, size: int, expected: int) -> None:
        self.file, self.size, self._expected = file, size, expected
        # Each term's key is the bytes of the tensor that it covers.
        self._terms: dict[View, int] = {}
        self._coverage = _Coverage()

    @property
    def summed(self) -> int:
        """The number of bytes whose terms are done. Strided parts may overlap."""
        return self._coverage.summed

    def add(self, offset: int, step: int, runs: Bytes, lock: Lock) -> None:
        """Checksums what is new in runs that begin at `offset` and are `step` bytes apart."""
        with lock:
            parts = _parts_of(offset, step, runs)
            claimed = [new for part in parts for new in self._coverage.claim(*part)]
        terms = {
            view: crc_term(Tile(Window.of(view), 1, np.ascontiguousarray(data).ravel()), self.size)
            for view, data in claimed
        }
        with lock:
            self._terms |= terms
            self._coverage.summed += sum(view.numel for view in terms)

    def merge(self, other: "PartialCrc") -> None:
        """Adds the parts that another rank has read."""
        self._terms |= other._terms

    def check(self) -> bool | None:
        """Returns whether the tensor is intact, or None if the parts do not make it up."""
        if not covers_once(self._terms, View(0, ((self.size, 1),))):
            return None
        return crc_of_terms(reduce(xor, self._terms.values()), self.size) == self._expected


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


def _parts_of(start: int, step: int, runs: Bytes) -> Iterator[tuple[View, Bytes]]:
    """Splits runs into parts to checksum, each with the bytes of the tensor that it covers."""
    number, length = runs.shape
    if number > 1 and step == length and runs.flags.c_contiguous:
        together = number
    elif number == 1 or length >= _LONG_ROW or step < length:
        together = 1
    else:
        together = math.ceil(_SPAN_BYTES / step)
    for first in range(0, number, together):
        data, offset = runs[first : first + together], start + first * step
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

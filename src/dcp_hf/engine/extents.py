"""This module decides which bytes of which files are read together. It reads no tensor data.

A copy becomes one or more *extents*: strided parts of one file, each tied to a part of a tensor.
`ReadScheduler` puts the extents in file order and groups them into *batches*, which a thread reads
at once. Threads take *jobs*. On a disk each is one batch, and `requests.py` makes the remote ones.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby, product, starmap
from typing import NamedTuple

import torch

from dcp_hf.engine.buffers import CACHED_READ_THREADS, BufferPool, ReadLimits, aligned
from dcp_hf.engine.direct_io import BUFFER_BYTES, MIN_LOAD_BYTES, MIN_RUN, DirectIO
from dcp_hf.engine.requests import (
    Job,
    remote_batches,
    request_length,
    requests_in_flight,
    streamed_jobs,
)
from dcp_hf.engine.scatter import MAX_GAP, Rows
from dcp_hf.pieces import Axis, Shape, Window, contiguous_strides
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import File, in_page_cache
from dcp_hf.storage.header import Chunk
from dcp_hf.tensors.copy import Copy

# Shorter runs are cheaper to read with their gaps than to hand to the kernel one by one.
_MIN_RUN = 256

# Each batch costs a handover of the GIL, so fewer are better, as long as every thread gets enough
# of them for all threads to finish together.
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 4 << 20, 32 << 20
_BATCHES_PER_THREAD = 8
# A batch whose checksum is verified should still be in the CPU's cache after it has been read.
# Smaller ones lose more to the calls that sum each than they gain.
_VERIFIED_BATCH_BYTES = 8 << 20

# A copy, together with the memory that it fills.
BoundCopy = tuple[Copy, torch.Tensor]


class Dim(NamedTuple):
    """A `Dim` has `size` elements, `step` apart in the file and `stride` apart in the tensor."""

    size: int
    step: int
    stride: int


class Extent(NamedTuple):
    """An `Extent` is a strided part of one file, tied to a strided part of a tensor.

    Its first element goes from byte `position` of the chunk's file to element `offset` of `tensor`.
    """

    position: int
    chunk: Chunk
    # The outermost dimension comes first.
    dims: tuple[Dim, ...]
    tensor: torch.Tensor
    offset: int
    # Whether the file's bytes can go into the tensor's memory as they are, with no scratch buffer.
    direct: bool
    # The name of the stored tensor.
    name: str
    shift: float

    @property
    def size(self) -> int:
        """The number of bytes that are needed."""
        size = self.chunk.dtype.itemsize
        for count, _, _ in self.dims:
            size *= count
        return size

    @property
    def read_size(self) -> int:
        """The number of bytes that are read from a disk, short gaps included."""
        itemsize, count, span = self.chunk.dtype.itemsize, 1, 1
        for size, step, _ in reversed(self.dims):
            through_gaps = count == span and (step - span) * itemsize <= MAX_GAP
            span += (size - 1) * step
            count = span if through_gaps else count * size
        return count * itemsize

    @property
    def span(self) -> int:
        """The number of bytes from its first in the file to its last."""
        elements = 1 + sum((size - 1) * step for size, step, _ in self.dims)
        return elements * self.chunk.dtype.itemsize

    def split(self, limit: int) -> "Iterator[Extent]":
        """Yields parts of the extent that each read at most `limit` bytes."""
        read_size = self.read_size
        if read_size <= limit or not self.dims:
            yield self
            return
        for part in self.slices(max(1, self.dims[0].size * limit // read_size)):
            yield from part.split(limit)

    def slices(self, length: int) -> "Iterator[Extent]":
        """Yields parts of the extent that each have `length` of its outermost dimension."""
        (size, step, stride), *inner = self.dims
        for first in range(0, size, length):
            taken = min(length, size - first)
            yield self._replace(
                position=self.position + first * step * self.chunk.dtype.itemsize,
                dims=(Dim(taken, step, stride), *inner) if taken > 1 else tuple(inner),
                offset=self.offset + first * stride,
            )

    def rows_into_tensor(self) -> Iterable[Rows]:
        """Returns the reads that put a direct extent into its tensor."""
        itemsize, dims = self.chunk.dtype.itemsize, self.dims
        address = self.tensor.data_ptr() + self.offset * itemsize
        if len(dims) < 2:
            return (Rows(self.position, address, dims[0].size * itemsize if dims else itemsize),)
        return _rows(self.position, address, dims[-1].size, dims[:-1], itemsize)

    def rows_into_scratch(self, address: int) -> Iterator[Rows]:
        """Yields the reads that pack the extent at `address`, in at most `read_size` bytes."""
        itemsize = self.chunk.dtype.itemsize
        run, outer, _ = _packing(self.dims, itemsize)
        return _rows(self.position, address, run, outer, itemsize)

    def scratch_layout(self) -> tuple[int, list[int]]:
        """Returns the bytes that `rows_into_scratch` fills, and the elements' strides there."""
        itemsize = self.chunk.dtype.itemsize
        run, outer, strides = _packing(self.dims, itemsize)
        return run * math.prod(dim.size for dim in outer) * itemsize, list(strides)

    def destination(self) -> torch.Tensor:
        """Returns the part of the tensor that the extent fills."""
        shape, strides = [dim.size for dim in self.dims], [dim.stride for dim in self.dims]
        return self.tensor.as_strided(shape, strides, self.tensor.storage_offset() + self.offset)


class Medium(NamedTuple):
    """A `Medium` is what the size and the number of reads depend on: where the files are."""

    remote: bool
    # Whether the body of a remote response arrives piece by piece.
    streams: bool
    # This tells whether a byte of a local file is in the page cache.
    is_cached: Callable[[File, int], bool]

    @classmethod
    def of(cls, file: File) -> "Medium":
        remote = file.path.is_remote
        return cls(remote, remote and file.path.streams, in_page_cache)


class Schedule(NamedTuple):
    """A `Schedule` has the jobs to read, in file order, and the resources to read them with."""

    jobs: Iterable[Job[list[Extent]]]
    threads: int
    # The size of each thread's scratch buffer, which holds any batch's indirect extents.
    scratch_bytes: int
    # This is given if some files are to be read without the page cache.
    direct_io: DirectIO | None = None


class QuantizedSchedule(NamedTuple):
    """A `QuantizedSchedule` has copies of quantized weights, and the resources to read them."""

    # The copies are in file order. No batch is to mix those of two groups.
    groups: list[list[BoundCopy]]
    threads: int
    batch_bytes: int
    # The limits within which one thread reads a batch.
    limits: ReadLimits
    # The most that a job may hold besides its batch. It is 0 unless responses stream.
    held_bytes: int


class ReadScheduler:
    """A `ReadScheduler` turns copies into batches of extents, within the pool's budget.

    `ranks` is the number of ranks that read at the same time. A dry run gives a `medium` to assume
    in place of the files' own.
    """

    def __init__(
        self, checkpoint: Checkpoint, pool: BufferPool, ranks: int, medium: Medium | None = None
    ) -> None:
        self._checkpoint, self._pool, self._medium = checkpoint, pool, medium
        self.ranks, self._in_flight = ranks, requests_in_flight(ranks)

    def extents(self, copies: Iterable[BoundCopy]) -> list[Extent]:
        """Returns the extents of copies that need no decoding, in file order. Padding has none."""
        extents: list[Extent] = []
        for copy, tensor in copies:
            if copy.stored is None:
                continue
            name, as_is = copy.stored.name, tensor.dtype if tensor.is_cpu else None
            for chunks, window, added in self._checkpoint.locate_window(name, copy.window):
                shift = copy.shift - added
                for chunk in chunks:
                    _, begin, shape, dtype, placed = chunk
                    for start, axes, offset in _within_chunk(window, chunk) if placed else [window]:
                        first, dims, suited = _in_chunk(start, axes, shape, dtype.itemsize)
                        direct = suited and dtype is as_is and not shift
                        extents.append(
                            Extent(begin + first, chunk, dims, tensor, offset, direct, name, shift)
                        )
        return _in_file_order(extents)

    def schedule(self, extents: Sequence[Extent], *, verified: bool = False) -> Schedule:
        """Shares out extents among threads. `verified` says whether any has a checksum to check."""
        if not extents:
            return Schedule((), 1, 0)
        if (medium := self._medium_of(extents[0].chunk.file)).remote:
            limits = self._pool.for_remote_reads(self._in_flight, streams=medium.streams)
            length = request_length(sum(e.span for e in extents), limits.threads, self.ranks)
            batches = remote_batches(extents, length, limits)
            jobs = streamed_jobs(batches, length) if medium.streams else [Job([b]) for b in batches]
            return Schedule(jobs, min(limits.threads, len(jobs)), limits.scratch_bytes)

        most_threads, scratch_bytes, _ = self._pool.for_disk_reads()
        sizes = [extent.size for extent in extents]
        needed = sum(sizes)
        threads = max(1, min(most_threads, needed >> 20))
        if needed <= _MIN_BATCH_BYTES and sum(e.read_size for e in extents) <= _MIN_BATCH_BYTES:
            threads = 1
        elif threads > CACHED_READ_THREADS and all(starmap(medium.is_cached, _probes(extents))):
            threads = CACHED_READ_THREADS
        even_share = needed // (_BATCHES_PER_THREAD * threads)
        limit = min(_MAX_BATCH_BYTES, max(_MIN_BATCH_BYTES, even_share))
        limit = min(limit, _VERIFIED_BATCH_BYTES) if verified else limit
        each = (Job([batch]) for batch in _disk_batches(extents, limit, scratch_bytes))
        return Schedule(each, threads, scratch_bytes, self._direct_io(extents, sizes, threads))

    def schedule_quantized(self, copies: Iterable[BoundCopy]) -> QuantizedSchedule:
        """Puts copies of quantized weights in file order, and chooses how they are to be read."""
        ordered = sorted(copies, key=self._place_of_qdata)
        chunk = self._qdata_of(ordered[len(ordered) // 2])
        remote, streams, is_cached = self._medium_of(chunk.file)
        cached = not remote and is_cached(chunk.file, chunk.position + chunk.size // 2)
        in_flight = self._in_flight if remote else None
        threads, batch_bytes = self._pool.for_quantized_batches(in_flight, cached=cached)
        limits = self._pool.for_quantized_reads(batch_bytes, streams=streams)
        if not streams:
            return QuantizedSchedule([ordered], threads, batch_bytes, limits, 0)
        by_file = groupby(ordered, lambda bound: id(self._qdata_of(bound).file))
        half = limits.scratch_bytes // 2
        limits = limits._replace(scratch_bytes=half)
        return QuantizedSchedule([[*own] for _, own in by_file], threads, batch_bytes, limits, half)

    def operand_batches(
        self, copies: Iterable[BoundCopy], limits: ReadLimits
    ) -> Iterable[list[Extent]]:
        """Returns the reads by which one thread gets the quantized data and scales to decode."""
        extents = self.extents(copies)
        if self._medium_of(extents[0].chunk.file).remote:
            return remote_batches(extents, limits.request_bytes, limits)
        return _disk_batches(extents, _MAX_BATCH_BYTES, limits.scratch_bytes)

    def _direct_io(
        self, extents: Sequence[Extent], sizes: Sequence[int], threads: int
    ) -> DirectIO | None:
        """Chooses the files to read with direct I/O. `sizes` has the size of each extent."""
        needed, affordable = sum(sizes), threads * BUFFER_BYTES <= self._pool.for_direct_io()
        if self._medium or needed < MIN_LOAD_BYTES or not affordable or max(sizes) < MIN_RUN:
            return None
        # Each file is probed in its largest extent, at another place than `_probes` uses.
        largest = {
            extents[n].chunk.file: extents[n].position + sizes[n] // 3
            for n in sorted(range(len(sizes)), key=sizes.__getitem__)
        }
        if not (cold := [probe for probe in largest.items() if not in_page_cache(*probe)]):
            return None
        stored = sum(chunk.size for chunk in {extent.chunk for extent in extents})
        return DirectIO.choose(cold, needed / stored, self.ranks)

    def _medium_of(self, file: File) -> Medium:
        return self._medium or Medium.of(file)

    def _qdata_of(self, bound: BoundCopy) -> Chunk:
        weight = bound[0].weight
        assert weight is not None
        return self._checkpoint.chunks(weight.qdata.name)[0]

    def _place_of_qdata(self, bound: BoundCopy) -> tuple[str, int]:
        chunk = self._qdata_of(bound)
        return str(chunk.file.path), chunk.position


def _within_chunk(window: Window, chunk: Chunk) -> list[Window]:
    """Returns the parts of a window that lie in one rank's chunk, in the chunk's coordinates."""
    parts = [window]
    for dim, low in enumerate(chunk.start or ()):
        high = low + chunk.shape[dim]
        parts = [part.moved(dim, -low) for whole in parts for part in whole.clip(dim, low, high)]
    return parts


@lru_cache(maxsize=256)
def _in_chunk(
    start: Shape, axes: tuple[Axis, ...], shape: Shape, itemsize: int
) -> tuple[int, tuple[Dim, ...], bool]:
    """Returns a window's first byte in a chunk, its dims, and whether they suit a direct read.

    Layers and experts repeat the same few windows, at other offsets in their tensors.
    """
    (first,), axes, _ = Window(start, axes, 0).flat(shape)
    dims = tuple(Dim(axis.size, axis.step, axis.stride) for axis in axes)
    long_runs = len(dims) < 2 or dims[-1].size * itemsize >= _MIN_RUN
    return first * itemsize, dims, long_runs and (not dims or dims[-1][1:] == (1, 1))


@lru_cache(maxsize=256)
def _packing(dims: tuple[Dim, ...], itemsize: int) -> tuple[int, tuple[Dim, ...], Shape]:
    """Returns the length of a run in scratch, the dimensions over the runs, and all strides."""
    run, outer = 1, list(dims)
    strides: list[int] = []
    while outer:
        size, step, _ = outer[-1]
        if step != run and (run * itemsize >= _MIN_RUN or (step - run) * itemsize > MAX_GAP):
            break
        run += (size - 1) * step
        strides.insert(0, outer.pop().step)
    dense = contiguous_strides([*(dim.size for dim in outer), run])[:-1]
    outer = [dim._replace(stride=stride) for dim, stride in zip(outer, dense, strict=True)]
    return run, tuple(outer), (*dense, *strides)


def _rows(
    position: int, address: int, run: int, outer: Sequence[Dim], itemsize: int
) -> Iterator[Rows]:
    """Yields the reads of runs of `run` elements, which are repeated along the `outer` dims."""
    if not outer:
        yield Rows(position, address, run * itemsize)
        return
    *planes, (size, step, stride) = outer
    for index in product(*(range(plane.size) for plane in planes)):
        at = list(zip(index, planes, strict=True))
        yield Rows(
            position + itemsize * sum(i * plane.step for i, plane in at),
            address + itemsize * sum(i * plane.stride for i, plane in at),
            run * itemsize,
            size,
            step * itemsize,
            stride * itemsize,
        )


def _in_file_order(extents: Iterable[Extent]) -> list[Extent]:
    return sorted(extents, key=lambda extent: (str(extent.chunk.file.path), extent.position))


def _probes(extents: Sequence[Extent]) -> Iterator[tuple[File, int]]:
    """Yields where to probe the page cache: the middle of the largest extent in each half."""
    halves = (extents[: len(extents) // 2], extents[len(extents) // 2 :])
    largest = (max(half, key=lambda extent: extent.size) for half in halves if half)
    return ((extent.chunk.file, extent.position + extent.size // 2) for extent in largest)


def _disk_batches(
    extents: Iterable[Extent], limit: int, scratch_bytes: int
) -> Iterator[list[Extent]]:
    """Groups neighbors in a file into batches of `limit` bytes that fit in a scratch buffer."""
    batch: list[Extent] = []
    total = in_scratch = 0
    for whole in extents:
        most, whole_size = limit if whole.direct else scratch_bytes, whole.read_size
        for extent in whole.split(most) if whole_size > most else (whole,):
            read_size = whole_size if extent is whole else extent.read_size
            space = 0 if extent.direct else aligned(read_size)
            if batch and (
                total + read_size > limit
                or in_scratch + space > scratch_bytes
                or extent.chunk.file is not batch[0].chunk.file
            ):
                yield batch
                batch, total, in_scratch = [], 0, 0
            batch.append(extent)
            total, in_scratch = total + read_size, in_scratch + space
    if batch:
        yield batch

"""This module decides which bytes of which files are read together. It reads no tensor data.

A copy becomes one or more *extents*: strided parts of one file, each tied to a part of a tensor.
`ReadScheduler` puts the extents in file order and groups them into *batches*, which are the units
of work that threads take.

From a remote store, a batch is one request. A request has a single range, so the gaps in a batch
are fetched and discarded. The gaps inside an extent, as between the rows of a column shard, are
unavoidable. Those between extents are bridged, shortest first, within a small allowance.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product, starmap
from typing import NamedTuple

import torch

from dcp_hf.engine.buffers import CACHED_READ_THREADS, BufferPool, ReadLimits, aligned
from dcp_hf.engine.direct_io import BUFFER_BYTES, MIN_LOAD_BYTES, MIN_RUN, DirectIO
from dcp_hf.engine.scatter import MAX_GAP, Rows
from dcp_hf.pieces import Window, contiguous_strides
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import File, in_page_cache
from dcp_hf.storage.header import Chunk
from dcp_hf.storage.stores.store import REQUESTS
from dcp_hf.tensors.copy import Copy

# Shorter runs are cheaper to read with their gaps than to hand to the kernel one by one.
_MIN_RUN = 256

# Each batch costs a handover of the GIL, so fewer are better, as long as every thread gets enough
# of them for all threads to finish together.
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 4 << 20, 32 << 20
_BATCHES_PER_THREAD, _REQUESTS_PER_THREAD = 8, 2
# A batch whose checksum is verified should still be in the CPU's cache after it has been read.
_VERIFIED_BATCH_BYTES = 4 << 20

# S3 serves about 5,500 requests a second under a prefix, which this many in flight already exceed.
# The ranks of a large job therefore each keep fewer in flight, and make them longer.
_REQUESTS_PER_JOB, _MIN_REQUESTS_PER_RANK = 2048, 8
# Requests are made short enough to keep every thread busy, within these bounds.
_MIN_REQUEST_BYTES, _MAX_REQUEST_BYTES = 1 << 20, 16 << 20
# A connection carries about this much while another request would wait for its first byte.
_MAX_REMOTE_GAP = 1 << 20
# A run this long is worth a request of its own, however short the gap after it.
_LONG_RUN = 256 << 10
# Bridging gaps may add this fraction to the bytes that are fetched.
_GAP_ALLOWANCE = 0.03
# This many extents that need scratch space can interleave in the file and still share a request.
_MAX_INTERLEAVED = 4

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
        return math.prod(dim.size for dim in self.dims) * self.chunk.dtype.itemsize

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

    def rows_into_tensor(self) -> Iterator[Rows]:
        """Yields the reads that put a direct extent into its tensor."""
        itemsize, dims = self.chunk.dtype.itemsize, self.dims
        run, outer = (dims[-1].size, dims[:-1]) if dims else (1, ())
        address = self.tensor.data_ptr() + self.offset * itemsize
        return _rows(self.position, address, run, outer, itemsize)

    def rows_into_scratch(self, address: int) -> Iterator[Rows]:
        """Yields the reads that pack the extent at `address`, in at most `read_size` bytes."""
        run, outer, _ = self._packing()
        return _rows(self.position, address, run, outer, self.chunk.dtype.itemsize)

    def scratch_layout(self) -> tuple[int, list[int]]:
        """Returns the bytes that `rows_into_scratch` fills, and the elements' strides there."""
        run, outer, strides = self._packing()
        return run * math.prod(dim.size for dim in outer) * self.chunk.dtype.itemsize, strides

    def destination(self) -> torch.Tensor:
        """Returns the part of the tensor that the extent fills."""
        shape, strides = [dim.size for dim in self.dims], [dim.stride for dim in self.dims]
        return self.tensor.as_strided(shape, strides, self.tensor.storage_offset() + self.offset)

    def _packing(self) -> tuple[int, list[Dim], list[int]]:
        """Returns the length of a run in scratch, the dimensions over the runs, and all strides."""
        itemsize, run, outer = self.chunk.dtype.itemsize, 1, list(self.dims)
        strides: list[int] = []
        while outer:
            size, step, _ = outer[-1]
            if step != run and (run * itemsize >= _MIN_RUN or (step - run) * itemsize > MAX_GAP):
                break
            run += (size - 1) * step
            strides.insert(0, outer.pop().step)
        dense = contiguous_strides([*(dim.size for dim in outer), run])[:-1]
        outer = [dim._replace(stride=stride) for dim, stride in zip(outer, dense, strict=True)]
        return run, outer, [*dense, *strides]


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
    """A `Schedule` has the batches to read, in file order, and the resources to read them with."""

    batches: Iterable[list[Extent]]
    threads: int
    # The size of each thread's scratch buffer, which holds any batch's indirect extents.
    scratch_bytes: int
    # This is given if some files are to be read without the page cache.
    direct_io: DirectIO | None = None


class ReadScheduler:
    """A `ReadScheduler` turns copies into batches of extents, within the pool's budget.

    `ranks` is the number of ranks that read at the same time. A dry run gives a `medium` to assume
    in place of the files' own.
    """

    def __init__(
        self, checkpoint: Checkpoint, pool: BufferPool, ranks: int, medium: Medium | None = None
    ) -> None:
        self._checkpoint, self._pool, self._medium = checkpoint, pool, medium
        self._ranks = ranks
        self._in_flight = max(_MIN_REQUESTS_PER_RANK, min(REQUESTS, _REQUESTS_PER_JOB // ranks))

    def extents(self, copies: Iterable[BoundCopy]) -> list[Extent]:
        """Returns the extents of copies that need no decoding, in file order. Padding has none."""
        extents: list[Extent] = []
        for copy, tensor in copies:
            if copy.stored:
                name = copy.stored.name
                for chunks, window, shift in self._checkpoint.locate_window(name, copy.window):
                    extents += _extents_of(name, chunks, window, tensor, copy.shift - shift)
        return _in_file_order(extents)

    def schedule(self, extents: Sequence[Extent], *, verified: bool = False) -> Schedule:
        """Shares out extents among threads. `verified` says whether any has a checksum to check."""
        if not extents:
            return Schedule((), 1, 0)
        if (medium := self._medium_of(extents[0].chunk.file)).remote:
            limits = self._pool.for_remote_reads(self._in_flight, streams=medium.streams)
            requests = _requests(extents, _REQUESTS_PER_THREAD * limits.threads, limits)
            return Schedule(requests, min(limits.threads, len(requests)), limits.scratch_bytes)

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
        limit = _VERIFIED_BATCH_BYTES if verified else limit
        batches = _disk_batches(extents, limit, scratch_bytes)
        return Schedule(batches, threads, scratch_bytes, self._direct_io(extents, sizes, threads))

    def schedule_quantized(self, copies: Iterable[BoundCopy]) -> tuple[list[BoundCopy], int, int]:
        """Returns copies of quantized weights in file order, with a thread count and batch size."""
        ordered = sorted(copies, key=self._place_of_qdata)
        middle = ordered[len(ordered) // 2][0].weight
        assert middle is not None
        chunk = self._checkpoint.chunks(middle.qdata.name)[0]
        remote, _, is_cached = self._medium_of(chunk.file)
        cached = not remote and is_cached(chunk.file, chunk.position + chunk.size // 2)
        in_flight = self._in_flight if remote else None
        return ordered, *self._pool.for_quantized_batches(in_flight, cached=cached)

    def schedule_operands(self, extents: Sequence[Extent], batch_bytes: int) -> Schedule:
        """Schedules, for a single thread, the quantized data and scales of one batch to decode."""
        remote, streams, _ = self._medium_of(extents[0].chunk.file)
        limits = self._pool.for_quantized_reads(
            batch_bytes, remote=remote, streams=streams, on_cpu=extents[0].tensor.is_cpu
        )
        if remote:
            return Schedule(_requests(extents, 1, limits), 1, limits.scratch_bytes)
        batches = _disk_batches(extents, _MAX_BATCH_BYTES, limits.scratch_bytes)
        return Schedule(batches, 1, limits.scratch_bytes)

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
        return DirectIO.choose(cold, needed / stored, self._ranks)

    def _medium_of(self, file: File) -> Medium:
        return self._medium or Medium.of(file)

    def _place_of_qdata(self, bound: BoundCopy) -> list[tuple[str, int]]:
        weight = bound[0].weight
        chunks = self._checkpoint.chunks(weight.qdata.name) if weight else []
        return [(str(chunk.file.path), chunk.position) for chunk in chunks]


def _extents_of(
    name: str, chunks: Sequence[Chunk], window: Window, tensor: torch.Tensor, shift: float
) -> Iterator[Extent]:
    """Yields the extents that bring `window` of the stored tensor `name` into `tensor`."""
    for chunk in chunks:
        parts = [window]
        for dim, low in enumerate(chunk.start or ()):
            high = low + chunk.shape[dim]
            parts = [
                part.moved(dim, -low) for whole in parts for part in whole.clip(dim, low, high)
            ]
        itemsize = chunk.dtype.itemsize
        for part in parts:
            (first,), axes, _ = part.flat(chunk.shape)
            dims = tuple(Dim(axis.size, axis.step, axis.stride) for axis in axes)
            direct = (
                chunk.dtype == tensor.dtype
                and tensor.is_cpu
                and not shift
                and (not dims or dims[-1][1:] == (1, 1))
                and (len(dims) < 2 or dims[-1].size * itemsize >= _MIN_RUN)
            )
            position = chunk.position + first * itemsize
            yield Extent(position, chunk, dims, tensor, part.offset, direct, name, shift)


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
        for extent in whole.split(limit if whole.direct else scratch_bytes):
            read_size = extent.read_size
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


def _requests(extents: Sequence[Extent], wanted: int, limits: ReadLimits) -> list[list[Extent]]:
    """Groups extents into requests to a remote store, which each keep within `limits`.

    There are at least `wanted` requests, if the usual bounds on their length allow that.
    """
    _, scratch_bytes, request_bytes = limits
    even_share = sum(extent.span for extent in extents) // wanted
    # The limit is half of what is allowed, so that interleaved extents can share a longer request.
    limit = min(request_bytes // 2, _MAX_REQUEST_BYTES, max(_MIN_REQUEST_BYTES, even_share))
    indirect_limit = min(limit, scratch_bytes // _MAX_INTERLEAVED)
    parts = _in_file_order(
        part
        for extent in extents
        for part in _split_for_requests(extent, limit if extent.direct else indirect_limit)
    )
    gaps = list(_gaps_before(parts))
    bridged = _gaps_to_bridge(gaps, _GAP_ALLOWANCE * sum(part.span for part in parts))

    requests: list[list[Extent]] = []
    start = in_scratch = 0
    for number, (part, gap) in enumerate(zip(parts, gaps, strict=True)):
        space = 0 if part.direct else aligned(part.read_size)
        if (
            gap is None
            or (gap > 0 and number not in bridged)
            or part.position + part.span - start > (2 * limit if gap < 0 else limit)
            or in_scratch + space > scratch_bytes
        ):
            requests.append([])
            start, in_scratch = part.position, 0
        requests[-1].append(part)
        in_scratch += space
    return requests


def _split_for_requests(extent: Extent, limit: int) -> Iterator[Extent]:
    """Yields parts of at most `limit` bytes, none of which has a gap that is better skipped."""
    itemsize = extent.chunk.dtype.itemsize
    run, short_gaps = itemsize, True
    for size, step, _ in reversed(extent.dims):
        longest = _MAX_REMOTE_GAP if run < _LONG_RUN else min(_MAX_REMOTE_GAP, _GAP_ALLOWANCE * run)
        short_gaps &= step * itemsize - run <= longest
        run += (size - 1) * step * itemsize
    length = max(run, extent.read_size)
    if not extent.dims or (short_gaps and length <= limit):
        yield extent
        return
    for part in extent.slices(max(1, extent.dims[0].size * limit // length) if short_gaps else 1):
        yield from _split_for_requests(part, limit)


def _gaps_before(extents: Iterable[Extent]) -> Iterator[int | None]:
    """Yields the bytes before each extent that no earlier one spans, or None in a new file."""
    file, end = None, 0
    for extent in extents:
        if extent.chunk.file is file:
            yield extent.position - end
        else:
            file, end = extent.chunk.file, 0
            yield None
        end = max(end, extent.position + extent.span)


def _gaps_to_bridge(gaps: Sequence[int | None], allowance: float) -> set[int]:
    """Returns the numbers of the shortest gaps, as many as add up to `allowance` bytes."""
    short = ((gap, n) for n, gap in enumerate(gaps) if gap and 0 < gap <= _MAX_REMOTE_GAP)
    chosen = set()
    for gap, number in sorted(short):
        if (allowance := allowance - gap) < 0:
            break
        chosen.add(number)
    return chosen

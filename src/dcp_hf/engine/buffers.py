"""This module decides how much memory tensor data may pass through.

`BufferPool` divides `memory_budget` among threads and their buffers, and `PinnedPool` does so for a
load onto a device. `SpareBuffers` passes buffers on from one tile to the next.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from dcp_hf.engine.devices import STREAMS, PinnedRing
from dcp_hf.quant.tile_buffers import TileBuffers

# Values start at a multiple of this within a buffer, so that they can be viewed in any dtype.
ALIGNMENT = 16
# Whole tensors that share a buffer each start on a cache line.
CACHE_LINE = 64

# A read from the page cache keeps a core busy, and threads beyond the cores only queue for the GIL.
# A read from disk needs several requests in flight, however few cores there are.
CACHED_READ_THREADS = min(16, os.cpu_count() or 1)
_DISK_READ_THREADS = max(8, CACHED_READ_THREADS)
# What is read into a scratch buffer should still be in the CPU's cache when it is copied out.
_SCRATCH_BYTES = 4 << 20
# A slot should take longer to cross the bus than Python takes to plan and queue its copies.
_SLOT_BYTES = 8 << 20
# Each request in flight needs this much. Half is scratch, and obstore's buffers take about as much.
_BYTES_PER_REQUEST = 8 << 20
_LONGEST_REQUEST = 16 << 20

# The quantized data that a thread reads at a time should still be in the cache when it is decoded.
_DECODE_BATCH_BYTES = 9 << 20
# On a CPU, a tile is large enough to repay a dozen torch calls and small enough to stay cached.
_DECODE_TILE_ELEMENTS = 1 << 20
# The most memory that an element takes while it is unpacked, decoded and checked.
_DECODE_BYTES_PER_ELEMENT = 14
# More threads that decode at once would only queue for the GIL.
_DECODERS = min(8, os.cpu_count() or 1)

# A tile is small enough to be still in the CPU's cache when it is written, after its checksum.
_WRITE_TILE_BYTES = 4 << 20
# The kernel takes one write to a file at a time, so more threads would only queue.
_WRITE_THREADS = min(4, os.cpu_count() or 1)
# A thread needs this many times a tile's size: for the tile, a zero-padded copy for the checksum,
# the mapped pages of the file, and the temporaries of a cast or else two pinned slots.
_TILES_PER_WRITE_THREAD = 8

# A scan's tile is large enough to keep several reads in flight, and negligible beside a model.
SCAN_TILE_BYTES = 16 << 20
# A conversion's batch is small enough to be still in the CPU's cache when it is written. A remote
# source needs large ones to have many requests in flight, and so does a transposed matrix, which is
# read again for each of its batches.
SMALL_CONVERSION_BATCH, _LARGE_CONVERSION_BATCH = 8 << 20, 256 << 20
# A conversion writes so many files at once on a disk. The kernel takes one write to each file, and
# the files of TP ranks then find the rows that they share in the page cache. A remote store has
# threads of its own.
_CONVERSION_FILES = min(8, os.cpu_count() or 1)
_MIN_BUDGET_PER_FILE = 32 << 20

# The temporaries of `checksums.weighted_sum` take this much for each element.
_WEIGHTED_SUM_BYTES_PER_ELEMENT = 48


class ReadLimits(NamedTuple):
    """`ReadLimits` says how many threads read at once, and how much memory each may use."""

    threads: int
    scratch_bytes: int
    # The length of the longest request to a remote store. It is not used for a disk.
    request_bytes: int = 0


class WriteLimits(NamedTuple):
    """`WriteLimits` says how many threads write at once, and how much memory each may use."""

    threads: int
    tile_bytes: int
    # The budget for each thread's reads of tensors that are carried over from the source.
    source_budget: int
    # The number of values that a thread quantizes at a time.
    quantized_elements: int
    # The number of scales that all threads together keep between their two uses.
    cached_scales: int


class SyncLimits(NamedTuple):
    """`SyncLimits` says how much a weight sync may move or checksum at a time."""

    round_bytes: int
    transfer_bytes: int
    summed_elements: int


class SpareBuffers:
    """`SpareBuffers` lends buffers to threads, and keeps as many as were ever in use at once."""

    def __init__(self) -> None:
        self._idle: defaultdict[str, list[TileBuffers]] = defaultdict(list)
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self, step: str) -> Iterator[TileBuffers]:
        """Yields buffers that an earlier `step` has given back, or else new ones."""
        with self._lock:
            idle = self._idle[step]
            buffers = idle.pop() if idle else TileBuffers()
        try:
            yield buffers
        finally:
            with self._lock:
                idle.append(buffers)


class BufferPool:
    """A `BufferPool` divides one `memory_budget` among threads, and gives them their buffers."""

    # A batch of quantized data is this many times the size of the buffer for its narrow reads.
    _batches_per_scratch = 2

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._thread = threading.local()

    def thread_buffers(self) -> TileBuffers:
        """Returns the calling thread's own buffers."""
        if not hasattr(self._thread, "buffers"):
            self._thread.buffers = TileBuffers()
        buffers: TileBuffers = self._thread.buffers
        return buffers

    def thread_scratch(self, size: int) -> torch.Tensor:
        """Returns the calling thread's own scratch buffer, which its first call allocates."""
        return self.thread_buffers().take("scratch", [size])

    def for_disk_reads(self) -> ReadLimits:
        """Gives half of the budget to scratch buffers, and leaves half for casts and checks."""
        threads = max(1, min(_DISK_READ_THREADS, self.budget >> 20))
        return ReadLimits(threads, min(_SCRATCH_BYTES, self.budget // (2 * threads)))

    def for_direct_io(self) -> int:
        """Returns how much the buffers for direct I/O may take, out of the half for casts."""
        return self.budget // 8

    def for_remote_reads(self, in_flight: int, *, streams: bool) -> ReadLimits:
        """Divides the budget among at most `in_flight` requests.

        `streams` says whether the client hands over a response piece by piece. One that holds
        whole responses needs twice the memory for requests of a useful length.
        """
        least = _BYTES_PER_REQUEST if streams else 2 * _BYTES_PER_REQUEST
        threads = max(1, min(in_flight, self.budget // least))
        share = self.budget // threads
        scratch_bytes = min(_LONGEST_REQUEST, share // (2 if streams else 4))
        request_bytes = 4 * share if streams else (share - scratch_bytes) // 2
        return ReadLimits(threads, scratch_bytes, request_bytes)

    def for_quantized_batches(self, in_flight: int | None, *, cached: bool) -> tuple[int, int]:
        """Returns how many threads read quantized data, and the bytes in each one's batch.

        The batches take half of the budget, or a third from a disk, where they need not be long. A
        quarter is left to read them and a quarter to decode them. `in_flight` is the most requests
        to a remote store, or None for a disk.
        """
        wanted = in_flight or (CACHED_READ_THREADS if cached else _DISK_READ_THREADS)
        threads = max(1, min(wanted, self.budget // _BYTES_PER_REQUEST))
        if in_flight:
            return threads, min(_LONGEST_REQUEST, self.budget // (2 * threads))
        return threads, min(_DECODE_BATCH_BYTES, self.budget // (3 * threads))

    def for_quantized_reads(self, batch_bytes: int, *, streams: bool) -> ReadLimits:
        """Returns the limits within which one thread reads its batch of quantized data."""
        scratch_bytes = min(_SCRATCH_BYTES, batch_bytes // self._batches_per_scratch)
        return ReadLimits(1, scratch_bytes, 4 * batch_bytes if streams else batch_bytes)

    def for_decoding(self, threads: int) -> tuple[int, int]:
        """Returns how many of the threads may decode at once, and the elements in a tile."""
        decoders = min(threads, _DECODERS)
        elements = max(1, self.budget // 4 // (_DECODE_BYTES_PER_ELEMENT * decoders))
        return decoders, min(elements, _DECODE_TILE_ELEMENTS)

    def for_writes(self, devices: int = 0) -> WriteLimits:
        """Divides the budget among the threads of a save, which have slots for each device."""
        threads = max(1, min(_WRITE_THREADS, self.budget // (_TILES_PER_WRITE_THREAD << 20)))
        share = self.budget // (_TILES_PER_WRITE_THREAD * threads * max(1, devices))
        tile_bytes = min(_WRITE_TILE_BYTES, share) // 8 * 8
        # A value takes about 5 bytes while it is quantized, and so does a cached scale.
        return WriteLimits(
            threads, tile_bytes, self.budget // (2 * threads), tile_bytes // 4, self.budget // 32
        )

    def for_scan_reads(self) -> int:
        """Returns the budget of a scan's reader. The other half is for the tiles that it fills.

        A scan reads stored tensors to examine them, and keeps only one tile of each.
        """
        return self.budget // 2

    def for_scan_tiles(self, tensors: int) -> int:
        """Returns the bytes in each tile of a scan that reads so many tensors side by side."""
        return min(SCAN_TILE_BYTES, self.budget // (2 * tensors))

    def beside_uploads(self) -> int:
        """Returns a conversion's budget if its store needs as much again for parts in flight."""
        return self.budget // 2

    def for_conversion_files(self, files: int, *, local: bool) -> tuple[int, int]:
        """Returns how many of a conversion's files are written at once, and the budget of each.

        `local` says that both the source and the destination are on a disk.
        """
        wanted = _CONVERSION_FILES if local else 1
        threads = max(1, min(wanted, files, self.budget // _MIN_BUDGET_PER_FILE))
        return threads, self.budget // threads

    def for_conversion_batches(self, *, remote: bool) -> tuple[int, int, int]:
        """Divides the budget between a reader and two buffers that are filled and written in turn.

        It returns the reader's budget, the bytes in a usual batch, and the size of each buffer.
        """
        reading = self.budget // (2 if remote else 8)
        size = min(_LARGE_CONVERSION_BATCH, (self.budget - reading) // 2) // CACHE_LINE * CACHE_LINE
        return reading, size if remote else min(SMALL_CONVERSION_BATCH, size), size

    def for_sync(self) -> SyncLimits:
        """Gives half of the budget to a round of a weight sync, and leaves half for its casts."""
        summed = max(1, self.budget // _WEIGHTED_SUM_BYTES_PER_ELEMENT)
        return SyncLimits(self.budget // 2, self.budget // 8, summed)


class PinnedPool(BufferPool):
    """A `PinnedPool` divides the budget of a load onto a device, whose buffers form a pinned ring.

    torch rounds pinned memory up to a power of two and keeps it for reuse. So slots are cut from
    blocks of such a size, which is the same for plain and for quantized weights. `remote` says
    where the files are.
    """

    def __init__(self, budget: int, *, remote: bool) -> None:
        super().__init__(budget)
        self._remote = remote
        # Casts take no host memory. What is left is for narrow reads, or for the store's client.
        self._ring_bytes = budget // 2 if remote else budget * 3 // 4
        self._batches_per_scratch = 2 if remote else 4

    def for_disk_reads(self) -> ReadLimits:
        """Leaves room for half as many spare slots as threads, which are copied meanwhile."""
        threads = super().for_disk_reads().threads
        share = self._ring_bytes // (threads + -(-threads // 2))
        return ReadLimits(threads, round_down(min(_SLOT_BYTES, share)))

    def for_remote_reads(self, in_flight: int, *, streams: bool) -> ReadLimits:
        limits = super().for_remote_reads(in_flight, streams=streams)
        return limits._replace(scratch_bytes=round_down(limits.scratch_bytes))

    def for_quantized_batches(self, in_flight: int | None, *, cached: bool) -> tuple[int, int]:
        """Takes a whole block for a batch from a disk, since queuing its decoding takes long.

        A batch stays a little below the size of its slot, because its own size is approximate.
        """
        threads, batch_bytes = super().for_quantized_batches(in_flight, cached=cached)
        if in_flight:
            return threads, round_down(batch_bytes) * 15 // 16
        block = self._block_bytes()
        return max(1, min(threads, self._ring_bytes // block * 5 // 6)), block * 15 // 16

    def for_decoding(self, threads: int) -> tuple[int, int]:
        """Gives each stream a decode buffer. Together they take most of a budget on the device."""
        return STREAMS, max(1, self.budget * 7 // 8 // (_DECODE_BYTES_PER_ELEMENT * STREAMS))

    def ring(self, device: torch.device, threads: int, size: int) -> PinnedRing:
        """Returns a ring for so many threads, whose slots hold at least `size` bytes."""
        slot_bytes = round_up(size)
        block = max(slot_bytes, 0 if self._remote else self._block_bytes())
        # A copy takes no time beside a request, so a remote load needs no spare slots.
        wanted = threads if self._remote else 2 * threads
        slots = min(wanted, max(1, self._ring_bytes // block) * block // slot_bytes)
        return PinnedRing(device, slots, slot_bytes, block_bytes=block)

    def _block_bytes(self) -> int:
        return 2 * self.for_disk_reads().scratch_bytes


def round_down(size: int) -> int:
    """Returns the largest power of two up to `size`, but at least `ALIGNMENT`."""
    return 1 << max(size, ALIGNMENT).bit_length() - 1


def round_up(size: int) -> int:
    """Returns the smallest power of two from `size` on, but at least `ALIGNMENT`."""
    return round_down(2 * size - 1)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    """Returns `size` rounded up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


def allocate(
    shape: int | Sequence[int], dtype: torch.dtype = torch.uint8, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """Returns an uninitialized buffer that is not pinned, whatever torch's default device is."""
    return torch.empty(
        shape if isinstance(shape, int) else tuple(shape), dtype=dtype, device=device
    )


def allocate_bytes(size: int) -> memoryview:
    """Returns zeroed host memory, for data that goes to or from a store without being a tensor."""
    return memoryview(bytearray(size))

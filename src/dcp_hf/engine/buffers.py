"""This module owns the memory that tensor data passes through, and all calls to CUDA.

`BufferPool` divides `memory_budget` among threads and their buffers. `Scratch` is one thread's
buffer, with the streams that copy it to devices. `lease_snapshot_buffer` provides the memory for an
async save's snapshot, which is the only buffer that lies outside the budget.
"""

import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from dcp_hf.errors import Error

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
# Each request in flight needs this much. Half is scratch, and obstore's buffers take about as much.
_BYTES_PER_REQUEST = 8 << 20
_LONGEST_REQUEST = 16 << 20

# The quantized data that a thread reads at a time should still be in the cache when it is decoded.
_DECODE_BATCH_BYTES = 9 << 20
# On a CPU, a tile is large enough to repay a dozen torch calls and small enough to stay cached.
_DECODE_TILE_ELEMENTS = 1 << 20
# The most memory that an element takes while it is unpacked, decoded and checked.
_DECODE_BYTES_PER_ELEMENT = 14
# More threads that decode at once would only queue for the GIL, or for the device.
_CPU_DECODERS, _DEVICE_DECODERS = min(8, os.cpu_count() or 1), 2

# A tile is small enough to be still in the CPU's cache when it is written, after its checksum.
_WRITE_TILE_BYTES = 4 << 20
# The kernel takes one write to a file at a time, so more threads would only queue.
_WRITE_THREADS = min(4, os.cpu_count() or 1)
# A thread needs this many times a tile's size: for the tile, a zero-padded copy for the checksum,
# the mapped pages of the file, and the temporaries of a cast.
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


class BufferPool:
    """A `BufferPool` divides one `memory_budget` among threads, and gives them their buffers."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._thread = threading.local()

    def scratch(self, size: int, *, pinned: bool) -> "Scratch":
        """Returns a scratch buffer that the calling thread uses until it drops the buffer."""
        return Scratch(aligned(size), pinned=pinned)

    def thread_scratch(self, size: int, *, pinned: bool) -> "Scratch":
        """Returns the calling thread's own scratch buffer, which its first call allocates."""
        if not hasattr(self._thread, "scratch"):
            self._thread.scratch = Scratch(size, pinned=pinned)
        scratch: Scratch = self._thread.scratch
        return scratch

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

        The batches take half of the budget. A quarter is left to read them and a quarter to decode
        them. `in_flight` is the most requests to a remote store, or None for a disk.
        """
        wanted = in_flight or (CACHED_READ_THREADS if cached else _DISK_READ_THREADS)
        threads = max(1, min(wanted, self.budget // _BYTES_PER_REQUEST))
        largest = _LONGEST_REQUEST if in_flight else _DECODE_BATCH_BYTES
        return threads, min(largest, self.budget // (2 * threads))

    def for_quantized_reads(
        self, batch_bytes: int, *, remote: bool, streams: bool, on_cpu: bool
    ) -> ReadLimits:
        """Returns the limits within which one thread reads its batch of quantized data."""
        # A batch for a device lies on that device, which frees its share of the host's memory.
        small = on_cpu or not remote
        scratch_bytes = min(_SCRATCH_BYTES, batch_bytes // 2) if small else batch_bytes
        return ReadLimits(1, scratch_bytes, 4 * batch_bytes if streams else batch_bytes)

    def for_decoding(self, threads: int, device: torch.device) -> tuple[int, int]:
        """Returns how many of the threads may decode at once, and the elements in a tile."""
        on_cpu = device.type == "cpu"
        decoders = min(threads, _CPU_DECODERS if on_cpu else _DEVICE_DECODERS)
        elements = max(1, self.budget // 4 // (_DECODE_BYTES_PER_ELEMENT * decoders))
        return decoders, min(elements, _DECODE_TILE_ELEMENTS) if on_cpu else elements

    def for_writes(self) -> WriteLimits:
        """Divides the budget among the threads of a save."""
        threads = max(1, min(_WRITE_THREADS, self.budget // (_TILES_PER_WRITE_THREAD << 20)))
        share = self.budget // (_TILES_PER_WRITE_THREAD * threads)
        tile_bytes = min(_WRITE_TILE_BYTES, share) // 8 * 8
        # Quantizing allocates about 16 bytes for each element, and a cached scale takes 4.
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


class Scratch:
    """A `Scratch` is one thread's host buffer, which is pinned if it serves a CUDA device.

    Each thread copies to a device on a stream of its own and then waits for that stream. So one
    thread's copy overlaps the others' reads, and no buffer is refilled while it is being copied.
    """

    def __init__(self, size: int, *, pinned: bool) -> None:
        self.buffer = _host_buffer(size, pinned=pinned)
        self._device_buffers: dict[torch.device, torch.Tensor] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    @contextmanager
    def on_device(self, start: int, size: int, device: torch.device) -> Iterator[torch.Tensor]:
        """Yields some of the buffer's bytes on `device`, where they have gone in one copy.

        What the caller does with them is queued behind that copy, and has finished on exit.
        """
        data = self.buffer[start : start + size]
        if device.type == "cpu":
            yield data
            return
        if device not in self._device_buffers:
            # On this thread's stream, the caching allocator would reserve the memory for good.
            self._device_buffers[device] = allocate(len(self.buffer), device=device)
        with self._own_stream(device):
            yield copy_async(data, self._device_buffers[device][:size])

    @contextmanager
    def _own_stream(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            yield
            return
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        # The allocator may have handed out memory that queued kernels still use.
        self._streams[device].wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(self._streams[device]):
            try:
                yield
            finally:
                self._streams[device].synchronize()


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    """Returns `size` rounded up to a multiple of `alignment`."""
    return -(-size // alignment) * alignment


def allocate(
    shape: int | Sequence[int], dtype: torch.dtype = torch.uint8, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """Returns an uninitialized buffer that is not pinned, whatever torch's default device is."""
    return torch.empty((shape,) if isinstance(shape, int) else shape, dtype=dtype, device=device)


def allocate_bytes(size: int) -> memoryview:
    """Returns zeroed host memory, for data that goes to or from a store without being a tensor."""
    return memoryview(bytearray(size))


def _host_buffer(size: int, *, pinned: bool) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)


def needs_pinning(tensor: torch.Tensor) -> bool:
    """Returns whether the host buffers that exchange data with `tensor` should be pinned."""
    return tensor.is_cuda


def copy_async(values: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Copies `values` into `out`, and returns that. A copy to or from CUDA is only queued."""
    return out.copy_(values, non_blocking=values.is_cuda or out.is_cuda)


def wait_for_devices(tensors: Iterable[torch.Tensor]) -> bool:
    """Waits for all streams of the tensors' CUDA devices, and returns whether there are any."""
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    for device in devices:
        torch.cuda.synchronize(device)
    return bool(devices)


class Lease:
    """A `Lease` reserves a snapshot buffer for one async save.

    The buffer starts with the number of its latest lease, and that of the latest to have ended.
    They are kept there because a save in another process shares nothing else with this one.
    """

    # The bytes at the start of the buffer that are set aside for those two numbers.
    RESERVED = CACHE_LINE

    def __init__(self, buffer: torch.Tensor) -> None:
        self._counts = buffer[:16].view(torch.int64)
        self._counts[0] += 1
        self._number = int(self._counts[0])

    @property
    def ended(self) -> bool:
        return int(self._counts[1]) >= self._number

    def end(self) -> None:
        """Frees the buffer for the next save. Raises if another save has used it meanwhile."""
        if int(self._counts[0]) != self._number:
            raise Error("A staged state dict was saved after its memory was reused: stage it anew.")
        self._counts[1] = self._number


_snapshot_lock = threading.Lock()
# A lease that nothing refers to belongs to a save that failed before it could end the lease.
_snapshot_buffers: list[tuple[torch.Tensor, weakref.ref[Lease]]] = []


def lease_snapshot_buffer(size: int, *, pinned: bool) -> tuple[torch.Tensor, Lease]:
    """Returns at least `size` bytes of host memory, and the lease that reserves them.

    It reuses the buffer of an earlier save if that is large enough, and frees other idle buffers.
    """
    size += Lease.RESERVED
    with _snapshot_lock:
        idle = [b for b, lease in _snapshot_buffers if not _in_use(lease) and len(b) >= size]
        _drop_idle_buffers()
        if idle:
            buffer = idle[0]
        else:
            buffer = _host_buffer(size, pinned=pinned)
            buffer[: Lease.RESERVED] = 0
        lease = Lease(buffer)
        _snapshot_buffers.append((buffer, weakref.ref(lease)))
        return buffer[Lease.RESERVED :], lease


def release_snapshot_buffers() -> None:
    """Frees the snapshot buffers that no save is using."""
    with _snapshot_lock:
        _drop_idle_buffers()


def _drop_idle_buffers() -> None:
    _snapshot_buffers[:] = [entry for entry in _snapshot_buffers if _in_use(entry[1])]


def _in_use(reference: weakref.ref[Lease]) -> bool:
    return (lease := reference()) is not None and not lease.ended

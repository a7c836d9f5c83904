"""This module reads cold files and writes large ones with direct I/O, past the page cache.

Filling the page cache costs more than a fast disk's own transfer. But a direct read leaves nothing
for other ranks or for a later load, so a file is read directly only if all of this holds:

- It is on ext4 or XFS, and is not cached.
- The ranks of this host need different bytes, as they do without replicas.
- No recent load has read it directly. Such a load caches one page, at the place that it has probed.
  The next load finds that page and fills the cache, so a file in repeated use does end up cached.
- The disk proves fast enough for the page cache to be the bottleneck.

A save writes only *whole huge pages* of a file directly: aligned ranges of 2 MiB that one tile
fills. The other bytes go through the page cache, whose pages may be that large. If one of those
overlapped a direct write, flushing it could put old bytes over the new ones.

Direct I/O must be aligned in the file and in memory, and tensors are neither. Each thread therefore
copies through one huge page of its own.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from queue import Empty, LifoQueue
from typing import Self

import numpy as np

from dcp_hf.engine.tiles import Bytes
from dcp_hf.storage import mounts
from dcp_hf.storage.files import File, reopened
from dcp_hf.storage.stores.store import Store

# A buffer is one huge page, which the disk fills as a single segment.
BUFFER_BYTES = 2 << 20
# For less than this, allocating the buffers takes about as long as they save.
MIN_LOAD_BYTES = MIN_SAVE_BYTES = 32 << 20
# Shorter runs go through the page cache, which lets one call serve many of them.
MIN_RUN = 256 << 10
# This is a multiple of the usual disks' block sizes. A disk with larger blocks refuses the read.
_ALIGNMENT = 4096
# The ranks of a host may together read this multiple of the stored bytes, since all need the norms.
_MAX_OVERLAP = 1.1
# The page cache keeps up with a disk that gives a host fewer bytes per second than this.
_MIN_RATE = 1e9
# The rate is judged once the disk has been busy for so long.
_TRIAL_SECONDS = 0.25
# A launcher need not say how many ranks a host has, and few hosts have more than this.
_MOST_RANKS_PER_DISK = 8

# This writes the whole huge pages of a run at a position, and returns which of its bytes those are.
WriteDirectly = Callable[[int, Bytes], range]


class _RateTrial:
    """A `_RateTrial` times one rank's direct I/O, and stops it if the disk proves slow."""

    def __init__(self, ranks: int) -> None:
        self.stopped = False
        self._min_rate = _MIN_RATE / min(ranks, _MOST_RANKS_PER_DISK)
        self._lock = threading.Lock()
        self._in_flight = self._bytes = 0
        self._busy_seconds = self._updated = 0.0

    def stop(self) -> None:
        """Leaves the rest of the load or the save to the page cache."""
        self.stopped = True

    @contextmanager
    def timing(self, size: int) -> Iterator[None]:
        """Counts a request of `size` bytes toward the disk's rate, which leaves out idle time."""
        self._update(1, 0)
        try:
            yield
        finally:
            self._update(-1, size)

    def _update(self, started: int, size: int) -> None:
        with self._lock:
            now = time.perf_counter()
            if self._in_flight:
                self._busy_seconds += now - self._updated
            self._updated = now
            self._in_flight += started
            self._bytes += size
            seconds = self._busy_seconds
            if seconds > _TRIAL_SECONDS and self._bytes < self._min_rate * seconds:
                self.stop()


class DirectIO(_RateTrial):
    """A `DirectIO` tells the threads of one load which files to read directly.

    It withdraws them all if the disk turns out to be slow, or if a read is refused.
    """

    def __init__(self, files: Iterable[File], ranks: int) -> None:
        super().__init__(ranks)
        self._files = frozenset(files)

    @classmethod
    def choose(
        cls, probes: Iterable[tuple[File, int]], share: float, world_size: int
    ) -> Self | None:
        """Returns the choice for a load, or None if it should read only through the page cache.

        Args:
            probes: Each file that is not cached, with the position that showed this. The same load
                must probe the same positions again.
            share: The fraction that this rank needs of the stored tensors that it reads from.
            world_size: The number of ranks that load at the same time.
        """
        ranks = _ranks_on_host(world_size)
        if share * ranks > _MAX_OVERLAP:
            return None
        positions = {file: at for file, at in probes if _allows_direct_io(file.path.local)}
        for file, position in positions.items():
            with reopened(file) as descriptor:
                os.posix_fadvise(descriptor, position, 1, os.POSIX_FADV_WILLNEED)
        return cls(positions, ranks) if positions else None

    def serves(self, file: File) -> bool:
        """Tells whether the next read of the file is to be direct."""
        return not self.stopped and file in self._files


class DirectReader:
    """A `DirectReader` makes one thread's direct reads, through its buffer."""

    def __init__(self, choice: DirectIO) -> None:
        self._choice, self._buffer = choice, _huge_page()

    def read(self, descriptor: int, position: int, address: int, length: int) -> int:
        """Reads a run into memory, and returns the number of requests that this took.

        No other thread may be using the descriptor. Raises `EOFError` if the file ends too soon.
        """
        flags, requests = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            while length:
                done = self._read_some(descriptor, position, address, length)
                position, address, length = position + done, address + done, length - done
                requests += 1
        finally:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        return requests

    def _read_some(self, descriptor: int, position: int, address: int, length: int) -> int:
        """Reads as much of a run as one buffer holds, and returns how much that was."""
        skipped = position % _ALIGNMENT
        size = min(BUFFER_BYTES, skipped + length + -(skipped + length) % _ALIGNMENT)
        with self._choice.timing(size):
            filled = os.preadv(descriptor, [self._buffer[:size].data], position - skipped)
        if (done := min(length, filled - skipped)) <= 0:
            raise EOFError
        ctypes.memmove(address, self._buffer.ctypes.data + skipped, done)
        return done


class DirectWriter(_RateTrial):
    """A `DirectWriter` makes the direct writes of one rank's save, from any thread."""

    def __init__(self, world_size: int) -> None:
        super().__init__(_ranks_on_host(world_size))
        self._buffers = LifoQueue[Bytes]()

    @contextmanager
    def opened(self, store: Store, name: str) -> Iterator[WriteDirectly | None]:
        """Gives the function that writes to a file, or None to leave that to the page cache.

        The file must have its space reserved, and be written only from this host.
        """
        with ExitStack() as stack:
            with self._stopping_if_refused():
                descriptor = stack.enter_context(store.opened(name, os.O_DIRECT))
                on_disk = _allows_direct_io(Path(f"/proc/self/fd/{descriptor}"))
                # Where pages are larger than 4 KiB, the huge ones are larger than a buffer.
                if not on_disk or mmap.PAGESIZE != _ALIGNMENT:
                    self.stop()
            yield None if self.stopped else partial(self._write, descriptor)

    def _write(self, descriptor: int, position: int, data: Bytes) -> range:
        start = done = -position % BUFFER_BYTES
        with self._stopping_if_refused():
            while not self.stopped and done + BUFFER_BYTES <= len(data):
                with self._buffer() as buffer:
                    buffer[:] = data[done : done + BUFFER_BYTES]
                    with self.timing(BUFFER_BYTES):
                        written = os.pwrite(descriptor, buffer.data, position + done)
                if written < BUFFER_BYTES:
                    # The caller writes this page again, and meets the error if there is one.
                    break
                done += written
        return range(start, done) if done > start else range(0)

    @contextmanager
    def _buffer(self) -> Iterator[Bytes]:
        """Lends a buffer. Each file has new threads, so the buffers do not belong to them."""
        try:
            buffer = self._buffers.get_nowait()
        except Empty:
            buffer = _huge_page()
        yield buffer
        self._buffers.put(buffer)

    @contextmanager
    def _stopping_if_refused(self) -> Iterator[None]:
        """Swallows the error by which a file system or a disk refuses direct I/O."""
        try:
            yield
        except OSError as cause:
            if cause.errno != errno.EINVAL:
                raise
            self.stop()


def huge_page_spans(reach: range, limit: int) -> Iterator[range]:
    """Covers a range of a file with spans of whole huge pages, of at most `limit` bytes each."""
    step = limit // BUFFER_BYTES * BUFFER_BYTES
    first = reach.start // BUFFER_BYTES * BUFFER_BYTES
    return (range(at, at + step) for at in range(first, reach.stop, step))


def _huge_page() -> Bytes:
    """Returns an aligned buffer. It is one huge page, if the kernel has any."""
    # Only the aligned half of this is ever touched, so only that half takes memory.
    memory = mmap.mmap(-1, 2 * BUFFER_BYTES, mmap.MAP_PRIVATE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % BUFFER_BYTES
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, BUFFER_BYTES)
    return whole[start : start + BUFFER_BYTES]


def _ranks_on_host(world_size: int) -> int:
    """Returns how many of the ranks share this host, as torchrun tells. Otherwise all may."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return min(world_size, int(told) or world_size) if told.isdecimal() else world_size


def _allows_direct_io(path: Path | None) -> bool:
    """Tells whether a file is on a local disk whose file system also says what is cached."""
    return path is not None and mounts.magic_number(path) in (mounts.EXT4, mounts.XFS)

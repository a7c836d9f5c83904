"""This module reads cold files with direct I/O, which bypasses the page cache.

Filling the page cache costs more than a fast disk's own transfer. But a direct read leaves nothing
for other ranks or for a later load, so a file is read directly only if all of this holds:

- It is on ext4 or XFS, and is not cached.
- The ranks of this host need different bytes, as they do without replicas.
- No recent load has read it directly. Such a load caches one page, at the place that it has probed.
  The next load finds that page and fills the cache, so a file in repeated use does end up cached.
- The disk proves fast enough for the page cache to be the bottleneck.

Direct reads must be aligned in the file and in memory, and tensors are neither. Each thread
therefore reads into one huge page of its own, and copies from there.
"""

import ctypes
import fcntl
import mmap
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

import numpy as np

from dcp_hf.storage import mounts
from dcp_hf.storage.files import File, reopened

# A buffer is one huge page, which the disk fills as a single segment.
BUFFER_BYTES = 2 << 20
# For less than this, allocating the buffers takes about as long as they save.
MIN_LOAD_BYTES = 32 << 20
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


class DirectIO:
    """A `DirectIO` tells the threads of one load which files to read directly.

    It withdraws them all if the disk turns out to be slow, or if a read is refused.
    """

    def __init__(self, files: Iterable[File], ranks: int) -> None:
        self._files = frozenset(files)
        self._min_rate = _MIN_RATE / min(ranks, _MOST_RANKS_PER_DISK)
        self._lock = threading.Lock()
        self._in_flight = self._bytes = 0
        self._busy_seconds = self._updated = 0.0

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
        positions = {file: position for file, position in probes if _allows_direct_io(file)}
        for file, position in positions.items():
            with reopened(file) as descriptor:
                os.posix_fadvise(descriptor, position, 1, os.POSIX_FADV_WILLNEED)
        return cls(positions, ranks) if positions else None

    def serves(self, file: File) -> bool:
        """Tells whether the next read of the file is to be direct."""
        return file in self._files

    def stop(self) -> None:
        """Leaves the rest of the load to the page cache."""
        self._files = frozenset()

    @contextmanager
    def timing(self, size: int) -> Iterator[None]:
        """Counts a read of `size` bytes toward the disk's rate, which leaves out idle time."""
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


class DirectReader:
    """A `DirectReader` makes one thread's direct reads, through its buffer."""

    def __init__(self, choice: DirectIO) -> None:
        self._choice = choice
        # Only the aligned half of this is ever touched, so only that half takes memory.
        memory = mmap.mmap(-1, 2 * BUFFER_BYTES, mmap.MAP_PRIVATE)
        whole = np.frombuffer(memory, np.uint8)
        start = -whole.ctypes.data % BUFFER_BYTES
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE, start, BUFFER_BYTES)
        self._buffer = memoryview(memory)[start : start + BUFFER_BYTES]
        self._address = whole.ctypes.data + start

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
            filled = os.preadv(descriptor, [self._buffer[:size]], position - skipped)
        if (done := min(length, filled - skipped)) <= 0:
            raise EOFError
        ctypes.memmove(address, self._address + skipped, done)
        return done


def _ranks_on_host(world_size: int) -> int:
    """Returns how many of the ranks share this host, as torchrun tells. Otherwise all may."""
    told = os.environ.get("LOCAL_WORLD_SIZE", "")
    return min(world_size, int(told) or world_size) if told.isdecimal() else world_size


def _allows_direct_io(file: File) -> bool:
    """Tells whether a file is on a local disk whose file system also says what is cached."""
    path = file.path.local
    return path is not None and mounts.magic_number(path) in (mounts.EXT4, mounts.XFS)

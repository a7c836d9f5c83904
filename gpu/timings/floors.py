"""This module has the floors, which only move bytes between files and the device.

Each thread has a stream and two pinned buffers, so it reads or writes one while the other crosses
the bus. Buffers and streams are made before the clock starts, and no header is parsed.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product

import torch

_PAGE, _SYNC_FILE_RANGE_WRITE = 4096, 2
_sync_file_range = ctypes.CDLL(None).sync_file_range
_sync_file_range.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint]
# The file descriptor, position and length of each chunk. All threads draw on one iterator.
Chunks = Iterator[tuple[int, int, int]]


@dataclass(frozen=True)
class Setting:
    threads: int
    mebibytes: int
    direct: bool


def settings(cached: bool, small: bool) -> list[Setting]:
    """Returns the settings to tune among. A disk may need more requests in flight than cores."""
    cores = min(32, len(os.sched_getaffinity(0)))
    if small:
        return [Setting(2, 1, direct) for direct in (False, True)[: 2 - cached]]
    if cached:
        counts = sorted({max(1, cores // 4), max(1, cores // 2), cores})
        return [Setting(*each) for each in product(counts, (1, 4, 16), [False])]
    return [Setting(*each) for each in product((4, 32), (2, 8), (False, True))]


class Floor:
    """A `Floor` reads or writes whole files, which are given with their sizes."""

    def __init__(self, setting: Setting, device: torch.device) -> None:
        self._flags, self._chunk = os.O_DIRECT * setting.direct, setting.mebibytes << 20
        self._module, shape = torch.get_device_module(device), (setting.threads, 2, self._chunk)
        # Both kinds of memory start at a page, as direct I/O needs.
        if device.type == "cpu":
            memory = mmap.mmap(-1, torch.Size(shape).numel())
            self._host = torch.frombuffer(memory, dtype=torch.uint8).view(shape)
        else:
            self._host = torch.empty(shape, dtype=torch.uint8, pin_memory=True)
        self._device = torch.randint(256, shape, dtype=torch.uint8, device=device)
        self._streams = [self._module.Stream() for _ in range(setting.threads)]

    def read(self, sizes: dict[str, int]) -> None:
        descriptors = {os.open(f, os.O_RDONLY | self._flags): size for f, size in sizes.items()}
        self._run(self._read, descriptors, interleave=False)

    def write(self, sizes: dict[str, int]) -> None:
        """Writes new files, and syncs them."""
        flags = os.O_WRONLY | os.O_CREAT | self._flags
        descriptors = {os.open(file, flags, 0o644): size for file, size in sizes.items()}
        for descriptor, size in descriptors.items():
            # Direct writes that allocate blocks take a lock that the others do not.
            os.posix_fallocate(descriptor, 0, size) if self._flags else os.ftruncate(
                descriptor, size
            )
        # Buffered writes to one file take turns, so the threads work on all files at once.
        self._run(self._write, descriptors, interleave=True)

    def _run(self, work: Callable, descriptors: dict[int, int], interleave: bool) -> None:
        chunks = [
            (descriptor, position, min(self._chunk, size - position))
            for descriptor, size in descriptors.items()
            for position in range(0, size, self._chunk)
        ]
        pending = iter(sorted(chunks, key=lambda chunk: chunk[1]) if interleave else chunks)

        def thread(number: int) -> None:
            pairs = zip(self._host[number], self._device[number], strict=True)
            with self._module.stream(self._streams[number]):
                work([(h, h.numpy(), d, self._module.Event()) for h, d in pairs], pending)

        try:
            with ThreadPoolExecutor(len(self._streams)) as pool:
                list(pool.map(thread, range(len(self._streams))))
                if work == self._write:
                    list(pool.map(os.fsync, descriptors))
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    @staticmethod
    def _read(buffers: list[tuple], chunks: Chunks) -> None:
        for turn, (descriptor, position, length) in enumerate(chunks):
            host, array, device, event = buffers[turn % 2]
            event.synchronize()
            assert os.preadv(descriptor, [array], position) >= length
            device.copy_(host, non_blocking=True)
            event.record()

    @staticmethod
    def _write(buffers: list[tuple], chunks: Chunks) -> None:
        def fetch(host: torch.Tensor, _: object, device: torch.Tensor, event: torch.Event) -> None:
            host.copy_(device, non_blocking=True)
            event.record()

        fetch(*buffers[0])
        for turn, (descriptor, position, length) in enumerate(chunks):
            fetch(*buffers[1 - turn % 2])
            _, array, _, event = buffers[turn % 2]
            event.synchronize()
            whole_pages = -(-length // _PAGE) * _PAGE
            assert os.pwrite(descriptor, array[:whole_pages], position) == whole_pages
            # The disk starts on these pages now, and not at the sync.
            _sync_file_range(descriptor, position, length, _SYNC_FILE_RANGE_WRITE)


def tuned(
    candidates: list[Setting], device: torch.device, trial: Callable[[Floor], float]
) -> dict[str, Floor]:
    """Returns the two floors that `trial` finds fastest, since a trial is short."""
    times = {}
    for setting in candidates:
        try:
            times[setting] = trial(Floor(setting, device))
            print(f"   trial of {setting}: {times[setting]:.3f}")
        except OSError as error:
            if not setting.direct:
                raise
            print(f"   direct I/O is refused: {error}")
    return {f"floor, {each}": Floor(each, device) for each in sorted(times, key=times.get)[:2]}

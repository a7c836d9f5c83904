"""This module writes the bulk of a large file with direct I/O, which bypasses the page cache.

Other ranks write the same file through the page cache, whose pages may be as large as a huge page.
If such a page overlapped a direct write, flushing it would put old bytes over the new ones. So only
*blocks* are written directly: aligned ranges of a huge page's size, all of whose bytes are this
rank's. The edges of its ranges and its column shards go through the page cache.

Tiles are not aligned to blocks. Their bytes are collected in a buffer for each block, and a few
threads write the full buffers while the next tiles are being made.
"""

import ctypes
import errno
import mmap
import os
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from dcp_hf.engine.batches import Batch
from dcp_hf.engine.direct_io import BUFFER_BYTES, MIN_RUN, allows_direct_io, huge_page
from dcp_hf.engine.tiles import Bytes
from dcp_hf.planners.save.files import WriteChunk
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.threads import thread_pool

# For less than this, allocating the buffers takes about as long as they save.
_MIN_BYTES = 32 << 20
# So many writes are in flight at once.
_WRITERS = 4
# There must be buffers for those writes, and for the blocks that are being filled meanwhile. A
# budget whose eighth holds that many also has room for them beside a save's largest tiles.
_MIN_BUFFERS, _MAX_BUFFERS = 10, 16


@dataclass
class _Block:
    buffer: Bytes
    missing: int


class DirectWriter:
    """A `DirectWriter` takes the bytes of some blocks of a file from any thread, and writes them.

    Args:
        direct, cached: Descriptors on the file, with and without `O_DIRECT`.
        blocks: The numbers of the blocks. Each of their bytes must be passed to `take` once.
        buffers: The most buffers to allocate.
        writers: The threads that write full buffers.
    """

    def __init__(
        self, direct: int, cached: int, blocks: set[int], buffers: int, writers: Executor
    ) -> None:
        self._direct, self._cached, self._writers = direct, cached, writers
        self._untouched, self._unallocated = blocks, buffers
        self._filling: dict[int, _Block] = {}
        self._free: list[Bytes] = []
        self._in_flight = 0
        self._failure: BaseException | None = None
        self._changed = threading.Condition()

    def take(self, position: int, data: Bytes) -> tuple[list[tuple[int, int]], int]:
        """Takes those of the bytes that lie in its blocks.

        Returns the start and the stop in `data` of each range that is left for the caller to
        write, and the number of writes that it has started.
        """
        left: list[tuple[int, int]] = []
        start = writes = 0
        while start < len(data):
            number, offset = divmod(position + start, BUFFER_BYTES)
            stop = min(len(data), start + BUFFER_BYTES - offset)
            if block := self._block(number):
                ctypes.memmove(
                    block.buffer.ctypes.data + offset, data.ctypes.data + start, stop - start
                )
                writes += self._filled(number, block, stop - start)
            else:
                left.append((left.pop()[0] if left and left[-1][1] == start else start, stop))
            start = stop
        return left, writes

    def finish(self) -> None:
        """Waits for the writes in flight, and raises if any has failed."""
        with self._changed:
            self._changed.wait_for(lambda: not self._in_flight)
            if self._failure:
                raise self._failure
            if self._filling:
                raise AssertionError(f"Blocks {sorted(self._filling)} were filled only in part.")

    def _block(self, number: int) -> _Block | None:
        """Returns a block with its buffer, or None if all its bytes go through the page cache."""
        with self._changed:
            while number in self._untouched:
                if self._free or self._unallocated:
                    self._unallocated -= not self._free
                    buffer = self._free.pop() if self._free else huge_page()
                    self._filling[number] = _Block(buffer, BUFFER_BYTES)
                elif self._in_flight:
                    self._changed.wait()
                    continue
                # Otherwise every buffer waits for tiles that may come after this one.
                self._untouched.remove(number)
            if self._failure:
                raise self._failure
            return self._filling.get(number)

    def _filled(self, number: int, block: _Block, size: int) -> bool:
        """Counts bytes that are now in a block's buffer, and starts the write if that is full."""
        with self._changed:
            block.missing -= size
            if block.missing:
                return False
            del self._filling[number]
            self._writers.submit(self._write, number * BUFFER_BYTES, block.buffer)
            self._in_flight += 1
        return True

    def _write(self, position: int, buffer: Bytes) -> None:
        try:
            descriptor, done = self._direct, 0
            while done < len(buffer):
                try:
                    done += os.pwrite(descriptor, buffer[done:].data, position + done)
                except OSError as cause:
                    # This is how a file system or a disk refuses direct I/O.
                    if cause.errno != errno.EINVAL or descriptor == self._cached:
                        raise
                    descriptor = self._cached
        except BaseException as failure:
            self._failure = failure
        finally:
            with self._changed:
                self._free.append(buffer)
                self._in_flight -= 1
                self._changed.notify_all()


@contextmanager
def direct_writer(
    store: Store, name: str, cached: int, steps: Iterable[Batch | WriteChunk], budget: int
) -> Iterator[DirectWriter | None]:
    """Gives a writer for the blocks that a schedule fills, or None if direct I/O is of no use.

    The file must have its space reserved, and be written only from this host. `cached` is a
    descriptor on it. The writer's buffers take at most `budget` bytes.
    """
    buffers, blocks = min(_MAX_BUFFERS, budget // BUFFER_BYTES), whole_blocks(_ranges(steps))
    # Where pages are larger than 4 KiB, so are the huge ones, which would then span several blocks.
    usable = buffers >= _MIN_BUFFERS and mmap.PAGESIZE == 4096
    large = len(blocks) * BUFFER_BYTES >= _MIN_BYTES
    if not (usable and large and allows_direct_io(Path(f"/proc/self/fd/{cached}"))):
        yield None
        return
    with ExitStack() as stack:
        try:
            direct = stack.enter_context(store.opened(name, os.O_DIRECT))
        except OSError as cause:
            if cause.errno != errno.EINVAL:
                raise
            direct = cached
        writers = stack.enter_context(thread_pool(_WRITERS))
        yield (writer := DirectWriter(direct, cached, blocks, buffers, writers))
        writer.finish()


def whole_blocks(ranges: Iterable[tuple[int, int]]) -> set[int]:
    """Returns the numbers of the blocks that disjoint ranges of bytes cover completely."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, stop))
    return {
        number
        for start, stop in joined
        for number in range(-(-start // BUFFER_BYTES), stop // BUFFER_BYTES)
    }


def _ranges(steps: Iterable[Batch | WriteChunk]) -> Iterator[tuple[int, int]]:
    """Yields the start and the stop in the file of the contiguous writes of a schedule.

    Short runs of a batch are left out. They may lie far apart, and would each hold a buffer.
    """
    for step in steps:
        if isinstance(step, Batch):
            runs = ((position, stop - start) for position, start, stop in step.runs)
            yield from ((at, at + size) for at, size in runs if size >= MIN_RUN)
        elif not step.strided:
            yield step.reach.start, step.reach.stop

"""This module writes tiles straight to their places in a file that other ranks write too."""

import mmap
import os
from contextlib import suppress

from dcp_hf.engine.batches import Batch
from dcp_hf.engine.buffers import aligned
from dcp_hf.engine.direct_io import BUFFER_BYTES, WriteDirectly
from dcp_hf.engine.tiles import Bytes, Tile
from dcp_hf.storage.stores.posix import start_writeback

# For shorter runs, a system call each costs more than mapping the file does.
_MAPPED_RUN = 64 << 10
# A huge page that a mapping covers only in part takes a fault for each of its small pages.
_HUGE_PAGE = 2 << 20
# The kernel is told to start flushing a contiguous tile to disk if it is at least this large.
_WRITEBACK_BYTES = 1 << 20


class InPlaceFile:
    """An `InPlaceFile` writes tiles at their positions in an open file, from any thread.

    `shared_pages` are the numbers of the pages that another host writes too. They are written
    through the descriptor `synchronous`, because NFS widens any other write to whole pages.
    `direct` is given if the bulk of the tensors that are in memory is to bypass the page cache.
    """

    def __init__(
        self,
        descriptor: int,
        synchronous: int,
        shared_pages: frozenset[int],
        page_size: int,
        mappable: bool,
        direct: WriteDirectly | None = None,
    ) -> None:
        self._descriptor, self._synchronous = descriptor, synchronous
        self._shared_pages, self._page_size = shared_pages, page_size
        self._mappable = mappable and not shared_pages
        self._direct = direct
        self._size = os.fstat(descriptor).st_size

    def write(self, batch: Batch, data: Bytes) -> int:
        """Writes the bytes of a batch, and returns the number of requests that this took."""
        chunk, window = batch.tiles[0]
        if not batch.runs:
            return self._write_strided(chunk.position, Tile(window, chunk.dtype.itemsize, data))
        requests, direct = 0, self._direct if batch.sources else None
        for position, start, stop in batch.runs:
            run = data[start:stop]
            if chunk.strided:
                requests += self._write_run(position, run)
            elif direct and len(run) >= BUFFER_BYTES and (done := direct(position, run)):
                requests += len(done) // BUFFER_BYTES
                requests += self._write_and_flush(position, run[: done.start])
                requests += self._write_and_flush(position + done.stop, run[done.stop :])
            else:
                requests += self._write_and_flush(position, run)
        return requests

    def _write_and_flush(self, position: int, data: Bytes) -> int:
        """Works like `_write_run`, and has the kernel start flushing the bytes if they are many."""
        requests = self._write_run(position, data)
        if len(data) >= _WRITEBACK_BYTES:
            start_writeback(self._descriptor, position, len(data))
        return requests

    def _write_strided(self, tensor_start: int, tile: Tile) -> int:
        if self._mappable and tile.run_length < _MAPPED_RUN:
            self._write_through_mapping(tensor_start, tile)
            return 1
        starts, rows = tile.runs()
        return sum(map(self._write_run, (starts + tensor_start).tolist(), rows))

    def _write_through_mapping(self, tensor_start: int, tile: Tile) -> None:
        """Maps the file for this tile alone, since mapped pages count as the process's memory."""
        first = tensor_start + tile.start
        start = first - first % _HUGE_PAGE
        stop = min(aligned(tensor_start + tile.end, _HUGE_PAGE), self._size)
        with mmap.mmap(self._descriptor, stop - start, offset=start) as mapping:
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            tile.scatter(mapping, first - start)

    def _write_run(self, position: int, data: Bytes) -> int:
        """Writes contiguous bytes, and returns the number of system calls that this took."""
        if not self._shared_pages:
            return _pwrite(self._descriptor, position, data)
        head, tail, page = 0, len(data), self._page_size
        if position // page in self._shared_pages:
            head = min(tail, page - position % page)
        if (last := (position + len(data) - 1) // page) in self._shared_pages:
            tail = max(head, last * page - position)
        return (
            _pwrite(self._synchronous, position, data[:head])
            + _pwrite(self._descriptor, position + head, data[head:tail])
            + _pwrite(self._synchronous, position + tail, data[tail:])
        )


def _pwrite(descriptor: int, position: int, data: Bytes) -> int:
    """Writes all of `data`, and returns the number of system calls that this took."""
    calls = done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:].data, position + done)
        calls += 1
    return calls

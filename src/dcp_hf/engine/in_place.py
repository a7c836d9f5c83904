"""Writes a rank's strips straight to their places in files that other ranks write too."""

import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress

from dcp_hf.engine.tiles import Bytes, Tile
from dcp_hf.engine.write import TensorWriter
from dcp_hf.pieces import Window
from dcp_hf.planners.save.chunks import WriteChunk
from dcp_hf.planners.save.write_plan import InPlaceWrite
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.posix import start_writeback
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.threads import share_out

# For shorter runs, a call each costs more than mapping the file does.
_MAPPED_RUN = 64 << 10
# A huge page that a mapping covers only in part takes a fault for each of its small ones.
_HUGE_PAGE = 2 << 20


def write_in_place(
    store: Store,
    workspace: Workspace,
    patches: Sequence[InPlaceWrite],
    names: Mapping[int, str],
    outflow: TensorWriter,
    *,
    page: int,
    mappable: bool,
) -> None:
    """Leaves the files to be synced."""
    for patch in patches:
        workspace.check(store)
        with ExitStack() as stack:
            path = workspace.shard(names[patch.file])
            descriptor = synchronous = stack.enter_context(store.opened(path))
            if patch.contested:
                synchronous = stack.enter_context(store.opened(path, os.O_DSYNC))
            file = _File(outflow, descriptor, synchronous, patch.contested, page, mappable)
            # Strided strips share their pages with other ranks, and flushing those early would
            # send them out twice. They go last, while the disk is busy with the others.
            chunks = sorted(patch.chunks, key=lambda strip: strip.strided)
            tiles = ((strip, window) for strip in chunks for window in outflow.windows(strip))
            share_out(_while_running(tiles, store, workspace), file.write, outflow.threads)


def _while_running(
    tiles: Iterator[tuple[WriteChunk, Window]], store: Store, workspace: Workspace
) -> Iterator[tuple[WriteChunk, Window]]:
    for tile in tiles:
        workspace.check_now_and_then(store)
        yield tile


class _File:
    def __init__(
        self,
        outflow: TensorWriter,
        descriptor: int,
        synchronous: int,
        contested: frozenset[int],
        page: int,
        mappable: bool,
    ) -> None:
        self._outflow, self._descriptor, self._synchronous = outflow, descriptor, synchronous
        self._contested, self._page = contested, page
        self._mappable = mappable and not contested
        self._size = os.fstat(descriptor).st_size

    def write(self, tiles: Iterator[tuple[WriteChunk, Window]]) -> None:
        for strip, window in tiles:
            tile = self._outflow.take(strip, window)
            if self._mappable and tile.run < min(len(tile.data), _MAPPED_RUN):
                self._through_mapping(strip.position, tile)
                requests = 1
            else:
                starts, rows = tile.runs()
                places = (starts + strip.position).tolist()
                requests = sum(map(self._write_run, places, rows))
            if not strip.strided and len(tile.data) >= 1 << 20:
                start_writeback(self._descriptor, strip.position + tile.first, len(tile.data))
            self._outflow.count(len(tile.data), requests)

    def _through_mapping(self, position: int, tile: Tile) -> None:
        """A mapping for each tile, since mapped pages count towards the process's memory."""
        first = position + tile.first
        start, stop = (
            first - first % _HUGE_PAGE,
            -(-(position + tile.end) // _HUGE_PAGE) * _HUGE_PAGE,
        )
        with mmap.mmap(self._descriptor, min(stop, self._size) - start, offset=start) as mapping:
            with suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            tile.spread(mapping, first - start)

    def _write_run(self, position: int, data: Bytes) -> int:
        """NFS widens a write to whole pages, unless it is synchronous. Returns the calls made."""
        head, tail, page = 0, len(data), self._page
        if position // page in self._contested:
            head = min(tail, page - position % page)
        if (last := (position + len(data) - 1) // page) in self._contested:
            tail = max(head, last * page - position)
        return (
            _write(self._synchronous, position, data[:head])
            + _write(self._descriptor, position + head, data[head:tail])
            + _write(self._synchronous, position + tail, data[tail:])
        )


def _write(descriptor: int, position: int, data: Bytes) -> int:
    calls = done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:].data, position + done)
        calls += 1
    return calls

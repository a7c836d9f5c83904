"""Writes files from start to end, for which the other ranks stage their strips in the store.

A rank stages one *parcel* for each file that it does not assemble: its strips one after another,
each without its gaps. It stages all of them before it waits for anybody.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np

from dcp_hf.errors import Error
from dcp_hf.pieces import Axis, Window
from dcp_hf.storage.saving.outflow import Outflow
from dcp_hf.storage.saving.placement import ShardFile, Strip
from dcp_hf.storage.saving.tiles import Bytes, Tile
from dcp_hf.storage.saving.workspace import Workspace
from dcp_hf.storage.store import Store


def stage(
    store: Store,
    workspace: Workspace,
    parcels: Mapping[str, Sequence[Strip]],
    outflow: Outflow,
    rank: int,
) -> None:
    for file, strips in parcels.items():
        workspace.check(store)
        with store.create(workspace.parcel(rank, file)) as parcel:
            for strip in strips:
                for window in outflow.windows(strip):
                    data = outflow.take(strip, window).data
                    parcel.write(data.data)
                    outflow.count(len(data), staged=True)
    if parcels:
        workspace.announce(store, rank, "done")


def assemble(
    store: Store, workspace: Workspace, files: Sequence[ShardFile], outflow: Outflow, rank: int
) -> None:
    others = {file.name: {strip.rank for strip in file.strips} - {rank} for file in files}
    for file in sorted(files, key=lambda file: len(others[file.name])):
        workspace.check(store)
        workspace.wait_for(store, others[file.name])
        with store.create(workspace.shard(file.name)) as output:
            output.write(file.header)
            for data in _Assembly(store, workspace, file, outflow, rank).blocks():
                output.write(data.data)
                outflow.count(len(data))
        for other in others[file.name]:
            store.remove(workspace.parcel(other, file.name))


class _Assembly:
    def __init__(
        self, store: Store, workspace: Workspace, file: ShardFile, outflow: Outflow, rank: int
    ) -> None:
        self._store, self._workspace, self._file = store, workspace, file
        self._outflow, self._rank = outflow, rank
        self._buffer = np.empty(outflow.tile_bytes, np.uint8)
        self._parcel_at: dict[Strip, int] = {}
        ends: Counter[int] = Counter()
        for strip in file.strips:
            self._parcel_at[strip] = ends[strip.rank]
            ends[strip.rank] += strip.size

    def blocks(self) -> Iterator[Bytes]:
        """The file's tensors. Each block lasts until the next is asked for."""
        for _, group in groupby(self._file.strips, lambda strip: strip.name):
            waiting = list(group)[::-1]
            numel, itemsize = waiting[0].numel, waiting[0].dtype.itemsize
            begun: list[Strip] = []
            for low in range(0, numel, length := len(self._buffer) // itemsize):
                high = min(numel, low + length)
                while waiting and waiting[-1].view.offset < high:
                    begun.append(waiting.pop())
                begun = [strip for strip in begun if strip.view.last >= low]
                yield self._block(begun, low, high, itemsize)

    def _block(self, strips: list[Strip], low: int, high: int, itemsize: int) -> Bytes:
        for strip in strips:
            for tile in self._tiles(strip, low, high):
                if tile.run == (high - low) * itemsize:
                    return tile.data
                tile.spread(self._buffer, tile.first - low * itemsize)
        return self._buffer[: (high - low) * itemsize]

    def _tiles(self, strip: Strip, low: int, high: int) -> Iterator[Tile]:
        if strip.rank == self._rank:
            for window in self._outflow.window(strip).clip(0, low, high):
                yield self._outflow.take(strip, window)
            return
        axes = tuple(Axis(size, 0, step, 0) for size, step in reversed(strip.view.axes))
        windows = list(Window((strip.view.offset,), axes, 0).packed().clip(0, low, high))
        if not windows:
            return
        itemsize, first = strip.dtype.itemsize, min(window.offset for window in windows)
        size = (max(window.local.last for window in windows) + 1 - first) * itemsize
        parcel = self._workspace.parcel(strip.rank, self._file.name)
        start = self._parcel_at[strip] + first * itemsize
        staged = self._store.read(parcel, start, start + size)
        if len(staged) != size:
            raise Error(
                f"{self._store.label}/{parcel} was cut short: check the store, and save again."
            )
        for window in windows:
            shape, strides = (
                [a.size for a in window.axes],
                [a.stride * itemsize for a in window.axes],
            )
            at = (window.offset - first) * itemsize
            values = np.ndarray(shape, f"u{itemsize}", staged, at, strides).ravel()
            yield Tile(window, itemsize, values.view(np.uint8))

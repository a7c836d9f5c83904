"""Stages a rank's parcels, and assembles its parts from its own strips and others' parcels.

A rank stages everything before it waits for anybody.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from dcp_hf.engine.tiles import Tile
from dcp_hf.engine.write import TensorWriter
from dcp_hf.pieces import Window
from dcp_hf.planners.save.chunks import WriteChunk, sweep
from dcp_hf.planners.save.write_plan import Part, StagedChunks
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.threads import share_out


class Assembly:
    def __init__(
        self,
        store: Store,
        workspace: Workspace,
        outflow: TensorWriter,
        rank: int,
        names: Mapping[int, str],
    ) -> None:
        self._names = names
        self._store, self._workspace, self._outflow, self._rank = store, workspace, outflow, rank
        # By file and number, for the parts of uploads.
        self.receipts: dict[tuple[int, int], str] = {}

    def stage(self, parcels: Mapping[int, StagedChunks]) -> None:
        store, workspace = self._store, self._workspace
        for file, parcel in parcels.items():
            name = workspace.parcel(self._rank, file)
            workspace.put_staged(store, name, parcel.size, partial(self._staged, parcel))
            self._outflow.count(parcel.size, staged=True)
        if parcels:
            workspace.announce(store, self._rank, "done")

    def assemble(self, parts: Sequence[Part], uploads: Mapping[int, str]) -> None:
        """`uploads` has the upload of each file that has several parts."""
        store, workspace = self._store, self._workspace
        for waiting in (False, True):
            batch = [part for part in parts if bool(part.suppliers) == waiting]
            workspace.wait_for(store, {rank for part in batch for rank in part.suppliers})
            if store.part_sizes:
                share_out(batch, partial(self._upload, store, uploads), store.in_flight)
                continue
            for part in batch:
                workspace.check(store)
                store.stream(
                    workspace.shard(self._names[part.file]),
                    len(part.span),
                    partial(self._blocks, part),
                )
                self._outflow.count(len(part.span) - len(part.header))
                for supplier in part.suppliers:
                    workspace.drop_staged(store, workspace.parcel(supplier, part.file))

    def _upload(self, store: Store, uploads: Mapping[int, str], parts: Iterator[Part]) -> None:
        assert store.part_sizes is not None
        buffer = bytearray()
        for part in parts:
            self._workspace.check_now_and_then(store)
            if len(buffer) < len(part.span):
                buffer = bytearray(max(len(part.span), store.part_sizes.best))
            data, name = (
                memoryview(buffer)[: len(part.span)],
                self._workspace.shard(self._names[part.file]),
            )
            data[: len(part.header)] = part.header
            self._fill(data, part, part.span, list(part.chunks))
            if part.number:
                receipt = store.put_part(name, uploads[part.file], part.number, data)
                self.receipts[part.file, part.number] = receipt
            else:
                store.stream(name, len(data), partial(iter, [data]))
            self._outflow.count(len(data) - len(part.header))

    def _staged(self, parcel: StagedChunks) -> Iterator[memoryview]:
        for strip, span in parcel.chunks:
            self._workspace.check_now_and_then(self._store)
            for window in self._outflow.windows(strip, span):
                yield self._outflow.take(strip, window).data.data

    def _blocks(self, part: Part) -> Iterator[bytes | memoryview]:
        yield part.header
        buffer, rest = bytearray(self._outflow.tile_bytes), part.span[len(part.header) :]
        spans = (rest[at : at + len(buffer)] for at in range(0, len(rest), len(buffer)))
        for span, chunks in sweep(list(part.chunks), spans):
            self._fill(buffer, part, span, chunks)
            yield memoryview(buffer)[: len(span)]

    def _fill(
        self, buffer: bytearray | memoryview, part: Part, span: range, chunks: list[WriteChunk]
    ) -> None:
        """With those bytes of the file's tensors."""
        # By rank: each window with its first byte in the parcel.
        staged: defaultdict[int, list[tuple[WriteChunk, Window, int]]] = defaultdict(list)
        for strip in chunks:
            if (origin := part.chunks[strip]) is None:
                for window in self._outflow.windows(strip, span):
                    tile = self._outflow.take(strip, window)
                    tile.spread(buffer, strip.position + tile.first - span.start)
            else:
                for window in strip.packed(span):
                    at = origin + window.offset * strip.dtype.itemsize
                    staged[strip.rank].append((strip, window, at))

        def fetch(rank: int) -> None:
            for strip, tile in self._unpack(self._workspace.parcel(rank, part.file), staged[rank]):
                tile.spread(buffer, strip.position + tile.first - span.start)

        self._store.each(fetch, staged)

    def _unpack(
        self, parcel: str, wanted: list[tuple[WriteChunk, Window, int]]
    ) -> Iterator[tuple[WriteChunk, Tile]]:
        """Windows that are neighbors in a file are neighbors in a parcel, and share a request."""
        sizes = [window.numel * strip.dtype.itemsize for strip, window, _ in wanted]
        for run in _runs(
            [range(at, at + size) for (*_, at), size in zip(wanted, sizes, strict=True)]
        ):
            fetched = self._workspace.fetch(self._store, parcel, run.start, run.stop)
            content = np.frombuffer(fetched, np.uint8)
            for (strip, window, at), size in zip(wanted, sizes, strict=True):
                if at in run:
                    data = content[at - run.start :][:size]
                    yield strip, Tile(window, strip.dtype.itemsize, data)


def _runs(spans: list[range]) -> list[range]:
    runs: list[range] = []
    for span in sorted(spans, key=lambda each: each.start):
        joined = runs and runs[-1].stop == span.start
        runs.append(range(runs.pop().start, span.stop) if joined else span)
    return runs

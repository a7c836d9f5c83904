"""This module writes the files into which ranks cannot all write in place.

Such a file has *parts*, each of which one rank assembles and writes from start to end: the whole
file, or on an object store one part of a multipart upload. Ranks that hold other bytes of a part
first *stage* their chunks in the save's workspace, in one file for each rank and checkpoint file.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from io import BytesIO

import numpy as np

from dcp_hf.engine.buffers import allocate_bytes
from dcp_hf.engine.tiles import Tile, TileSource
from dcp_hf.pieces import Window
from dcp_hf.planners.save.files import WriteChunk, sweep
from dcp_hf.planners.save.write_plan import Part, StagedChunks
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.threads import share_out

# A window of another rank's chunk, with the bytes that it takes in that rank's staged file.
_StagedWindow = tuple[WriteChunk, Window, range]


class Assembler:
    """An `Assembler` stages one rank's chunks and assembles its parts.

    `tiles` supplies the rank's own bytes, and `names` has the name of each file by its number.
    """

    def __init__(
        self, tiles: TileSource, store: Store, workspace: Workspace, names: Mapping[int, str]
    ) -> None:
        self._tiles, self._store, self._workspace, self._names = tiles, store, workspace, names
        self._receipts: dict[tuple[int, int], str] = {}

    def stage(self, rank: int, by_file: Mapping[int, StagedChunks]) -> None:
        """Writes the chunks that other ranks will assemble, and tells them that it has."""
        store, workspace = self._store, self._workspace
        for file, staged in by_file.items():
            content = partial(self._staged_content, staged)
            workspace.put_staged(store, workspace.chunks_file(rank, file), staged.size, content)
            self._tiles.count(staged.size, staged=True)
        if by_file:
            workspace.announce(store, rank, "done")

    def assemble(
        self, parts: Sequence[Part], uploads: Mapping[int, str]
    ) -> dict[tuple[int, int], str]:
        """Writes the parts, beginning with those that need nothing from other ranks.

        `uploads` has the id of the upload of each file that has several parts. The result has the
        store's receipt for each of those parts, by the numbers of its file and part.
        """
        store = self._store
        for needs_others in (False, True):
            group = [part for part in parts if bool(part.suppliers) == needs_others]
            self._workspace.wait_for(store, {rank for part in group for rank in part.suppliers})
            if store.part_sizes:
                share_out(group, partial(self._upload, uploads), store.in_flight)
            else:
                for part in group:
                    self._stream(part)
        return self._receipts

    def _staged_content(self, staged: StagedChunks) -> Iterator[memoryview]:
        for chunk, span in staged.chunks:
            self._workspace.check_periodically(self._store)
            for window in self._tiles.windows(chunk, span):
                yield self._tiles.make_tile(chunk, window).data.data

    def _upload(self, uploads: Mapping[int, str], parts: Iterator[Part]) -> None:
        """Does one thread's work, which is to upload one part at a time."""
        for part in parts:
            self._workspace.check_periodically(self._store)
            self._upload_part(uploads, part)
            self._tiles.count(len(part.span) - len(part.header))

    def _upload_part(self, uploads: Mapping[int, str], part: Part) -> None:
        """Assembles a part in memory, and sends it in one request."""
        store, name = self._store, self._workspace.shard(self._names[part.file])
        data = BytesIO(bytes(len(part.span)))
        data.write(part.header)
        self._fill(data.getbuffer(), part, part.span, list(part.chunks))
        if part.number:
            receipt = store.put_part(name, uploads[part.file], part.number, data)
            self._receipts[part.file, part.number] = receipt
        else:
            store.stream(name, len(part.span), partial(iter, [data.getbuffer()]))

    def _stream(self, part: Part) -> None:
        """Writes a part that is a whole file, and removes what was staged for it."""
        store, workspace = self._store, self._workspace
        workspace.check(store)
        name = workspace.shard(self._names[part.file])
        store.stream(name, len(part.span), partial(self._file_content, part))
        self._tiles.count(len(part.span) - len(part.header))
        for supplier in part.suppliers:
            workspace.drop_staged(store, workspace.chunks_file(supplier, part.file))

    def _file_content(self, part: Part) -> Iterator[bytes | memoryview]:
        yield part.header
        buffer, rest = allocate_bytes(self._tiles.tile_bytes), part.span[len(part.header) :]
        spans = (rest[at : at + len(buffer)] for at in range(0, len(rest), len(buffer)))
        for span, chunks in sweep(list(part.chunks), spans):
            self._fill(buffer, part, span, chunks)
            yield buffer[: len(span)]

    def _fill(self, buffer: memoryview, part: Part, span: range, chunks: list[WriteChunk]) -> None:
        """Fills `buffer` with the tensor data that lies in `span` of the part's file."""
        own: list[WriteChunk] = []
        by_rank: defaultdict[int, list[_StagedWindow]] = defaultdict(list)
        for chunk in chunks:
            if (staged_at := part.chunks[chunk]) is None:
                own.append(chunk)
            else:
                for window in chunk.packed(span):
                    start = staged_at + window.offset * chunk.dtype.itemsize
                    staged = range(start, start + window.numel * chunk.dtype.itemsize)
                    by_rank[chunk.rank].append((chunk, window, staged))
        self._tiles.fill(buffer, span, own)

        def fetch(rank: int) -> None:
            for chunk, tile in self._fetch(
                self._workspace.chunks_file(rank, part.file), by_rank[rank]
            ):
                tile.scatter(buffer, chunk.position + tile.start - span.start)

        self._store.each(fetch, by_rank)

    def _fetch(self, name: str, wanted: list[_StagedWindow]) -> Iterator[tuple[WriteChunk, Tile]]:
        """Reads tiles from the staged file `name`.

        Windows that are neighbors in the checkpoint are neighbors there too, and share a request.
        """
        for request in _joined([staged for _, _, staged in wanted]):
            fetched = self._workspace.fetch(self._store, name, request.start, request.stop)
            content = np.frombuffer(fetched, np.uint8)
            for chunk, window, staged in wanted:
                if staged.start in request:
                    data = content[staged.start - request.start :][: len(staged)]
                    yield chunk, Tile(window, chunk.dtype.itemsize, data)


def _joined(spans: list[range]) -> list[range]:
    """Returns the ranges in ascending order, with those that adjoin joined into one."""
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        adjoins = joined and joined[-1].stop == span.start
        joined.append(range(joined.pop().start, span.stop) if adjoins else span)
    return joined

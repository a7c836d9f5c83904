"""Writes a checkpoint as another stack's files. The ranks, if several, take them in turn."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial

from dcp_hf.conversion import manifest, ranks
from dcp_hf.conversion.commit import Commit, Workspace
from dcp_hf.conversion.manifest import Manifest
from dcp_hf.conversion.streaming import Segment, Streamer, length_of, segments_of
from dcp_hf.conversion.survey import Survey, total_size
from dcp_hf.layouts.stack import Stack
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.options import progress_bar, world_size
from dcp_hf.storage.report import Report
from dcp_hf.storage.saving.side_files import DESCRIBING, side_files
from dcp_hf.storage.stores.store import Store


class Outward:
    def __init__(self, checkpoint: Checkpoint, stack: Stack, store: Store, budget: int) -> None:
        self._checkpoint, self._stack, self._store = checkpoint, stack, store
        # A store may hold as much again, for the parts that it has in flight.
        self._streamer = Streamer(checkpoint, stack.source.catalog, budget // 2)
        self._files = stack.files()
        self._own = self._files[ranks.own_rank() :: world_size()]
        self._commit: Commit | None = None

    def run(self, *, overwrite: bool, progress: bool | None) -> Report:
        started, stack = time.perf_counter(), self._stack
        survey = Survey.union(ranks.on_each(lambda: Survey.of(stack.source, self._own)))
        unused = survey.unused(stack)
        try:
            workspace = ranks.on_first(lambda: self._begin(survey, overwrite=overwrite))
            results = ranks.on_each(lambda: self._write(workspace, progress))
            sizes = {name: size for written, _, _ in results for name, size in written.items()}
            ranks.on_first(lambda: self._finish(sizes))
        except BaseException:
            if self._commit:
                self._commit.abort()
            raise
        return Report(
            bytes_needed=sum(sizes.values()),
            bytes_moved=sum(moved for _, moved, _ in results),
            bytes_staged=0,
            requests=sum(requests for *_, requests in results),
            seconds=time.perf_counter() - started,
            missing=[],
            unused=unused,
            inexact=sorted(survey.inexact),
            carried=sorted(survey.kept),
        )

    def _begin(self, survey: Survey, *, overwrite: bool) -> Workspace:
        stack, beside = self._stack, side_files(self._checkpoint.side_folder())
        self._documents = {n: text for n, text in beside if survey.quantised or n not in DESCRIBING}
        self._documents |= stack.documents()
        small = [name for name in self._documents if name != stack.gate]
        names = [*(file.name for file in self._files), *small, manifest.NAME, stack.gate]
        source, options = stack.source, asdict(stack.options)
        config = source.config(quantised=survey.quantised)
        record = Manifest(stack.name, options, source.shard_size, names, config, survey.kept)
        self._documents[manifest.NAME] = record.encode()
        with self._store.explained():
            self._commit = Commit(self._store, names, overwrite=overwrite)
        return self._commit.workspace

    def _write(
        self, workspace: Workspace, progress: bool | None
    ) -> tuple[dict[str, int], int, int]:
        """The files' sizes, and the bytes and requests that reading them took."""
        sizes = {}
        expected = (total_size([file]) for file in self._own)
        with progress_bar(progress, "Converting", expected) as advance, self._store.explained():
            for file in self._own:
                segments = segments_of(file)
                size = sizes[file.name] = length_of(segments)
                blocks = partial(self._blocks, segments, advance)
                self._store.stream(workspace.file(file.name), size, blocks)
        return sizes, self._streamer.transfer.bytes_moved, self._streamer.transfer.requests

    def _blocks(
        self, segments: list[Segment], advance: Callable[[int], object]
    ) -> Iterator[bytes | memoryview]:
        for block in self._streamer.blocks(segments):
            yield block
            advance(0 if isinstance(block, bytes) else len(block))

    def _finish(self, sizes: dict[str, int]) -> None:
        assert self._commit is not None
        with self._store.explained():
            self._commit.finish(sizes, self._documents)

"""Writes a checkpoint as another stack's files. The ranks, if several, take them in turn."""

import os
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from dcp_hf.config_overrides import generation
from dcp_hf.conversion import ranks
from dcp_hf.conversion.commit import Commit, write_file
from dcp_hf.conversion.manifest import Manifest
from dcp_hf.conversion.streaming import Segment, Streamer, length_of, segments_of
from dcp_hf.conversion.survey import Survey, total_size
from dcp_hf.engine.read import TensorReader
from dcp_hf.engine.ties import check_ties
from dcp_hf.engine.tiling import finish_verifying
from dcp_hf.engine.verifying import Verifier
from dcp_hf.errors import Error
from dcp_hf.layouts.framework import File, Framework
from dcp_hf.planners.load.rank_plan import Tie
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.commit import interrupts
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.options import own_rank, progress_bar, world_size
from dcp_hf.storage.report import Report
from dcp_hf.storage.side_files.kinds import DESCRIBING
from dcp_hf.storage.side_files.search import side_files
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.threads import share_out

# On a disk, several files are written at a time: the kernel takes one write to each, and TP ranks'
# files then find the rows that they share in the page cache. A store has its own threads.
_FILES = min(8, os.cpu_count() or 1)
_FILE_SHARE = 32 << 20

_TIED = (
    "config.json ties these, but they differ, and the head would be lost. Set tie_word_embeddings "
    "to false there:"
)
_SHARED = (
    "In this layout MTP uses the model's embedding and head. Its own differ from those, and are "
    "left out:"
)


class Outward:
    def __init__(self, checkpoint: Checkpoint, stack: Framework, store: Store, budget: int) -> None:
        self._checkpoint, self._stack, self._store = checkpoint, stack, store
        # A store may hold as much again, for the parts that it has in flight.
        self._budget = budget if store.is_local else budget // 2
        self._files = stack.files()
        self._own = self._files[own_rank() :: world_size()]
        self._commit: Commit | None = None
        self._verifier = Verifier()

    def run(self, *, overwrite: bool, progress: bool | None) -> Report:
        started, stack = time.perf_counter(), self._stack
        survey = Survey.union(ranks.on_each(lambda: Survey.of(stack.source, self._own)))
        unused = survey.unused(stack)
        ranks.on_first(lambda: self._compare_copies(survey, unused))
        try:
            workspace = ranks.on_first(lambda: self._begin(survey, overwrite=overwrite))
            results = ranks.on_each(lambda: self._write(workspace, progress))
            sizes = {name: size for written, _, _ in results for name, size in written.items()}
            sums = ranks.on_each(self._verifier.unfinished)
            ranks.on_first(lambda: finish_verifying(self._checkpoint, sums, self._budget))
            ranks.on_first(lambda: self._finish(sizes))
        except BaseException:
            if self._commit:
                self._commit.abort()
                interrupts.deliver()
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

    def _compare_copies(self, survey: Survey, unused: list[str]) -> None:
        """Those that are left out because the stack uses the embedding or the head for them."""
        source, transfer = self._stack.source, TensorReader(self._checkpoint, self._budget // 2)
        architecture, copies = source.architecture, list[Tie]()
        embedding, head = map(architecture.name, ("embedding", "head"))

        def tie(name: str, original: str, cause: str) -> Tie:
            first, second = map(source.weight, (original, name))
            return Tie(first, second, range(first.shape[0]), cause)

        if head in unused and embedding in source.catalog.names:
            check_ties(source.catalog, transfer, [tie(head, embedding, _TIED)], self._budget)
        for name in unused if any(map(architecture.mtp.holds, survey.kept)) else ():
            if (original := architecture.mtp.original(name)) and original in source.catalog.names:
                copies.append(tie(name, original, _SHARED))
        try:
            check_ties(source.catalog, transfer, copies, self._budget)
        except Error as error:
            if not str(error).startswith(_SHARED):
                raise
            # No option could keep them, and the model's own predictions do not depend on them.
            warnings.warn(str(error), stacklevel=1)

    def _begin(self, survey: Survey, *, overwrite: bool) -> Workspace:
        stack, offered = self._stack, side_files(self._checkpoint.side_folder())
        beside = [file for file in offered if survey.quantized or file.name not in DESCRIBING]
        documents = stack.documents()
        small = [name for name in documents if name != stack.gate]
        names = [*(file.name for file in self._files), *small, stack.gate]
        source, options = stack.source, asdict(stack.options)
        config = source.config(quantized=survey.quantized)
        record = Manifest(stack.name, options, source.shard_size, names, config, survey.kept)
        stored, saved = self._checkpoint.stored_config, self._checkpoint.config
        given = (each.fields for each in self._checkpoint.overrides if not each.whole)
        stated = {name: value for fields in given for name, value in fields.items()}
        amend = partial(generation.amended, stored=stored, saved=saved, stated=stated)
        with self._store.explained():
            self._commit = Commit(
                self._store, record, documents, beside, amend, overwrite=overwrite
            )
        interrupts.defer(self.run.__name__)
        return self._commit.workspace

    def _write(
        self, workspace: Workspace, progress: bool | None
    ) -> tuple[dict[str, int], int, int]:
        """The files' sizes, and the bytes and requests that reading them took."""
        sizes, transfers, lock = {}, list[TensorReader](), threading.Lock()
        local = self._store.is_local and isinstance(self._checkpoint.folder, Path)
        threads = max(1, min(_FILES if local else 1, len(self._own), self._budget // _FILE_SHARE))

        def blocks(streamer: Streamer, segments: list[Segment]) -> Iterator[bytes | memoryview]:
            for block in streamer.blocks(segments):
                yield block
                with lock:
                    advance(0 if isinstance(block, bytes) else len(block))

        def work(files: Iterator[File]) -> None:
            catalog = self._stack.source.catalog
            streamer = Streamer(self._checkpoint, catalog, self._budget // threads, self._verifier)
            transfers.append(streamer.transfer)
            for file in files:
                with lock:
                    segments = segments_of(file)
                size = sizes[file.name] = length_of(segments)
                content = partial(blocks, streamer, segments)
                write_file(self._store, workspace, file.name, size, content)

        expected = (total_size([file]) for file in self._own)
        try:
            interrupts.deliver()
            with progress_bar(progress, "Converting", expected) as advance, self._store.explained():
                if self._own:
                    workspace.join(self._store)
                share_out(self._own, work, threads)
        except BaseException:
            with suppress(OSError):
                workspace.stop(self._store)
            raise
        if self._commit:
            interrupts.defer(self.run.__name__)
        moved = sum(each.bytes_moved for each in transfers)
        return sizes, moved, sum(each.requests for each in transfers)

    def _finish(self, sizes: dict[str, int]) -> None:
        assert self._commit is not None
        interrupts.deliver()
        with self._store.explained():
            self._commit.finish(sizes)

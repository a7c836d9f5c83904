"""This module writes a checkpoint in another framework's layout.

The layout's files are dealt out to the ranks in turn, and each is streamed from the source to the
destination. The first rank runs the transaction that makes them the folder's content.
"""

import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

from dcp_hf.config_overrides import generation
from dcp_hf.conversion import ranks
from dcp_hf.conversion.checks import SourceUsage, total_size
from dcp_hf.conversion.manifest import Manifest
from dcp_hf.conversion.streaming import Segment, Streamer, length_of, segments_of
from dcp_hf.conversion.transaction import ConversionTransaction, write_file
from dcp_hf.engine.buffers import BufferPool
from dcp_hf.engine.checksums import Verifier
from dcp_hf.engine.read import TensorReader, verify_across_ranks
from dcp_hf.engine.report import Report
from dcp_hf.engine.ties import check_ties
from dcp_hf.errors import Error
from dcp_hf.layouts.framework import Framework, FrameworkFile
from dcp_hf.planners.load.plan import Tie
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.commit.transaction import defer_interrupt, deliver_interrupt
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.options import own_rank, progress_bar, world_size
from dcp_hf.storage.side_files.search import QUANTIZATION_FILES
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.threads import share_out

_UNEQUAL_TIED = (
    "config.json ties these, but they differ, and the head would be lost. Set tie_word_embeddings "
    "to false there:"
)
_UNEQUAL_MTP = (
    "In this layout MTP uses the model's embedding and head. Its own differ from those, and are "
    "left out:"
)


class _Written(NamedTuple):
    """A `_Written` says what one rank has written, and what reading it from the source took."""

    sizes: dict[str, int]
    bytes_read: int
    requests: int


class Exporter:
    """An `Exporter` runs one conversion to another framework's layout. Every rank makes one."""

    def __init__(
        self, checkpoint: Checkpoint, framework: Framework, store: Store, budget: int
    ) -> None:
        self._checkpoint, self._framework, self._store = checkpoint, framework, store
        self._budget = budget if store.is_local else BufferPool(budget).beside_uploads()
        self._files = framework.files()
        self._own_files = self._files[own_rank() :: world_size()]
        self._transaction: ConversionTransaction | None = None
        self._verifier: Verifier | None = None

    def run(self, *, overwrite: bool, progress: bool | None) -> Report:
        """Checks, writes and commits the files. All ranks must call it together."""
        started, framework = time.perf_counter(), self._framework
        usage = SourceUsage.union(
            ranks.on_each(lambda: SourceUsage.of(framework.source, self._own_files))
        )
        unused = usage.unused(framework)
        ranks.on_first(lambda: self._compare_copies(usage, unused))
        try:
            workspace = ranks.on_first(lambda: self._begin(usage, overwrite=overwrite))
            results = ranks.on_each(lambda: self._write(workspace, progress))
            sizes = {name: size for result in results for name, size in result.sizes.items()}
            sums = ranks.on_each(lambda: self._verifier.unfinished() if self._verifier else {})
            ranks.on_first(lambda: verify_across_ranks(self._checkpoint, sums, self._budget))
            ranks.on_first(lambda: self._publish(sizes))
        except BaseException:
            if self._transaction:
                self._transaction.abort()
                deliver_interrupt()
            raise
        return Report(
            bytes_needed=sum(sizes.values()),
            bytes_moved=sum(result.bytes_read for result in results),
            bytes_staged=0,
            requests=sum(result.requests for result in results),
            seconds=time.perf_counter() - started,
            missing=[],
            unused=unused,
            inexact=sorted(usage.inexact),
            carried=sorted(usage.kept),
        )

    def _compare_copies(self, usage: SourceUsage, unused: list[str]) -> None:
        """Checks the tensors that the layout leaves out as copies of the embedding or the head."""
        source, checkpoint = self._framework.source, self._checkpoint
        architecture, copies = source.architecture, list[Tie]()
        embedding, head = map(architecture.name, ("embedding", "head"))

        def tie(name: str, original: str, cause: str) -> Tie:
            first, second = map(source.weight, (original, name))
            return Tie(first, second, range(first.shape[0]), cause)

        if head in unused and embedding in source.catalog.names:
            check_ties(
                checkpoint, source.catalog, [tie(head, embedding, _UNEQUAL_TIED)], self._budget
            )
        for name in unused if any(map(architecture.mtp.holds, usage.kept)) else ():
            if (original := architecture.mtp.original(name)) and original in source.catalog.names:
                copies.append(tie(name, original, _UNEQUAL_MTP))
        try:
            check_ties(checkpoint, source.catalog, copies, self._budget)
        except Error as error:
            if not str(error).startswith(_UNEQUAL_MTP):
                raise
            # No option could keep them, and the model's own predictions do not depend on them.
            warnings.warn(str(error), stacklevel=1)

    def _begin(self, usage: SourceUsage, *, overwrite: bool) -> Workspace:
        """Starts the transaction, on the first rank."""
        framework, available = self._framework, self._checkpoint.side_files()
        copied = [
            file for file in available if usage.quantized or file.name not in QUANTIZATION_FILES
        ]
        documents = framework.documents()
        small = [name for name in documents if name != framework.commit_marker]
        names = [*(file.name for file in self._files), *small, framework.commit_marker]
        source, options = framework.source, asdict(framework.options)
        config = source.config(quantized=usage.quantized)
        manifest = Manifest(framework.name, options, source.shard_size, names, config, usage.kept)
        stored, saved = self._checkpoint.stored_config, self._checkpoint.config
        given = (override.fields for override in self._checkpoint.overrides if not override.whole)
        stated = {name: value for fields in given for name, value in fields.items()}
        amend = partial(generation.amended, stored=stored, saved=saved, stated=stated)
        with self._store.translating_errors():
            self._transaction = ConversionTransaction(
                self._store, manifest, documents, copied, amend, overwrite=overwrite
            )
        defer_interrupt(self.run.__name__)
        return self._transaction.workspace

    def _write(self, workspace: Workspace, progress: bool | None) -> _Written:
        """Writes this rank's files. If that fails, it stops the other ranks."""
        sizes, readers, lock = {}, list[TensorReader](), threading.Lock()
        local = self._store.is_local and not self._checkpoint.folder.is_remote
        threads, budget = BufferPool(self._budget).for_conversion_files(
            len(self._own_files), local=local
        )

        def blocks(streamer: Streamer, segments: list[Segment]) -> Iterator[bytes | memoryview]:
            for block in streamer.blocks(segments):
                yield block
                with lock:
                    advance(0 if isinstance(block, bytes) else len(block))

        def work(files: Iterator[FrameworkFile]) -> None:
            catalog = self._framework.source.catalog
            streamer = Streamer(self._checkpoint, catalog, budget, self._verifier)
            readers.append(streamer.reader)
            for file in files:
                with lock:
                    segments = segments_of(file)
                size = sizes[file.name] = length_of(segments)
                content = partial(blocks, streamer, segments)
                write_file(self._store, workspace, file.name, size, content)

        expected = (total_size([file]) for file in self._own_files)
        try:
            self._verifier = Verifier.of(self._checkpoint)
            deliver_interrupt()
            with (
                progress_bar(progress, "Converting", expected) as advance,
                self._store.translating_errors(),
            ):
                if self._own_files:
                    workspace.join(self._store)
                share_out(self._own_files, work, threads)
        except BaseException:
            with suppress(OSError):
                workspace.stop(self._store)
            raise
        if self._transaction:
            defer_interrupt(self.run.__name__)
        bytes_read = sum(reader.bytes_moved for reader in readers)
        return _Written(sizes, bytes_read, sum(reader.requests for reader in readers))

    def _publish(self, sizes: dict[str, int]) -> None:
        assert self._transaction is not None
        deliver_interrupt()
        with self._store.translating_errors():
            self._transaction.publish(sizes)

"""This module runs one rank's `WritePlan`: it casts tensors, checksums them and writes them.

`TensorWriter.run` is the entry. Large chunks of the plan are split into tiles of a few megabytes,
and small ones are joined into batches of that size (`batches.py`). `TensorWriter._make` casts a
batch and checksums it, after `downloads.py` has brought it from its device, if it is on one.
`in_place.py` then writes it into a file that other ranks may be writing too. Where that is not
possible, as on an object store, `assembly.py` takes the tiles instead.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch

from dcp_hf.catalog import Cast, cast_between
from dcp_hf.engine.assembly import Assembler
from dcp_hf.engine.batches import Batch, cast_batch, placement_of, schedule
from dcp_hf.engine.buffers import BufferPool
from dcp_hf.engine.carried import SourceReader, SourceReads
from dcp_hf.engine.devices import wait_for_devices
from dcp_hf.engine.direct_io import BUFFER_BYTES, MIN_SAVE_BYTES, DirectWriter, huge_page_spans
from dcp_hf.engine.downloads import Downloaded, Downloader, Values
from dcp_hf.engine.in_place import InPlaceFile
from dcp_hf.engine.quantize import Quantizer
from dcp_hf.engine.terms import TermCollector, Terms
from dcp_hf.engine.tiles import Bytes, Tile
from dcp_hf.pieces import Window
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.save.files import WriteChunk
from dcp_hf.planners.save.write_plan import InPlaceWrite, WritePlan
from dcp_hf.quant.decoding import scale_values
from dcp_hf.quant.encoding import check_exponents, stored_scales
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.options import world_size
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.threads import share_out
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

# An upload has many threads, whose parts already take the budget. So their batches are small.
_ASSEMBLED_BATCH_BYTES = 256 << 10
_HOST = torch.device("cpu")

# These are the batches of each file of one `WritePlan`, with all else that they depend on.
Schedules = dict[int, tuple[object, list[Batch | WriteChunk]]]


class Destination(NamedTuple):
    """A `Destination` says where one rank writes the files that its plan refers to by number."""

    store: Store
    workspace: Workspace
    rank: int
    # The name of each file.
    names: Mapping[int, str]
    # The id of the multipart upload of each file that has several parts.
    uploads: Mapping[int, str]
    # Whether the files may be written through memory mappings, or with direct I/O.
    mappable: bool


class TensorWriter:
    """A `TensorWriter` writes one rank's part of a save, with buffers of `budget` bytes.

    Args:
        plan: What the rank is to write.
        copies: For each region of the rank's local plan, where its values are in `tensors`.
        tensors: The rank's local tensors. Their devices are synchronized here.
        source: The checkpoint from which the plan carries over tensors, if it does.
        budget: The most host memory that buffers may take, in bytes.
        schedules: What earlier writers of this plan have worked out. The writer adds to it.
        compared: The stored tensors whose CRCs the coordinator compares with others.

    Attributes:
        bytes_needed, bytes_moved, bytes_staged, requests, inexact: Totals so far, as in `Report`.
        receipts: The store's receipt for each uploaded part, by the numbers of its file and part.
    """

    def __init__(
        self,
        plan: WritePlan,
        copies: Sequence[Copy],
        tensors: LocalTensors,
        source: Checkpoint | None,
        budget: int,
        schedules: Schedules,
        compared: Iterable[str],
    ) -> None:
        self.bytes_needed = self.bytes_moved = self.bytes_staged = self.requests = 0
        self.inexact = {encoding.weight.name for encoding in plan.encodings}
        self.receipts: dict[tuple[int, int], str] = {}
        self._plan, self._copies, self._tensors, self._source = plan, copies, tensors, source
        self._memory = [local.tensor for local in tensors]
        self._placements, self._schedules = list(map(placement_of, tensors)), schedules
        self._pool = BufferPool(budget)
        # The optimizer's kernels may still be queued, on any stream.
        devices = wait_for_devices(self._memory)
        self._limits = limits = self._pool.for_writes(len(devices))
        self._downloader = Downloader(devices, limits)
        self.tile_bytes = limits.tile_bytes
        self._source_reader: SourceReader | None = None
        self._quantizer: Quantizer | None = None
        if plan.encodings:
            elements = limits.quantized_elements
            sizes = elements, elements * limits.threads, limits.cached_scales
            self._quantizer = Quantizer(plan.encodings, copies, tensors, self._open_source, *sizes)
        self._collector = TermCollector(compared)
        self._advance: Callable[[int], object] = lambda size: None
        self._lock = threading.Lock()

    def run(self, destination: Destination, advance: Callable[[int], object]) -> None:
        """Writes all that the plan has. `advance` is called, under a lock, with each batch's size.

        A rank stages what other ranks need before it waits for theirs, so ranks cannot deadlock.
        """
        self._advance = advance
        with self._downloader.open():
            self._write_all(destination)

    def _write_all(self, destination: Destination) -> None:
        plan, (store, workspace, rank, names, uploads, *_) = self._plan, destination
        if self._quantizer and (sent := self._quantizer.exchange(store, workspace, rank)):
            self.count(sent, staged=True)
        # These are not written. The coordinator compares their CRCs with those of the written ones.
        for chunk in plan.tied_checks:
            for window in self.windows(chunk):
                self.make_tile(chunk, window)

        parts = plan.all_parts()
        assembler = Assembler(self, store, workspace, names) if plan.staged or parts else None
        if assembler:
            assembler.stage(rank, plan.staged)
        # With tiles this large, a buffer for each thread takes at most an eighth of the budget.
        large = plan.size >= MIN_SAVE_BYTES and self.tile_bytes >= BUFFER_BYTES
        direct = DirectWriter(world_size()) if large and destination.mappable else None
        for write in plan.in_place:
            self._write_in_place(destination, write, direct)
        if plan.in_place and plan.several_hosts:
            store.sync_files(workspace.shard(names[write.file]) for write in plan.in_place)
        if assembler:
            self.receipts = assembler.assemble(parts, uploads)

    @property
    def terms(self) -> Terms:
        """This rank's terms of the checksums."""
        return self._collector.terms()

    def source_reads(self) -> SourceReads | None:
        """Describes what this rank has read from the source, or returns None if nothing."""
        return self._source_reader.summary() if self._source_reader else None

    def count(self, size: int, requests: int = 1, *, staged: bool = False) -> None:
        """Adds written bytes to the totals. They are `staged` if another rank will read them."""
        with self._lock:
            self.bytes_moved += size
            self.bytes_staged += size * staged
            self.requests += requests

    def windows(self, chunk: WriteChunk, span: range | None = None) -> Iterator[Window]:
        """Yields the window of each of the chunk's tiles, or of those in `span` of its file."""
        whole = Window.of(chunk.view) if chunk.region is None else self._copies[chunk.region].window
        limit = self.tile_bytes // chunk.dtype.itemsize
        quantizer = self._quantizer_of(chunk)
        block_row = quantizer.block_row_size(chunk.name) if quantizer else None
        # Replicas may each have been given only a range of the copy to write.
        reach = chunk.reach
        span = range(max(span.start, reach.start), min(span.stop, reach.stop)) if span else reach
        for window in chunk.clip(whole, span):
            if block_row is None or block_row > limit:
                yield from window.split(limit)
                continue
            # If a tile ended within a row of scale blocks, the next would read that row again.
            step = limit // block_row * block_row
            for start in range(window.start[0] // step * step, window.last(0) + 1, step):
                yield from window.clip(0, start, start + step)

    def make_tile(self, chunk: WriteChunk, window: Window) -> Tile:
        """Returns the bytes to store for a window, and adds them to their tensor's checksum.

        The tile is valid until this thread makes the next one.
        """
        return Tile(window, chunk.dtype.itemsize, self._make_alone(self._batch_of(chunk, window)))

    def fill(self, buffer: memoryview, span: range, chunks: list[WriteChunk]) -> None:
        """Puts the chunks' bytes that lie in `span` of their file into a buffer of that span."""
        inside, at_edges = list[WriteChunk](), list[WriteChunk]()
        for chunk in chunks:
            reach = chunk.reach
            (inside if span.start <= reach.start and reach.stop <= span.stop else at_edges).append(
                chunk
            )
        steps = self._steps(inside, min(self.tile_bytes, _ASSEMBLED_BATCH_BYTES))
        out = np.frombuffer(buffer, np.uint8)
        for batch in self._batches([*steps, *at_edges], span):
            data = self._make_alone(batch)
            for position, start, stop in batch.runs:
                out[position - span.start :][: stop - start] = data[start:stop]
            if not batch.runs:
                ((chunk, window),) = batch.tiles
                tile = Tile(window, chunk.dtype.itemsize, data)
                tile.scatter(buffer, chunk.position + tile.start - span.start)

    def _make_alone(self, batch: Batch) -> Bytes:
        """Returns the result of `_make` for a batch, without fetching any other ahead."""
        for _, downloaded in self._downloader.fetch([batch], self):
            data = self._make(batch, downloaded)
            if downloaded:
                # An assembler has more threads than the ring has slots, so none may keep one.
                data = self._scratch().numpy()[: len(data)]
                data[:] = downloaded.data
        return data

    def _batches(
        self, steps: Iterable[Batch | WriteChunk], span: range | None = None
    ) -> Iterator[Batch]:
        """Yields the batches of a schedule, and the tiles of its chunks that lie in `span`."""
        for step in steps:
            if isinstance(step, Batch):
                yield step
            else:
                yield from (self._batch_of(step, window) for window in self.windows(step, span))

    def _aligned_batches(self, steps: Iterable[Batch | WriteChunk]) -> Iterator[Batch]:
        """Works like `_batches`, but ends tiles where the file's huge pages do, for direct I/O."""
        for step in steps:
            if isinstance(step, Batch) or step.strided or self._tensor_of(step) is None:
                yield from self._batches([step])
            else:
                for span in huge_page_spans(step.reach, self.tile_bytes):
                    yield from self._batches([step], span)

    def _batch_of(self, chunk: WriteChunk, window: Window) -> Batch:
        """Returns the batch that has only this tile."""
        return Batch.of(chunk, window, self._tensor_of(chunk))

    def _tensor_of(self, chunk: WriteChunk) -> int | None:
        """Returns the number of the local tensor that holds a chunk's values as they are."""
        if chunk.region is None or self._quantizer_of(chunk):
            return None
        copy = self._copies[chunk.region]
        as_is = self._placements[copy.tensor] and not (copy.shift or copy.scales)
        return copy.tensor if as_is else None

    def _make(self, batch: Batch, downloaded: Downloaded | None) -> Bytes:
        """Returns a batch's bytes, checksummed. They are valid until this thread's next batch."""
        tensors, inexact = self._memory, False
        if downloaded:
            data, inexact = downloaded
        elif not batch.sources or self._placements[batch.sources[0][0]] != (_HOST, batch.dtype):
            data, inexact = self._converted(batch)
        elif (own := batch.in_memory(tensors)) is not None:
            data = own
        elif len(batch.tiles) == 1:
            data, inexact = self._converted(batch)
        else:
            data = self._scratch().numpy()[: batch.edges[-1]]
            batch.pack(tensors, data)
        if self._collector.add(batch, data) and not batch.tiles[0][0].tied_origin:
            with self._lock:
                if inexact:
                    self.inexact.update(chunk.name for chunk, _ in batch.tiles)
                self.bytes_needed += len(data)
                self._advance(len(data))
        return data

    @torch.inference_mode()
    def _converted(self, batch: Batch) -> tuple[Bytes, bool]:
        """Returns a batch's bytes by way of torch on the host, and `Values.inexact`."""
        values, shift, inexact = self.values_of(batch)
        if not (values.is_cpu and values.is_contiguous()) or values.dtype != batch.dtype or shift:
            out = self._scratch()[: batch.edges[-1]].view(batch.dtype).view(values.shape)
            values = cast_batch(batch, values, out, shift)
        return values.as_strided([values.numel()], [1]).view(torch.uint8).numpy(), inexact

    def device_of(self, batch: Batch) -> torch.device:
        """Returns the device on which a batch's values are, or are computed."""
        chunk = batch.tiles[0][0]
        if quantizer := self._quantizer_of(chunk):
            return quantizer.device_of(chunk.name)
        if chunk.region is None:
            return _HOST
        return self._memory[self._copies[chunk.region].tensor].device

    def values_of(self, batch: Batch) -> Values:
        """Returns a batch's values. On a device, the kernels that compute them are only queued."""
        values, shift, computed = self._values(batch)
        rounded = bool(shift) or cast_between(values.dtype, batch.dtype) is Cast.ROUNDED
        return Values(values, shift, computed or rounded)

    def _values(self, batch: Batch) -> tuple[torch.Tensor, float, bool]:
        """Returns a batch's values, what is to be added to them, and whether they are computed."""
        if batch.sources:
            return batch.values(self._memory), 0.0, False
        ((chunk, window),) = batch.tiles
        if quantizer := self._quantizer_of(chunk):
            return quantizer.read(chunk.name, window, self._pool.thread_buffers()), 0.0, False
        if chunk.region is None:
            values, dequantized = self._open_source().read(
                chunk, window, self._pool.thread_buffers()
            )
            return values, 0.0, dequantized
        copy = self._copies[chunk.region]
        values = self._tensors.read(copy, window)
        if copy.scales:
            scales = scale_values(values)
            if copy.scales.power_of_two:
                check_exponents(chunk.name, scales)
            values = stored_scales(chunk.name, scales, chunk.dtype)
        return values, copy.shift, self._tensors[copy.tensor].computed

    def _scratch(self) -> torch.Tensor:
        return self._pool.thread_scratch(self.tile_bytes)

    def _quantizer_of(self, chunk: WriteChunk) -> Quantizer | None:
        """Returns the quantizer, if it has to make the chunk's quantized data or scales."""
        return self._quantizer if self._quantizer and chunk.name in self._quantizer.stored else None

    def _open_source(self) -> SourceReader:
        with self._lock:
            if self._source_reader is None:
                assert self._source is not None
                self._source_reader = SourceReader(self._source, self._limits.source_budget)
            return self._source_reader

    def _write_in_place(
        self, destination: Destination, write: InPlaceWrite, direct: DirectWriter | None
    ) -> None:
        """Writes this rank's chunks straight to their places in one file. It does not sync it."""
        store, workspace = destination.store, destination.workspace
        workspace.check(store)

        def work(assigned: Iterator[Batch]) -> None:
            for batch, downloaded in self._downloader.fetch(assigned, self):
                workspace.check_periodically(store)
                data = self._make(batch, downloaded)
                self.count(len(data), file.write(batch, data))

        with ExitStack() as stack:
            path = workspace.shard(destination.names[write.file])
            descriptor = synchronous = stack.enter_context(store.opened(path))
            if write.contested:
                synchronous = stack.enter_context(store.opened(path, os.O_DSYNC))
            write_directly = stack.enter_context(direct.opened(store, path)) if direct else None
            file = InPlaceFile(
                descriptor,
                synchronous,
                write.contested,
                self._plan.page_size,
                destination.mappable,
                write_directly,
            )
            cut = self._aligned_batches if write_directly else self._batches
            share_out(cut(self._schedule(write)), work, self._limits.threads)

    def _schedule(self, write: InPlaceWrite) -> list[Batch | WriteChunk]:
        """Returns the batches of one file, unless an earlier save has left them."""
        # One write plan can come with other copies, as DCP's default planner hides strides and ties
        # until after planning.
        form = self.tile_bytes, self._placements, self._copies
        known = self._schedules.get(write.file)
        if known is None or known[0] != form:
            with gc_paused():
                steps = self._steps(write.chunks, self.tile_bytes)
            known = self._schedules[write.file] = form, steps
        return known[1]

    def _steps(self, chunks: list[WriteChunk], batch_bytes: int) -> list[Batch | WriteChunk]:
        computed = self._quantizer.stored if self._quantizer else ()
        return schedule(chunks, self._copies, self._placements, computed, batch_bytes)

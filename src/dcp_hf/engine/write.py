"""This module runs one rank's `WritePlan`: it casts tensors, checksums them and writes them.

`TensorWriter.run` is the entry. Each chunk of the plan is split into tiles of a few megabytes.
`TensorWriter.make_tile` brings a tile to the host, casts it and checksums it. `_InPlaceFile` then
writes it into a file that other ranks may be writing too. Where that is not possible, as on an
object store, `assembly.py` takes the tiles instead.
"""

import mmap
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch

from dcp_hf.catalog import Cast, cast_between
from dcp_hf.engine.assembly import Assembler
from dcp_hf.engine.buffers import BufferPool, aligned, allocate, wait_for_devices
from dcp_hf.engine.carried import SourceReader, SourceReads
from dcp_hf.engine.casts import cast_into
from dcp_hf.engine.checksums import crc_term
from dcp_hf.engine.quantize import Quantizer
from dcp_hf.engine.tiles import Bytes, Tile
from dcp_hf.pieces import Window
from dcp_hf.planners.save.files import WriteChunk
from dcp_hf.planners.save.write_plan import InPlaceWrite, WritePlan
from dcp_hf.quant.decoding import scale_values
from dcp_hf.quant.encoding import check_exponents, stored_scales
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.posix import start_writeback
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.threads import share_out
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

# For shorter runs, a system call each costs more than mapping the file does.
_MAPPED_RUN = 64 << 10
# A huge page that a mapping covers only in part takes a fault for each of its small pages.
_HUGE_PAGE = 2 << 20
# The kernel is told to start flushing a contiguous tile to disk if it is at least this large.
_WRITEBACK_BYTES = 1 << 20
_WIDEN_THE_FILE = "save with a wider dtype"


class Destination(NamedTuple):
    """A `Destination` says where one rank writes the files that its plan refers to by number."""

    store: Store
    workspace: Workspace
    rank: int
    # The name of each file.
    names: Mapping[int, str]
    # The id of the multipart upload of each file that has several parts.
    uploads: Mapping[int, str]
    # Whether the files may be written through memory mappings.
    mappable: bool


class TensorWriter:
    """A `TensorWriter` writes one rank's part of a save, with buffers of `budget` bytes.

    Args:
        plan: What the rank is to write.
        copies: For each region of the rank's local plan, where its values are in `tensors`.
        tensors: The rank's local tensors. Their devices are synchronized here.
        source: The checkpoint from which the plan carries over tensors, if it does.
        budget: The most host memory that buffers may take, in bytes.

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
    ) -> None:
        self.bytes_needed = self.bytes_moved = self.bytes_staged = self.requests = 0
        self.inexact = {encoding.weight.name for encoding in plan.encodings}
        self.receipts: dict[tuple[int, int], str] = {}
        self._plan, self._copies, self._tensors, self._source = plan, copies, tensors, source
        self._pool = BufferPool(budget)
        self._limits = limits = self._pool.for_writes()
        self.tile_bytes = limits.tile_bytes
        self._source_reader: SourceReader | None = None
        self._quantizer: Quantizer | None = None
        if plan.encodings:
            sizes = limits.quantized_elements, limits.cached_scales
            self._quantizer = Quantizer(plan.encodings, copies, tensors, self._open_source, *sizes)
        # The terms are kept by tile, so that one which is made again for a retry counts once.
        self._terms: dict[tuple[str, str, int], int] = {}
        self._advance: Callable[[int], object] = lambda size: None
        self._lock = threading.Lock()
        # The optimizer's kernels may still be queued, on any stream.
        self._pinned = wait_for_devices(local.tensor for local in tensors)

    def run(self, destination: Destination, advance: Callable[[int], object]) -> None:
        """Writes all that the plan has. `advance` is called, under a lock, with each tile's size.

        A rank stages what other ranks need before it waits for theirs, so ranks cannot deadlock.
        """
        plan, (store, workspace, rank, names, uploads, *_) = self._plan, destination
        self._advance = advance
        if self._quantizer and (sent := self._quantizer.exchange(store, workspace, rank)):
            self.count(sent, staged=True)
        # These are not written. The coordinator compares their checksums with the written ones.
        for chunk in plan.tied_checks:
            for window in self.windows(chunk):
                self.make_tile(chunk, window)

        parts = plan.all_parts()
        assembler = Assembler(self, store, workspace, names) if plan.staged or parts else None
        if assembler:
            assembler.stage(rank, plan.staged)
        for write in plan.in_place:
            self._write_in_place(destination, write)
        if plan.in_place and plan.several_hosts:
            store.sync_files(workspace.shard(names[write.file]) for write in plan.in_place)
        if assembler:
            self.receipts = assembler.assemble(parts, uploads)

    @property
    def terms(self) -> dict[tuple[str, str], int]:
        """This rank's term of each tensor's CRC, for `checksums.crc_of_terms`.

        A key is the stored tensor's name, with "" for what was written, or else with the name of
        the tied weight in the model that was only checksummed.
        """
        terms: defaultdict[tuple[str, str], int] = defaultdict(int)
        for (name, tied, _), term in self._terms.items():
            terms[name, tied] ^= term
        return terms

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

    @torch.inference_mode()
    def make_tile(self, chunk: WriteChunk, window: Window) -> Tile:
        """Returns the bytes to store for a window, and adds them to their tensor's checksum.

        The tile is valid until this thread makes the next one.
        """
        values, shift, inexact = self._values(chunk, window)
        inexact |= bool(shift) or cast_between(values.dtype, chunk.dtype) is Cast.ROUNDED
        if not (values.is_cpu and values.is_contiguous()) or values.dtype != chunk.dtype or shift:
            values = self._cast_to_host(chunk, values, shift)
        data = values.as_strided([values.numel()], [1]).view(torch.uint8).numpy()
        tile = Tile(window, chunk.dtype.itemsize, data)
        term = crc_term(tile, chunk.numel * tile.itemsize)
        with self._lock:
            key = (chunk.name, chunk.tied_origin, window.start[0])
            if not chunk.tied_origin and key not in self._terms:
                if inexact:
                    self.inexact.add(chunk.name)
                self.bytes_needed += len(data)
                self._advance(len(data))
            self._terms[key] = term
        return tile

    def _values(self, chunk: WriteChunk, window: Window) -> tuple[torch.Tensor, float, bool]:
        """Returns a window's values, what is to be added to them, and whether they are computed."""
        if quantizer := self._quantizer_of(chunk):
            return quantizer.read(chunk.name, window), 0.0, False
        if chunk.region is None:
            values, dequantized = self._open_source().read(chunk, window)
            return values, 0.0, dequantized
        copy = self._copies[chunk.region]
        values = self._tensors.read(copy, window)
        if copy.scales:
            scales = scale_values(values)
            if copy.scales.power_of_two:
                check_exponents(chunk.name, scales)
            values = stored_scales(chunk.name, scales, chunk.dtype)
        return values, copy.shift, self._tensors[copy.tensor].computed

    def _cast_to_host(self, chunk: WriteChunk, values: torch.Tensor, shift: float) -> torch.Tensor:
        """Returns `values + shift` in the stored dtype, contiguous in this thread's buffer."""
        buffer = self._pool.thread_scratch(self.tile_bytes, pinned=self._pinned).buffer
        out = buffer[: values.numel() * chunk.dtype.itemsize].view(chunk.dtype).view(values.shape)
        if values.is_cpu:
            cast_into(chunk.name, values, out, shift, _WIDEN_THE_FILE)
            return out
        # The device reorders and casts, so that the stored bytes cross the bus in one piece.
        on_device = allocate(values.shape, chunk.dtype, values.device)
        cast_into(chunk.name, values, on_device, shift, _WIDEN_THE_FILE)
        return out.copy_(on_device)

    def _quantizer_of(self, chunk: WriteChunk) -> Quantizer | None:
        """Returns the quantizer, if it has to make the chunk's quantized data or scales."""
        return self._quantizer if self._quantizer and chunk.name in self._quantizer.stored else None

    def _open_source(self) -> SourceReader:
        with self._lock:
            if self._source_reader is None:
                assert self._source is not None
                self._source_reader = SourceReader(self._source, self._limits.source_budget)
            return self._source_reader

    def _write_in_place(self, destination: Destination, write: InPlaceWrite) -> None:
        """Writes this rank's chunks straight to their places in one file. It does not sync it."""
        store, workspace = destination.store, destination.workspace
        workspace.check(store)

        def windows() -> Iterator[tuple[WriteChunk, Window]]:
            # Strided chunks share their pages with other ranks, and flushing those early would
            # send them out twice. They go last, while the disk is busy with the others.
            for chunk in sorted(write.chunks, key=lambda chunk: chunk.strided):
                for window in self.windows(chunk):
                    workspace.check_periodically(store)
                    yield chunk, window

        def work(assigned: Iterator[tuple[WriteChunk, Window]]) -> None:
            for chunk, window in assigned:
                tile = self.make_tile(chunk, window)
                self.count(len(tile.data), file.write(chunk, tile))

        with ExitStack() as stack:
            path = workspace.shard(destination.names[write.file])
            descriptor = synchronous = stack.enter_context(store.opened(path))
            if write.contested:
                synchronous = stack.enter_context(store.opened(path, os.O_DSYNC))
            file = _InPlaceFile(
                descriptor,
                synchronous,
                write.contested,
                self._plan.page_size,
                destination.mappable,
            )
            share_out(windows(), work, self._limits.threads)


class _InPlaceFile:
    """An `_InPlaceFile` writes tiles at their positions in an open file, from any thread.

    `shared_pages` are the numbers of the pages that another host writes too. They are written
    through the descriptor `synchronous`, because NFS widens any other write to whole pages.
    """

    def __init__(
        self,
        descriptor: int,
        synchronous: int,
        shared_pages: frozenset[int],
        page_size: int,
        mappable: bool,
    ) -> None:
        self._descriptor, self._synchronous = descriptor, synchronous
        self._shared_pages, self._page_size = shared_pages, page_size
        self._mappable = mappable and not shared_pages
        self._size = os.fstat(descriptor).st_size

    def write(self, chunk: WriteChunk, tile: Tile) -> int:
        """Writes a tile of the chunk, and returns the number of requests that this took."""
        if self._mappable and tile.run_length < min(len(tile.data), _MAPPED_RUN):
            self._write_through_mapping(chunk.position, tile)
            requests = 1
        else:
            starts, rows = tile.runs()
            requests = sum(map(self._write_run, (starts + chunk.position).tolist(), rows))
        if not chunk.strided and len(tile.data) >= _WRITEBACK_BYTES:
            start_writeback(self._descriptor, chunk.position + tile.start, len(tile.data))
        return requests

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

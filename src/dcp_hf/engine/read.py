"""Carries out a rank's plan: threads take batches of blocks in file order and read them.

Blocks that can go straight into a tensor do. The others pass through one buffer per thread, and
those buffers together stay within the memory budget. A target with staging is read on its own,
so that at most one tensor's stand-ins exist at a time. From a remote store, a batch is one request.
Quantized weights come after the others, and have the budget to themselves.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import starmap

import torch

from dcp_hf.engine.buffers import Scratch, aligned
from dcp_hf.engine.dequantize import Moves, dequantize
from dcp_hf.engine.verifying import Verifier
from dcp_hf.storage.blocks import Block, blocks_of
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import File, in_page_cache, reopened
from dcp_hf.storage.remote.inflow import Inflow
from dcp_hf.storage.remote.ranges import requests_for
from dcp_hf.storage.scatter import Rows, Scatter
from dcp_hf.storage.stores.store import REQUESTS
from dcp_hf.storage.threads import share_out
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors, local_view, wait_for_devices

# Each batch costs a handover of the GIL, so fewer are better, as long as every thread gets enough
# turns for them all to finish together.
_BATCH_BYTES = (4 << 20, 32 << 20)
_TURNS, _REMOTE_TURNS = 8, 2
# What is read into scratch should still be in the CPU's cache when it is copied out.
_SCRATCH_BYTES = 4 << 20
# So should what is read to be summed, wherever it goes.
_SUMMED_BYTES = 4 << 20
# A cached read keeps a core busy, and threads beyond the cores only queue for the GIL. A read from
# disk wants several requests in flight, however few the cores.
_CACHED_THREADS = min(16, os.cpu_count() or 1)
_THREADS = max(8, _CACHED_THREADS)
# What a request in flight may take: half is scratch, and obstore's buffers come close to the rest.
_REQUEST_SHARE = 8 << 20
# The codes that a thread reads at a time should still be in the cache when they are decoded.
_LOT_BYTES = 9 << 20
# S3 serves some 5,500 requests a second under a prefix, which this many in flight already exceed.
# The ranks of a large job therefore each keep fewer, and make them longer.
_JOB_REQUESTS, _FEWEST_REQUESTS, _LONGEST_REQUEST = 2048, 8, 16 << 20


class TensorReader:
    """`advance` is told, under a lock, of each batch of needed bytes as it arrives.

    `ranks` is how many are reading at the same time. A `verifier` is shown whatever is read of
    tensors that have checksums, and may serve several transfers.
    """

    def __init__(
        self, checkpoint: Checkpoint, budget: int, ranks: int = 1, verifier: Verifier | None = None
    ) -> None:
        self._verifier = verifier
        self._in_flight = max(_FEWEST_REQUESTS, min(REQUESTS, _JOB_REQUESTS // ranks))
        self.bytes_needed = self.bytes_moved = self.bytes_staged = self.requests = 0
        self.advance: Callable[[int], object] = lambda size: None
        self._checkpoint, self._budget = checkpoint, budget
        self._threads = max(1, min(_THREADS, budget >> 20))
        # The other half is for what a cast or a check allocates.
        self._scratch_bytes = min(_SCRATCH_BYTES, budget // (2 * self._threads))
        self._lock = threading.Lock()

    @torch.inference_mode(False)
    @torch.no_grad()
    def fill(self, copies: Iterable[Copy], tensors: LocalTensors) -> None:
        # Kernels that initialize the tensors may still be queued, on any stream.
        wait_for_devices(local.tensor for local in tensors)
        direct: Moves = []
        by_staged_tensor: defaultdict[int, list[Copy]] = defaultdict(list)
        for copy in copies:
            if (local := tensors[copy.tensor]).staged:
                by_staged_tensor[copy.tensor].append(copy)
            else:
                direct.append((copy, local.tensor))
        self._move(direct)
        for own in by_staged_tensor.values():
            staged = self.bytes_staged - self.bytes_needed
            self._move([(copy, tensors.destination(copy)) for copy in own])
            self.bytes_staged = staged + self.bytes_needed
        tensors.flush()

    def _move(self, moves: Moves) -> None:
        self._run(self._blocks(each for each in moves if not each[0].weight))
        if not (encoded := sorted((each for each in moves if each[0].weight), key=self._place)):
            return
        (middle, _), staged = encoded[len(encoded) // 2], self.bytes_staged - self.bytes_needed
        assert middle.weight is not None
        file, position, *_ = chunk = self._checkpoint.chunks(middle.weight.qdata.name)[0]
        if remote := self._streaming(file) is not None:
            threads = self._in_flight
        else:
            threads = (
                _CACHED_THREADS if self._cached(file, position + chunk.size // 2) else _THREADS
            )
        # Half of the budget is for the lots, and a quarter each to read and to decode them.
        threads = max(1, min(threads, self._budget // _REQUEST_SHARE))
        lot = min(_LONGEST_REQUEST if remote else _LOT_BYTES, self._budget // (2 * threads))
        wait_for_devices(tensor for _, tensor in encoded)
        self._decode(encoded, partial(self._read_alone, lot=lot), threads, lot)
        self.bytes_staged = staged + self.bytes_needed

    def _decode(self, moves: Moves, read: Callable[[Moves], None], threads: int, lot: int) -> None:
        dequantize(moves, read, threads=threads, lot=lot, benches=self._budget // 4)

    def _streaming(self, file: File) -> bool | None:
        """Whether the bodies of requests arrive piece by piece. None for a file on a disk."""
        return file.path.streams if file.path.is_remote else None

    def _cached(self, file: File, position: int) -> bool:
        return in_page_cache(file, position)

    def _read_alone(self, moves: Moves, *, lot: int) -> None:
        blocks, scratch_bytes = _in_file_order(self._blocks(moves)), min(_SCRATCH_BYTES, lot // 2)
        if (streams := self._streaming(blocks[0].chunk.file)) is not None:
            most = 4 * lot if streams else lot
            # A lot for a device lies there, and leaves its share of the host's memory.
            scratch_bytes = scratch_bytes if blocks[0].tensor.is_cpu else lot
            batches: Iterable[list[Block]] = requests_for(blocks, 1, most, scratch_bytes)
        else:
            batches = _batches(blocks, _BATCH_BYTES[1], scratch_bytes)
        self._work(batches, scratch_bytes=scratch_bytes, pinned=blocks[0].tensor.is_cuda)

    def _place(self, each: tuple[Copy, torch.Tensor]) -> list[tuple[str, int]]:
        weight = each[0].weight
        chunks = self._checkpoint.chunks(weight.qdata.name) if weight else []
        return [(str(chunk.file.path), chunk.position) for chunk in chunks]

    def _blocks(self, moves: Iterable[tuple[Copy, torch.Tensor]]) -> Iterator[Block]:
        """Zero fills are done on the way."""
        for (source, window, _, _, shift, _, _), tensor in moves:
            if source is None:
                with torch.inference_mode():
                    local_view(tensor, window).zero_()
            else:
                for stored in self._checkpoint.locate_window(source.name, window):
                    yield from blocks_of(
                        source.name, stored.chunks, stored.window, tensor, shift - stored.shift
                    )

    def _run(self, blocks: Iterable[Block]) -> None:
        ordered = _in_file_order(blocks)
        # The workers' streams do not wait for the zero fills, nor for the making of stand-ins.
        pinned = wait_for_devices(block.tensor for block in ordered)
        if ordered and (streams := self._streaming(ordered[0].chunk.file)) is not None:
            self._run_remote(ordered, streams=streams, pinned=pinned)
            return
        needed = sum(block.size for block in ordered)
        (least, most), threads = _BATCH_BYTES, max(1, min(self._threads, needed >> 20))
        if needed <= least and sum(block.work for block in ordered) <= least:
            threads = 1
        elif threads > _CACHED_THREADS and all(starmap(self._cached, _samples(ordered))):
            threads = _CACHED_THREADS
        limit = min(most, max(least, needed // (_TURNS * threads)))
        if any(map(self._verifies, ordered)):
            limit = _SUMMED_BYTES
        work = partial(self._work, scratch_bytes=self._scratch_bytes, pinned=pinned)
        share_out(_batches(ordered, limit, self._scratch_bytes), work, threads)

    def _verifies(self, block: Block) -> bool:
        return self._verifier is not None and self._verifier.wants(block)

    def _run_remote(self, blocks: Sequence[Block], *, streams: bool, pinned: bool) -> None:
        # A client that holds whole bodies needs twice the room for requests of a useful length.
        least = _REQUEST_SHARE if streams else 2 * _REQUEST_SHARE
        threads = max(1, min(self._in_flight, self._budget // least))
        share = self._budget // threads
        scratch_bytes = min(_LONGEST_REQUEST, share // (2 if streams else 4))
        most = 4 * share if streams else (share - scratch_bytes) // 2
        batches = requests_for(blocks, _REMOTE_TURNS * threads, most, scratch_bytes)
        work = partial(self._work, scratch_bytes=scratch_bytes, pinned=pinned)
        share_out(batches, work, min(threads, len(batches)))

    @torch.inference_mode()
    def _work(self, batches: Iterable[list[Block]], *, scratch_bytes: int, pinned: bool) -> None:
        scatter, inflow, scratch, file, descriptor = Scatter(), Inflow(), None, None, -1
        with ExitStack() as open_file:
            for batch in batches:
                path = batch[0].chunk.file.path
                if batch[0].chunk.file is not file and not path.is_remote:
                    open_file.close()
                    file = batch[0].chunk.file
                    descriptor = open_file.enter_context(reopened(file))

                reads: list[Rows] = []
                staged, summed, at = [], [], 0
                for block in batch:
                    first = len(reads)
                    if block.direct:
                        reads += block.in_place()
                    else:
                        scratch = scratch or Scratch(aligned(scratch_bytes), pinned=pinned)
                        reads += block.in_scratch(scratch.buffer.data_ptr() + at)
                        staged.append((scratch, block, at))
                        at += aligned(block.work)
                    if self._verifies(block):
                        summed.append((block, reads[first:]))
                if path.is_remote:
                    inflow.read(path, reads)
                else:
                    scatter.read(descriptor, reads)
                if self._verifier:
                    self._verifier.add(summed)
                for buffer, block, at in staged:
                    buffer.deliver(block, at)

                needed = sum(block.size for block in batch)
                with self._lock:
                    self.bytes_needed += needed
                    self.bytes_staged += sum(block.size for _, block, _ in staged)
                    self.advance(needed)
        with self._lock:
            self.bytes_moved += scatter.bytes_moved + inflow.bytes_moved
            self.requests += scatter.requests + inflow.requests


def _in_file_order(blocks: Iterable[Block]) -> list[Block]:
    return sorted(blocks, key=lambda block: (str(block.chunk.file.path), block.position))


def _batches(blocks: Iterable[Block], limit: int, scratch_bytes: int) -> Iterator[list[Block]]:
    """Neighboring blocks of one file, as many as one turn and one scratch buffer hold."""
    batch: list[Block] = []
    total = scratch = 0
    for whole in blocks:
        for block in whole.split(limit if whole.direct else scratch_bytes):
            work = block.work
            space = 0 if block.direct else aligned(work)
            if batch and (
                total + work > limit
                or scratch + space > scratch_bytes
                or block.chunk.file is not batch[0].chunk.file
            ):
                yield batch
                batch, total, scratch = [], 0, 0
            batch.append(block)
            total, scratch = total + work, scratch + space
    if batch:
        yield batch


def _samples(blocks: Sequence[Block]) -> Iterator[tuple[File, int]]:
    """The middle of the largest block in each half of the load."""
    halves = (blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :])
    largest = (max(half, key=lambda block: block.size) for half in halves if half)
    return ((block.chunk.file, block.position + block.size // 2) for block in largest)

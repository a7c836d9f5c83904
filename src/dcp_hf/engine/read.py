"""This module runs a list of copies: it reads stored tensors, verifies them and casts them.

`TensorReader.fill` is the entry, and `TensorReader._read_batches` is where the bytes move. Bytes
that can go straight into a tensor do so. The others are staged: see `staging.py`.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from dcp_hf.engine.buffers import BufferPool, PinnedPool, ReadLimits, SpareBuffers, allocate
from dcp_hf.engine.checksums import PartialSums, Verifier, combine_partial_sums
from dcp_hf.engine.dequantize import DecodeSchedule, dequantize
from dcp_hf.engine.devices import wait_for_devices
from dcp_hf.engine.direct_io import DirectIO
from dcp_hf.engine.extents import BoundCopy, Extent, ReadScheduler
from dcp_hf.engine.responses import Responses
from dcp_hf.engine.scatter import Rows, ScatterReader
from dcp_hf.engine.staging import HostStaging, Staging, staging_for
from dcp_hf.pieces import Expr, Stored, Window
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.value_checks import DeferredChecks
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors, local_view

_HOST = torch.device("cpu")


class TensorReader:
    """A `TensorReader` fills local tensors from a checkpoint, with buffers of `budget` bytes.

    Args:
        checkpoint: The checkpoint to read.
        budget: The most host memory that buffers may take, in bytes.
        ranks: The number of ranks that read at the same time.
        verifier: If given, it checks what is read of tensors that have checksums. Several readers
            may share one.
        spares: If given, buffers come from there and outlive each `fill`, for a caller that reads
            a tile at a time.

    Attributes:
        advance: A function that is called, under a lock, with the needed bytes of each batch.
        bytes_needed, bytes_moved, bytes_staged, requests: Totals so far, as in `Report`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        budget: int,
        ranks: int = 1,
        verifier: Verifier | None = None,
        spares: SpareBuffers | None = None,
    ) -> None:
        self.advance: Callable[[int], object] = lambda size: None
        self.bytes_needed = self.bytes_moved = self.bytes_staged = self.requests = 0
        self._checkpoint, self._ranks, self._verifier = checkpoint, ranks, verifier
        self._pool, self._spares = BufferPool(budget), spares
        self._pinned_pool = PinnedPool(budget, remote=checkpoint.folder.is_remote)
        self._responses, self._lock = Responses(), threading.Lock()

    @torch.inference_mode(False)
    @torch.no_grad()
    def fill(self, copies: Iterable[Copy], tensors: LocalTensors) -> None:
        """Runs the copies. When it returns, their values are in the tensors, on any device."""
        # Kernels that initialize the tensors may still be queued, on any stream.
        devices = wait_for_devices(local.tensor for local in tensors)
        # A staged FP8 tensor checks each tile that it quantizes.
        with (checks := DeferredChecks()).collecting():
            for group in group_by_staging(copies, tensors):
                staged = tensors[group[0].tensor].staged
                bound = [(copy, tensors.destination(copy)) for copy in group]
                # A staged tensor's buffers need not be on its own device.
                self._run(bound, staged=staged, devices=staged or bool(devices))
            tensors.flush()
        checks.run()

    def tiles(
        self,
        expr: Expr,
        dtype: torch.dtype,
        elements: range,
        length: int,
        decoded: DequantizedCatalog | None = None,
    ) -> Iterator[torch.Tensor]:
        """Yields `elements` of a flattened tensor, `length` at a time, in one reused buffer.

        `expr` names stored tensors, or those of `decoded` if that is given.
        """
        buffer = allocate(min(length, len(elements)), dtype)
        for start in elements[::length]:
            tile = buffer[: elements.stop - start]
            copies = flat_copies(expr, range(start, start + len(tile)), decoded)
            self.fill(copies, LocalTensors.wrapping(tile))
            yield tile

    def start_verifying(self, copies: Iterable[Copy] = (), names: Iterable[str] = ()) -> None:
        """Turns on checksum checks for `copies`, and reads ahead the sums of the tensors `names`.

        It does nothing if the checkpoint has no checksums.
        """
        self._verifier = Verifier.of(self._checkpoint, copies)
        self._checkpoint.prefetch_sums(names)

    def finish_verifying(self) -> set[str] | None:
        """Checks the tensors that were read in part, for which it may have to read some more.

        It returns those that are left unverified, or None if there are no checksums.
        """
        if (verifier := self._verifier) is None:
            return None
        unverified = verifier.finish(self.bytes_needed, self._pool.budget)
        self.bytes_moved += verifier.bytes_moved
        self.requests += verifier.requests
        return unverified

    def _run(self, copies: Sequence[BoundCopy], *, staged: bool, devices: bool) -> None:
        """Zeroes padding, and runs the other copies. Unless `devices`, all are for the CPU."""
        for copy, tensor in copies:
            if copy.stored is None:
                with torch.inference_mode():
                    local_view(tensor, copy.window).zero_()

        if self._verifier and self._checkpoint.folder.is_remote:
            # A thread that has a response open must not wait for a second connection.
            self._checkpoint.prefetch_sums(name for copy, _ in copies for name in _names_read(copy))
        if not devices:
            self._run_on(_HOST, copies, staged=staged)
            return
        by_device: defaultdict[torch.device, list[BoundCopy]] = defaultdict(list)
        for bound in copies:
            by_device[bound[1].device].append(bound)
        for device, own in by_device.items():
            self._run_on(device, own, staged=staged)

    def _run_on(self, device: torch.device, copies: Sequence[BoundCopy], *, staged: bool) -> None:
        """Runs plain copies and then quantized ones, so that each kind has the whole budget."""
        pool = self._pool if device == _HOST else self._pinned_pool
        scheduler = ReadScheduler(self._checkpoint, pool, self._ranks)
        if extents := scheduler.extents(bound for bound in copies if not bound[0].weight):
            self._run_plain(device, pool, scheduler, extents, staged=staged)

        if quantized := [bound for bound in copies if bound[0].weight]:
            schedule = DecodeSchedule(quantized, scheduler)
            spares = self._spares or SpareBuffers()
            read = partial(self._read_operands, scheduler, schedule.limits, spares)
            dequantize(schedule, read, pool, spares, self._responses)

    def _run_plain(
        self,
        device: torch.device,
        pool: BufferPool,
        scheduler: ReadScheduler,
        extents: list[Extent],
        *,
        staged: bool,
    ) -> None:
        """Reads extents that need no decoding. Its own scratch buffers are freed on return."""
        verified, spares = self._verifier is not None, self._spares or SpareBuffers()
        jobs, threads, size, direct_io = scheduler.schedule(extents, verified=verified)
        with staging_for(device, pool, threads, size, spares) as new_staging:
            work = partial(self._read_batches, new_staging, staged=staged, direct_io=direct_io)
            self._responses.share_out(jobs, work, threads)

    def _read_operands(
        self,
        scheduler: ReadScheduler,
        limits: ReadLimits,
        spares: SpareBuffers,
        copies: Sequence[BoundCopy],
    ) -> None:
        """Reads one batch of quantized data and scales into host memory, on this thread."""
        batches = scheduler.operand_batches(copies, limits)
        self._read_batches(partial(HostStaging, limits.scratch_bytes, spares), batches, staged=True)

    @torch.inference_mode()
    def _read_batches(
        self,
        new_staging: Callable[[], Staging],
        batches: Iterable[list[Extent]],
        *,
        staged: bool,
        direct_io: DirectIO | None = None,
    ) -> None:
        """Does one thread's work: it reads each batch, verifies it, and hands it on to be cast.

        `staged` says that the extents' tensors are themselves temporary buffers.
        """
        staging, verifier = new_staging(), self._verifier
        with ScatterReader(direct_io, self._responses) as files:
            for batch in batches:
                with staging.stage(batch) as addresses:
                    reads: list[Rows] = []
                    for extent, address in zip(batch, addresses, strict=True):
                        if extent.direct:
                            reads += extent.rows_into_tensor()
                        else:
                            reads += extent.rows_into_scratch(address)

                    files.read(batch[0].chunk.file, reads)
                    if verifier:
                        verifier.add(batch[0].chunk.file, reads)

                needed = sum(extent.size for extent in batch)
                buffered = needed if staged else sum(e.size for e in batch if not e.direct)
                with self._lock:
                    self.bytes_needed += needed
                    self.bytes_staged += buffered
                    self.advance(needed)
        with self._lock:
            self.bytes_moved += files.bytes_moved
            self.requests += files.requests


def _names_read(copy: Copy) -> list[str]:
    if copy.weight:
        return [operand.name for operand in copy.weight.operands.values()]
    return [copy.stored.name] if copy.stored else []


def group_by_staging(copies: Iterable[Copy], tensors: LocalTensors) -> list[list[Copy]]:
    """Returns the groups in which copies are run: those into plain tensors, and then the others.

    Each staged tensor has a group of its own, so that one tensor's staging buffers exist at a time.
    """
    plain: list[Copy] = []
    staged: defaultdict[int, list[Copy]] = defaultdict(list)
    for copy in copies:
        (staged[copy.tensor] if tensors[copy.tensor].staged else plain).append(copy)
    return [group for group in (plain, *staged.values()) if group]


def flat_copies(
    expr: Expr,
    elements: range,
    decoded: DequantizedCatalog | None,
    tensor: int = 0,
    shift: float = 0.0,
) -> list[Copy]:
    """Returns the copies that put `elements` of a flattened tensor into a contiguous buffer.

    If `decoded` is given, `expr` names its tensors, and those that are quantized get decoded.
    """
    flat = expr.reshape([math.prod(expr.shape)])
    windows = Window.box([elements.start], [len(elements)], [1])
    copies = [Copy(*piece, tensor, 0, shift) for window in windows for piece in flat.pieces(window)]
    return [copy.decoding(decoded) for copy in copies] if decoded else copies


def scan_reader(
    checkpoint: Checkpoint, budget: int, verifier: Verifier | None = None
) -> TensorReader:
    """Returns a reader that leaves a part of `budget` for the tiles that it reads into."""
    return TensorReader(checkpoint, BufferPool(budget).for_scan_reads(), verifier=verifier)


def verify_across_ranks(checkpoint: Checkpoint, ranks: Iterable[PartialSums], budget: int) -> None:
    """Verifies every tensor of which some rank has read a part, but not enough to verify it."""
    verify_whole(checkpoint, combine_partial_sums(ranks), budget)


def verify_whole(checkpoint: Checkpoint, names: Iterable[str], budget: int) -> None:
    """Reads tensors only to verify them, because earlier reads overlapped or left gaps."""
    checkpoint = checkpoint.as_summed
    reader = scan_reader(checkpoint, budget, Verifier.of(checkpoint))
    tile_bytes = BufferPool(budget).for_scan_tiles(1)
    for name in names:
        shape, dtype = checkpoint.info(name)
        elements, length = range(math.prod(shape)), tile_bytes // dtype.itemsize
        deque(reader.tiles(Stored(name, shape), dtype, elements, length), maxlen=0)

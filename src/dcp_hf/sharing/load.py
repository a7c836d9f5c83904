"""This module runs one rank's side of a shared load.

Every rank makes the same collectives, whatever fails. Outside the rounds, a failure is raised on
all ranks at once. Within them a rank keeps sending what others await, and all look for failures at
intervals.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

from dcp_hf.collectives.ranks import Message, Ranks
from dcp_hf.engine.buffers import allocate
from dcp_hf.engine.checksums import Verifier, as_integers
from dcp_hf.engine.devices import host_buffer, wait_for_devices
from dcp_hf.engine.read import TensorReader
from dcp_hf.errors import Problems
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.load.plan import LocalLoad
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.value_checks import DeferredChecks
from dcp_hf.quant.weights import part_of
from dcp_hf.sharing.checksums import verify_together
from dcp_hf.sharing.filling import Filler
from dcp_hf.sharing.global_plan import SharePlan, plan_share
from dcp_hf.sharing.needs import Limits, Needs, Source, find_needs
from dcp_hf.sharing.reading import SlabReader, batch_size, stored_views
from dcp_hf.sharing.rounds import Round, batches_of, plan_rounds
from dcp_hf.sharing.ties import tie_tiles
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.options import progress_bar, world_size
from dcp_hf.storage.threads import thread_pool
from dcp_hf.tensors.copy import Copy, stored_sizes
from dcp_hf.tensors.local import LocalTensor

# A check makes all ranks wait for the slowest, and so comes only after this many rounds.
_ROUNDS_PER_CHECK = 32


class Wanted(NamedTuple):
    """`Wanted` is all that a rank wants filled, which includes the tiles of its ties."""

    tensors: list[LocalTensor]
    copies: list[Copy]
    needs: Needs
    sources: list[Source]
    # The ties that have proved unequal.
    problems: Problems


@gc_paused()
def find_wanted(
    checkpoint: Checkpoint,
    catalog: DequantizedCatalog,
    load: LocalLoad,
    budget: int,
    device: torch.device,
) -> Wanted:
    """Returns what a rank's load wants. Its ties are to be compared on `device`."""
    tensors, copies, problems = list(load.tensors), list(load.plan.copies), Problems()
    tile_bytes = Limits.of(budget).slab_bytes // 2
    for tile, own in tie_tiles(catalog, load.plan.ties, problems, tile_bytes, device):
        copies += (copy._replace(tensor=len(tensors)) for copy in own)
        tensors.append(tile)
    staged = {number for number, local in enumerate(tensors) if local.staged}
    return Wanted(tensors, copies, *find_needs(checkpoint, copies, staged), problems)


class SharedLoad:
    """A `SharedLoad` fills this rank's tensors together with the other `ranks`.

    All of them must make one, with the same budget, and call `run`.

    Attributes:
        reader: The reader of this rank's slabs, which counts what it has read.
        bytes_needed, bytes_received: As in `Report`.
        unverified: This rank's stored tensors that nobody has verified, or None without checksums.
    """

    def __init__(
        self, ranks: Ranks, checkpoint: Checkpoint, catalog: DequantizedCatalog, budget: int
    ) -> None:
        self._ranks, self._checkpoint, self._catalog = ranks, checkpoint, catalog
        self._budget, self._limits = budget, Limits.of(budget)
        self._verifier = Verifier.of(checkpoint)
        self.reader = TensorReader(checkpoint, self._limits.reading, world_size(), self._verifier)
        self.bytes_needed = self.bytes_received = 0
        self.unverified: set[str] | None = None
        self._fill_failure: Exception | None = None

    @torch.inference_mode(False)
    @torch.no_grad()
    def run(self, load: LocalLoad, progress: bool | None) -> None:
        """Runs the load, or raises on all ranks. `progress` is as for `HFReader`."""
        ranks, budget = self._ranks, self._budget
        wanted = ranks.run_step(
            partial(find_wanted, self._checkpoint, self._catalog, load, budget, ranks.device)
        )
        plan = ranks.plan_on_coordinator(0, wanted.needs, partial(plan_share, budget=budget))
        with thread_pool(1) as thread, ExitStack() as stack:
            with ranks.deferring_errors():
                rounds = self._prepare(plan, wanted)
                self.bytes_needed = needed = sum(stored_sizes(self._checkpoint, load.plan.copies))
                advance = stack.enter_context(progress_bar(progress, "Loading", [needed]))
            ranks.raise_deferred()
            slabs = self._slab_reader.slabs(thread)
            for number in range(plan.rounds):
                if number in rounds:
                    self._run_round(rounds.pop(number), slabs)
                if (number + 1) % _ROUNDS_PER_CHECK == 0 and number + 1 < plan.rounds:
                    self._raise_failures()
                with ranks.deferring_errors():
                    advance(needed * (number + 1) // plan.rounds - needed * number // plan.rounds)
        self._raise_failures(last=True)
        ranks.run_step(wanted.problems.raise_any)
        if self.unverified:
            self.unverified &= {name for source in wanted.sources for name in source.stored}
        # This also completes the writes, as in any other load.
        self.reader.fill(self._filler.padding, load.tensors)
        wait_for_devices(local.tensor for local in load.tensors)
        for update in load.tensors.after_load:
            update()

    @gc_paused()
    def _prepare(self, plan: SharePlan, wanted: Wanted) -> dict[int, Round]:
        """Returns this rank's rounds by their numbers, and allocates all of their buffers."""
        rounds, device = plan_rounds(plan, wanted.sources, self._ranks.own), self._ranks.device
        batches = batches_of(rounds, self._limits.round_bytes)
        size = max(map(batch_size, batches), default=0)
        # The reading thread touches no device, so it cannot hold up the backend's kernels.
        buffers = [host_buffer(size, device)[0] for _ in batches[:2]]
        self._slab_reader = SlabReader(self._checkpoint, self.reader, batches, buffers)
        self._device_slabs = None if device.type == "cpu" else allocate(size, device=device)
        self._buffer = allocate(max((each.size for each in rounds), default=0), device=device)
        self._filler = Filler(wanted.tensors, wanted.copies, self._limits.decoding)
        # Kernels that initialize the tensors may still be queued, on any stream.
        wait_for_devices(local.tensor for local in wanted.tensors)
        return {each.number: each for each in rounds}

    def _run_round(self, current: Round, read: Iterator[torch.Tensor]) -> None:
        """Packs what this rank has read, exchanges the messages, and fills the tensors."""
        ranks, buffer = self._ranks, self._buffer
        slabs = buffer[:0]
        with ranks.deferring_errors():
            if current.slabs:
                slabs = next(read)
                if self._device_slabs is not None:
                    # This copy blocks, so the host buffer may be filled again once it returns.
                    slabs = self._device_slabs[: len(slabs)].copy_(slabs)
                _pack(current, slabs, buffer)
        for step in current.steps:
            with ranks.exchanging(Message(t.sender, t.receiver, buffer[t.span]) for t in step):
                pass
        self.bytes_received += current.received(ranks.own)
        if self._fill_failure or self._slab_reader.failure:
            return
        try:
            arrived = [(need, placed, buffer) for need, placed in current.arrived]
            arrived += ((need, slab, slabs) for need, slab in current.kept)
            with (checks := DeferredChecks()).collecting():
                self._filler.fill(arrived)
            checks.run()
        except Exception as failure:
            self._fill_failure = failure

    def _raise_failures(self, *, last: bool = False) -> None:
        """Raises on all ranks if any has failed. Reads go first, as bad bytes may fail a cast."""
        self._ranks.run_step(partial(_raise_if, self._slab_reader.failure))
        if last and (verifier := self._verifier):
            read, budget = self.reader.bytes_moved, self._limits.reading
            self.unverified = verify_together(self._ranks, verifier, read, budget)
            self.reader.bytes_moved += verifier.bytes_moved
            self.reader.requests += verifier.requests
        self._ranks.run_step(partial(_raise_if, self._fill_failure))


def _pack(current: Round, slabs: torch.Tensor, buffer: torch.Tensor) -> None:
    """Copies the parts that other ranks need from a round's slabs into its buffer."""
    for slab, part in current.packed:
        grids = zip(stored_views(slab, slabs), stored_views(part, buffer), strict=True)
        for (values, whole), (out, box) in grids:
            as_integers(out).copy_(part_of(as_integers(values), whole, box))


def _raise_if(failure: Exception | None) -> None:
    if failure:
        raise failure

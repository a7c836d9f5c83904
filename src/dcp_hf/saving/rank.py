"""This module runs one rank's two steps in a save: it plans locally, and later it writes."""

import mmap
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dcp_hf.cache import RecentCache
from dcp_hf.engine.exchange import ExchangePlan
from dcp_hf.engine.report import Report
from dcp_hf.engine.samples import Samples, keys_of, take_samples
from dcp_hf.engine.snapshots import FailedSnapshot, Snapshot
from dcp_hf.engine.write import Destination, Schedules, TensorWriter
from dcp_hf.errors import Error
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.regions import LocalSavePlan
from dcp_hf.planners.save.write_plan import WritePlan
from dcp_hf.saving.coordinator import LocalPlanMessage, WriteOutcome, WritePlanMessage
from dcp_hf.saving.planning import cache_key, key_covers_source, options_digest, plan_local
from dcp_hf.state_dict.megatron import check_gathered
from dcp_hf.state_dict.signature import Items, Signature
from dcp_hf.storage import mounts
from dcp_hf.storage.commit.transaction import deliver_interrupt
from dcp_hf.storage.options import progress_bar, world_size
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.wire import packed, unpacked
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import check_allocated


class _ReusablePlan(NamedTuple):
    """A `_ReusablePlan` is a local plan with all that follows from it and holds no tensor."""

    plan: LocalSavePlan
    copies: list[Copy]
    packed_plan: bytes
    options_digest: bytes
    # The keys by which regions are matched with their replicas. A single rank needs none.
    replica_keys: list[int]
    # The last write plan that the coordinator has answered with, by its compressed form.
    writes: dict[bytes, tuple[WritePlan, ExchangePlan | None, Schedules]]


# Each plan comes with the places of its tensors in the state dict's `Signature`.
LOCAL_PLANS = RecentCache[tuple[_ReusablePlan, list[int]]]()


class RankSave:
    """A `RankSave` is one rank's side of one save. Making it plans the rank's part.

    Args:
        items: The rank's flattened state dict.
        placeholders: Whether its tensors are only meta tensors, so that `write` must be given the
            real ones. DCP's default planner does not show them any earlier.

    Attributes:
        message: What the coordinator needs from this rank.
    """

    def __init__(
        self,
        options: SaveOptions,
        items: Items,
        store: Store,
        rank: int,
        *,
        placeholders: bool = False,
    ) -> None:
        self.options, self._store, self._rank = options, store, rank
        values = [value for _, value in items]
        if failed := next((value for value in values if isinstance(value, FailedSnapshot)), None):
            raise failed.error
        self._leases = {value.lease for value in values if isinstance(value, Snapshot)}
        # A snapshot was checked when it was taken, and training has moved on since.
        if not self._leases:
            check_gathered(values, options.model)

        # Nothing shows whether a function still gives the same answers.
        has_functions = callable(options.rename) or callable(options.layout)
        self._cache_key = None if has_functions else cache_key(options)
        self._plan(items)
        if not placeholders:
            check_allocated(self._tensors)
        self.message = LocalPlanMessage(
            host_id(),
            mmap.PAGESIZE,
            self._planned.options_digest,
            self._planned.packed_plan,
            self._take_samples(),
            mounts.view(),
        )

    @gc_paused()
    def _plan(self, items: Items) -> None:
        """Makes the local plan, or finds it in the cache, and binds it to these tensors."""
        options, self._merge = self.options, None
        signature = Signature(items, options.model) if self._cache_key else None
        key = signature and (self._cache_key, world_size(), signature.form)
        if signature and (cached := LOCAL_PLANS.get(key)):
            self._planned, self._tensors = cached[0], signature.tensors_at(cached[1])
            return
        plan, copies, self._tensors, self._merge = plan_local(options, items)
        replica_keys = keys_of(plan) if world_size() > 1 else []
        digest = options_digest(options)
        self._planned = _ReusablePlan(plan, copies, packed(plan), digest, replica_keys, {})
        reusable = signature and not self._merge and key_covers_source(options)
        if signature and reusable and (places := signature.places(self._tensors)) is not None:
            LOCAL_PLANS.put(key, (self._planned, places))

    def _take_samples(self) -> Samples:
        """Samples the present values. Unlike a plan, samples are never reused."""
        plan, copies, _, _, keys, _ = self._planned
        factors = self._merge.local_factors() if self._merge else ()
        return take_samples(plan, keys, copies, self._tensors, factors)

    def write(
        self, message: WritePlanMessage, real_items: Callable[[], Items] | None = None
    ) -> WriteOutcome:
        """Writes this rank's part. A failure is not raised, but returned for the coordinator.

        `real_items` gives the state dict's real tensors, if the plan was made from placeholders.
        """
        try:
            deliver_interrupt()
            with self._store.translating_errors():
                outcome = self._write(message, real_items)
            for lease in self._leases:
                lease.end()
        except BaseException as failure:
            with suppress(OSError):
                message.workspace.stop(self._store)
            return WriteOutcome(_picklable(failure), None, {})
        return outcome

    def _write(
        self, message: WritePlanMessage, real_items: Callable[[], Items] | None
    ) -> WriteOutcome:
        options, store, rank, workspace = self.options, self._store, self._rank, message.workspace
        plan, factors, schedules = self._unpacked(message.write_plan)
        stages = workspace.exchanges_data and workspace.roster.expects(rank, "begun")
        if stages or plan.files or (factors and (factors.received or factors.then)):
            workspace.join(store)
        if stages:
            workspace.check(store)
            workspace.announce(store, rank, "begun")
        fingerprints = self._bind_real_tensors(real_items()) if real_items else b""

        source, copies = (
            options.checkpoint and options.checkpoint.tensor_source(),
            self._planned.copies,
        )
        budget, compared = options.memory_budget, message.compared
        writer = TensorWriter(plan, copies, self._tensors, source, budget, schedules, compared)
        if factors and self._merge:
            sent = self._merge.exchange_through_store(factors, store, workspace, rank)
            writer.count(sent, bool(sent), staged=True)
        files = message.names, message.uploads, message.mappable
        with progress_bar(options.progress, "Saving", [plan.size]) as advance:
            writer.run(Destination(store, workspace, rank, *files), advance)

        carried, dropped = unpacked(message.carried_and_dropped)
        report = Report(
            bytes_needed=writer.bytes_needed,
            bytes_moved=writer.bytes_moved,
            bytes_staged=writer.bytes_staged,
            requests=writer.requests,
            seconds=0.0,
            missing=[],
            unused=dropped,
            inexact=sorted(writer.inexact),
            carried=carried,
        )
        reads = writer.source_reads()
        return WriteOutcome(report, writer.terms, writer.receipts, reads, fingerprints)

    @gc_paused()
    def _unpacked(self, write_plan: bytes) -> tuple[WritePlan, ExchangePlan | None, Schedules]:
        """Returns the write plan, the exchange of LoRA factors, and the schedules made so far."""
        writes = self._planned.writes
        if (known := writes.get(write_plan)) is None:
            writes.clear()
            plan, factors = unpacked(write_plan)
            known = writes[write_plan] = plan, factors, {}
        return known

    def _bind_real_tensors(self, items: Items) -> bytes:
        """Replaces the placeholders, and returns the fingerprints that they could not give."""
        announced = self._planned.plan
        self._plan(items)
        if self._planned.plan != announced:
            raise Error(
                "The planner describes Transformer Engine's FP8 tensors as ordinary ones, so "
                "their quantized data cannot be saved. Pass planner=HFSavePlanner()."
            )
        check_allocated(self._tensors)
        return self._take_samples().fingerprints


def host_id() -> str:
    """Identifies this machine. Containers on two machines may share a name, but not a kernel."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname() + (boot.read_text() if boot.exists() else "")


def _picklable(failure: BaseException) -> BaseException:
    """Returns a failure in a form that can be sent to the coordinator.

    Other libraries' exceptions may not survive pickling, and no exception keeps its traceback.
    """
    if isinstance(failure, Error | KeyboardInterrupt | SystemExit):
        return failure
    error = Error(f"{type(failure).__name__}: {failure}")
    error.add_note("".join(traceback.format_tb(failure.__traceback__)))
    return error

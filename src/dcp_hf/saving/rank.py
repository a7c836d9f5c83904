"""One rank's part in a save: what it offers, and then what it writes."""

import mmap
import socket
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.planner import SavePlan, SavePlanner

from dcp_hf.dcp.save_planner import Request
from dcp_hf.dcp.write_items import WriteItems
from dcp_hf.engine.snapshots import FailedSnapshot, Snapshot
from dcp_hf.engine.write import Destination, TensorWriter
from dcp_hf.errors import Error
from dcp_hf.lora import store_exchange
from dcp_hf.saving.coordinator import Orders, Outcome
from dcp_hf.saving.local import Bid, Bidder
from dcp_hf.saving.source import SaveSource
from dcp_hf.state_dict.megatron import check_gathered
from dcp_hf.storage import mounts
from dcp_hf.storage.commit import interrupts
from dcp_hf.storage.options import progress_bar
from dcp_hf.storage.report import Report
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.wire import unpacked
from dcp_hf.tensors.local import check_allocated


class RankSave:
    def __init__(
        self,
        store: Store,
        template: Callable[[Mapping[str, Any]], SaveSource],
        plan: SavePlan,
        rank: int,
    ) -> None:
        """`template` is given the planner's options."""
        self._store, self._rank = store, rank
        # Set while the values are still to be had from the planner.
        self._unresolved: WriteItems | None = None
        if isinstance(request := plan.planner_data, Request):
            items, options = request.items, request.options
        else:
            described = WriteItems(plan)
            items, options = described.stand_ins(), {}
            self._unresolved = None if described.complete else described
        values = [value for _, value in items]
        if refusal := next((value for value in values if isinstance(value, FailedSnapshot)), None):
            raise refusal.error
        self._leases = {value.lease for value in values if isinstance(value, Snapshot)}
        # By the time that a copy is saved, training has moved on.
        if not self._leases:
            check_gathered(values, options.get("model"))

        self.template = template(options)
        self._bidder = Bidder(self.template)
        taken, self._tensors = self._bidder.take(items)
        digest, self._local_plan, packed, self._copies = taken
        if not self._unresolved:
            check_allocated(self._tensors)
        samples = self._bidder.samples(self._local_plan, self._copies, self._tensors)
        self.bid = Bid(_host(), mmap.PAGESIZE, digest, packed, samples, mounts.view())
        # Taken once the planner has handed out the values, if its plan did not show them.
        self._fingerprints = b""

    def run(
        self, orders: Orders, planner: SavePlanner, budget: int, progress: bool | None
    ) -> Outcome:
        try:
            interrupts.deliver()
            with self._store.explained():
                writer = self._write(orders, planner, budget, progress)
            source_reads = writer.source_reads()
            for lease in self._leases:
                lease.end()
        except BaseException as failure:
            with suppress(OSError):
                orders.workspace.stop(self._store)
            return Outcome(_portable(failure), {}, {})
        carried, dropped = unpacked(orders.omitted)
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
        return Outcome(report, writer.terms, writer.receipts, source_reads, self._fingerprints)

    def _write(
        self, orders: Orders, planner: SavePlanner, budget: int, progress: bool | None
    ) -> TensorWriter:
        store, rank, (duty, loans) = self._store, self._rank, unpacked(orders.duty)
        workspace, _, names, uploads, page, mappable, *_ = orders
        begins = workspace.roster.expects(rank, "begun")
        if begins or duty.files or loans.borrowed:
            workspace.join(store)
        if begins:
            workspace.check(store)
            workspace.announce(store, rank, "begun")
        if self._unresolved:
            taken, self._tensors = self._bidder.take(self._unresolved.values(planner))
            _, local_plan, _, self._copies = taken
            if local_plan != self._local_plan:
                raise Error(
                    "The planner describes Transformer Engine's FP8 tensors as ordinary ones, so "
                    "their codes cannot be saved. Pass planner=HFSavePlanner()."
                )
            check_allocated(self._tensors)
            self._fingerprints = self._bidder.samples(
                local_plan, self._copies, self._tensors
            ).fingerprints
        writer = TensorWriter(duty, self._copies, self._tensors, self.template.weights(), budget)
        if (merging := self._bidder.merging) and (
            lent := store_exchange.exchange(store, workspace, rank, merging, loans)
        ):
            writer.count(lent, staged=True)
        destination = Destination(
            store, workspace, rank, names, uploads, page, mappable, orders.several_hosts
        )
        with progress_bar(progress, "Saving", [duty.size]) as advance:
            writer.run(destination, advance)
        return writer


def _host() -> str:
    """Containers on different machines may have one name, but not one kernel."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname() + (boot.read_text() if boot.exists() else "")


def _portable(failure: BaseException) -> BaseException:
    """Other libraries' exceptions may not survive pickling, and none keeps its traceback."""
    if isinstance(failure, Error | KeyboardInterrupt | SystemExit):
        return failure
    error = Error(f"{type(failure).__name__}: {failure}")
    error.add_note("".join(traceback.format_tb(failure.__traceback__)))
    return error

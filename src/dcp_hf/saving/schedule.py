"""From all ranks' bids to the files and each rank's duty. Nothing is written, and no rank waits.

Files go by their numbers, so that a schedule serves the next save too, whatever they are called.
"""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from dcp_hf.catalog import TensorInfo
from dcp_hf.engine.samples import check_replicas
from dcp_hf.errors import Error, listing
from dcp_hf.lora.exchange_plan import Loans, plan_loans
from dcp_hf.lora.global_plan import plan_adapter_save
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.save.chunks import ShardFile
from dcp_hf.planners.save.global_plan import GlobalSavePlan, plan_global_save
from dcp_hf.planners.save.placement import place, place_in_one
from dcp_hf.planners.save.vocabulary import LocalPlans, rows_in_use, with_added_tokens
from dcp_hf.planners.save.write_plan import WritePlan, assign
from dcp_hf.saving.cache import Recent
from dcp_hf.saving.extras import tokenizer_sizes, without_own_copies
from dcp_hf.saving.local import Bid
from dcp_hf.saving.source import SaveSource
from dcp_hf.storage.commit.marks import Roster, bits_of
from dcp_hf.storage.header import check_storable
from dcp_hf.storage.stores.store import PartSizes, Store
from dcp_hf.storage.wire import packed, unpacked

_DISAGREEING = (
    "These ranks have another source, config, dtype, quantize or drop than rank 0, or another "
    "adapter. Agree:"
)


class Destination(NamedTuple):
    # The most that a file may take.
    limit: int
    # Whether ranks can write into a file in place.
    seeks: bool
    # Set for a store in which files have parts.
    sizes: PartSizes | None


class Assignment(NamedTuple):
    """One rank's."""

    # Its `WritePlan` and its `Loans`, packed.
    duty: bytes
    # The files that it has to do with, and those of which it uploads one of several parts.
    files: set[int]
    uploads: set[int]


class Schedule(NamedTuple):
    tensors: dict[str, TensorInfo]
    config: dict[str, Any]
    follows: bool
    carried: list[str]
    dropped: list[str]
    # Each tensor that the model has twice, with the two names that it has there.
    witnessed: list[tuple[str, str, str]]
    # Without their strips.
    files: list[ShardFile]
    assignments: list[Assignment]
    roster: Roster
    # The size of all ranks' parcels.
    staged: int


SCHEDULES = Recent[dict[Destination, Schedule]]()


class Scheduler:
    """Making one raises whatever is wrong with the bids, before anything is written.

    Without the destination's `store` it is a dry run, which reads no tokenizer and no tensor.
    """

    def __init__(
        self, template: SaveSource, bids: Sequence[Bid], store: Store | None = None
    ) -> None:
        if odd := [f"rank {rank}" for rank, bid in enumerate(bids) if bid.digest != bids[0].digest]:
            raise Error(listing(_DISAGREEING, odd))
        self._template, self._bids, self._dry = template, bids, store is None
        extra = [rows for bid in bids for rows in bid.samples.extra_rows]
        self._in_use = rows_in_use(extra)
        self._tokenizers = tokenizer_sizes(template, store) if extra and store else []
        self.hosts, self.page = [bid.host for bid in bids], max(bid.page for bid in bids)
        digests = [hashlib.sha256(bid.local_plan).digest() for bid in bids]
        key = template.fingerprint, self.hosts, self.page, digests, self._dry
        self._key = key, self._in_use, self._tokenizers
        self._kept = SCHEDULES.find(self._key) or {}
        if not self._kept:
            check_storable(self._contents[0].tensors)
        self._check_replicas([bid.samples.fingerprints for bid in bids])

    def check_late_replicas(self, late: Sequence[bytes]) -> None:
        """Compares the fingerprints of ranks whose planner showed no values before the gather."""
        if any(late):
            early = (bid.samples.fingerprints for bid in self._bids)
            self._check_replicas([own or first for own, first in zip(late, early, strict=True)])

    def _check_replicas(self, fingerprints: Sequence[bytes]) -> None:
        check_replicas(fingerprints, lambda rank: unpacked(self._bids[rank].local_plan))

    def schedule(self, destination: Destination) -> Schedule:
        if (found := self._kept.get(destination)) is None:
            found = self._lay_out(destination)
            if self._template.fully_stamped:
                SCHEDULES.keep(self._key, {destination: found})
        return found

    @cached_property
    def _contents(self) -> tuple[GlobalSavePlan, list[Loans]]:
        recipe, replicas = self._template.recipe, defaultdict[bytes, list[int]](list)
        for rank, bid in enumerate(self._bids):
            replicas[bid.local_plan].append(rank)
        with gc_paused():
            local_plans: LocalPlans = [(unpacked(each), ranks) for each, ranks in replicas.items()]
            if not self._dry:
                local_plans = without_own_copies(self._template, local_plans)
            local_plans = with_added_tokens(recipe, local_plans, self._in_use, self._tokenizers)
            loans = plan_loans(recipe, local_plans, len(self.hosts))
            plan = plan_adapter_save if recipe.lora.alone else plan_global_save
            return plan(recipe, local_plans, self.hosts), loans

    def _lay_out(self, destination: Destination) -> Schedule:
        with gc_paused():
            schedule = _schedule(*self._contents, self, destination, self._template.lora.alone)
            del self._contents
        return schedule


def _schedule(
    contents: GlobalSavePlan,
    loans: list[Loans],
    ranks: Scheduler,
    destination: Destination,
    alone: bool,
) -> Schedule:
    limit, seeks, sizes = destination
    if alone:
        files = [place_in_one(contents, ranks.hosts, seeks=seeks)]
    else:
        files = place(contents, ranks.hosts, limit=limit, seeks=seeks, parts=bool(sizes))
    duties = assign(contents, files, ranks.hosts, ranks.page, sizes)
    assignments = [
        Assignment(packed((duty, own)), duty.files, duty.uploads)
        for duty, own in zip(duties, loans, strict=True)
    ]
    witnessed = [(n, s.origin, other) for n, s in contents.shares.items() for other in s.witnesses]
    return Schedule(
        contents.tensors,
        contents.config,
        contents.follows,
        contents.carried,
        contents.dropped,
        witnessed,
        [replace(file, chunks=[]) for file in files],
        assignments,
        _roster(duties, loans),
        sum(parcel.size for duty in duties for parcel in duty.parcels.values()),
    )


def _roster(duties: Sequence[WritePlan], loans: Sequence[Loans]) -> Roster:
    lent = bits_of(rank for rank, own in enumerate(loans) if own.lent)
    noted = bits_of(r for r, duty in enumerate(duties) if any(e.notes.own for e in duty.encodings))
    done = bits_of(rank for rank, duty in enumerate(duties) if duty.parcels)
    begun = lent | noted | done
    return Roster(len(duties), {"begun": begun, "lent": lent, "noted": noted, "done": done})

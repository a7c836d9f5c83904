"""This module counts what the ranks of a shared load would read and receive. It reads nothing."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from dcp_hf.engine.buffers import allocate
from dcp_hf.engine.forecast import forecast_reads
from dcp_hf.planners.load.plan import LocalLoad
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.sharing.global_plan import SharePlan, plan_share
from dcp_hf.sharing.load import find_wanted
from dcp_hf.sharing.needs import Limits, Needs, Source
from dcp_hf.sharing.reading import batch_size, plan_reads
from dcp_hf.sharing.rounds import Round, batches_of
from dcp_hf.sharing.slabs import clipped
from dcp_hf.storage.checkpoint import Checkpoint


class SharedFigures(NamedTuple):
    """`SharedFigures` has the numbers that one rank's `Report` would have."""

    bytes_moved: int
    bytes_received: int
    requests: int


class ShareForecast:
    """A `ShareForecast` takes each distinct load of a job, and then plans the job with `share=`."""

    def __init__(self, checkpoint: Checkpoint, catalog: DequantizedCatalog, budget: int) -> None:
        self._checkpoint, self._catalog, self._budget = checkpoint, catalog, budget
        self._needs: dict[Hashable, Needs] = {}
        self._sources: dict[tuple[str, bool], Source] = {}

    def add(self, key: Hashable, load: LocalLoad) -> None:
        """Notes what a load needs. None of its tensors or copies is kept."""
        meta = torch.device("meta")
        wanted = find_wanted(self._checkpoint, self._catalog, load, self._budget, meta)
        self._needs[key] = wanted.needs
        for name, source in zip(wanted.needs.names, wanted.sources, strict=True):
            if name not in self._sources:
                self._sources[name] = source._replace(copies={})

    def figures(self, keys: Sequence[Hashable], *, remote: bool) -> list[SharedFigures]:
        """Returns the figures of each rank, given the key of each one's load."""
        ranks: defaultdict[Hashable, list[int]] = defaultdict(list)
        for rank, key in enumerate(keys):
            ranks[key].append(rank)
        plans, found = plan_share([self._needs[key] for key in keys], self._budget), {}
        for key, cohort in ranks.items():
            plan, sources = plans[cohort[0]], [self._sources[n] for n in self._needs[key].names]
            for rank, (rounds, received) in _reads(plan, sources, cohort).items():
                moved, requests = self._count(rounds, len(keys), remote=remote)
                found[rank] = SharedFigures(moved, received, requests)
        return [found[rank] for rank in range(len(keys))]

    def _count(self, rounds: list[Round], world: int, *, remote: bool) -> tuple[int, int]:
        """Returns the bytes that one rank's reads would move, and their requests."""
        limits, checkpoint = Limits.of(self._budget), self._checkpoint
        moved = requests = 0
        reads = None
        for batch in batches_of(rounds, limits.round_bytes):
            # The buffer is never touched, and so takes no memory.
            buffer = allocate(batch_size(batch))
            reads = plan_reads(checkpoint, batch, buffer, reads.scales if reads else {})
            counted = forecast_reads(
                checkpoint, reads.copies, reads.tensors, limits.reading, world, remote=remote
            )
            moved, requests = moved + counted.bytes_moved, requests + counted.requests
        return moved, requests


def _reads(
    plan: SharePlan, sources: list[Source], cohort: list[int]
) -> dict[int, tuple[list[Round], int]]:
    """Returns, for each rank of a cohort, its rounds with only their slabs, and what it receives.

    A rank receives each of its parts once, unless it has read that part itself.
    """
    own = {number for number, ranks in plan.replicas.items() if cohort[0] in ranks}
    rounds: dict[int, dict[int, Round]] = {rank: {} for rank in cohort}
    read, needed, sizes = dict.fromkeys(cohort, 0), 0, dict[int, int]()
    for number, source, key, reader in plan.schedule.tolist():
        box, parts = plan.slabs[key]
        if key not in sizes:
            needs = (part.need for part in parts if part.replicas in own)
            sizes[key] = sum(sources[source].form.placement(clipped(n, box)).size for n in needs)
        needed += sizes[key]
        if reader in rounds:
            rounds[reader].setdefault(number, Round(number)).add_slab(sources[source], box)
            read[reader] += sizes[key]
    return {rank: (list(rounds[rank].values()), needed - read[rank]) for rank in cohort}

"""This module plans which rank of a shared load reads each slab, and in which round.

Ranks with equal needs form a *cohort*. Each cohort is handled once, and gets one `SharePlan`.
Sources that have the same form and are needed alike, as those of all layers are, are cut once.

A slab goes into the first round that keeps the order and has room on all ranks that need it. So
pipeline stages, and the ranks of different experts, go through their rounds side by side.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_hf.errors import Error
from dcp_hf.pieces import Box
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.sharing.needs import Form, Limits, Needs
from dcp_hf.sharing.slabs import Part, Slab, clipped, cut_slabs

_Numbers = NDArray[np.int64]

# A rank reads neighboring slabs, to join their requests, until it has this fraction of its share.
_RUNS_PER_RANK = 8
# An all-gather among more ranks than this gets smaller slabs, so that more of them start with data.
_FEW_REPLICAS = 8
# A source gets a single reader if its slabs would otherwise read this many times its bytes.
_REREAD = 1.01


class SharePlan(NamedTuple):
    """A `SharePlan` tells the ranks of one cohort which slabs they get, and who reads those.

    Attributes:
        schedule: A row for each slab: its round, source, key in `slabs` and reader. Sources
            are numbered as in the cohort's `Needs`.
        slabs: The slabs. One that no rank of the cohort reads has only the cohort's own parts.
        replicas: The ranks of each set that a part names, in ascending order.
        rounds: The number of rounds in the whole group.
    """

    schedule: _Numbers
    slabs: dict[int, Slab]
    replicas: dict[int, tuple[int, ...]]
    rounds: int


class _Cut(NamedTuple):
    """A `_Cut` is a slab that any number of sources have, with what scheduling needs to know."""

    number: int
    slab: Slab
    # The cohorts that need it, the bytes that each one gets, and each one's parts.
    cohorts: _Numbers
    sizes: _Numbers
    parts: dict[int, list[Part]]
    # The number of the set of ranks that may read it.
    readers: int
    # The bytes that are read, and the most that they take in any of the reader's buffers.
    size: int
    space: int
    # Where it starts in its source, from 0 to 1.
    start: float
    # Whether it has the same reader as the slab before, who then reads their common scales once.
    follows: bool


@gc_paused()
def plan_share(needs: Sequence[Needs], budget: int) -> list[SharePlan]:
    """Returns each rank's plan. Ranks that are given with one object of needs get one plan."""
    cohorts: defaultdict[int, list[int]] = defaultdict(list)
    for rank, each in enumerate(needs):
        cohorts[id(each)].append(rank)
    members = list(cohorts.values())
    plans = _Planner([needs[ranks[0]] for ranks in members], members, Limits.of(budget)).plans()
    by_needs = dict(zip(cohorts, plans, strict=True))
    return [by_needs[id(each)] for each in needs]


class _Planner:
    """A `_Planner` plans for cohorts, given the needs and the ranks of each."""

    def __init__(self, needs: list[Needs], members: list[list[int]], limits: Limits) -> None:
        self._needs, self._members, self._limits = needs, members, limits
        self._cuts: list[_Cut] = []
        # Sets of ranks are numbered by their cohorts.
        self._set_numbers: dict[tuple[int, ...], int] = {}
        self._sets: list[tuple[int, ...]] = []
        # Each cohort's sources, under the numbers that they have in the whole group.
        self._own_sources: list[list[int]] = []
        self._places: list[int] = []

    def plans(self) -> list[SharePlan]:
        cuts = self._cut_sources()
        order = list(self._in_order(cuts))
        schedule = np.array(list(self._schedule(order)), np.int64).reshape(-1, 4)
        rounds = int(schedule[:, 0].max(initial=-1)) + 1
        # Each row is repeated for each of its cohorts, and these are then sorted by cohort.
        cohorts = np.concatenate([np.empty(0, np.int64), *(cut.cohorts for _, cut in order)])
        rows = np.repeat(np.arange(len(order)), [len(cut.cohorts) for _, cut in order])
        ends = np.cumsum(np.bincount(cohorts, minlength=len(self._needs)))
        by_cohort = np.split(rows[np.argsort(cohorts, kind="stable")], ends[:-1])
        return [self._plan(cohort, schedule[own], rounds) for cohort, own in enumerate(by_cohort)]

    def _cut_sources(self) -> list[list[_Cut]]:
        """Numbers the sources of all cohorts, and returns the slabs of each."""
        numbers: dict[tuple[str, bool], int] = {}
        kinds: list[tuple[int, Form, tuple[Box, ...]]] = []
        kinds_of: list[list[int]] = []
        for cohort, needs in enumerate(self._needs):
            first, own = len(kinds), []
            kinds += ((cohort, *kind) for kind in needs.boxes)
            for name, place, kind in zip(needs.names, needs.places, needs.kinds, strict=True):
                if (number := numbers.get(name)) is None:
                    number = numbers[name] = len(kinds_of)
                    kinds_of.append([])
                    self._places.append(place)
                kinds_of[number].append(first + kind)
                own.append(number)
            self._own_sources.append(own)
        known: dict[tuple[int, ...], list[_Cut]] = {}
        cuts = []
        for name, key in zip(numbers, map(tuple, kinds_of), strict=True):
            if key not in known:
                known[key] = self._cut(name[0], [kinds[kind] for kind in key])
            cuts.append(known[key])
        return cuts

    def _cut(self, name: str, kinds: list[tuple[int, Form, tuple[Box, ...]]]) -> list[_Cut]:
        """Cuts one source, given its form and the needed boxes for each cohort that needs any."""
        form, needed = kinds[0][1], defaultdict[Box, list[int]](list)
        for cohort, its_form, boxes in kinds:
            if its_form != form:
                ranks = self._members[kinds[0][0]][0], self._members[cohort][0]
                raise Error(
                    f"Ranks {ranks[0]} and {ranks[1]} of the group see {name} in different shapes "
                    "or formats. Give all ranks that share the same checkpoint and config."
                )
            for box in boxes:
                needed[box].append(cohort)
        parts = [Part(box, self._set_of(cohorts)) for box, cohorts in needed.items()]
        many = any(len(self._sets[part.replicas]) > _FEW_REPLICAS for part in parts)
        slabs = list(cut_slabs(form, parts, self._limits.slab_bytes // (2 if many else 1)))
        placements = [form.placement(slab.box) for slab in slabs]
        whole = sum(form.placement(tuple(map(range, form.shape))).stored)
        one_reader = sum(sum(each.stored) for each in placements) > _REREAD * whole

        first = len(self._cuts)
        for slab, placement in zip(slabs, placements, strict=True):
            # A single reader has to learn of every slab, even of those that it does not need.
            sizes = dict.fromkeys((kind[0] for kind in kinds) if one_reader else (), 0)
            own, sent = defaultdict[int, list[Part]](list), 0
            for part in slab.parts:
                sent += (size := form.placement(clipped(part.need, slab.box)).size)
                for cohort in needed[part.need]:
                    sizes[cohort] = sizes.get(cohort, 0) + size
                    own[cohort].append(part)
            cut = _Cut(
                len(self._cuts),
                slab,
                np.array(list(sizes), np.int64),
                np.array(list(sizes.values()), np.int64),
                own,
                self._set_of(sorted(sizes)),
                placement.size,
                max(placement.size, sent),
                _fraction(placement.boxes[0], form.grids[0].shape),
                one_reader and len(self._cuts) > first,
            )
            self._cuts.append(cut)
        return self._cuts[first:]

    def _set_of(self, cohorts: list[int]) -> int:
        """Returns the number of the set of these cohorts' ranks."""
        number = self._set_numbers.setdefault(tuple(cohorts), len(self._sets))
        if number == len(self._sets):
            self._sets.append(tuple(sorted(chain(*(self._members[each] for each in cohorts)))))
        return number

    def _in_order(self, cuts: list[list[_Cut]]) -> Iterator[tuple[int, _Cut]]:
        """Yields each slab with its source, in the order of the files.

        Sources that fill one staged tensor come together, and advance at the same pace, so that
        few staging buffers are partly filled at any time.
        """
        parents = list(range(len(cuts)))

        def root(source: int) -> int:
            while parents[source] != source:
                parents[source] = parents[parents[source]]
                source = parents[source]
            return source

        for needs, own in zip(self._needs, self._own_sources, strict=True):
            for first, *others in needs.links:
                for other in others:
                    parents[root(own[other])] = root(own[first])
        linked: defaultdict[int, list[tuple[int, _Cut]]] = defaultdict(list)
        for source in sorted(range(len(cuts)), key=self._places.__getitem__):
            linked[root(source)] += ((source, cut) for cut in cuts[source])
        for slabs in linked.values():
            yield from sorted(slabs, key=lambda each: each[1].start)

    def _schedule(self, order: list[tuple[int, _Cut]]) -> Iterator[tuple[int, int, int, int]]:
        """Yields the row of each slab. Its reader is the rank that has read the least so far."""
        limit, world = self._limits.round_bytes, sum(map(len, self._members))
        share = sum(cut.size for _, cut in order) // world
        run_bytes = min(self._limits.slab_bytes // 2, share // _RUNS_PER_RANK)
        # These are each cohort's latest round, and the bytes that it receives in that round.
        reached, received = np.zeros((2, len(self._needs)), np.int64)
        # Likewise, these are for what each rank reads.
        reading, total = [(0, 0)] * world, np.zeros(world, np.int64)
        candidates = [np.array(ranks) for ranks in self._sets]
        runs: dict[int, tuple[int, int]] = {}
        latest_reader: dict[int, int] = {}
        for source, cut in order:
            reader, run = runs.get(cut.readers, (-1, run_bytes + 1))
            if cut.follows:
                reader = latest_reader[source]
            elif run + cut.size > run_bytes:
                ranks = candidates[cut.readers]
                reader, run = int(ranks[total[ranks].argmin()]), 0
            runs[cut.readers], latest_reader[source] = (reader, run + cut.size), reader
            total[reader] += cut.size

            rounds = reached[cut.cohorts]
            number = int(rounds.max())
            sizes = received[cut.cohorts] * (rounds == number) + cut.sizes
            space = cut.space + (reading[reader][1] if reading[reader][0] == number else 0)
            if space > limit or sizes.max() > limit:
                number, sizes, space = number + 1, cut.sizes, cut.space
            reached[cut.cohorts], received[cut.cohorts] = number, sizes
            reading[reader] = number, space
            yield number, source, cut.number, reader

    def _plan(self, cohort: int, schedule: _Numbers, rounds: int) -> SharePlan:
        """Returns a cohort's plan, given its own copy of the rows that concern it."""
        own = np.array(self._own_sources[cohort], np.int64)
        order = own.argsort()
        schedule[:, 1] = order[np.searchsorted(own, schedule[:, 1], sorter=order)]
        read = set(schedule[np.isin(schedule[:, 3], self._members[cohort]), 2].tolist())
        slabs = {}
        for number in set(schedule[:, 2].tolist()):
            slab, parts = self._cuts[number].slab, self._cuts[number].parts.get(cohort, ())
            slabs[number] = slab if number in read else Slab(slab.box, tuple(parts))
        sets = {part.replicas for slab in slabs.values() for part in slab.parts}
        return SharePlan(schedule, slabs, {each: self._sets[each] for each in sets}, rounds)


def _fraction(box: Box, shape: Sequence[int]) -> float:
    """Returns the fraction of a tensor's elements that come before a box."""
    fraction = 0.0
    for span, size in zip(reversed(box), reversed(shape), strict=True):
        fraction = (span.start + fraction) / size
    return fraction

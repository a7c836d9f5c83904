"""Proves that the ranks' offers make up each tensor exactly once, and shares out the writing."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.pieces import View, tiles
from dcp_hf.planners.save.local_plan import INCONSISTENT, LocalSavePlan, Part
from dcp_hf.quant.encoding import Form

_UNCOVERED = (
    "The ranks' shards do not make up these tensors exactly once. Every rank must call the save, "
    "with all its virtual-pipeline chunks and without no_dist=True. For strided DTensor shards, "
    "pass planner=HFSavePlanner():"
)
# A part that several ranks have is cut up among them if it is over this fraction of an even share,
# as an embedding is in a large job. It keeps to stretches that an object store takes as parts.
_CUTS, _LEAST_CUT = 8, 64 << 20
# How the names of buffers end that each replica updates from its own batches. Their replicas are
# not compared, and the lowest rank's are saved.
STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "tokens_per_expert")


class Assignment(NamedTuple):
    """`rank` writes `view` of a tensor from within its offer of that number, or from the source."""

    rank: int
    offer: int | None
    view: View


class Assignments(NamedTuple):
    written: list[Assignment]
    # Where the model has several tensors for one stored tensor, as with a tied head, the others
    # are only summed, and their sums must equal the written one's.
    witnesses: dict[str, list[Assignment]]
    origin: str = ""


# The ranks that make one offer, in groups that know it by the same number.
_Holders = list[tuple[Sequence[int], int | None]]
# By origin, then by view.
_Offered = dict[str, dict[View, _Holders]]


class ReplicaMap:
    """All ranks' inventories. Ranks that are replicas of one another share an entry."""

    def __init__(self, local_plans: Sequence[tuple[LocalSavePlan, Sequence[int]]]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self.coded: dict[str, Form | None] = {}
        self.stored: dict[str, TensorInfo] = {}
        self.paired = {name for local_plan, _ in local_plans for name in local_plan.paired}
        self._parts: defaultdict[tuple[str, Part], _Offered] = defaultdict(dict)
        self._offered: defaultdict[str, _Offered] = defaultdict(dict)
        spares: defaultdict[str, _Offered] = defaultdict(dict)
        problems = Problems()
        for local_plan, ranks in local_plans:
            for name, info in local_plan.tensors.items():
                if self.tensors.setdefault(name, info) != info:
                    problems.add(INCONSISTENT, name)
            for name, form in local_plan.coded.items():
                if self.coded.setdefault(name, form) != form:
                    problems.add(INCONSISTENT, name)
            for name, info in local_plan.stored.items():
                if self.stored.setdefault(name, info) != info:
                    problems.add(INCONSISTENT, name)
            for number, (name, origin, view, spare, part) in enumerate(local_plan.regions):
                values = spares if spare else self._offered
                offered = self._parts[name, part] if part else values[name]
                offered.setdefault(origin, {}).setdefault(view, []).append((ranks, number))
        problems.raise_any()
        # What the model has itself, and not as a duplicate of something else.
        self.live = self.tensors.keys() - (spares.keys() - self._offered.keys())
        self._offered = defaultdict(dict, spares | self._offered)
        for name in (name for name in self._offered if name.endswith(STATISTICS)):
            for holders in (h for views in self._offered[name].values() for h in views.values()):
                holders[:] = [min(([min(ranks)], number) for ranks, number in holders)]

    def origin(self, name: str) -> str:
        return next(iter(self._offered[name]), name)

    def versions(self, name: str) -> list[tuple[str, list[tuple[View, _Holders]]]]:
        """By origin, each set of parts that makes up the tensor, with all that hold each part."""
        return _versions(self._offered[name], self.tensors[name])

    def share_out(
        self, sizes: Mapping[str, int], hosts: Sequence[str], uncut: Container[str] = ()
    ) -> dict[str, Assignments]:
        """`sizes` has each stored tensor's bytes per element. Replicas cut no part of `uncut`."""
        load = [0] * len(hosts)
        total = sum(math.prod(shape) * sizes[name] for name, (shape, _) in self.tensors.items())
        most = max(_LEAST_CUT, total // (_CUTS * len(hosts)))
        versions = {n: _versions(self._offered[n], info) for n, info in self.tensors.items()}
        if uncovered := [name for name, found in versions.items() if not found]:
            raise Error(listing(_UNCOVERED, uncovered))

        def urgency(name: str) -> tuple[int, int]:
            """Tensors with the fewest replicas go first, and the small ones then level the load."""
            holders = next((each for _, parts in versions[name] for _, each in parts), [])
            return sum(len(ranks) for ranks, _ in holders), -math.prod(self.tensors[name].shape)

        shares = {}
        for name in sorted(self.tensors, key=urgency):
            (origin, parts), *others = versions[name]
            shares[name] = Assignments(
                _choose(
                    parts, load, hosts, sizes[name], 0 if name in uncut else most // sizes[name]
                ),
                {other: _choose(each, load, hosts, 0, 0) for other, each in others},
                origin,
            )
        return shares

    def add_carried(self, name: str, info: TensorInfo, world: int) -> None:
        """Any rank can read it from the source."""
        self.tensors[name] = info
        if numel := math.prod(info.shape):
            self._offered[name] = {name: {_whole(numel): [(range(world), None)]}}

    def has(self, name: str, part: Part, info: TensorInfo) -> bool:
        """Whether the ranks' offers of that part of a weight make up a tensor of that shape."""
        return bool(_versions(self._parts[name, part] if part else self._offered[name], info))

    def add_part(self, name: str, part: Part, stored: str, info: TensorInfo) -> None:
        self.tensors[stored], self._offered[stored] = info, self._parts[name, part]

    def remove(self, name: str) -> None:
        del self.tensors[name]
        self._offered.pop(name, None)


def _versions(offered: _Offered, info: TensorInfo) -> list[tuple[str, list[tuple[View, _Holders]]]]:
    """The sets of parts that each make up the tensor: usually one, and none if any falls short."""
    whole = _whole(math.prod(info.shape))
    together = [part for views in offered.values() for part in views.items()]
    if _tiles(tuple(view for view, _ in together), whole):
        return [(next(iter(offered), ""), together)]
    if not all(tiles(views, whole) for views in offered.values()):
        return []
    return [(origin, list(views.items())) for origin, views in offered.items()]


def _choose(
    parts: list[tuple[View, _Holders]],
    load: list[int],
    hosts: Sequence[str],
    itemsize: int,
    most: int,
) -> list[Assignment]:
    """The least busy replica of each part, keeping the tensor on one rank or host if possible.

    Unless `most` is 0, replicas share a contiguous part that has more elements than that.
    """
    shares: list[Assignment] = []
    ranks_used, hosts_used = set[int](), set[str]()
    for view, holders in parts:
        numel, (ranks, number) = view.numel, holders[0]
        rank = ranks[0]
        if len(holders) > 1 or len(ranks) > 1:
            numbers = {rank: number for ranks, number in reversed(holders) for rank in ranks}
            if 0 < most < numel and view.axes == ((numel, 1),) and len(numbers) > 1:
                for stretch in _stretches(view, -(-numel // most)):
                    rank = min(numbers, key=load.__getitem__)
                    load[rank] += stretch.numel * itemsize
                    shares.append(Assignment(rank, numbers[rank], stretch))
                continue
            near = [r for r in numbers if hosts[r] in hosts_used] if hosts_used else ()
            rank = min(sorted(ranks_used & numbers.keys() or near or numbers), key=load.__getitem__)
            number = numbers[rank]
        ranks_used.add(rank)
        hosts_used.add(hosts[rank])
        load[rank] += numel * itemsize
        shares.append(Assignment(rank, number, view))
    return shares


def _stretches(view: View, count: int) -> list[View]:
    edges = [view.offset + at * view.numel // count for at in range(count + 1)]
    return [View(start, ((stop - start, 1),)).merged() for start, stop in pairwise(edges)]


# Layers are cut alike.
_tiles = lru_cache(maxsize=64)(tiles)


@lru_cache(maxsize=1024)
def _whole(numel: int) -> View:
    return View(0, ((numel, 1),)).merged()

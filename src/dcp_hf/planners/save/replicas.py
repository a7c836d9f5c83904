"""This module proves that the ranks' regions cover each tensor exactly once, and picks the writers.

Where several ranks hold the same region, they are replicas, and the least busy one writes it.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.pieces import View, covers_once
from dcp_hf.planners.save.regions import INCONSISTENT, LocalPlans, RegionKind

_UNCOVERED = (
    "The ranks' shards do not make up these tensors exactly once. Every rank must call the save, "
    "with all its virtual-pipeline chunks and without no_dist=True. For strided DTensor shards, "
    "pass planner=HFSavePlanner():"
)
# A replicated region is split among its replicas if it exceeds 1/_SPLITS of a rank's even share, as
# an embedding does in a large job. The splits stay large enough to be parts of an upload.
_SPLITS, _MIN_SPLIT_BYTES = 8, 64 << 20
# These are the suffixes of buffers that each replica updates from its own batches. Their replicas
# are not compared, and those of the lowest rank are saved.
STATISTICS = ("running_mean", "running_var", "num_batches_tracked", "tokens_per_expert")


class RankChunk(NamedTuple):
    """A `RankChunk` is the elements `view` of a stored tensor, which `rank` supplies."""

    rank: int
    # The number of the rank's region that contains them. It is None if they are read from the
    # source, or produced by quantizing.
    region: int | None
    view: View


class TensorChunks(NamedTuple):
    """`TensorChunks` says which ranks supply one stored tensor."""

    written: list[RankChunk]
    # The model may have several tensors for one stored tensor, as with a tied head. The chunks of
    # the others are listed here, by their names in the model. They are only checksummed, and each
    # checksum must equal that of the written tensor.
    tied: Mapping[str, list[RankChunk]]
    # The model's name for the tensor that is written.
    origin: str = ""


# These take all fields as one tuple, and are twice as fast as the classes' own constructors.
_rank_chunk, _tensor_chunks = (
    partial(tuple.__new__, RankChunk),
    partial(tuple.__new__, TensorChunks),
)
_UNTIED: Mapping[str, list[RankChunk]] = {}

# A region of a stored tensor in one local plan: the model's name for the tensor, the view, the
# plan's ranks in ascending order, and the region's number in that plan.
_Held = tuple[str, View, Sequence[int], int | None]
# The ranks that hold one region, in groups whose local plans give it the same number.
_Holders = list[tuple[Sequence[int], int | None]]
# The holders of a stored tensor's regions, by the model's name for the tensor and then by view.
_Regions = dict[str, dict[View, _Holders]]
# A set of regions that covers a tensor exactly once, with the model's name for the tensor.
_Covering = tuple[str, list[tuple[View, _Holders]]]
_Value = TypeVar("_Value")


class ReplicaMap:
    """A `ReplicaMap` merges all local plans, and tells which ranks hold each region of each tensor.

    Attributes:
        tensors: The stored tensors, in the model's dtypes.
        live: The names of those that the model holds itself, and not as duplicates of others.
        quantized, stored, paired: The unions of the `LocalSavePlan` fields with these names.
    """

    def __init__(self, local_plans: LocalPlans) -> None:
        problems = Problems()
        self.tensors = _agreed([plan.tensors for plan, _ in local_plans], problems)
        self.quantized = _agreed([plan.quantized for plan, _ in local_plans], problems)
        self.stored = _agreed([plan.stored for plan, _ in local_plans], problems)
        problems.raise_any()
        self.paired = {name for plan, _ in local_plans for name in plan.paired}
        values, fallbacks = defaultdict[str, list[_Held]](list), defaultdict[str, list[_Held]](list)
        self._other_kinds: defaultdict[tuple[str, RegionKind], list[_Held]] = defaultdict(list)
        for plan, ranks in local_plans:
            for number, (name, origin, view, fallback, kind) in enumerate(plan.regions):
                if kind:
                    self._other_kinds[name, kind].append((origin, view, ranks, number))
                else:
                    (fallbacks if fallback else values)[name].append((origin, view, ranks, number))
        only_duplicates = {name for name in fallbacks if name not in values}
        live = self.tensors.copy()
        for name in only_duplicates:
            live.pop(name, None)
        self.live = live.keys()
        values.update((name, fallbacks[name]) for name in only_duplicates)
        for name in [name for name in values if name.endswith(STATISTICS)]:
            values[name] = [
                (origin, view, *min(([min(ranks)], number) for ranks, number in holders))
                for origin, views in _grouped(values[name]).items()
                for view, holders in views.items()
            ]
        self._values = values

    def origin(self, name: str) -> str:
        """Returns the model's name for a stored tensor."""
        return next((origin for origin, *_ in self._values[name]), name)

    def coverings(self, name: str) -> list[_Covering]:
        """Returns each set of regions that covers the tensor, with the holders of each region."""
        return _coverings(self._values[name], self.tensors[name])

    def choose_writers(
        self, itemsizes: Mapping[str, int], hosts: Sequence[str], unsplit: Container[str] = ()
    ) -> dict[str, TensorChunks]:
        """Returns the chunks of each tensor, balanced over the ranks, or raises if any is missing.

        Args:
            itemsizes: The bytes that an element of each tensor takes when it is stored.
            hosts: The host of each rank.
            unsplit: The tensors whose regions must not be split among their replicas.
        """
        load, values = [0] * len(hosts), self._values
        # The queue has the tensors by their number of replicas and their negated size. Each comes
        # with its coverings, or with its only region if one local plan has it whole and no other
        # has it at all. That is so for nearly all experts, and needs no further proof of coverage.
        queue = defaultdict[tuple[int, int], list[tuple[str, _Held | list[_Covering]]]](list)
        total, uncovered = 0, []
        for name, info in self.tensors.items():
            held, numel = values[name], math.prod(info.shape)
            total += numel * itemsizes[name]
            if len(held) == 1 and (only := held[0])[1] == _whole(numel):
                queue[len(only[2]), -numel].append((name, only))
            elif coverings := _coverings(held, info):
                holders = next((each for _, regions in coverings for _, each in regions), [])
                queue[sum(len(ranks) for ranks, _ in holders), -numel].append((name, coverings))
            else:
                uncovered.append(name)
        if uncovered:
            raise Error(listing(_UNCOVERED, uncovered))

        chunks, split_bytes = {}, max(_MIN_SPLIT_BYTES, total // (_SPLITS * len(hosts)))
        # This is a heap of all ranks by their load, kept while tensors that all hold are in turn.
        idlest: list[tuple[int, int]] = []
        # Tensors with the fewest replicas go first, and the small ones then level the load.
        for (replicas, negated), entries in sorted(queue.items()):
            for name, found in entries:
                itemsize = itemsizes[name]
                if isinstance(found, tuple) and (size := -negated * itemsize) <= split_bytes:
                    origin, view, ranks, number = found
                    if replicas == len(load):
                        idlest = idlest or sorted(zip(load, range(len(load)), strict=True))
                        least, rank = idlest[0]
                        heapq.heapreplace(idlest, (least + size, rank))
                    else:
                        rank = ranks[0]
                        for other_rank in ranks:
                            if load[other_rank] < load[rank]:
                                rank = other_rank
                    load[rank] += size
                    written = [_rank_chunk((rank, number, view))]
                    chunks[name] = _tensor_chunks((written, _UNTIED, origin))
                    continue
                idlest = []
                (origin, regions), *others = (
                    self.coverings(name) if isinstance(found, tuple) else found
                )
                max_numel = 0 if name in unsplit else split_bytes // itemsize
                chunks[name] = TensorChunks(
                    _choose_replicas(regions, load, hosts, itemsize, max_numel),
                    {other: _choose_replicas(tied, load, hosts, 0, 0) for other, tied in others},
                    origin,
                )
        return chunks

    def add_carried(self, name: str, info: TensorInfo, world_size: int) -> None:
        """Adds a tensor that any rank can read from the source."""
        self.tensors[name] = info
        if numel := math.prod(info.shape):
            self._values[name] = [(name, _whole(numel), range(world_size), None)]

    def covers(self, name: str, kind: RegionKind, info: TensorInfo) -> bool:
        """Returns whether a weight's regions of that kind cover a tensor of that shape."""
        return bool(_coverings(self._other_kinds[name, kind] if kind else self._values[name], info))

    def store_as(self, name: str, kind: RegionKind, stored: str, info: TensorInfo) -> None:
        """Makes a weight's regions of that kind the stored tensor `stored`."""
        self.tensors[stored], self._values[stored] = info, self._other_kinds[name, kind]

    def remove(self, name: str) -> None:
        del self.tensors[name]
        self._values.pop(name, None)


def _agreed(by_plan: list[dict[str, _Value]], problems: Problems) -> dict[str, _Value]:
    """Returns the union of the plans' dicts, and adds the names on which they differ."""
    union: dict[str, _Value] = {}
    for own in by_plan:
        union.update(own)
    for own in by_plan:
        if not own.items() <= union.items():
            for name in (name for name, value in own.items() if union[name] != value):
                problems.add(INCONSISTENT, name)
    return union


def _grouped(held: list[_Held]) -> _Regions:
    regions: _Regions = {}
    for origin, view, ranks, number in held:
        try:
            regions[origin][view].append((ranks, number))
        except KeyError:
            regions.setdefault(origin, {})[view] = [(ranks, number)]
    return regions


def _coverings(held: list[_Held], info: TensorInfo) -> list[_Covering]:
    """Returns the sets of regions that each cover a tensor: usually one, and none if any fails."""
    regions, whole = _grouped(held), _whole(math.prod(info.shape))
    together = [region for views in regions.values() for region in views.items()]
    if _cached_covers_once(tuple(view for view, _ in together), whole):
        return [(next(iter(regions), ""), together)]
    if not all(covers_once(views, whole) for views in regions.values()):
        return []
    return [(origin, list(views.items())) for origin, views in regions.items()]


def _choose_replicas(
    regions: list[tuple[View, _Holders]],
    load: list[int],
    hosts: Sequence[str],
    itemsize: int,
    max_numel: int,
) -> list[RankChunk]:
    """Picks the least busy replica of each region, and adds the region's bytes to its `load`.

    The tensor is kept on one rank, or else on one host, where that is possible. Unless `max_numel`
    is 0, a contiguous region with more elements than that is split among its replicas.
    """
    chunks: list[RankChunk] = []
    ranks_used, hosts_used = set[int](), set[str]()
    for view, holders in regions:
        numel, (ranks, number) = view.numel, holders[0]
        rank = ranks[0]
        if len(holders) > 1 or len(ranks) > 1:
            numbers = {rank: number for ranks, number in reversed(holders) for rank in ranks}
            if 0 < max_numel < numel and view.axes == ((numel, 1),) and len(numbers) > 1:
                for split in _split_evenly(view, -(-numel // max_numel)):
                    rank = min(numbers, key=load.__getitem__)
                    load[rank] += split.numel * itemsize
                    chunks.append(RankChunk(rank, numbers[rank], split))
                continue
            near = [r for r in numbers if hosts[r] in hosts_used] if hosts_used else ()
            rank = min(sorted(ranks_used & numbers.keys() or near or numbers), key=load.__getitem__)
            number = numbers[rank]
        ranks_used.add(rank)
        hosts_used.add(hosts[rank])
        load[rank] += numel * itemsize
        chunks.append(RankChunk(rank, number, view))
    return chunks


def _split_evenly(view: View, count: int) -> list[View]:
    edges = [view.offset + at * view.numel // count for at in range(count + 1)]
    return [View(start, ((stop - start, 1),)).merged() for start, stop in pairwise(edges)]


# All layers are sharded alike, so the same proof is asked for many times.
_cached_covers_once = lru_cache(maxsize=64)(covers_once)


@lru_cache(maxsize=1024)
def _whole(numel: int) -> View:
    return View(0, ((numel, 1),)).merged()

"""This module turns a `SharePlan` into one rank's rounds, with their buffers' layout and messages.

The ranks that need the same box are its *replicas*. In a round, each set of replicas has one region
in the buffer of each of its ranks, laid out alike. It is filled in steps:

- In the first step, each reader sends its parts for the set to just one rank of the set, or keeps
  them if it is in the set itself.
- In the other steps the set all-gathers the region by Bruck's algorithm. With 128 replicas that
  takes 7 steps, in each of which a rank sends to one peer and receives from one.

Both ends of a message have it in the same step of the same round, and each rank runs those in
order. So the earliest unfinished step can always finish, on any backend, and needs no barrier.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

from dcp_hf.pieces import Box
from dcp_hf.sharing.global_plan import SharePlan
from dcp_hf.sharing.needs import Placement, Source
from dcp_hf.sharing.slabs import clipped


class Placed(NamedTuple):
    """A `Placed` is a box of a source, whose stored bytes lie at `offset` in some buffer."""

    source: Source
    box: Box
    placement: Placement
    offset: int


class Transfer(NamedTuple):
    """A `Transfer` is a message, whose bytes on this rank are `span` of the round's buffer."""

    sender: int
    receiver: int
    span: slice


@dataclass
class Round:
    """A `Round` is what one rank does in the round `number` of the group."""

    number: int
    # The slabs that the rank reads, in a buffer of `read_size` bytes.
    slabs: list[Placed] = field(default_factory=list)
    read_size: int = 0
    # The parts that it copies from those slabs to the round's buffer, which has `size` bytes.
    packed: list[tuple[Placed, Placed]] = field(default_factory=list)
    size: int = 0
    steps: list[list[Transfer]] = field(default_factory=list)
    # The boxes that it needs, each with what has arrived of it in the round's buffer.
    arrived: list[tuple[Box, Placed]] = field(default_factory=list)
    # Likewise for the boxes that no other rank needs, and which it takes straight from its slabs.
    kept: list[tuple[Box, Placed]] = field(default_factory=list)

    def add_slab(self, source: Source, box: Box) -> Placed:
        """Adds a slab for this rank to read, and returns it."""
        self.slabs.append(slab := Placed(source, box, source.form.placement(box), self.read_size))
        self.read_size += slab.placement.size
        return slab

    def received(self, rank: int) -> int:
        """Returns the bytes that other ranks send to `rank`, whose round this is."""
        spans = (span for step in self.steps for _, receiver, span in step if receiver == rank)
        return sum(span.stop - span.start for span in spans)


class _Delivery(NamedTuple):
    """A `_Delivery` is a part of a slab, on its way to the replica at `position` of the ring."""

    position: int
    reader: int
    need: Box
    part: Placed
    # This is set if this rank is the reader.
    slab: Placed | None


class _Replicas:
    """`_Replicas` is a set of ranks, in the ring in which they all-gather.

    The ring has them in bit-reversed order. Readers of neighboring slabs are neighboring ranks, and
    so start far apart, which evens out the messages. The last and longest messages then go between
    neighboring ranks, which are likely to share a host.
    """

    def __init__(self, ranks: Sequence[int], own: int) -> None:
        order = sorted(range(len(ranks)), key=lambda at: f"{at:032b}"[::-1])
        self._ranks, self.ring = ranks, [ranks[at] for at in order]
        self._positions = {rank: position for position, rank in enumerate(self.ring)}
        # This rank's position, or None if it is not in the set.
        self.own = self._positions.get(own)

    def nearest(self, reader: int) -> int:
        """Returns the position of the rank to which a reader hands its parts."""
        at = min(bisect_left(self._ranks, reader), len(self._ranks) - 1)
        return self._positions[self._ranks[at]]


def plan_rounds(plan: SharePlan, sources: Sequence[Source], own: int) -> list[Round]:
    """Returns the rounds in which the rank `own` has anything to do."""
    sets = {number: _Replicas(ranks, own) for number, ranks in plan.replicas.items()}
    # A slab's parts are worked out once, since all layers have the same.
    known: dict[tuple[int, bool], list[tuple[Box, int, Box, Placement]]] = {}
    rounds = []
    for number, rows in groupby(plan.schedule.tolist(), itemgetter(0)):
        current, deliveries = Round(number), defaultdict[int, list[_Delivery]](list)
        for _, source_number, key, reader in rows:
            source, (box, parts), slab = sources[source_number], plan.slabs[key], None
            if reads := reader == own:
                slab = current.add_slab(source, box)
            if (key, reads) not in known:
                known[key, reads] = [
                    (need, replicas, part := clipped(need, box), source.form.placement(part))
                    for need, replicas in parts
                    if reads or sets[replicas].own is not None
                ]
            for need, replicas, part, placement in known[key, reads]:
                if slab and sets[replicas].ring == [own]:
                    current.kept.append((need, slab))
                    continue
                placed, position = (
                    Placed(source, part, placement, 0),
                    sets[replicas].nearest(reader),
                )
                deliveries[replicas].append(_Delivery(position, reader, need, placed, slab))
        for replicas in sorted(deliveries):
            _add_region(current, sets[replicas], deliveries[replicas], own)
        rounds.append(current)
    return rounds


def batches_of(rounds: Iterable[Round], limit: int) -> list[list[Round]]:
    """Groups the rounds that have slabs to read, so that each group's fit in `limit` bytes."""
    batches, size = list[list[Round]](), 0
    for each in filter(attrgetter("slabs"), rounds):
        if not batches or size + each.read_size > limit:
            batches.append([])
            size = 0
        batches[-1].append(each)
        size += each.read_size
    return batches


def _add_region(current: Round, replicas: _Replicas, deliveries: list[_Delivery], own: int) -> None:
    """Adds to a round the region of one set of replicas, and the messages that fill it.

    If this rank is not in the set, the region has only what it reads for the set.
    """
    deliveries.sort(key=itemgetter(0, 1))
    offsets = list(accumulate((d.part.placement.size for d in deliveries), initial=current.size))
    current.size = offsets[-1]
    for (_, _, need, part, slab), offset in zip(deliveries, offsets, strict=False):
        placed = Placed(*part[:3], offset)
        if slab:
            current.packed.append((slab, placed))
        if replicas.own is not None:
            current.arrived.append((need, placed))

    first, handed = 0, []
    for (position, reader), same in groupby(deliveries, itemgetter(0, 1)):
        receiver, last = replicas.ring[position], first + len(list(same))
        if reader != receiver and own in (reader, receiver):
            handed.append(Transfer(reader, receiver, slice(offsets[first], offsets[last])))
        first = last
    gathered = _all_gather(replicas, [each.position for each in deliveries], offsets)
    for number, transfers in enumerate([handed, *gathered]):
        if number == len(current.steps):
            current.steps.append([])
        current.steps[number] += transfers


def _all_gather(
    replicas: _Replicas, positions: list[int], offsets: list[int]
) -> Iterator[list[Transfer]]:
    """Yields this rank's messages in each step, given who starts with the bytes at each offset.

    Before each step, a rank has what `distance` ranks, from itself on, began with.
    """
    ring, own, count, distance = replicas.ring, replicas.own, len(replicas.ring), 1
    while own is not None and distance < count:
        transfers, taken = [], min(distance, count - distance)
        for sender in (own, (own + distance) % count):
            # What the sender has may wrap around the end of the region.
            for low, high in ((sender, sender + taken), (0, sender + taken - count)):
                start, stop = (offsets[bisect_left(positions, at)] for at in (low, high))
                if start < stop:
                    receiver = ring[sender - distance]
                    transfers.append(Transfer(ring[sender], receiver, slice(start, stop)))
        yield transfers
        distance *= 2

"""The leader's plan for a `Resharder`: which bytes go from which rank to which, in which round.

Both ends of a parcel have it in the same round, and each rank takes its rounds in order. So the
earliest unfinished round can always finish, on any backend, and no barrier is needed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import torch

from dcp_hf.engine.buffers import BufferPool, aligned
from dcp_hf.errors import Error
from dcp_hf.pieces import tiles
from dcp_hf.sync.overlaps import cut, overlaps
from dcp_hf.sync.receiving import Demand
from dcp_hf.sync.supply import Supply
from dcp_hf.tensors.copy import Copy


class Parcel(NamedTuple):
    """Part of the HF tensor `name`. It travels in `dtype`, with `shift` already added.

    `taken` and `placed` have axes of the same sizes. Their buffers are the two sides' slots.
    """

    name: str
    sender: int
    taken: Copy
    receiver: int
    placed: Copy
    dtype: torch.dtype
    shift: float

    @property
    def size(self) -> int:
        return self.taken.window.numel * self.dtype.itemsize


def plan_routes(
    supply: Supply, demands: Sequence[Demand | None], budget: int
) -> list[list[list[Parcel]]]:
    """By rank and round."""
    limits = BufferPool(budget).for_sync()
    rounds: list[defaultdict[int, list[Parcel]]] = [defaultdict(list) for _ in demands]
    load: Counter[tuple[int, int]] = Counter()
    # The round that each pair of ranks has reached, and each receiver with its stand-ins.
    reached, staging = Counter[tuple[int, int]](), Counter[int]()
    for parcel, staged in _Router(supply, limits.transfer_bytes).parcels(demands):
        pair, size = (parcel.sender, parcel.receiver), aligned(parcel.size)
        number = max(reached[pair], staging[parcel.receiver] if staged else 0)
        while any(load[rank, number] + size > limits.round_bytes for rank in pair):
            number += 1
        reached[pair] = number
        if staged:
            staging[parcel.receiver] = number
        for rank in set(pair):
            load[rank, number] += size
            rounds[rank][number].append(parcel)
    return [[own[number] for number in sorted(own)] for own in rounds]


class _Router:
    """`limit` is for the bytes of one parcel."""

    def __init__(self, supply: Supply, limit: int) -> None:
        self._supply, self._limit = supply, limit
        # Layers are cut alike, so few of these are distinct.
        self._overlaps, self._cut, self._tiles = cache(overlaps), cache(cut), cache(tiles)

    def parcels(self, demands: Sequence[Demand | None]) -> Iterator[tuple[Parcel, bool]]:
        """In the order of the tensors, except that those for one set of stand-ins stay together."""
        order = {name: number for number, name in enumerate(self._supply.tensors)}
        queue = []
        for rank, demand in enumerate(demands):
            for target, copies in groupby(demand.copies if demand else (), attrgetter("tensor")):
                assert demand is not None
                dtype, staged = demand.tensors[target]
                placed = [(order[copy.stored.name], copy) for copy in copies if copy.stored]
                first = min((at for at, _ in placed), default=0)
                queue += [
                    (first if staged else at, rank, target, dtype, staged, c) for at, c in placed
                ]
        for _, rank, _, dtype, staged, copy in sorted(queue, key=lambda each: each[:3]):
            yield from ((parcel, staged) for parcel in self._fill(rank, dtype, copy))

    def _fill(self, rank: int, local: torch.dtype, move: Copy) -> list[Parcel]:
        stored, wanted, supply = move.stored, move.window, self._supply
        assert stored is not None
        name, (shape, given), parcels = stored.name, supply.tensors[stored.name], []
        for part in supply.parts[name]:
            if not (found := self._overlaps(shape, next(iter(part.values())).window, wanted)):
                continue
            sender = supply.choose(part, rank, given.itemsize * sum(each.numel for each in found))
            held = part[sender]
            # Two zero-centred sides cancel, and nothing is rounded.
            shift = held.shift + move.shift
            dtype = given if given.itemsize < local.itemsize and not shift else local
            parcels += [
                Parcel(
                    name,
                    sender,
                    Copy(stored, taken, held.tensor, held.slot),
                    rank,
                    Copy(stored, placed, move.tensor, move.slot),
                    dtype,
                    shift,
                )
                for overlap in self._overlaps(shape, held.window, wanted)
                for taken, placed in self._cut(overlap, self._limit // dtype.itemsize)
            ]
        if not self._tiles(tuple(parcel.placed.window.local for parcel in parcels), wanted.local):
            raise Error(
                f"The senders' shards of {name} do not fill rank {rank}'s exactly once: check the "
                "two sides' layouts."
            )
        return parcels

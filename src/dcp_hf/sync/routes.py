"""This module plans which bytes of a `Resharder` go from which rank to which, in which round.

Both ends of a transfer have it in the same round, and each rank runs its rounds in order. So the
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
from dcp_hf.pieces import covers_once
from dcp_hf.sync.global_plan import GlobalSendPlan
from dcp_hf.sync.overlaps import cut, overlaps
from dcp_hf.sync.receiving import ReceivePlan
from dcp_hf.tensors.copy import Copy


class Transfer(NamedTuple):
    """A `Transfer` moves a part of the HF tensor `name` from one rank's memory to another's.

    The values travel in `dtype`, with `shift` already added. The windows of the two copies have
    axes of the same sizes. The sender may be the receiver itself, and then no message is needed.
    """

    name: str
    sender: int
    sender_copy: Copy
    receiver: int
    receiver_copy: Copy
    dtype: torch.dtype
    shift: float

    @property
    def size(self) -> int:
        """The number of bytes that travel."""
        return self.sender_copy.window.numel * self.dtype.itemsize


def plan_routes(
    global_plan: GlobalSendPlan, receive_plans: Sequence[ReceivePlan | None], budget: int
) -> list[list[list[Transfer]]]:
    """Returns each rank's rounds, as lists of the transfers that it sends or receives.

    A transfer goes into the first round that keeps the order and has room on both of its ranks.
    """
    limits = BufferPool(budget).for_sync()
    rounds: list[defaultdict[int, list[Transfer]]] = [defaultdict(list) for _ in receive_plans]
    load: Counter[tuple[int, int]] = Counter()
    # These are the latest rounds of each pair of ranks, and of each receiver's staged tensors. A
    # receiver stages one tensor at a time, so those transfers must stay in order across senders.
    reached, reached_staged = Counter[tuple[int, int]](), Counter[int]()
    for transfer, staged in _Router(global_plan, limits.transfer_bytes).transfers(receive_plans):
        pair, size = (transfer.sender, transfer.receiver), aligned(transfer.size)
        number = max(reached[pair], reached_staged[transfer.receiver] if staged else 0)
        while any(load[rank, number] + size > limits.round_bytes for rank in pair):
            number += 1
        reached[pair] = number
        if staged:
            reached_staged[transfer.receiver] = number
        for rank in set(pair):
            load[rank, number] += size
            rounds[rank][number].append(transfer)
    return [[own[number] for number in sorted(own)] for own in rounds]


class _Router:
    """A `_Router` cuts the receivers' copies into transfers of at most `limit` bytes."""

    def __init__(self, global_plan: GlobalSendPlan, limit: int) -> None:
        self._global_plan, self._limit = global_plan, limit
        # All layers are sharded alike, so these functions see few distinct arguments.
        self._overlaps, self._cut, self._covers_once = (
            cache(overlaps),
            cache(cut),
            cache(covers_once),
        )

    def transfers(
        self, receive_plans: Sequence[ReceivePlan | None]
    ) -> Iterator[tuple[Transfer, bool]]:
        """Yields each transfer, and whether it fills a staged tensor.

        They come in the order of the HF tensors, except that those for one staged tensor stay
        together.
        """
        order = {name: number for number, name in enumerate(self._global_plan.tensors)}
        queue = []
        for rank, plan in enumerate(receive_plans):
            if plan is None:
                continue
            for tensor, copies in groupby(plan.copies, attrgetter("tensor")):
                dtype, staged = plan.tensors[tensor]
                ordered = [(order[copy.stored.name], copy) for copy in copies if copy.stored]
                first = min((at for at, _ in ordered), default=0)
                queue += [
                    (first if staged else at, rank, tensor, dtype, staged, c) for at, c in ordered
                ]
        for _, rank, _, dtype, staged, copy in sorted(queue, key=lambda each: each[:3]):
            yield from ((transfer, staged) for transfer in self._transfers_into(rank, dtype, copy))

    def _transfers_into(
        self, rank: int, local_dtype: torch.dtype, receiver_copy: Copy
    ) -> list[Transfer]:
        """Returns the transfers that fill one copy of a receiver, and proves that they cover it."""
        stored, wanted, global_plan = receiver_copy.stored, receiver_copy.window, self._global_plan
        assert stored is not None
        name, transfers = stored.name, []
        shape, sent_dtype = global_plan.tensors[name]
        for part in global_plan.parts[name]:
            if not (found := self._overlaps(shape, next(iter(part.values())).window, wanted)):
                continue
            size = sent_dtype.itemsize * sum(each.numel for each in found)
            sender = global_plan.choose_sender(part, rank, size)
            sender_copy = part[sender]
            # If both sides are zero-centered, their shifts cancel, and nothing is rounded.
            shift = sender_copy.shift + receiver_copy.shift
            narrower = sent_dtype.itemsize < local_dtype.itemsize
            dtype = sent_dtype if narrower and not shift else local_dtype
            transfers += [
                Transfer(
                    name,
                    sender,
                    Copy(stored, sent, sender_copy.tensor, sender_copy.slot),
                    rank,
                    Copy(stored, received, receiver_copy.tensor, receiver_copy.slot),
                    dtype,
                    shift,
                )
                for overlap in self._overlaps(shape, sender_copy.window, wanted)
                for sent, received in self._cut(overlap, self._limit // dtype.itemsize)
            ]
        filled = tuple(transfer.receiver_copy.window.local for transfer in transfers)
        if not self._covers_once(filled, wanted.local):
            raise Error(
                f"The senders' shards of {name} do not fill rank {rank}'s exactly once: check the "
                "two sides' layouts."
            )
        return transfers

"""The process group of a sync: steps that fail on all ranks or on none, and messages of bytes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from dcp_hf.errors import Error
from dcp_hf.storage import wire
from dcp_hf.sync import groups

_Result = TypeVar("_Result")


class Message(NamedTuple):
    """Both ends list the messages between them in the same order."""

    sender: int
    # None for every rank.
    receiver: int | None
    data: torch.Tensor


class Ranks:
    """The ranks of a sync, numbered within its group. Without `torch.distributed` there is one."""

    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self._group, resolved = group, groups.resolve(group)
        # `dist.get_rank(group)` looks up the rank in this job, which is wrong if the group has two.
        self.own, self.count = (resolved.rank(), resolved.size()) if resolved else (0, 1)
        # Where the backend takes its messages from.
        self.device = groups.message_device(resolved)
        self._failure: Exception | None = None

    @property
    def connected(self) -> bool:
        """Whether there are other ranks, and the group has not been destroyed."""
        return self.count > 1 and groups.is_registered(self._group)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Keeps a failure for `agree`, so that this rank still sends what others wait for."""
        try:
            yield
        except Exception as failure:
            self._failure = self._failure or failure

    def agree(self) -> None:
        """Raises on every rank if one has kept a failure."""
        failure, self._failure = self._failure, None
        if not self.total([failure is not None])[0]:
            return
        causes: list[Any] = [None] * self.count
        if self.count > 1:
            dist.all_gather_object(causes, failure and _cause(failure), self._group)
        try:
            if failure:
                raise failure
        finally:
            # A cycle through the traceback would keep the caller's tensors alive.
            del failure
        raise Error(next(f"On rank {rank}: {each}" for rank, each in enumerate(causes) if each))

    def together(self, step: Callable[[], _Result]) -> _Result:
        """This rank's result, once the step has succeeded on all."""
        with self.deferring():
            result = step()
        self.agree()
        return result

    def total(self, numbers: Sequence[int]) -> list[int]:
        if self.count == 1:
            return list(numbers)
        summed = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        dist.all_reduce(summed, group=self._group)
        return summed.tolist()

    def first(self, candidate: bool) -> int | None:
        """The lowest rank that is one."""
        flags = self.total([candidate and rank == self.own for rank in range(self.count)])
        return flags.index(1) if any(flags) else None

    def gather(self, leader: int, value: object) -> list[Any]:
        """Every rank's value, on the leader. Equal values are one object."""
        if self.count == 1:
            return [value]
        packed: list[Any] = [None] * self.count if self.own == leader else []
        dist.gather_object(wire.packed(value), packed or None, group=self._group, group_dst=leader)
        distinct = {each: wire.unpacked(each) for each in set(packed)}
        return [distinct[each] for each in packed]

    def decide(
        self, leader: int, bid: object, plan: Callable[[list[Any]], Sequence[_Result]]
    ) -> _Result:
        """The leader turns every rank's bid into a result for each."""
        bids = self.gather(leader, bid)
        if self.count == 1:
            return plan(bids)[0]

        def lead() -> list[bytes]:
            results = plan(bids)
            distinct = {key: wire.packed(each) for key, each in {id(r): r for r in results}.items()}
            return [distinct[id(each)] for each in results]

        packed = self.together(lambda: lead() if bids else None)
        own: list[Any] = [None]
        dist.scatter_object_list(own, packed, group=self._group, group_src=leader)
        result: _Result = wire.unpacked(own[0])
        return result

    @contextmanager
    def passing(self, messages: Iterable[Message]) -> Iterator[None]:
        """The messages travel during the block, and have arrived after it.

        NCCL orders them with the current stream, so their memory may be used again straight away.
        """
        group, pending, paired = self._group, list[Any](), []
        for sender, receiver, data in messages:
            if receiver is None:
                pending.append(dist.broadcast(data, group=group, group_src=sender, async_op=True))
            elif sender == self.own:
                paired.append(dist.P2POp(dist.isend, data, group=group, group_peer=receiver))
            else:
                paired.append(dist.P2POp(dist.irecv, data, group=group, group_peer=sender))
        pending += dist.batch_isend_irecv(paired) if paired else []
        yield
        for work in pending:
            work.wait()


def _cause(failure: Exception) -> str:
    return str(failure) if isinstance(failure, Error) else f"{type(failure).__name__}: {failure}"

"""This module has a group's collectives, and turns an error on one rank into one on all."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from dcp_hf.collectives import groups
from dcp_hf.errors import Error
from dcp_hf.storage import outages, wire

_Result = TypeVar("_Result")


class Message(NamedTuple):
    """A `Message` is bytes that one rank sends to another.

    Both ranks must list the messages between them in the same order.
    """

    sender: int
    # None means that the message is broadcast to every rank.
    receiver: int | None
    data: torch.Tensor


class Ranks:
    """`Ranks` is a process group. Without `torch.distributed` it has one rank.

    Ranks are numbered within the group. `own` is this rank's number, and `count` the group's size.
    """

    def __init__(self, group: "dist.ProcessGroup | None", argument: str = "group") -> None:
        self._group, resolved = group, groups.resolve(group, argument)
        # `dist.get_rank(group)` uses the rank in this job, which is wrong in a group of two jobs.
        self.own, self.count = (resolved.rank(), resolved.size()) if resolved else (0, 1)
        # The backend sends from, and receives into, the memory of this device.
        self.device = groups.message_device(resolved, argument)
        self._failure: BaseException | None = None

    @property
    def connected(self) -> bool:
        """Whether there are other ranks, and the group has not been destroyed."""
        return self.count > 1 and groups.is_registered(self._group)

    @contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """Keeps an error for `raise_deferred`, so that this rank still sends what others await."""
        try:
            yield
        except Exception as failure:
            self._failure = self._failure or failure

    @contextmanager
    def deferring_interrupt(self) -> Iterator[None]:
        """Keeps the first Ctrl-C for `raise_deferred`. A second one is raised at once.

        Python cannot interrupt a rank that waits for a message, so its sender must not leave early.
        """
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return

        def defer(number: int, frame: FrameType | None) -> None:
            signal.signal(signal.SIGINT, handler)
            try:
                handler(number, frame)
            except BaseException as interrupt:
                self._failure = interrupt
                outages.stop_waiting()

        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            if signal.getsignal(signal.SIGINT) is defer:
                signal.signal(signal.SIGINT, handler)
            # It has come after the last check.
            if isinstance(self._failure, KeyboardInterrupt | SystemExit):
                raise self._failure

    def raise_deferred(self) -> None:
        """Raises on every rank if any has deferred an error. All ranks must call this."""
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

    def run_step(self, step: Callable[[], _Result]) -> _Result:
        """Returns this rank's result of `step`, or raises if it has failed on any rank."""
        with self.deferring_errors():
            result = step()
        self.raise_deferred()
        return result

    def total(self, numbers: Sequence[int]) -> list[int]:
        """Returns the sums of all ranks' numbers, position by position."""
        if self.count == 1:
            return list(numbers)
        summed = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        dist.all_reduce(summed, group=self._group)
        return summed.tolist()

    def first(self, candidate: bool) -> int | None:
        """Returns the lowest rank that passes True, or None if none does."""
        flags = self.total([candidate and rank == self.own for rank in range(self.count)])
        return flags.index(1) if any(flags) else None

    def gather(self, coordinator: int, value: object) -> list[Any]:
        """Returns all ranks' values on the coordinator, and an empty list on the others.

        Values that are equal when they are packed come back as one object.
        """
        if self.count == 1:
            return [value]
        packed: list[Any] = [None] * self.count if self.own == coordinator else []
        dist.gather_object(
            wire.packed(value), packed or None, group=self._group, group_dst=coordinator
        )
        distinct = {each: wire.unpacked(each) for each in set(packed)}
        return [distinct[each] for each in packed]

    def plan_on_coordinator(
        self, coordinator: int, value: object, plan: Callable[[list[Any]], Sequence[_Result]]
    ) -> _Result:
        """Gathers the ranks' values, calls `plan` on the coordinator, and scatters its results."""
        values = self.gather(coordinator, value)
        if self.count == 1:
            return plan(values)[0]

        def plan_and_pack() -> list[bytes]:
            results = plan(values)
            distinct = {key: wire.packed(each) for key, each in {id(r): r for r in results}.items()}
            return [distinct[id(each)] for each in results]

        packed = self.run_step(lambda: plan_and_pack() if values else None)
        own: list[Any] = [None]
        dist.scatter_object_list(own, packed, group=self._group, group_src=coordinator)
        result: _Result = wire.unpacked(own[0])
        return result

    @contextmanager
    def exchanging(self, messages: Iterable[Message]) -> Iterator[None]:
        """Sends and receives the messages while the block runs, and waits for them at its end.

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


def _cause(failure: BaseException) -> str:
    return str(failure) if isinstance(failure, Error) else f"{type(failure).__name__}: {failure}"

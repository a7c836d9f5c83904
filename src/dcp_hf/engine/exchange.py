"""This module passes boxes of fp32 values between ranks.

Tensor data normally never leaves its rank. Two features need a little of it from other ranks: a
LoRA merge needs their shards of the factors (and for DoRA, their parts of each row's norm), and
quantization needs their partial amax of each scale block that spans ranks. Both describe that need
in an `ExchangePlan`, and one of two transports carries it out. `StoreExchange` goes through the
workspace of a save, which has no process group. `GroupExchange` prepares point-to-point messages
for a weight sync, which has no store.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from dcp_hf.pieces import Box
from dcp_hf.storage.commit.marks import State
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store

_ITEMSIZE = torch.float32.itemsize


class SharedBox(NamedTuple):
    """A `SharedBox` is a box of the tensor `key`, whose values `rank` makes available to others."""

    key: Hashable
    box: Box
    rank: int
    # The offset of its first byte, in all that the rank shares.
    start: int

    @property
    def numel(self) -> int:
        return math.prod(map(len, self.box))

    @property
    def stop(self) -> int:
        return self.start + _ITEMSIZE * self.numel


@dataclass
class ExchangePlan:
    """An `ExchangePlan` is one rank's part in an exchange."""

    # The rank's own boxes, in the order of their offsets and with no gaps between them.
    sent: list[SharedBox] = field(default_factory=list)
    # The other ranks' boxes that it needs, by key.
    received: dict[Hashable, list[SharedBox]] = field(default_factory=dict)
    # Its own boxes again, by the rank that needs them. Only `add_receivers` fills this in.
    receivers: dict[int, list[SharedBox]] = field(default_factory=dict)
    # A second exchange, of values that follow from this one's. All ranks have one, or none has.
    then: "ExchangePlan | None" = None

    def by_sender(self) -> dict[int, list[SharedBox]]:
        """Returns the boxes that this rank needs, by the rank that has them."""
        boxes = defaultdict[int, list[SharedBox]](list)
        for of_one_key in self.received.values():
            for shared in of_one_key:
                boxes[shared.rank].append(shared)
        return boxes


# This yields the values of one of a rank's own boxes in row-major order, in one or more parts.
ValuesOf = Callable[[SharedBox], Iterable[torch.Tensor]]
Received = Sequence[tuple[Box, torch.Tensor]]


@dataclass(frozen=True)
class StoreExchange:
    """A `StoreExchange` stages one file for each sending rank, from which the others read ranges.

    A box is written once, however many ranks need it. Only the part being written, and the ranges
    being read, are in memory.
    """

    plan: ExchangePlan
    store: Store
    workspace: Workspace
    # This gives the name of a rank's file.
    file: Callable[[int], str]
    # A rank announces this once its file is complete.
    state: State

    def run(self, rank: int, values_of: ValuesOf) -> int:
        """Stages this rank's boxes, waits for those that it needs, and returns the bytes staged."""
        size = self.plan.sent[-1].stop if self.plan.sent else 0

        def content() -> Iterator[memoryview]:
            for shared in self.plan.sent:
                for part in values_of(shared):
                    yield part.to("cpu", torch.float32).contiguous().numpy().data.cast("B")

        if size:
            self.workspace.put_staged(self.store, self.file(rank), size, content)
            self.workspace.announce(self.store, rank, self.state)
        if self.plan.received:
            self.workspace.wait_for(self.store, self.plan.by_sender(), self.state)
        return size

    def read(self, key: Hashable) -> Received:
        """Returns the other ranks' boxes of one tensor, with one request for each box."""
        if not (boxes := self.plan.received.get(key)):
            return ()
        return self.store.each(lambda shared: (shared.box, self._fetch([shared])[0]), boxes)

    def read_all(self, consume: Callable[[SharedBox, torch.Tensor], None]) -> None:
        """Passes every box to `consume`, from several threads, with one request for each sender.

        This suits many small boxes. Each tensor is a view of all that the request returned, so
        `consume` should copy what it keeps.
        """

        @torch.inference_mode()
        def read_sender(boxes: list[SharedBox]) -> None:
            for shared, values in zip(boxes, self._fetch(boxes), strict=True):
                consume(shared, values)

        self.store.each(read_sender, self.plan.by_sender().values())

    def _fetch(self, boxes: list[SharedBox]) -> list[torch.Tensor]:
        """Reads boxes of one rank as a single range."""
        start, stop = min(each.start for each in boxes), max(each.stop for each in boxes)
        content = self.workspace.fetch(self.store, self.file(boxes[0].rank), start, stop)
        numbers = torch.frombuffer(bytearray(content), dtype=torch.float32)
        return [
            numbers.narrow(0, (each.start - start) // _ITEMSIZE, each.numel).view(_shape(each))
            for each in boxes
        ]


def add_receivers(plans: Sequence[ExchangePlan]) -> None:
    """Tells each rank's plan who needs its boxes, which a `GroupExchange` has to know."""
    for receiver, plan in enumerate(plans):
        for sender, boxes in plan.by_sender().items():
            plans[sender].receivers[receiver] = boxes
    if later := [plan.then for plan in plans if plan.then]:
        add_receivers(later)


class GroupExchange:
    """A `GroupExchange` packs the boxes that go from one rank to another into a single message.

    It makes no collective call, so that a failure to pack can be agreed on before any rank waits.
    The caller passes `messages` through its process group, and only then may `read`. All boxes stay
    in memory on `device` for as long as the exchange does.
    """

    def __init__(
        self, plan: ExchangePlan, rank: int, device: torch.device, values_of: ValuesOf
    ) -> None:
        # Each message is its sender, its receiver and its data.
        self.messages: list[tuple[int, int, torch.Tensor]] = []
        self._received = defaultdict[Hashable, list[tuple[Box, torch.Tensor]]](list)
        by_ends = {(rank, receiver): boxes for receiver, boxes in plan.receivers.items()}
        by_ends |= {(sender, rank): boxes for sender, boxes in plan.by_sender().items()}
        # All ranks list their messages in one order: by receiver, and then by sender.
        for sender, receiver in sorted(by_ends, key=lambda ends: ends[::-1]):
            boxes = by_ends[sender, receiver]
            sizes = [shared.numel for shared in boxes]
            data = torch.empty(sum(sizes), dtype=torch.float32, device=device)
            for shared, flat in zip(boxes, data.split(sizes), strict=True):
                if sender == rank:
                    _fill(flat, values_of(shared))
                else:
                    self._received[shared.key].append((shared.box, flat.view(_shape(shared))))
            self.messages.append((sender, receiver, data))

    def read(self, key: Hashable) -> Received:
        """Returns the other ranks' boxes of one tensor."""
        return self._received.get(key, ())


def _fill(flat: torch.Tensor, parts: Iterable[torch.Tensor]) -> None:
    start = 0
    for part in parts:
        flat.narrow(0, start, part.numel()).view(part.shape).copy_(part)
        start += part.numel()


def _shape(shared: SharedBox) -> list[int]:
    return [len(span) for span in shared.box]

"""This module runs one rank's rounds of a `Resharder`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dcp_hf.collectives.ranks import Message, Ranks
from dcp_hf.engine.buffers import aligned, allocate
from dcp_hf.engine.casts import cast_into
from dcp_hf.engine.devices import wait_for_devices
from dcp_hf.sync.quantized import ENCODED
from dcp_hf.sync.routes import Transfer
from dcp_hf.sync.sending import SendTensors
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors, local_view

# A transfer of at least this size is a message by itself, so that either end may use the model's
# own memory for it. Smaller ones share a message, since a message would cost more than a copy.
_ALONE_BYTES = 256 << 10
_REMEDY = "give the receiver a wider dtype"


class _MessageSpan(NamedTuple):
    """A `_MessageSpan` has the numbers of one message's transfers, and its place in the buffer."""

    numbers: list[int]
    span: slice


class Round:
    """A `Round` packs one rank's transfers into messages, and lays those out in its buffer.

    Two ranks arrive at the same messages for the transfers between them, in the same order.
    """

    def __init__(self, transfers: Sequence[Transfer]) -> None:
        self.transfers = transfers
        by_message: defaultdict[tuple[int, int, int], list[int]] = defaultdict(list)
        for number, transfer in enumerate(transfers):
            if transfer.sender != transfer.receiver:
                alone = number if transfer.size >= _ALONE_BYTES else -1
                by_message[transfer.sender, transfer.receiver, alone].append(number)
        self.messages: list[_MessageSpan] = []
        # `starts` has the offset of each transfer between two ranks. The last ends at `size`.
        self.starts: dict[int, int] = {}
        self.size = 0
        for numbers in by_message.values():
            for number in numbers:
                self.starts[number] = aligned(self.size)
                self.size = self.starts[number] + transfers[number].size
            self.messages.append(_MessageSpan(numbers, slice(self.starts[numbers[0]], self.size)))


class RoundExecutor:
    """A `RoundExecutor` runs the rounds of one step, and counts what this rank receives.

    It leaves its errors to `Ranks.raise_deferred`, since other ranks wait for its messages.
    """

    def __init__(
        self,
        ranks: Ranks,
        send_tensors: SendTensors | None,
        receive_tensors: LocalTensors | None,
        padding: Sequence[Copy],
        buffer: torch.Tensor,
    ) -> None:
        self._ranks, self._buffer = ranks, buffer
        self._send_tensors, self._receive_tensors = send_tensors, receive_tensors
        self._padding: defaultdict[int, list[Copy]] = defaultdict(list)
        for copy in padding:
            self._padding[copy.tensor].append(copy)
        self.bytes_moved = self.bytes_staged = self.requests = 0

    @torch.inference_mode()
    def run(self, rounds: Sequence[Round]) -> None:
        for current in rounds:
            self._run(current)
        if self._receive_tensors:
            with self._ranks.deferring_errors():
                self._finish(self._receive_tensors)

    def _finish(self, tensors: LocalTensors) -> None:
        """Completes the received tensors as a load does, and waits until they are written."""
        for number in list(self._padding):
            self._pad(tensors, number)
        tensors.flush()
        for update in tensors.after_load:
            update()
        wait_for_devices(local.tensor for local in tensors)

    def _pad(self, tensors: LocalTensors, number: int) -> None:
        """Zeroes a tensor's padding, before its staging buffers can be written back."""
        for copy in self._padding.pop(number, ()):
            local_view(tensors.destination(copy), copy.window).zero_()

    def _run(self, current: Round) -> None:
        """Packs the outgoing transfers, exchanges the messages, and unpacks the incoming ones.

        The rank's transfers to itself are copied while the messages travel. Those for a staged
        tensor wait, since they must stay in order with the incoming ones.
        """
        ranks, transfers = self._ranks, current.transfers
        messages, waiting = [], set(range(len(transfers)))
        for numbers, span in current.messages:
            first = transfers[numbers[0]]
            data = self._in_place(first) if len(numbers) == 1 else None
            if data is None:
                data = self._buffer[span]
            else:
                waiting.remove(numbers[0])
            messages.append(Message(first.sender, first.receiver, data))
            if first.receiver == ranks.own:
                self.bytes_moved += len(data)
                self.requests += 1

        outgoing, local, incoming = list[int](), list[int](), list[int]()
        for number in sorted(waiting):
            transfer = transfers[number]
            if transfer.receiver != ranks.own:
                outgoing.append(number)
            elif transfer.sender == ranks.own and not self._staged(transfer):
                local.append(number)
            else:
                incoming.append(number)
                self.bytes_staged += transfer.size
        self._copy(current, outgoing)
        with ranks.exchanging(messages):
            self._copy(current, local)
        self._copy(current, incoming)

    def _copy(self, current: Round, numbers: list[int]) -> None:
        """Copies and casts transfers. The buffer takes the place of an end on another rank."""
        with self._ranks.deferring_errors():
            for number in numbers:
                transfer, own = current.transfers[number], self._ranks.own
                if transfer.sender != own:
                    values, shift = self._buffered(transfer, current.starts[number]), 0.0
                else:
                    values, shift = self._source(transfer), transfer.shift
                if transfer.receiver != own:
                    out = self._buffered(transfer, current.starts[number])
                else:
                    out = self._destination(transfer)
                if transfer.dtype not in (values.dtype, out.dtype):
                    # A rank's own values are rounded as those that travel, so that replicas agree.
                    rounded = allocate(values.shape, transfer.dtype, values.device)
                    cast_into(transfer.name, values, rounded, shift, _REMEDY)
                    values, shift = rounded, 0.0
                cast_into(transfer.name, values, out, shift, _REMEDY)

    def _in_place(self, transfer: Transfer) -> torch.Tensor | None:
        """Returns the model's own memory as bytes, or None if the message needs the buffer."""
        if transfer.receiver == self._ranks.own:
            memory = None if self._staged(transfer) else self._destination(transfer)
        else:
            assert self._send_tensors is not None
            number = transfer.sender_copy.tensor
            changed = transfer.shift or number == ENCODED or self._send_tensors.local[number].staged
            memory = None if changed else self._source(transfer)
        if memory is None or (memory.dtype, memory.device) != (transfer.dtype, self._ranks.device):
            return None
        return memory.view(-1).view(torch.uint8) if memory.is_contiguous() else None

    def _staged(self, transfer: Transfer) -> bool:
        """Returns whether a transfer to this rank fills a staged tensor."""
        tensors = self._receive_tensors
        return bool(tensors and tensors[transfer.receiver_copy.tensor].staged)

    def _source(self, transfer: Transfer) -> torch.Tensor:
        assert self._send_tensors is not None
        return self._send_tensors.read(transfer.sender_copy)

    def _destination(self, transfer: Transfer) -> torch.Tensor:
        assert self._receive_tensors is not None
        copy = transfer.receiver_copy
        self._pad(self._receive_tensors, copy.tensor)
        return local_view(self._receive_tensors.destination(copy), copy.window)

    def _buffered(self, transfer: Transfer, start: int) -> torch.Tensor:
        data = self._buffer[start : start + transfer.size]
        shape = [axis.size for axis in transfer.sender_copy.window.axes]
        return data.view(transfer.dtype).view(shape)

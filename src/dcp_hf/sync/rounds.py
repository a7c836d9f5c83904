"""Carries out one rank's rounds of a `Resharder`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dcp_hf.engine.buffers import aligned, allocate, wait_for_devices
from dcp_hf.engine.casts import cast_into
from dcp_hf.sync.ranks import Message, Ranks
from dcp_hf.sync.routes import Parcel
from dcp_hf.sync.sending import Shelf
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors, local_view

# From this size on, a parcel is a message by itself, which either end may spare itself a copy of.
# Below it, a message costs more than the copy.
_ALONE_BYTES = 256 << 10
_REMEDY = "give the receiver a wider dtype"


class _Bundle(NamedTuple):
    """One message: the numbers of its parcels, and its place in the buffer."""

    numbers: list[int]
    span: slice


class Round:
    """Both ends bundle the parcels between them alike, and in the same order."""

    def __init__(self, parcels: Sequence[Parcel]) -> None:
        self.parcels = parcels
        together: defaultdict[tuple[int, int, int], list[int]] = defaultdict(list)
        for number, each in enumerate(parcels):
            if each.sender != each.receiver:
                alone = number if each.size >= _ALONE_BYTES else -1
                together[each.sender, each.receiver, alone].append(number)
        self.bundles: list[_Bundle] = []
        # Where in the buffer each parcel is, unless it stays on this rank; and where the last ends.
        self.starts: dict[int, int] = {}
        self.size = 0
        for numbers in together.values():
            for number in numbers:
                self.starts[number] = aligned(self.size)
                self.size = self.starts[number] + parcels[number].size
            self.bundles.append(_Bundle(numbers, slice(self.starts[numbers[0]], self.size)))


class Courier:
    """Serves one step. Its failures wait for `Ranks.agree`, since peers wait for its messages."""

    def __init__(
        self,
        ranks: Ranks,
        shelf: Shelf | None,
        dock: LocalTensors | None,
        padding: Sequence[Copy],
        buffer: torch.Tensor,
    ) -> None:
        self._ranks, self._shelf, self._dock, self._buffer = ranks, shelf, dock, buffer
        self._padding: defaultdict[int, list[Copy]] = defaultdict(list)
        for copy in padding:
            self._padding[copy.tensor].append(copy)
        self.bytes_moved = self.bytes_staged = self.requests = 0

    @torch.inference_mode()
    def run(self, rounds: Sequence[Round]) -> None:
        for each in rounds:
            self._run(each)
        if self._dock:
            with self._ranks.deferring():
                self._finish(self._dock)

    def _finish(self, tensors: LocalTensors) -> None:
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
        ranks, parcels = self._ranks, current.parcels
        messages, waiting = [], set(range(len(parcels)))
        for numbers, span in current.bundles:
            first = parcels[numbers[0]]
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
            each = parcels[number]
            if each.receiver != ranks.own:
                outgoing.append(number)
            elif each.sender == ranks.own and not self._staged(each):
                local.append(number)
            else:
                incoming.append(number)
                self.bytes_staged += each.size
        self._copy(current, outgoing)
        with ranks.passing(messages):
            self._copy(current, local)
        self._copy(current, incoming)

    def _copy(self, current: Round, numbers: list[int]) -> None:
        """From the model or the buffer, to the model or the buffer."""
        with self._ranks.deferring():
            for number in numbers:
                each, own = current.parcels[number], self._ranks.own
                if each.sender != own:
                    values, shift = self._buffered(each, current.starts[number]), 0.0
                else:
                    values, shift = self._taken(each), each.shift
                if each.receiver != own:
                    out = self._buffered(each, current.starts[number])
                else:
                    out = self._placed(each)
                if each.dtype not in (values.dtype, out.dtype):
                    # A rank's own values are rounded as those that travel, so that replicas agree.
                    rounded = allocate(values.shape, each.dtype, values.device)
                    cast_into(each.name, values, rounded, shift, _REMEDY)
                    values, shift = rounded, 0.0
                cast_into(each.name, values, out, shift, _REMEDY)

    def _in_place(self, each: Parcel) -> torch.Tensor | None:
        """The bytes of the model's own memory, if the backend can use those."""
        if each.receiver == self._ranks.own:
            memory = None if self._staged(each) else self._placed(each)
        else:
            assert self._shelf is not None
            changed = each.shift or self._shelf.tensors[each.taken.tensor].staged
            memory = None if changed else self._taken(each)
        if memory is None or (memory.dtype, memory.device) != (each.dtype, self._ranks.device):
            return None
        return memory.view(-1).view(torch.uint8) if memory.is_contiguous() else None

    def _staged(self, each: Parcel) -> bool:
        return bool(self._dock and self._dock[each.placed.tensor].staged)

    def _taken(self, each: Parcel) -> torch.Tensor:
        assert self._shelf is not None
        return self._shelf.tensors.read(each.taken)

    def _placed(self, each: Parcel) -> torch.Tensor:
        assert self._dock is not None
        self._pad(self._dock, each.placed.tensor)
        return local_view(self._dock.destination(each.placed), each.placed.window)

    def _buffered(self, each: Parcel, start: int) -> torch.Tensor:
        data = self._buffer[start : start + each.size]
        return data.view(each.dtype).view([axis.size for axis in each.taken.window.axes])

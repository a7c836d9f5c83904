"""Whole HF tensors, a bucket at a time: who sends which parts, and putting them together."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.engine.buffers import aligned, allocate
from dcp_hf.engine.casts import cast_into
from dcp_hf.errors import Error, listing
from dcp_hf.quant.encoding import encode_weight
from dcp_hf.quant.weights import QuantizedWeight
from dcp_hf.sync.ranks import Message, Ranks
from dcp_hf.sync.sending import Shelf
from dcp_hf.sync.supply import Supply
from dcp_hf.tensors.copy import Copy

_NOT_FP8 = 'Only FP8 is exported, and these would be in another format. Pass quantize="fp8":'
_REMEDY = "export with a wider dtype"
# The values that are held in fp32 at a time to quantize them, unless one row of cells has more.
_TILE_ELEMENTS = 1 << 22


class Whole(NamedTuple):
    """A tensor's values, its parts with their senders, and what it is to be quantized to."""

    name: str
    info: TensorInfo
    parts: list[tuple[int, Copy]]
    weight: QuantizedWeight | None


def plan_buckets(supply: Supply, receiver: int | None, limit: int) -> list[list[Whole]]:
    if odd := [name for name, weight in supply.weights.items() if not weight.is_fp8_pair]:
        raise Error(listing(_NOT_FP8, odd))
    buckets, room = list[list[Whole]](), -1
    for name, info in supply.tensors.items():
        senders = [
            (supply.choose(part, receiver, next(iter(part.values())).window.numel), part)
            for part in supply.parts[name]
        ]
        if (size := math.prod(info.shape) * info.dtype.itemsize) > room:
            buckets.append([])
            room = limit
        room -= size
        parts = [(sender, part[sender]) for sender, part in senders]
        buckets[-1].append(Whole(name, info, parts, supply.weights.get(name)))
    return buckets


class Gathering:
    """One bucket on one rank. Each sender packs its parts into one message.

    Making it does all that can be done alone. `receiver` is None for every rank.
    """

    def __init__(
        self, ranks: Ranks, shelf: Shelf | None, bucket: list[Whole], receiver: int | None
    ) -> None:
        self._ranks, self._shelf, self._bucket = ranks, shelf, bucket
        self._receives, own = receiver in (None, ranks.own), ranks.own
        sizes, self._starts = Counter[int](), dict[tuple[str, int], int]()
        for name, info, parts, _ in bucket:
            for number, (sender, held) in enumerate(parts):
                if ranks.count > 1 and sender != receiver and (self._receives or sender == own):
                    self._starts[name, number] = sizes[sender]
                    sizes[sender] += aligned(held.window.numel * info.dtype.itemsize)
        self._buffers = {
            sender: allocate(size, device=ranks.device) for sender, size in sorted(sizes.items())
        }
        self.messages = [Message(sender, receiver, data) for sender, data in self._buffers.items()]
        for whole in bucket:
            for number, (sender, held) in enumerate(whole.parts):
                if sender == own and (packed := self._packed(whole, number)) is not None:
                    cast_into(whole.name, self._values(held), packed, held.shift, _REMEDY)

    def tensors(self, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        """Once the messages have passed. Each tensor has new memory of its own."""
        for whole in self._bucket if self._receives else ():
            tensor = torch.empty(whole.info.shape, dtype=whole.info.dtype, device=device)
            for number, (_, held) in enumerate(whole.parts):
                (first,), axes, _ = held.window
                out = tensor.as_strided([a.size for a in axes], [a.step for a in axes], first)
                if (packed := self._packed(whole, number)) is None:
                    cast_into(whole.name, self._values(held), out, held.shift, _REMEDY)
                else:
                    out.copy_(packed)
            if whole.weight:
                yield from encode_weight(whole.weight, tensor, _TILE_ELEMENTS)
            else:
                yield whole.name, tensor

    def _values(self, held: Copy) -> torch.Tensor:
        assert self._shelf is not None
        return self._shelf.tensors.read(held)

    def _packed(self, whole: Whole, number: int) -> torch.Tensor | None:
        """None for a part that does not travel."""
        if (start := self._starts.get((whole.name, number))) is None:
            return None
        (sender, held), dtype = whole.parts[number], whole.info.dtype
        data = self._buffers[sender][start : start + held.window.numel * dtype.itemsize]
        return data.view(dtype).view([axis.size for axis in held.window.axes])

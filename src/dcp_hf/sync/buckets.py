"""This module groups an export's tensors into buckets, and gathers one bucket at a time."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.collectives.ranks import Message, Ranks
from dcp_hf.engine.buffers import aligned, allocate
from dcp_hf.engine.casts import cast_into
from dcp_hf.sync.global_plan import GlobalSendPlan
from dcp_hf.sync.sending import SendTensors
from dcp_hf.tensors.copy import Copy

_REMEDY = "export with a wider dtype"


class ExportedTensor(NamedTuple):
    """An `ExportedTensor` is one whole HF tensor of an export, with the parts that make it up."""

    name: str
    info: TensorInfo
    # Each part is given as the rank that sends it, and the copy that reads it there.
    parts: list[tuple[int, Copy]]


def plan_buckets(
    global_plan: GlobalSendPlan, receiver: int | None, limit: int
) -> list[list[ExportedTensor]]:
    """Returns the tensors in buckets of at most `limit` bytes, with a sender for each part.

    The stored tensors of a quantized weight stay together. A weight that is larger than `limit` has
    a bucket to itself.
    """
    buckets, room = list[list[ExportedTensor]](), -1
    for _, group in groupby(
        global_plan.tensors.items(), lambda item: global_plan.weight_of(item[0])
    ):
        tensors = dict(group)
        if (
            size := sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors.values())
        ) > room:
            buckets.append([])
            room = limit
        room -= size
        for name, info in tensors.items():
            parts = []
            for part in global_plan.parts[name]:
                numel = next(iter(part.values())).window.numel
                sender = global_plan.choose_sender(part, receiver, numel)
                parts.append((sender, part[sender]))
            buckets[-1].append(ExportedTensor(name, info, parts))
    return buckets


class BucketGather:
    """A `BucketGather` is one rank's work on one bucket.

    The constructor allocates `messages`, one for each sender, and packs this rank's parts into its
    own. It does not communicate, so a failure there leaves no rank waiting. The caller then
    exchanges the messages, and calls `tensors`. `receiver` is None if every rank receives.
    """

    def __init__(
        self,
        ranks: Ranks,
        send_tensors: SendTensors | None,
        bucket: list[ExportedTensor],
        receiver: int | None,
    ) -> None:
        self._ranks, self._send_tensors, self._bucket = ranks, send_tensors, bucket
        self._receives, own = receiver in (None, ranks.own), ranks.own
        # `_starts` has the offset of each part in its sender's message, by tensor name and number.
        sizes, self._starts = Counter[int](), dict[tuple[str, int], int]()
        for name, info, parts in bucket:
            for number, (sender, copy) in enumerate(parts):
                if ranks.count > 1 and sender != receiver and (self._receives or sender == own):
                    self._starts[name, number] = sizes[sender]
                    sizes[sender] += aligned(copy.window.numel * info.dtype.itemsize)
        self._buffers = {
            sender: allocate(size, device=ranks.device) for sender, size in sorted(sizes.items())
        }
        self.messages = [Message(sender, receiver, data) for sender, data in self._buffers.items()]
        for exported in bucket:
            for number, (sender, copy) in enumerate(exported.parts):
                if sender == own and (packed := self._packed(exported, number)) is not None:
                    cast_into(exported.name, self._values(copy), packed, copy.shift, _REMEDY)

    def tensors(self, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the bucket's tensors, each in new memory, once the messages have arrived."""
        for exported in self._bucket if self._receives else ():
            tensor = torch.empty(exported.info.shape, dtype=exported.info.dtype, device=device)
            for number, (_, copy) in enumerate(exported.parts):
                (first,), axes, _ = copy.window
                out = tensor.as_strided([a.size for a in axes], [a.step for a in axes], first)
                if (packed := self._packed(exported, number)) is None:
                    cast_into(exported.name, self._values(copy), out, copy.shift, _REMEDY)
                else:
                    out.copy_(packed)
            yield exported.name, tensor

    def _values(self, copy: Copy) -> torch.Tensor:
        assert self._send_tensors is not None
        return self._send_tensors.read(copy)

    def _packed(self, exported: ExportedTensor, number: int) -> torch.Tensor | None:
        """Returns a part's place in its message, or None if no message of this rank has it."""
        if (start := self._starts.get((exported.name, number))) is None:
            return None
        (sender, copy), dtype = exported.parts[number], exported.info.dtype
        data = self._buffers[sender][start : start + copy.window.numel * dtype.itemsize]
        return data.view(dtype).view([axis.size for axis in copy.window.axes])

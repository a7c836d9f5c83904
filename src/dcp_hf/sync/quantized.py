"""This module quantizes weights on the ranks that send them, so that only packed data travels."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch

from dcp_hf.collectives.ranks import Message, Ranks
from dcp_hf.engine.buffers import BufferPool
from dcp_hf.engine.carried import SourceReader
from dcp_hf.engine.exchange import ExchangePlan, GroupExchange
from dcp_hf.engine.quantize import Quantizer
from dcp_hf.pieces import Axis, Stored, View, Window
from dcp_hf.planners.quantized.encode_plan import Encoding
from dcp_hf.quant.tile_buffers import TileBuffers
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

# A copy has this in place of a local tensor's number if its elements are computed by quantizing.
# Its buffer is then the flattened stored tensor itself.
ENCODED = -1


class EncodingPlan(NamedTuple):
    """An `EncodingPlan` is one sender's part in quantizing."""

    encodings: list[Encoding]
    exchange: ExchangePlan


def encoded_copy(stored: Stored, view: View) -> Copy:
    """Returns the copy by which a sender reads some elements of quantized data or scales."""
    axes = tuple(Axis(size, 0, step, step) for size, step in reversed(view.axes))
    return Copy(stored, Window((view.offset,), axes, view.offset), ENCODED)


class SendQuantizer:
    """A `SendQuantizer` serves one sender for one step, with buffers of `budget` bytes.

    The caller passes `messages` through the process group, and then calls `finish_exchange`.
    """

    def __init__(
        self,
        ranks: Ranks,
        plan: EncodingPlan,
        copies: Sequence[Copy],
        tensors: LocalTensors,
        source: Callable[[int], SourceReader],
        budget: int,
    ) -> None:
        limits, self._plan, self._buffers = BufferPool(budget).for_writes(), plan, TileBuffers()
        elements = limits.quantized_elements
        self._quantizer = quantizer = Quantizer(
            plan.encodings,
            copies,
            tensors,
            cache(lambda: source(limits.source_budget)),
            *(elements, elements * limits.threads, limits.cached_scales),
            in_order=True,
        )
        # Several ranks may need one box.
        numbers = cache(lambda shared: list(quantizer.numbers_to_share(shared)))
        self._exchange = GroupExchange(plan.exchange, ranks.own, ranks.device, numbers)
        self.messages = [Message(*message) for message in self._exchange.messages]

    def finish_exchange(self) -> None:
        for key in self._plan.exchange.received:
            for box, numbers in self._exchange.read(key):
                self._quantizer.receive(key, box, numbers)
        self._quantizer.finish_exchange()

    def read(self, stored: Stored, view: View) -> torch.Tensor:
        """Returns some elements of a stored tensor. They are valid until the next call."""
        axes = tuple(Axis(size, 0, step, 0) for size, step in view.axes)
        return self._quantizer.read(stored.name, Window((view.offset,), axes, 0), self._buffers)

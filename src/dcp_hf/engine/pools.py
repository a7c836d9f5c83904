"""This module finds the scales that depend on all values of a weight, or of several weights.

`planners/quantized/encode_plan.py` explains pools. A pool is summed up in two numbers, and those of
its ranks are combined by taking the maximum. One is its amax. The other is how much its weights
fill of the range that the source's tensor scales allow, or NaN if those are not to be kept.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from dcp_hf.engine.buffers import SpareBuffers
from dcp_hf.engine.weight_values import WeightValues
from dcp_hf.planners.quantized.encode_plan import Encoding, pool_of
from dcp_hf.quant.encoding import TileEncoder
from dcp_hf.quant.tile_buffers import TileBuffers

_ONE_BLOCK = (range(1), range(1))


class Pooled(NamedTuple):
    """`Pooled` is what its pool means for one weight. The tensors are on the weight's device."""

    amax: torch.Tensor
    # The weight's encoder, with the tensor scale that is saved.
    encoder: TileEncoder
    # Whether the source's scales may be kept, since its tensor scale is.
    kept: torch.Tensor


class PoolScales:
    """`PoolScales` serves one rank's pools, each of which it examines when it is first needed.

    The weights of a conversion are then read twice in a row, the second time from the page cache.
    `limit_of` says how many of a weight's values a thread may hold.
    """

    def __init__(
        self,
        encodings: Iterable[Encoding],
        values: WeightValues,
        limit_of: Callable[[Encoding], int],
        spares: SpareBuffers,
    ) -> None:
        self._values, self._limit_of, self._spares = values, limit_of, spares
        self._members = defaultdict[str | None, list[Encoding]](list)
        for encoding in (each for each in encodings if each.pools):
            self._members[pool_of(encoding.weight)].append(encoding)
        self._locks = {pool: threading.RLock() for pool in self._members}
        self._own: dict[str | None, torch.Tensor] = {}
        self._received: dict[str | None, torch.Tensor] = {}
        self._pooled: dict[str, Pooled] = {}
        self._source_encoders: dict[str, TileEncoder] = {}

    def own(self, pool: str | None) -> torch.Tensor:
        """Returns the two numbers for this rank's part of a pool, as a row."""
        with self._locks[pool]:
            if pool not in self._own:
                first, *others = map(self._examine, self._members[pool])
                for numbers in others:
                    first = torch.maximum(first, numbers.to(first.device))
                self._own[pool] = first
            return self._own[pool]

    def receive(self, pools: list[str], numbers: torch.Tensor) -> None:
        """Takes the maximum of the other ranks' rows for each of these pools."""
        self._received.update(zip(pools, numbers.split(1), strict=True))

    def of(self, encoding: Encoding) -> Pooled:
        """Returns what a weight's pool means for it, once the other ranks' numbers are in."""
        weight, device = encoding.weight, self._values.device(encoding)
        with self._locks[pool := pool_of(weight)]:
            if weight.name not in self._pooled:
                numbers = self.own(pool).to(device)
                if pool in self._received:
                    numbers = torch.maximum(numbers, self._received[pool].to(device))
                (amax, fill), encoder = numbers.split(1, 1), TileEncoder.of(weight)
                kept = encoder.keeps_tensor_scale(fill)
                if operand := weight.tensor_scale:
                    scale = encoder.tensor_scale_for(amax, operand.info.dtype)
                    if (old := self.source_encoder(encoding).tensor_scale) is not None:
                        scale = torch.where(kept, old, scale)
                    encoder = encoder._replace(tensor_scale=scale)
                self._pooled[weight.name] = Pooled(amax, encoder, kept)
            return self._pooled[weight.name]

    def encoder(self, encoding: Encoding) -> TileEncoder:
        """Returns the encoder of any weight, with the tensor scale that is saved if it has one."""
        return self.of(encoding).encoder if encoding.pools else self.source_encoder(encoding)

    def source_encoder(self, encoding: Encoding) -> TileEncoder:
        """Returns a weight's encoder, with the source's tensor scale if that may be kept."""
        weight = encoding.weight
        if weight.name not in self._source_encoders:
            encoder = TileEncoder.of(weight)
            if encoding.keeps_scales and (operand := weight.tensor_scale):
                scale = self._values.in_source(encoding, operand, _ONE_BLOCK, TileBuffers())
                encoder = encoder._replace(tensor_scale=scale)
            self._source_encoders[weight.name] = encoder
        return self._source_encoders[weight.name]

    def _examine(self, encoding: Encoding) -> torch.Tensor:
        """Returns the two numbers for this rank's part of one weight."""
        with self._spares.borrow("encode") as buffers:
            amax = self._values.amax(encoding, self._limit_of(encoding), buffers)
        encoder = self.source_encoder(encoding)
        if not encoding.keeps_scales:
            fill = amax * math.nan
        elif encoder.tensor_scale is not None:
            fill = encoder.fill(amax)
        else:
            # One FP8 scale is judged as a block's is. All ranks must learn if one cannot read it.
            scale = encoding.weight.scale
            fill = self._values.in_source(encoding, scale, _ONE_BLOCK, TileBuffers()) * 0 + 1
        return torch.cat([amax, fill], 1)

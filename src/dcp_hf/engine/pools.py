"""This module finds the scales that depend on all values of a weight, or of several weights.

`planners/quantized/encode_plan.py` explains pools. Each row of a pool has three numbers, and those
of its ranks are combined by taking the maximum. The first is the amax. The others tell whether the
source's scale can be kept, and are NaN if it is not to be:

- For NVFP4: how much the weights fill of the range that the source's tensor scales allow, and the
  largest of the source's block scales.
- For one FP8 scale: its misfit, twice.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from dcp_hf.engine.buffers import SpareBuffers, allocate
from dcp_hf.engine.weight_values import WeightValues
from dcp_hf.pieces import Box
from dcp_hf.planners.quantized.encode_plan import Encoding, Pool, pool_of
from dcp_hf.quant.encoding import TileEncoder
from dcp_hf.quant.weights import blocks_under


class Pooled(NamedTuple):
    """`Pooled` is what its pool means for one matrix. The tensors are on the weight's device."""

    amax: torch.Tensor
    # For one FP8 scale, the misfit under the source's.
    misfit: torch.Tensor
    # The matrix's encoder, with the tensor scale that is saved.
    encoder: TileEncoder
    # For NVFP4, this divides the source's block scales to suit that one. NaN if none can be kept.
    growth: torch.Tensor


class PoolScales:
    """`PoolScales` serves one rank's pools, each of which it examines when it is first needed.

    The weights of a conversion are then read twice in a row, the second time from the page cache.
    `limit_of` says how many of a weight's values a thread may hold. A `box` only names its matrix.
    """

    def __init__(
        self,
        encodings: Iterable[Encoding],
        values: WeightValues,
        limit_of: Callable[[Encoding], int],
        spares: SpareBuffers,
    ) -> None:
        self._values, self._limit_of, self._spares = values, limit_of, spares
        self._members, self._pool_of = defaultdict[Pool, list[Encoding]](list), dict[str, Pool]()
        for encoding in encodings:
            if pool := pool_of(encoding.weight):
                self._members[pool].append(encoding)
                self._pool_of[encoding.weight.name] = pool
        self._locks = {pool: threading.RLock() for pool in self._members}
        self._own: dict[Pool, torch.Tensor] = {}
        self._received: dict[Pool, torch.Tensor] = {}
        # These are by the weight's name, and their tensors have a row for each row of its pool.
        self._pooled: dict[str, Pooled] = {}
        self._source_encoders: dict[str, TileEncoder] = {}

    def own(self, pool: Pool) -> torch.Tensor:
        """Returns the rows for this rank's part of a pool."""
        with self._locks[pool]:
            if pool not in self._own:
                first, *others = (self._examine(each, pool.rows) for each in self._members[pool])
                for numbers in others:
                    first = torch.maximum(first, numbers.to(first.device))
                self._own[pool] = first
            return self._own[pool]

    def receive(self, pools: list[Pool], numbers: torch.Tensor) -> None:
        """Takes the maximum of the other ranks' rows for each of these pools."""
        self._received.update(zip(pools, numbers.split([p.rows for p in pools]), strict=True))

    def of(self, encoding: Encoding, box: Box) -> Pooled:
        """Returns what its pool means for a matrix, once the other ranks' numbers are in."""
        name = encoding.weight.name
        with self._locks[pool := self._pool_of[name]]:
            if name not in self._pooled:
                self._pooled[name] = self._combine(encoding, pool)
        amax, misfit, encoder, growth = self._pooled[name]
        return Pooled(
            _row(amax, box), _row(misfit, box), _for_matrix(encoder, box), _row(growth, box)
        )

    def encoder(self, encoding: Encoding, box: Box) -> TileEncoder:
        """Returns the encoder of any matrix, with the tensor scale that is saved if it has one."""
        return self.of(encoding, box).encoder if encoding.pools else self._in_source(encoding)

    def source_encoder(self, encoding: Encoding, box: Box) -> TileEncoder:
        """Returns the encoder of any matrix, with the source's tensor scale if that may be kept."""
        return _for_matrix(self._in_source(encoding), box)

    def _in_source(self, encoding: Encoding) -> TileEncoder:
        weight = encoding.weight
        if weight.name not in self._source_encoders:
            encoder = TileEncoder.of(weight)
            if encoding.keeps_scales and (operand := weight.tensor_scale):
                encoder = encoder._replace(tensor_scale=self._values.column(encoding, operand))
            if operand := weight.denominator:
                encoder = encoder.with_denominator(self._values.column(encoding, operand))
            self._source_encoders[weight.name] = encoder
        return self._source_encoders[weight.name]

    def _combine(self, encoding: Encoding, pool: Pool) -> Pooled:
        numbers = self.own(pool).to(device := self._values.device(encoding))
        if pool in self._received:
            numbers = torch.maximum(numbers, self._received[pool].to(device))
        (amax, second, third), encoder = numbers.split([1, 1, 1], 1), self._in_source(encoding)
        growth = amax * math.nan
        if operand := encoding.weight.tensor_scale:
            scale = encoder.tensor_scale_for(amax, operand.info.dtype)
            if encoder.tensor_scale is not None:
                kept, growth = encoder.rescaled(second, third, operand.info.dtype)
                scale = torch.where(growth.isnan(), scale, kept)
            encoder = encoder._replace(tensor_scale=scale)
        return Pooled(amax, second, encoder, growth)

    def _examine(self, encoding: Encoding, rows: int) -> torch.Tensor:
        """Returns the rows for this rank's part of one weight."""
        weight, encoder, values = encoding.weight, self._in_source(encoding), self._values
        limit, block_shape = self._limit_of(encoding), weight.scale.block_shape
        numbers = allocate((rows, 3), torch.float32, values.device(encoding)).zero_()
        with self._spares.borrow("encode") as buffers:
            for box, tile in values.tiles(encoding, limit, buffers):
                amax, _, third = _row(numbers, box).split([1, 1, 1], 1)
                lowest, highest = torch.aminmax(tile)
                of_tile = torch.maximum(lowest.abs(), highest.abs()).float().view(1, 1)
                amax.copy_(torch.maximum(amax, of_tile))
                if not encoding.keeps_scales:
                    continue
                old = values.in_source(
                    encoding, weight.scale, blocks_under(box, block_shape), buffers
                )
                if not weight.tensor_scale:
                    old = encoder.misfit(tile.reshape(1, -1), of_tile, old, buffers)
                third.copy_(torch.maximum(third, old.max()))
        amax, second, third = numbers.split([1, 1, 1], 1)
        if not encoding.keeps_scales:
            second.fill_(math.nan)
        else:
            second.copy_(encoder.fill(amax) if weight.tensor_scale else third)
        return numbers


def _row(column: torch.Tensor, box: Box) -> torch.Tensor:
    """Returns a matrix's own row of a column, or the only one."""
    return column if len(column) == 1 else column.narrow(0, box[0].start, 1)


def _for_matrix(encoder: TileEncoder, box: Box) -> TileEncoder:
    if (scale := encoder.tensor_scale) is None:
        return encoder
    denominator = None if encoder.denominator is None else _row(encoder.denominator, box)
    return encoder._replace(tensor_scale=_row(scale, box), denominator=denominator)

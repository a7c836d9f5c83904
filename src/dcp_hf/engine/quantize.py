"""This module quantizes a rank's weights a tile at a time, as a save or a weight sync asks.

It carries out the plan of `planners/quantized/encode_plan.py`. The arithmetic is `TileEncoder`'s.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, cast

import torch

from dcp_hf.engine.buffers import SpareBuffers, allocate
from dcp_hf.engine.carried import SourceReader
from dcp_hf.engine.exchange import ExchangePlan, SharedBox, StoreExchange
from dcp_hf.engine.pools import PoolScales
from dcp_hf.engine.weight_values import WeightValues, row_major_tiles
from dcp_hf.pieces import Box, Window, unflattened
from dcp_hf.planners.quantized.encode_plan import (
    Boundary,
    Encoding,
    Pool,
    Pools,
    Shared,
    shared_boxes,
)
from dcp_hf.quant.encoding import TileEncoder, stored_scales
from dcp_hf.quant.tile_buffers import TileBuffers
from dcp_hf.quant.tiles import cut_tiles, window_view
from dcp_hf.quant.weights import (
    TENSOR,
    BlockShape,
    Operand,
    blocks_under,
    clamp_block_shape,
    elements_of,
    overlap,
    part_of,
)
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors, local_view

# The key of a shared box: the name of a weight or the first of some pools, and what the box holds.
_Key = tuple[str | Pool, Shared]
# The amax of each of some blocks, and also their misfit if they may keep the source's scales.
_Maxima = dict[Shared, torch.Tensor]
_HOST = torch.device("cpu")


class _CachedScales(NamedTuple):
    """`_CachedScales` has room for some scales, and says on the host which have been computed."""

    scales: torch.Tensor
    known: torch.Tensor


class Quantizer:
    """A `Quantizer` produces any part of the stored tensors of the weights that this rank encodes.

    The ranks first exchange what `exchange_plan` lists: by `exchange`, or by passing the results of
    `numbers_to_share` to `receive`. After that, `read` is safe from several threads, each of which
    holds up to `limit` values at a time, unless one row has more, in buffers that serve tile after
    tile. A scale is needed twice, for the data and for itself, so up to `cached_scales` of them are
    kept. If one thread reads the weights `in_order`, new scales take the place of the old ones.

    A weight is quantized on its own device, with no read-back. There the threads take turns on one
    stream, and so each may hold up to `device_limit` values.

    Attributes:
        stored: The encoding and the operand behind each stored tensor that it produces, by name.
    """

    def __init__(
        self,
        encodings: Sequence[Encoding],
        copies: Sequence[Copy],
        tensors: LocalTensors,
        source: Callable[[], SourceReader],
        limit: int,
        device_limit: int,
        cached_scales: int,
        *,
        in_order: bool = False,
    ) -> None:
        self._encodings, self._limit = {e.weight.name: e for e in encodings}, limit
        self._device_limit, self._in_order = device_limit, in_order
        self._format_of = cache(lambda weight: TileEncoder.of(weight).format)
        self._lock, self._spares = threading.Lock(), SpareBuffers()
        self._values = WeightValues(copies, tensors, source, max(1, limit // 8))
        self._pools = PoolScales(encodings, self._values, self._limit_of, self._spares)
        self._shared_pools = _shared_pools(encodings)
        self.stored = {o.name: (e, o) for e in encodings for o in e.weight.stored}
        self._received: defaultdict[_Key, dict[Box, torch.Tensor]] = defaultdict(dict)
        # All scales of a matrix, by the weight's name and the matrix's place in its stack.
        self._cache: dict[tuple[str, Box], _CachedScales] = {}
        # The matrices are cut from one block for each device. Many small allocations that outlive
        # the tiles would keep malloc from reusing those, and memory would grow with the model.
        self._blocks: dict[torch.device, _CachedScales] = {}
        sizes = [math.prod(e.weight.scale.shape) for e in encodings]
        wanted = max(sizes, default=0) if in_order else sum(sizes)
        self._cache_size, self._cache_used = min(cached_scales, wanted), 0

    def exchange(self, store: Store, workspace: Workspace, rank: int) -> int:
        """Trades numbers with other ranks through a save's workspace. Returns the bytes staged."""
        plan = exchange_plan(self._encodings.values(), rank)
        if not plan.sent:
            return 0
        exchange = StoreExchange(plan, store, workspace, workspace.amax_file, "amax")
        size = exchange.run(rank, self.numbers_to_share)
        exchange.read_all(lambda shared, numbers: self.receive(shared.key, shared.box, numbers))
        self.finish_exchange()
        return size

    @torch.inference_mode()
    def numbers_to_share(self, shared: SharedBox) -> Iterator[torch.Tensor]:
        """Yields the numbers of one of this rank's shared boxes, a tile at a time."""
        name, kind = cast(_Key, shared.key)
        if isinstance(name, Pool):
            rows = [self._pools.own(pool) for pool in self._shared_pools[name].pools]
            yield torch.cat([row.to(rows[0].device) for row in rows])
            return
        encoding = self._encodings[name]
        weight, limit = encoding.weight, self._limit_of(encoding)
        if kind != "values":
            limit //= math.prod(clamp_block_shape(weight.scale.block_shape, weight.shape))
        for box in row_major_tiles(shared.box, max(1, limit)):
            with self._spares.borrow("encode") as buffers:
                if kind == "values":
                    numbers = self._values.box(encoding, box, buffers).clone()
                else:
                    numbers = self._own_maxima(encoding, box, buffers)[0][kind].clone()
            yield numbers

    def receive(self, key: object, box: Box, numbers: torch.Tensor) -> None:
        """Keeps another rank's box. Where several ranks send the same box, it keeps the maximum."""
        with self._lock:
            boxes = self._received[cast(_Key, key)]
            # This also makes a copy, so that the rest of the request's bytes can be freed.
            boxes[box] = torch.maximum(boxes.get(box, numbers), numbers)

    def finish_exchange(self) -> None:
        """Puts what has been received where it is needed."""
        for (name, _), boxes in self._received.items():
            if isinstance(name, Pool):
                self._pools.receive(self._shared_pools[name].pools, *boxes.values())
            else:
                device = self._values.device(self._encodings[name])
                boxes.update({box: numbers.to(device) for box, numbers in boxes.items()})

    def block_row_size(self, name: str) -> int:
        """Returns the number of a stored tensor's elements that belong to one row of blocks."""
        encoding, operand = self.stored[name]
        weight, major = encoding.weight, int(operand.transposed)
        rows = (
            clamp_block_shape(weight.scale.block_shape, weight.shape)[major] // operand.span[major]
        )
        return max(1, rows) * operand.shape[-1]

    def device_of(self, name: str) -> torch.device:
        """Returns the device on which a stored tensor's elements are computed."""
        encoding, operand = self.stored[name]
        return _HOST if operand is encoding.weight.shape_record else self._values.device(encoding)

    @torch.inference_mode()
    def read(self, name: str, window: Window, out: TileBuffers) -> torch.Tensor:
        """Returns the elements under a flat window onto a stored tensor, on `device_of` it.

        The result lies in `out`.
        """
        encoding, operand = self.stored[name]
        weight = encoding.weight
        if operand is weight.shape_record:
            record = torch.tensor(weight.shape, dtype=operand.info.dtype, device=_HOST)
            return window_view(record, (range(len(record)),), window)
        result = out.take("tile", [window.numel], operand.info.dtype, self.device_of(name))
        span = clamp_block_shape(operand.span, weight.shape)
        limit = max(1, self._limit_of(encoding) // math.prod(span))
        # This is the shape of a block, counted in stored elements.
        height, width = (
            max(1, a // b) for a, b in zip(weight.scale.block_shape, span, strict=True)
        )
        block_shape = (width, height) if operand.transposed else (height, width)
        with self._spares.borrow("encode") as buffers:
            for whole in unflattened(window.packed(), operand.shape):
                for part in cut_tiles(whole, limit, 0, block_shape):
                    tile = self._encode(encoding, operand, part.bounds, buffers)
                    local_view(result, part).copy_(window_view(tile, part.bounds[-2:], part))
        return result.view([axis.size for axis in window.axes])

    def _encode(
        self, encoding: Encoding, operand: Operand, stored: Box, buffers: TileBuffers
    ) -> torch.Tensor:
        """Returns a box of one matrix of a stored tensor."""
        weight, encoder = encoding.weight, self._pools.encoder(encoding, stored)
        if operand is weight.denominator:
            return cast(torch.Tensor, encoder.denominator)
        if operand is weight.tensor_scale:
            return cast(torch.Tensor, encoder.tensor_scale)
        oriented = (*stored[:-2], stored[-1], stored[-2]) if operand.transposed else stored
        box = elements_of(oriented, operand.span, weight.shape)
        scales, values = self._scales(encoding, encoder, box, buffers)
        if operand is weight.scale:
            tile = stored_scales(weight.name, scales, encoder.format.scale_dtype)
        else:
            values = self._box(encoding, box, buffers) if values is None else values
            tile = encoder.qdata(values, box[-2:], scales, buffers)
        tile = tile.view(operand.info.dtype)
        return tile.T if operand.transposed else tile

    def _scales(
        self, encoding: Encoding, encoder: TileEncoder, box: Box, buffers: TileBuffers
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the scales under a box, and the box's values if they are at hand after that."""
        weight, block_shape = encoding.weight, encoder.format.block_shape
        blocks = blocks_under(box, block_shape)
        cached = self._cached_scales(encoding, blocks)
        if cached and cached.known.view(torch.uint8).min():
            return cached.scales, None
        maxima: _Maxima
        if block_shape == TENSOR:
            amax, misfit, *_ = self._pools.of(encoding, box)
            maxima, at_hand = {"amax": amax, "misfit": misfit}, None
        else:
            maxima, at_hand = self._own_maxima(encoding, blocks, buffers)
        for kind, numbers in maxima.items():
            for part, received in self._received_in((weight.name, kind), blocks):
                own = part_of(numbers, blocks[-2:], part)
                own.copy_(torch.maximum(own, received))
        scales = encoder.scales(maxima["amax"], buffers)
        if encoding.keeps_scales:
            old = self._values.in_source(encoding, weight.scale, blocks, buffers)
            keeps = encoder.keeps(old, maxima["amax"], maxima["misfit"])
            if weight.tensor_scale:
                keeps &= encoder.is_block_scale(
                    old.div_(self._pools.of(encoding, box).growth), buffers
                )
            torch.where(keeps, old, scales, out=scales)
        if cached:
            with self._lock:
                cached.scales.copy_(scales)
                cached.known.fill_(True)
        if at_hand is not None:
            whole_blocks = elements_of(blocks, block_shape, weight.shape)
            at_hand = part_of(at_hand, whole_blocks[-2:], box[-2:])
        return scales, at_hand

    def _own_maxima(
        self, encoding: Encoding, blocks: Box, buffers: TileBuffers
    ) -> tuple[_Maxima, torch.Tensor | None]:
        """Returns the maxima of the rank's values in some blocks, and those if they fit a tile."""
        weight, limit = encoding.weight, self._limit_of(encoding)
        encoder, block_shape = (
            self._pools.source_encoder(encoding, blocks),
            weight.scale.block_shape,
        )

        def examine(box: Box) -> tuple[_Maxima, torch.Tensor]:
            values = self._box(encoding, box, buffers)
            found: _Maxima = {"amax": encoder.amax(values, buffers)}
            if encoding.keeps_scales:
                under = blocks_under(box, block_shape)
                old = self._values.in_source(encoding, weight.scale, under, buffers)
                found["misfit"] = encoder.misfit(values, found["amax"], old, buffers)
            return found, values

        whole_blocks = elements_of(blocks, block_shape, weight.shape)
        if math.prod(map(len, whole_blocks)) <= limit:
            return examine(whole_blocks)
        shape, device = [len(span) for span in blocks[-2:]], self._values.device(encoding)
        maxima: _Maxima = defaultdict(lambda: allocate(shape, torch.float32, device).zero_())
        for band in _bands(whole_blocks, block_shape, limit):
            for kind, numbers in examine(band)[0].items():
                so_far = part_of(maxima[kind], blocks[-2:], blocks_under(band[-2:], block_shape))
                so_far.copy_(torch.maximum(so_far, numbers))
        return maxima, None

    def _cached_scales(self, encoding: Encoding, blocks: Box) -> _CachedScales | None:
        """Returns the cache's memory for these blocks, or None if their matrix does not fit."""
        weight = encoding.weight
        grid = blocks_under(tuple(map(range, weight.shape[-2:])), weight.scale.block_shape)
        key, size = (weight.name, blocks[:-2]), math.prod(map(len, grid))
        with self._lock:
            if key not in self._cache:
                # A save evicts nothing, since the oldest entry would go just before it was needed.
                if self._in_order and self._cache_used + size > self._cache_size:
                    self._cache, self._cache_used = {}, 0
                if (start := self._cache_used) + size > self._cache_size:
                    return None
                self._cache_used += size
                if (device := self._values.device(encoding)) not in self._blocks:
                    scales = allocate(self._cache_size, torch.float32, device)
                    self._blocks[device] = _CachedScales(scales, allocate(len(scales), torch.bool))
                shape = list(map(len, grid))
                scales, known = (b[start : start + size].view(shape) for b in self._blocks[device])
                self._cache[key] = _CachedScales(scales, known.zero_())
            return _CachedScales(*(part_of(whole, grid, blocks[-2:]) for whole in self._cache[key]))

    def _limit_of(self, encoding: Encoding) -> int:
        """Returns how many of a weight's values a thread may hold."""
        format = self._format_of(encoding.weight)
        # A misfit takes two more temporaries of a tile's size. On a CPU, FP8 seldom needs one.
        parts = 2 if encoding.keeps_scales else 1
        if self._values.device(encoding).type != "cpu":
            return max(1, self._device_limit // parts)
        return max(1, self._limit // (2 * parts if format.needs_second_tile else 1))

    def _box(self, encoding: Encoding, box: Box, buffers: TileBuffers) -> torch.Tensor:
        """Returns the rank's values in a box, with those of other ranks that complete its words."""
        values = self._values.box(encoding, box, buffers)
        for part, received in self._received_in((encoding.weight.name, "values"), box):
            part_of(values, box[-2:], part).copy_(received)
        return values

    def _received_in(self, key: _Key, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
        """Yields what other ranks have sent of a box in one matrix, as parts of that matrix."""
        for whole, numbers in self._received.get(key, {}).items():
            if part := overlap(whole, box):
                yield part[-2:], part_of(numbers, whole, part).flatten(0, -2)


def exchange_plan(encodings: Iterable[Encoding], rank: int) -> ExchangePlan:
    """Returns what a rank shares for its encodings, and what it needs from the other ranks."""
    encodings = list(encodings)
    boxes = [
        SharedBox((first, "pools"), pools.box, holder, start)
        for first, pools in _shared_pools(encodings).items()
        for holder, start in pools.starts.items()
    ]
    for encoding in encodings:
        boxes += _shared(encoding, [*encoding.boundaries.own, *encoding.boundaries.others])
    plan = ExchangePlan()
    for shared in boxes:
        if shared.rank == rank:
            plan.sent.append(shared)
        else:
            plan.received.setdefault(shared.key, []).append(shared)
    plan.sent.sort(key=lambda shared: shared.start)
    return plan


def _shared_pools(encodings: Iterable[Encoding]) -> dict[Pool, Pools]:
    """Returns the pools that span ranks, under the first of those with the same ranks."""
    return {e.pools.pools[0]: e.pools for e in encodings if e.pools and e.pools.starts}


def _shared(encoding: Encoding, boundaries: list[Boundary]) -> Iterator[SharedBox]:
    """Yields the boxes that are shared for these boundaries of one weight."""
    weight = encoding.weight
    for boundary in boundaries:
        start = encoding.start(boundary)
        for kind, box in shared_boxes(weight, boundary.box, encoding.keeps_scales).items():
            yield (shared := SharedBox((weight.name, kind), box, boundary.rank, start))
            start = shared.stop


def _bands(box: Box, block_shape: BlockShape, limit: int) -> Iterator[Box]:
    """Cuts whole blocks into bands of rows, with at most `limit` elements unless one row has more.

    A band either lies within one row of blocks, or consists of whole ones.
    """
    *matrix, rows, columns = box
    height = max(1, limit // len(columns))
    group = max(1, height // block_shape[0]) * block_shape[0]
    for first in range(0, len(rows), group):
        grouped = rows[first : first + group]
        for row in range(0, len(grouped), height):
            yield (*matrix, grouped[row : row + height], columns)

"""This module quantizes a rank's weights during a save, a tile at a time as the writer asks.

It carries out the plan of `planners/quantized/encode_plan.py`. The arithmetic is `TileEncoder`'s.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Literal, NamedTuple, cast

import torch

from dcp_hf.engine.buffers import SpareBuffers, allocate
from dcp_hf.engine.carried import SourceReader
from dcp_hf.engine.exchange import ExchangePlan, SharedBox, StoreExchange
from dcp_hf.pieces import Box, Stored, Window, unflattened
from dcp_hf.planners.quantized.encode_plan import Boundary, Encoding, shared_boxes
from dcp_hf.quant.encoding import TileEncoder, stored_scales
from dcp_hf.quant.tile_buffers import TileBuffers
from dcp_hf.quant.tiles import cut_tiles, window_view
from dcp_hf.quant.weights import (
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

# The key of a shared box: the name of a weight, and which kind of its numbers the box holds.
_Key = tuple[str, Literal["amax", "values"]]


class _CachedScales(NamedTuple):
    """`_CachedScales` has room for some scales, and says on the host which have been computed."""

    scales: torch.Tensor
    known: torch.Tensor


class Quantizer:
    """A `Quantizer` produces any part of the quantized data and scales that this rank writes.

    `exchange` has to be called first. After that, `read` is safe from several threads, each of
    which holds up to `limit` values at a time, unless one row has more, in buffers that serve tile
    after tile. A scale is needed twice, for the data and for itself, so up to `cached_scales` of
    them are kept.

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
    ) -> None:
        self._encodings, self._limit = {e.weight.name: e for e in encodings}, limit
        self._device_limit = device_limit
        self._copies, self._tensors, self._source = copies, tensors, source
        self.stored = {o.name: (e, o) for e in encodings for o in e.weight.operands.values()}
        self._received: defaultdict[_Key, dict[Box, torch.Tensor]] = defaultdict(dict)
        # All scales of a matrix, by the weight's name and the matrix's place in its stack.
        self._cache: dict[tuple[str, Box], _CachedScales] = {}
        # The matrices are cut from one block for each device. Many small allocations that outlive
        # the tiles would keep malloc from reusing those, and memory would grow with the model.
        self._blocks: dict[torch.device, _CachedScales] = {}
        all_scales = sum(math.prod(e.weight.scale.shape) for e in encodings)
        self._cache_size, self._cache_used = min(cached_scales, all_scales), 0
        self._lock, self._spares = threading.Lock(), SpareBuffers()

    def exchange(self, store: Store, workspace: Workspace, rank: int) -> int:
        """Trades partial amax values with the ranks that share blocks. Returns the bytes staged."""
        plan = ExchangePlan()
        for encoding in self._encodings.values():
            plan.sent += _shared(encoding, encoding.boundaries.own)
            for shared in _shared(encoding, encoding.boundaries.others):
                plan.received.setdefault(shared.key, []).append(shared)
        if not plan.sent:
            return 0
        plan.sent.sort(key=lambda shared: shared.start)
        exchange = StoreExchange(plan, store, workspace, workspace.amax_file, "amax")
        size = exchange.run(rank, self._numbers_to_share)
        exchange.read_all(self._receive)
        for (name, _), boxes in self._received.items():
            device = self._device(self._encodings[name])
            boxes.update({box: numbers.to(device) for box, numbers in boxes.items()})
        return size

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
        return self._device(self.stored[name][0])

    def read(self, name: str, window: Window, out: TileBuffers) -> torch.Tensor:
        """Returns the elements under a flat window onto a stored tensor, on `device_of` it.

        The result lies in `out`.
        """
        encoding, operand = self.stored[name]
        weight = encoding.weight
        result = out.take("tile", [window.numel], operand.info.dtype, self._device(encoding))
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
        weight, encoder = encoding.weight, TileEncoder.of(encoding.weight)
        oriented = (*stored[:-2], stored[-1], stored[-2]) if operand.transposed else stored
        box = elements_of(oriented, operand.span, weight.shape)
        scales, values = self._scales(encoding, encoder, box, buffers)
        if operand is weight.scale:
            tile = stored_scales(weight.name, scales, encoder.format.scale_dtype)
        else:
            values = self._values(encoding, box, buffers) if values is None else values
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
        if cached and cached.known.all():
            return cached.scales, None
        whole_blocks = elements_of(blocks, block_shape, weight.shape)
        if math.prod(map(len, whole_blocks)) <= self._limit_of(encoding):
            values = self._values(encoding, whole_blocks, buffers)
            amax, at_hand = (
                encoder.amax(values, buffers),
                part_of(values, whole_blocks[-2:], box[-2:]),
            )
        else:
            amax, at_hand = self._amax_by_bands(encoding, encoder, blocks, buffers), None
        for part, received in self._received_in((weight.name, "amax"), blocks):
            own = part_of(amax, blocks[-2:], part)
            own.copy_(torch.maximum(own, received))
        scales = encoder.scales(amax)
        if cached:
            with self._lock:
                cached.scales.copy_(scales)
                cached.known.fill_(True)
        return scales, at_hand

    def _amax_by_bands(
        self, encoding: Encoding, encoder: TileEncoder, blocks: Box, buffers: TileBuffers
    ) -> torch.Tensor:
        """Returns the amax of blocks whose values are too many to hold at once."""
        block_shape, device = encoder.format.block_shape, self._device(encoding)
        amax = allocate([len(span) for span in blocks[-2:]], torch.float32, device).zero_()
        whole_blocks = elements_of(blocks, block_shape, encoding.weight.shape)
        for band in _bands(whole_blocks, block_shape, self._limit_of(encoding)):
            found = encoder.amax(self._values(encoding, band, buffers), buffers)
            so_far = part_of(amax, blocks[-2:], blocks_under(band[-2:], block_shape))
            so_far.copy_(torch.maximum(so_far, found))
        return amax

    def _cached_scales(self, encoding: Encoding, blocks: Box) -> _CachedScales | None:
        """Returns the cache's memory for these blocks, or None if their matrix does not fit."""
        weight = encoding.weight
        grid = blocks_under(tuple(map(range, weight.shape[-2:])), weight.scale.block_shape)
        key, size = (weight.name, blocks[:-2]), math.prod(map(len, grid))
        with self._lock:
            if key not in self._cache:
                # Nothing is evicted, since the oldest entry would go just before it was needed.
                if (start := self._cache_used) + size > self._cache_size:
                    return None
                self._cache_used += size
                if (device := self._device(encoding)) not in self._blocks:
                    scales = allocate(self._cache_size, torch.float32, device)
                    self._blocks[device] = _CachedScales(scales, allocate(len(scales), torch.bool))
                shape = list(map(len, grid))
                scales, known = (b[start : start + size].view(shape) for b in self._blocks[device])
                self._cache[key] = _CachedScales(scales, known.zero_())
            return _CachedScales(*(part_of(whole, grid, blocks[-2:]) for whole in self._cache[key]))

    def _device(self, encoding: Encoding) -> torch.device:
        if encoding.regions is None:
            return torch.device("cpu")
        return self._tensors[self._copies[encoding.regions[0]].tensor].tensor.device

    def _limit_of(self, encoding: Encoding) -> int:
        """Returns how many of a weight's values a thread may hold."""
        if self._device(encoding).type != "cpu":
            return self._device_limit
        twice = TileEncoder.of(encoding.weight).format.needs_second_tile
        return max(1, self._limit // 2) if twice else self._limit

    def _values(self, encoding: Encoding, box: Box, buffers: TileBuffers) -> torch.Tensor:
        """Returns `_own_values`, with the values of other ranks that complete this rank's bytes."""
        values = self._own_values(encoding, box, buffers)
        for part, received in self._received_in((encoding.weight.name, "values"), box):
            part_of(values, box[-2:], part).copy_(received)
        return values

    def _own_values(self, encoding: Encoding, box: Box, buffers: TileBuffers) -> torch.Tensor:
        """Returns a box of one matrix in fp32, with zeros where other ranks have it."""
        weight, shape = encoding.weight, [len(span) for span in box[-2:]]
        values = buffers.take("values", shape, torch.float32, self._device(encoding))
        if encoding.regions is None:
            return self._source().read_box(Stored(weight.name, weight.shape), box, values)
        copies = [self._copies[region] for region in encoding.regions]
        parts = [
            (copy, part)
            for copy in copies
            for window in unflattened(copy.window, weight.shape)
            for part in window.within(box)
        ]
        if sum(part.numel for _, part in parts) < values.numel():
            values.zero_()
        for copy, part in parts:
            out = window_view(values, box[-2:], part).copy_(self._tensors.read(copy, part))
            if copy.shift:
                out.add_(copy.shift)
        return values

    @torch.inference_mode()
    def _numbers_to_share(self, shared: SharedBox) -> Iterator[torch.Tensor]:
        """Yields the numbers of one of this rank's shared boxes, a tile at a time."""
        name, kind = cast(_Key, shared.key)
        encoding = self._encodings[name]
        if kind == "values":
            for tile in _row_major_tiles(shared.box, self._limit):
                yield self._own_values(encoding, tile, TileBuffers())
            return
        encoder, shape = TileEncoder.of(encoding.weight), encoding.weight.shape
        block_shape = encoder.format.block_shape
        limit = max(1, self._limit // math.prod(clamp_block_shape(block_shape, shape)))
        for blocks in _row_major_tiles(shared.box, limit):
            box = elements_of(blocks, block_shape, shape)
            with self._spares.borrow("encode") as buffers:
                amax = encoder.amax(self._own_values(encoding, box, buffers), buffers).clone()
            yield amax

    def _receive(self, shared: SharedBox, numbers: torch.Tensor) -> None:
        """Keeps another rank's box. Where several ranks send the same box, it keeps the maximum."""
        with self._lock:
            boxes = self._received[cast(_Key, shared.key)]
            # This also makes a copy, so that the rest of the request's bytes can be freed.
            boxes[shared.box] = torch.maximum(boxes.get(shared.box, numbers), numbers)

    def _received_in(self, key: _Key, box: Box) -> Iterator[tuple[Box, torch.Tensor]]:
        """Yields what other ranks have sent of a box in one matrix, as parts of that matrix."""
        for whole, numbers in self._received.get(key, {}).items():
            if part := overlap(whole, box):
                yield part[-2:], part_of(numbers, whole, part).flatten(0, -2)


def _shared(encoding: Encoding, boundaries: list[Boundary]) -> Iterator[SharedBox]:
    """Yields the boxes that are shared for these boundaries of one weight."""
    name = encoding.weight.name
    for boundary in boundaries:
        blocks, elements = shared_boxes(encoding.weight, boundary.box)
        amax = SharedBox((name, "amax"), blocks, boundary.rank, encoding.start(boundary))
        yield amax
        if elements:
            yield SharedBox((name, "values"), elements, boundary.rank, amax.stop)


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


def _row_major_tiles(box: Box, limit: int) -> Iterator[Box]:
    """Cuts a box into consecutive parts of one matrix each, with at most `limit` elements."""
    *stack, rows, columns = box
    height, width = max(1, limit // len(columns)), min(limit, len(columns))
    starts = product(*stack, range(0, len(rows), height), range(0, len(columns), width))
    for *index, row, column in starts:
        matrix = (range(at, at + 1) for at in index)
        yield (*matrix, rows[row : row + height], columns[column : column + width])

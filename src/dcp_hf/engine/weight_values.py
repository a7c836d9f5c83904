"""This module reads what a `Quantizer` works from: a rank's values, and the source's scales."""

import math
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch

from dcp_hf.engine.buffers import allocate
from dcp_hf.engine.carried import SourceReader
from dcp_hf.engine.devices import to_device
from dcp_hf.errors import Error
from dcp_hf.pieces import Box, Stored, contiguous_strides, unflattened
from dcp_hf.planners.quantized.encode_plan import Encoding
from dcp_hf.quant.tile_buffers import TileBuffers
from dcp_hf.quant.tiles import cut_tiles, window_view
from dcp_hf.quant.weights import ELEMENT, Operand
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

_SOURCE_GONE = (
    'The source of this save has been removed or replaced, so quantize="source" cannot keep its '
    "scales. It computes new ones, which rounds the weights again."
)
# So many reads of the source's scales are kept. Each of a save's threads may be at another weight.
_KEPT_READS = 4


class WeightValues:
    """`WeightValues` gives boxes of the weights that one rank encodes. Threads may share it.

    Args:
        copies: For each region of the rank's local plan, where its values are in `tensors`.
        source: This opens the source checkpoint, and is called only if that is needed.
        read_ahead: The most scales that are read from the source at a time.
    """

    def __init__(
        self,
        copies: Sequence[Copy],
        tensors: LocalTensors,
        source: Callable[[], SourceReader],
        read_ahead: int,
    ) -> None:
        self._copies, self._tensors, self._source = copies, tensors, source
        self._read_ahead, self._lock = read_ahead, threading.Lock()
        # Each read is the name of a stored tensor, a range of its elements, and their values.
        self._reads: deque[tuple[str, range, torch.Tensor]] = deque(maxlen=_KEPT_READS)

    def device(self, encoding: Encoding) -> torch.device:
        """Returns the device that a weight's values are on."""
        if encoding.regions is None:
            return torch.device("cpu")
        return self._tensors[self._copies[encoding.regions[0]].tensor].tensor.device

    def box(self, encoding: Encoding, box: Box, buffers: TileBuffers) -> torch.Tensor:
        """Returns a box of one matrix in fp32, with zeros where other ranks have it."""
        weight, shape = encoding.weight, [len(span) for span in box[-2:]]
        values = buffers.take("values", shape, torch.float32, self.device(encoding))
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

    def tiles(
        self, encoding: Encoding, limit: int, buffers: TileBuffers
    ) -> Iterator[tuple[Box, torch.Tensor]]:
        """Yields all the rank's values of a weight, in contiguous tiles of any shape and dtype.

        Each lies in one matrix, and comes after its bounding box, of at most `limit` elements.
        """
        shape = encoding.weight.shape
        if encoding.regions is None:
            for box in row_major_tiles(tuple(map(range, shape)), limit):
                yield box, self.box(encoding, box, buffers)
            return
        for copy in (self._copies[region] for region in encoding.regions):
            for whole in unflattened(copy.window, shape):
                for window in cut_tiles(whole, limit, 0, ELEMENT):
                    tile = self._tensors.read(copy, window)
                    if copy.shift or not tile.is_contiguous():
                        out = buffers.take("values", tile.shape, torch.float32, tile.device)
                        tile = out.copy_(tile).add_(copy.shift)
                    yield window.bounds, tile

    def column(self, encoding: Encoding, operand: Operand) -> torch.Tensor:
        """Returns all of one of the source's tensors as an fp32 column, or NaN if it is gone."""
        count = math.prod(operand.shape)
        out = allocate((count, 1), torch.float32, self.device(encoding))
        found = self._stored(operand, range(count))
        return out.fill_(math.nan) if found is None else out.copy_(found[:count, None])

    def in_source(
        self, encoding: Encoding, operand: Operand, blocks: Box, buffers: TileBuffers
    ) -> torch.Tensor:
        """Returns the scales that the source has for some blocks of one matrix, in fp32.

        They are NaN if the source's files are gone, since a run must still be able to save.
        """
        shape, strides = [len(span) for span in blocks[-2:]], contiguous_strides(operand.shape)
        out = buffers.take("source", shape, torch.float32, self.device(encoding))
        if math.prod(operand.shape) == 1:
            # All matrices of a stack may have one scale.
            blocks = (range(1),) * len(blocks)
        first = sum(span[0] * stride for span, stride in zip(blocks, strides, strict=True))
        last = sum(span[-1] * stride for span, stride in zip(blocks, strides, strict=True))
        if (found := self._stored(operand, range(first, last + 1))) is None:
            return out.fill_(math.nan)
        return out.copy_(to_device(found.as_strided(shape, strides[-2:]), out.device))

    def _stored(self, operand: Operand, wanted: range) -> torch.Tensor | None:
        """Returns a range of the elements of one of the source's tensors, if it still has them."""
        name = operand.name
        with self._lock:
            reads = list(self._reads)
        for other, elements, values in reads:
            if other == name and wanted[0] in elements and wanted[-1] in elements:
                return values[wanted.start - elements.start :]
        try:
            (source := self._source()).require(name)
        except Error:
            warnings.warn(_SOURCE_GONE, stacklevel=1)
            return None
        # Threads take tiles out of order, so reads start and end at multiples.
        size = self._read_ahead
        start, stop = wanted.start // size * size, -(-wanted.stop // size) * size
        elements = range(start, min(stop, math.prod(operand.shape)))
        values = source.read_range(name, elements)
        with self._lock:
            self._reads.append((name, elements, values))
        return values[wanted.start - start :]


def row_major_tiles(box: Box, limit: int) -> Iterator[Box]:
    """Cuts a box into consecutive parts of one matrix each, with at most `limit` elements."""
    *stack, rows, columns = box
    height, width = max(1, limit // len(columns)), min(limit, len(columns))
    starts = product(*stack, range(0, len(rows), height), range(0, len(columns), width))
    for *index, row, column in starts:
        matrix = (range(at, at + 1) for at in index)
        yield (*matrix, rows[row : row + height], columns[column : column + width])

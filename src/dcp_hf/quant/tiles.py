"""This module cuts a weight into tiles: parts that lie in one matrix and have a bounded size."""

from collections.abc import Iterator

import torch

from dcp_hf.pieces import Axis, Box, Shape, Window
from dcp_hf.quant.weights import BlockShape, elements_of

# If a window leaves out this many elements between two of its parts, each part becomes a tile of
# its own, so that the gap is not read and decoded with them.
_WORTH_SKIPPING = 1 << 14


def cut_tiles(window: Window, limit: int, major: int, block_shape: BlockShape) -> Iterator[Window]:
    """Yields the tiles of a window. The bounding box of each has at most `limit` elements.

    The window is first divided into rows if `major` is 0, and into columns if it is 1. Where it
    can, a cut falls on the edge of a block.
    """
    row_dim = len(window.start) - 2
    if not window.axes:
        yield window
        return
    outer = max(window.axes, key=lambda a: (a.dim < row_dim, a.dim == row_dim + major, a.step))
    bounds = window.bounds
    area, along = len(bounds[-2]) * len(bounds[-1]), len(bounds[outer.dim])
    inner = along - (outer.size - 1) * outer.step
    across = area // along
    skips = (outer.step - inner) * across >= _WORTH_SKIPPING
    if outer.dim >= row_dim and area <= limit and not skips:
        yield window
        return
    most, first = 1, 0
    if outer.dim >= row_dim and not skips and outer.step:
        most = max(1, (limit // across - inner) // outer.step + 1)
    for size in _sizes(window, outer, most, block_shape[outer.dim - row_dim] if most > 1 else 1):
        part = window.take(outer, first, size)
        yield from [part] if most > 1 else cut_tiles(part, limit, major, block_shape)
        first += size


def _sizes(window: Window, axis: Axis, most: int, multiple: int) -> Iterator[int]:
    """Divides an axis into lengths of up to `most`, which end at a `multiple` where they can."""
    at, end = window.start[axis.dim], window.start[axis.dim] + axis.size
    while at < end:
        stop = min(end, at + most)
        if axis.step == 1 and stop < end and stop - stop % multiple > at:
            stop -= stop % multiple
        yield stop - at
        at = stop


def block_row_tiles(
    blocks: Box, block_shape: BlockShape, shape: Shape, limit: int
) -> Iterator[Box]:
    """Yields the elements of a box of blocks in one matrix, in tiles of whole rows of blocks.

    Each tile can be quantized by itself. It has at most `limit` elements, unless a single row of
    blocks has more.
    """
    *matrix, rows, columns = blocks
    width = len(elements_of(blocks, block_shape, shape)[-1])
    step = max(1, limit // (width * block_shape[0]))
    for first in range(0, len(rows), step):
        yield elements_of((*matrix, rows[first : first + step], columns), block_shape, shape)


def window_view(values: torch.Tensor, box: Box, window: Window) -> torch.Tensor:
    """Returns a view of a window's elements, given a tensor that holds the elements `box`.

    The view has one dimension for each of the window's axes. The box may leave out leading
    dimensions along which the window has no axis.
    """
    skipped = len(window.start) - len(box)
    starts = zip(window.start[skipped:], box, values.stride(), strict=True)
    return values.as_strided(
        [axis.size for axis in window.axes],
        [axis.step * values.stride(axis.dim - skipped) for axis in window.axes],
        values.storage_offset() + sum((at - span.start) * stride for at, span, stride in starts),
    )

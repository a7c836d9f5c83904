"""Cuts a window onto a weight into tiles: parts that lie in one matrix, and have small bounds."""

from collections.abc import Iterator

import torch

from dcp_hf.pieces import Axis, Box, Window
from dcp_hf.quant.weights import BlockShape

# A part this large is taken alone, sooner than with the rows between it and the next.
_WORTH_SKIPPING = 1 << 14


def cut(window: Window, limit: int, major: int, block_shape: BlockShape) -> Iterator[Window]:
    """Each tile's bounds hold at most `limit` elements. Cuts across `major` come first.

    `major` is 0 or 1, for rows or columns. Where it can, a cut falls on the edge of a cell.
    """
    matrix = len(window.start) - 2
    if not window.axes:
        yield window
        return
    outer = max(window.axes, key=lambda a: (a.dim < matrix, a.dim == matrix + major, a.step))
    bounds = window.bounds
    area, along = len(bounds[-2]) * len(bounds[-1]), len(bounds[outer.dim])
    inner = along - (outer.size - 1) * outer.step
    across = area // along
    skips = (outer.step - inner) * across >= _WORTH_SKIPPING
    if outer.dim >= matrix and area <= limit and not skips:
        yield window
        return
    taken, first = 1, 0
    if outer.dim >= matrix and not skips and outer.step:
        taken = max(1, (limit // across - inner) // outer.step + 1)
    for size in _sizes(window, outer, taken, block_shape[outer.dim - matrix] if taken > 1 else 1):
        part = window.take(outer, first, size)
        yield from [part] if taken > 1 else cut(part, limit, major, block_shape)
        first += size


def _sizes(window: Window, axis: Axis, most: int, multiple: int) -> Iterator[int]:
    at, end = window.start[axis.dim], window.start[axis.dim] + axis.size
    while at < end:
        stop = min(end, at + most)
        if axis.step == 1 and stop < end and stop - stop % multiple > at:
            stop -= stop % multiple
        yield stop - at
        at = stop


def under(values: torch.Tensor, box: Box, window: Window) -> torch.Tensor:
    """The window's elements, one dimension for each of its axes, in a tensor that holds `box`.

    The box may leave out leading dimensions along which the window has no axis.
    """
    skipped = len(window.start) - len(box)
    starts = zip(window.start[skipped:], box, values.stride(), strict=True)
    return values.as_strided(
        [axis.size for axis in window.axes],
        [axis.step * values.stride(axis.dim - skipped) for axis in window.axes],
        values.storage_offset() + sum((at - span.start) * stride for at, span, stride in starts),
    )

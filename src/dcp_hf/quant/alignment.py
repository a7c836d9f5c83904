"""Whether the cells of a model's FP8 tensor line up with those of the stored weights behind it.

The model's cells are written as a window onto the weight whose buffer is the grid of scales: an
axis within a cell has stride 0. The window goes through the same expression as the codes do, and
each piece then shows which stored cells its elements fall in.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from dcp_hf.pieces import Axis, Box, Expr, Shape, Stored, Window, tiles
from dcp_hf.quant.weights import BlockShape, extended


def block_windows(
    box: Box, block_shape: BlockShape, strides: Sequence[int], offset: int
) -> Iterator[Window]:
    """For cells that start at the box's corner, with their scales at `strides` from `offset`."""
    runs = []
    for dim, (span, size) in enumerate(zip(box, extended(block_shape, len(box)), strict=True)):
        whole, rest = divmod(len(span), size)
        runs.append(
            [
                (span.start + first * size, first * strides[dim], count, length)
                for first, count, length in ((0, whole, size), (whole, 1, rest))
                if count and length
            ]
        )
    for parts in product(*runs):
        axes = (
            axis
            for dim, (_, _, count, length) in enumerate(parts)
            for axis in (Axis(count, dim, length, strides[dim]), Axis(length, dim, 1, 0))
            if axis.size > 1
        )
        starts, offsets, *_ = zip(*parts, strict=True)
        yield Window(starts, tuple(axes), offset + sum(offsets))


def scale_pieces(
    expr: Expr, window: Window, cell_of: Callable[[Stored], Shape | None], *, alike: bool
) -> list[tuple[Stored, Window]] | None:
    """For one of `cell_windows`, windows onto the stored grids; None if the cells do not line up.

    Each of the model's cells must lie within a stored cell or, if `alike`, be one.
    """
    found: dict[tuple[Stored, Window], None] = {}
    for source, part in expr.pieces(window):
        block_shape = source and cell_of(source)
        coarse = (
            source and block_shape and _coarsened(part, extended(block_shape, len(source.shape)))
        )
        if not (source and block_shape and coarse):
            return None
        if alike and not _fills(part, coarse, block_shape, source.shape):
            return None
        found[source, coarse] = None
    grid = Window(window.start, tuple(axis for axis in window.axes if axis.stride), window.offset)
    return list(found) if tiles((each.local for _, each in found), grid.local) else None


def _coarsened(window: Window, block_shape: Shape) -> Window | None:
    """An axis that stays within one stored cell gets the step 0."""
    reach = [at % size for at, size in zip(window.start, block_shape, strict=True)]
    axes = []
    for axis in window.axes:
        across = axis.stride and axis.step % block_shape[axis.dim] == 0
        if not across:
            reach[axis.dim] += (axis.size - 1) * axis.step
        if axis.stride:
            axes.append(axis._replace(step=axis.step // block_shape[axis.dim] if across else 0))
    if any(last >= size for last, size in zip(reach, block_shape, strict=True)):
        return None
    start = tuple(at // size for at, size in zip(window.start, block_shape, strict=True))
    return Window(start, tuple(axes), window.offset)


def _fills(window: Window, coarse: Window, block_shape: Shape, shape: Shape) -> bool:
    """Whether the window has all of each cell that it touches, under one scale."""
    sizes = zip(coarse.start, extended(block_shape, len(shape)), shape, strict=True)
    first = math.prod(min(size, end - at * size) for at, size, end in sizes)
    return all(axis.step for axis in coarse.axes) and window.numel == first * coarse.numel

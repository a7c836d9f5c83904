"""This module finds out whether a model's scale blocks line up with those of the stored weights.

The model's blocks are written as a *block window*: a window onto the weight whose buffer is the
grid of scales, so that an axis within a block has stride 0. That window goes through the same
expression as the quantized data does. Each of its pieces then shows which stored blocks its
elements fall into.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product

from dcp_hf.pieces import Axis, Box, Expr, Shape, Stored, Window, covers_once
from dcp_hf.quant.weights import BlockShape, stacked_block_shape


def block_windows(
    box: Box, block_shape: BlockShape, strides: Sequence[int], offset: int
) -> Iterator[Window]:
    """Yields the block windows of a box whose blocks start at its corner.

    The scales lie in their buffer at `strides` from `offset`. Short blocks at the box's ends get
    windows of their own.
    """
    runs = []
    for dim, (span, size) in enumerate(
        zip(box, stacked_block_shape(block_shape, len(box)), strict=True)
    ):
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
    expr: Expr,
    window: Window,
    block_shape_of: Callable[[Stored], Shape | None],
    *,
    one_to_one: bool,
) -> list[tuple[Stored, Window]] | None:
    """Maps a block window to windows onto the stored weights' grids of scales.

    Returns None unless the blocks line up. Each of the model's blocks must lie within one stored
    block, which is enough for a load. With `one_to_one` it must be all of that block, as a save
    needs. `block_shape_of` returns None for a stored weight whose scales cannot be used.
    """
    pieces: dict[tuple[Stored, Window], None] = {}
    for source, part in expr.pieces(window):
        if not (source and (block_shape := block_shape_of(source))):
            return None
        if (
            on_grid := _onto_grid(part, stacked_block_shape(block_shape, len(source.shape)))
        ) is None:
            return None
        if one_to_one and not _has_whole_blocks(part, on_grid, block_shape, source.shape):
            return None
        pieces[source, on_grid] = None
    scales = Window(window.start, tuple(axis for axis in window.axes if axis.stride), window.offset)
    return list(pieces) if covers_once((part.local for _, part in pieces), scales.local) else None


def _onto_grid(window: Window, block_shape: Shape) -> Window | None:
    """Turns a block window onto a stored weight into a window onto that weight's scales.

    An axis that stays within one stored block gets the step 0. Returns None if one of the model's
    blocks crosses the edge of a stored block.
    """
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


def _has_whole_blocks(window: Window, on_grid: Window, block_shape: Shape, shape: Shape) -> bool:
    """Returns whether the window has all of each stored block that it touches, under one scale."""
    sizes = zip(on_grid.start, stacked_block_shape(block_shape, len(shape)), shape, strict=True)
    first_block = math.prod(min(size, end - at * size) for at, size, end in sizes)
    return all(axis.step for axis in on_grid.axes) and window.numel == first_block * on_grid.numel

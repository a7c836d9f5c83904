"""Where a sender's part of a tensor meets what a receiver wants of it."""

from dcp_hf.pieces import Axis, Shape, Window, meet, unflattened


def overlaps(shape: Shape, held: Window, wanted: Window) -> list[Window]:
    """As `meet`, for a flat `held`; over the fewest axes, in the order of its buffer."""
    found = (each for box in unflattened(held, shape) for each in meet(box, wanted))
    return [each.flat((1,)) for each in found]


def reversed_window(flat: Window) -> Window:
    """The same pairs of elements, with the tensor and the buffer changing places."""
    axes = tuple(Axis(size, 0, stride, step) for size, _, step, stride in flat.axes)
    return Window((flat.offset,), axes, flat.start[0])


def cut(overlap: Window, limit: int) -> list[tuple[Window, Window]]:
    """Parts of at most `limit` elements, as windows whose buffers are the held and the wanted."""
    if overlap.numel <= limit:
        return [(reversed_window(overlap), overlap)]
    outer = overlap.axes[0]
    step = max(1, limit // (overlap.numel // outer.size))
    starts = range(0, outer.size, step)
    parts = (overlap.take(outer, first, min(step, outer.size - first)) for first in starts)
    return [each for part in parts for each in cut(part, limit)]

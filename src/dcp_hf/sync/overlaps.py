"""This module intersects a sender's window onto a tensor with a receiver's."""

from dcp_hf.pieces import Axis, Shape, Window, intersect, unflattened


def overlaps(shape: Shape, sent: Window, received: Window) -> list[Window]:
    """Returns the elements of a tensor of `shape` that are under both windows.

    `sent` is a window onto the flattened tensor, as in a save. Each overlap is a flat window whose
    tensor is the sender's buffer and whose buffer is the receiver's, as with `intersect`. It has
    the fewest axes that it can, in the order of the sender's memory.
    """
    found = (each for box in unflattened(sent, shape) for each in intersect(box, received))
    return [each.flat((1,)) for each in found]


def reversed_window(flat: Window) -> Window:
    """Returns a window that pairs the same elements, with the tensor and the buffer swapped."""
    axes = tuple(Axis(size, 0, stride, step) for size, _, step, stride in flat.axes)
    return Window((flat.offset,), axes, flat.start[0])


def cut(overlap: Window, limit: int) -> list[tuple[Window, Window]]:
    """Cuts an overlap into parts of at most `limit` elements.

    Each part is two windows: one for the sender's buffer, and one for the receiver's.
    """
    if overlap.numel <= limit:
        return [(reversed_window(overlap), overlap)]
    outer = overlap.axes[0]
    step = max(1, limit // (overlap.numel // outer.size))
    starts = range(0, outer.size, step)
    parts = (overlap.take(outer, first, min(step, outer.size - first)) for first in starts)
    return [each for part in parts for each in cut(part, limit)]

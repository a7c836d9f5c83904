"""Where two windows onto one tensor overlap: how one buffer's elements get into another."""

import math
from collections.abc import Iterator

from dcp_hf.pieces.window import Axis, Window


def meet(held: Window, wanted: Window) -> Iterator[Window]:
    """Flat windows onto `held`'s buffer, whose own buffer is `wanted`'s.

    Together they have each element that is under both, once.
    """
    spans = zip(held.bounds, wanted.bounds, strict=True)
    if any(a.stop <= b.start or b.stop <= a.start for a, b in spans):
        return
    # One of the two is cut into plain boxes, and the other is clipped to each.
    swapped = _box_count(held) < _box_count(wanted)
    cut, clipped = (held, wanted) if swapped else (wanted, held)
    for box in (box for part in cut.within(clipped.bounds) for box in _boxes(part)):
        strides = {axis.dim: axis.stride for axis in box.axes}
        for part in clipped.within(box.bounds):
            moves = enumerate(zip(part.start, box.start, strict=True))
            offset = box.offset + sum((a - b) * strides.get(dim, 0) for dim, (a, b) in moves)
            axes = [(axis.size, axis.stride, axis.step * strides[axis.dim]) for axis in part.axes]
            if swapped:
                yield Window((offset,), tuple(Axis(n, 0, b, a) for n, a, b in axes), part.offset)
            else:
                yield Window((part.offset,), tuple(Axis(n, 0, a, b) for n, a, b in axes), offset)


def _gaps(window: Window) -> list[Axis]:
    """The axes that keep it from being a plain box."""
    return [axis for axis in window.axes if axis.step != 1]


def _box_count(window: Window) -> int:
    return math.prod(axis.size for axis in _gaps(window))


def _boxes(window: Window) -> Iterator[Window]:
    if not (gaps := _gaps(window)):
        yield window
        return
    for index in range(gaps[0].size):
        yield from _boxes(window.take(gaps[0], index, 1))

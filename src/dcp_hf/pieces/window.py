"""A strided box of a tensor, tied element by element to a strided view of a local buffer."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dcp_hf.pieces.coverage import View

Shape = tuple[int, ...]
# The indices along each dimension.
Box = tuple[range, ...]


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


class Axis(NamedTuple):
    """`size` positions, `step` apart along the tensor's `dim` and `stride` apart in the buffer."""

    size: int
    dim: int
    step: int
    stride: int


class Window(NamedTuple):
    """The tensor's element at `start` lies at `offset` in the buffer; `axes` lead to the others.

    A window is never empty and has no axis of size one. Several axes may share a dimension, which
    is how a reshape of either side is written.
    """

    start: Shape
    axes: tuple[Axis, ...]
    offset: int

    @classmethod
    def box(
        cls, start: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> "tuple[Window, ...]":
        """The window of an ordinary box, or none if the box is empty."""
        if 0 in shape:
            return ()
        axes = (Axis(size, dim, 1, strides[dim]) for dim, size in enumerate(shape) if size > 1)
        return (cls(tuple(start), tuple(axes), offset),)

    @classmethod
    def of(cls, view: View) -> "Window":
        """The flat window onto a merged view's elements, in a buffer that has just those."""
        axes = tuple(Axis(size, 0, step, 0) for size, step in reversed(view.axes))
        return cls((view.offset,), axes, 0).packed()

    @property
    def numel(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def local(self) -> View:
        """The buffer's side."""
        return View(self.offset, tuple((axis.size, axis.stride) for axis in self.axes))

    @property
    def bounds(self) -> Box:
        """The smallest box around its elements."""
        ends = [first + 1 for first in self.start]
        for size, dim, step, _ in self.axes:
            ends[dim] += (size - 1) * step
        return tuple(map(range, self.start, ends))

    def last(self, dim: int) -> int:
        """The highest index reached along `dim`."""
        return self.start[dim] + sum((a.size - 1) * a.step for a in self.axes if a.dim == dim)

    def moved(self, dim: int, by: int) -> "Window":
        start = (*self.start[:dim], self.start[dim] + by, *self.start[dim + 1 :])
        return Window(start, self.axes, self.offset)

    def flat(self, shape: Sequence[int]) -> "Window":
        """As a window onto the flattened tensor, over the fewest axes, outermost first."""
        steps = contiguous_strides(shape)
        axes: list[Axis] = []
        for size, dim, step, stride in sorted(self.axes, key=lambda a: -a.step * steps[a.dim]):
            step *= steps[dim]
            if axes and (axes[-1].step, axes[-1].stride) == (size * step, size * stride):
                size *= axes.pop().size
            axes.append(Axis(size, 0, step, stride))
        first = sum(index * step for index, step in zip(self.start, steps, strict=True))
        return Window((first,), tuple(axes), self.offset)

    def packed(self, offset: int = 0) -> "Window":
        """The same elements in a buffer that holds them without gaps, in the order of the axes."""
        strides = contiguous_strides([axis.size for axis in self.axes])
        axes = (a._replace(stride=s) for a, s in zip(self.axes, strides, strict=True))
        return Window(self.start, tuple(axes), offset)

    def split(self, limit: int) -> "Iterator[Window]":
        """Parts of a flat window, in order, that each reach over at most `limit` elements."""
        reach = self.last(0) - self.start[0] + 1
        if reach <= limit:
            yield self
            return
        outer = self.axes[0]
        taken = max(1, (limit - reach) // outer.step + outer.size)
        for first in range(0, outer.size, taken):
            yield from self.take(outer, first, min(taken, outer.size - first)).split(limit)

    def clip(self, dim: int, low: int, high: int) -> "Iterator[Window]":
        """The parts whose index along `dim` is in `[low, high)`."""
        first, last = self.start[dim], self.last(dim)
        if last < low or first >= high or low >= high:
            return
        if low <= first and last < high:
            yield self
            return
        outer = max((axis for axis in self.axes if axis.dim == dim), key=lambda axis: axis.step)
        inner = last - first - (outer.size - 1) * outer.step

        def before(index: int) -> int:
            """How many positions of the outer axis start before `index`."""
            return min(outer.size, max(0, -((first - index) // outer.step)))

        touching = range(before(low - inner), before(high))
        inside = range(before(low), before(high - inner)) or range(touching.stop, touching.stop)
        for position in range(touching.start, inside.start):
            yield from self.take(outer, position, 1).clip(dim, low, high)
        if inside:
            yield self.take(outer, inside.start, len(inside))
        for position in range(inside.stop, touching.stop):
            yield from self.take(outer, position, 1).clip(dim, low, high)

    def within(self, box: Box) -> "list[Window]":
        parts = [self]
        for dim, span in enumerate(box):
            parts = [part for whole in parts for part in whole.clip(dim, span.start, span.stop)]
        return parts

    def unflatten(self, dim: int, width: int) -> "Iterator[Window]":
        """The same elements, once `dim` is seen as two dimensions, the second of size `width`."""
        pending = [self]
        while pending:
            window = pending.pop()
            row, column = divmod(window.start[dim], width)
            fine = [axis for axis in window.axes if axis.dim == dim and axis.step % width]
            if column + sum((axis.size - 1) * axis.step for axis in fine) >= width:
                outer = max(fine, key=lambda axis: axis.step)
                pending += reversed(window._cut_at_rows(outer, column, width))
                continue
            axes = tuple(
                axis._replace(dim=axis.dim + 1)
                if axis.dim > dim or axis in fine
                else axis._replace(step=axis.step // width)
                if axis.dim == dim
                else axis
                for axis in window.axes
            )
            start = (*window.start[:dim], row, column, *window.start[dim + 1 :])
            yield Window(start, axes, window.offset)

    def _cut_at_rows(self, axis: Axis, column: int, width: int) -> "list[Window]":
        """Cuts an axis that runs over a row's end: whole rows in one part, else the first row."""
        period = width // math.gcd(width, axis.step)
        rows = axis.size // period
        if column < axis.step and rows > 1:
            taken = rows * period
            across = Axis(rows, axis.dim, axis.step * period, axis.stride * period)
            row = self.take(axis, 0, period)
            head = Window(row.start, (across, *row.axes), row.offset)
        else:
            taken = min(axis.size - 1, -((column - width) // axis.step))
            head = self.take(axis, 0, taken)
        return [head, self.take(axis, taken, axis.size - taken)] if taken < axis.size else [head]

    def take(self, axis: Axis, first: int, size: int) -> "Window":
        """`size` positions of one of the axes, from `first`."""
        at = self.axes.index(axis)
        kept = (Axis(size, axis.dim, axis.step, axis.stride),) if size > 1 else ()
        return Window(
            self.moved(axis.dim, first * axis.step).start,
            (*self.axes[:at], *kept, *self.axes[at + 1 :]),
            self.offset + first * axis.stride,
        )

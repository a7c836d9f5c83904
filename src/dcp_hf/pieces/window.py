"""This module ties strided boxes of a tensor, element by element, to a local buffer."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dcp_hf.pieces.coverage import View

Shape = tuple[int, ...]
# A box is a range of indices along each dimension of a tensor.
Box = tuple[range, ...]


def contiguous_strides(shape: Sequence[int]) -> Shape:
    """Returns the strides of a contiguous, row-major tensor of this shape."""
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


class Axis(NamedTuple):
    """An `Axis` is one loop of a window, which advances in the tensor and the buffer together.

    It has `size` positions. They lie `step` indices apart along the tensor's dimension `dim`, and
    `stride` elements apart in the buffer.
    """

    size: int
    dim: int
    step: int
    stride: int


class Window(NamedTuple):
    """A `Window` pairs some elements of a tensor with their addresses in a buffer.

    The tensor's element at the index `start` lies at `offset` in the buffer, and `axes` lead from
    there to all the others. Rows 2 to 5 of a matrix with 8 columns, in a contiguous buffer, are
    `Window((2, 0), (Axis(4, 0, 1, 8), Axis(8, 1, 1, 1)), 0)`.

    A window is never empty and has no axis of size one. Several axes may share a dimension, which
    is how a reshape of either side is written. A window is called flat if its tensor has only one
    dimension.
    """

    start: Shape
    axes: tuple[Axis, ...]
    offset: int

    @classmethod
    def box(
        cls, start: Sequence[int], shape: Sequence[int], strides: Sequence[int], offset: int = 0
    ) -> "tuple[Window, ...]":
        """Returns a tuple with the window of an ordinary box, or with nothing if it is empty."""
        if 0 in shape:
            return ()
        axes = (Axis(size, dim, 1, strides[dim]) for dim, size in enumerate(shape) if size > 1)
        return (cls(tuple(start), tuple(axes), offset),)

    @classmethod
    def of(cls, view: View) -> "Window":
        """Returns the flat window onto a merged view's elements, in a buffer of just those."""
        axes = tuple(Axis(size, 0, step, 0) for size, step in reversed(view.axes))
        return cls((view.offset,), axes, 0).packed()

    @property
    def numel(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def local(self) -> View:
        """The addresses that the window covers in the buffer."""
        return View(self.offset, tuple((axis.size, axis.stride) for axis in self.axes))

    @property
    def bounds(self) -> Box:
        """The smallest box of the tensor that contains the window's elements."""
        ends = [first + 1 for first in self.start]
        for size, dim, step, _ in self.axes:
            ends[dim] += (size - 1) * step
        return tuple(map(range, self.start, ends))

    def last(self, dim: int) -> int:
        """Returns the highest index that the window reaches along `dim`."""
        return self.start[dim] + sum((a.size - 1) * a.step for a in self.axes if a.dim == dim)

    def moved(self, dim: int, by: int) -> "Window":
        """Returns the window shifted along a dimension of the tensor, with the same addresses."""
        start = (*self.start[:dim], self.start[dim] + by, *self.start[dim + 1 :])
        return Window(start, self.axes, self.offset)

    def flat(self, shape: Sequence[int]) -> "Window":
        """Returns the window onto the flattened tensor, over the fewest axes, outermost first."""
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
        """Returns the same elements in a buffer without gaps, in the order of the axes."""
        strides = contiguous_strides([axis.size for axis in self.axes])
        axes = (a._replace(stride=s) for a, s in zip(self.axes, strides, strict=True))
        return Window(self.start, tuple(axes), offset)

    def split(self, limit: int) -> "Iterator[Window]":
        """Yields parts of a flat window, in order, that each span at most `limit` elements."""
        reach = self.last(0) - self.start[0] + 1
        if reach <= limit:
            yield self
            return
        outer = self.axes[0]
        taken = max(1, (limit - reach) // outer.step + outer.size)
        for first in range(0, outer.size, taken):
            yield from self.take(outer, first, min(taken, outer.size - first)).split(limit)

    def clip(self, dim: int, low: int, high: int) -> "Iterator[Window]":
        """Yields the parts of the window whose index along `dim` is in `[low, high)`."""
        first, last = self.start[dim], self.last(dim)
        if last < low or first >= high or low >= high:
            return
        if low <= first and last < high:
            yield self
            return
        outer = max((axis for axis in self.axes if axis.dim == dim), key=lambda axis: axis.step)
        inner = last - first - (outer.size - 1) * outer.step

        def before(index: int) -> int:
            """Returns how many positions of the outer axis start before `index`."""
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
        """Returns the parts of the window that lie inside a box of the tensor."""
        parts = [self]
        for dim, span in enumerate(box):
            parts = [part for whole in parts for part in whole.clip(dim, span.start, span.stop)]
        return parts

    def at_addresses(self, addresses: range) -> "Iterator[Window]":
        """Yields the parts of a flat window that a slice of its buffer has, addressed in that."""
        for part in self._reversed().clip(0, addresses.start, addresses.stop):
            yield part.moved(0, -addresses.start)._reversed()

    def _reversed(self) -> "Window":
        """Returns the flat window in which the tensor and the buffer have changed places."""
        axes = tuple(Axis(size, 0, stride, step) for size, _, step, stride in self.axes)
        return Window((self.offset,), axes, self.start[0])

    def shaped(self, shape: Shape) -> "tuple[Window, ...]":
        """Returns the windows onto a tensor of this shape that make up a flat window."""
        windows = [self] if shape else [self._replace(start=())]
        for dim in range(len(shape) - 1):
            width = math.prod(shape[dim + 1 :])
            windows = [part for window in windows for part in window.unflatten(dim, width)]
        return tuple(windows)

    def unflatten(self, dim: int, width: int) -> "Iterator[Window]":
        """Yields the same elements with `dim` split in two, the second of size `width`."""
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
        """Cuts an axis that runs past the end of a row.

        The first part has all the whole rows if there are several, and otherwise the first row.
        """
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
        """Returns `size` positions of one of the axes, beginning at position `first`."""
        at = self.axes.index(axis)
        kept = (Axis(size, axis.dim, axis.step, axis.stride),) if size > 1 else ()
        return Window(
            self.moved(axis.dim, first * axis.step).start,
            (*self.axes[:at], *kept, *self.axes[at + 1 :]),
            self.offset + first * axis.stride,
        )


def intersect(held: Window, wanted: Window) -> Iterator[Window]:
    """Yields the copies between two buffers that hold windows onto the same tensor.

    Each is a flat window whose tensor is the buffer of `held` and whose buffer is that of `wanted`.
    Together they have every element that is under both windows, exactly once.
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


def _skipping_axes(window: Window) -> list[Axis]:
    """Returns the axes that skip indices, and so keep the window from being a plain box."""
    return [axis for axis in window.axes if axis.step != 1]


def _box_count(window: Window) -> int:
    return math.prod(axis.size for axis in _skipping_axes(window))


def _boxes(window: Window) -> Iterator[Window]:
    """Yields the plain boxes that make up the window."""
    if not (skipping := _skipping_axes(window)):
        yield window
        return
    for index in range(skipping[0].size):
        yield from _boxes(window.take(skipping[0], index, 1))

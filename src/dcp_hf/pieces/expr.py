"""This module describes tensors as rearrangements of stored tensors, which are never computed."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from dcp_hf.pieces.window import Axis, Shape, Window


class Piece(NamedTuple):
    """A `Piece` ties some elements of one stored tensor to their addresses in a local buffer.

    `window` is in the coordinates of `source`. If `source` is None, the elements are zeros.
    """

    source: "Stored | None"
    window: Window


class Expr(ABC):
    """An `Expr` describes a tensor by where each of its elements is stored.

    The methods follow torch's and return new expressions. Dimensions are counted from 0, never from
    the end. A shape that does not fit an operation raises `ValueError`.
    """

    __slots__ = ()
    shape: Shape

    @abstractmethod
    def pieces(self, window: Window) -> Iterator[Piece]:
        """Yields the pieces that hold the elements under `window`, each element exactly once."""

    @abstractmethod
    def sources(self) -> "Iterator[Stored]":
        """Yields the stored tensors that the expression mentions."""

    def names(self) -> list[str]:
        """Returns the names of `sources`."""
        return [source.name for source in self.sources()]

    def narrow(self, dim: int, start: int, length: int) -> "Expr":
        """Returns `length` indices of a dimension, beginning at `start`."""
        if not 0 <= start <= start + length <= self.shape[dim]:
            raise ValueError(f"{length} from {start} is outside dimension {dim} of {self.shape}")
        return self._replace_dim(dim, start, (length,), (1,))

    def select(self, dim: int, index: int) -> "Expr":
        """Returns one index of a dimension, and removes that dimension."""
        if not 0 <= index < self.shape[dim]:
            raise ValueError(f"index {index} is outside dimension {dim} of {self.shape}")
        return self._replace_dim(dim, index, (), ())

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Expr":
        """Splits a dimension into several. One of the sizes may be -1."""
        known = math.prod(size for size in sizes if size != -1)
        sizes = [self.shape[dim] // max(known, 1) if size == -1 else size for size in sizes]
        if math.prod(sizes) != self.shape[dim]:
            raise ValueError(f"dimension {dim} of {self.shape} does not split into {sizes}")
        steps = [math.prod(sizes[at + 1 :]) for at in range(len(sizes))]
        return self._replace_dim(dim, 0, sizes, steps)

    def flatten(self, first: int, last: int) -> "Expr":
        """Merges the dimensions from `first` to `last`, inclusive."""
        merged = self
        for dim in range(last - 1, first - 1, -1):
            before, (rows, width), after = (
                merged.shape[:dim],
                merged.shape[dim : dim + 2],
                merged.shape[dim + 2 :],
            )
            merged = _Flattened((*before, rows * width, *after), merged, dim)
        return merged

    def reshape(self, shape: Sequence[int]) -> "Expr":
        """Returns the same elements, in row-major order, with another shape."""
        if tuple(shape) == self.shape:
            return self
        source = self if self.shape else self.unsqueeze(0)
        return source.flatten(0, len(source.shape) - 1).unflatten(0, shape)

    def permute(self, order: Sequence[int]) -> "Expr":
        """Returns the tensor with its dimensions in the given order."""
        if sorted(order) != list(range(len(self.shape))):
            raise ValueError(f"{order} does not permute {self.shape}")
        shape = tuple(self.shape[dim] for dim in order)
        return _Strided(shape, self, (0,) * len(order), tuple((dim, 1) for dim in order))

    def transpose(self, first: int, second: int) -> "Expr":
        """Returns the tensor with two of its dimensions swapped."""
        order = list(range(len(self.shape)))
        order[first], order[second] = second, first
        return self.permute(order)

    def unsqueeze(self, dim: int) -> "Expr":
        """Inserts a dimension of size one."""
        ndim = len(self.shape)
        along = (*((d, 1) for d in range(dim)), None, *((d, 1) for d in range(dim, ndim)))
        return _Strided((*self.shape[:dim], 1, *self.shape[dim:]), self, (0,) * ndim, along)

    def padded(self, rows: int) -> "Expr":
        """Appends rows of zeros until the tensor has `rows` rows."""
        return concat([self, Zeros((rows - self.shape[0], *self.shape[1:]))], 0)

    def _replace_dim(
        self, dim: int, start: int, sizes: Sequence[int], steps: Sequence[int]
    ) -> "Expr":
        """Replaces `dim` by new dimensions that step along it, beginning at `start`."""
        ndim = len(self.shape)
        return _Strided(
            (*self.shape[:dim], *sizes, *self.shape[dim + 1 :]),
            self,
            tuple(start if d == dim else 0 for d in range(ndim)),
            (
                *((d, 1) for d in range(dim)),
                *((dim, step) for step in steps),
                *((d, 1) for d in range(dim + 1, ndim)),
            ),
        )


@dataclass(frozen=True, slots=True)
class Stored(Expr):
    """`Stored` is the checkpoint's tensor `name`, which is expected to have `shape`."""

    name: str
    shape: Shape

    def pieces(self, window: Window) -> Iterator[Piece]:
        yield Piece(self, window)

    def sources(self) -> "Iterator[Stored]":
        yield self

    def names(self) -> list[str]:
        return [self.name]


@dataclass(frozen=True, slots=True)
class Zeros(Expr):
    """`Zeros` is a tensor of zeros, such as padding, that is stored nowhere."""

    shape: Shape

    def pieces(self, window: Window) -> Iterator[Piece]:
        yield Piece(None, window)

    def sources(self) -> Iterator[Stored]:
        return iter(())


@dataclass(frozen=True, slots=True)
class _Strided(Expr):
    """`_Strided` is a strided view of `base` that starts at the index `origin`.

    For each of its dimensions, `along` has the dimension of `base` that it moves along and the
    step, or None for a new dimension of size one.
    """

    shape: Shape
    base: Expr
    origin: Shape
    along: tuple[tuple[int, int] | None, ...]

    def pieces(self, window: Window) -> Iterator[Piece]:
        start = list(self.origin)
        for index, walk in zip(window.start, self.along, strict=True):
            if walk:
                start[walk[0]] += index * walk[1]
        axes = tuple(
            Axis(axis.size, walk[0], axis.step * walk[1], axis.stride)
            for axis in window.axes
            if (walk := self.along[axis.dim])
        )
        return self.base.pieces(Window(tuple(start), axes, window.offset))

    def sources(self) -> Iterator[Stored]:
        return self.base.sources()


@dataclass(frozen=True, slots=True)
class _Flattened(Expr):
    """`_Flattened` is `base` with dimension `dim` and the next one merged."""

    shape: Shape
    base: Expr
    dim: int

    def pieces(self, window: Window) -> Iterator[Piece]:
        for part in window.unflatten(self.dim, self.base.shape[self.dim + 1]):
            yield from self.base.pieces(part)

    def sources(self) -> Iterator[Stored]:
        return self.base.sources()


@dataclass(frozen=True, slots=True)
class _Joined(Expr):
    """`_Joined` is a concatenation or a stack of `parts` along `dim`.

    Part i spans the indices from `edges[i]` to `edges[i + 1]`. Stacked parts lack that dimension.
    """

    shape: Shape
    parts: tuple[Expr, ...]
    dim: int
    edges: Sequence[int]
    stacked: bool

    def pieces(self, window: Window) -> Iterator[Piece]:
        dim, edges = self.dim, self.edges
        first = bisect_right(edges, window.start[dim]) - 1
        for at in range(first, bisect_right(edges, window.last(dim))):
            for clipped in window.clip(dim, edges[at], edges[at + 1]):
                part = self.parts[at].unsqueeze(dim) if self.stacked else self.parts[at]
                yield from part.pieces(clipped.moved(dim, -edges[at]))

    def sources(self) -> Iterator[Stored]:
        for part in self.parts:
            yield from part.sources()


def concat(parts: Sequence[Expr], dim: int) -> Expr:
    """Joins expressions along an existing dimension, as `torch.cat` does."""
    others = {(part.shape[:dim], len(part.shape), part.shape[dim + 1 :]) for part in parts}
    if len(others) != 1 or any(dim >= len(p.shape) or p.shape[dim] < 0 for p in parts):
        raise ValueError(f"cannot join {[part.shape for part in parts]} along dimension {dim}")
    before, _, after = others.pop()
    edges = (0, *accumulate(part.shape[dim] for part in parts))
    return _Joined((*before, edges[-1], *after), tuple(parts), dim, edges, stacked=False)


def stack(parts: Sequence[Expr], dim: int) -> Expr:
    """Joins expressions of one shape along a new dimension, as `torch.stack` does."""
    shapes = {part.shape for part in parts}
    if len(shapes) != 1:
        raise ValueError(f"cannot stack shapes {sorted(shapes)}")
    shape = shapes.pop()
    stacked = (*shape[:dim], len(parts), *shape[dim:])
    return _Joined(stacked, tuple(parts), dim, range(len(parts) + 1), stacked=True)


def unflattened(window: Window, shape: Shape) -> list[Window]:
    """Converts a window onto a flattened tensor into windows onto the tensor of `shape`."""
    return [part for _, part in Zeros(shape).reshape([math.prod(shape)]).pieces(window)]

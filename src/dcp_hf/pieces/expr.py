"""Tensors spelled as rearrangements of stored tensors. The methods follow torch's."""

import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from dcp_hf.pieces.window import Axis, Shape, Window


class Piece(NamedTuple):
    """A window onto a stored tensor, or onto zeros where `source` is None."""

    source: "Stored | None"
    window: Window


class Expr(ABC):
    """A tensor that is never built. Shapes that do not fit an operation raise `ValueError`."""

    __slots__ = ()
    shape: Shape

    @abstractmethod
    def pieces(self, window: Window) -> Iterator[Piece]:
        """Where the elements under `window` are stored. The pieces partition the window."""

    @abstractmethod
    def sources(self) -> "Iterator[Stored]":
        """The stored tensors that the expression mentions."""

    def narrow(self, dim: int, start: int, length: int) -> "Expr":
        if not 0 <= start <= start + length <= self.shape[dim]:
            raise ValueError(f"{length} from {start} is outside dimension {dim} of {self.shape}")
        return self._respan(dim, start, (length,), (1,))

    def select(self, dim: int, index: int) -> "Expr":
        if not 0 <= index < self.shape[dim]:
            raise ValueError(f"index {index} is outside dimension {dim} of {self.shape}")
        return self._respan(dim, index, (), ())

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "Expr":
        """Splits a dimension. One size may be -1."""
        known = math.prod(size for size in sizes if size != -1)
        sizes = [self.shape[dim] // max(known, 1) if size == -1 else size for size in sizes]
        if math.prod(sizes) != self.shape[dim]:
            raise ValueError(f"dimension {dim} of {self.shape} does not split into {sizes}")
        steps = [math.prod(sizes[at + 1 :]) for at in range(len(sizes))]
        return self._respan(dim, 0, sizes, steps)

    def flatten(self, first: int, last: int) -> "Expr":
        """Merges dimensions `first` to `last`, inclusive."""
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
        if tuple(shape) == self.shape:
            return self
        source = self if self.shape else self.unsqueeze(0)
        return source.flatten(0, len(source.shape) - 1).unflatten(0, shape)

    def permute(self, order: Sequence[int]) -> "Expr":
        if sorted(order) != list(range(len(self.shape))):
            raise ValueError(f"{order} does not permute {self.shape}")
        shape = tuple(self.shape[dim] for dim in order)
        return _Strided(shape, self, (0,) * len(order), tuple((dim, 1) for dim in order))

    def transpose(self, first: int, second: int) -> "Expr":
        order = list(range(len(self.shape)))
        order[first], order[second] = second, first
        return self.permute(order)

    def unsqueeze(self, dim: int) -> "Expr":
        rank = len(self.shape)
        along = (*((d, 1) for d in range(dim)), None, *((d, 1) for d in range(dim, rank)))
        return _Strided((*self.shape[:dim], 1, *self.shape[dim:]), self, (0,) * rank, along)

    def padded(self, rows: int) -> "Expr":
        """Zero rows appended, up to `rows`."""
        return concat([self, Zeros((rows - self.shape[0], *self.shape[1:]))], 0)

    def _respan(self, dim: int, start: int, sizes: Sequence[int], steps: Sequence[int]) -> "Expr":
        """Replaces `dim` by new dimensions that walk along it from `start`."""
        rank = len(self.shape)
        return _Strided(
            (*self.shape[:dim], *sizes, *self.shape[dim + 1 :]),
            self,
            tuple(start if d == dim else 0 for d in range(rank)),
            (
                *((d, 1) for d in range(dim)),
                *((dim, step) for step in steps),
                *((d, 1) for d in range(dim + 1, rank)),
            ),
        )


@dataclass(frozen=True, slots=True)
class Stored(Expr):
    """The checkpoint's tensor `name`, which is expected to have `shape`."""

    name: str
    shape: Shape

    def pieces(self, window: Window) -> Iterator[Piece]:
        yield Piece(self, window)

    def sources(self) -> "Iterator[Stored]":
        yield self


@dataclass(frozen=True, slots=True)
class Zeros(Expr):
    shape: Shape

    def pieces(self, window: Window) -> Iterator[Piece]:
        yield Piece(None, window)

    def sources(self) -> Iterator[Stored]:
        return iter(())


@dataclass(frozen=True, slots=True)
class _Strided(Expr):
    """Starts at `origin` of `base`. Each dimension walks `along` one of base's, by a step."""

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
    """`base` with `dim` and the next dimension merged."""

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
    """Part i spans `edges[i]` to `edges[i + 1]` of `dim`, a dimension that stacked parts lack."""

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
    others = {(part.shape[:dim], len(part.shape), part.shape[dim + 1 :]) for part in parts}
    if len(others) != 1 or any(dim >= len(p.shape) or p.shape[dim] < 0 for p in parts):
        raise ValueError(f"cannot join {[part.shape for part in parts]} along dimension {dim}")
    before, _, after = others.pop()
    edges = (0, *accumulate(part.shape[dim] for part in parts))
    return _Joined((*before, edges[-1], *after), tuple(parts), dim, edges, stacked=False)


def stack(parts: Sequence[Expr], dim: int) -> Expr:
    shapes = {part.shape for part in parts}
    if len(shapes) != 1:
        raise ValueError(f"cannot stack shapes {sorted(shapes)}")
    shape = shapes.pop()
    stacked = (*shape[:dim], len(parts), *shape[dim:])
    return _Joined(stacked, tuple(parts), dim, range(len(parts) + 1), stacked=True)


def unflattened(window: Window, shape: Shape) -> list[Window]:
    """A flat window, as windows onto a tensor of `shape`."""
    return [part for _, part in Zeros(shape).reshape([math.prod(shape)]).pieces(window)]

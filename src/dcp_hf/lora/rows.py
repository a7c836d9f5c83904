"""Derives a fused layer's factors from the expression that gives its base weight.

If the layer's rows are rows of stored matrices, then its B has the same rows of those matrices' B,
and its A is the A of each, with the columns in the layer's order. So any rule serves LoRA too,
without knowing of it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dcp_hf.pieces import Expr, Piece, Shape, Stored, Window


class Matrix(NamedTuple):
    """A stored weight, or one expert of a stack. The layer's input runs along `columns`."""

    stored: Stored
    expert: int | None
    columns: int

    @property
    def rows(self) -> int:
        return 2 * len(self.stored.shape) - 3 - self.columns

    @property
    def shape(self) -> Shape:
        """Outputs by inputs."""
        return self.stored.shape[self.rows], self.stored.shape[self.columns]


def matrices_of(weight: Expr) -> dict[Matrix, int] | None:
    """Each with a row of `weight` that it supplies.

    None unless each row is padding or a whole row of a matrix, all of whose rows are ordered alike.
    """
    width = weight.shape[1]
    # For each set of rows of a matrix, where its columns are.
    orders = defaultdict[tuple[Matrix, int, object], dict[object, int]](dict)
    for source, window in weight.pieces(*Window.box((0, 0), weight.shape, (width, 1))):
        if source is None:
            continue
        dims, (row, column) = len(source.shape), divmod(window.offset, width)
        down = tuple(axis for axis in window.axes if axis.stride >= width)
        across = tuple(axis for axis in window.axes if axis.stride < width)
        columns = across[0].dim if across else dims - 1
        if dims not in (2, 3) or columns < dims - 2 or source.shape[columns] != width:
            return None
        matrix = Matrix(source, window.start[0] if dims == 3 else None, columns)
        if any(a.dim != matrix.rows for a in down) or any(a.dim != columns for a in across):
            return None
        count = Window((), across, 0).numel
        rows = window.start[matrix.rows], down
        orders[matrix, row, rows][column, window.start[columns], across] = count

    found: dict[Matrix, tuple[int, dict[object, int]]] = {}
    for (matrix, row, _), order in orders.items():
        if found.setdefault(matrix, (row, order))[1] != order or sum(order.values()) != width:
            return None
    return {matrix: row for matrix, (row, _) in found.items()} or None


@dataclass(frozen=True, eq=False)
class RowsOf(Expr):
    """B for `weight`, given the B of each of its matrices."""

    shape: Shape
    weight: Expr
    factors: Mapping[Matrix, Expr]

    def pieces(self, window: Window) -> Iterator[Piece]:
        down = tuple(axis for axis in window.axes if axis.dim == 0)
        across = tuple(axis for axis in window.axes if axis.dim == 1)
        for source, rows in self.weight.pieces(Window((window.start[0], 0), down, window.offset)):
            axes = (*(axis._replace(dim=0) for axis in rows.axes), *across)
            if source is None:
                yield Piece(None, Window((0, window.start[1]), axes, rows.offset))
                continue
            matrix = next(
                m for m in self.factors if m.stored == source and m.expert in (None, rows.start[0])
            )
            start = (rows.start[matrix.rows], window.start[1])
            yield from self.factors[matrix].pieces(Window(start, axes, rows.offset))

    def sources(self) -> Iterator[Stored]:
        for factor in self.factors.values():
            yield from factor.sources()


@dataclass(frozen=True, eq=False)
class ColumnsOf(Expr):
    """A for `weight`, given the A of the matrix that supplies its row `row`."""

    shape: Shape
    weight: Expr
    matrix: Matrix
    row: int
    factor: Expr

    def pieces(self, window: Window) -> Iterator[Piece]:
        down = tuple(axis for axis in window.axes if axis.dim == 0)
        across = tuple(axis for axis in window.axes if axis.dim == 1)
        for _, part in self.weight.pieces(
            Window((self.row, window.start[1]), across, window.offset)
        ):
            axes = (*down, *(axis._replace(dim=1) for axis in part.axes))
            start = (window.start[0], part.start[self.matrix.columns])
            yield from self.factor.pieces(Window(start, axes, part.offset))

    def sources(self) -> Iterator[Stored]:
        return self.factor.sources()


@dataclass(frozen=True, eq=False)
class Renamed(Expr):
    """`base`, over stored tensors of other names."""

    shape: Shape
    base: Expr
    rename: Callable[[str], str]

    def pieces(self, window: Window) -> Iterator[Piece]:
        for source, part in self.base.pieces(window):
            yield Piece(source and Stored(self.rename(source.name), source.shape), part)

    def sources(self) -> Iterator[Stored]:
        return (Stored(self.rename(each.name), each.shape) for each in self.base.sources())

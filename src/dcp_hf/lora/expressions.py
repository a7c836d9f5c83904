"""This module derives a fused layer's factors from the expression that gives its base weight.

If the layer's rows are rows of stored matrices, then its B has the same rows of those matrices' B,
and its A is the A of each matrix, with the columns in the layer's order. So every layout's rules
serve LoRA too, without knowing of it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dcp_hf.pieces import Expr, Piece, Shape, Stored, Window


class Matrix(NamedTuple):
    """A `Matrix` is a stored weight, or one expert of a stored stack."""

    stored: Stored
    expert: int | None
    # The dimension of `stored` along which the layer's input runs.
    input_dim: int

    @property
    def output_dim(self) -> int:
        """The other one of the last two dimensions."""
        return 2 * len(self.stored.shape) - 3 - self.input_dim

    @property
    def shape(self) -> Shape:
        """The numbers of outputs and of inputs."""
        return self.stored.shape[self.output_dim], self.stored.shape[self.input_dim]


def matrices_of(weight: Expr) -> dict[Matrix, int] | None:
    """Returns the matrices that make up `weight`, each with one row of `weight` that it supplies.

    It returns None unless each row is padding or a whole row of a matrix, and all rows of one
    matrix have their columns in the same order.
    """
    width = weight.shape[1]
    # For each set of rows of a matrix, this has the number of columns in each run of them.
    column_orders = defaultdict[tuple[Matrix, int, object], dict[object, int]](dict)
    for source, window in weight.pieces(*Window.box((0, 0), weight.shape, (width, 1))):
        if source is None:
            continue
        dims, (row, column) = len(source.shape), divmod(window.offset, width)
        down = tuple(axis for axis in window.axes if axis.stride >= width)
        across = tuple(axis for axis in window.axes if axis.stride < width)
        input_dim = across[0].dim if across else dims - 1
        if dims not in (2, 3) or input_dim < dims - 2 or source.shape[input_dim] != width:
            return None
        matrix = Matrix(source, window.start[0] if dims == 3 else None, input_dim)
        if any(a.dim != matrix.output_dim for a in down) or any(a.dim != input_dim for a in across):
            return None
        count = Window((), across, 0).numel
        rows = window.start[matrix.output_dim], down
        column_orders[matrix, row, rows][column, window.start[input_dim], across] = count

    first: dict[Matrix, tuple[int, dict[object, int]]] = {}
    for (matrix, row, _), order in column_orders.items():
        if first.setdefault(matrix, (row, order))[1] != order or sum(order.values()) != width:
            return None
    return {matrix: row for matrix, (row, _) in first.items()} or None


@dataclass(frozen=True, eq=False)
class RowsOf(Expr):
    """`RowsOf` is the factor B of `weight`, given the B of each of its matrices."""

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
            start = (rows.start[matrix.output_dim], window.start[1])
            yield from self.factors[matrix].pieces(Window(start, axes, rows.offset))

    def sources(self) -> Iterator[Stored]:
        for factor in self.factors.values():
            yield from factor.sources()


@dataclass(frozen=True, eq=False)
class ColumnsOf(Expr):
    """`ColumnsOf` is the factor A of `weight`, given the A of the matrix that supplies `row`."""

    shape: Shape
    weight: Expr
    matrix: Matrix
    row: int
    factor: Expr

    def pieces(self, window: Window) -> Iterator[Piece]:
        down = tuple(axis for axis in window.axes if axis.dim == 0)
        across = tuple(axis for axis in window.axes if axis.dim == 1)
        in_weight = Window((self.row, window.start[1]), across, window.offset)
        for _, part in self.weight.pieces(in_weight):
            axes = (*down, *(axis._replace(dim=1) for axis in part.axes))
            start = (window.start[0], part.start[self.matrix.input_dim])
            yield from self.factor.pieces(Window(start, axes, part.offset))

    def sources(self) -> Iterator[Stored]:
        return self.factor.sources()


@dataclass(frozen=True, eq=False)
class Renamed(Expr):
    """`Renamed` is the expression `base`, with other names for its stored tensors."""

    shape: Shape
    base: Expr
    rename: Callable[[str], str]

    def pieces(self, window: Window) -> Iterator[Piece]:
        for source, part in self.base.pieces(window):
            yield Piece(source and Stored(self.rename(source.name), source.shape), part)

    def sources(self) -> Iterator[Stored]:
        return (Stored(self.rename(source.name), source.shape) for source in self.base.sources())

"""This module repeats one expression over other stored tensors, as for each layer or expert."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from dcp_hf.pieces.expr import Expr, Piece, Stored
from dcp_hf.pieces.window import Shape, Window

# A rank has the same few windows in every layer. A scan in tiles has many, and repeats none.
_MAX_WINDOWS = 8


class Template:
    """A `Template` is an expression whose stored tensors can be exchanged for others.

    It pushes each window through the expression once, and all of its instances share the result.
    `names` lists the stored tensors of `expr`, in the order in which `on` takes their replacements.
    """

    def __init__(self, expr: Expr, names: Sequence[str]) -> None:
        self._expr = expr
        self._numbers = {name: number for number, name in enumerate(names)}
        # The number in `names` and the shape of each stored tensor that the expression mentions.
        self.sources = [(self._numbers[source.name], source.shape) for source in expr.sources()]
        self._pieces: dict[Window, list[tuple[int | None, Shape, Window]]] = {}

    def on(self, names: Sequence[str]) -> Expr:
        """Returns the same expression over these stored tensors, which have the same shapes."""
        if isinstance(self._expr, Stored):
            return Stored(names[self.sources[0][0]], self._expr.shape)
        return _Instance(self._expr.shape, self, tuple(names))

    def pieces(self, window: Window) -> list[tuple[int | None, Shape, Window]]:
        """Returns each piece as its tensor's number (None for zeros) and shape, and its window."""
        if (found := self._pieces.get(window)) is None:
            found = [
                (self._numbers[source.name], source.shape, part) if source else (None, (), part)
                for source, part in self._expr.pieces(window)
            ]
            if len(self._pieces) < _MAX_WINDOWS:
                self._pieces[window] = found
        return found


@dataclass(frozen=True, slots=True)
class _Instance(Expr):
    """`_Instance` is a template's expression over the stored tensors called `stored`."""

    shape: Shape
    template: Template
    stored: tuple[str, ...]

    def pieces(self, window: Window) -> Iterator[Piece]:
        for number, shape, part in self.template.pieces(window):
            yield Piece(None if number is None else Stored(self.stored[number], shape), part)

    def sources(self) -> Iterator[Stored]:
        return (Stored(self.stored[number], shape) for number, shape in self.template.sources)

    def names(self) -> list[str]:
        stored = self.stored
        return [stored[number] for number, _ in self.template.sources]

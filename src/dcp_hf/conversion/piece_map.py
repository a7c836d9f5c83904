"""This module records where another framework's files hold each part of a Hugging Face tensor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.pieces import Expr, Piece, Shape, Stored, View, Window, covers_once
from dcp_hf.storage.header import Chunk

_HEADS = ("lm_head.weight", "output_layer.weight")


class FilePiece(NamedTuple):
    """A `FilePiece` is a part of a Hugging Face tensor that lies in a framework's file.

    The window's buffer is `chunk`, which holds the values plus `shift`.
    """

    chunk: Chunk
    window: Window
    shift: float
    # This is the framework's name for the tensor that holds the piece.
    framework_name: str


class PieceMap:
    """A `PieceMap` collects the pieces of each tensor. Of replicas, it keeps the first."""

    def __init__(self) -> None:
        # This is the source's config with the settings that the files record, if they record any.
        self.config: Mapping[str, Any] | None = None
        self.shapes: dict[str, Shape] = {}
        # Each tensor's pieces are filed under the elements that they cover.
        self.pieces: defaultdict[str, dict[View, FilePiece]] = defaultdict(dict)
        # The pieces of the framework's head, or of another tied tensor, are kept here even if they
        # pass for replicas. They are filed under the Hugging Face name and the framework's.
        self.heads: defaultdict[tuple[str, str], dict[View, FilePiece]] = defaultdict(dict)
        # A reader that has proved the model whole lists here what the source is to supply.
        self.carried: list[str] | None = None
        # These are the framework's names for tensors that are not converted.
        self.left_out: list[str] = []
        # Each replica has its tensor's name, the piece that is kept, and another for the same
        # elements.
        self.replicas: list[tuple[str, FilePiece, FilePiece]] = []
        # These pieces are the embedding's and the head's rows beyond vocab_size, by where they
        # start.
        self.padding: defaultdict[str, dict[Shape, FilePiece]] = defaultdict(dict)

    def add(
        self,
        chunk: Chunk,
        pieces: Iterable[Piece],
        shift: float = 0.0,
        framework_name: str = "",
        expr: Expr | None = None,
    ) -> None:
        """Adds pieces whose buffer is the chunk's elements.

        If `expr` is what they are pieces of, its padding is kept too, since tokens may use it.
        """
        for source, window in pieces:
            if source is None and expr:
                piece = FilePiece(chunk, window, shift, framework_name)
                self.padding[next(expr.sources()).name].setdefault(window.start, piece)
            elif source:
                self.shapes[source.name] = source.shape
                view = _view_of(source, window)
                piece = FilePiece(chunk, window, shift, framework_name)
                if (first := self.pieces[source.name].setdefault(view, piece)) is not piece:
                    self.replicas.append((source.name, first, piece))
                if framework_name.endswith(_HEADS):
                    self.heads[source.name, framework_name].setdefault(view, piece)

    def add_tied(
        self, chunk: Chunk, pieces: Iterable[Piece], shift: float, framework_name: str
    ) -> None:
        """Adds pieces that supply nothing, but must equal those that do."""
        for source, window in pieces:
            if source:
                piece = FilePiece(chunk, window, shift, framework_name)
                self.heads[source.name, framework_name][_view_of(source, window)] = piece

    def duplicate(self, original: str, name: str, *, must_equal: bool) -> None:
        """Lets the tensor `name` repeat `original`, unless it has pieces of its own."""
        if original not in self.pieces:
            return
        if name not in self.pieces:
            self.pieces[name], self.shapes[name] = self.pieces[original], self.shapes[original]
        elif must_equal:
            self.heads[original, name] = self.pieces[name]

    def check(self, where: object) -> None:
        """Raises unless the pieces of every tensor cover it exactly once."""
        if partial := [name for name in self.shapes if not self._is_covered(name)]:
            raise Error(listing(f"The files in {where} do not add up to these tensors:", partial))

    def _is_covered(self, name: str) -> bool:
        """Returns whether a tensor's pieces tile it, or else those from one framework tensor do.

        A tied head may be sharded differently from the embedding. Either one then serves as the
        whole.
        """
        pieces, whole = self.pieces[name], View(0, ((math.prod(self.shapes[name]), 1),))
        if covers_once(pieces, whole):
            return True
        for framework_name in dict.fromkeys(
            piece.framework_name for piece in pieces.values() if piece.framework_name
        ):
            of_one = {
                view: piece
                for view, piece in pieces.items()
                if piece.framework_name == framework_name
            }
            if covers_once(of_one, whole):
                self.pieces[name] = of_one
                return True
        return False


def _view_of(source: Stored, window: Window) -> View:
    """Returns the elements of the flattened tensor that a window has."""
    (start,), axes, _ = window.flat(source.shape)
    return View(start, tuple((axis.size, axis.step) for axis in axes)).merged()

"""Records which part of which of another stack's files holds each part of a Hugging Face tensor."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.pieces import Expr, Piece, Shape, View, Window, tiles
from dcp_hf.storage.header import Chunk

_HEADS = ("lm_head.weight", "output_layer.weight")


class FilePiece(NamedTuple):
    """Part of a Hugging Face tensor. The window's buffer, `chunk`, has it plus `shift`."""

    chunk: Chunk
    window: Window
    shift: float
    # What the stack calls the tensor that holds it.
    holder: str


class PieceMap:
    """Collects the patches of each tensor. Of replicas, the first is kept."""

    def __init__(self) -> None:
        # The source's config with the settings that the files record, if they record any.
        self.config: Mapping[str, Any] | None = None
        self.shapes: dict[str, Shape] = {}
        self.patches: defaultdict[str, dict[View, FilePiece]] = defaultdict(dict)
        # Those that the stack's head holds, even if they pass for replicas of the embedding's.
        self.heads: defaultdict[str, dict[View, FilePiece]] = defaultdict(dict)
        # The tensor, the patch that is kept, and another for the same elements.
        self.replicas: list[tuple[str, FilePiece, FilePiece]] = []
        # The rows beyond vocab_size of the embedding and head, by where each patch starts in them.
        self.extra: defaultdict[str, dict[Shape, FilePiece]] = defaultdict(dict)

    def add(
        self,
        chunk: Chunk,
        pieces: Iterable[Piece],
        shift: float = 0.0,
        holder: str = "",
        expr: Expr | None = None,
    ) -> None:
        """Adds pieces whose buffer is the chunk's elements.

        If `expr` is what they are pieces of, its padding is kept too, since tokens may use it.
        """
        for source, window in pieces:
            if source is None and expr:
                patch = FilePiece(chunk, window, shift, holder)
                self.extra[next(expr.sources()).name].setdefault(window.start, patch)
            elif source:
                self.shapes[source.name] = source.shape
                (start,), axes, _ = window.flat(source.shape)
                view = View(start, tuple((axis.size, axis.step) for axis in axes)).merged()
                patch = FilePiece(chunk, window, shift, holder)
                if (first := self.patches[source.name].setdefault(view, patch)) is not patch:
                    self.replicas.append((source.name, first, patch))
                if holder.endswith(_HEADS):
                    self.heads[source.name].setdefault(view, patch)

    def check(self, where: object) -> None:
        if partial := [name for name in self.shapes if not self._settle(name)]:
            raise Error(listing(f"The files in {where} do not add up to these tensors:", partial))

    def _settle(self, name: str) -> bool:
        """A tied head may be cut otherwise than the embedding. Either is then the whole."""
        patches, whole = self.patches[name], View(0, ((math.prod(self.shapes[name]), 1),))
        if tiles(patches, whole):
            return True
        for holder in dict.fromkeys(patch.holder for patch in patches.values() if patch.holder):
            own = {view: patch for view, patch in patches.items() if patch.holder == holder}
            if tiles(own, whole):
                self.patches[name] = own
                return True
        return False

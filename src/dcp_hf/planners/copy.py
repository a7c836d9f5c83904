"""What a load asks of storage."""

from collections.abc import Callable
from typing import NamedTuple

from dcp_hf.pieces import Piece, Stored
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.weights import Quantized
from dcp_hf.tensors.local import LocalTensor


class Move(NamedTuple):
    """A piece, the slot of its target that it fills, and what is added to its values.

    The piece is of a stored tensor, or of `weight` if that is set.
    """

    piece: Piece
    slot: int = 0
    shift: float = 0.0
    weight: Quantized | None = None

    def decoding(self, catalog: Decoded) -> "Move":
        """For a piece that is in the names of `catalog`. May read a header."""
        weight = self.piece.source and catalog.quantized(self.piece.source.name)
        return self._replace(weight=weight) if weight else self


class Fill(NamedTuple):
    target: LocalTensor
    moves: list[Move]
    # Called once every fill that has no staging is done.
    finish: Callable[[], None] | None = None

    @property
    def sources(self) -> list[Stored]:
        return [move.piece.source for move in self.moves if move.piece.source]

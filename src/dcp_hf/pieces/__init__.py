"""The geometry of resharding. Nothing here knows a model, a file or torch.

An `Expr` spells a tensor in terms of stored ones. A `Window` says which of its elements a rank
holds, and where. `expr.pieces(window)` gives `Piece`s: "this strided box of that stored tensor is
this strided view of the local buffer". A piece has no direction, so it serves reading and writing.
The work grows with the number of pieces, never with the number of elements.
"""

from dcp_hf.pieces.coverage import View, tiles
from dcp_hf.pieces.expr import Expr, Piece, Stored, Zeros, concat, stack, unflattened
from dcp_hf.pieces.meeting import meet
from dcp_hf.pieces.window import Axis, Box, Shape, Window, contiguous_strides

__all__ = [
    "Axis",
    "Box",
    "Expr",
    "Piece",
    "Shape",
    "Stored",
    "View",
    "Window",
    "Zeros",
    "concat",
    "contiguous_strides",
    "meet",
    "stack",
    "tiles",
    "unflattened",
]

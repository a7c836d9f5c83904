"""This package is the geometry of resharding. It knows no model, no file and no torch.

- An `Expr` (`expr.py`) describes a tensor as a rearrangement of stored tensors, without computing
  it. Its methods follow torch's: `narrow`, `unflatten`, `transpose` and so on.
- A `View` (`coverage.py`) is a strided set of addresses in one buffer, as `as_strided` makes.
- A `Window` (`window.py`) pairs elements of a tensor with addresses in a buffer. It says which
  elements a rank holds, and where. Each `Axis` of it is one loop over both sides.
- A `Piece` is a window onto one stored tensor. `expr.pieces(window)` pushes a window down through
  an expression, and yields the pieces that make it up.
- A `Template` (`template.py`) repeats an expression over other stored tensors, so that the pieces
  of one layer or expert serve for all.

For example, a model fuses two stored 4 x 8 matrices, and a rank holds rows 2 to 5 of the result
in a contiguous buffer:

    >>> fused = concat([Stored("gate", (4, 8)), Stored("up", (4, 8))], dim=0)
    >>> (window,) = Window.box(start=(2, 0), shape=(4, 8), strides=(8, 1))
    >>> pieces = list(fused.pieces(window))
    >>> for source, part in pieces:
    ...     print(source.name, part.bounds, "at offset", part.offset)
    gate (range(2, 4), range(0, 8)) at offset 0
    up (range(0, 2), range(0, 8)) at offset 16
    >>> covers_once([piece.window.local for piece in pieces], window.local)
    True

The last call proves that the pieces fill the buffer exactly once. A piece has no direction: a load
copies it from the file into the buffer, and a save copies it back. Time and memory grow with the
number of pieces, which depends on the expression and the sharding but not on the tensor's size.
"""

from dcp_hf.pieces.coverage import View, covers_once
from dcp_hf.pieces.expr import Expr, Piece, Stored, Zeros, concat, stack, unflattened
from dcp_hf.pieces.template import Template
from dcp_hf.pieces.window import Axis, Box, Shape, Window, contiguous_strides, intersect

__all__ = [
    "Axis",
    "Box",
    "Expr",
    "Piece",
    "Shape",
    "Stored",
    "Template",
    "View",
    "Window",
    "Zeros",
    "concat",
    "contiguous_strides",
    "covers_once",
    "intersect",
    "stack",
    "unflattened",
]

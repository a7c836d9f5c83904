"""Reads a tensor of any size through one small buffer, however it is spread over files."""

import math
from collections.abc import Iterator

import torch

from dcp_hf.layouts.targets import Target
from dcp_hf.pieces import Expr, Window
from dcp_hf.planners.plan import Fill, Move
from dcp_hf.storage.transfer import Transfer

# Large enough to keep several reads in flight, small enough to go unnoticed beside a model.
TILE_BYTES = 16 << 20


def read_tiles(
    transfer: Transfer, expr: Expr, dtype: torch.dtype, elements: range, length: int
) -> Iterator[torch.Tensor]:
    """`elements` of the flattened tensor, `length` at a time. Each tile overwrites the last."""
    buffer = torch.empty(min(length, len(elements)), dtype=dtype, device="cpu")
    for start in elements[::length]:
        tile = buffer[: elements.stop - start]
        (window,) = Window.box([start], tile.shape, [1])
        pieces = expr.reshape([math.prod(expr.shape)]).pieces(window)
        transfer.fill([Fill(Target("tile", tile, []), list(map(Move, pieces)))])
        yield tile

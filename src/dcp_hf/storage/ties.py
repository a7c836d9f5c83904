"""Checks that two stored tensors which the model holds as one are in fact equal."""

import math
from collections.abc import Iterable

import torch

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.targets import Target
from dcp_hf.pieces import Expr, Window
from dcp_hf.planners.plan import Fill, Move, Tie
from dcp_hf.storage.transfer import Transfer

_TILE_BYTES = 16 << 20


def check_ties(catalog: Catalog, transfer: Transfer, ties: Iterable[Tie], budget: int) -> None:
    """Each rank compares the rows that it holds, a tile at a time."""
    unequal = []
    for first, second, rows in ties:
        names = [next(expr.sources()).name for expr in (first, second)]
        # One copy may have been rounded, so both are read in the narrower dtype.
        dtype = min((catalog.info(name).dtype for name in names), key=lambda each: each.itemsize)
        width, tile = math.prod(first.shape[1:]), min(_TILE_BYTES, budget // 4) // dtype.itemsize
        held = range(rows.start * width, min(rows.stop * width, math.prod(first.shape)))
        tiles = (held[at : at + tile] for at in range(0, len(held), tile))
        if first.shape != second.shape or not all(
            torch.equal(_read(transfer, first, part, dtype), _read(transfer, second, part, dtype))
            for part in tiles
        ):
            unequal.append(" and ".join(names))
    if unequal:
        heading = (
            "The model ties weights that differ in the checkpoint, so one would be lost. Build it "
            "untied:"
        )
        raise Error(listing(heading, unequal))


def _read(transfer: Transfer, expr: Expr, elements: range, dtype: torch.dtype) -> torch.Tensor:
    """As bytes, so that a NaN equals itself."""
    tile = torch.empty(len(elements), dtype=dtype, device="cpu")
    (window,) = Window.box([elements.start], tile.shape, [1])
    pieces = expr.reshape([math.prod(expr.shape)]).pieces(window)
    transfer.fill([Fill(Target("tile", tile, []), list(map(Move, pieces)))])
    return tile.view(torch.uint8)

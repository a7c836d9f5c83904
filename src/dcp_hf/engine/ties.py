"""Checks that two stored tensors which the model holds as one are in fact equal."""

import math
from collections.abc import Iterable

import torch

from dcp_hf.engine.read import TensorReader
from dcp_hf.engine.tiling import TILE_BYTES, read_tiles
from dcp_hf.errors import Problems
from dcp_hf.planners.load.rank_plan import Tie
from dcp_hf.quant.decoded import Decoded

_TIED = (
    "The model ties weights that differ in the checkpoint, so one would be lost. Build it untied:"
)


def check_ties(catalog: Decoded, transfer: TensorReader, ties: Iterable[Tie], budget: int) -> None:
    """Each rank compares the rows that it holds, a tile at a time."""
    problems = Problems()
    for tie in ties:
        if not holds(tie, catalog, transfer, budget):
            problems.add(tie.cause or _TIED, " and ".join(dict.fromkeys(_names(tie))))
    problems.raise_any()


def holds(tie: Tie, catalog: Decoded, transfer: TensorReader, budget: int) -> bool:
    """Returns whether the two stored tensors are equal in the tie's rows."""
    first, second, rows, _ = tie
    # One copy may have been rounded, so both are read in the narrower dtype.
    dtype = min((catalog.info(name).dtype for name in _names(tie)), key=lambda each: each.itemsize)
    width, tile = math.prod(first.shape[1:]), min(TILE_BYTES, budget // 4) // dtype.itemsize
    held = range(rows.start * width, min(rows.stop * width, math.prod(first.shape)))
    tiles = (read_tiles(transfer, expr, dtype, held, tile, catalog) for expr in (first, second))
    # As bytes, so that a NaN equals itself.
    return first.shape == second.shape and all(
        torch.equal(one.view(torch.uint8), other.view(torch.uint8))
        for one, other in zip(*tiles, strict=True)
    )


def _names(tie: Tie) -> list[str]:
    return [next(expr.sources()).name for expr in (tie.first, tie.second)]

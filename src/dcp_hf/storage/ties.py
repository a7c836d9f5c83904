"""Checks that two stored tensors which the model holds as one are in fact equal."""

import math
from collections.abc import Iterable

import torch

from dcp_hf.errors import Problems
from dcp_hf.planners.rank_plan import Tie
from dcp_hf.quant.decoded import Decoded
from dcp_hf.storage.tiling import TILE_BYTES, read_tiles
from dcp_hf.storage.transfer import Transfer

_TIED = (
    "The model ties weights that differ in the checkpoint, so one would be lost. Build it untied:"
)


def check_ties(catalog: Decoded, transfer: Transfer, ties: Iterable[Tie], budget: int) -> None:
    """Each rank compares the rows that it holds, a tile at a time."""
    problems = Problems()
    for first, second, rows, cause in ties:
        names = [next(expr.sources()).name for expr in (first, second)]
        # One copy may have been rounded, so both are read in the narrower dtype.
        dtype = min((catalog.info(name).dtype for name in names), key=lambda each: each.itemsize)
        width, tile = math.prod(first.shape[1:]), min(TILE_BYTES, budget // 4) // dtype.itemsize
        held = range(rows.start * width, min(rows.stop * width, math.prod(first.shape)))
        tiles = (read_tiles(transfer, expr, dtype, held, tile, catalog) for expr in (first, second))
        # As bytes, so that a NaN equals itself.
        if first.shape != second.shape or not all(
            torch.equal(one.view(torch.uint8), other.view(torch.uint8))
            for one, other in zip(*tiles, strict=True)
        ):
            problems.add(cause or _TIED, " and ".join(dict.fromkeys(names)))
    problems.raise_any()

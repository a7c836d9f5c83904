"""Checks that two stored tensors which the model holds as one are in fact equal."""

import math
from collections.abc import Iterable

import torch

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.targets import Target
from dcp_hf.pieces import Expr, Window
from dcp_hf.planners.plan import Fill, Move
from dcp_hf.storage.transfer import Transfer

# Tensors that were trained apart differ everywhere, so a sample tells. Comparing them whole would
# have every rank read the largest tensor of the model twice.
_SAMPLE = 1024


def check_ties(transfer: Transfer, ties: Iterable[tuple[Expr, Expr]]) -> None:
    unequal = [
        " and ".join(next(expr.sources()).name for expr in (first, second))
        for first, second in ties
        if first.shape != second.shape
        # One copy may have been rounded to a narrower dtype.
        or not torch.allclose(
            _sample(transfer, first), _sample(transfer, second), rtol=2**-8, equal_nan=True
        )
    ]
    if unequal:
        heading = (
            "The model ties weights that differ in the checkpoint, so one would be lost. Build it "
            "untied:"
        )
        raise Error(listing(heading, unequal))


def _sample(transfer: Transfer, expr: Expr) -> torch.Tensor:
    """The first, middle and last elements."""
    numel = math.prod(expr.shape)
    length = min(numel, _SAMPLE)
    sample = torch.empty(3 * length, dtype=torch.float64, device="cpu")
    moves = [
        Move(piece)
        for at in range(3)
        for window in Window.box([at * (numel - length) // 2], [length], [1], at * length)
        for piece in expr.reshape([numel]).pieces(window)
    ]
    transfer.fill([Fill(Target("sample", sample, []), moves)])
    return sample

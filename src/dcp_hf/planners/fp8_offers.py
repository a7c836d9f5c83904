"""What a rank can offer of a model's FP8 tensors: their codes and scales, and their values."""

from collections.abc import Iterable
from functools import partial
from itertools import product

import torch

from dcp_hf.layouts.pairs import Holding, Pair
from dcp_hf.layouts.targets import Shard, Staging, Target
from dcp_hf.pieces import Expr, Stored, Window, contiguous_strides
from dcp_hf.planners.blueprint import Recipe
from dcp_hf.planners.dtypes import Cast, cast_between
from dcp_hf.quant.alignment import scale_pieces
from dcp_hf.quant.decoding import by_cell, scale_values
from dcp_hf.quant.encoding import Form
from dcp_hf.quant.formats import FORMS
from dcp_hf.quant.weights import EXPONENTS, Cell, cells_under, clamped, grid_of


def outgoing(recipe: Recipe, stored: Stored, held: Form) -> Form | None:
    """The form in which codes of the form `held` would be saved; None if they are not kept.

    `held.exponents` says that the scales may be powers of two, which is checked on the way out.
    """
    if recipe.quantize is None and recipe.dtype:
        return None
    wanted = FORMS.get(recipe.quantize or "")
    weight = None if wanted or not recipe.source else recipe.source.quantised(stored.name)
    wanted = Form.of(weight) if weight else wanted
    if (
        not wanted
        or wanted.codes != held.codes
        or clamped(wanted.cell, stored.shape) != clamped(held.cell, stored.shape)
        or (wanted.exponents and not held.exponents)
    ):
        return None if recipe.quantize else held._replace(exponents=held.scale in EXPONENTS)
    widened = held.scale in EXPONENTS or cast_between(held.scale, wanted.scale) is Cast.EXACT
    keeps = wanted.exponents or (widened and (recipe.quantize or held.scale in EXPONENTS))
    return wanted if keeps else wanted._replace(scale=held.scale)


def scale_windows(
    expr: Expr, windows: Iterable[Window], forms: dict[str, Form]
) -> list[tuple[Stored, Window]]:
    """Flat windows onto each stored weight's scales; none unless every cell lines up."""
    found: list[tuple[Stored, Window]] = []
    for window in windows:
        pieces = scale_pieces(
            expr, window, lambda s: (f := forms.get(s.name)) and f.cell, alike=True
        )
        if pieces is None:
            return []
        found += ((s, part.flat(grid_of(s.shape, forms[s.name].cell))) for s, part in pieces)
    return found


def dequantising(pair: Pair, cell: Cell) -> list[Target]:
    """The pair's values, as far as this rank has both the codes and their scales."""
    targets, held = [], pair.held_scales
    for codes in pair.held_codes:
        cells = cells_under(codes.box, cell)
        parts = (part for scales in held for part in scales.within(cells))
        if scales := next((part for part in parts if part.box == cells), None):
            shape = tuple(codes.tensor.shape)
            windows = Window.box(codes.window.start, shape, contiguous_strides(shape))
            staging = Staging([shape], partial(_values, codes, scales, cell), lambda _: None, True)
            targets.append(
                Target(pair.name, codes.tensor, [Shard(pair.name, pair.shape, windows)], staging)
            )
    return targets


def _values(codes: Holding, scales: Holding, cell: Cell) -> list[torch.Tensor]:
    values = codes.tensor.to(torch.float32, memory_format=torch.contiguous_format)
    for index in product(*map(range, values.shape[:-2])):
        grid = scale_values(scales.tensor[index])
        by_cell(torch.Tensor.mul_, values[index], codes.box[-2:], grid, cell)
    return [values]

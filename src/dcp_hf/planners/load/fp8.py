"""Fills for a model's FP8 tensors: bit for bit where its cells line up with the checkpoint's.

Elsewhere they are quantized anew. Ranks that share a cell each read all of it, and so agree.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from dcp_hf.catalog import Cast, cast_between
from dcp_hf.layouts.layout import Binding
from dcp_hf.pieces import Box, Expr, Piece, Shape, Stored, Window, contiguous_strides
from dcp_hf.planners.copy import Fill, Move
from dcp_hf.quant.alignment import block_windows, scale_pieces
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.encoding import Form, amax_of, qdata_for, scales_for, stored_scales
from dcp_hf.quant.weights import (
    EXPONENTS,
    WHOLE,
    BlockShape,
    blocks_under,
    clamped,
    covered_by,
    grid_of,
    overlap,
)
from dcp_hf.tensors.fp8_pairs import Holding, Pair, engine_cells
from dcp_hf.tensors.local import LocalTensor, Staging

# The values that are held at a time to quantize them anew, unless one row of cells has more.
_TILE_ELEMENTS = 1 << 20

# The cell of a stored weight; None if its codes and scales cannot be copied.
_CellOf = Callable[[Stored], Shape | None]


def engine_fills(catalog: Decoded, fill: Fill, bindings: list[Binding | None]) -> list[Fill] | None:
    """In place of a fill of a Transformer Engine tensor; None if it must be quantized anew."""
    target = fill.target
    scaled = target.staging and target.staging.scaled
    if not (scaled and scaled.refresh):
        return None
    dtypes = scaled.qdata.dtype, scaled.scales.dtype
    cell_of = partial(_cell_of, catalog, *dtypes, scaled.needs_exponents)
    unchecked, scales = None if scaled.needs_exponents else dtypes[1], list[Move]()
    for shard, binding in zip(target.shards, bindings, strict=True):
        windows = engine_cells(scaled, shard, scaled.scales.stride())
        if not binding or binding.shift or windows is None:
            return None
        if (moves := _scale_moves(catalog, binding.expr, windows, cell_of, unchecked)) is None:
            return None
        scales += moves
    return [
        Fill(
            LocalTensor(target.label, scaled.qdata, []), [Move(move.piece) for move in fill.moves]
        ),
        Fill(LocalTensor(target.label, scaled.scales, []), scales, scaled.refresh),
    ]


def pair_fills(catalog: Decoded, pair: Pair, expr: Expr, block_shape: BlockShape) -> Iterator[Fill]:
    """Those that quantize anew have staging. Every rank decides alike, matrix by matrix."""
    dtypes = pair.qdata[0].tensor.dtype, pair.scales[0].tensor.dtype
    cell_of = partial(_cell_of, catalog, *dtypes, False)
    held_codes, held_scales = pair.held_codes, pair.held_scales
    for matrix in pair.matrices():
        qdata = _within(held_codes, matrix)
        scales = _within(held_scales, blocks_under(matrix, block_shape))
        every = block_windows(matrix, block_shape, contiguous_strides(pair.grid), 0)
        if _scale_moves(catalog, expr, every, cell_of, dtypes[1]) is None:
            form = Form(block_shape, *dtypes, exponents=dtypes[1] in EXPONENTS)
            yield from _requantizing(catalog, pair, expr, form, qdata, scales)
            continue
        for each in qdata:
            moves = list(map(Move, expr.pieces(each.window)))
            yield Fill(LocalTensor(pair.name, each.tensor, []), moves)
        for each in scales:
            windows = each.block_windows(block_shape, pair.shape)
            found = _scale_moves(catalog, expr, windows, cell_of, dtypes[1])
            assert found is not None
            yield Fill(LocalTensor(pair.scale_name, each.tensor, []), found)


def likeliest_cells(catalog: Decoded, source: Stored) -> list[BlockShape]:
    """What the cell of a pair would be if it were that of the stored weight, fused or not."""
    weight = catalog.quantized(source.name)
    return (
        [weight.scale.block_shape, clamped(weight.scale.block_shape, weight.shape)]
        if weight
        else []
    )


def _cell_of(
    catalog: Decoded, qdata: torch.dtype, scales: torch.dtype, exponents: bool, source: Stored
) -> Shape | None:
    weight = catalog.quantized(source.name)
    if not (weight and weight.is_fp8_pair and weight.qdata.info.dtype == qdata):
        return None
    if weight.exponents:
        fits = scales != torch.float16
    else:
        fits = not exponents and cast_between(weight.scale.info.dtype, scales) is Cast.EXACT
    scalar = weight.scale.shape != grid_of(weight.shape, weight.scale.block_shape)
    return ((WHOLE,) * len(weight.shape) if scalar else weight.scale.block_shape) if fits else None


def _scale_moves(
    catalog: Decoded,
    expr: Expr,
    windows: Iterable[Window],
    cell_of: _CellOf,
    dtype: torch.dtype | None,
) -> list[Move] | None:
    """Scales that are stored in `dtype` are copied unseen. Others are converted and checked."""
    moves = []
    for window in windows:
        if (pieces := scale_pieces(expr, window, cell_of, alike=False)) is None:
            return None
        for source, part in pieces:
            weight = catalog.quantized(source.name)
            assert weight is not None
            scale = weight.scale
            verbatim = scale.info == (scale.shape, dtype) and all(a.step for a in part.axes)
            piece = Piece(Stored(scale.name, scale.shape), part)
            moves.append(Move(piece, weight=None if verbatim else weight.scales_alone()))
    return moves


def _requantizing(
    catalog: Decoded,
    pair: Pair,
    expr: Expr,
    form: Form,
    qdata: list[Holding],
    scales: list[Holding],
) -> Iterator[Fill]:
    wanted = {
        *(blocks_under(each.box, form.block_shape) for each in qdata),
        *(s.box for s in scales),
    }
    for cells in wanted:
        if any(other != cells and overlap(other, cells) == cells for other in wanted):
            continue
        *index, rows, columns = cells
        width = len(covered_by(cells, form.block_shape, pair.shape)[-1])
        step = max(1, _TILE_ELEMENTS // (width * form.block_shape[0]))
        for first in range(0, len(rows), step):
            tile = (*index, rows[first : first + step], columns)
            box = covered_by(tile, form.block_shape, pair.shape)
            shape, like = tuple(map(len, box)), (*qdata, *scales)[0].tensor
            (window,) = Window.box([span.start for span in box], shape, contiguous_strides(shape))
            merge = partial(_quantize, pair.name, form, box, qdata, scales)
            staging = Staging([shape], partial(_buffer, shape, like.device), merge)
            moves = [Move(piece).decoding(catalog) for piece in expr.pieces(window)]
            yield Fill(LocalTensor(pair.name, like, [], staging), moves)


def _buffer(shape: Shape, device: torch.device) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=torch.float32, device=device)]


def _quantize(
    name: str,
    form: Form,
    box: Box,
    qdata: list[Holding],
    scales: list[Holding],
    slots: list[torch.Tensor],
) -> None:
    values, cells = slots[0].view(slots[0].shape[-2:]), blocks_under(box, form.block_shape)
    grid = scales_for(name, amax_of(values, form.block_shape), form)
    for holdings, whole, result in (
        (scales, cells, stored_scales(name, grid, form.scale)),
        (qdata, box, qdata_for(values, box[-2:], grid, form)),
    ):
        made = Holding(result.view(*map(len, whole)), whole)
        for each in _within(holdings, whole):
            each.tensor.copy_(made.within(each.box)[0].tensor)


def _within(holdings: list[Holding], box: Box) -> list[Holding]:
    return [part for each in holdings for part in each.within(box)]

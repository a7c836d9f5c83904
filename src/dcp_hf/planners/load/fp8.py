"""Fills for a model's FP8 tensors: bit for bit where its cells line up with the checkpoint's.

Elsewhere they are quantized anew. Ranks that share a cell each read all of it, and so agree.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from dcp_hf.catalog import Cast, cast_between
from dcp_hf.layouts.layout import Binding
from dcp_hf.pieces import Box, Expr, Piece, Shape, Stored, Window, contiguous_strides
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
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.fp8_pairs import Holding, Pair, engine_cells
from dcp_hf.tensors.local import LocalTensor, StagedTensor, writable

# The values that are held at a time to quantize them anew, unless one row of cells has more.
_TILE_ELEMENTS = 1 << 20

# The cell of a stored weight; None if its codes and scales cannot be copied.
_CellOf = Callable[[Stored], Shape | None]


# A local tensor, with the copies that fill it.
_Fill = tuple[LocalTensor, list[Copy]]


@dataclass(frozen=True, eq=False, kw_only=True)
class _EngineScales(LocalTensor):
    """The scales of a Transformer Engine tensor, which also keeps a transposed copy."""

    refresh: Callable[[], None]

    def flush(self) -> None:
        with writable(self.tensor):
            self.refresh()


@dataclass(frozen=True, eq=False, kw_only=True)
class _RequantizedTile(StagedTensor):
    """A box of an FP8 weight whose values arrive in fp32, and are quantized into the model."""

    form: Form
    box: Box
    qdata: list[Holding]
    scales: list[Holding]

    @property
    def computed(self) -> bool:
        return True

    @property
    def shapes(self) -> list[Shape]:
        return [tuple(map(len, self.box))]

    def read(self) -> list[torch.Tensor]:
        return [torch.empty(self.shapes[0], dtype=torch.float32, device=self.tensor.device)]

    def write(self, buffers: list[torch.Tensor]) -> None:
        _quantize(self.label, self.form, self.box, self.qdata, self.scales, buffers)


def engine_fills(
    catalog: Decoded, local: LocalTensor, copies: list[Copy], bindings: list[Binding | None]
) -> list[_Fill] | None:
    """In place of a fill of a Transformer Engine tensor; None if it must be quantized anew."""
    scaled = local.quantized()
    if not (scaled and scaled.refresh):
        return None
    dtypes = scaled.qdata.dtype, scaled.scales.dtype
    cell_of = partial(_cell_of, catalog, *dtypes, scaled.needs_exponents)
    unchecked, scales = None if scaled.needs_exponents else dtypes[1], list[Copy]()
    for shard, binding in zip(local.shards, bindings, strict=True):
        windows = engine_cells(scaled, shard, scaled.scales.stride())
        if not binding or binding.shift or windows is None:
            return None
        if (found := _scale_copies(catalog, binding.expr, windows, cell_of, unchecked)) is None:
            return None
        scales += found
    return [
        (LocalTensor(local.label, scaled.qdata, []), [Copy(c.stored, c.window) for c in copies]),
        (_EngineScales(local.label, scaled.scales, [], refresh=scaled.refresh), scales),
    ]


def pair_fills(
    catalog: Decoded, pair: Pair, expr: Expr, block_shape: BlockShape
) -> Iterator[_Fill]:
    """Those that quantize anew have staging. Every rank decides alike, matrix by matrix."""
    dtypes = pair.qdata[0].tensor.dtype, pair.scales[0].tensor.dtype
    cell_of = partial(_cell_of, catalog, *dtypes, False)
    held_codes, held_scales = pair.held_codes, pair.held_scales
    for matrix in pair.matrices():
        qdata = _within(held_codes, matrix)
        scales = _within(held_scales, blocks_under(matrix, block_shape))
        every = block_windows(matrix, block_shape, contiguous_strides(pair.grid), 0)
        if _scale_copies(catalog, expr, every, cell_of, dtypes[1]) is None:
            form = Form(block_shape, *dtypes, exponents=dtypes[1] in EXPONENTS)
            yield from _requantizing(catalog, pair, expr, form, qdata, scales)
            continue
        for each in qdata:
            copies = [Copy(*piece) for piece in expr.pieces(each.window)]
            yield LocalTensor(pair.name, each.tensor, []), copies
        for each in scales:
            windows = each.block_windows(block_shape, pair.shape)
            found = _scale_copies(catalog, expr, windows, cell_of, dtypes[1])
            assert found is not None
            yield LocalTensor(pair.scale_name, each.tensor, []), found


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


def _scale_copies(
    catalog: Decoded,
    expr: Expr,
    windows: Iterable[Window],
    cell_of: _CellOf,
    dtype: torch.dtype | None,
) -> list[Copy] | None:
    """Scales that are stored in `dtype` are copied unseen. Others are converted and checked."""
    copies = []
    for window in windows:
        if (pieces := scale_pieces(expr, window, cell_of, alike=False)) is None:
            return None
        for source, part in pieces:
            weight = catalog.quantized(source.name)
            assert weight is not None
            scale = weight.scale
            verbatim = scale.info == (scale.shape, dtype) and all(a.step for a in part.axes)
            piece = Piece(Stored(scale.name, scale.shape), part)
            copies.append(Copy(*piece, weight=None if verbatim else weight.scales_alone()))
    return copies


def _requantizing(
    catalog: Decoded,
    pair: Pair,
    expr: Expr,
    form: Form,
    qdata: list[Holding],
    scales: list[Holding],
) -> Iterator[_Fill]:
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
            yield (
                _RequantizedTile(
                    pair.name, like, [], form=form, box=box, qdata=qdata, scales=scales
                ),
                [Copy(*piece).decoding(catalog) for piece in expr.pieces(window)],
            )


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

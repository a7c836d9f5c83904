"""What a rank can offer of the weights that it holds quantized: their codes, and their values."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from dcp_hf.catalog import FLOATS, Cast, TensorInfo, cast_between, dtype_name
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.pieces import Expr, Stored, Window, contiguous_strides
from dcp_hf.planners.load.fp8 import likeliest_cells
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.regions import RegionCollector
from dcp_hf.quant.alignment import scale_pieces
from dcp_hf.quant.decoding import by_block, scale_values
from dcp_hf.quant.encoding import Form
from dcp_hf.quant.formats import FORMS
from dcp_hf.quant.weights import BLOCK, EXPONENTS, BlockShape, blocks_under, clamped, grid_of
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.fp8_pairs import Holding, Pair, engine_cells
from dcp_hf.tensors.local import LocalTensor, Shard, StagedTensor

_UNLIKE = (
    "These have the names of the source's codes and scales, but not their shapes or dtypes. Give "
    "HFWriter the source that they came from:"
)
# What the coordinator replaces, if it dequantizes a weight that the model has in no other dtype.
_NOMINAL = torch.bfloat16


def offer_pair(collector: RegionCollector, layout: Layout, pair: Pair) -> bool:
    """False if the scales are no grid over the weight."""
    source = collector.options.source
    if (binding := collector.bind(layout, pair.name, pair.qdata[0].shards[0])) is None:
        return True
    first = next(binding.expr.sources())
    stated = [*(likeliest_cells(source, first) if source else ()), *collector.output.cells]
    if (block_shape := pair.block_shape(stated)) is None:
        return False
    collector.plan.paired.extend(
        s.name for s in binding.expr.sources() if collector.declare(s, _NOMINAL)
    )
    for local in _dequantizing(pair, block_shape):
        collector.add_shard(local, local.shards[0], binding, _NOMINAL)
    held = Form(
        block_shape, pair.qdata[0].tensor.dtype, pair.scales[0].tensor.dtype, exponents=True
    )
    qdata = [(local, local.shards[0]) for local in pair.qdata]
    scales = [
        (LocalTensor(pair.scale_name, each.tensor, []), each.block_windows(block_shape, pair.shape))
        for each in pair.held_scales
    ]
    _offer_codes(collector, pair.name, binding, held, qdata, scales)
    return True


def offer_engine(
    collector: RegionCollector, local: LocalTensor, shard: Shard, binding: Binding
) -> None:
    """Nothing, unless the target is Transformer Engine's and has codes to offer."""
    if not (scaled := local.quantized()):
        return
    grid = scaled.scales
    # A tensor's one scale is an expanded view, which stands for each block's.
    staged = (StagedTensor if 0 in grid.stride() else LocalTensor)(local.label, grid, [])
    held = Form(BLOCK, scaled.qdata.dtype, grid.dtype, scaled.makes_exponents)
    qdata = [(LocalTensor(local.label, scaled.qdata, []), shard)]
    scales = [(staged, engine_cells(scaled, shard, staged.strides) or [])]
    _offer_codes(collector, str(shard.name), binding, held, qdata, scales)


def offer_stored(
    collector: RegionCollector, local: LocalTensor, shard: Shard, name: str, weight: str | None
) -> None:
    """One of the source's own tensors, which is part of `weight` unless it is an extra."""
    source, local_plan = collector.options.source, collector.plan
    assert source is not None
    if weight:
        if not collector.declare(Stored(weight, source.info(weight).shape), _NOMINAL):
            return
        local_plan.paired.append(weight)
        local_plan.coded[weight] = None
    (shape, dtype), held = source.stored.info(name), local.tensor.dtype
    if shard.shape != shape or (held != dtype and not {held, dtype} <= set(FLOATS)):
        found = f"{dtype_name(held)} of {shard.shape}, not {dtype_name(dtype)} of {shape}"
        collector.problems.add(_UNLIKE, f"{shard.name} is {found}")
        return
    local_plan.stored[name] = TensorInfo(shape, held)
    for window in shard.windows:
        copy = Copy(Stored(name, shape), window.flat(shape), slot=shard.slot)
        collector.add_region(name, str(shard.name), local, copy, kind="stored")


def _offer_codes(
    collector: RegionCollector,
    origin: str,
    binding: Binding,
    held: Form,
    qdata: list[tuple[LocalTensor, Shard]],
    scales: Sequence[tuple[LocalTensor, Iterable[Window]]],
) -> None:
    """The coordinator takes these offers if all ranks' together make up both tensors."""
    expr, forms = binding.expr, {}
    for stored in expr.sources():
        declared = stored.name in collector.plan.tensors
        if declared and (form := _outgoing(collector.options, stored, held)):
            forms[stored.name] = collector.plan.coded[stored.name] = form
    if binding.shift:
        return
    for local, shard in qdata:
        for source, window in (piece for each in shard.windows for piece in expr.pieces(each)):
            if source and source.name in forms:
                copy = Copy(source, window.flat(source.shape))
                collector.add_region(source.name, origin, local, copy, kind="qdata")
    for local, windows in scales:
        for source, flat in _scale_windows(expr, windows, forms):
            copy = Copy(source, flat, scales=forms[source.name])
            collector.add_region(source.name, origin, local, copy, kind="scale")


def _outgoing(options: SaveOptions, stored: Stored, held: Form) -> Form | None:
    """The form in which codes of the form `held` would be saved; None if they are not kept.

    `held.exponents` says that the scales may be powers of two, which is checked on the way out.
    """
    if options.quantize is None and options.dtype:
        return None
    wanted = FORMS.get(options.quantize or "")
    weight = None if wanted or not options.source else options.source.quantized(stored.name)
    wanted = Form.of(weight) if weight else wanted
    if (
        not wanted
        or wanted.qdata != held.qdata
        or clamped(wanted.block_shape, stored.shape) != clamped(held.block_shape, stored.shape)
        or (wanted.exponents and not held.exponents)
    ):
        return None if options.quantize else held._replace(exponents=held.scale in EXPONENTS)
    widened = held.scale in EXPONENTS or cast_between(held.scale, wanted.scale) is Cast.EXACT
    keeps = wanted.exponents or (widened and (options.quantize or held.scale in EXPONENTS))
    return wanted if keeps else wanted._replace(scale=held.scale)


def _scale_windows(
    expr: Expr, windows: Iterable[Window], forms: dict[str, Form]
) -> list[tuple[Stored, Window]]:
    """Flat windows onto each stored weight's scales; none unless every cell lines up."""
    found: list[tuple[Stored, Window]] = []
    for window in windows:
        pieces = scale_pieces(
            expr, window, lambda s: (f := forms.get(s.name)) and f.block_shape, alike=True
        )
        if pieces is None:
            return []
        found += ((s, part.flat(grid_of(s.shape, forms[s.name].block_shape))) for s, part in pieces)
    return found


def _dequantizing(pair: Pair, block_shape: BlockShape) -> list[LocalTensor]:
    """The pair's values, matrix by matrix, where this rank has both the codes and their scales."""
    local_tensors, held_codes, held_scales = list[LocalTensor](), pair.held_codes, pair.held_scales
    for qdata in (
        c for matrix in pair.matrices() for each in held_codes for c in each.within(matrix)
    ):
        cells = blocks_under(qdata.box, block_shape)
        parts = (part for scales in held_scales for part in scales.within(cells))
        if scales := next((part for part in parts if part.box == cells), None):
            shape = tuple(qdata.tensor.shape)
            windows = Window.box(qdata.window.start, shape, contiguous_strides(shape))
            shard = Shard(pair.name, pair.shape, windows)
            local_tensors.append(
                _DequantizedPair(
                    pair.name,
                    qdata.tensor,
                    [shard],
                    qdata=qdata,
                    scales=scales,
                    block_shape=block_shape,
                )
            )
    return local_tensors


@dataclass(frozen=True, eq=False, kw_only=True)
class _DequantizedPair(StagedTensor):
    """A box of FP8 data with its scales, which is read as values."""

    qdata: Holding
    scales: Holding
    block_shape: BlockShape

    @property
    def computed(self) -> bool:
        return True

    def read(self) -> list[torch.Tensor]:
        return _values(self.qdata, self.scales, self.block_shape)


def _values(qdata: Holding, scales: Holding, block_shape: BlockShape) -> list[torch.Tensor]:
    values = qdata.tensor.to(torch.float32, memory_format=torch.contiguous_format)
    grid = scale_values(scales.tensor.flatten(0, -2))
    by_block(torch.Tensor.mul_, values.flatten(0, -2), qdata.box[-2:], grid, block_shape)
    return [values]

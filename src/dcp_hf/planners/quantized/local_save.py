"""This module adds the quantized tensors that a rank holds to its local save plan.

For an FP8 weight the rank offers both its values and, where the blocks line up with those that
would be stored, its data and scales. The coordinator takes the latter if all ranks together cover
them, and otherwise falls back on the values.
"""

from collections.abc import Iterable, Mapping

import torch

from dcp_hf.catalog import FLOATS, Cast, TensorInfo, cast_between, dtype_name
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.pieces import Expr, Stored, Window
from dcp_hf.planners.quantized.as_stored import StoredTensor, find_as_stored
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.regions import RegionCollector
from dcp_hf.quant.alignment import scale_pieces
from dcp_hf.quant.encoding import QuantFormat
from dcp_hf.quant.formats import FORMATS
from dcp_hf.quant.weights import EXPONENTS, BlockShape, clamp_block_shape, grid_of
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.fp8 import FP8Tensor, Section
from dcp_hf.tensors.fp8_pairs import FP8Pair, find_pairs
from dcp_hf.tensors.local import LocalTensor, Shard

_UNLIKE_SOURCE = (
    "These have the names of the source's quantized data and scales, but not their shapes or "
    "dtypes. Give HFWriter the source that they came from:"
)
# A weight that is held as separate data and scales has no dtype of its own, and is declared with
# this one. The coordinator replaces it if the weight is to be dequantized.
_PLACEHOLDER_DTYPE = torch.bfloat16


def add_quantized(
    collector: RegionCollector, layout: Layout, local_tensors: list[LocalTensor]
) -> list[LocalTensor]:
    """Adds the regions of those local tensors that are quantized, and returns the others."""
    options, paired = collector.options, set[LocalTensor]()
    if not options.quantized_as_plain:
        for pair in find_pairs(local_tensors, collector.output.names):
            if _add_pair(collector, layout, pair):
                paired.update(pair.qdata, pair.scales)
    unpaired = [local for local in local_tensors if local not in paired]
    source, problems, remaining = options.source, collector.problems, []
    as_stored = find_as_stored(source, layout, unpaired, (), problems) if source else {}
    for local in unpaired:
        if len(local.shards) == 1 and (stored := as_stored.get(str(local.shards[0].name))):
            _add_as_stored(collector, local, local.shards[0], stored)
        elif fp8 := local.quantized():
            for shard in local.shards:
                if shard.name and (binding := collector.bind(layout, shard.name, shard)):
                    collector.add_shard(local, shard, binding, local.tensor.dtype)
                    _add_fp8(collector, shard.name, binding, fp8, fp8.sections(shard) or [])
        else:
            remaining.append(local)
    return remaining


def _add_pair(collector: RegionCollector, layout: Layout, pair: FP8Pair) -> bool:
    """Adds a pair's values, data and scales. Returns False if the scales are not a grid over it."""
    if (binding := collector.bind(layout, pair.name, pair.qdata[0].shards[0])) is None:
        return True
    source, first = collector.options.source, next(binding.expr.sources())
    stated = [*(source.block_shapes(first.name) if source else ()), *collector.output.block_shapes]
    if (fp8 := pair.quantized(stated)) is None:
        return False
    for stored in binding.expr.sources():
        if collector.declare(stored, _PLACEHOLDER_DTYPE):
            collector.plan.paired.append(stored.name)
    for matrix in pair.matrices():
        for values in fp8.dequantized(matrix):
            collector.add_shard(values, values.shards[0], binding, _PLACEHOLDER_DTYPE)
    _add_fp8(collector, pair.name, binding, fp8, [Section.in_place(tuple(map(range, pair.shape)))])
    return True


def _add_as_stored(
    collector: RegionCollector, local: LocalTensor, shard: Shard, stored: StoredTensor
) -> None:
    """Adds a shard of one of the source's own quantized tensors."""
    source, plan, (name, weight) = collector.options.source, collector.plan, stored
    assert source is not None
    if weight:
        if not collector.declare(Stored(weight, source.info(weight).shape), _PLACEHOLDER_DTYPE):
            return
        plan.paired.append(weight)
        plan.quantized[weight] = None
    (shape, stored_dtype), dtype = source.stored.info(name), local.tensor.dtype
    if shard.shape != shape or (dtype != stored_dtype and not {dtype, stored_dtype} <= set(FLOATS)):
        actual = f"{dtype_name(dtype)} of {shard.shape}"
        expected = f"{dtype_name(stored_dtype)} of {shape}"
        collector.problems.add(_UNLIKE_SOURCE, f"{shard.name} is {actual}, not {expected}")
        return
    plan.stored[name] = TensorInfo(shape, dtype)
    for window in shard.windows:
        copy = Copy(Stored(name, shape), window.flat(shape), slot=shard.slot)
        collector.add_region(name, str(shard.name), local, copy, kind="stored")


def _add_fp8(
    collector: RegionCollector,
    origin: str,
    binding: Binding,
    fp8: FP8Tensor,
    sections: list[Section],
) -> None:
    """Adds the data and the scales in these sections of the model's tensor `origin`."""
    expr, plan, formats = binding.expr, collector.plan, {}
    for stored in expr.sources():
        if stored.name in plan.tensors and (format := _kept_format(collector.options, stored, fp8)):
            formats[stored.name] = plan.quantized[stored.name] = format
    if binding.shift:
        return
    for section in sections:
        for local, window in fp8.qdata_windows(section):
            for source, part in expr.pieces(window):
                if source and source.name in formats:
                    copy = Copy(source, part.flat(source.shape))
                    collector.add_region(source.name, origin, local, copy, kind="qdata")
        for local, windows in fp8.scale_windows(section):
            for source, flat in _scale_windows(expr, windows, formats):
                copy = Copy(source, flat, scales=formats[source.name])
                collector.add_region(source.name, origin, local, copy, kind="scale")


def _kept_format(options: SaveOptions, stored: Stored, fp8: FP8Tensor) -> QuantFormat | None:
    """Returns the format in which the data of `fp8` would be saved, or None if it is not kept.

    If that format wants powers of two for scales, they are checked as they are written.
    """
    if options.quantize is None and options.dtype:
        return None
    held, wanted = fp8.format, FORMATS.get(options.quantize or "")
    if not wanted and options.source and (weight := options.source.quantized(stored.name)):
        wanted = QuantFormat.of(weight)
    if (
        not wanted
        or wanted.qdata_dtype != held.qdata_dtype
        or clamp_block_shape(wanted.block_shape, stored.shape)
        != clamp_block_shape(held.block_shape, stored.shape)
        or (wanted.power_of_two and not fp8.may_be_power_of_two)
    ):
        return None if options.quantize else held
    # Scales keep the model's dtype, unless they must change and can do so without rounding.
    exact = cast_between(held.scale_dtype, wanted.scale_dtype) is Cast.EXACT
    converts = wanted.power_of_two or held.scale_dtype in EXPONENTS or (exact and options.quantize)
    return wanted if converts else wanted._replace(scale_dtype=held.scale_dtype)


def _scale_windows(
    expr: Expr, windows: Iterable[Window], formats: Mapping[str, QuantFormat]
) -> list[tuple[Stored, Window]]:
    """Maps block windows to flat windows onto stored scales. Returns none unless all line up."""

    def block_shape_of(stored: Stored) -> BlockShape | None:
        return formats[stored.name].block_shape if stored.name in formats else None

    flat_windows = []
    for window in windows:
        if (pieces := scale_pieces(expr, window, block_shape_of, one_to_one=True)) is None:
            return []
        for source, part in pieces:
            grid = grid_of(source.shape, formats[source.name].block_shape)
            flat_windows.append((source, part.flat(grid)))
    return flat_windows

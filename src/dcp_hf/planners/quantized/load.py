"""This module plans the copies that fill a model's quantized tensors in a load."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import partial

import torch

from dcp_hf.catalog import Cast, cast_between
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.pieces import Expr, Shape, Stored, Window, covers_once
from dcp_hf.planners.load.binder import UNCOVERED, Binder
from dcp_hf.planners.quantized.as_stored import StoredTensor, find_as_stored
from dcp_hf.quant.alignment import scale_pieces
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.weights import WHOLE, grid_of
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.fp8 import FP8Tensor, Section
from dcp_hf.tensors.fp8_pairs import FP8Pair, find_pairs
from dcp_hf.tensors.local import LocalTensor

_UNFILLABLE = (
    "These FP8 weights and their scales cannot be filled together. The scales must be a grid of "
    "blocks over the weight, and the checkpoint must have all of the weight or none:"
)

# A local tensor, with the copies that fill it.
_Fill = tuple[LocalTensor, list[Copy]]


class QuantizedLoad:
    """A `QuantizedLoad` plans the values of one model that are quantized data or scales.

    It works in two passes, like the rest of a load. The constructor binds names, and leaves the
    other tensors in `remaining`. `finish` needs the headers, which by then can be fetched together.
    """

    def __init__(
        self,
        catalog: DequantizedCatalog,
        binder: Binder,
        layout: Layout,
        local_tensors: list[LocalTensor],
    ) -> None:
        self._catalog, self._binder, self._layout = catalog, binder, layout
        self._as_stored: list[_Fill] = []
        self._pairs: list[tuple[FP8Pair, Expr, list[Stored]]] = []
        self.remaining = self._bind(local_tensors)

    @property
    def sources(self) -> list[Stored]:
        """The stored weights whose headers `finish` will ask for."""
        return [source for *_, sources in self._pairs for source in sources]

    def finish(self) -> None:
        """Checks the stored tensors against their headers, and adds the copies to the plan."""
        for local, copies in self._as_stored:
            sources = [copy.stored for copy in copies if copy.stored]
            if self._binder.check(self._catalog.stored, sources, local.tensor.dtype):
                self._binder.fill(local, copies)
        for pair, expr, sources in self._pairs:
            if self._binder.check(self._catalog, sources, torch.float32):
                self._fill_pair(pair, expr, sources)

    def _bind(self, local_tensors: list[LocalTensor]) -> list[LocalTensor]:
        """Binds the tensors that are quantized data or scales, and returns the others."""
        binder, layout = self._binder, self._layout
        pairs = find_pairs(local_tensors, self._catalog.names)
        names = {pair.name for pair in pairs}
        as_stored = find_as_stored(self._catalog, layout, local_tensors, names, binder.problems)
        by_memory: defaultdict[Hashable, dict[LocalTensor, FP8Pair]] = defaultdict(dict)
        for pair in pairs:
            by_memory[pair.qdata[0].identity][pair.qdata[0]] = pair
        bound = set[LocalTensor]()
        for tied in by_memory.values():
            if len(tied) > 1 or next(iter(tied.values())).name not in as_stored:
                bound.update(t for pair in tied.values() for t in (*pair.qdata, *pair.scales))
                self._bind_pair(tied[binder.choose(layout, list(tied))])
        filled_from: dict[Hashable, str] = {}
        for local in local_tensors if as_stored else ():
            if local not in bound and (stored := as_stored.get(str(local.shards[0].name))):
                bound.add(local)
                self._bind_as_stored(local, stored)
                if filled_from.setdefault(local.identity, stored.name) != stored.name:
                    binder.problems.add(UNCOVERED, local.label)
        return [local for local in local_tensors if local not in bound]

    def _bind_as_stored(self, local: LocalTensor, stored: StoredTensor) -> None:
        source = Stored(stored.name, self._catalog.stored.info(stored.name).shape)
        shard = local.shards[0]
        self._binder.plan.parts[-1].used.update(filter(None, [stored.weight]))
        if source.shape != shard.shape:
            self._binder.misshapen(shard, source.shape, stored.name)
            return
        copies = [Copy(*piece) for window in shard.windows for piece in source.pieces(window)]
        self._check_covered(local)
        self._as_stored.append((local, copies))

    def _bind_pair(self, pair: FP8Pair) -> None:
        if (binding := self._binder.bind(self._layout, pair.qdata[0].shards[0])) is None:
            return
        if binding.shift or not self._binder.whole([binding]):
            self._binder.problems.add(_UNFILLABLE, pair.name)
            return
        for local in (*pair.qdata, *pair.scales):
            self._check_covered(local)
        ones = (1,) * len(pair.shape)
        pieces = (
            piece
            for box in pair.matrices()
            for window in Window.box([span.start for span in box], list(map(len, box)), ones)
            for piece in binding.expr.pieces(window)
        )
        if sources := list(dict.fromkeys(source for source, _ in pieces if source)):
            self._pairs.append((pair, binding.expr, sources))

    def _check_covered(self, local: LocalTensor) -> None:
        """Checks that the one shard of a local tensor covers each of its elements exactly once."""
        if not covers_once((window.local for window in local.shards[0].windows), local.slots[0]):
            self._binder.problems.add(UNCOVERED, local.label)

    def _fill_pair(self, pair: FP8Pair, expr: Expr, sources: list[Stored]) -> None:
        """Copies each matrix bit for bit if it can, and else has its values quantized again."""
        catalog, binder = self._catalog, self._binder
        if (fp8 := pair.quantized(catalog.block_shapes(sources[0].name))) is None:
            binder.problems.add(
                _UNFILLABLE, f"{pair.name} of {pair.shape}, with {pair.grid} scales"
            )
            return
        for matrix in pair.matrices():
            if _copy_fp8(catalog, binder, fp8, [(Section.in_place(matrix), expr)]):
                continue
            for tile in fp8.quantizing_tiles(matrix):
                pieces = (p for window in tile.shards[0].windows for p in expr.pieces(window))
                copies = [Copy(*piece).decoding(catalog) for piece in pieces]
                binder.fill(tile, copies)
                binder.plan.inexact.update(copy.stored.name for copy in copies if copy.stored)


def copy_quantized(
    catalog: DequantizedCatalog, binder: Binder, local: LocalTensor, bindings: list[Binding | None]
) -> bool:
    """Plans a bit-for-bit copy into the FP8 data and scales behind a local tensor.

    Returns False, and plans nothing, if that is not possible. The tensor must then be given values.
    """
    if (fp8 := local.quantized()) is None or fp8.read_only or not binder.whole(bindings):
        return False
    parts: list[tuple[Section, Expr]] = []
    for shard, binding in zip(local.shards, bindings, strict=True):
        if not binding or binding.shift or (sections := fp8.sections(shard)) is None:
            return False
        parts += ((section, binding.expr) for section in sections)
    return _copy_fp8(catalog, binder, fp8, parts)


def _copy_fp8(
    catalog: DequantizedCatalog, binder: Binder, fp8: FP8Tensor, parts: list[tuple[Section, Expr]]
) -> bool:
    """Plans bit-for-bit copies into these sections if all their blocks line up, and says whether.

    Blocks that only other ranks hold count too, so that all ranks decide alike.
    """
    scales: list[_Fill] = []
    for section, expr in parts:
        if _scale_copies(catalog, fp8, expr, fp8.other_blocks(section)) is None:
            return False
        for local, windows in fp8.scale_windows(section):
            if (copies := _scale_copies(catalog, fp8, expr, windows)) is None:
                return False
            scales.append((local, copies))
    for section, expr in parts:
        for local, window in fp8.qdata_windows(section):
            binder.fill(local, (Copy(*piece) for piece in expr.pieces(window)))
    for local, copies in scales:
        binder.fill(local, copies)
    return True


def _scale_copies(
    catalog: DequantizedCatalog, fp8: FP8Tensor, expr: Expr, windows: Iterable[Window]
) -> list[Copy] | None:
    """Returns the copies that fill the scales of block windows, or None if blocks do not line up.

    Scales that are stored in the model's dtype are copied as bytes. Others are decoded, which also
    checks them. So are all scales for a device that can use only powers of two.
    """
    block_shape_of = partial(_copyable_block_shape, catalog, fp8)
    unchecked_dtype = None if fp8.needs_power_of_two else fp8.format.scale_dtype
    copies = []
    for window in windows:
        if (pieces := scale_pieces(expr, window, block_shape_of, one_to_one=False)) is None:
            return None
        for source, part in pieces:
            weight = catalog.quantized(source.name)
            assert weight is not None
            scale = weight.scale
            # A step of 0 repeats one stored scale for several of the model's blocks.
            raw = scale.info == (scale.shape, unchecked_dtype) and all(a.step for a in part.axes)
            decoded = None if raw else weight.scales_alone()
            copies.append(Copy(Stored(scale.name, scale.shape), part, weight=decoded))
    return copies


def _copyable_block_shape(
    catalog: DequantizedCatalog, fp8: FP8Tensor, source: Stored
) -> Shape | None:
    """Returns a stored weight's block shape, or None if `fp8` cannot hold its data and scales."""
    weight = catalog.quantized(source.name)
    if not (weight and weight.is_fp8_pair and weight.qdata.info.dtype == fp8.format.qdata_dtype):
        return None
    if weight.power_of_two:
        fits = fp8.format.scale_dtype != torch.float16
    else:
        exact = cast_between(weight.scale.info.dtype, fp8.format.scale_dtype) is Cast.EXACT
        fits = exact and not fp8.needs_power_of_two
    if not fits:
        return None
    one_for_the_stack = weight.scale.shape != grid_of(weight.shape, weight.scale.block_shape)
    return (WHOLE,) * len(weight.shape) if one_for_the_stack else weight.scale.block_shape

"""This module plans one rank's load: it turns local tensors into copies, and proves coverage."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain

from dcp_hf.errors import Error
from dcp_hf.layouts.layout import Binding, Layout, PlainLayout
from dcp_hf.layouts.transformers.layout import TransformersLayout
from dcp_hf.pieces import Stored, View, Window, covers_once
from dcp_hf.planners.load.binder import UNCOVERED, UNREADABLE, Binder
from dcp_hf.planners.load.plan import LocalLoad, ModelPart
from dcp_hf.planners.quantized.load import QuantizedLoad, copy_quantized
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.schemes import weight_of
from dcp_hf.quant.weights import FP8
from dcp_hf.state_dict.detect import Group
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensor, assign
from dcp_hf.tensors.megatron.loaded_rows import record_loaded_rows
from dcp_hf.tensors.megatron.masters import update_masters

# This is a piece, with the slot and the shift that its copy will have.
_LocalPiece = tuple[Stored | None, Window, int, float]


def plan_load(
    catalog: DequantizedCatalog,
    groups: Iterable[Group],
    allow_missing: Sequence[str] = (),
    *,
    pad_vocabulary: bool = False,
) -> LocalLoad:
    """Returns the plan that fills each local element exactly once, or raises with every offender.

    A Megatron model may always have more vocabulary rows than the checkpoint, since it pads by
    design. `pad_vocabulary` allows that for any other model too.
    """
    binder = Binder(catalog, allow_missing, pad_vocabulary)
    planning = _Planning(catalog, binder)
    groups = list(groups)
    catalog.prefetch_headers(name for group in groups for name in _headers_to_prefetch(group))
    for group in groups:
        planning.add(group)
    planning.check_sources()
    binder.problems.raise_any()
    local_tensors = [local for group in groups for local in group.local_tensors]
    binder.tensors.after_load += (update for group in groups for update in group.after_load)
    binder.tensors.after_load.append(partial(update_masters, local_tensors))
    return LocalLoad(binder.plan, binder.tensors)


def _headers_to_prefetch(group: Group) -> Iterator[str]:
    """Yields the stored tensors whose shapes binding will ask for.

    Of names that differ only in their digits, as a layer's experts do, it yields only one.
    """
    layout = group.layout
    names = {shard.name for t in group.local_tensors for shard in t.shards if shard.name}
    for name in names | set(map(weight_of, names)):
        sources = layout.sources(name) if isinstance(layout, TransformersLayout) else [name]
        yield from {re.sub("[0-9]+", "", each): each for each in reversed(sources)}.values()


class _Planning:
    """`_Planning` plans in two passes, so that all headers that it needs are fetched together."""

    def __init__(self, catalog: DequantizedCatalog, binder: Binder) -> None:
        self._catalog, self._binder = catalog, binder
        self._quantized: list[QuantizedLoad] = []
        # The pieces that have yet to be checked against the headers.
        self._fills: list[tuple[LocalTensor, list[_LocalPiece], list[Binding | None]]] = []
        # Most layers and experts have the same windows as the one before, and so the same proof.
        self._covers_once = cache(_covers_once)

    def add(self, group: Group) -> None:
        """Binds the tensors of one model, and works out their pieces."""
        layout, catalog = group.layout, self._catalog
        if type(layout) is not PlainLayout:
            catalog.check_decodable(
                'For its tensors as they are stored, pass HFLoadPlanner(layout="plain").'
            )
        names = {shard.name for t in group.local_tensors for shard in t.shards if shard.name}
        self._binder.plan.parts.append(ModelPart(layout, names, set()))
        self._binder.outer = group.outer
        for name in group.others:
            self._binder.lacks(name, "not a tensor")
        local_tensors = group.local_tensors
        if (
            catalog.quantized_weights
            or catalog.extras
            or any(t.tensor.dtype in FP8 for t in local_tensors)
        ):
            self._quantized.append(QuantizedLoad(catalog, self._binder, layout, local_tensors))
            local_tensors = self._quantized[-1].remaining
        aliases: defaultdict[Hashable, list[LocalTensor]] = defaultdict(list)
        for local in local_tensors:
            # The empty shards of a flat bucket all have one address.
            aliases[local.identity if local.tensor.numel() else local].append(local)
        for tied in aliases.values():
            try:
                local = self._binder.choose(layout, tied)
                if group.kept.isdisjoint(tied):
                    self._fill(layout, local)
                else:
                    self._binder.pass_over(layout, local)
            except Error as error:
                self._binder.problems.add(UNREADABLE, str(error))
        self._binder.check_prefix(layout)
        for name, first, second in layout.ties(names):
            holder = next(t for t in group.local_tensors if any(s.name == name for s in t.shards))
            self._binder.tie(first, second, holder)

    def check_sources(self) -> None:
        """Checks the pieces against the headers, and adds copies of those that pass to the plan."""
        catalog, plan = self._catalog, self._binder.plan
        decodes = bool(catalog.quantized_weights)
        plain = (source for _, pieces, _ in self._fills for source, _, _, _ in pieces if source)
        paired = (source for quantized in self._quantized for source in quantized.sources)
        catalog.prefetch_headers(source.name for source in chain(plain, paired))
        for local, pieces, bindings in self._fills:
            sources, computed = [piece[0] for piece in pieces if piece[0]], local.computed
            if not self._binder.check(catalog, sources, local.dtype):
                continue
            if computed and copy_quantized(catalog, self._binder, local, bindings):
                continue
            number = self._binder.tensors.add(local)
            for source, window, slot, shift in pieces:
                weight = catalog.quantized(source.name) if decodes and source else None
                plan.copies.append(Copy(source, window, number, slot, shift, weight))
                if source and (computed or weight or shift):
                    plan.inexact.add(source.name)
        for quantized in self._quantized:
            quantized.finish()

    def _fill(self, layout: Layout, local: LocalTensor) -> None:
        """Pushes a local tensor's windows through its bindings, and checks that they cover it."""
        pieces: list[_LocalPiece] = []
        slots, stored, bindings = local.slots, self._catalog.names, []
        covered: list[list[Window]] = [[] for _ in slots]
        for shard in local.shards:
            bindings.append(binding := self._binder.bind(layout, shard))
            slot = shard.slot
            if binding is None:
                covered[slot] += shard.windows
                continue
            if binding.padded and local.parameter is not None:
                rows = next(binding.expr.sources()).shape[0]
                self._binder.tensors.after_load.append(
                    partial(record_loaded_rows, local.parameter, rows)
                )
            for window in shard.windows:
                for source, part in binding.expr.pieces(window):
                    covered[slot].append(part)
                    if source is None:
                        pieces.append((None, part, slot, 0.0))
                    elif source.name in stored:
                        pieces.append((source, part, slot, binding.shift))
        if not all(map(self._covers_once, map(tuple, covered), slots)):
            self._binder.problems.add(UNCOVERED, local.label)
        value = self._binder.rebuilt.get(str(local.shards[0].name)) if local.shards else None
        if value is not None and not local.unallocated:
            self._binder.tensors.after_load.append(partial(assign, local, value))
        if pieces:
            self._fills.append((local, pieces, bindings))


def _covers_once(windows: tuple[Window, ...], slot: View) -> bool:
    return covers_once((window.local for window in windows), slot)

"""This module plans one rank's load: it turns local tensors into copies, and proves coverage."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial

from dcp_hf.errors import Error
from dcp_hf.layouts.layout import Binding, Layout, PlainLayout
from dcp_hf.layouts.transformers.layout import TransformersLayout
from dcp_hf.pieces import View, covers_once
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
        # The copies that have yet to be checked against the headers.
        self._fills: list[tuple[LocalTensor, list[Copy], list[Binding | None]]] = []

    def add(self, group: Group) -> None:
        """Binds the tensors of one model, and works out their copies."""
        layout, catalog = group.layout, self._catalog
        if type(layout) is not PlainLayout:
            catalog.check_decodable(
                'For its tensors as they are stored, pass HFLoadPlanner(layout="plain").'
            )
        names = {shard.name for t in group.local_tensors for shard in t.shards if shard.name}
        self._binder.plan.parts.append(ModelPart(layout, names, set()))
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
            aliases[local.identity].append(local)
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
        """Checks the copies against the headers, and adds those that pass to the plan."""
        catalog, plan = self._catalog, self._binder.plan
        sources = [c.stored for _, copies, _ in self._fills for c in copies if c.stored]
        sources += (source for quantized in self._quantized for source in quantized.sources)
        catalog.prefetch_headers(source.name for source in sources)
        for local, copies, bindings in self._fills:
            sources, computed = [copy.stored for copy in copies if copy.stored], local.computed
            if not self._binder.check(catalog, sources, local.dtype):
                continue
            if computed and copy_quantized(catalog, self._binder, local, bindings):
                continue
            if catalog.quantized_weights:
                copies = [copy.decoding(catalog) for copy in copies]
            self._binder.fill(local, copies)
            rounded = (c.stored for c in copies if computed or c.weight or c.shift)
            plan.inexact.update(stored.name for stored in rounded if stored)
        for quantized in self._quantized:
            quantized.finish()

    def _fill(self, layout: Layout, local: LocalTensor) -> None:
        """Pushes a local tensor's windows through its bindings, and checks that they cover it."""
        copies: list[Copy] = []
        covered: list[list[View]] = [[] for _ in local.slots]
        bindings = [self._binder.bind(layout, shard) for shard in local.shards]
        for shard, binding in zip(local.shards, bindings, strict=True):
            if binding is None:
                covered[shard.slot] += (window.local for window in shard.windows)
                continue
            if binding.padded and local.parameter is not None:
                rows = next(binding.expr.sources()).shape[0]
                self._binder.tensors.after_load.append(
                    partial(record_loaded_rows, local.parameter, rows)
                )
            for window in shard.windows:
                for piece in binding.expr.pieces(window):
                    covered[shard.slot].append(piece.window.local)
                    if piece.source is None:
                        copies.append(Copy(*piece, slot=shard.slot))
                    elif piece.source.name in self._catalog.names:
                        copies.append(Copy(*piece, slot=shard.slot, shift=binding.shift))
        if not all(map(covers_once, covered, local.slots)):
            self._binder.problems.add(UNCOVERED, local.label)
        value = self._binder.rebuilt.get(str(local.shards[0].name)) if local.shards else None
        if value is not None and not local.unallocated:
            self._binder.tensors.after_load.append(partial(assign, local, value))
        if copies:
            self._fills.append((local, copies, bindings))

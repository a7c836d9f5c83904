"""The part of a load that fills codes and scales, and not values."""

from collections import defaultdict
from collections.abc import Hashable

import torch

from dcp_hf.layouts.layout import Layout
from dcp_hf.pieces import Expr, Stored, Window, tiles
from dcp_hf.planners.as_stored import as_stored
from dcp_hf.planners.load.binder import UNCOVERED, Binder
from dcp_hf.planners.load.fp8 import likeliest_cells, pair_fills
from dcp_hf.quant.decoded import Decoded
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.fp8_pairs import Pair, pairs_in
from dcp_hf.tensors.local import LocalTensor

_UNEVEN = (
    "These FP8 weights and their scales cannot be filled together. The scales must be a grid of "
    "blocks over the weight, and the checkpoint must have all of the weight or none:"
)


class CodedFills:
    """Headers are left unread until it is known which ones the whole load needs."""

    def __init__(self, catalog: Decoded, binder: Binder) -> None:
        self._catalog, self._binder = catalog, binder
        self._verbatim: list[tuple[LocalTensor, list[Copy]]] = []
        self._pairs: list[tuple[Pair, Expr, list[Stored]]] = []

    @property
    def sources(self) -> list[Stored]:
        return [source for *_, each in self._pairs for source in each]

    def take(self, layout: Layout, local_tensors: list[LocalTensor]) -> list[LocalTensor]:
        """Deals with those that are codes or scales, and returns the others."""
        tied: defaultdict[Hashable, dict[LocalTensor, Pair]] = defaultdict(dict)
        for pair in pairs_in(local_tensors, self._catalog.names):
            tied[pair.qdata[0].identity][pair.qdata[0]] = pair
        pairs = [pair for each in tied.values() for pair in each.values()]
        stored = as_stored(
            self._catalog, layout, local_tensors, {p.name for p in pairs}, self._binder.problems
        )
        taken = set[LocalTensor]()
        for each in tied.values():
            if len(each) > 1 or next(iter(each.values())).name not in stored:
                taken.update(t for pair in each.values() for t in (*pair.qdata, *pair.scales))
                self._add_pair(layout, each[self._binder.choose(layout, list(each))])
        filled: dict[Hashable, str] = {}
        for local in local_tensors if stored else ():
            if local not in taken and (found := stored.get(str(local.shards[0].name))):
                taken.add(local)
                self._add_verbatim(local, *found)
                if filled.setdefault(local.identity, found[0]) != found[0]:
                    self._binder.problems.add(UNCOVERED, local.label)
        return [local for local in local_tensors if local not in taken]

    def finish(self) -> None:
        for local, copies in self._verbatim:
            sources = [copy.stored for copy in copies if copy.stored]
            if self._binder.check(self._catalog.stored, sources, local.tensor.dtype):
                self._binder.fill(local, copies)
        for pair, expr, sources in self._pairs:
            if self._binder.check(self._catalog, sources, torch.float32):
                self._fill_pair(pair, expr, sources)

    def _add_verbatim(self, local: LocalTensor, name: str, weight: str | None) -> None:
        stored, shard = Stored(name, self._catalog.stored.info(name).shape), local.shards[0]
        self._binder.plan.parts[-1].used.update(filter(None, [weight]))
        if stored.shape != shard.shape:
            self._binder.misshapen(shard, stored.shape, name)
            return
        copies = [Copy(*piece) for window in shard.windows for piece in stored.pieces(window)]
        self._cover(local)
        self._verbatim.append((local, copies))

    def _cover(self, local: LocalTensor) -> None:
        """For a target of one shard."""
        if not tiles((window.local for window in local.shards[0].windows), local.slots[0]):
            self._binder.problems.add(UNCOVERED, local.label)

    def _add_pair(self, layout: Layout, pair: Pair) -> None:
        if (binding := self._binder.bind(layout, pair.qdata[0].shards[0])) is None:
            return
        if binding.shift or not self._binder.whole([binding]):
            self._binder.problems.add(_UNEVEN, pair.name)
            return
        for local in (*pair.qdata, *pair.scales):
            self._cover(local)
        ones = (1,) * len(pair.shape)
        boxes = (([s.start for s in box], list(map(len, box))) for box in pair.matrices())
        pieces = (
            p for box in boxes for w in Window.box(*box, ones) for p in binding.expr.pieces(w)
        )
        if sources := list(dict.fromkeys(source for source, _ in pieces if source)):
            self._pairs.append((pair, binding.expr, sources))

    def _fill_pair(self, pair: Pair, expr: Expr, sources: list[Stored]) -> None:
        if (block_shape := pair.block_shape(likeliest_cells(self._catalog, sources[0]))) is None:
            self._binder.problems.add(
                _UNEVEN, f"{pair.name} of {pair.shape}, with {pair.grid} scales"
            )
            return
        for local, copies in pair_fills(self._catalog, pair, expr, block_shape):
            self._binder.fill(local, copies)
            if local.staged:
                self._binder.plan.inexact.update(copy.stored.name for copy in copies if copy.stored)

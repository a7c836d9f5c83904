"""One rank's load: which pieces of which stored tensors fill which local memory."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS, Catalog, dtype_name
from dcp_hf.errors import Error, Problems
from dcp_hf.layouts.detect import Group
from dcp_hf.layouts.layout import Binding, Layout, PlainLayout
from dcp_hf.layouts.pairs import Pair, pairs_in
from dcp_hf.layouts.targets import Shard, Target
from dcp_hf.layouts.transformers.layout import TransformersLayout
from dcp_hf.pieces import Expr, Stored, View, Window, tiles
from dcp_hf.planners.as_stored import as_stored
from dcp_hf.planners.dtypes import Cast, cast_between
from dcp_hf.planners.fp8_fills import engine_fills, likeliest_cells, pair_fills
from dcp_hf.planners.moves import Fill, Move
from dcp_hf.quant.decoded import Decoded
from dcp_hf.quant.schemes import weight_of

_UNREADABLE = "The checkpoint cannot be read:"
_MISSING = (
    "The model needs tensors that the checkpoint lacks. Check that the two belong together, or "
    "keep their initial values with HFLoadPlanner(allow_missing=[...]):"
)
_MISSHAPEN = "Sizes differ. Build the model with the checkpoint's sizes:"
_CONTRADICTED = (
    "Stored tensors do not have the shapes that config.json and their neighbours imply. Restore "
    "the checkpoint's own config.json, or fetch it again:"
)
_UNCASTABLE = (
    "A cast would misread these. FP8 or integer codes are decoded only with their scales, and "
    "these have none in a known format: fetch the checkpoint again, or give the model's tensors "
    "the stored dtype:"
)
_UNSCALED = (
    "These weights are quantised, and the model's tensors can hold neither their values nor all "
    "their scales. Give them a floating-point dtype of 16 bits or more, or put the scales beside "
    'them; for the bare codes, pass HFLoadPlanner(layout="plain"):'
)
_UNEVEN = (
    "These FP8 weights and their scales cannot be filled together. The scales must be a grid of "
    "blocks over the weight, and the checkpoint must have all of the weight or none:"
)
_UNCOVERED = (
    "The shards of these tensors do not fill each element exactly once. Give each its own memory "
    "(not an expanded view), and check its module's sharded_state_dict:"
)


class Tie(NamedTuple):
    """Two stored tensors of which this rank holds `rows` as one, so that they must be equal."""

    first: Expr
    second: Expr
    rows: range
    # What to say if they differ, unless they are tied weights.
    cause: str = ""


class Part(NamedTuple):
    """One model's share of a state dict: its names on this rank, and the tensors they use."""

    layout: Layout
    names: set[str]
    used: set[str]


@dataclass
class RankPlan:
    fills: list[Fill] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)
    # The missing tensors that nobody allowed, but that the model's library expects to be absent.
    rebuilt: set[str] = field(default_factory=set)
    inexact: set[str] = field(default_factory=set)
    ties: list[Tie] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)

    @property
    def used(self) -> set[str]:
        """The stored tensors behind this rank's names, even where its shard of one is empty."""
        return {name for part in self.parts for name in part.used}


def plan_load(
    catalog: Decoded,
    groups: Iterable[Group],
    allow_missing: Sequence[str] = (),
    *,
    pad: bool = False,
) -> RankPlan:
    """Proves that each local element is filled exactly once, or raises with every offender.

    Megatron pads vocabularies by design. `pad` lets any other model have extra rows too.
    """
    planning = _Planning(catalog, allow_missing, pad)
    groups = list(groups)
    catalog.expect(name for group in groups for name in _bound_by_shape(group))
    for group in groups:
        planning.add(group)
    planning.check_sources()
    planning.problems.raise_any()
    return planning.plan


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def _bound_by_shape(group: Group) -> Iterator[str]:
    """The stored tensors whose shapes binding will ask for. Of a run of experts, the first's."""
    layout = group.layout
    names = {shard.name for t in group.targets for shard in t.shards if shard.name}
    for name in names | set(map(weight_of, names)):
        sources = layout.sources(name) if isinstance(layout, TransformersLayout) else [name]
        yield from {re.sub("[0-9]+", "", each): each for each in reversed(sources)}.values()


class _Planning:
    def __init__(self, catalog: Decoded, allow_missing: Sequence[str], pad: bool) -> None:
        self.plan, self.problems = RankPlan(), Problems()
        self._catalog, self._allow_missing, self._pad = catalog, allow_missing, pad
        # What has yet to be checked against the headers.
        self._fills: list[tuple[Fill, list[Binding | None]]] = []
        self._verbatim: list[Fill] = []
        self._pairs: list[tuple[Pair, Expr, list[Stored]]] = []

    def add(self, group: Group) -> None:
        layout, catalog = group.layout, self._catalog
        if type(layout) is not PlainLayout:
            catalog.check_decodable(
                'For its tensors as they are stored, pass HFLoadPlanner(layout="plain").'
            )
        names = {shard.name for t in group.targets for shard in t.shards if shard.name}
        self.plan.parts.append(Part(layout, names, set()))
        for name in group.others:
            self._lacks(name, "not a tensor")
        aliases: defaultdict[Hashable, list[Target]] = defaultdict(list)
        for target in self._add_coded(layout, group.targets):
            aliases[target.identity].append(target)
        for tied in aliases.values():
            try:
                self._fill(layout, self._choose(layout, tied))
            except Error as error:
                self.problems.add(_UNREADABLE, str(error))
        for name, first, second in layout.ties(names):
            holder = next(t for t in group.targets if any(s.name == name for s in t.shards))
            self._tie(first, second, holder)

    def check_sources(self) -> None:
        """Last, when it is known which headers this rank needs."""
        catalog, plan = self._catalog, self.plan
        sources = [source for fill, _ in self._fills for source in _sources(fill)]
        sources += (source for *_, each in self._pairs for source in each)
        catalog.expect(source.name for source in sources)
        for fill in self._verbatim:
            if self._check(catalog.stored, _sources(fill), fill.target.tensor.dtype):
                plan.fills.append(fill)
        for fill, bindings in self._fills:
            target, sources = fill.target, _sources(fill)
            lossy = bool(target.staging and target.staging.lossy)
            if not self._check(catalog, sources, torch.float32 if lossy else target.tensor.dtype):
                continue
            if catalog.encoded:
                fill = fill._replace(moves=[move.decoding(catalog) for move in fill.moves])
            if lossy and self._whole(bindings) and (exact := engine_fills(catalog, fill, bindings)):
                plan.fills += exact
                continue
            plan.fills.append(fill)
            rounded = (m.piece.source for m in fill.moves if lossy or m.weight or m.shift)
            plan.inexact.update(source.name for source in rounded if source)
        for pair, expr, sources in self._pairs:
            if self._check(catalog, sources, torch.float32):
                self._fill_pair(pair, expr, sources)

    def _add_coded(self, layout: Layout, targets: list[Target]) -> list[Target]:
        """Deals with those that are codes or scales, and returns the others."""
        tied: defaultdict[Hashable, dict[Target, Pair]] = defaultdict(dict)
        for pair in pairs_in(targets, self._catalog.names):
            tied[pair.codes[0].identity][pair.codes[0]] = pair
        pairs = [pair for each in tied.values() for pair in each.values()]
        stored = as_stored(self._catalog, layout, targets, {p.name for p in pairs}, self.problems)
        taken = set[Target]()
        for each in tied.values():
            if len(each) > 1 or next(iter(each.values())).name not in stored:
                taken.update(t for pair in each.values() for t in (*pair.codes, *pair.scales))
                self._add_pair(layout, each[self._choose(layout, list(each))])
        filled: dict[Hashable, str] = {}
        for target in targets if stored else ():
            if target not in taken and (found := stored.get(str(target.shards[0].name))):
                taken.add(target)
                self._add_verbatim(target, *found)
                if filled.setdefault(target.identity, found[0]) != found[0]:
                    self.problems.add(_UNCOVERED, target.label)
        return [target for target in targets if target not in taken]

    def _add_verbatim(self, target: Target, name: str, weight: str | None) -> None:
        stored, shard = Stored(name, self._catalog.stored.info(name).shape), target.shards[0]
        self.plan.parts[-1].used.update(filter(None, [weight]))
        if stored.shape != shard.shape:
            self._misshapen(shard, stored.shape, name)
            return
        moves = [Move(piece) for window in shard.windows for piece in stored.pieces(window)]
        self._cover(target)
        self._verbatim.append(Fill(target, moves))

    def _cover(self, target: Target) -> None:
        """For a target of one shard."""
        if not tiles((window.local for window in target.shards[0].windows), target.slots[0]):
            self.problems.add(_UNCOVERED, target.label)

    def _add_pair(self, layout: Layout, pair: Pair) -> None:
        if (binding := self._bind(layout, pair.codes[0].shards[0])) is None:
            return
        if binding.shift or not self._whole([binding]):
            self.problems.add(_UNEVEN, pair.name)
            return
        for target in (*pair.codes, *pair.scales):
            self._cover(target)
        ones = (1,) * len(pair.shape)
        boxes = (([s.start for s in box], list(map(len, box))) for box in pair.matrices())
        pieces = (
            p for box in boxes for w in Window.box(*box, ones) for p in binding.expr.pieces(w)
        )
        if sources := list(dict.fromkeys(source for source, _ in pieces if source)):
            self._pairs.append((pair, binding.expr, sources))

    def _fill_pair(self, pair: Pair, expr: Expr, sources: list[Stored]) -> None:
        if (cell := pair.cell(likeliest_cells(self._catalog, sources[0]))) is None:
            self.problems.add(_UNEVEN, f"{pair.name} of {pair.shape}, with {pair.grid} scales")
            return
        for fill in pair_fills(self._catalog, pair, expr, cell):
            self.plan.fills.append(fill)
            if fill.target.staging:
                self.plan.inexact.update(source.name for source in _sources(fill))

    def _whole(self, bindings: list[Binding | None]) -> bool:
        """Whether the checkpoint has every tensor that they mention."""
        names = self._catalog.names
        return all(b and all(s.name in names for s in b.expr.sources()) for b in bindings)

    def _choose(self, layout: Layout, tied: list[Target]) -> Target:
        """Of several names for one memory, the first that the checkpoint has."""
        if len(tied) == 1:
            return tied[0]
        found = [
            (target, binding.expr)
            for target in tied
            if (name := target.shards[0].name) and (binding := layout.bind(name))
        ]
        for _, other in found[1:]:
            self._tie(found[0][1], other, found[0][0])
        return found[0][0] if found else tied[0]

    def _tie(self, first: Expr, second: Expr, holder: Target) -> None:
        names = {source.name for expr in (first, second) for source in expr.sources()}
        if first != second and all(name in self._catalog.names for name in names):
            self.plan.parts[-1].used.update(names)
            self.plan.ties += (
                Tie(
                    first,
                    second,
                    range(window.start[0], window.last(0) + 1) if window.start else range(1),
                )
                for shard in holder.shards
                for window in shard.windows
            )

    def _fill(self, layout: Layout, target: Target) -> None:
        moves: list[Move] = []
        covered: list[list[View]] = [[] for _ in target.slots]
        bindings = [self._bind(layout, shard) for shard in target.shards]
        for shard, binding in zip(target.shards, bindings, strict=True):
            if binding is None:
                covered[shard.slot] += (window.local for window in shard.windows)
                continue
            for window in shard.windows:
                for piece in binding.expr.pieces(window):
                    covered[shard.slot].append(piece.window.local)
                    if piece.source is None:
                        moves.append(Move(piece, shard.slot))
                    elif piece.source.name in self._catalog.names:
                        moves.append(Move(piece, shard.slot, binding.shift))
        if not all(map(tiles, covered, target.slots)):
            self.problems.add(_UNCOVERED, target.label)
        if moves:
            self._fills.append((Fill(target, moves), bindings))

    def _bind(self, layout: Layout, shard: Shard) -> Binding | None:
        """The shard's whole tensor, padded to its shape; None if nothing is to be loaded."""
        if shard.name is None:
            return None
        binding = layout.bind(shard.name)
        if binding is None:
            if layout.rebuilt(shard.name):
                self.plan.missing.add(shard.name)
                self.plan.rebuilt.add(shard.name)
            else:
                self._lacks(shard.name)
            return None
        names = [source.name for source in binding.expr.sources()]
        present = [name for name in names if name in self._catalog.names]
        self.plan.parts[-1].used.update(present)
        if len(present) < len(names):
            for name in names:
                if name not in self._catalog.names:
                    self._lacks(name, f"for {shard.name}")
        if not present:
            return None
        shape = binding.expr.shape
        if shape == shard.shape:
            return binding
        grown = shape[1:] == shard.shape[1:] and shape[:1] < shard.shape[:1]
        if (
            grown
            and binding.padded
            and (self._pad or layout.complete)
            and self._counted(present[0])
        ):
            return binding._replace(expr=binding.expr.padded(shard.shape[0]))
        self._misshapen(shard, shape, present[0])
        return None

    def _misshapen(self, shard: Shard, shape: tuple[int, ...], source: str) -> None:
        self.problems.add(
            _MISSHAPEN,
            f"{shard.name} is {shard.shape} in the model but {shape} in the checkpoint"
            + ("" if source == shard.name else f" (from {source})"),
        )

    def _counted(self, name: str) -> bool:
        """Padding must not stand in for lost rows, so a header or the config has to count them."""
        return "vocab_size" in self._catalog.config or self._catalog.shape_is_recorded(name)

    def _check(self, catalog: Catalog, sources: list[Stored], local: torch.dtype) -> bool:
        """Whether they are as expected, and can go into that dtype."""
        found = []
        for source in sources:
            try:
                shape, dtype = catalog.info(source.name)
            except Error as error:
                found.append((_UNREADABLE, str(error)))
                continue
            if shape != source.shape:
                found.append((_CONTRADICTED, f"{source.name} is {shape}, not {source.shape}"))
            cast, wanted = cast_between(dtype, local), f"is to fill {dtype_name(local)}"
            if catalog is self._catalog and source.name in self._catalog.encoded:
                found += [] if local in FLOATS else [(_UNSCALED, f"{source.name} {wanted}")]
            elif cast is Cast.REFUSED:
                found.append((_UNCASTABLE, f"{source.name} is {dtype_name(dtype)}, and {wanted}"))
            elif cast is Cast.ROUNDED:
                self.plan.inexact.add(source.name)
        for problem in found:
            self.problems.add(*problem)
        return not found

    def _lacks(self, name: str, note: str = "") -> None:
        self.plan.missing.add(name)
        if not matches(name, self._allow_missing):
            self.problems.add(_MISSING, f"{name} ({note})" if note else name)


def _sources(fill: Fill) -> list[Stored]:
    return [move.piece.source for move in fill.moves if move.piece.source]

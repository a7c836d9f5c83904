"""One rank's load: which pieces of which stored tensors fill which local memory."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple

from dcp_hf.catalog import Catalog, dtype_name
from dcp_hf.errors import Error, Problems
from dcp_hf.layouts.detect import Group
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.targets import Shard, Target
from dcp_hf.layouts.transformers.layout import TransformersLayout
from dcp_hf.pieces import Expr, Piece, Stored, View, tiles
from dcp_hf.planners.dtypes import Cast, cast_between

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
    "These dtypes cannot be converted by a cast. Quantised checkpoints are not decoded: load an "
    "unquantised one, or give the model's tensors the stored dtype:"
)
_UNCOVERED = (
    "The shards of these tensors do not fill each element exactly once. Give each its own memory "
    "(not an expanded view), and check its module's sharded_state_dict:"
)


class Move(NamedTuple):
    """A piece, the slot of its target that it fills, and what is added to its values."""

    piece: Piece
    slot: int = 0
    shift: float = 0.0


class Fill(NamedTuple):
    target: Target
    moves: list[Move]


class Tie(NamedTuple):
    """Two stored tensors of which this rank holds `rows` as one, so that they must be equal."""

    first: Expr
    second: Expr
    rows: range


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
    catalog: Catalog,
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
    for name in {shard.name for t in group.targets for shard in t.shards if shard.name}:
        sources = layout.sources(name) if isinstance(layout, TransformersLayout) else [name]
        yield from {re.sub("[0-9]+", "", each): each for each in reversed(sources)}.values()


class _Planning:
    def __init__(self, catalog: Catalog, allow_missing: Sequence[str], pad: bool) -> None:
        self.plan, self.problems = RankPlan(), Problems()
        self._catalog, self._allow_missing, self._pad = catalog, allow_missing, pad
        self._unchecked: list[tuple[Stored, Target, float]] = []

    def add(self, group: Group) -> None:
        layout = group.layout
        names = {shard.name for t in group.targets for shard in t.shards if shard.name}
        self.plan.parts.append(Part(layout, names, set()))
        for name in group.others:
            self._lacks(name, "not a tensor")
        aliases: defaultdict[Hashable, list[Target]] = defaultdict(list)
        for target in group.targets:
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
        self._catalog.expect(source.name for source, _, _ in self._unchecked)
        for source, target, shift in self._unchecked:
            try:
                self._check(source, target, shift)
            except Error as error:
                self.problems.add(_UNREADABLE, str(error))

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
        for shard in target.shards:
            binding = self._bind(layout, shard)
            if binding is None:
                covered[shard.slot] += (window.local for window in shard.windows)
                continue
            for window in shard.windows:
                for piece in binding.expr.pieces(window):
                    covered[shard.slot].append(piece.window.local)
                    if piece.source is None:
                        moves.append(Move(piece, shard.slot))
                    elif piece.source.name in self._catalog.names:
                        self._unchecked.append((piece.source, target, binding.shift))
                        moves.append(Move(piece, shard.slot, binding.shift))
        if not all(map(tiles, covered, target.slots)):
            self.problems.add(_UNCOVERED, target.label)
        if moves:
            self.plan.fills.append(Fill(target, moves))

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
        self.problems.add(
            _MISSHAPEN,
            f"{shard.name} is {shard.shape} in the model but {shape} in the checkpoint"
            + ("" if present == [shard.name] else f" (from {present[0]})"),
        )
        return None

    def _counted(self, name: str) -> bool:
        """Padding must not stand in for lost rows, so a header or the config has to count them."""
        return "vocab_size" in self._catalog.config or self._catalog.shape_is_recorded(name)

    def _check(self, source: Stored, target: Target, shift: float) -> None:
        shape, dtype = self._catalog.info(source.name)
        if shape != source.shape:
            self.problems.add(_CONTRADICTED, f"{source.name} is {shape}, not {source.shape}")
        cast = cast_between(dtype, target.tensor.dtype)
        if cast is Cast.REFUSED:
            self.problems.add(
                _UNCASTABLE,
                f"{source.name} is {dtype_name(dtype)}, and the model's tensor is "
                f"{dtype_name(target.tensor.dtype)}",
            )
        elif cast is Cast.ROUNDED or shift:
            self.plan.inexact.add(source.name)

    def _lacks(self, name: str, note: str = "") -> None:
        self.plan.missing.add(name)
        if not matches(name, self._allow_missing):
            self.problems.add(_MISSING, f"{name} ({note})" if note else name)

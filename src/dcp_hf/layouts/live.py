"""Another stack's model in memory: plain local tensors, and the rank that they are of."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, listing
from dcp_hf.families import Place, require_architecture
from dcp_hf.layouts.layout import Binding, Layout
from dcp_hf.layouts.mindspeed.tensors import MindSpeedRank
from dcp_hf.layouts.options import Options
from dcp_hf.layouts.rank import FrameworkRank, RankCoordinates
from dcp_hf.layouts.vllm.live import LiveVllmRank, current_rank
from dcp_hf.pieces import Expr, Shape
from dcp_hf.tensors.local import LocalTensor

_RANKS: dict[str, type[FrameworkRank]] = {kind.name: kind for kind in (LiveVllmRank, MindSpeedRank)}


@dataclass(frozen=True)
class RankLayout:
    """What `rank_layout` gives."""

    name: str
    options: Options
    position: RankCoordinates

    def name_of(self, outer: tuple[str, ...], key: str) -> tuple[tuple[str, ...], str] | None:
        """The keys that tell a value's model, and its name there. None if it is no weight."""
        kind = _RANKS[self.name]
        if (name := kind.tensor_name(key)) is None:
            return None
        model, prefix = kind.chunk(self.options, outer)
        return model, prefix + name

    def applied(
        self, catalog: Catalog, local_tensors: list[LocalTensor]
    ) -> tuple[Layout, list[LocalTensor]]:
        """For one model's targets, under the names that `name_of` gave."""
        if not catalog.config.get("model_type"):
            raise Error(
                f"The {self.name} layout needs the checkpoint's config.json, with its model_type "
                "and sizes: put it beside the weights, or give HFWriter a source or a config."
            )
        architecture = require_architecture(catalog)
        held = {s.name: s.shape for local in local_tensors for s in local.shards if s.name}
        rank = _RANKS[self.name](architecture, self.options, self.position, held)
        self._check(rank.tensors, held)
        local_tensors, parts = rank.regroup(_distinct(local_tensors), catalog)
        return LiveLayout(rank, parts, catalog), local_tensors

    def _check(self, tensors: Mapping[str, Expr], held: Mapping[str, Shape]) -> None:
        if unlike := [
            f"{name} is {shape}, not {tensors[name].shape}"
            for name, shape in held.items()
            if name in tensors and tensors[name].shape != shape
        ]:
            heading = (
                f"These are not the {self.name} layout's shapes for this config.json under "
                f"{self.options}. Give the sizes and options that the model was built with, and "
                "its tensors before any kernel has repacked them:"
            )
            raise Error(listing(heading, unlike))


def rank_layout(
    name: str,
    *,
    tp: int = 1,
    tp_rank: int = 0,
    pp: int = 1,
    pp_rank: int = 0,
    ep: int = 1,
    ep_rank: int | None = None,
    **options: Any,
) -> RankLayout:
    """The `layout` of a state dict that holds one rank's plain tensors of another stack's model.

        layout = dcp_hf.rank_layout("vllm", tp=4, tp_rank=rank)
        dcp.load(
            dict(model.named_parameters()),
            storage_reader=HFReader(path),
            planner=HFLoadPlanner(layout=layout),
        )

    Args:
        name: "vllm" or "mindspeed".
        ep_rank: For "mindspeed". In vLLM it follows from `tp_rank` and `dp_rank`.
        options: Those of `convert` for that layout, and for "vllm" `dp_rank`.
    """
    if not isinstance(name, str) or name not in _RANKS:
        raise Error(f"A rank's layout must be one of {', '.join(_RANKS)}, not {name!r}.")
    kind = _RANKS[name]
    given = {"tp": tp, "pp": pp, "ep": ep, "tp_rank": tp_rank, "pp_rank": pp_rank, **options}
    given |= {} if ep_rank is None else {"ep_rank": ep_rank}
    known = [*(each.name for each in fields(kind.options_class)), *kind.axes]
    if unknown := sorted(given.keys() - set(known)):
        raise Error(
            f"The {name} layout has no {' or '.join(unknown)}. It takes {', '.join(known)}."
        )
    position = {axis: given.pop(axis, None) for axis in kind.axes}
    chosen = kind.options_class(**given)
    for axis, index in position.items():
        count = getattr(chosen, axis.removesuffix("_rank"))
        if (index is not None or count > 1) and not (type(index) is int and 0 <= index < count):
            raise Error(f"{axis} must be a whole number from 0 to {count - 1}, not {index!r}.")
    return RankLayout(
        name, chosen, RankCoordinates(**{a: index or 0 for a, index in position.items()})
    )


def in_vllm_worker() -> RankLayout:
    return rank_layout("vllm", **current_rank())


class LiveLayout(Layout):
    """A name stands for the rank's own tensor, not for a whole one. `parts` are more such names."""

    complete = True

    def __init__(self, rank: FrameworkRank, parts: Mapping[str, Expr], catalog: Catalog) -> None:
        self._rank, self._architecture, self._catalog = rank, rank.architecture, catalog
        self._tensors = {**rank.tensors, **parts}

    def bind(self, name: str) -> Binding | None:
        return Binding(self._tensors[name]) if name in self._tensors else None

    def own_name(self, name: str) -> None:
        """Nothing says how an unknown tensor is sharded."""

    def optional(self, name: str) -> bool:
        if name in self._own:
            return name not in self._due
        return self._architecture.optional(name) or name in self._of_any_rank

    def unfinished(self, unused: Sequence[str]) -> list[str]:
        return [name for name in unused if name in self._due]

    def ties(self, names: Set[str]) -> Iterator[tuple[str, Expr, Expr]]:
        # named_parameters() lists tied weights once.
        architecture, tensors = self._architecture, self._rank.tensors
        first, head = architecture.name("embedding"), architecture.name("head")
        if architecture.tied and first in self._own and head in self._own:
            both = self._own[first][0], self._own[head][0]
            if len(held := [name for name in both if name in names]) == 1:
                yield held[0], tensors[both[0]], tensors[both[1]]

    def abandoned(self, names: Set[str], used: Set[str]) -> Iterable[str]:
        return (n for n in self._catalog.names if n not in used and not self.optional(n))

    @cached_property
    def _own(self) -> dict[str, list[str]]:
        """The stored tensors of which this rank has a share, each with the names that it is in."""
        own = defaultdict(list)
        for name, expr in self._rank.tensors.items():
            for source in expr.sources():
                own[source.name].append(name)
        return dict(own)

    @cached_property
    def _due(self) -> set[str]:
        """Those of its own that the model must hold: all but optional parts that it lacks whole."""
        part_of, held = self._architecture.optional_part, self._rank.held.keys()
        parts = {stored: part_of(stored) for stored in self._own}
        begun = {part for stored, part in parts.items() if not held.isdisjoint(self._own[stored])}
        return {stored for stored, part in parts.items() if part is None or part in begun}

    @cached_property
    def _of_any_rank(self) -> set[str]:
        """No rank has a classification head."""
        architecture = self._architecture
        scores = {architecture.name("score", Place(param)) for param in ("weight", "bias")}
        return {stored.name for stored in architecture.expected_tensors()} - scores


def _distinct(local_tensors: list[LocalTensor]) -> list[LocalTensor]:
    """Without the aliases, which have one name by now."""
    found = {(t.identity, *(shard.name for shard in t.shards)): t for t in local_tensors}
    return list(found.values())

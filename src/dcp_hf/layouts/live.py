"""This module has `rank_layout`, for another framework's model in memory.

Such a model's state dict holds plain tensors that do not say how they are sharded, so the caller
names the framework and the rank.
"""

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
from dcp_hf.layouts.options import Options, check_known
from dcp_hf.layouts.rank import FrameworkRank, RankCoordinates
from dcp_hf.layouts.vllm.live import LiveVllmRank, current_rank
from dcp_hf.pieces import Expr, Shape
from dcp_hf.tensors.local import LocalTensor

_RANKS: dict[str, type[FrameworkRank]] = {
    rank_class.name: rank_class for rank_class in (LiveVllmRank, MindSpeedRank)
}


@dataclass(frozen=True)
class RankLayout:
    """A `RankLayout` is the result of `rank_layout`, which names one rank of a framework."""

    name: str
    options: Options
    coordinates: RankCoordinates

    def name_of(self, outer: tuple[str, ...], key: str) -> tuple[tuple[str, ...], str] | None:
        """Returns the keys of a value's model and its name there, or None if it is not a weight."""
        rank_class = _RANKS[self.name]
        if (name := rank_class.tensor_name(key)) is None:
            return None
        model, prefix = rank_class.chunk(self.options, outer)
        return model, prefix + name

    def applied(
        self, catalog: Catalog, local_tensors: list[LocalTensor]
    ) -> tuple[Layout, list[LocalTensor]]:
        """Returns the layout and the local tensors of one model, whose names `name_of` gave."""
        if not catalog.config.get("model_type"):
            raise Error(
                f"The {self.name} layout needs the checkpoint's config.json, with its model_type "
                "and sizes: put it beside the weights, or give HFWriter a source or a config."
            )
        architecture = require_architecture(catalog)
        shapes = {s.name: s.shape for local in local_tensors for s in local.shards if s.name}
        rank = _RANKS[self.name](architecture, self.options, self.coordinates, shapes)
        self._check(rank.tensors, shapes)
        local_tensors, parts = rank.regroup(_distinct(local_tensors), catalog)
        return LiveLayout(rank, parts, catalog), local_tensors

    def _check(self, tensors: Mapping[str, Expr], shapes: Mapping[str, Shape]) -> None:
        """Raises if a tensor of the model does not have the shape that the layout declares."""
        if mismatched := [
            f"{name} is {shape}, not {tensors[name].shape}"
            for name, shape in shapes.items()
            if name in tensors and tensors[name].shape != shape
        ]:
            heading = (
                f"These are not the {self.name} layout's shapes for this config.json under "
                f"{self.options}. Give the sizes and options that the model was built with, and "
                "its tensors before any kernel has repacked them:"
            )
            raise Error(listing(heading, mismatched))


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
    """Returns the `layout` for one rank's plain tensors of another framework's model.

        layout = dcp_hf.rank_layout("vllm", tp=4, tp_rank=rank)
        dcp.load(
            dict(model.named_parameters()),
            storage_reader=HFReader(path),
            planner=HFLoadPlanner(layout=layout),
        )

    Args:
        name: "vllm" or "mindspeed".
        ep_rank: Only for "mindspeed". In vLLM it follows from `tp_rank` and `dp_rank`.
        options: The options of `convert` for that layout. "vllm" also takes `dp` and `dp_rank`.
    """
    if not isinstance(name, str) or name not in _RANKS:
        raise Error(f"A rank's layout must be one of {', '.join(_RANKS)}, not {name!r}.")
    rank_class = _RANKS[name]
    given = {"tp": tp, "pp": pp, "ep": ep, "tp_rank": tp_rank, "pp_rank": pp_rank, **options}
    given |= {} if ep_rank is None else {"ep_rank": ep_rank}
    check_known(
        name, given, [*(field.name for field in fields(rank_class.options_class)), *rank_class.axes]
    )
    coordinates = {axis: given.pop(axis, None) for axis in rank_class.axes}
    parsed = rank_class.options_class(**given)
    for axis, index in coordinates.items():
        count = getattr(parsed, axis.removesuffix("_rank"))
        if (index is not None or count > 1) and not (type(index) is int and 0 <= index < count):
            raise Error(f"{axis} must be a whole number from 0 to {count - 1}, not {index!r}.")
    return RankLayout(
        name, parsed, RankCoordinates(**{a: index or 0 for a, index in coordinates.items()})
    )


def in_vllm_worker() -> RankLayout:
    """Returns the layout of the vLLM worker that this process is."""
    return rank_layout("vllm", **current_rank())


class LiveLayout(Layout):
    """In this layout a name stands for the rank's own tensor, and not for a whole one.

    `parts` has the expressions for the names that `FrameworkRank.regroup` has added.
    """

    complete = True

    def __init__(self, rank: FrameworkRank, parts: Mapping[str, Expr], catalog: Catalog) -> None:
        self._rank, self._architecture, self._catalog = rank, rank.architecture, catalog
        self._tensors = {**rank.tensors, **parts}

    def bind(self, name: str) -> Binding | None:
        return Binding(self._tensors[name]) if name in self._tensors else None

    def own_name(self, name: str) -> None:
        """Returns None, since nothing says how an unknown tensor is sharded."""

    def optional(self, name: str) -> bool:
        if name in self._stored_on_rank:
            return name not in self._required
        return self._architecture.optional(name) or name in self._stored_on_any_rank

    def unused_of_partly_loaded(self, unused: Sequence[str]) -> list[str]:
        return [name for name in unused if name in self._required]

    def ties(self, names: Set[str]) -> Iterator[tuple[str, Expr, Expr]]:
        # named_parameters() lists tied weights once.
        architecture, tensors = self._architecture, self._rank.tensors
        embedding, head = architecture.name("embedding"), architecture.name("head")
        if architecture.tied and embedding in self._stored_on_rank and head in self._stored_on_rank:
            both = self._stored_on_rank[embedding][0], self._stored_on_rank[head][0]
            if len(present := [name for name in both if name in names]) == 1:
                yield present[0], tensors[both[0]], tensors[both[1]]

    def unused_by_all_ranks(self, names: Set[str], used: Set[str]) -> Iterable[str]:
        return (n for n in self._catalog.names if n not in used and not self.optional(n))

    @cached_property
    def _stored_on_rank(self) -> dict[str, list[str]]:
        """The stored tensors of which this rank has a part, each with the names that use it."""
        users = defaultdict(list)
        for name, expr in self._rank.tensors.items():
            for source in expr.sources():
                users[source.name].append(name)
        return dict(users)

    @cached_property
    def _required(self) -> set[str]:
        """The stored tensors that the model must hold, which omits optional parts it has
        none of.
        """
        part_of, present = self._architecture.optional_part, self._rank.live_shapes.keys()
        parts = {stored: part_of(stored) for stored in self._stored_on_rank}
        present_parts = {
            part
            for stored, part in parts.items()
            if not present.isdisjoint(self._stored_on_rank[stored])
        }
        return {stored for stored, part in parts.items() if part is None or part in present_parts}

    @cached_property
    def _stored_on_any_rank(self) -> set[str]:
        """The stored tensors that some rank holds. No rank has a classification head."""
        architecture = self._architecture
        scores = {architecture.name("score", Place(param)) for param in ("weight", "bias")}
        return {stored.name for stored in architecture.expected_tensors()} - scores


def _distinct(local_tensors: list[LocalTensor]) -> list[LocalTensor]:
    """Returns the tensors without duplicates, which are aliases that now have the same name."""
    unique = {(t.identity, *(shard.name for shard in t.shards)): t for t in local_tensors}
    return list(unique.values())

"""This module groups a state dict's values by model, and finds the layout that explains each.

It also applies the planners' `rename` argument, since a layout is chosen by the new names.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby, takewhile
from operator import itemgetter

import torch
from torch.distributed.tensor import DTensor

from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error, listing
from dcp_hf.layouts import custom
from dcp_hf.layouts.layout import Layout, PlainLayout
from dcp_hf.layouts.live import RankLayout
from dcp_hf.layouts.megatron.hybrid import looks_hybrid
from dcp_hf.layouts.megatron.layout import MegatronLayout
from dcp_hf.layouts.megatron.model import MegatronSettings, check_model_given, chunks_of
from dcp_hf.layouts.megatron.rules import rule_for
from dcp_hf.layouts.torchtitan.layout import TorchtitanLayout, is_torchtitan
from dcp_hf.layouts.transformers.classes import CandidateClasses
from dcp_hf.layouts.transformers.layout import TransformersLayout
from dcp_hf.pieces import Shape
from dcp_hf.quant.schemes import weight_of, weights_among
from dcp_hf.state_dict.megatron import refresh_caches
from dcp_hf.state_dict.values import Path, Resolved, Resolver, is_megatron
from dcp_hf.tensors.local import LocalTensor
from dcp_hf.tensors.megatron.owners import Owners
from dcp_hf.tensors.megatron.shards import is_bookkeeping
from dcp_hf.tensors.pytorch import from_torch

# The outer keys and the settings tell one Megatron model in a state dict from another.
_Model = tuple[Path, MegatronSettings | None]

MEGATRON_REMEDY = (
    "These values do not say how they are sharded. For a megatron-core model, pass "
    "dcp_hf.megatron.state_dict(model), or model.sharded_state_dict() with "
    "planner=HFLoadPlanner(model=model) to load and HFSavePlanner(model=model) to save:"
)


@dataclass
class Group:
    """A `Group` is one model in a state dict: its local tensors, and the layout of their names."""

    layout: Layout
    local_tensors: list[LocalTensor]
    # The names of values that are not tensors, and so cannot be in the checkpoint.
    others: list[str] = field(default_factory=list)
    # The local tensors that a load is to account for, but not to fill.
    kept: set[LocalTensor] = field(default_factory=set)
    # The keys that lead to the group's dict, if it is a plain one.
    outer: Path = ()
    # A load calls these once the tensors are filled, to update what is derived from them.
    after_load: list[Callable[[], None]] = field(default_factory=list)


def suffixes(name: str) -> list[str]:
    """Returns what a flattened name may have been without its outer keys, longest first."""
    parts = name.split(".")
    return [".".join(parts[at:]) for at in range(len(parts))]


class Detector:
    """A `Detector` finds the groups of one load or save, and caches what is costly to find."""

    def __init__(
        self,
        catalog: Catalog,
        *,
        model: object = None,
        rename: Callable[[str], str] | None = None,
        layout: custom.Choice = None,
    ) -> None:
        self.catalog = catalog
        self._model, layout = model, custom.resolve(layout)
        self._layout = layout if isinstance(layout, str) else None
        self._rules = layout if callable(layout) else None
        self._rank = layout if isinstance(layout, RankLayout) else None
        self._renamer = rename
        self._after_renamer: Callable[[str], str] = str
        self._classes = CandidateClasses(catalog)

    def groups(self, items: Iterable[tuple[Path, object]]) -> list[Group]:
        """Returns one group for each Megatron model, and one for each other innermost dict."""
        if self._rank:
            return self._rank_groups(self._rank, items)
        # This has each Megatron tensor, with its model and the new names of its wanted shards.
        held: dict[tuple[int, Path], tuple[LocalTensor, _Model, dict[str, str]]] = {}
        plain: defaultdict[Path, dict[str, object]] = defaultdict(dict)
        resolver, values = Resolver(), []
        for path, value in items:
            # Megatron's own keys have dots. Below one there may be a factory's list of parts.
            key, outer = path[-1], path[:-1]
            outer = outer and tuple(takewhile(lambda each: "." not in each, outer))
            if is_bookkeeping(key, value) and not self._stores_tensor(path, value):
                continue
            if not is_megatron(value):
                plain[path[:-1]][key] = value
                continue
            resolved = resolver.resolve(key, value)
            values.append(value)
            for local in resolved.local_tensors:
                model: _Model = (outer, resolved.model_settings or self._model_settings)
                names = held.setdefault((id(local), outer), (local, model, {}))[2]
                if name := resolved.global_name:
                    # The dict's key decides, so that a caller can move a weight to another name.
                    names[name] = self.rename(name if key.endswith("." + name) else key)
                else:
                    gpt_name = model[1].gpt_name if model[1] else str
                    names |= {s.name: self.rename(gpt_name(s.name)) for s in local.shards if s.name}
                    if self._owners and resolved is not value:
                        self._owners.find(key, local.tensor)

        megatron: defaultdict[_Model, list[LocalTensor]] = defaultdict(list)
        # Settings are slow to hash, and neighbors nearly always have the same.
        for model, run in groupby(held.values(), itemgetter(1)):
            megatron[model] += (_renamed(local, names.get) for local, _, names in run)
        groups = [
            self._megatron_group(model_settings, found)
            for (_, model_settings), found in megatron.items()
        ]
        for group in groups[:1]:
            group.after_load.append(partial(refresh_caches, values, self._model))
        groups += (self._plain_group(outer, within) for outer, within in plain.items())
        if rules := self._rules:
            return [
                replace(g, layout=custom.CustomLayout(rules, self.catalog, g.layout))
                for g in groups
            ]
        # What lies beside a Megatron model is no transformers model, whatever has been imported.
        for group in () if megatron else groups:
            if group.local_tensors and isinstance(group.layout, TransformersLayout):
                group.layout.check_version()
        return groups

    def guess_used(self, flattened: Sequence[str]) -> set[str]:
        """Returns the stored tensors that DCP's flattened names stand for.

        With DCP's default planner, the ranks must report these before the reader sees any value.
        """
        stored = self.catalog.names
        megatron: dict[str, list[str]] = {}
        unexplained = []
        for name in flattened:
            known = None if name in stored else _global_name(name)
            if known and (sources := self._megatron_sources(known)):
                megatron[known] = sources
            else:
                unexplained.append(suffixes(name))
        used = {source for sources in megatron.values() for source in sources}
        if megatron:
            ties = self._megatron_by_config.ties(megatron.keys())
            used |= {source.name for _, *pair in ties for expr in pair for source in expr.sources()}
            # The rest is Megatron's too, and is looked up as it is.
            rest = [name for spellings in unexplained for name in spellings]
            return used.union(rest, *map(self._megatron_sources, rest)) & stored.keys()
        weights = [
            spellings
            for spellings in unexplained
            if not is_bookkeeping(spellings[0], None) or not stored.keys().isdisjoint(spellings)
        ]
        if self._is_torchtitan(name for spellings in weights for name in spellings):
            lookup = TorchtitanLayout(self.catalog).sources
            found = (next(filter(None, map(lookup, spellings)), ()) for spellings in weights)
            return used.union(*found) & stored.keys()
        whole = weights_among([spellings[0] for spellings in weights])
        layout = TransformersLayout(self.catalog, self._classes, list(map(suffixes, whole)))
        for spellings in weights:
            spellings += suffixes(weight_of(spellings[0]))
            used.update(next(filter(None, map(layout.sources, spellings)), ()))
        return used

    def keeps_name(self, name: str) -> bool:
        """Returns whether a tensor called `name` is sure to be the stored tensor of that name."""
        if name not in self.catalog.names:
            return False
        reference = self._classes.converts and self._classes.likeliest
        return not reference or reference.keeps(name)

    def rename(self, name: str) -> str:
        """Returns the name that the layout is to see for one of the state dict's names."""
        return self._after_renamer(renamed(self._renamer, name))

    def followed_by(self, rename: Callable[[str], str]) -> "Detector":
        """Returns a detector that renames once more, and shares what this one has worked out."""
        other = copy(self)
        other._after_renamer = rename
        return other

    def _stores_tensor(self, path: Path, value: object) -> bool:
        names = suffixes(".".join(path))
        return isinstance(value, torch.Tensor | Resolved) and any(
            n in self.catalog.names for n in names
        )

    def _is_torchtitan(self, names: Iterable[str]) -> bool:
        # A folder may hold a torchtitan model under its own names.
        unstored = (name for name in names if name not in self.catalog.names)
        return is_torchtitan(self._layout, self.catalog.config, unstored)

    @cached_property
    def _model_settings(self) -> MegatronSettings | None:
        return None if self._model is None else MegatronSettings.of(self._model)

    @cached_property
    def _owners(self) -> Owners | None:
        return Owners(chunks) if (chunks := chunks_of(self._model)) else None

    @cached_property
    def _megatron_by_config(self) -> MegatronLayout:
        return MegatronLayout(self.catalog, None)

    def _megatron_sources(self, name: str) -> list[str]:
        try:
            return self._megatron_by_config.sources(name)
        except Error:  # Raised again once the values are seen, if they are Megatron's.
            return []

    def _megatron_group(
        self, model_settings: MegatronSettings | None, local_tensors: list[LocalTensor]
    ) -> Group:
        if self._layout not in (None, "megatron"):
            raise Error(f"The state dict is a Megatron model's: leave out layout={self._layout!r}.")
        shapes = _shapes(local_tensors)
        # Only a live model tells whether it is tied.
        if (
            model_settings is None or (model_settings.tied is None and not model_settings.hybrid)
        ) and looks_hybrid(shapes):
            raise Error(
                "These are a HybridModel's keys, which count each layer twice. Pass the model "
                "itself, as in HFLoadPlanner(model=model) and HFSavePlanner(model=model)."
            )
        check_model_given(model_settings)
        return Group(MegatronLayout(self.catalog, model_settings, shapes), local_tensors)

    def _rank_groups(self, rank: RankLayout, items: Iterable[tuple[Path, object]]) -> list[Group]:
        """Returns the groups of a state dict that is laid out as one rank of another framework."""
        models: defaultdict[Path, tuple[list[LocalTensor], list[str]]] = defaultdict(
            lambda: ([], [])
        )
        for path, value in items:
            if is_megatron(value):
                raise Error(f"{path[-1]} says how it is sharded: leave out the rank's layout.")
            if found := rank.name_of(path[:-1], self.rename(path[-1])):
                (local_tensors, others), name = models[found[0]], found[1]
                if isinstance(value, torch.Tensor | Resolved):
                    local_tensors += (
                        replace(each, label=name) for each in _local_tensors(name, value)
                    )
                else:
                    others.append(name)
        return [Group(*rank.applied(self.catalog, held), rest) for held, rest in models.values()]

    def _plain_group(self, outer: Path, values: dict[str, object]) -> Group:
        """Returns the group of an innermost dict whose values are not Megatron's."""
        stored = self.catalog.names
        prefix = self._stored_prefix(outer, values)
        named = [(self.rename(prefix + key), value) for key, value in values.items()]
        tensors = [
            (name, value) for name, value in named if isinstance(value, torch.Tensor | Resolved)
        ]
        others = [name for name, value in named if not isinstance(value, torch.Tensor | Resolved)]

        # DCP's default planner has replaced Megatron's descriptions with None.
        erased = [n for n, v in named if v is None and (rule_for(n) or n.endswith(".weight"))]
        # Megatron-FSDP's DTensors have the whole shape, but gate and up alternate by TP rank.
        interleaved = [n for n, v in tensors if _is_on_megatrons_mesh(v) and _is_megatron_linear(n)]
        if erased or interleaved:
            raise Error(listing(MEGATRON_REMEDY, erased or interleaved))
        local_tensors = [local for name, value in tensors for local in _local_tensors(name, value)]
        layout: Layout
        if self._layout == "megatron":
            layout = MegatronLayout(self.catalog, self._model_settings, _shapes(local_tensors))
        elif self._layout == "plain":
            layout = PlainLayout(self.catalog)
        elif self._is_torchtitan(name for name, _ in tensors):
            layout = TorchtitanLayout(self.catalog, _shapes(local_tensors))
        else:
            # model.state_dict() of a Megatron model numbers layers and experts from 0 on each rank.
            local = [n for n, _ in tensors if _is_megatron_linear(n) and n not in stored]
            if local:
                raise Error(listing(MEGATRON_REMEDY, local))
            weights = weights_among([name for name, _ in tensors])
            layout = TransformersLayout(self.catalog, self._classes, [[n] for n in weights])
        return Group(layout, local_tensors, others, outer=outer)

    def _stored_prefix(self, outer: Path, keys: Iterable[str]) -> str:
        """Returns those of the outer keys that the checkpoint was saved with, as a prefix."""
        prefixes = ["".join(f"{key}." for key in outer[at:]) for at in range(len(outer), -1, -1)]
        stored = self.catalog.names
        found = [[p + k in stored or weight_of(p + k) in stored for k in keys] for p in prefixes]
        best = max(range(len(prefixes)), key=lambda at: (sum(found[at]), at))
        return prefixes[best] if 2 * sum(found[best]) > len(found[best]) else ""


def _global_name(flattened: str) -> str | None:
    """Returns the longest ending of a flattened name that one of Megatron's rules covers."""
    return flattened if rule_for(flattened) else next(filter(rule_for, suffixes(flattened)), None)


def _is_megatron_linear(name: str) -> bool:
    return ".linear_" in name and any(map(rule_for, suffixes(name)))


def _is_on_megatrons_mesh(value: object) -> bool:
    return isinstance(value, DTensor) and "dp_cp" in (value.device_mesh.mesh_dim_names or ())


def _shapes(local_tensors: list[LocalTensor]) -> dict[str, Shape]:
    return {shard.name: shard.shape for t in local_tensors for shard in t.shards if shard.name}


def _local_tensors(name: str, value: torch.Tensor | Resolved) -> list[LocalTensor]:
    if isinstance(value, Resolved):
        return [_renamed(local, lambda _: name) for local in value.local_tensors]
    return from_torch(name, value)


def _renamed(local: LocalTensor, rename: Callable[[str], str | None]) -> LocalTensor:
    if all(shard.name is None or rename(shard.name) == shard.name for shard in local.shards):
        return local
    return replace(local, shards=[s._replace(name=s.name and rename(s.name)) for s in local.shards])


Rename = Callable[[str], str]
_REMEDY = "Return the name unchanged to keep it; to skip a tensor, leave it out of the state dict."


def check_rename(rename: object) -> None:
    """Raises unless `rename` is None or can be called with a name."""
    if rename is None:
        return
    try:
        # Some built-in functions do not describe their parameters.
        with suppress(ValueError):
            inspect.signature(rename).bind("name")  # type: ignore[arg-type]
    except TypeError:
        what = "function cannot take one" if callable(rename) else f"is a {type(rename).__name__}"
        raise Error(
            f"rename must be a function that takes a name and returns one, and this {what}. For a "
            "dict of new names, pass rename=lambda name: names.get(name, name)."
        ) from None


def renamed(rename: Rename | None, name: str) -> str:
    """Returns the name that `rename` gives, and raises `Error` if it fails to give one."""
    if rename is None:
        return name
    try:
        result = rename(name)
    except Exception as cause:
        raise Error(
            f"rename raised {cause!r} for {name}, but must give a name. {_REMEDY}"
        ) from cause
    if not isinstance(result, str) or not result:
        raise Error(f"rename gave {result!r} for {name}, but must give a name. {_REMEDY}")
    return result

"""A family applied to one checkpoint: its roles as named, shaped tensors."""

import re
from collections.abc import Container, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

from dcp_hf.families.family import LAYER, Family, Sizes, Stack, Weight
from dcp_hf.pieces import Expr, Shape, Stored

_BASE_PREFIX = "model."
_MLP = ("gate", "up", "down")


class Place(NamedTuple):
    """Which instance of a role is meant."""

    param: str = "weight"
    layer: int | None = None
    expert: int | None = None


class Architecture:
    """`names` are the checkpoint's. They choose between spellings; shapes come from `config`."""

    def __init__(self, family: Family, config: Mapping[str, Any], names: Container[str]) -> None:
        self.family = family
        self.sizes = Sizes(family.sizes, config)
        self.tied = bool(config.get("tie_word_embeddings"))
        self._names = names
        # A base model (one without a head) is saved without the prefix.
        embedding = family.roles["embedding"].name.format(param="weight")
        self._bare = embedding not in names and embedding.removeprefix(_BASE_PREFIX) in names
        self._layer = re.compile(_pattern(self._spelled(LAYER)))

    def name(self, role: str, place: Place) -> str:
        return self._format(self.family.roles[role].name, place)

    def tensor(self, role: str, place: Place) -> Expr:
        """The role's tensor, wherever this checkpoint keeps it."""
        weight = self.family.roles[role]
        name, shape = self.name(role, place), weight.shape(self.sizes)
        if place.param == "bias":
            return Stored(name, shape[:1])
        if name not in self._names:
            if role == "head" and self.tied:
                return self.tensor("embedding", place)
            if role == "embedding" and self.tied and self.name("head", place) in self._names:
                return self.tensor("head", place)
            stack = weight.stack
            if stack and (stacked := self._format(stack.name, place)) in self._names:
                expert = Stored(stacked, self._stacked(shape, stack)).select(0, place.expert or 0)
                return expert.narrow(0, stack.part * shape[0], shape[0])
        return Stored(name, shape)

    def layer_of(self, name: str) -> int | None:
        match = self._layer.match(name)
        return int(match["layer"]) if match else None

    def shape_of(self, name: str) -> Shape | None:
        """The shape that `config.json` implies for a stored tensor; None if it plays no role."""
        for weight, stack, pattern in self._patterns:
            if match := pattern.fullmatch(name):
                shape = weight.shape(self.sizes)
                if stack:
                    return self._stacked(shape, stack)
                return shape[:1] if match.groupdict().get("param") == "bias" else shape
        return None

    def implied(self) -> Iterator[Stored]:
        """The tensors that `config.json` implies. A stack comes once for each of its parts."""
        family, sizes = self.family, self.sizes
        headed = "ForCausalLM" in str(sizes.config.get("architectures"))
        for role in ("embedding", "final_norm", *(["head"] if headed else [])):
            yield from self.tensor(role, Place()).sources()
        biased = family.biased(sizes)
        for layer in range(sizes.layers):
            routed = family.routed(sizes, layer)
            mlp = ("router", *family.beside_experts(sizes)) if routed else _MLP
            for role in ("attention_norm", "mlp_norm", *family.attention(sizes), *mlp):
                for param in ("weight", "bias") if role in biased else ("weight",):
                    yield from self.tensor(role, Place(param, layer)).sources()
            for expert in range(sizes.experts if routed else 0):
                for role in _MLP:
                    place = Place(layer=layer, expert=expert)
                    yield from self.tensor(f"expert_{role}", place).sources()

    def absent(self) -> Iterator[str]:
        """The checkpoint's gaps: what `config.json` implies and it lacks."""
        return (stored.name for stored in self.implied() if stored.name not in self._names)

    def optional(self, name: str) -> bool:
        """Whether a complete model may leave this tensor unread."""
        return self.optional_part(name) is not None

    def optional_part(self, name: str) -> str | None:
        """For an optional tensor, what it is part of. A model has all of a part, or none."""
        if any(fnmatchcase(name, glob) for glob in self.family.optional):
            return name
        layer = self.layer_of(name)
        if layer is None:
            return name if self.tied and name == self.name("head", Place()) else None
        return "MTP" if 0 <= layer - self.sizes.layers < self.sizes.mtp_layers else None

    @cached_property
    def _patterns(self) -> list[tuple[Weight, Stack | None, re.Pattern[str]]]:
        return [
            (weight, stack, re.compile(_pattern(self._spelled((stack or weight).name))))
            for weight in self.family.roles.values()
            for stack in {None, weight.stack}
        ]

    def _stacked(self, shape: Shape, stack: Stack) -> Shape:
        return (self.sizes.experts, stack.parts * shape[0], *shape[1:])

    def _spelled(self, template: str) -> str:
        return template.removeprefix(_BASE_PREFIX) if self._bare else template

    def _format(self, template: str, place: Place) -> str:
        param, layer, expert = place
        return self._spelled(template).format(param=param, layer=layer, expert=expert)


def _pattern(template: str) -> str:
    return template.replace(".", r"\.").format(
        layer=r"(?P<layer>[0-9]{1,9})",
        expert=r"(?P<expert>[0-9]{1,9})",
        param="(?P<param>weight|bias)",
    )

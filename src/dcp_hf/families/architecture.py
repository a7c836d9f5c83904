"""A family applied to one checkpoint: its roles as named, shaped tensors."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, NamedTuple

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import mtp
from dcp_hf.families.family import Family, Prefixes, Weight
from dcp_hf.model_config import Sizes
from dcp_hf.pieces import Expr, Shape, Stored

_MLP = ("gate", "up", "down")
_BLOCK = "{base}layers.{layer}."
_NUMBER = "[0-9]{1,9}"


class Place(NamedTuple):
    """Which instance of a role is meant. `layer` counts from 0 within its `stack`."""

    param: str = "weight"
    layer: int | None = None
    expert: int | None = None
    stack: Literal["decoder", "mtp", "tower"] = "decoder"


# The weight of a role that lies in no layer.
_OUTSIDE = Place()
_MAX_EXPERTS = 500_000


class Architecture:
    """The names in `catalog` choose between spellings. Shapes come from `config`."""

    def __init__(self, family: Family, config: model_config.Config, catalog: Catalog) -> None:
        self.family, self._catalog, self._names = family, catalog, catalog.names
        settings = {**family.defaults, **model_config.text_of(config), **family.constants}
        self.sizes = Sizes(family.sizes, settings, config)
        self._prefixes = self._choose_prefixes()._asdict()
        stated = model_config.ties(config) or [bool(settings.get("tie_word_embeddings"))]
        headless = bool(self._names) and self.name("head") not in self._names
        self.tied = any(stated) if family.tied_by_text or headless else stated[0]
        self._layer = re.compile(self._pattern(_BLOCK))
        self._mtp_apart = "{beyond}" not in family.mtp_block

    def name(self, role: str, place: Place = _OUTSIDE) -> str:
        return self._way(role, place)[1]

    def tensor(self, role: str, place: Place = _OUTSIDE) -> Expr:
        """The role's tensor as [out, in], wherever and however this checkpoint keeps it."""
        weight, name = self._way(role, place)
        if self.tied and name not in self._names and place.param == "weight":
            if role == "head":
                return self.tensor("embedding")
            if role == "embedding" and self.name("head") in self._names:
                return self.tensor("head")
        tensor: Expr = Stored(name, self._shape(weight, place))
        if weight.stacked:
            tensor = tensor.select(0, place.expert or 0)
        if place.param == "weight" and self._transposed(weight, place):
            tensor = tensor.transpose(0, 1)
        try:
            return weight.take(self.sizes, tensor) if weight.take else tensor
        except ValueError as misfit:
            raise Error(
                f"The sizes in config.json do not divide {name} into its parts ({misfit}): "
                "restore the model's own config.json."
            ) from None

    def place_of(self, name: str) -> Place | None:
        """The layer that a stored tensor lies in, if in any."""
        if match := self._layer.match(name):
            layer, beyond = int(match["layer"]), int(match["layer"]) - self.sizes.layers
            if not self._mtp_apart and 0 <= beyond < self.sizes.mtp_layers:
                return Place(layer=beyond, stack="mtp")
            return Place(layer=layer)
        if self._mtp_apart and (match := self._mtp_layer.match(name)):
            return Place(layer=int(match["layer"]), stack="mtp")
        return None

    def shape_of(self, name: str) -> Shape | None:
        """The shape that `config.json` implies for a stored tensor; None if it plays no role."""
        for role, weight, pattern in self._patterns:
            if (match := pattern.fullmatch(name)) and (role != "score" or self._classifies):
                param = "bias" if "bias" in (match.groupdict().get("param") or "") else "weight"
                return self._shape(weight, (self.place_of(name) or Place())._replace(param=param))
        return None

    def count_experts(self) -> int:
        """In a layer that has any. More in all layers than can be walked through are refused."""
        sizes = self.sizes
        routed = any(self.family.routed(sizes, layer) for layer in range(sizes.layers))
        experts = sizes.experts if routed else 0
        if (sizes.layers + sizes.mtp_layers) * experts > _MAX_EXPERTS:
            raise Error(
                f"config.json gives over {_MAX_EXPERTS:,} experts in all: restore the model's own "
                "config.json."
            )
        return experts

    def expected_tensors(self) -> Iterator[Stored]:
        """The language model's tensors that `config.json` implies. Fused ones come repeatedly."""
        family, sizes = self.family, self.sizes
        generates = re.search("ForCausalLM|ForConditionalGeneration", self._classes)
        heads = ["head"] if generates else ["score"] if self._classifies else []
        for role in ("embedding", "final_norm", *heads):
            yield from self.tensor(role).sources()
        if "ForTokenClassification" in self._classes:
            yield from self.tensor("score", Place("bias")).sources()
        biased = family.biased(sizes)
        for layer in range(sizes.layers):
            for role, expert in self._roles_in(layer):
                for param in ("weight", "bias") if role in biased else ("weight",):
                    yield from self.tensor(role, Place(param, layer, expert)).sources()

    implied = expected_tensors

    def absent(self) -> Iterator[str]:
        """The checkpoint's gaps: what `config.json` implies and it lacks."""
        yield from (
            stored.name for stored in self.expected_tensors() if stored.name not in self._names
        )
        yield from self.missing_towers()

    def missing_towers(self) -> Iterator[str]:
        """As globs."""
        for module, tower in self.family.towers.items():
            spellings = self.tower_prefixes(module)
            wanted = not tower.switch or self.sizes.whole.get(tower.switch, True)
            if wanted and not any(name.startswith(spellings) for name in self._names):
                yield spellings[-1] + "*"

    def nested(self, name: str) -> str:
        """Spells a stored name of a multimodal model with the prefixes that it has in memory."""
        family, base = self.family, self._prefixes["base"]
        nested = (each for each in family.prefixes if each.base.endswith("model.language_model."))
        if not family.towers or (prefixes := next(nested, None)) is None:
            return name
        for module, tower in family.towers.items():
            if stored := next(filter(name.startswith, self.tower_prefixes(module)), None):
                return tower.spellings[-1].format(**prefixes._asdict()) + name[len(stored) :]
        return prefixes.base + name[len(base) :] if name.startswith(base) else name

    def tower_prefixes(self, module: str) -> tuple[str, ...]:
        return tuple(each.format(**self._prefixes) for each in self.family.towers[module].spellings)

    def optional(self, name: str) -> bool:
        """Whether a complete model may leave this tensor unread."""
        return self.optional_part(name) is not None

    def optional_part(self, name: str) -> str | None:
        """For an optional tensor, what it is part of. A model has all of a part, or none."""
        if any(fnmatchcase(name, glob) for glob in self.family.optional):
            return name
        if (place := self.place_of(name)) and place.stack == "mtp":
            return name if self.mtp.original(name) else "MTP"
        if self._mtp_apart and name.startswith(mtp.APART):
            return "MTP"
        if self.tied and name == self.name("head"):
            return name
        towers = self.family.towers
        return next((each for each in towers if name.startswith(self.tower_prefixes(each))), None)

    @cached_property
    def mtp(self) -> mtp.MtpNames:
        head = self.name("embedding" if self.tied else "head")
        return mtp.MtpNames(self.sizes.layers, self._prefixes["base"], head, not self._mtp_apart)

    @cached_property
    def _classes(self) -> str:
        return str(self.sizes.whole.get("architectures"))

    @cached_property
    def _classifies(self) -> bool:
        return bool(re.search("For(?:Sequence|Token)Classification", self._classes))

    @cached_property
    def _mtp_layer(self) -> re.Pattern[str]:
        return re.compile(self._pattern(self.family.mtp_block))

    @cached_property
    def _patterns(self) -> list[tuple[str, Weight, re.Pattern[str]]]:
        blocks = [_BLOCK, *([self.family.mtp_block] if self._mtp_apart else ())]
        return [
            (role, weight, re.compile(self._pattern(template)))
            for role, declared in self.family.roles.items()
            for weight in declared.ways()
            for template in {weight.name.replace("{block}", block) for block in blocks}
        ]

    def _choose_prefixes(self) -> Prefixes:
        candidates = self.family.prefixes
        for role in ("embedding", "final_norm"):
            template = self.family.roles[role].name
            for each in candidates:
                if template.format(**each._asdict(), param="weight") in self._names:
                    return each
        return candidates[0]

    def _roles_in(self, layer: int) -> Iterator[tuple[str, int | None]]:
        family, sizes = self.family, self.sizes
        routed = family.routed(sizes, layer)
        mlp = ("router", *family.beside_experts(sizes)) if routed else _MLP
        yield from ((role, None) for role in (*family.norms, *family.attention(sizes, layer), *mlp))
        for expert in range(sizes.experts if routed else 0):
            yield from ((f"expert_{role}", expert) for role in _MLP)

    def _way(self, role: str, place: Place) -> tuple[Weight, str]:
        declared = self.family.roles[role]
        name = self._format(declared.name, place)
        if declared.otherwise and name not in self._names:
            for weight in declared.otherwise.ways():
                if (other := self._format(weight.name, place)) in self._names:
                    return weight, other
        return declared, name

    def _shape(self, weight: Weight, place: Place) -> Shape:
        shape = weight.shape(self.sizes)
        if place.param == "bias":
            shape = shape[:1]
        elif self._transposed(weight, place):
            shape = shape[::-1]
        return (self.sizes.experts, *shape) if weight.stacked else shape

    def _transposed(self, weight: Weight, place: Place) -> bool:
        """A square tensor cannot tell. Those of a layer lie alike, and not all can be square."""
        for witness in self._turnable if weight.either else ():
            name, (rows, columns) = self._format(witness.name, place), witness.shape(self.sizes)
            if rows != columns and name in self._names:
                return self._catalog.info(name).shape[-2:] != (rows, columns)
        return weight.transposed

    @cached_property
    def _turnable(self) -> list[Weight]:
        return [way for each in self.family.roles.values() for way in each.ways() if way.either]

    def _format(self, template: str, place: Place) -> str:
        param, layer, expert, stack = place
        fields = {**self._prefixes, "layer": layer}
        if stack == "mtp":
            block = self.family.mtp_block.format(**fields, beyond=self.sizes.layers + (layer or 0))
        else:
            block = f"{self._prefixes['base']}layers.{layer}."
        suffix = "_bias" if param == "bias" else ""
        name = template.format(**fields, block=block, expert=expert, param=param, _bias=suffix)
        # A role that has no spelling for a bias must not answer with its weight.
        return name if "bias" in name or not suffix else f"{name}.bias"

    def _pattern(self, template: str) -> str:
        return template.replace(".", r"\.").format(
            **{key: re.escape(prefix) for key, prefix in self._prefixes.items()},
            layer=f"(?P<layer>{_NUMBER})",
            expert=_NUMBER,
            param="(?P<param>weight|bias)",
            _bias="(?P<param>_bias)?",
        )

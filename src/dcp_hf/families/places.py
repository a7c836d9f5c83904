"""This module finds a stored tensor's layer and role from its name."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

from dcp_hf.families.family import Family, Weight
from dcp_hf.model_config import Sizes

NUMBER = "[0-9]{1,9}"
_DECODER_BLOCK = "{base}{layers}.{layer}."


class Place(NamedTuple):
    """A `Place` picks one instance of a role: its weight or bias, in one layer and one expert."""

    param: str = "weight"
    # Layers are counted from 0 within their `stack`.
    layer: int | None = None
    expert: int | None = None
    stack: Literal["decoder", "mtp", "tower"] = "decoder"


class NameParser:
    """A `NameParser` matches names against a family's templates, with one checkpoint's prefixes.

    Attributes:
        mtp_trails: Whether MTP layers are numbered on from the decoder's layers.
        is_classifier: Whether the model has a classification head.
    """

    def __init__(self, family: Family, sizes: Sizes, prefixes: Mapping[str, str]) -> None:
        self.family, self.sizes, self._prefixes = family, sizes, prefixes
        self.mtp_trails = "{beyond}" in family.mtp_block
        classes = str(sizes.whole.get("architectures"))
        self.is_classifier = bool(re.search("For(?:Sequence|Token)Classification", classes))
        self._decoder_layer = re.compile(self._pattern(_DECODER_BLOCK))

    def place_of(self, name: str) -> Place | None:
        """Returns the layer that a stored tensor belongs to, or None if it is in no layer."""
        if match := self._decoder_layer.match(name):
            layer = int(match["layer"])
            mtp_layer = layer - self.sizes.layers
            if self.mtp_trails and 0 <= mtp_layer < self.sizes.mtp_layers:
                return Place(layer=mtp_layer, stack="mtp")
            return Place(layer=layer)
        if not self.mtp_trails and (match := self._mtp_layer.match(name)):
            return Place(layer=int(match["layer"]), stack="mtp")
        for pattern, offset in self._numbered_outside_layers:
            if match := pattern.fullmatch(name):
                return Place(layer=int(match["layer"]) + offset)
        return None

    def layer_number(self, place: Place) -> int | None:
        """Returns a layer's number in the language model, where MTP layers follow the others."""
        if place.layer is None or place.stack == "tower":
            return None
        return place.layer + (self.sizes.layers if place.stack == "mtp" else 0)

    def role_of(self, name: str) -> tuple[str, Weight, str] | None:
        """Returns a stored tensor's first role, its `Weight`, and "weight" or "bias".

        Where layers of different kinds use one name, it is a role that the tensor's layer has.
        """
        first = None
        for role, weight, pattern in self._role_patterns:
            if (match := pattern.fullmatch(name)) and (role != "score" or self.is_classifier):
                fields = match.groupdict()
                if "second_pool" in fields and int(fields["second_pool"]) < self.sizes.experts:
                    continue
                is_bias = "bias" in (fields.get("param") or "")
                found = role, weight, "bias" if is_bias else "weight"
                if weight.name not in self._reused_names or self._layer_has(role, name):
                    return found
                first = first or found
        return first

    def _layer_has(self, role: str, name: str) -> bool:
        """Tells whether the layer that a stored tensor belongs to has a role."""
        layer = self.layer_number(self.place_of(name) or Place())
        return layer is not None and role in self.family.layer_roles(self.sizes, layer)

    @cached_property
    def _reused_names(self) -> set[str]:
        """The templates that name different tensors. Roles that share a tensor share its shape."""
        weights = (each for first in self.family.roles.values() for each in first.alternatives())
        counts = Counter(name for name, _ in {(each.name, each.shape) for each in weights})
        return {name for name, count in counts.items() if count > 1}

    @cached_property
    def _role_patterns(self) -> list[tuple[str, Weight, re.Pattern[str]]]:
        blocks = [_DECODER_BLOCK, *(() if self.mtp_trails else [self.family.mtp_block])]
        # The names of a second pool's experts also match the first pool's patterns.
        roles = sorted(self.family.roles.items(), key=lambda r: "{second_pool}" not in r[1].name)
        return [
            (role, weight, re.compile(self._pattern(template)))
            for role, preferred in roles
            for weight in preferred.alternatives()
            for name in filter(None, (weight.name, weight.in_mtp))
            for template in {name.replace("{block}", block) for block in blocks}
        ]

    @cached_property
    def _numbered_outside_layers(self) -> list[tuple[re.Pattern[str], int]]:
        """The patterns of layers' tensors that are stored apart, with their numbers' offsets."""
        templates = (weight.name for weight in self.family.roles.values())
        return [
            (re.compile(self._pattern(template)), int("{previous}" in template))
            for template in templates
            if template.startswith("{base}") and template.endswith(("{layer}", "{previous}"))
        ]

    @cached_property
    def _mtp_layer(self) -> re.Pattern[str]:
        return re.compile(self._pattern(self.family.mtp_block))

    def _pattern(self, template: str) -> str:
        """Returns a regular expression for all the names that a template can give."""
        return template.replace(".", r"\.").format(
            **{key: re.escape(prefix) for key, prefix in self._prefixes.items()},
            **dict.fromkeys(("layer", "previous"), f"(?P<layer>{NUMBER})"),
            second_pool=f"(?P<second_pool>{NUMBER})",
            expert=NUMBER,
            part=NUMBER,
            param="(?P<param>weight|bias)",
            _bias="(?P<param>_bias)?",
        )

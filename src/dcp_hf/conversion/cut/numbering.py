"""This module gives the numbers that a cut model's layers and experts have in names."""

import re
from collections.abc import Mapping
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.families import Architecture

# In quantization settings a module is named exactly, by a glob or by a regular expression.
_LAYER = re.compile(r"\blayers\\?\.([0-9]{1,9})(?![0-9])")
_SOME_LAYERS = re.compile(r"\blayers\\?\.[(\[](?!0-9\][+*])[^.]*[0-9]")
_BEFORE_EXPERT = re.compile(r"(\w+\.?)\{expert\}")


class Numbering:
    """A `Numbering` keeps the first `layers` layers and `experts` experts of the model `old`.

    MTP layers that are numbered on from the decoder's move up.
    """

    def __init__(self, old: Architecture, layers: int, experts: int | None) -> None:
        self._old, self._layers, self._experts = old, layers, experts
        templates = (each.name for w in old.family.roles.values() for each in w.alternatives())
        words = {word for template in templates for word in _BEFORE_EXPERT.findall(template)}
        words = {re.escape(word).replace(r"\.", r"\\?\.") for word in words | {"experts."}}
        self._expert = re.compile(rf"\b(?:{'|'.join(sorted(words))})([0-9]{{1,9}})(?![0-9])")
        towers = (p for module in old.family.towers for p in (module, *old.tower_prefixes(module)))
        # These parts count their own layers.
        self._apart = {"mtp", *(prefix.rstrip(".").rpartition(".")[2] for prefix in towers)}
        self._moves_mtp = layers < old.sizes.layers and old.mtp.trailing
        self._moves_mtp = self._moves_mtp and bool(old.sizes.mtp_layers)

    def layer(self, number: int) -> int | None:
        """Returns a layer's new number, or None if it is left out."""
        if (beyond := number - self._old.sizes.layers) >= 0:
            return self._layers + beyond
        return number if number < self._layers else None

    def tensor(self, name: str) -> str | None:
        """Returns a stored tensor's new name, or None if it is left out."""
        if (place := self._old.place_of(name)) is None or place.layer is None:
            return name
        if place.stack == "decoder" or self._old.mtp.trailing:
            number = place.layer + self._old.sizes.layers * (place.stack == "mtp")
            if (new := self.layer(number)) is None:
                return None
            name = name.replace(f".{number}.", f".{new}.", 1)
        return self._with_expert(name)

    def settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns quantization settings that name the modules of the cut model."""
        named = ((self._module(key), value) for key, value in settings.items())
        return {key: self._setting(value) for key, value in named if key is not None}

    def _setting(self, value: object) -> object:
        if isinstance(value, dict):
            return self.settings(value)
        if not isinstance(value, list):
            return value
        entries = (self._module(e) if isinstance(e, str) else self._setting(e) for e in value)
        return [new for old, new in zip(value, entries, strict=True) if new is not None or not old]

    def _module(self, pattern: str) -> str | None:
        """Returns a pattern with its new numbers, or None if it names only what is left out."""
        before = pattern.partition("layers")[0]
        if any(part in before for part in self._apart):
            return self._with_expert(pattern) if "mtp" in before else pattern
        if self._moves_mtp and _SOME_LAYERS.search(pattern):
            raise Error(
                f"The quantization settings choose layers by {pattern!r}, which cannot be "
                "renumbered for the MTP layers: dequantize the checkpoint, and then cut that."
            )
        if match := _LAYER.search(pattern):
            if (new := self.layer(int(match[1]))) is None:
                return None
            pattern = _with_number(match, new)
        return self._with_expert(pattern)

    def _with_expert(self, name: str) -> str | None:
        if self._experts is None or not (match := self._expert.search(name)):
            return name
        # A second pool of experts is numbered on from the first.
        pool, expert = divmod(int(match[1]), self._old.sizes.experts)
        return (
            _with_number(match, pool * self._experts + expert) if expert < self._experts else None
        )


def _with_number(match: re.Match[str], number: int) -> str:
    return f"{match.string[: match.start(1)]}{number}{match.string[match.end(1) :]}"

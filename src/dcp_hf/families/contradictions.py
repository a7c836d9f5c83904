"""This module finds the fields of `config.json` that a tensor's shape or absence contradicts.

A family's tensors are functions of the config. So each number and switch in the config is changed
in turn. A field is named if that changes a dimension in which the tensor differs, or the reason why
an absent tensor is expected.
"""

import json
import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any

from dcp_hf import model_config
from dcp_hf.catalog import Catalog
from dcp_hf.errors import Error
from dcp_hf.families import registry
from dcp_hf.families.architecture import Architecture, architecture_of
from dcp_hf.model_config import Config
from dcp_hf.pieces import Shape

# These bound the work for a damaged config. Published ones have under a third as many numbers.
_MAX_FIELDS, _MAX_DEPTH = 400, 4
_DIGITS = re.compile("[0-9]+")
_EXPERT = re.compile(r"\.experts\.([0-9]{1,9})\.")

_Path = tuple[str, ...]


class Contradictions:
    """A `Contradictions` words the errors for one checkpoint. It does no work before the first."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: dict[Hashable, str] = {}

    def describe(self, name: str, shape: Shape, implied: Shape) -> str:
        """Returns a line that gives a tensor's shape, the one it should have, and the reason."""
        return f"{name} is {shape}, not {implied}{self.reason(name, shape, implied)}"

    def reason(self, name: str, shape: Shape, implied: Shape) -> str:
        """Returns the end of a sentence that names the fields, or nothing if none is found."""
        return self._worded(name, (shape, implied), self._fields(name, shape, implied))

    def absent(self, name: str) -> str:
        """Returns the name of a tensor that the checkpoint lacks, with the fields that imply it."""
        with suppress(Error):
            count = self._exceeded_count(name)
            return name + self._worded(name, count, self._implying(name, count))
        return name

    def _worded(self, name: str, fault: Hashable, found: Iterator[str]) -> str:
        # All layers and experts have the same reason, and there may be 100,000 of them.
        if (key := (_DIGITS.sub("", name), fault)) not in self._known:
            fields: list[str] = []
            with suppress(Error):
                fields += found
            self._known[key] = f" (from {', '.join(fields)})" if fields else ""
        return self._known[key]

    def _exceeded_count(self, name: str) -> str | None:
        """Returns the size that gives the tensor a higher number than any stored tensor has."""
        architecture = self._architecture
        if architecture is None or (place := architecture.place_of(name)) is None:
            return None
        layers, experts = self._stored_numbers
        if (place.stack, place.layer) not in layers:
            return "mtp_layers" if place.stack == "mtp" else "layers"
        expert = _EXPERT.search(name)
        return "experts" if expert and experts and int(expert[1]) not in experts else None

    @cached_property
    def _stored_numbers(self) -> tuple[set[tuple[str, int | None]], set[int]]:
        """The layers and the experts of which the checkpoint has any tensor."""
        assert self._architecture is not None
        places = filter(None, map(self._architecture.place_of, self._catalog.names))
        experts = filter(None, map(_EXPERT.search, self._catalog.names))
        return {(p.stack, p.layer) for p in places}, {int(match[1]) for match in experts}

    def _implying(self, name: str, count: str | None) -> Iterator[str]:
        if (architecture := self._architecture) is None or not architecture.implies(name):
            return
        for field, changed in self._variants:
            with suppress(Error):
                if count is None and not changed.implies(name):
                    yield field
                if count and getattr(changed.sizes, count) != getattr(architecture.sizes, count):
                    yield field

    def _fields(self, name: str, shape: Shape, implied: Shape) -> Iterator[str]:
        if self._architecture is None or self._architecture.shape_of(name) != implied:
            return
        wrong = [n for n, (a, b) in enumerate(zip_longest(shape, implied)) if a != b]
        for field, changed in self._variants:
            with suppress(Error):
                other = changed.shape_of(name) or implied
                if any(other[n : n + 1] != implied[n : n + 1] for n in wrong):
                    yield field

    @cached_property
    def _architecture(self) -> Architecture | None:
        return architecture_of(self._catalog)

    @cached_property
    def _variants(self) -> list[tuple[str, Architecture]]:
        """Each field with its value, and the architecture in which that value is another."""
        config, variants = self._catalog.config, []
        family = registry.find_for(config)
        assert family is not None
        text = model_config.text_of(config)
        changes = [
            (f"{'.'.join(path)}={json.dumps(value)}", _with_value(config, path, _other(value)))
            for path, value in islice(_numbers(config, ()), _MAX_FIELDS)
        ]
        changes += (
            (
                f"{key}={json.dumps(value)} by default",
                model_config.with_text(config, {key: _other(value)}),
            )
            for key, value in family.defaults.items()
            if isinstance(value, int) and key not in text
        )
        for field, changed in changes:
            with suppress(Error):
                variants.append((field, Architecture(family, changed, self._catalog)))
        return variants


def _other(value: int) -> int:
    return not value if isinstance(value, bool) else 2 * value or 1


def _numbers(config: Config, path: _Path) -> Iterator[tuple[_Path, int]]:
    """Yields the whole numbers and switches in a config and its objects, the outermost first."""
    yield from (((*path, key), value) for key, value in config.items() if isinstance(value, int))
    for key, value in config.items() if len(path) < _MAX_DEPTH else ():
        if isinstance(value, Mapping):
            yield from _numbers(value, (*path, key))


def _with_value(config: Config, path: _Path, value: int) -> dict[str, Any]:
    key, rest = path[0], path[1:]
    return {**config, key: _with_value(config[key], rest, value) if rest else value}

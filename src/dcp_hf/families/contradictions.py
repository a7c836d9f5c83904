"""This module finds the fields of `config.json` that a stored tensor's shape contradicts.

A family's shapes are functions of the config. So each number in the config is changed in turn, and
a field is named if that changes a dimension in which the tensor differs.
"""

import re
from collections.abc import Iterator, Mapping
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

_Path = tuple[str, ...]


class Contradictions:
    """A `Contradictions` words the errors for one checkpoint. It does no work before the first."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._known: dict[tuple[str, Shape, Shape], str] = {}

    def describe(self, name: str, shape: Shape, implied: Shape) -> str:
        """Returns a line that gives a tensor's shape, the one it should have, and the reason."""
        return f"{name} is {shape}, not {implied}{self.reason(name, shape, implied)}"

    def reason(self, name: str, shape: Shape, implied: Shape) -> str:
        """Returns the end of a sentence that names the fields, or nothing if none is found."""
        # All layers and experts have the same reason, and there may be 100,000 of them.
        if (key := (_DIGITS.sub("", name), shape, implied)) not in self._known:
            fields: list[str] = []
            with suppress(Error):
                fields += self._fields(name, shape, implied)
            self._known[key] = f" (from {', '.join(fields)})" if fields else ""
        return self._known[key]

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
        """Each field with its value, and the architecture in which that value is larger."""
        config, variants = self._catalog.config, []
        family = registry.find_for(config)
        assert family is not None
        text = model_config.text_of(config)
        changes = [
            (f"{'.'.join(path)}={value}", _with_value(config, path, 2 * value or 1))
            for path, value in islice(_numbers(config, ()), _MAX_FIELDS)
        ]
        changes += (
            (f"{key}={value} by default", model_config.with_text(config, {key: 2 * value or 1}))
            for key, value in family.defaults.items()
            if type(value) is int and key not in text
        )
        for field, changed in changes:
            with suppress(Error):
                variants.append((field, Architecture(family, changed, self._catalog)))
        return variants


def _numbers(config: Config, path: _Path) -> Iterator[tuple[_Path, int]]:
    """Yields the whole numbers in a config and in its nested objects, the outermost first."""
    yield from (((*path, key), value) for key, value in config.items() if type(value) is int)
    for key, value in config.items() if len(path) < _MAX_DEPTH else ():
        if isinstance(value, Mapping):
            yield from _numbers(value, (*path, key))


def _with_value(config: Config, path: _Path, value: int) -> dict[str, Any]:
    key, rest = path[0], path[1:]
    return {**config, key: _with_value(config[key], rest, value) if rest else value}

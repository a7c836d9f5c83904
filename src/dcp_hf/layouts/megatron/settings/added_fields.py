"""This module compares the fields that bridges add to a model's config, as `SETTINGS` lists them.

Among megatron-core's settings, each is named "config." and its field.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

from dcp_hf.families import Family, Sizes
from dcp_hf.layouts.megatron.modules.rule import Setting
from dcp_hf.layouts.megatron.rules import SETTINGS

_PREFIX = "config."
# Among the settings, this one lists the added fields that apply to the family.
_APPLICABLE = "added fields"


def read(config: object) -> dict[str, Any]:
    """Returns the added fields that a model's config has."""
    found: dict[str, Any] = {}
    for setting in SETTINGS:
        with suppress(AttributeError):
            found[_PREFIX + setting.field] = attrgetter(setting.field)(config)
    return found


def expected(family: Family, sizes: Sizes) -> dict[str, Any]:
    """Returns the values that `config.json` gives the added fields."""
    values = {_PREFIX + each.field: _value(each, family, sizes) for each in _applicable(family)}
    return values | {_APPLICABLE: tuple(values)}


def among(expected: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the setting that limits a comparison to the added fields which the model has."""
    return {_APPLICABLE: tuple(name for name in expected[_APPLICABLE] if name in known)}


def canonical(values: Mapping[str, Any]) -> dict[str, Any]:
    """Selects the added fields from all of a model's settings."""
    return {name: values[name] for name in values[_APPLICABLE]}


def proposals(form: Mapping[str, Any], family: Family, sizes: Sizes) -> Iterator[dict[str, Any]]:
    """Yields the fields of `config.json` that give the added fields the values in `form`."""
    plain = (each for each in _applicable(family) if not each.value)
    held = ((each, form[_PREFIX + each.field]) for each in plain if _PREFIX + each.field in form)
    yield {
        each.key: list(value) if isinstance(value, tuple) else value
        for each, value in held
        if each.key in family.defaults and value != _value(each, family, sizes)
    }


def _applicable(family: Family) -> Iterator[Setting]:
    declared = (family.defaults, family.constants, family.sizes)
    return (each for each in SETTINGS if any(each.key in keys for keys in declared))


def _value(setting: Setting, family: Family, sizes: Sizes) -> Any:
    if setting.value:
        return setting.value(sizes)
    return getattr(sizes, setting.key) if setting.key in family.sizes else sizes.config[setting.key]

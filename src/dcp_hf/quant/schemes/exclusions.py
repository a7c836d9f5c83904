"""This module adds modules to those that quantization settings list as not quantized."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from dcp_hf.quant.schemes import settings_in


def settings_excluding(
    settings: Mapping[str, Any], keys: tuple[str, ...], modules: Iterable[str]
) -> dict[str, Any]:
    """Returns the settings with `modules` listed too. `keys` are the scheme's `exclusions`."""
    if isinstance(inner := settings.get("quantization"), dict):
        # This is ModelOpt's older form, whose own key is the last of its scheme's.
        return {**settings, "quantization": settings_excluding(inner, keys[::-1], modules)}
    present = [key for key in keys if isinstance(settings.get(key), list)]
    amended, names = dict(settings), sorted(modules)
    for key in present or keys[:1]:
        # A list replaces the loaders' default, which is the head.
        listed = settings[key] if present else ["lm_head"]
        added = [name for name in names if not any(fnmatchcase(name, str(g)) for g in listed)]
        amended[key] = [*listed, *added]
    # ModelOpt's mixed precision also lists the modules that are quantized.
    if isinstance(layers := settings.get("quantized_layers"), dict):
        amended["quantized_layers"] = {n: each for n, each in layers.items() if n not in names}
    return amended


def config_excluding(
    config: Mapping[str, Any], keys: tuple[str, ...], modules: Iterable[str]
) -> Mapping[str, Any]:
    """Returns a model's config with `settings_excluding` applied to any settings that it has."""
    if not isinstance(settings := settings_in(config), dict):
        return config
    amended = settings_excluding(settings, keys, modules)

    def replaced(section: Mapping[str, Any]) -> dict[str, Any]:
        return {key: amended if value == settings else value for key, value in section.items()}

    text = config.get("text_config")
    return replaced(config) | ({"text_config": replaced(text)} if isinstance(text, dict) else {})

"""This module edits quantization settings, so that they promise no scale that the files lack."""

from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from dcp_hf.model_config import inner_key
from dcp_hf.quant.schemes import settings_in

# An `Edit` returns a changed copy of quantization settings.
Edit = Callable[[Mapping[str, Any]], dict[str, Any]]


def settings_edited(
    settings: Mapping[str, Any], edit: Edit, keys: tuple[str, ...], in_float: Collection[str]
) -> dict[str, Any]:
    """Returns the settings after `edit`, with the modules `in_float` listed as not quantized.

    `keys` are the scheme's `exclusions`.
    """
    if isinstance(inner := settings.get("quantization"), dict):
        # This is ModelOpt's older form, whose own key is the last of its scheme's.
        return {**settings, "quantization": settings_edited(inner, edit, keys[::-1], in_float)}
    return _excluding(edit(settings), keys, in_float) if in_float else edit(settings)


def _excluding(
    settings: Mapping[str, Any], keys: tuple[str, ...], modules: Collection[str]
) -> dict[str, Any]:
    """Returns the settings with `modules` added to the list under one of `keys`."""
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


def with_float_cache(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings without their scheme for the KV cache."""
    keys = ("kv_cache_scheme", "kv_cache_quant_algo")
    return {key: None if key in keys else value for key, value in settings.items()}


def with_dynamic_inputs(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings with each token's scale computed, where inputs had a stored one."""
    amended = dict(settings)
    if settings.get("quant_algo") == "FP8":
        amended["quant_algo"] = "FP8_PER_CHANNEL_PER_TOKEN"
    if settings.get("activation_scheme") == "static":
        amended["activation_scheme"] = "dynamic"
    if isinstance(groups := settings.get("config_groups"), dict):
        amended["config_groups"] = groups = dict(groups)
        for name, group in groups.items():
            inputs = group.get("input_activations") if isinstance(group, dict) else None
            if isinstance(inputs, dict) and not inputs.get("dynamic"):
                dynamic = inputs | {"dynamic": True, "strategy": "token", "observer": None}
                groups[name] = group | {"input_activations": dynamic}
    return amended


def config_edited(config: Mapping[str, Any], edit: Edit) -> Mapping[str, Any]:
    """Returns a model's config with `edit` applied to any quantization settings that it has."""
    if not isinstance(settings := settings_in(config), dict):
        return config
    amended = edit(settings)

    def replaced(level: Mapping[str, Any]) -> dict[str, Any]:
        edited = {key: amended if value == settings else value for key, value in level.items()}
        return edited | ({inner: replaced(level[inner])} if (inner := inner_key(level)) else {})

    return replaced(config)

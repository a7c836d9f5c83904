"""This module makes a save's `config.json` describe what a live transformers model computes.

It is used only if the caller passes the model, as in `HFSavePlanner(model=model)`.
"""

from collections.abc import Mapping
from typing import Any

from dcp_hf.config_overrides.overrides import Overrides
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.transformers.settings import ModelConfig

_CANNOT_AMEND = (
    "The source's config.json cannot be amended to describe the model. Pass "
    "HFWriter(config=model.config) to replace it:"
)
_CONTRADICTED = (
    "HFWriter(config=...) does not describe what the model computes. Correct it; or to save other "
    "settings on purpose, leave model= out of HFSavePlanner:"
)
_NOT_SENT = (
    "The model's config differs from the source's, by which the engine computes, and a sync sends "
    "no new one. Build the engine with the model's values, and state them in config={...}:"
)


def check_sync_config(
    model: ModelConfig, source: Mapping[str, Any], overrides: Overrides | None
) -> None:
    """Refuses to send weights to an inference engine that would compute other logits with them."""
    if source and (differences := model.differences(_applied(overrides, source))):
        raise Error(listing(_NOT_SENT, map(str, differences)))


def with_model_settings(
    model: ModelConfig, source: Mapping[str, Any], overrides: Overrides | None
) -> Mapping[str, Any]:
    """Returns the source's config with the model's settings. `overrides` are not applied yet.

    It raises if the overrides contradict the model.
    """
    config = source if overrides and overrides.whole else _amended(source, model)
    if overrides and overrides.fields and (wrong := model.differences(overrides.apply(config))):
        raise Error(listing(_CONTRADICTED, map(str, wrong)))
    return config


def _applied(overrides: Overrides | None, config: Mapping[str, Any]) -> dict[str, Any]:
    return (overrides or Overrides.of({})).apply(config)


def _amended(source: Mapping[str, Any], model: ModelConfig) -> Mapping[str, Any]:
    """Returns the source's config with only those fields changed in which the model differs."""
    if not source:
        return model.written
    differences = model.differences(source, saving=True)
    if differences and all(difference.path[-1] != "model_type" for difference in differences):
        fields: dict[str, Any] = {}
        for (*outer_keys, key), value, _ in differences:
            level = fields
            for outer_key in outer_keys:
                level = level.setdefault(outer_key, {})
            level[key] = value
        source = Overrides.of(fields).apply(source)
        differences = model.differences(source)
    if differences:
        raise Error(listing(_CANNOT_AMEND, map(str, differences)))
    return source

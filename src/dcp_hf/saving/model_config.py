"""Makes the `config.json` of a save say what a transformers model computes."""

from collections.abc import Mapping
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.transformers.settings import ModelConfig
from dcp_hf.saving.settings import Overrides

_UNSAID = (
    "The source's config.json cannot be amended to describe the model. Pass "
    "HFWriter(config=model.config) to replace it:"
)
_CONTRADICTED = (
    "HFWriter(config=...) does not describe what the model computes. Correct it; or to save other "
    "settings on purpose, leave model= out of HFSavePlanner:"
)
_UNSENT = (
    "The model's config differs from the source's, by which the engine computes, and a sync sends "
    "no new one. Build the engine with the model's values, and state them in config={...}:"
)


def check_sync(model: ModelConfig | None, source: Mapping[str, Any], overrides: Overrides) -> None:
    """Refuses to send weights to an engine that would compute other logits with them."""
    if model and source and (differences := model.differences(overrides.apply(source))):
        raise Error(listing(_UNSENT, map(str, differences)))


def following(
    model: ModelConfig | None, source: Mapping[str, Any], overrides: Overrides
) -> Mapping[str, Any]:
    """Gives the source's config with the model's settings, for `overrides` to be applied to."""
    if model is None:
        return source
    described = source if overrides.whole else _amended(source, model)
    if overrides.fields and (differences := model.differences(overrides.apply(described))):
        raise Error(listing(_CONTRADICTED, map(str, differences)))
    return described


def _amended(source: Mapping[str, Any], model: ModelConfig) -> Mapping[str, Any]:
    if not source:
        return model.written
    differences = model.differences(source, saving=True)
    if differences and all(each.path[-1] != "model_type" for each in differences):
        fields: dict[str, Any] = {}
        for (*parts, key), value, _ in differences:
            level = fields
            for part in parts:
                level = level.setdefault(part, {})
            level[key] = value
        source = Overrides.of(fields).apply(source)
        differences = model.differences(source)
    if differences:
        raise Error(listing(_UNSAID, map(str, differences)))
    return source

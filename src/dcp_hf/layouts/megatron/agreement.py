"""This module makes a model and `config.json` agree.

A load refuses a model that differs from the config, and a save writes the model's settings into it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dcp_hf.catalog import Listed
from dcp_hf.errors import Error, listing
from dcp_hf.families import Architecture, Place, architecture_of
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.megatron.settings import comparison
from dcp_hf.layouts.megatron.settings.new_config import new_config


def check_agreement(
    architecture: Architecture, config: Mapping[str, Any], model_settings: MegatronSettings
) -> None:
    """Raises unless the model has the config's sizes, and computes what the config describes."""
    if contradictions := list(_contradictions(architecture, model_settings)):
        heading = "The model contradicts the checkpoint. Build it with the checkpoint's sizes:"
        raise Error(listing(heading, contradictions))
    if model_settings.compute:
        comparison.check_model(config, model_settings.compute)


def config_for_model(
    config: Mapping[str, Any], stages: Sequence[MegatronSettings], stated: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the config with the settings that the model's pipeline stages compute with.

    Raises if config.json cannot express them, or if the caller's `stated` fields contradict them.
    """
    architecture = architecture_of(Listed({}, config))
    # Different sizes mean a different model, for which `check_agreement` has a better message.
    if architecture is None or any(any(_contradictions(architecture, stage)) for stage in stages):
        return dict(config)
    distinct = dict.fromkeys(stage.compute for stage in stages if stage.compute)
    return comparison.describe_model(config, list(distinct), stated)


def config_from_settings(stages: Sequence[MegatronSettings]) -> dict[str, Any]:
    """Returns a config for a model that has no source, or nothing if its settings are unknown."""
    if not (structure := next((stage.structure for stage in stages if stage.structure), None)):
        return {}
    distinct = dict.fromkeys(stage.compute for stage in stages if stage.compute)
    return new_config(dict(structure), list(distinct))


def _contradictions(architecture: Architecture, model_settings: MegatronSettings) -> Iterator[str]:
    """Describes each way in which the model's weights cannot be the checkpoint's."""
    sizes = architecture.sizes
    for field, size, value in model_settings.sizes:
        if (expected := getattr(sizes, size, "none")) != value:
            yield f"{field} is {value}, but config.json gives {expected}"
    if model_settings.rotary_interleaved not in (None, needed := bool(sizes.rope_interleaved)):
        yield f"rotary_interleaved is {not needed}, but this family's weights need {needed}"
    first, second = (
        architecture.name("mtp_projection", Place(layer=n, stack="mtp")) for n in (0, 1)
    )
    if model_settings.mtp_layers > 1 and first == second:
        count = model_settings.mtp_layers
        yield f"mtp_num_layers is {count}, but the files have one MTP projection"

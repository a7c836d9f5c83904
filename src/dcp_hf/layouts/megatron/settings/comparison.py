"""This module compares a model's settings with `config.json`, and reconciles the two."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from dcp_hf.config_overrides.fields import overridden
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.megatron.settings import activations, added_fields, by_layer
from dcp_hf.layouts.megatron.settings.components import COMPONENTS, Fields
from dcp_hf.layouts.megatron.settings.live import ComputeSettings
from dcp_hf.layouts.megatron.settings.rope import Rope
from dcp_hf.layouts.megatron.settings.translation import Translation, translate
from dcp_hf.model_config import Config

_DIFFERS = "The Megatron model would not compute what config.json describes:"
_REBUILD = "Build it with the settings that dcp_hf.megatron.config(path) gives"
_SUPPLY = (
    "No setting of megatron-core's computes that. Build the model with "
    "dcp_hf.megatron.config(path, strict=False) and a module of your own for its {}"
)
_INEXPRESSIBLE = "The config.json of a {} model cannot describe what the Megatron model computes:"
_CONTRADICTED = "config= contradicts what the Megatron model computes:"


def check_model(config: Config, settings: ComputeSettings) -> None:
    """Refuses a model that differs from `config`, naming the fields that would describe it."""
    model = _ModelComparison(config, settings)
    if not (differences := model.differences(model.translation)):
        return
    fields, _, remaining = model.amend(config, guess_absent=True)
    remedy = f"{model.remedy}. This family's config.json cannot describe the model as it is."
    if not remaining:
        remedy = (
            f"{model.remedy}. If the model is meant to differ, say so with HFReader(path, "
            f"config={fields!r}), as the reader of a load or the source of a sync."
        )
    raise Error(f"{listing(_DIFFERS, differences)}\n{remedy}")


def inexpressible(config: Config, stages: Sequence[ComputeSettings]) -> list[str]:
    """Describes what the stages compute that no field of the config's family can say."""
    models = (_ModelComparison(config, settings) for settings in stages)
    lines = (line for model in models for line in model.amend(config, guess_absent=True)[2])
    return list(dict.fromkeys(lines))


def describe_model(
    config: Config, stages: Sequence[ComputeSettings], stated: Config
) -> dict[str, Any]:
    """Returns `config` with the settings of the model whose pipeline stages have `stages`."""
    models, result = [_ModelComparison(config, settings) for settings in stages], dict(config)
    for model in models:
        _, result, remaining = model.amend(result)
        if remaining:
            heading = _INEXPRESSIBLE.format(model.translation.family.name)
            raise Error(
                f"{listing(heading, remaining)}\n"
                f"{model.remedy}, or save with Megatron's own format."
            )
    if result == config:
        return result
    translation = translate(result)
    if remaining := [line for model in models for line in model.differences(translation)]:
        heading = "The model's ranks have different settings, and one config.json cannot say both:"
        raise Error(f"{listing(heading, remaining)}\nBuild all ranks alike.")
    # The caller's fields are in `config` already. They matter if they undo what was just changed.
    translation = translate(overridden(result, stated))
    if remaining := [line for model in models for line in model.differences(translation)]:
        remedy = "Correct those fields, or leave them out: a save writes the model's own settings."
        raise Error(f"{listing(_CONTRADICTED, remaining)}\n{remedy}")
    return result


class _ModelComparison:
    """A `_ModelComparison` compares configs with what one pipeline stage of a model computes.

    Where the stage's settings are unknown, it is assumed to follow the config given here.
    """

    def __init__(self, config: Config, settings: ComputeSettings) -> None:
        self.translation, self._settings = translate(config), settings
        expected, known = self.translation.values, dict(settings.values)
        if not known.get("attn_logit_softcapping"):
            # Only later releases have the field, so a model that caps may do it in its own code.
            known.pop("attn_logit_softcapping", None)
        # For text, multimodal RoPE is plain RoPE, so sections count only where both have them.
        sections = known.get("mrope_section") if "mrope_section" in expected else None
        known["mrope_section"] = sections
        names = (
            known.get("activation_func"),
            activations.canonical_name(expected["activation_func"]),
        )
        if known.get("bias_activation_fusion") and names == ("gelu", activations.TANH_GELU):
            # Megatron's fused GELU is the tanh approximation.
            known["activation_func"] = activations.TANH_GELU
        values = expected | known | added_fields.among(expected, known)
        # Both sides are compared for the sequences that the model is built for.
        self._length: int = values["max_sequence_length"]
        self._forms = {name: component.canonical(values) for name, component in COMPONENTS.items()}
        # The caller's own modules may supply what megatron-core's settings cannot express.
        supplied = {each.component for each in self.translation.mismatches} - set(settings.stock)
        self._components = [name for name in COMPONENTS if name not in supplied]

    @property
    def remedy(self) -> str:
        """The advice on how to build a model that computes what the original config describes."""
        known = (*self.translation.mismatches, *self.translation.caveats)
        lacking = {each.component for each in known if each.length is None}
        components = [name for name in self._settings.stock if name in lacking]
        return _SUPPLY.format(" and ".join(components)) if components else _REBUILD

    def differences(self, translation: Translation) -> list[str]:
        """Describes each way in which the stage differs from a translated config."""
        present = (name for name in self._components if name not in self._settings.absent)
        lines = [line for name in present for line in self._differences_in(name, translation)]
        return [*lines, *by_layer.differences(translation, self._settings.layers)]

    def amend(
        self, config: Config, *, guess_absent: bool = False
    ) -> tuple[Fields, dict[str, Any], list[str]]:
        """Returns the fields to set, the config with them, and the differences that remain.

        With `guess_absent`, the fields also cover the components that only other stages have.
        """
        fields: Fields = {}
        result, translation = dict(config), translate(config)
        for name in self._components:
            skipped = name in self._settings.absent and not guess_absent
            if skipped or not any(self._differences_in(name, translation)):
                continue
            for proposal in COMPONENTS[name].proposals(self._forms[name], translation):
                with suppress(Error):
                    tried = translate(amended := overridden(result, proposal))
                    exact = all(mismatch.component != name for mismatch in tried.mismatches)
                    if exact and not any(self._differences_in(name, tried)):
                        fields, result, translation = fields | proposal, amended, tried
                        break
        return fields, result, self.differences(translation)

    def _differences_in(self, name: str, translation: Translation) -> Iterator[str]:
        length = self._length
        expected = COMPONENTS[name].canonical(translation.values | {"max_sequence_length": length})
        for field, value in self._forms[name].items():
            if isinstance(value, Rope):
                yield from _rope_differences(value, expected[field], translation)
            elif field == "mrope_section" and not (value and expected[field]):
                continue
            elif not _same(value, expected[field]):
                shown = (_format_value(field, each) for each in (value, expected[field]))
                yield "{} is {}, but config.json gives {}".format(field, *shown)
        if name in self._settings.stock:
            for text, component, longest in (*translation.mismatches, *translation.caveats):
                if component == name and longest is None:
                    yield f"it has megatron-core's own {name}, but by config.json {text}"
                elif component == name and longest is not None and longest < length:
                    yield f"max_sequence_length is {length}, above {longest}, but {text}"


def _rope_differences(model: Rope, expected: Rope, translation: Translation) -> Iterator[str]:
    if model.same_as(expected):
        return
    if not model.width:
        yield "position_embedding_type gives no RoPE, but config.json does"
        return
    if not expected.width:
        yield "position_embedding_type gives RoPE, but the model in config.json has none"
        return
    if model.table is not None:
        yield f"RoPE's inv_freq is not that of rope_theta {expected.base} and its scaling"
        return
    head = translation.sizes.rope_dim if translation.latent else translation.sizes.head_dim
    if model.base != expected.base:
        yield f"rotary_base is {model.base}, but config.json gives rope_theta {expected.base}"
    if model.width != expected.width:
        shares = model.width / head, expected.width / head
        yield "rotary_percent is {}, but config.json gives partial_rotary_factor {}".format(*shares)
    if model.scaling != expected.scaling:
        scalings = model.scaling or None, expected.scaling or None
        yield "RoPE's scaling is {}, but config.json gives rope_scaling {}".format(*scalings)
    elif not math.isclose(model.amplitude, expected.amplitude):
        factors = model.amplitude, expected.amplitude
        yield "YaRN's mscale comes to {:.6g}, but config.json gives {:.6g}".format(*factors)


def _same(value: Any, expected: Any) -> bool:
    if isinstance(value, tuple | list) and isinstance(expected, tuple | list):
        return len(value) == len(expected) and all(map(_same, value, expected))
    if type(value) in (int, float) and type(expected) in (int, float):
        return math.isclose(value, expected, rel_tol=1e-6)
    return bool(value == expected)


def _format_value(field: str, value: Any) -> str:
    if field != "window_size":
        return f"{value:.9g}" if isinstance(value, float) else str(value)
    if len(set(value)) > 1:
        return f"{list(value)} tokens, by layer"
    return f"a sliding_window of {value[0]} tokens" if value[0] else "no sliding_window"

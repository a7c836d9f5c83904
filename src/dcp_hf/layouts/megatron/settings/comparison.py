"""Compares a model's settings with `config.json`, and finds the fields that make the two agree."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dcp_hf.config_overrides.fields import overridden
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.megatron.settings import activations
from dcp_hf.layouts.megatron.settings.draft import Draft
from dcp_hf.layouts.megatron.settings.live import ComputeSettings
from dcp_hf.layouts.megatron.settings.parts import PARTS, Fields
from dcp_hf.layouts.megatron.settings.rope import Rope
from dcp_hf.layouts.megatron.settings.translation import translate

Config = Mapping[str, Any]

_DIFFERS = "The Megatron model would not compute what config.json describes:"
_REBUILD = "Build it with the settings that dcp_hf.megatron.config(path) gives"
_SUPPLY = (
    "No setting of megatron-core's computes that. Build the model with "
    "dcp_hf.megatron.config(path, strict=False) and a module of your own for its {}"
)
_UNSAYABLE = "The config.json of a {} model cannot describe what the Megatron model computes:"
_CONTRADICTED = "config= contradicts what the Megatron model computes:"


def check(config: Config, settings: ComputeSettings) -> None:
    """Refuses a model that differs from `config`, naming the fields that would describe it."""
    model = _Model(config, settings)
    if not (differences := model.differences(model.draft)):
        return
    fields, _, left = model.described(config, guess_absent=True)
    remedy = f"{model.remedy}. This family's config.json cannot describe the model as it is."
    if not left:
        remedy = (
            f"{model.remedy}. If the model is meant to differ, say so with HFReader(path, "
            f"config={fields!r}), as the reader of a load or the source of a sync."
        )
    raise Error(f"{listing(_DIFFERS, differences)}\n{remedy}")


def describe_model(
    config: Config, stages: Sequence[ComputeSettings], stated: Config
) -> dict[str, Any]:
    """Returns `config` with the settings of the model whose pipeline stages have `stages`."""
    models, result = [_Model(config, settings) for settings in stages], dict(config)
    for model in models:
        _, result, left = model.described(result)
        if left:
            heading = _UNSAYABLE.format(model.draft.family.name)
            raise Error(
                f"{listing(heading, left)}\n{model.remedy}, or save with Megatron's own format."
            )
    if result == config:
        return result
    draft = translate(result)
    if left := [line for model in models for line in model.differences(draft)]:
        heading = "The model's ranks have different settings, and one config.json cannot say both:"
        raise Error(f"{listing(heading, left)}\nBuild all ranks alike.")
    # The caller's fields are in `config` already. They matter if they undo what was just changed.
    draft = translate(overridden(result, stated))
    if left := [line for model in models for line in model.differences(draft)]:
        remedy = "Correct those fields, or leave them out: a save writes the model's own settings."
        raise Error(f"{listing(_CONTRADICTED, left)}\n{remedy}")
    return result


class _Model:
    """What a model computes. Where its settings are not known, it follows the first config."""

    def __init__(self, config: Config, settings: ComputeSettings) -> None:
        self.draft, self._settings = translate(config), settings
        expected, known = self.draft.values, dict(settings.values)
        if not known.get("attn_logit_softcapping"):
            # Only later releases have the field, so a model that caps may do it in its own code.
            known.pop("attn_logit_softcapping", None)
        # For text, multimodal RoPE is plain RoPE, so sections count only where both have them.
        sections = known.get("mrope_section") if "mrope_section" in expected else None
        known["mrope_section"] = sections
        names = known.get("activation_func"), activations.usual_name(expected["activation_func"])
        if known.get("bias_activation_fusion") and names == ("gelu", activations.TANH_GELU):
            # Megatron's fused GELU is the tanh approximation.
            known["activation_func"] = activations.TANH_GELU
        values = expected | known
        # Both sides are compared for the sequences that the model is built for.
        self._length: int = values["max_sequence_length"]
        self._forms = {name: part.form(values) for name, part in PARTS.items()}
        # Code of the caller's may supply what the table cannot express.
        supplied = {gap.part for gap in self.draft.gaps} - set(settings.stock)
        self._parts = [name for name in PARTS if name not in supplied]

    @property
    def remedy(self) -> str:
        """Says how to build a model that computes what the first config describes."""
        lacking = {g.part for g in (*self.draft.gaps, *self.draft.limits) if g.length is None}
        parts = [name for name in self._settings.stock if name in lacking]
        return _SUPPLY.format(" and ".join(parts)) if parts else _REBUILD

    def differences(self, draft: Draft) -> list[str]:
        held = (name for name in self._parts if name not in self._settings.absent)
        return [line for name in held for line in self._in_part(name, draft)]

    def described(
        self, config: Config, *, guess_absent: bool = False
    ) -> tuple[Fields, dict[str, Any], list[str]]:
        """Returns the fields to set, the config with them, and the differences that remain.

        With `guess_absent`, the fields also cover the parts that only other stages hold.
        """
        fields: Fields = {}
        result, draft = dict(config), translate(config)
        for name in self._parts:
            skipped = name in self._settings.absent and not guess_absent
            if skipped or not any(self._in_part(name, draft)):
                continue
            for proposal in PARTS[name].proposals(self._forms[name], draft):
                with suppress(Error):
                    tried = translate(amended := overridden(result, proposal))
                    exact = all(gap.part != name for gap in tried.gaps)
                    if exact and not any(self._in_part(name, tried)):
                        fields, result, draft = fields | proposal, amended, tried
                        break
        return fields, result, self.differences(draft)

    def _in_part(self, name: str, draft: Draft) -> Iterator[str]:
        length = self._length
        expected = PARTS[name].form(draft.values | {"max_sequence_length": length})
        for field, value in self._forms[name].items():
            if isinstance(value, Rope):
                yield from _in_rope(value, expected[field], draft)
            elif field == "mrope_section" and not (value and expected[field]):
                continue
            elif not _same(value, expected[field]):
                shown = (_shown(field, each) for each in (value, expected[field]))
                yield "{} is {}, but config.json gives {}".format(field, *shown)
        if name in self._settings.stock:
            for gap in (*draft.gaps, *draft.limits):
                if gap.part == name and gap.length is None:
                    yield f"it has megatron-core's own {name}, but by config.json {gap.text}"
                elif gap.part == name and gap.length is not None and gap.length < length:
                    yield f"max_sequence_length is {length}, above {gap.length}, but {gap.text}"


def _in_rope(model: Rope, expected: Rope, draft: Draft) -> Iterator[str]:
    if model.same_as(expected):
        return
    if not model.width:
        yield "position_embedding_type gives no RoPE, but config.json does"
        return
    if model.table is not None:
        yield f"RoPE's inv_freq is not that of rope_theta {expected.base} and its scaling"
        return
    head = draft.sizes.rope_dim if draft.latent else draft.sizes.head_dim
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


def _shown(field: str, value: Any) -> str:
    if field != "window_size":
        return f"{value:.9g}" if isinstance(value, float) else str(value)
    if len(set(value)) > 1:
        return f"{list(value)} tokens, by layer"
    return f"a sliding_window of {value[0]} tokens" if value[0] else "no sliding_window"

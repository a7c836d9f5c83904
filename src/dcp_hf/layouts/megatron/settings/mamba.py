"""This module translates and compares the settings of Mamba-2's mixer."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.settings import activations

if TYPE_CHECKING:
    from dcp_hf.layouts.megatron.settings.translation import Translation

# Shapes alone cannot tell 8 groups with a state of 16 from 4 groups with a state of 32.
FIELDS = ("mamba_num_groups", "mamba_state_dim", "mamba_head_dim")
# megatron-core has no field for the epsilon of the norm within a mixer, and builds it with 1e-5.
EPSILON, _STOCK_EPSILON = "the epsilon of mixer.norm", 1e-5
_STOCK_KERNEL = 4
# Every `TransformerConfig` has `FIELDS`. Only a translation has this, and only if they are used.
_HAS_MAMBA = "has Mamba layers"


def add_mamba(translation: "Translation") -> None:
    """Translates the mixer, if the model has one."""
    if "mamba_x" not in translation.roles:
        return
    sizes = translation.sizes
    translation.fields |= {
        "mamba_num_heads": sizes.mamba_heads,
        "mamba_head_dim": sizes.mamba_head_dim,
        "mamba_num_groups": sizes.mamba_groups,
        "mamba_state_dim": sizes.mamba_state,
    }
    translation.implied[_HAS_MAMBA] = True
    if "mamba_norm" in translation.roles:
        translation.implied[EPSILON] = translation.number("rms_norm_eps")
    for text, component in _mismatches(translation):
        translation._mismatch(text, component)


def canonical(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the form in which the mixer's settings are compared."""
    return {name: values.get(name) for name in (*FIELDS, EPSILON) if values.get(_HAS_MAMBA)}


def _mismatches(translation: "Translation") -> Iterator[tuple[str, str | None]]:
    """Describes what megatron-core's mixer lacks, with the component if nothing else shows it."""
    config, roles, sizes = translation.config, translation.roles, translation.sizes
    if any({"q", "mamba_x"} <= set(each) for each in translation.attention):
        yield "its layers have attention and a Mamba mixer side by side", None
    if sizes.kernel != _STOCK_KERNEL:
        yield f"its Mamba convolution spans {sizes.kernel} tokens, and not {_STOCK_KERNEL}", None
    if {"mamba_x", "mamba_out", "conv_x"}.intersection(translation.family.biased(sizes)) != {
        "conv_x"
    }:
        yield "its Mamba mixer has other biases than that of the convolution alone", None
    if "mamba_norm" in roles and translation.implied[EPSILON] != _STOCK_EPSILON:
        yield f"the norm in its Mamba mixer has another epsilon than {_STOCK_EPSILON}", None
    if "mamba_norm" in roles and config.get("mamba_norm_before_gate"):
        yield "its Mamba mixer normalizes before it gates", "mamba"
    activation = str(config.get("mamba_hidden_act") or config["hidden_act"])
    if activations.canonical_name(activation) != "silu":
        yield f"its Mamba mixer's activation is {activation!r}, and not SiLU", "mamba"
    if _limits_time_step(config.get("time_step_limit")):
        yield "its Mamba mixer has a time_step_limit", "mamba"


def _limits_time_step(limits: object) -> bool:
    match limits:
        case None:
            return False
        # transformers 5 writes infinity in this way, since JSON has no such number.
        case [int() | float() as lowest, {"__float__": "Infinity"}]:
            return lowest > 0
        case [int() | float() as lowest, int() | float() as highest]:
            return lowest > 0 or highest < math.inf
    raise Error(
        f"config.json sets time_step_limit to {limits!r}, but it must be two numbers: correct "
        "the file."
    )

"""This module has the settings of Kimi Delta Attention (KDA)."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dcp_hf.errors import Error
from dcp_hf.layouts.megatron.settings.mechanisms.mechanism import Fields, Mechanism, Values, common

if TYPE_CHECKING:
    from dcp_hf.layouts.megatron.settings.translation import Translation

# The kernels' faster path, `kda_safe_gate`, needs a bound on the log of the decay of at least this.
_LOWEST_SAFE_BOUND = -5


def _translate(model: "Translation") -> None:
    bound: Any = model.config["delta_bound"]
    if bound is not None and (type(bound) not in (int, float) or not -(2**63) < bound < 0):
        raise Error(
            f"config.json gives KDA's gate the lower bound {bound!r}, but that must be a negative "
            "number: correct the file."
        )
    # `HybridModel` copies these to each layer's config, whose class has them as fields.
    model.attributes |= {
        "kda_two_stage_gates": "delta_forget_down" in model.family.roles,
        "kda_safe_gate": bound is not None and bound >= _LOWEST_SAFE_BOUND,
        "kda_lower_bound": bound,
    }


def _read(layers: Sequence[Any], model: Any) -> Fields:
    return {"kda_lower_bound": common(each.config.kda_lower_bound for each in layers)}


def _canonical(values: Values) -> Fields:
    has_layers = "kda_two_stage_gates" in values
    return {"kda_lower_bound": values["kda_lower_bound"]} if has_layers else {}


def _proposals(form: Values, model: "Translation") -> Iterator[Fields]:
    bound, config = form["kda_lower_bound"], model.config
    if isinstance(bound, tuple):
        return
    bounded = bound is not None
    bound = float(bound) if bounded else None
    if "kda_safe_gate" in model.family.defaults:
        yield {"kda_safe_gate": bounded} | ({"kda_lower_bound": bound} if bounded else {})
    elif config.get("linear_attn_config") is None:
        yield {"linear_lower_bound": bound}
    else:
        gate = {"gate_lower_bound": bound, "safe_gate": bounded}
        yield {"linear_attn_config": {**config["linear_attn_config"], **gate}}


MECHANISM = Mechanism(
    "delta_channel_step",
    ("self_attention",),
    "beta_proj",
    ("kda_lower_bound",),
    _translate,
    _read,
    _canonical,
    _proposals,
)

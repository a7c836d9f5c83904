"""This module has the settings of hyper-connections."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dcp_hf.layouts.megatron.settings.mechanisms.mechanism import Fields, Mechanism, Values, common

if TYPE_CHECKING:
    from dcp_hf.layouts.megatron.settings.translation import Translation

# megatron-core fixes `hc_eps` at this value. It is also the epsilon that its fused kernels add to
# the streams' RMS, where the model adds `rms_norm_eps` to their mean square.
_EPSILON = 1e-6
# The final mix adds `rms_norm_eps` in place of `hc_eps` to weights between 0 and 1. A difference
# of up to this is far below the rounding of half precision.
_NEGLIGIBLE = 1e-5


def _translate(model: "Translation") -> None:
    model.fields |= {
        "enable_mhc_connections": True,
        "mhc_num_residual_streams": model.sizes.streams,
        "mhc_sinkhorn_iterations": model.sizes.sinkhorn_iterations,
        "mhc_norm_eps_inside_sqrt": True,
        "mhc_learned_output_contract": "final_mix" in model.family.roles,
    }


def _lacking(model: "Translation") -> Iterator[str]:
    if (epsilon := model.number("hc_eps") or 0.0) != _EPSILON:
        yield f"its hc_eps is not {_EPSILON}"
    gap = abs(epsilon - (model.fields["layernorm_epsilon"] or 0.0))
    if "final_mix" in model.family.roles and gap > _NEGLIGIBLE:
        yield "its final mix of the residual streams adds hc_eps, and not rms_norm_eps"


def _read(connections: Sequence[Any], model: Any) -> Fields:
    return {
        "mhc_sinkhorn_iterations": common(each.sinkhorn_iterations for each in connections),
        "mhc_norm_eps_inside_sqrt": all(
            getattr(each.config, "mhc_norm_eps_inside_sqrt", False) for each in connections
        ),
    }


def _canonical(values: Values) -> Fields:
    if not values.get("enable_mhc_connections"):
        return {}
    # Both bridges train DeepSeek-V4 with the kernels' epsilon, which is as small as its own.
    alike = values["mhc_norm_eps_inside_sqrt"] or values["layernorm_epsilon"] == _EPSILON
    return {
        "mhc_sinkhorn_iterations": values["mhc_sinkhorn_iterations"],
        "mhc_norm_eps_inside_sqrt": alike,
    }


def _proposals(form: Values, model: "Translation") -> Iterator[Fields]:
    yield {"hc_sinkhorn_iters": form["mhc_sinkhorn_iterations"]}


MECHANISM = Mechanism(
    "attention_mix",
    ("hyper_connection", "self_attention_hyper_connection", "mlp_hyper_connection"),
    "sinkhorn_iterations",
    ("mhc_sinkhorn_iterations", "mhc_norm_eps_inside_sqrt"),
    _translate,
    _read,
    _canonical,
    _proposals,
    _lacking,
)

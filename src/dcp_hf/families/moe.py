"""The routers and experts that mixture-of-experts families share."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dcp_hf.families.family import Weight, fused
from dcp_hf.families.llama import gated_mlp
from dcp_hf.model_config import Size, Sizes, setting

SHARED = ("shared_gate", "shared_up", "shared_down")
EXPERT_SIZES = {
    "experts": setting("num_experts", "num_local_experts"),
    "expert_ffn": setting("moe_intermediate_size"),
}
# For families that have no other MLP, or give that another key.
PLAIN_EXPERT_SIZES = EXPERT_SIZES | {"expert_ffn": setting("intermediate_size")}


def stacks(
    module: str = "{block}mlp.", gate_up_groups: Size = lambda s: 1, **options: Any
) -> dict[str, Weight]:
    """All of a layer's experts in two tensors."""
    return {
        **fused(
            module + "experts.gate_up_proj{_bias}",
            ("expert_gate", "expert_up"),
            lambda s: (s.expert_ffn, s.expert_ffn),
            groups=gate_up_groups,
            stacked=True,
            **options,
        ),
        "expert_down": Weight(
            module + "experts.down_proj{_bias}",
            lambda s: (s.hidden, s.expert_ffn),
            stacked=True,
            **options,
        ),
    }


def singles(module: str = "{block}mlp.", **options: Any) -> dict[str, Weight]:
    return gated_mlp("expert_", module + "experts.{expert}.", lambda s: s.expert_ffn, **options)


def one_of(first: Mapping[str, Weight], second: Mapping[str, Weight]) -> dict[str, Weight]:
    return {role: replace(weight, otherwise=second[role]) for role, weight in first.items()}


def router(module: str = "{block}mlp.gate") -> dict[str, Weight]:
    return {"router": Weight(module + ".{param}", lambda s: (s.experts, s.hidden))}


def router_bias(module: str = "{block}mlp.gate") -> dict[str, Weight]:
    """It steers the choice of experts, and has no part in their weights."""
    return {"router_bias": Weight(module + ".e_score_correction_bias", lambda s: (s.experts,))}


def shared(module: str) -> dict[str, Weight]:
    return gated_mlp("shared_", module + ".", lambda s: s.shared_ffn)


def bias_and_shared(sizes: Sizes) -> tuple[str, ...]:
    return ("router_bias", *(SHARED if sizes.shared_ffn else ()))


# Published files have a tensor per expert. transformers can also save the stacks it computes with.
ROUTED_EXPERTS = router() | one_of(singles(), stacks())

"""The router and routed experts that mixture-of-experts families share."""

from dataclasses import replace

from dcp_hf.families.family import LAYER, Stack, Weight
from dcp_hf.families.llama import gated_mlp

_EXPERTS = LAYER + "mlp.experts."

# Published files have a tensor per expert. transformers can also save the stacks it computes with.
_STACKS = {
    "expert_gate": Stack(_EXPERTS + "gate_up_proj", part=0, parts=2),
    "expert_up": Stack(_EXPERTS + "gate_up_proj", part=1, parts=2),
    "expert_down": Stack(_EXPERTS + "down_proj"),
}

ROUTED_EXPERTS = {
    "router": Weight(LAYER + "mlp.gate.{param}", lambda s: (s.experts, s.hidden)),
    **{
        role: replace(weight, stack=_STACKS[role])
        for role, weight in gated_mlp(
            "expert_", _EXPERTS + "{expert}.", lambda s: s.expert_ffn
        ).items()
    },
}

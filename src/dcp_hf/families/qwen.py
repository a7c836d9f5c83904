"""Qwen2, Qwen3 and Qwen3-MoE."""

from dcp_hf.families.family import Weight, setting
from dcp_hf.families.llama import ATTENTION, LLAMA
from dcp_hf.families.moe import ROUTED_EXPERTS

# Its q, k and v biases need no declaration: any role may have one.
QWEN2 = LLAMA.derive("qwen2")

QWEN3 = LLAMA.derive(
    "qwen3",
    sizes={"head_dim": setting("head_dim", default=128)},
    roles={
        "q_norm": Weight(ATTENTION + "q_norm.{param}", lambda s: (s.head_dim,)),
        "k_norm": Weight(ATTENTION + "k_norm.{param}", lambda s: (s.head_dim,)),
    },
    attention=lambda s: ("q", "k", "v", "o", "q_norm", "k_norm"),
)

QWEN3_MOE = QWEN3.derive(
    "qwen3_moe",
    sizes={
        "head_dim": LLAMA.sizes["head_dim"],
        "experts": setting("num_experts", "num_local_experts"),
        "expert_ffn": setting("moe_intermediate_size"),
    },
    roles=ROUTED_EXPERTS,
)

"""Qwen2, Qwen3 and Qwen3-MoE."""

from dcp_hf.families.family import Weight, setting, switched
from dcp_hf.families.llama import ATTENTION, LLAMA
from dcp_hf.families.moe import ROUTED_EXPERTS

QWEN2 = LLAMA.derive("qwen2", "Qwen2", biased=lambda s: ("q", "k", "v"))

QWEN3 = LLAMA.derive(
    "qwen3",
    "Qwen3",
    sizes={"head_dim": setting("head_dim", default=128)},
    roles={
        "q_norm": Weight(ATTENTION + "q_norm.{param}", lambda s: (s.head_dim,)),
        "k_norm": Weight(ATTENTION + "k_norm.{param}", lambda s: (s.head_dim,)),
    },
    attention=lambda s: ("q", "k", "v", "o", "q_norm", "k_norm"),
    biased=switched(attention_bias=("q", "k", "v", "o")),
)

QWEN3_MOE = QWEN3.derive(
    "qwen3_moe",
    "Qwen3Moe",
    sizes={
        "head_dim": LLAMA.sizes["head_dim"],
        "experts": setting("num_experts", "num_local_experts"),
        "expert_ffn": setting("moe_intermediate_size"),
        "sparse_step": setting("decoder_sparse_step", default=1),
    },
    roles=ROUTED_EXPERTS,
    routed=lambda s, layer: (
        (layer + 1) % s.sparse_step == 0 and layer not in (s.config.get("mlp_only_layers") or ())
    ),
)

"""This module declares Mixtral, MiniMax-M2 and OLMoE, in which every layer has experts."""

from dcp_hf.families.building_blocks import (
    ATTENTION,
    PLAIN_EXPERT_SIZES,
    ROUTED_EXPERTS,
    STRICT_HEAD_DIM,
    STRICT_KV_HEADS,
    norm,
    one_of,
    router,
    router_bias,
    separate_experts,
    stacked_experts,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import NORMED_QKVO, QKVO, always, never, roles_if

_SPARSE = "{block}block_sparse_moe"
# These norms span all heads, whereas other families normalize each head by itself.
_WIDE_NORMS = {
    "q_norm": norm(ATTENTION + "q_norm", lambda s: s.heads * s.head_dim),
    "k_norm": norm(ATTENTION + "k_norm", lambda s: s.kv_heads * s.head_dim),
}

MIXTRAL = LLAMA.derive(
    "mixtral",
    "Mixtral",
    sizes=PLAIN_EXPERT_SIZES | STRICT_KV_HEADS,
    roles=one_of(
        router(_SPARSE + ".gate") | separate_experts(_SPARSE + ".", names=("w1", "w3", "w2")),
        router() | stacked_experts(),
    ),
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
    constants={"norm_topk_prob": True},
    irregular=True,
    routed=always,
    windowed=always,
    biased=lambda s: (),
)

MINIMAX_M2 = MIXTRAL.derive(
    "minimax_m2",
    "MiniMaxM2",
    sizes=STRICT_HEAD_DIM,
    roles=_WIDE_NORMS | one_of(router_bias(_SPARSE), router_bias("{block}mlp")),
    defaults={
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        "partial_rotary_factor": None,
        "rotary_dim": None,
    },
    constants={"scoring_func": "sigmoid"},
    attention=lambda s, layer: NORMED_QKVO,
    beside_experts=lambda s: ("router_bias",),
    windowed=never,
)

OLMOE = LLAMA.derive(
    "olmoe",
    "Olmoe",
    sizes=PLAIN_EXPERT_SIZES,
    roles=ROUTED_EXPERTS | _WIDE_NORMS,
    defaults={"rms_norm_eps": 1e-5, "norm_topk_prob": False},
    attention=lambda s, layer: NORMED_QKVO,
    routed=always,
    biased=roles_if(attention_bias=QKVO),
)

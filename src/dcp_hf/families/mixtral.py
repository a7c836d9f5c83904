"""Mixtral, and MiniMax-M2 and OLMoE, in which likewise every layer is an MoE layer."""

from dcp_hf.families import moe
from dcp_hf.families.llama import ATTENTION, LLAMA, NORMED_QKVO, QKVO, norm
from dcp_hf.families.sizes import always, never, switched

_SPARSE = "{block}block_sparse_moe"
# One norm over all heads, where other families have one for each.
_WIDE_NORMS = {
    "q_norm": norm(ATTENTION + "q_norm", lambda s: s.heads * s.head_dim),
    "k_norm": norm(ATTENTION + "k_norm", lambda s: s.kv_heads * s.head_dim),
}

MIXTRAL = LLAMA.derive(
    "mixtral",
    "Mixtral",
    sizes=moe.PLAIN_EXPERT_SIZES,
    roles=moe.one_of(
        moe.router(_SPARSE + ".gate") | moe.singles(_SPARSE + ".", names=("w1", "w3", "w2")),
        moe.router() | moe.stacks(),
    ),
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6},
    constants={"norm_topk_prob": True},
    irregular=True,
    routed=always,
    windowed=always,
    biased=lambda s: (),
)

MINIMAX_M2 = MIXTRAL.derive(
    "minimax_m2",
    "MiniMaxM2",
    roles=_WIDE_NORMS | moe.one_of(moe.router_bias(_SPARSE), moe.router_bias("{block}mlp")),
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
    sizes=moe.PLAIN_EXPERT_SIZES,
    roles=moe.ROUTED_EXPERTS | _WIDE_NORMS,
    defaults={"rms_norm_eps": 1e-5, "norm_topk_prob": False},
    attention=lambda s, layer: NORMED_QKVO,
    routed=always,
    biased=switched(attention_bias=QKVO),
)

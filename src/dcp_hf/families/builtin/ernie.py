"""This module declares ERNIE 4.5, both dense and with experts."""

from dcp_hf.families.building_blocks import (
    EXPERT_SIZES,
    ROUTED_EXPERTS,
    STRICT_KV_HEADS,
    router_bias_and_shared,
    shared_expert,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import MLP, QKVO, SHARED_MLP, Weight, roles_if
from dcp_hf.model_config import setting

_shared_experts = setting("moe_num_shared_experts", default=2, least=0, nullable=False)
_last_sparse = setting("moe_layer_end_index", default=-1, least=-1, nullable=False)
_BIAS = "moe_statics.e_score_correction_bias"


def _router_bias(module: str, otherwise: Weight | None = None) -> Weight:
    """Returns the router's bias, which this family stores as a matrix of one row."""
    return Weight(
        module + _BIAS,
        lambda s: (1, s.experts),
        lambda s, row: row.select(0, 0),
        otherwise=otherwise,
    )


ERNIE4_5 = LLAMA.derive(
    "ernie4_5",
    "Ernie4_5",
    sizes={"rope_interleaved": lambda s: 1},
    defaults={
        "tie_word_embeddings": True,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    },
    biased=roles_if(use_bias=(*QKVO, *MLP, *SHARED_MLP)),
)

ERNIE4_5_MOE = ERNIE4_5.derive(
    "ernie4_5_moe",
    "Ernie4_5_Moe",
    sizes={
        **STRICT_KV_HEADS,
        "experts": setting("moe_num_experts", "num_experts"),
        "expert_ffn": EXPERT_SIZES["expert_ffn"],
        "shared_ffn": lambda s: _shared_experts(s) * s.expert_ffn,
        "chosen": setting("moe_k", "num_experts_per_tok"),
        "first_sparse": setting("moe_layer_start_index", default=1, least=0, nullable=False),
        "last_sparse": lambda s: s.layers - 1 if _last_sparse(s) == -1 else _last_sparse(s),
        "sparse_step": setting("moe_layer_interval", default=1, nullable=False),
    },
    roles={
        **ROUTED_EXPERTS,
        **shared_expert("{block}mlp.shared_experts"),
        "router_bias": _router_bias("{block}mlp.", _router_bias("{block}mlp.gate.")),
    },
    defaults={"num_key_value_heads": 4, "head_dim": None},
    constants={"norm_topk_prob": True},
    beside_experts=router_bias_and_shared,
    routed=lambda s, layer: (
        (layer + 1) % s.sparse_step == 0 and s.first_sparse <= layer <= s.last_sparse
    ),
    fp32=(*LLAMA.fp32, "*.mlp.gate.weight"),
    # Its MTP layers are stored in a way of their own, so a save only copies them.
    optional=(*LLAMA.optional, "model.mtp_*"),
)

"""ERNIE 4.5, dense and MoE."""

from dcp_hf.families import moe
from dcp_hf.families.family import Weight
from dcp_hf.families.llama import LLAMA, QKVO
from dcp_hf.families.sizes import switched
from dcp_hf.model_config import setting

_shared_experts = setting("moe_num_shared_experts", default=2, least=0)
_BIAS = "moe_statics.e_score_correction_bias"


def _router_bias(module: str, otherwise: Weight | None = None) -> Weight:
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
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
    },
    biased=switched(use_bias=(*QKVO, "gate", "up", "down", *moe.SHARED)),
)

ERNIE4_5_MOE = ERNIE4_5.derive(
    "ernie4_5_moe",
    "Ernie4_5_Moe",
    sizes={
        "experts": setting("moe_num_experts", "num_experts"),
        "expert_ffn": moe.EXPERT_SIZES["expert_ffn"],
        "shared_ffn": lambda s: _shared_experts(s) * s.expert_ffn,
        "chosen": setting("moe_k", "num_experts_per_tok"),
        "first_sparse": setting("moe_layer_start_index", default=1, least=0),
        "last_sparse": setting("moe_layer_end_index", default=-1, least=-1),
        "sparse_step": setting("moe_layer_interval", default=1),
    },
    roles={
        **moe.ROUTED_EXPERTS,
        **moe.shared("{block}mlp.shared_experts"),
        "router_bias": _router_bias("{block}mlp.", _router_bias("{block}mlp.gate.")),
    },
    defaults={"head_dim": None},
    constants={"norm_topk_prob": True},
    beside_experts=moe.bias_and_shared,
    routed=lambda s, layer: (
        (layer + 1) % s.sparse_step == 0
        and s.first_sparse <= layer <= (s.layers if s.last_sparse == -1 else s.last_sparse)
    ),
    fp32=(*LLAMA.fp32, "*.mlp.gate.weight"),
    # Its MTP layers follow neither convention, and are only carried over.
    optional=(*LLAMA.optional, "model.mtp_*"),
)

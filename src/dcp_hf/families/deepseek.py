"""DeepSeek-V3: latent attention, shared experts, an expert bias, and trailing MTP layers."""

from dcp_hf.families import mtp
from dcp_hf.families.family import LAYER, Weight, setting, switched
from dcp_hf.families.llama import ATTENTION, LLAMA, gated_mlp
from dcp_hf.families.moe import ROUTED_EXPERTS

DEEPSEEK_V3 = LLAMA.derive(
    "deepseek_v3",
    "DeepseekV3",
    sizes={
        "mtp_layers": setting(*mtp.COUNTS, default=0, least=0),
        "dense_layers": setting("first_k_dense_replace", default=3, least=0),
        "q_rank": setting("q_lora_rank", default=0),
        "kv_rank": setting("kv_lora_rank"),
        "nope_dim": setting("qk_nope_head_dim"),
        "rope_dim": setting("qk_rope_head_dim"),
        "head_dim": lambda s: s.nope_dim + s.rope_dim,
        "v_dim": setting("v_head_dim"),
        # 1 where the two members of each rotary pair are neighbouring rows.
        "rope_interleaved": lambda s: int(bool(s.config.get("rope_interleave", True))),
        "experts": setting("n_routed_experts", "num_local_experts"),
        "shared_experts": setting("n_shared_experts", least=0),
        "expert_ffn": setting("moe_intermediate_size"),
    },
    roles={
        "q_down": Weight(ATTENTION + "q_a_proj.{param}", lambda s: (s.q_rank, s.hidden)),
        "q_norm": Weight(ATTENTION + "q_a_layernorm.{param}", lambda s: (s.q_rank,)),
        "q_up": Weight(ATTENTION + "q_b_proj.{param}", lambda s: (s.heads * s.head_dim, s.q_rank)),
        "kv_down": Weight(
            ATTENTION + "kv_a_proj_with_mqa.{param}", lambda s: (s.kv_rank + s.rope_dim, s.hidden)
        ),
        "kv_norm": Weight(ATTENTION + "kv_a_layernorm.{param}", lambda s: (s.kv_rank,)),
        "kv_up": Weight(
            ATTENTION + "kv_b_proj.{param}", lambda s: (s.heads * (s.nope_dim + s.v_dim), s.kv_rank)
        ),
        **ROUTED_EXPERTS,
        "router_bias": Weight(LAYER + "mlp.gate.e_score_correction_bias", lambda s: (s.experts,)),
        **gated_mlp(
            "shared_", LAYER + "mlp.shared_experts.", lambda s: s.shared_experts * s.expert_ffn
        ),
    },
    attention=lambda s: (
        *(("q_down", "q_norm", "q_up") if s.q_rank else ("q",)),
        *("kv_down", "kv_norm", "kv_up", "o"),
    ),
    beside_experts=lambda s: (
        "router_bias",
        *(("shared_gate", "shared_up", "shared_down") if s.shared_experts else ()),
    ),
    routed=lambda s, layer: layer >= s.dense_layers,
    biased=switched(attention_bias=("q_down", "kv_down", "o")),
    fp32=("*.e_score_correction_bias",),
)

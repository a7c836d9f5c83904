"""This module declares GLM-4, its successors with experts, and those that see."""

from dcp_hf.families.building_blocks import (
    FOUR_NORMS,
    FUSED_GATE_UP,
    HEAD_NORMS,
    NULLABLE_HEAD_DIM,
    NULLABLE_KV_HEADS,
    STRICT_KV_HEADS,
    multimodal,
    norm,
)
from dcp_hf.families.builtin.deepseek import (
    DEEPSEEK_V3,
    DEEPSEEK_V32,
    latent_attention,
    with_deepseek_experts,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import NORMED_QKVO, QKV, QKVO, by_layer, roles_if
from dcp_hf.model_config import Sizes, setting

_MOE = {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1}

GLM4 = LLAMA.derive(
    "glm4",
    "Glm4",
    sizes={
        **STRICT_KV_HEADS,
        "head_dim": setting("head_dim", default=128, nullable=False),
        "rope_interleaved": lambda s: 1,
    },
    roles={
        **FUSED_GATE_UP,
        "post_attention_norm": norm("{block}post_self_attn_layernorm"),
        "post_mlp_norm": norm("{block}post_mlp_layernorm"),
    },
    defaults={
        "num_key_value_heads": 2,
        "rms_norm_eps": 1.5625e-7,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
    },
    norms=FOUR_NORMS,
    biased=roles_if(attention_bias=QKV),
)

GLM4V = multimodal(
    GLM4,
    "glm4v",
    "Glm4v",
    "visual",
    sizes=NULLABLE_KV_HEADS | NULLABLE_HEAD_DIM,
    defaults={"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0, "mrope_section": [8, 12, 12]},
    tied_by_text=True,
    biased=lambda s: QKV,
)

GLM4_MOE = with_deepseek_experts(LLAMA, dense_layers=1).derive(
    "glm4_moe",
    "Glm4Moe",
    sizes=STRICT_KV_HEADS,
    roles=HEAD_NORMS,
    defaults=_MOE | {"num_key_value_heads": 8, "partial_rotary_factor": 0.5},
    attention=lambda s, layer: NORMED_QKVO if s.config.get("use_qk_norm") else QKVO,
    biased=roles_if(attention_bias=QKV),
)

GLM4V_MOE = multimodal(
    GLM4_MOE,
    "glm4v_moe",
    "Glm4vMoe",
    "visual",
    defaults={"attention_bias": True, "mrope_section": [8, 12, 12]},
    tied_by_text=True,
)

GLM4_MOE_LITE = DEEPSEEK_V3.derive(
    "glm4_moe_lite",
    "Glm4MoeLite",
    sizes={**STRICT_KV_HEADS, "dense_layers": GLM4_MOE.sizes["dense_layers"]},
    defaults=_MOE | {"num_key_value_heads": 20, "q_lora_rank": 768, "routed_scaling_factor": 1.8},
)


def _has_indexer(sizes: Sizes, layer: int) -> bool:
    """Tells whether a layer has an indexer. One without reuses the previous indexer's choice."""
    pattern = sizes.config.get("index_topk_pattern")
    if isinstance(pattern, str | list) and layer < len(pattern):
        return pattern[layer] in ("F", "full")
    return max(layer - sizes.index_offset + 1, 0) % max(sizes.index_step, 1) == 0


GLM_MOE_DSA = DEEPSEEK_V32.derive(
    "glm_moe_dsa",
    "GlmMoeDsa",
    sizes={
        "index_interleaved": lambda s: 1,
        "index_step": setting("index_topk_freq", default=1, least=0),
        "index_offset": setting("index_skip_topk_offset", default=2, least=0),
    },
    defaults=_MOE | {"num_key_value_heads": 64, "q_lora_rank": 2048},
    attention=latent_attention(by_layer("indexer_types", "full", _has_indexer)),
)

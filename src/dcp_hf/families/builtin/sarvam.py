"""This module declares Sarvam's models, which compute like GLM-4.5 and like DeepSeek-V3."""

from dataclasses import replace

from dcp_hf.families.building_blocks import STRICT_HEAD_DIM, one_of
from dcp_hf.families.builtin.deepseek import DEEPSEEK_V3
from dcp_hf.families.builtin.glm import GLM4_MOE
from dcp_hf.families.family import QKV, fused

_ATTENTION = "{block}attention."
_NAMES = {
    "embedding": "{base}word_embeddings.{param}",
    "o": _ATTENTION + "dense.{param}",
    "q_norm": _ATTENTION + "query_layernorm.{param}",
    "k_norm": _ATTENTION + "key_layernorm.{param}",
    "router_bias": "{block}mlp.gate.expert_bias",
}
_PUBLISHED = {
    role: replace(GLM4_MOE.roles[role], name=name) for role, name in _NAMES.items()
} | fused(
    _ATTENTION + "query_key_value.{param}",
    QKV,
    lambda s: (s.heads * s.head_dim, *(s.kv_heads * s.head_dim,) * 2),
)
_SHARED = {"n_shared_experts": ("num_shared_experts", "n_shared_experts")}

SARVAM_MOE = GLM4_MOE.derive(
    "sarvam_moe",
    "SarvamMoE",
    sizes=STRICT_HEAD_DIM,
    roles=one_of(_PUBLISHED, GLM4_MOE.roles),
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 8e6,
        "partial_rotary_factor": 1.0,
        "routed_scaling_factor": 2.5,
        "use_qk_norm": True,
    },
    spellings=_SHARED | {"attention_bias": ("use_qkv_bias", "attention_bias")},
    irregular=True,
    fp32=(*GLM4_MOE.fp32, "*.mlp.gate.expert_bias"),
)

SARVAM_MLA = DEEPSEEK_V3.derive(
    "sarvam_mla",
    "SarvamMLA",
    sizes={"dense_layers": GLM4_MOE.sizes["dense_layers"]},
    defaults={"num_key_value_heads": None, "q_lora_rank": None, "n_group": 1, "topk_group": 1},
    spellings=_SHARED,
)

"""This module declares Ling 3.0, which mixes Kimi Delta Attention with gated latent attention.

Ling 2.5 has the same `model_type`, with lightning attention and without the gate. Its tensors are
named here, but no layout maps them.
"""

from dataclasses import replace

from dcp_hf.families.building_blocks import Roles, norm, one_of
from dcp_hf.families.builtin.deepseek import DEEPSEEK_V3
from dcp_hf.families.family import Weight, by_layer
from dcp_hf.families.kimi_delta import KDA_KINDS, KDA_SIZES, kimi_delta_roles
from dcp_hf.model_config import Sizes, setting

_ATTENTION = "{block}attention."
_shared_experts = setting("num_shared_experts", "n_shared_experts", least=0, nullable=False)
_DELTA = kimi_delta_roles(_ATTENTION, low_rank=False)
_LIGHTNING = {
    "lightning_qkv": Weight(
        _ATTENTION + "query_key_value.{param}", lambda s: (3 * s.delta_keys, s.hidden)
    ),
    "lightning_q_norm": norm(_ATTENTION + "query_layernorm", lambda s: s.key_dim),
    "lightning_k_norm": norm(_ATTENTION + "key_layernorm", lambda s: s.key_dim),
    "lightning_norm": norm(_ATTENTION + "g_norm", lambda s: s.delta_keys),
}


def _named(roles: Roles, **names: str) -> Roles:
    return {role: replace(roles[role], name=name) for role, name in names.items()}


_PARENT = dict(DEEPSEEK_V3.roles)
_RENAMED = _named(
    _PARENT,
    **{r: w.name.replace("self_attn", "attention") for r, w in _PARENT.items() if "_attn" in w.name}
    | {"o": _ATTENTION + "dense.{param}"},
    embedding="{base}word_embeddings.{param}",
    router_bias="{block}mlp.gate.expert_bias",
    mtp_final_norm="{block}final_layernorm.{param}",
)


def _is_linear_by_group(sizes: Sizes, layer: int) -> bool:
    """Tells whether a layer neither ends its group nor follows the last whole group."""
    return (
        layer + 1
    ) % sizes.full_step > 0 and layer < sizes.layers - sizes.layers % sizes.full_step


_is_linear = by_layer("layer_types", "linear_attention", _is_linear_by_group)


def _attention(sizes: Sizes, layer: int) -> tuple[str, ...]:
    is_lightning = "BailingMoeV2" in str(sizes.whole.get("architectures"))
    if layer < sizes.layers and _is_linear(sizes, layer):
        return (*_LIGHTNING, "delta_z", "delta_out") if is_lightning else (*_DELTA,)
    return (*DEEPSEEK_V3.attention(sizes, layer), *["head_gate"] * (not is_lightning))


BAILING_HYBRID = DEEPSEEK_V3.derive(
    "bailing_hybrid",
    "BailingHybrid",
    sizes={
        **KDA_SIZES,
        # `save_pretrained` writes these keys, and the size of the rotary part as `head_dim`.
        "key_heads": setting("linear_num_heads", "num_attention_heads", nullable=False),
        "key_dim": setting("linear_head_dim", "head_dim", default=128, nullable=False),
        "kernel": setting(
            "linear_conv_kernel_dim", "short_conv_kernel_size", default=4, nullable=False
        ),
        "chosen": setting("num_experts_per_token", "num_experts_per_tok", nullable=False),
        "shared_ffn": lambda s: _shared_experts(s) * s.expert_ffn,
        "full_step": setting("layer_group_size", default=6, nullable=False),
        "dense_layers": setting("first_k_dense_replace", default=2, least=0, nullable=False),
    },
    roles={
        **_RENAMED,
        **_DELTA,
        **one_of({"delta_out": _DELTA["delta_out"]}, _named(_DELTA, delta_out=_RENAMED["o"].name)),
        **_LIGHTNING,
        "head_gate": Weight(_ATTENTION + "g_proj.{param}", lambda s: (s.heads, s.hidden)),
    },
    defaults={
        "num_key_value_heads": 32,
        "q_lora_rank": None,
        "num_experts_per_tok": 8,
        "rope_theta": 6e6,
        "max_position_embeddings": 2**18,
        "kda_safe_gate": True,
        "kda_lower_bound": -5.0,
    },
    constants={"rope_interleave": True},
    spellings={
        "max_position_embeddings": ("model_max_length", "max_position_embeddings"),
        "norm_topk_prob": ("moe_renormalize", "norm_topk_prob"),
        "n_group": ("num_expert_group", "n_group"),
        "num_experts_per_tok": ("num_experts_per_token", "num_experts_per_tok"),
        "n_shared_experts": ("num_shared_experts", "n_shared_experts"),
    },
    derived=lambda c: {"delta_bound": c["kda_lower_bound"] if c["kda_safe_gate"] else None},
    irregular=True,
    attention=_attention,
    fp32=("*.mlp.gate.expert_bias", "*.A_log", "*.dt_bias"),
    kinds={
        **KDA_KINDS,
        **dict.fromkeys(_LIGHTNING, "other"),
        **dict.fromkeys(("lightning_qkv", "delta_forget"), "linear"),
        "head_gate": "unscaled",
    },
)

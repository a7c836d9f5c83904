"""This module declares GLM-5.3-Flash, which mixes Kimi Delta Attention with sparse attention.

It has hyper-connections and no RoPE, and its indexer chooses among pools of tokens.
"""

from dcp_hf.families.building_blocks import ATTENTION, multimodal
from dcp_hf.families.builtin.glm import GLM_MOE_DSA
from dcp_hf.families.family import Weight, by_layer
from dcp_hf.families.hyper_connections import (
    LAYER_MIXES,
    MIX_KINDS,
    STREAM_DEFAULTS,
    STREAM_SIZES,
)
from dcp_hf.families.kimi_delta import KDA_KINDS, KDA_SIZES, kimi_delta_roles
from dcp_hf.families.layer_settings import section
from dcp_hf.model_config import Config, Size, Sizes, setting

_DELTA = kimi_delta_roles(ATTENTION, low_rank=True)
_POOL = {
    "index_pool_gate": Weight(
        ATTENTION + "indexer.index_kpool_compress_gate", lambda s: (s.index_dim, s.hidden)
    ),
    "index_pool_positions": Weight(
        ATTENTION + "indexer.index_kpool_compress_ape", lambda s: (s.index_pool, s.index_dim)
    ),
}
_is_delta = by_layer("layer_types", "linear_attention", lambda s, layer: layer % 4 != 3)


def _attention(sizes: Sizes, layer: int) -> tuple[str, ...]:
    if layer < sizes.layers and _is_delta(sizes, layer):
        return (*_DELTA,)
    roles = GLM_MOE_DSA.attention(sizes, layer)
    return (*roles, *(_POOL if "index_q" in roles else ()))


def _delta_size(published: str, key: str, default: int) -> Size:
    """Declares a size of KDA. Published files give it within `linear_attn_config`."""
    flat = setting(key, default=default, nullable=False)
    return lambda s: setting(published, default=flat(s), within="linear_attn_config")(
        Sizes({}, {}, s.config)
    )


def _delta_bound(settings: Config) -> object:
    """Returns the lower bound on the log of KDA's decay, or None if there is none."""
    if settings.get("linear_attn_config") is None:
        return settings["linear_lower_bound"]
    published = section(settings, "linear_attn_config")
    bound = published.get("gate_lower_bound", settings["linear_lower_bound"])
    return -5.0 if bound is None and published.get("safe_gate", True) else bound


GLM5_NEXT = multimodal(
    GLM_MOE_DSA,
    "glm5_next",
    "Glm5Next",
    "visual",
    sizes={
        **STREAM_SIZES,
        **KDA_SIZES,
        "key_heads": _delta_size("num_heads", "linear_num_heads", 64),
        "key_dim": _delta_size("head_dim", "linear_head_dim", 128),
        "kernel": _delta_size("short_conv_kernel_size", "linear_conv_kernel_dim", 4),
        "rope_dim": lambda s: 0,
        "dense_layers": lambda s: 3,
        "index_pool": setting("index_kpool", default=16, nullable=False),
    },
    roles=LAYER_MIXES | _DELTA | _POOL,
    defaults={
        **STREAM_DEFAULTS,
        "q_lora_rank": 1536,
        "max_position_embeddings": 2**20,
        "swiglu_limit": 10.0,
        "linear_lower_bound": -5.0,
        "index_kpool_always_select_tail": True,
    },
    constants={"latent_norms_alike": True},
    derived=lambda settings: {"delta_bound": _delta_bound(settings)},
    norms=(*GLM_MOE_DSA.norms, *LAYER_MIXES),
    attention=_attention,
    fp32=(
        *GLM_MOE_DSA.fp32,
        *("*.hc_*_base", "*.hc_*_scale", "*.A_log", "*.dt_bias"),
    ),
    # The published FP8 files leave all of KDA, the indexer and "kv_up" unquantized.
    kinds={
        **MIX_KINDS,
        **KDA_KINDS,
        **dict.fromkeys(_POOL, "other"),
        **dict.fromkeys(("delta_q", "delta_k", "delta_v", "delta_out"), "unscaled"),
        **dict.fromkeys(("kv_up", "index_q", "index_k"), "unscaled"),
    },
)

"""This module declares MiMo-V2-Flash, whose sliding-window layers have more KV heads, and sinks.

Published files and transformers have different keys for the same settings, and both are read.
"""

from dataclasses import replace
from typing import Any

from dcp_hf.families.building_blocks import (
    ATTENTION,
    STRICT_HEAD_DIM,
    STRICT_KV_HEADS,
    mtp_roles,
)
from dcp_hf.families.builtin.deepseek import with_deepseek_experts
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import QKV, QKVO, Weight, by_layer, roles_if, sliding
from dcp_hf.families.layer_settings import FULL, SLIDING, flagged
from dcp_hf.model_config import Config, setting

# MTP layers have a window, and no experts.
_is_windowed = sliding(
    flagged(
        "hybrid_layer_pattern",
        lambda s, layer: layer >= s.layers or (layer > 0 and (layer + 1) % 6 > 0),
    )
)
_is_routed = by_layer(
    "mlp_layer_types", "sparse", flagged("moe_layer_freq", lambda s, layer: 0 < layer < s.layers)
)


def _derived(config: Config) -> dict[str, Any]:
    share = {"partial_rotary_factor": config["partial_rotary_factor"]}
    bases = {FULL: config["rope_theta"], SLIDING: config["swa_rope_theta"]}
    usual = {kind: {"rope_theta": base, **share} for kind, base in bases.items()}
    found: dict[str, Any] = {"rope_parameters": config.get("rope_parameters") or usual}
    if (behind := config.get("sliding_window_size")) is not None:
        # This key does not count the query's own token.
        found["sliding_window"] = behind + 1 if type(behind) is int else behind
    return found


def _sinks(name: str, otherwise: Weight | None = None) -> Weight:
    return Weight(ATTENTION + name, lambda s: (s.heads,), otherwise=otherwise)


MIMO_V2_FLASH = with_deepseek_experts(LLAMA, dense_layers=1).derive(
    "mimo_v2_flash",
    "MiMoV2Flash",
    sizes={
        **STRICT_KV_HEADS,
        **STRICT_HEAD_DIM,
        "v_dim": setting("v_head_dim", default=128, nullable=False),
        "sliding_kv_heads": setting(
            "swa_num_key_value_heads", default=lambda s: 2 * s.kv_heads, nullable=False
        ),
        "dense_layers": lambda s: 1,
        "shared_ffn": lambda s: 0,
    },
    roles={
        "sinks": _sinks("attention_sink_bias", _sinks("sinks")),
        "mlp_norm": replace(LLAMA.roles["mlp_norm"], in_mtp="{block}pre_mlp_layernorm.{param}"),
        **mtp_roles("{block}enorm", "{block}hnorm", "{block}eh_proj", "{block}final_layernorm"),
    },
    kinds={"o": "other"},
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 192,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131072,
        "rope_theta": 5e6,
        "swa_rope_theta": 1e4,
        "partial_rotary_factor": 0.334,
        "sliding_window": 129,
        "attention_value_scale": 0.707,
    },
    spellings={"rms_norm_eps": ("rms_norm_eps", "layernorm_epsilon")},
    derived=_derived,
    irregular=True,
    mtp_block="{base}mtp.layers.{layer}.",
    mtp_like_last=False,
    attention=lambda s, layer: (*QKVO, "sinks") if _is_windowed(s, layer) else QKVO,
    routed=_is_routed,
    windowed=_is_windowed,
    layer_sizes=lambda s, layer: {"kv_heads": s.sliding_kv_heads} if _is_windowed(s, layer) else {},
    biased=roles_if(attention_bias=QKV),
)

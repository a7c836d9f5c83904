"""This module declares EXAONE 4.0 and 4.5, whose norms follow each sublayer, and K-EXAONE."""

from dataclasses import replace

from dcp_hf.families.building_blocks import (
    HEAD_NORMS,
    STRICT_KV_HEADS,
    mtp_roles,
    multimodal,
    norm,
    one_of,
    router_bias,
)
from dcp_hf.families.builtin.deepseek import with_deepseek_experts
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.builtin.qwen import QWEN2
from dcp_hf.families.builtin.qwen_vl import QWEN2_5_VL
from dcp_hf.families.family import NORMED_QKVO, by_layer, fused, sliding
from dcp_hf.model_config import Sizes, setting

_step = setting("sliding_window_pattern", default=4, nullable=False)
_is_windowed = sliding(lambda s, layer: (layer + 1) % _step(s) > 0)
_shared_experts = setting("num_shared_experts", default=1, least=0, nullable=False)

_EXAONE = LLAMA.derive(
    "exaone4",
    "Exaone4",
    sizes=STRICT_KV_HEADS,
    roles=HEAD_NORMS
    | mtp_roles("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
    defaults={"num_key_value_heads": 32, "rms_norm_eps": 1e-5, "sliding_window": 4096},
    mtp_block="mtp.layers.{layer}.",
    attention=lambda s, layer: NORMED_QKVO,
    windowed=lambda s, layer: bool(s.config["sliding_window"]) and _is_windowed(s, layer),
    # If the model has a window, the layers without one have no RoPE either.
    rotated=lambda s, layer: s.config["sliding_window"] is None or _is_windowed(s, layer),
    biased=lambda s: (),
)

EXAONE4 = replace(
    _EXAONE,
    roles={
        **{role: weight for role, weight in _EXAONE.roles.items() if role not in _EXAONE.norms},
        "post_attention_norm": norm("{block}post_attention_layernorm"),
        "post_mlp_norm": norm("{block}post_feedforward_layernorm"),
    },
    norms=("post_attention_norm", "post_mlp_norm"),
)


def _tower_qkv(sizes: Sizes) -> tuple[int, int, int]:
    keys = sizes.tower_hidden // sizes.tower_heads * sizes.tower_kv_heads
    return sizes.tower_hidden, keys, keys


# Its tower is Qwen2.5-VL's, with grouped queries.
EXAONE4_5 = multimodal(
    EXAONE4,
    "exaone4_5",
    "Exaone4_5_",
    "visual",
    sizes={
        **{n: size for n, size in QWEN2_5_VL.sizes.items() if n not in QWEN2.sizes},
        "tower_kv_heads": setting(
            "num_key_value_heads", default=8, within="vision_config", nullable=False
        ),
    },
    roles={
        **{role: weight for role, weight in QWEN2_5_VL.roles.items() if role not in QWEN2.roles},
        **fused(
            "{towers}visual.blocks.{layer}.attn.qkv.{param}",
            ("tower_q", "tower_k", "tower_v"),
            _tower_qkv,
            columns=lambda s: (s.tower_hidden,),
        ),
    },
)

EXAONE_MOE = with_deepseek_experts(_EXAONE, dense_layers=1).derive(
    "exaone_moe",
    "ExaoneMoe",
    sizes={
        "experts": setting("num_experts"),
        "shared_ffn": lambda s: _shared_experts(s) * s.expert_ffn,
    },
    roles=one_of(router_bias("{block}mlp"), router_bias()),
    defaults={"routed_scaling_factor": 2.5},
    # Its MTP layers are dense.
    mtp_like_last=False,
    routed=by_layer(
        "mlp_layer_types", "sparse", lambda s, layer: s.dense_layers <= layer < s.layers
    ),
    irregular=True,
)

"""This module declares Qwen3-Next and Qwen3.5, which mix Gated DeltaNet with gated attention."""

from dcp_hf.families.building_blocks import (
    ATTENTION,
    NESTED,
    ROUTED_EXPERTS,
    STRICT_KV_HEADS,
    mtp_roles,
    multimodal,
    norm,
    one_of,
    separate_experts,
    stacked_experts,
)
from dcp_hf.families.builtin.qwen import (
    GATED_SHARED,
    GATED_SHARED_ROLES,
    GATED_SHARED_SIZES,
    QWEN3,
    is_sparse_layer,
)
from dcp_hf.families.family import NORMED_QKVO, Prefixes, Weight, always, by_layer, fused, never
from dcp_hf.model_config import Sizes, setting
from dcp_hf.pieces import Shape

_DELTA = "{block}linear_attn."
_QKV = ("delta_q", "delta_k", "delta_v")
_CONVOLUTIONS = ("conv_q", "conv_k", "conv_v")
_DELTA_ROLES = (
    *(*_QKV, "delta_z", "delta_beta", "delta_alpha", *_CONVOLUTIONS),
    *("delta_decay", "delta_step", "delta_norm", "delta_out"),
)
_is_delta_layer = by_layer(
    "layer_types", "linear_attention", lambda s, layer: (layer + 1) % s.full_step > 0
)


def _qkv(sizes: Sizes) -> Shape:
    return (sizes.delta_keys, sizes.delta_keys, sizes.delta_values)


QWEN3_NEXT = QWEN3.derive(
    "qwen3_next",
    "Qwen3Next",
    sizes={
        **STRICT_KV_HEADS,
        "head_dim": setting("head_dim", default=256, nullable=False),
        "full_step": setting("full_attention_interval", default=4, nullable=False),
        "key_heads": setting("linear_num_key_heads"),
        "value_heads": setting("linear_num_value_heads"),
        "key_dim": setting("linear_key_head_dim"),
        "value_dim": setting("linear_value_head_dim"),
        "kernel": setting("linear_conv_kernel_dim", default=4, nullable=False),
        "delta_keys": lambda s: s.key_heads * s.key_dim,
        "delta_values": lambda s: s.value_heads * s.value_dim,
        **GATED_SHARED_SIZES,
    },
    roles={
        **fused(
            ATTENTION + "q_proj.{param}",
            ("q", "q_gate"),
            lambda s: (s.heads * s.head_dim,) * 2,
            groups=lambda s: s.heads,
        ),
        **fused(
            _DELTA + "in_proj_qkvz.{param}",
            (*_QKV, "delta_z"),
            lambda s: (*_qkv(s), s.delta_values),
            groups=lambda s: s.key_heads,
        ),
        **fused(
            _DELTA + "in_proj_ba.{param}",
            ("delta_beta", "delta_alpha"),
            lambda s: (s.value_heads,) * 2,
            groups=lambda s: s.key_heads,
        ),
        **fused(_DELTA + "conv1d.{param}", _CONVOLUTIONS, _qkv, columns=lambda s: (1, s.kernel)),
        "delta_decay": Weight(_DELTA + "A_log", lambda s: (s.value_heads,)),
        "delta_step": Weight(_DELTA + "dt_bias", lambda s: (s.value_heads,)),
        "delta_norm": norm(_DELTA + "norm", lambda s: s.value_dim),
        "delta_out": Weight(_DELTA + "out_proj.{param}", lambda s: (s.hidden, s.delta_values)),
        **ROUTED_EXPERTS,
        **GATED_SHARED_ROLES,
        **mtp_roles("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
    },
    defaults={"num_key_value_heads": 2, "partial_rotary_factor": 0.25, "norm_topk_prob": True},
    mtp_block="mtp.layers.{layer}.",
    attention=lambda s, layer: (
        _DELTA_ROLES if _is_delta_layer(s, layer) else (*NORMED_QKVO, "q_gate")
    ),
    beside_experts=lambda s: GATED_SHARED,
    routed=is_sparse_layer,
    windowed=never,
    centred=lambda role: role != "delta_norm",
)

QWEN3_5_TEXT = QWEN3_NEXT.derive(
    "qwen3_5_text",
    "Qwen3_5Text",
    generator="Qwen3_5ForCausalLM",
    roles={
        **fused(_DELTA + "in_proj_qkv.{param}", _QKV, _qkv),
        "delta_z": Weight(_DELTA + "in_proj_z.{param}", lambda s: (s.delta_values, s.hidden)),
        "delta_beta": Weight(_DELTA + "in_proj_b.{param}", lambda s: (s.value_heads, s.hidden)),
        "delta_alpha": Weight(_DELTA + "in_proj_a.{param}", lambda s: (s.value_heads, s.hidden)),
    },
    defaults={"num_key_value_heads": 4},
    prefixes=(Prefixes("model."), Prefixes(""), *NESTED),
    routed=never,
)

QWEN3_5_MOE_TEXT = QWEN3_5_TEXT.derive(
    "qwen3_5_moe_text",
    "Qwen3_5MoeText",
    generator="Qwen3_5MoeForCausalLM",
    roles=one_of(stacked_experts(), separate_experts()),
    defaults={"num_key_value_heads": 2},
    constants={"norm_topk_prob": True},
    routed=always,
)

_POSITIONS = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
QWEN3_5 = multimodal(QWEN3_5_TEXT, "qwen3_5", "Qwen3_5", "visual", defaults=_POSITIONS)
QWEN3_5_MOE = multimodal(
    QWEN3_5_MOE_TEXT, "qwen3_5_moe", "Qwen3_5Moe", "visual", defaults=_POSITIONS
)

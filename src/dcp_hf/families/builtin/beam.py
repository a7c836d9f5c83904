"""This module declares Beam, with four norms a layer, gated attention and grouped experts."""

from dcp_hf.families.building_blocks import (
    ATTENTION,
    EXPERT_SIZES,
    FOUR_NORMS,
    ROUTED_EXPERTS,
    STRICT_KV_HEADS,
    router_bias,
)
from dcp_hf.families.builtin.muse import NORMS_AND_GATE
from dcp_hf.families.builtin.qwen import QWEN3
from dcp_hf.families.family import NORMED_QKVO, Weight, by_layer, sliding
from dcp_hf.model_config import Sizes, setting

_is_sliding = sliding(lambda s, layer: (layer + 1) % 6 > 0 and layer + 1 < s.layers)


def _is_rotated(sizes: Sizes, layer: int) -> bool:
    """Tells whether a layer's kind has RoPE settings. By default only sliding attention has."""
    rope, windowed = sizes.config.get("rope_parameters"), _is_sliding(sizes, layer)
    if not isinstance(rope, dict):
        return windowed
    return rope.get("sliding_attention" if windowed else "full_attention") is not None


BEAM = QWEN3.derive(
    "beam",
    "Beam",
    sizes={
        **STRICT_KV_HEADS,
        **EXPERT_SIZES,
        "experts": setting("num_experts"),
        # This is 1 if some layers scale their queries by position, as all without RoPE do.
        "scalable_softmax": lambda s: int(not all(_is_rotated(s, n) for n in range(s.layers))),
    },
    roles={
        **NORMS_AND_GATE,
        "q_gate_offset": Weight(ATTENTION + "gate_bias", lambda s: (s.heads,)),
        **ROUTED_EXPERTS,
        **router_bias(),
    },
    kinds={"q_gate_offset": "other"},
    defaults={
        "num_key_value_heads": 8,
        "sliding_window": 512,
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "final_logit_softcapping": 30.0,
    },
    constants={
        "rope_theta": 1e4,
        "scoring_func": "sigmoid",
        "group_scores": 2,
        "depth_scaled_residual": True,
    },
    norms=FOUR_NORMS,
    attention=lambda s, layer: (*NORMED_QKVO, "q_gate", "q_gate_offset"),
    beside_experts=lambda s: ("router_bias",),
    routed=by_layer("mlp_layer_types", "sparse", lambda s, layer: layer >= 3),
    windowed=_is_sliding,
    rotated=_is_rotated,
    fp32=(*QWEN3.fp32, "*.mlp.gate.weight"),
)

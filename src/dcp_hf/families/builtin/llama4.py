"""This module declares Llama 4, which has transposed stacks of experts, and layers without RoPE."""

from dcp_hf.families.building_blocks import (
    PLAIN_EXPERT_SIZES,
    SIDE_BY_SIDE,
    STRICT_HEAD_DIM,
    STRICT_KV_HEADS,
    gated_mlp,
    multimodal,
    one_of,
    router,
    separate_experts,
    shared_expert,
    stacked_experts,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import QKVO, SHARED_MLP, by_layer, roles_if
from dcp_hf.model_config import Sizes, setting

_MLP = "{block}feed_forward."


def _has_experts(sizes: Sizes, layer: int) -> bool:
    listed = sizes.listed("moe_layers")
    return (layer + 1) % sizes.sparse_step == 0 if listed is None else layer in listed


LLAMA4_TEXT = LLAMA.derive(
    "llama4_text",
    "Llama4Text",
    generator="Llama4ForCausalLM",
    sizes={
        **PLAIN_EXPERT_SIZES,
        **STRICT_KV_HEADS,
        **STRICT_HEAD_DIM,
        "ffn": setting("intermediate_size_mlp"),
        "shared_ffn": lambda s: s.expert_ffn,
        "sparse_step": setting("interleave_moe_layer_step", default=1, nullable=False),
        "full_step": setting("no_rope_layer_interval", default=4, nullable=False),
        "rope_interleaved": lambda s: 1,
    },
    roles={
        **gated_mlp("", _MLP, lambda s: s.ffn),
        **router(_MLP + "router"),
        # Its FP8 releases have a tensor per expert.
        **one_of(stacked_experts(_MLP, transposed=True), separate_experts(_MLP)),
        **shared_expert(_MLP + "shared_expert"),
    },
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 5e5,
        "num_experts_per_tok": 1,
        "use_qk_norm": True,
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
        "floor_scale": 8192,
    },
    constants={"scoring_func": "sigmoid", "norm_topk_prob": False, "weigh_expert_inputs": True},
    beside_experts=lambda s: SHARED_MLP,
    irregular=True,
    routed=_has_experts,
    # Despite its name, the list has 1 for a layer with RoPE.
    rotated=by_layer("no_rope_layers", 1, lambda s, layer: (layer + 1) % s.full_step > 0),
    biased=roles_if(attention_bias=QKVO),
)

LLAMA4 = multimodal(
    LLAMA4_TEXT, "llama4", "Llama4", "vision_model", "multi_modal_projector", prefixes=SIDE_BY_SIDE
)

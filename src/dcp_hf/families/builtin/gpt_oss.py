"""This module declares gpt-oss, with attention sinks, biases, and alternating gate and up rows."""

from dcp_hf.families.building_blocks import (
    ATTENTION,
    PLAIN_EXPERT_SIZES,
    STRICT_HEAD_DIM,
    STRICT_KV_HEADS,
    router,
    stacked_experts,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import EXPERT_MLP, QKVO, Weight, always, roles_if, sliding

_attention_biases = roles_if(attention_bias=QKVO)

GPT_OSS = LLAMA.derive(
    "gpt_oss",
    "GptOss",
    sizes=PLAIN_EXPERT_SIZES | STRICT_KV_HEADS | STRICT_HEAD_DIM,
    roles={
        "sinks": Weight(ATTENTION + "sinks", lambda s: (s.heads,)),
        **router("{block}mlp.router"),
        **stacked_experts(gate_up_groups=lambda s: s.expert_ffn, transposed=True),
    },
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "sliding_window": 128,
        "attention_bias": True,
        "swiglu_limit": 7.0,
        "swiglu_alpha": 1.702,
    },
    # Its config.json says "silu". The activation is `x * sigmoid(1.702 * x) * (up + 1)`.
    constants={"hidden_act": "quick_gelu", "glu_offset": 1.0, "norm_topk_prob": True},
    attention=lambda s, layer: (*QKVO, "sinks"),
    routed=always,
    windowed=sliding(lambda s, layer: layer % 2 == 0),
    biased=lambda s: (*_attention_biases(s), "router", *EXPERT_MLP),
)

"""This module declares Gemma 2 and 3, with four zero-centered norms a layer and a tied head."""

from dcp_hf.families.building_blocks import (
    FOUR_NORMS,
    HEAD_NORMS,
    SIDE_BY_SIDE,
    STRICT_HEAD_DIM,
    STRICT_KV_HEADS,
    multimodal,
    norm,
    towers,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import NORMED_QKVO, QKVO, Tower, roles_if, sliding
from dcp_hf.model_config import setting

GEMMA2 = LLAMA.derive(
    "gemma2",
    "Gemma2",
    sizes=STRICT_KV_HEADS | STRICT_HEAD_DIM,
    roles={
        "post_attention_norm": norm("{block}post_attention_layernorm"),
        "mlp_norm": norm("{block}pre_feedforward_layernorm"),
        "post_mlp_norm": norm("{block}post_feedforward_layernorm"),
    },
    defaults={
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    },
    constants={"scale_embedding": True},
    norms=FOUR_NORMS,
    windowed=sliding(lambda s, layer: layer % 2 == 0),
    biased=roles_if(attention_bias=QKVO),
    centred=lambda role: True,
)

GEMMA3_TEXT = GEMMA2.derive(
    "gemma3_text",
    "Gemma3Text",
    generator="Gemma3ForCausalLM",
    sizes={"full_step": setting("sliding_window_pattern", default=6, nullable=False)},
    roles=HEAD_NORMS,
    # The published multimodal files leave out every size that is the default.
    defaults={
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "final_logit_softcapping": None,
        "attn_logit_softcapping": None,
    },
    attention=lambda s, layer: NORMED_QKVO,
    windowed=sliding(lambda s, layer: (layer + 1) % s.full_step > 0),
)

GEMMA3 = multimodal(
    GEMMA3_TEXT,
    "gemma3",
    "Gemma3",
    prefixes=SIDE_BY_SIDE,
    towers={
        "vision_tower": Tower(("{towers}vision_tower.vision_model.", "{towers}vision_tower.")),
        **towers("multi_modal_projector"),
    },
)

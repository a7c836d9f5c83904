"""This module has the specimens that differ from others only in names, prefixes or towers."""

from dataclasses import replace

import transformers

from tests.support.zoo.specimen import (
    AUDIO,
    CLIP_TOWER,
    DENSE,
    GROUPED,
    HEADS,
    HYBRID,
    LATENT,
    LAYER,
    MOE,
    NESTED_LAYER,
    QWEN_TOWER,
    TOWER,
    VISUAL,
    Bridged,
    Specimen,
    axes,
    seeing,
)

# Its own from_pretrained also needs a file of voices, which a save without a source cannot have.
_OMNI = transformers.Qwen2_5OmniForConditionalGeneration
OMNI_FROM_PRETRAINED = _OMNI.from_pretrained
del _OMNI.from_pretrained

_VISION = ("vision_tower", "multi_modal_projector")
_BESIDE = "language_model.model.layers.1."
_FOUR_HEADS = DENSE | {"num_attention_heads": 4}
_QWEN3 = HEADS | {"model_type": "qwen3"}
_WHISPER = {k: v for k, v in AUDIO.items() if k not in ("output_dim", "downsample_hidden_size")}
# Positions from 8 on would have their queries scaled.
FAR_SCALED = {
    "rope_type": "yarn",
    "rope_theta": 300.0,
    "factor": 4.0,
    "original_max_position_embeddings": 8,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.5,
}


def _hearing(text, tower):
    return {"text_config": text, "audio_config": tower, "tie_word_embeddings": False}


_ALL = {
    "internlm3": Specimen(
        HEADS | {"qkv_bias": True, "bias": True}, (LAYER + "self_attn.q_proj.weight",)
    ),
    "hy_v3": Specimen(
        HEADS | MOE | {"num_shared_experts": 2, "router_scaling_factor": 1.5},
        (
            LAYER + "mlp.router.gate.weight",
            LAYER + "mlp.expert_bias",
            LAYER + "mlp.shared_mlp.up_proj.weight",
            LAYER + "mlp.experts.3.up_proj.weight",
        ),
    ),
    "sarvam_moe": Specimen(
        HEADS | GROUPED,
        (
            "model.word_embeddings.weight",
            LAYER + "attention.query_key_value.weight",
            LAYER + "attention.query_layernorm.weight",
            LAYER + "mlp.gate.expert_bias",
        ),
    ),
    "sarvam_mla": Specimen(
        LATENT | {"q_lora_rank": None},
        (LAYER + "self_attn.q_proj.weight", LAYER + "mlp.gate.e_score_correction_bias"),
    ),
    "kimi_k25": Specimen(
        seeing(
            LATENT | {"n_group": 1},
            TOWER
            | {"num_hidden_layers": 1, "num_attention_heads": 2}
            | {"pos_emb_height": 2, "pos_emb_width": 2},
            projection_hidden_size=16,
        ),
        (
            _BESIDE + "mlp.experts.7.up_proj.weight",
            "vision_tower.encoder.blocks.0.wqkv.weight",
            "mm_projector.proj.0.weight",
        ),
        {
            r"^language_model\.model\.blocks": "language_model.model.layers",
            r"^model\.(?=vi|mm)": "",
        },
        towers=("vision_tower", "mm_projector"),
        own_towers=True,
    ),
    "mistral3": Specimen(
        seeing(HEADS | {"sliding_window": None}, CLIP_TOWER | {"head_dim": 8}),
        (_BESIDE + "mlp.up_proj.weight", "vision_tower.patch_conv.weight"),
        towers=_VISION,
    ),
    "internvl": Specimen(
        seeing(DENSE, CLIP_TOWER),
        (_BESIDE + "self_attn.q_proj.weight", "multi_modal_projector.linear_1.weight"),
        towers=_VISION,
    ),
    "qwen2_vl": Specimen(
        seeing(
            _FOUR_HEADS | axes(2, 1, 1),
            {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        ),
        (LAYER + "self_attn.q_proj.bias", "visual.blocks.0.mlp.fc1.weight"),
        towers=VISUAL,
    ),
    "qwen2_5_omni": Specimen(
        {
            "thinker_config": seeing(
                _FOUR_HEADS | axes(2, 1, 1), QWEN_TOWER, audio_config=_WHISPER | {"output_dim": 32}
            ),
            "enable_audio_output": False,
        },
        ("thinker.model.layers.1.self_attn.q_proj.bias", "thinker.audio_tower.proj.weight"),
        towers=("visual", "audio_tower"),
        extra={"talker.codec_head.weight": (8, 4), "token2wav.code2wav_dit_model.weight": (8, 4)},
    ),
    "glm4v": Specimen(
        seeing(
            DENSE | {"num_attention_heads": 2} | axes(2, 1, 1, partial_rotary_factor=0.5),
            QWEN_TOWER | {"image_size": 4},
        ),
        (NESTED_LAYER + "mlp.gate_up_proj.weight", "model.visual.post_layernorm.weight"),
        towers=VISUAL,
        gap="a norm follows",
        refused="more than two norms",
    ),
    "qwen3_asr": Specimen(
        _hearing(_QWEN3, AUDIO),
        (NESTED_LAYER + "self_attn.q_norm.weight", "model.multi_modal_projector.linear_1.weight"),
        towers=("audio_tower", "multi_modal_projector"),
    ),
    "qwen2_audio": Specimen(
        _hearing(DENSE, _WHISPER | {"max_source_positions": 4}),
        (_BESIDE + "self_attn.q_proj.bias", "audio_tower.conv1.weight"),
        {r"^language_model\.model\.model\.": "language_model.model."},
        towers=("audio_tower", "multi_modal_projector"),
    ),
    "minicpmv4_6": Specimen(
        seeing(HYBRID | axes(1, 1, 0), CLIP_TOWER, insert_layer_id=0),
        ("model.language_model.layers.0.linear_attn.in_proj_z.weight",),
        towers=("vision_tower", "merger"),
    ),
    "ovis2_5": Specimen(
        seeing(_QWEN3, CLIP_TOWER | {"vocab_size": 12}),
        ("llm.model.layers.1.mlp.up_proj.weight", "visual_tokenizer.head.0.weight", "vte.weight"),
        towers=("visual_tokenizer", "vte"),
        own_towers=True,
    ),
    "llava_onevision1_5": Specimen(
        seeing(_QWEN3, QWEN_TOWER),
        (LAYER + "self_attn.q_norm.weight", "visual.class_embedding"),
        {r"^model\.model\.": "model."},
        towers=VISUAL,
    ),
}
_ALWAYS = ("hy_v3", "sarvam_moe", "kimi_k25", "ovis2_5")
_TOWERED = Bridged(patches=("cpu_towers",), forward=False)
_ROUTED = Bridged(((2, 1, 1), (1, 2, 2)))
# Megatron-Bridge does not pad these models' embeddings, and has Ministral 3's YaRN built in.
_PADDED = {"vocab_size": 1280}
_MINISTRAL3 = HEADS | _PADDED | {"model_type": "ministral3", "max_position_embeddings": 32768}
_THINKER = _ALL["qwen2_5_omni"].settings["thinker_config"]
_PADDED_THINKER = _THINKER | {"text_config": _THINKER["text_config"] | _PADDED}
# mcore-bridge reads these keys of the published config, which transformers has no use for.
_HY3 = dict.fromkeys(("qk_norm", "moe_router_enable_expert_bias", "moe_router_use_sigmoid"), True)
_BRIDGES = {
    "mcore-bridge": {
        **dict.fromkeys(("qwen2_vl", "qwen2_5_omni", "glm4v", "internvl"), _TOWERED),
        "internlm3": Bridged(settings={"qkv_bias": False, "bias": False}),
        "hy_v3": replace(_ROUTED, settings=_HY3 | {"first_k_dense_replace": 1, "route_norm": True}),
    },
    "megatron-bridge": {
        "hy_v3": _ROUTED,
        "qwen2_audio": _TOWERED,
        "qwen2_5_omni": replace(_TOWERED, settings={"thinker_config": _PADDED_THINKER}),
        "mistral3": replace(_TOWERED, settings={"text_config": _MINISTRAL3}),
    },
}
SPECIMENS = {
    family: replace(
        each,
        long=family not in _ALWAYS,
        bridges={bridge: cases[family] for bridge, cases in _BRIDGES.items() if family in cases},
    )
    for family, each in _ALL.items()
}

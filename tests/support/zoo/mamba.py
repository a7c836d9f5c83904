"""This module has the specimens of the families with Mamba-2 layers."""

from tests.support.zoo.specimen import DENSE, HEADS, Bridged, Specimen

NEMOTRON = {key: value for key, value in HEADS.items() if key != "num_hidden_layers"} | {
    "layers_block_type": ["linear_attention", "full_attention", "moe", "mlp"],
    "mamba_num_heads": 8,
    "mamba_head_dim": 6,
    "n_groups": 4,
    "ssm_state_size": 5,
    "chunk_size": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "moe_intermediate_size": 20,
    "moe_shared_expert_intermediate_size": 28,
    "moe_latent_size": 12,
}
_ENCODER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_RADIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 2}
_KERNELS = ("cpu_mamba",)
_PATCHES = (*_KERNELS, "stock_hybrid")
_BOTH = {
    "megatron-bridge": Bridged(((2, 1, 1), (1, 2, 2)), patches=_PATCHES),
    # Its loader skips dense MLPs, and under TP it cuts several experts on one rank wrongly.
    "mcore-bridge": Bridged(
        ((2, 1, 2), (1, 2, 2)),
        settings={
            "layers_block_type": ["linear_attention", "full_attention", "moe", "linear_attention"],
            "n_routed_experts": 2,
            "n_group": 1,
        },
        patches=_PATCHES,
        # Its mixer does not take the arguments that megatron-core 0.21 passes.
        forward=False,
    ),
}
_WRONG_IN_FALCON = {
    "layernorm_epsilon": 0.25,
    "key_multiplier": 1.0,
    "ssm_multipliers": (1.0,) * 5,
    "rotary_base": 500,
}

SPECIMENS = {
    "nemotron_h": Specimen(
        NEMOTRON,
        (
            "backbone.embeddings.weight",
            "backbone.norm_f.weight",
            "backbone.layers.2.norm.weight",
        ),
        builder="cpu_mamba",
        bridges=_BOTH,
    ),
    "nemotron_h_omni": Specimen(
        {
            "text_config": NEMOTRON,
            "vision_config": _RADIO
            | {"image_size": 4, "max_img_size": 4, "video_temporal_patch_size": 2},
            "audio_config": _ENCODER
            | {"num_mel_bins": 8, "subsampling_conv_channels": 4}
            | {"projection_hidden_size": 8, "projection_bias": False},
            "vision_hidden_size": 8,
            "projector_hidden_size": 8,
            "image_token_id": 200,
        },
        (
            "language_model.backbone.layers.0.mixer.in_proj.weight",
            "language_model.backbone.layers.2.mixer.experts.7.up_proj.weight",
            "language_model.backbone.layers.2.mixer.fc1_latent_proj.weight",
            "language_model.lm_head.weight",
            "vision_model.radio_model.model.blocks.0.attn.qkv.weight",
            "mlp1.3.weight",
            "sound_projection.linear1.weight",
        ),
        {r"^language_model\.model\.": "language_model.backbone."},
        towers=("vision_model", "mlp1", "sound_"),
        builder=None,
    ),
    "nemo_speechlm": Specimen(
        {
            "text_config": NEMOTRON | {"moe_latent_size": None},
            "audio_config": {
                "asr_config": _ENCODER | {"num_mel_bins": 4},
                "diarization_config": {
                    "audio_config": _ENCODER | {"num_mel_bins": 4},
                    "head_config": {"hidden_size": 4, "audio_hidden_size": 8},
                },
            },
            "word_timestamp_config": _ENCODER | {"vocab_size": 6, "blank_token_id": 5},
        },
        (
            "llm.model.embed_tokens.weight",
            "llm.model.layers.0.mixer._fp32_params.A_log",
            "llm.model.layers.2.mixer.shared_experts.up_proj.weight",
            "perception.proj.weight",
        ),
        towers=("perception", "ctc_timestamp"),
        extra={"llm.mtp.layers.0.enorm.weight": (32,)},
        builder=None,
    ),
    "falcon_h1": Specimen(
        DENSE
        | {"mamba_d_ssm": 48, "mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 5}
        | {"mamba_chunk_size": 4, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
        | {"embedding_multiplier": 1.7, "lm_head_multiplier": 0.8, "key_multiplier": 0.6}
        | {"attention_in_multiplier": 1.2, "attention_out_multiplier": 0.9}
        | {"ssm_in_multiplier": 1.3, "ssm_out_multiplier": 0.7}
        | {"mlp_multipliers": [0.5, 1.4], "ssm_multipliers": [0.4, 0.6, 0.8, 1.1, 1.5]},
        (
            "model.layers.1.mamba.in_proj.weight",
            "model.layers.1.feed_forward.up_proj.weight",
            "model.final_layernorm.weight",
        ),
        gap="side by side",
        refused="side by side",
        builder=None,
        bridges={"megatron-bridge": Bridged(patches=_KERNELS, wrong=_WRONG_IN_FALCON)},
    ),
}

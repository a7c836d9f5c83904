"""This module has the specimens whose layers are one attention and one MLP, in a `GPTModel`."""

from tests.support.zoo.specimen import (
    AUDIO,
    CHOSEN,
    CLIP_TOWER,
    DENSE,
    GEMMA,
    GROUPED,
    HEADS,
    HYBRID,
    INDEXED,
    LATENT,
    LAYER,
    LLAMA4,
    MOE,
    NESTED_LAYER,
    QWEN3_TOWER,
    QWEN_TOWER,
    SHARED,
    SIDE_BY_SIDE,
    VISUAL,
    Bridged,
    Specimen,
    axes,
    seeing,
)

SPECIMENS = {
    "gemma2": Specimen(
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
        (LAYER + "pre_feedforward_layernorm.weight",),
        gap="softcapping",
        refused="more than two norms",
    ),
    "gemma3_text": Specimen(
        GEMMA | {"sliding_window_pattern": 3},
        (LAYER + "self_attn.q_norm.weight",),
        gap="RoPE of their own",
        refused="more than two norms",
    ),
    "gemma3": Specimen(
        seeing(GEMMA | {"sliding_window_pattern": 2}, CLIP_TOWER, mm_tokens_per_image=1),
        (
            "language_model.model.layers.1.mlp.up_proj.weight",
            "vision_tower.vision_model.post_layernorm.weight",
        ),
        SIDE_BY_SIDE | {r"^vision_tower\.(?!vision_model)": "vision_tower.vision_model."},
        towers=("vision_tower", "multi_modal_projector"),
        gap="square root",
        refused="more than two norms",
        long=True,
    ),
    "phi3": Specimen(
        DENSE | {"sliding_window": 5},
        (LAYER + "self_attn.qkv_proj.weight", LAYER + "mlp.gate_up_proj.weight"),
    ),
    "glm4": Specimen(
        HEADS,
        (LAYER + "post_self_attn_layernorm.weight", LAYER + "self_attn.k_proj.bias"),
        gap="a norm follows",
        refused="more than two norms",
    ),
    "ernie4_5": Specimen(
        HEADS | {"tie_word_embeddings": True}, (LAYER + "mlp.up_proj.weight",), long=True
    ),
    "mixtral": Specimen(
        DENSE | CHOSEN | {"num_local_experts": 4}, (LAYER + "block_sparse_moe.experts.3.w3.weight",)
    ),
    "qwen2_moe": Specimen(
        DENSE | SHARED | {"mlp_only_layers": [2]},
        (LAYER + "mlp.shared_expert_gate.weight",),
        long=True,
    ),
    "olmoe": Specimen(
        DENSE | CHOSEN | {"num_experts": 4},
        (LAYER + "mlp.experts.3.up_proj.weight",),
        gap="span all heads",
        refused="span all heads",
        long=True,
    ),
    "glm4_moe": Specimen(
        HEADS | GROUPED | {"use_qk_norm": True, "attention_bias": True},
        (LAYER + "mlp.gate.e_score_correction_bias", LAYER + "mlp.shared_experts.up_proj.weight"),
        bridges=dict.fromkeys(
            ("megatron-bridge", "mcore-bridge"),
            Bridged(
                ((2, 1, 1), (1, 2, 2)),
                settings={"n_shared_experts": 1, "num_nextn_predict_layers": 0},
            ),
        ),
    ),
    "ernie4_5_moe": Specimen(
        DENSE | {"moe_intermediate_size": 20, "moe_num_experts": 4, "moe_k": 2},
        (LAYER + "mlp.moe_statics.e_score_correction_bias",),
        extra={"model.mtp_linear_proj.0.weight": (32, 64)},
        gap="bias to softmax",
        refused="bias to softmax scores",
    ),
    "dots1": Specimen(
        DENSE | GROUPED | {"sliding_window": 3, "max_window_layers": 2},
        (LAYER + "self_attn.k_norm.weight", LAYER + "mlp.experts.7.down_proj.weight"),
        long=True,
    ),
    "minimax_m2": Specimen(
        HEADS
        | CHOSEN
        | {"num_local_experts": 4, "rotary_dim": 4}
        | {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
        (
            LAYER + "block_sparse_moe.e_score_correction_bias",
            LAYER + "block_sparse_moe.gate.weight",
        ),
        gap="span all heads",
        refused="span all heads",
    ),
    "llama4_text": Specimen(
        LLAMA4, (LAYER + "feed_forward.experts.gate_up_proj",), gap="only in the layers with RoPE"
    ),
    "llama4": Specimen(
        seeing(
            LLAMA4 | {"use_qk_norm": False},
            CLIP_TOWER
            | {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8},
        ),
        (
            "language_model.model.layers.1.feed_forward.router.weight",
            "language_model.lm_head.weight",
        ),
        towers=("vision_model", "multi_modal_projector"),
        limit="chunks of 8192",
        long=True,
    ),
    "gpt_oss": Specimen(
        HEADS
        | CHOSEN
        | {
            "intermediate_size": 32,
            "num_local_experts": 4,
            "sliding_window": 3,
            "swiglu_limit": 7.0,
        },
        (
            LAYER + "self_attn.sinks",
            LAYER + "mlp.experts.gate_up_proj_bias",
            LAYER + "mlp.router.bias",
        ),
    ),
    "deepseek_v2": Specimen(
        LATENT
        | {"n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}
        | {"norm_topk_prob": False, "routed_scaling_factor": 2.0},
        (LAYER + "self_attn.kv_a_proj_with_mqa.weight",),
        long=True,
    ),
    "kimi_k2": Specimen(
        LATENT | {"n_group": 1},
        (LAYER + "self_attn.q_a_proj.weight",),
        like="deepseek_v3",
        extra={LAYER + "self_attn.rotary_emb.inv_freq": (2,)},
        long=True,
    ),
    "glm4_moe_lite": Specimen(
        LATENT | {"rms_norm_eps": 1e-6}, (LAYER + "self_attn.q_b_proj.weight",), long=True
    ),
    "deepseek_v32": Specimen(
        INDEXED, (LAYER + "self_attn.indexer.k_norm.bias",), limit="q_layernorm"
    ),
    "glm_moe_dsa": Specimen(
        INDEXED | {"rms_norm_eps": 1e-6},
        (LAYER + "self_attn.indexer.wq_b.weight",),
        limit="q_layernorm",
        long=True,
    ),
    "qwen3_next": Specimen(
        HYBRID | SHARED,
        (
            "model.layers.0.linear_attn.in_proj_qkvz.weight",
            LAYER + "mlp.experts.3.gate_proj.weight",
        ),
    ),
    "qwen3_5_text": Specimen(HYBRID, (), long=True),
    "qwen3_5": Specimen(
        seeing(HYBRID | axes(1, 1, 0), QWEN_TOWER | {"num_position_embeddings": 4}),
        (
            "model.language_model.layers.0.linear_attn.in_proj_z.weight",
            "model.visual.pos_embed.weight",
        ),
        towers=VISUAL,
        limit="text only",
        long=True,
    ),
    "qwen3_5_moe": Specimen(
        seeing(HYBRID | SHARED | axes(1, 1, 0), QWEN_TOWER | {"num_position_embeddings": 4}),
        (NESTED_LAYER + "mlp.experts.gate_up_proj",),
        towers=VISUAL,
        limit="text only",
    ),
    "qwen2_5_vl": Specimen(
        seeing(
            DENSE | {"num_attention_heads": 4} | axes(2, 1, 1),
            QWEN_TOWER | {"fullatt_block_indexes": [1]},
        ),
        (LAYER + "self_attn.q_proj.bias", "visual.blocks.1.attn.qkv.weight"),
        {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."},
        towers=VISUAL,
    ),
    "qwen3_vl": Specimen(
        seeing(HEADS | axes(2, 1, 1) | {"tie_word_embeddings": True}, QWEN3_TOWER),
        (
            NESTED_LAYER + "self_attn.q_norm.weight",
            "model.visual.deepstack_merger_list.0.norm.weight",
        ),
        towers=VISUAL,
        limit="text only",
        long=True,
    ),
    "qwen3_vl_moe": Specimen(
        seeing(HEADS | MOE | axes(2, 1, 1), QWEN3_TOWER),
        (NESTED_LAYER + "mlp.experts.down_proj",),
        towers=VISUAL,
        limit="text only",
    ),
    "qwen3_omni_moe": Specimen(
        {
            "thinker_config": seeing(HEADS | MOE | axes(2, 1, 1), QWEN3_TOWER, audio_config=AUDIO),
            "enable_audio_output": False,
        },
        ("thinker.model.layers.1.mlp.experts.3.up_proj.weight", "thinker.lm_head.weight"),
        towers=("visual", "audio_tower"),
        extra={"talker.codec_head.weight": (8, 4), "code2wav.code_embedding.weight": (8, 4)},
        limit="text only",
    ),
    "glm4v_moe": Specimen(
        seeing(
            HEADS | GROUPED | {"head_dim": 16} | axes(2, 1, 1, partial_rotary_factor=0.5),
            QWEN_TOWER | {"image_size": 4},
        ),
        (NESTED_LAYER + "mlp.experts.7.up_proj.weight", "model.visual.post_layernorm.weight"),
        towers=VISUAL,
        long=True,
    ),
    "kimi_vl": Specimen(
        LATENT | {"q_lora_rank": None, "n_group": 1},
        ("language_model.model.layers.1.self_attn.q_proj.weight", "language_model.lm_head.weight"),
        {r"^(?=model|lm_head)": "language_model."},
        like="deepseek_v3",
        towers=("vision_tower", "multi_modal_projector"),
        extra={
            "vision_tower.final_layernorm.weight": (16,),
            "multi_modal_projector.linear_1.weight": (8, 16),
        },
    ),
}

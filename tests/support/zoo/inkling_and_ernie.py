"""This module has the specimens of Inkling 2 and ERNIE 4.5 VL, which only the bridges build."""

from tests.support.zoo.specimen import CHOSEN, DENSE, HEADS, LAYER, Bridged, Specimen, axes, seeing

_TEXT = (
    HEADS
    | CHOSEN
    | {
        "vocab_size": 128,
        "unpadded_vocab_size": 101,
        "swa_num_attention_heads": 8,
        "swa_num_key_value_heads": 2,
        "swa_head_dim": 8,
        "sliding_window_size": 3,
        "d_rel": 5,
        "rel_extent": 6,
        "log_scaling_n_floor": 4,
        "layer_types": ["hybrid_sliding", "hybrid"] * 2,
        "n_layers_per_attn_res_block": 2,
        "moe_intermediate_size": 64,
        "n_routed_experts": 4,
        "route_scale": 1.5,
        "qk_l2_clip_threshold": 2.0,
        "rel_l2_clip_threshold": 1.0,
        "conv_kernel_size": 3,
    }
)
del _TEXT["intermediate_size"], _TEXT["tie_word_embeddings"]
_TOWER = {
    "model_type": "inkling2_vision",
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 2,
    "posemb_grid_size": 2,
    "temporal_patch_size": 1,
    "projection_hidden_dim": 8,
    "text_hidden_size": 32,
}
_PUBLISHED = (
    "model.llm.layers.1.attn.k_sconv.static_w",
    "model.llm.layers.0.mlp.experts.w13_weight",
    "model.llm.attn_res.attn_queries.0",
    "model.visual.backbone.layers.0.ls_1.gamma",
)
# Megatron-Bridge reads these from the release's config, and transformers' class lacks them.
_RELEASED = {
    **dict.fromkeys(("pre_norm_pre_affine", "final_norm_pre_affine", "q_bias", "o_bias"), False),
    **dict.fromkeys(("use_gate_bias", "use_value_norm_no_gamma"), True),
    "attn_res_normalize_values": True,
    "n_shared_experts": 0,
    "local_layer_ids": [0, 2],
}
_LOOP = {
    "loop_layer_index_start": 2,
    "loop_layer_index_end": 4,
    "loop_num_passes": 2,
    "loop_gate_rank": 7,
    "swa_num_attention_heads": 4,
    "swa_head_dim": 6,
}
_BY_A_BRIDGE = {"towers": ("visual",), "builder": None, "refused": "relative"}

SPECIMENS = {
    "inkling2": Specimen(
        {"text_config": _TEXT, "vision_config": _TOWER},
        _PUBLISHED,
        gap="relative",
        bridges={
            "megatron-bridge": Bridged(
                ((2, 1, 1), (1, 1, 2)),
                {"variable_seq_lengths": False},
                {"text_config": _TEXT | _RELEASED},
                wrong={"inkling2_attn_res_block_size": 1, "inkling2_mlp_up_softcap": 2.0},
            )
        },
        **_BY_A_BRIDGE,
    ),
    "inkling2_loop": Specimen(
        {"text_config": _TEXT | _LOOP, "vision_config": _TOWER},
        (*_PUBLISHED, "model.llm.layers.2.controllers.k.gain_weight"),
        gap="relative",
        bridges={
            "mcore-bridge": Bridged(
                ((1, 1, 2),),
                {"moe_token_dispatcher_type": "alltoall"},
                text_only=True,
                wrong={"moe_router_topk": 1},
            )
        },
        **_BY_A_BRIDGE,
    ),
    "ernie4_5_vl_moe": Specimen(
        seeing(
            DENSE
            | axes(1, 1, 2, rope_theta=300.0)
            | {"num_attention_heads": 4, "tie_word_embeddings": True}
            | {"moe_intermediate_size": [20, 12], "moe_num_experts": 4, "moe_k": 2},
            {
                "depth": 1,
                "hidden_size": 16,
                "intermediate_size": 24,
                "num_heads": 2,
                "patch_size": 2,
            },
        ),
        (
            LAYER + "mlp.gate.weight_1",
            LAYER + "mlp.experts.7.up_proj.weight",
            "model.resampler_model.spatial_linear.3.weight",
        ),
        towers=("vision_model", "resampler_model"),
        gap="images",
        refused="image_router",
        builder=None,
        bridges={
            "megatron-bridge": Bridged(
                ((2, 1, 1), (1, 2, 2)),
                {"moe_grouped_gemm": False},
                wrong={"moe_router_topk": 1},
                text_only=True,
            )
        },
    ),
}

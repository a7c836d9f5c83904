"""This module has the families with hyper-connections or Kimi Delta Attention."""

from tests.support.zoo.specimen import (
    DENSE,
    LATENT,
    NESTED_LAYER,
    QWEN_TOWER,
    VISUAL,
    Bridged,
    Specimen,
    seeing,
)

_STOCK = {"builder": "stock_hybrid", "newer": True}
_PATCHES = ("stock_hybrid",)
_UNPADDED = {"make_vocab_size_divisible_by": 1}
_FIXED_YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
_STREAMS = {"hc_mult": 3, "hc_sinkhorn_iters": 2, "swiglu_limit": 0.9}
_V4 = {key: value for key, value in DENSE.items() if key != "intermediate_size"} | {
    **_STREAMS,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 12,
    "o_groups": 2,
    "o_lora_rank": 6,
    "compress_ratios": [0, 4, 128, 4],
    "sliding_window": 3,
    "index_n_heads": 24,
    "index_head_dim": 8,
    "index_topk": 1,
    "compress_rope_theta": 50.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
    "max_position_embeddings": 512,
    "moe_intermediate_size": 20,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 0,
}
_GLM = LATENT | {
    **_STREAMS,
    "qk_rope_head_dim": 0,
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "mlp_layer_types": ["dense", *["sparse"] * 3],
    "linear_attn_config": {
        "num_heads": 2,
        "head_dim": 10,
        "short_conv_kernel_size": 3,
        "gate_lower_bound": -2.0,
    },
    "index_n_heads": 24,
    "index_head_dim": 10,
    "index_topk": 4,
    "index_kpool": 2,
    "scoring_func": "sigmoid",
    "rms_norm_eps": 0.01,
}

SPECIMENS = {
    "deepseek_v4": Specimen(
        _V4,
        (
            *("embed.weight", "hc_head_fn", "layers.1.hc_attn_scale"),
            *("layers.1.attn.kv_norm.weight", "layers.1.attn.indexer.compressor.ape"),
        ),
        {
            r"^model\.": "",
            r"^embed_tokens": "embed",
            r"^hc_head\.hc_": "hc_head_",
            r"attn\.norm": "attn.kv_norm",
        },
        tp=1,
        bridges={
            "megatron-bridge": Bridged(
                ((1, 1, 2), (1, 2, 1)),
                _UNPADDED | {"is_hybrid_model": True},
                patches=_PATCHES,
                wrong={"csa_window_size": 5},
            ),
            # This bridge builds a `GPTModel`, which in megatron-core 0.21 cannot route by token.
            # Its compressors have one YaRN, whatever the config says.
            "mcore-bridge": Bridged(
                ((1, 1, 2),),
                settings={"num_hash_layers": 0, "rope_scaling": _FIXED_YARN},
                patches=_PATCHES,
                wrong={"csa_window_size": 5},
            ),
        },
        **_STOCK,
    ),
    "glm5_next": Specimen(
        seeing(_GLM, QWEN_TOWER | {"projection_intermediate_size": 8, "image_size": 4}),
        (
            "model.language_model.layers.0.self_attn.q_conv1d.weight",
            NESTED_LAYER + "self_attn.indexer.index_kpool_compress_ape",
            NESTED_LAYER + "hc_ffn_fn",
        ),
        towers=VISUAL,
        # mcore-bridge builds it only on a megatron-core that has its patch.
        bridges={
            "megatron-bridge": Bridged(
                fields=_UNPADDED, patches=_PATCHES, forward=False, wrong={"kda_lower_bound": -3.0}
            )
        },
        **_STOCK,
    ),
    "bailing_hybrid": Specimen(
        {key: value for key, value in LATENT.items() if key != "n_routed_experts"}
        | {"num_experts": 8, "head_dim": 10, "layer_group_size": 2, "kda_lower_bound": -2.0},
        (
            *("model.word_embeddings.weight", "model.layers.0.attention.o_proj.weight"),
            "model.layers.1.attention.dense.weight",
        ),
        {r"(?<=layers\.[02]\.attention\.)dense": "o_proj"},
        gap="gates each attention head",
        refused="gates each attention head",
        **_STOCK,
    ),
}

"""This module has tiny torchtitan models, each with the settings of its equal in transformers.

The models are torchtitan's own debug flavors, with other sizes and with settings that are not the
defaults of either side.
"""

from dataclasses import replace

from harness import cpu_torchtitan  # noqa: F401

# isort: split
from torchtitan.models.common.activation import Sigmoid
from torchtitan.models.common.rope import ComplexRoPE, CosSinRoPE
from torchtitan.models.deepseek_v3 import flavors as deepseek
from torchtitan.models.gpt_oss import flavors as gpt_oss
from torchtitan.models.llama3 import flavors as llama
from torchtitan.models.qwen3 import flavors as qwen3
from torchtitan.models.qwen3_5 import flavors as qwen3_5
from torchtitan.models.qwen3_5.rope import MRoPE

VOCAB, HIDDEN, LENGTH = 96, 32, 16

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "max_position_embeddings": 32,
    "eos_token_id": 2,
}
_MOE = {"moe_intermediate_size": 20, "num_experts_per_tok": 2}
_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "beta_fast": 2.0}
_YARN |= {"beta_slow": 0.5, "original_max_position_embeddings": 8}
_QWEN3 = _COMMON | {"head_dim": 12, "rope_parameters": {"rope_theta": 50.0}}
_DEEPSEEK = (
    _COMMON
    | _MOE
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "n_routed_experts": 8,
        "n_shared_experts": 2,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.5,
        "num_nextn_predict_layers": 0,
        "rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    }
)
_HYBRID = _COMMON | {
    "head_dim": 16,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "rope_parameters": {
        "rope_theta": 50.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
    },
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2, "patch_size": 2}
_TOWER |= {"out_hidden_size": HIDDEN, "num_position_embeddings": 4}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 0.5}
_LLAMA3 |= {"high_freq_factor": 2.0, "original_max_position_embeddings": 8}

# The model type and the settings of each model in transformers.
SETTINGS = {
    "llama": ("llama", _COMMON | {"rms_norm_eps": 1e-5, "rope_parameters": _LLAMA3}),
    "qwen3": ("qwen3", _QWEN3 | {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", _QWEN3 | _MOE | {"num_experts": 4, "norm_topk_prob": True}),
    "deepseek": ("deepseek_v3", _DEEPSEEK),
    "deepseek_lite": ("deepseek_v3", _DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False}),
    "gpt_oss": (
        "gpt_oss",
        _COMMON
        | {"head_dim": 12, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 3}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "qwen3_5": ("qwen3_5", {"text_config": _HYBRID, "vision_config": _TOWER}),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        _HYBRID | _MOE | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    ),
}


def build(name, parallelism, **changes):
    """Returns the `Config` of a model. `changes` are further arguments of its layers' builder."""
    common = {"dim": HIDDEN, "n_layers": 2, "attn_backend": "varlen"}
    common["enable_sp"] = parallelism.enable_sequence_parallel
    heads = {"n_heads": 4, "n_kv_heads": 2}
    experts = {"moe_hidden_dim": 20, "enable_ep": parallelism.expert_parallel_degree > 1}
    chosen = {"num_experts": 4, "top_k": 2}
    rope = {"max_context_length": LENGTH, "theta": 50.0}
    yarn = rope | {"scaling": "yarn", "rope_factor": 4.0, "original_seq_len": 8}
    yarn |= {"beta_fast": 2.0, "beta_slow": 0.5}
    mtp_layers, fields = changes.pop("mtp_layers", 0), {}

    def layers(builder, *arguments):
        return builder(**{k: v for each in (common, *arguments, changes) for k, v in each.items()})

    if name == "llama":
        scaling = {"scaling": "llama", "scaling_factor": 4.0, "low_freq_factor": 0.5}
        scaling |= {"high_freq_factor": 2.0, "original_max_position_embeddings": 8}
        width = HIDDEN // changes.get("n_heads", 4)
        own = {"hidden_dim": 48, "rope": ComplexRoPE.Config(dim=width, **rope, **scaling)}
        flavors, built = llama, layers(llama._build_llama3_layers, heads, own)
    elif name in ("qwen3", "qwen3_moe"):
        flavors, own = qwen3, {"head_dim": 12, "rope": CosSinRoPE.Config(dim=12, **rope)}
        if name == "qwen3":
            built = layers(qwen3._build_qwen3_layers, heads, own, {"hidden_dim": 48})
        else:
            built = layers(qwen3._build_qwen3_moe_layers, heads, own, experts, chosen)
    elif name.startswith("deepseek"):
        own = {"n_heads": 4, "q_lora_rank": 12 * (name == "deepseek"), "kv_lora_rank": 16}
        own |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 8, "mscale": 0.7}
        own |= {"n_dense_layers": 1, "dense_hidden_dim": 48, "num_experts": 8}
        own |= {"num_shared_experts": 2, "rope": ComplexRoPE.Config(dim=4, **yarn)}
        router = {"top_k": 2, "score_func": Sigmoid.Config(), "route_norm": True}
        router |= {"route_scale": 1.5, "num_expert_groups": 2, "num_limited_groups": 1}
        own |= {f"router_{key}": value for key, value in router.items()}
        flavors, built = deepseek, layers(deepseek._build_dsv3_layers, own, experts)
        fields["mtp_layers"] = deepseek._build_mtp_layers(
            built[-1], dim=HIDDEN, num_mtp_layers=mtp_layers, enable_sp=common["enable_sp"]
        )
    elif name == "gpt_oss":
        own = {"hidden_dim": 48, "load_balance_coeff": None, "enable_ep": experts["enable_ep"]}
        own["rope"] = CosSinRoPE.Config(dim=12, truncate=False, **yarn)
        flavors, built = gpt_oss, layers(gpt_oss._build_gptoss_layers, own, chosen)
        for number, layer in enumerate(built):
            layer.attention = gpt_oss._make_gptoss_attn_config(
                **{"dim": HIDDEN, "layer_id": number, "head_dim": 12, "rope": own["rope"], **heads},
                sliding_window_size=None if number else 3,
                enable_sp=common["enable_sp"],
            )
    else:
        own = {"head_dim": 16, "rotary_dim": 8, "full_attention_interval": 2, "n_key_heads": 2}
        own |= {"n_value_heads": 4, "key_head_dim": 6, "value_head_dim": 10}
        own |= {"rope": MRoPE.Config(dim=8, mrope_section=[2, 1, 1], **rope)}
        flavors, own["has_vision_encoder"] = qwen3_5, name == "qwen3_5"
        if name == "qwen3_5":
            built = layers(qwen3_5._build_qwen35_layers, heads, own, {"hidden_dim": 48})
            fields["vision_encoder"] = qwen3_5._qwen35_vision_encoder_config(
                dim=16,
                ffn_dim=24,
                num_layers=2,
                num_heads=2,
                patch_size=2,
                temporal_patch_size=2,
                spatial_merge_size=2,
                out_hidden_size=HIDDEN,
                num_position_embeddings=4,
            )
        else:
            own["shared_expert_hidden_dim"], fields["vision_encoder"] = 24, None
            built = layers(qwen3_5._build_qwen35_moe_layers, heads, own, experts, chosen)

    flavor = "debugmodel_moe" if name == "qwen3_moe" else "debugmodel"
    model = flavors.build_model_config(flavor, seq_len=LENGTH, parallelism=parallelism)
    width = "dim" if flavors is qwen3_5 else "normalized_shape"
    return replace(
        model,
        dim=HIDDEN,
        vocab_size=VOCAB,
        tok_embeddings=replace(model.tok_embeddings, num_embeddings=VOCAB, embedding_dim=HIDDEN),
        norm=replace(model.norm, **{width: HIDDEN}),
        lm_head=replace(model.lm_head, in_features=HIDDEN, out_features=VOCAB),
        layers=built,
        local_compile_regions=[],
        **fields,
    )

"""This module declares Muse Glimmer, and Muse Spark, which adds latent experts to it."""

from dcp_hf.families.building_blocks import (
    ATTENTION,
    FOUR_NORMS,
    NESTED,
    STRICT_HEAD_DIM,
    STRICT_KV_HEADS,
    multimodal,
    norm,
    router,
    router_bias,
)
from dcp_hf.families.builtin.gemma import GEMMA2
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import (
    QKVO,
    Prefixes,
    Weight,
    by_layer,
    fused,
    never,
    roles_if,
    sliding,
)
from dcp_hf.model_config import Config, Sizes, setting

# These are Gemma's four norms, and a gate on attention's output that has a projection of its own.
NORMS_AND_GATE = {
    **{role: GEMMA2.roles[role] for role in FOUR_NORMS},
    "q_gate": Weight(ATTENTION + "gate_proj.{param}", lambda s: (s.heads * s.head_dim, s.hidden)),
}
_VISION = ("vision_tower", "vision_adapter", "vision_projection")
_LATENT = ("latent_down", "latent_norm", "expert_output_norm", "latent_up")


def _is_global(sizes: Sizes, layer: int) -> bool:
    """Tells whether a layer has neither a window nor RoPE, if the config does not list that."""
    return (sizes.layers - 1 - layer) % 4 == 0


_is_unrotated = by_layer("layer_rope_theta", 0, _is_global)
_is_dense = by_layer("mlp_layer_types", "dense", never)

_MUSE = LLAMA.derive(
    "muse",
    "Muse",
    sizes=STRICT_KV_HEADS | STRICT_HEAD_DIM,
    roles=NORMS_AND_GATE,
    defaults={
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "sliding_window": 2048,
        "final_logit_softcapping": 20.0,
    },
    constants={"normalize_embedding": True, "weightless_qk_norm": True},
    norms=FOUR_NORMS,
    attention=lambda s, layer: (*QKVO, "q_gate"),
    windowed=sliding(lambda s, layer: not _is_global(s, layer)),
    rotated=lambda s, layer: not _is_unrotated(s, layer),
    biased=roles_if(attention_bias=QKVO),
    centred=lambda role: role != "final_norm",
)

MUSE_GLIMMER = multimodal(
    _MUSE,
    "muse_glimmer",
    "MuseGlimmer",
    *_VISION,
    defaults={
        "num_key_value_heads": 2,
        "head_dim": 128,
        "hidden_activation": "silu",
        "qk_scale_factor": 3.87,
        "output_multiplier": 26**-0.5,
    },
)


def _spark_rope(config: Config) -> Config:
    """Gives the base that Muse Spark has, whatever `rope_theta` is, if RoPE has no object."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") is not None
    return {} if stated else {"rope_theta": 5e5}


# transformers has no class with a head for this type. Megatron-Bridge writes one beside the files.
MUSE_SPARK_TEXT = _MUSE.derive(
    "muse_spark_text",
    "MuseSparkText",
    generator="MuseSparkForCausalLM",
    sizes={
        "experts": setting("num_local_experts"),
        "expert_ffn": setting("moe_intermediate_size"),
        "expert_hidden": setting("moe_hidden_size"),
    },
    roles={
        "attention_residual": Weight(
            "{block}post_attention_residual_gate.gate", lambda s: (s.hidden,)
        ),
        "mlp_residual": Weight("{block}post_feedforward_residual_gate.gate", lambda s: (s.hidden,)),
        **router(),
        **router_bias(),
        "latent_down": Weight(
            "{block}mlp.pre_expert_proj.{param}", lambda s: (s.expert_hidden, s.hidden)
        ),
        "latent_norm": norm("{block}mlp.pre_expert_norm", lambda s: s.expert_hidden),
        **fused(
            "{block}mlp.experts.gate_up_proj",
            ("expert_gate", "expert_up"),
            lambda s: (s.expert_ffn, s.expert_ffn),
            columns=lambda s: (s.expert_hidden,),
            stacked=True,
        ),
        "expert_down": Weight(
            "{block}mlp.experts.down_proj", lambda s: (s.expert_hidden, s.expert_ffn), stacked=True
        ),
        "expert_output_norm": norm(
            "{block}mlp.experts.post_expert_norm", lambda s: s.expert_hidden
        ),
        "latent_up": Weight(
            "{block}mlp.post_expert_proj.{param}", lambda s: (s.hidden, s.expert_hidden)
        ),
    },
    kinds=dict.fromkeys(
        ("attention_residual", "mlp_residual", "latent_norm", "expert_output_norm"), "other"
    ),
    defaults={
        "num_key_value_heads": 16,
        "head_dim": 64,
        "qk_scale_factor": 5.4730064863875,
        "output_multiplier": 32**-0.5,
        "residual_gate_temperature": 0.3,
        "routed_scaling_factor": 1.0,
    },
    constants={"scoring_func": "sigmoid", "norm_topk_prob": True},
    derived=_spark_rope,
    prefixes=(Prefixes("model."), Prefixes(""), *NESTED),
    # The norm after attention has no weight.
    norms=("attention_norm", "attention_residual", "mlp_norm", "post_mlp_norm", "mlp_residual"),
    beside_experts=lambda s: ("router_bias", *_LATENT),
    routed=lambda s, layer: not _is_dense(s, layer),
    fp32=(*LLAMA.fp32, "*_residual_gate.gate", "*.mlp.gate.weight"),
)

MUSE_SPARK = multimodal(MUSE_SPARK_TEXT, "muse_spark", "MuseSpark", *_VISION, "audio_tower")

"""This module has the rules and settings of the modules that the bridges add for Muse."""

from dcp_hf.layouts.megatron.modules.rule import ATTENTION, Rule, Setting, linear, norm

LAYER = (
    # Megatron-Bridge's Muse Glimmer.
    norm(ATTENTION + "post_layernorm", "post_attention_norm"),
    norm("mlp.post_layernorm", "post_mlp_norm"),
    # mcore-bridge's, whose `linear_qkv` lacks the gates. Its norms have the names of Gemma 4's.
    norm("post_attention_layernorm", "post_attention_norm")._replace(only_with=("q_gate",)),
    linear(ATTENTION + "gate_proj", "q_gate", tp_dim=0),
    # Megatron-Bridge's Muse Spark.
    Rule("self_attn_bda.gate", ("attention_residual",)),
    Rule("mlp_bda.gate", ("mlp_residual",)),
    norm("mlp_bda.post_norm", "post_mlp_norm"),
    norm("mlp.pre_expert_norm", "latent_norm"),
    norm("mlp.experts.post_expert_norm", "expert_output_norm"),
)

SETTINGS = (
    Setting("post_norm_epsilon", "post_norm_eps"),
    Setting("output_multiplier", "output_multiplier"),
    Setting("residual_gate_temperature", "residual_gate_temperature"),
    # mcore-bridge's modules read these from a config of transformers'.
    Setting("hf_config.text_config.post_norm_eps", "post_norm_eps"),
    Setting("hf_config.text_config.output_multiplier", "output_multiplier"),
)
EXTENDING = (
    "megatron.MuseGlimmerSelfAttention",
    "megatron.MuseGlimmerMLP",
    "megatron.MuseSparkRouter",
    "megatron.MuseSparkExperts",
)

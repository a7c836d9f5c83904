"""This module has the rules for what Kimi Delta Attention has and Gated DeltaNet does not."""

from dcp_hf.layouts.megatron.modules.rule import ATTENTION, Rule, linear

_INPUTS = ("delta_q", "delta_k", "delta_v", "delta_forget", "delta_z")
_SECTIONS = ("query", "key", "value", "g", "gate")

STOCK_LAYER = (
    linear(ATTENTION + "in_proj", *_INPUTS, tp_dim=0, sections=_SECTIONS),
    linear(ATTENTION + "beta_proj", "delta_beta", tp_dim=0),
    Rule(ATTENTION + "dt_bias", ("delta_channel_step",), tp_dim=0),
    # With low-rank gates, `in_proj` ends after the values.
    linear(ATTENTION + "in_proj", *_INPUTS[:3], tp_dim=0, sections=_SECTIONS[:3]),
    linear(ATTENTION + "f_a_proj", "delta_forget_down"),
    linear(ATTENTION + "f_b_proj", "delta_forget_up", tp_dim=0),
    linear(ATTENTION + "g_a_proj", "delta_z_down"),
    linear(ATTENTION + "g_b_proj", "delta_z_up", tp_dim=0),
)
# The models that have KDA may gate each head of their latent attention, in a module of its own.
LAYER = (*STOCK_LAYER, linear(ATTENTION + "g_proj", "head_gate", tp_dim=0, only_with=("kv_up",)))

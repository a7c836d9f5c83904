"""This module has the rule and the settings of the modules that Megatron-Bridge adds for Beam."""

from dcp_hf.layouts.megatron.modules.rule import ATTENTION, Rule, Setting

LAYER = (Rule(ATTENTION + "output_gate_bias.bias", ("q_gate_offset",), tp_dim=0),)
SETTINGS = (
    Setting("depth_scaled_residual", "depth_scaled_residual"),
    Setting("ssmax", "scalable_softmax", lambda s: bool(s.scalable_softmax)),
)
EXTENDING = ("megatron._BeamSSMaxCoreAttentionMixin", "megatron.BeamTopKRouter")

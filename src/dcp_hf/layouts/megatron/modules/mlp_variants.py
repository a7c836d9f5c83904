"""This module has the rules for MLPs without a gate, and for experts in a latent space."""

from dcp_hf.layouts.megatron.modules.rule import EXPERTS, linear

STOCK_LAYER = LAYER = (
    linear("mlp.linear_fc1", "up", tp_dim=0, folded_norm="mlp_norm"),
    linear("mlp.shared_experts.linear_fc1", "shared_up", tp_dim=0),
    linear(EXPERTS + "linear_fc1", "expert_up", tp_dim=0),
    linear("mlp.fc1_latent_proj", "latent_down"),
    linear("mlp.fc2_latent_proj", "latent_up"),
)
TOWER_LAYER = (linear("mlp.linear_fc1", "tower_up", tp_dim=0, folded_norm="tower_mlp_norm"),)

"""This module has the rules for what Gemma 4 adds to a layer, as the two bridges name it.

Megatron-Bridge keeps the dense MLP beside experts as their shared expert. mcore-bridge keeps it as
`mlp`, and the experts as `experts_mlp`.
"""

from collections.abc import Sequence

from dcp_hf.layouts.megatron.arrangements import RoleTensors
from dcp_hf.layouts.megatron.modules.rule import Rule, Setting, linear, mlp, norm
from dcp_hf.pieces import Expr


def _before_mlp(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Gives the norm before the experts if the layer has any, and else that before its MLP."""
    dense, routed = roles
    return tensors[routed if tensors.routed else dense]


MODEL = (
    Rule(
        "per_layer_embedding.{}",
        ("layer_embedding",),
        tp_dim=0,
        aliases=("embed_tokens_per_layer.{}",),
    ),
    linear(
        "per_layer_model_proj",
        "layer_embedding_projection",
        tp_dim=0,
        aliases=("per_layer_model_projection.{}",),
    ),
    norm("per_layer_proj_norm", "layer_embedding_norm", "per_layer_projection_norm"),
)
LAYER = (
    Rule("layer_scalar", ("layer_scale",)),
    norm("post_attention_layernorm", "post_attention_norm")._replace(only_with=("layer_scale",)),
    norm("post_feedforward_layernorm", "post_mlp_norm", "post_ffn_layernorm"),
    # The layer's own embedding.
    linear("per_layer_input_gate", "layer_input_gate"),
    linear("per_layer_projection", "layer_input_out"),
    norm("post_per_layer_input_norm", "layer_input_norm"),
    # Experts beside the dense MLP.
    Rule(
        "pre_mlp_layernorm.{}",
        ("mlp_norm", "pre_experts_norm"),
        arrange=_before_mlp,
        is_norm=True,
    ),
    norm("pre_shared_expert_layernorm", "pre_shared_norm"),
    norm("experts_mlp.pre_feedforward_layernorm_2", "pre_experts_norm"),
    norm("mlp.post_shared_expert_layernorm", "post_shared_norm", "post_feedforward_layernorm_1"),
    norm("mlp.post_moe_layernorm", "post_experts_norm", "post_feedforward_layernorm_2"),
    Rule("mlp.router.scale", ("router_input_scale",), aliases=("experts_mlp.scale",)),
    Rule(
        "mlp.router.per_expert_scale",
        ("expert_scales",),
        aliases=("experts_mlp.per_expert_scale",),
    ),
    Rule("experts_mlp.router.{}", ("router",)),
    *mlp("experts_mlp.experts.experts.", "expert_"),
)
SETTINGS = (
    Setting("final_logit_softcapping", "final_logit_softcapping"),
    Setting("hf_config.text_config.final_logit_softcapping", "final_logit_softcapping"),
    Setting("scale_embeddings_by_hidden_size", "scale_embedding"),
)

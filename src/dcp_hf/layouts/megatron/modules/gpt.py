"""This module has the rules for the modules of megatron-core's `GPTModel`."""

from collections.abc import Sequence

from dcp_hf.families.family import QKV
from dcp_hf.layouts.megatron.arrangements import (
    RoleTensors,
    by_query_group,
    delta_convolution,
    grouped_by,
    indexer,
    latent_key,
    latent_query,
)
from dcp_hf.layouts.megatron.modules.rule import ATTENTION, EXPERTS, Rule, linear, mlp, norm
from dcp_hf.pieces import Expr

_INDEXER = ATTENTION + "core_attention.indexer."
_DELTA_ROLES = ("delta_q", "delta_k", "delta_v", "delta_z", "delta_beta", "delta_alpha")
_DELTA_SECTIONS = ("query", "key", "value", "z", "beta", "alpha")


def _delta_projection(module: str, parts: slice, folded_norm: str | None = None) -> Rule:
    """Returns the rule for some or all of Gated DeltaNet's input projections in one module.

    Where the tensor is not in sections, each key head's rows are together so that TP can split it.
    """
    return linear(
        ATTENTION + module,
        *_DELTA_ROLES[parts],
        tp_dim=0,
        arrange=grouped_by("key_heads"),
        folded_norm=folded_norm,
        sections=_DELTA_SECTIONS[parts],
    )


def _by_tower_group(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    grouped = hasattr(tensors.sizes, "tower_kv_heads")
    return grouped_by("tower_kv_heads" if grouped else "tower_heads")(tensors, roles)


MODEL = (
    Rule("embedding.word_embeddings.{}", ("embedding",), tp_dim=0, padded=True),
    Rule("output_layer.{}", ("head",), tp_dim=0, padded=True),
    norm("decoder.final_layernorm", "final_norm"),
)
STOCK_LAYER = (
    # Norms.
    norm("input_layernorm", "attention_norm"),
    norm("pre_mlp_layernorm", "mlp_norm"),
    norm(
        "post_self_attn_layernorm",
        "post_attention_norm",
        ATTENTION + "linear_proj.post_layernorm",
        ATTENTION + "post_self_attn_layernorm",
    ),
    norm(
        "post_mlp_layernorm",
        "post_mlp_norm",
        "mlp.linear_fc2.post_layernorm",
        "mlp.post_mlp_layernorm",
    ),
    norm(ATTENTION + "q_layernorm", "q_norm", ATTENTION + "q_norm"),
    norm(ATTENTION + "k_layernorm", "k_norm", ATTENTION + "k_norm"),
    # Attention.
    linear(
        ATTENTION + "linear_qkv",
        *QKV,
        tp_dim=0,
        arrange=by_query_group,
        folded_norm="attention_norm",
    ),
    linear(ATTENTION + "linear_proj", "o", tp_dim=1),
    Rule(
        ATTENTION + "core_attention.softmax_offset",
        ("sinks",),
        tp_dim=0,
        extra_state="with_transformer_engine",
    ),
    # Gated DeltaNet.
    _delta_projection("in_proj", slice(None), folded_norm="attention_norm"),
    Rule(
        ATTENTION + "conv1d.{}",
        ("conv_q", "conv_k", "conv_v"),
        tp_dim=0,
        arrange=delta_convolution,
        sections=_DELTA_SECTIONS[:3],
    ),
    Rule(ATTENTION + "A_log", ("delta_decay",), tp_dim=0),
    Rule(ATTENTION + "dt_bias", ("delta_step",), tp_dim=0),
    norm(ATTENTION + "out_norm", "delta_norm", ATTENTION + "norm"),
    linear(ATTENTION + "out_proj", "delta_out", tp_dim=1),
    # The dense MLP, and the mixture of experts.
    *mlp("mlp.", "", folded_norm="mlp_norm"),
    *mlp("mlp.shared_experts.", "shared_"),
    *mlp(EXPERTS, "expert_"),
    Rule("mlp.shared_experts.gate_weight", ("shared_router",)),
    Rule("mlp.router.{}", ("router",)),
    Rule("mlp.router.expert_bias", ("router_bias",)),
)
# A model with latent attention also has these, and its "q" is a module by itself.
LATENT_LAYER = (
    linear(ATTENTION + "linear_q_proj", "q", tp_dim=0, arrange=latent_query),
    linear(ATTENTION + "linear_q_down_proj", "q_down"),
    linear(
        ATTENTION + "linear_q_up_proj", "q_up", tp_dim=0, arrange=latent_query, folded_norm="q_norm"
    ),
    linear(ATTENTION + "linear_kv_down_proj", "kv_down", arrange=latent_key),
    norm(ATTENTION + "kv_layernorm", "kv_norm"),
    linear(ATTENTION + "linear_kv_up_proj", "kv_up", tp_dim=0, folded_norm="kv_norm"),
    linear(_INDEXER + "linear_wq_b", "index_q", arrange=indexer),
    linear(_INDEXER + "linear_wk", "index_k", arrange=indexer),
    norm(_INDEXER + "k_norm", "index_norm", arrange=indexer),
    linear(_INDEXER + "linear_weights_proj", "index_weights"),
)
# Only other libraries build these. Their models describe their own shards, so `tp_dim` is unused.
_THIRD_PARTY_LAYER = (
    _delta_projection("in_proj_qkvz", slice(4), folded_norm="attention_norm"),
    _delta_projection("in_proj_ba", slice(4, None)),
    linear(ATTENTION + "in_proj_qkv", "delta_q", "delta_k", "delta_v"),
    linear(ATTENTION + "in_proj_z", "delta_z"),
    linear(ATTENTION + "in_proj_b", "delta_beta"),
    linear(ATTENTION + "in_proj_a", "delta_alpha"),
)
LAYER = (*STOCK_LAYER, *LATENT_LAYER, *_THIRD_PARTY_LAYER)
# An MTP layer has these around a decoder layer.
MTP_LAYER = (
    norm("enorm", "mtp_embedding_norm"),
    norm("hnorm", "mtp_hidden_norm"),
    linear("eh_proj", "mtp_projection", tp_dim=0),
    norm("final_layernorm", "mtp_final_norm"),
)
# A vision tower that is built from Megatron's layers has these.
TOWER = (
    Rule("patch_embed.proj.{}", ("tower_patches",)),
    norm("decoder.final_layernorm", "tower_final_norm", "merger.patch_norm"),
    linear(
        "projection.encoder.linear_fc1", "merger_in", tp_dim=0, aliases=("merger.linear_fc1.{}",)
    ),
    linear(
        "projection.encoder.linear_fc2", "merger_out", tp_dim=1, aliases=("merger.linear_fc2.{}",)
    ),
)
TOWER_LAYER = (
    norm("input_layernorm", "tower_attention_norm"),
    norm("pre_mlp_layernorm", "tower_mlp_norm"),
    linear(
        ATTENTION + "linear_qkv",
        *("tower_q", "tower_k", "tower_v"),
        tp_dim=0,
        arrange=_by_tower_group,
        folded_norm="tower_attention_norm",
    ),
    linear(ATTENTION + "linear_proj", "tower_o", tp_dim=1),
    *mlp("mlp.", "tower_", folded_norm="tower_mlp_norm"),
)

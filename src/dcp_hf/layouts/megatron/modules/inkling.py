"""This module has the rules for Inkling 2 in Megatron-Bridge, and its looped form in mcore-bridge.

Their models describe their own shards. `tp_dim` is given where Megatron-Bridge splits a tensor.
"""

from collections.abc import Iterator, Sequence

from dcp_hf.families import Sizes
from dcp_hf.families.builtin.inkling import INKLING2
from dcp_hf.layouts.megatron.arrangements import RoleTensors
from dcp_hf.layouts.megatron.modules.rule import ATTENTION, Rule, Setting, linear, mlp, norm
from dcp_hf.pieces import Expr, concat


def _norm_of_queries(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Chooses the norm that a layer has: one for all of its inputs, or one for its queries."""
    return tensors["attention_norm" if tensors.sizes.sliding else "q_input_norm"]


def _queries_by_layer(tensors: RoleTensors, roles: Sequence[str]) -> Expr:
    """Puts each repeated layer's four queries together, in the order Q, K, V, MLP."""
    outer, key_value = (tensors[role].unflatten(0, (-1, 2)) for role in roles)
    return concat([outer.narrow(1, 0, 1), key_value, outer.narrow(1, 1, 1)], 1)


def _keys_and_values(kind: str) -> Iterator[Rule]:
    yield norm(f"{kind}_input_norm", f"{kind}_input_norm", f"{kind}_input_layernorm")
    yield linear(f"{ATTENTION}linear_{kind}", kind, tp_dim=0)
    yield Rule(f"{ATTENTION}{kind}_conv_weight", (f"{kind}_conv",), tp_dim=0)
    yield Rule(f"{ATTENTION}{kind}_conv_static", (f"{kind}_conv_static",), tp_dim=1)
    yield Rule(f"{ATTENTION}{kind}_conv_proj", (f"{kind}_conv_dynamic",), tp_dim=0)


_MEGATRON_BRIDGE = (
    Rule("input_layernorm.{}", ("attention_norm",), arrange=_norm_of_queries, is_norm=True),
    linear(ATTENTION + "linear_q", "q", tp_dim=0),
    *_keys_and_values("k"),
    *_keys_and_values("v"),
    linear(ATTENTION + "linear_r", "relative", tp_dim=0),
    linear(ATTENTION + "linear_gate", "q_gate", tp_dim=0),
    linear(ATTENTION + "linear_sink", "sink_projection", tp_dim=0),
    Rule(ATTENTION + "q_clip_scale", ("q_clip",), tp_dim=0),
    Rule(ATTENTION + "r_clip_scale", ("relative_clip",), tp_dim=0),
    Rule(ATTENTION + "rel_proj", ("relative_logits",)),
    Rule(ATTENTION + "out_conv_weight", ("attention_conv",)),
    Rule("mlp_conv_weight", ("mlp_conv",)),
    Rule("attn_res_query", ("attention_query",)),
    Rule("mlp_res_query", ("mlp_query",)),
    # Only the last layer has this.
    Rule("output_res_query", ("final_query",)),
)
# mcore-bridge names its modules as transformers does, with one more level around a linear layer.
_MCORE_BRIDGE = {
    **{f"self_attn.{role}_proj.linear.linear.weight": role for role in "qkvo"},
    "self_attn.o_proj.gate_proj.linear.weight": "q_gate",
    "self_attn.q_proj.norm.scale": "q_clip",
    "self_attn.sink_proj.linear.weight": "sink_projection",
    "self_attn.relative_position_bias.linear.linear.weight": "relative",
    "self_attn.relative_position_bias.norm.scale": "relative_clip",
    "self_attn.relative_position_bias.proj": "relative_logits",
    **{
        f"self_attn.{kind}_proj.sconv.{name}": f"{kind}_{role}"
        for kind in "kv"
        for name, role in (
            ("conv1d.weight", "conv"),
            ("static_weight", "conv_static"),
            ("weight_proj.linear.weight", "conv_dynamic"),
        )
    },
    "post_attention_convolution.conv1d.weight": "attention_conv",
    "post_mlp_convolution.conv1d.weight": "mlp_conv",
    "attention_input.query": "attention_query",
    "mlp_input.query": "mlp_query",
    "mlp.native.router.weight": "router",
    "mlp.native.router.e_score_correction_bias": "router_bias",
    **{
        f"{kind}_message_gate.{module}.weight": f"{kind}_loop_{role}"
        for kind in ("q", "k", "v", "mlp")
        for module, role in (
            ("down_proj.linear", "down"),
            ("forget_gate_proj", "forget"),
            ("message_gate_proj", "gain"),
        )
    },
}

MODEL = (
    norm("embed_norm", "embedding_norm", "decoder.embedding_norm"),
    Rule("decoder.final_input.query", ("final_query",)),
    Rule(
        "decoder.message_input.query",
        ("loop_queries", "loop_kv_queries"),
        arrange=_queries_by_layer,
    ),
)
_LAYER = (
    *(Rule(name, (role,)) for name, role in _MCORE_BRIDGE.items()),
    norm("q_input_layernorm", "q_input_norm"),
    norm("post_attention_layernorm", "mlp_norm"),
    *mlp("mlp.native.experts.experts.", "expert_"),
    *_MEGATRON_BRIDGE,
)
LAYER = tuple(rule._replace(only_with=("relative_logits",)) for rule in _LAYER)


def _sliding_layers(sizes: Sizes) -> list[int]:
    return [layer for layer in range(sizes.layers) if INKLING2.windowed(sizes, layer)]


# Each of Megatron-Bridge's fields, without its prefix, with the key in `config.json`.
_FIELDS = {
    "sliding_window": "sliding_window",
    "value_norm": "use_value_norm_no_gamma",
    "attn_res_normalize_values": "attn_res_normalize_values",
    "qk_clip_threshold": "qk_l2_clip_threshold",
    "rel_clip_threshold": "rel_l2_clip_threshold",
    "attn_res_block_size": "n_layers_per_attn_res_block",
    "final_logit_softcap": "final_logit_softcapping",
    **{key: key for key in ("log_scaling_n_floor", "log_scaling_alpha", "unpadded_vocab_size")},
    **{key: key for key in ("mlp_gate_softcap", "mlp_up_softcap")},
}
_TEXT_CONFIG = "hf_config.text_config."
_LOOP_SIZES = {
    "loop_layer_index_start": "loop_start",
    "loop_layer_index_end": "loop_end",
    "loop_num_passes": "loop_passes",
}
SETTINGS = (
    *(Setting(f"inkling2_{field}", key) for field, key in _FIELDS.items()),
    Setting("inkling2_local_layers", "d_rel", _sliding_layers),
    # mcore-bridge's modules read transformers' config.
    *(Setting(_TEXT_CONFIG + key, key) for key in _FIELDS.values() if key != "sliding_window"),
    *(Setting(_TEXT_CONFIG + key, size) for key, size in _LOOP_SIZES.items()),
    Setting(_TEXT_CONFIG + "sliding_window_size", "window"),
)

"""This module declares Inkling 2, and its variant that runs some of its layers several times.

Attention has learned relative positions in place of RoPE, and short convolutions. Each sublayer's
input is a mixture of earlier outputs, which a learned query weighs.
"""

from dcp_hf.families.building_blocks import norm, router
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import QKVO, Prefixes, Tower, Weight, always, by_layer, fused, never
from dcp_hf.families.layer_settings import section
from dcp_hf.model_config import Size, Sizes, setting
from dcp_hf.pieces import Shape

_ATTENTION, _MIXER = "{block}attn.", "{base}attn_res."
_SHARED = (
    *(*QKVO, "q_gate", "relative", "relative_logits", "sink_projection"),
    *("q_clip", "relative_clip", "attention_conv", "mlp_conv", "mlp_query"),
)
_SLIDING = ("attention_norm", "k_conv", "v_conv")
_FULL = (
    *("q_input_norm", "k_input_norm", "v_input_norm"),
    *("k_conv_static", "v_conv_static", "k_conv_dynamic", "v_conv_dynamic"),
)
# A repeated layer has a gate of three weights for each of these inputs, by their stored names.
_GATED_INPUTS = {"q": "attn", "k": "k", "v": "v", "mlp": "mlp"}


def _linear(module: str, rows: Size) -> Weight:
    return Weight(_ATTENTION + module + ".{param}", lambda s: (rows(s), s.hidden))


def _key_value_roles(kind: str) -> dict[str, Weight]:
    conv = f"{_ATTENTION}{kind}_sconv."
    return {
        kind: _linear(f"w{kind}_dv", lambda s: s.kv_width),
        f"{kind}_conv": Weight(conv + "weight", lambda s: (s.kv_width, 1, s.kernel)),
        f"{kind}_conv_static": Weight(conv + "static_w", lambda s: (s.kernel, s.kv_width)),
        f"{kind}_conv_dynamic": Weight(
            conv + "weight_proj", lambda s: (s.kv_heads * s.kernel, s.hidden)
        ),
    }


def _gate_roles(kind: str) -> dict[str, Weight]:
    gate = f"{{block}}controllers.{_GATED_INPUTS[kind]}."
    return {
        f"{kind}_loop_down": Weight(gate + "down_weight", lambda s: (s.loop_rank, 2 * s.hidden)),
        f"{kind}_loop_forget": Weight(gate + "forget_weight", lambda s: (s.hidden, s.loop_rank)),
        f"{kind}_loop_gain": Weight(gate + "gain_weight", lambda s: (s.hidden, s.loop_rank)),
    }


def _listed_as_local(sizes: Sizes, layer: int) -> bool:
    listed = sizes.listed("local_layer_ids")
    return (layer + 1) % 6 > 0 if listed is None else layer in listed


_slides = by_layer("layer_types", "hybrid_sliding", _listed_as_local)


def _attention(sizes: Sizes, layer: int) -> tuple[str, ...]:
    # The first layer's attention has only the embedding for its input.
    query = ("attention_query",) * (layer > 0)
    return (*_SHARED, *(_SLIDING if _slides(sizes, layer) else _FULL), *query)


def _layer_sizes(sizes: Sizes, layer: int) -> dict[str, int]:
    if not _slides(sizes, layer):
        return {}
    own = {name: getattr(sizes, f"sliding_{name}") for name in ("heads", "kv_heads", "head_dim")}
    return own | {"sliding": 1, "extent": sizes.window}


def _query_shape(sizes: Sizes) -> Shape:
    return (sizes.hidden,) if sizes.sliding else (3, sizes.hidden)


def _size(*keys: str) -> Size:
    return setting(*keys, nullable=False)


def _heads(count: int) -> dict[str, int]:
    return dict.fromkeys(("num_attention_heads", "swa_num_attention_heads"), count)


_ROLES = {
    "embedding": Weight("{base}embed.{param}", lambda s: (s.vocab, s.hidden)),
    "head": Weight("{base}unembed.{param}", lambda s: (s.vocab, s.hidden)),
    "embedding_norm": norm("{base}embed_norm"),
    "attention_norm": norm("{block}attn_norm"),
    "mlp_norm": norm("{block}mlp_norm"),
    **{f"{kind}_input_norm": norm(f"{{block}}{kind}_input_norm") for kind in "qkv"},
    "q": _linear("wq_du", lambda s: s.heads * s.head_dim),
    "q_gate": _linear("gate_attn", lambda s: s.heads * s.head_dim),
    **_key_value_roles("k"),
    **_key_value_roles("v"),
    "o": Weight(_ATTENTION + "wo_ud.{param}", lambda s: (s.hidden, s.heads * s.head_dim)),
    "relative": _linear("wr_du", lambda s: s.heads * s.relative_dim),
    "relative_logits": Weight(
        _ATTENTION + "rel_logits_proj.proj", lambda s: (s.relative_dim, s.extent)
    ),
    "sink_projection": _linear("attn_sink_proj", lambda s: s.heads),
    "q_clip": Weight(_ATTENTION + "q_l2_clip.scale", lambda s: (s.heads, s.head_dim)),
    "relative_clip": Weight(_ATTENTION + "rel_l2_clip.scale", lambda s: (s.heads, s.relative_dim)),
    "attention_conv": Weight("{block}attn_sconv.weight", lambda s: (s.hidden, 1, s.kernel)),
    "mlp_conv": Weight("{block}mlp_sconv.weight", lambda s: (s.hidden, 1, s.kernel)),
    "attention_query": Weight(_MIXER + "attn_queries.{previous}", _query_shape),
    "mlp_query": Weight(_MIXER + "mlp_queries.{layer}", lambda s: (s.hidden,)),
    "final_query": Weight(_MIXER + "output_query", lambda s: (s.hidden,)),
    **router(),
    "router_bias": Weight("{block}mlp.gate.bias", lambda s: (s.experts,)),
    # The rows of gate and up alternate.
    **fused(
        "{block}mlp.experts.w13_weight",
        ("expert_gate", "expert_up"),
        lambda s: (s.expert_ffn, s.expert_ffn),
        groups=lambda s: s.expert_ffn,
        stacked=True,
    ),
    "expert_down": Weight(
        "{block}mlp.experts.w2_weight", lambda s: (s.hidden, s.expert_ffn), stacked=True
    ),
}
_TOWER = Tower(
    ("{towers}visual.",),
    renames=(
        (r"(?<=position_embedding)\.weight$", ""),
        (r"^(?=embeddings|layers)", "backbone."),
        ("^pre_layernorm", "backbone.ln_pre"),
        *(("^merger.linear_1", "proj_in"), ("^merger.linear_2", "proj_out")),
        *(("layernorm_before", "ln_1"), ("layernorm_after", "ln_2")),
        *(("mlp.fc1", "mlp.c_fc"), ("mlp.fc2", "mlp.c_proj")),
        ("lambda_([12])$", r"ls_\1.gamma"),
    ),
)

INKLING2 = LLAMA.derive(
    "inkling2",
    "Inkling2",
    generator="Inkling2ForConditionalGeneration",
    sizes={
        "kv_heads": _size("num_key_value_heads"),
        "head_dim": _size("head_dim"),
        "sliding_heads": _size("swa_num_attention_heads"),
        "sliding_kv_heads": _size("swa_num_key_value_heads"),
        "sliding_head_dim": _size("swa_head_dim"),
        "kv_width": lambda s: s.kv_heads * s.head_dim,
        "sliding": lambda s: 0,
        "window": _size("sliding_window"),
        "extent": _size("rel_extent"),
        "relative_dim": _size("d_rel"),
        "kernel": _size("conv_kernel_size"),
        "experts": _size("n_routed_experts"),
        "expert_ffn": _size("moe_intermediate_size"),
        "ffn": lambda s: s.expert_ffn,
    },
    roles=_ROLES,
    # The releases quantize only the experts.
    kinds=dict.fromkeys(_ROLES.keys() - LLAMA.kinds.keys(), "other")
    | dict.fromkeys((*QKVO, "q_gate", "relative", "sink_projection"), "unscaled"),
    spellings={
        "sliding_window": ("sliding_window", "sliding_window_size"),
        "routed_scaling_factor": ("routed_scaling_factor", "route_scale"),
        "conv_kernel_size": ("sconv_kernel_size", "conv_kernel_size"),
        "moe_intermediate_size": ("intermediate_size", "moe_intermediate_size"),
        "max_position_embeddings": ("model_max_length", "max_position_embeddings"),
    },
    defaults={
        **_heads(48),
        **dict.fromkeys(("num_key_value_heads", "swa_num_key_value_heads"), 8),
        **dict.fromkeys(("head_dim", "swa_head_dim"), 128),
        **dict.fromkeys(("sliding_window", "rel_extent"), 1024),
        "d_rel": 16,
        "conv_kernel_size": 4,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 8.0,
        "unpadded_vocab_size": 200058,
        "log_scaling_n_floor": 128000,
        "log_scaling_alpha": 0.1,
        "qk_l2_clip_threshold": 512**0.5,
        "rel_l2_clip_threshold": 8.0,
        "n_layers_per_attn_res_block": 6,
        "mlp_gate_softcap": 4.0,
        "mlp_up_softcap": 25.0,
        "final_logit_softcapping": 30.0,
    },
    constants={
        "scoring_func": "sigmoid",
        **dict.fromkeys(("norm_topk_prob", "use_value_norm_no_gamma"), True),
        "attn_res_normalize_values": True,
    },
    prefixes=(Prefixes("model.llm.", towers="model."),),
    towers={"vision_tower": _TOWER},
    irregular=True,
    norms=("mlp_norm",),
    attention=_attention,
    layer_sizes=_layer_sizes,
    beside_experts=lambda s: ("router_bias",),
    beside_layers=lambda s: ("embedding_norm", "final_query"),
    routed=always,
    windowed=_slides,
    rotated=never,
    biased=lambda s: (),
    fp32=("*.attn_res.*", "*.mlp.gate.bias", "*.middle_cycle_*"),
)


def _loop_size(key: str, published: str) -> Size:
    """Reads a size that the release has in `loop_config`, which then comes first."""

    def read(sizes: Sizes) -> int:
        nested = Sizes({}, section(sizes.config, "loop_config"), sizes.whole)
        return setting(published, default=lambda _: _size(key)(sizes))(nested)

    return read


def _cross_pass_queries(name: str) -> Weight:
    return Weight(
        "{base}middle_cycle_cross_pass_" + name,
        lambda s: (2 * (s.loop_end - s.loop_start), s.hidden),
    )


_GATES = {role: weight for kind in _GATED_INPUTS for role, weight in _gate_roles(kind).items()}
_QUERIES = {
    "loop_queries": _cross_pass_queries("queries"),
    "loop_kv_queries": _cross_pass_queries("kv_queries"),
}

INKLING2_LOOP = INKLING2.derive(
    "inkling2_loop",
    "Inkling2Loop",
    generator="Inkling2LoopForConditionalGeneration",
    sizes={
        "loop_start": _loop_size("loop_layer_index_start", "core_start"),
        "loop_end": _loop_size("loop_layer_index_end", "core_end"),
        "loop_passes": _loop_size("loop_num_passes", "num_passes"),
        "loop_rank": _loop_size("loop_gate_rank", "gate_rank"),
    },
    roles=_GATES | _QUERIES,
    kinds=dict.fromkeys(_GATES | _QUERIES, "other"),
    defaults={
        **_heads(24),
        "log_scaling_n_floor": 8192,
        "loop_layer_index_start": 6,
        "loop_layer_index_end": 18,
        "loop_num_passes": 3,
        "loop_gate_rank": 64,
    },
    attention=lambda s, layer: (
        *_attention(s, layer),
        *(_GATES if s.loop_start <= layer < s.loop_end else ()),
    ),
    beside_layers=lambda s: (*INKLING2.beside_layers(s), *_QUERIES),
)

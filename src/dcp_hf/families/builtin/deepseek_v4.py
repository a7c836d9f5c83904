"""This module declares DeepSeek-V4, whose files have the names of DeepSeek's own code.

All heads share one "kv", which is both key and value. Beside a sliding window of those, most layers
attend to keys that a compressor pools from several tokens, and some let an indexer choose among
them. The first layers look up each token's experts in "router_table".
"""

from collections.abc import Mapping
from dataclasses import replace

from dcp_hf.errors import Error
from dcp_hf.families.building_blocks import (
    STRICT_HEAD_DIM,
    STRICT_KV_HEADS,
    Roles,
    gated_mlp,
    norm,
    one_of,
    router_bias_and_shared,
    separate_experts,
)
from dcp_hf.families.builtin.llama import LLAMA
from dcp_hf.families.family import (
    ROLE_KINDS,
    SHARED_MLP,
    Family,
    Prefixes,
    Weight,
    always,
    by_layer,
    roles_if,
)
from dcp_hf.families.hyper_connections import (
    LAYER_MIXES,
    MIX_KINDS,
    STREAM_DEFAULTS,
    STREAM_SIZES,
    final_mix,
)
from dcp_hf.families.layer_settings import section
from dcp_hf.model_config import Size, Sizes, setting

_ATTENTION, _INDEXER, _FFN = "{block}attn.", "{block}attn.indexer.", "{block}ffn."
_MLP_NAMES = ("w1", "w3", "w2")
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_RATES = {"sliding_attention": 0, _SPARSE: 4, _HEAVY: 128}


def _layer_type(sizes: Sizes, layer: int) -> str:
    """Returns a layer's kind of attention. Published files give it by its usual rate."""
    kinds, rates = sizes.listed("layer_types"), sizes.listed("compress_ratios")
    if kinds is not None and layer < sizes.layers:
        key, listed, known = "layer_types", kinds, list[object](_RATES)
    elif rates is not None and layer < max(sizes.layers, len(rates)):
        key, listed, known = "compress_ratios", rates, list[object](_RATES.values())
    elif layer < sizes.layers:
        return _SPARSE if layer > 2 and layer % 2 else _HEAVY
    else:
        return "sliding_attention"
    if layer >= len(listed) or listed[layer] not in known:
        raise Error(
            f"config.json's {key} must give each layer one of {known}: restore the model's own "
            "config.json."
        )
    return list(_RATES)[known.index(listed[layer])]


def _layer_sizes(sizes: Sizes, layer: int) -> dict[str, int]:
    kind, stated = _layer_type(sizes, layer), sizes.config.get("compress_rates")
    older = {_SPARSE: "compress_rate_csa", _HEAVY: "compress_rate_hca"}.get(kind)
    rates = {**sizes.config, **(stated if isinstance(stated, Mapping) else {})}
    rate = setting(older, kind, default=_RATES[kind])(Sizes({}, rates, {})) if older else 0
    return {"compress_rate": rate, "compress_windows": 1 + (kind == _SPARSE)}


def _rope_dim(sizes: Sizes) -> int:
    # transformers copies the share into the settings of each RoPE, and reads it only there.
    main = section(section(sizes.config, "rope_parameters"), "main")
    share = main.get("partial_rotary_factor", sizes.config.get("partial_rotary_factor"))
    if share is None:
        return setting("qk_rope_head_dim", default=sizes.head_dim // 8)(sizes)
    if type(share) not in (int, float) or not 0 < share < 1:
        raise Error(
            f"config.json sets partial_rotary_factor to {share!r}, but it must be between 0 and 1: "
            "correct the file."
        )
    return int(sizes.head_dim * share)


def _linear(module: str, rows: Size, columns: Size = lambda s: s.hidden) -> Weight:
    return Weight(module + ".{param}", lambda s: (rows(s), columns(s)))


def _or(weight: Weight, name: str) -> Weight:
    """Adds the name under which `save_pretrained` writes a tensor."""
    return replace(weight, otherwise=replace(weight, name=name))


def _compressor(role: str, module: str, width: Size) -> Roles:
    def rows(sizes: Sizes) -> int:
        return sizes.compress_windows * width(sizes)

    return {
        f"{role}_kv": _linear(module + "wkv", rows),
        f"{role}_gate": _linear(module + "wgate", rows),
        f"{role}_positions": Weight(module + "ape", lambda s: (s.compress_rate, rows(s))),
        f"{role}_norm": norm(module + "norm", width),
    }


_WINDOW_ROLES = {
    "q_down": _linear(_ATTENTION + "wq_a", lambda s: s.q_rank),
    "q_norm": norm(_ATTENTION + "q_norm", lambda s: s.q_rank),
    "q_up": _linear(_ATTENTION + "wq_b", lambda s: s.heads * s.head_dim, lambda s: s.q_rank),
    "kv": _linear(_ATTENTION + "wkv", lambda s: s.head_dim),
    "kv_norm": _or(norm(_ATTENTION + "kv_norm", lambda s: s.head_dim), _ATTENTION + "norm.{param}"),
    "kv_sinks": Weight(_ATTENTION + "attn_sink", lambda s: (s.heads,)),
    "o_down": _linear(
        _ATTENTION + "wo_a",
        lambda s: s.o_groups * s.o_rank,
        lambda s: s.heads * s.head_dim // s.o_groups,
    ),
    "o": _linear(_ATTENTION + "wo_b", lambda s: s.hidden, lambda s: s.o_groups * s.o_rank),
}
_COMPRESSOR = _compressor("compress", _ATTENTION + "compressor.", lambda s: s.head_dim)
_INDEXER_ROLES = {
    "compress_index_q": _linear(
        _INDEXER + "wq_b", lambda s: s.index_heads * s.index_dim, lambda s: s.q_rank
    ),
    "index_weights": _or(
        _linear(_INDEXER + "weights_proj", lambda s: s.index_heads),
        _INDEXER + "scorer.weights_proj.{param}",
    ),
    **_compressor("compress_index", _INDEXER + "compressor.", lambda s: s.index_dim),
}
_BY_LAYER_TYPE = {
    "sliding_attention": (*_WINDOW_ROLES,),
    _HEAVY: (*_WINDOW_ROLES, *_COMPRESSOR),
    _SPARSE: (*_WINDOW_ROLES, *_COMPRESSOR, *_INDEXER_ROLES),
}
_FINAL_MIX = one_of(
    final_mix("final_mix", "{base}hc_head_"), final_mix("final_mix", "{base}hc_head.hc_")
)
_is_hashed = by_layer("mlp_layer_types", "hash_moe", lambda s, layer: layer < s.hash_layers)

DEEPSEEK_V4 = Family(
    "deepseek_v4",
    "DeepseekV4",
    sizes={
        **LLAMA.sizes,
        **STREAM_SIZES,
        **STRICT_HEAD_DIM,
        **STRICT_KV_HEADS,
        "rope_dim": _rope_dim,
        "nope_dim": lambda s: s.head_dim - s.rope_dim,
        "kv_rank": lambda s: s.nope_dim,
        "rope_interleaved": lambda s: 1,
        "q_rank": setting("q_lora_rank"),
        "o_groups": setting("o_groups"),
        "o_rank": setting("o_lora_rank"),
        "index_heads": setting("index_n_heads"),
        "index_dim": setting("index_head_dim"),
        # A layer pools this many tokens into one key, from this many overlapping windows.
        "compress_rate": lambda s: 0,
        "compress_windows": lambda s: 1,
        "hash_layers": setting("num_hash_layers", default=3, least=0),
        "experts": setting("n_routed_experts", "num_local_experts"),
        **dict.fromkeys(("ffn", "expert_ffn", "shared_ffn"), setting("moe_intermediate_size")),
    },
    roles={
        "embedding": _or(_linear("{base}embed", lambda s: s.vocab), "{base}embed_tokens.{param}"),
        "head": _or(_linear("head", lambda s: s.vocab), "lm_head.{param}"),
        "score": LLAMA.roles["score"],
        "final_norm": norm("{base}norm"),
        **_FINAL_MIX,
        "attention_norm": norm("{block}attn_norm"),
        "mlp_norm": norm("{block}ffn_norm"),
        **LAYER_MIXES,
        **_WINDOW_ROLES,
        **_COMPRESSOR,
        **_INDEXER_ROLES,
        "router": Weight(_FFN + "gate.weight", lambda s: (s.experts, s.hidden)),
        "router_bias": Weight(_FFN + "gate.bias", lambda s: (s.experts,)),
        "router_table": Weight(_FFN + "gate.tid2eid", lambda s: (s.vocab, s.chosen)),
        **separate_experts(_FFN, names=_MLP_NAMES),
        **gated_mlp("shared_", _FFN + "shared_experts.", lambda s: s.shared_ffn, _MLP_NAMES),
        "mtp_embedding_norm": norm("{block}enorm"),
        "mtp_hidden_norm": norm("{block}hnorm"),
        "mtp_embedding_projection": _linear("{block}e_proj", lambda s: s.hidden),
        "mtp_projection": _linear("{block}h_proj", lambda s: s.hidden),
        "mtp_embedding": _linear("{block}emb.tok_emb", lambda s: s.vocab),
        "mtp_head": _linear("{block}head", lambda s: s.vocab),
        "mtp_final_norm": norm("{block}norm"),
        **final_mix("mtp_final_mix", "{block}hc_head_"),
    },
    defaults={
        **LLAMA.defaults,
        **STREAM_DEFAULTS,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "max_position_embeddings": 2**20,
        "compress_rope_theta": 1.6e5,
        "sliding_window": 128,
        "index_topk": 512,
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
    },
    constants={"norm_topk_prob": True, "latent_norms_alike": True},
    prefixes=(Prefixes(""), Prefixes("model.")),
    mtp_block="mtp.{layer}.",
    norms=(*LLAMA.norms, *LAYER_MIXES),
    attention=lambda s, layer: _BY_LAYER_TYPE[_layer_type(s, layer)],
    beside_experts=router_bias_and_shared,
    beside_layers=lambda s: (*_FINAL_MIX,),
    routed=always,
    hashed=lambda s, layer: layer < s.layers and _is_hashed(s, layer),
    layer_sizes=_layer_sizes,
    biased=roles_if(mlp_bias=SHARED_MLP),
    fp32=("*hc_attn_*", "*hc_ffn_*", "*hc_head*", "*.attn_sink", "*.ape", "*.gate.bias"),
    kinds={
        **ROLE_KINDS,
        **MIX_KINDS,
        **dict.fromkeys((*_COMPRESSOR, *_INDEXER_ROLES, "kv_sinks"), "other"),
        **dict.fromkeys(("compress_kv", "compress_gate", "index_weights"), "unscaled"),
        **dict.fromkeys(("compress_index_kv", "compress_index_gate"), "unscaled"),
        **dict.fromkeys(("kv", "o_down", "compress_index_q"), "linear"),
        **dict.fromkeys(("mtp_embedding_projection", "mtp_projection"), "linear"),
    },
)

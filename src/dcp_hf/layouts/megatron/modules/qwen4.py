"""This module has the rules for Qwen4's gated residual streams, indexer and n-gram embeddings.

Only the bridges build these. Each of them holds all but the n-gram table whole on every rank.
"""

from typing import Any

from dcp_hf.families import Sizes
from dcp_hf.layouts.megatron.modules.rule import ATTENTION, Rule, Setting, linear, norm


def _within(modules: tuple[str, ...], *rules: Rule) -> tuple[Rule, ...]:
    """Puts rules into a module, which the bridges may call by different names."""
    first, *others = modules
    return tuple(
        rule._replace(name=first + rule.name, aliases=tuple(each + rule.name for each in others))
        for rule in rules
    )


def _reading(role: str) -> tuple[Rule, ...]:
    return (
        norm("hc_norm", f"{role}_norm"),
        Rule("input_mix_weight_down.{}", (f"{role}_read_down",)),
        Rule("input_mix_weight_up.{}", (f"{role}_read_up",)),
    )


def _reading_and_writing(role: str) -> tuple[Rule, ...]:
    return *_reading(role), Rule("block_inject_weight.{}", (f"{role}_write",))


def _first_eos(sizes: Sizes) -> Any:
    """Returns the token that no n-gram reaches across."""
    eos = sizes.config.get("eos_token_id")
    return next(iter(eos), None) if isinstance(eos, list) else eos


# Where a module has two names, the first is Megatron-Bridge's and the second mcore-bridge's.
MODEL = _within(("decoder.final_layernorm.", "decoder.hyper_connection_mixer."), *_reading("final"))
LAYER = (
    *_within(
        ("self_attention_hyper_connection.", "attn_hyper_connection."),
        *_reading_and_writing("attention"),
    ),
    *_within(("mlp_hyper_connection.",), *_reading_and_writing("mlp")),
    *_within(
        ("per_layer_embedding.", "ple."),
        Rule("ple_embedding.ngram_embedding.{}", ("ngram_table",), tp_dim=0),
        Rule("ple_embedding.layer_multipliers", ("ngram_multipliers",)),
        Rule("ple_embedding.ngram_heads_vocab_sizes", ("ngram_moduli",)),
        Rule("ple_embedding.ngram_heads_offsets", ("ngram_offsets",)),
        Rule("key_proj.{}", ("ngram_key",)),
        Rule("value_proj.{}", ("ngram_value",)),
        Rule("conv1d.{}", ("ngram_conv",)),
        *(norm(f"norm_{of}", f"ngram_{of}_norm") for of in ("key", "query", "conv")),
    ),
    linear(ATTENTION + "indexer.index_qk_proj", "sparse_index_qk"),
    norm(ATTENTION + "indexer.q_layernorm", "sparse_index_q_norm"),
    norm(ATTENTION + "indexer.k_layernorm", "sparse_index_k_norm"),
)
MTP_LAYER = _within(("hyper_connection_mixer.",), *_reading("mtp_final"))
TOWER_LAYER = (linear("mlp.linear_fc1", "tower_up", tp_dim=0, folded_norm="tower_mlp_norm"),)

SETTINGS = (
    Setting("qsa_indexer_budget", "indexer_budget"),
    Setting("indexer_budget", "indexer_budget"),
    Setting("qsa_indexer_compress_ratio", "indexer_compress_ratio"),
    Setting("indexer_compress_ratio", "indexer_compress_ratio"),
    Setting(
        "linear_attention_output_gate_activation",
        "output_gate_type",
        lambda s: s.config["output_gate_type"] or "silu",
    ),
    Setting("output_gate_type", "output_gate_type"),
    Setting(
        "ple_eos_token_id",
        "ngram_order",
        lambda s: _first_eos(s) if s.listed("ple_layer_ids") else None,
    ),
    Setting("eos_token_id", "ngram_order", _first_eos),
)
EXTENDING = (
    "megatron.QSACoreAttention",
    "megatron.QwenSparseSelfAttention",
    "megatron._Qwen4ExpMultimodalRotaryEmbedding",
)

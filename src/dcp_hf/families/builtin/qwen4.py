"""This module declares Qwen4: Qwen3.5 with gated residual streams, an indexer and n-gram tables."""

from dataclasses import replace

from dcp_hf.families.building_blocks import ATTENTION, multimodal, norm
from dcp_hf.families.builtin.qwen_hybrid import QWEN3_5, QWEN3_5_MOE_TEXT, QWEN3_5_TEXT
from dcp_hf.families.builtin.qwen_vl import QWEN2_5_VL
from dcp_hf.families.family import NORMED_QKVO, Family, Weight, always
from dcp_hf.families.ngrams import (
    NGRAM_KINDS,
    NGRAM_ROLES,
    NGRAM_SIZES,
    ngram_layers,
    table_of_layer,
)
from dcp_hf.model_config import Sizes, setting


def _stream_gates(role: str, module: str, *, writes: bool = True) -> dict[str, Weight]:
    """Returns the roles with which a sublayer reads the streams, and `writes` to them.

    The streams' norm takes the place of the one that other families have before the sublayer.
    """
    read, write = module + ".input_mix_weight_", module + ".block_inject_weight.{param}"
    return {
        f"{role}_norm": norm(module + ".hc_norm", lambda s: s.all_streams),
        f"{role}_read_down": Weight(read + "down.{param}", lambda s: (s.gate_rank, s.all_streams)),
        f"{role}_read_up": Weight(read + "up.{param}", lambda s: (s.all_streams, s.gate_rank)),
    } | ({f"{role}_write": Weight(write, lambda s: (s.streams, s.all_streams))} if writes else {})


_LAYER_GATES = {
    **_stream_gates("attention", "{block}attn_hyper_connection"),
    **_stream_gates("mlp", "{block}mlp_hyper_connection"),
}
_INDEXER = {
    "sparse_index_qk": Weight(
        ATTENTION + "indexer.index_qk_proj.{param}",
        lambda s: ((s.index_heads + s.index_kv_heads) * s.index_dim, s.hidden),
    ),
    "sparse_index_q_norm": norm(ATTENTION + "indexer.q_layernorm", lambda s: s.index_dim),
    "sparse_index_k_norm": norm(ATTENTION + "indexer.k_layernorm", lambda s: s.index_dim),
}
_ROLES = {
    **_LAYER_GATES,
    **_INDEXER,
    **_stream_gates("final", "{base}hyper_connection_mixer", writes=False),
    **_stream_gates("mtp_final", "mtp.hyper_connection_mixer", writes=False),
    "mtp_hidden_norm": norm("mtp.pre_fc_norm_hidden", lambda s: s.all_streams),
    "mtp_projection": Weight("mtp.fc_hidden.{param}", lambda s: (s.hidden, s.hidden)),
    "mtp_embedding_projection": Weight("mtp.fc_embedding.{param}", lambda s: (s.hidden, s.hidden)),
}


def _attention(sizes: Sizes, layer: int) -> tuple[str, ...]:
    is_mtp = layer >= sizes.layers
    roles = (*NORMED_QKVO, "q_gate") if is_mtp else QWEN3_5_TEXT.attention(sizes, layer)
    ngrams = NGRAM_ROLES if layer in ngram_layers(sizes) else ()
    return (*roles, *(_INDEXER if "q" in roles else ()), *ngrams)


QWEN4_EXP_TEXT = QWEN3_5_TEXT.derive(
    "qwen4_exp_text",
    "Qwen4ExpText",
    generator="Qwen4ExpForCausalLM",
    sizes={
        "streams": setting("hc_count", default=4, least=2, nullable=False),
        "all_streams": lambda s: s.streams * s.hidden,
        "gate_rank": setting("hc_lowrank", default=320, nullable=False),
        "index_heads": setting("indexer_n_heads"),
        "index_kv_heads": setting("indexer_kv_heads"),
        "index_dim": setting("indexer_head_dim"),
        **NGRAM_SIZES,
    },
    roles={**QWEN3_5_MOE_TEXT.roles, **_ROLES, **NGRAM_ROLES},
    kinds={role: "other" if role.endswith("norm") else "unscaled" for role in _ROLES} | NGRAM_KINDS,
    defaults={
        "num_key_value_heads": 2,
        "partial_rotary_factor": 1.0,
        **dict.fromkeys(("output_gate_type", "indexer_budget", "indexer_compress_ratio")),
    },
    mtp_like_last=False,
    norms=tuple(_LAYER_GATES),
    attention=_attention,
    beside_layers=lambda s: ("final_read_down", "final_read_up"),
    routed=always,
    layer_sizes=table_of_layer,
    centred=lambda role: role != "delta_norm" and not role.startswith("tower_"),
)

QWEN4_MOE_TEXT = QWEN4_EXP_TEXT.derive(
    "qwen4_moe_text",
    "Qwen4MoeText",
    generator="Qwen4MoeForCausalLM",
    defaults={
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
)


def _with_tower(text: Family, name: str, stem: str, *, tower_out: int) -> Family:
    """Adds the vision tower, with roles, since Megatron-Bridge builds it from Megatron's layers."""
    tower, block = "{towers}visual.", "{towers}visual.blocks.{layer}."
    sizes = {
        size: setting(key, default=default, within="vision_config", nullable=False)
        for size, key, default in (
            ("tower_hidden", "hidden_size", 1152),
            ("tower_heads", "num_heads", 16),
            ("tower_ffn", "intermediate_size", 4304),
            ("tower_out", "out_hidden_size", tower_out),
            ("patch", "patch_size", 16),
        )
    }
    sizes |= {size: QWEN2_5_VL.sizes[size] for size in ("channels", "frames", "merge", "merged")}
    alike = ("patches", "attention_norm", "mlp_norm", "q", "k", "v", "o")
    roles = {f"tower_{role}": QWEN2_5_VL.roles[f"tower_{role}"] for role in alike} | {
        role: replace(QWEN2_5_VL.roles[role], name=module + ".{param}")
        for role, module in (
            ("tower_up", block + "mlp.linear_fc1"),
            ("tower_down", block + "mlp.linear_fc2"),
            ("tower_final_norm", tower + "merger.norm"),
            ("merger_in", tower + "merger.linear_fc1"),
            ("merger_out", tower + "merger.linear_fc2"),
        )
    }
    positions = {key: QWEN3_5.defaults[key] for key in ("mrope_section", "mrope_interleaved")}
    return multimodal(text, name, stem, "visual", sizes=sizes, roles=roles, defaults=positions)


QWEN4_EXP = _with_tower(QWEN4_EXP_TEXT, "qwen4_exp", "Qwen4Exp", tower_out=3584)
QWEN4_MOE = _with_tower(QWEN4_MOE_TEXT, "qwen4_moe", "Qwen4Moe", tower_out=2048)

"""This module declares Llama, from which every other family derives, and its close relatives."""

from dcp_hf.families.building_blocks import (
    ATTENTION,
    FUSED_GATE_UP,
    NULLABLE_HEAD_DIM,
    NULLABLE_KV_HEADS,
    STRICT_KV_HEADS,
    gated_mlp,
    mtp_roles,
    norm,
)
from dcp_hf.families.family import MLP, QKV, QKVO, Family, Weight, always, fused, roles_if, sliding
from dcp_hf.model_config import MTP_COUNT_KEYS, Sizes, setting


def _labels(sizes: Sizes) -> int:
    """Returns the number of rows of a classification head."""
    names = sizes.whole.get("id2label")
    counted = setting("num_labels", default=2)
    return len(names) if isinstance(names, dict) else counted(Sizes({}, sizes.whole, {}))


LLAMA = Family(
    "llama",
    "Llama",
    sizes={
        "vocab": setting("vocab_size"),
        "labels": _labels,
        "hidden": setting("hidden_size"),
        "ffn": setting("intermediate_size"),
        "layers": setting("num_hidden_layers", least=0),
        # Some config classes default to 1, but transformers leaves MTP layers out of the model.
        # A file that does not count them is therefore taken to have none.
        "mtp_layers": setting(*MTP_COUNT_KEYS, default=0, least=0),
        "heads": setting("num_attention_heads"),
        **NULLABLE_KV_HEADS,
        **NULLABLE_HEAD_DIM,
        # The size of a value head, which differs from `head_dim` in latent attention.
        "v_dim": lambda s: s.head_dim,
        # The number of experts that the router chooses for each token.
        "chosen": setting("num_experts_per_tok"),
        # This is 1 if the two members of each rotary pair are neighboring rows.
        "rope_interleaved": lambda s: 0,
    },
    roles={
        "embedding": Weight("{base}embed_tokens.{param}", lambda s: (s.vocab, s.hidden)),
        "head": Weight("{top}lm_head.{param}", lambda s: (s.vocab, s.hidden)),
        "score": Weight("score.{param}", lambda s: (s.labels, s.hidden)),
        "final_norm": norm("{base}norm"),
        "attention_norm": norm("{block}input_layernorm"),
        "mlp_norm": norm("{block}post_attention_layernorm"),
        "q": Weight(ATTENTION + "q_proj.{param}", lambda s: (s.heads * s.head_dim, s.hidden)),
        "k": Weight(ATTENTION + "k_proj.{param}", lambda s: (s.kv_heads * s.head_dim, s.hidden)),
        "v": Weight(ATTENTION + "v_proj.{param}", lambda s: (s.kv_heads * s.v_dim, s.hidden)),
        "o": Weight(ATTENTION + "o_proj.{param}", lambda s: (s.hidden, s.heads * s.v_dim)),
        **gated_mlp("", "{block}mlp.", lambda s: s.ffn),
        **mtp_roles("{block}enorm", "{block}hnorm", "{block}eh_proj", "{block}shared_head.norm"),
    },
    defaults={"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    biased=roles_if(attention_bias=QKVO, mlp_bias=MLP),
    optional=("*.rotary_emb.inv_freq",),
    fp32=("*.e_score_correction_bias",),
)

INTERNLM3 = LLAMA.derive(
    "internlm3",
    "InternLM3",
    defaults={"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1e-5},
    spellings={"attention_bias": ("qkv_bias", "attention_bias"), "mlp_bias": ("bias", "mlp_bias")},
)

MISTRAL = LLAMA.derive(
    "mistral",
    "Mistral",
    sizes=STRICT_KV_HEADS,
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    windowed=sliding(always),
    biased=lambda s: (),
)

PHI3 = LLAMA.derive(
    "phi3",
    "Phi3",
    roles={
        **fused(
            ATTENTION + "qkv_proj.{param}",
            QKV,
            lambda s: (s.heads * s.head_dim, *(s.kv_heads * s.head_dim,) * 2),
        ),
        **FUSED_GATE_UP,
    },
    defaults={"rms_norm_eps": 1e-5, "partial_rotary_factor": 1.0},
    # transformers takes any scaling of this family's RoPE for longrope, or refuses it.
    constants={"longrope_only": True},
    windowed=always,
    biased=lambda s: (),
)

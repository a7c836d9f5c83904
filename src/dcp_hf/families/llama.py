"""Llama, the parent of every other family, and the pieces that several of its children add."""

from dcp_hf.families import mtp
from dcp_hf.families.family import Family, Weight, fused
from dcp_hf.families.sizes import always, sliding, switched
from dcp_hf.model_config import MTP_COUNT_KEYS, Size, Sizes, setting

ATTENTION = "{block}self_attn."
QKV = ("q", "k", "v")
QKVO = (*QKV, "o")
NORMED_QKVO = (*QKVO, "q_norm", "k_norm")


def norm(module: str, width: Size = lambda s: s.hidden) -> Weight:
    return Weight(module + ".{param}", lambda s: (width(s),))


def gated_mlp(
    role: str,
    module: str,
    width: Size,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    hidden: Size = lambda s: s.hidden,
) -> dict[str, Weight]:
    gate, up, down = (module + name + ".{param}" for name in names)
    return {
        f"{role}gate": Weight(gate, lambda s: (width(s), hidden(s))),
        f"{role}up": Weight(up, lambda s: (width(s), hidden(s))),
        f"{role}down": Weight(down, lambda s: (hidden(s), width(s))),
    }


def _labels(sizes: Sizes) -> int:
    names = sizes.whole.get("id2label")
    counted = setting("num_labels", default=2)
    return len(names) if isinstance(names, dict) else counted(Sizes({}, sizes.whole, {}))


HEAD_NORMS = {
    "q_norm": norm(ATTENTION + "q_norm", lambda s: s.head_dim),
    "k_norm": norm(ATTENTION + "k_norm", lambda s: s.head_dim),
}
FUSED_GATE_UP = fused("{block}mlp.gate_up_proj.{param}", ("gate", "up"), lambda s: (s.ffn, s.ffn))
FOUR_NORMS = ("attention_norm", "post_attention_norm", "mlp_norm", "post_mlp_norm")

LLAMA = Family(
    "llama",
    "Llama",
    sizes={
        "vocab": setting("vocab_size"),
        "labels": _labels,
        "hidden": setting("hidden_size"),
        "ffn": setting("intermediate_size"),
        "layers": setting("num_hidden_layers", least=0),
        "mtp_layers": setting(*MTP_COUNT_KEYS, default=0, least=0),
        "heads": setting("num_attention_heads"),
        "kv_heads": setting("num_key_value_heads", default=lambda s: s.heads),
        "head_dim": setting("head_dim", default=lambda s: s.hidden // s.heads),
        "v_dim": lambda s: s.head_dim,
        "chosen": setting("num_experts_per_tok"),
        # 1 where the two members of each rotary pair are neighboring rows.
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
        **mtp.TRAILING_ROLES,
    },
    defaults={"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4},
    biased=switched(attention_bias=QKVO, mlp_bias=("gate", "up", "down")),
    optional=("*.rotary_emb.inv_freq",),
    fp32=("*.e_score_correction_bias",),
)

MISTRAL = LLAMA.derive(
    "mistral",
    "Mistral",
    defaults={"sliding_window": 4096},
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

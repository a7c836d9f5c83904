"""Llama, the parent of every other family, and Mistral, which is stored the same way."""

from dcp_hf.families.family import LAYER, Family, Size, Weight, setting, switched

ATTENTION = LAYER + "self_attn."


def gated_mlp(role: str, module: str, width: Size) -> dict[str, Weight]:
    return {
        f"{role}gate": Weight(module + "gate_proj.{param}", lambda s: (width(s), s.hidden)),
        f"{role}up": Weight(module + "up_proj.{param}", lambda s: (width(s), s.hidden)),
        f"{role}down": Weight(module + "down_proj.{param}", lambda s: (s.hidden, width(s))),
    }


LLAMA = Family(
    "llama",
    "Llama",
    sizes={
        "vocab": setting("vocab_size"),
        "hidden": setting("hidden_size"),
        "ffn": setting("intermediate_size"),
        "layers": setting("num_hidden_layers", least=0),
        "mtp_layers": lambda s: 0,
        "heads": setting("num_attention_heads"),
        "kv_heads": setting("num_key_value_heads", default=lambda s: s.heads),
        "head_dim": setting("head_dim", default=lambda s: s.hidden // s.heads),
        "v_dim": lambda s: s.head_dim,
    },
    roles={
        "embedding": Weight("model.embed_tokens.{param}", lambda s: (s.vocab, s.hidden)),
        "head": Weight("lm_head.{param}", lambda s: (s.vocab, s.hidden)),
        "final_norm": Weight("model.norm.{param}", lambda s: (s.hidden,)),
        "attention_norm": Weight(LAYER + "input_layernorm.{param}", lambda s: (s.hidden,)),
        "mlp_norm": Weight(LAYER + "post_attention_layernorm.{param}", lambda s: (s.hidden,)),
        "q": Weight(ATTENTION + "q_proj.{param}", lambda s: (s.heads * s.head_dim, s.hidden)),
        "k": Weight(ATTENTION + "k_proj.{param}", lambda s: (s.kv_heads * s.head_dim, s.hidden)),
        "v": Weight(ATTENTION + "v_proj.{param}", lambda s: (s.kv_heads * s.v_dim, s.hidden)),
        "o": Weight(ATTENTION + "o_proj.{param}", lambda s: (s.hidden, s.heads * s.v_dim)),
        **gated_mlp("", LAYER + "mlp.", lambda s: s.ffn),
    },
    biased=switched(attention_bias=("q", "k", "v", "o"), mlp_bias=("gate", "up", "down")),
    optional=("*.rotary_emb.inv_freq",),
)

MISTRAL = LLAMA.derive("mistral", "Mistral", biased=lambda s: ())

"""Each `GPTModel` module in terms of a family's roles. A rule has no direction."""

import re
from collections.abc import Callable
from typing import NamedTuple

from dcp_hf.families import Place, Sizes
from dcp_hf.pieces import Expr, concat


class Rule(NamedTuple):
    """`arrange` takes the sizes and one tensor per role. Without it, they are joined by rows."""

    roles: tuple[str, ...]
    arrange: Callable[..., Expr] = lambda sizes, *parts: (
        concat(parts, 0) if len(parts) > 1 else parts[0]
    )
    norm: bool = False
    padded: bool = False


def _by_query_group(sizes: Sizes, *parts: Expr) -> Expr:
    """Each KV head's queries, key and value together."""
    return concat([part.unflatten(0, (sizes.kv_heads, -1)) for part in parts], 1).flatten(0, 1)


def _rotary_pairs(sizes: Sizes, part: Expr, heads: int) -> Expr:
    """Latent attention wants the members of a rotary pair adjacent, in each head's last rows."""
    if sizes.rope_interleaved:
        return part
    by_head = part.unflatten(0, (heads, -1))
    plain = by_head.shape[1] - sizes.rope_dim
    halves = by_head.narrow(1, plain, sizes.rope_dim).unflatten(1, (2, -1))
    pairs = halves.transpose(1, 2).flatten(1, 2)
    return concat([by_head.narrow(1, 0, plain), pairs], 1).flatten(0, 1)


def _latent_query(sizes: Sizes, part: Expr) -> Expr:
    return _rotary_pairs(sizes, part, sizes.heads)


def _latent_key(sizes: Sizes, part: Expr) -> Expr:
    return _rotary_pairs(sizes, part, 1)


def _norm(role: str, *spellings: str) -> dict[str, Rule]:
    """Transformer Engine folds a norm into the next linear layer, as `layer_norm_weight`."""
    return dict.fromkeys(spellings, Rule((role,), norm=True))


def _mlp(role: str, module: str) -> dict[str, Rule]:
    return {
        module + "linear_fc1.": Rule((role + "gate", role + "up")),
        module + "linear_fc2.": Rule((role + "down",)),
    }


# Keyed by what stands before "weight" or "bias".
_MODEL = {
    "embedding.word_embeddings.": Rule(("embedding",), padded=True),
    "output_layer.": Rule(("head",), padded=True),
    **_norm("final_norm", "decoder.final_layernorm."),
}
_LAYER = {
    **_norm("attention_norm", "input_layernorm.", "self_attention.linear_qkv.layer_norm_"),
    **_norm("mlp_norm", "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
    **_norm("q_norm", "self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_"),
    **_norm("k_norm", "self_attention.k_layernorm."),
    **_norm(
        "kv_norm", "self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_"
    ),
    "self_attention.linear_qkv.": Rule(("q", "k", "v"), _by_query_group),
    "self_attention.linear_proj.": Rule(("o",)),
    "self_attention.linear_q_proj.": Rule(("q",), _latent_query),
    "self_attention.linear_q_down_proj.": Rule(("q_down",)),
    "self_attention.linear_q_up_proj.": Rule(("q_up",), _latent_query),
    "self_attention.linear_kv_down_proj.": Rule(("kv_down",), _latent_key),
    "self_attention.linear_kv_up_proj.": Rule(("kv_up",)),
    "mlp.router.": Rule(("router",)),
    "mlp.router.expert_": Rule(("router_bias",)),
    **_mlp("", "mlp."),
    **_mlp("shared_", "mlp.shared_experts."),
}
_EXPERT = _mlp("expert_", "")

_GLOBAL_NAME = re.compile(
    r"(?:decoder\.layers\.(?P<layer>[0-9]+)\.(?:mlp\.experts\.experts\.(?P<expert>[0-9]+)\.)?)?"
    r"(?P<module>.*)(?P<param>weight|bias)"
)


def rule_for(name: str) -> tuple[Rule, Place] | None:
    """The rule for a global name, and the instance of it that the name means."""
    match = _GLOBAL_NAME.fullmatch(name)
    if not match:
        return None
    layer, expert = (int(n) if n else None for n in match.group("layer", "expert"))
    rules = _MODEL if layer is None else _LAYER if expert is None else _EXPERT
    rule = rules.get(match["module"])
    return (rule, Place(match["param"], layer, expert)) if rule else None

"""This module spells each of torchtitan's modules in roles."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from dcp_hf.families import Architecture, Place
from dcp_hf.layouts.megatron.arrangements import RoleTensors, RowOrder, latent_key, latent_query
from dcp_hf.layouts.transformers.layout import unwrapped
from dcp_hf.pieces import Expr, concat, stack

# These are the model types that torchtitan has models for. For each, it says whether that model
# rotates adjacent rows of a head, where transformers' own may rotate the head's two halves.
ADJACENT_PAIRS = {
    **dict.fromkeys(("llama", "deepseek_v2", "deepseek_v3", "kimi_k2"), True),
    **dict.fromkeys(("qwen3", "qwen3_moe", "gpt_oss"), False),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), False),
}
EXPERT_BIAS = "feed_forward.expert_bias_E"

_NAME = re.compile(
    r"(?:(?P<stack>layers|mtp_layers)\.(?P<layer>[0-9]{1,9})\.)?"
    r"(?P<module>.+?)(?:\.(?P<param>weight|bias))?"
)
# Every layer has one of these. Meta's and Mistral's own files share torchtitan's other names.
_DISTINCTIVE = re.compile(r"layers\.[0-9]+\.feed_forward\.(?:routed_experts\.)?w13\.weight")

# A function that builds one of torchtitan's tensors.
Arrangement = Callable[[Architecture, Place], Expr]


class Rule(NamedTuple):
    """A `Rule` builds the tensor at one place. A role that the family lacks is a `KeyError`."""

    arrange: Arrangement
    place: Place


def _role(role: str) -> Arrangement:
    return lambda architecture, place: architecture.tensor(role, place)


def _gate_and_up(prefix: str) -> Arrangement:
    """Returns the arrangement [2, ffn, hidden], with the gate first."""
    roles = (f"{prefix}gate", f"{prefix}up")
    return lambda architecture, place: stack([architecture.tensor(r, place) for r in roles], 0)


def _of_all_experts(arrange: Arrangement) -> Arrangement:
    def stacked(architecture: Architecture, place: Place) -> Expr:
        experts = range(architecture.count_experts())
        return stack([arrange(architecture, place._replace(expert=n)) for n in experts], 0)

    return stacked


def _packed_qkv(architecture: Architecture, place: Place) -> Expr:
    """Keeps together each KV head's queries, its key and its value."""
    sizes = architecture.sizes
    query, key, value = (architecture.tensor(role, place) for role in "qkv")
    if ADJACENT_PAIRS[architecture.family.name] and not sizes.rope_interleaved:
        query, key = (
            each.unflatten(0, (-1, 2, sizes.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            for each in (query, key)
        )
    return _interleaved((query, key, value), sizes.kv_heads)


def _query(architecture: Architecture, place: Place) -> Expr:
    """Follows each head's query with its gate, or else is latent attention's plain query."""
    if "q_gate" not in architecture.family.roles:
        return _latent(latent_query, "q")(architecture, place)
    parts = [architecture.tensor(role, place) for role in ("q", "q_gate")]
    return _interleaved(parts, architecture.sizes.heads)


def _latent(order: Callable[[RoleTensors, list[str]], Expr], role: str) -> Arrangement:
    """Returns a projection of latent attention, whose rotary rows are paired as in Megatron."""
    return lambda architecture, place: order(RoleTensors(architecture, place, RowOrder()), [role])


def _interleaved(parts: Iterable[Expr], groups: int) -> Expr:
    return concat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


_OUTSIDE_LAYERS = {
    "tok_embeddings": _role("embedding"),
    "norm": _role("final_norm"),
    "lm_head": _role("head"),
}
_IN_A_LAYER = {
    "attention_norm": _role("attention_norm"),
    "ffn_norm": _role("mlp_norm"),
    "attention.qkv_linear.wqkv": _packed_qkv,
    "attention.wq": _query,
    "attention.wk": _role("k"),
    "attention.wv": _role("v"),
    "attention.wo": _role("o"),
    "attention.q_norm": _role("q_norm"),
    "attention.k_norm": _role("k_norm"),
    "attention.sinks": _role("sinks"),
    # Latent attention.
    "attention.wq_a": _role("q_down"),
    "attention.wq_b": _latent(latent_query, "q_up"),
    "attention.wkv_a": _latent(latent_key, "kv_down"),
    "attention.kv_norm": _role("kv_norm"),
    "attention.inner_attention.wkv_b": _role("kv_up"),
    # Gated DeltaNet.
    **{f"attention.in_proj_{each}": _role(f"delta_{each}") for each in "qkvz"},
    **{f"attention.conv_{each}": _role(f"conv_{each}") for each in "qkv"},
    "attention.in_proj_a": _role("delta_alpha"),
    "attention.in_proj_b": _role("delta_beta"),
    "attention.A_log": _role("delta_decay"),
    "attention.dt_bias": _role("delta_step"),
    "attention.norm": _role("delta_norm"),
    "attention.out_proj": _role("delta_out"),
    # MLPs and experts.
    "feed_forward.w13": _gate_and_up(""),
    "feed_forward.w2": _role("down"),
    "feed_forward.router.gate": _role("router"),
    EXPERT_BIAS: _role("router_bias"),
    "feed_forward.routed_experts.w13": _of_all_experts(_gate_and_up("expert_")),
    "feed_forward.routed_experts.w2": _of_all_experts(_role("expert_down")),
    "feed_forward.shared_experts.w13": _gate_and_up("shared_"),
    "feed_forward.shared_experts.w2": _role("shared_down"),
    "feed_forward.shared_experts.gate": _role("shared_router"),
    # Multi-token prediction.
    "enorm": _role("mtp_embedding_norm"),
    "hnorm": _role("mtp_hidden_norm"),
    "eh_proj": _role("mtp_projection"),
    "mtp_norm": _role("mtp_final_norm"),
}


def rule_for(name: str) -> Rule | None:
    """Returns the rule for a name in a torchtitan model's state dict, if it has one."""
    if not (match := _NAME.fullmatch(unwrapped(name))):
        return None
    place, table = Place(match["param"] or "weight"), _OUTSIDE_LAYERS
    if match["layer"]:
        place, table = place._replace(layer=int(match["layer"])), _IN_A_LAYER
    if match["stack"] == "mtp_layers":
        place = place._replace(stack="mtp")
    return Rule(table[match["module"]], place) if match["module"] in table else None


def is_distinctive(name: str) -> bool:
    """Tells whether only a torchtitan model has a tensor of this name."""
    return "w13" in name and bool(_DISTINCTIVE.fullmatch(unwrapped(name)))


def count_mtp_layers(names: Iterable[str]) -> int:
    """Returns how many multi-token prediction layers these names imply."""
    places = (rule.place for name in names if "mtp_layers." in name and (rule := rule_for(name)))
    return max((1 + (place.layer or 0) for place in places), default=0)

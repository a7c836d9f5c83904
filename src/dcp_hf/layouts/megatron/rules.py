"""This module has the table of `GPTModel`'s modules, in terms of a family's roles.

It is read in both directions: `rule_for` finds the rule for one of Megatron's names, and
`stock_rules` finds the module in which megatron-core keeps a role.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from dcp_hf.families import Place
from dcp_hf.families.family import QKV
from dcp_hf.layouts.megatron.arrangements import (
    Arrangement,
    by_query_group,
    concatenated,
    delta_convolution,
    grouped_by,
    indexer,
    latent_key,
    latent_query,
)

EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
HEAD = "output_layer.weight"
# In a global name, the expert's number follows this.
EXPERTS = "mlp.experts.experts."


class Rule(NamedTuple):
    """A `Rule` is one row of the table: a module of Megatron's, and the roles that it holds."""

    # The name within its layer or model. `{}` stands for "weight" or "bias".
    name: str
    roles: tuple[str, ...]
    # The dimension of the weight that tensor parallelism splits. None if each rank has all of it.
    tp_dim: int | None = None
    arrange: Arrangement = concatenated
    # Whether each rank has its share of every role in turn, as with gate and up.
    split_by_role: bool = False
    # Whether it is a norm, whose weight may be zero-centered on either side.
    is_norm: bool = False
    # Whether the model may add zero rows, as it does to the vocabulary.
    padded: bool = False
    # Other names that layer specs give it.
    aliases: tuple[str, ...] = ()
    # The role of the norm that Transformer Engine may keep in it, as `layer_norm_weight`.
    folded_norm: str | None = None
    # If the sharded state dict has an entry for each role, the suffixes of those entries.
    sections: tuple[str, ...] = ()
    # When the module has an `_extra_state` entry in the sharded state dict.
    extra_state: Literal["always", "with_transformer_engine", "never"] = "never"

    @property
    def folded_norm_name(self) -> str:
        return self.name.format("layer_norm_{}")


def _linear(module: str, *roles: str, **fields: Any) -> Rule:
    return Rule(module + ".{}", roles, extra_state="always", **fields)


def _norm(module: str, role: str, *aliases: str, arrange: Arrangement = concatenated) -> Rule:
    return Rule(
        module + ".{}",
        (role,),
        arrange=arrange,
        is_norm=True,
        aliases=tuple(alias + ".{}" for alias in aliases),
        extra_state="with_transformer_engine",
    )


def _mlp(module: str, role_prefix: str, folded_norm: str | None = None) -> tuple[Rule, Rule]:
    gate, up, down = (role_prefix + role for role in ("gate", "up", "down"))
    first = _linear(module + "linear_fc1", gate, up, tp_dim=0, split_by_role=True)
    return first._replace(folded_norm=folded_norm), _linear(module + "linear_fc2", down, tp_dim=1)


_ATTN = "self_attention."
_INDEXER = _ATTN + "core_attention.indexer."
_DELTA_ROLES = ("delta_q", "delta_k", "delta_v", "delta_z", "delta_beta", "delta_alpha")
_DELTA_SECTIONS = ("query", "key", "value", "z", "beta", "alpha")


def _delta_projection(module: str, parts: slice, folded_norm: str | None = None) -> Rule:
    """Returns the rule for some or all of Gated DeltaNet's input projections in one module.

    Where the tensor is not in sections, each key head's rows are together so that TP can split it.
    """
    return _linear(
        _ATTN + module,
        *_DELTA_ROLES[parts],
        tp_dim=0,
        arrange=grouped_by("key_heads"),
        folded_norm=folded_norm,
        sections=_DELTA_SECTIONS[parts],
    )


_MODEL = (
    Rule("embedding.word_embeddings.{}", ("embedding",), tp_dim=0, padded=True),
    Rule("output_layer.{}", ("head",), tp_dim=0, padded=True),
    _norm("decoder.final_layernorm", "final_norm"),
)
_LAYER = (
    # Norms.
    _norm("input_layernorm", "attention_norm"),
    _norm("pre_mlp_layernorm", "mlp_norm"),
    _norm("post_self_attn_layernorm", "post_attention_norm", _ATTN + "linear_proj.post_layernorm"),
    _norm("post_mlp_layernorm", "post_mlp_norm", "mlp.linear_fc2.post_layernorm"),
    _norm(_ATTN + "q_layernorm", "q_norm", _ATTN + "q_norm"),
    _norm(_ATTN + "k_layernorm", "k_norm", _ATTN + "k_norm"),
    # Attention.
    _linear(
        _ATTN + "linear_qkv", *QKV, tp_dim=0, arrange=by_query_group, folded_norm="attention_norm"
    ),
    _linear(_ATTN + "linear_proj", "o", tp_dim=1),
    Rule(
        _ATTN + "core_attention.softmax_offset",
        ("sinks",),
        tp_dim=0,
        extra_state="with_transformer_engine",
    ),
    # Gated DeltaNet.
    _delta_projection("in_proj", slice(None), folded_norm="attention_norm"),
    Rule(
        _ATTN + "conv1d.{}",
        ("conv_q", "conv_k", "conv_v"),
        tp_dim=0,
        arrange=delta_convolution,
        sections=_DELTA_SECTIONS[:3],
    ),
    Rule(_ATTN + "A_log", ("delta_decay",), tp_dim=0),
    Rule(_ATTN + "dt_bias", ("delta_step",), tp_dim=0),
    _norm(_ATTN + "out_norm", "delta_norm", _ATTN + "norm"),
    _linear(_ATTN + "out_proj", "delta_out", tp_dim=1),
    # The dense MLP, and the mixture of experts.
    *_mlp("mlp.", "", folded_norm="mlp_norm"),
    *_mlp("mlp.shared_experts.", "shared_"),
    *_mlp(EXPERTS, "expert_"),
    Rule("mlp.shared_experts.gate_weight", ("shared_router",)),
    Rule("mlp.router.{}", ("router",)),
    Rule("mlp.router.expert_bias", ("router_bias",)),
)
# A model with latent attention also has these, and its "q" is a module by itself.
_LATENT_LAYER = (
    _linear(_ATTN + "linear_q_proj", "q", tp_dim=0, arrange=latent_query),
    _linear(_ATTN + "linear_q_down_proj", "q_down"),
    _linear(
        _ATTN + "linear_q_up_proj", "q_up", tp_dim=0, arrange=latent_query, folded_norm="q_norm"
    ),
    _linear(_ATTN + "linear_kv_down_proj", "kv_down", arrange=latent_key),
    _norm(_ATTN + "kv_layernorm", "kv_norm"),
    _linear(_ATTN + "linear_kv_up_proj", "kv_up", tp_dim=0, folded_norm="kv_norm"),
    _linear(_INDEXER + "linear_wq_b", "index_q", arrange=indexer),
    _linear(_INDEXER + "linear_wk", "index_k", arrange=indexer),
    _norm(_INDEXER + "k_norm", "index_norm", arrange=indexer),
    _linear(_INDEXER + "linear_weights_proj", "index_weights"),
)
# Only other libraries build these. Their models describe their own shards, so `tp_dim` is unused.
_THIRD_PARTY_LAYER = (
    _delta_projection("in_proj_qkvz", slice(4), folded_norm="attention_norm"),
    _delta_projection("in_proj_ba", slice(4, None)),
    _linear(_ATTN + "in_proj_qkv", "delta_q", "delta_k", "delta_v"),
    _linear(_ATTN + "in_proj_z", "delta_z"),
    _linear(_ATTN + "in_proj_b", "delta_beta"),
    _linear(_ATTN + "in_proj_a", "delta_alpha"),
)
# An MTP layer has these around a decoder layer.
MTP_LAYER = (
    _norm("enorm", "mtp_embedding_norm"),
    _norm("hnorm", "mtp_hidden_norm"),
    _linear("eh_proj", "mtp_projection", tp_dim=0),
    _norm("final_layernorm", "mtp_final_norm"),
)
# A vision tower that is built from Megatron's layers has these.
_TOWER = (
    Rule("patch_embed.proj.{}", ("tower_patches",)),
    _norm("decoder.final_layernorm", "tower_final_norm"),
    _linear("projection.encoder.linear_fc1", "merger_in", tp_dim=0),
    _linear("projection.encoder.linear_fc2", "merger_out", tp_dim=1),
)
_TOWER_LAYER = (
    _norm("input_layernorm", "tower_attention_norm"),
    _norm("pre_mlp_layernorm", "tower_mlp_norm"),
    _linear(
        _ATTN + "linear_qkv",
        *("tower_q", "tower_k", "tower_v"),
        tp_dim=0,
        arrange=grouped_by("tower_heads"),
        folded_norm="tower_attention_norm",
    ),
    _linear(_ATTN + "linear_proj", "tower_o", tp_dim=1),
    *_mlp("mlp.", "tower_", folded_norm="tower_mlp_norm"),
)


def stock_rules(*, latent: bool) -> dict[str, Rule]:
    """Returns the modules of megatron-core's own decoder layers, each under its first role."""
    rules = (*_LAYER, *_LATENT_LAYER) if latent else (*_LATENT_LAYER, *_LAYER)
    return {rule.roles[0]: rule for rule in rules}


def _spellings(rule: Rule) -> Iterator[tuple[str, Rule]]:
    """Yields every name that a row of the table covers, with the rule for that name alone."""
    for name in (rule.name, *rule.aliases):
        yield name, rule
    if rule.folded_norm:
        yield rule.folded_norm_name, Rule(rule.folded_norm_name, (rule.folded_norm,), is_norm=True)
    for section, role in zip(rule.sections, rule.roles, strict=False):
        name = f"{rule.name}.{section}"
        yield name, Rule(name, (role,), rule.tp_dim)


def _by_name(rules: Iterable[Rule]) -> dict[str, tuple[Rule, str]]:
    """Maps each name to its rule and to "weight" or "bias". A name without `{}` is a weight."""
    return {
        name.format(param): (rule, param)
        for row in rules
        for name, rule in _spellings(row)
        for param in (("weight", "bias") if "{}" in name else ("weight",))
    }


_LAYER_NAMES = _by_name((*_LAYER, *_LATENT_LAYER, *_THIRD_PARTY_LAYER))
_MTP_NAMES = _by_name(MTP_LAYER) | {
    f"{inner_layer}.{name}": found
    for inner_layer in ("transformer_layer", "mtp_model_layer")
    for name, found in _LAYER_NAMES.items()
}
# The keys are what precedes a rule's name in a global name, without the layer's number.
_RULES_BY_PREFIX: Mapping[str, tuple[Place, Mapping[str, tuple[Rule, str]]]] = {
    "": (Place(), _by_name(_MODEL)),
    "decoder.layers.": (Place(), _LAYER_NAMES),
    "mtp.layers.": (Place(stack="mtp"), _MTP_NAMES),
    "vision_model.": (Place(stack="tower"), _by_name(_TOWER)),
    "vision_model.decoder.layers.": (Place(stack="tower"), _by_name(_TOWER_LAYER)),
}
_OUTER_MODEL = re.compile(r"(?:thinker\.)?(?:language_model\.)?")
_GLOBAL_NAME = re.compile(
    r"(?P<tower>vision_model\.)?(?:(?P<stack>(?:decoder|mtp)\.layers\.)(?P<layer>[0-9]{1,9})\.)?"
    r"(?:(?P<experts>.*\.experts\.experts\.)(?P<expert>[0-9]{1,9})\.)?(?P<rest>.*)",
    re.DOTALL,
)


def within_model(name: str) -> str:
    """Removes the prefix that a multimodal model puts before the names of its `GPTModel`."""
    return _OUTER_MODEL.sub("", name, count=1)


def rule_for(name: str) -> tuple[Rule, Place] | None:
    """Returns the rule for a global name, and the layer, expert and parameter that it names."""
    before, expert, after = split_at_expert(name)
    if not expert:
        return _parse(name)
    if (found := _parse_expert(before, after)) is None:
        return None
    rule, (param, layer, _, stack) = found
    return rule, Place(param, layer, int(expert), stack)


def split_at_expert(name: str) -> tuple[str, str, str]:
    """Returns what precedes `.experts.experts.`, the number after it, and what follows the number.

    The number is empty if the name is not an expert's.
    """
    before, marker, rest = name.rpartition(".experts.experts.")
    number, dot, after = rest.partition(".")
    valid = marker and dot and len(number) < 10 and number.isascii() and number.isdigit()
    return before, number if valid else "", after


@lru_cache(maxsize=64)
def _parse_expert(before: str, after: str) -> tuple[Rule, Place] | None:
    return _parse(f"{before}.experts.experts.0.{after}")


def _parse(name: str) -> tuple[Rule, Place] | None:
    match = _GLOBAL_NAME.fullmatch(within_model(name))
    parts = match.groupdict("") if match else {}
    place, rules = _RULES_BY_PREFIX.get(parts["tower"] + parts["stack"], (Place(), {}))
    if (found := rules.get(parts["experts"] + parts["rest"])) is None:
        return None
    layer, expert = (int(parts[key]) if parts[key] else None for key in ("layer", "expert"))
    # Without its number, an expert's name would be taken for the first expert's.
    if expert is None and ".experts.experts." in name:
        return None
    rule, param = found
    return rule, Place(param, layer, expert, place.stack)

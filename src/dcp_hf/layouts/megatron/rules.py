"""Each `GPTModel` module in terms of a family's roles. A rule has no direction."""

import re
from typing import NamedTuple

from dcp_hf.families import Place
from dcp_hf.layouts.megatron import arrangements
from dcp_hf.layouts.megatron.arrangements import Arrangement, grouped, indexer, joined, latent

EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
HEAD = "output_layer.weight"


class Rule(NamedTuple):
    arrange: Arrangement
    # The role, for a norm's tensors: its weight may be zero-centred on either side.
    norm: str | None = None
    padded: bool = False


# A key is the end of a global name, with `{}` for "weight" or "bias".
Rules = dict[str, Rule]


def _norm(role: str, *spellings: str) -> Rules:
    """Transformer Engine folds a norm into the next linear layer, as `layer_norm_weight`."""
    return {each + "{}": Rule(joined(role), norm=role) for each in spellings}


def _plain(prefix: str, roles: dict[str, str]) -> Rules:
    return {prefix + name: Rule(joined(role)) for name, role in roles.items()}


def _mlp(role: str, module: str) -> Rules:
    return {
        module + "linear_fc1.{}": Rule(joined(role + "gate", role + "up")),
        module + "linear_fc2.{}": Rule(joined(role + "down")),
    }


_ATTENTION = "self_attention."
_INDEXER = _ATTENTION + "core_attention.indexer."
# What megatron-core calls the parts into which it splits Gated DeltaNet's input projection.
_DELTA = {
    "query": "delta_q",
    "key": "delta_k",
    "value": "delta_v",
    "z": "delta_z",
    "beta": "delta_beta",
    "alpha": "delta_alpha",
}


def _delta_projection(module: str, *parts: str) -> Rules:
    """In its parts; or whole, and then with each key head's rows together so that TP can cut it."""
    name = f"{_ATTENTION}{module}.{{}}"
    whole = Rule(grouped("key_heads", *(_DELTA[part] for part in parts)))
    return {name: whole} | _plain(name + ".", {part: _DELTA[part] for part in parts})


_MODEL = {
    "embedding.word_embeddings.{}": Rule(joined("embedding"), padded=True),
    "output_layer.{}": Rule(joined("head"), padded=True),
    **_norm("final_norm", "decoder.final_layernorm."),
}
_NORMS = {
    **_norm(
        "attention_norm",
        "input_layernorm.",
        *(f"{_ATTENTION}{each}.layer_norm_" for each in ("linear_qkv", "in_proj", "in_proj_qkvz")),
    ),
    **_norm("mlp_norm", "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
    **_norm(
        "post_attention_norm",
        _ATTENTION + "linear_proj.post_layernorm.",
        "post_self_attn_layernorm.",
    ),
    **_norm("post_mlp_norm", "mlp.linear_fc2.post_layernorm.", "post_mlp_layernorm."),
    **_norm(
        "q_norm",
        *(
            _ATTENTION + each
            for each in ("q_layernorm.", "q_norm.", "linear_q_up_proj.layer_norm_")
        ),
    ),
    **_norm("k_norm", _ATTENTION + "k_layernorm.", _ATTENTION + "k_norm."),
    **_norm("kv_norm", _ATTENTION + "kv_layernorm.", _ATTENTION + "linear_kv_up_proj.layer_norm_"),
}
_SOFTMAX_ATTENTION = {
    _ATTENTION + "linear_qkv.{}": Rule(arrangements.attention),
    _ATTENTION + "linear_proj.{}": Rule(joined("o")),
    _ATTENTION + "core_attention.softmax_offset": Rule(joined("sinks")),
    _ATTENTION + "linear_q_proj.{}": Rule(latent("q", by_head=True)),
    _ATTENTION + "linear_q_down_proj.{}": Rule(joined("q_down")),
    _ATTENTION + "linear_q_up_proj.{}": Rule(latent("q_up", by_head=True)),
    _ATTENTION + "linear_kv_down_proj.{}": Rule(latent("kv_down", by_head=False)),
    _ATTENTION + "linear_kv_up_proj.{}": Rule(joined("kv_up")),
    _INDEXER + "linear_wq_b.{}": Rule(indexer("index_q")),
    _INDEXER + "linear_wk.{}": Rule(indexer("index_k")),
    _INDEXER + "k_norm.{}": Rule(indexer("index_norm"), norm="index_norm"),
    _INDEXER + "linear_weights_proj.{}": Rule(joined("index_weights")),
}
_DELTA_NET = {
    **_delta_projection("in_proj", *_DELTA),
    **_delta_projection("in_proj_qkvz", "query", "key", "value", "z"),
    **_delta_projection("in_proj_ba", "beta", "alpha"),
    _ATTENTION + "in_proj_qkv.{}": Rule(joined("delta_q", "delta_k", "delta_v")),
    _ATTENTION + "conv1d.{}": Rule(arrangements.convolution),
    **_norm("delta_norm", _ATTENTION + "out_norm.", _ATTENTION + "norm."),
    **_plain(
        _ATTENTION,
        {
            "in_proj_z.{}": "delta_z",
            "in_proj_b.{}": "delta_beta",
            "in_proj_a.{}": "delta_alpha",
            "conv1d.{}.query": "conv_q",
            "conv1d.{}.key": "conv_k",
            "conv1d.{}.value": "conv_v",
            "A_log": "delta_decay",
            "dt_bias": "delta_step",
            "out_proj.{}": "delta_out",
        },
    ),
}
_MLPS = {
    **_mlp("", "mlp."),
    **_mlp("shared_", "mlp.shared_experts."),
    **_mlp("expert_", "mlp.experts.experts."),
    "mlp.shared_experts.gate_weight": Rule(joined("shared_router")),
    "mlp.router.{}": Rule(joined("router")),
    "mlp.router.expert_bias": Rule(joined("router_bias")),
}
_LAYER = _NORMS | _SOFTMAX_ATTENTION | _DELTA_NET | _MLPS
_MTP = {
    **_norm("mtp_embedding_norm", "enorm."),
    **_norm("mtp_hidden_norm", "hnorm."),
    **_norm("mtp_final_norm", "final_layernorm."),
    "eh_proj.{}": Rule(joined("mtp_projection")),
    **{
        f"{inner}.{name}": rule
        for inner in ("transformer_layer", "mtp_model_layer")
        for name, rule in _LAYER.items()
    },
}
_TOWER = {
    "patch_embed.proj.{}": Rule(joined("tower_patches")),
    **_norm("tower_final_norm", "decoder.final_layernorm."),
    "projection.encoder.linear_fc1.{}": Rule(joined("merger_in")),
    "projection.encoder.linear_fc2.{}": Rule(joined("merger_out")),
}
_TOWER_LAYER = {
    **_norm("tower_attention_norm", "input_layernorm.", _ATTENTION + "linear_qkv.layer_norm_"),
    **_norm("tower_mlp_norm", "pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
    _ATTENTION + "linear_qkv.{}": Rule(grouped("tower_heads", "tower_q", "tower_k", "tower_v")),
    _ATTENTION + "linear_proj.{}": Rule(joined("tower_o")),
    **_mlp("tower_", "mlp."),
}


def _spelled_out(rules: Rules) -> dict[str, tuple[Rule, str]]:
    """With the parameter that each name means. A name without `{}` is its role's weight."""
    return {
        name.format(param): (rule, param)
        for name, rule in rules.items()
        for param in (("weight", "bias") if "{}" in name else ("weight",))
    }


# By what precedes the rules' names, without the layer's number.
_TABLES = {
    "": (Place(), _spelled_out(_MODEL)),
    "decoder.layers.": (Place(), _spelled_out(_LAYER)),
    "mtp.layers.": (Place(stack="mtp"), _spelled_out(_MTP)),
    "vision_model.": (Place(stack="tower"), _spelled_out(_TOWER)),
    "vision_model.decoder.layers.": (Place(stack="tower"), _spelled_out(_TOWER_LAYER)),
}
_OUTER = re.compile(r"(?:thinker\.)?(?:language_model\.)?")
_GLOBAL_NAME = re.compile(
    r"(?P<tower>vision_model\.)?(?:(?P<stack>(?:decoder|mtp)\.layers\.)(?P<layer>[0-9]{1,9})\.)?"
    r"(?:(?P<experts>.*\.experts\.experts\.)(?P<expert>[0-9]{1,9})\.)?(?P<rest>.*)",
    re.DOTALL,
)


def within_model(name: str) -> str:
    """Without what a multimodal model puts before the names of its `GPTModel`."""
    return _OUTER.sub("", name, count=1)


def rule_for(name: str) -> tuple[Rule, Place] | None:
    """The rule for a global name, and the instance of it that the name means."""
    match = _GLOBAL_NAME.fullmatch(within_model(name))
    parts = match.groupdict("") if match else {}
    place, rules = _TABLES.get(parts["tower"] + parts["stack"], (Place(), {}))
    if (found := rules.get(parts["experts"] + parts["rest"])) is None:
        return None
    layer, expert = (int(parts[key]) if parts[key] else None for key in ("layer", "expert"))
    # Without its number, an expert's name would pass for the first expert's.
    if expert is None and ".experts.experts." in name:
        return None
    return found[0], Place(found[1], layer, expert, place.stack)

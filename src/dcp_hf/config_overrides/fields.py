"""This module sets fields of a config so that transformers reads the new values.

Setting a key is not enough. The file may keep the field one level down, under another name, or
beside a list that transformers once derived from it and now prefers.
"""

from typing import Any

from dcp_hf import model_config
from dcp_hf.config_overrides import class_fields, rope
from dcp_hf.config_overrides.typos import check_spelling
from dcp_hf.errors import Error
from dcp_hf.families import registry
from dcp_hf.families.family import Family
from dcp_hf.model_config import MTP_COUNT_KEYS, Config

# Each group has the names of one field. Families differ in which of them they read.
_ALIASES = (
    ("dtype", "torch_dtype"),
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    ("num_experts_per_tok", "moe_k"),
    ("hidden_act", "hidden_activation"),
    *((f"{token}_token_id", f"{token}_token_index") for token in ("image", "video", "boi", "eoi")),
    MTP_COUNT_KEYS,
)
# transformers derives each of these lists from the given fields, but only if the file lacks it.
_DERIVED = {
    "layer_types": (
        *("use_sliding_window", "max_window_layers", "sliding_window_pattern"),
        *("full_attention_interval", "no_rope_layers", "no_rope_layer_interval"),
        *("compress_ratios", "layer_group_size"),
    ),
    "mlp_layer_types": ("num_hash_layers",),
    "no_rope_layers": ("no_rope_layer_interval",),
    "moe_layers": ("interleave_moe_layer_step",),
    "indexer_types": ("index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"),
}
# `layer_types` depends only on whether these are set.
_ATTENTION_SPANS = ("sliding_window", "attention_chunk_size")
_PER_LAYER_LISTS = ("layer_types", "mlp_layer_types", "no_rope_layers", "indexer_types")
# These belong to the language model even where the file leaves them out.
_LANGUAGE_MODEL_FIELDS = {
    *("vocab_size", "max_position_embeddings", "attention_dropout", "attention_bias", "head_dim"),
    *rope.KEYS,
    *_ATTENTION_SPANS,
    *_DERIVED,
    *(name for names in _DERIVED.values() for name in names),
    *(name for names in _ALIASES[1:4] for name in names),
}
# Every level has its own value for these, so they are never passed down.
_OWN_TO_EACH_LEVEL = ("model_type", "architectures")


def overridden(config: Config, fields: Config) -> dict[str, Any]:
    """Returns `config` with `fields` set. Raises for a field that could not take effect."""
    family = registry.find_for({**config, **fields} if "model_type" in fields else config)
    if not config:
        check_spelling(fields, (), family, fields.get("model_type"))
        rope.check_one_rope_theta(model_config.text_of(fields))
        return dict(fields)
    present = {name for level in model_config.levels(config) for name in level}
    check_spelling(fields, present, family, config.get("model_type"))
    result = _with_fields(config, fields, family)
    if len(model_config.levels(config)) > 1 and fields.get("tie_word_embeddings") is not None:
        result = model_config.with_tie(result, fields["tie_word_embeddings"])
    return result


def _with_fields(config: Config, fields: Config, family: Family | None) -> dict[str, Any]:
    """Sends each field to the level of the config at which transformers looks for it."""
    fields, key, text = dict(fields), model_config.inner_key(config), model_config.text_of(config)
    # An older file has the language model's settings at the top, and Qwen3-Omni's one level lower.
    misplaced = key != "text_config" and "num_hidden_layers" in text
    if misplaced and isinstance(fields.get("text_config"), dict):
        nested = fields.pop("text_config")
        check_spelling(nested, text.keys(), family, config.get("model_type"))
        fields |= {name: value for name, value in nested.items() if name not in _OWN_TO_EACH_LEVEL}
    if key is None:
        return _set_at_level(config, fields, family)

    inner_names = {*text, *_LANGUAGE_MODEL_FIELDS, *(family.defaults if family else ())}.difference(
        _OWN_TO_EACH_LEVEL
    )
    if isinstance(given := fields.get(key), dict):
        # Where both levels are given, as in a whole config, the outer one keeps its own fields.
        inner_names -= given.keys() | {name for name in config if config[name] == fields.get(name)}
    inner = {name: fields.pop(name) for name in list(fields) if name in inner_names}
    if isinstance(fields.get(key), dict):
        nested, below = fields.pop(key), model_config.levels(config[key])
        present = {name for level in below for name in level}
        check_spelling(nested, present, family, config.get("model_type"))
        inner |= nested
    # The outer level may keep copies, which some loaders prefer.
    copied = {name for name in inner if name in config and name not in _OWN_TO_EACH_LEVEL}
    if not config.keys().isdisjoint(rope.KEYS):
        copied.update(inner.keys() & rope.KEYS)
    copied.update(name for name in inner if name in _ALIASES[0])
    outer = _set_at_level(config, {name: inner[name] for name in copied} | fields, None)
    return outer | ({key: _with_fields(config[key], inner, family)} if key not in fields else {})


def _set_at_level(config: Config, fields: Config, family: Family | None) -> dict[str, Any]:
    """Sets fields that all belong to this level of the config."""
    defaults = family.defaults if family else {}
    fields = _with_aliases(config, _respelled(config, fields, family), family)
    fields |= _partial_rotary_factor(config, fields, defaults)
    result = dict(config)
    for name, value in fields.items():
        current = config.get(name)
        if name.endswith("_config") and isinstance(current, dict) and isinstance(value, dict):
            is_model = name != "quantization_config"
            result[name] = overridden(current, value) if is_model else current | value
        elif name not in rope.KEYS:
            result[name] = value
    if not fields.keys().isdisjoint(rope.KEYS):
        if not (config.get("rope_parameters") or config.get("rope_scaling")):
            # The family's default scaling applies only while the file has no such object.
            result |= {"rope_scaling": usual} if (usual := defaults.get("rope_parameters")) else {}
        local = "rope_local_base_freq" in defaults
        result = rope.with_rope(result, fields, has_local_base=local)
        if "rope_parameters" in defaults and not result.get("rope_parameters"):
            result["rope_scaling"] = result.get("rope_scaling") or {"rope_type": "default"}
    changed = {name for name in fields if result.get(name) != {**defaults, **config}.get(name)}
    _check_window(result, fields, changed)
    return _update_derived(result, {**defaults, **config}, fields, changed)


def _respelled(config: Config, fields: Config, family: Family | None) -> dict[str, Any]:
    """Moves each field to the keys under which the family's configs give that setting."""
    result = dict(fields)
    for usual, keys in family.spellings.items() if family else ():
        if given := [key for key in (*keys, usual) if key in fields]:
            value = fields[given[0]]
            result.pop(usual, None)
            result |= dict.fromkeys([key for key in keys if key in config] or keys[:1], value)
    return result


def _with_aliases(config: Config, fields: Config, family: Family | None) -> dict[str, Any]:
    """Gives each field under every name that the file or its family has for it."""
    known, groups = {*config, *(family.defaults if family else ())}, list(_ALIASES)
    if family is None and fields.keys() - known and not registry.find(config.get("model_type")):
        groups += class_fields.aliases(config.get("model_type"))
    result = dict(fields)
    for group in groups:
        if not (given := [name for name in group if name in fields]):
            continue
        names = [name for name in group if name in known] or given
        values = [fields[name] for name in given if fields[name] is not None] or [None]
        if any(value != values[0] for value in values):
            if set(given) <= known:
                continue
            raise Error(f"config gives two values for one field, as {' and '.join(given)}.")
        for name in given:
            result.pop(name, None)
        result |= dict.fromkeys(names, values[0])
    return result


def _partial_rotary_factor(config: Config, fields: Config, defaults: Config) -> dict[str, Any]:
    """Returns the factor for a new `rotary_dim`, which MiniMax ignores if a factor is stated."""
    width, head = fields.get("rotary_dim"), {**defaults, **config, **fields}.get("head_dim")
    if "rotary_dim" in defaults and type(width) is int and type(head) is int and head > 0:
        return {"partial_rotary_factor": fields.get("partial_rotary_factor", width / head)}
    return {}


def _check_window(config: Config, fields: Config, changed: set[str]) -> None:
    """Refuses a new `sliding_window` that the model would ignore."""
    disabled = config.get("use_sliding_window") is False and "use_sliding_window" not in fields
    if "sliding_window" in changed and config["sliding_window"] and disabled:
        raise Error(
            "config sets sliding_window, which this model ignores while use_sliding_window is "
            'false. Add "use_sliding_window": True, and max_window_layers or layer_types for the '
            "layers that keep to it."
        )


def _update_derived(
    config: dict[str, Any], before: Config, fields: Config, changed: set[str]
) -> dict[str, Any]:
    """Updates what was derived from the changed fields, or leaves it for transformers to derive."""
    stale = {name for name, sources in _DERIVED.items() if not changed.isdisjoint(sources)}
    if any(
        bool(before.get(name)) != bool(config[name])
        for name in changed.intersection(_ATTENTION_SPANS)
    ):
        stale.add("layer_types")
    derived: dict[str, Any] = {}
    layers = config.get("num_hidden_layers")
    if type(layers) is int:
        lists = {
            name: config[name] for name in _PER_LAYER_LISTS if isinstance(config.get(name), list)
        }
        if "num_hidden_layers" in changed:
            derived |= {name: each[:layers] for name, each in lists.items()}
            stale.update(name for name, each in lists.items() if len(each) < layers)
            grown = type(old := before.get("num_hidden_layers")) is int and layers > old
            stale.update(["moe_layers"] * grown)
        dense = config.get("first_k_dense_replace")
        if "first_k_dense_replace" in changed and "mlp_layer_types" in lists and type(dense) is int:
            kinds = ["dense" if layer < dense else "sparse" for layer in range(min(layers, 2_000))]
            derived["mlp_layer_types"] = kinds
            stale.discard("mlp_layer_types")
    if not changed.isdisjoint(parts := ("qk_nope_head_dim", "qk_rope_head_dim")):
        stale.update(("qk_head_dim", *["head_dim"] * (parts[1] in changed)))
    labels, names = fields.get("num_labels"), config.get("id2label")
    if type(labels) is int and isinstance(names, dict) and len(names) != labels:
        stale.update(("id2label", "label2id"))
    kept = {name: v for name, v in (config | derived).items() if name not in stale}
    return kept | {name: config[name] for name in fields if name in config}

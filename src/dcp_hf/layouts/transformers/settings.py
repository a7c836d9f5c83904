"""This module compares a transformers model's config with `config.json`.

A load compares only the settings that change the logits. A save also compares those that it must
record.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dcp_hf import model_config
from dcp_hf.catalog import Listed
from dcp_hf.layouts.transformers.classes import CandidateClasses

Config = Mapping[str, Any]

# These settings change what the model computes. Sizes that show in a tensor's shape are checked
# there.
_AFFECTS_LOGITS = re.compile(
    "rope|rotary|alibi|position_embedding_type|relative_attention_max_distance"
    "|eps$|epsilon|_act$|^act_fn|activation|swiglu|feed_forward_proj"
    "|window|layer_types|chunk_size$|softcap|clip_qkv|scale|scaling|scalar|multiplier"
    "|top_?k|experts_per_tok|n_group$|scoring_func|parallel_residual|norm_before|bidirectional"
    "|heads?$|head_dim$|^is_causal$|^is_decoder$|^moe_k$|^moe_norm_min$|^use_qk_norm$|^mup_"
    "|post_layernorm$|(?:alpha|beta)_factor$|_cycles$|^hc_(?:magnitude|sinkhorn)|^ngpt_alpha"
    "|^vision_feature_|visual_indexes$|^fullatt_block_indexes$|^num_kv_shared_layers$"
    "|neg_eigval$"
)
# These settings serve only training or generation, or are restated in `layer_types`.
_IGNORED = re.compile(
    "dropout|(?<!ngpt_alpha_)init|loss|jitter|checkpoint|^top_k$|^chunk_size|^max_window_layers$"
    "|^use_sliding_window$|sliding_window_pattern|mamba_chunk_size|use_head$"
)
_LENGTH = "max_position_embeddings"
# A user may change these on purpose when loading, and a save must still record them.
_RECORDED = ("vocab_size", "tie_word_embeddings", "id2label", "label2id", _LENGTH)
# A save records these if the model sets them. A classifier pools the last token before the padding.
_RECORDED_IF_SET = ("pad_token_id", "problem_type")
_ROPE_DEFAULTS = {"partial_rotary_factor": 1.0}
# Given the same tensors and settings, these model types compute the same logits.
_LLAMA_LIKE = {
    "llama",
    "mistral",
    "ministral",
    "qwen2",
    "qwen3",
    "exaone",
    "internlm3",
    "iquestcoder",
}


class Difference(NamedTuple):
    """A `Difference` is a field of `config.json`, given by its path of keys, with both values."""

    path: tuple[str, ...]
    model: Any
    stored: Any

    def __str__(self) -> str:
        field = ".".join(self.path)
        return f"{field} is {self.model!r} in the model but {self.stored!r} in config.json"


class ModelConfig(NamedTuple):
    """A `ModelConfig` is a copy of a model's config that a save can send to another process."""

    # The config as `save_pretrained` would write it.
    written: dict[str, Any]
    # The config with every default filled in.
    full: dict[str, Any]

    @classmethod
    def of(cls, config: Any) -> "ModelConfig":
        """Returns the copy of a transformers config that a save needs."""
        written = json.loads(config.to_json_string())
        return cls(_with_rotary_factor(written, 1.0), _with_rotary_factor(_full(config), 1.0))

    @classmethod
    def to_compare(cls, config: Any) -> "ModelConfig":
        """Returns the copy that a load needs, whose config may hold values that JSON cannot."""
        return cls({}, _with_rotary_factor(_full(config), 1.0))

    def differences(self, stored: Config, *, saving: bool = False) -> list[Difference]:
        """Returns the fields in which `stored`, as transformers reads it, describes another
        model.
        """
        if not stored:
            return []
        config = CandidateClasses(Listed({}, stored)).config
        theirs = stored if config is None else _with_rotary_factor(_full(config))
        # Either may be a part of the other, as a text model is of a multimodal one.
        for _, ours in _sub_configs(self.full):
            for path, part in _sub_configs(theirs):
                if ours.get("model_type") == part.get("model_type"):
                    return list(_compare(ours, part, path, saving))
        text = model_config.text_of(theirs)
        path = next(path for path, part in _sub_configs(theirs) if part is text)
        return list(_compare(model_config.text_of(self.full), text, path, saving))


def _full(config: Any) -> dict[str, Any]:
    """Returns every field of a transformers config as plain JSON values."""
    fields = config._encode_special_floats(config.to_dict())
    return dict(json.loads(json.dumps(fields, default=repr)))


def _with_rotary_factor(config: dict[str, Any], factor: float | None = None) -> dict[str, Any]:
    """Adds MiniMax-M2's `partial_rotary_factor` to a config where transformers has not.

    Its published configs give only `rotary_dim`. transformers 5.9 ignores that and rotates the
    whole head, so that a model's own `factor` is 1.0 and is not the one that the file means.
    """
    rope, width = config.get("rope_parameters"), config.get("rotary_dim")
    if config.get("model_type") != "minimax_m2" or not isinstance(rope, dict):
        return config
    if not isinstance(width, int) or not config.get("head_dim"):
        return config
    stated = {"partial_rotary_factor": factor or width / config["head_dim"]}
    return config | {"rope_parameters": stated | rope}


def _is_sub_config(key: str, value: object) -> bool:
    named = isinstance(value, dict) and (key.endswith("_config") or "model_type" in value)
    return named and key != "quantization_config"


def _sub_configs(
    config: Config, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Config]]:
    """Yields the config and each sub-config in it, with the path of keys that leads there."""
    yield path, config
    for key, value in config.items():
        if _is_sub_config(key, value):
            yield from _sub_configs(value, (*path, key))


def _compare(
    ours: Config, theirs: Config, path: tuple[str, ...], saving: bool
) -> Iterator[Difference]:
    """Yields the differences between the model's config, `ours`, and the stored one, `theirs`."""
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    model_types = [str(config.get("model_type")) for config in (ours, theirs)]
    if model_types[0] != model_types[1]:
        if _LLAMA_LIKE.issuperset(model_types):
            ours, theirs = ({"sliding_window": None, **config} for config in (ours, theirs))
        # What a class of the caller's own computes cannot be told from its name.
        elif all(model_type in CONFIG_MAPPING_NAMES for model_type in model_types):
            yield Difference((*path, "model_type"), *model_types)
            return
    if "is_causal" in ours.keys() ^ theirs.keys():
        ours, theirs = ({"is_causal": True, **config} for config in (ours, theirs))
    for key, value in ours.items():
        # The classes for one half of an encoder-decoder model set `is_decoder` themselves.
        if key not in theirs or (key == "is_decoder" and theirs.get("is_encoder_decoder")):
            continue
        recorded = key in _RECORDED or (key in _RECORDED_IF_SET and value is not None)
        if _is_sub_config(key, value) and isinstance(theirs[key], dict):
            yield from _compare(value, theirs[key], (*path, key), saving)
        elif (_matters(key, ours) or (saving and recorded)) and not _same(
            value, theirs[key], by_layer=not saving and key.endswith(("types", "layers"))
        ):
            yield Difference((*path, key), value, theirs[key])


def _matters(key: str, config: Config) -> bool:
    """Returns whether a setting changes what a model with this config computes."""
    if key == _LENGTH:
        # Only these kinds of RoPE work out their frequencies from the length.
        return bool(re.search("dynamic|longrope", str(config.get("rope_parameters"))))
    if key == "router_jitter_noise":
        # Phi-MoE's router uses it as a threshold, also outside training.
        return config.get("model_type") == "phimoe"
    if key == "sliding_window" and config.get("layer_types"):
        return set(map(str, config["layer_types"])) != {"full_attention"}
    return bool(_AFFECTS_LOGITS.search(key)) and not _IGNORED.search(key)


def _same(ours: Any, theirs: Any, *, by_layer: bool = False) -> bool:
    """Returns whether two values mean the same. `by_layer` lets lists differ in length."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        ours, theirs = _ROPE_DEFAULTS | ours, _ROPE_DEFAULTS | theirs
        # "type" is the old spelling of "rope_type", beside which transformers keeps it.
        return all(_same(ours.get(key), theirs.get(key)) for key in {*ours, *theirs} - {"type"})
    if isinstance(ours, list) and isinstance(theirs, list):
        # Layers that only one of the two has are reported as missing or unused tensors.
        return (by_layer or len(ours) == len(theirs)) and all(map(_same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-7)
    return bool(ours == theirs)

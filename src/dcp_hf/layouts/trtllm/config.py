"""This module makes the model's part of `config.json`, and refuses what that cannot describe."""

import math
from collections.abc import Mapping
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.framework import ConversionSource
from dcp_hf.layouts.trtllm.modules import experts_of

# The families that this layout was tested with, each with TensorRT-LLM's model for it.
_TESTED_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "qwen"),
}
_ROPES = ("default", "linear", "dynamic", "llama3")


def check_model(source: ConversionSource) -> None:
    """Raises if an engine that is built from this format would compute another model."""
    family, sizes, config = source.family, source.sizes, source.sizes.config
    if family.name not in _TESTED_FAMILIES:
        raise Error(
            f"The trtllm layout is for {', '.join(_TESTED_FAMILIES)}, but this model is "
            f"{family.name}: give TensorRT-LLM the Hugging Face checkpoint itself."
        )
    # A number of layers that is larger than the number of tensors must not be looped over.
    if not 0 < sizes.layers <= len(source.catalog.names):
        raise Error(
            f"config.json gives {sizes.layers} layers: restore the model's own config.json."
        )
    layers, rope = range(sizes.layers), _rope(config)
    windowed = config.get("sliding_window") and any(family.windowed(sizes, n) for n in layers)
    unsupported = {
        "some of its layers have experts, and some have none": (
            len({family.routed(sizes, layer) for layer in layers}) > 1
        ),
        "it has a sliding_window, which TensorRT-LLM is told only as it runs": (
            windowed and _number("sliding_window", config) < _max_positions(config)
        ),
        f"its RoPE scaling is {_rope_type(rope)}": _rope_type(rope) not in _ROPES,
        "its RoPE is partial": {**config, **rope}.get("partial_rotary_factor") not in (None, 1),
        f"its activation is {config['hidden_act']}": config["hidden_act"] != "silu",
        "its attention output has a bias": _TESTED_FAMILIES[family.name] == "qwen"
        and "o" in family.biased(sizes),
    }
    if reasons := [reason for reason, applies in unsupported.items() if applies]:
        heading = (
            "An engine built from this format would not compute this model. Give TensorRT-LLM the "
            "Hugging Face checkpoint itself, since:"
        )
        raise Error(listing(heading, reasons))


def model_config(source: ConversionSource, widths: Mapping[str, int]) -> dict[str, Any]:
    """Returns the fields that describe the model. `widths` are those of `TensorParallelSplit`."""
    family, sizes, config = source.family, source.sizes, source.sizes.config
    rope, biased, experts = _rope(config), family.biased(sizes), len(experts_of(source))
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    described = {
        "architecture": f"{family.stem}ForCausalLM",
        "logits_dtype": "float32",
        "vocab_size": sizes.vocab,
        "hidden_size": sizes.hidden,
        "intermediate_size": widths["expert_" if experts else ""],
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_size": sizes.head_dim,
        "hidden_act": "swiglu" if experts else "silu",
        "norm_epsilon": _number("rms_norm_eps", config),
        "max_position_embeddings": _max_positions(config),
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": _number("rope_theta", {**config, **rope}),
        "rotary_scaling": None
        if _rope_type(rope) == "default"
        else scaling | {"type": _rope_type(rope)},
        "attn_bias": "q" in biased,
        "mlp_bias": "up" in biased,
        "tie_word_embeddings": source.architecture.tied,
        "moe": {
            "num_experts": experts,
            "top_k": sizes.chosen if experts else 0,
            "normalization_mode": int(bool(config.get("norm_topk_prob"))),
        },
    }
    if _TESTED_FAMILIES[family.name] != "qwen":
        return described
    return described | {
        "qwen_type": family.name,
        "seq_length": _max_positions(config),
        "use_logn_attn": False,
        "moe_intermediate_size": widths.get("expert_", 0),
        "moe_shared_expert_intermediate_size": widths.get("shared_", 0),
    }


def _rope(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the RoPE settings, under either of the keys that transformers has used."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise Error(f"config.json's RoPE settings are {rope!r}, not an object: correct the file.")
    if any(isinstance(value, dict) for value in rope.values()):
        return {"rope_type": "set for each kind of layer"}
    return rope


def _rope_type(rope: Mapping[str, Any]) -> object:
    return rope.get("rope_type") or rope.get("type") or "default"


def _max_positions(config: Mapping[str, Any]) -> float:
    return _number("max_position_embeddings", config)


def _number(key: str, settings: Mapping[str, Any]) -> float:
    """Returns a setting, and raises unless it is a positive number."""
    value = settings.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise Error(
            f"config.json sets {key} to {value!r}, but it must be a positive number: correct the "
            "file."
        )
    return value

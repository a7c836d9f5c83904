"""This module makes the model's part of `config.json`, and refuses what that cannot describe."""

import math
from collections.abc import Mapping
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.framework import ConversionSource
from dcp_hf.layouts.trtllm.modules import experts_of
from dcp_hf.layouts.trtllm.options import TrtllmOptions

# The families that this layout was tested with, each with TensorRT-LLM's model for it.
_TESTED_FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), "qwen"),
    **dict.fromkeys(("gemma2", "gemma3_text", "gemma3"), "gemma"),
}
# These are transformers' names for the GELU that TensorRT-LLM has, which is approximate.
_GELUS = ("gelu_pytorch_tanh", "gelu_new")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_ROPES = ("default", "linear", "dynamic", "llama3")


def is_gemma(source: ConversionSource) -> bool:
    """Returns whether TensorRT-LLM builds this model with its class for Gemma."""
    return _TESTED_FAMILIES.get(source.family.name) == "gemma"


def check_model(source: ConversionSource, options: TrtllmOptions) -> None:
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
    windows, gemma = _windows(source), is_gemma(source)
    activation = config["hidden_activation" if gemma else "hidden_act"]
    unsupported = {
        "some of its layers have experts, and some have none": (
            len({family.routed(sizes, layer) for layer in layers}) > 1
        ),
        "it has a sliding_window, which TensorRT-LLM is told only as it runs": (
            windows and not gemma
        ),
        f"its RoPE scaling is {_rope_type(rope)}": _rope_type(rope) not in _ROPES,
        "its RoPE is partial": {**config, **rope}.get("partial_rotary_factor") not in (None, 1),
        f"its activation is {activation}": activation not in (_GELUS if gemma else ("silu",)),
        "its attention is bidirectional": gemma and config.get("use_bidirectional_attention"),
        "its attention output has a bias": _TESTED_FAMILIES[family.name] == "qwen"
        and "o" in family.biased(sizes),
    }
    if _has_local_rope(source):
        period, local = _period(source), _local_rope(config)
        slides = [family.windowed(sizes, layer) for layer in layers]
        unsupported |= {
            "its layers with full attention are not evenly spaced": (
                slides != [(layer + 1) % period > 0 for layer in layers]
            ),
            "its RoPE scaling is not that of its sliding-window layers, and the engine has one": (
                any(slides) and _scaling(local) != _scaling(rope)
            ),
        }
    if reasons := [reason for reason, applies in unsupported.items() if applies]:
        heading = (
            "An engine built from this format would not compute this model. Give TensorRT-LLM the "
            "Hugging Face checkpoint itself, since:"
        )
        raise Error(listing(heading, reasons))
    # Every stage counts its layers from 0, and all of them read the same list of windows.
    for stage in options.stages(sizes.layers):
        if windows and windows[stage.start : stage.stop] != windows[: len(stage)]:
            raise Error(
                f"At pp={options.pp} a stage starts at layer {stage.start}, within the pattern of "
                "sliding-window layers: choose another pp."
            )


def model_config(source: ConversionSource, widths: Mapping[str, int]) -> dict[str, Any]:
    """Returns the fields that describe the model. `widths` are those of `TensorParallelSplit`."""
    family, sizes, config = source.family, source.sizes, source.sizes.config
    rope, biased, experts = _rope(config), family.biased(sizes), len(experts_of(source))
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
        "rotary_scaling": _scaling(rope),
        "attn_bias": "q" in biased,
        "mlp_bias": "up" in biased,
        "tie_word_embeddings": source.architecture.tied,
        "moe": {
            "num_experts": experts,
            "top_k": sizes.chosen if experts else 0,
            "normalization_mode": int(bool(config.get("norm_topk_prob"))),
        },
    }
    if is_gemma(source):
        return described | _gemma_config(source)
    if _TESTED_FAMILIES[family.name] != "qwen":
        return described
    return described | {
        "qwen_type": family.name,
        "seq_length": _max_positions(config),
        "use_logn_attn": False,
        "moe_intermediate_size": widths.get("expert_", 0),
        "moe_shared_expert_intermediate_size": widths.get("shared_", 0),
    }


def _gemma_config(source: ConversionSource) -> dict[str, Any]:
    """Returns the fields that only Gemma 2 or Gemma 3 has."""
    config = source.sizes.config
    caps = ["final_logit_softcapping", *["attn_logit_softcapping"] * (not _has_local_rope(source))]
    described: dict[str, Any] = {
        "hidden_act": "gelu",
        "query_pre_attn_scalar": _number("query_pre_attn_scalar", config),
        **{key: None if config[key] is None else _number(key, config) for key in caps},
    }
    if windows := _windows(source):
        # An engine has no windows of its own. The runtime takes these unless it is given others.
        described["runtime_defaults"] = {"max_attention_window": windows}
    if not _has_local_rope(source):
        return described
    return described | {
        "architecture": "Gemma3ForCausalLM",
        "rope_local_base_freq": _number("rope_theta", _local_rope(config)),
        "sliding_window": _number("sliding_window", config),
        # Releases differ in which of these they read.
        **dict.fromkeys(("sliding_window_pattern", "_sliding_window_pattern"), _period(source)),
    }


def _windows(source: ConversionSource) -> list[float]:
    """Returns how far back each layer attends, or no list if no window is ever in effect."""
    sizes, config = source.sizes, source.sizes.config
    slides = [source.family.windowed(sizes, layer) for layer in range(sizes.layers)]
    if not (config.get("sliding_window") and any(slides)):
        return []
    window, longest = _number("sliding_window", config), _max_positions(config)
    return [window if each else longest for each in slides] if window < longest else []


def _has_local_rope(source: ConversionSource) -> bool:
    """Returns whether the sliding-window layers have a RoPE of their own, as in Gemma 3."""
    return "rope_local_base_freq" in source.family.defaults


def _period(source: ConversionSource) -> int:
    """Returns the number of layers up to and including the first one with full attention."""
    sizes = source.sizes
    full = (layer for layer in range(sizes.layers) if not source.family.windowed(sizes, layer))
    return 1 + next(full, sizes.layers)


def _local_rope(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the RoPE settings of Gemma 3's sliding-window layers."""
    return {"rope_theta": config["rope_local_base_freq"], **_rope(config, _SLIDING)}


def _scaling(rope: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns RoPE's scaling as TensorRT-LLM's `rotary_scaling`."""
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return None if _rope_type(rope) == "default" else scaling | {"type": _rope_type(rope)}


def _rope(config: Mapping[str, Any], kind: str = _FULL) -> Mapping[str, Any]:
    """Returns the RoPE settings of a kind of layer, under either of transformers' keys."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if isinstance(rope, dict) and "rope_local_base_freq" in config:
        rope = (rope if _FULL in rope else {_FULL: rope}).get(kind) or {}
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

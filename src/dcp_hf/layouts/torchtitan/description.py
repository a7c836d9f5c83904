"""This module describes a torchtitan model as a `config.json`.

It reads the model's tree of `Config` objects, which has every layer on every pipeline stage.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.families import registry

Fields = dict[str, Any]

# For each of torchtitan's classes, the model types without experts and with them.
_MODEL_TYPES = {
    "Llama3Model": ("llama", None),
    "Qwen3Model": ("qwen3", "qwen3_moe"),
    "DeepSeekV3Model": ("deepseek_v3", "deepseek_v3"),
    "KimiK25Model": ("deepseek_v3", "deepseek_v3"),
    "GptOssModel": (None, "gpt_oss"),
    "Qwen35Model": ("qwen3_5_text", "qwen3_5_moe_text"),
}
_ACTIVATIONS = {"SwiGLU": "silu", "ClampedSwiGLU": "quick_gelu"}
# The fields of a config.json that a torchtitan model has under the same name.
_LATENT = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_TOWER = ("num_heads", "patch_size", "temporal_patch_size", "in_channels", "spatial_merge_size")
# A router computes with these values in a family that has no such field.
ROUTING = {
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
}
_REMEDY = "Use torchtitan's own CheckpointManager for this model."


class Description(NamedTuple):
    """A `Description` is what a torchtitan model computes."""

    # These are in the terms of config.json, even where the model type would not read them.
    text: Fields
    vision: Fields | None
    # The number of tokens that each layer attends to, or None for all of them.
    windows: list[int | None]
    # Whether RoPE rotates adjacent rows of a head, and not its two halves.
    adjacent_pairs: bool
    context_length: int

    def config(self) -> Fields:
        """Returns the model's config.json."""
        family = registry.family(self.text["model_type"])
        unread = {*family.constants, *(ROUTING.keys() - family.defaults.keys())}
        text = {name: value for name, value in self.text.items() if name not in unread}
        if self.vision is None:
            return {"architectures": [family.generator or f"{family.stem}ForCausalLM"], **text}
        whole = registry.family(family.name.removesuffix("_text"))
        return {
            "architectures": [whole.generator],
            "model_type": whole.name,
            "tie_word_embeddings": text["tie_word_embeddings"],
            "text_config": text,
            "vision_config": self.vision,
        }


def describe(model: Any) -> Description:
    """Returns the description of a model, given its `Config`. Raises if it has no family."""
    model_type = _model_type(model)
    layers = [*model.layers, *(getattr(model, "mtp_layers", None) or ())]
    rotating = [each.attention for each in layers if getattr(each.attention, "rope", None)]
    parts = [
        *(_attention(each.attention, model.dim) for each in layers),
        *(_feed_forward(each.feed_forward) for each in layers),
        *({"rms_norm_eps": n.eps} for each in layers for n in (each.attention_norm, each.ffn_norm)),
    ]
    text = {
        "vocab_size": model.vocab_size,
        "hidden_size": model.dim,
        "num_hidden_layers": len(model.layers),
        "tie_word_embeddings": model.enable_weight_tying,
        **_agreed([*parts, {"rms_norm_eps": model.norm.eps}]),
    }
    windows = [_window(each.attention) for each in model.layers]
    text = _in_familys_terms(model_type, text, model, windows)
    rope = text["rope_parameters"]
    scaled = rope.get("original_max_position_embeddings", 0) * rope.get("factor", 1)
    text["max_position_embeddings"] = max(model.max_context_length, int(scaled))
    pairs = _agreed({"pairing in RoPE": "ComplexRoPE" in _classes(a.rope)} for a in rotating)
    vision = _vision(tower) if (tower := getattr(model, "vision_encoder", None)) else None
    return Description(text, vision, windows, all(pairs.values()), model.max_context_length)


def _classes(config: Any) -> list[str]:
    """Returns the names of the class that a `Config` builds, and of its bases."""
    return [each.__qualname__.partition(".")[0] for each in type(config).__mro__]


def _model_type(model: Any) -> str:
    known = next((name for name in _classes(model) if name in _MODEL_TYPES), None)
    name = known and _MODEL_TYPES[known][model.first_moe is not None]
    if not name or (getattr(model, "vision_encoder", None) and known != "Qwen35Model"):
        raise Error(f"dcp-hf has no Hugging Face form for this {_classes(model)[0]}. {_REMEDY}")
    return name


def _agreed(parts: Iterable[Fields]) -> Fields:
    """Joins the fields of all layers, and raises if two give different values for one."""
    fields: Fields = {}
    for name, value in (item for part in parts for item in part.items()):
        if fields.setdefault(name, value) != value:
            raise Error(
                f"The model's layers differ in their {name} ({fields[name]} and {value}), and a "
                f"config.json has only one. {_REMEDY}"
            )
    return fields


def _attention(attention: Any, hidden: int) -> Fields:
    heads = attention.n_heads
    if hasattr(attention, "in_proj_q"):
        return {
            "linear_num_key_heads": attention.in_proj_q.out_features // attention.key_head_dim,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": attention.key_head_dim,
            "linear_value_head_dim": attention.value_head_dim,
            "linear_conv_kernel_dim": attention.conv_kernel_size,
            "rms_norm_eps": attention.norm.eps,
        }
    if not (getattr(attention, "rope", None) and hasattr(attention, "wo")):
        raise Error(f"dcp-hf has no Hugging Face form for this {_classes(attention)[0]}. {_REMEDY}")
    rope = _rope(attention.rope)
    fields = {
        "num_attention_heads": heads,
        "num_key_value_heads": getattr(attention, "n_kv_heads", None) or heads,
        "attention_bias": attention.wo.bias,
        "rope_parameters": rope,
    }
    is_yarn = rope["rope_type"] == "yarn"
    if hasattr(attention, "kv_lora_rank"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim") * is_yarn, float(attention.mscale))
        fields["q_lora_rank"] = attention.q_lora_rank or None
        return fields | {name: getattr(attention, name) for name in _LATENT}
    fields["head_dim"] = attention.head_dim or hidden // heads
    if is_yarn and not hasattr(attention, "softmax_scale"):
        # Only attention with a scale of its own applies YaRN's factor on queries and keys.
        rope["attention_factor"] = 1.0
    if attention.rope.dim != fields["head_dim"] or hasattr(attention, "rotary_dim"):
        rope["partial_rotary_factor"] = attention.rope.dim / fields["head_dim"]
    norm = getattr(attention, "qk_norm", None) or getattr(attention, "q_norm", None)
    return fields | ({"rms_norm_eps": norm.eps} if norm else {})


def _rope(rope: Any) -> Fields:
    fields: Fields = {"rope_type": "default", "rope_theta": float(rope.theta)}
    if sections := getattr(rope, "mrope_section", None):
        fields |= {"mrope_section": list(sections), "mrope_interleaved": True}
    if rope.scaling == "llama":
        return fields | {
            "rope_type": "llama3",
            "factor": float(rope.scaling_factor),
            "low_freq_factor": float(rope.low_freq_factor),
            "high_freq_factor": float(rope.high_freq_factor),
            "original_max_position_embeddings": rope.original_max_position_embeddings,
        }
    if rope.scaling == "yarn" and rope.rope_factor > 1:
        return fields | {
            "rope_type": "yarn",
            "factor": float(rope.rope_factor),
            "beta_fast": float(rope.beta_fast),
            "beta_slow": float(rope.beta_slow),
            "original_max_position_embeddings": rope.original_seq_len,
            **({} if rope.truncate else {"truncate": False}),
        }
    return fields


def _window(attention: Any) -> int | None:
    kernel = getattr(attention.inner_attention, "inner_attention", attention.inner_attention)
    size = getattr(kernel, "window_size", None)
    if isinstance(size, tuple | list):
        return size[0] + 1 if size[0] >= 0 else None
    return size


def _activation(function: Any) -> Fields:
    name = _classes(function)[0]
    known = next(filter(None, map(_ACTIVATIONS.get, _classes(function))), name)
    clamps = ("swiglu_alpha", "swiglu_limit") * (known == "quick_gelu")
    return {"hidden_act": known} | {each: getattr(function, each) for each in clamps}


def _feed_forward(mlp: Any) -> Fields:
    if not hasattr(mlp, "router"):
        return {"intermediate_size": mlp.w2.in_features, **_activation(mlp.activation_fn)}
    router, experts = mlp.router, mlp.routed_experts
    if experts.output_postprocess:
        raise Error(f"No config.json describes experts with an output_postprocess. {_REMEDY}")
    groups, kept = (getattr(router, f"num_{each}_groups", None) for each in ("expert", "limited"))
    is_limited = groups and kept and kept < groups
    return {
        "num_experts": mlp.num_experts,
        "num_experts_per_tok": router.top_k,
        "moe_intermediate_size": experts.w2.in_features,
        "shared_width": mlp.shared_experts.w2.in_features if mlp.shared_experts else 0,
        "router_bias": mlp.load_balance_coeff is not None,
        "scoring_func": _classes(router.score_func)[0].lower(),
        "norm_topk_prob": router.route_norm,
        "routed_scaling_factor": float(router.route_scale),
        "n_group": groups if is_limited else 1,
        "topk_group": kept if is_limited else 1,
        **_activation(experts.activation_fn),
    }


def _in_familys_terms(
    model_type: str, fields: Fields, model: Any, windows: Sequence[int | None]
) -> Fields:
    """Renames the fields that the family calls otherwise, and says which layers are which."""
    text = {"model_type": model_type, **fields}
    shared, has_bias = text.pop("shared_width", 0), text.pop("router_bias", None)
    dense = [at for at, each in enumerate(model.layers) if not hasattr(each.feed_forward, "router")]
    if has_bias is not None and has_bias != (model_type == "deepseek_v3"):
        raise Error(
            f"The routers of a {model_type} model have {'no' if has_bias else 'a'} bias, and this "
            f"model's {'do' if has_bias else 'do not'}, so transformers would choose other "
            f"experts. Set load_balance_coeff to {'None' if has_bias else 'a number'}."
        )
    if model_type == "deepseek_v3":
        text["first_k_dense_replace"] = len(dense)
        text["num_nextn_predict_layers"] = len(model.mtp_layers or ())
        if "num_experts" in text:
            text["n_routed_experts"] = text.pop("num_experts")
            text["n_shared_experts"] = shared // text["moe_intermediate_size"]
    elif model_type == "gpt_oss":
        text["num_local_experts"] = text.pop("num_experts")
        text["intermediate_size"] = text.pop("moe_intermediate_size")
        text["sliding_window"] = max(filter(None, windows), default=model.max_context_length)
        text["layer_types"] = ["sliding_attention" if w else "full_attention" for w in windows]
    elif model_type == "qwen3_moe":
        text["mlp_only_layers"] = dense
    elif model_type.startswith("qwen3_5"):
        linear = (hasattr(each.attention, "in_proj_q") for each in model.layers)
        text["layer_types"] = ["linear_attention" if each else "full_attention" for each in linear]
        text |= {"shared_expert_intermediate_size": shared} if shared else {}
    return text


def _vision(tower: Any) -> Fields:
    return {
        "depth": tower.num_layers,
        "hidden_size": tower.dim,
        "intermediate_size": tower.block.mlp.fc1.out_features,
        "out_hidden_size": tower.merger.fc2.out_features,
        "num_position_embeddings": tower.num_position_embeddings,
        **{name: getattr(tower, name) for name in _TOWER},
    }

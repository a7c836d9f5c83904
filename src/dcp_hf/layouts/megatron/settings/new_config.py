"""This module writes the `config.json` of a Megatron model that came from no checkpoint.

It spells the model's sizes in the fields of each family in turn, and translates them back. The
first family that gives the model's own weights, and can say what the model computes, is taken.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.megatron.settings.comparison import describe_model, inexpressible
from dcp_hf.layouts.megatron.settings.components import Fields
from dcp_hf.layouts.megatron.settings.live import ComputeSettings
from dcp_hf.layouts.megatron.settings.translation import translate

Values = Mapping[str, Any]

_LATENT = ("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")
_DELTA_NET = (
    *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads"),
)
_SWITCHES = (
    *("gated_linear_unit", "add_bias_linear", "qk_layernorm", "attention_output_gate"),
    "rotary_interleaved",
)
_EXPERTS = (
    *("num_moe_experts", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"),
    "moe_router_enable_expert_bias",
)
# These fields of `TransformerConfig` decide which weights a model has, and their shapes.
_STRUCTURE = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "normalization", "num_attention_heads"),
    *("num_query_groups", "kv_channels", "add_qkv_bias", "softmax_type", "attention_dropout"),
    *("experimental_attention_variant", "linear_attention_freq", "moe_layer_freq"),
    *("moe_router_topk", "moe_shared_expert_gate", *_SWITCHES, *_EXPERTS, *_DELTA_NET),
)
_NO_FAMILY = (
    "The Megatron model has no source and no config, and no family's config.json can describe it. "
    "The closest is {}, which differs in these:"
)
_REMEDY = (
    "Change those settings; or declare a family for the model, and give its config.json as "
    "config=; or save with Megatron's own format."
)


def read_structure(config: Any, model: Any) -> tuple[tuple[str, Any], ...]:
    """Returns the settings that shape a `GPTModel`'s weights, in a form that can be hashed."""
    names = (*_STRUCTURE, *(_LATENT if config.multi_latent_attention else ()))
    values = {name: getattr(config, name, None) for name in names}
    for name in ("vocab_size", "share_embeddings_and_output_weights", "max_sequence_length"):
        values[name] = getattr(model, name, None)
    return ComputeSettings.of(values).values if values["vocab_size"] else ()


def new_config(structure: Values, stages: Sequence[ComputeSettings]) -> dict[str, Any]:
    """Returns the config of a model with this `structure`, or raises if no family expresses it."""
    wanted, misfits = _weights(structure), list[tuple[int, str, list[str]]]()
    for model_type, fields in _families(structure):
        config = {"model_type": model_type, **_common_fields(structure), **fields}
        translation = translate(config)
        found = _weights(translation.values)
        differences = [
            f"{name} is {value}, and not {found.get(name)}"
            for name, value in wanted.items()
            if value != found.get(name)
        ]
        if differences:
            misfits.append((1, model_type, differences))
        elif differences := inexpressible(config, stages):
            misfits.append((0, model_type, differences))
        else:
            return describe_model(config, stages, {})
    _, closest, differences = min(misfits, key=lambda misfit: (misfit[0], len(misfit[2])))
    raise Error(f"{listing(_NO_FAMILY.format(closest), differences)}\n{_REMEDY}")


def _weights(values: Values) -> Fields:
    """Returns a form of the settings that is equal for two models if their weights are alike."""
    routed, variant = _routed(values), values.get("experimental_attention_variant")
    form = {name: bool(values.get(name)) for name in _SWITCHES} | {
        "normalization": values["normalization"],
        "add_qkv_bias": bool(values["add_qkv_bias"] or values["add_bias_linear"]),
        "softmax_type=learnable": values.get("softmax_type") == "learnable",
        "multi_latent_attention": "kv_lora_rank" in values,
        "experimental_attention_variant": "gated_delta_net" if variant == "gdn" else variant,
        "linear_attention_freq": _linear(values),
        "moe_layer_freq": routed,
    }
    if any(routed):
        form |= {name: values.get(name) or None for name in _EXPERTS}
        gated = values.get("moe_shared_expert_gate") and form["moe_shared_expert_intermediate_size"]
        form["moe_shared_expert_gate"] = bool(gated)
    return form


def _routed(values: Values) -> list[int]:
    """Returns 1 for each layer that has experts, and 0 for each other."""
    pattern, layers = values.get("moe_layer_freq"), range(values["num_layers"])
    if not values.get("num_moe_experts"):
        return [0 for _ in layers]
    return [int(n % pattern == 0) for n in layers] if type(pattern) is int else list(pattern or ())


def _linear(values: Values) -> list[int]:
    """Returns 1 for each layer that has Gated DeltaNet, and 0 for each other."""
    pattern, layers = values.get("linear_attention_freq"), range(values["num_layers"])
    if values.get("experimental_attention_variant") not in ("gated_delta_net", "gdn"):
        return [0 for _ in layers]
    if type(pattern) is int:
        return [int((layer + 1) % pattern > 0) for layer in layers]
    return list(pattern or [1 for _ in layers])


def _common_fields(values: Values) -> Fields:
    """Returns the fields that all families have. `describe_model` corrects the last three."""
    return {
        # Padding rows take part in the softmax, so they belong to the model that was trained.
        "vocab_size": values["vocab_size"],
        "hidden_size": values["hidden_size"],
        "intermediate_size": values["ffn_hidden_size"],
        "num_hidden_layers": values["num_layers"],
        "num_attention_heads": values["num_attention_heads"],
        "max_position_embeddings": values["max_sequence_length"],
        "attention_dropout": values["attention_dropout"],
        "tie_word_embeddings": values["share_embeddings_and_output_weights"],
        # The defaults of transformers are those of another model's tokenizer.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }


def _families(values: Values) -> Iterator[tuple[str, Fields]]:
    """Yields model types with their own fields for the model, the most widely supported first."""
    routed, biased = _routed(values), bool(values["add_bias_linear"])
    heads = {"num_key_value_heads": values["num_query_groups"], "head_dim": values["kv_channels"]}
    width = values["moe_ffn_hidden_size"] or values["ffn_hidden_size"]
    shared = values["moe_shared_expert_intermediate_size"] or 0
    experts = values["num_moe_experts"] or 1
    chosen = {"num_experts_per_tok": values["moe_router_topk"] if any(routed) else 1}
    deepseek = chosen | {
        "n_routed_experts": experts,
        "moe_intermediate_size": width,
        "n_shared_experts": shared // width,
        "first_k_dense_replace": [*routed, 1].index(1),
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
    }
    if "kv_lora_rank" in values:
        deepseek |= {name: values[name] for name in ("q_lora_rank", "kv_lora_rank", "v_head_dim")}
        deepseek |= {
            "num_key_value_heads": values["num_attention_heads"],
            "qk_nope_head_dim": values["qk_head_dim"],
            "qk_rope_head_dim": values["qk_pos_emb_head_dim"],
        }
        yield from (("deepseek_v3", deepseek), ("deepseek_v2", deepseek))
        return

    no_window, whole_heads = {"sliding_window": None}, {"partial_rotary_factor": 1.0}
    if not any(routed):
        yield "llama", heads | {"attention_bias": biased, "mlp_bias": biased}
        yield "mistral", heads | no_window
        yield from (("qwen2", heads), ("qwen3", heads), ("phi3", heads | whole_heads))
        yield "ernie4_5", heads | {"use_bias": biased}
        return

    everywhere = heads | chosen | {"num_local_experts": experts, "intermediate_size": width}
    qwen = heads | chosen | {"num_experts": experts, "moe_intermediate_size": width}
    qwen["mlp_only_layers"] = [layer for layer, sparse in enumerate(routed) if not sparse]
    gated = qwen | {"shared_expert_intermediate_size": shared or width}
    has_qkv_bias, normed = bool(values["add_qkv_bias"]), bool(values["qk_layernorm"])
    yield from (("mixtral", everywhere), ("qwen3_moe", qwen))
    yield "qwen2_moe", gated | {"qkv_bias": has_qkv_bias}
    glm = {"attention_bias": has_qkv_bias, "use_qk_norm": normed}
    yield "glm4_moe", heads | deepseek | whole_heads | glm
    yield "gpt_oss", everywhere | {"rope_scaling": {"rope_type": "default"}}
    if any(linear := _linear(values)):
        kinds = ["linear_attention" if each else "full_attention" for each in linear]
        delta_net = {name: values[name] for name in _DELTA_NET} | {"layer_types": kinds}
        yield "qwen3_next", gated | whole_heads | delta_net

"""This module describes what each component of a model computes, and how `config.json` can say so.

Different settings can compute the same, such as None and the default that it stands for. So the
settings from a config and those from a live model are both put into a canonical form, and these
forms are compared. Each component has two functions: `_<component>` returns that form, and
`_<component>_fields` proposes fields of `config.json` that may describe a given form.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from dcp_hf.layouts.megatron.settings import activations, added_fields, mamba
from dcp_hf.layouts.megatron.settings.mechanisms import MECHANISMS
from dcp_hf.layouts.megatron.settings.rope import Rope, yarn_scale
from dcp_hf.layouts.megatron.settings.translation import LATENT_EPSILON, Translation

Values = Mapping[str, Any]
Fields = dict[str, Any]


class Component(NamedTuple):
    """A `Component` is a part of a model, such as RoPE, whose settings are compared together."""

    # Returns the canonical form of the component's settings, given all of megatron-core's.
    canonical: Callable[[Values], Fields]
    # Yields fields of config.json that may describe a form, the smallest change first. Each is
    # tried by translating it, so a field that the family does not read is never written.
    proposals: Callable[[Values, Translation], Iterator[Fields]] = lambda form, translation: iter(
        ()
    )


def _norm(values: Values) -> Fields:
    return {"layernorm_epsilon": values["layernorm_epsilon"]}


def _norm_fields(form: Values, translation: Translation) -> Iterator[Fields]:
    epsilon = form["layernorm_epsilon"]
    fixed = translation.fixes_latent_epsilon
    if isinstance(epsilon, float) and not (fixed and epsilon > LATENT_EPSILON):
        yield {"rms_norm_eps": epsilon}


def _mlp(values: Values) -> Fields:
    return {
        "activation_func": activations.canonical_name(values["activation_func"]),
        "glu_linear_offset": values.get("glu_linear_offset") or 0.0,
        "activation_func_clamp_value": values.get("activation_func_clamp_value"),
        "activation_func_tanh_clamp_scale": values.get("activation_func_tanh_clamp_scale"),
    }


def _mlp_fields(form: Values, translation: Translation) -> Iterator[Fields]:
    if form["activation_func"] != activations.UNKNOWN:
        yield {"hidden_act": form["activation_func"]}
        yield {"swiglu_limit": form["activation_func_clamp_value"]}


def _router(values: Values) -> Fields:
    if not values.get("num_moe_experts"):
        return {}
    chosen, scores = values["moe_router_topk"], values["moe_router_score_function"]
    groups, kept = values.get("moe_router_num_groups"), values.get("moe_router_group_topk")
    factor = values.get("moe_router_topk_scaling_factor") or 1.0
    # The softmax over all experts is normalized whether it comes before the choice or after it.
    pre_softmax = scores == "softmax" and chosen < values["num_moe_experts"]
    pre_softmax &= bool(values.get("moe_router_pre_softmax"))
    if values.get("moe_router_load_balancing_type") == "sinkhorn":
        scores, factor, kept = "sigmoid" if chosen == 1 else "softmax", 1.0, None
        pre_softmax = 1 < chosen < values["num_moe_experts"]
    limited = groups and kept and kept < groups
    return {
        "moe_router_topk": chosen,
        "moe_router_score_function": scores,
        "moe_router_pre_softmax": pre_softmax,
        "moe_router_topk_scaling_factor": factor,
        "moe_router_num_groups": groups if limited else None,
        "moe_router_group_topk": kept if limited else None,
        "moe_apply_probs_on_input": bool(values.get("moe_apply_probs_on_input")),
        "moe_shortcut_connection": bool(values.get("moe_shortcut_connection")),
    }


def _router_fields(form: Values, translation: Translation) -> Iterator[Fields]:
    chosen, groups = form["moe_router_topk"], form["moe_router_num_groups"]
    sigmoid = form["moe_router_score_function"] == "sigmoid"
    fields = {
        "num_experts_per_tok": chosen,
        "norm_topk_prob": chosen > 1 if sigmoid else not form["moe_router_pre_softmax"],
        "routed_scaling_factor": float(form["moe_router_topk_scaling_factor"]),
        "n_group": groups or 1,
        "topk_group": form["moe_router_group_topk"] or 1,
        "topk_method": "group_limited_greedy" if groups else "greedy",
    }
    read = {"num_experts_per_tok", *translation.family.defaults, *translation.config}
    read -= translation.family.constants.keys()
    fields = {k: v for k, v in fields.items() if k in read and translation.config.get(k) != v}
    yield from ({name: value} for name, value in fields.items())
    yield fields


def _rope(values: Values) -> Fields:
    if "csa_compress_ratios" in values:
        return {}  # Compressed attention has RoPEs of its own.
    form: Fields = {"rope": Rope.of(values), "mrope_section": values.get("mrope_section")}
    if "qk_pos_emb_head_dim" in values:
        # YaRN sets the softmax scale of latent attention.
        factor, slope = values.get("rotary_scaling_factor"), values.get("mscale_all_dim")
        width = values["qk_head_dim"] + values["qk_pos_emb_head_dim"]
        usual = yarn_scale(factor or 1, slope or 0) ** 2 * width**-0.5
        form["softmax_scale"] = values.get("softmax_scale") or usual
    return form


def _rope_fields(form: Values, translation: Translation) -> Iterator[Fields]:
    rope, stated = form["rope"], _rope(translation.values)
    if rope.table is not None or not rope.width:
        return
    fields: Fields = {}
    if rope.base != stated["rope"].base:
        fields["rope_theta"] = float(rope.base)
        if bases := translation.sizes.listed("layer_rope_theta"):
            fields["layer_rope_theta"] = [each and float(rope.base) for each in bases]
    if rope.width != stated["rope"].width:
        if stated["mrope_section"] and form["mrope_section"] in (
            None,
            tuple(stated["mrope_section"]),
        ):
            return  # The sections must add up to the rotated dimensions.
        fields["partial_rotary_factor"] = rope.width / translation.sizes.head_dim
    yield fields
    sections = list(form["mrope_section"] or ())
    axes = {"mrope_section": sections} if sections not in ([], stated["mrope_section"]) else {}
    scaling = {"rope_type": "default", **rope.scaling, **axes}
    if scaling["rope_type"] == "yarn" and not (
        translation.latent or translation.config.get("head_dim")
    ):
        # transformers' YaRN fails where a class leaves this None, as Mixtral's does.
        fields = fields | {"head_dim": translation.sizes.head_dim}
    yield fields | {"rope_scaling": scaling if rope.scaling or axes else None}


def _by_layer(values: Values, field: str, test: Callable[[int], Any]) -> tuple[Any, ...]:
    """Applies `test` to each layer. A `HybridModel` has two numbers for each of them."""
    step = 2 if field in values.get("hybrid", ()) else 1
    return tuple(test(step * layer) for layer in range(values["num_layers"]))


def _listed(pattern: Any, layer: int) -> bool:
    return bool(pattern[layer]) if layer < len(pattern) else False


def _window(values: Values) -> Fields:
    size, pattern = values.get("window_size"), values.get("window_attn_skip_freq")
    behind = (size[0] if isinstance(size, tuple | list) else size) if size else -1
    # A window that no sequence can fill hides nothing.
    span = behind + 1 if 0 <= behind < values["max_sequence_length"] - 1 else None

    def span_in(layer: int) -> int | None:
        if isinstance(pattern, tuple | list):
            return span if _listed(pattern, layer) else None
        return None if pattern and (layer + 1) % pattern == 0 else span

    return {"window_size": _by_layer(values, "window_size", span_in)}


def _window_fields(form: Values, translation: Translation) -> Iterator[Fields]:
    spans, config = form["window_size"], translation.config
    kinds = {"layer_types": ["sliding_attention" if s else "full_attention" for s in spans]}
    switched = "use_sliding_window" in translation.family.defaults
    if span := max(filter(None, spans), default=None):
        fields: Fields = {"sliding_window": span}
        fields |= {"use_sliding_window": True} if switched else {}
        yield from (fields, fields | kinds)
        return
    if long_only := [
        key for key in ("attention_chunk_size", "attn_temperature_tuning") if config.get(key)
    ]:
        yield {key: None if key.endswith("size") else False for key in long_only}
    if switched:
        yield {"use_sliding_window": False}
    # Classes that mix two kinds of layers make a window's mask even if no layer uses it.
    if "layer_types" in config or not all(translation.by_layer(translation.family.windowed)):
        yield kinds
    yield {"sliding_window": None}


def _softmax(values: Values) -> Fields:
    form = {
        # A learnable offset is a weight, and is checked as one.
        "softmax_type": "off-by-one" if values.get("softmax_type") == "off-by-one" else "vanilla",
        "attn_logit_softcapping": values.get("attn_logit_softcapping"),
    }
    if "qk_pos_emb_head_dim" not in values:
        form["softmax_scale"] = values.get("softmax_scale") or values["kv_channels"] ** -0.5
    if values.get("experimental_attention_variant") == "dsa":
        length = values["max_sequence_length"]
        form["dsa_indexer_topk"] = min(values.get("dsa_indexer_topk") or length, length)
    return form


def _softmax_fields(form: Values, translation: Translation) -> Iterator[Fields]:
    if isinstance(scale := form.get("softmax_scale"), float):
        scalar = float(f"{scale**-2:.9g}")
        if scalar.is_integer():  # transformers accepts only integers.
            yield {"query_pre_attn_scalar": int(scalar)}
        yield {"qk_scale_factor": float(f"{scale * translation.sizes.head_dim**0.5:.9g}")}
    if "attn_logit_softcapping" in translation.family.defaults:
        yield {"attn_logit_softcapping": form["attn_logit_softcapping"]}
    if "dsa_indexer_topk" in form:
        yield {"index_topk": form["dsa_indexer_topk"]}


def _rotated(values: Values) -> Fields:
    pattern = values.get("no_rope_freq") or ()

    def skips(layer: int) -> int:
        return int((layer + 1) % pattern == 0 if type(pattern) is int else _listed(pattern, layer))

    return {
        "no_rope_freq": _by_layer(values, "no_rope_freq", skips),
        "qk_l2_norm": values.get("qk_l2_norm") or False,
        "qk_l2_norm without RoPE": bool(values.get("qk_l2_norm without RoPE")),
    }


def _rotated_fields(form: Values, translation: Translation) -> Iterator[Fields]:
    layers = {"no_rope_layers": [1 - each for each in form["no_rope_freq"]]}
    normed = {"use_qk_norm": form["qk_l2_norm"] is True}
    yield from (layers, normed, layers | normed)


def _scales(values: Values) -> Fields:
    names = ("mup_embedding_mult", "mup_output_mult")
    return {name: (values.get("use_mup") and values.get(name)) or 1.0 for name in names}


COMPONENTS = {
    "rope": Component(_rope, _rope_fields),
    "rotated": Component(_rotated, _rotated_fields),
    "norm": Component(_norm, _norm_fields),
    "mlp": Component(_mlp, _mlp_fields),
    "router": Component(_router, _router_fields),
    "window": Component(_window, _window_fields),
    "softmax": Component(_softmax, _softmax_fields),
    "scales": Component(_scales),
    **{name: Component(each.canonical, each.proposals) for name, each in MECHANISMS.items()},
    "mamba": Component(mamba.canonical),
    "added fields": Component(
        added_fields.canonical,
        lambda form, each: added_fields.proposals(form, each.family, each.sizes),
    ),
    # The indexer has no settings to compare, but a stock layer spec is wrong for it.
    "indexer": Component(lambda values: {}),
    # So is one for layers that differ from each other. `by_layer.py` compares any other spec's.
    "layers": Component(lambda values: {}),
}

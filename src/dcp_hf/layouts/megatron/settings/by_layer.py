"""This module translates and compares the settings that differ from layer to layer.

Stock megatron-core builds all layers alike, so for it each such setting is a mismatch. A model with
layers of its own is compared layer by layer, in whatever `live_layers.py` could read.
"""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from dcp_hf.families.layer_settings import FULL, SLIDING, section
from dcp_hf.layouts.megatron.settings.live_layers import STOCK_MLP, LayerSettings
from dcp_hf.layouts.megatron.settings.rope import LLAMA3, Rope
from dcp_hf.model_config import Sizes

if TYPE_CHECKING:
    from dcp_hf.layouts.megatron.settings.translation import Translation

_SIZES = {"heads": "heads", "kv_heads": "KV heads", "head_dim": "head size", "ffn": "MLP's width"}
_ADDITIONS = {
    "head_gate": "it gates each attention head by one number",
    "lightning_qkv": "some of its layers have lightning attention",
    "layer_scale": "it scales each layer's output",
    "layer_input_gate": "it has an embedding for each layer",
    "relative_logits": "it has relative positions and convolutions, and mixes earlier outputs",
    "image_router": "it has other experts for images than for text",
}

# Step clamps a gate after SiLU, and megatron-core before it. With a limit of L, the results differ
# by a share of at most 1 / (1 + exp(L)). From this limit on, bf16's rounding is larger than that.
_LEAST_LIMIT = 6.25


def lacking_in_stock(model: "Translation") -> Iterator[tuple[str, str | None]]:
    """Yields the text and the component of each `Mismatch` in what the model's layers have."""
    roles = model.roles.union(*model.mlps)
    yield from ((text, None) for role, text in _ADDITIONS.items() if role in roles)
    if model.family.layer_sizes:
        yield from ((text, "layers") for text in _needing_own_layers(model))


def _needing_own_layers(model: "Translation") -> Iterator[str]:
    family, sizes, config = model.family, model.sizes, model.config
    layers = [_sizes_in(model, layer) for layer in range(sizes.layers)]
    # A model whose layers all have experts need not give the width of a dense MLP.
    unread = {"ffn"} if all(model.by_layer(family.routed)) else set()
    for size, words in _SIZES.items():
        if size in family.sizes.keys() - unread and any(
            getattr(s, size) != getattr(sizes, size) for s in layers
        ):
            yield f"its layers differ in their {words}"
    if not model.latent and sizes.v_dim != sizes.head_dim:
        yield "its value heads have another size than its key heads"
    if len({"sinks" in roles for roles in model.attention}) > 1:
        yield "only some of its layers have attention sinks"
    if any(_borrowed(model, layer) for layer in range(sizes.layers)):
        yield "some of its layers reuse keys as values, or another layer's keys and values"
    if config.get("norm_values") or model.number("attention_value_scale") not in (None, 1):
        yield "it normalizes or scales its attention's values"
    if any(any(sizes.listed(key) or ()) for key in ("swiglu_limits", "swiglu_limits_shared")):
        yield "it clamps the activations of some layers' MLPs"
    if "pre_experts_norm" in family.roles and any(model.by_layer(family.routed)):
        yield "its experts and its router have norms and scales of their own"


def differences(model: "Translation", layers: Sequence[LayerSettings]) -> Iterator[str]:
    """Describes each way in which a live layer differs from the config, once for all layers."""
    found: dict[tuple[str, str], list[int]] = {}
    for layer, settings in (each for each in layers if each[0] < model.sizes.layers):
        expected = _expected(model, layer)
        for name, value in (each for each in settings if each[0] in expected):
            if isinstance(rope := expected[name], Rope):
                if not rope.same_as(rope._replace(table=value)):
                    ending = f"is not that of rope_theta {rope.base} and its scaling"
                    found.setdefault(("RoPE's inv_freq", ending), []).append(layer)
            elif not _same(value, expected[name]):
                ending = f"is {value}, but config.json gives {expected[name]}"
                found.setdefault((name, ending), []).append(layer)
            elif "clamp" in name and value and value < _LEAST_LIMIT and dict(settings)[STOCK_MLP]:
                ending = (
                    f"is {value}, which megatron-core applies before the activation and this "
                    f"family after it. A limit under {_LEAST_LIMIT} needs an MLP class of your own"
                )
                found.setdefault((name, ending), []).append(layer)
    for (name, ending), numbers in found.items():
        yield f"{name} {ending}, in layer{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"


def _expected(model: "Translation", layer: int) -> dict[str, Any]:
    """Returns a layer's settings according to the config, under the names of `live_layers.py`."""
    family = model.family
    windowed = family.windowed(model.sizes, layer)
    window = {"sliding_window": model.number("sliding_window") if windowed else None}
    if not family.layer_sizes:
        return window if "window_size" in model.fields else {}
    sizes, borrowed = _sizes_in(model, layer), _borrowed(model, layer)
    routed = family.routed(model.sizes, layer)
    expected = window | {
        "num_attention_heads": sizes.heads,
        "num_query_groups": sizes.kv_heads,
        "kv_channels": sizes.head_dim,
        "is_kv_shared_layer": "k" in borrowed,
        "attention_k_eq_v": "v" in borrowed,
        "attention_value_scale": model.number("attention_value_scale") or 1.0,
        "moe_router_topk": sizes.chosen if routed else None,
    }
    if "swiglu_limits" in family.defaults:
        experts, others = (_limit(model, "swiglu_limits" + end, layer) for end in ("", "_shared"))
        expected["activation_func_clamp_value"] = experts if routed else others
        expected["activation_func_clamp_value_shared_expert"] = others
    if rope := _rope(model, SLIDING if windowed else FULL, sizes.head_dim):
        expected["sliding inv_freq" if windowed else "full inv_freq"] = rope
    return expected


def _rope(model: "Translation", kind: str, head: int) -> Rope | None:
    """Returns the RoPE of one kind of layer, or None if no table of frequencies describes it."""
    stated = section(section(model.config, "rope_parameters"), kind)
    name = stated.get("rope_type") or stated.get("type") or "default"
    if not stated or name not in ("default", "linear", "llama3", "proportional"):
        return None
    base, share = (model.number(key, stated) for key in ("rope_theta", "partial_rotary_factor"))
    width = int(head * min(share or 1, 1))
    scaling = {"rope_type": name}
    if name != "default":
        usual = LLAMA3 | {"factor": 1}
        scaling |= {key: model.number(key, stated) or value for key, value in usual.items()}
    if name != "proportional":
        return Rope(base, width, scaling)
    # Its pairs span the whole head, and those beyond its share do not turn.
    turning = Rope(base, head, scaling).frequencies()[: width // 2]
    return Rope(base, head, scaling, table=[*turning, *[0.0] * (head // 2 - len(turning))])


def _limit(model: "Translation", key: str, layer: int) -> Any:
    limits = model.sizes.listed(key) or ()
    return (limits[layer] or None) if layer < len(limits) else None


def _sizes_in(model: "Translation", layer: int) -> Sizes:
    own = model.family.layer_sizes
    return model.sizes.replaced(own(model.sizes, layer)) if own else model.sizes


def _borrowed(model: "Translation", layer: int) -> tuple[str, ...]:
    return model.family.borrowed(model.sizes, layer) if model.family.borrowed else ()


def _same(value: Any, expected: Any) -> bool:
    numbers = all(type(each) in (int, float) for each in (value, expected))
    return math.isclose(value, expected, rel_tol=1e-6) if numbers else bool(value == expected)

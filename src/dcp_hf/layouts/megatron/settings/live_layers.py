"""This module reads the settings in which the layers of a Megatron model differ from each other.

megatron-core has no fields for most of them. The bridges give such a layer a config of its own, or
keep the setting in an attribute of their own modules. Only what a module shows is read.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch

# A layer's number from 0, with the settings that it shows.
LayerSettings = tuple[int, tuple[tuple[str, Any], ...]]
_Found = Iterator[tuple[str, Any]]
_Table = tuple[float, ...] | None
# This setting tells whether megatron-core's own code applies the layer's clamp.
STOCK_MLP = "stock MLP"
# Attention with any of these attributes set uses its keys as its values.
_KEYS_AS_VALUES = ("attention_k_eq_v", "_tied_kv", "use_alternative_attention")


def read_layers(models: Sequence[Any], is_stock: Callable[..., bool]) -> Iterator[LayerSettings]:
    """Yields the settings of each layer that is not of stock classes with the model's config.

    `is_stock` tells whether a module runs only stock code in the methods that are named after it.
    """
    table_of = cache(_table_of)
    for model in models:
        for layer in getattr(getattr(model, "decoder", None), "layers", ()):
            attention = getattr(layer, "self_attention", None)
            if attention is None or not hasattr(attention, "kv_projection_size"):
                continue
            usual = is_stock(layer, "__init__") and is_stock(attention, "__init__")
            if usual and attention.config is model.config:
                continue
            plain = is_stock(layer, "forward") and is_stock(attention, "forward")
            ropes = _ropes(model, attention, plain=plain and is_stock(model, "forward"))
            found = (
                *_heads(attention),
                *_window(attention, model.config, is_stock),
                *((kind, table_of(rope)) for kind, rope in ropes if table_of(rope)),
                *_mlp(layer, model.config, is_stock),
            )
            yield layer.layer_number - 1, found


def _heads(attention: Any) -> _Found:
    width = attention.hidden_size_per_attention_head
    yield "num_attention_heads", attention.query_projection_size // width
    yield "num_query_groups", attention.kv_projection_size // width
    yield "kv_channels", width
    shares = bool(getattr(attention, "is_kv_shared_layer", False))
    yield "is_kv_shared_layer", shares
    if not shares:
        yield "attention_k_eq_v", any(getattr(attention, name, False) for name in _KEYS_AS_VALUES)
    if hasattr(attention.core_attention, "_attention_value_scale"):
        yield "attention_value_scale", attention.core_attention._attention_value_scale or 1.0


def _window(attention: Any, shared: Any, is_stock: Callable[..., bool]) -> _Found:
    """Yields the number of tokens that a query sees, or None for all, if the layer has its own."""
    core = attention.core_attention
    config = getattr(core, "config", shared)
    if span := getattr(core, "_image_attention_window", None):
        # Megatron-Bridge's Gemma 4 makes the mask itself, so that an image's tokens see each other.
        yield "sliding_window", span
    elif config is not shared and not getattr(config, "window_attn_skip_freq", None):
        if isinstance(size := getattr(config, "window_size", None), tuple | list) and size[0] >= 0:
            yield "sliding_window", size[0] + 1
        elif size is None and is_stock(core, "forward") and shared.window_size:
            yield "sliding_window", None


def _ropes(model: Any, attention: Any, *, plain: bool) -> _Found:
    """Yields the modules that the layer would take its RoPE from, with a window and without."""
    rope: Any = getattr(model, "rotary_pos_emb", None)
    local = full = getattr(attention, "rotary_pos_emb", None)
    if hasattr(rope, "rope_sliding"):
        local, full = rope.rope_sliding, getattr(rope, "rope_full", None)
    elif hasattr(rope, "rope_local"):
        local, full = rope.rope_local, rope
    elif hasattr(model, "full_rotary_pos_emb"):
        local, full = rope, model.full_rotary_pos_emb
    elif plain and full is None:
        local = full = rope
    yield from (("sliding inv_freq", local), ("full inv_freq", full))


def _table_of(rope: Any) -> _Table:
    """Returns a RoPE's frequencies, or None if it does not show them exactly."""
    table = getattr(rope, "inv_freq", None)
    if not isinstance(table, torch.Tensor) or table.is_meta or table.element_size() < 4:
        return None
    stretch = getattr(rope, "seq_len_interpolation_factor", None) or 1
    return tuple(each / stretch for each in table.flatten().tolist())


def _mlp(layer: Any, shared: Any, is_stock: Callable[..., bool]) -> _Found:
    if layer.config is not shared:
        yield "activation_func_clamp_value", layer.config.activation_func_clamp_value
        yield STOCK_MLP, is_stock(getattr(layer.mlp, "experts", layer.mlp), "forward")
        if hasattr(layer.mlp, "shared_experts"):
            name = "activation_func_clamp_value_shared_expert"
            yield name, getattr(layer.config, name, None)
    if router := getattr(getattr(layer, "experts_mlp", None), "router", None):
        yield "moe_router_topk", router.topk

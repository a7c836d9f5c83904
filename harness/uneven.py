"""This module builds megatron-core models whose layers differ, in the manner of the bridges.

They have a bridge's tensors and attributes, for any release of megatron-core. Only the bridges' own
models compute Gemma 4's logits, and `conformance/bridge_families.py` compares those.
"""

import copy
import dataclasses
import json
from pathlib import Path

import torch

from harness import cpu_megatron, layers

# isort: split
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.identity_op import IdentityOp


def _attention(own_fields, attributes):
    class Attention(SelfAttention):
        def __init__(self, config, submodules, layer_number, **options):
            config = copy.copy(config)
            vars(config).update(own_fields(layer_number - 1))
            super().__init__(config, submodules, layer_number, **options)
            vars(self).update(attributes(layer_number - 1))

        def forward(self, hidden, **options):
            return super().forward(hidden, **options | {"rotary_pos_emb": None})

        def get_query_key_value_tensors(self, hidden, *arguments, **options):
            query, key, value = super().get_query_key_value_tensors(hidden, *arguments, **options)
            if getattr(self, "is_kv_shared_layer", False):
                # The unused rows get gradients of zero, as in Megatron-Bridge.
                stand_in = hidden.detach()[:, :, None, : key.shape[3]]
                return query, stand_in + 0 * key, stand_in + 0 * value
            return query, key, key + 0 * value if self.attention_k_eq_v else value

    return Attention


def build(hf, parallel, *, vocab=None, flags=None, own=None):
    """Returns the chunks of a dense Gemma 4 whose odd layers have no window, and whose last two
    reuse keys and values. `flags` and `own` change its attentions' attributes and configs.
    """
    first_sharing = json.loads(Path(hf, "config.json").read_text())["num_hidden_layers"] - 2

    def own_fields(layer):
        full = {"kv_channels": 8, "num_query_groups": 2, "window_size": None}
        return {"window_attn_skip_freq": None} | (full if layer % 2 else {}) | (own or {})

    def attributes(layer):
        usual = {"attention_k_eq_v": layer % 2 == 1, "is_kv_shared_layer": layer >= first_sharing}
        return usual | (flags or {})

    def edit(layer):
        layer.self_attention.module = _attention(own_fields, attributes)

    fields = parallel.config | {"hetereogenous_dist_checkpoint": True}
    parallel = dataclasses.replace(parallel, config=fields)
    chunks = cpu_megatron.build(hf, parallel, vocab=vocab, edit=edit)
    for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
        layer.register_buffer("layer_scalar", torch.full((1,), torch.nan))
    return chunks


def with_norms_after(layer):
    """Moves a layer's norms to after its attention and its MLP, as EXAONE 4.0 has them."""
    layer.input_layernorm = layer.pre_mlp_layernorm = IdentityOp
    layer.self_attention.submodules.linear_proj = layers._Normed
    layers.parts_of(layer.mlp).linear_fc2 = layers._Normed


def with_scalar_gates(chunks):
    """Adds a row for each head to `linear_qkv`, as `head_wise_attn_gate` does."""
    for chunk in chunks:
        chunk.config.head_wise_attn_gate = True
        for attention in (layer.self_attention for layer in chunk.decoder.layers):
            rows, columns = attention.linear_qkv.weight.shape
            rows += attention.num_attention_heads_per_partition
            attention.linear_qkv.weight.data = torch.full((rows, columns), torch.nan)
    return chunks

"""Lets the bridges' models of Qwen4, Muse and Beam run on CPUs.

Importing this module patches the whole process. It adds to `engine_layers` the norms of a
`HybridModel` and of a vision tower, attention with a mask, and the kernels of Gated DeltaNet.
"""

import os
import sys

from harness import engine_layers, layers

# isort: split
import torch
from megatron.core.extensions import transformer_engine as engine
from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.moe import moe_layer

os.environ["MCORE_QSA_SPARSE_BACKEND"] = "dense_masked"


def _build_normed(linear, *arguments, _build=engine_layers._NormedColumn.__init__, **options):
    """Adds what a folded norm shows, and a LayerNorm's bias. Towers are loaded, but never run."""
    _build(linear, *arguments, **options)
    config = linear.config
    linear.eps = config.layernorm_epsilon
    linear.zero_centered_gamma = config.layernorm_zero_centered_gamma
    if config.normalization == "LayerNorm":
        linear.layer_norm_bias = torch.nn.Parameter(torch.zeros_like(linear.layer_norm_weight))


def _build_linear(linear, input_size, output_size, _build=layers.Duplicated.__init__, **options):
    _build(linear, input_size, output_size, **options)


def _move(module, *arguments, _to=torch.nn.Module.to, **options):
    return module if options == {"device": "cuda"} else _to(module, *arguments, **options)


def _attend(core, query, key, value, mask, _causal=engine_layers._Attention.forward, **options):
    if options.get("attn_mask_type") != AttnMaskType.arbitrary:
        return _causal(core, query, key, value, mask, **options)
    return DotProductAttention.forward(core, query, key, value, mask, **options)


torch.nn.Module.to = _move
engine_layers._Linear.__init__ = _build_linear
engine_layers._NormedColumn.__init__ = _build_normed
engine_layers._LayerNorm.zero_centered_gamma = False
engine_layers._Attention.forward = _attend
# This default was taken before `engine_layers` replaced the class.
HybridStackSubmodules.final_norm.__new__ = lambda _, *rest, **named: engine.TENorm(*rest, **named)
moe_layer.HAVE_TE, moe_layer.TELinear = True, engine.TELinear
if glimmer := sys.modules.get("megatron.bridge.models.muse_glimmer.modeling_muse_glimmer"):
    glimmer.TELayerNorm = lambda normalized_shape, eps, **_: torch.nn.LayerNorm(
        normalized_shape, eps
    )
# `cpu_megatron.logits` asks a model which positions it takes.
if qwen := sys.modules.get("megatron.bridge.models.qwen.modeling_qwen4_exp.vl_model"):
    qwen.Qwen4ExpVLModel.position_embedding_type = "mrope"
if swift := sys.modules.get("mcore_bridge.model.mm_gpt_model"):
    sys.modules["mcore_bridge.model.modules.gated_delta_net"].l2norm = layers._delta.l2norm
    swift.MultimodalGPTModel.position_embedding_type = property(
        lambda model: model.language_model.position_embedding_type
    )

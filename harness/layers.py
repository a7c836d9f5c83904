"""This module has the layers that a CPU model needs beyond megatron-core's local spec.

Some replace Transformer Engine's layers or GPU kernels. The others are what a family has and
stock megatron-core lacks, under the names that Megatron-Bridge gives them.
"""

import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.ssm import gated_delta_net
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.experimental_attention_variant import dsa
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint


class CentredNorm(torch.nn.RMSNorm):
    zero_centered_gamma = True

    def forward(self, hidden):
        return torch.rms_norm(hidden, self.normalized_shape, 1 + self.weight, self.eps)


class Duplicated(torch.nn.Linear):
    """This linear layer is whole on each rank, as Transformer Engine's can be."""

    gather_output = True

    def __init__(self, inputs, outputs, *, bias=False, **_):
        super().__init__(inputs, outputs, bias)

    def forward(self, hidden, **_):
        return super().forward(hidden), None


def _norm(kind, config, hidden_size, eps=1e-5, **options):
    if config.layernorm_zero_centered_gamma:
        return CentredNorm(hidden_size, eps)
    return _torch_norm(kind, config, hidden_size, eps, **options)


_torch_norm, WrappedTorchNorm.__new__ = WrappedTorchNorm.__new__, _norm
_delta = getattr(gated_delta_net, "common", gated_delta_net)
_delta.HAVE_FLA = True
_delta.l2norm = _delta.torch_l2norm = lambda x: x * (x.square().sum(-1, True) + 1e-6).rsqrt()
# An orthogonal transform of queries and keys alike, which leaves their products as they are.
dsa.rotate_activation = lambda x: x


def add_variant(layer, config, number):
    """Adds megatron-core's own Gated DeltaNet or indexer, over local linear layers."""
    if config.experimental_attention_variant == "dsa":
        parts = dsa.DSAIndexerSubmodules(Duplicated, Duplicated, WrappedTorchNorm, Duplicated)
        indexer = dsa.DSAttentionSubmodules(ModuleSpec(dsa.DSAIndexer, submodules=parts))
        layer.self_attention.submodules.core_attention = ModuleSpec(
            dsa.DSAttention, submodules=indexer
        )
    elif config.experimental_attention_variant and config.linear_attention_freq[number]:
        parts = gated_delta_net.GatedDeltaNetSubmodules(
            ColumnParallelLinear, WrappedTorchNorm, RowParallelLinear
        )
        layer.self_attention = ModuleSpec(gated_delta_net.GatedDeltaNet, submodules=parts)


class _Normed(RowParallelLinear):
    def __init__(self, inputs, outputs, *, config, **options):
        super().__init__(inputs, outputs, config=config, **options)
        self.post_layernorm = WrappedTorchNorm(config, outputs, config.layernorm_epsilon)

    def forward(self, hidden):
        return self.post_layernorm(super().forward(hidden)[0]), None


class _WideNorm(torch.nn.Module):
    """This norm is taken over all heads, of which each TP rank has some."""

    def __init__(self, config, hidden_size, eps, heads):
        super().__init__()
        self.width, self.eps = getattr(config, heads) * hidden_size, eps
        self.group = parallel_state.get_tensor_model_parallel_group()
        self.weight = torch.nn.Parameter(torch.empty(self.width // self.group.size()))

    def forward(self, heads):
        squares = heads.square().sum((-2, -1), keepdim=True)
        dist.all_reduce(squares, group=self.group)
        return (
            heads * (squares / self.width + self.eps).rsqrt() * self.weight.view(heads.shape[-2:])
        )

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state = {"weight": self.weight}
        return make_sharded_tensors_for_checkpoint(state, prefix, {"weight": 0}, sharded_offsets)


def parts_of(spec):
    """Returns the submodules of a `ModuleSpec`, or of the partial that later releases use for an
    MLP.
    """
    return spec.submodules if isinstance(spec, ModuleSpec) else spec.keywords["submodules"]


def _capped(values, cap):
    return cap * torch.tanh(values / cap)


class Additions:
    """Reads the config by itself, so that it shares no mistake with the library."""

    def __init__(self, hf):
        if isinstance(hf, str | os.PathLike):
            hf = json.loads(Path(hf, "config.json").read_text())
        whole = hf if isinstance(hf, dict) else hf.to_dict()
        self.kind, self.text = whole["model_type"], whole.get("text_config", whole)

    def to_spec(self, layer):
        attention = layer.self_attention.submodules
        if self.kind.startswith("gemma") or self.kind in ("glm4", "glm4v"):
            attention.linear_proj = parts_of(layer.mlp).linear_fc2 = _Normed
        if self.kind in ("olmoe", "minimax_m2"):
            attention.q_layernorm = ModuleSpec(_WideNorm, {"heads": "num_attention_heads"})
            attention.k_layernorm = ModuleSpec(_WideNorm, {"heads": "num_query_groups"})

    def to_model(self, model):
        if self.kind.startswith("gemma"):
            self._as_gemma(model)
        for layer in model.decoder.layers:
            attention, number = layer.self_attention, layer.layer_number - 1
            if self.kind.startswith("llama4") and not self.text["no_rope_layers"][number]:
                attention.q_layernorm = attention.k_layernorm = None
            if self.kind == "ernie4_5_moe" and hasattr(layer.mlp, "router"):
                _add_softmax_bias(layer.mlp.router)

    def _as_gemma(self, model):
        scale = model.config.hidden_size**0.5
        if model.pre_process:
            model.embedding.register_forward_hook(lambda _, __, hidden: hidden * scale)
        if model.post_process and (final := self.text.get("final_logit_softcapping")):
            model.output_layer.register_forward_hook(lambda _, __, y: (_capped(y[0], final), None))
        local = self.text["rope_parameters"].get("sliding_attention")
        for layer in model.decoder.layers:
            softmax = layer.self_attention.core_attention.scale_mask_softmax
            if cap := self.text.get("attn_logit_softcapping"):
                softmax.register_forward_pre_hook(
                    lambda _, x, cap=cap: (_capped(x[0], cap), *x[1:])
                )
            if local and layer.self_attention.core_attention.window:
                _use_rope(layer.self_attention, local["rope_theta"])


def _use_rope(attention, base):
    rope = RotaryEmbedding(attention.config.kv_channels, 1.0, rotary_base=base)

    def replace(_, arguments, options):
        return arguments, options | {"rotary_pos_emb": rope(len(arguments[0]))}

    attention.register_forward_pre_hook(replace, with_kwargs=True)


def _add_softmax_bias(router):
    del router.expert_bias
    router.register_buffer("expert_bias", torch.empty(router.config.num_moe_experts))

    def routing(logits, **_):
        scores = logits.flatten(0, 1).softmax(-1)
        best = (scores + router.expert_bias).topk(router.topk).indices
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, best, True)
        return torch.nn.functional.normalize(scores * chosen, p=1), chosen

    router.routing = routing

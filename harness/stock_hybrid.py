"""This module builds a `HybridModel` from megatron-core 0.21's own layer spec, on CPU ranks.

Importing it replaces Transformer Engine's layers, and the two kernels of Kimi Delta Attention, by
plain torch.
"""

import copy
import importlib
from dataclasses import replace

import torch
from torch.nn import functional

from harness import cpu_megatron, engine_layers, layers

# isort: split
from megatron.core import parallel_state
from megatron.core.models.hybrid import hybrid_layer_specs
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.gated_delta_net import kda
from megatron.core.transformer.experimental_attention_variant import csa
from megatron.core.transformer.multi_latent_attention import MLASelfAttention


def _recurrence(q, k, v, g, beta, A_log, dt_bias, *, use_qk_l2norm_in_kernel, lower_bound, **_):
    """Computes Kimi Delta Attention token by token, on [batch, sequence, heads, channels]."""
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
    rate, g = A_log.exp()[:, None], g + dt_bias.view(g.shape[2:])
    g = (
        -rate * functional.softplus(g)
        if lower_bound is None
        else lower_bound * (rate * g).sigmoid()
    )
    state, outputs = q.new_zeros(len(q), *q.shape[2:], v.shape[-1]), []
    for t in range(q.shape[1]):
        state, key = state * g[:, t, ..., None].exp(), k[:, t, ..., None]
        error = v[:, t] - (state * key).sum(-2)
        state = state + key * (beta[:, t, :, None] * error)[..., None, :]
        outputs.append((state * q[:, t, ..., None]).sum(-2) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1), None


def _gated_norm(hidden, gate, weight, _, *, activation, eps):
    return torch.rms_norm(hidden, weight.shape, weight, eps) * getattr(torch, activation)(gate)


torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
kda.HAVE_FLA = kda.HAVE_FLA_KDA = True
kda.chunk_kda, kda.rms_norm_gated = _recurrence, _gated_norm
csa.rotate_activation = layers.dsa.rotate_activation
engine_layers.install()
# The spec is made when its module is imported, and the bridges may hold it already.
_SPEC = hybrid_layer_specs.hybrid_stack_spec
_SPEC.submodules = importlib.reload(hybrid_layer_specs).hybrid_stack_spec.submodules
_SPEC.submodules.final_norm = hybrid_layer_specs.TENorm


class GatedLatentAttention(MLASelfAttention):
    """This is latent attention that gates each head, which stock megatron-core lacks."""

    def __init__(self, config, *arguments, **options):
        super().__init__(config, *arguments, **options)
        self.g_proj = hybrid_layer_specs.TEColumnParallelLinear(
            config.hidden_size,
            config.num_attention_heads,
            config=config,
            init_method=config.init_method,
            bias=False,
        )
        self.core_attention.register_forward_hook(self._gate)
        self.register_forward_pre_hook(self._keep_gates)

    def _keep_gates(self, _, arguments):
        self.gates = self.g_proj(arguments[0])[0].sigmoid()

    def _gate(self, _, __, heads):
        return heads * self.gates.repeat_interleave(self.config.v_head_dim, -1)


def build(hf, parallel, *, vocab=128, gated=True):
    """Works like `cpu_megatron.build`, with the pattern that `dcp_hf.megatron.config` gives."""
    cpu_megatron.start(parallel)
    # Its attention needs sequence parallelism, and its experts are Transformer Engine's groups.
    fields = {"transformer_impl": "transformer_engine", "sequence_parallel": parallel.tp > 1}
    fields |= {"moe_grouped_gemm": True} | parallel.config
    config, arguments = cpu_megatron.settings(hf, replace(parallel, config=fields))
    spec, chunks = copy.deepcopy(_SPEC), []
    latent, norm = spec.submodules.mla_layer.submodules.self_attention, hybrid_layer_specs.TENorm
    latent.module = GatedLatentAttention if gated else MLASelfAttention
    latent.submodules.kv_layernorm = norm
    if getattr(config, "q_lora_rank", None):
        latent.submodules.q_layernorm = norm
    for stage in range(parallel.vpp) if parallel.vpp else [None]:
        position = {"ignore_virtual": False, "vp_stage": stage}
        chunk = HybridModel(
            config,
            spec,
            pre_process=parallel_state.is_pipeline_first_stage(**position),
            post_process=parallel_state.is_pipeline_last_stage(**position),
            parallel_output=False,
            vp_stage=stage,
            **arguments | {"vocab_size": vocab},
        )
        chunks.append(cpu_megatron.blanked(chunk))
    return chunks

"""This module runs megatron-core's own Mamba-2 mixer on CPUs, and builds models that have it.

Importing it replaces the two things that the mixer takes from `mamba_ssm`, a norm and a fused scan,
by their definitions in plain torch.
"""

import copy
import importlib.util
import sys
import types
from unittest import mock

import torch
from torch.nn import functional

from harness import cpu_megatron, halved, layers

if not halved.HAS_HYBRID:
    # Only inference calls these, but the mixer imports them, and they import Triton.
    sys.modules["megatron.core.inference.contexts.attention_context.triton.tensor_ops"] = (
        mock.Mock()
    )

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.ssm import mamba_mixer
from megatron.core.ssm.mamba_layer import MambaLayer, MambaLayerSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.moe import moe_layer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.torch_norm import WrappedTorchNorm


class _GroupedNorm(torch.nn.Module):
    def __init__(self, width, eps, group_size, norm_before_gate, **placement):
        super().__init__()
        self.eps, self.group_size = eps, group_size
        self.weight = torch.nn.Parameter(torch.ones(width, **placement))

    def forward(self, hidden):
        groups = hidden.unflatten(-1, (-1, self.group_size))
        return torch.rms_norm(groups, [self.group_size], eps=self.eps).flatten(-2) * self.weight


def _scan(projected, filters, bias, step_bias, decay, *, D, headdim, ngroups, **_):
    """Computes the recurrence token by token, on [batch, sequence, channels]."""
    heads, (channels, span) = len(decay), filters.shape
    gate, mixed, step = projected.split([heads * headdim, channels, heads], -1)
    mixed = functional.conv1d(
        functional.pad(mixed.mT, (span - 1, 0)), filters[:, None], bias, groups=channels
    )
    x, rest = functional.silu(mixed.mT).float().tensor_split([heads * headdim], -1)
    x, step = x.unflatten(-1, (heads, headdim)), functional.softplus(step + step_bias)
    b, c = rest.unflatten(-1, (2, ngroups, -1)).repeat_interleave(heads // ngroups, -2).unbind(2)
    state, outputs = 0, []
    for t in range(x.shape[1]):
        update = (step[:, t, :, None] * x[:, t])[..., None] * b[:, t, :, None]
        state = state * (step[:, t] * decay).exp()[..., None, None] + update
        outputs.append((state * c[:, t, :, None]).sum(-1) + D[:, None] * x[:, t])
    return (torch.stack(outputs, 1).flatten(-2) * functional.silu(gate)).to(projected.dtype)


def _sharded_norm():
    """Returns megatron-core's subclass of the norm, which it defines only if `mamba_ssm` exists."""
    kernels = types.SimpleNamespace(
        RMSNorm=_GroupedNorm,
        mamba_chunk_scan_combined=_scan,
        mamba_split_conv1d_scan_combined=_scan,
    )
    names = ("mamba_ssm.ops.triton.layernorm_gated", "mamba_ssm.ops.triton.ssd_combined")
    module = importlib.util.module_from_spec(mamba_mixer.__spec__)
    with mock.patch.dict(sys.modules, dict.fromkeys(names, kernels)):
        module.__spec__.loader.exec_module(module)
    return module.ExtendedRMSNorm


mamba_mixer.ExtendedRMSNorm, mamba_mixer.HAVE_MAMBA_SSM = _sharded_norm(), True
mamba_mixer.mamba_split_conv1d_scan_combined = _scan
mamba_mixer.assert_causal_conv1d_deterministic = lambda _: None
# megatron-core builds the latent projections of experts only from Transformer Engine's class.
moe_layer.HAVE_TE = True
if "harness.engine_layers" not in sys.modules:
    moe_layer.TELinear = layers.Duplicated

# With these, local layers have the keys of Transformer Engine's, in which norms are folded.
_FOLDED = {
    "M": {"norm.": "mixer.in_proj.layer_norm_"},
    "*": {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"},
    "-": {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"},
    "E": {},
}


def _mamba_layer():
    linears = mamba_mixer.MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
    mixer = ModuleSpec(mamba_mixer.MambaMixer, submodules=linears)
    parts = MambaLayerSubmodules(WrappedTorchNorm, mixer, get_bias_dropout_add)
    return ModuleSpec(MambaLayer, submodules=parts)


def build(hf, parallel, *, vocab=128, folded=False):
    """Works like `cpu_megatron.build`, with the pattern that `dcp_hf.megatron.config` gives."""
    cpu_megatron.start(parallel)
    config, arguments = cpu_megatron.settings(hf, parallel)
    unstaged = copy.copy(config)
    unstaged.pipeline_model_parallel_size = 1
    unstaged.virtual_pipeline_model_parallel_size = None
    block = cpu_megatron.block_spec(unstaged, None, layers.Additions(hf), pp_rank=0)
    pattern = arguments.get("hybrid_layer_pattern") or arguments["hybrid_override_pattern"]
    specs = {}
    for layer, symbol in zip(block.layer_specs, halved.symbols_of(pattern), strict=True):
        specs[symbol] = _mamba_layer() if symbol == "M" else halved.half(layer, symbol)
        specs[symbol].submodules.sharded_state_dict_keys_map = _FOLDED[symbol] if folded else {}
    mtp = halved.mtp_spec(unstaged, block) if config.mtp_num_layers else None
    return [
        halved.model(config, specs, mtp, stage, arguments | {"vocab_size": vocab})
        for stage in (range(parallel.vpp) if parallel.vpp else [None])
    ]

"""Importing this module lets torchtitan 0.4's own training loop run on CPUs, with torch 2.13.

torchtitan is written for CUDA and torch 2.15. Its models, its sharding, its data loader and its
trainer run as they are. What stands in is:

- the device module, and a few functions that torch 2.13 or gloo lacks;
- FSDP's reading of the TP and EP sharding with which torchtitan annotates plain parameters;
- the attention and Gated DeltaNet kernels, written out in torch;
- the experts' grouped matmul, in the weights' own dtype, so that logits can be compared closely.

Nothing is compiled.
"""

import dataclasses
import functools
import os
from types import SimpleNamespace

os.environ["TORCHDYNAMO_DISABLE"] = "1"

# ruff: noqa: E402
import spmd_types
import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor, Replicate, Shard

for _name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
    setattr(pipelining, _name, None)
dist.set_timeout = lambda timeout, group=None: None


def _all_to_all(outputs, inputs, group=None):
    """Exchanges tensors with different numbers of rows, which gloo's own refuses."""
    sizes = [[len(each) for each in side] for side in (outputs, inputs)]
    dist.all_to_all_single(received := torch.cat(outputs), torch.cat(inputs), *sizes, group=group)
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.copy_(part)


def _divide_by(module, factor, _own=fsdp.FSDPModule.set_gradient_divide_factor):
    """Has FSDP use a plain sum, since gloo has none that multiplies first."""
    module.set_force_sum_reduction_for_comms(True)
    _own(module, factor)


@dataclasses.dataclass(frozen=True)
class _Policy(fsdp.MixedPrecisionPolicy):
    param_dtype_override_fn: object = None


dist.all_to_all, fsdp.MixedPrecisionPolicy = _all_to_all, _Policy
fsdp.FSDPModule.set_gradient_divide_factor = _divide_by

from torchtitan.tools import utils


class _Device:
    """Stands for `torch.cuda`."""

    def __getattr__(self, name):
        return lambda *arguments, **options: None

    def device_count(self):
        return 1

    def get_device_name(self, device):
        return "CPU"

    def get_device_properties(self, device):
        return SimpleNamespace(total_memory=1 << 30)

    def memory_stats(self, device):
        return {}


utils.device_type, utils.device_module = "cpu", _Device()
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan.models.common import attn_gym

# Looking up one of these kernels would fail for want of a CUDA package.
vars(attn_gym).update(dict.fromkeys(attn_gym._EXPORTS, attn_gym._MissingKernel))

from torchtitan.distributed import utils as distributed
from torchtitan.distributed.spmd_types import _per_axis_types
from torchtitan.models.base.module import Module
from torchtitan.models.common.attention import attention, gdn
from torchtitan.models.common.linear.linear import GroupedLinear
from torchtitan.models.common.moe.moe import RoutedExperts

distributed.set_pg_timeouts = lambda **options: None


def _distribute(self, context, name, tensor, layout, _own=Module._spmd_distribute_state, **options):
    _own(self, context, name, tensor, layout, **options)
    getattr(self, name).axis_types = {a.value: t for a, t in _per_axis_types(layout).items()}


def _describe_shards(self, parameter, placement, dim, _own=FSDPParam._init_sharding_spec):
    """Shards a plain parameter as the DTensor that it is a part of. It is plain when unsharded."""
    self.partial_over = []
    if not self.mesh_info.is_spmd_mesh:
        return _own(self, parameter, placement, dim)
    mesh, types = self.mesh_info.spmd_mesh, getattr(parameter, "axis_types", {})
    kinds = [types.get(axis) if axis in ("tp", "ep") else None for axis in mesh.mesh_dim_names]
    placements = [
        Shard(kind.dim % parameter.dim()) if isinstance(kind, spmd_types.Shard) else Replicate()
        for kind in kinds
    ]
    self.partial_over = [
        mesh.get_group(at) for at, kind in enumerate(kinds) if kind is spmd_types.R
    ]
    whole = DTensor.from_local(parameter.detach(), mesh, placements)
    self._init_sharding_spec_spmd(whole, placement, dim)
    self._unsharded_dtensor_spec = None
    return parameter


def _summed_gradient(self, gradient):
    for group in self.partial_over:
        dist.all_reduce(gradient, group=group)
    return gradient


def _attend(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, out_transform=None, **_):
    """Computes causal attention within each document. torchtitan shards by argument name."""
    query, key, value = (
        t.repeat_interleave(q_THK.shape[1] // t.shape[1], 1) for t in (q_THK, k_THK, v_THV)
    )
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.shape[-1] ** -0.5)
    tokens = torch.arange(len(query))
    document = torch.bucketize(tokens, attention_metadata.cu_seq_q.long(), right=True)
    distance = tokens[:, None] - tokens
    reach = self.window_size[0] if self.window_size[0] >= 0 else len(query)
    seen = (document[:, None] == document) & (distance >= 0) & (distance <= reach)
    scores = scores.masked_fill(~seen, -torch.inf)
    output = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
    return out_transform(output, scores.logsumexp(-1).T) if out_transform else output


def _delta_rule(self, query, key, value, decay, beta, *, cu_seqlens=None):
    """Computes the gated delta rule over one document, token by token."""
    assert cu_seqlens is None
    query, key = (
        (t * (t.square().sum(-1, True) + 1e-6).rsqrt()).repeat_interleave(
            value.shape[1] // t.shape[1], 1
        )
        for t in (query, key)
    )
    state, outputs = value.new_zeros(*key.shape[1:], value.shape[-1]), []
    for q, k, v, g, b in zip(query, key, value, decay, beta, strict=True):
        state = state * g.exp()[:, None, None]
        error = (v - torch.einsum("hk,hkv->hv", k, state)) * b[:, None]
        state = state + torch.einsum("hk,hv->hkv", k, error)
        outputs.append(torch.einsum("hk,hkv->hv", q, state) * q.shape[-1] ** -0.5)
    return torch.stack(outputs)


def _grouped_matmul(self, *, input_RI, weight_EOI, offsets_E):
    *parts, padding = input_RI.tensor_split(offsets_E.tolist())
    products = [part @ weight.T for part, weight in zip(parts, weight_EOI, strict=True)]
    return torch.cat([*products, padding.new_zeros(len(padding), weight_EOI.shape[1])])


@functools.wraps(RoutedExperts.forward)
def _without_rounding(self, *arguments, _forward=RoutedExperts.forward, **options):
    torch.Tensor.bfloat16 = lambda tensor: tensor
    try:
        return _forward(self, *arguments, **options)
    finally:
        del torch.Tensor.bfloat16


def _attend_in_picture(self, q_THK, k_THK, v_THV, *, attention_metadata, **_):
    """Computes the attention of a vision tower that is given one picture."""
    heads = (each.transpose(0, 1) for each in (q_THK, k_THK, v_THV))
    return torch.nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1)


Module._spmd_distribute_state = _distribute
FSDPParam._init_sharding_spec = _describe_shards
FSDPParam._get_grad_inner_tensor = _summed_gradient
attention.FlexInnerAttention.forward = _attend_in_picture
attention.VarlenInnerAttention.forward = _attend
gdn.require_attn_gym = lambda *kernels: None
gdn.GDNKernel.forward = _delta_rule
GroupedLinear._grouped_mm = _grouped_matmul
RoutedExperts.forward = _without_rounding

"""Lets Megatron-LM 0.21, Megatron-Bridge and ms-swift build, load and save models on CPU ranks.

Importing this module patches the whole process. The trainers' own layer specs are used, with plain
torch modules in place of Transformer Engine's. Those have Transformer Engine's parameter names and
extra state, and so its checkpoint keys. Packages that no load or save calls are empty stubs.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import types
from unittest.mock import MagicMock

os.environ |= {
    "CUDA_DEVICE_MAX_CONNECTIONS": "1",
    "HF_HUB_OFFLINE": "1",
    "USE_HF": "1",
    "WANDB_MODE": "disabled",
    "LOG_LEVEL": "ERROR",
}

import torch

# These must see that the packages below are absent.
from harness import cpu_megatron, cpu_training, grouped, layers

# isort: split
import peft  # noqa: F401
from megatron.core import tensor_parallel
from megatron.core.extensions import transformer_engine as engine
from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider
from megatron.core.models import backends
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from megatron.training import training

# The fields with which a trainer's model needs no GPU kernel.
WITHOUT_KERNELS = {
    **dict.fromkeys(("apply_rope_fusion", "bias_activation_fusion", "bias_dropout_fusion"), False),
    **dict.fromkeys(("gradient_accumulation_fusion", "masked_softmax_fusion"), False),
    **dict.fromkeys(("moe_grouped_gemm", "moe_permute_fusion", "moe_shared_expert_overlap"), False),
    "use_cpu_initialization": True,
    "moe_token_dispatcher_type": "allgather",
}
_ABSENT = {
    *("transformer_engine", "modelopt", "fla", "diffusers", "torchvision", "webdataset"),
    *("datasets", "trl", "pandas"),
}


class _Anything(type):
    """Every attribute of such a class is another, so that it can be derived from or called."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _Anything(name, (), {"__init__": lambda *_, **__: None})


class _Empty(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {"__init__": lambda *_, **__: None})


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        absent = name.partition(".")[0] in _ABSENT
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec):
        return _Empty(spec.name)

    def exec_module(self, module):
        pass


class _ExtraState:
    def get_extra_state(self):
        return None

    def set_extra_state(self, state):
        pass


class _Norm(_ExtraState, torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma

    def forward(self, hidden):
        scale = self.weight + self.zero_centered_gamma
        return torch.rms_norm(hidden, self.normalized_shape, scale, self.eps)


class _Linear(_ExtraState, layers.Duplicated):
    parallel_mode = "duplicated"


class _Column(ColumnParallelLinear):
    pass


class _Row(RowParallelLinear):
    pass


class _NormedColumn(ColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, config=config, **options)
        self.layer_norm_weight = torch.nn.Parameter(
            torch.ones(input_size, dtype=config.params_dtype)
        )

    def forward(self, hidden):
        scale = self.layer_norm_weight + self.config.layernorm_zero_centered_gamma
        normed = torch.rms_norm(hidden, scale.shape, scale, self.config.layernorm_epsilon)
        return super().forward(normed)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state, axes = self.state_dict(keep_vars=True), {"weight": 0, "bias": 0}
        return make_sharded_tensors_for_checkpoint(state, prefix, axes, sharded_offsets)


class _Attention(cpu_megatron._Attention):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        # The trainers leave `kv_channels` alone for latent attention, whose values are wider.
        self.hidden_size_per_partition = -1


_REPLACEMENTS = {
    "TESpecProvider": TESpecProvider,
    "TENorm": _Norm,
    "LayerNormImpl": _Norm,
    "TELinear": _Linear,
    "TEColumnParallelLinear": _Column,
    "TERowParallelLinear": _Row,
    "TELayerNormColumnParallelLinear": _NormedColumn,
    "TEDotProductAttention": _Attention,
    "TEColumnParallelGroupedLinear": grouped.TEColumnParallelGroupedLinear,
    "TERowParallelGroupedLinear": grouped.TERowParallelGroupedLinear,
}
# Megatron-Bridge tells how a module is sharded by the name of its class.
for _name, _kind in reversed(_REPLACEMENTS.items()):
    _kind.__name__ = _name
_require = getattr(backends, "require", object())
for _name, _module in list(sys.modules.items()):
    if _name.startswith("megatron."):
        _held = vars(_module)
        _held.update({name: kind for name, kind in _REPLACEMENTS.items() if name in _held})
        if _held.get("require") is _require:
            _module.require = lambda *_, **__: None
        if _name.endswith("transformer_engine_spec_provider"):
            _module.is_te_min_version = lambda *_: True
engine.TEGroupedLinear = grouped.GroupedLinear

torch.empty_like = cpu_training._on_cpu(torch.empty_like)
torch.nn.Module.cuda = lambda module, *_, **__: module
torch.cuda.Stream = MagicMock()
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0)
torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
tensor_parallel.model_parallel_cuda_manual_seed = lambda seed, *_, **__: torch.manual_seed(seed)
training.report_memory = lambda *_, **__: None
sys.meta_path.append(_Finder())

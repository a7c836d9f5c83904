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
from harness import cpu_training, engine_layers

# isort: split
import peft  # noqa: F401
from megatron.core import tensor_parallel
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


engine_layers.install()
torch.empty_like = cpu_training._on_cpu(torch.empty_like)
torch.nn.Module.cuda = lambda module, *_, **__: module
_to = torch.nn.Module.to
torch.nn.Module.to = lambda module, *arguments, **options: (
    module if options.get("device") == "cuda" else _to(module, *arguments, **options)
)
torch.cuda.Stream = MagicMock()
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0)
torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
tensor_parallel.model_parallel_cuda_manual_seed = lambda seed, *_, **__: torch.manual_seed(seed)
training.report_memory = lambda *_, **__: None
sys.meta_path.append(_Finder())

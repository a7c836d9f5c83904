"""Lets Megatron-FSDP, and Megatron's wrapper of FSDP2, run on CPU ranks.

Like `cpu_training`, importing this module patches the whole process. Sharding, gathering and the
hooks are Megatron's own. Streams and events do nothing, since all work is done when it is queued.
"""

import contextlib
import sys
import types

import torch
import torch.distributed as dist
from torch.distributed import DeviceMesh

from harness import cpu_training  # noqa: F401

# isort: split
from megatron.core import optimizer
from megatron.core.distributed.fsdp.src import megatron_fsdp


class _Done:
    """This stands in for a stream, an event and the handle of a collective."""

    device = torch.device("cpu")

    def __init__(self, *_, **__):
        pass

    def _nothing(self, *_, **__):
        return self

    wait = wait_stream = wait_event = record = record_event = synchronize = _nothing


class _Torch(types.ModuleType):
    """This is torch as Megatron-FSDP sees it, in which every CUDA device is the CPU."""

    def __getattr__(self, name):
        return getattr(torch, name)

    @staticmethod
    def device(*_):
        return torch.device("cpu")


def _at_once(collective):
    """gloo cannot coalesce these collectives, and its input must not overlap its output."""

    def run(*arguments, async_op=False, **options):
        for name in options.keys() & {"input", "input_tensor"}:
            options[name] = options[name].clone()
        collective(*arguments, **options)
        return _Done() if async_op else None

    return run


def _mesh_on_cpu(group, device_type, *arguments, **options):
    return _from_group(group, "cpu", *arguments, **options)


_from_group, DeviceMesh.from_group = DeviceMesh.from_group, staticmethod(_mesh_on_cpu)
dist.all_gather_into_tensor = _at_once(dist.all_gather_into_tensor)
dist.reduce_scatter_tensor = _at_once(dist.reduce_scatter_tensor)
torch.cuda.Stream = torch.cuda.Event = _Done
torch.cuda.current_stream = lambda *_: _Done()
torch.cuda.stream = lambda _: contextlib.nullcontext()
torch.cuda.get_rng_state, torch.cuda.set_rng_state = torch.get_rng_state, torch.set_rng_state
torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = (lambda _: None), (lambda: None)
for _name, _module in list(sys.modules.items()):
    if _name.startswith("megatron.core.distributed.fsdp."):
        if _name.endswith(".megatron_fsdp.megatron_fsdp"):
            _module.torch = _Torch("torch")
        # Without Transformer Engine, this is no class.
        if not isinstance(getattr(_module, "TELinear", object), type):
            _module.TELinear = type("TELinear", (), {})
        if hasattr(_module, "_coalescing_manager"):
            _module._coalescing_manager = lambda *_, **__: contextlib.nullcontext(_Done())
        # It collects garbage to release GPU memory, which takes longer than a test's steps.
        if hasattr(_module, "gc"):
            _module.gc = types.SimpleNamespace(collect=lambda: None)


def _context_on_cpu(context, device=None, **options):
    _init_context(context, device=torch.device("cuda"), **options)


# Version 2 checks the kind of device, and asks for the version of an absent Transformer Engine.
if _context := getattr(
    sys.modules.get(f"{megatron_fsdp.__name__}.experimental"), "FsdpContext", None
):
    _init_context, _context.__init__ = _context.__init__, _context_on_cpu
    for _module in (optimizer, optimizer.fully_sharded_optimizer):
        _module.is_te_min_version = lambda *_: False

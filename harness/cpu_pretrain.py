"""Lets the whole training loops of Megatron-LM and Megatron-Bridge run on CPU ranks.

Importing this module patches the whole process. It also runs a module that was written for GPUs:

    torchrun ... -m harness.cpu_pretrain dcp_hf.integrations.megatron_lm pretrain_gpt.py ...
"""

import collections
import contextlib
import functools
import runpy
import sys
import types
from unittest import mock

import numpy as np

from harness import cpu_trainers  # noqa: F401

# isort: split
import torch
from megatron.core.tensor_parallel import layers
from megatron.training import initialize, training

from harness import cpu_training


def _sample_starts(sizes, documents, length, epochs, tokens_per_epoch, drop_last, extra):
    """Returns the document and the offset at which each sample starts, and the last one ends."""
    total = epochs * tokens_per_epoch - extra
    count = total // length if drop_last else -(-total // length)
    positions = np.minimum(np.arange(count + 1) * length, total)
    ends = np.cumsum(sizes[documents])
    at = np.minimum(np.searchsorted(ends, positions, side="right"), len(ends) - 1)
    return np.stack([at, positions - ends[at] + sizes[documents[at]]], axis=1).astype(np.int32)


def without_gpus(function, **fixed):
    """Returns the function with `fixed` arguments, and with one GPU to count while it runs."""

    @functools.wraps(function)
    def call(*arguments, **options):
        with mock.patch("torch.cuda.device_count", lambda: 1):
            return function(*arguments, **options | fixed)

    return call


def nothing(*_, **__):
    return None


# Megatron has this in C++, which its wheel has built only for other versions of Python.
_helpers = types.ModuleType("megatron.core.datasets.helpers_cpp")
_helpers.build_sample_idx_int32 = _helpers.build_sample_idx_int64 = _sample_starts
sys.modules[_helpers.__name__] = _helpers

for _name in ("empty", "full", "arange", "zeros_like"):
    setattr(torch, _name, cpu_training._on_cpu(getattr(torch, _name)))
torch.cuda.memory_stats = lambda *_: collections.defaultdict(int)
torch.cuda.set_rng_state = nothing
torch.cuda.current_stream = mock.MagicMock()
torch.cuda.stream = lambda *_: contextlib.nullcontext()
# An ungrouped expert adds its bias in place to this view, which autograd refuses.
_reduce = layers.reduce_from_tensor_model_parallel_region
layers.reduce_from_tensor_model_parallel_region = lambda *each, **by: _reduce(*each, **by).clone()
# Dropout on a CPU uses the global generator, from which a loader would draw a seed when it starts.
_loader = torch.utils.data.DataLoader
_loader.__init__ = functools.partialmethod(_loader.__init__, generator=torch.Generator())
initialize._compile_dependencies = nothing
training.initialize_megatron = without_gpus(training.initialize_megatron, allow_no_cuda=True)
training.set_jit_fusion_options = training.warmup_training_kernels = nothing

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)

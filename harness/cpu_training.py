"""Lets megatron-core's DDP, distributed optimizer, schedules and checkpoints run on CPU ranks.

Like `cpu_megatron`, importing this module patches the whole process. It also runs a script that
was written for GPUs:

    torchrun ... -m harness.cpu_training examples/train_megatron.py MODEL RUN
"""

import contextlib
import functools
import importlib.util
import queue
import runpy
import sys
import warnings
from pathlib import Path

import torch
from torch.optim.adamw import adamw

from harness import cpu_megatron  # noqa: F401

# isort: split
from megatron.core import optimizer, tensor_parallel
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.optimizer import distrib_optimizer


class FusedAdam(torch.optim.Optimizer):
    """This is torch's AdamW with the state of Apex's FusedAdam, which counts steps for
    each group.

    Megatron's own fallback, `torch.optim.AdamW`, cannot load a distributed optimizer's checkpoint.
    """

    def __init__(self, params, *, adam_w_mode=True, **defaults):
        if not adam_w_mode:
            raise ValueError("Only decoupled weight decay is implemented.")
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure=None):
        for group in filter(lambda group: group["params"], self.param_groups):
            weights = [weight for weight in group["params"] if weight.grad is not None]
            states = [self.state[weight] for weight in weights]
            for weight, state in zip(weights, states, strict=True):
                if not state:
                    state.update(
                        exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                    )
            taken = group.get("step", 0)
            adamw(
                [_local(weight) for weight in weights],
                [_local(weight.grad) for weight in weights],
                [_local(state["exp_avg"]) for state in states],
                [_local(state["exp_avg_sq"]) for state in states],
                [],
                [torch.tensor(float(taken)) for _ in weights],
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                **{name: group[name] for name in ("lr", "weight_decay", "eps")},
            )
            group["step"] = taken + 1


def _local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*arguments, **options):
        if options.get("device") == "cuda":
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


def _cuda_type(tensor, *arguments, **options):
    """The optimizer tells dtypes apart by names such as `torch.cuda.FloatTensor`."""
    result = torch._C.TensorBase.type(tensor, *arguments, **options)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


@contextlib.contextmanager
def _finished_at_once(*arguments, **options):
    """Ranks have on rare occasions crashed while asynchronous gloo collectives were in flight.

    Megatron still holds a handle until it waits, so its own state is that of an overlapped run.
    """
    with torch.distributed._coalescing_manager(*arguments, **options) as handle:
        yield handle
    handle.wait()
    handle.works.clear()


param_and_grad_buffer._coalescing_manager = _finished_at_once
warnings.filterwarnings("ignore", "Please use DTensor instead")
# `with torch.device(...)` caches the factories that it redirects, and must see the real ones.
importlib.import_module("torch.utils._device")._device_constructors()
torch.zeros, torch.ones, torch.tensor = map(_on_cpu, (torch.zeros, torch.ones, torch.tensor))
torch.Tensor.type = _cuda_type
# Two functions, since torch.compile has a rule for each.
torch.cuda.set_device, torch.cuda.synchronize = (lambda *_: None), (lambda *_: None)
torch.cuda.current_stream = lambda *_: None
tensor_parallel.model_parallel_cuda_manual_seed = torch.manual_seed
optimizer.Adam = distrib_optimizer.Adam = FusedAdam
optimizer.USING_PYTORCH_OPTIMIZER = False
distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_APEX_OPTIMIZER = True
# Megatron's queue is served by a new process, which imports everything again and outlives a killed
# rank. A synchronous save fills and empties it in the rank itself.
_writer = "megatron.core.dist_checkpointing.strategies.filesystem_async"
if importlib.util.find_spec(_writer):
    filesystem_async = importlib.import_module(_writer)
    filesystem_async._results_queue = queue.Queue()
    # Needs psutil, for a debug message.
    filesystem_async._process_memory = lambda: 0

if __name__ == "__main__":
    del sys.argv[0]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")

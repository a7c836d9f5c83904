"""Lets megatron-core's CPU-offloading optimizer take tensors on the CPU for those of a GPU."""

import contextlib
from unittest import mock

import torch
from megatron.core.optimizer import optimizer_config
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer


class _Offloaded(torch.Tensor):
    """This marks the result of `cpu()`, and whatever is computed from that."""

    is_cuda = False


@contextlib.contextmanager
def offloading_on_cpu():
    """An optimizer that is built in this block offloads some of its tensors, and keeps the rest.

    CUDA's streams do nothing from then on.
    """
    divide = HybridDeviceOptimizer._get_sub_optimizer_param_groups

    def divide_as_on_a_gpu(optimizer, fraction):
        with (
            mock.patch.object(torch.Tensor, "is_cuda", True),
            mock.patch.object(torch.Tensor, "cpu", lambda each: each.as_subclass(_Offloaded)),
            mock.patch.object(torch.Tensor, "pin_memory", lambda each: each),
        ):
            divided = divide(optimizer, fraction)
        for tensor in (tensor for group in divided[0] for tensor in group["params"]):
            tensor.__class__ = torch.Tensor
        return divided

    torch.cuda.current_stream = lambda *_: mock.Mock()
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    name = "_get_sub_optimizer_param_groups"
    with (
        mock.patch.object(HybridDeviceOptimizer, name, divide_as_on_a_gpu),
        mock.patch.object(optimizer_config, "is_te_min_version", lambda _: False),
        # megatron-core 0.16 would otherwise refuse its own shards of fp32 parameters.
        torch.no_grad(),
    ):
        yield

"""This module makes the tensors of the tests that run on an accelerator."""

import torch


def noise(*shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def to_host(state):
    return {name: tensor.cpu() for name, tensor in state.items()}


def to_device(state, device):
    """Returns copies on a device, whose last kernel may still be queued."""
    return {name: tensor.to(device).clone() for name, tensor in state.items()}

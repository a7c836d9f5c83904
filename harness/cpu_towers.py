"""Importing this module keeps the towers that mcore-bridge moves to a GPU on the CPU."""

import torch

_to = torch.nn.Module.to


def _to_cpu(module, *arguments, **options):
    return _to(module, *arguments, **{k: "cpu" if v == "cuda" else v for k, v in options.items()})


torch.nn.Module.to = _to_cpu

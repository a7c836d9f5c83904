"""This package gives access to the state that an optimizer keeps for each parameter.

`base.py` has the interface, and each other module serves one framework. None of them copies the
moments or passes a message: a save reads the optimizer's own memory, and a load fills it.
"""

from collections.abc import Container
from typing import Any

import torch

from dcp_hf.training.optimizers.base import OptimizerState, ParameterState
from dcp_hf.training.optimizers.megatron import MegatronOptimizers, is_megatron_optimizer
from dcp_hf.training.optimizers.pytorch import TorchOptimizers

__all__ = ["OptimizerState", "ParameterState", "state_of"]


def state_of(value: object, in_model: Container[int]) -> OptimizerState | None:
    """Returns access to the optimizers in one of the caller's values, or None if it has none."""
    listed = value if isinstance(value, list | tuple) else [value]
    if listed and all(map(is_megatron_optimizer, listed)):
        return MegatronOptimizers(listed, in_model)
    optimizers = _torch_optimizers(value)
    return TorchOptimizers(optimizers, in_model) if optimizers else None


def _torch_optimizers(value: object) -> list[Any]:
    """Returns the optimizers in a list or in a trainer's wrapper, which is an optimizer too."""
    if isinstance(value, list | tuple):
        found = list(map(_torch_optimizers, value))
        return [each for inner in found for each in inner] if all(found) else []
    if not isinstance(value, torch.optim.Optimizer):
        return []
    inner = getattr(value, "optimizers", None) or getattr(value, "optimizer", None)
    return _torch_optimizers(inner) or [value]

"""Finds the values of a state dict that are training state, and so have no place among weights."""

import re
from collections.abc import Container, Iterator

import torch

from dcp_hf.state_dict.signature import Items
from dcp_hf.state_dict.values import Resolved

NOT_WEIGHTS = (
    "A Hugging Face folder holds a model's weights and nothing else. Optimizer state, schedulers, "
    "counters and random states belong in an ordinary DCP checkpoint beside it, as in "
    "dcp.save(training_state, checkpoint_id=other_folder). Leave these out, or if they are weights "
    'after all, pass HFSavePlanner(layout="plain"):'
)
# What torch's and Megatron's optimizers call their state.
_OPTIMIZER = {"exp_avg", "exp_avg_sq", "momentum_buffer", "fp32_param", "param_groups"}
# What trainers call the rest of theirs, at the top of a state dict.
_TRAINING = re.compile(
    r"((global|current|train|num|n)_)?(step|iter|iteration|epoch)s?"
    r"|(\w+_)?(rng|random_state|generator_state|seed)(_\w+)?"
    r"|(lr_)?schedulers?|lr|learning_rate|(grad_)?scaler|(best_)?loss(_scale)?"
    r"|optim(izer)?s?(_state)?|data_?loader|train(er|ing)?_state|consumed_\w+"
)


def optimizer_state(items: Items) -> Iterator[str]:
    names = (".".join(path) for path, _ in items)
    return (name for name in names if not _OPTIMIZER.isdisjoint(name.split(".")))


def training_state(plain: Items, items: Items, stored: Container[str]) -> Iterator[str]:
    """Yields those `plain` tensors among `items` that are not `stored`, and look like state.

    A weight has a module's path in its name, unless it belongs to the model's top module. Integers
    and scalars without such a path are no weights if they lie outside the model's own dict.
    """
    models = {path[:-1] for path, _ in items if "." in path[-1]}
    for path, value in plain:
        *outer, key = path
        name = ".".join(path)
        # A module may have any name, but an optimizer names its state after the weights.
        is_weight = key.endswith((".weight", ".bias")) and "optim" not in name
        if is_weight or key in stored or name in stored or not (described := _described(value)):
            continue
        dtype, dimensions = described
        apart = "." not in key and bool(models) and path[:-1] not in models
        beside = "." not in key and path[:-1] in models and bool(stored)
        # Within a module, such a name may be a parameter's, as a quantizer's learned step is.
        top, *inner = key.split(".")
        words = [*outer, top, *(inner if stored and not dtype.is_floating_point else ())]
        if (
            any(map(_TRAINING.fullmatch, words))
            or (apart and not dimensions)
            or ((apart or beside) and not dtype.is_floating_point)
        ):
            yield name


def _described(value: object) -> tuple[torch.dtype, int] | None:
    """Returns a plain tensor's dtype and number of dimensions, and None for any other value."""
    if isinstance(value, Resolved):
        local_tensors = [target for target in value.local_tensors if target.shards]
        return (
            (local_tensors[0].tensor.dtype, len(local_tensors[0].shards[0].shape))
            if local_tensors
            else None
        )
    return (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else None

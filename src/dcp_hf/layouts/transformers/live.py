"""This module finds the transformers models in a planner's `model`, inside whatever wraps them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dcp_hf.layouts.transformers.initial import Attribute, is_pretrained
from dcp_hf.requirements import check_version

_PARALLEL_WRAPPERS = (
    "FSDPModule",
    "FullyShardedDataParallel",
    "DistributedDataParallel",
    "MegatronFSDP",
    "FsdpModule",
)


class Member(NamedTuple):
    """A `Member` is one of a model's parameters or buffers."""

    # The name within the transformers model, including what wrappers have added to it.
    name: str
    attribute: Attribute
    # Whether the tensor is in the state dict.
    persistent: bool
    # Whether transformers has initialized its module, which it does not on the meta device.
    initialized: bool


def stages_of(model: object) -> list[torch.nn.Module]:
    """Returns the root modules of a module, of a `PipelineStage` or of a list of either."""
    stages = model if isinstance(model, Sequence) else [model]
    roots = (s if isinstance(s, torch.nn.Module) else getattr(s, "submod", None) for s in stages)
    return [root for root in roots if isinstance(root, torch.nn.Module)]


def modules_in(model: object) -> list[torch.nn.Module]:
    """Returns every module of every stage of the model."""
    return [module for stage in stages_of(model) for module in stage.modules()]


def manages_parameters(model: object) -> bool:
    """Returns whether DDP or FSDP manages the parameters, so that none can be replaced."""
    kinds = {base.__name__ for kind in set(map(type, modules_in(model))) for base in kind.__mro__}
    return not kinds.isdisjoint(_PARALLEL_WRAPPERS)


def is_megatron_model(model: object) -> bool:
    """Returns whether any module of the model is one of megatron-core's."""
    modules = (module for stage in stages_of(model) for module in stage.modules())
    return any(hasattr(type(module), "sharded_state_dict") for module in modules)


def transformers_models(model: object) -> list[Any]:
    """Returns the outermost transformers models in `model`, leaving out a Megatron model's
    towers.
    """
    models, inner = [], set[torch.nn.Module]()
    for module in () if is_megatron_model(model) else modules_in(model):
        if module not in inner and is_pretrained(module):
            check_version("transformers")
            models.append(module)
            inner.update(module.modules())
    return models


def members_of(
    model: torch.nn.Module, prefix: str = "", in_initialized: bool = False
) -> Iterator[Member]:
    """Yields every parameter and buffer of a module and its submodules.

    `in_initialized` says that the module is inside a transformers model that has been initialized.
    """
    flagged = bool(vars(model).get("_is_hf_initialized"))
    in_initialized = in_initialized or (flagged and is_pretrained(model))
    for name, tensor in (*model._parameters.items(), *model._buffers.items()):
        if tensor is not None:
            persistent = name not in model._non_persistent_buffers_set
            yield Member(
                prefix + name, Attribute(model, name), persistent, in_initialized or flagged
            )
    for name, child in model._modules.items():
        if child is not None:
            yield from members_of(child, f"{prefix}{name}.", in_initialized)


def members_beside(model: object) -> Iterator[Member]:
    """Yields the tensors that lie in no transformers model, such as a wrapper's value head."""
    inner = {module for outer in transformers_models(model) for module in outer.modules()}
    for stage in (stage for stage in stages_of(model) if stage not in inner):
        yield from (member for member in members_of(stage) if member.attribute.module not in inner)


def declared_ties(model: Any) -> dict[str, str]:
    """Returns, for each tensor that the model's config ties, the name that it is tied to."""
    try:
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
    except ValueError:  # A pipeline stage or a wrapper has taken one of the names away.
        return dict(model.all_tied_weights_keys)

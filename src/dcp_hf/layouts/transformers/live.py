"""The transformers model that a planner is given as `model`, inside whatever wraps it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dcp_hf.layouts.transformers.initial import Attribute, is_pretrained
from dcp_hf.requirements import check_version

_MANAGERS = ("FSDPModule", "FullyShardedDataParallel", "DistributedDataParallel")


class Member(NamedTuple):
    """One of a model's parameters or buffers."""

    # Its name within the transformers model, with what wrappers have added to it.
    name: str
    attribute: Attribute
    # Whether it is in the state dict.
    persistent: bool
    # Whether transformers has initialized its module, which it does not on the meta device.
    initialized: bool


def stages_of(model: object) -> list[torch.nn.Module]:
    """Lists the root modules of a module, a `PipelineStage` or a list of either."""
    stages = model if isinstance(model, Sequence) else [model]
    roots = (s if isinstance(s, torch.nn.Module) else getattr(s, "submod", None) for s in stages)
    return [root for root in roots if isinstance(root, torch.nn.Module)]


def modules_in(model: object) -> list[torch.nn.Module]:
    return [module for stage in stages_of(model) for module in stage.modules()]


def manages_parameters(model: object) -> bool:
    """Tells whether DDP or FSDP has taken hold of the parameters, so that none can be replaced."""
    kinds = {base.__name__ for kind in set(map(type, modules_in(model))) for base in kind.__mro__}
    return not kinds.isdisjoint(_MANAGERS)


def is_megatron_model(model: object) -> bool:
    modules = (module for stage in stages_of(model) for module in stage.modules())
    return any(hasattr(type(module), "sharded_state_dict") for module in modules)


def transformers_models(model: object) -> list[Any]:
    """Lists the outermost transformers models in `model`. A Megatron model's towers are not."""
    found, inner = [], set[torch.nn.Module]()
    for module in () if is_megatron_model(model) else modules_in(model):
        if module not in inner and is_pretrained(module):
            check_version("transformers")
            found.append(module)
            inner.update(module.modules())
    return found


def members_of(model: torch.nn.Module, prefix: str = "", owner: bool = False) -> Iterator[Member]:
    """Yields every parameter and buffer. `owner` is whether the enclosing model is initialized."""
    flagged = bool(vars(model).get("_is_hf_initialized"))
    owner = owner or (flagged and is_pretrained(model))
    for name, tensor in (*model._parameters.items(), *model._buffers.items()):
        if tensor is not None:
            persistent = name not in model._non_persistent_buffers_set
            yield Member(prefix + name, Attribute(model, name), persistent, owner or flagged)
    for name, child in model._modules.items():
        if child is not None:
            yield from members_of(child, f"{prefix}{name}.", owner)


def members_beside(model: object) -> Iterator[Member]:
    """Yields the tensors that lie in no transformers model, such as a wrapper's value head."""
    inner = {module for each in transformers_models(model) for module in each.modules()}
    for stage in (stage for stage in stages_of(model) if stage not in inner):
        yield from (each for each in members_of(stage) if each.attribute.module not in inner)


def declared_ties(model: Any) -> dict[str, str]:
    """Maps each tensor that the model's config ties to the one that it is tied to."""
    try:
        return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
    except ValueError:  # A pipeline stage or a wrapper has taken one of the names away.
        return dict(model.all_tied_weights_keys)

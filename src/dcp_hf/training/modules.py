"""This module readies the modules that a trainer holds for a `StepIO`.

It gives memory to those on the meta device, and presents whatever lies beside the transformers
model so that it is resharded like the model's own tensors.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.transformers.initial import is_pretrained
from dcp_hf.layouts.transformers.live import transformers_models
from dcp_hf.lora.wrappers import is_peft
from dcp_hf.training.model import Beside
from dcp_hf.training.step_io import StepIO

# torch.compile and activation checkpointing add these to a path.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def tensors_of(module: torch.nn.Module, recurse: bool = True) -> Iterator[torch.Tensor]:
    """Yields the module's parameters and buffers."""
    return chain(module.parameters(recurse), module.buffers(recurse=recurse))


def is_meta(module: torch.nn.Module) -> bool:
    """Returns whether any of the module's tensors has no memory."""
    return any(tensor.is_meta for tensor in tensors_of(module))


def reshard(module: torch.nn.Module) -> None:
    """Puts the shards back in place of the parameters that FSDP2 has gathered for an evaluation."""
    for each in module.modules():
        if isinstance(each, FSDPModule):
            each.reshard()


def _allocate(module: torch.nn.Module, device: torch.device, offload: bool) -> None:
    """Gives memory to the module's meta tensors.

    Unlike `to_empty`, it keeps the other tensors' values and every tensor's identity, on which ties
    and optimizers rest. The memory holds NaNs, by which a load knows what is still to be set.
    """
    if not (empty := [tensor for tensor in tensors_of(module) if tensor.is_meta]):
        return
    for tensor in empty:
        on_host = offload and isinstance(tensor, DTensor)
        memory = torch.empty_like(tensor, device="cpu" if on_host else device)
        memory.fill_(torch.nan if memory.is_floating_point() else 0)
        if isinstance(tensor, torch.nn.Parameter):
            memory = torch.nn.Parameter(memory, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, memory)
    # FSDP2 holds views of its shards, which it renews in this call.
    for each in module.modules():
        if isinstance(each, FSDPModule):
            each._apply(lambda tensor: tensor, recurse=False)  # type: ignore[no-untyped-call]


def allocate(
    root: torch.nn.Module, model: torch.nn.Module, device: torch.device, *, offload: bool = False
) -> None:
    """Gives memory to all of `root`, and initializes what had none outside `model`.

    With `offload`, FSDP2's shards go to the host.
    """
    inner = set(model.modules())
    empty: dict[str, Any] = {
        name or type(module).__name__: module
        for name, module in root.named_modules()
        if module not in inner and any(each.is_meta for each in tensors_of(module, recurse=False))
    }
    # A second pretrained model would otherwise get random weights.
    pretrained = {module for other in transformers_models(root) for module in other.modules()}
    if unknown := [
        name
        for name, module in empty.items()
        if module in pretrained or not hasattr(module, "reset_parameters")
    ]:
        heading = (
            "These modules are on the meta device, and neither the source nor a reset_parameters "
            "method gives their values. Build them with memory:"
        )
        raise Error(listing(heading, unknown))
    _allocate(root, device, offload)
    for module in empty.values():
        module.reset_parameters()


def find_model(root: torch.nn.Module, name: str | None = None) -> torch.nn.Module:
    """Returns the transformers model in `root`, with PEFT's wrapper; or `root` if it has none."""
    if name:
        try:
            return root.get_submodule(name)
        except AttributeError:
            raise Error(
                f"{type(root).__name__} has no module {name}: correct model_name."
            ) from None
    found, inner = dict[str, torch.nn.Module](), set[torch.nn.Module]()
    for path, module in root.named_modules():
        is_model = is_pretrained(module) or hasattr(type(module), "get_base_model")
        if is_model and module not in inner:
            found[path] = module
            inner.update(module.modules())
    if len(found) > 1:
        heading = "Each of these could be the checkpoints' model. Name one, as in model_name=...:"
        raise Error(listing(heading, found))
    return next(iter(found.values()), root)


def check_kind(model: torch.nn.Module) -> None:
    """Raises if the model has an adapter that a step cannot hold."""
    found = (vars(module).get("peft_config") for module in model.modules())
    configs: Mapping[str, Any] = next(filter(None, found), {})
    if kinds := sorted({config.peft_type.value for config in configs.values()} - {"LORA"}):
        raise Error(
            f"The model has a {' and a '.join(kinds)} adapter, and dcp-hf saves only LoRA: use the "
            "trainer's own checkpoints."
        )


def check_loadable(model: torch.nn.Module, has_source: bool, *, resumes: bool) -> None:
    """Raises if nothing would fill a model that was built on the meta device."""
    if not (has_source or (resumes and not is_peft(model))):
        raise Error(
            "The model was built on the meta device, and has no weights: name the checkpoint to "
            'take them from, as in source="Qwen/Qwen3-8B".'
        )


def use_live_config(io: StepIO, model: torch.nn.Module) -> None:
    """Has saves write the model's whole config, with the labels and token ids that trainers set.

    The source's config stays if it describes another model, as one with towers that this one lacks.
    """
    given, models = io.options.config, transformers_models(model)
    if given is not None or is_peft(model) or len(models) != 1 or not io.source:
        return
    if io.source._open_as_source().config.get("model_type") == models[0].config.model_type:
        io.options = replace(io.options, config=models[0].config)


def with_tensors_beside(model: torch.nn.Module, root: torch.nn.Module) -> Any:
    """Returns the `state["model"]` that also has the tensors of `root` outside `model`."""
    reshard(root)
    inner, holders = set(map(id, tensors_of(model))), torch.nn.ModuleDict()
    for path, module in root.named_modules():
        holder = torch.nn.Module()
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if not (
                tensor is None or id(tensor) in inner or name in module._non_persistent_buffers_set
            ):
                inner.add(id(tensor))
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                (holder._parameters if is_parameter else holder._buffers)[name] = tensor
        if holder._parameters or holder._buffers:
            # Without dots, no part of the path is taken for one of the model's modules.
            parts = (part for part in path.split(".") if part not in _WRAPPERS)
            holders["/" + "/".join(parts)] = holder
    return [model, Beside(holders)] if holders else model

"""This module serves the parameters of Megatron-FSDP, in both of its versions, around any model.

Megatron-FSDP packs parameters into flat buckets, and cuts each bucket evenly. A rank therefore has
one range of a parameter's elements, of any length. That range of the *main weights*, which the
optimizer updates, is the local tensor of a DTensor whose placements do not show where it starts.

Loads and saves use the main weights. The *compute weights* are derived from them, and are gathered
from all ranks before they are used.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from dcp_hf.errors import Error
from dcp_hf.tensors import transformer_engine
from dcp_hf.tensors.instances import instances_of
from dcp_hf.tensors.local import LocalTensor, addressable

# These classes own the buffers, in version 1 and in version 2.
_MANAGERS = {
    "megatron_fsdp": "MegatronFSDP",
    "experimental.parameter_group": "FsdpParameterGroup",
}
# The package is part of megatron-core, and is also published by itself.
_PACKAGES = ("megatron.core.distributed.fsdp.src.megatron_fsdp", "megatron_fsdp")


class FlatShard(NamedTuple):
    """A `FlatShard` says which elements of a parameter an FSDP gives to this rank."""

    # The DTensor whose local tensor has those elements.
    sharded: DTensor
    # The parameter before FSDP cut it. Tensor parallelism has already done so.
    unsharded: torch.Tensor
    elements: range


def flat_shard(label: str, parameter: torch.Tensor) -> FlatShard | None:
    """Returns this rank's part of a parameter, or None unless Megatron-FSDP has sharded it."""
    if (manager := _manager(parameter)) is None:
        return None
    if hasattr(manager, "fsdp_parameters"):
        return _in_group(manager, parameter)
    sharded: Any = parameter
    if not hasattr(sharded, "orig_param"):
        return None
    unsharded, memory = sharded.orig_param, sharded._local_tensor
    whole = getattr(unsharded, "_local_tensor", unsharded)
    if transformer_engine.is_quantized(whole) and not memory.is_floating_point():
        raise Error(
            f"{label} is in FP8 under Megatron-FSDP and has no main weights, so its values cannot "
            "be reached. Load it before the model is wrapped, or build it without fp8_param."
        )
    # A gather that is under way may still write to the memory, if there are no main weights.
    pipeline = manager.all_gather_pipeline
    for bucket in list(pipeline.param_gather_event_map):
        pipeline.wait_bucket_ready(*bucket)
    start = sharded.megatron_fsdp_slice.start if 0 < memory.numel() < whole.numel() else 0
    return FlatShard(sharded, unsharded, range(start, start + memory.numel()))


def _in_group(group: Any, parameter: torch.Tensor) -> FlatShard:
    """Returns the flat shard of a parameter of version 2, which may be gathered at present."""
    number, pair = next(
        (number, pair)
        for number, pair in enumerate(group.fsdp_parameters)
        if parameter is pair.sharded or parameter is pair.unsharded
    )
    owned = group.main_weight._get_owned_range(number)
    start, length = (owned.tensor_relative_offset, owned.numel) if owned else (0, 0)
    return FlatShard(pair.sharded, pair.unsharded, range(start, start + length))


def _manager(parameter: torch.Tensor) -> Any:
    """Returns the object that owns a parameter's buffers, or None."""
    held = vars(parameter)
    if group := held.get("_mfsdp_parameter_group"):
        return group()
    return held.get("_megatron_fsdp_model")


def update_compute_weights(loaded: Iterable[LocalTensor]) -> None:
    """Makes the next forward pass use the main weights that a load has put in these tensors."""
    managers, detached = dict[Any, None](), set[int]()
    for tensor in (local.dtensor for local in loaded if local.dtensor is not None):
        if manager := _manager(tensor):
            managers[manager] = None
        elif not isinstance(tensor, torch.nn.Parameter):
            detached.add(_memory(tensor))
    # The values of `model.state_dict()` do not refer to their parameters.
    if detached and (kinds := set(_manager_classes())):
        found = instances_of(kinds, lambda each: not detached.isdisjoint(_memories(each)))
        managers.update(dict.fromkeys(found))
    for manager in managers:
        if hasattr(manager, "fsdp_parameters"):
            manager.bind_sharded_parameters()
            manager.release_unsharded_storage()
            manager.sync_model_weight_from_main_weight()
        else:
            # This drops the weights that have been gathered for the next forward pass.
            manager.synchronize_param_gather()
            manager.install_optimized_model_weights()


def _manager_classes() -> Iterator[type]:
    """Yields the classes of `_MANAGERS` that this process has imported."""
    for package in _PACKAGES:
        for name, kind in _MANAGERS.items():
            if module := sys.modules.get(f"{package}.{name}"):
                yield getattr(module, kind)


def _memories(manager: Any) -> list[int]:
    """Returns the memory of all main weights of a manager, which has none if it failed to build."""
    if buffer := getattr(manager, "param_and_grad_buffer", None):
        return [_memory(parameter) for _, parameter in buffer.optimizer_named_parameters]
    return [_memory(pair.sharded) for pair in getattr(manager, "fsdp_parameters", ())]


def _memory(dtensor: Any) -> int:
    """Returns a key that a DTensor shares with its detached aliases, and with its bucket."""
    local = dtensor._local_tensor
    return int(local.untyped_storage()._cdata) if addressable(local) else id(local)

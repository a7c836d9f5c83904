"""This module brings an optimizer's master weights in line with parameters that were loaded.

A mixed-precision optimizer copies the parameters when it is built, and each step writes its copies
back over them. Without this update, the first step after a load would undo the load.
Under Megatron-FSDP a load fills the masters themselves, and the compute weights follow.

A state dict does not lead to everything that is needed. Only Megatron's distributed optimizer knows
which range of a parameter its master stands for, and a detached tensor does not refer to its
parameter. Those are found among the objects that the garbage collector lists.
"""

import sys
from collections.abc import Iterator, Sequence, Set
from itertools import chain
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dcp_hf.tensors import transformer_engine
from dcp_hf.tensors.instances import instances_of
from dcp_hf.tensors.local import LocalTensor, addressable
from dcp_hf.tensors.megatron_fsdp import update_compute_weights
from dcp_hf.tensors.pytorch import local_part

# Half of the gap between neighboring FP8 (e4m3) values, and the least gap, relative to amax.
_FP8_RELATIVE, _FP8_LEAST = 2.0**-4, 2.0**-17
_WHOLE = slice(None)
# Megatron's optimizers list the model's own parameters under these names.
_GROUPS = ("float16_groups", "model_float16_groups", "model_fp32_groups")


def update_masters(local_tensors: Sequence[LocalTensor]) -> None:
    """Updates every copy from which an optimizer would set these tensors' parameters."""
    search, quantized = False, []
    with torch.inference_mode(False), torch.no_grad():
        for local in local_tensors:
            parameter = local.tensor if local.parameter is None else local.parameter
            if getattr(parameter, "main_param_sharded", False):
                search = True
            elif (master := getattr(parameter, "main_param", None)) is not None:
                _update(local_part(master), local_part(parameter))
            elif hasattr(parameter, "main_grad") and parameter.dtype == torch.float32:
                # It has no master, but an offloading optimizer has a copy of it.
                search = True
            elif not isinstance(parameter, torch.nn.Parameter) and local.parameter is None:
                # These are a Megatron model's tensors, but as its state_dict() detaches them.
                search |= "self_attention.linear_" in local.label
                if local.staged and transformer_engine.is_quantized(parameter):
                    quantized.append(parameter)
        if search:
            _update_optimizers({_memory(local.tensor) for local in local_tensors})
        if quantized:
            _update_initial_values(quantized)
        update_compute_weights(local_tensors)


def _update_optimizers(loaded: Set[int]) -> None:
    """Updates the masters that Megatron's optimizers keep of the parameters in `loaded` memory."""
    if (module := sys.modules.get("megatron.core.optimizer.optimizer")) is None:
        return

    def has_loaded(optimizer: Any) -> bool:
        held = vars(optimizer)
        groups = (group for name in _GROUPS for group in held.get(name, ()))
        offloaded = getattr(held.get("optimizer"), "param_to_inner_param", ())
        return any(_memory(each) in loaded for each in chain(*groups, offloaded))

    for optimizer in instances_of([module.MegatronOptimizer], has_loaded):
        held = vars(optimizer)
        for parameter, master in paired(held, "float16_groups", "fp32_from_float16_groups"):
            if _memory(parameter) in loaded:
                _update(master, parameter)
        for tensor, copy in getattr(held.get("optimizer"), "param_to_inner_param", {}).items():
            if isinstance(tensor, torch.nn.Parameter) and _memory(tensor) in loaded:
                _update(copy, tensor)
        masters = dict(paired(held, "model_float16_groups", "shard_fp32_from_float16_groups"))
        for parameter, shard in chain(
            paired(held, "model_float16_groups", "shard_float16_groups"),
            paired(held, "model_fp32_groups", "shard_fp32_groups"),
        ):
            if _memory(parameter) in loaded:
                _update_shard(optimizer, parameter, shard, masters.get(parameter))


def paired(held: dict[str, Any], *names: str) -> Iterator[tuple[Any, ...]]:
    """Yields the matching entries of two of an optimizer's lists of groups, if it has them."""
    return zip(*(chain(*held.get(name, ())) for name in names), strict=False)


def _update_shard(
    optimizer: Any, parameter: torch.Tensor, shard: torch.Tensor, master: torch.Tensor | None
) -> None:
    """Updates a distributed optimizer's masters for `shard`, this rank's range of `parameter`."""
    owned = optimizer._get_model_param_range_map(parameter)["param"]
    elements, inner = slice(owned.start, owned.end), optimizer.optimizer
    if master is not None:
        _update(master, parameter, elements)
        shard = master
    if (offloaded := getattr(inner, "param_to_inner_param", None)) is not None:
        _update(offloaded[shard], parameter, elements)
        return
    # A precision-aware Adam may keep only the bits that bf16 lacks, which cannot undo a load.
    state = inner.state.get(shard, {}).get("master_param")
    if state is not None and state.is_floating_point():
        state = inner.get_unscaled_state(shard, "master_param")
        _update(state, parameter, elements)
        inner.set_scaled_state(shard, "master_param", state)


def _update_initial_values(tensors: Sequence[torch.Tensor]) -> None:
    """Updates the values that Transformer Engine keeps for an optimizer that is yet to be built."""
    loaded = {_memory(tensor) for tensor in tensors}

    def has_initial_value(parameter: Any) -> bool:
        kept = getattr(parameter, "_high_precision_init_val", None) is not None
        return kept and _memory(getattr(parameter, "_local_tensor", parameter)) in loaded

    for parameter in instances_of({DTensor, *map(type, tensors)}, has_initial_value):
        _update(parameter._high_precision_init_val, getattr(parameter, "_local_tensor", parameter))


def _update(master: torch.Tensor, parameter: torch.Tensor, elements: slice = _WHOLE) -> None:
    """Sets the master to the parameter's `elements`, unless it already rounds to them.

    Such a master is left alone because it may have just come from the optimizer's own checkpoint,
    with more bits than the parameter has.
    """
    if not master.untyped_storage().nbytes():
        return
    quantized = transformer_engine.is_quantized(parameter)
    values = transformer_engine.dequantize(parameter) if quantized else parameter.detach()
    values = values.reshape(-1)[elements].view_as(master).to(master.device)
    if not quantized:
        torch.where(master.to(values.dtype) == values, master, values.to(master.dtype), out=master)
    elif not torch.allclose(
        master.float(), values, rtol=_FP8_RELATIVE, atol=_FP8_LEAST * float(values.abs().max())
    ):
        master.copy_(values)


def _memory(tensor: Any) -> int:
    """Returns an address that a parameter shares with its detached aliases and its views."""
    if transformer_engine.is_quantized(tensor):
        buffers = (getattr(tensor, name, None) for name in ("_data", "_rowwise_data"))
        return next((each.data_ptr() for each in buffers if each is not None), id(tensor))
    return tensor.untyped_storage().data_ptr() if addressable(tensor) else id(tensor)

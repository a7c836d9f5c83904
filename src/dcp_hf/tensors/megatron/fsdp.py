"""This module makes local tensors of a megatron-core model under Megatron-FSDP or FSDP2.

Under either, `sharded_state_dict` fails or is wrong: it takes a rank's few rows for a whole
tensor-parallel shard, and halves them into gate and up. So the model is asked while its parameters
are replaced by meta tensors of their unsharded shapes. The windows that it describes are then cut
to the elements that this rank holds.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from dcp_hf.errors import Error
from dcp_hf.tensors import megatron_fsdp
from dcp_hf.tensors.local import LocalTensor, Shard, addressable
from dcp_hf.tensors.megatron.loaded_rows import loaded_rows
from dcp_hf.tensors.megatron.owners import Owner
from dcp_hf.tensors.megatron.shards import from_megatron
from dcp_hf.tensors.megatron_fsdp import FlatShard
from dcp_hf.tensors.pytorch import from_torch, local_part

_REMEDY = "Load it before the model is wrapped, or use DDP with the distributed optimizer."


def flat_shard(label: str, module: torch.nn.Module, attribute: str) -> FlatShard | None:
    """Returns this rank's part of a module's parameter, or None unless an FSDP has sharded it."""
    # The module may have the gathered parameter. These hooks put back the sharded one.
    for hook in _fsdp_hooks(module):
        hook(module, "", True)
    if (parameter := module._parameters.get(attribute)) is None:
        return None
    if shard := megatron_fsdp.flat_shard(label, parameter):
        return shard
    if not isinstance(parameter, DTensor):
        return None
    if not addressable(parameter._local_tensor):
        raise Error(f"{label} is quantized under FSDP2, which cannot be mapped. {_REMEDY}")
    windows = [w for local in from_torch(label, parameter) for w in local.shards[0].windows]
    flat = [window.flat(parameter.shape) for window in windows]
    if len(flat) > 1 or any(axis.step > 1 for window in flat for axis in window.axes):
        raise Error(
            f"{label} has the placements {parameter.placements}, and only rows that follow one "
            "another can be mapped: let FSDP2 shard its first dimension."
        )
    start = flat[0].start[0] if flat else 0
    return FlatShard(parameter, parameter, range(start, start + parameter._local_tensor.numel()))


def _fsdp_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    hooks = module._state_dict_pre_hooks.values()
    return [hook for hook in hooks if "fsdp" in getattr(hook, "__module__", "")]


@contextmanager
def unsharded(chunk: torch.nn.Module) -> Iterator[None]:
    """Gives a chunk, for the time of the block, the parameter shapes that it had before FSDP."""
    shards = [
        (module, attribute, shard)
        for name, module in chunk.named_modules()
        for attribute in module._parameters
        if (shard := flat_shard(f"{name}.{attribute}", module, attribute))
    ]
    stand_ins = {id(shard.sharded): _stand_in(shard) for _, _, shard in shards}
    with ExitStack() as undo:
        for module, attribute, shard in shards:
            undo.callback(module._parameters.update, {attribute: module._parameters[attribute]})
            module._parameters[attribute] = stand_ins[id(shard.sharded)]
        for module in filter(_fsdp_hooks, chunk.modules() if shards else ()):
            undo.callback(vars(module).update, _state_dict_pre_hooks=module._state_dict_pre_hooks)
            module._state_dict_pre_hooks = OrderedDict()
        yield


def _stand_in(shard: FlatShard) -> torch.nn.Parameter:
    """Returns a parameter without data, with the attributes that Megatron gave the real one."""
    stand_in = torch.nn.Parameter(_on_meta(shard), requires_grad=False)
    vars(stand_in).update({k: v for k, v in vars(shard.unsharded).items() if k[0] != "_"})
    return stand_in


def _on_meta(shard: FlatShard) -> torch.Tensor:
    return torch.empty(shard.unsharded.shape, dtype=shard.sharded.dtype, device="meta")


def held_part(entry: Any, owner: Owner, shard: FlatShard) -> tuple[range, list[Shard]]:
    """Returns which of this rank's elements an entry describes, and the shards that they make."""
    whole = owner.part_of(_on_meta(shard))
    described = from_megatron(entry, whole)
    if described.staged or not whole.is_contiguous():
        raise Error(
            f"{entry.key} is rearranged by its module's sharded_state_dict(), as the legacy "
            f"GroupedMLP's weights are, so FSDP's part of it cannot be mapped. {_REMEDY}"
        )
    offset, held = int(whole.storage_offset()), shard.elements
    start = max(held.start, offset)
    stop = max(start, min(held.stop, offset + whole.numel()))
    shards = [each.within(range(start - offset, stop - offset)) for each in described.shards]
    return range(start - held.start, stop - held.start), shards


def from_flat_shard(
    label: str, shard: FlatShard, elements: range, shards: list[Shard]
) -> LocalTensor:
    """Returns the local tensor for a result of `held_part`."""
    parameter = shard.sharded
    memory = local_part(parameter).detach().view(-1)[elements.start : elements.stop]
    return LocalTensor(label, memory, shards, parameter, loaded_rows(parameter), parameter)

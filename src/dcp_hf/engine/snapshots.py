"""This module copies a state dict to host memory for an async save, so that training can go on.

All tensors go into one buffer, which the next save uses again (see `leases.py`).
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from dcp_hf.engine.buffers import CACHE_LINE, aligned
from dcp_hf.engine.devices import copy_to_host, wait_for_devices
from dcp_hf.engine.leases import Lease, lease_snapshot_buffer
from dcp_hf.state_dict.megatron import check_gathered
from dcp_hf.state_dict.values import Path, Resolved, Resolver, flatten, is_megatron
from dcp_hf.tensors.fp8 import DequantizedTensor
from dcp_hf.tensors.local import LocalTensor, check_allocated, local_view
from dcp_hf.tensors.megatron.shards import is_bookkeeping


@dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot(Resolved):
    """A `Snapshot` is the copy of one value of a state dict. It does not refer to the model."""

    lease: Lease
    # The settings of the model's LoRA adapters, which can no longer be looked up in the model.
    adapters: Any


@dataclass(frozen=True)
class FailedSnapshot:
    """A `FailedSnapshot` takes the place of a state dict's values, and raises during the save.

    Raised at once, the error would leave the other ranks waiting for this one.
    """

    error: Exception

    def __create_write_items__(self, name: str, value: object) -> NoReturn:
        raise self.error


@torch.inference_mode(False)
@torch.no_grad()
def snapshot(
    state_dict: Mapping[str, Any], describe_adapters: Callable[[list[object]], object]
) -> dict[str, Any]:
    """Returns a dict with the same nesting, whose values can be pickled and are safe from training.

    `describe_adapters` is given the state dict's values. Its result becomes `Snapshot.adapters`.
    """
    try:
        return _snapshot(state_dict, describe_adapters)
    except Exception as error:
        return {"failed": FailedSnapshot(error)}


def _snapshot(
    state_dict: Mapping[str, Any], describe_adapters: Callable[[list[object]], object]
) -> dict[str, Any]:
    items, resolver = list(flatten(state_dict)), Resolver()
    check_gathered(value for _, value in items)
    resolved = {
        path: resolver.resolve(path[-1], value)
        for path, value in items
        if isinstance(value, torch.Tensor | Resolved) or is_megatron(value)
    }
    tensors = dict.fromkeys(local for value in resolved.values() for local in value.local_tensors)
    with _copying_to_host(list(tensors)) as (copies, lease):
        adapters = describe_adapters([value for _, value in items])
        return _nested(items, resolved, copies, lease, adapters)


def _nested(
    items: list[tuple[Path, Any]],
    resolved: Mapping[Path, Resolved],
    copies: Mapping[LocalTensor, LocalTensor],
    lease: Lease,
    adapters: object,
) -> dict[str, Any]:
    """Returns the snapshots of a flattened state dict's values, in the dict's own nesting."""
    result: dict[str, Any] = {}
    for path, value in items:
        if (original := resolved.get(path)) or not is_bookkeeping(path[-1], value):
            inner = result
            for key in path[:-1]:
                inner = inner.setdefault(key, {})
            # A value that is not a tensor becomes None. The save refuses it by its name alone.
            inner[path[-1]] = original and Snapshot(
                [copies[local] for local in original.local_tensors],
                original.megatron,
                original.model_settings,
                original.global_name,
                lease=lease,
                adapters=adapters,
            )
    return result


@contextmanager
def _copying_to_host(
    tensors: list[LocalTensor],
) -> Iterator[tuple[dict[LocalTensor, LocalTensor], Lease]]:
    """Yields the copy of each tensor, and the lease on the buffer that holds them all.

    Copies from devices are all queued on entry, and are waited for only on exit.
    """
    check_allocated(tensors)
    keys = list(map(_content_key, tensors))
    distinct = dict(zip(keys, tensors, strict=True))
    sources = [local.tensor for local in distinct.values()]
    # The optimizer's kernels may still be queued, on any stream.
    devices = wait_for_devices(sources)
    sizes = list(map(_size, distinct.values()))
    parts, lease = lease_snapshot_buffer(sizes, devices[0] if devices else None)
    memory, copies = dict(zip(distinct, parts, strict=True)), {}
    try:
        for key, local in distinct.items():
            copies[local] = _placed_in(memory[key], local)
            _queue_copy(local, copies[local])
        for key, local in zip(keys, tensors, strict=True):
            if local not in copies:
                copies[local] = _placed_in(memory[key], local)
        yield copies, lease
    finally:
        wait_for_devices(sources)


def _content_key(local: LocalTensor) -> Hashable:
    """Returns a key that is equal for tied weights, which are copied once."""
    return local.identity, local.tensor.dtype, *((s.slot, s.windows) for s in local.shards)


def _size(local: LocalTensor) -> int:
    """Returns the number of bytes that the tensor's copy takes in the buffer."""
    if fp8 := local.quantized():
        return sum(aligned(tensor.nbytes, CACHE_LINE) for tensor in fp8.tensors)
    numel = sum(window.numel for shard in local.shards for window in shard.windows)
    return aligned(numel * local.tensor.element_size(), CACHE_LINE)


def _placed_in(memory: torch.Tensor, local: LocalTensor) -> LocalTensor:
    """Returns a local tensor with the same shards as `local`, whose values lie in `memory`.

    There its windows follow one another, or else its FP8 data is followed by its scales.
    """
    if fp8 := local.quantized():
        parts = memory.split([aligned(tensor.nbytes, CACHE_LINE) for tensor in fp8.tensors])
        copied = fp8.copied_to(
            part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for part, tensor in zip(parts, fp8.tensors, strict=True)
        )
        empty = memory[:0].view(local.tensor.dtype)
        return DequantizedTensor(local.label, empty, local.shards, fp8=copied)
    shards, offset = [], 0
    for shard in local.shards:
        windows = []
        for window in shard.windows:
            windows.append(window.packed(offset))
            offset += window.numel
        shards.append(shard._replace(windows=tuple(windows), slot=0))
    tensor = memory.view(local.tensor.dtype)
    return LocalTensor(local.label, tensor, shards, loaded_rows=local.loaded_rows)


def _queue_copy(local: LocalTensor, placed: LocalTensor) -> None:
    """Copies the values of `local` into `placed`. It does not wait for a device."""
    if (fp8 := local.quantized()) and (out := placed.quantized()):
        for tensor, destination in zip(fp8.tensors, out.tensors, strict=True):
            copy_to_host(tensor, destination)
        return
    buffers = local.read()
    for shard, placed_shard in zip(local.shards, placed.shards, strict=True):
        for window, place in zip(shard.windows, placed_shard.windows, strict=True):
            copy_to_host(local_view(buffers[shard.slot], window), local_view(placed.tensor, place))

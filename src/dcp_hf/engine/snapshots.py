"""Copies a state dict for an async save, into one host buffer that the next save uses again."""

import threading
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from dcp_hf.errors import Error
from dcp_hf.lora.live import Live, Noted
from dcp_hf.pieces import Shape
from dcp_hf.quant.encoding import Scaled
from dcp_hf.state_dict.megatron import check_gathered
from dcp_hf.state_dict.values import Resolver, flatten, is_megatron
from dcp_hf.tensors.local import (
    LocalTensor,
    StagedTensor,
    check_allocated,
    local_view,
    wait_for_devices,
)
from dcp_hf.tensors.megatron.shards import is_bookkeeping

_ALIGNMENT = 64


class Lease:
    """One save's hold on a buffer.

    The buffer starts with the number of its latest lease and of the latest that has ended. They are
    kept there because a save in another process shares that memory with this one, and nothing else.
    """

    def __init__(self, buffer: torch.Tensor) -> None:
        self._counts = buffer[:16].view(torch.int64)
        self._counts[0] += 1
        self._number = int(self._counts[0])

    @property
    def ended(self) -> bool:
        return int(self._counts[1]) >= self._number

    def end(self) -> None:
        if int(self._counts[0]) != self._number:
            raise Error("A staged state dict was saved after its memory was reused: stage it anew.")
        self._counts[1] = self._number


@dataclass(frozen=True, eq=False)
class Copied(Noted):
    lease: Lease | None = None


@dataclass(frozen=True)
class Refused:
    """Stands in for a state dict. Raised at once, the error would leave other ranks waiting."""

    error: Exception

    def __create_write_items__(self, name: str, value: object) -> NoReturn:
        raise self.error


@dataclass(frozen=True, eq=False, kw_only=True)
class _CopiedFP8(StagedTensor):
    """The snapshot of a Transformer Engine tensor's FP8 data and scales."""

    data: Scaled

    @property
    def computed(self) -> bool:
        return True

    @property
    def shapes(self) -> list[Shape]:
        return [tuple(self.data.qdata.shape)]

    def read(self) -> list[torch.Tensor]:
        return self.data.values()

    def quantized(self) -> Scaled:
        return self.data


_lock = threading.Lock()
# A lease that nothing refers to belongs to a save that failed before it could end it.
_buffers: list[tuple[torch.Tensor, weakref.ref[Lease]]] = []


@torch.inference_mode(False)
@torch.no_grad()
def snapshot(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The same nesting, with values that can be pickled and that training does not touch."""
    try:
        return _snapshot(state_dict)
    except Exception as error:
        return {"refused": Refused(error)}


def release_buffers() -> None:
    with _lock:
        _buffers[:] = [(buffer, lease) for buffer, lease in _buffers if _in_use(lease)]


def _snapshot(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    items, resolver = list(flatten(state_dict)), Resolver()
    check_gathered(value for _, value in items)
    resolved = {
        path: resolver.resolve(path[-1], value)
        for path, value in items
        if isinstance(value, torch.Tensor) or is_megatron(value)
    }
    local_tensors = {id(local): local for each in resolved.values() for local in each.local_tensors}
    check_allocated(local_tensors.values())
    distinct = {_content(local): local for local in local_tensors.values()}
    pinned = wait_for_devices(local.tensor for local in distinct.values())
    buffer, lease = _lease(_ALIGNMENT + sum(map(_space, distinct.values())), pinned=pinned)

    copies, at = {}, _ALIGNMENT
    for content, local in distinct.items():
        copies[content] = buffer[at : (at := at + _space(local))]
        _copy(local, copies[content])
    wait_for_devices(local.tensor for local in distinct.values())
    copied = {key: _packed(local, copies[_content(local)]) for key, local in local_tensors.items()}

    staged: dict[str, Any] = {}
    live = Live.among(value for _, value in items)
    for path, value in items:
        if (each := resolved.get(path)) or not is_bookkeeping(path[-1], value):
            inner = staged
            for key in path[:-1]:
                inner = inner.setdefault(key, {})
            # A value that is not a tensor is refused later, by its name alone.
            inner[path[-1]] = each and Copied(
                [copied[id(local)] for local in each.local_tensors],
                each.megatron,
                each.model_settings,
                each.global_name,
                lease,
                live=live,
            )
    return staged


def _content(local: LocalTensor) -> Hashable:
    """Equal for tied weights, which are copied once."""
    return local.identity, local.tensor.dtype, *((s.slot, s.windows) for s in local.shards)


def _space(local: LocalTensor) -> int:
    if scaled := local.quantized():
        return _aligned(scaled.qdata.numel()) + _aligned(4 * scaled.scales.numel())
    numel = sum(window.numel for shard in local.shards for window in shard.windows)
    return _aligned(numel * local.tensor.element_size())


def _packed(local: LocalTensor, memory: torch.Tensor) -> LocalTensor:
    """The target with its windows one after another in `memory`, or with its codes there."""
    if scaled := local.quantized():
        qdata, scales = memory.tensor_split([_aligned(scaled.qdata.numel())])
        copy = Scaled(
            qdata[: scaled.qdata.numel()].view(scaled.qdata.dtype).view(scaled.qdata.shape),
            scales.view(torch.float32)[: scaled.scales.numel()].view(scaled.scales.shape),
            scaled.makes_exponents,
        )
        empty = memory[:0].view(local.tensor.dtype)
        return _CopiedFP8(local.label, empty, local.shards, data=copy)
    shards, offset = [], 0
    for shard in local.shards:
        windows = []
        for window in shard.windows:
            windows.append(window.packed(offset))
            offset += window.numel
        shards.append(shard._replace(windows=tuple(windows), slot=0))
    tensor = memory.view(local.tensor.dtype)
    return LocalTensor(local.label, tensor, shards, loaded_rows=local.loaded_rows)


def _copy(local: LocalTensor, memory: torch.Tensor) -> None:
    packed = _packed(local, memory)
    if (scaled := local.quantized()) and (copy := packed.quantized()):
        copy.qdata.copy_(scaled.qdata, non_blocking=scaled.qdata.is_cuda)
        copy.scales.copy_(scaled.scales, non_blocking=scaled.scales.is_cuda)
        return
    slots = local.read()
    for shard, placed in zip(local.shards, packed.shards, strict=True):
        for window, place in zip(shard.windows, placed.windows, strict=True):
            values = local_view(slots[shard.slot], window)
            local_view(packed.tensor, place).copy_(values, non_blocking=values.is_cuda)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _lease(size: int, *, pinned: bool) -> tuple[torch.Tensor, Lease]:
    """Keeps no idle buffer beside the one that it hands out."""
    with _lock:
        idle = [buffer for buffer, lease in _buffers if not _in_use(lease) and len(buffer) >= size]
        _buffers[:] = [(buffer, lease) for buffer, lease in _buffers if _in_use(lease)]
        if idle:
            buffer = idle[0]
        else:
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            buffer[:_ALIGNMENT] = 0
        lease = Lease(buffer)
        _buffers.append((buffer, weakref.ref(lease)))
        return buffer, lease


def _in_use(reference: weakref.ref[Lease]) -> bool:
    return (lease := reference()) is not None and not lease.ended

"""This module is the simulated device's backend: it allocates tensors and queues their kernels.

A tensor's storage has an address that is not mapped, and stands for host memory that only this
module can find. A kernel is the CPU's kernel on that memory, run when its stream gets to it.
"""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from harness.simulated_device.streams import GARBAGE, Counts, Device

SIMULATED = torch.device("privateuseone", 0)

_aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The host has to wait for these, since their results or the shapes of those depend on values.
_READ_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

_addresses = itertools.count(1 << 60, 1 << 36)
_memory: dict[int, torch.UntypedStorage] = {}
_running: list[Device] = []


@contextmanager
def running(device: Device) -> Iterator[None]:
    """Sends all kernels to `device`, and finishes them on exit."""
    _register_backend()
    _running.append(device)
    try:
        yield
    finally:
        counts, device.counts = device.counts, Counts()
        device.wait_for(*device.streams)
        device.counts = counts
        _running.pop()


class _Guard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        return torch._C._autograd.DeviceType.PrivateUse1


@cache
def _register_backend() -> tuple[object, ...]:
    """Registers the backend, and returns what has to stay alive.

    It is given no name and says that it is not available, so that the rest of torch ignores it.
    """
    module = SimpleNamespace(
        is_available=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    torch._register_device_module(SIMULATED.type, module)
    torch._C._acc.register_python_privateuseone_device_guard(guard := _Guard())
    own, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    own.impl("empty.memory_format", _empty, "PrivateUse1")
    own.impl("empty_strided", _empty_strided, "PrivateUse1")
    own.impl("resize_", _resize, "PrivateUse1")
    own.impl("copy_", _copy, "PrivateUse1")
    own.impl("_foreach_copy_", partial(_kernel, _aten._foreach_copy_.default), "PrivateUse1")
    fallback.fallback(_kernel, "PrivateUse1")
    return guard, own, fallback


def _empty(size: Any, dtype: torch.dtype | None = None, **_: object) -> torch.Tensor:
    return _empty_strided(size, torch.empty(size, device="meta").stride(), dtype)


def _empty_strided(size: Any, stride: Any, dtype: Any = None, **_: object) -> torch.Tensor:
    tensor = torch._C._acc.create_empty_tensor((0,), dtype or torch.get_default_dtype())
    return _allocate(tensor, size, stride)


def _resize(tensor: torch.Tensor, size: Any, **_: object) -> torch.Tensor:
    if list(tensor.shape) == list(size):
        return tensor
    assert not tensor.numel(), "Only an empty tensor can be resized."
    return _allocate(tensor, size, torch.empty(size, device="meta").stride())


def _allocate(tensor: torch.Tensor, size: Any, stride: Any) -> torch.Tensor:
    """Gives a tensor new memory, which belongs to the current stream."""
    reach = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    length, address = reach * tensor.element_size() if all(size) else 0, next(_addresses)
    memory = torch.full((length,), GARBAGE, dtype=torch.uint8, device="cpu")
    jobs, overwrite = _running[-1].current_stream().jobs, partial(memory.fill_, GARBAGE)
    jobs.append(overwrite)
    _memory[address] = memory.untyped_storage()

    def free() -> None:
        del _memory[address]
        jobs.append(overwrite)

    storage = torch._C._construct_storage_from_data_pointer(address, SIMULATED, length)
    weakref.finalize(storage, free)
    _aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, 0, size, stride)
    return tensor


def _behind(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the host memory that a tensor on the device stands for."""
    if tensor.is_cpu:
        if tensor.dim():
            raise RuntimeError("Expected all tensors to be on the same device, but one is on cpu.")
        return tensor.clone()
    storage = _memory[tensor.untyped_storage().data_ptr()]
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    view = view.conj() if tensor.is_conj() else view
    return view._neg_view() if tensor.is_neg() else view


def _copy(out: torch.Tensor, values: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    device = _running[-1]
    if not (out.is_cpu or values.is_cpu):
        device.queue(partial(_behind(out).copy_, _behind(values)), "kernels")
        return out
    host = out if out.is_cpu else values
    job = partial(*((out.copy_, _behind(values)) if out.is_cpu else (_behind(out).copy_, values)))
    plain = out.dtype == values.dtype and out.shape == values.shape and host.is_contiguous()
    if non_blocking and plain and device.is_pinned(host):
        device.queue(job, "downloads" if out.is_cpu else "uploads")
    else:
        device.current_stream().jobs.append(job)
        device.wait_for(device.current_stream(), read_back=out.is_cpu)
    return out


def _kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Queues any other operator, or runs it at once if it only makes a view."""
    if op.is_view or op.overloadpacket is _aten.set_:
        return op.redispatch(_CPU, *args, **kwargs)
    device, schema = _running[-1], op._schema
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    written = [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]

    def call(convert: Any) -> Any:
        """Returns the operator, bound to the converted tensors."""
        bound = tree_map_only(torch.Tensor, convert, given)
        if not torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
            for argument in schema.arguments:
                number = bound.get(argument.name)
                if str(argument.type) == "Tensor" and isinstance(number, int | float):
                    bound[argument.name] = torch.tensor(number, device="cpu")
        return partial(op, *(bound.pop(a.name) for a in schema.arguments[: len(args)]), **bound)

    if written and all(tensor.numel() for tensor in tree_leaves(written)):
        device.queue(call(_behind), "kernels")
    else:
        # The shapes of the results come from a run on zeros, or else from a read-back.
        if reads_back := _READ_BACK.intersection(op.tags):
            device.wait_for(device.current_stream(), read_back=True)
        with torch.inference_mode():
            trial = call(lambda t: (torch.clone if reads_back else torch.zeros_like)(_behind(t)))()
        if not written:
            results = tree_map(_like, trial)
            if outs := [_behind(t) for t in tree_leaves(results) if isinstance(t, torch.Tensor)]:
                run = call(_behind)
                device.queue(lambda: torch._foreach_copy_(outs, tree_leaves(run())), "kernels")
            return results
        for tensor, result in zip(written, tree_leaves(trial), strict=True):
            if tensor.shape != result.shape:
                _allocate(tensor, result.shape, result.stride())
        device.queue(call(_behind), "kernels")
    return None if not schema.returns else written[0] if len(written) == 1 else tuple(written)


def _like(result: Any) -> Any:
    is_tensor = isinstance(result, torch.Tensor)
    return _empty_strided(result.shape, result.stride(), result.dtype) if is_tensor else result

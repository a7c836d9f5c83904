"""This module makes every call to an accelerator: streams, events, pinned memory and waits.

It uses `torch.accelerator`, `torch.Stream` and `torch.Event`, which CUDA, ROCm, XPU and Ascend all
provide. On a device without streams or pinned memory, the same calls copy synchronously.

Tensor data crosses the bus through a `PinnedRing`. Three rules keep that free of races:

- The host touches a slot only after the event that follows the slot's last copy.
- A stream's device buffer, and whatever is allocated while it is current, serve that stream alone.
- The streams start behind the caller's stream, and have finished before the ring is closed.
"""

import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from queue import SimpleQueue
from typing import Any, Self

import torch

from dcp_hf.quant.value_checks import DeferredChecks

# While one stream copies, the other can cast or decode. More would only queue for the bus, and the
# caching allocator keeps separate memory for each.
STREAMS = 2
# This is `cudaHostRegisterPortable`.
_ALL_DEVICES = 1


def wait_for_devices(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """Waits for all streams of the tensors' devices, and returns those devices, without the CPU."""
    devices = list(dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_cpu))
    for device in devices:
        _synchronize(device)
    return devices


def host_buffer(size: int, device: torch.device) -> tuple[torch.Tensor, bool]:
    """Returns host memory to exchange with `device`, and whether it could be pinned.

    torch rounds pinned memory up to a power of two, and keeps it for reuse once it is dropped.
    """
    if _side_streams(device):
        try:
            with _selected(device):
                return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True), True
        except RuntimeError:
            # The backend has no pinned memory, or the system allows no more of it.
            pass
    return torch.empty(size, dtype=torch.uint8, device="cpu"), False


def copy_to_host(values: torch.Tensor, out: torch.Tensor) -> None:
    """Copies `values` into host memory, where they are once `wait_for_devices` has returned."""
    out.copy_(values, non_blocking=not values.is_cpu and bool(_side_streams(values.device)))


def to_device(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns host values that are not pinned on a device, without waiting for its queued work."""
    return values.to(device, non_blocking=True)


class RegisteredMemory:
    """`RegisteredMemory` is a host buffer that is pinned at its exact size, until it is dropped."""

    def __init__(self, size: int, device: torch.device, runtime: Any) -> None:
        self._device, self._runtime = device, runtime
        # The mapping is a shared one, since a fork would copy private pages that are pinned.
        mapping = mmap.mmap(-1, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        self.buffer = torch.frombuffer(mapping, dtype=torch.uint8)
        self._register(mapping)

    @classmethod
    def of(cls, size: int, device: torch.device) -> "RegisteredMemory | None":
        """Returns such memory, or None if the device's backend cannot or will not pin it."""
        runtime = getattr(getattr(torch, device.type, None), "cudart", None)
        if not (size and runtime and _side_streams(device)):
            return None
        memory = cls(size, device, runtime())
        return memory if memory._unregister.alive else None

    def renew(self) -> None:
        """Pins the buffer again if torch has moved it, as it does to share it with a process."""
        if self.buffer.data_ptr() != self._address:
            self._unregister()
            self._register(self.buffer)

    def _register(self, owner: object) -> None:
        """Pins the buffer, and keeps the `owner` of its memory alive while it is pinned."""
        self._address = address = self.buffer.data_ptr()
        device, runtime, process = self._device, self._runtime, os.getpid()

        def unregister(owner: object) -> None:
            if os.getpid() == process:
                with _selected(device):
                    runtime.cudaHostUnregister(address)

        with _selected(device):
            failed = int(runtime.cudaHostRegister(address, len(self.buffer), _ALL_DEVICES))
        self._unregister = weakref.finalize(self, unregister, owner)
        self._unregister.atexit = False
        if failed:
            self._unregister.detach()
            # The runtime keeps the error for the next kernel, which must not be the model's.
            with suppress(RuntimeError):
                torch.ones(1, device=device)


class Slot:
    """A `Slot` is one host buffer of a ring, with the event that follows its last copy."""

    def __init__(self, buffer: torch.Tensor, pinned: bool, device: torch.device) -> None:
        self.buffer, self._pinned, self._device = buffer, pinned, device
        self._event = torch.Event(device) if _side_streams(device) else None

    def upload(self, start: int, out: torch.Tensor) -> torch.Tensor:
        """Queues a copy of the bytes from `start` into the vector `out`, and returns that."""
        values = self.buffer[start : start + out.nbytes].view(out.dtype)
        return out.copy_(values, non_blocking=self._pinned)

    def download(self, values: torch.Tensor) -> torch.Tensor:
        """Queues a copy of contiguous values into the buffer, and returns where they will be."""
        out = self.buffer[: values.nbytes].view(values.dtype).view(values.shape)
        return out.copy_(values, non_blocking=self._pinned)

    def record(self, stream: torch.Stream | None) -> None:
        """Marks the slot as busy until `stream` has done all that is queued on it."""
        if self._event is not None:
            self._event.record(stream)

    def ready(self) -> bool:
        """Returns whether the slot's copies have finished. Its device has to be current."""
        return self._event is None or self._event.query()

    def wait(self) -> None:
        """Waits until the slot's copies have finished."""
        if self._event is not None:
            with _selected(self._device):
                self._event.synchronize()


class RingStream:
    """A `RingStream` is one of a ring's streams, with a device buffer of the size of a slot."""

    def __init__(
        self, number: int, stream: torch.Stream | None, size: int, device: torch.device
    ) -> None:
        self.number, self.stream, self.checks = number, stream, DeferredChecks()
        self.buffer = torch.empty(size, dtype=torch.uint8, device=device)


class PinnedRing:
    """A `PinnedRing` lends threads up to `slots` pinned buffers, and streams to copy them on.

    A thread takes a slot, queues its copies and casts within `stream`, and releases the slot at
    once. It waits only if the slot that has been idle longest is still being copied. A slot is
    allocated only when no idle one is ready. If `block_bytes` is given, slots are cut from blocks
    of that size, so that rings with different slots can reuse the same pinned memory.

    The ring is a context manager. Its streams see what the calling thread had queued on entry. On
    exit they have finished, and the checks of values that were deferred on them have run. Without
    `side_streams`, its only stream is the calling thread's.
    """

    def __init__(
        self,
        device: torch.device,
        slots: int,
        slot_bytes: int,
        *,
        block_bytes: int = 0,
        side_streams: bool = True,
    ) -> None:
        self.device, self.slots, self.slot_bytes = device, slots, slot_bytes
        self.block_bytes = max(block_bytes, slot_bytes)
        self._unallocated, self._allocating = slots, threading.Lock()
        self._spare: list[tuple[torch.Tensor, bool]] = []
        self._idle_slots: deque[Slot] = deque()
        self._released = threading.Condition()
        self._streams = _side_streams(device)
        if self._streams and not side_streams:
            self._streams = (torch.accelerator.current_stream(device),)
        self._idle_streams: SimpleQueue[RingStream] = SimpleQueue()
        for number, stream in enumerate(self._streams or [None]):
            self._idle_streams.put(RingStream(number, stream, slot_bytes, device))

    def __enter__(self) -> Self:
        if not self._streams:
            _synchronize(self.device)
        with _selected(self.device):
            for stream in self._streams:
                # This also covers the last users of the memory that the allocator has handed out.
                stream.wait_stream(torch.accelerator.current_stream(self.device))
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # After a failure too, nothing may still be queued when the buffers are freed.
        with _selected(self.device):
            for stream in self._streams:
                stream.synchronize()
            # Whichever thread destroys an event would initialize its own current device.
            self._idle_slots.clear()
        while failure is None and not self._idle_streams.empty():
            own = self._idle_streams.get()
            with _current(own.stream):
                own.checks.run()

    def take(self) -> Slot:
        """Returns a slot that no copy is using. The caller has to `release` it."""
        with _selected(self.device):
            with self._released:
                self._released.wait_for(lambda: self._idle_slots or self._unallocated)
                if self._idle_slots and self._idle_slots[0].ready():
                    return self._idle_slots.popleft()
                oldest = None if self._unallocated else self._idle_slots.popleft()
                self._unallocated -= oldest is None
            try:
                slot = oldest or self._new_slot()
                slot.wait()
            except BaseException:
                # The other threads must not wait for a slot that will never be released.
                with self._released:
                    self._unallocated += 1
                    self._released.notify()
                raise
        return slot

    def release(self, slot: Slot) -> None:
        """Takes back a slot, whose copies may still be queued."""
        with self._released:
            self._idle_slots.append(slot)
            self._released.notify()

    @contextmanager
    def slot(self) -> Iterator[Slot]:
        """Takes a slot, and releases it on exit."""
        slot = self.take()
        try:
            yield slot
        finally:
            self.release(slot)

    @contextmanager
    def stream(self, slot: Slot) -> Iterator[RingStream]:
        """Makes a stream current, for this thread alone, to queue the work on `slot`.

        Checks of values are deferred meanwhile. On exit the slot's event is recorded.
        """
        own = self._idle_streams.get()
        try:
            with _current(own.stream), own.checks.collecting():
                try:
                    yield own
                finally:
                    slot.record(own.stream)
                    if own.stream is None:
                        # Nothing else orders this work before that of the next thread.
                        _synchronize(self.device)
        finally:
            self._idle_streams.put(own)

    def _new_slot(self) -> Slot:
        with self._allocating:
            if not self._spare:
                block, pinned = host_buffer(self.block_bytes, self.device)
                self._spare += ((part, pinned) for part in block.split(self.slot_bytes))
            return Slot(*self._spare.pop(), self.device)


def _is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def _synchronize(device: torch.device) -> None:
    if _is_accelerator(device):
        torch.accelerator.synchronize(device)
    elif synchronize := getattr(getattr(torch, device.type, None), "synchronize", None):
        # Only one backend can be the accelerator, and a process may have loaded two.
        synchronize(device)


@cache
def _side_streams(device: torch.device) -> tuple[torch.Stream, ...]:
    """Returns the streams that all rings of a device use, or none if it has no streams and events.

    They are made once, so that each ring reuses the memory that the allocator keeps for them.
    """
    # MPS has a single stream, on which only one thread at a time may queue work.
    if not _is_accelerator(device) or device.type == "mps":
        return ()
    try:
        with torch.accelerator.device_index(device.index):
            streams = tuple(torch.Stream(device) for _ in range(STREAMS))
            torch.Event(device).record(streams[0])
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except RuntimeError:
        return ()
    return streams


def _selected(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` current. A new thread starts on device 0, and would make a context there."""
    return torch.accelerator.device_index(device.index) if _side_streams(device) else nullcontext()


@contextmanager
def _current(stream: torch.Stream | None) -> Iterator[None]:
    """Makes `stream` current. Unlike `with stream`, it does not initialize device 0 on exit."""
    if stream is None:
        yield
        return
    with torch.accelerator.device_index(stream.device_index):
        previous = torch.accelerator.current_stream(stream.device_index)
        torch.accelerator.set_stream(stream)
        try:
            yield
        finally:
            torch.accelerator.set_stream(previous)

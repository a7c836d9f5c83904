"""This module has the simulated device's streams, events and pinned memory."""

import random
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

# Memory that nothing has written yet is filled with this byte.
GARBAGE = 0xEE
# The chance that a stream runs its next job, each time that the host calls the device.
_SPEEDS = (0.0, 0.0, 0.2, 0.6, 1.0)


@dataclass
class Counts:
    """`Counts` says how often the host has asked the device for each kind of thing."""

    kernels: int = 0
    # Asynchronous copies to and from the device.
    uploads: int = 0
    downloads: int = 0
    # Waits for a whole stream or the whole device, which include all synchronous copies.
    stream_waits: int = 0
    # The synchronous copies to the host among those.
    read_backs: int = 0


class _Mark:
    """A `_Mark` is a place in a stream's queue."""

    def __init__(self, stream: "Stream") -> None:
        self.stream, self.reached = stream, False
        stream.jobs.append(partial(setattr, self, "reached", True))


class Stream:
    """A `Stream` stands in for `torch.Stream`. A mark among its jobs is one that it waits for."""

    device_index = 0

    def __init__(self, device: "Device") -> None:
        self._device = device
        self.jobs: deque[Callable[[], object] | _Mark] = deque()
        with device.lock:
            self.speed = device.random.choice(_SPEEDS)
            device.streams.append(self)

    def wait_stream(self, other: "Stream") -> None:
        self.jobs.append(_Mark(other))

    def synchronize(self) -> None:
        self._device.wait_for(self)

    def step(self) -> bool:
        """Runs the next job if there is one that can run, and returns whether it has."""
        if not self.jobs or (isinstance(self.jobs[0], _Mark) and not self.jobs[0].reached):
            return False
        if not isinstance(job := self.jobs.popleft(), _Mark):
            with torch.inference_mode():
                job()
        return True


class Event:
    """An `Event` stands in for `torch.Event`."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._mark: _Mark | None = None

    def record(self, stream: Stream | None = None) -> None:
        self._mark = _Mark(stream or self._device.current_stream())

    def query(self) -> bool:
        self._device.advance()
        return self._mark is None or self._mark.reached

    def synchronize(self) -> None:
        if self._mark:
            self._device.reach(self._mark)


class Device:
    """A `Device` holds the streams, and decides by its seed when their jobs run.

    Attributes:
        counts: What the host has asked for. A test may replace it, to count from there on.
        pinned_bytes: The host memory that is pinned, with what the allocator keeps for reuse.
    """

    def __init__(
        self, name: torch.device, seed: int, *, streams: bool, pinning: bool, registering: bool
    ) -> None:
        self.counts, self.pinned_bytes = Counts(), 0
        self.lock, self.random = threading.RLock(), random.Random(seed)
        self.streams: list[Stream] = []
        self._name, self._has_streams = name, streams
        self._pinning, self._registering = pinning, registering
        self._default, self._thread = Stream(self), threading.local()
        # The length of each pinned range by its address, and the idle blocks of each size.
        self._pinned: dict[int, int] = {}
        self._idle_blocks: Counter[int] = Counter()

    def current_stream(self, device: object = None) -> Stream:
        return getattr(self._thread, "stream", self._default)

    def set_stream(self, stream: Stream) -> None:
        self._thread.stream = stream

    def queue(self, job: Callable[[], object], kind: str) -> None:
        """Adds a job to the current stream, and counts it as one of `kind`."""
        with self.lock:
            setattr(self.counts, kind, getattr(self.counts, kind) + 1)
            self.current_stream().jobs.append(job)
            self.advance()

    def advance(self) -> None:
        """Lets each stream run some of its jobs, or none."""
        with self.lock:
            for stream in self.random.sample(self.streams, len(self.streams)):
                while self.random.random() < stream.speed and stream.step():
                    pass

    def reach(self, mark: _Mark) -> None:
        """Runs the jobs that have to come before a mark, with others in between by chance."""
        with self.lock:
            while not mark.reached:
                stream = mark.stream
                while not stream.step():
                    awaited = stream.jobs[0]
                    assert isinstance(awaited, _Mark)
                    stream = awaited.stream
                self.advance()

    def wait_for(self, *streams: Stream, read_back: bool = False) -> None:
        """Finishes all that is queued on the streams, and counts that as one wait."""
        with self.lock:
            self.counts.stream_waits += 1
            self.counts.read_backs += read_back
            for stream in self.random.sample(streams, len(streams)):
                self.reach(_Mark(stream))

    def synchronize(self, device: object = None) -> None:
        self.wait_for(*self.streams)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        start = tensor.data_ptr()
        ranges = list(self._pinned.items())
        return any(low <= start <= low + size - tensor.nbytes for low, size in ranges)

    def as_torch(self) -> Any:
        """Returns a stand-in for the `torch` module, in which this device is the accelerator."""
        runtime = SimpleNamespace(
            cudaHostRegister=self._register, cudaHostUnregister=self._unregister
        )
        backend = SimpleNamespace(synchronize=self.synchronize)
        if self._registering:
            backend.cudart = lambda: runtime
        accelerator = SimpleNamespace(
            current_accelerator=lambda: self._name if self._has_streams else None,
            current_stream=self.current_stream,
            set_stream=self.set_stream,
            synchronize=self.synchronize,
            device_index=nullcontext,
        )
        replaced = {
            self._name.type: backend,
            "accelerator": accelerator,
            "Stream": lambda device: Stream(self),
            "Event": lambda device: Event(self),
            "empty": self._empty,
        }
        return SimpleNamespace(**vars(torch) | replaced)

    def _empty(self, *size: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        if pin_memory and not self._pinning:
            raise RuntimeError("The simulated device has no pinned memory.")
        tensor = torch.empty(*size, **options)
        if pin_memory:
            block = 1 << (tensor.nbytes - 1).bit_length()
            with self.lock:
                if self._idle_blocks[block]:
                    self._idle_blocks[block] -= 1
                else:
                    self.pinned_bytes += block
                self._pinned[tensor.data_ptr()] = tensor.nbytes
            weakref.finalize(tensor.untyped_storage(), self._free, tensor.data_ptr(), block)
            tensor.view(torch.uint8).fill_(GARBAGE)
        return tensor

    def _free(self, address: int, block: int) -> None:
        self._pinned.pop(address, None)
        self._idle_blocks[block] += 1

    def _register(self, address: int, size: int, flags: int) -> int:
        assert address not in self._pinned
        self._pinned[address] = size
        self.pinned_bytes += size
        return 0

    def _unregister(self, address: int) -> int:
        self.pinned_bytes -= self._pinned.pop(address)
        return 0

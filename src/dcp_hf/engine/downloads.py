"""This module brings a save's batches from their devices to the host, through pinned rings.

The device reorders, casts and quantizes, so that only the stored bytes cross the bus, in one copy
for each batch. A thread queues its next batch before it checksums and writes the present one.

A save queues all its work on the caller's stream. The bus is its limit, which a second stream would
not lift. And its temporaries, such as a dequantized FP8 tensor, can then serve several batches and
come from memory that the allocator already has.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Protocol

import torch

from dcp_hf.engine.batches import Batch, cast_batch
from dcp_hf.engine.buffers import WriteLimits, round_up
from dcp_hf.engine.devices import PinnedRing, Slot
from dcp_hf.engine.tiles import Bytes


class Values(NamedTuple):
    """`Values` has a batch's values, before they are cast."""

    tensor: torch.Tensor
    # This is to be added to them.
    shift: float = 0.0
    # Whether storing them loses something, by the cast or because they have been computed.
    inexact: bool = False


class BatchSource(Protocol):
    """A `BatchSource` has the values of batches. See `TensorWriter`."""

    def device_of(self, batch: Batch) -> torch.device: ...

    def values_of(self, batch: Batch) -> Values: ...


class Downloaded(NamedTuple):
    """`Downloaded` has a batch's stored bytes in pinned memory, and `Values.inexact`."""

    data: Bytes
    inexact: bool


class _Queued(NamedTuple):
    """A `_Queued` is a batch whose bytes are on their way into a slot."""

    batch: Batch
    ring: PinnedRing
    slot: Slot
    inexact: bool


class Downloader:
    """A `Downloader` serves the threads of one save, while it is `open`.

    Args:
        devices: The devices that the save's tensors are on, without the CPU.
        limits: The number of threads and the size of a batch.
    """

    def __init__(self, devices: list[torch.device], limits: WriteLimits) -> None:
        self._devices, self._limits = devices, limits
        self._rings: dict[torch.device, PinnedRing] = {}

    @contextmanager
    def open(self) -> Iterator[None]:
        """Opens a ring for each device. On exit it raises if any value could not be stored."""
        slots, size = 2 * self._limits.threads, round_up(self._limits.tile_bytes)
        with ExitStack() as stack:
            stack.callback(self._rings.clear)
            for device in self._devices:
                ring = PinnedRing(device, slots, size, side_streams=False)
                self._rings[device] = stack.enter_context(ring)
            yield

    def fetch(
        self, batches: Iterable[Batch], source: BatchSource
    ) -> Iterator[tuple[Batch, Downloaded | None]]:
        """Yields each batch with its bytes, or with None if its values are on the host.

        The bytes are valid until the next batch is asked for.
        """
        queued: list[_Queued] = []
        try:
            for batch in batches:
                ring = self._rings.get(source.device_of(batch)) if self._rings else None
                if ring:
                    queued.append(_queue(batch, source, ring))
                if len(queued) > bool(ring):
                    yield from _finish(queued)
                if not ring:
                    yield batch, None
            if queued:
                yield from _finish(queued)
        finally:
            for _, ring, slot, _ in queued:
                ring.release(slot)


@torch.inference_mode()
def _queue(batch: Batch, source: BatchSource, ring: PinnedRing) -> _Queued:
    """Queues the work that puts a batch's stored bytes into a slot."""
    slot = ring.take()
    try:
        with ring.stream(slot) as stream:
            values, shift, inexact = source.values_of(batch)
            if values.dtype != batch.dtype or shift or not values.is_contiguous():
                out = stream.buffer[: batch.edges[-1]].view(batch.dtype).view(values.shape)
                values = cast_batch(batch, values, out, shift)
            slot.download(values)
    except BaseException:
        ring.release(slot)
        raise
    return _Queued(batch, ring, slot, inexact)


def _finish(queued: list[_Queued]) -> Iterator[tuple[Batch, Downloaded]]:
    """Yields the oldest of the batches once it has arrived, and then releases its slot."""
    batch, ring, slot, inexact = queued[0]
    slot.wait()
    yield batch, Downloaded(slot.buffer.numpy()[: batch.edges[-1]], inexact)
    del queued[0]
    ring.release(slot)

"""This module brings a load's batches from a host buffer into their tensors.

`HostStaging` serves tensors on the CPU, and `DeviceStaging` those on a device. Each tells the
reader where to put a batch's bytes, and takes them from there once they have been read.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from dcp_hf.engine.buffers import BufferPool, PinnedPool, SpareBuffers, aligned
from dcp_hf.engine.casts import WIDEN_THE_MODEL, cast_into, cast_into_each
from dcp_hf.engine.devices import PinnedRing
from dcp_hf.engine.extents import Extent

# Less than this crosses the bus in less time than it takes to queue a copy of its own.
_OWN_COPY_BYTES = 256 << 10


class HostStaging:
    """A `HostStaging` borrows a scratch buffer for extents that cannot be read directly."""

    def __init__(self, scratch_bytes: int, spares: SpareBuffers) -> None:
        self._scratch_bytes, self._spares = aligned(scratch_bytes), spares

    @contextmanager
    def stage(self, batch: Sequence[Extent]) -> Iterator[list[int]]:
        """Yields the address at which to pack each extent, or 0 if it is direct. Casts on exit."""
        addresses, placed, at = [0] * len(batch), [], 0
        scratch = None
        with self._spares.borrow("stage") as buffers:
            for number, extent in enumerate(batch):
                if not extent.direct:
                    if scratch is None:
                        scratch = buffers.take("scratch", [self._scratch_bytes])
                    addresses[number] = scratch.data_ptr() + at
                    placed.append((extent, scratch, at))
                    at += aligned(extent.read_size)
            yield addresses
            for extent, data, start in placed:
                _cast_extent(extent, data, start)


class DeviceStaging:
    """A `DeviceStaging` passes batches to a device through a ring that all threads share."""

    def __init__(self, ring: PinnedRing) -> None:
        self._ring = ring

    @contextmanager
    def stage(self, batch: Sequence[Extent]) -> Iterator[list[int]]:
        """Yields the address at which to pack each extent. On exit, it queues copies and casts."""
        layout = _SlotLayout(batch)
        with self._ring.slot() as slot:
            address = slot.buffer.data_ptr()
            yield [address + start for start in layout.starts]
            with self._ring.stream(slot) as stream:
                for run, start in layout.straight:
                    slot.upload(start, run.destination())
                if layout.together:
                    data = slot.upload(0, stream.buffer[: layout.together])
                    for runs, start in layout.groups:
                        _cast_runs(batch, runs, data, start)
                    for extent, start in layout.strided:
                        _cast_extent(extent, data, start)


Staging = HostStaging | DeviceStaging


@contextmanager
def staging_for(
    device: torch.device, pool: BufferPool, threads: int, scratch_bytes: int, spares: SpareBuffers
) -> Iterator[Callable[[], Staging]]:
    """Yields a function that gives each thread its staging. On exit all values have arrived."""
    if isinstance(pool, PinnedPool):
        with pool.ring(device, threads, scratch_bytes) as ring:
            yield partial(DeviceStaging, ring)
    else:
        yield partial(HostStaging, scratch_bytes, spares)


@dataclass(slots=True)
class _Run:
    """A `_Run` is `size` bytes of a batch that fill `tensor` without gaps, from `offset` on."""

    tensor: torch.Tensor
    offset: int
    itemsize: int
    size: int = 0
    # The number in the batch and the size of each of its extents.
    extents: list[tuple[int, int]] = field(default_factory=list)

    def destination(self) -> torch.Tensor:
        offset = self.tensor.storage_offset() + self.offset
        return self.tensor.as_strided((self.size // self.itemsize,), (1,), offset)


class _SlotLayout:
    """A `_SlotLayout` places a batch in a slot, so that few copies take it to the device.

    Extents that are neighbors in a tensor, as stacked experts are, become neighbors in the slot
    whatever their order in the file. A long run that needs no cast is copied straight into its
    tensor. All else lies at the front of the slot, and goes to a device buffer in one copy.

    Attributes:
        starts: The offset of each extent in the slot.
        straight: The runs that have a copy of their own, with their offsets.
        together: The number of bytes at the front.
        groups: The runs at the front, in groups that need the same cast, with each group's offset.
        strided: The extents at the front that the device has to reorder, with their offsets.
    """

    def __init__(self, batch: Sequence[Extent]) -> None:
        self.starts = [0] * len(batch)
        self.strided: list[tuple[Extent, int]] = []
        self._end = 0
        dense: defaultdict[tuple[torch.dtype, torch.dtype, float], list[tuple[int, int, int, int]]]
        dense = defaultdict(list)
        for number, extent in enumerate(batch):
            size, strides = extent.scratch_layout()
            if size == extent.size and strides == [dim.stride for dim in extent.dims]:
                cast = extent.chunk.dtype, extent.tensor.dtype, extent.shift
                dense[cast].append((id(extent.tensor), extent.offset, number, size))
            else:
                self.starts[number] = self._end
                self.strided.append((extent, self._end))
                self._end += aligned(size)

        straight: list[_Run] = []
        self.groups: list[tuple[list[_Run], int]] = []
        for (stored, local, shift), places in dense.items():
            runs = _joined(batch, places)
            if stored == local and not shift:
                shortest = _OWN_COPY_BYTES if len(batch) > 1 else 0
                straight += (run for run in runs if run.size >= shortest)
                runs = [run for run in runs if run.size < shortest]
            if runs:
                self.groups.append((runs, self._place(runs)))
        self.together = self._end
        self.straight = [(run, self._place([run])) for run in straight]

    def _place(self, runs: list[_Run]) -> int:
        """Puts runs one after another behind all that has been placed, and returns their offset."""
        start = at = self._end
        for run in runs:
            for number, size in run.extents:
                self.starts[number] = at
                at += size
        self._end = aligned(at)
        return start


def _joined(batch: Sequence[Extent], places: list[tuple[int, int, int, int]]) -> list[_Run]:
    """Joins extents into runs. Each is given as its tensor's id, its offset, number and size."""
    runs: list[_Run] = []
    following = None
    for identity, offset, number, size in sorted(places):
        if (identity, offset) != following:
            runs.append(_Run(batch[number].tensor, offset, batch[number].chunk.dtype.itemsize))
        run = runs[-1]
        run.extents.append((number, size))
        run.size += size
        following = identity, offset + size // run.itemsize
    return runs


def _cast_runs(batch: Sequence[Extent], runs: list[_Run], data: torch.Tensor, start: int) -> None:
    """Casts a group of runs, which lie in `data` from `start`, into their tensors."""
    first, itemsize = batch[runs[0].extents[0][0]], runs[0].itemsize
    values = data[start : start + sum(run.size for run in runs)].view(first.chunk.dtype)
    names = ((batch[n].name, size // itemsize) for run in runs for n, size in run.extents)
    outs = [run.destination() for run in runs]
    cast_into_each(names, values, outs, first.shift, WIDEN_THE_MODEL)


def _cast_extent(extent: Extent, data: torch.Tensor, start: int) -> None:
    """Reorders and casts an extent, which is packed in `data` from `start`, into its tensor."""
    (size, strides), out = extent.scratch_layout(), extent.destination()
    values = data[start : start + size].view(extent.chunk.dtype).as_strided(out.shape, strides)
    cast_into(extent.name, values, out, extent.shift, WIDEN_THE_MODEL)

"""This module provides the memory of an async save's snapshot, and keeps it for the next save.

It is the only buffer that lies outside `memory_budget`. For a device it is pinned, and is hardly
larger than the snapshot, although torch rounds each pinned allocation up to a power of two. Where
the backend can pin memory that torch has not allocated, as CUDA and ROCm can, the buffer is one
block of the exact size. Elsewhere it is several blocks, whose sizes are powers of two.
"""

import threading
import weakref
from collections.abc import Sequence

import torch

from dcp_hf.engine.buffers import allocate, round_down, round_up
from dcp_hf.engine.devices import RegisteredMemory, host_buffer
from dcp_hf.errors import Error

# This is the number of a block, and an offset in it.
_Place = tuple[int, int]


class Lease:
    """A `Lease` reserves a snapshot buffer for one async save.

    `counts` has the number of the buffer's latest lease, and that of the latest to have ended. It
    is a tensor because a save in another process shares nothing but tensors with this one.
    """

    def __init__(self, counts: torch.Tensor) -> None:
        self._counts = counts
        self._counts[0] += 1
        self._number = int(self._counts[0])

    @property
    def ended(self) -> bool:
        return int(self._counts[1]) >= self._number

    def end(self) -> None:
        """Frees the buffer for the next save. Raises if another save has used it meanwhile."""
        if int(self._counts[0]) != self._number:
            raise Error("A staged state dict was saved after its memory was reused: stage it anew.")
        self._counts[1] = self._number


class _SnapshotBuffer:
    """A `_SnapshotBuffer` has room for parts of these sizes, which come from `device` if given."""

    def __init__(self, sizes: Sequence[int], device: torch.device | None) -> None:
        self.device, self._counts = device, allocate(2, torch.int64).zero_()
        self._lease: weakref.ref[Lease] | None = None
        self._registered = RegisteredMemory.of(sum(sizes), device) if device else None
        if self._registered:
            self.blocks = [self._registered.buffer]
        elif device:
            self.blocks = [host_buffer(size, device)[0] for size in _block_sizes(sizes)]
        else:
            self.blocks = [allocate(sum(sizes))]

    @property
    def in_use(self) -> bool:
        # A lease that nothing refers to belongs to a save that failed before it could end it.
        return bool(self._lease and (lease := self._lease()) and not lease.ended)

    def places(self, sizes: Sequence[int]) -> list[_Place] | None:
        """Returns a place for each part, or None if they do not fit."""
        return _fit(sizes, [len(block) for block in self.blocks], grow=False)

    def lease(self) -> Lease:
        if self._registered:
            self._registered.renew()
        self._lease = weakref.ref(lease := Lease(self._counts))
        return lease


_lock = threading.Lock()
_buffers: list[_SnapshotBuffer] = []


def lease_snapshot_buffer(
    sizes: Sequence[int], device: torch.device | None
) -> tuple[list[torch.Tensor], Lease]:
    """Returns host memory of each size, pinned for `device`, and the lease that reserves it.

    It reuses the buffer of an earlier save if that is large enough, and frees other idle buffers.
    """
    with _lock:
        idle = (b for b in _buffers if b.device == device and not b.in_use)
        buffer = next((b for b in idle if b.places(sizes) is not None), None)
        _buffers[:] = [b for b in _buffers if b is not buffer and b.in_use]
        _buffers.append(buffer := buffer or _SnapshotBuffer(sizes, device))
        lease, places = buffer.lease(), buffer.places(sizes)
    assert places is not None
    parts = zip(places, sizes, strict=True)
    return [buffer.blocks[block][at : at + size] for (block, at), size in parts], lease


def release_snapshot_buffers() -> None:
    """Frees the snapshot buffers that no save is using."""
    with _lock:
        _buffers[:] = [buffer for buffer in _buffers if buffer.in_use]


def _block_sizes(sizes: Sequence[int]) -> list[int]:
    """Returns powers of two that hold parts of these sizes, with little to spare."""
    _fit(sizes, blocks := list[int](), grow=True)
    return blocks


def _fit(sizes: Sequence[int], blocks: list[int], *, grow: bool) -> list[_Place] | None:
    """Puts each part, largest first, into the first block with room. It may add to `blocks`."""
    places, used, left = [(0, 0)] * len(sizes), [0] * len(blocks), sum(sizes)
    for number in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        size, block = sizes[number], 0
        while block < len(blocks) and used[block] + size > blocks[block]:
            block += 1
        if block == len(blocks):
            if not grow:
                return None
            # Smaller parts will fill what the other blocks have left.
            blocks.append(max(round_up(size), round_down(left - sum(blocks) + sum(used))))
            used.append(0)
        places[number] = block, used[block]
        used[block] += size
        left -= size
    return places

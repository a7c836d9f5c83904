"""A worker's buffer, for blocks that need a cast, a reordering or a trip to another device."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dcp_hf.engine.casts import convert
from dcp_hf.storage.blocks import Block

# Every block starts at a multiple of this, so that it can be viewed in any dtype.
_ALIGNMENT = 16


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Scratch:
    """Pinned if it feeds a CUDA device. Each worker copies on a stream of its own and then waits,
    so one worker's copy overlaps the others' reads, and no buffer is refilled while in flight.
    """

    def __init__(self, size: int, *, pinned: bool) -> None:
        self.buffer = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._mirrors: dict[torch.device, torch.Tensor] = {}
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def deliver(self, block: Block, at: int) -> None:
        """Copies the block that is packed at byte `at` into its tensor."""
        run, outer, strides = block.packed()
        tensor, dtype = block.tensor, block.chunk.dtype
        size = run * math.prod(dim.size for dim in outer) * dtype.itemsize
        shape = [dim.size for dim in block.dims]
        local = tensor.as_strided(
            shape, [dim.stride for dim in block.dims], tensor.storage_offset() + block.offset
        )
        if not tensor.is_cpu and tensor.device not in self._mirrors:
            # Made outside this worker's stream, for which the allocator would reserve it for good.
            self._mirrors[tensor.device] = torch.empty(
                len(self.buffer), dtype=torch.uint8, device=tensor.device
            )
        with self._stream(tensor.device):
            packed = self.buffer[at : at + size]
            if not tensor.is_cpu:
                # The stored bytes cross the bus in one piece; the device reorders and casts them.
                mirror = self._mirrors[tensor.device][:size]
                packed = mirror.copy_(packed, non_blocking=tensor.is_cuda)
            stored = packed.view(dtype).as_strided(shape, strides)
            convert(block.name, stored, local, block.shift, "give the model's tensor a wider dtype")

    @contextmanager
    def _stream(self, device: torch.device) -> Iterator[None]:
        if device.type != "cuda":
            yield
            return
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        # The allocator may have handed out memory that queued kernels still use.
        self._streams[device].wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.device(device), torch.cuda.stream(self._streams[device]):
            try:
                yield
            finally:
                self._streams[device].synchronize()

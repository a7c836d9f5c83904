"""This module keeps the memory of one tile's temporaries for the next tile.

glibc seldom reuses the aligned blocks that torch frees, and does not return them to the system. A
loop that allocated its temporaries would therefore hold many times their size.
"""

import math
from collections.abc import Sequence

import torch

_HOST = torch.device("cpu")


class TileBuffers:
    """`TileBuffers` has a host buffer for each purpose, for one thread at a time.

    A buffer takes as much memory as the largest tensor that it has held. A device's allocator
    reuses memory by itself and knows its streams, so tensors on a device are always new.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, torch.Tensor] = {}

    def take(
        self,
        purpose: str,
        shape: Sequence[int],
        dtype: torch.dtype = torch.uint8,
        device: torch.device = _HOST,
    ) -> torch.Tensor:
        """Returns an uninitialized tensor, which is valid until `purpose` is taken again."""
        if device.type != "cpu":
            return torch.empty(tuple(shape), dtype=dtype, device=device)
        size = math.prod(shape) * dtype.itemsize
        if purpose not in self._buffers or self._buffers[purpose].numel() < size:
            # A buffer that is outgrown leaves a hole, while pages that are never touched are free.
            room = 1 << (size - 1).bit_length()
            self._buffers[purpose] = torch.empty(room, dtype=torch.uint8, device=device)
        return self._buffers[purpose][:size].view(dtype).view(tuple(shape))

    def take_like(self, purpose: str, matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Takes a tensor with the shape, the device and the row or column order of `matrix`."""
        if matrix.stride(0) < matrix.stride(1):
            return self.take(purpose, matrix.shape[::-1], dtype, matrix.device).T
        return self.take(purpose, matrix.shape, dtype, matrix.device)

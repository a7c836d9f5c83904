"""This module groups a rank's tiles into the batches in which a save handles them.

A tile costs tens of microseconds of Python however small it is, and a model may have tens of
thousands of small ones. So those are packed into one buffer, which is cast, brought to the host and
checksummed at once, and neighbors in the file then share a write. A schedule holds no tensor, and
the next save uses it again.
"""

import ctypes
from collections.abc import Container, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from dcp_hf.engine.casts import WIDEN_THE_FILE, Names, cast_into
from dcp_hf.engine.tiles import Bytes
from dcp_hf.errors import Error
from dcp_hf.pieces import Axis, Window
from dcp_hf.planners.save.files import WriteChunk
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensor, local_view

# On the host, packing a larger tile takes longer than handling it by itself.
_PACKED_BYTES = 128 << 10
# This type is only laid over a tensor's memory and sliced, so its length is never reached.
_Memory = ctypes.c_ubyte * (1 << 47)

# This is a local tensor's device and dtype, or None if its values are not simply its memory.
Placement = tuple[torch.device, torch.dtype] | None
# This is a local tensor's number, the offset and the count of some of its elements, and their axes
# if they are not contiguous. There may be one for each stored tensor, so it is a plain tuple.
Source = tuple[int, int, int, tuple[Axis, ...]]


class Batch(NamedTuple):
    """A `Batch` is one or more tiles of one dtype, which lie back to back in one buffer.

    If there are several, each is contiguous in its file, and all come from one device and dtype.
    """

    tiles: list[tuple[WriteChunk, Window]]
    # Tile i takes the bytes of the buffer from `edges[i]` to `edges[i + 1]`.
    edges: list[int]
    # The memory that makes up the buffer, in order. It is empty if the values are computed.
    sources: list[Source]
    # Each write has a position in the file, and a start and a stop in the buffer. There are none
    # for a tile that has gaps in the file.
    runs: list[tuple[int, int, int]]

    @classmethod
    def of(cls, chunk: WriteChunk, window: Window, tensor: int | None = None) -> "Batch":
        """Returns a batch of one tile. `tensor` is given if that holds the values as they are."""
        itemsize, numel = chunk.dtype.itemsize, window.numel
        run = chunk.position + window.start[0] * itemsize, 0, numel * itemsize
        contiguous = window.last(0) - window.start[0] < numel
        sources = [] if tensor is None else [(tensor, window.offset, numel, _strided(window.axes))]
        return cls([(chunk, window)], [0, numel * itemsize], sources, [run] if contiguous else [])

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the tiles are stored."""
        return self.tiles[0][0].dtype

    def values(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Returns the values of the sources, joined on their own device."""
        views = [_view(tensors[source[0]], source) for source in self.sources]
        if len(views) == 1:
            return views[0]
        return torch.cat([view if view.dim() == 1 else view.reshape(-1) for view in views])

    def in_memory(self, tensors: Sequence[torch.Tensor]) -> Bytes | None:
        """Returns the sources' own memory on the host, if it is one contiguous range."""
        (number, offset, _, axes), *others = self.sources
        if others or axes:
            return None
        return np.asarray(host_bytes(tensors[number], offset, self.edges[-1], self.dtype.itemsize))

    def pack(self, tensors: Sequence[torch.Tensor], out: Bytes) -> None:
        """Copies the bytes of sources on the host, which have the stored dtype, into `out`.

        It goes by address, because each call to torch would pass the GIL to and fro.
        """
        itemsize, packed, at = self.dtype.itemsize, out.data, 0
        for source in self.sources:
            number, offset, numel, axes = source
            tensor, size = tensors[number], numel * itemsize
            if axes:
                tensor, offset = _view(tensor, source).contiguous(), 0
            packed[at : at + size] = host_bytes(tensor, offset, size, itemsize)
            at += size


def cast_batch(batch: Batch, values: torch.Tensor, out: torch.Tensor, shift: float) -> torch.Tensor:
    """Sets `out` to a batch's `values + shift`, and returns it. An error names the right tile."""
    names: Names = ((chunk.name, window.numel) for chunk, window in batch.tiles)
    cast_into(names, values, out, shift, WIDEN_THE_FILE)
    return out


def placement_of(local: LocalTensor) -> Placement:
    """Returns all that a schedule depends on about a local tensor."""
    return None if local.staged else _shared(local.tensor.device, local.tensor.dtype)


@cache
def _shared(device: torch.device, dtype: torch.dtype) -> Placement:
    """Returns one object for equal placements. Thousands would set off the cycle collector."""
    return device, dtype


def schedule(
    chunks: Iterable[WriteChunk],
    copies: Sequence[Copy],
    placements: Sequence[Placement],
    computed: Container[str],
    tile_bytes: int,
) -> list[Batch | WriteChunk]:
    """Groups a rank's chunks of one file, given in the file's order, into batches.

    A chunk is returned as it is if it has to be cut into tiles first, or if its values are
    `computed`. So a schedule grows with the number of chunks, and not with their size.
    """
    steps: list[Batch | WriteChunk] = []
    strided: list[WriteChunk] = []
    # The batch that is being filled, for each placement and stored dtype.
    filling: dict[tuple[Placement, torch.dtype], Batch] = {}
    for chunk in chunks:
        # This loop runs for every stored tensor, and unpacking is faster than naming each field.
        name, dtype, _, position, _, region, (first, file_axes), _ = chunk
        if file_axes and (len(file_axes) > 1 or file_axes[0][1] > 1):
            strided.append(chunk)
            continue
        numel, itemsize = file_axes[0][0] if file_axes else 1, dtype.itemsize
        if region is None or (size := numel * itemsize) > tile_bytes or name in computed:
            steps.append(chunk)
            continue
        _, window, tensor, _, shift, _, scales = copies[region]
        _, axes, offset = window
        held = axes[0][0] if len(axes) == 1 else window.numel
        if shift or scales or held != numel or not (placement := placements[tensor]):
            steps.append(chunk)
            continue
        if size > _PACKED_BYTES and placement[0].type == "cpu":
            steps.append(Batch.of(chunk, window, tensor))
            continue

        batch = filling.get((placement, dtype))
        if batch is None or batch.edges[-1] + size > tile_bytes:
            filling[placement, dtype] = Batch.of(chunk, window, tensor)
            steps.append(filling[placement, dtype])
            continue
        tiles, edges, sources, runs = batch
        at, position, axes = edges[-1], position + first * itemsize, _strided(axes)
        tiles.append((chunk, window))
        edges.append(at + size)
        run_position, run_start, _ = runs[-1]
        if run_position + at - run_start == position:
            runs[-1] = run_position, run_start, at + size
        else:
            runs.append((position, at, at + size))
        last_tensor, last_offset, last_numel, last_axes = sources[-1]
        if last_tensor == tensor and last_offset + last_numel == offset and not (axes or last_axes):
            sources[-1] = tensor, last_offset, last_numel + numel, ()
        else:
            sources.append((tensor, offset, numel, axes))
    # Strided chunks share their pages with other ranks, and flushing those early would send them
    # out twice. They go last, while the disk is busy with the others.
    return [*steps, *strided]


def _strided(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    """Returns the axes of a flat window, or () if its elements are contiguous in their buffer."""
    expected = 1
    for size, _, _, stride in reversed(axes):
        if stride != expected:
            return axes
        expected *= size
    return ()


def host_bytes(tensor: torch.Tensor, offset: int, size: int, itemsize: int) -> memoryview:
    """Returns `size` bytes of a tensor on the host, from the element `offset` past its first."""
    storage, start = tensor.untyped_storage(), (int(tensor.storage_offset()) + offset) * itemsize
    if start + size > storage.nbytes():
        raise Error("A tensor's memory was released during the save: offload it only afterwards.")
    return memoryview(_Memory.from_address(storage.data_ptr() + start)).cast("B")[:size]


def _view(tensor: torch.Tensor, source: Source) -> torch.Tensor:
    _, offset, numel, axes = source
    return local_view(tensor, Window((0,), axes or (Axis(numel, 0, 1, 1),), offset))

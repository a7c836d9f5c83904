"""This module produces the bytes of another framework's file, from its start to its end.

It reads the source in batches of a few megabytes, into two buffers in turn, so that one batch is
being read while the last is being written.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.engine.buffers import CACHE_LINE, SMALL_CONVERSION_BATCH, BufferPool, aligned, allocate
from dcp_hf.engine.checksums import Verifier
from dcp_hf.engine.read import TensorReader, flat_copies
from dcp_hf.layouts.framework import ComputedEntry, ComputeStep, CopiedEntry, FrameworkFile, size_of
from dcp_hf.pieces import Window, contiguous_strides
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.header import check_storable, encode_header
from dcp_hf.storage.threads import thread_pool
from dcp_hf.tensors.local import LocalTensors

# A file is a sequence of segments: literal bytes, tensors to copy, and tensors to compute.
Segment = bytes | CopiedEntry | ComputedEntry
# A tile is literal bytes, or a range of the elements of a flattened tensor.
_Tile = bytes | tuple[CopiedEntry, range]
_Content = list[bytes | memoryview]
# A batch is a function that is given a buffer to use, and returns the file's next bytes.
_Batch = Callable[[torch.Tensor], _Content]


def segments_of(file: FrameworkFile) -> list[Segment]:
    """Returns what the file consists of, in order. By default it is a safetensors file."""
    tensors = file.tensors()
    infos = {name: TensorInfo(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    if file.file_format:
        return [
            part if isinstance(part, bytes) else tensors[part] for part in file.file_format(infos)
        ]
    check_storable(infos)
    # The widest dtypes come first, so that every tensor is aligned to the size of its elements.
    names = sorted(infos, key=lambda name: -infos[name].dtype.itemsize)
    return [encode_header({name: infos[name] for name in names}), *map(tensors.__getitem__, names)]


def length_of(segments: Iterable[Segment]) -> int:
    """Returns the number of bytes in the segments."""
    return sum(len(each) if isinstance(each, bytes) else size_of(each) for each in segments)


class Streamer:
    """A `Streamer` produces one file at a time, with `budget` bytes for its buffers and its reads.

    `catalog` is the checkpoint with its quantized weights shown as decoded.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        catalog: DequantizedCatalog,
        budget: int,
        verifier: Verifier | None = None,
    ) -> None:
        limits = BufferPool(budget).for_conversion_batches(remote=checkpoint.folder.is_remote)
        reading, self._batch_bytes, self._buffer_bytes = limits
        self._catalog, self.reader = catalog, TensorReader(checkpoint, reading, verifier=verifier)

    def blocks(self, segments: list[Segment]) -> Iterator[bytes | memoryview]:
        """Yields the file's bytes. Each piece is valid until the next is asked for."""
        buffers = allocate((2, self._buffer_bytes))
        with thread_pool(1) as pool:
            ready: _Content = []
            for number, batch in enumerate(self._batches(segments)):
                next_batch = pool.submit(batch, buffers[number % 2])
                yield from ready
                ready = next_batch.result()
            yield from ready

    def _batches(self, segments: list[Segment]) -> Iterator[_Batch]:
        tiles: list[_Tile] = []
        used = 0
        for segment in segments:
            if isinstance(segment, bytes):
                tiles.append(segment)
                continue
            if isinstance(segment, ComputedEntry):
                yield partial(self._read, tiles)
                yield from (partial(self._compute, step, segment.dtype) for step in segment.steps)
                tiles, used = [], 0
                continue
            limit = self._buffer_bytes if _is_large_transpose(segment) else self._batch_bytes
            for elements in _split(segment, limit):
                size = aligned(len(elements) * segment.dtype.itemsize, CACHE_LINE)
                if used + size > limit:
                    yield partial(self._read, tiles)
                    tiles, used = [], 0
                tiles.append((segment, elements))
                used += size
        yield partial(self._read, tiles)

    def _read(self, tiles: list[_Tile], buffer: torch.Tensor) -> _Content:
        """Reads the tiles into `buffer`, and returns their bytes."""
        content: _Content = []
        reads, at = list[tuple[CopiedEntry, range, torch.Tensor]](), 0
        for tile in tiles:
            if isinstance(tile, bytes):
                content.append(tile)
                continue
            entry, elements = tile
            data = buffer[at : at + len(elements) * entry.dtype.itemsize]
            reads.append((entry, elements, data.view(entry.dtype)))
            content.append(data.numpy().data)
            at += aligned(len(data), CACHE_LINE)
        self._fill(reads)
        return content

    def _compute(self, step: ComputeStep, dtype: torch.dtype, _: torch.Tensor) -> _Content:
        """Reads a step's inputs whole, and returns the bytes of its result."""
        inputs = [allocate(entry.shape, entry.dtype) for entry in step.inputs]
        pairs = zip(step.inputs, inputs, strict=True)
        self._fill([(entry, range(out.numel()), out.view(-1)) for entry, out in pairs])
        result = step.compute(*inputs)
        assert result.dtype == dtype
        return [result.contiguous().view(-1).view(torch.uint8).numpy().data]

    def _fill(self, reads: list[tuple[CopiedEntry, range, torch.Tensor]]) -> None:
        """Reads the given elements of each flattened entry into the tensor beside it."""
        copies = []
        for number, (entry, elements, _) in enumerate(reads):
            decoded = None if entry.as_stored else self._catalog
            copies += flat_copies(entry.expr, elements, decoded, number, entry.shift)
        self.reader.fill(copies, LocalTensors.wrapping(*(out for _, _, out in reads)))


def _split(entry: CopiedEntry, limit: int) -> Iterator[range]:
    """Splits a flattened tensor into ranges of at most `limit` bytes.

    They are whole matrices or else whole rows where those fit, which takes the fewest reads.
    """
    most, count = limit // entry.dtype.itemsize, math.prod(entry.shape)
    unit = next((stride for stride in contiguous_strides(entry.shape) if 0 < stride <= most), 1)
    length = most // unit * unit
    return (range(start, min(count, start + length)) for start in range(0, count, length))


def _is_large_transpose(entry: CopiedEntry) -> bool:
    """Returns whether a tensor exceeds a batch, and its first elements are in different rows."""
    if size_of(entry) <= SMALL_CONVERSION_BATCH:
        return False
    (pair,) = Window.box([0], [2], [1])
    stored, window = next(entry.expr.reshape([math.prod(entry.shape)]).pieces(pair))
    return bool(stored and any(axis.dim < len(stored.shape) - 1 for axis in window.axes))

"""A file's bytes from start to end, read from the source one *lot* ahead of the writing."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.engine.read import TensorReader
from dcp_hf.engine.verifying import Verifier
from dcp_hf.layouts.framework import Computed, Entry, File, Step, size_of
from dcp_hf.pieces import Window, contiguous_strides
from dcp_hf.quant.decoded import Decoded
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.header import check_storable, encode_header
from dcp_hf.storage.threads import thread_pool
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

# Small enough to be in the CPU's cache still when it is written. A remote source needs more, to
# have many requests in flight; and so does a transposed matrix, which each of its lots reads anew.
_SMALL_LOT, _LARGE_LOT = 8 << 20, 256 << 20
_ALIGNMENT = 64

Segment = bytes | Entry | Computed
Blocks = list[bytes | memoryview]
# Given a buffer to use, it gives the next blocks of the file.
_Lot = Callable[[torch.Tensor], Blocks]


def segments_of(file: File) -> list[Segment]:
    tensors = file.tensors()
    infos = {name: TensorInfo(tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
    if file.frame:
        return [part if isinstance(part, bytes) else tensors[part] for part in file.frame(infos)]
    check_storable(infos)
    # The widest first, so that every tensor is aligned to its element.
    names = sorted(infos, key=lambda name: -infos[name].dtype.itemsize)
    return [encode_header({name: infos[name] for name in names}), *map(tensors.__getitem__, names)]


def length_of(segments: Iterable[Segment]) -> int:
    return sum(len(each) if isinstance(each, bytes) else size_of(each) for each in segments)


class Streamer:
    """`budget` is for two lots, and for reading them: which takes half if it is from a store."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        catalog: Decoded,
        budget: int,
        verifier: Verifier | None = None,
    ) -> None:
        remote = checkpoint.folder.is_remote
        reading = budget // (2 if remote else 8)
        self._most = min(_LARGE_LOT, (budget - reading) // 2) // _ALIGNMENT * _ALIGNMENT
        self._lot = self._most if remote else min(_SMALL_LOT, self._most)
        self._catalog, self.transfer = catalog, TensorReader(checkpoint, reading, verifier=verifier)

    def blocks(self, segments: list[Segment]) -> Iterator[bytes | memoryview]:
        """Each block lasts until the next is asked for."""
        buffers = torch.empty((2, self._most), dtype=torch.uint8, device="cpu")
        with thread_pool(1) as pool:
            ready: Blocks = []
            for turn, lot in enumerate(self._lots(segments)):
                coming = pool.submit(lot, buffers[turn % 2])
                yield from ready
                ready = coming.result()
            yield from ready

    def _lots(self, segments: list[Segment]) -> Iterator[_Lot]:
        tiles: list[bytes | tuple[Entry, range]] = []
        used = 0
        for segment in segments:
            if isinstance(segment, bytes):
                tiles.append(segment)
                continue
            if isinstance(segment, Computed):
                yield partial(self._read, tiles)
                yield from (partial(self._compute, step, segment.dtype) for step in segment.steps)
                tiles, used = [], 0
                continue
            lot = self._most if _transposes(segment) else self._lot
            for elements in _tiles(segment, lot):
                size = -(-len(elements) * segment.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
                if used + size > lot:
                    yield partial(self._read, tiles)
                    tiles, used = [], 0
                tiles.append((segment, elements))
                used += size
        yield partial(self._read, tiles)

    def _read(self, tiles: list[bytes | tuple[Entry, range]], buffer: torch.Tensor) -> Blocks:
        blocks: Blocks = []
        fills, at = list[tuple[Entry, range, torch.Tensor]](), 0
        for tile in tiles:
            if isinstance(tile, bytes):
                blocks.append(tile)
                continue
            entry, elements = tile
            raw = buffer[at : at + len(elements) * entry.dtype.itemsize]
            fills.append((entry, elements, raw.view(entry.dtype)))
            blocks.append(raw.numpy().data)
            at += -(-len(raw) // _ALIGNMENT) * _ALIGNMENT
        self._fill(fills)
        return blocks

    def _compute(self, step: Step, dtype: torch.dtype, _: torch.Tensor) -> Blocks:
        inputs = [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in step.inputs]
        pairs = zip(step.inputs, inputs, strict=True)
        self._fill([(e, range(t.numel()), t.view(-1)) for e, t in pairs])
        result = step.compute(*inputs)
        assert result.dtype == dtype
        return [result.contiguous().view(-1).view(torch.uint8).numpy().data]

    def _fill(self, tiles: list[tuple[Entry, range, torch.Tensor]]) -> None:
        """Reads those elements of each flattened entry into its tensor."""
        copies = []
        for number, (entry, elements, _) in enumerate(tiles):
            flat = entry.expr.reshape([math.prod(entry.shape)])
            for window in Window.box([elements.start], [len(elements)], [1]):
                for piece in flat.pieces(window):
                    copy = Copy(*piece, number, shift=entry.shift)
                    copies.append(copy if entry.coded else copy.decoding(self._catalog))
        self.transfer.fill(copies, LocalTensors.wrapping(*(out for _, _, out in tiles)))


def _tiles(entry: Entry, lot: int) -> Iterator[range]:
    """Of whole matrices or else whole rows, where they fit, which takes the fewest reads."""
    most, count = lot // entry.dtype.itemsize, math.prod(entry.shape)
    unit = next((each for each in contiguous_strides(entry.shape) if 0 < each <= most), 1)
    length = most // unit * unit
    return (range(start, min(count, start + length)) for start in range(0, count, length))


def _transposes(entry: Entry) -> bool:
    """Whether its first two elements lie in different rows of the source."""
    if size_of(entry) <= _SMALL_LOT:
        return False
    (pair,) = Window.box([0], [2], [1])
    source, window = next(entry.expr.reshape([math.prod(entry.shape)]).pieces(pair))
    return bool(source and any(axis.dim < len(source.shape) - 1 for axis in window.axes))

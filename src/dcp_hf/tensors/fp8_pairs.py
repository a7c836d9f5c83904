"""A model's FP8 tensors and their scales: as two values, or in Transformer Engine's one."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import product
from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.pieces import Box, Shape, Window
from dcp_hf.quant.alignment import block_windows
from dcp_hf.quant.encoding import Scaled
from dcp_hf.quant.weights import (
    BLOCK,
    CHANNEL,
    EXPONENTS,
    FP8,
    TENSOR,
    WHOLE,
    BlockShape,
    covered_by,
    grid_of,
    overlap,
    part_of,
)
from dcp_hf.tensors.local import LocalTensor, Shard

_SCALE_SUFFIXES = ("_scale_inv", "_scale")


class Holding(NamedTuple):
    """A box of a whole tensor, and this rank's memory for it."""

    tensor: torch.Tensor
    box: Box

    def within(self, box: Box) -> "list[Holding]":
        part = overlap(self.box, box)
        return [Holding(part_of(self.tensor, self.box, part), part)] if part else []

    @property
    def window(self) -> Window:
        starts = [span.start for span in self.box]
        return Window.box(starts, self.tensor.shape, self.tensor.stride())[0]

    def block_windows(self, block_shape: BlockShape, shape: Shape) -> Iterator[Window]:
        """For a box of the scales of a weight of `shape`."""
        return block_windows(
            covered_by(self.box, block_shape, shape), block_shape, self.tensor.stride(), 0
        )


class Pair(NamedTuple):
    """The scales are a grid over the whole weight, and each of the two is sharded on its own."""

    name: str
    shape: Shape
    grid: Shape
    qdata: list[LocalTensor]
    scales: list[LocalTensor]

    @property
    def scale_name(self) -> str:
        return str(self.scales[0].shards[0].name)

    @property
    def held_codes(self) -> list[Holding]:
        return [each for local in self.qdata for each in _holdings(local, len(self.shape))]

    @property
    def held_scales(self) -> list[Holding]:
        return [each for local in self.scales for each in _holdings(local, len(self.shape))]

    def matrices(self) -> list[Box]:
        """The whole of each matrix of which this rank holds a code or a scale."""
        held = (each.box[:-2] for each in (*self.held_codes, *self.held_scales))
        indices = dict.fromkeys(index for box in held for index in product(*box))
        whole = tuple(map(range, self.shape[-2:]))
        return [(*(range(at, at + 1) for at in index), *whole) for index in indices]

    def block_shape(self, stated: Iterable[BlockShape]) -> BlockShape | None:
        """The first that gives the grid: of those stated, else of the usual ones.

        Failing that, each side is a power of two or divides the weight, unless it could be either.
        """
        sides = [_side(size, n) for size, n in zip(self.shape[-2:], self.grid[-2:], strict=True)]
        inferred = [(sides[0], sides[1])] if all(sides) else []
        cells = (*stated, BLOCK, CHANNEL, TENSOR, *inferred)
        return next(
            (block_shape for block_shape in cells if grid_of(self.shape, block_shape) == self.grid),
            None,
        )


def pairs_in(local_tensors: Iterable[LocalTensor], ordinary: Container[str]) -> list[Pair]:
    """`ordinary` has the names that are tensors in their own right."""
    named: defaultdict[str, list[LocalTensor]] = defaultdict(list)
    for local in local_tensors:
        if len(local.shards) == 1 and not local.staged and local.shards[0].name:
            named[local.shards[0].name].append(local)
    pairs = []
    for name, qdata in named.items():
        shape = qdata[0].shards[0].shape
        if qdata[0].tensor.dtype not in FP8 or len(shape) < 2:
            continue
        for scale in (name + suffix for suffix in _SCALE_SUFFIXES):
            scales = [] if scale in ordinary else named.get(scale, [])
            usable = scales and scales[0].tensor.dtype in (*FLOATS, *EXPONENTS)
            if usable and (grid := _as_grid(scales[0].shards[0].shape, shape)):
                pairs.append(Pair(name, shape, grid, qdata, scales))
                break
    return pairs


def engine_cells(scaled: Scaled, shard: Shard, strides: Shape) -> list[Window] | None:
    """The `cell_windows` of a shard of a Transformer Engine matrix; None if it cuts a block."""
    qdata, windows = scaled.qdata, list[Window]()
    for window in shard.windows:
        corner, box = divmod(window.offset, qdata.shape[1]), window.bounds
        if len(box) != 2 or any(a.stride != qdata.stride(a.dim) for a in window.axes):
            return None
        for at, span, block, size in zip(corner, box, BLOCK, qdata.shape, strict=True):
            if at % block or (len(span) % block and at + len(span) != size):
                return None
        offset = sum(at // n * s for at, n, s in zip(corner, BLOCK, strides, strict=True))
        windows += block_windows(box, BLOCK, strides, offset)
    return windows


def _side(size: int, cells: int) -> int:
    """0 if it cannot be told."""
    if cells <= 1 or not size:
        return WHOLE
    sides = (1 << (-(-size // cells) - 1).bit_length(), size // cells if size % cells == 0 else 0)
    fitting = {side for side in sides if side and -(-size // side) == cells}
    return BLOCK[0] if BLOCK[0] in fitting else fitting.pop() if len(fitting) == 1 else 0


def _as_grid(scale: Shape, weight: Shape) -> Shape | None:
    if len(scale) == len(weight):
        return scale if scale[:-2] == weight[:-2] else None
    vector = len(weight) == 2 and len(scale) < 2 and math.prod(scale) in (1, weight[0])
    return (math.prod(scale), 1) if vector else None


def _holdings(local: LocalTensor, dims: int) -> Iterator[Holding]:
    """A scalar or a vector of scales gains dimensions at its end."""
    for window in local.shards[0].windows:
        box = (*window.bounds, *(range(1),) * (dims - len(window.start)))
        strides = {axis.dim: axis.stride for axis in window.axes}
        shape, tensor = list(map(len, box)), local.tensor.detach()
        if local.unallocated:
            yield Holding(torch.empty(shape, dtype=tensor.dtype, device="meta"), box)
            continue
        offset = tensor.storage_offset() + window.offset
        yield Holding(
            tensor.as_strided(shape, [strides.get(d, 1) for d in range(dims)], offset), box
        )

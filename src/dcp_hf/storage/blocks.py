"""Turns pieces into blocks: strided parts of one file, each small enough for one worker's turn."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import torch

from dcp_hf.pieces import Window, contiguous_strides
from dcp_hf.storage.header import Chunk
from dcp_hf.storage.scatter import MAX_GAP, Rows

# Shorter runs are cheaper to read whole and pick from than to hand to the kernel one by one.
_MIN_RUN = 256


class Dim(NamedTuple):
    """`size` elements, `step` elements apart in the file and `stride` apart in the tensor."""

    size: int
    step: int
    stride: int


class Block(NamedTuple):
    """From byte `position` of the chunk's file to element `offset` of `tensor`, outermost first."""

    position: int
    chunk: Chunk
    dims: tuple[Dim, ...]
    tensor: torch.Tensor
    offset: int
    # Whether the file's bytes can go into the tensor's memory as they are.
    direct: bool
    name: str
    shift: float

    @property
    def size(self) -> int:
        """The bytes that are wanted."""
        return math.prod(dim.size for dim in self.dims) * self.chunk.dtype.itemsize

    @property
    def work(self) -> int:
        """The bytes that are read, short gaps included."""
        itemsize, work, span = self.chunk.dtype.itemsize, 1, 1
        for size, step, _ in reversed(self.dims):
            through = work == span and (step - span) * itemsize <= MAX_GAP
            span += (size - 1) * step
            work = span if through else work * size
        return work * itemsize

    def split(self, limit: int) -> "Iterator[Block]":
        """Blocks that each read at most `limit` bytes."""
        work = self.work
        if work <= limit or not self.dims:
            yield self
            return
        for part in self.parts(max(1, self.dims[0].size * limit // work)):
            yield from part.split(limit)

    def parts(self, taken: int) -> "Iterator[Block]":
        """Blocks that each have `taken` of the outermost dimension."""
        (size, step, stride), *inner = self.dims
        for first in range(0, size, taken):
            rest = min(taken, size - first)
            yield self._replace(
                position=self.position + first * step * self.chunk.dtype.itemsize,
                dims=(Dim(rest, step, stride), *inner) if rest > 1 else tuple(inner),
                offset=self.offset + first * stride,
            )

    def in_place(self) -> Iterator[Rows]:
        """The reads that fill the tensor, for a direct block."""
        itemsize, dims = self.chunk.dtype.itemsize, self.dims
        run, outer = (dims[-1].size, dims[:-1]) if dims else (1, ())
        address = self.tensor.data_ptr() + self.offset * itemsize
        return _rows(self.position, address, run, outer, itemsize)

    def packed(self) -> tuple[int, list[Dim], list[int]]:
        """How the block lies in scratch: a run's length, the dims over runs, and all strides."""
        itemsize, run, outer = self.chunk.dtype.itemsize, 1, list(self.dims)
        strides: list[int] = []
        while outer:
            size, step, _ = outer[-1]
            if step != run and (run * itemsize >= _MIN_RUN or (step - run) * itemsize > MAX_GAP):
                break
            run += (size - 1) * step
            strides.insert(0, outer.pop().step)
        dense = contiguous_strides([*(dim.size for dim in outer), run])[:-1]
        outer = [dim._replace(stride=stride) for dim, stride in zip(outer, dense, strict=True)]
        return run, outer, [*dense, *strides]

    def in_scratch(self, address: int) -> Iterator[Rows]:
        """The reads that pack the block at `address`. They take at most `work` bytes."""
        run, outer, _ = self.packed()
        return _rows(self.position, address, run, outer, self.chunk.dtype.itemsize)


def blocks_of(
    name: str, chunks: Sequence[Chunk], window: Window, tensor: torch.Tensor, shift: float
) -> Iterator[Block]:
    """The blocks that bring `window` of the stored tensor `name` into `tensor`."""
    for chunk in chunks:
        parts = [window]
        for dim, low in enumerate(chunk.start or ()):
            high = low + chunk.shape[dim]
            parts = [
                part.moved(dim, -low) for whole in parts for part in whole.clip(dim, low, high)
            ]
        itemsize = chunk.dtype.itemsize
        for part in parts:
            (first,), axes, _ = part.flat(chunk.shape)
            dims = tuple(Dim(axis.size, axis.step, axis.stride) for axis in axes)
            direct = (
                chunk.dtype == tensor.dtype
                and tensor.is_cpu
                and not shift
                and (not dims or dims[-1][1:] == (1, 1))
                and (len(dims) < 2 or dims[-1].size * itemsize >= _MIN_RUN)
            )
            position = chunk.position + first * itemsize
            yield Block(position, chunk, dims, tensor, part.offset, direct, name, shift)


def _rows(
    position: int, address: int, run: int, outer: Sequence[Dim], itemsize: int
) -> Iterator[Rows]:
    if not outer:
        yield Rows(position, address, run * itemsize)
        return
    *planes, (size, step, stride) = outer
    for index in product(*(range(plane.size) for plane in planes)):
        at = list(zip(index, planes, strict=True))
        yield Rows(
            position + itemsize * sum(i * plane.step for i, plane in at),
            address + itemsize * sum(i * plane.stride for i, plane in at),
            run * itemsize,
            size,
            step * itemsize,
            stride * itemsize,
        )

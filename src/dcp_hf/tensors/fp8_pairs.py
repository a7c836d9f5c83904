"""This module finds FP8 weights that a state dict holds as two values: the data and its scales."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from itertools import product
from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.pieces import Box, Shape
from dcp_hf.quant.encoding import QuantFormat
from dcp_hf.quant.weights import BLOCK, CHANNEL, EXPONENTS, FP8, TENSOR, WHOLE, BlockShape, grid_of
from dcp_hf.tensors.fp8 import FP8Tensor, LocalBox
from dcp_hf.tensors.local import LocalTensor

_SCALE_SUFFIXES = ("_scale_inv", "_scale")


class FP8Pair(NamedTuple):
    """An `FP8Pair` is an FP8 weight and the tensor of scales beside it, each sharded on its own.

    The scales are a grid over the whole weight. The state dict does not say how large their blocks
    are, so the pair becomes an `FP8Tensor` only once the checkpoint or the config has been asked.
    """

    name: str
    shape: Shape
    grid: Shape
    qdata: list[LocalTensor]
    scales: list[LocalTensor]

    def matrices(self) -> list[Box]:
        """Returns the whole box of each matrix of which this rank holds any data or any scale."""
        stacks = (
            window.bounds[: len(self.shape) - 2]
            for local in (*self.qdata, *self.scales)
            for window in local.shards[0].windows
        )
        indices = dict.fromkeys(index for stack in stacks for index in product(*stack))
        whole = tuple(map(range, self.shape[-2:]))
        return [(*(range(at, at + 1) for at in index), *whole) for index in indices]

    def quantized(self, stated: Iterable[BlockShape]) -> FP8Tensor | None:
        """Returns the pair as one tensor, or None if no block shape explains its grid of scales.

        The `stated` block shapes are tried first, then the usual ones, and last one that is
        inferred from the sizes.
        """
        height, width = map(_block_side, self.shape[-2:], self.grid[-2:])
        inferred = [(height, width)] if height and width else []
        for block_shape in (*stated, BLOCK, CHANNEL, TENSOR, *inferred):
            if grid_of(self.shape, block_shape) == self.grid:
                qdata, scale = self.qdata[0].tensor.dtype, self.scales[0].tensor.dtype
                return FP8Tensor(
                    self.name,
                    self.shape,
                    QuantFormat(block_shape, qdata, scale, power_of_two=scale in EXPONENTS),
                    list(_boxes(self.qdata, len(self.shape))),
                    list(_boxes(self.scales, len(self.shape))),
                    scale_label=str(self.scales[0].shards[0].name),
                )
        return None


def find_pairs(local_tensors: Iterable[LocalTensor], ordinary: Container[str]) -> list[FP8Pair]:
    """Returns the pairs among these tensors. A name in `ordinary` is never taken for scales."""
    by_name: defaultdict[str, list[LocalTensor]] = defaultdict(list)
    for local in local_tensors:
        if len(local.shards) == 1 and not local.staged and local.shards[0].name:
            by_name[local.shards[0].name].append(local)
    pairs = []
    for name, qdata in by_name.items():
        shape = qdata[0].shards[0].shape
        if qdata[0].tensor.dtype not in FP8 or len(shape) < 2:
            continue
        for scale_name in (name + suffix for suffix in _SCALE_SUFFIXES):
            scales = [] if scale_name in ordinary else by_name.get(scale_name, [])
            usable = scales and scales[0].tensor.dtype in (*FLOATS, *EXPONENTS)
            if usable and (grid := _as_grid(scales[0].shards[0].shape, shape)):
                pairs.append(FP8Pair(name, shape, grid, qdata, scales))
                break
    return pairs


def _block_side(size: int, blocks: int) -> int:
    """Infers the length of the blocks that cut `size` into that many. Returns 0 if it cannot.

    The length is a power of two or divides `size`. If it could be either, only 128 is believed.
    """
    if blocks <= 1 or not size:
        return WHOLE
    power_of_two = 1 << (-(-size // blocks) - 1).bit_length()
    divisor = size // blocks if size % blocks == 0 else 0
    fitting = {side for side in (power_of_two, divisor) if side and -(-size // side) == blocks}
    return BLOCK[0] if BLOCK[0] in fitting else fitting.pop() if len(fitting) == 1 else 0


def _as_grid(scale: Shape, weight: Shape) -> Shape | None:
    """Returns the shape of the scales with as many dimensions as the weight, if they fit it."""
    if len(scale) == len(weight):
        return scale if scale[:-2] == weight[:-2] else None
    vector = len(weight) == 2 and len(scale) < 2 and math.prod(scale) in (1, weight[0])
    return (math.prod(scale), 1) if vector else None


def _boxes(local_tensors: Iterable[LocalTensor], dims: int) -> Iterator[LocalBox]:
    """Yields a box for each window. A scalar or a vector of scales gains dimensions at its end."""
    for local in local_tensors:
        for window in local.shards[0].windows:
            box = (*window.bounds, *(range(1),) * (dims - len(window.start)))
            shape, tensor = list(map(len, box)), local.tensor.detach()
            if local.unallocated:
                yield LocalBox(torch.empty(shape, dtype=tensor.dtype, device="meta"), box)
                continue
            by_dim = {axis.dim: axis.stride for axis in window.axes}
            strides = [by_dim.get(dim, 1) for dim in range(dims)]
            offset = tensor.storage_offset() + window.offset
            yield LocalBox(tensor.as_strided(shape, strides, offset), box)

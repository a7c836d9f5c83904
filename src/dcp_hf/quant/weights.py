"""A quantized weight as geometry: its stored tensors, and what part of it each element concerns.

A weight is a matrix, or a stack of them. Every format that is read is an instance of

    (codes - zero) * (scale * factor / divisor) * column_factor

in which all but the first and the scale may be absent.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.pieces import Box, Shape

# The rows and columns of a weight that share one number.
BlockShape = tuple[int, int]
# A cell's extent along a dimension that it spans, however long.
WHOLE = 1 << 62
ELEMENT, CHANNEL, TENSOR, BLOCK = (1, 1), (1, WHOLE), (WHOLE, WHOLE), (128, 128)

E4M3 = torch.float8_e4m3fn
FP8 = (E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Scales of these dtypes are powers of two: the byte b stands for 2^(b - 127).
EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)

Role = Literal["qdata", "scale", "zero", "factor", "divisor", "column_factor", "groups"]


class Packing(NamedTuple):
    """Several numbers to an element: neighbors along the weight's `dim`, from the low bits up."""

    dim: int
    bits: int
    kind: Literal["unsigned", "signed", "fp4"] = "unsigned"
    # Where in the element each neighbor is, if they are not in order.
    slots: tuple[int, ...] = ()


@dataclass(frozen=True)
class Operand:
    """The stored tensor `name`, which is a grid over the weight once it is reshaped to `shape`.

    `shape` is in the file's order, so its last two dimensions are swapped if `transposed`.
    """

    name: str
    info: TensorInfo
    shape: Shape
    block_shape: BlockShape
    transposed: bool = False
    packing: Packing | None = None

    @cached_property
    def span(self) -> BlockShape:
        """The rows and columns of the weight under one stored element."""
        return span_of(self.block_shape, self.packing, self.info.dtype)

    def flipped(self) -> "Operand":
        packing = self.packing and self.packing._replace(dim=1 - self.packing.dim)
        return replace(
            self,
            block_shape=self.block_shape[::-1],
            transposed=not self.transposed,
            packing=packing,
        )


@dataclass(frozen=True, eq=False)
class Quantized:
    name: str
    shape: Shape
    operands: dict[Role, Operand]
    # The zero point where none is stored. Otherwise it is added to those, and packed ones wrap.
    zero: int = 0
    # Whether every scale is a power of two.
    exponents: bool = False
    # Whether `groups`, which names each column's column of scales, may name any of them.
    shuffled: bool = False
    # Stored tensors that belong to the weight, and play no part in its values.
    others: tuple[str, ...] = ()

    @property
    def qdata(self) -> Operand:
        return self.operands["qdata"]

    @property
    def scale(self) -> Operand:
        return self.operands["scale"]

    @property
    def is_fp8_pair(self) -> bool:
        return self.qdata.info.dtype in FP8 and len(self.operands) == 2

    @property
    def stored(self) -> list[str]:
        return [*(operand.name for operand in self.operands.values()), *self.others]

    def same_as(self, other: "Quantized") -> bool:
        """Whether the stored tensors of one can stand for the other's."""
        return self.operands == other.operands and (self.exponents or not other.exponents)

    def needs(self, box: Box) -> Iterator[tuple[Role, Operand, Box]]:
        """The stored elements behind a box of one matrix, in the weight's orientation."""
        for role, operand in self.operands.items():
            wanted = box
            if self.shuffled and role in ("scale", "zero"):
                wanted = (box[0], range(self.shape[-1]))
            yield role, operand, blocks_under(wanted, operand.span)

    def stored_size(self, box: Box) -> int:
        """The bytes behind a box."""
        return math.prod(map(len, box[:-2])) * sum(
            len(rows) * len(columns) * operand.info.dtype.itemsize
            for _, operand, (rows, columns) in self.needs(box[-2:])
        )

    def scales_alone(self) -> "Quantized":
        """The grid of scales, as a weight whose codes they are."""
        scale = self.scale
        qdata = replace(scale, block_shape=ELEMENT)
        return Quantized(scale.name, scale.shape, {"qdata": qdata}, exponents=self.exponents)


def span_of(block_shape: BlockShape, packing: Packing | None, dtype: torch.dtype) -> BlockShape:
    if packing is None:
        return block_shape
    count = 8 * dtype.itemsize // packing.bits
    return (
        (block_shape[0] * count, block_shape[1])
        if packing.dim == 0
        else (block_shape[0], block_shape[1] * count)
    )


def extended(block_shape: Sequence[int], dims: int) -> Shape:
    """For a stack, whose matrices share no cell."""
    return (*(1,) * (dims - len(block_shape)), *block_shape)


def grid_of(shape: Shape, block_shape: BlockShape) -> Shape:
    return tuple(
        -(-size // n) for size, n in zip(shape, extended(block_shape, len(shape)), strict=True)
    )


def clamped(block_shape: BlockShape, shape: Shape) -> BlockShape:
    """Equal for cells that cut a weight of this shape alike."""
    return min(block_shape[0], max(1, shape[-2])), min(block_shape[1], max(1, shape[-1]))


def blocks_under(box: Box, block_shape: BlockShape) -> Box:
    """The cells that a box of the weight touches."""
    (rows, columns), (height, width) = box[-2:], block_shape
    return (
        *box[:-2],
        range(rows.start // height, -(-rows.stop // height)),
        range(columns.start // width, -(-columns.stop // width)),
    )


def covered_by(cells: Box, block_shape: BlockShape, shape: Shape) -> Box:
    """The box of the weight that these cells make up."""
    sizes = zip(cells, extended(block_shape, len(cells)), shape[-len(cells) :], strict=True)
    return tuple(range(span.start * n, min(span.stop * n, size)) for span, n, size in sizes)


def overlap(first: Box, second: Box) -> Box | None:
    spans = zip(first, second, strict=True)
    box = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in spans)
    return box if all(box) else None


def part_of(tensor: torch.Tensor, whole: Box, box: Box) -> torch.Tensor:
    """`box`, of a tensor that holds the box `whole`."""
    spans = zip(box, whole, tensor.stride(), strict=True)
    at = tensor.storage_offset() + sum((a.start - b.start) * stride for a, b, stride in spans)
    return tensor.as_strided(list(map(len, box)), tensor.stride(), at)

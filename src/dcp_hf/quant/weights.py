"""This module describes a quantized weight: its stored tensors, and how each lies over the weight.

A weight is a matrix, or a stack of matrices. In every format that can be read, its values are

    (qdata - zero) * (scale * factor / divisor) * column_factor

where all terms but `qdata` and `scale` may be absent.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.pieces import Box, Shape

# The number of rows and of columns of a weight that share one number, such as a scale.
BlockShape = tuple[int, int]
# The side of a block that spans a whole dimension, however long that is.
WHOLE = 1 << 62
ELEMENT, CHANNEL, TENSOR, BLOCK = (1, 1), (1, WHOLE), (WHOLE, WHOLE), (128, 128)

E4M3 = torch.float8_e4m3fn
FP8 = (E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Scales of these dtypes are powers of two: the byte b stands for 2^(b - 127).
EXPONENTS = (torch.float8_e8m0fnu, torch.uint8)

# The terms of the formula above. `groups` gives the column of scales for each column of the weight.
Role = Literal["qdata", "scale", "zero", "factor", "divisor", "column_factor", "groups"]


class Packing(NamedTuple):
    """A `Packing` puts several numbers into each stored element, from the low bits up.

    The numbers in one element are neighbors along the weight's dimension `dim`.
    """

    dim: int
    bits: int
    kind: Literal["unsigned", "signed", "fp4"] = "unsigned"
    # The position of each neighbor within the element, if they are not in order.
    slots: tuple[int, ...] = ()


@dataclass(frozen=True)
class Operand:
    """An `Operand` is one of a weight's stored tensors, with one number for each block.

    It is a grid over the weight once it is reshaped to `shape`. That shape is in the file's order,
    so its last two dimensions are swapped if `transposed` is set.
    """

    name: str
    info: TensorInfo
    shape: Shape
    block_shape: BlockShape
    transposed: bool = False
    packing: Packing | None = None

    @cached_property
    def span(self) -> BlockShape:
        """The rows and columns of the weight that one stored element covers."""
        return element_span(self.block_shape, self.packing, self.info.dtype)

    def flipped(self) -> "Operand":
        """Returns the same stored tensor as an operand of the weight's transpose."""
        packing = self.packing and self.packing._replace(dim=1 - self.packing.dim)
        return replace(
            self,
            block_shape=self.block_shape[::-1],
            transposed=not self.transposed,
            packing=packing,
        )


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A `QuantizedWeight` describes the weight `name` of `shape` by the tensors that store it."""

    name: str
    shape: Shape
    operands: dict[Role, Operand]
    # The zero point if none is stored. Otherwise it is added to the stored ones, and packed ones
    # then wrap around.
    zero: int = 0
    # Whether every scale is a power of two.
    power_of_two: bool = False
    # Whether `groups` may give a column of the weight any column of scales, in no order.
    shuffled: bool = False
    # The stored tensor that records the weight's shape. It plays no part in the values.
    shape_record: Operand | None = None
    # The scale with which a W4A8 kernel takes the values on to FP8. It plays no part in them.
    kernel_scale: Operand | None = None
    # Whether other weights have the same stored tensor as their scale.
    shares_scale: bool = False

    @property
    def qdata(self) -> Operand:
        return self.operands["qdata"]

    @property
    def scale(self) -> Operand:
        return self.operands["scale"]

    @property
    def is_fp8_pair(self) -> bool:
        """Whether the weight consists of FP8 data, scales and nothing else."""
        return self.qdata.info.dtype in FP8 and len(self.operands) == 2

    @property
    def tensor_scale(self) -> Operand | None:
        """The number by which all scales of a matrix are multiplied or divided, as in NVFP4."""
        return self.operands.get("factor") or self.operands.get("divisor")

    @property
    def denominator(self) -> Operand | None:
        """The constant by which the tensor scale is divided, if the format stores one."""
        return self.operands.get("divisor") if "factor" in self.operands else None

    @property
    def stored(self) -> list[Operand]:
        """All of the weight's stored tensors."""
        return [*self.operands.values(), *filter(None, (self.shape_record, self.kernel_scale))]

    def same_as(self, other: "QuantizedWeight") -> bool:
        """Returns whether this weight's stored tensors can be saved as those of `other`."""
        return self.stored == other.stored and (self.power_of_two or not other.power_of_two)

    def needs(self, box: Box) -> Iterator[tuple[Role, Operand, Box]]:
        """Yields the box of each operand that it takes to decode a box of one matrix.

        The boxes are in the weight's orientation, also for a transposed operand.
        """
        for role, operand in self.operands.items():
            wanted = box
            if self.shuffled and role in ("scale", "zero"):
                wanted = (box[0], range(self.shape[-1]))
            yield role, operand, blocks_under(wanted, operand.span)

    def stored_size(self, box: Box) -> int:
        """Returns the number of stored bytes that it takes to decode a box."""
        return math.prod(map(len, box[:-2])) * sum(
            len(rows) * len(columns) * operand.info.dtype.itemsize
            for _, operand, (rows, columns) in self.needs(box[-2:])
        )

    def scales_alone(self) -> "QuantizedWeight":
        """Returns the grid of scales as a weight of its own, which decodes to their values."""
        scale = self.scale
        qdata = replace(scale, block_shape=ELEMENT)
        return QuantizedWeight(
            scale.name, scale.shape, {"qdata": qdata}, power_of_two=self.power_of_two
        )


def element_span(
    block_shape: BlockShape, packing: Packing | None, dtype: torch.dtype
) -> BlockShape:
    """Returns the rows and columns of a weight that one stored element of `dtype` covers."""
    if packing is None:
        return block_shape
    (height, width), count = block_shape, 8 * dtype.itemsize // packing.bits
    return (height * count, width) if packing.dim == 0 else (height, width * count)


def stacked_block_shape(block_shape: Sequence[int], dims: int) -> Shape:
    """Returns the block shape with `dims` dimensions. The matrices of a stack share no block."""
    return (*(1,) * (dims - len(block_shape)), *block_shape)


def grid_of(shape: Shape, block_shape: BlockShape) -> Shape:
    """Returns the number of blocks along each dimension of a weight. The last ones may be short."""
    sides = stacked_block_shape(block_shape, len(shape))
    return tuple(-(-size // side) for size, side in zip(shape, sides, strict=True))


def clamp_block_shape(block_shape: BlockShape, shape: Shape) -> BlockShape:
    """Limits a block shape to a weight's shape, so that two which cut it alike become equal."""
    return min(block_shape[0], max(1, shape[-2])), min(block_shape[1], max(1, shape[-1]))


def blocks_under(box: Box, block_shape: BlockShape) -> Box:
    """Returns the box of blocks that a box of a weight's elements touches."""
    (rows, columns), (height, width) = box[-2:], block_shape
    return (
        *box[:-2],
        range(rows.start // height, -(-rows.stop // height)),
        range(columns.start // width, -(-columns.stop // width)),
    )


def elements_of(blocks: Box, block_shape: BlockShape, shape: Shape) -> Box:
    """Returns the box of elements that a box of blocks covers, in a weight of `shape`."""
    sizes = zip(
        blocks, stacked_block_shape(block_shape, len(blocks)), shape[-len(blocks) :], strict=True
    )
    return tuple(range(span.start * side, min(span.stop * side, end)) for span, side, end in sizes)


def overlap(first: Box, second: Box) -> Box | None:
    """Returns the intersection of two boxes, or None if it is empty."""
    spans = zip(first, second, strict=True)
    box = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in spans)
    return box if all(box) else None


def part_of(tensor: torch.Tensor, whole: Box, box: Box) -> torch.Tensor:
    """Returns a view of the elements `box`, given a tensor that holds the larger box `whole`."""
    spans = zip(box, whole, tensor.stride(), strict=True)
    at = tensor.storage_offset() + sum((a.start - b.start) * stride for a, b, stride in spans)
    return tensor.as_strided(list(map(len, box)), tensor.stride(), at)

"""This module defines `FP8Tensor`, the FP8 data and scales that a model holds of a weight.

It has two sources: a Transformer Engine tensor (`transformer_engine.py`), and a pair of values in
a state dict (`fp8_pairs.py`). Loads and saves treat both alike. Where the blocks line up with the
checkpoint's they copy the data and the scales bit for bit, through the windows that this type
gives. Elsewhere they go through fp32 values, in a `DequantizedTensor` or a `QuantizingTile`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from dcp_hf.pieces import Box, Shape, Window, contiguous_strides
from dcp_hf.quant.alignment import block_windows
from dcp_hf.quant.decoding import by_block, scale_values
from dcp_hf.quant.encoding import QuantFormat, TileEncoder
from dcp_hf.quant.tiles import block_row_tiles
from dcp_hf.quant.weights import blocks_under, elements_of, grid_of, overlap, part_of
from dcp_hf.tensors.local import LocalTensor, Shard, StagedTensor, writable

# The number of values that are held at a time to quantize them, unless one row of blocks has more.
_TILE_ELEMENTS = 1 << 20


class LocalBox(NamedTuple):
    """A `LocalBox` is a box of a larger tensor, with this rank's memory for it."""

    tensor: torch.Tensor
    box: Box

    def view(self, box: Box) -> torch.Tensor:
        """Returns the memory of a box within this one."""
        return part_of(self.tensor, self.box, box)


class Section(NamedTuple):
    """A `Section` is a box of an `FP8Tensor` that is made up of whole blocks.

    `start` is the position of its corner in the whole tensor of the state dict.
    """

    box: Box
    start: Shape

    @classmethod
    def in_place(cls, box: Box) -> "Section":
        """Returns the section for an `FP8Tensor` that has the coordinates of the whole tensor."""
        return cls(box, tuple(span.start for span in box))

    def locate(self, box: Box) -> Box:
        """Returns the position of a part of the section in the whole tensor."""
        spans = zip(box, self.box, self.start, strict=True)
        return tuple(range(at + a.start - b.start, at + a.stop - b.start) for a, b, at in spans)


@dataclass(frozen=True, eq=False)
class FP8Tensor:
    """An `FP8Tensor` is a matrix or a stack of `shape`, with a scale for each block of elements.

    The blocks start at its corner. For Transformer Engine it is the rank's own matrix, of which the
    rank has all data and all scales. For a pair it is the whole weight, and the rank has some boxes
    of the data and some, perhaps others, of the grid of scales.
    """

    label: str
    shape: Shape
    format: QuantFormat
    qdata: Sequence[LocalBox]
    scales: Sequence[LocalBox]
    # The name by which messages call the scales, if they are a value of their own.
    scale_label: str = ""
    # Whether the scales may all be powers of two. A save that relies on this checks it.
    may_be_power_of_two: bool = True
    # Whether the device can use no other scales than powers of two.
    needs_power_of_two: bool = False
    # Whether the scales cannot be written one by one, as when one number stands for all of them.
    read_only: bool = False
    # This is called once a load has copied both the data and the scales.
    after_copy: Callable[[], None] | None = None

    @property
    def tensors(self) -> list[torch.Tensor]:
        """This rank's memory: that of the data, and then that of the scales."""
        return [held.tensor for held in (*self.qdata, *self.scales)]

    def copied_to(self, tensors: Iterable[torch.Tensor]) -> "FP8Tensor":
        """Returns an `FP8Tensor` for a save, in memory that holds a copy of each of `tensors`."""
        pairs = zip(tensors, (*self.qdata, *self.scales), strict=True)
        boxes, count = [LocalBox(tensor, held.box) for tensor, held in pairs], len(self.qdata)
        return replace(self, qdata=boxes[:count], scales=boxes[count:], after_copy=None)

    def sections(self, shard: Shard) -> list[Section] | None:
        """Returns the sections of a shard whose windows refer to a contiguous matrix of `shape`.

        Returns None if the shard cuts through a block, or is not laid out in plain boxes.
        """
        sections, strides = [], contiguous_strides(self.shape)
        for window in shard.windows:
            bounds = window.bounds
            if len(bounds) != 2 or any(axis.stride != strides[axis.dim] for axis in window.axes):
                return None
            spans = zip(divmod(window.offset, self.shape[1]), bounds, strict=True)
            box = tuple(range(at, at + len(span)) for at, span in spans)
            if self._elements(self._blocks(box)) != box:
                return None
            sections.append(Section(box, window.start))
        return sections

    def qdata_windows(self, section: Section) -> Iterator[tuple[LocalTensor, Window]]:
        """Yields this rank's FP8 data in a section, as windows onto the whole tensor."""
        for held, local in zip(self.qdata, self._local_qdata, strict=True):
            if part := overlap(held.box, section.box):
                start = [span.start for span in section.locate(part)]
                offset = _offset(held.box, part, local.strides)
                for window in Window.box(start, _shape(part), local.strides, offset):
                    yield local, window

    def scale_windows(self, section: Section) -> Iterator[tuple[LocalTensor, Iterator[Window]]]:
        """Yields this rank's scales in a section, as block windows onto the whole tensor."""
        for held, local in zip(self.scales, self._local_scales, strict=True):
            if blocks := overlap(held.box, self._blocks(section.box)):
                box, strides = section.locate(self._elements(blocks)), local.strides
                offset = _offset(held.box, blocks, strides)
                yield local, block_windows(box, self.format.block_shape, strides, offset)

    def other_blocks(self, section: Section) -> Iterable[Window]:
        """Returns block windows for all of a section, unless this rank has all of its scales.

        With these, a rank can check the blocks of other ranks too, and so decide as they do.
        """
        if self._scales_of(section.box) is not None:
            return ()
        block_shape = self.format.block_shape
        strides = contiguous_strides(grid_of(self.shape, block_shape))
        return block_windows(section.locate(section.box), block_shape, strides, 0)

    def dequantize(self, box: Box) -> torch.Tensor:
        """Returns the fp32 values of a box in one matrix, whose data and scales this rank has."""
        qdata, scales = _find(self.qdata, box), self._scales_of(box)
        assert qdata is not None
        assert scales is not None
        values = qdata.to(torch.float32, memory_format=torch.contiguous_format)
        grid = scale_values(scales.flatten(0, -2))
        by_block(torch.Tensor.mul_, values.flatten(0, -2), box[-2:], grid, self.format.block_shape)
        return values

    def quantize(self, box: Box, values: torch.Tensor) -> None:
        """Quantizes the fp32 values of whole blocks in one matrix, and keeps this rank's part."""
        qdata, scales = TileEncoder(self.label, self.format).encode(values.view(values.shape[-2:]))
        _store(self.qdata, LocalBox(qdata.view(_shape(box)), box))
        blocks = self._blocks(box)
        _store(self.scales, LocalBox(scales.view(_shape(blocks)), blocks))

    def dequantized(self, matrix: Box) -> "Iterator[DequantizedTensor]":
        """Yields the values of each box in a matrix for which this rank has data and scales.

        The tensor must have the name and the coordinates of the whole tensor, as a pair does.
        """
        for held in self.qdata:
            if (box := overlap(held.box, matrix)) and self._scales_of(box) is not None:
                shards = [self._shard(box)]
                yield DequantizedTensor(self.label, held.view(box), shards, fp8=self, box=box)

    def quantizing_tiles(self, matrix: Box) -> "Iterator[QuantizingTile]":
        """Yields tiles that cover each block in a matrix of which this rank has data or the scale.

        Ranks that share a block each quantize all of it, and so agree without communicating. The
        tensor must have the name and the coordinates of the whole tensor, as a pair does.
        """
        of_qdata = (overlap(held.box, matrix) for held in self.qdata)
        of_scales = (overlap(held.box, self._blocks(matrix)) for held in self.scales)
        wanted = {*map(self._blocks, filter(None, of_qdata)), *filter(None, of_scales)}
        like = self.tensors[0]
        for blocks in wanted:
            if any(other != blocks and overlap(other, blocks) == blocks for other in wanted):
                continue
            for box in block_row_tiles(blocks, self.format.block_shape, self.shape, _TILE_ELEMENTS):
                yield QuantizingTile(self.label, like, [self._shard(box)], fp8=self, box=box)

    @cached_property
    def _local_qdata(self) -> list[LocalTensor]:
        return [LocalTensor(self.label, held.tensor, []) for held in self.qdata]

    @cached_property
    def _local_scales(self) -> list[LocalTensor]:
        label, tensors = self.scale_label or self.label, [held.tensor for held in self.scales]
        if after_copy := self.after_copy:
            return [_Scales(label, tensor, [], after_copy=after_copy) for tensor in tensors]
        # A single scale is an expanded view, and is staged so that each block has its own.
        return [
            (StagedTensor if 0 in tensor.stride() else LocalTensor)(label, tensor, [])
            for tensor in tensors
        ]

    def _blocks(self, box: Box) -> Box:
        return blocks_under(box, self.format.block_shape)

    def _elements(self, blocks: Box) -> Box:
        return elements_of(blocks, self.format.block_shape, self.shape)

    def _scales_of(self, box: Box) -> torch.Tensor | None:
        return _find(self.scales, self._blocks(box))

    def _shard(self, box: Box) -> Shard:
        """Describes a contiguous buffer that holds a box of this tensor."""
        shape, start = _shape(box), [span.start for span in box]
        return Shard(self.label, self.shape, Window.box(start, shape, contiguous_strides(shape)))


@dataclass(frozen=True, eq=False, kw_only=True)
class DequantizedTensor(StagedTensor):
    """A `DequantizedTensor` presents FP8 data and scales as fp32 values, for a save to read."""

    fp8: FP8Tensor
    # None stands for all of a matrix that this rank has whole, such as a snapshot.
    box: Box | None = None

    @property
    def computed(self) -> bool:
        return True

    @property
    def shapes(self) -> list[Shape]:
        return [_shape(self.box) if self.box else self.fp8.shape]

    def read(self) -> list[torch.Tensor]:
        return [self.fp8.dequantize(self.box or tuple(map(range, self.fp8.shape)))]

    def quantized(self) -> FP8Tensor | None:
        return None if self.box else self.fp8


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantizingTile(StagedTensor):
    """A `QuantizingTile` takes a load's values in fp32, and quantizes them into an `FP8Tensor`."""

    fp8: FP8Tensor
    box: Box

    @property
    def computed(self) -> bool:
        return True

    @property
    def shapes(self) -> list[Shape]:
        return [_shape(self.box)]

    def read(self) -> list[torch.Tensor]:
        # The load overwrites every element.
        return [torch.empty(self.shapes[0], dtype=torch.float32, device=self.tensor.device)]

    def write(self, buffers: list[torch.Tensor]) -> None:
        self.fp8.quantize(self.box, buffers[0])


@dataclass(frozen=True, eq=False, kw_only=True)
class _Scales(LocalTensor):
    """These are the scales of an `FP8Tensor` whose owner has to be told when they are loaded."""

    after_copy: Callable[[], None]

    def flush(self) -> None:
        with writable(self.tensor):
            self.after_copy()


def _shape(box: Box) -> Shape:
    return tuple(map(len, box))


def _offset(whole: Box, part: Box, strides: Shape) -> int:
    """Returns where `part` starts in a buffer that holds the box `whole`."""
    return sum((a.start - b.start) * n for a, b, n in zip(part, whole, strides, strict=True))


def _find(boxes: Iterable[LocalBox], box: Box) -> torch.Tensor | None:
    """Returns the memory of `box` if one of `boxes` has all of it."""
    return next((held.view(box) for held in boxes if overlap(held.box, box) == box), None)


def _store(boxes: Iterable[LocalBox], source: LocalBox) -> None:
    """Copies `source` into whichever of `boxes` overlap it."""
    for held in boxes:
        if part := overlap(held.box, source.box):
            held.view(part).copy_(source.view(part))

"""This module reduces one rank's copies to the boxes of the checkpoint that it needs.

A *source* is a stored tensor, or a quantized weight with all of its stored tensors. Boxes of a
weight are in the weight's own coordinates, so its data and its scales always travel together.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

import torch

from dcp_hf.engine.buffers import aligned
from dcp_hf.pieces import Box, Shape, Window
from dcp_hf.quant.weights import Operand, QuantizedWeight
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy

_Each = TypeVar("_Each")

# A slab of this size is a request of a good length to an object store.
_MAX_SLAB_BYTES = 16 << 20
# Larger rounds would gain nothing, and a rank could not send one before it had read it all.
_MAX_ROUND_BYTES = 128 << 20
# A window with gaps is needed as up to this many separate parts, and otherwise as its bounding box.
_MAX_RUNS = 64


class Limits(NamedTuple):
    """`Limits` divides a `memory_budget` among the buffers of a shared load.

    Attributes:
        round_bytes: The most that a rank reads in a round, and likewise sends and receives.
        slab_bytes: The size of the largest slab.
        reading, decoding: The budgets for the engine's reads, and for its casts and decoding.
    """

    round_bytes: int
    slab_bytes: int
    reading: int
    decoding: int

    @classmethod
    def of(cls, budget: int) -> "Limits":
        # torch would round pinned buffers up to a power of two.
        round_bytes = min(_MAX_ROUND_BYTES, 1 << (budget // 8).bit_length() - 1)
        return cls(round_bytes, min(_MAX_SLAB_BYTES, round_bytes // 2), budget // 4, budget // 4)


class Grid(NamedTuple):
    """A `Grid` says how one stored tensor lies over its source.

    Attributes:
        shape: Its shape in the file's order, with as many dimensions as the source.
        spans: The indices along each dimension of the source that one element covers. A span of 0
            means that any part of the source needs the whole of that dimension.
        transposed: Whether its last two dimensions are the source's, swapped.
    """

    shape: Shape
    dtype: torch.dtype
    spans: Shape
    transposed: bool = False

    def under(self, box: Box) -> Box:
        """Returns the box of the stored tensor that a box of the source needs."""
        spans, box = self.in_file_order(self.spans), self.in_file_order(box)
        return tuple(
            range(at.start // span, -(-at.stop // span)) if span else range(size)
            for at, span, size in zip(box, spans, self.shape, strict=True)
        )

    def in_file_order(self, dims: tuple[_Each, ...]) -> tuple[_Each, ...]:
        """Reorders values that are given for each dimension of the source."""
        return (*dims[:-2], dims[-1], dims[-2]) if self.transposed else dims


class Placement(NamedTuple):
    """A `Placement` lays out the stored bytes of a box of a source in a buffer.

    Attributes:
        boxes, offsets: For each grid, the box that is needed and where it starts in the buffer.
        size: The bytes in the buffer, with the padding that aligns each grid.
        stored: The bytes of each grid, without padding.
    """

    boxes: tuple[Box, ...]
    offsets: tuple[int, ...]
    size: int
    stored: tuple[int, ...]


class Form(NamedTuple):
    """A `Form` is a source without its names. The first grid has its data, and others scales."""

    shape: Shape
    grids: tuple[Grid, ...]

    def placement(self, box: Box) -> Placement:
        return _placement(self, box)


@lru_cache(maxsize=4096)
def _placement(form: Form, box: Box) -> Placement:
    boxes, offsets, stored = tuple(grid.under(box) for grid in form.grids), [0], []
    for grid, part in zip(form.grids, boxes, strict=True):
        stored.append(math.prod(map(len, part)) * grid.dtype.itemsize)
        offsets.append(offsets[-1] + aligned(stored[-1]))
    return Placement(boxes, tuple(offsets[:-1]), offsets[-1], tuple(stored))


class Source(NamedTuple):
    """A `Source` is a stored tensor or a quantized weight, with this rank's copies from it."""

    form: Form
    # The name of the stored tensor behind each of the form's grids.
    stored: tuple[str, ...]
    # The boxes that the rank needs, each with the copies that lie within it.
    copies: dict[Box, list[Copy]]


class Needs(NamedTuple):
    """`Needs` is what a rank tells the coordinator. Its lists have an entry for each source.

    Attributes:
        names: Each source's name, and whether it is a weight to decode.
        places: A number for each source that sorts it into the order of the files.
        kinds: For each source, the number of its entry in `boxes`.
        boxes: The distinct forms, each with the boxes that are needed. Layers and experts repeat.
        links: The numbers of those sources that fill one staged tensor together.
    """

    names: list[tuple[str, bool]]
    places: list[int]
    kinds: list[int]
    boxes: list[tuple[Form, tuple[Box, ...]]]
    links: list[list[int]]


def find_needs(
    checkpoint: Checkpoint, copies: Iterable[Copy], staged: Container[int]
) -> tuple[Needs, list[Source]]:
    """Returns what the copies need, and its sources. `staged` has the staged tensors' numbers."""
    by_source: defaultdict[tuple[str, bool], list[Copy]] = defaultdict(list)
    for copy in copies:
        if copy.stored:
            by_source[copy.stored.name, copy.weight is not None].append(copy)
    files = {path: at for at, path in enumerate(sorted(f.path for f in checkpoint.weight_files))}
    needs, sources = Needs(list(by_source), [], [], [], []), []
    kinds: dict[tuple[Form, tuple[Box, ...]], int] = {}
    links: defaultdict[int, list[int]] = defaultdict(list)
    for number, ((name, _), given) in enumerate(by_source.items()):
        if weight := given[0].weight:
            form, stored = _weight_form(weight), tuple(o.name for o in _operands(weight))
        else:
            shape, dtype = checkpoint.info(name)
            form, stored = Form(shape, (Grid(shape, dtype, (1,) * len(shape)),)), (name,)
        sources.append(Source(form, stored, _by_box(given)))
        chunk = checkpoint.chunks(stored[0])[0]
        needs.places.append(files.get(chunk.file.path, 0) << 48 | chunk.position)
        needs.kinds.append(kinds.setdefault((form, tuple(sources[-1].copies)), len(kinds)))
        for tensor in {copy.tensor for copy in given if copy.tensor in staged}:
            links[tensor].append(number)
    needs.boxes.extend(kinds)
    needs.links.extend(linked for linked in links.values() if len(linked) > 1)
    return needs, sources


def contains(outer: Box, inner: Box) -> bool:
    """Returns whether the first box has all of the second."""
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(outer, inner, strict=True))


def _operands(weight: QuantizedWeight) -> list[Operand]:
    return [weight.qdata, *(each for role, each in weight.operands.items() if role != "qdata")]


def _weight_form(weight: QuantizedWeight) -> Form:
    """Returns the form whose grids give the same boxes as `QuantizedWeight.needs`."""
    shuffled = [weight.operands.get("scale"), weight.operands.get("zero")] * weight.shuffled
    grids = []
    for operand in _operands(weight):
        # A single scale may serve a whole stack of matrices.
        stack = (int(size > 1) for size in operand.shape[:-2])
        height, width = operand.span
        spans = (*stack, height, 0 if operand in shuffled else width)
        grids.append(Grid(operand.shape, operand.info.dtype, spans, operand.transposed))
    return Form(weight.shape, tuple(grids))


def _by_box(copies: Sequence[Copy]) -> dict[Box, list[Copy]]:
    """Returns a few boxes that have all of the copies' elements, each with the copies in it."""
    parts = [
        copy if window is copy.window else copy._replace(window=window)
        for copy in copies
        for window in _without_gaps(copy.window, _MAX_RUNS)
    ]
    bounds = [part.window.bounds for part in parts]
    if len(parts) == 1:
        return {bounds[0]: parts}
    found: dict[Box, list[Copy]] = {box: [] for box in _joined(bounds)}
    for part, box in zip(parts, bounds, strict=True):
        next(held for outer, held in found.items() if contains(outer, box)).append(part)
    return found


def _without_gaps(window: Window, most: int) -> Iterator[Window]:
    """Splits a strided window into at most `most` parts, if that leaves out half of its bounds."""
    for axis in window.axes:
        if axis.step > 1 and axis.size <= most:
            inner = (a for a in window.axes if a.dim == axis.dim and a.step < axis.step)
            if 2 * (1 + sum((a.size - 1) * a.step for a in inner)) <= axis.step:
                for at in range(axis.size):
                    yield from _without_gaps(window.take(axis, at, 1), most // axis.size)
                return
    yield window


def _joined(boxes: list[Box]) -> list[Box]:
    """Joins boxes that touch along one dimension, and drops those that lie within another."""
    for dim in reversed(range(len(boxes[0]))):
        lines: defaultdict[tuple[Box, Box], list[range]] = defaultdict(list)
        for box in sorted(boxes, key=lambda box: box[dim].start):
            spans, span = lines[box[:dim], box[dim + 1 :]], box[dim]
            if spans and span.start <= spans[-1].stop:
                spans[-1] = range(spans[-1].start, max(spans[-1].stop, span.stop))
            else:
                spans.append(span)
        boxes = [
            (*before, span, *after) for (before, after), all_ in lines.items() for span in all_
        ]
    boxes = list(dict.fromkeys(boxes))
    return [box for box in boxes if not any(b is not box and contains(b, box) for b in boxes)]

"""Shares out the codes and scales of a weight that is quantized as it is saved.

Each rank encodes its own elements. A scale, or a byte of two codes, is written by the rank that has
its first element. Where cells span ranks, in the *rims* of their boxes, each rank *notes* its peaks
in storage and reads the others'. If its box starts in the middle of a byte, it also notes the
values there. No other values pass between ranks.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dcp_hf.pieces import Box, Shape, View, Window, contiguous_strides, unflattened
from dcp_hf.planners.save.replicas import RankChunk, TensorChunks
from dcp_hf.quant.weights import BlockShape, Operand, Quantized, blocks_under, extended, overlap

# Each rim with its rank, and the numbers of the rims of other ranks that share a cell with it.
_Rims = list[tuple[int, Box, list[int]]]


class Note(NamedTuple):
    """Where in a rank's notes the fp32 numbers for a rim start, for each weight of one cut."""

    rank: int
    first: int
    step: int
    box: Box


class Notes(NamedTuple):
    own: list[Note]
    others: list[Note]


class Encoding(NamedTuple):
    """One rank's part in one weight."""

    weight: Quantized
    # The numbers of the offers that have its values; None if they come from the source.
    regions: list[int] | None
    # One object for all weights that are cut alike, which so crosses the wire once.
    notes: Notes
    # Which of those weights it is.
    number: int

    def position(self, note: Note) -> int:
        return note.first + self.number * note.step


def noted(weight: Quantized, rim: Box) -> tuple[Box, Box | None]:
    """The cells whose peaks are noted for a rim, and the elements whose values follow them."""
    cells, packing = blocks_under(rim, weight.scale.block_shape), weight.qdata.packing
    dim = packing.dim + len(rim) - 2 if packing else None
    if dim is None or rim[dim].start % 2 == 0:
        return cells, None
    return cells, (*rim[:dim], rim[dim][:1], *rim[dim + 1 :])


def note_size(weight: Quantized, rim: Box) -> int:
    return 4 * sum(math.prod(map(len, box)) for box in noted(weight, rim) if box)


def plan_encodings(
    weights: Iterable[tuple[Quantized, TensorChunks]],
) -> tuple[dict[str, TensorChunks], dict[int, list[Encoding]]]:
    """From the shares of the weights' values: those of their tensors, and each rank's part."""
    cuts: defaultdict[object, list[tuple[Quantized, TensorChunks]]] = defaultdict(list)
    for weight, values in weights:
        grids = [(each.shape, each.span, each.transposed) for each in weight.operands.values()]
        views = [(share.rank, share.view) for share in values.written]
        cuts[weight.shape, *grids, *views].append((weight, values))

    shares: dict[str, TensorChunks] = {}
    encodings, noted_so_far = defaultdict[int, list[Encoding]](list), Counter[int]()
    for alike in cuts.values():
        first, values = alike[0]
        boxes = [
            (r, box) for r, each in _by_rank(values).items() for box in _boxes(each, first.shape)
        ]
        notes = _notes(first, boxes, len(alike), noted_so_far)
        owned = {
            role: [
                RankChunk(r, None, view)
                for r, box in boxes
                if not (view := _owned(each, box)).empty
            ]
            for role, each in first.operands.items()
        }
        for number, (weight, values) in enumerate(alike):
            shares |= {
                each.name: TensorChunks(owned[role], {}) for role, each in weight.operands.items()
            }
            for rank, written in _by_rank(values).items():
                regions = [share.region for share in written if share.region is not None]
                encodings[rank].append(Encoding(weight, regions or None, notes[rank], number))
    return shares, encodings


def _by_rank(values: TensorChunks) -> dict[int, list[RankChunk]]:
    shares: defaultdict[int, list[RankChunk]] = defaultdict(list)
    for share in values.written:
        shares[share.rank].append(share)
    return shares


def _notes(
    weight: Quantized, boxes: list[tuple[int, Box]], count: int, so_far: Counter[int]
) -> dict[int, Notes]:
    """For `count` weights of one cut, after the bytes that each rank has noted so far."""
    rims = _shared_rims(boxes, weight.shape, weight.scale.block_shape)
    placed: dict[int, Note] = {}
    for number, (rank, rim, sharers) in enumerate(rims):
        if sharers:
            placed[number] = Note(rank, so_far[rank], note_size(weight, rim), rim)
            so_far[rank] += count * placed[number].step
    notes, wanted = {rank: Notes([], []) for rank, _ in boxes}, defaultdict[int, set[int]](set)
    for number, note in placed.items():
        notes[note.rank].own.append(note)
        wanted[note.rank].update(rims[number][2])
    for rank, numbers in wanted.items():
        notes[rank].others.extend(placed[number] for number in sorted(numbers))
    return notes


def _boxes(shares: list[RankChunk], shape: Shape) -> list[Box]:
    """One rank's elements: usually they make up a single box."""
    windows = [part for share in shares for part in unflattened(Window.of(share.view), shape)]
    spans = zip(*(window.bounds for window in windows), strict=True)
    around = tuple(range(min(s.start for s in each), max(s.stop for s in each)) for each in spans)
    if math.prod(map(len, around)) == sum(window.numel for window in windows):
        return [around]
    return [box for window in windows for box in _solid(window)]


def _solid(window: Window) -> Iterator[Box]:
    bounds = window.bounds
    for dim, span in enumerate(bounds):
        axes = [axis for axis in window.axes if axis.dim == dim]
        if math.prod(axis.size for axis in axes) < len(span):
            outer = max(axes, key=lambda axis: axis.step)
            for position in range(outer.size):
                yield from _solid(window.take(outer, position, 1))
            return
    yield bounds


def _owned(operand: Operand, box: Box) -> View:
    """The stored elements whose first element of the weight is in the box."""
    sizes = zip(box, extended(operand.span, len(box)), strict=True)
    spans = [range(-(-span.start // size), -(-span.stop // size)) for span, size in sizes]
    spans[-2:] = spans[-2:][::-1] if operand.transposed else spans[-2:]
    strides = contiguous_strides(operand.shape)
    first = sum(span.start * stride for span, stride in zip(spans, strides, strict=True))
    view = View.of(map(len, spans), strides, first)
    return view if view.empty else view.merged()


def _shared_rims(boxes: list[tuple[int, Box]], shape: Shape, block_shape: BlockShape) -> _Rims:
    rims: _Rims = [(rank, rim, []) for rank, box in boxes for rim in _rims(box, shape, block_shape)]
    cells = [blocks_under(rim, block_shape) for _, rim, _ in rims]
    # A sweep along the dimension that tells most rims apart.
    dim = max(range(len(shape)), key=lambda d: len({each[d].start for each in cells}))
    begun: list[int] = []
    for number in sorted(range(len(rims)), key=lambda n: cells[n][dim].start):
        begun = [other for other in begun if cells[other][dim].stop > cells[number][dim].start]
        for other in begun:
            if rims[other][0] != rims[number][0] and overlap(cells[other], cells[number]):
                rims[other][2].append(number)
                rims[number][2].append(other)
        begun.append(number)
    return rims


def _rims(box: Box, shape: Shape, block_shape: BlockShape) -> Iterator[Box]:
    """The parts of a box that lie in cells of which it does not have all."""
    *stack, rows, columns = box
    whole_rows, cut_rows = _split(rows, shape[-2], block_shape[0])
    yield from ((*stack, span, columns) for span in cut_rows)
    if whole_rows:
        yield from (
            (*stack, whole_rows, span) for span in _split(columns, shape[-1], block_shape[1])[1]
        )


def _split(span: range, size: int, block_shape: int) -> tuple[range, list[range]]:
    start = min(span.stop, -(-span.start // block_shape) * block_shape)
    stop = span.stop if span.stop == size else max(start, span.stop // block_shape * block_shape)
    ends = (range(span.start, start), range(stop, span.stop))
    return range(start, stop), [end for end in ends if end]

"""This module divides among the ranks the encoding of weights that a save quantizes.

Each rank encodes the elements that it holds. A scale, or a word of packed numbers, is written by
the rank that holds its first element.

A scale block or a word may span ranks. The parts of a rank's box that lie in those are its
*boundaries*. For each boundary the rank shares its partial amax of every block there, and reads
those of the other ranks. If a boundary starts in the middle of a word, the rank also shares its
values in that word. No other values pass between ranks.

A scale for a whole tensor needs the amax of a *pool*: of that weight, and in NVFP4 also of those
that inference engines fuse with it. Each rank that holds a part of a pool shares a row of
three numbers, or a row for each matrix of a stack that has a scale for each.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from dcp_hf.pieces import Box, Shape, View, Window, contiguous_strides, unflattened
from dcp_hf.planners.save.replicas import RankChunk, TensorChunks
from dcp_hf.quant.formats import fused_name
from dcp_hf.quant.weights import (
    TENSOR,
    BlockShape,
    Operand,
    QuantizedWeight,
    blocks_under,
    overlap,
    stacked_block_shape,
)

# A box of a weight, after the rank that holds it.
_RankBox = tuple[int, Box]
# What the numbers in a shared box are. `quant/encoding.py` explains the misfit.
Shared = Literal["amax", "misfit", "values", "pools"]


class Boundary(NamedTuple):
    """A `Boundary` is a part of a rank's box whose blocks other ranks also have a part of.

    It stands for all weights that are sharded alike. In the file that the rank shares, the numbers
    for the first of those weights are at the byte `start`, and each weight takes `size` bytes.
    """

    rank: int
    start: int
    size: int
    box: Box


class Boundaries(NamedTuple):
    """`Boundaries` has a rank's boundaries in a weight, and those that share their blocks."""

    own: list[Boundary]
    others: list[Boundary]


class Pool(NamedTuple):
    """A `Pool` stands for the weights that need one amax, or one for each of `rows` matrices."""

    name: str
    rows: int


class Pools(NamedTuple):
    """`Pools` has the pools that the same ranks hold parts of."""

    pools: list[Pool]
    # For each of those ranks, the byte at which its numbers start in the file that it shares. It is
    # empty if there is only one rank.
    starts: dict[int, int]

    @property
    def box(self) -> Box:
        """The numbers that each rank shares. `engine/pools.py` computes them."""
        return range(sum(pool.rows for pool in self.pools)), range(3)


class Encoding(NamedTuple):
    """An `Encoding` is one rank's part in quantizing one weight."""

    weight: QuantizedWeight
    # The numbers of the rank's regions that have the values. None if they come from the source.
    regions: list[int] | None
    # All weights that are sharded alike have the same object here, so that it is pickled once.
    boundaries: Boundaries
    # The position of this weight among those.
    number: int
    # Whether its blocks keep the source's scales where their values still fit those.
    keeps_scales: bool
    # If the weight has a pool, these are all that are held by the same ranks, again as one object.
    pools: Pools | None

    def start(self, boundary: Boundary) -> int:
        """Returns the byte at which this weight's numbers for a boundary start."""
        return boundary.start + self.number * boundary.size

    @property
    def shares(self) -> bool:
        """Whether the rank shares numbers with other ranks."""
        return bool(self.boundaries.own or (self.pools and self.pools.starts))


def pool_of(weight: QuantizedWeight) -> Pool | None:
    """Returns a weight's pool, or None if it has no scale for a whole matrix."""
    if operand := weight.tensor_scale:
        return Pool(fused_name(weight.name), operand.shape[0])
    return Pool(weight.name, weight.scale.shape[0]) if weight.scale.block_shape == TENSOR else None


def shared_boxes(weight: QuantizedWeight, boundary: Box, keeps_scales: bool) -> dict[Shared, Box]:
    """Returns the boxes of blocks and of elements that a rank shares for a boundary, in order."""
    blocks, packing = blocks_under(boundary, weight.scale.block_shape), weight.qdata.packing
    boxes: dict[Shared, Box] = {"amax": blocks}
    if keeps_scales:
        boxes["misfit"] = blocks
    if packing:
        dim, in_word = packing.dim + len(boundary) - 2, weight.qdata.span[packing.dim]
        if head := boundary[dim][: -boundary[dim].start % in_word]:
            boxes["values"] = (*boundary[:dim], head, *boundary[dim + 1 :])
    return boxes


def plan_encodings(
    weights: Sequence[tuple[QuantizedWeight, TensorChunks]], *, from_source: bool
) -> tuple[dict[str, TensorChunks], dict[int, list[Encoding]]]:
    """Plans from the chunks of each weight's values, once for all weights that are sharded alike.

    `from_source` says that the source has the same weights. Returns the chunks of the weights'
    stored tensors, and each rank's encodings.
    """
    by_sharding: defaultdict[object, list[tuple[QuantizedWeight, TensorChunks]]] = defaultdict(list)
    for weight, values in weights:
        grids = [(o.shape, o.span, o.transposed) for o in weight.stored]
        views = [(chunk.rank, chunk.view) for chunk in values.written]
        by_sharding[weight.shape, weight.power_of_two, *grids, *views].append((weight, values))

    chunks: dict[str, TensorChunks] = {}
    encodings, file_sizes = defaultdict[int, list[Encoding]](list), Counter[int]()
    pools = _place_pools(weights, file_sizes)
    for alike in by_sharding.values():
        first, values = alike[0]
        boxes = [
            (rank, box)
            for rank, of_rank in _by_rank(values).items()
            for box in _boxes(of_rank, first.shape)
        ]
        # A new power of two is never coarser than the source's, and so holds the same values.
        keeps = from_source and not first.power_of_two
        boundaries = _place_boundaries(first, boxes, len(alike), keeps, file_sizes)
        written = [
            [
                RankChunk(rank, None, view)
                for rank, box in boxes
                if not (view := _written_elements(first, operand, box)).empty
            ]
            for operand in first.stored
        ]
        for number, (weight, values) in enumerate(alike):
            for operand, parts in zip(weight.stored, written, strict=True):
                chunks[operand.name] = TensorChunks(parts, {})
            own_pools = pools.get(weight.name)
            for rank, of_rank in _by_rank(values).items():
                regions = [chunk.region for chunk in of_rank if chunk.region is not None]
                encodings[rank].append(
                    Encoding(weight, regions or None, boundaries[rank], number, keeps, own_pools)
                )
    return chunks, encodings


def _place_pools(
    weights: Sequence[tuple[QuantizedWeight, TensorChunks]], file_sizes: Counter[int]
) -> dict[str, Pools]:
    """Returns the `Pools` of each weight that has a pool, and appends room to `file_sizes`."""
    holders, by_weight = defaultdict[Pool, set[int]](set), {}
    for weight, values in weights:
        if pool := pool_of(weight):
            holders[pool].update(chunk.rank for chunk in values.written)
            by_weight[weight.name] = pool
    by_ranks, by_pool = dict[frozenset[int], Pools](), {}
    for pool, ranks in holders.items():
        by_pool[pool] = by_ranks.setdefault(frozenset(ranks), Pools([], {}))
        by_pool[pool].pools.append(pool)
    for sharing, pools in by_ranks.items():
        for rank in sharing if len(sharing) > 1 else ():
            pools.starts[rank] = file_sizes[rank]
            file_sizes[rank] += _size(pools.box)
    return {name: by_pool[pool] for name, pool in by_weight.items()}


def _size(box: Box) -> int:
    """Returns the bytes that a shared box takes."""
    return 4 * math.prod(map(len, box))


def _by_rank(values: TensorChunks) -> dict[int, list[RankChunk]]:
    chunks: defaultdict[int, list[RankChunk]] = defaultdict(list)
    for chunk in values.written:
        chunks[chunk.rank].append(chunk)
    return chunks


def _boxes(chunks: list[RankChunk], shape: Shape) -> list[Box]:
    """Returns the elements of one rank's chunks as boxes. Usually they make up a single one."""
    windows = [part for chunk in chunks for part in unflattened(Window.of(chunk.view), shape)]
    by_dim = zip(*(window.bounds for window in windows), strict=True)
    bounds = tuple(range(min(s.start for s in dim), max(s.stop for s in dim)) for dim in by_dim)
    if math.prod(map(len, bounds)) == sum(window.numel for window in windows):
        return [bounds]
    return [box for window in windows for box in _gapless_boxes(window)]


def _gapless_boxes(window: Window) -> Iterator[Box]:
    """Splits a window, which may skip elements, into boxes that skip none."""
    bounds = window.bounds
    for dim, span in enumerate(bounds):
        axes = [axis for axis in window.axes if axis.dim == dim]
        if math.prod(axis.size for axis in axes) < len(span):
            outer = max(axes, key=lambda axis: axis.step)
            for position in range(outer.size):
                yield from _gapless_boxes(window.take(outer, position, 1))
            return
    yield bounds


def _written_elements(weight: QuantizedWeight, operand: Operand, box: Box) -> View:
    """Returns the stored elements of an operand whose first element of the weight is in `box`."""
    if operand is weight.shape_record or math.prod(operand.shape) == 1:
        has_first = not any(span.start for span in box)
        return View.of([math.prod(operand.shape) * has_first], [1], 0).merged()
    sizes = zip(box, stacked_block_shape(operand.span, len(box)), strict=True)
    spans = [range(-(-span.start // size), -(-span.stop // size)) for span, size in sizes]
    spans[-2:] = spans[-2:][::-1] if operand.transposed else spans[-2:]
    strides = contiguous_strides(operand.shape)
    first = sum(span.start * stride for span, stride in zip(spans, strides, strict=True))
    view = View.of(map(len, spans), strides, first)
    return view if view.empty else view.merged()


def _place_boundaries(
    weight: QuantizedWeight,
    boxes: list[_RankBox],
    count: int,
    keeps_scales: bool,
    file_sizes: Counter[int],
) -> dict[int, Boundaries]:
    """Finds each rank's boundaries, and appends room for `count` weights to `file_sizes`."""
    (height, width), word = weight.scale.block_shape, weight.qdata.span
    # A word may have elements of two blocks. The pool serves a block that is the whole tensor.
    unit = word if (height, width) == TENSOR else (max(height, word[0]), max(width, word[1]))
    edges = [(rank, e) for rank, box in boxes for e in _in_partial_blocks(box, weight.shape, unit)]
    neighbors = _neighbors(edges, unit, len(weight.shape))
    placed: dict[int, Boundary] = {}
    for number, (rank, box) in enumerate(edges):
        if neighbors[number]:
            size = sum(map(_size, shared_boxes(weight, box, keeps_scales).values()))
            placed[number] = Boundary(rank, file_sizes[rank], size, box)
            file_sizes[rank] += count * size
    boundaries = {rank: Boundaries([], []) for rank, _ in boxes}
    wanted = defaultdict[int, set[int]](set)
    for number, boundary in placed.items():
        boundaries[boundary.rank].own.append(boundary)
        wanted[boundary.rank].update(neighbors[number])
    for rank, numbers in wanted.items():
        boundaries[rank].others.extend(placed[number] for number in sorted(numbers))
    return boundaries


def _neighbors(boxes: list[_RankBox], block_shape: BlockShape, dims: int) -> list[list[int]]:
    """Returns, for each box, the numbers of the boxes of other ranks that share a block with it."""
    blocks = [blocks_under(box, block_shape) for _, box in boxes]
    neighbors: list[list[int]] = [[] for _ in boxes]
    # To avoid comparing all pairs, this sweeps along the dimension that tells most boxes apart.
    dim = max(range(dims), key=lambda d: len({box[d].start for box in blocks}))
    active: list[int] = []
    for number in sorted(range(len(boxes)), key=lambda n: blocks[n][dim].start):
        active = [other for other in active if blocks[other][dim].stop > blocks[number][dim].start]
        for other in active:
            if boxes[other][0] != boxes[number][0] and overlap(blocks[other], blocks[number]):
                neighbors[other].append(number)
                neighbors[number].append(other)
        active.append(number)
    return neighbors


def _in_partial_blocks(box: Box, shape: Shape, block_shape: BlockShape) -> Iterator[Box]:
    """Yields the parts of a box that lie in blocks of which it does not have every element."""
    *stack, rows, columns = box
    whole_rows, partial_rows = _split_at_blocks(rows, shape[-2], block_shape[0])
    yield from ((*stack, span, columns) for span in partial_rows)
    if whole_rows:
        _, partial_columns = _split_at_blocks(columns, shape[-1], block_shape[1])
        yield from ((*stack, whole_rows, span) for span in partial_columns)


def _split_at_blocks(span: range, size: int, side: int) -> tuple[range, list[range]]:
    """Returns the whole blocks in a span of a dimension of `size`, and the ends that are left."""
    start = min(span.stop, -(-span.start // side) * side)
    stop = span.stop if span.stop == size else max(start, span.stop // side * side)
    ends = (range(span.start, start), range(stop, span.stop))
    return range(start, stop), [end for end in ends if end]

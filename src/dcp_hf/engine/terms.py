"""This module computes the checksums of a save: each rank's terms, and their sums.

A rank gives every batch to its `TermCollector`, and sends the `Terms` to the coordinator, where
`add_up` turns all ranks' into the sums of each tensor. `storage/blocks.py` has the arithmetic.

Those sums do not see words that change places within a segment. So tensors that must be equal, such
as a tied head and its embedding, also get the terms of a CRC-32 (`crc.py`), and are compared by it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dcp_hf.catalog import TensorInfo
from dcp_hf.engine.batches import Batch
from dcp_hf.engine.crc import crc_term
from dcp_hf.engine.tiles import Tile
from dcp_hf.pieces import Shape
from dcp_hf.storage.block_sums import BlockSums, Kind
from dcp_hf.storage.blocks import (
    GATHERED_BYTES,
    WORD,
    Bytes,
    Grid,
    Sums,
    Term,
    sums_of_small,
    terms_of,
)


class Terms(NamedTuple):
    """`Terms` has what one rank adds to the sums, in 12 bytes for each block that it touches.

    The blocks of the tensors in `names` are numbered through, one tensor after the other.
    """

    names: list[str]
    blocks: NDArray[np.uint32]
    values: Sums
    # The CRC terms of the tensors that are compared, by name and `WriteChunk.tied_origin`.
    crcs: dict[tuple[str, str], int]


class _BatchTerms(NamedTuple):
    """`_BatchTerms` has the terms of one batch's tiles."""

    # Small tensors of one shape that it has whole, with a row of sums for each.
    whole: list[tuple[list[str], Sums]]
    parts: list[tuple[str, Grid, list[Term]]]
    crcs: list[tuple[tuple[str, str], int]]


class TermCollector:
    """A `TermCollector` sums one rank's batches, on any thread.

    Args:
        compared: The stored tensors that must be equal to some other, and so need a CRC as well.
    """

    def __init__(self, compared: Iterable[str] = ()) -> None:
        self._compared = frozenset(compared)
        # A batch goes by its first tile, so that one which is made again for a retry counts once.
        self._batches: dict[tuple[str, str, int], _BatchTerms] = {}

    def add(self, batch: Batch, data: Bytes) -> bool:
        """Sums a batch, whose bytes are `data`. Returns whether the batch is a new one."""
        chunk, window = batch.tiles[0]
        terms = _BatchTerms([], [], self._crc_terms(batch, data) if self._compared else [])
        if not chunk.tied_origin:
            _sum_blocks(batch, data, terms)
        key = chunk.name, chunk.tied_origin, window.start[0]
        is_new, self._batches[key] = key not in self._batches, terms
        return is_new

    def terms(self) -> Terms:
        """Returns the terms of all batches so far."""
        return _joined(self._batches.values())

    def _crc_terms(self, batch: Batch, data: Bytes) -> list[tuple[tuple[str, str], int]]:
        itemsize, edges, terms = batch.dtype.itemsize, batch.edges, []
        for number, (chunk, window) in enumerate(batch.tiles):
            if chunk.name in self._compared:
                tile = Tile(window, itemsize, data[edges[number] : edges[number + 1]])
                term = crc_term(tile, chunk.numel * itemsize)
                terms.append(((chunk.name, chunk.tied_origin), term))
        return terms


def _sum_blocks(batch: Batch, data: Bytes, terms: _BatchTerms) -> None:
    """Adds to `terms` what a batch gives to the sums of its tensors' blocks."""
    itemsize = batch.dtype.itemsize
    by_shape: defaultdict[tuple[Shape, int], list[int]] = defaultdict(list)
    tiles, edges = batch.tiles, batch.edges
    for number, (chunk, _) in enumerate(tiles):
        by_shape[chunk.shape, edges[number + 1] - edges[number]].append(number)
    for (shape, size), numbers in by_shape.items():
        grid = Grid.choose(shape, itemsize)
        if size == grid.size and grid.is_small:
            tensors, together = sliding_window_view(data, size), GATHERED_BYTES // size
            for first in range(0, len(numbers), together):
                some = numbers[first : first + together]
                sums = sums_of_small(grid, tensors[[edges[number] for number in some]])
                terms.whole.append(([tiles[number][0].name for number in some], sums))
            continue
        for number in numbers:
            chunk, window = tiles[number]
            tile = Tile(window, itemsize, data[edges[number] : edges[number + 1]])
            terms.parts.append((chunk.name, grid, terms_of_tile(grid, tile)))


def terms_of_tile(grid: Grid, tile: Tile) -> list[Term]:
    """Returns the terms of a tile in the sums of its tensor."""
    run, axes = tile.run_length, tile.window.axes
    if run == len(tile.data):
        return terms_of(grid, tile.start, 0, tile.data[None])
    step = axes[0].step * tile.itemsize
    if axes[0].size * run == len(tile.data) and step % grid.width == 0:
        return terms_of(grid, tile.start, step, tile.data.reshape(-1, run))
    padded = np.zeros(tile.end - tile.start, np.uint8)
    tile.scatter(padded, 0)
    return terms_of(grid, tile.start, 0, padded[None])


def _joined(batches: Iterable[_BatchTerms]) -> Terms:
    names: list[str] = []
    arrays: list[Sums] = []
    partial: dict[str, Sums] = {}
    crcs: dict[tuple[str, str], int] = {}
    for whole, parts, crc_terms in batches:
        for key, crc in crc_terms:
            crcs[key] = crcs.get(key, 0) ^ crc
        for of_shape, sums in whole:
            names += of_shape
            arrays.append(sums.ravel())
        for name, grid, terms in parts:
            if name not in partial:
                partial[name] = np.zeros(grid.blocks, WORD)
            for term in terms:
                term.add_to(partial[name], grid)
    values = np.concatenate([np.zeros(0, WORD), *arrays, *partial.values()])
    blocks = np.flatnonzero(values).astype(np.uint32)
    return Terms([*names, *partial], blocks, values[blocks], crcs)


def add_up(tensors: Mapping[str, TensorInfo], ranks: Iterable[Terms]) -> BlockSums:
    """Returns the sums of these tensors, from the terms of all ranks that have parts of them."""
    numbers: dict[TensorInfo, int] = {}
    kind_numbers = [numbers.setdefault(info, len(numbers)) for info in tensors.values()]
    kinds = [Kind(info, Grid.choose(info.shape, info.dtype.itemsize)) for info in numbers]
    sums = BlockSums(list(tensors), kinds, kind_numbers)
    starts = np.array(sums.starts)
    for names, blocks, values, _ in ranks:
        own = np.fromiter(map(sums.numbers.__getitem__, names), np.int64, len(names))
        own_ends = np.cumsum(starts[own + 1] - starts[own])
        shifts = (starts[own + 1] - own_ends)[np.searchsorted(own_ends, blocks, "right")]
        np.add.at(sums.values, blocks + shifts, values)
    return sums


def add_up_crcs(ranks: Iterable[Terms]) -> defaultdict[tuple[str, str], int]:
    """Combines all ranks' `Terms.crcs`. Equal tensors have equal results."""
    crcs: defaultdict[tuple[str, str], int] = defaultdict(int)
    for terms in ranks:
        for key, term in terms.crcs.items():
            crcs[key] ^= term
    return crcs

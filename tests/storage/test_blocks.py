"""The sums of blocks: their arithmetic, the damage that they detect, and the grids of a save.

Expected sums come from `tests/support/block_sums.py`, which follows docs/storage.md.
"""

import math
import random
import threading

import numpy as np
import pytest

from dcp_hf.engine.partial_blocks import PartialBlocks
from dcp_hf.storage.blocks import Grid, sums_of_small, terms_of
from tests.support.block_sums import block_sums, weight


def random_grid(rng):
    """Returns any grid that the format allows, which is more than a save chooses."""
    while True:
        size, width = rng.randint(1, 3000), rng.choice([8, 13, 24, 64, 100, 128, 250])
        groups = rng.randint(1, 3)
        counts = groups * rng.randint(1, 4), groups, rng.randint(1, 4)
        size = rng.choice([size, size - size % width or width])
        if (grid := Grid(size, width, rng.choice([8, 16, 32, 104]), *counts)).is_valid():
            return grid


def random_runs(rng, grid, data):
    """Returns the offset and the step of some runs, a copy of them, and their bytes' places."""
    offset = rng.randrange(grid.size)
    length = min(grid.size - offset, rng.choice([1, 8, 30, grid.width, 2 * grid.width, 3000]))
    step = rng.choice([length, length + 5, grid.width, 3 * grid.width])
    number = rng.randint(1, (grid.size - offset - length) // step + 1)
    places = offset + np.add.outer(step * np.arange(number), np.arange(length))
    runs = np.empty((number, length + rng.choice([0, 0, 3])), np.uint8)[:, :length]
    runs[:] = data[places]
    return offset, step, runs, places


def sums_of(grid, data):
    sums = np.zeros(grid.blocks, np.uint64)
    for term in terms_of(grid, 0, 0, data.reshape(1, -1)):
        term.add_to(sums, grid)
    return sums


def test_the_weights_are_those_of_splitmix64():
    # These are the generator's first outputs for the seed 0.
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [weight(number) for number in range(3)] == [each | 1 for each in outputs]


def test_the_term_of_any_runs_is_the_sum_of_a_tensor_that_is_zero_elsewhere():
    rng = random.Random(0)
    for _ in range(500):
        grid = random_grid(rng)
        data = np.frombuffer(rng.randbytes(grid.size), np.uint8)
        offset, step, runs, places = random_runs(rng, grid, data)
        if len(runs) > 1 and step < runs.shape[1]:
            continue
        sums, alone = np.zeros(grid.blocks, np.uint64), np.zeros_like(data)
        for term in terms_of(grid, offset, step, runs):
            term.add_to(sums, grid)
        alone[places] = runs
        assert sums.tolist() == block_sums(alone, grid._asdict()), grid
        both = sums_of_small(grid, np.stack([alone, data])).tolist()
        assert both == [sums.tolist(), block_sums(data, grid._asdict())], grid


@pytest.mark.parametrize(
    "grid", [Grid(8 * 70_000, 8, 8, 4, 1, 1), Grid.choose((128, 14336), 2)], ids=["tall", "large"]
)
def test_late_rows_and_large_reads_have_the_documented_sums(grid):
    data = np.frombuffer(random.Random(0).randbytes(grid.size), np.uint8).copy()
    assert sums_of(grid, data).tolist() == block_sums(data, grid._asdict())


@pytest.mark.parametrize("damaged", [False, True])
def test_any_reads_are_verified_once_their_gaps_have_been_read(damaged):
    rng, lock = random.Random(damaged), threading.Lock()
    for _ in range(100):
        grid = random_grid(rng)
        data = np.frombuffer(rng.randbytes(grid.size), np.uint8).copy()
        partial = PartialBlocks("", grid, np.array(block_sums(data, grid._asdict()), np.uint64))
        reads = [random_runs(rng, grid, data) for _ in range(rng.randint(1, 4))]
        read = np.unique(np.concatenate([places.ravel() for *_, places in reads]))
        data[rng.choice(read)] ^= damaged << rng.randrange(8)
        for offset, step, runs, places in reads:
            runs[:] = data[places]
            partial.add(offset, step, runs, lock)
        assert partial.summed == len(read)
        assert partial.check() in (None, not damaged)

        for gap in partial.gaps(0)[1]:
            for offset, length, number, step in gap.split(rng.choice([50, 5000])):
                places = offset + np.add.outer(step * np.arange(number), np.arange(length))
                partial.add(offset, step, data[places], lock)
        assert partial.check() is (not damaged), grid


def _flip(data, rng):
    data.ravel()[rng.randrange(data.size)] ^= 1 << rng.randrange(8)


def _zero_page(data, rng):
    data.reshape(-1, 4096)[rng.randrange(data.size // 4096)] = 0


def _swap(length):
    def swap(data, rng):
        parts = data.reshape(-1, length)
        first = rng.randrange(len(parts) - 1)
        second = rng.choice([first + 1, rng.randrange(first + 1, len(parts))])
        parts[[first, second]] = parts[[second, first]]

    return swap


def _shift(data, rng):
    start, by = rng.randrange(data.size - 8192), rng.choice([1, 2, 8, 512, 1024, 4096])
    data.ravel()[start : start + 4096] = data.ravel()[start + by : start + by + 4096].copy()


def _negate_row(data, rng):
    data[rng.randrange(len(data)), 1::2] ^= 0x80


DAMAGE = {
    "a flipped bit": _flip,
    "a zeroed page": _zero_page,
    "swapped segments": _swap(1024),
    "swapped pages": _swap(4096),
    "swapped rows": _swap(8192),
    "swapped bands": _swap(8 * 8192),
    "shifted data": _shift,
    "a negated row": _negate_row,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_shows_in_the_bands_and_in_the_strips(damage):
    rng, grid = random.Random(damage), Grid.choose((64, 4096), 2)
    weights = np.random.default_rng(0).normal(0, 0.02, (64, 4096)).astype(np.float16)
    sound = sums_of(grid, weights.view(np.uint8))
    for _ in range(200):
        DAMAGE[damage](data := weights.view(np.uint8).copy(), rng)
        wrong = sums_of(grid, data) != sound
        assert wrong[: grid.bands].any() and wrong[grid.bands :].any()


def test_the_damage_that_the_manual_says_is_missed_is_missed():
    grid = Grid.choose((64, 4096), 2)
    words = np.frombuffer(random.Random(0).randbytes(grid.size), np.uint64).copy()
    sound = sums_of(grid, words.view(np.uint8))
    words[[0, 5]] = words[[5, 0]]
    words[[7, 1024]] ^= np.uint64(1 << 63)
    assert np.array_equal(sums_of(grid, words.view(np.uint8)), sound)


@pytest.mark.parametrize(
    ("shape", "cuts"),
    [
        ((4096, 4096), [(128, 1), (1, 8), (16, 8)]),
        ((4096, 14336), [(256, 1), (32, 8)]),
        ((151936, 4096), [(128, 1)]),
        ((16384, 53248), [(1024, 1), (128, 16)]),
        ((7168, 2048), [(64, 1), (1, 8)]),
        ((160, 3072, 5120), [(160, 1, 1), (8, 8, 1), (32, 1, 8)]),
        ((128, 2048, 1536), [(128, 1, 1), (16, 1, 16)]),
        ((512, 128), [(8, 1), (1, 4)]),
    ],
    ids=str,
)
def test_usual_shards_end_where_blocks_end(shape, cuts):
    grid = Grid.choose(shape, 2)
    for ways in cuts:
        *_, rows, columns = (size // way for size, way in zip(shape, ways, strict=True))
        # This is the last rank's part of the last matrix, in zeros that take no memory.
        runs = np.broadcast_to(np.zeros(2 * columns, np.uint8), (rows, 2 * columns))
        partial = PartialBlocks("", grid, np.zeros(grid.blocks, np.uint64))
        offset = grid.size - (rows - 1) * grid.width - 2 * columns
        partial.add(offset, grid.width, runs, threading.Lock())
        assert partial.check(), ways


def test_every_shape_has_a_valid_grid_with_few_sums():
    rng = random.Random(0)
    sizes = [0, 1, 2, 3, 7, 16, 90, 128, 1000, 2048, 7168, 50257]
    for _ in range(3000):
        shape = tuple(rng.choices(sizes, k=rng.randint(0, 4)))
        grid = Grid.choose(shape, itemsize := rng.choice([1, 2, 4, 8]))
        assert grid.is_valid() and grid.size == math.prod(shape) * itemsize, shape
        assert grid.blocks <= max(16, grid.size >> 17), shape

"""The CRC-32 of a tensor, from tiles that are summed in any order and on any rank.

Without its initial and final inversion a CRC is linear. So a tile's *term* is the sum of a tensor
that is zero outside the tile, and the terms of all tiles XOR to the sum of the whole.
"""

import numpy as np
from zlib_ng.zlib_ng import crc32, crc32_combine

from dcp_hf.engine.tiles import Tile

_ONES = 0xFFFFFFFF
# Shorter runs are cheaper to spread over zeros than to sum with a call each.
_MIN_RUN = 2048


def term(tile: Tile, size: int) -> int:
    """Of a tile in a tensor of `size` bytes."""
    state = _ONES
    if tile.run == len(tile.data):
        state = crc32(tile.data, state)
    elif tile.run >= _MIN_RUN and (gaps := _gaps(tile)) and min(gaps) >= 0:
        for gap, row in zip(gaps, tile.runs()[1], strict=True):
            state = crc32(row, crc32_combine(state ^ _ONES, _ONES, gap))
    else:
        spread = np.zeros(tile.end - tile.first, np.uint8)
        tile.spread(spread, 0)
        state = crc32(spread, state)
    return crc32_combine(state ^ _ONES, 0, size - tile.end)


def total(terms: int, size: int) -> int:
    """What `zlib.crc32` gives for the tensor whose tiles' terms XOR to `terms`."""
    return terms ^ crc32_combine(_ONES, _ONES, size)


def _gaps(tile: Tile) -> list[int]:
    """The bytes before each run."""
    return [0, *(np.diff(tile.runs()[0]) - tile.run).tolist()]

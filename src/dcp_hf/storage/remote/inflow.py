"""Fetches one range, and copies its rows into memory while the rest is still arriving."""

import ctypes
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dcp_hf.storage.files import StorePath
from dcp_hf.storage.scatter import Rows

# One type for any length, since ctypes makes a class for each.
Memory = ctypes.c_char * (1 << 46)


class Inflow:
    """What `Scatter` is for a local file. The caller keeps the memory at each address alive."""

    def __init__(self) -> None:
        self.bytes_moved = self.requests = 0

    def read(self, path: StorePath, reads: Sequence[Rows]) -> None:
        spans = [(r.position, r.position + (r.number - 1) * r.step + r.length, r) for r in reads]
        start, end = min(span[0] for span in spans), max(span[1] for span in spans)

        def sink(position: int, piece: memoryview) -> None:
            data, last = np.frombuffer(piece, np.uint8), position + len(piece)
            for low, high, rows in spans:
                if low < last and high > position:
                    _copy(data, low - position, rows)

        path.fetch(start, end, sink)
        self.bytes_moved += end - start
        self.requests += 1


def _copy(data: NDArray[np.uint8], offset: int, rows: Rows) -> None:
    """Whatever `data` holds of `rows`, the first of which starts at `offset` in it."""
    _, address, length, number, step, stride = rows
    # The rows that lie wholly in the data go in one call, and those at its edges one by one.
    touched, inner = range(number), range(0)
    if number > 1 and step > 0:
        first, last = (-offset - length) // step + 1, (len(data) - offset - 1) // step
        touched = range(max(0, first), min(number, last + 1))
        first, last = -(offset // step), (len(data) - offset - length) // step
        inner = range(max(0, first), min(number, last + 1))
    if inner:
        shape = (len(inner), length)
        memory = Memory.from_address(address + inner.start * stride)
        stored = np.ndarray(shape, np.uint8, data, offset + inner.start * step, (step, 1))
        np.ndarray(shape, np.uint8, memoryview(memory), 0, (stride, 1))[:] = stored
        edges = [*range(touched.start, inner.start), *range(inner.stop, touched.stop)]
    for row in edges if inner else touched:
        begin = offset + row * step
        low, high = max(0, begin), min(len(data), begin + length)
        if low < high:
            ctypes.memmove(address + row * stride + low - begin, data.ctypes.data + low, high - low)

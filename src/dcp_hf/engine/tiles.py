"""This module defines `Tile`, the unit in which tensor data is checksummed and written."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dcp_hf.pieces import Window
from dcp_hf.planners.save.files import WriteChunk

Bytes = NDArray[np.uint8]


class Tile(NamedTuple):
    """A `Tile` is a small strided part of one stored tensor, with its bytes in host memory."""

    # This is a window onto the flattened tensor.
    window: Window
    itemsize: int
    # The window's elements lie here without gaps, in the order of its axes.
    data: Bytes

    @property
    def start(self) -> int:
        """The offset of the tile's first byte within the stored tensor."""
        return self.window.start[0] * self.itemsize

    @property
    def end(self) -> int:
        """The offset just past the tile's last byte within the stored tensor."""
        return (self.window.last(0) + 1) * self.itemsize

    @property
    def run_length(self) -> int:
        """The number of bytes in each of the runs that are contiguous in the stored tensor."""
        axes = self.window.axes
        return self.itemsize * (axes[-1].size if axes and axes[-1].step == 1 else 1)

    def runs(self) -> tuple[NDArray[np.int64], Bytes]:
        """Returns each run's offset within the stored tensor, and a matrix with a row for each."""
        starts = np.array([self.start], np.int64)
        for axis in self.window.axes:
            if axis.step > 1:
                steps = np.arange(axis.size, dtype=np.int64) * (axis.step * self.itemsize)
                starts = np.add.outer(starts, steps).ravel()
        return starts, self.data.reshape(len(starts), -1)

    def scatter(self, buffer: Any, at: int) -> None:
        """Copies the runs into `buffer` from byte `at`, as far apart as they are in the file."""
        word, axes = f"u{self.itemsize}", self.window.axes
        shape, strides = [a.size for a in axes], [a.step * self.itemsize for a in axes]
        np.ndarray(shape, word, buffer, at, strides)[...] = self.data.view(word).reshape(shape)


class TileSource(Protocol):
    """A `TileSource` makes a rank's tiles, and counts what is written. See `TensorWriter`."""

    tile_bytes: int

    def windows(self, chunk: WriteChunk, span: range | None = None) -> Iterator[Window]: ...

    def make_tile(self, chunk: WriteChunk, window: Window) -> Tile: ...

    def fill(self, buffer: memoryview, span: range, chunks: list[WriteChunk]) -> None: ...

    def count(self, size: int, requests: int = 1, *, staged: bool = False) -> None: ...

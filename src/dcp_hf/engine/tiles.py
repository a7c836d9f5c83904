"""A tile: a small part of one strip, with its values packed in host memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dcp_hf.pieces import Window

Bytes = NDArray[np.uint8]


class Tile(NamedTuple):
    """`window` is flat. `data` holds its elements without gaps, in the order of its axes."""

    window: Window
    itemsize: int
    data: Bytes

    @property
    def first(self) -> int:
        """The first byte's place in the tensor."""
        return self.window.start[0] * self.itemsize

    @property
    def end(self) -> int:
        return (self.window.last(0) + 1) * self.itemsize

    @property
    def run(self) -> int:
        """The bytes that lie together in the tensor."""
        axes = self.window.axes
        return self.itemsize * (axes[-1].size if axes and axes[-1].step == 1 else 1)

    def runs(self) -> tuple[NDArray[np.int64], Bytes]:
        """Each run's place in the tensor, and its bytes as a row."""
        starts = np.array([self.first], np.int64)
        for axis in self.window.axes:
            if axis.step > 1:
                steps = np.arange(axis.size, dtype=np.int64) * (axis.step * self.itemsize)
                starts = np.add.outer(starts, steps).ravel()
        return starts, self.data.reshape(len(starts), -1)

    def spread(self, buffer: Any, at: int) -> None:
        """Copies the values to their places in `buffer`, the first of them to byte `at`."""
        word, axes = f"u{self.itemsize}", self.window.axes
        shape, strides = [a.size for a in axes], [a.step * self.itemsize for a in axes]
        np.ndarray(shape, word, buffer, at, strides)[...] = self.data.view(word).reshape(shape)

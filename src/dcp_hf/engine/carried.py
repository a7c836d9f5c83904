"""This module reads the tensors that a save carries over from its source checkpoint."""

import threading
from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.engine.buffers import SpareBuffers, allocate
from dcp_hf.engine.checksums import PartialSums, Verifier
from dcp_hf.engine.read import TensorReader, flat_copies
from dcp_hf.pieces import Box, Stored, Window
from dcp_hf.planners.save.files import WriteChunk
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.tile_buffers import TileBuffers
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.options import world_size
from dcp_hf.storage.versions import Version
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors


class SourceReads(NamedTuple):
    """`SourceReads` lets the coordinator check that all ranks read one undamaged source."""

    version: Version
    sums: PartialSums


class SourceReader:
    """A `SourceReader` serves all threads of one rank's save. Each may use `budget` bytes."""

    def __init__(self, source: Checkpoint, budget: int) -> None:
        self._source, self._decoded, self._budget = source, DequantizedCatalog(source), budget
        self._lock, self._verifier = threading.Lock(), Verifier.of(source)
        self._spares, self._has_read = SpareBuffers(), False
        # The name, the range and the values of the last read of a tensor that is stored transposed.
        self._read_ahead = "", range(0), allocate(0)

    def read(
        self, chunk: WriteChunk, window: Window, buffers: TileBuffers
    ) -> tuple[torch.Tensor, bool]:
        """Returns the values under a contiguous window, and whether they were dequantized.

        The values may lie in `buffers`.
        """
        decodes = chunk.dtype in FLOATS and chunk.name in self._decoded.quantized_weights
        dtype = chunk.dtype if decodes else self._source.info(chunk.name).dtype
        start, stop = window.start[0], window.last(0) + 1
        if not self._source.transposed(chunk.name):
            values = buffers.take("tile", [stop - start], dtype)
            return self._read(chunk.name, start, values, decodes=decodes), decodes
        # A few rows of a transposed tensor cost as much as all of them, so many are read at once.
        with self._lock:
            name, elements, values = self._read_ahead
            if name != chunk.name or start not in elements or stop > elements.stop:
                end = max(stop, start + self._budget // (2 * dtype.itemsize))
                elements = range(start, min(end, chunk.numel))
                # Other threads may still be writing the previous values.
                values = allocate(len(elements), dtype)
                self._read(chunk.name, start, values, decodes=decodes)
                self._read_ahead = chunk.name, elements, values
        return values[start - elements.start : stop - elements.start], decodes

    def read_box(self, weight: Stored, box: Box, out: torch.Tensor) -> torch.Tensor:
        """Fills `out` with a box of one of a weight's matrices, dequantized if need be."""
        shape = tuple(map(len, box))
        values = out.view(shape)
        (window,) = Window.box([span.start for span in box], shape, values.stride())
        (piece,) = weight.pieces(window)
        self._reader().fill([Copy(*piece).decoding(self._decoded)], LocalTensors.wrapping(values))
        return out

    def require(self, name: str) -> None:
        """Raises if the source's files are gone, and this tensor with them."""
        self._source.tensor_source([name])

    def read_range(self, name: str, elements: range) -> torch.Tensor:
        """Returns a range of a flattened tensor as it is stored, in new memory."""
        out = allocate(len(elements), self._source.info(name).dtype)
        return self._read(name, elements.start, out, decodes=False)

    def summary(self) -> SourceReads | None:
        """Describes the reads so far, if there have been any."""
        if not self._has_read:
            return None
        describe = Version.sampled if world_size() > 1 else Version.of
        sums = self._verifier.unfinished() if self._verifier else {}
        return SourceReads(describe(self._source), sums)

    def _reader(self) -> TensorReader:
        self._has_read = True
        return TensorReader(
            self._source, self._budget, verifier=self._verifier, spares=self._spares
        )

    def _read(self, name: str, start: int, out: torch.Tensor, *, decodes: bool) -> torch.Tensor:
        """Fills the vector `out` with a flattened tensor's elements from `start` on."""
        decoded = self._decoded if decodes else None
        stored = Stored(name, (decoded or self._source).info(name).shape)
        copies = flat_copies(stored, range(start, start + len(out)), decoded)
        self._reader().fill(copies, LocalTensors.wrapping(out))
        return out

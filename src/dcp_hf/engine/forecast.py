"""Counts the reads of a load, and makes none."""

from array import array
from collections.abc import Callable, Iterable

from dcp_hf.engine.dequantize import Moves, rehearse
from dcp_hf.engine.read import TensorReader
from dcp_hf.storage.blocks import Block
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.files import File
from dcp_hf.storage.remote.ranges import extent_of
from dcp_hf.storage.scatter import Scatter


class Forecast(TensorReader):
    """For meta tensors, which are read as a GPU's are: from S3 if `remote`, else a cold disk."""

    def __init__(self, checkpoint: Checkpoint, budget: int, ranks: int, *, remote: bool) -> None:
        super().__init__(checkpoint, budget, ranks)
        self._remote = remote

    def _decode(self, moves: Moves, read: Callable[[Moves], None], threads: int, lot: int) -> None:
        rehearse(moves, read, lot)

    def _streaming(self, file: File) -> bool | None:
        return self._remote or None

    def _cached(self, file: File, position: int) -> bool:
        return False

    def _work(self, batches: Iterable[list[Block]], *, scratch_bytes: int, pinned: bool) -> None:
        counter, needed = _Counter(), 0
        for batch in batches:
            needed += sum(block.size for block in batch)
            if self._remote:
                counter.count(extent_of(batch))
            else:
                counter.read(-1, (rows for block in batch for rows in block.in_scratch(0)))
        with self._lock:
            self.bytes_needed += needed
            self.bytes_moved += counter.bytes_moved
            self.requests += counter.requests


class _Counter(Scatter):
    def count(self, size: int) -> None:
        self.bytes_moved += size
        self.requests += size > 0

    def _request(self, descriptor: int, table: "array[int]", start: int, end: int) -> None:
        self.count(end - start)

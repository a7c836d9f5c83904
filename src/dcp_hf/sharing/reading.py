"""This module reads one rank's slabs as they are stored, on a thread that runs ahead."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

import torch

from dcp_hf.engine.read import TensorReader
from dcp_hf.pieces import Box, Stored, Window, contiguous_strides
from dcp_hf.sharing.rounds import Placed, Round
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors


class BatchReads(NamedTuple):
    """`BatchReads` has the copies that bring the slabs of a batch of rounds into a buffer."""

    copies: list[Copy]
    # Views of the buffer, one for each dtype.
    tensors: LocalTensors
    # Scales that a slab has in common with the one before are not read again, but copied: these
    # are the bytes to fill, each with those to fill it from.
    repeats: list[tuple[torch.Tensor, torch.Tensor]]
    # The bytes of the last slab's scales.
    scales: dict[tuple[str, Box], torch.Tensor]


def plan_reads(
    checkpoint: Checkpoint,
    batch: Iterable[Round],
    buffer: torch.Tensor,
    scales: dict[tuple[str, Box], torch.Tensor],
) -> BatchReads:
    """Returns the reads of a batch, given the `scales` of the batch before."""
    copies, repeats, numbers, start = list[Copy](), [], dict[torch.dtype, int](), 0
    for current in batch:
        for source, _, (boxes, offsets, _, sizes), offset in current.slabs:
            before, scales = scales, {}
            grids = zip(source.stored, source.form.grids, boxes, offsets, sizes, strict=True)
            for name, grid, box, within, size in grids:
                at = start + offset + within
                if name != source.stored[0]:
                    scales[name, box] = buffer[at : at + size]
                if (name, box) in before:
                    repeats.append((buffer[at : at + size], before[name, box]))
                    continue
                number = numbers.setdefault(grid.dtype, len(numbers))
                shape, first = tuple(map(len, box)), at // grid.dtype.itemsize
                strides = contiguous_strides(shape)
                (window,) = Window.box([span.start for span in box], shape, strides, first)
                stored = Stored(name, checkpoint.info(name).shape).reshape(grid.shape)
                copies += (Copy(*piece, number) for piece in stored.pieces(window))
        start += current.read_size
    return BatchReads(copies, LocalTensors.wrapping(*map(buffer.view, numbers)), repeats, scales)


def batch_size(batch: Iterable[Round]) -> int:
    """Returns the bytes that the slabs of a batch take."""
    return sum(each.read_size for each in batch)


def stored_views(placed: Placed, buffer: torch.Tensor) -> Iterator[tuple[torch.Tensor, Box]]:
    """Yields the stored elements of each grid of a box that lies in `buffer`, with their box."""
    source, _, (boxes, offsets, _, sizes), offset = placed
    for grid, box, within, size in zip(source.form.grids, boxes, offsets, sizes, strict=True):
        data = buffer[offset + within : offset + within + size]
        yield data.view(grid.dtype).view(tuple(map(len, box))), box


class SlabReader:
    """A `SlabReader` reads batches of rounds into host buffers, which it uses in turn.

    After a failure it gives zeros, since other ranks wait for its messages. They learn of the
    failure at the next check.

    Attributes:
        failure: The first error of a read, if there has been one.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        reader: TensorReader,
        batches: Sequence[list[Round]],
        buffers: Sequence[torch.Tensor],
    ) -> None:
        self.failure: Exception | None = None
        self._checkpoint, self._reader = checkpoint, reader
        self._batches, self._buffers = batches, buffers
        self._scales: dict[tuple[str, Box], torch.Tensor] = {}

    def slabs(self, thread: Executor) -> Iterator[torch.Tensor]:
        """Yields the slabs of each round that has any. They are valid until the next is taken."""
        pending = deque[Future[torch.Tensor]]()
        for number, batch in enumerate(self._batches):
            ahead = range(len(self._batches))[number + len(pending) : number + len(self._buffers)]
            pending += (thread.submit(self._read, each) for each in ahead)
            buffer = pending.popleft().result()
            for current in batch:
                slabs, buffer = buffer[: current.read_size], buffer[current.read_size :]
                yield slabs

    def _read(self, number: int) -> torch.Tensor:
        batch, buffer = self._batches[number], self._buffers[number % len(self._buffers)]
        try:
            if not self.failure:
                reads = plan_reads(self._checkpoint, batch, buffer, self._scales)
                self._reader.fill(reads.copies, reads.tensors)
                for out, values in reads.repeats:
                    out.copy_(values)
                self._scales = {key: values.clone() for key, values in reads.scales.items()}
        except Exception as failure:
            self.failure = failure
        return buffer.zero_() if self.failure else buffer

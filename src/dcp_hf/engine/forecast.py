"""This module counts the reads that a load would make, for a dry run. It reads nothing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dcp_hf.engine.buffers import BufferPool
from dcp_hf.engine.dequantize import operand_copies
from dcp_hf.engine.extents import BoundCopy, Extent, Medium, ReadScheduler
from dcp_hf.engine.read import group_by_staging
from dcp_hf.engine.scatter import preadv_calls
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors


class Forecast(NamedTuple):
    """A `Forecast` has the numbers that a load's `Report` would have."""

    bytes_needed: int
    bytes_moved: int
    requests: int


def forecast_reads(
    checkpoint: Checkpoint,
    copies: Iterable[Copy],
    tensors: LocalTensors,
    budget: int,
    ranks: int,
    *,
    remote: bool,
) -> Forecast:
    """Counts the reads of `TensorReader.fill`, from S3 if `remote` and else from a cold disk.

    The tensors are on the meta device, and so are scheduled as those on a GPU are.
    """
    medium = Medium(remote, streams=remote, is_cached=lambda file, position: False)
    scheduler = ReadScheduler(checkpoint, BufferPool(budget), ranks, medium)
    needed = moved = requests = 0
    for group in group_by_staging(copies, tensors):
        for batch in _batches(scheduler, [(copy, tensors.destination(copy)) for copy in group]):
            lengths = [_request_length(batch)] if remote else _preadv_lengths(batch)
            needed += sum(extent.size for extent in batch)
            moved += sum(lengths)
            requests += len(lengths)
    return Forecast(needed, moved, requests)


def _batches(scheduler: ReadScheduler, copies: list[BoundCopy]) -> Iterator[list[Extent]]:
    plain = scheduler.extents(bound for bound in copies if not bound[0].weight)
    yield from scheduler.schedule(plain).batches
    if quantized := [bound for bound in copies if bound[0].weight]:
        quantized, _, batch_bytes = scheduler.schedule_quantized(quantized)
        for operands in operand_copies(quantized, batch_bytes):
            yield from scheduler.schedule_operands(scheduler.extents(operands), batch_bytes).batches


def _request_length(batch: list[Extent]) -> int:
    end = max(extent.position + extent.span for extent in batch)
    return end - min(extent.position for extent in batch)


def _preadv_lengths(batch: list[Extent]) -> list[int]:
    reads = (rows for extent in batch for rows in extent.rows_into_scratch(0))
    return [end - start for _, start, end in preadv_calls(reads, 0)]

"""This module counts the reads that a load would make, for a dry run. It reads nothing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dcp_hf.engine.buffers import PinnedPool
from dcp_hf.engine.dequantize import DecodeSchedule
from dcp_hf.engine.extents import BoundCopy, Extent, Medium, ReadScheduler
from dcp_hf.engine.read import group_by_staging
from dcp_hf.engine.requests import Job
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
    scheduler = ReadScheduler(checkpoint, PinnedPool(budget, remote=remote), ranks, medium)
    needed, lengths = 0, list[int]()
    for group in group_by_staging(copies, tensors):
        for job in _jobs(scheduler, [(copy, tensors.destination(copy)) for copy in group]):
            needed += sum(extent.size for batch in job.batches for extent in batch)
            if remote:
                lengths += (request.size for request in (*job.held, *job.streamed))
            else:
                lengths += (length for batch in job.batches for length in _preadv_lengths(batch))
    return Forecast(needed, sum(lengths), len(lengths))


def _jobs(scheduler: ReadScheduler, copies: list[BoundCopy]) -> Iterator[Job[list[Extent]]]:
    """Yields the jobs of a load, each with its reads for batches."""
    plain = scheduler.extents(bound for bound in copies if not bound[0].weight)
    yield from scheduler.schedule(plain).jobs
    if quantized := [bound for bound in copies if bound[0].weight]:
        yield from DecodeSchedule(quantized, scheduler).jobs_of_reads()


def _preadv_lengths(batch: list[Extent]) -> list[int]:
    reads = (
        rows
        for extent in batch
        for rows in (extent.rows_into_tensor() if extent.direct else extent.rows_into_scratch(0))
    )
    return [end - start for _, start, end in preadv_calls(reads, 0)]

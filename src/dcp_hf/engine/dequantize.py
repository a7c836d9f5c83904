"""This module fills tensors from quantized weights. Each thread reads a batch, and decodes it.

A *task* is a box of one matrix, with its *operands*: the quantized data, scales and zero points
under the box. A *batch* of tasks is read into a host buffer, and is then decoded a tile at a time,
in a decode buffer. There are only as many decode buffers as can be kept busy, and the threads take
turns with them.

For a device, the host buffer is a slot of a pinned ring, and each of the ring's streams has a
decode buffer. Only packed bytes cross the bus, in one copy for each batch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache, partial
from queue import LifoQueue
from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.engine.buffers import BufferPool, PinnedPool, SpareBuffers, aligned, allocate
from dcp_hf.engine.casts import WIDEN_THE_MODEL, cast_into
from dcp_hf.engine.devices import PinnedRing
from dcp_hf.engine.extents import BoundCopy, Extent, ReadScheduler
from dcp_hf.engine.requests import Job, divide, plan_job, request_length
from dcp_hf.engine.responses import Responses
from dcp_hf.pieces import Box, Shape, Stored, Window, contiguous_strides
from dcp_hf.quant.decoding import Decoder, OperandData, ScratchBuffer, decode_fp8_blocks
from dcp_hf.quant.encoding import check_exponents, stored_scales
from dcp_hf.quant.tiles import cut_tiles, window_view
from dcp_hf.quant.weights import BLOCK, EXPONENTS, Operand, QuantizedWeight, Role
from dcp_hf.storage.threads import one_core
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import local_view

# This reads stored tensors as they are, into host memory and on the calling thread.
_Read = Callable[[Sequence[BoundCopy]], object]


class Task(NamedTuple):
    """A `Task` decodes `window` of a quantized weight into `tensor`."""

    weight: QuantizedWeight
    window: Window
    tensor: torch.Tensor
    shift: float
    # Each operand comes with the box of it that the window needs.
    operands: list[tuple[Role, Operand, Box]]
    # The number of bytes that the operands take in a batch's buffer.
    size: int


class DecodeSchedule:
    """A `DecodeSchedule` cuts copies of quantized weights into batches, and groups those in jobs.

    Attributes:
        limits: The limits within which one thread reads a batch.
    """

    def __init__(self, copies: Iterable[BoundCopy], scheduler: ReadScheduler) -> None:
        groups, threads, self.batch_bytes, self.limits, self._held_bytes = (
            scheduler.schedule_quantized(copies)
        )
        self._scheduler = scheduler
        tasks = [
            [t for bound in own for t in cut_tasks(*bound, self.batch_bytes)] for own in groups
        ]
        by_group = [list(_batches(own, self.batch_bytes)) for own in tasks]
        self.batches = [batch for own in by_group for batch in own]
        self.buffer_bytes = max(sum(task.size for task in batch) for batch in self.batches)
        self._jobs = [[batch] for batch in self.batches]
        if self._held_bytes:
            spans = [[sum(map(_span, batch)) for batch in own] for own in by_group]
            length = request_length(sum(map(sum, spans)), threads, scheduler.ranks)
            self._jobs = [
                job
                for own, sizes in zip(by_group, spans, strict=True)
                for job in divide(own, sizes, min(length, self._longest_job(own)))
            ]
        self.threads = min(threads, len(self._jobs))

    def jobs(self) -> Iterator[Job[list[Task]]]:
        """Yields the jobs. Each one's requests are planned only when a thread takes it."""
        if not self._held_bytes:
            return map(Job, self._jobs)
        planned = zip(self._jobs, self.jobs_of_reads(), strict=True)
        return (Job(batches, job.streamed, job.held) for batches, job in planned)

    def jobs_of_reads(self) -> Iterator[Job[list[Extent]]]:
        """Yields the same jobs, with the reads that their batches will make in place of those."""
        for reads in map(self._reads, self._jobs):
            yield plan_job(reads, self._held_bytes) if self._held_bytes else Job(reads)

    def _reads(self, batches: Iterable[list[Task]]) -> list[list[Extent]]:
        reads: list[list[Extent]] = []
        for batch in batches:
            copies, _ = _place_operands(batch, self._stand_in)
            reads += self._scheduler.operand_batches(copies, self.limits)
        return reads

    @cached_property
    def _stand_in(self) -> torch.Tensor:
        """A buffer to plan reads into. It takes no memory, since it is never written."""
        return allocate(self.buffer_bytes)

    def _longest_job(self, batches: list[list[Task]]) -> int:
        """Returns a length of job at which the scales and zero points can still be held."""
        tasks = [task for batch in batches for task in batch]
        total = sum(task.size for task in tasks)
        scales = total - sum(max(_size(*each[1:]) for each in task.operands) for task in tasks)
        # A job may come out at up to twice its length.
        return max(1, self._held_bytes * total // (2 * scales or 1))


def dequantize(
    schedule: DecodeSchedule,
    read: _Read,
    pool: BufferPool,
    spares: SpareBuffers,
    responses: Responses,
) -> None:
    """Runs the schedule's copies. `read` must take what it can from `responses`.

    Their tensors are on one device, or on the CPU unless `pool` is a `PinnedPool`.
    """
    tasks = [task for batch in schedule.batches for task in batch]
    device, workers, size = tasks[0].tensor.device, schedule.threads, schedule.buffer_bytes
    decoders, tile_elements = pool.for_decoding(workers)
    tile_elements = min(tile_elements, max(map(task_area, tasks)))
    run = partial(responses.share_out, schedule.jobs(), threads=workers)
    if isinstance(pool, PinnedPool):
        buffers = [ScratchBuffer(tile_elements, device) for _ in range(decoders)]
        with pool.ring(device, workers, max(size, schedule.batch_bytes)) as ring:
            run(partial(_queue_batches, read, ring, buffers, tile_elements))
        return
    idle: LifoQueue[ScratchBuffer] = LifoQueue()
    with ExitStack() as stack:
        for _ in range(decoders):
            memory = stack.enter_context(spares.borrow("decode"))
            idle.put(ScratchBuffer(tile_elements, device, memory))
        run(partial(_decode_batches, read, idle, spares, size, tile_elements))


def cut_tasks(copy: Copy, tensor: torch.Tensor, batch_bytes: int) -> Iterator[Task]:
    """Splits a copy into tasks whose operands each take about `batch_bytes` at most."""
    weight = copy.weight
    assert weight is not None
    rows, columns = box = copy.window.bounds[-2:]
    limit = max(1, batch_bytes * len(rows) * len(columns) // weight.stored_size(box))
    for window in _split(weight, copy.window, limit):
        operands = list(weight.needs(window.bounds[-2:]))
        size = sum(aligned(_size(operand, part)) for _, operand, part in operands)
        yield Task(weight, window, tensor, copy.shift, operands, size)


def _split(weight: QuantizedWeight, window: Window, limit: int) -> Iterator[Window]:
    """Splits a window between stored rows, so that each part is one range of the file."""
    return cut_tiles(window, limit, int(weight.qdata.transposed), BLOCK)


def _batches(tasks: list[Task], batch_bytes: int) -> Iterator[list[Task]]:
    batch: list[Task] = []
    total = 0
    for task in tasks:
        if batch and total + task.size > batch_bytes:
            yield batch
            batch, total = [], 0
        batch.append(task)
        total += task.size
    yield batch


@torch.inference_mode()
@one_core()
def _decode_batches(
    read: _Read,
    idle: LifoQueue[ScratchBuffer],
    spares: SpareBuffers,
    buffer_bytes: int,
    tile_elements: int,
    batches: Iterable[list[Task]],
) -> None:
    """Does one thread's work: it reads each batch, and decodes it once a decode buffer is idle."""
    for batch in batches:
        with spares.borrow("read operands") as buffers:
            copies, operands = _place_operands(batch, buffers.take("batch", [buffer_bytes]))
            read(copies)
            decode_buffer = idle.get()
            try:
                for task, fetched in zip(batch, operands, strict=True):
                    decode_task(task, fetched, decode_buffer, tile_elements)
            finally:
                idle.put(decode_buffer)


@torch.inference_mode()
@one_core()
def _queue_batches(
    read: _Read,
    ring: PinnedRing,
    decode_buffers: list[ScratchBuffer],
    tile_elements: int,
    batches: Iterable[list[Task]],
) -> None:
    """Does one thread's work for a device: it reads each batch, and queues its decoding."""
    for batch in batches:
        with ring.slot() as slot:
            copies, operands = _place_operands(batch, slot.buffer)
            read(copies)
            with ring.stream(slot) as stream:
                data = slot.upload(0, stream.buffer[: sum(task.size for task in batch)])
                buffer = decode_buffers[stream.number]
                for task, on_host in zip(batch, operands, strict=True):
                    out = _fp8_matrix(task, 2 * tile_elements)
                    fetched = {
                        role: _moved(held, slot.buffer, data) for role, held in on_host.items()
                    }
                    if out is None or not decode_fp8_blocks(fetched, on_host, out, buffer):
                        decode_task(task, fetched, buffer, tile_elements, on_host)


def _fp8_matrix(task: Task, limit: int) -> torch.Tensor | None:
    """Returns the matrix that a task fills, if that has up to `limit` values of an FP8 pair."""
    weight, window, dims = task.weight, task.window, len(task.window.start)
    if not weight.is_fp8_pair or weight.zero or task.shift or task.tensor.dtype not in FLOATS:
        return None
    is_box = [(axis.dim, axis.step) for axis in window.axes] == [(dims - 2, 1), (dims - 1, 1)]
    if not is_box or window.axes[-1].stride != 1 or window.numel > limit:
        return None
    return local_view(task.tensor, window)


def _moved(held: OperandData, buffer: torch.Tensor, data: torch.Tensor) -> OperandData:
    """Returns an operand that lies in `buffer` as a view of `data`, which is a copy of that."""
    operand, tensor, box = held
    offset = (tensor.data_ptr() - buffer.data_ptr()) // tensor.element_size()
    moved = data.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)
    return OperandData(operand, moved, box)


def _place_operands(
    batch: list[Task], buffer: torch.Tensor
) -> tuple[list[BoundCopy], list[dict[Role, OperandData]]]:
    """Returns the copies that read a batch into `buffer`, and each task's operands as views."""
    at, operands = 0, []
    copies: list[BoundCopy] = []
    for task in batch:
        operands.append(fetched := dict[Role, OperandData]())
        for role, operand, box in task.operands:
            memory = buffer[at : at + _size(operand, box)].view(operand.info.dtype)
            at += aligned(_size(operand, box))
            copies += ((copy, memory) for copy in _copies_of(task, operand, box))
            rows, columns = map(len, box)
            strides = (1, rows) if operand.transposed else (columns, 1)
            fetched[role] = OperandData(operand, memory.as_strided((rows, columns), strides), box)
    return copies, operands


def _copies_of(task: Task, operand: Operand, box: Box) -> Iterator[Copy]:
    """Yields the copies that put `box` of an operand into a contiguous buffer."""
    # A single scale may serve a whole stack of matrices.
    stack = zip(task.window.start[:-2], operand.shape, strict=False)
    index = tuple(min(at, size - 1) for at, size in stack)
    spans, stored = box[::-1] if operand.transposed else box, operand.info.shape
    windows = _stored_windows(stored, operand.shape, index, spans)
    return (Copy(Stored(operand.name, stored), window) for window in windows)


@lru_cache(maxsize=256)
def _stored_windows(stored: Shape, grid: Shape, index: Shape, spans: Box) -> tuple[Window, ...]:
    """Returns windows onto a stored tensor for a box of its `grid`. Experts all have the same."""
    shape = (*(1 for _ in index), *map(len, spans))
    (window,) = Window.box((*index, *(s.start for s in spans)), shape, contiguous_strides(shape))
    return tuple(part for _, part in Stored("", stored).reshape(grid).pieces(window))


def decode_task(
    task: Task,
    fetched: dict[Role, OperandData],
    decode_buffer: ScratchBuffer,
    tile_elements: int,
    on_host: dict[Role, OperandData] | None = None,
) -> None:
    """Decodes a task's operands, and casts the values into its tensor. See `Decoder`."""
    weight, whole = task.weight, task.window
    # The decoder transposes if neighbors in the tensor's memory are in one column of the weight.
    fastest = min(whole.axes, key=lambda axis: axis.stride, default=None)
    flipped = fastest is not None and fastest.dim == len(whole.start) - 2
    decoder = Decoder(
        weight, whole.bounds[-2:], fetched, decode_buffer, flipped=flipped, on_host=on_host
    )
    for window in _split(weight, whole, tile_elements):
        box = window.bounds[-2:]
        values = window_view(decoder.values(box), box, window)
        out = local_view(task.tensor, window)
        if weight.power_of_two and "scale" not in weight.operands:
            check_exponents(weight.name, values)
        if out.dtype in EXPONENTS:
            out.copy_(stored_scales(weight.name, values, out.dtype))
        elif decoder.bound < torch.finfo(out.dtype).max and not task.shift:
            # No value can overflow, so the check for that is skipped.
            out.copy_(values)
        else:
            cast_into(weight.name, values, out, task.shift, WIDEN_THE_MODEL)


def task_area(task: Task) -> int:
    """Returns the number of elements in the box of a task."""
    rows, columns = task.window.bounds[-2:]
    return len(rows) * len(columns)


def _span(task: Task) -> int:
    """Returns about how much of a file a task spans, which is its stored rows in whole."""
    across = -2 if task.weight.qdata.transposed else -1
    return task.size * task.weight.shape[across] // len(task.window.bounds[across])


def _size(operand: Operand, box: Box) -> int:
    return len(box[0]) * len(box[1]) * operand.info.dtype.itemsize

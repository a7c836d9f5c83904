"""Fills tensors from quantized weights. Each thread reads a few megabytes, and decodes them.

A *job* is a box of one matrix, with the scales under it. A *lot* of jobs is read into a buffer on
the device of the tensors that they feed, so only packed bytes cross the bus, and is then decoded in
tiles. A thread needs a bench for that, and there are only as many benches as can be kept busy.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from queue import LifoQueue
from typing import NamedTuple

import torch

from dcp_hf.engine.buffers import aligned
from dcp_hf.engine.casts import convert
from dcp_hf.pieces import Box, Stored, Window, contiguous_strides
from dcp_hf.quant.decoding import Bench, Decoder, Fetched
from dcp_hf.quant.encoding import check_exponents, stored_scales
from dcp_hf.quant.tiles import cut, under
from dcp_hf.quant.weights import BLOCK, EXPONENTS, Operand, Quantized, Role
from dcp_hf.storage.threads import one_core, share_out
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import local_view, wait_for_devices

# On a CPU, large enough to repay a dozen calls of torch and small enough to stay in the cache.
_TILE_ELEMENTS = 1 << 20
# The most that an element takes as it is decoded: on the bench, and to unpack and check it.
_ELEMENT_BYTES = 14
# More would only queue for the GIL, or for the device.
_CPU_BENCHES, _DEVICE_BENCHES = min(8, os.cpu_count() or 1), 2

# Each move with the tensor that it fills.
Moves = list[tuple[Copy, torch.Tensor]]


class _Job(NamedTuple):
    weight: Quantized
    window: Window
    tensor: torch.Tensor
    shift: float
    needs: list[tuple[Role, Operand, Box]]
    # In a lot's buffer.
    size: int


def dequantize(
    moves: Moves, read: Callable[[Moves], object], *, threads: int, lot: int, benches: int
) -> None:
    """A lot takes about `lot` bytes, and all benches `benches`. Moves are in file order."""
    by_device: defaultdict[torch.device, list[_Job]] = defaultdict(list)
    for move, tensor in moves:
        by_device[tensor.device] += _jobs(move, tensor, lot)
    for device, jobs in by_device.items():
        lots, on_cpu = list(_lots(jobs, lot)), device.type == "cpu"
        count = min(threads, len(lots), _CPU_BENCHES if on_cpu else _DEVICE_BENCHES)
        limit = max(1, benches // (_ELEMENT_BYTES * count))
        limit = min(limit, _TILE_ELEMENTS if on_cpu else limit, max(map(_area, jobs)))
        free: LifoQueue[Bench] = LifoQueue()
        for _ in range(count):
            free.put(Bench(limit, device))
        size = max(sum(job.size for job in each) for each in lots)
        share_out(lots, partial(_work, read, free, size, limit), min(threads, len(lots)))


def rehearse(moves: Moves, read: Callable[[Moves], object], lot: int) -> None:
    """Asks `read` for what `dequantize` would, with buffers on the meta device."""
    jobs = [job for move, tensor in moves for job in _jobs(move, tensor, lot)]
    buffer = torch.empty(sum(job.size for job in jobs), dtype=torch.uint8, device="meta")
    for each in _lots(jobs, lot):
        _fetch(each, buffer, read)


def _jobs(move: Copy, tensor: torch.Tensor, size: int) -> Iterator[_Job]:
    weight, whole = move.weight, move.window
    assert weight is not None
    rows, columns = box = whole.bounds[-2:]
    limit = max(1, size * len(rows) * len(columns) // weight.stored_size(box))
    for window in _cut(weight, whole, limit):
        needs = list(weight.needs(window.bounds[-2:]))
        stored = sum(aligned(_size(operand, each)) for _, operand, each in needs)
        yield _Job(weight, window, tensor, move.shift, needs, stored)


def _cut(weight: Quantized, window: Window, limit: int) -> Iterator[Window]:
    """Across the stored rows, so that each part is one stretch of the file."""
    return cut(window, limit, int(weight.qdata.transposed), BLOCK)


def _lots(jobs: list[_Job], size: int) -> Iterator[list[_Job]]:
    lot: list[_Job] = []
    total = 0
    for job in jobs:
        if lot and total + job.size > size:
            yield lot
            lot, total = [], 0
        lot.append(job)
        total += job.size
    yield lot


@torch.inference_mode()
@one_core()
def _work(
    read: Callable[[Moves], object],
    free: LifoQueue[Bench],
    size: int,
    limit: int,
    lots: Iterable[list[_Job]],
) -> None:
    buffer = None
    for lot in lots:
        if buffer is None:
            buffer = torch.empty(size, dtype=torch.uint8, device=lot[0].tensor.device)
        operands = _fetch(lot, buffer, read)
        bench = free.get()
        try:
            for job, fetched in zip(lot, operands, strict=True):
                _decode(job, fetched, bench, limit)
            # The buffer is about to be filled again, on another stream.
            wait_for_devices([buffer])
        finally:
            free.put(bench)


def _fetch(
    lot: list[_Job], buffer: torch.Tensor, read: Callable[[Moves], object]
) -> list[dict[Role, Fetched]]:
    at, operands = 0, []
    moves: Moves = []
    for job in lot:
        operands.append(fetched := dict[Role, Fetched]())
        for role, operand, box in job.needs:
            memory = buffer[at : at + _size(operand, box)].view(operand.info.dtype)
            at += aligned(_size(operand, box))
            moves += ((move, memory) for move in _reads(job, operand, box))
            rows, columns = map(len, box)
            strides = (1, rows) if operand.transposed else (columns, 1)
            fetched[role] = Fetched(operand, memory.as_strided((rows, columns), strides), box)
    read(moves)
    return operands


def _reads(job: _Job, operand: Operand, box: Box) -> Iterator[Copy]:
    # A single scale may serve a whole stack.
    stack = zip(job.window.start[:-2], operand.shape, strict=False)
    index, spans = (
        [min(at, size - 1) for at, size in stack],
        box[:: -1 if operand.transposed else 1],
    )
    shape = (*(1 for _ in index), *map(len, spans))
    (window,) = Window.box((*index, *(s.start for s in spans)), shape, contiguous_strides(shape))
    stored = Stored(operand.name, operand.info.shape).reshape(operand.shape)
    return (Copy(*piece) for piece in stored.pieces(window))


def _decode(job: _Job, fetched: dict[Role, Fetched], bench: Bench, limit: int) -> None:
    weight, whole = job.weight, job.window
    # Whether neighbors in the destination's memory are in one column of the weight.
    fastest = min(whole.axes, key=lambda axis: axis.stride, default=None)
    flipped = fastest is not None and fastest.dim == len(whole.start) - 2
    decoder = Decoder(weight, whole.bounds[-2:], fetched, flipped=flipped)
    for window in _cut(weight, whole, limit):
        box = window.bounds[-2:]
        values, out = under(decoder.values(box, bench), box, window), local_view(job.tensor, window)
        if weight.exponents and "scale" not in weight.operands:
            check_exponents(weight.name, values)
        if out.dtype in EXPONENTS:
            out.copy_(stored_scales(weight.name, values, out.dtype))
        elif decoder.bound < torch.finfo(out.dtype).max and not job.shift:
            out.copy_(values)
        else:
            convert(weight.name, values, out, job.shift, "give the model's tensor a wider dtype")


def _area(job: _Job) -> int:
    rows, columns = job.window.bounds[-2:]
    return len(rows) * len(columns)


def _size(operand: Operand, box: Box) -> int:
    return len(box[0]) * len(box[1]) * operand.info.dtype.itemsize

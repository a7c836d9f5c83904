"""Fills tensors from quantised weights, in waves: one is decoded while the next is being read.

A wave is a buffer of stored bytes on the device of the tensors that it feeds, so only packed bytes
cross the bus. It holds *jobs*: boxes of one matrix, each with the scales under it. A job is decoded
in tiles.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import NamedTuple

import torch

from dcp_hf.layouts.targets import local_view, wait_for_devices
from dcp_hf.pieces import Box, Stored, Window, contiguous_strides
from dcp_hf.planners.moves import Move
from dcp_hf.quant.decoding import Decoder, Fetched
from dcp_hf.quant.encoding import stored_scales
from dcp_hf.quant.tiles import cut, under
from dcp_hf.quant.weights import BLOCK, EXPONENTS, Operand, Quantised, Role
from dcp_hf.storage.casts import convert
from dcp_hf.storage.scratch import aligned
from dcp_hf.storage.threads import share_out

# On a CPU, large enough to repay a dozen calls of torch and small enough to stay in the cache.
_TILE_ELEMENTS = 1 << 19
# The most that decoding allocates for an element.
_TILE_BYTES = 16
# More would only queue for the GIL.
_THREADS = min(8, os.cpu_count() or 1)

# Reads the stored pieces into their tensors.
Read = Callable[[list[tuple[Move, torch.Tensor]]], object]


class _Job(NamedTuple):
    weight: Quantised
    window: Window
    tensor: torch.Tensor
    shift: float
    needs: list[tuple[Role, Operand, Box]]

    @property
    def size(self) -> int:
        return sum(aligned(_size(operand, box)) for _, operand, box in self.needs)


def dequantise(
    moves: Iterable[tuple[Move, torch.Tensor]], read: Read, *, wave: int, temporaries: int
) -> None:
    """Takes two waves of `wave` bytes, and `temporaries` bytes besides. Moves are in file order."""
    by_device: defaultdict[torch.device, list[_Job]] = defaultdict(list)
    for move, tensor in moves:
        by_device[tensor.device] += _jobs(move, tensor, wave // 2)
    for device, jobs in by_device.items():
        # torch has threads of its own, unless a launcher has told it otherwise.
        threads = max(1, _THREADS // torch.get_num_threads()) if device.type == "cpu" else 1
        limit = max(1, temporaries // (_TILE_BYTES * threads))
        limit = min(limit, _TILE_ELEMENTS) if device.type == "cpu" else limit
        for fetched in _fetched(list(_waves(jobs, wave)), device, read):
            share_out(_tiles(fetched, limit), _decode, threads)
            # The wave's buffer is about to be filled again, on other streams.
            wait_for_devices(job.tensor for job, _ in fetched)


def _jobs(move: Move, tensor: torch.Tensor, size: int) -> Iterator[_Job]:
    weight, whole = move.weight, move.piece.window
    assert weight is not None
    rows, columns = box = whole.bounds[-2:]
    limit = max(1, size * len(rows) * len(columns) // weight.stored_size(box))
    for window in _cut(weight, whole, limit):
        yield _Job(weight, window, tensor, move.shift, list(weight.needs(window.bounds[-2:])))


def _cut(weight: Quantised, window: Window, limit: int) -> Iterator[Window]:
    """Across the stored rows, so that each part is one stretch of the file."""
    return cut(window, limit, int(weight.codes.transposed), BLOCK)


def _waves(jobs: list[_Job], size: int) -> Iterator[list[_Job]]:
    wave: list[_Job] = []
    total = 0
    for job in jobs:
        if wave and total + job.size > size:
            yield wave
            wave, total = [], 0
        wave.append(job)
        total += job.size
    yield wave


def _fetched(
    waves: Sequence[list[_Job]], device: torch.device, read: Read
) -> Iterator[list[tuple[_Job, Decoder]]]:
    """Each lasts until the next is asked for."""
    size = max(sum(job.size for job in wave) for wave in waves)
    buffers = cycle([torch.empty(size, dtype=torch.uint8, device=device) for _ in waves[:2]])

    def fetch(wave: list[_Job]) -> list[tuple[_Job, Decoder]]:
        buffer, at, decoders = next(buffers), 0, []
        moves: list[tuple[Move, torch.Tensor]] = []
        for job in wave:
            fetched = {}
            for role, operand, box in job.needs:
                memory = buffer[at : at + _size(operand, box)].view(operand.info.dtype)
                at += aligned(memory.nbytes)
                moves += ((move, memory) for move in _reads(job, operand, box))
                rows, columns = map(len, box)
                grid = memory.view(columns, rows).T if operand.transposed else memory.view(rows, -1)
                fetched[role] = Fetched(operand, grid, box)
            decoders.append((job, Decoder(job.weight, fetched, _runs_down(job.window))))
        read(moves)
        return decoders

    ready = fetch(waves[0])
    with ThreadPoolExecutor(1, "dcp-hf") as reader:
        for wave in waves[1:]:
            coming = reader.submit(fetch, wave)
            yield ready
            ready = coming.result()
    yield ready


def _reads(job: _Job, operand: Operand, box: Box) -> Iterator[Move]:
    # A single scale may serve a whole stack.
    index = [
        min(at, size - 1) for at, size in zip(job.window.start[:-2], operand.shape, strict=False)
    ]
    spans = box[::-1] if operand.transposed else box
    shape = (*(1 for _ in index), *map(len, spans))
    (window,) = Window.box((*index, *(s.start for s in spans)), shape, contiguous_strides(shape))
    return map(Move, Stored(operand.name, operand.info.shape).reshape(operand.shape).pieces(window))


def _runs_down(window: Window) -> bool:
    """Whether neighbours in the destination's memory are in one column of the weight."""
    fastest = min(window.axes, key=lambda axis: axis.stride, default=None)
    return fastest is not None and fastest.dim == len(window.start) - 2


def _tiles(
    fetched: list[tuple[_Job, Decoder]], limit: int
) -> Iterator[tuple[_Job, Decoder, Window]]:
    for job, decoder in fetched:
        for window in _cut(job.weight, job.window, limit):
            yield job, decoder, window


@torch.inference_mode()
def _decode(tiles: Iterator[tuple[_Job, Decoder, Window]]) -> None:
    for job, decoder, window in tiles:
        box, name = window.bounds[-2:], job.weight.name
        values, bound = decoder.values(box)
        values, out = under(values, box, window), local_view(job.tensor, window)
        if out.dtype in EXPONENTS:
            out.copy_(stored_scales(name, values, out.dtype))
        elif bound < torch.finfo(out.dtype).max and not job.shift:
            out.copy_(values)
        else:
            convert(name, values, out, job.shift, "give the model's tensor a wider dtype")


def _size(operand: Operand, box: Box) -> int:
    return len(box[0]) * len(box[1]) * operand.info.dtype.itemsize

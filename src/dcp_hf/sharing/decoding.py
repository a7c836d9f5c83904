"""This module decodes quantized weights whose stored elements have come from another rank."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from dcp_hf.engine.buffers import BufferPool, PinnedPool
from dcp_hf.engine.dequantize import Task, cut_tasks, decode_task, task_area
from dcp_hf.pieces import Box
from dcp_hf.quant.decoding import OperandData, ScratchBuffer
from dcp_hf.quant.weights import Role, part_of
from dcp_hf.storage.threads import one_core, share_out
from dcp_hf.tensors.copy import Copy

# This has, by its name, some elements of each stored tensor, and the box that they are.
Held = Mapping[str, tuple[torch.Tensor, Box]]

# On a CPU, tasks have this size, so that the few megabytes of a round keep threads busy.
_TASK_BYTES = 2 << 20


class HeldCopy(NamedTuple):
    """A `HeldCopy` is a copy of a quantized weight into `tensor`, with the elements to decode."""

    copy: Copy
    tensor: torch.Tensor
    held: Held


def dequantize_held(copies: Iterable[HeldCopy], budget: int) -> None:
    """Runs the copies, each on the device of its tensor."""
    by_device: defaultdict[torch.device, list[tuple[Task, Held]]] = defaultdict(list)
    for copy, tensor, held in copies:
        tasks = cut_tasks(copy, tensor, min(budget // 4, _TASK_BYTES if tensor.is_cpu else budget))
        by_device[tensor.device] += ((task, held) for task in tasks)
    for device, jobs in by_device.items():
        if device.type == "cpu":
            wanted = sum(task.size for task, _ in jobs) // _TASK_BYTES
            threads, tile_elements = BufferPool(budget).for_decoding(max(1, wanted))
        else:
            # Only this thread's stream is in order with the messages.
            threads, tile_elements = 1, PinnedPool(budget, remote=False).for_decoding(1)[1]
        tile_elements = min(tile_elements, max(task_area(task) for task, _ in jobs))
        share_out(jobs, partial(_decode_all, device, tile_elements), threads)


@torch.inference_mode()
@one_core()
def _decode_all(
    device: torch.device, tile_elements: int, jobs: Iterable[tuple[Task, Held]]
) -> None:
    """Does one thread's work."""
    decode_buffer = ScratchBuffer(tile_elements, device)
    for task, held in jobs:
        fetched = dict[Role, OperandData]()
        for role, operand, box in task.operands:
            values, whole = held[operand.name]
            # A single scale may serve a whole stack of matrices.
            stack = zip(task.window.start[:-2], operand.shape, whole, strict=False)
            matrix = values[tuple(min(at, size - 1) - span.start for at, size, span in stack)]
            if operand.transposed:
                matrix, whole = matrix.T, (whole[-1], whole[-2])
            fetched[role] = OperandData(operand, part_of(matrix, whole[-2:], box), box)
        # The decoder checks scales and groups on the host.
        scales = dict(fetched)
        del scales["qdata"]
        on_host = None if device.type == "cpu" else _moved(scales, "cpu")
        decode_task(task, _moved(fetched, device), decode_buffer, tile_elements, on_host)


def _moved(data: dict[Role, OperandData], device: torch.device | str) -> dict[Role, OperandData]:
    return {role: held._replace(tensor=held.tensor.to(device)) for role, held in data.items()}

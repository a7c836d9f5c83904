"""This module compares a load with `share=` to one without, on each rank of a world."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from dcp_hf.state_dict.values import Resolved
from dcp_hf.tensors.pytorch import from_box
from tests.support.fp8 import same_bits
from tests.support.loading import load

# With the first, every tensor of a tiny model takes several rounds. With the second, all take one.
BUDGETS = ("16KiB", "256MiB")


def shard(name, local, shape, start):
    """Returns a state dict in which `local` is the box of a tensor that begins at `start`."""
    return {name: Resolved([from_box(name, local, tuple(shape), tuple(start))])}


def total(number):
    """Returns the sum of all ranks' numbers."""
    summed = torch.tensor(number)
    dist.all_reduce(summed)
    return int(summed)


def stored_bytes(folder):
    """Returns the size of a folder's tensors, without the headers."""
    files = [file.read_bytes() for file in folder.glob("*.safetensors")]
    return sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in files)


def assert_shares(folder, state, memory, planner=lambda: None, budgets=BUDGETS, **options):
    """Loads `state()` with and without `share=`, and compares the bits of the tensors `memory`."""
    memory = [each.to_local() if isinstance(each, DTensor) else each for each in memory]
    memory = [each.detach() for each in memory]
    alone = load(state(), folder, planner(), **options)
    expected = [each.clone() for each in memory]
    for budget in budgets:
        for each in memory:
            each.copy_(torch.full(each.shape, 96.0))
        report = load(state(), folder, planner(), share=True, memory_budget=budget, **options)
        assert all(map(same_bits, memory, expected)), budget
        assert 0 < total(report.bytes_moved) <= 1.05 * stored_bytes(folder), budget
        for field in ("missing", "unused", "inexact"):
            assert getattr(report, field) == getattr(alone, field)
    assert alone.bytes_received == 0
    return report

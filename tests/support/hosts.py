"""Runs a save for simulated ranks and hosts, as threads of this process."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise, product
from unittest import mock

import torch
from hypothesis import strategies as st

import dcp_hf
from dcp_hf.planners.save import replicas
from dcp_hf.state_dict.values import Resolved
from dcp_hf.tensors.pytorch import from_box

PAGE = 256


def save_as(states, hosts, path, around=lambda rank, write: write(), least_cut=64 << 20, **options):
    """Makes DCP's calls for all ranks, each in a thread of its own. Only the writing overlaps."""
    writers = [dcp_hf.HFWriter(path, **options) for _ in states]
    planners = [dcp_hf.HFSavePlanner() for _ in states]

    def plan(rank):
        planners[rank].set_up_planner(states[rank], writers[rank].storage_meta())
        writers[rank].set_up_storage_writer(rank == 0, rank=rank)
        with (
            mock.patch("socket.gethostname", return_value=hosts[rank]),
            mock.patch("mmap.PAGESIZE", PAGE),
        ):
            return writers[rank].prepare_local_plan(planners[rank].create_local_plan())

    def write(rank):
        return around(rank, lambda: writers[rank].write_data(plans[rank], planners[rank]).value())

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(replicas, "_MIN_SPLIT_BYTES", least_cut))
        # A kept plan would not follow that.
        stack.callback(writers[0].close)
        ranks = [stack.enter_context(ThreadPoolExecutor(1)) for _ in states]
        plans = [thread.submit(plan, rank).result() for rank, thread in enumerate(ranks)]
        plans, metadata = planners[0].create_global_plan(plans)
        plans = ranks[0].submit(writers[0].prepare_global_plan, plans).result()
        writing = [thread.submit(write, rank) for rank, thread in enumerate(ranks)]
        ranks[0].submit(writers[0].finish, metadata, [each.result() for each in writing]).result()
    return [writer.report for writer in writers]


def states_of(tensors, boxes, world):
    """Returns each rank's state dict. A box has a tensor's name, slices, and the ranks
    with them.
    """
    targets = [defaultdict(list) for _ in range(world)]
    for name, box, ranks in boxes:
        for rank in ranks:
            start, shape = tuple(part.start for part in box), tuple(tensors[name].shape)
            targets[rank][name].append(from_box(name, tensors[name][box], shape, start))
    return [{name: Resolved(each) for name, each in held.items()} for held in targets]


@st.composite
def jobs(draw):
    hosts = draw(st.lists(st.sampled_from("abc"), min_size=2, max_size=6))
    generator, tensors, boxes = torch.Generator().manual_seed(0), {}, []
    for number in range(draw(st.integers(1, 5))):
        shape = draw(st.lists(st.integers(1, 24), max_size=3))
        dtype = draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64]))
        tensors[name := f"t{number}"] = (100 * torch.rand(shape, generator=generator)).to(dtype)
        cut = draw(st.integers(0, len(shape)))
        edges = [
            sorted({0, size, *draw(st.lists(st.integers(0, size), max_size=2 * (dim < cut)))})
            for dim, size in enumerate(shape)
        ]
        for box in product(*([slice(*pair) for pair in pairwise(each)] for each in edges)):
            boxes.append((name, box, draw(st.sets(st.integers(0, len(hosts) - 1), min_size=1))))
    options = {
        "max_shard_size": draw(st.sampled_from([2000, "1GB"])),
        "memory_budget": draw(st.sampled_from(["4KiB", "32MiB"])),
    }
    # Beyond this, replicas cut a part up among them.
    options["least_cut"] = draw(st.sampled_from([16, 64 << 20]))
    return tensors, states_of(tensors, boxes, len(hosts)), hosts, options


def cut(dim, world, count=8, shape=(64, 4096)):
    generator = torch.Generator().manual_seed(1)
    tensors = {f"t{n}": torch.randn(shape, generator=generator) for n in range(count)}
    width, boxes = shape[dim or 0] // world, []
    for (number, name), rank in product(enumerate(tensors), range(world)):
        box = [slice(0, size) for size in shape]
        if dim is not None:
            box[dim] = slice(rank * width, (rank + 1) * width)
        if dim is not None or number % world == rank:
            boxes.append((name, tuple(box), [rank]))
    return tensors, states_of(tensors, boxes, world)

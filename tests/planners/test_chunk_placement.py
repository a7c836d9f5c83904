"""Who writes a replicated tensor, and which of a chunk's bytes lie in a part of a file."""

import itertools

import pytest
import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.pieces import View
from dcp_hf.planners.save.files import WriteChunk
from dcp_hf.planners.save.options import StateDictSummary
from dcp_hf.planners.save.regions import LocalSavePlan, Region
from dcp_hf.planners.save.replicas import ReplicaMap

ADDRESSES = torch.arange(60).view(3, 4, 5)


@pytest.mark.parametrize(
    "shard",
    [ADDRESSES[1:], ADDRESSES[:, 1:3], ADDRESSES[:, :, 2], ADDRESSES[::2, 1:, 1::3]],
    ids=["rows", "bands", "column", "strided"],
)
def test_a_span_stages_the_elements_that_lie_in_it(shard):
    view = View.of(shard.shape, shard.stride(), shard.storage_offset()).merged()
    chunk = WriteChunk("w", torch.bfloat16, (3, 4, 5), 8, 0, 0, view)
    positions = (8 + 2 * shard).flatten().tolist()
    for start, stop in itertools.combinations(range(0, 140, 2), 2):
        inside = [number for number, at in enumerate(positions) if start <= at < stop]
        expected = [byte for number in inside for byte in (2 * number, 2 * number + 1)]
        assert list(chunk.staged(range(start, stop))) == expected


def test_each_tensor_that_all_ranks_hold_goes_to_the_least_busy_one():
    sizes = {f"t{number}": 40 - number for number in range(20)}
    plan = LocalSavePlan(StateDictSummary(False, None, []))
    for number, (name, size) in enumerate(sizes.items()):
        plan.tensors[name] = TensorInfo((size,), torch.int8)
        # Some are held in two regions, which takes the long way to a writer.
        edges = [0, size] if number % 3 else [0, 5, size]
        for start, stop in itertools.pairwise(edges):
            plan.regions.append(Region(name, name, View(start, ((stop - start, 1),))))

    chunks = ReplicaMap([(plan, [0, 1, 2])]).choose_writers(dict.fromkeys(sizes, 1), ["host"] * 3)

    load = [0, 0, 0]
    for name, size in sizes.items():
        rank = load.index(min(load))
        assert {chunk.rank for chunk in chunks[name].written} == {rank}
        load[rank] += size

"""Large saves write their bulk without the page cache, and the files are the same as with it."""

import errno
import fcntl
import os
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from dcp_hf.engine import direct_writes
from dcp_hf.engine.direct_io import allows_direct_io
from dcp_hf.engine.direct_writes import DirectWriter, whole_blocks
from harness import worlds
from tests.support.saving import assert_stores, files_of, refused, save

BLOCK = 2 << 20


@pytest.fixture(autouse=True)
def on_a_disk(tmp_path):
    if not allows_direct_io(tmp_path):
        pytest.skip("the temporary folder is not on ext4 or XFS")


def recording(writes, fault=None):
    """Records the position and size of each direct write, which fails if `fault` is an errno."""
    real = os.pwrite

    def pwrite(descriptor, data, position):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            writes.append((position, len(data)))
            if fault:
                raise OSError(fault, os.strerror(fault))
        return real(descriptor, data, position)

    return mock.patch.object(os, "pwrite", pwrite)


def weights():
    generator = torch.Generator().manual_seed(0)
    shapes = {"a": (2501, 1000), "b": (1000, 1502), "c": (7,), "d": (2600, 1001), "e": (900, 2002)}
    return {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}


def test_a_large_save_is_direct_and_equals_one_through_the_page_cache(tmp_path):
    state, writes = weights(), []
    state["e"] = state["e"].T
    with recording(writes):
        save(state, tmp_path / "cached", memory_budget="64MiB")
        assert not writes
        with mock.patch.object(direct_writes, "_MIN_BYTES", 1):
            save(state, tmp_path / "direct")

    assert_stores(tmp_path / "direct", state)
    assert files_of(tmp_path / "direct") == files_of(tmp_path / "cached")
    assert len(writes) >= sum(tensor.nbytes for tensor in state.values()) // BLOCK - 3


def save_shards(folder):
    mesh, writes = init_device_mesh("cpu", (dist.get_world_size(),)), []
    cuts = {"a": Shard(0), "b": Shard(1), "c": Replicate(), "d": Shard(0), "e": Shard(1)}
    state = {
        name: distribute_tensor(tensor, mesh, [cuts[name]], src_data_rank=None)
        for name, tensor in weights().items()
    }
    with recording(writes), mock.patch.object(direct_writes, "_MIN_BYTES", 1):
        save(state, folder)
    return writes


def test_ranks_write_one_file_directly_and_through_mappings(tmp_path):
    first, second = worlds.run(2, save_shards, tmp_path)

    assert_stores(tmp_path, weights())
    assert first
    assert second
    assert not set(first) & set(second)
    assert all((position % BLOCK, size) == (0, BLOCK) for position, size in first + second)


def test_a_refused_direct_write_is_made_through_the_page_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(direct_writes, "_MIN_BYTES", 1)
    with recording(writes := [], errno.EINVAL):
        save(weights(), tmp_path)
    assert writes
    assert_stores(tmp_path, weights())


def test_a_failed_direct_write_fails_the_save(tmp_path, monkeypatch):
    monkeypatch.setattr(direct_writes, "_MIN_BYTES", 1)
    with recording([], errno.EIO):
        assert "Input/output error" in refused(weights(), tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("seed", range(8))
def test_runs_in_any_order_reach_the_file_with_any_number_of_buffers(tmp_path, seed):
    draw, size = random.Random(seed), 6 * BLOCK + 12345
    expected = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    edges = [0, *sorted(draw.sample(range(1, size), 20)), size]
    runs = draw.sample(list(pairwise(edges)), 21)
    # The other runs stand for those of other ranks.
    blocks = whole_blocks(runs[2:])
    path = tmp_path / "file"
    path.write_bytes(bytes(size))
    cached, direct = os.open(path, os.O_RDWR), os.open(path, os.O_RDWR | os.O_DIRECT)

    def write(run):
        position, data = run[0], expected[run[0] : run[1]]
        left, writes = writer.take(position, data)
        assert run in runs[2:] or left == [(0, len(data))]
        for start, stop in left:
            os.pwrite(cached, data[start:stop].data, position + start)
        return writes

    with ThreadPoolExecutor(2) as writers, ThreadPoolExecutor(3) as threads:
        writer = DirectWriter(direct, cached, set(blocks), 1 + seed, writers)
        writes = sum(threads.map(write, runs))
        writer.finish()
    os.close(cached)
    os.close(direct)

    assert path.read_bytes() == expected.tobytes()
    assert min(len(blocks), 1 + seed) <= writes <= len(blocks)

"""Large saves write their bulk without the page cache, and the files are the same as with it."""

import errno
import fcntl
import os
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from dcp_hf.engine import direct_io
from dcp_hf.storage import mounts
from harness import worlds
from tests.support.accelerators import to_device
from tests.support.saving import assert_stores, files_of, refused, save

HUGE_PAGE = 2 << 20
SHAPES = {"a": (9001, 1000), "b": (1000, 1502), "c": (7,), "d": (9100, 1001), "e": (900, 2002)}


@pytest.fixture(autouse=True)
def on_a_disk(tmp_path):
    if mounts.magic_number(tmp_path) not in (mounts.EXT4, mounts.XFS):
        pytest.skip("the temporary folder is not on ext4 or XFS")


def weights():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.rand(shape, generator=generator) for name, shape in SHAPES.items()}


@contextmanager
def recording(instead=os.pwrite, min_rate=0):
    """Gives the direct writes, which `instead` makes, and the others: file, position and size."""
    real, direct, cached = os.pwrite, [], []

    def pwrite(descriptor, data, position):
        is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        (direct if is_direct else cached).append((os.fstat(descriptor).st_ino, position, len(data)))
        return (instead if is_direct else real)(descriptor, data, position)

    with mock.patch("os.pwrite", pwrite), mock.patch.object(direct_io, "_MIN_RATE", min_rate):
        yield direct, cached


def failing(code):
    return mock.Mock(side_effect=OSError(code, os.strerror(code)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_save_is_direct_and_equals_one_through_the_page_cache(tmp_path, dtype):
    state = weights()
    state["e"] = state["e"].T
    with recording() as (direct, _):
        save(state, tmp_path / "cached", dtype=dtype, memory_budget="8MiB")
        assert not direct
        save(state, tmp_path / "direct", dtype=dtype)

    assert_stores(tmp_path / "direct", {name: value.to(dtype) for name, value in state.items()})
    assert files_of(tmp_path / "direct") == files_of(tmp_path / "cached")
    assert len(direct) >= sum(
        state[name].numel() * dtype.itemsize // HUGE_PAGE - 1 for name in "ad"
    )


def test_a_large_save_from_a_device_is_direct(accelerator, tmp_path):
    tensors = {"w": weights()["a"]}
    with recording() as (direct, _):
        save(to_device(tensors, accelerator), tmp_path)
    assert direct
    assert_stores(tmp_path, tensors)


def test_a_small_save_stays_in_the_page_cache(tmp_path):
    with recording() as (direct, cached):
        save({"w": torch.rand(4000, 1000)}, tmp_path)
    assert cached
    assert not direct


def save_shards(folder):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    cuts = {"a": Shard(0), "b": Shard(1), "c": Replicate(), "d": Shard(0), "e": Shard(1)}
    state = {
        name: distribute_tensor(tensor, mesh, [cuts[name]], src_data_rank=None)
        for name, tensor in weights().items()
    }
    with recording() as writes:
        save(state, folder)
    return writes


def test_ranks_write_directly_only_the_huge_pages_that_no_other_write_touches(tmp_path):
    (first, first_cached), (second, second_cached) = worlds.run(2, save_shards, tmp_path)

    assert_stores(tmp_path, weights())
    for path in tmp_path.glob("*.safetensors"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_stores(tmp_path, weights())
    assert first
    assert second
    assert all((at % HUGE_PAGE, size) == (0, HUGE_PAGE) for _, at, size in first + second)
    pages = {(inode, at) for inode, at, _ in first + second}
    assert len(pages) == len(first + second)
    for inode, start, size in first_cached + second_cached:
        touched = range(start - start % HUGE_PAGE, start + size, HUGE_PAGE)
        assert pages.isdisjoint((inode, at) for at in touched)


def test_a_refused_direct_write_leaves_the_save_to_the_page_cache(tmp_path):
    with recording(failing(errno.EINVAL)) as (direct, _):
        save(weights(), tmp_path)
    assert 1 <= len(direct) <= 4
    assert_stores(tmp_path, weights())


def test_a_file_that_cannot_be_opened_for_direct_io_goes_through_the_page_cache(tmp_path):
    real, refusal = os.open, failing(errno.EINVAL)

    def refusing(path, flags, *more, **options):
        return (refusal if flags & os.O_DIRECT else real)(path, flags, *more, **options)

    with mock.patch("os.open", refusing):
        save(weights(), tmp_path)
    assert refusal.called
    assert_stores(tmp_path, weights())


def test_a_short_direct_write_is_made_again(tmp_path):
    real = os.pwrite
    with recording(lambda file, data, at: real(file, data[:8192], at)) as (direct, _):
        save(weights(), tmp_path)
    assert direct
    assert_stores(tmp_path, weights())


def test_a_slow_disk_is_left_to_the_page_cache(tmp_path):
    real = os.pwrite

    def slow(*arguments):
        time.sleep(0.3)
        return real(*arguments)

    with recording(slow, min_rate=1e9) as (direct, _):
        save(weights(), tmp_path)
    assert 1 <= len(direct) <= 4
    assert_stores(tmp_path, weights())


def test_a_failed_direct_write_fails_the_save(tmp_path):
    with recording(failing(errno.EIO)):
        assert "Input/output error" in refused(weights(), tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))

"""Any cut of any tensors over simulated ranks and hosts, on every kind of store."""

import fcntl
import os
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from hypothesis import given, settings

import dcp_hf
from dcp_hf.storage.commit import workspace
from tests.support.hosts import PAGE, cut, jobs, save_as
from tests.support.loading import stored
from tests.support.mounts import sequential_only
from tests.support.saving import assert_stores, files_of, refused, save


@given(jobs())
def test_no_two_hosts_write_one_page_unsynchronized(job):
    tensors, states, hosts, options = job
    me, hosts_of, pages = threading.local(), {}, defaultdict(set)
    plain_open, pwrite = os.open, os.pwrite

    def as_host(rank, write):
        me.host = hosts[rank]
        return write()

    def opened(*arguments, **options):
        descriptor = plain_open(*arguments, **options)
        hosts_of[descriptor] = getattr(me, "host", None)
        return descriptor

    def written(descriptor, data, position):
        synchronous = bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DSYNC)
        for page in range(position // PAGE, (position + len(data) - 1) // PAGE + 1):
            if hosts_of[descriptor]:
                pages[os.fstat(descriptor).st_ino, page].add((hosts_of[descriptor], synchronous))
        return pwrite(descriptor, data, position)

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(os, open=opened, pwrite=written))
        if len(set(hosts)) > 1:
            patches.enter_context(mock.patch("mmap.mmap", side_effect=AssertionError))
        save_as(states, hosts, folder, as_host, **options)
        patches.close()
        assert_stores(Path(folder), tensors)
    for writes in pages.values():
        shared = len({host for host, _ in writes}) > 1
        assert {synchronous for _, synchronous in writes} == {shared}


def test_replicas_share_a_tensor_that_is_larger_than_an_even_share(tmp_path):
    tensors = {"large": torch.randn(1001, 8), "small": torch.randn(8)}
    reports = save_as([tensors] * 4, "aabb", tmp_path, least_cut=256)
    assert_stores(tmp_path, tensors)
    assert max(report.bytes_moved for report in reports) < 1.1 * 1002 * 32 / 4


def download(url, folder):
    memory = fsspec.filesystem("memory")
    for path in memory.find(url):
        (Path(folder) / path.rpartition("/")[2]).write_bytes(memory.cat_file(path))
    return Path(folder)


@pytest.fixture(autouse=True)
def empty_memory():
    with mock.patch.multiple(type(fsspec.filesystem("memory")), store={}, pseudo_dirs=[""]):
        yield


@settings(max_examples=60)
@given(jobs())
def test_a_store_that_only_appends_gets_the_same_tensors(job):
    tensors, states, hosts, options = job
    reports = save_as(states, hosts, "memory://run [1]/out", overwrite=True, **options)

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert_stores(download("memory://run [1]/out", folder), tensors)
    assert not [path for path in fsspec.filesystem("memory").store if "/." in path]
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert sum(report.bytes_moved - report.bytes_staged for report in reports) == size


def test_a_model_is_saved_to_a_url_with_its_side_files(saved, tmp_path):
    source = saved("qwen3_moe")
    save(source.state, "memory://out", source=source.path)
    assert "overwrite=True" in refused(source.state, "memory://out", source=source.path)

    assert_stores(download("memory://out", tmp_path), stored(source.path))
    assert (tmp_path / "generation_config.json").exists()
    assert not Path("memory:").exists()


@pytest.mark.parametrize(
    ("dim", "hosts", "sequential", "staged"),
    [
        (None, "abcd", True, 0),
        (0, "abcd", False, 0),
        (1, "aaaa", False, 0),
        (1, "aabb", False, 0.75),
        (0, "aaaa", True, 0.75),
    ],
    ids=["whole", "rows", "columns on one host", "columns across hosts", "sequential"],
)
def test_only_what_must_be_is_staged_and_all_ranks_assemble(
    tmp_path, dim, hosts, sequential, staged
):
    tensors, states = cut(dim, 4)
    with sequential_only() if sequential else ExitStack():
        reports = save_as(states, hosts, tmp_path)

    assert_stores(tmp_path, tensors)
    share = sum(tensor.nbytes for tensor in tensors.values()) // 4
    assert {(r.bytes_staged, r.bytes_moved - r.bytes_staged) for r in reports} == {
        (staged * share, share)
    }


def test_columns_are_written_row_by_row_where_a_mapping_could_run_out_of_space(tmp_path):
    tensors, states = cut(1, 2)
    with mock.patch("dcp_hf.storage.stores.posix._OVERWRITING", ()), mock.patch("mmap.mmap", None):
        reports = save_as(states, "aa", tmp_path)
    assert_stores(tmp_path, tensors)
    assert [report.requests for report in reports] == [8 * 64] * 2


def test_a_rank_that_fails_stops_those_that_wait_for_it(tmp_path):
    _, states = cut(0, 4)
    states[2]["t5"].local_tensors[0].tensor[0, 0] = 1e9
    with sequential_only(), pytest.raises(dcp_hf.Error, match=r"(?s)t5 holds.*On rank 2"):
        save_as(states, "abcd", tmp_path, dtype="float16")
    assert files_of(tmp_path) == {}


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "state"), [("ARRIVAL", "begun"), ("PATIENCE", "done")])
def test_a_rank_that_stalls_is_named_after_a_while(tmp_path, limit, state):
    announce = workspace.Workspace.announce

    def stalling(self, store, rank, reached):
        while (rank, reached) == (3, state) and list(tmp_path.glob(".*/marks/running")):
            time.sleep(0.01)
        announce(self, store, rank, reached)

    with (
        sequential_only(),
        mock.patch.object(workspace.Workspace, "announce", stalling),
        mock.patch.object(workspace, f"{limit}_SECONDS", 1),
        pytest.raises(dcp_hf.Error, match="Rank 3 has not staged"),
    ):
        save_as(cut(0, 4)[1], "abcd", tmp_path)
    assert files_of(tmp_path) == {}

"""Syncs and async saves work in the process groups that RL and GPU jobs have."""

import os
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import distributed_c10d as c10d
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import dcp_hf
from dcp_hf.collectives.ranks import Ranks
from harness import worlds
from tests.support import models
from tests.support.dtensors import shard_model
from tests.support.loading import assert_same, load, stored
from tests.support.saving import assert_stores
from tests.support.syncing import TWO, error_of, nans, step, stepped, vllm_tensors

TIMEOUT = timedelta(seconds=60)


@contextmanager
def in_job(folder, name, rank=0, size=1, backend="gloo"):
    """Replaces this rank's default group for a while. With no backend it has none."""
    own, world = dist.get_rank(), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    if backend:
        dist.init_process_group(backend, f"file://{folder}/{name}", TIMEOUT, size, rank)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{folder}/after", TIMEOUT, world, own)


def joining_group(folder, rank, size):
    """Returns a group across jobs whose map of ranks is the identity, as RL frameworks make it."""
    store = dist.FileStore(f"{folder}/joining", size)
    group, _ = c10d._new_process_group_helper(
        size, rank, [], dist.Backend("gloo"), store, group_name="joining", timeout=TIMEOUT
    )
    c10d._world.pg_group_ranks[group] = {each: each for each in range(size)}
    return group


def trainer_and_engine(checkpoint, folder):
    """Ranks 0 and 1 are the engine's job, and 2 and 3 are the trainer's."""
    own = dist.get_rank()
    trains, rank = divmod(own, 2)
    whole = stepped(stored(checkpoint.path))
    with in_job(folder, f"job{trains}", rank, 2):
        group, state = joining_group(folder, own, 4), None
        if trains:
            model = shard_model(models.blank(checkpoint.config), {"fsdp": 2})
            load(state := model.state_dict(), checkpoint.path)
            step(each.to_local() for each in state.values())
            sides, options = {"send": state}, {"source": checkpoint.path}
        else:
            expected = vllm_tensors(whole, checkpoint.config, 2, rank)
            layout = dcp_hf.rank_layout("vllm", tp=2, tp_rank=rank)
            sides = {"receive": nans(expected)}
            options = {"load_planner": dcp_hf.HFLoadPlanner(layout=layout)}
        dcp_hf.Resharder(**sides, **options, group=group).sync(**sides)
        if not trains:
            assert_same(sides["receive"], expected)
        buckets = dcp_hf.export_weights(state, source=checkpoint.path, rank=1, group=group)
        assert_same({n: t for bucket in buckets for n, t in bucket}, whole if own == 1 else {})


def test_a_trainer_fills_an_engine_with_which_it_shares_one_extra_group(saved, tmp_path):
    worlds.run(4, trainer_and_engine, saved("qwen2", **TWO), tmp_path)


def lone_processes(folder):
    """Two senders are jobs of one process each. The receiver has no default group at all."""
    own, values = dist.get_rank(), torch.randn(64, 8, generator=torch.Generator().manual_seed(0))
    with in_job(folder, f"job{own}", backend="gloo" if own else None):
        group = joining_group(folder, own, 3)
        sides = {"send": {"w": values.clone()}} if own else {"receive": nans({"w": values})}
        resharder = dcp_hf.Resharder(**sides, group=group)
        resharder.sync(**sides)
        (state,) = sides.values()
        assert torch.equal(state["w"], values)

        buckets = dcp_hf.export_weights(sides.get("send"), group=group)
        stopped = error_of(next, buckets) if own else buckets.close()
        state["w"] += own
        return stopped, error_of(resharder.sync, **sides)


def test_replicas_in_separate_jobs_are_compared_and_a_receiver_needs_no_default_group(tmp_path):
    stopped, differing = zip(*worlds.run(3, lone_processes, tmp_path), strict=True)
    assert all("ended before the last bucket" in each for each in stopped[1:])
    assert all("differ" in each for each in differing)


@pytest.mark.parametrize("group", ["gloo", object(), [0, 1]], ids=lambda each: type(each).__name__)
def test_what_is_no_group_is_refused_and_not_taken_for_one_process(group):
    state = {"w": torch.ones(4)}
    assert "dist.new_group" in error_of(dcp_hf.export_weights, state, group=group)


def register_device_backend():
    """Registers a backend that serves only CUDA, as NCCL does, so host tensors find none."""
    dist.Backend.register_backend("gpuccl", dist.ProcessGroupGloo, devices=["cuda"])


@contextmanager
def on_gpu(uuid):
    """Makes this process see one GPU as device 0, or none if `uuid` is None."""
    properties = SimpleNamespace(uuid=uuid)
    cuda = SimpleNamespace(
        is_available=lambda: uuid is not None,
        current_device=lambda: 0,
        get_device_properties=lambda _: properties,
    )
    with mock.patch("torch.get_device_module", return_value=cuda):
        yield


def sharing_gpus():
    register_device_backend()
    own, state = dist.get_rank(), {"w": torch.arange(16.0)}
    backends, messages = ("cuda:gpuccl", "cpu:gloo,cuda:gpuccl"), []
    for uuids in (["a", "b", "a"], ["a", None, "c"]):
        only, mixed = (dist.new_group(backend=each) for each in backends)
        with on_gpu(uuids[own]):
            messages.append(error_of(dcp_hf.export_weights, state, group=only))
            for group in (mixed, dist.new_group(backend="gloo")):
                sides = {"receive": nans(state)} if own else {"send": state}
                dcp_hf.Resharder(**sides, group=group).sync(**sides)
                assert_same(sides.get("receive", state), state)
    with on_gpu("abc"[own]):
        for backend in backends:
            assert Ranks(dist.new_group(backend=backend)).device == torch.device("cuda", 0)
    return messages


def test_ranks_that_share_a_gpu_sync_through_the_host_or_are_all_told_how():
    for shared, absent in worlds.run(3, sharing_gpus):
        assert "Ranks 0 and 2 of the group use the same device" in shared
        assert "Rank 1 of the group has no device" in absent
        assert all('dist.new_group(backend="gloo")' in each for each in (shared, absent))


def without_cpu_backend(checkpoint, folder, kind):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    register_device_backend()
    with in_job(folder, "job", dist.get_rank(), 2, "cuda:gpuccl"):
        writer = dcp_hf.HFWriter(folder / "out", source=checkpoint.path)
        with pytest.raises(AssertionError, match="cpu:gloo,cuda:nccl"):
            dcp.async_save(checkpoint.state, storage_writer=writer)

        options = {
            "process_group": dist.new_group(backend="gloo"),
            "async_checkpointer_type": kind,
            "storage_writer": writer,
        }
        if kind is AsyncCheckpointerType.PROCESS:
            planner = dcp_hf.HFSavePlanner(rename=lambda name: name)
            failed = dcp.async_save(checkpoint.state, planner=planner, **options)
            assert "top level of a module" in error_of(failed.result)
        dcp.async_save(checkpoint.state, **options).result()


@pytest.mark.parametrize("kind", AsyncCheckpointerType, ids=lambda kind: kind.value)
def test_a_job_with_no_cpu_backend_saves_in_the_background_on_a_gloo_group(saved, tmp_path, kind):
    checkpoint = saved("qwen2", **TWO)
    worlds.run(2, without_cpu_backend, checkpoint, tmp_path, kind)
    assert_stores(tmp_path / "out", stored(checkpoint.path))

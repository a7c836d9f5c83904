"""`dcp.async_save`, in a thread and in a process, while training goes on."""

import gc
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

import dcp_hf
from dcp_hf.engine import leases
from harness import worlds
from tests.support import models
from tests.support.dtensors import shard_model
from tests.support.loading import load, stored
from tests.support.megatron_cases import GROUPED
from tests.support.megatron_models import loaded, weights
from tests.support.saving import assert_stores, awkward_tensors, message_of


def buffers():
    return [id(buffer) for buffer in leases._buffers]


@pytest.fixture(autouse=True)
def no_buffers():
    dcp_hf.HFWriter("unused").close()


class Held(dcp.DefaultSavePlanner):
    """Lets the save go on only when told to."""

    def __init__(self):
        super().__init__()
        self.go = threading.Event()

    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        assert self.go.wait(60)
        super().set_up_planner(state_dict, storage_meta, is_coordinator)


def start(state, folder, planner=None, kind=AsyncCheckpointerType.THREAD, **options):
    writer = dcp_hf.HFWriter(folder, **options)
    return dcp.async_save(
        state, storage_writer=writer, planner=planner, async_checkpointer_type=kind
    )


def test_any_tensor_is_copied_exactly(tmp_path):
    report = start({"model": awkward_tensors()}, tmp_path).result().storage_data
    assert_stores(tmp_path, {name: t.resolve_conj() for name, t in awkward_tensors().items()})
    assert report.bytes_moved == sum(tensor.nbytes for tensor in awkward_tensors().values())


def test_a_buffer_is_used_again_but_never_while_its_save_is_under_way(tmp_path):
    weight, planners, futures = torch.zeros(1000), [Held(), Held()], []
    for step, planner in enumerate(planners):
        futures.append(start({"a": weight, "tied": weight}, tmp_path / str(step), planner))
        weight += 1
    both = buffers()
    assert len(both) == 2 and sum(map(len, leases._buffers[0].blocks)) < 1.1 * weight.nbytes
    for planner, future in zip(planners, futures, strict=True):
        planner.go.set()
        future.result()

    # The planners still refer to the copies.
    start({"a": weight, "tied": weight}, tmp_path / "2").result()
    assert buffers() == both[:1]
    for step in range(3):
        assert_stores(
            tmp_path / str(step), dict.fromkeys(["a", "tied"], torch.full([1000], float(step)))
        )
    dcp_hf.HFWriter("unused").close()
    assert buffers() == []


def test_one_writer_serves_saves_that_overlap(tmp_path):
    meeting = threading.Barrier(2)

    class InStep(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            meeting.wait(60)
            return super().create_local_plan()

        def finish_plan(self, plan):
            meeting.wait(60)
            return super().finish_plan(plan)

    writer, states = dcp_hf.HFWriter("unused"), {n: {"a": torch.rand(9)} for n in "xy"}
    futures = [
        dcp.async_save(state, storage_writer=writer, checkpoint_id=tmp_path / n, planner=InStep())
        for n, state in states.items()
    ]
    for future, (name, state) in zip(futures, states.items(), strict=True):
        future.result()
        assert_stores(tmp_path / name, state)


def test_a_save_in_a_thread_leaves_the_generator_and_the_default_dtype_alone(saved, tmp_path):
    source = saved("qwen3_moe")
    with mock.patch("torch.set_rng_state") as rewind, mock.patch("torch.set_default_dtype") as cast:
        start(source.state, tmp_path, source=source.path, config={"dtype": "bfloat16"}).result()
    assert not rewind.called and not cast.called
    assert_stores(tmp_path, stored(source.path))


def test_a_failed_save_raises_from_its_future_and_gives_its_buffer_back(tmp_path):
    for state, named in [
        ({"a": torch.ones(9), "step": 3}, "dcp_hf.Checkpointer"),
        ({"a": torch.ones(9, device="meta")}, "no memory"),
    ]:
        assert named in message_of(start(state, tmp_path).exception())
    gc.collect()
    start({"a": torch.ones(9)}, tmp_path).result()
    assert len(buffers()) == 1


def test_a_copy_whose_memory_has_been_used_again_is_not_saved(tmp_path):
    writer = dcp_hf.HFWriter(tmp_path, overwrite=True)
    staged = writer.stage({"a": torch.ones(9)})
    dcp.save(staged, storage_writer=writer)
    writer.stage({"a": torch.zeros(9)})
    with pytest.raises(dcp.CheckpointException, match="stage it anew"):
        dcp.save(staged, storage_writer=writer)
    assert_stores(tmp_path, {"a": torch.ones(9)})


def test_torchs_own_stager_serves_for_torchs_own_tensors(saved, tmp_path):
    source, stager = saved("qwen3_moe"), DefaultStager(StagingOptions(False, False, False, False))
    writer = dcp_hf.HFWriter(tmp_path, source=source.path)
    dcp.async_save(source.state, storage_writer=writer, async_stager=stager).result()
    assert_stores(tmp_path, stored(source.path))


def without_prefix(name):
    return name.removeprefix("policy.")


def save_while_training(checkpoint, folder, kind):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    chunks = loaded(checkpoint, {"tp": 2, "config": GROUPED if models.has_grouped() else {}})
    fsdp = shard_model(models.blank(checkpoint.config), {"fsdp": 2})
    load(fsdp.state_dict(), checkpoint.path)
    planner = dcp_hf.HFSavePlanner(model=chunks, rename=without_prefix)
    state, results, used = dcp_hf.megatron.state_dict(chunks), [], []
    for step, (values, planned) in enumerate(
        [
            (state, None),
            (chunks[0].sharded_state_dict(prefix="policy."), planner),
            (fsdp.state_dict(), None),
        ]
    ):
        future = start(values, folder / str(step), planned, kind, source=checkpoint.path)
        for tensor in [*weights(chunks).values(), *fsdp.state_dict().values()]:
            tensor *= 2
        results.append(future.result().storage_data)
        used += buffers()
    again = start(state, folder / "0", None, kind, source=checkpoint.path)
    assert "overwrite=True" in message_of(again.exception())
    return results, used


@pytest.mark.representative("thread")
@pytest.mark.parametrize("kind", AsyncCheckpointerType, ids=lambda kind: kind.value)
def test_training_may_change_the_weights_as_soon_as_the_call_returns(saved, tmp_path, kind):
    checkpoint = saved("qwen3_moe")
    expected = stored(checkpoint.path)
    for reports, used in worlds.run(2, save_while_training, checkpoint, tmp_path, kind):
        assert {r.bytes_moved for r in reports} == {sum(t.nbytes for t in expected.values())}
        assert len(used) == 3 and len(set(used)) == 1
    for step in range(3):
        assert_stores(tmp_path / str(step), {name: t * 2**step for name, t in expected.items()})

"""Saves of FSDP2, HSDP and TP models, of other DTensors, and of replicas."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import dcp_hf
from dcp_hf import HFSavePlanner
from harness import worlds
from tests.support import models
from tests.support.dtensors import AppState, shard_model
from tests.support.loading import load, stored
from tests.support.mounts import sequential_only
from tests.support.saving import assert_stores, files_of, refused, save

TIED = {"tie_word_embeddings": True}
WHOLE = torch.arange(8 * 12.0).view(8, 12)


def save_in_every_way(checkpoint, sizes, folder):
    model = shard_model(models.blank(checkpoint.config), sizes)
    load(model.state_dict(), checkpoint.path)
    save(model.state_dict(), folder / "no planner", source=checkpoint.path)
    save({"app": AppState(model)}, folder / "config", HFSavePlanner(), config=checkpoint.config)
    with sequential_only():
        save(model.state_dict(), folder / "staged", source=checkpoint.path, memory_budget="8KiB")
    writer = dcp_hf.HFWriter(folder / "async", source=checkpoint.path)
    future = dcp.async_save({"app": AppState(model)}, storage_writer=writer)
    for tensor in model.state_dict().values():
        tensor.zero_()
    future.result()


@pytest.mark.representative("FSDP2, tied")
@pytest.mark.parametrize(
    ("family", "settings", "sizes"),
    [
        ("llama", TIED, {"fsdp": 3}),
        ("mistral", {}, {"replicate": 2, "fsdp": 2}),
        ("qwen2", {}, {"tp": 2}),
        ("qwen3", TIED, {"fsdp": 3, "tp": 2}),
        ("qwen3_moe", {"moe_intermediate_size": 32}, {"fsdp": 3}),
        ("deepseek_v3", {}, {"fsdp": 5}),
    ],
    ids=["FSDP2, tied", "HSDP", "TP", "uneven FSDP2 over TP", "square experts", "empty shards"],
)
def test_load_then_save_gives_the_source_back(saved, tmp_path, family, settings, sizes):
    checkpoint = saved(family, **settings)
    worlds.run(torch.Size(sizes.values()).numel(), save_in_every_way, checkpoint, sizes, tmp_path)
    for way in ("no planner", "config", "staged", "async"):
        assert_stores(tmp_path / way, stored(checkpoint.path))


def save_other_kinds(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    spec = ChunkShardingSpec(1, ["rank:0/cpu", "rank:1/cpu"])
    legacy = sharded_tensor.empty(spec, 8, 12)
    legacy.local_shards()[0].tensor.copy_(WHOLE.chunk(2, 1)[rank])
    state = {
        "legacy": legacy,
        "one rank's mesh": DTensor.from_local(WHOLE, DeviceMesh("cpu", [1]), [Replicate()]),
        "short": distribute_tensor(WHOLE[:1], mesh, [Shard(0)]),
        f"only on rank {rank}": WHOLE + rank,
    }
    save(state, folder / "mixed")

    rows = WHOLE.unflatten(0, (2, 2, 2))[:, rank].flatten(0, 1)
    strided = {
        "a": DTensor.from_local(
            rows, mesh, [_StridedShard(0, split_factor=2)], shape=WHOLE.shape, stride=WHOLE.stride()
        )
    }
    assert "planner=HFSavePlanner()" in refused(strided, folder / "refused")
    save(strided, folder / "strided", HFSavePlanner())

    partial = {"a": DTensor.from_local(WHOLE, mesh, [Partial()])}
    assert "redistribute" in refused(partial, folder / "refused", HFSavePlanner())
    assert "more than one shape" in refused({"a": WHOLE[rank:]}, folder / "refused")
    assert "one path" in refused({"a": state["legacy"]}, folder / "refused" / str(rank))
    with mock.patch("dcp_hf.storage.commit.workspace.ARRIVAL_SECONDS", 0.2):
        assert "one path" in refused({"a": state["legacy"]}, "memory://not-shared")


@pytest.mark.representative
def test_every_kind_of_shard_is_saved_exactly_or_refused(tmp_path):
    worlds.run(2, save_other_kinds, tmp_path)

    expected = dict.fromkeys(["legacy", "one rank's mesh", "only on rank 0"], WHOLE)
    assert_stores(tmp_path / "mixed", expected | {"short": WHOLE[:1], "only on rank 1": WHOLE + 1})
    assert_stores(tmp_path / "strided", {"a": WHOLE})
    assert not any(files_of(tmp_path / "refused").values())


def save_replicas(checkpoint, folder):
    return save(checkpoint.state, folder, source=checkpoint.path).bytes_moved


def test_replicas_share_the_writing_evenly(saved, tmp_path):
    checkpoint = saved("qwen3_moe")
    written = worlds.run(4, save_replicas, checkpoint, tmp_path)

    assert_stores(tmp_path, stored(checkpoint.path))
    assert sum(written) == sum(tensor.nbytes for tensor in checkpoint.state.values())
    assert max(written) < 1.01 * min(written)

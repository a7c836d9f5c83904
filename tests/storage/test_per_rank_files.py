"""The files that torch's HuggingFaceStorageWriter leaves, one per rank, unconsolidated."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from dcp_hf import HFLoadPlanner
from harness import worlds
from tests.support.loading import assert_same, blanks, load, refusal

TENSORS = {
    "model.embed_tokens.weight": torch.arange(70.0).view(10, 7),
    "columns": torch.arange(45.0).view(5, 9) + 100,
    "replicated": torch.arange(4.0),
}


def write(path):
    mesh = init_device_mesh("cpu", (3,))
    placed = zip(TENSORS.items(), (Shard(0), Shard(1), Replicate()), strict=True)
    state = {name: distribute_tensor(tensor, mesh, [where]) for (name, tensor), where in placed}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(path), save_distributed=True))


def read_by_other_cuts(path):
    mesh = init_device_mesh("cpu", (2,))
    state = {name: distribute_tensor(t, mesh, [Shard(-1)]) for name, t in blanks(TENSORS).items()}
    load(state, path)
    return {name: tensor.full_tensor() for name, tensor in state.items()}


@pytest.fixture(scope="module")
def per_rank(tmp_path_factory):
    path = tmp_path_factory.mktemp("per_rank")
    worlds.run(3, write, path)
    assert len(list(path.glob("shard-*.safetensors"))) == 3
    return path


def test_with_all_files_present_they_load_at_any_sharding(per_rank):
    state = blanks(TENSORS)
    load(state, per_rank)
    assert_same(state, TENSORS)
    for state in worlds.run(2, read_by_other_cuts, per_rank):
        assert_same(state, TENSORS)


@pytest.mark.parametrize("rank", range(3))
@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "columns"])
def test_one_ranks_file_gone_is_an_error_and_never_padding(per_rank, tmp_path, rank, name):
    folder = shutil.copytree(per_rank, tmp_path / "copy")
    sorted(folder.glob("*.safetensors"))[rank].unlink()
    state = {name: torch.empty_like(TENSORS[name])}

    assert name in refusal(state, folder, HFLoadPlanner(allow_unused="*"))
    with pytest.raises(dcp.CheckpointException, match=name):
        load(state, folder)

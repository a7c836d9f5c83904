"""DTensors: FSDP2, HSDP, TP and their mixtures, against what torch itself does to whole tensors."""

import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests.support import models
from tests.support.dtensors import AppState, shard_model
from tests.support.loading import load, refusal
from tests.support.saving import refused


def local_bytes(model):
    tensors = {id(t): t for t in model.state_dict(keep_vars=True).values()}.values()
    return sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)


def load_and_run(checkpoint, sizes):
    model = shard_model(models.blank(checkpoint.config), sizes)
    report = load(model.state_dict(), checkpoint.path)
    assert report.bytes_needed == local_bytes(model)
    assert report.unused == []
    with torch.no_grad():
        return model(models.TOKENS).logits


@pytest.mark.representative("TP")
@pytest.mark.parametrize(
    ("family", "settings", "sizes"),
    [
        ("llama", {"tie_word_embeddings": True}, {"fsdp": 3}),
        ("mistral", {}, {"replicate": 2, "fsdp": 2}),
        ("qwen2", {}, {"tp": 2}),
        ("qwen3", {"tie_word_embeddings": True}, {"fsdp": 3, "tp": 2}),
        ("qwen2", {}, {"replicate": 2, "fsdp": 2, "tp": 2}),
        ("qwen3_moe", {}, {"fsdp": 3}),
        ("qwen3_moe", {"moe_intermediate_size": 32}, {"fsdp": 2}),
        ("deepseek_v3", {}, {"fsdp": 5}),
    ],
    ids=[
        "FSDP2, tied, shards that split a head",
        "HSDP",
        "TP",
        "uneven FSDP2 over TP",
        "HSDP over TP",
        "fused experts, one rank with none",
        "square experts",
        "uneven and empty shards",
    ],
)
def test_sharded_models_give_transformers_logits(saved, family, settings, sizes):
    checkpoint = saved(family, **settings)
    for logits in worlds.run(torch.Size(sizes.values()).numel(), load_and_run, checkpoint, sizes):
        assert (logits - checkpoint.logits).abs().max() < 1e-4


def load_from_meta(checkpoint, how):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(checkpoint.config)
    shard_model(model, {"fsdp": 2})
    if how == "to_empty":
        load({"app": AppState(model.to_empty(device="cpu"))}, checkpoint.path)
    else:
        state = model.state_dict()
        load(state, checkpoint.path)
        model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    with torch.no_grad():
        return model.eval()(models.TOKENS).logits


@pytest.mark.parametrize("how", ["to_empty", "assign"])
def test_a_model_built_on_the_meta_device_loads(saved, how):
    checkpoint = saved("qwen3_moe", tie_word_embeddings=True)
    for logits in worlds.run(2, load_from_meta, checkpoint, how):
        assert (logits - checkpoint.logits).abs().max() < 1e-4


def load_experts_by_any_placement(checkpoint):
    mesh = init_device_mesh("cpu", (2, 2))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    for placements in (
        [Shard(0), _StridedShard(1, split_factor=2)],
        [Shard(1), Shard(1)],
        [Shard(2), Shard(0)],
    ):
        expected = distribute_tensor(checkpoint.state[name], mesh, placements, src_data_rank=None)
        state = {name: DTensor.from_local(torch.empty_like(expected.to_local()), mesh, placements)}
        load(state, checkpoint.path, HFLoadPlanner(allow_unused="*"))
        assert torch.equal(state[name].to_local(), expected.to_local())
    return True


def test_fused_experts_load_under_any_placement(saved):
    assert all(worlds.run(4, load_experts_by_any_placement, saved("qwen3_moe")))


def load_uneven_fsdp_over_tp(path, weight):
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("fsdp", "tp"))
    layer = torch.nn.Linear(*weight.T.shape, bias=False)
    layer.weight.data.copy_(weight)
    fully_shard(parallelize_module(layer, mesh["tp"], ColwiseParallel()), mesh=mesh["fsdp"])
    expected = layer.weight.to_local().detach().clone()
    layer.weight.to_local().data.fill_(-1)
    load(layer.state_dict(), path)
    return torch.equal(layer.weight.to_local(), expected)


@pytest.mark.parametrize("rows", [2, 7, 10, 13])
def test_sizes_that_neither_mesh_divides_land_where_fsdp2_puts_them(tmp_path, rows):
    weight = torch.arange(rows * 4.0).view(rows, 4)
    save_file({"weight": weight}, tmp_path / "model.safetensors")
    assert all(worlds.run(6, load_uneven_fsdp_over_tp, tmp_path, weight))


placements = st.one_of(
    st.just(Replicate()),
    st.builds(Shard, st.integers(0, 1)),
    st.builds(_StridedShard, st.integers(0, 1), split_factor=st.integers(2, 3)),
)


@given(
    st.tuples(st.integers(1, 13), st.integers(1, 13)),
    st.lists(st.tuples(st.integers(1, 3), placements), min_size=1, max_size=3),
    st.booleans(),
    st.data(),
)
def test_any_placements_give_the_shard_that_torch_cuts(shape, cuts, ours, data):
    sizes, placed = zip(*cuts, strict=True)
    whole = torch.arange(shape[0] * shape[1]).view(shape)
    world = torch.Size(sizes).numel()
    rank = data.draw(st.integers(0, world - 1))
    dist.init_process_group("fake", rank=rank, world_size=world, store=FakeStore())
    try:
        mesh, expected = init_device_mesh("cpu", sizes), whole
        for size, at, placement in zip(sizes, mesh.get_coordinate(), placed, strict=True):
            if not placement.is_replicate():
                expected = placement._split_tensor(expected, size, with_padding=False)[0][at]
        local = torch.full(expected.shape, -1)
        state = {"w": DTensor.from_local(local, mesh, placed, shape=shape, stride=whole.stride())}
        with tempfile.TemporaryDirectory() as folder:
            save_file({"w": whole}, Path(folder) / "model.safetensors")
            try:
                load(state, folder, HFLoadPlanner() if ours else None, no_dist=True)
            except dcp.CheckpointException as failure:
                # Refusal is right only where FSDP2 would have cut an uneven size differently.
                strided = any(isinstance(placement, _StridedShard) for placement in placed[:-1])
                assume(not (strided and "do not tell" in str(failure)))
                raise
    finally:
        dist.destroy_process_group()
    assert torch.equal(local, expected)


def load_unusual_values(path, weight):
    rank, whole = dist.get_rank(), init_device_mesh("cpu", (2,))
    spec = ChunkShardingSpec(dim=1, placements=["rank:0/cpu", "rank:1/cpu"])
    old = sharded_tensor.zeros(spec, *weight.shape)
    load({"w": old}, path)
    assert torch.equal(old.local_tensor(), weight.chunk(2, 1)[rank])

    first_only = distribute_tensor(torch.zeros_like(weight), DeviceMesh("cpu", [0]), [Shard(0)])
    assert load({"w": first_only}, path).bytes_needed == (0 if rank else weight.nbytes)
    assert rank or torch.equal(first_only.to_local(), weight)

    partial = DTensor.from_local(torch.zeros_like(weight), whole, [Partial()])
    misshapen = DTensor.from_local(
        torch.zeros(1, 4), whole, [Shard(0)], shape=(6, 4), stride=(4, 1)
    )
    return [refusal({"w": value}, path, HFLoadPlanner()) for value in (partial, misshapen)]


def test_other_sharded_values_load_or_are_refused(tmp_path):
    weight = torch.arange(24.0).view(6, 4)
    save_file({"w": weight}, tmp_path / "model.safetensors")
    for partial, misshapen in worlds.run(2, load_unusual_values, tmp_path, weight):
        assert "no rank holds its values" in partial
        assert "do not tell which part" in misshapen


def test_a_plain_tensor_whose_attributes_say_which_boxes_it_holds(tmp_path):
    """DCP's `CheckpointableTensor`. The buffer's middle row belongs to no box."""
    whole = torch.randn(6, 4)
    save_file({"w": whole}, tmp_path / "model.safetensors")
    held = torch.zeros(4, 4)
    held.global_shape, held.global_offsets = (6, 4), ((4, 0), (1, 1))
    held.local_offsets, held.local_sizes = ((0, 0), (3, 0)), ((2, 4), (1, 3))

    load({"w": held}, tmp_path, HFLoadPlanner())

    expected = torch.cat([whole[4:], torch.zeros(2, 4)])
    expected[3, :3] = whole[1, 1:]
    assert torch.equal(held, expected)
    assert "do not make up" in refused({"w": held}, tmp_path / "out", HFSavePlanner())

"""Loads into Megatron models that already have one of megatron-core's own optimizers."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import dcp_hf
from harness import worlds
from tests.support.loading import load, stored
from tests.support.megatron_models import build
from tests.support.models import TOKENS, randomize
from tests.support.saving import assert_stores, save

OPTIMIZERS = {
    "mixed precision": {},
    "distributed": {"use_distributed_optimizer": True},
    "offloaded": {
        "use_distributed_optimizer": True,
        "use_precision_aware_optimizer": True,
        "optimizer_cpu_offload": True,
        "optimizer_offload_fraction": 1.0,
    },
}


def with_optimizer(checkpoint, kind):
    """A bf16 model with random weights of its own, and an optimizer whose steps change nothing."""
    from harness import cpu_training  # noqa: F401

    # isort: split
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    (module,) = build(checkpoint, {"dp": dist.get_world_size(), "config": {"bf16": True}})
    randomize(module.bfloat16(), seed=5)
    sharded = OPTIMIZERS[kind].get("use_distributed_optimizer", False)
    buckets = DistributedDataParallelConfig(
        use_distributed_optimizer=sharded, grad_reduce_in_fp32=True
    )
    model = DistributedDataParallel(module.config, buckets, module)
    with mock.patch("megatron.core.optimizer.optimizer_config.is_te_min_version"):
        settings = OptimizerConfig(lr=0.0, clip_grad=0.0, bf16=True, **OPTIMIZERS[kind])
    return model, get_megatron_optimizer(settings, [model], use_gloo_process_groups=False)


def step(model, optimizer):
    model.zero_grad_buffer()
    positions = torch.arange(TOKENS.shape[1]).expand_as(TOKENS)
    model(TOKENS, positions, None).float().square().mean().backward()
    model.finish_grad_sync()
    assert optimizer.step()[0]


def load_then_step(checkpoint, kind, folder):
    ways = {
        "wrapped": lambda model: load(dcp_hf.megatron.state_dict(model), checkpoint.path),
        "unwrapped": lambda model: load(dcp_hf.megatron.state_dict(model.module), checkpoint.path),
        "raw": lambda model: load(
            model.module.sharded_state_dict(), checkpoint.path, dcp_hf.HFLoadPlanner(model=model)
        ),
        "detached": lambda model: load(
            model.module.state_dict(),
            checkpoint.path,
            dcp_hf.HFLoadPlanner(layout=dcp_hf.rank_layout("mindspeed")),
        ),
        "sync": lambda model: sync(checkpoint, dcp_hf.megatron.state_dict(model)),
    }
    for name, fill in ways.items():
        model, optimizer = with_optimizer(checkpoint, kind)
        if name == "unwrapped":
            step(model, optimizer)
        if name == "wrapped":
            gc.freeze()
            _another_models = with_optimizer(checkpoint, kind)
        fill(model)
        if name == "raw":
            optimizer.reload_model_params()
        step(model, optimizer)
        save(dcp_hf.megatron.state_dict(model), folder / name, source=checkpoint.path)
    return list(ways)


def sync(checkpoint, state):
    sides = {"send": checkpoint.state, "receive": state}
    dcp_hf.Resharder(**sides, source=checkpoint.path).sync(**sides)


# With three ranks, the embedding and several other weights are split between two of them.
@pytest.mark.representative("mixed precision-1")
@pytest.mark.parametrize(("kind", "world"), [("mixed precision", 1), ("distributed", 3)])
def test_a_step_after_a_load_keeps_the_loaded_weights(kind, world, saved, tmp_path):
    checkpoint = saved("llama", num_hidden_layers=2)
    expected = {name: tensor.bfloat16() for name, tensor in stored(checkpoint.path).items()}
    for way in worlds.run(world, load_then_step, checkpoint, kind, tmp_path)[0]:
        assert_stores(tmp_path / way, expected)


def offloaded_masters(checkpoint):
    """That optimizer cannot step without a GPU."""
    model, optimizer = with_optimizer(checkpoint, "offloaded")
    load(dcp_hf.megatron.state_dict(model), checkpoint.path)
    copies = optimizer.optimizer.param_to_fp32_param
    return [each.float() for each in copies], [each.detach() for each in copies.values()]


def test_the_masters_of_an_offloading_optimizer_follow(saved):
    checkpoint = saved("llama", num_hidden_layers=2)
    ((shards, masters),) = worlds.run(1, offloaded_masters, checkpoint)
    norm = checkpoint.state["model.norm.weight"].bfloat16().float()
    assert any(torch.equal(master, norm) for master in masters)
    torch.testing.assert_close(masters, shards, rtol=0, atol=0)


def masters_after_loading_twice(checkpoint, kind):
    model, _ = with_optimizer(checkpoint, kind)
    load(dcp_hf.megatron.state_dict(model), checkpoint.path)
    masters = [each.main_param for each in model.parameters() if each.main_param is not None]
    # As the optimizer's own checkpoint has them: with bits that bf16 lacks.
    precise = [master.data.mul_(1 + 2**-12).clone() for master in masters]
    load(dcp_hf.megatron.state_dict(model), checkpoint.path)
    return precise, [master.detach() for master in masters]


@pytest.mark.parametrize("kind", ["mixed precision", "distributed"])
def test_masters_that_round_to_the_loaded_weights_keep_their_precision(kind, saved):
    checkpoint = saved("llama", num_hidden_layers=2)
    ((precise, kept),) = worlds.run(1, masters_after_loading_twice, checkpoint, kind)
    assert not torch.equal(precise[0], precise[0].bfloat16().float())
    torch.testing.assert_close(kept, precise, rtol=0, atol=0)

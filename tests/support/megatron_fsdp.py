"""This module wraps tiny models in Megatron-FSDP, or in Megatron's wrapper of FSDP2."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from tests.support import megatron_training, training
from tests.support.models import pinned_megatron

FULL = "optim_grads_params"
STRATEGIES = ["no_shard", "optim", "optim_grads", FULL]
# In the place of a strategy, these choose `TorchFullyShardedDataParallel`, full sharding over two
# groups of replicas, and the second version of Megatron-FSDP.
FSDP2, HYBRID, VERSION_2 = "fsdp2", "hybrid", "version 2"
_FIELDS = {
    HYBRID: {"num_distributed_optimizer_instances": 2, "outer_dp_sharding_strategy": "optim"},
    VERSION_2: {"megatron_fsdp_version": 2},
}


def with_newest(*values):
    """Returns a case for `scripts/newest` alone: it needs a later release, or is slow for CI."""
    return pytest.param(
        *values, marks=pytest.mark.skipif(pinned_megatron(), reason="scripts/newest runs it")
    )


def build(hf, job, strategy=FULL, frozen=()):
    """Returns a run's state for `megatron_training.train`. Every weight starts as NaN."""
    from harness import cpu_fsdp  # noqa: F401

    # isort: split
    from megatron.core import distributed, parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection

    instances = _FIELDS.get(strategy, {}).get("num_distributed_optimizer_instances", 1)
    start = partial(
        parallel_state.initialize_model_parallel, num_distributed_optimizer_instances=instances
    )
    with mock.patch.object(parallel_state, "initialize_model_parallel", start):
        (chunk,) = megatron_training._chunks(hf, job, 0)
    for name, parameter in chunk.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    if strategy == FSDP2:
        settings = distributed.DistributedDataParallelConfig(**job.ddp)
        model = distributed.TorchFullyShardedDataParallel(chunk.config, settings, chunk)
        # It has nothing to do, and in 0.16 lacks an argument that the schedules pass.
        model.finish_grad_sync = lambda **_: None
    else:
        job = replace(job, distributed=strategy != VERSION_2)
        sharding = FULL if strategy in _FIELDS else strategy
        fields = {"use_megatron_fsdp": True, "data_parallel_sharding_strategy": sharding}
        fields |= _FIELDS.get(strategy, {})
        fields |= {"use_distributed_optimizer": job.distributed}
        fields |= {
            "overlap_grad_reduce": True,
            "overlap_param_gather": True,
            "gradient_reduce_div_fusion": False,
        }
        model = distributed.FullyShardedDataParallel(
            chunk.config,
            distributed.DistributedDataParallelConfig(**fields | job.ddp),
            chunk,
            device=torch.device("cpu"),
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        )
        chunk.config.no_sync_func = model.no_sync
    return {"model": [model], "optimizer": megatron_training._optimizer([model], job)}


def around_transformers(source, strategy=FULL, tp=1, **options):
    """Returns a run's state for `training.train`, made by the package's own `fully_shard`."""
    from harness import cpu_fsdp

    model = training.build(source)
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    # megatron-core 0.16 cannot shard a weight whose columns are cut.
    for layer in model.model.layers if tp > 1 else ():
        parallelize_module(
            layer.mlp.up_proj, mesh["tp"], ColwiseParallel(output_layouts=Replicate())
        )
    model = cpu_fsdp.megatron_fsdp.fully_shard_model(
        model,
        device_mesh=mesh,
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[type(model.model.layers[0])],
        zero_dp_strategy=strategy,
        device=torch.device("cpu"),
        **options,
    )
    model.ddp_config.gradient_reduce_div_fusion = False
    state = training.state_for(model)
    cpu_fsdp.megatron_fsdp.fully_shard_optimizer(state["optimizer"])
    return state

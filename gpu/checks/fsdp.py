"""This module checks loads, saves and syncs of a transformers model under FSDP2."""

from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import dcp_hf
from gpu.checks.job import TOKENS, Job, assert_same_bits, check_logits, load, pretrained
from tests.support.loading import stored


def _sharded(job: Job, folder: Path, dtype: torch.dtype = torch.float32) -> torch.nn.Module:
    """Returns the checkpoint's model, with NaN for every weight."""
    # `init_device_mesh` would add NCCL to a gloo group, also for ranks that share a GPU.
    mesh = DeviceMesh.from_group(dist.group.WORLD, job.device.type)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(job.device)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    # A load must wait for this work, which is still queued when it is called.
    job.delay()
    for weight in _shards(model):
        weight.fill_(torch.nan)
    return model.eval()


def _shards(model: torch.nn.Module) -> list[torch.Tensor]:
    return [weight.detach().to_local() for weight in model.parameters()]


def _assert_holds(model: torch.nn.Module, folder: Path, dtype: torch.dtype) -> None:
    whole, rank, world = (
        pretrained(folder, dtype).state_dict(),
        dist.get_rank(),
        dist.get_world_size(),
    )
    assert_same_bits(
        {name: tensor.to_local() for name, tensor in model.state_dict().items()},
        {name: tensor.chunk(world)[rank] for name, tensor in whole.items()},
    )


def load_and_save(job: Job, kind: str, stored_dtype: str = "float32") -> str:
    """The model is in fp32, so a checkpoint in another dtype is cast in both directions."""
    source = job.checkpoint(kind, getattr(torch, stored_dtype))
    load((model := _sharded(job, source)).state_dict(), source)
    _assert_holds(model, source, torch.float32)
    saved = job.save(model.state_dict(), source, dtype=stored_dtype)
    assert_same_bits(stored(saved), stored(source))
    with torch.no_grad():
        return check_logits(model(TOKENS.to(job.device)).logits, source, torch.float32)


def load_fp8(job: Job) -> None:
    quantized, values = job.quantized("moe")
    load((model := _sharded(job, values, torch.bfloat16)).state_dict(), quantized)
    _assert_holds(model, values, torch.bfloat16)


def async_save(job: Job, kind: str) -> None:
    model = _sharded(job, source := job.checkpoint("moe"))
    job.check_async_saves(model.state_dict(), _shards(model), source, kind)


def export_weights(job: Job) -> None:
    source = job.checkpoint("moe")
    load(state := _sharded(job, source).state_dict(), source)
    buckets = dcp_hf.export_weights(state, source=source)
    assert_same_bits({n: t.clone() for bucket in buckets for n, t in bucket}, stored(source))


def reshard(job: Job) -> None:
    source = job.checkpoint("moe")
    load(state := _sharded(job, source).state_dict(), source)
    expected = pretrained(source).state_dict()
    whole = {name: torch.full_like(t, torch.nan, device=job.device) for name, t in expected.items()}
    dcp_hf.Resharder(send=state, receive=whole, source=source).sync(send=state, receive=whole)
    assert_same_bits(whole, expected)

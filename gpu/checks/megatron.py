"""This module checks megatron-core models whose ranks are tensor-parallel.

`layers` is "local" or "transformer_engine". `recipe` is megatron-core's `fp8_recipe`, and with one
the parameters are in FP8.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

import dcp_hf
from gpu.checks.job import TOKENS, Job, assert_same_bits, check_logits, distance, load
from gpu.results import NotRun
from tests.support.loading import stored

FP8 = torch.float8_e4m3fn
# megatron-core 0.16 leaves it undefined without Transformer Engine, and its router reads it.
vars(moe_utils).setdefault("te_general_gemm", None)


def _build(job: Job, source: Path, layers: str, recipe: str | None = None) -> torch.nn.Module:
    """Returns the checkpoint's model, with other weights than the checkpoint's."""
    if recipe and torch.cuda.get_device_capability() < (
        (9, 0) if recipe == "blockwise" else (8, 9)
    ):
        raise NotRun("this GPU cannot multiply in that FP8 recipe")
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    local = layers == "local"
    settings = {"transformer_impl": layers, "moe_router_load_balancing_type": "none"}
    if local:
        settings |= {"use_cpu_initialization": True}
    elif "moe" in (source / "config.json").read_text():
        settings |= {"moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
    if recipe:
        settings |= {"bf16": True, "fp8": "e4m3", "fp8_recipe": recipe, "fp8_param": True}
    config, arguments = dcp_hf.megatron.config(source, tp=dist.get_world_size(), **settings)
    spec = get_gpt_decoder_block_spec(config, not local, normalization="RMSNorm")
    model = GPTModel(config, spec, parallel_output=False, **arguments).to(job.device)
    # Neither check may pass on megatron-core's fallbacks.
    modules = {type(module).__module__ for module in model.modules()}
    assert local or any("transformer_engine" in name for name in modules)
    assert not recipe or any(hasattr(weight, "_fp8_dtype") for weight in model.parameters())
    return (Float16Module(config, model) if config.bf16 else model).eval()


def _inputs(job: Job) -> tuple[torch.Tensor, torch.Tensor, None]:
    positions = torch.arange(TOKENS.shape[1]).expand_as(TOKENS)
    return TOKENS.to(job.device), positions.to(job.device), None


@torch.no_grad()
def _logits(job: Job, model: torch.nn.Module) -> torch.Tensor:
    return model.eval()(*_inputs(job))


def load_and_save(job: Job, layers: str, kind: str) -> str:
    dtype = torch.float32 if layers == "local" else torch.bfloat16
    model = _build(job, source := job.checkpoint(kind, dtype), layers)
    load(state := dcp_hf.megatron.state_dict(model), source)
    assert_same_bits(stored(job.save(state, source)), stored(source))
    return check_logits(_logits(job, model), source, dtype)


def load_saved(job: Job, kind: str, how: str) -> str:
    """Loads a folder with checksums, where the ranks read "alone" or "sharing" their reads."""
    model = _build(job, source := job.checkpoint(kind), "local")
    load(dcp_hf.megatron.state_dict(model), source)
    saved = job.save(dcp_hf.megatron.state_dict(model), source)
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    load(dcp_hf.megatron.state_dict(model), saved, share=how == "sharing", memory_budget="4MiB")
    return check_logits(_logits(job, model), source, torch.float32)


def async_save(job: Job, layers: str, kind: str) -> None:
    model = _build(job, source := job.checkpoint(kind, torch.bfloat16), layers)
    weights = [weight.data for weight in model.parameters()]
    job.check_async_saves(dcp_hf.megatron.state_dict(model), weights, source, "THREAD")


def load_fp8(job: Job, kind: str, recipe: str) -> str:
    """The blockwise recipe keeps the checkpoint's data and scales, and the others requantize."""
    quantized, values = job.quantized(kind)
    model = _build(job, quantized, "transformer_engine", recipe)
    report = load(state := dcp_hf.megatron.state_dict(model), quantized)
    assert bool(report.inexact) == (recipe != "blockwise"), f"inexact: {report.inexact}"
    if recipe == "blockwise":
        assert_same_bits(stored(job.save(state, quantized)), stored(quantized))
    return check_logits(_logits(job, model), values, FP8)


def train(job: Job, layers: str, kind: str, recipe: str | None = None, when: str = "after") -> str:
    """Loads `when` the optimizer is made, "before" or "after", and takes small steps.

    A step overwrites the parameters with the master weights, so the load must have reached those.
    """
    source = values = job.checkpoint(kind, torch.bfloat16)
    if recipe:
        source, values = job.quantized(kind)
    module = _build(job, source, layers, recipe).train()
    if when == "before":
        load(dcp_hf.megatron.state_dict(module), source)
    sharding = {"use_distributed_optimizer": True}
    buckets = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, fp8_param_gather=bool(recipe), **sharding
    )
    model = DistributedDataParallel(module.config, buckets, module)
    settings = OptimizerConfig(
        lr=1e-4, bf16=True, params_dtype=torch.bfloat16, fp8_recipe=recipe, **sharding
    )
    optimizer = get_megatron_optimizer(settings, [model])
    if when == "after":
        load(dcp_hf.megatron.state_dict(model), source)
    for _ in range(2):
        model.zero_grad_buffer()
        model(*_inputs(job), labels=TOKENS.to(job.device)).mean().backward()
        model.finish_grad_sync()
        # Each tensor-parallel rank has the gradient of its own heads in a norm that all share.
        for name, weight in module.named_parameters():
            if name.endswith(("q_layernorm.weight", "k_layernorm.weight")):
                dist.all_reduce(weight.main_grad)
        optimizer.step()

    saved = job.save(dcp_hf.megatron.state_dict(model), source, dtype="bfloat16")
    after = stored(saved)
    moved = max(distance(after[name], tensor) for name, tensor in stored(values).items())
    assert 0 < moved < 0.08, f"the weights moved by {moved:.1e}"
    note = check_logits(_logits(job, model), saved, FP8 if recipe else torch.bfloat16)
    return f"the weights moved by {moved:.1e}, and {note}"

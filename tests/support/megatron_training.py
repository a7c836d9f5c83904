"""This module trains tiny megatron-core models with Megatron's DDP, optimizers and schedules."""

import contextlib
import importlib
import warnings
from dataclasses import dataclass, field
from unittest import mock

import torch
import torch.distributed as dist

import dcp_hf
from tests.support.models import VOCAB
from tests.support.training import ADAM

SEQUENCES, LENGTH = 4, 8
OVERLAPPED = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 3000}


@dataclass(frozen=True)
class Job:
    """A `Job` says how a model is sharded and trained. The other ranks are data-parallel."""

    parallel: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    distributed: bool = False
    vocab: int = 128
    # Further fields of TransformerConfig, DistributedDataParallelConfig and OptimizerConfig.
    config: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)
    # Whether torch's AdamW is inside, as it is where neither Apex nor Transformer Engine is.
    torch_adam: bool = False
    # Whether whole parameters are dealt to the ranks, with torch's Muon for the layers' matrices.
    layer_wise: bool = False
    # "peft" or "bridge".
    lora: str = ""
    # Whether the weights, and so the vocabulary's padding, start at random values.
    from_scratch: bool = False
    scheduled: bool = True
    # The module of `harness` that builds the model.
    builder: str = "cpu_megatron"


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCAB, (SEQUENCES, LENGTH + 1), generator=generator)


def build(hf, job, seed=0):
    """Returns a run's state. Only its random parts depend on the seed."""
    from harness import cpu_training  # noqa: F401

    # isort: split
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    chunks = _chunks(hf, job, seed)
    config = chunks[0].config
    buckets = DistributedDataParallelConfig(
        use_distributed_optimizer=job.distributed, grad_reduce_in_fp32=True, **job.ddp
    )
    model = [DistributedDataParallel(config, buckets, chunk) for chunk in chunks]
    if buckets.overlap_grad_reduce:
        syncs = [chunk.no_sync for chunk in model]
        config.no_sync_func = syncs if len(model) > 1 else syncs[0]
    state = {"model": model, "optimizer": _optimizer(model, job)}
    config.grad_scale_func = state["optimizer"].scale_loss
    if job.scheduled:
        rates = {"init_lr": 2e-3, "max_lr": 1e-2, "min_lr": 1e-3, "lr_decay_style": "cosine"}
        decay = {"start_wd": 0.1, "end_wd": 0.5, "wd_incr_steps": 9, "wd_incr_style": "linear"}
        state["scheduler"] = OptimizerParamScheduler(
            state["optimizer"], lr_warmup_steps=1, lr_decay_steps=9, **rates, **decay
        )
    return state


def _chunks(hf, job, seed):
    from megatron.core import parallel_state
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.transformer.module import Float16Module

    from harness import cpu_lora, cpu_megatron

    fields = _precision(job) | {"pipeline_dtype": job.dtype} | job.config
    fields |= {"finalize_model_grads_func": finalize_model_grads, "batch_p2p_sync": False}
    parallel = cpu_megatron.Parallel(**job.parallel, config=fields)
    chunks = importlib.import_module(f"harness.{job.builder}").build(hf, parallel, vocab=job.vocab)
    for chunk in chunks:
        chunk.parallel_output = True
        if hasattr(chunk, "output_layer"):
            chunk.output_layer.gather_output = False
    if job.from_scratch:
        for (_, name), weight in cpu_megatron.weights(chunks).items():
            part = parallel_state.get_tensor_model_parallel_rank() * (weight.dim() > 1)
            weight.normal_(
                "norm" in name, 0.2, generator=torch.Generator().manual_seed(seed + part)
            )
    if job.lora:
        settings = {"target_modules": ["linear_qkv", "linear_fc1", "linear_fc2"], "r": 4}
        if job.lora == "bridge":
            chunks = cpu_lora.wrap_with_bridge(chunks, lora_alpha=6, **settings)
        else:
            chunks = cpu_lora.wrap_with_peft(chunks, tuned=settings | {"lora_alpha": 6})
        factors = cpu_lora.adapter_weights(chunks).values()
        for parameter in (each for chunk in chunks for each in chunk.parameters()):
            parameter.requires_grad_(any(parameter is factor for factor in factors))
        for factor in factors:
            factor.detach().fill_(0.1 * seed)
        cpu_lora.randomize(chunks)
    if job.dtype != torch.float32:
        chunks = [Float16Module(chunk.config, chunk) for chunk in chunks]
    _seed(seed)
    return [chunk.train() for chunk in chunks]


def _precision(job):
    half = {"bf16": job.dtype == torch.bfloat16, "fp16": job.dtype == torch.float16}
    return half | {"params_dtype": job.dtype}


def _optimizer(model, job):
    from megatron.core import optimizer

    from harness.cpu_offloading import offloading_on_cpu

    settings = {"lr": ADAM["lr"], "min_lr": 1e-3, "adam_eps": ADAM["eps"], "clip_grad": 0.0}
    settings |= {"adam_beta1": ADAM["betas"][0], "adam_beta2": ADAM["betas"][1]}
    settings |= {"weight_decay": ADAM["weight_decay"], "use_distributed_optimizer": job.distributed}
    settings |= _precision(job) | job.optimizer
    if job.layer_wise:
        return _layer_wise(model, optimizer.OptimizerConfig(**settings))
    offloading = (
        offloading_on_cpu if "optimizer_cpu_offload" in settings else contextlib.nullcontext
    )
    with mock.patch.object(optimizer, "USING_PYTORCH_OPTIMIZER", job.torch_adam), offloading():
        config = optimizer.OptimizerConfig(**settings)
        built = optimizer.get_megatron_optimizer(config, model, use_gloo_process_groups=False)
    # Only a scheduler would apply the multipliers.
    for group in built.param_groups:
        group["weight_decay"] *= group["wd_mult"]
    return built


def _layer_wise(model, config):
    from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
    from megatron.core.process_groups_config import ProcessGroupCollection

    named = [each for chunk in model for each in chunk.named_parameters()]
    matrices = [each for name, each in named if ".linear_" in name]
    others = [each for name, each in named if ".linear_" not in name]
    inner = [torch.optim.Muon(matrices), torch.optim.AdamW(others, **ADAM)]
    groups = ProcessGroupCollection.use_mpu_process_groups()
    optimizer = LayerWiseDistributedOptimizer(inner, config, groups)
    # gloo cannot gather tensors of different sizes.
    optimizer.allgather_params = optimizer.broadcast_params
    return optimizer


def _seed(seed):
    """Seeds torch and Megatron's tracker, which is made to swap the CPU's generator."""
    from megatron.core.tensor_parallel import random

    @contextlib.contextmanager
    def fork(tracker, name="model-parallel-rng"):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(tracker.states_.get(name, torch.get_rng_state()))
            yield
            tracker.states_[name] = torch.get_rng_state()

    random.CudaRNGStatesTracker.fork = fork
    own = torch.Generator().manual_seed(100 * seed + dist.get_rank() + 1)
    random.get_cuda_rng_tracker().set_states({"model-parallel-rng": own.get_state()})
    torch.manual_seed(seed)


def _forward(batches, model):
    tokens = next(batches)
    losses = model(tokens[:, :-1], torch.arange(LENGTH)[None], None, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.detach().double().mean()})


def train(state, start, stop, checkpoints=None, saves=()):
    """Takes the steps after `start` up to `stop`, and returns their losses on every rank."""
    from megatron.core import parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    model, replicas = state["model"], parallel_state.get_data_parallel_group()
    losses = []
    for step in range(start + 1, stop + 1):
        batches = batch(step).split(1)[replicas.rank() :: replicas.size()]
        for chunk in model:
            chunk.zero_grad_buffer()
        state["optimizer"].zero_grad()
        outputs = get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=[iter(batches) for _ in model],
            model=model,
            num_microbatches=len(batches),
            seq_length=LENGTH,
            micro_batch_size=1,
        )
        state["optimizer"].step()
        if "scheduler" in state:
            state["scheduler"].step(1)
        total = sum((output["loss"] for output in outputs), torch.zeros((), dtype=torch.float64))
        dist.all_reduce(total)
        losses.append(total.item() / (SEQUENCES * model[0].config.tensor_model_parallel_size))
        if step in saves:
            checkpoints.save(step, state)
    return losses


def run(folder, source, state, stop, saves=(), **options):
    """Resumes the run or starts it, and returns the losses up to `stop` and the load's report."""
    with dcp_hf.Checkpointer(folder, source=source, **options) as checkpoints:
        with warnings.catch_warnings(action="ignore"):
            start = checkpoints.load(state)
        return train(state, start, stop, checkpoints, saves), checkpoints.report

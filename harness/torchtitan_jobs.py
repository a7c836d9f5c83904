"""This module runs torchtitan's own `Trainer` on a rank, with `HFCheckpointManager`."""

import json
import os
import signal
import time
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from harness import torchtitan_models as models

# isort: split
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, distribute_tensor
from torchtitan import trainer as titan
from torchtitan.components import data, optim
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.moe import MoE
from torchtitan.models.deepseek_v3.mtp import MTPLoss
from torchtitan.observability.metrics import MetricsProcessor

from dcp_hf.integrations.torchtitan import HFCheckpointManager

TOKENS = torch.randint(models.VOCAB, (models.LENGTH,), generator=torch.Generator().manual_seed(0))
# A large epsilon keeps Adam from magnifying the rounding of gradients that are nearly zero.
ADAM = {"lr": 1e-2, "betas": (0.8, 0.9), "eps": 1e-4, "weight_decay": 0.1}
WARMUP = 8

# The trainer sleeps for two seconds when it has finished.
titan.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda seconds: None)


@dataclass
class Job:
    """A `Job` is one launch of torchtitan.

    Attributes:
        assets: A folder with a tokenizer, and with the texts in `data.jsonl`.
        checkpointer: The fields of the manager's config.
        same_batch: Whether every step of every rank trains on `TOKENS`, in place of its own batch.
        kill_after: The step after whose save every rank kills itself.
    """

    model: str
    assets: Path
    output: Path
    checkpointer: dict = field(default_factory=dict)
    steps: int = 6
    tp: int = 1
    ep: int = 1
    pp: int = 1
    changes: dict = field(default_factory=dict)
    adam: dict = field(default_factory=dict)
    ema: bool = False
    freeze_bias: bool = False
    same_batch: bool = False
    kill_after: int | None = None

    def config(self):
        parallelism = ParallelismConfig(
            tensor_parallel_degree=self.tp,
            expert_parallel_degree=self.ep,
            pipeline_parallel_degree=self.pp,
            num_pp_microbatches=self.pp,
        )
        files = {"data_files": str(self.assets / "data.jsonl"), "cache_dir": str(self.output / "c")}
        source = data.HuggingFaceStreamingSource.Config(
            path="json", split="train", load_dataset_kwargs=files
        )
        texts = data.SingleDatasetConfig(source=source, processor=TextProcessor.Config())
        mtp_layers = self.changes.get("mtp_layers", 0)
        model = models.build(self.model, parallelism, **self.changes)
        for _, experts, _, _ in model.traverse(MoE.Config):
            experts.freeze_expert_bias = self.freeze_bias
            # Such a loss depends on the layout, and transformers does not add it.
            experts.router.aux_loss = None if self.same_batch else experts.router.aux_loss
        return titan.Trainer.Config(
            model=model,
            parallelism=parallelism,
            hf_assets_path=str(self.assets),
            dump_folder=str(self.output),
            loss=(MTPLoss if mtp_layers else CrossEntropyLoss).Config(
                global_vocab_size=models.VOCAB
            ),
            optim=optim.Optim.Config(
                optimizer=optim.OptimizersContainer.Config(
                    optimizers=[optim.AdamW.Config(pattern=".*", **ADAM | self.adam)]
                ),
                lr_scheduler=optim.LRSchedulersContainer.Config(
                    warmup_steps=WARMUP, total_steps=20
                ),
                ema=optim.EMA.Config(decays=[0.5]) if self.ema else None,
                max_norm=1e6,
            ),
            training=TrainingConfig(
                num_tokens_per_microbatch_per_dp_rank=models.LENGTH,
                max_context_length=models.LENGTH,
                steps=self.steps,
                mixed_precision_param="float32",
                disable_cuda_graphs=True,
            ),
            dataloader=data.GrainDataLoader.Config(
                dataset=data.ConcatThenSplitPackingConfig(dataset=texts),
                streaming_shuffle_buffer_size=4,
                num_mtp_layers=mtp_layers,
            ),
            metrics=MetricsProcessor.Config(log_freq=1),
            debug=DebugConfig(seed=0, enable_structured_logging=False),
            activation_remat=None,
            checkpointer=HFCheckpointManager.Config(**{"interval": 2} | self.checkpointer),
        )


def losses(job):
    """Returns the losses that the job's launches have logged, by step. A later launch's count."""
    lines = (job.output / "losses.jsonl").read_text().splitlines()
    return dict(map(json.loads, lines))


def train(job):
    """Runs the job. Returns the moving average of the weights, if there is one."""
    with closing(job.config().build()) as trainer:
        engine, save = trainer.engine, trainer.engine.save_checkpoint

        def log(step, loss, *arguments, **options):
            if dist.get_rank() == 0:
                with (job.output / "losses.jsonl").open("a") as file:
                    print(json.dumps([step, loss]), file=file)

        def save_and_die(**options):
            save(**options)
            if engine.num_completed_steps == job.kill_after:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

        job.output.mkdir(exist_ok=True)
        trainer.metrics_processor.log, engine.save_checkpoint = log, save_and_die
        if job.same_batch:
            batches = trainer.microbatch_generator
            trainer.microbatch_generator = lambda loader: map(_with_tokens, batches(loader))
        trainer.train()
        average = engine.optim.ema.state_dict() if job.ema else {}
        return {k: _whole(v) for k, v in average.items() if isinstance(v, torch.Tensor)}


def _with_tokens(batch):
    count = torch.tensor(models.LENGTH)
    return type(batch)(
        input=TOKENS.clone(),
        labels=TOKENS.roll(-1),
        positions=torch.arange(models.LENGTH),
        padding_mask=torch.zeros(models.LENGTH, dtype=torch.bool),
        loss_token_counts=count.expand_as(batch.loss_token_counts),
        routing_token_counts=count.expand_as(batch.routing_token_counts),
    )


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _logits(engine):
    """Returns the model's logits for `TOKENS`."""
    (model,), context = engine.model_parts, engine.parallelism_context
    inputs = {
        "input": TOKENS.clone(),
        "labels": TOKENS.clone(),
        "positions": torch.arange(models.LENGTH),
    }
    with torch.no_grad(), context.activate_spmd():
        tokens, _, options, _ = model.eval().preprocess_inputs(
            inputs, parallelism_context=context, parallelism=engine.config.parallelism
        )
        logits = model(tokens, **options)
    logits = logits[0] if isinstance(logits, tuple | list) else logits
    if context.tp > 1:
        parts = [torch.empty_like(logits) for _ in range(context.tp)]
        dist.all_gather(parts, logits.contiguous(), group=context.get_mesh("tp").get_group())
        logits = torch.cat(parts, -1)
    return logits


def logits_after_load(job):
    """Loads as a launch would, and returns the model's logits."""
    with closing(job.config().build()) as trainer:
        trainer.engine.load_checkpoint()
        return _logits(trainer.engine)


def picture_after_load(job, pixels, grid):
    """Loads as a launch would, and returns what the vision tower makes of one picture."""
    with closing(job.config().build()) as trainer:
        trainer.engine.load_checkpoint()
        _logits(trainer.engine)
        with torch.no_grad(), trainer.engine.parallelism_context.activate_spmd():
            return trainer.engine.model_parts[0].vision_encoder(pixels, grid_thw=grid)


def randomize(model):
    """Makes every weight random, and the same at any layout."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        value = 1 + 0.3 * noise if "norm" in name else 0.2 * noise
        if isinstance(tensor, DTensor):
            value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
        tensor.copy_(value)


def logits_before_save(job):
    """Makes every weight of a new model random, saves step 0, and returns the model's logits."""
    with closing(job.config().build()) as trainer:
        randomize(trainer.engine.model_parts[0])
        trainer.engine.save_checkpoint(last_step=True)
        return _logits(trainer.engine)


def load_and_save(job):
    """Loads as a launch would, and saves step 0."""
    with closing(job.config().build()) as trainer:
        trainer.engine.load_checkpoint()
        trainer.engine.save_checkpoint(last_step=True)


def adapted_after_load(job):
    """Loads as a launch would, and returns what torchtitan's own adapter makes of the model."""
    with closing(job.config().build()) as trainer:
        trainer.engine.load_checkpoint()
        state = {k: _whole(v) for k, v in trainer.engine.model_parts[0].state_dict().items()}
        return trainer.engine.state_dict_adapter.to_hf(state)


def moment_dtypes_after_load(job):
    with closing(job.config().build()) as trainer:
        trainer.engine.load_checkpoint()
        states = (s for each in trainer.engine.optim.optimizers for s in each.state.values())
        return {state[name].dtype for state in states for name in ("exp_avg", "exp_avg_sq")}

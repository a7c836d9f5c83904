"""The checkpoint manager in Megatron-Bridge's own `pretrain`, on CPU ranks.

Arguments choose checks.
"""

import signal
import sys
from pathlib import Path

from harness import cpu_pretrain, cpu_trainers, pretrain_jobs  # noqa: F401

# isort: split
import torch
from megatron.bridge import AutoBridge
from megatron.bridge.models.conversion.param_mapping import AutoMapping
from megatron.bridge.peft import utils as peft_utils
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import config, initialize, setup, train
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.finetune import finetune
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.state import GlobalState

from conformance.megatron_trainers import WITHOUT_KERNELS
from dcp_hf.integrations.megatron_bridge import MANAGER
from harness.pretrain_jobs import assert_close, loss_in_transformers, steps_in
from tests.support import models

SMALL = {"vocab_size": 104, "num_hidden_layers": 2}
TP, PP = {"tensor_model_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
NATIVE = {"custom_manager_class": None, "save_rng": False, "load_rng": False}


class Announcer(Callback):
    def on_checkpoint_save(self, context):
        print("on_checkpoint_save", *steps_in(Path(context.state.cfg.checkpoint.save)), flush=True)


def launch(checkpoint, model, exit_interval, entry, peft):
    setup.initialize_megatron = cpu_pretrain.without_gpus(
        setup.initialize_megatron, allow_no_cuda=True
    )
    setup.set_jit_fusion_options = initialize.compile_helpers = cpu_pretrain.nothing
    train.get_tensor_shapes_adjust_fn_for_distillation = cpu_pretrain.nothing
    # This worker needs nvidia-resiliency-ext, and only Bridge's own saves use it.
    GlobalState.initialize_async_checkpoint_worker = cpu_pretrain.nothing
    # Bridge loads an adapter's base itself, and knows Transformer Engine's layers by their names.
    for name, kind in {"_Column": "column", "_Row": "row", "_Norm": "replicated"}.items():
        AutoMapping.register_module_type(name, kind)
    peft_utils.HAVE_TE = False
    provider = AutoBridge.from_hf_pretrained("model").to_megatron_provider(load_weights=False)
    fields = {"seq_length": 16, "bf16": False, "params_dtype": torch.float32}
    fields |= {"pipeline_dtype": torch.float32, "cross_entropy_loss_fusion": False}
    for name, value in (WITHOUT_KERNELS | fields | model).items():
        setattr(provider, name, value)
    dataset = config.GPTDatasetConfig(
        seq_length=16,
        data_path="data",
        split="1,0,0",
        random_seed=1,
        num_workers=0,
        persistent_workers=False,
        dataloader_type="single",
        **dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False),
    )
    whole = config.ConfigContainer(
        model=provider,
        peft=peft and LoRA(**peft),
        dataset=dataset,
        train=config.TrainingConfig(
            micro_batch_size=2, global_batch_size=4, train_iters=6, exit_interval=exit_interval
        ),
        validation=config.ValidationConfig(eval_iters=0, eval_interval=100),
        optimizer=config.OptimizerConfig(lr=0.01, min_lr=0.0, use_distributed_optimizer=True),
        ddp=config.DistributedDataParallelConfig(use_distributed_optimizer=True),
        scheduler=config.SchedulerConfig(start_weight_decay=0.01, end_weight_decay=0.01),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=100),
        dist=config.DistributedInitConfig(distributed_backend="gloo"),
        logger=config.LoggerConfig(log_interval=100),
        checkpoint=config.CheckpointConfig(
            **{"custom_manager_class": MANAGER, "save_interval": 2} | checkpoint
        ),
    )
    entry(whole, forward_step, callbacks=[Announcer()])


def job(
    checkpoint, model=None, ranks=1, *, exit_interval=None, entry=pretrain, peft=None, **options
):
    arguments = checkpoint, model or {}, exit_interval, entry, peft
    return pretrain_jobs.run(ranks, "megatron.bridge.training.train", launch, *arguments, **options)


def killed_and_resumed(root):
    models.save(root / "model", "qwen3_moe", **SMALL)
    model = {"expert_model_parallel_size": 2, "hidden_dropout": 0.1}
    run = {"pretrained_checkpoint": "model", "load": "run", "save": "run", "most_recent_k": 2}
    unbroken = job({"load": "model"}, model, 2)
    killed = job(run, model, 2, stop=(signal.SIGKILL, 3))
    resumed = job(run, model, 2)
    assert killed.losses == unbroken.losses[:3]
    assert resumed.losses == unbroken.losses[2:]
    assert steps_in(root / "run") == [4, 6]
    assert "on_checkpoint_save 4 6" in resumed.output


def resumed_at_other_layouts(root):
    models.save(root / "model", "llama", **SMALL)
    unbroken = job({"load": "model"})
    assert_close(unbroken.losses[0], loss_in_transformers("model", unbroken.batches[0]))
    run = {"load": "model", "save": f"file://{root}/run", "async_save": True}
    first = job(run, TP, 2, exit_interval=3, entry=finetune)
    assert_close(first.losses + job(run, PP, 2, entry=finetune).losses, unbroken.losses)
    assert_close(unbroken.losses[4], loss_in_transformers("run/step-4", unbroken.batches[4]))


def from_scratch_and_from_bridges_own_format(root):
    models.save(root / "model", "llama", **SMALL)
    native = job({"save": "native", **NATIVE})
    for name, start in {
        "scratch": {},
        "moved": {"load": "native", "ckpt_step": 2, "load_rng": False, "hf_source_path": "model"},
    }.items():
        assert job({"save": name, **start}).losses[-4:] == native.losses[2:]
        assert_close(native.losses[4], loss_in_transformers(f"{name}/step-4", native.batches[4]))


def an_adapter(root):
    models.save(root / "model", "llama", **SMALL)
    run = {"pretrained_checkpoint": "model", "save": "run"}
    options = {
        "entry": finetune,
        "peft": {"dim": 4, "target_modules": ["linear_proj", "linear_fc2"]},
    }
    unbroken = job({"pretrained_checkpoint": "model"}, **options)
    assert_close(unbroken.losses[0], loss_in_transformers("model", unbroken.batches[0]))
    first = job(run, exit_interval=3, **options)
    assert_close(first.losses + job(run, TP, 2, **options).losses, unbroken.losses)
    assert (root / "run/step-4/adapter_config.json").exists()
    assert_close(unbroken.losses[4], loss_in_transformers("run/step-4", unbroken.batches[4]))


def refusals(root):
    models.save(root / "model", "llama", **SMALL)
    for checkpoint, model, entry, named in [
        ({"load": f"{root}/mistyped", "save": "run"}, {}, pretrain, "does not exist"),
        ({"load": "run", "save": "run"}, {}, finetune, "no checkpoint to fine-tune"),
        ({"load": "model"}, {"rotary_base": 500}, pretrain, "rotary_base is 500"),
    ]:
        refused = job(checkpoint, model, entry=entry, may_fail=True)
        assert not refused.losses, "it has trained"
        assert named in refused.failure, refused.failure


CHECKS = [
    *(killed_and_resumed, resumed_at_other_layouts),
    *(from_scratch_and_from_bridges_own_format, an_adapter, refusals),
]

if __name__ == "__main__":
    sys.exit(pretrain_jobs.main(CHECKS, "megatron.bridge.training.finetune"))

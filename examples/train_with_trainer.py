"""Trains with transformers' Trainer, and resumes on any number of ranks. GPUs use FSDP2.

torchrun --nproc-per-node 2 examples/train_with_trainer.py HuggingFaceTB/SmolLM2-135M-Instruct run
"""

import os

import runs
import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments

from dcp_hf.integrations.transformers import Trainer


def train(arguments=None):
    options = runs.parser(__doc__).parse_args(arguments)
    config = AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    ranks, on_gpus = int(os.environ.get("WORLD_SIZE", "1")), torch.cuda.is_available()
    args = TrainingArguments(
        options.run,
        max_steps=options.steps,
        save_steps=options.save_every,
        save_total_limit=2,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        per_device_train_batch_size=runs.BATCH // ranks,
        logging_steps=1,
        use_cpu=not on_gpus,
        fsdp=True if on_gpus and ranks > 1 else None,
    )
    data = [{"input_ids": tokens, "labels": tokens} for tokens in runs.sequences()]
    trainer = Trainer(model, args, train_dataset=data, source=options.model)
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()


if __name__ == "__main__":
    train()

"""Trains with Lightning under FSDP2, and resumes on any number of ranks.

python examples/train_with_lightning.py HuggingFaceTB/SmolLM2-135M-Instruct run --devices 2
"""

import math

import lightning
import runs
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM

from dcp_hf.integrations.lightning import ModelParallelStrategy


class LanguageModel(lightning.LightningModule):
    def __init__(self, name, lr):
        super().__init__()
        self.save_hyperparameters()
        config = AutoConfig.from_pretrained(name)
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def configure_model(self):
        if not isinstance(self.model, FSDPModule):
            for module in [*self.model.model.layers, self.model]:
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        loss = self.model(tokens, labels=tokens, use_cache=False).loss
        self.print(f"step {self.global_step + 1} loss {self.all_gather(loss).mean():.6f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


def train(arguments=None):
    parser = runs.parser(__doc__)
    parser.add_argument("--devices", type=int, default=2)
    options = parser.parse_args(arguments)
    # The run saves and stops only after an epoch, since a resume starts a DataLoader again.
    data = runs.sequences(options.save_every)
    trainer = lightning.Trainer(
        strategy=ModelParallelStrategy(options.devices, 1, source=options.model),
        devices=options.devices,
        max_epochs=math.ceil(options.steps / options.save_every),
        callbacks=[ModelCheckpoint(options.run, save_last=True)],
        logger=False,
        enable_progress_bar=False,
    )
    loader = DataLoader(data, runs.BATCH // options.devices)
    trainer.fit(LanguageModel(options.model, options.lr), loader, ckpt_path="last")


if __name__ == "__main__":
    train()

"""`dcp_hf.convert` on what the stock Lightning, Fabric and transformers' Trainer save on two ranks.

`lightning_and_trl.py` runs these too.
"""

import os

import lightning
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import dcp_hf
from harness import worlds
from tests.support import hf_trainers, models
from tests.support.saving import pretrained
from tests.support.zoo import logits_of

TOKENS = models.TOKENS


def sharded(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["data_parallel"])
    return model


def on_two_ranks():
    os.environ["LOCAL_RANK"] = str(dist.get_rank())
    return {"accelerator": "cpu", "devices": 2, "plugins": [LightningEnvironment()]}


class Module(lightning.LightningModule):
    def __init__(self, source):
        super().__init__()
        self.net = pretrained(source)

    def configure_model(self):
        sharded(self.net, self.device_mesh)

    def training_step(self, tokens):
        return self.net(tokens, labels=tokens, use_cache=False).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def with_lightning(source, run):
    trainer = lightning.Trainer(
        strategy=ModelParallelStrategy(2, 1),
        max_steps=2,
        logger=False,
        enable_progress_bar=False,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(run, filename="end")],
        **on_two_ranks(),
    )
    trainer.fit(module := Module(source), iter([TOKENS, TOKENS]))
    return run / "end.ckpt", logits_of(module.net.eval())


def with_fabric(source, run):
    fabric = lightning.Fabric(strategy=FabricStrategy(sharded, 2, 1), **on_two_ranks())
    fabric.launch()
    model = fabric.setup(pretrained(source))
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.01))
    fabric.backward(model(TOKENS, labels=TOKENS, use_cache=False).loss)
    optimizer.step()
    fabric.save(run, {"model": model, "adam": optimizer, "step": 1})
    return run, logits_of(model.eval())


def with_transformers(source, run):
    hf_trainers.set_up_accelerate()
    arguments = transformers.TrainingArguments(
        run,
        max_steps=2,
        save_steps=2,
        learning_rate=0.01,
        use_cpu=True,
        disable_tqdm=True,
        ddp_backend="gloo",
        fsdp=True,
        fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
    )
    trainer = transformers.Trainer(pretrained(source), arguments, train_dataset=hf_trainers.DATA)
    trainer.train()
    return run / "checkpoint-2", logits_of(trainer.model.eval())


@pytest.mark.parametrize("train", [with_lightning, with_fabric, with_transformers])
@pytest.mark.parametrize("family", ["qwen3_moe", "llama"])
def test_a_stock_checkpoint_converts_to_the_same_logits(tmp_path, train, family):
    saved = models.save(tmp_path / "source", family, tie_word_embeddings=family == "llama")
    (checkpoint, logits), _ = worlds.run(2, train, saved.path, tmp_path / "run")
    assert list(checkpoint.rglob("__1_0.distcp"))
    assert not list(checkpoint.rglob("*.safetensors"))

    dcp_hf.convert(checkpoint, tmp_path / "out", source=saved.path)

    assert (logits - saved.logits).abs().max() > 0.1
    torch.testing.assert_close(logits_of(pretrained(tmp_path / "out")), logits)

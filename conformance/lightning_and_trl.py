"""Trains, kills and resumes runs in Lightning and TRL, whose packages the tests lack.

It also has the slower checks of transformers' Trainer and accelerate. Arguments go to pytest.
"""

import argparse
import contextlib
import importlib
import io
import os
import re
import shutil
import sys
import warnings
from pathlib import Path

import datasets
import lightning
import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

import dcp_hf
from dcp_hf.integrations import lightning as strategies
from dcp_hf.integrations.transformers import TrainerMixin
from harness import worlds
from tests.integrations import test_accelerate as with_accelerate
from tests.integrations import test_transformers as with_trainer
from tests.support import hf_trainers, models
from tests.support.hf_trainers import BATCH, SEQUENCES, loss_of, meta_model, names_in
from tests.support.training import ADAM

LORA = {"target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.1}


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("source")
    models.save(path, "llama", num_hidden_layers=2, tie_word_embeddings=True)
    words = tokenizers.models.WordLevel({"a": 0, "b": 1, "<end>": 2}, "a")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="<end>", pad_token="a"
    ).save_pretrained(path)
    return path


# Lightning


class Batches:
    """A loader that keeps its position, and gives a rank its share of each batch."""

    def __init__(self, taken=0):
        self.taken = taken

    def __len__(self):
        return len(SEQUENCES) // BATCH

    def __iter__(self):
        self.taken %= len(self)
        # torch's own loaders draw a seed here.
        torch.rand(())
        return self

    def __next__(self):
        if self.taken == len(self):
            raise StopIteration
        self.taken += 1
        rank = dist.get_rank() if dist.is_initialized() else 0
        return SEQUENCES.split(BATCH)[self.taken - 1].chunk(hf_trainers.world_size())[rank]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


class Module(lightning.LightningModule):
    """A language model, with a trained head, a frozen layer and a counter beside it."""

    def __init__(self, source, settings):
        super().__init__()
        self.save_hyperparameters()
        self.language = meta_model(source, attention_dropout=settings.dropout)
        if settings.lora:
            self.language = peft.get_peft_model(self.language, peft.LoraConfig(**LORA))
        self.head = torch.nn.Linear(6, 3)
        self.frozen = torch.nn.Linear(models.VOCAB, 6).requires_grad_(False)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.losses = []

    def configure_model(self):
        if self.device_mesh and not isinstance(self.head.weight, DTensor):
            layers = [each for each in self.modules() if "DecoderLayer" in type(each).__name__]
            for module in (*layers, self.language, self.head):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, tokens):
        output = self.language(tokens, labels=tokens, use_cache=False)
        loss = output.loss + self.head(self.frozen(output.logits)).square().mean()
        self.seen += 1
        both = self.all_gather(torch.stack([loss, output.loss]).detach()).view(-1, 2).mean(0)
        self.losses.append([*both.tolist(), self.seen.item()])
        self.log("rank", float(-self.global_step % 5))
        return loss

    def validation_step(self, tokens):
        self.log("loss", self.language(tokens, labels=tokens, use_cache=False).loss)

    def configure_optimizers(self):
        trained = [each for each in self.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(trained, foreach=False, **ADAM)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def lightning_trainer(run, source, parallel, callbacks=(), steps=8, allow_reset=(), **saving):
    ranks = hf_trainers.world_size()
    if ranks > 1:
        os.environ["LOCAL_RANK"] = str(dist.get_rank())
    if parallel == "fsdp":
        strategy = strategies.ModelParallelStrategy(
            ranks, 1, source=source, allow_reset=allow_reset
        )
    else:
        kind = strategies.DDPStrategy if parallel else strategies.SingleDeviceStrategy
        strategy = kind(source=source, allow_reset=allow_reset)
    saving = {"every_n_train_steps": 3, "save_last": True, "filename": "{step}"} | saving
    return lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=strategy,
        max_steps=steps,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(run, **saving), *callbacks],
        plugins=[LightningEnvironment()] if ranks > 1 else [],
        use_distributed_sampler=False,
    )


def fit(
    run, source, parallel="", kill=(), dropout=0.0, lora=False, saving=None, path="last", taken=0
):
    # A resumed run starts from other random values, which its checkpoint must replace.
    torch.manual_seed(any(run.glob("*.ckpt/config.json")) or any(run.glob("*/adapter_config.json")))
    module = Module(source, argparse.Namespace(dropout=dropout, lora=lora, kind=torch.nn.ReLU))
    trainer = lightning_trainer(run, source, parallel, **saving or {})
    with hf_trainers.killed_at(*kill):
        trainer.fit(module, Batches(taken), ckpt_path=path)
    return module.losses


@pytest.mark.parametrize(
    ("parallel", "lora"), [("fsdp", False), ("fsdp", True), ("ddp", False), ("", False)]
)
def test_lightning_resumes_a_killed_run_bit_for_bit(source, tmp_path, parallel, lora):
    ranks, run = 2 if parallel else 1, tmp_path / "run"
    unbroken = worlds.run(ranks, fit, tmp_path / "unbroken", source, parallel, (), 0.3, lora)[0]
    with pytest.raises(RuntimeError, match="-9"):
        kill = ("last.ckpt", "training_state-2", "exp_avg_sq")
        worlds.run(ranks, fit, run, source, parallel, kill, 0.3, lora)

    assert worlds.run(ranks, fit, run, source, parallel, (), 0.3, lora)[0] == unbroken[3:]


@pytest.mark.parametrize(("ranks", "parallel"), [(1, ""), (2, "ddp"), (4, "fsdp")])
def test_lightning_resumes_at_another_layout(source, tmp_path, ranks, parallel):
    saving = {"save_top_k": -1}
    unbroken, _ = worlds.run(2, fit, tmp_path, source, "fsdp", (), 0.0, False, saving)
    assert unbroken[0][1] == pytest.approx(loss_of(source, SEQUENCES[:4]), abs=1e-5)
    step = tmp_path / "step=3.ckpt"
    assert unbroken[3][1] == pytest.approx(loss_of(step, SEQUENCES[12:]), abs=1e-5)

    if ranks == 1:
        with pytest.raises(dcp_hf.Error, match="would repeat or skip data"):
            fit(tmp_path / "other", source, path=step)
    # On as many ranks, the loader's state is restored in any case.
    reset, taken = {"allow_reset": ["loader"]}, 0 if ranks == 2 else 3
    options = (tmp_path / "other", source, parallel, (), 0.0, False, reset, step, taken)
    resumed = worlds.run(ranks, fit, *options)[0]
    torch.testing.assert_close(resumed, unbroken[3:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("last", [True, "link"])
def test_lightning_resumes_after_a_kill_at_any_moment(source, tmp_path, last):
    run, copies = tmp_path / "run", tmp_path / "copies"
    saving = {"save_last": last, "steps": 5, "every_n_train_steps": 2}
    with hf_trainers.copying_each_moment(run, copies):
        unbroken = fit(run, source, saving=saving)
    assert names_in(run) == ["last.ckpt", "step=4.ckpt"]

    starts = []
    for copy in sorted(copies.iterdir()):
        shutil.rmtree(run)
        copy.rename(run)
        # Until the first `last.ckpt` is there, Lightning starts afresh.
        if starts or os.path.lexists(run / "last.ckpt"):
            resumed = fit(run, source, saving=saving | {"every_n_train_steps": 4})
            starts.append(5 - len(resumed))
            assert resumed == unbroken[starts[-1] :], copy
    print(len(starts), "moments")
    assert starts == sorted(starts)
    assert set(starts) == {2, 4}


def test_lightning_starts_again_after_a_kill_in_its_only_save(source, tmp_path):
    saving = {"save_top_k": 0}
    with pytest.raises(RuntimeError, match="-9"):
        worlds.run(1, fit, tmp_path, source, "", ("exp_avg_sq",), 0.0, False, saving)

    (tmp_path / "step=1.ckpt" / "training_state").mkdir(parents=True)
    with pytest.raises(dcp_hf.Error, match=r"step=1\.ckpt is damaged"):
        fit(tmp_path, source, saving=saving)
    shutil.rmtree(tmp_path / "step=1.ckpt")

    with pytest.warns(UserWarning, match="last.ckpt is unfinished. The run starts"):
        resumed = fit(tmp_path, source, saving=saving)
    assert resumed == fit(tmp_path / "unbroken", source, saving=saving)
    assert names_in(tmp_path) == ["last.ckpt", "unbroken"]


def test_lightning_keeps_the_best_and_needs_no_source_to_resume(source, tmp_path):
    settings = argparse.Namespace(dropout=0.0, lora=False, kind=torch.nn.ReLU)
    run, moved = tmp_path / "run", shutil.copytree(source, tmp_path / "source")
    saving = {"monitor": "rank", "save_top_k": 2, "every_n_train_steps": 1}
    loader = DataLoader(SEQUENCES, BATCH)
    lightning_trainer(run, moved, "", steps=4, **saving).fit(Module(source, settings), loader)
    shutil.rmtree(moved)
    module, trainer = Module(source, settings), lightning_trainer(run, None, "", **saving)
    trainer.fit(module, loader, ckpt_path="last")

    # The ranks of steps 1 to 8 are 0, 4, 3, 2, 1, 0, 4 and 3.
    assert names_in(run) == ["last.ckpt", "step=1.ckpt", "step=6.ckpt"]
    assert transformers.AutoTokenizer.from_pretrained(run / "last.ckpt").eos_token == "<end>"
    for path, folder in ((None, "last.ckpt"), ("best", "step=1.ckpt")):
        (result,) = trainer.validate(module, DataLoader(SEQUENCES, 16), path, verbose=False)
        assert result["loss"] == pytest.approx(loss_of(run / folder, SEQUENCES), abs=1e-5)
    checkpoint = strategies.read_checkpoint(run / "last.ckpt")
    assert checkpoint["global_step"] == 8
    assert checkpoint["hyper_parameters"] == {
        "source": source,
        "settings": {"dropout": 0.0, "lora": False, "kind": repr(torch.nn.ReLU)},
    }


def test_lightning_refuses_what_it_cannot_keep(source, tmp_path):
    def fit_with(source_=source, path=None, change=lambda module: None, **options):
        module = Module(source, argparse.Namespace(dropout=0.0, lora=False))
        change(module)
        trainer = lightning_trainer(tmp_path, source_, "", steps=3, **options)
        trainer.fit(module, Batches(), ckpt_path=path)
        return trainer

    with pytest.raises(dcp_hf.Error, match="has no weights"):
        fit_with(None)
    with pytest.raises(dcp_hf.Error, match="model_name"):
        fit_with(change=lambda module: module.add_module("teacher", meta_model(source)))
    with pytest.raises(dcp_hf.Error, match="A hook has replaced these"):
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        fit_with(
            change=lambda module: module.add_module("language", model),
            callbacks=[WeightAveraging()],
        )
    with pytest.raises(dcp_hf.Error, match="It is not there"):
        fit_with(path=tmp_path / "absent.ckpt")
    fit_with(save_last=False).save_checkpoint(tmp_path / "whole.ckpt")
    with pytest.raises(dcp_hf.Error, match=r"does not hold these(.|\n)*new\.weight"):
        new = torch.nn.Linear(1, 1).requires_grad_(False)
        fit_with(path=tmp_path / "whole.ckpt", change=lambda module: module.add_module("new", new))
    trainer = fit_with(save_weights_only=True)
    with pytest.raises(dcp_hf.Error, match="saved with weights only"):
        fit_with(path="last")
    with pytest.raises(dcp_hf.Error, match="is the run's source"):
        trainer.save_checkpoint(source)
    torch.save({}, tmp_path / "own.ckpt")
    with pytest.raises(dcp_hf.Error, match="a file that Lightning itself wrote"):
        fit_with(path=tmp_path / "own.ckpt")
    with pytest.raises(dcp_hf.Error):
        trainer.save_checkpoint(tmp_path / "own.ckpt")
    assert torch.load(tmp_path / "own.ckpt") == {}


# TRL, and the slower checks of Trainer and accelerate


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    pass


def fine_tune(run, source, lora, kill=()):
    hf_trainers.set_up_accelerate()
    args = trl.SFTConfig(
        str(run),
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        use_cpu=True,
        ddp_backend="gloo",
        fsdp=True,
        bf16=False,
        disable_tqdm=True,
        report_to="none",
        loss_type="nll",
    )
    trainer = SFTTrainer(
        meta_model(source),
        args,
        train_dataset=datasets.Dataset.from_dict({"input_ids": SEQUENCES.tolist()}),
        peft_config=peft.LoraConfig(**LORA, task_type="CAUSAL_LM") if lora else None,
        source=source,
    )
    with hf_trainers.killed_at(*kill):
        return with_trainer.losses(trainer)


@pytest.mark.parametrize("lora", [False, True])
def test_trl_resumes_a_killed_run_bit_for_bit(source, tmp_path, lora):
    unbroken, _ = worlds.run(2, fine_tune, tmp_path / "unbroken", source, lora)
    with pytest.raises(RuntimeError, match="-9"):
        worlds.run(2, fine_tune, tmp_path / "run", source, lora, ("checkpoint-6", "exp_avg"))

    assert worlds.run(2, fine_tune, tmp_path / "run", source, lora)[0] == unbroken[3:]
    assert unbroken[0] == pytest.approx(loss_of(source, SEQUENCES[:4]), abs=1e-5)


def train_lora(run, source, parallel, resume):
    model = peft.get_peft_model(meta_model(source), peft.LoraConfig(**LORA))
    trainer = with_trainer.make(run, source, parallel, model, max_steps=3)
    losses = with_trainer.losses(trainer, resume)
    trainer.save_model(run / "final")
    return losses, trainer.evaluate()["eval_loss"]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_trainer_resumes_lora_and_peft_opens_its_checkpoints(source, tmp_path, parallel):
    (unbroken, final), _ = worlds.run(2, train_lora, tmp_path, source, parallel, True)
    resumed, _ = worlds.run(2, train_lora, tmp_path, source, parallel, tmp_path / "checkpoint-2")

    assert resumed == (unbroken[2:], final)
    assert abs(final - loss_of(source, SEQUENCES[:4])) > 1e-3
    for name in ("checkpoint-3", "final"):
        base = transformers.AutoModelForCausalLM.from_pretrained(source)
        model, tokens = peft.PeftModel.from_pretrained(base, tmp_path / name), SEQUENCES[:4]
        assert model(tokens, labels=tokens).loss.item() == pytest.approx(final, abs=1e-5)


@pytest.mark.parametrize("tests", [with_trainer, with_accelerate])
def test_ddp_resumes_a_killed_run_bit_for_bit(source, tmp_path, tests):
    tests.test_a_killed_run_resumes_bit_for_bit(source, tmp_path, "ddp")


def test_trainer_resumes_after_a_kill_at_any_moment(source, tmp_path):
    def train(run):
        model = meta_model(source, attention_dropout=0.3)
        trainer = with_trainer.make(run, source, "", model, max_steps=4, save_total_limit=1)
        return with_trainer.losses(trainer)

    with hf_trainers.copying_each_moment(tmp_path / "run", tmp_path / "copies"):
        unbroken = train(tmp_path / "run")

    starts = []
    for copy in sorted((tmp_path / "copies").iterdir()):
        resumed = train(copy)
        starts.append(4 - len(resumed))
        assert resumed == unbroken[starts[-1] :], copy
        assert loss_of(copy / "checkpoint-4", SEQUENCES) == loss_of(
            tmp_path / "run" / "checkpoint-4", SEQUENCES
        )
    print(len(starts), "moments")
    assert starts == sorted(starts)
    assert set(starts) == {0, 2, 4}


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_accelerate_resumes_a_stateful_loader(tmp_path, kind):
    def batches(seed, start=None):
        options = {"use_stateful_dataloader": True}
        return with_accelerate.batches(tmp_path, kind, seed, start, **options)

    unbroken = batches(0)
    for start in (4, 7):
        assert batches(1, start) == unbroken[start:]


def test_persistent_workers_do_not_change_a_resumed_epochs_order(tmp_path, monkeypatch):
    def make():
        workers = {"num_workers": 1, "persistent_workers": True}
        return DataLoader(range(11), 3, True, generator=torch.Generator(), **workers)

    monkeypatch.setitem(with_accelerate.LOADERS, "persistent", (make, {}))
    unbroken = with_accelerate.batches(tmp_path, "persistent", seed=0)

    assert with_accelerate.batches(tmp_path, "persistent", seed=1, start=7) == unbroken[7:]


def run_example(name, *arguments):
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    hf_trainers.set_up_accelerate()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        importlib.import_module(f"train_with_{name}").train(list(map(str, arguments)))
    return re.findall(r"(?:step \d+ loss |'loss': ')([\d.]+)", printed.getvalue())


@pytest.mark.parametrize("name", ["trainer", "accelerate", "lightning"])
def test_the_examples_go_on_where_they_have_stopped(source, tmp_path, name):
    def train(run, steps):
        options = (source, tmp_path / run, "--steps", steps, "--save-every", 3, "--lr", 1e-2)
        return worlds.run(2, run_example, name, *options)[0]

    unbroken = train("unbroken", 6)
    assert len(unbroken) == 6
    assert train("run", 3) + train("run", 6) == unbroken


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    worlds.preload(["conformance.lightning_and_trl", "transformers.models.llama.modeling_llama"])
    options = ["--noconftest", "-p", "no:cacheprovider", "--disable-warnings", *sys.argv[1:]]
    sys.exit(pytest.main([__file__, __file__.replace("_and_trl.py", "_dcp.py"), *options]))

"""transformers' Trainer starts from a source, is killed, and resumes on other ranks."""

import json
import shutil

import peft
import pytest
import tokenizers
import torch
import transformers
from torch.distributed.tensor import DTensor

import dcp_hf
from dcp_hf.integrations.transformers import Trainer, TrainerMixin
from harness import worlds
from tests.support import hf_trainers
from tests.support.hf_trainers import BATCH, DATA, SEQUENCES, loss_of, meta_model, names_in
from tests.support.loading import stored

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:There is no complete")]


@pytest.fixture
def source(saved):
    return saved("llama", num_hidden_layers=1, tie_word_embeddings=True).path


@pytest.fixture(autouse=True)
def _accelerate():
    yield
    hf_trainers.set_up_accelerate()


def arguments(run, parallel="", **settings):
    hf_trainers.set_up_accelerate()
    ranks = hf_trainers.world_size()
    defaults = {
        "max_steps": 6,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": BATCH // ranks,
        "adam_epsilon": 1e-4,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
        "ddp_backend": "gloo" if ranks > 1 else None,
        "fsdp": parallel == "fsdp" or None,
    }
    return transformers.TrainingArguments(str(run), **defaults | settings)


def make(run, source, parallel="", model=None, options=None, **settings):
    model = model or meta_model(source)
    options = {"source": source, "train_dataset": DATA, "eval_dataset": DATA[:4]} | (options or {})
    return Trainer(model, arguments(run, parallel, **settings), **options)


def stock(run, source, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    return transformers.Trainer(model, arguments(run, **settings), train_dataset=DATA)


def losses(trainer, resume=True):
    """Trains, and returns the losses of the steps that this call has taken."""
    trainer.train(resume_from_checkpoint=resume)
    history = [each["loss"] for each in trainer.state.log_history if "loss" in each]
    return history[trainer._initial_global_step :]


def train(run, source, parallel, kill=(), dropout=0.0):
    model = meta_model(source, attention_dropout=dropout)
    trainer = make(run, source, parallel, model, save_total_limit=1, save_steps=3)
    with hf_trainers.killed_at(*kill):
        taken = losses(trainer)
    assert all(isinstance(each, DTensor) == (parallel == "fsdp") for each in model.parameters())
    trainer.save_model()
    return taken


def test_a_killed_run_resumes_bit_for_bit(source, tmp_path, parallel="fsdp"):
    run = tmp_path / "run"
    unbroken, _ = worlds.run(2, train, tmp_path / "unbroken", source, parallel, (), 0.3)
    with pytest.raises(RuntimeError, match="-9"):
        worlds.run(2, train, run, source, parallel, ("checkpoint-6", "manifest"), 0.3)
    assert (run / "checkpoint-6" / "trainer_state.json").exists()

    assert worlds.run(2, train, run, source, parallel, (), 0.3)[0] == unbroken[3:]
    assert [each.name for each in run.glob("checkpoint-*")] == ["checkpoint-6"]
    final = loss_of(tmp_path / "unbroken", SEQUENCES)
    assert loss_of(run, SEQUENCES) == loss_of(run / "checkpoint-6", SEQUENCES) == final


def train_to_the_best(run, source):
    trainer = make(
        *(run, source, "fsdp"),
        eval_strategy="steps",
        eval_steps=2,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
        save_total_limit=2,
    )
    return trainer.evaluate()["eval_loss"], losses(trainer), trainer.evaluate()["eval_loss"]


@pytest.mark.filterwarnings("ignore:The run goes on")
def test_fsdp2_trains_as_transformers_does_and_resumes_in_one_process(source, tmp_path):
    reference = stock(tmp_path / "stock", source)
    expected, run = losses(reference, False), tmp_path / "run"
    (before, taken, after), _ = worlds.run(2, train_to_the_best, run, source)

    assert before == pytest.approx(loss_of(source, SEQUENCES[:4]), abs=1e-5)
    assert taken == pytest.approx(expected, abs=1e-4)
    # The highest loss counts as the best, so that it is an early one.
    assert names_in(run) == ["checkpoint-2", "checkpoint-6"]
    best = loss_of(tmp_path / "stock" / "checkpoint-2", SEQUENCES[:4])
    assert after == pytest.approx(best, abs=1e-4)
    resumed = make(run, source, options={"source": None}, save_total_limit=1)
    assert losses(resumed, run / "checkpoint-2") == pytest.approx(expected[2:], abs=1e-4)


def test_a_checkpoint_has_trainers_files_and_the_weights_once(source, tmp_path):
    vocabulary = tokenizers.models.WordLevel({"a": 0, "b": 1, "c": 2, "<end>": 3}, "a")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), eos_token="<end>", pad_token="a"
    )
    options = {"processing_class": tokenizer, "data_collator": transformers.default_data_collator}
    trainer = make(tmp_path, source, options=options | {"async_save": True}, max_steps=2)
    trainer.model.generation_config.max_new_tokens = 7
    trainer.train()
    trainer.save_model(tmp_path / "final")

    for folder in (tmp_path / "checkpoint-2", tmp_path / "final"):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert (model.config.eos_token_id, model.generation_config.max_new_tokens) == (3, 7)
        assert transformers.AutoTokenizer.from_pretrained(folder).eos_token == "<end>"
        assert torch.equal(model.lm_head.weight, trainer.model.lm_head.weight)
        assert [each.name for each in folder.rglob("*.[bp][it]*")] == ["training_args.bin"]
    assert names_in(tmp_path / "checkpoint-2" / "training_state") == [
        *("exp_avg", "exp_avg_sq", "manifest.json", "rank-00000.safetensors")
    ]
    assert not (tmp_path / "final" / "training_state").exists()


def test_a_run_of_transformers_own_trainer_goes_on_and_keeps_its_checkpoints(source, tmp_path):
    expected = losses(stock(tmp_path, source), False)
    with pytest.raises(dcp_hf.Error, match=r"(?s)did not write.*checkpoint-6"):
        make(tmp_path, source).train(str(tmp_path / "checkpoint-4"))
    shutil.rmtree(tmp_path / "checkpoint-6")

    assert losses(make(tmp_path, source, save_total_limit=1)) == expected[4:]
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]


def test_no_checkpoint_is_lost_to_a_mistake(source, tmp_path):
    expected = losses(make(tmp_path, source, max_steps=4))
    with pytest.raises(dcp_hf.Error, match="already holds these checkpoints"):
        make(tmp_path, source).train()
    with pytest.raises(dcp_hf.Error, match="holds no checkpoint"):
        make(tmp_path, source).train(str(tmp_path / "checkpoint-3"))
    with pytest.raises(dcp_hf.Error, match="took 4 samples in a step, and this run takes 8"):
        make(tmp_path, source, gradient_accumulation_steps=2).train(True)
    with pytest.raises(dcp_hf.Error, match="checkpoint-4 is a checkpoint"):
        make(tmp_path, source).save_model(tmp_path / "checkpoint-4")
    state = (tmp_path / "checkpoint-4" / "training_state").rename(tmp_path / "state")
    with pytest.raises(dcp_hf.Error, match="has neither training_state nor"):
        make(tmp_path, source).train(True)
    state.rename(tmp_path / "checkpoint-4" / "training_state")
    (tmp_path / "checkpoint-4" / "model.safetensors.index.json").unlink()
    with pytest.raises(dcp_hf.Error, match="checkpoint-4 cannot be loaded"):
        make(tmp_path, source).train(True)

    # This is what a kill leaves, and what transformers' `get_last_checkpoint` would then name.
    (tmp_path / "checkpoint-4" / ".unfinished").touch()
    trainer = make(tmp_path, tmp_path / "checkpoint-2", max_steps=4, save_total_limit=1)
    with pytest.warns(UserWarning, match="checkpoint-4 is unfinished"):
        assert losses(trainer, str(tmp_path / "checkpoint-4")) == expected[2:]
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-4"]


def test_a_run_that_branches_from_another_changes_nothing_there_and_keeps_its_last(
    source, tmp_path
):
    first, second = tmp_path / "first", tmp_path / "second"
    settings = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    # The highest loss counts as the best, so that it is the first run's.
    settings |= {"greater_is_better": True, "max_steps": 4}
    losses(make(first, source, **settings))
    before = loss_of(first / "checkpoint-4", SEQUENCES)
    second.mkdir()
    (second / "checkpoint-4").symlink_to(first / "checkpoint-4")

    options = {"checkpoint_options": {"overwrite": True}}
    trainer = make(second, source, "", None, options, save_total_limit=1, seed=1, **settings)
    trainer.train(str(first / "checkpoint-2"))

    assert trainer.state.best_model_checkpoint == str(first / "checkpoint-2")
    assert loss_of(first / "checkpoint-4", SEQUENCES) == before
    assert loss_of(second / "checkpoint-4", SEQUENCES) != before


def test_the_mixin_keeps_what_a_subclass_adds_to_a_checkpoint(source, tmp_path):
    class Noting(transformers.Trainer):
        def __init__(self, note, **kwargs):
            super().__init__(**kwargs)
            self.note = note

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            (tmp_path / f"checkpoint-{self.state.global_step}" / "note.txt").write_text(self.note)

    class Mixed(TrainerMixin, Noting):
        pass

    args = arguments(tmp_path, max_steps=1, save_only_model=True)
    options = {"args": args, "train_dataset": DATA[:4], "source": source}
    (first,) = losses(Mixed("hello", model_init=lambda: meta_model(source), **options))

    assert first == pytest.approx(loss_of(source, SEQUENCES[:4]), abs=1e-5)
    assert (tmp_path / "checkpoint-1" / "note.txt").read_text() == "hello"
    state = json.loads((tmp_path / "checkpoint-1" / "trainer_state.json").read_text())
    assert state["global_step"] == 1
    assert not list(tmp_path.rglob("exp_avg"))


def test_a_loaded_model_needs_no_source_and_a_step_may_be_saved_twice(source, tmp_path):
    class Twice(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **kwargs):
            control.should_save = True

    def train(run, steps):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, attention_dropout=0.3)
        options = {"source": None, "callbacks": [Twice()]}
        settings = {"save_total_limit": 1, "lr_scheduler_type": "constant", "bf16": True}
        return losses(make(run, source, "", model, options, max_steps=steps, **settings))

    assert train(tmp_path / "run", 4) + train(tmp_path / "run", 8) == train(tmp_path / "other", 8)
    assert names_in(tmp_path / "run") == ["checkpoint-8"]


def test_a_new_head_is_saved_with_its_labels(source, tmp_path):
    config = transformers.AutoConfig.from_pretrained(
        source, id2label={0: "no", 1: "maybe", 2: "yes"}, pad_token_id=0
    )
    with torch.device("meta"):
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    data = [{"input_ids": each, "labels": int(each[0]) % 3} for each in SEQUENCES]
    options = {"train_dataset": data, "checkpoint_options": {"allow_missing": ["score.*"]}}
    make(tmp_path, source, "", model, options, max_steps=2).train()

    kind = transformers.AutoModelForSequenceClassification
    reopened = kind.from_pretrained(tmp_path / "checkpoint-2")
    assert reopened.config.id2label == {0: "no", 1: "maybe", 2: "yes"}
    assert torch.equal(reopened(SEQUENCES).logits, model.eval()(SEQUENCES).logits)


def test_a_module_of_ones_own_resumes(source, tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.language = meta_model(source)
            self.head = torch.nn.Linear(101, 1)

        def forward(self, input_ids, labels):
            return {"loss": self.head(self.language(input_ids).logits).square().mean()}

    def train(resume):
        trainer = make(tmp_path, source, "", Wrapper(), max_steps=4)
        taken = losses(trainer, resume)
        trainer.save_model(tmp_path / "final")
        torch.testing.assert_close(stored(tmp_path / "final"), trainer.model.state_dict())
        return taken

    assert train(False)[2:] == train(tmp_path / "checkpoint-2")


def test_what_is_not_supported_is_refused_by_name(source, tmp_path):
    args = arguments(tmp_path)
    args.deepspeed = {"zero_optimization": {"stage": 3}}
    with pytest.raises(dcp_hf.Error, match="DeepSpeed is not supported"):
        Trainer(meta_model(source), args)
    with pytest.raises(dcp_hf.Error, match="built on the meta device, and has no weights"):
        make(tmp_path, source, options={"source": None}).train()
    model = peft.get_peft_model(meta_model(source), peft.IA3Config())
    with pytest.raises(dcp_hf.Error, match="IA3 adapter"):
        make(tmp_path, source, model=model)
    with pytest.raises(dcp_hf.Error, match="FSDP1 is not supported"):
        make(tmp_path, source, "fsdp", fsdp_config={"version": 1})

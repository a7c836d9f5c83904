"""A loop written for accelerate starts from a source, is killed, and resumes on other ranks."""

import accelerate
import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset

import dcp_hf
from dcp_hf.integrations.accelerate import Checkpointer
from harness import worlds
from tests.support import hf_trainers
from tests.support.hf_trainers import BATCH, SEQUENCES, loss_of, meta_model
from tests.support.training import ADAM

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on")


@pytest.fixture
def source(saved):
    return saved("llama", num_hidden_layers=1).path


@pytest.fixture(autouse=True)
def _accelerate():
    yield
    hf_trainers.set_up_accelerate()


class Count:
    def __init__(self):
        self.value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def accelerator_for(parallel="", **options):
    hf_trainers.set_up_accelerate()
    if parallel == "fsdp":
        options["fsdp_plugin"] = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=True,
        )
    return accelerate.Accelerator(cpu=True, step_scheduler_with_optimizer=False, **options)


def train(run, source, parallel, kill=(), dropout=0.0):
    """Returns the loss and the batch of each step that it takes, of two epochs in all."""
    accelerator, count, taken = accelerator_for(parallel), Count(), []
    accelerator.register_for_checkpointing(count)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)
    torch.manual_seed(accelerator.process_index)
    model = meta_model(source, attention_dropout=dropout)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = DataLoader(SEQUENCES, BATCH // accelerator.num_processes, shuffle=True)
    with hf_trainers.killed_at(*kill), Checkpointer(accelerator, run, source=source) as checkpoints:
        model, optimizer, scheduler, loader = checkpoints.prepare(
            model, optimizer, scheduler, loader
        )
        assert all(each.is_meta == (parallel == "fsdp") for each in model.parameters())
        step = checkpoints.load()
        assert all(isinstance(each, DTensor) == (parallel == "fsdp") for each in model.parameters())
        for _ in range(loader.iteration, 2):
            for tokens in loader:
                loss = model(tokens, labels=tokens, use_cache=False).loss
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                step, count.value = step + 1, count.value + 1
                taken.append((accelerator.reduce(loss, "mean").item(), accelerator.gather(tokens)))
                if step in (3, 6):
                    checkpoints.save(step)
    assert (step, count.value, accelerator.scaler.get_scale()) == (8, 8, 16)
    return taken


def losses(taken):
    return [loss for loss, _ in taken]


def test_a_killed_run_resumes_bit_for_bit(source, tmp_path, parallel="fsdp"):
    run = tmp_path / "run"
    unbroken, _ = worlds.run(2, train, tmp_path / "unbroken", source, parallel, (), 0.3)
    with pytest.raises(RuntimeError, match="-9"):
        worlds.run(2, train, run, source, parallel, ("step-6", "exp_avg_sq"), 0.3)

    assert losses(worlds.run(2, train, run, source, parallel, (), 0.3)[0]) == losses(unbroken[3:])


def test_a_run_under_fsdp2_resumes_in_one_process(source, tmp_path):
    unbroken, _ = worlds.run(2, train, tmp_path, source, "fsdp")
    for folder, (loss, tokens) in ((source, unbroken[0]), (tmp_path / "step-6", unbroken[6])):
        assert loss == pytest.approx(loss_of(folder, tokens), abs=1e-5)
    (tmp_path / "step-6").rename(tmp_path / "aside")

    assert losses(train(tmp_path, source, "")) == pytest.approx(losses(unbroken[3:]), abs=1e-4)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(12))


LOADERS = {
    "shuffled": (lambda: DataLoader(range(11), 3, shuffle=True), {}),
    "seedable": (lambda: DataLoader(range(11), 3, shuffle=True), {"use_seedable_sampler": True}),
    "dispatched": (lambda: DataLoader(range(11), 3, shuffle=True), {"dispatch_batches": True}),
    "generator": (lambda: DataLoader(range(11), 3, True, generator=torch.Generator()), {}),
    "unbatched": (lambda: DataLoader(torch.arange(4), None, shuffle=True), {}),
    "stream": (lambda: DataLoader(Stream(), 3), {}),
}


def batches(run, kind, seed, start=None, **options):
    """Returns three epochs' batches, each with a random number and whether it is the last."""
    make, settings = LOADERS[kind]
    configuration = accelerate.DataLoaderConfiguration(**settings, **options)
    accelerator, taken = accelerator_for(dataloader_config=configuration), []
    torch.manual_seed(seed)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    objects = accelerator.prepare(model, optimizer, make(), DataLoader(range(9)))
    _, optimizer, loader, evaluation = objects
    with Checkpointer(accelerator, run) as checkpoints:
        step = checkpoints.load(step=start)
        for _ in range(loader.iteration, 3):
            for batch in loader:
                optimizer.step()
                last = accelerator.gradient_state.end_of_dataloader
                taken.append((batch.tolist(), torch.rand(()).item(), last))
                assert next(iter(evaluation)) == 0
                evaluation.end()
                if (step := step + 1) in (4, 7) and start is None:
                    checkpoints.save(step)
    return taken


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_goes_on_within_an_epoch_and_after_one(tmp_path, kind):
    unbroken = batches(tmp_path, kind, seed=0)

    assert len(unbroken) == 12
    for start in (4, 7):
        assert batches(tmp_path, kind, seed=1, start=start) == unbroken[start:]


def test_what_is_prepared_after_a_resume_is_refused(tmp_path):
    def train(**options):
        accelerator = accelerator_for()
        with Checkpointer(accelerator, tmp_path) as checkpoints:
            checkpoints.prepare(torch.nn.Linear(1, 1))
            step = checkpoints.load(**options)
            checkpoints.prepare(DataLoader(range(4)))
            accelerator.register_for_checkpointing(Count())
            checkpoints.save(step + 1)

    train()
    with pytest.raises(dcp_hf.Error, match=r"after load(.|\n)*loader"):
        train()
    with pytest.raises(dcp_hf.Error, match=r"after load(.|\n)*registered"):
        train(allow_reset=["loader"])
    train(allow_reset=["loader", "registered"])


def test_a_second_model_resumes_with_its_moments(source, tmp_path):
    def run(seed, start):
        accelerator, taken, state = accelerator_for(), [], {"seen": 0}
        torch.manual_seed(seed)
        head = torch.nn.Sequential(torch.nn.BatchNorm1d(9), torch.nn.Linear(101, 1))
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        optimizer = torch.optim.AdamW([*head.parameters(), *model.parameters()], **ADAM)
        head, model, optimizer = accelerator.prepare(head, model, optimizer)
        with Checkpointer(accelerator, tmp_path) as checkpoints:
            for step in range(checkpoints.load(state, start) + 1, 4):
                loss = head(model(SEQUENCES).logits).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                state["seen"] += 16
                taken.append((loss.item(), state["seen"], head[0].num_batches_tracked.item()))
                checkpoints.save(step, state)
        return taken

    assert run(0, None)[1:] == run(1, 1)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "step-3", output_loading_info=True
    )
    assert not any(report.values())


def test_a_meta_model_needs_a_source(source, tmp_path):
    with Checkpointer(accelerator_for(), tmp_path) as checkpoints:
        with pytest.raises(dcp_hf.Error, match="has no model"):
            checkpoints.load()
        checkpoints.prepare(meta_model(source))
        with pytest.raises(dcp_hf.Error, match="built on the meta device, and has no weights"):
            checkpoints.load()


def _with_prepared_scheduler(run, allow_reset=()):
    hf_trainers.set_up_accelerate()
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with Checkpointer(accelerator, run) as checkpoints:
        checkpoints.prepare(model, optimizer, scheduler)
        try:
            step = checkpoints.load(allow_reset=allow_reset)
        except dcp_hf.Error as error:
            return str(error)
        checkpoints.save(step + 1)
    return step


def test_a_scheduler_that_would_change_pace_on_other_ranks_is_refused(tmp_path):
    worlds.run(2, _with_prepared_scheduler, tmp_path)

    assert "Resume on 2 processes" in worlds.run(1, _with_prepared_scheduler, tmp_path)[0]
    assert worlds.run(1, _with_prepared_scheduler, tmp_path, ["scheduler"]) == [1]

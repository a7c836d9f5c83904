"""The training examples, killed during a save and resumed at another layout or in the other."""

import contextlib
import importlib
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf
from examples import runs
from harness import worlds
from tests.support.loading import assert_same, stored

# Where only the order of fp32 sums changes.
TOLERANCE = 1e-4
# TP changes which sums are rounded to bf16, and so does PP for the gradient of a tied embedding.
BF16_TOLERANCE = 1e-2
RESUMED_STEPS = range(5, 9)


class Layout(NamedTuple):
    example: str
    world: int
    flags: str = ""

    def __str__(self):
        return f"{self.example} on {self.world} {self.flags}".strip()


FSDP2 = Layout("train_fsdp2", 2)
# Several buckets, so that gathers overlap the forward pass and there is padding between buckets.
MEGATRON = Layout("train_megatron", 2, "--bucket 2000")


def _example(name):
    sys.path.insert(0, str(Path(runs.__file__).parent))
    if name == "train_megatron":
        importlib.import_module("harness.cpu_training")
    return importlib.import_module(name)


def _train(layout, model, run, mishap):
    example = _example(layout.example)
    if mishap:
        mishap(example)
    with (run / "log").open("a") as log, contextlib.redirect_stdout(log):
        example.train([str(model), str(run), "--lr", "1e-4", *layout.flags.split()])


def train(layout, model, run, mishap=None):
    """The loss at each step taken. Every rank first calls `mishap` with the example's module."""
    run.mkdir(exist_ok=True)
    (run / "log").write_text("")
    worlds.run(layout.world, _train, layout, model, run, mishap)
    lines = re.findall(r"step (\d+) loss (\S+)", (run / "log").read_text())
    return {int(step): float(loss) for step, loss in lines}


def gap(resumed, unbroken):
    assert list(resumed) == list(RESUMED_STEPS)
    return torch.tensor([resumed[step] - unbroken[step] for step in resumed]).abs().max().item()


def die_committing_step_8(_):
    """Only rank 0 commits a checkpoint, so only it dies."""
    finish = dcp_hf.HFWriter.finish

    def finish_or_die(writer, *arguments, **options):
        if Path(writer.path).name == "step-8":
            os.kill(os.getpid(), signal.SIGKILL)
        return finish(writer, *arguments, **options)

    dcp_hf.HFWriter.finish = finish_or_die


def kill(layout, model, run):
    with pytest.raises(RuntimeError, match=rf"exit codes \[-{signal.SIGKILL:d},"):
        train(layout, model, run, die_committing_step_8)
    assert (run / "step-8/training_state").is_dir()
    return run


@pytest.fixture(scope="module")
def base(saved):
    return saved("qwen3", vocab_size=102, tie_word_embeddings=True).path


@pytest.fixture(scope="module")
def unbroken(base, tmp_path_factory):
    """The curve and the folder of a run that nothing interrupts, by example."""
    folders = {layout: tmp_path_factory.mktemp("unbroken") for layout in (FSDP2, MEGATRON)}
    return {layout.example: (train(layout, base, run), run) for layout, run in folders.items()}


@pytest.fixture(scope="module")
def killed(base, tmp_path_factory):
    """By example, a run with step 4 complete, and step 8 short of its commit. Copy it to use."""
    return {
        layout.example: kill(layout, base, tmp_path_factory.mktemp("killed"))
        for layout in (FSDP2, MEGATRON)
    }


@pytest.fixture
def resumed_gap(base, unbroken, killed, tmp_path):
    """How far from the unbroken curve the killed run gets, when resumed in `tmp_path`."""

    def resume(layout, mishap=None):
        shutil.copytree(killed[layout.example], tmp_path, dirs_exist_ok=True)
        return gap(train(layout, base, tmp_path, mishap), unbroken[layout.example][0])

    return resume


@pytest.mark.parametrize(
    ("layout", "tolerance"),
    [
        (Layout("train_fsdp2", 3), TOLERANCE),
        (Layout("train_megatron", 3, "--bucket 5000"), TOLERANCE),
        (Layout("train_megatron", 2, "--pp 2"), BF16_TOLERANCE),
        (Layout("train_megatron", 4, "--tp 2 --bucket 2000"), BF16_TOLERANCE),
    ],
    ids=str,
)
def test_a_killed_run_resumes_at_another_layout_on_the_same_curve(
    resumed_gap, base, tmp_path, layout, tolerance
):
    assert resumed_gap(layout) < tolerance
    # The step that the kill left incomplete is now whole, and there is nothing left to do.
    assert train(layout, base, tmp_path) == {}


@pytest.mark.parametrize("layout", [FSDP2, MEGATRON], ids=str)
def test_at_the_same_layout_it_ends_with_the_same_weights(resumed_gap, unbroken, tmp_path, layout):
    assert resumed_gap(layout) == 0
    assert_same(stored(tmp_path / "step-8"), stored(unbroken[layout.example][1] / "step-8"))


def lose_the_optimizer(_):
    load = dcp_hf.Checkpointer.load
    dcp_hf.Checkpointer.load = lambda checkpoints, state: load(
        checkpoints, {"model": state["model"]}
    )


@pytest.mark.parametrize("layout", [FSDP2, MEGATRON], ids=str)
def test_the_tolerance_shows_lost_state(resumed_gap, layout):
    assert resumed_gap(layout, lose_the_optimizer) > 10 * TOLERANCE


@pytest.mark.parametrize(("first", "second"), [(FSDP2, MEGATRON), (MEGATRON, FSDP2)], ids=str)
def test_each_example_resumes_the_run_of_the_other(base, unbroken, killed, tmp_path, first, second):
    """The curve alone cannot show this: bf16's rounding is as large as the effect of lost state."""
    shutil.copytree(killed[first.example], tmp_path, dirs_exist_ok=True)
    curve, run = unbroken[first.example]

    assert gap(train(second, base, tmp_path), curve) < BF16_TOLERANCE

    start, expected, found = map(
        master_weights, (run / "step-4", run / "step-8", tmp_path / "step-8")
    )
    assert (found - expected).norm() < 0.1 * (expected - start).norm()


def test_in_fp32_both_examples_follow_one_curve_at_any_tp(base, tmp_path):
    flags = "--fp32 --lr 1e-2"
    curve = train(Layout("train_fsdp2", 1, flags), base, tmp_path)
    shutil.rmtree(tmp_path / "step-8")

    resumed = train(Layout("train_megatron", 2, f"{flags} --tp 2"), base, tmp_path)

    assert gap(resumed, curve) < TOLERANCE


def master_weights(step):
    tensors = stored(next(step.glob("training_state*/master"), step))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize("layout", [FSDP2, MEGATRON], ids=str)
def test_transformers_gets_the_next_loss_from_the_saved_weights(base, tmp_path, layout):
    curve = train(layout._replace(flags=f"{layout.flags} --lr 1e-2 --steps 5"), base, tmp_path)
    tokens = torch.cat(runs.microbatches(5, rank=0, ranks=1))

    def error(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        with torch.no_grad():
            return abs(model(tokens, labels=tokens).loss.item() - curve[5])

    assert error(tmp_path / "step-4") < BF16_TOLERANCE
    # The weights of a step later, and those from before training, are told apart.
    assert min(error(tmp_path / "step-5"), error(base)) > 5 * BF16_TOLERANCE


def _megatron(base, flags):
    example = _example("train_megatron")
    model, optimizer = example.build(
        example.parse([str(base), "unused", "--lr", "1e-4", *flags.split()])
    )
    dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=dcp_hf.HFReader(base))
    return example, model, optimizer


def _save_around_a_gather(base, folder):
    example, model, optimizer = _megatron(base, MEGATRON.flags)
    state, refusals = dcp_hf.megatron.state_dict(model), {}

    def save(name):
        try:
            dcp.save(state, storage_writer=dcp_hf.HFWriter(folder / name, source=base))
        except dcp.CheckpointException as caught:
            refusals[name] = str(caught.failures[dist.get_rank()][0])

    save("never stepped")
    example.train_step(model, optimizer, 1)
    save("gather not started")
    model.start_param_sync()
    save("gather in flight")
    model.start_param_sync(force_sync=True)
    save("synced")
    example.train_step(model, optimizer, 2)
    save("stepped again")
    model.disable_forward_pre_hook()
    save("hook disabled")
    return refusals


def _save_without_overlap(base, folder):
    example = _example("train_megatron")
    for name in ("DistributedDataParallelConfig", "OptimizerConfig"):
        config = getattr(example, name)
        setattr(example, name, lambda c=config, **k: c(**k | {"overlap_param_gather": False}))
    _, model, optimizer = _megatron(base, MEGATRON.flags)
    for step in (1, 2):
        example.train_step(model, optimizer, step)
        writer = dcp_hf.HFWriter(folder / str(step), source=base)
        dcp.save(dcp_hf.megatron.state_dict(model), storage_writer=writer)


def test_weights_are_saved_only_once_their_gather_has_ended(base, tmp_path):
    for refusals in worlds.run(2, _save_around_a_gather, base, tmp_path):
        assert list(refusals) == ["gather not started", "gather in flight", "stepped again"]
        assert all("start_param_sync" in message for message in refusals.values())
    worlds.run(2, _save_without_overlap, base, tmp_path)

    initial = {name: weight.bfloat16() for name, weight in stored(base).items()}
    assert_same(stored(tmp_path / "never stepped"), initial)
    assert_same(stored(tmp_path / "synced"), stored(tmp_path / "1"))
    assert_same(stored(tmp_path / "hook disabled"), stored(tmp_path / "2"))
    assert not torch.equal(
        *(s["model.embed_tokens.weight"] for s in (initial, stored(tmp_path / "1")))
    )

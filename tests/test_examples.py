"""The training examples, killed during a save and resumed at another layout."""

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
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import dcp_hf
from examples import runs
from harness import worlds
from tests.support.loading import assert_same, stored
from tests.support.models import pinned_megatron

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


def _die_at_second_call(owner, name):
    """Only rank 0 commits a checkpoint, so only it dies."""
    function = getattr(owner, name)

    def first(*arguments, **options):
        setattr(owner, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
        return function(*arguments, **options)

    setattr(owner, name, first)


def die_committing_weights(_):
    _die_at_second_call(dcp_hf.HFWriter, "finish")


def die_committing_optimizer(example):
    if example.__name__ == "train_megatron":
        # After DCP's own .metadata, which does not yet make the folder loadable.
        _die_at_second_call(example.dist_checkpointing.serialization, "save_config")
    else:
        _die_at_second_call(dcp.FileSystemWriter, "finish")


def kill(layout, model, run, mishap):
    with pytest.raises(RuntimeError, match=rf"exit codes \[-{signal.SIGKILL:d},"):
        train(layout, model, run, mishap)
    assert (run / "step-8").is_dir()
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
    """By example, a run with step 4 complete, and step 8 short of its last file. Copy it to use."""
    return {
        layout.example: kill(
            layout, base, tmp_path_factory.mktemp("killed"), die_committing_optimizer
        )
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
        (Layout("train_fsdp2", 1), TOLERANCE),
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
def test_a_run_killed_while_saving_weights_resumes(base, unbroken, tmp_path, layout):
    kill(layout, base, tmp_path, die_committing_weights)
    curve, run = unbroken[layout.example]
    assert gap(train(layout, base, tmp_path), curve) == 0
    assert_same(stored(tmp_path / "step-8/hf"), stored(run / "step-8/hf"))


def lose_the_optimizer(example):
    def resume(model, optimizer, folder):
        if example.__name__ == "train_megatron":
            example.load(model, folder / "hf")
        else:
            dcp.load(model.state_dict(), storage_reader=dcp_hf.HFReader(folder / "hf"))

    example.resume = resume


def round_the_master_weights(example):
    properly = example.resume

    def resume(model, optimizer, folder):
        properly(model, optimizer, folder)
        if example.__name__ == "train_megatron":
            optimizer.reload_model_params()
        else:
            for weight in model.state_dict().values():
                weight.copy_(weight.bfloat16())

    example.resume = resume


@pytest.mark.parametrize("layout", [FSDP2, MEGATRON], ids=str)
@pytest.mark.parametrize("mishap", [lose_the_optimizer, round_the_master_weights])
def test_the_tolerance_shows_lost_state(resumed_gap, layout, mishap):
    assert resumed_gap(layout, mishap) > 10 * TOLERANCE


def optimizer_tensors(folder, scratch):
    dcp_to_torch_save(folder / "optimizer", scratch)
    return {k: v for k, v in torch.load(scratch).items() if isinstance(v, torch.Tensor)}


def _megatron(base, flags):
    example = _example("train_megatron")
    return example, *example.build(
        example.parse([str(base), "unused", "--lr", "1e-4", *flags.split()])
    )


def _resave(base, flags, source, target):
    example, model, optimizer = _megatron(base, flags)
    example.resume(model, optimizer, source)
    example.save(model, optimizer, target, base)


@pytest.mark.parametrize("flags", ["--tp 2 --bucket 2000", "--tp 2 --pp 2"])
def test_a_change_of_tp_or_pp_keeps_every_bit_of_the_state(base, unbroken, tmp_path, flags):
    """The curve cannot show this: bf16's rounding is about as large as the effect of lost state."""
    source, target = unbroken["train_megatron"][1] / "step-4", tmp_path / "step-4"
    worlds.run(4, _resave, base, flags, source, target)
    before, after = (optimizer_tensors(step, tmp_path / "whole.pt") for step in (source, target))
    assert_same(after, before)
    assert_same(stored(target / "hf"), stored(source / "hf"))
    masters = before["optimizer.state.param.embedding.word_embeddings.weight"]
    assert not torch.equal(masters, masters.bfloat16().float())
    assert torch.equal(masters.bfloat16(), stored(source / "hf")["model.embed_tokens.weight"])


def leave_bucket_padding_uncounted(example):
    example.count_bucket_padding = lambda _: None


def test_only_the_pinned_megatron_needs_its_bucket_padding_counted(base, unbroken, tmp_path):
    train(MEGATRON, base, tmp_path, leave_bucket_padding_uncounted)
    masters = optimizer_tensors(tmp_path / "step-8", tmp_path / "whole.pt")
    embedding = masters["optimizer.state.param.embedding.word_embeddings.weight"].bfloat16()
    sound = torch.equal(embedding, stored(tmp_path / "step-8/hf")["model.embed_tokens.weight"])
    assert sound != pinned_megatron()


@pytest.mark.parametrize("layout", [FSDP2, MEGATRON], ids=str)
def test_transformers_gets_the_next_loss_from_the_saved_weights(base, tmp_path, layout):
    curve = train(layout._replace(flags=f"{layout.flags} --lr 1e-2 --steps 5"), base, tmp_path)
    tokens = torch.cat(runs.microbatches(5, rank=0, ranks=1))

    def error(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        with torch.no_grad():
            return abs(model(tokens, labels=tokens).loss.item() - curve[5])

    assert error(tmp_path / "step-4/hf") < BF16_TOLERANCE
    # The weights of a step later, and those from before training, are told apart.
    assert min(error(tmp_path / "step-5/hf"), error(base)) > 5 * BF16_TOLERANCE


def _save_around_a_gather(base, folder):
    example, model, optimizer = _megatron(base, MEGATRON.flags)
    example.load(model, base)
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
    example.load(model, base)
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


def test_the_latest_step_is_the_highest_with_a_written_last_file(tmp_path):
    assert runs.latest_step(tmp_path / "absent", ".metadata") == 0
    for step, text in {9: "whole", 10: "whole", 11: ""}.items():
        (tmp_path / f"step-{step}/optimizer").mkdir(parents=True)
        (tmp_path / f"step-{step}/optimizer/.metadata").write_text(text)
    (tmp_path / "step-12/hf").mkdir(parents=True)
    assert runs.latest_step(tmp_path, ".metadata") == 10

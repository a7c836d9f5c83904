"""Resumes runs under Megatron-FSDP, and goes on from them in other layouts and trainers."""

import pytest
import torch

from harness import worlds
from tests.support import megatron_fsdp, megatron_training, training
from tests.support.megatron_fsdp import FSDP2, FULL, VERSION_2, with_newest
from tests.support.megatron_training import Job

SMALL = {"num_hidden_layers": 2, "vocab_size": 102}
DDP = "ddp"


def runs(checkpoint, folder, plans):
    """Takes each job up to step 4. The first to find the folder empty saves step 2."""
    results = []
    for job, strategy in plans:
        if strategy == DDP:
            state = megatron_training.build(checkpoint.config, job)
        else:
            state = megatron_fsdp.build(checkpoint.config, job, strategy)
        saves = () if (folder / "step-2").exists() else (2,)
        results.append(megatron_training.run(folder, checkpoint.path, state, 4, saves))
    return results


SAME = {
    "padded, in bf16": ("qwen2", 4, Job({"tp": 2}, torch.bfloat16), FULL),
    "experts": ("qwen3_moe", 4, Job({"ep": 2}), "optim_grads"),
    "FSDP2": ("llama", 2, Job(dtype=torch.bfloat16), FSDP2),
    "version 2": ("llama", 2, Job(dtype=torch.bfloat16), VERSION_2),
}


@pytest.mark.parametrize(
    "case", ["padded, in bf16", "FSDP2", with_newest("experts"), with_newest("version 2")]
)
def test_the_same_layout_repeats_the_unbroken_runs_losses_exactly(case, saved, tmp_path):
    family, world, job, strategy = SAME[case]
    plans = [(job, strategy)] * 2
    (unbroken, _), (resumed, report) = worlds.run(
        world, runs, saved(family, **SMALL), tmp_path, plans
    )[0]
    assert resumed == unbroken[2:]
    assert (report.step, report.same_layout, report.reset) == (2, True, [])


@pytest.mark.parametrize("first", [with_newest(FULL), with_newest(DDP)])
def test_another_layout_goes_on_with_the_same_losses(first, saved, tmp_path):
    plain = Job(distributed=True, scheduled=False)
    plans = [
        (plain, first),
        (Job({"tp": 2}), "optim_grads"),
        (plain, DDP if first == FULL else FULL),
    ]
    (unbroken, _), *others = worlds.run(4, runs, saved("llama", **SMALL), tmp_path, plans)[0]
    for resumed, report in others:
        assert resumed == pytest.approx(unbroken[2:], abs=1e-5)
        assert report.reset == ["random states"]


def test_masters_of_a_bf16_run_reach_the_compute_weights(saved, tmp_path):
    job = Job(dtype=torch.bfloat16, distributed=True, scheduled=False)
    plans = [(job, DDP), (job, FULL)]
    (unbroken, _), (resumed, _) = worlds.run(2, runs, saved("llama", **SMALL), tmp_path, plans)[0]
    assert resumed[0] == unbroken[2]
    assert resumed == pytest.approx(unbroken[2:], abs=5e-3)


def twice_around_transformers(source, folder):
    return [
        training.run(folder, source, megatron_fsdp.around_transformers(source), 4, saves)[0]
        for saves in ((2,), ())
    ]


@pytest.mark.parametrize("world", [2, with_newest(3)])
def test_a_transformers_model_resumes_with_and_without_the_wrapper(world, saved, tmp_path):
    source = saved("qwen2", **SMALL, tie_word_embeddings=True).path
    unbroken, resumed = worlds.run(world, twice_around_transformers, source, tmp_path)[0]
    assert resumed == unbroken[2:]
    plain, _ = training.run(tmp_path, source, training.state_for(training.build(source)), 4)
    assert plain == pytest.approx(unbroken[2:], abs=1e-5)

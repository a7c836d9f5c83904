"""A script that is careless, or has changed since its last run, loses nothing without a word."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer

import dcp_hf
from harness import worlds
from tests.support import adapters
from tests.support.training import build, run, state_for, train

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on")


def resume(folder, saving, loading):
    with dcp_hf.Checkpointer(folder) as checkpoints:
        checkpoints.save(1, saving)
        checkpoints.load(loading)
        return checkpoints.report


def linear(kind=torch.optim.AdamW, **settings):
    model = torch.nn.Linear(3, 2)
    return {"model": model, "optimizer": kind(model.parameters(), **settings)}


_UNCLOSED = """
import multiprocessing, sys, threading, time, torch
from dcp_hf.training.step_io import StepIO

forked = threading.Event()

def check(status):
    forked.wait()
    time.sleep(0.3)

StepIO().save(sys.argv[1], {"model": torch.nn.Linear(3, 2), "tokens": 7}, step=1, check=check)
worker = multiprocessing.get_context("fork").Process(daemon=True)
worker.start()
worker.join(30)
forked.set()
sys.exit(worker.exitcode != 0)
"""


def test_an_exit_without_close_finishes_the_save_and_a_forked_worker_does_not_wait(tmp_path):
    subprocess.run([sys.executable, "-c", _UNCLOSED, tmp_path / "step-1"], check=True)

    with dcp_hf.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.load(state := {"model": torch.nn.Linear(3, 2), "tokens": 0}) == 1
    assert state["tokens"] == 7


@pytest.mark.parametrize("given", [str, dcp_hf.HFReader])
def test_a_relative_source_is_not_pruned_after_a_change_of_directory(
    saved, tmp_path, monkeypatch, given
):
    source = saved("llama").path
    run(tmp_path / "run", source, state := state_for(build(source)), 2, saves=[1, 2])
    monkeypatch.chdir(tmp_path)

    with dcp_hf.Checkpointer("run", source=given("./run/step-1"), keep=1) as checkpoints:
        start = checkpoints.load(state)
        monkeypatch.chdir("run")
        train(state, start, 3, checkpoints, saves=[3])

    assert sorted(each.name for each in (tmp_path / "run").iterdir()) == ["step-1", "step-3"]


def test_a_relative_source_is_loaded_after_a_change_of_directory(saved, tmp_path, monkeypatch):
    checkpoint = saved("llama")
    monkeypatch.chdir(checkpoint.path)
    with dcp_hf.Checkpointer(tmp_path, source=".") as checkpoints:
        monkeypatch.chdir(tmp_path)
        checkpoints.load({"model": (model := build(checkpoint.path))})

    torch.testing.assert_close(model.state_dict(), checkpoint.state, rtol=0, atol=0)


def test_the_trainers_folder_is_no_fresh_start(tmp_path):
    resume(tmp_path, linear(), linear())
    (tmp_path / "step-1").rename(tmp_path / "checkpoint-1")

    with pytest.raises(dcp_hf.Error, match="rename checkpoint-1 to step-1"):
        dcp_hf.Checkpointer(tmp_path).load(linear())


def test_an_optimizer_that_was_built_before_to_empty_is_refused(tmp_path):
    with torch.device("meta"):
        state = linear()
    state["model"].to_empty(device="cpu")

    with pytest.raises(dcp_hf.Error, match="to_empty first"):
        dcp_hf.Checkpointer(tmp_path).load(state)


def test_adamw_still_decays_as_adamw_after_adams_step(tmp_path):
    state = linear(lr=0.5, weight_decay=0.0)
    resume(tmp_path, linear(torch.optim.Adam, lr=0.25, weight_decay=0.5), state)
    weight = state["model"].weight
    expected, weight.grad = weight.detach() * (1 - 0.25 * 0.5), torch.zeros_like(weight)

    state["optimizer"].step()

    assert torch.equal(weight, expected)


@pytest.mark.parametrize("stored", [0.25, torch.tensor(0.25)])
def test_a_learning_rate_in_a_tensor_is_filled_in_place(tmp_path, stored):
    resume(tmp_path, linear(lr=stored), state := linear(lr=(rate := torch.tensor(0.5))))

    assert state["optimizer"].param_groups[0]["lr"] is rate
    assert rate == 0.25


@pytest.mark.parametrize(
    ("groups", "decays", "reset"),
    [
        ([[2, 3], [0, 1]], [0.5, 0.5], ["hyperparameters of optimizer"]),
        ([[0], [1, 2, 3]], [0.0, 1.0], []),
    ],
)
def test_a_group_does_not_take_the_hyperparameters_of_another(tmp_path, groups, decays, reset):
    def state(groups, decays):
        model = torch.nn.ParameterList([torch.randn(2) for _ in range(4)])
        pairs = zip(groups, decays, strict=True)
        listed = [{"params": [model[n] for n in group], "weight_decay": d} for group, d in pairs]
        return {"model": model, "optimizer": torch.optim.AdamW(listed)}

    second = state(groups, [0.5, 0.5])
    report = resume(tmp_path, state([[0, 1], [2, 3]], [0.0, 1.0]), second)

    assert [group["weight_decay"] for group in second["optimizer"].param_groups] == decays
    assert report.reset == reset


def _zero(folder, source):
    model = build(source, "ddp")
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01, eps=1e-4)
    return run(folder, source, {"model": model, "optimizer": optimizer}, 4, saves=[2])[0]


def test_adamw_goes_on_from_a_zero_redundancy_optimizer(saved, tmp_path):
    source = saved("llama").path
    expected, model = worlds.run(2, _zero, tmp_path, source)[0], build(source)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}

    losses, report = run(tmp_path, source, state, 4)

    assert losses == pytest.approx(expected[2:], abs=2e-5)
    assert report.reset == ["random states"]


def test_stages_with_the_same_names_are_refused(tmp_path):
    stages = [torch.nn.Linear(3, 2).requires_grad_(False), torch.nn.Linear(3, 2)]

    with pytest.raises(dcp_hf.Error, match="a key of its own:\n  weight\n  bias"):
        dcp_hf.Checkpointer(tmp_path).save(1, {"model": stages})


def test_a_parameter_among_the_values_is_filled_or_refused_and_never_replaced(tmp_path):
    def state(tensor):
        return linear() | {"scale": torch.nn.Parameter(tensor)}

    second = state(torch.zeros(2, dtype=torch.bfloat16))
    held = second["scale"]
    resume(tmp_path, state(torch.ones(2)), second)

    assert second["scale"] is held
    assert held.tolist() == [1, 1]
    with pytest.raises(dcp_hf.Error, match=r"scale is a parameter of shape \[3\]"):
        dcp_hf.Checkpointer(tmp_path).load(state(torch.zeros(3)))


def test_going_back_forgets_the_moments_of_a_parameter_outside_the_model(tmp_path):
    state = linear() | {"scale": (scale := torch.nn.Parameter(torch.ones(2)))}
    state["optimizer"].add_param_group({"params": [scale]})
    with dcp_hf.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(0, state)
        scale.sum().backward()
        state["optimizer"].step()
        checkpoints.load(state)

    assert not state["optimizer"].state


def test_an_adapter_does_not_resume_without_the_source_of_its_base(saved, tmp_path):
    source = saved("llama").path

    def state():
        return state_for(adapters.wrap(build(source), default={"target_modules": ["q_proj"]}))

    run(tmp_path, source, state(), 1, saves=[1])

    with pytest.raises(dcp_hf.Error, match="pass that as source= again"):
        run(tmp_path, None, state(), 2)


class FailsOnOneRank:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if dist.get_rank():
            raise KeyError("position")


def _failing_loads(folder):
    state = linear() | {"loader": FailsOnOneRank()}
    with dcp_hf.Checkpointer(folder) as checkpoints:
        checkpoints.save(1, state)
        checkpoints.save(2, state)
        with pytest.raises(dcp_hf.Error, match="KeyError: 'position'") as failure:
            checkpoints.load(state)
        with pytest.raises(dcp_hf.Error, match=r"different steps.*\n  step 1\n  step 2"):
            checkpoints.load(linear(), step=1 + dist.get_rank())
    return isinstance(failure.value.__cause__, KeyError)


def test_a_load_that_goes_wrong_on_one_rank_raises_on_all(tmp_path):
    assert worlds.run(2, _failing_loads, tmp_path) == [False, True]

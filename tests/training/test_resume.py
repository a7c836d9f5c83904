"""A resumed run goes on as the unbroken one does, and its steps are Hugging Face folders."""

import random
import warnings

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import dcp_hf
from harness import worlds
from tests.support import adapters, training
from tests.support.loading import stored
from tests.support.saving import pretrained
from tests.support.training import build, run, state_for, train

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on")


def unbroken(source, stop, **settings):
    """Returns the losses of a run that transformers has loaded, and that is never saved."""
    return train(state_for(pretrained(source, **settings).train()), 0, stop)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"stacked": True}),
        ("deepseek_v3", {}),
    ],
)
def test_the_losses_are_those_of_an_unbroken_run(saved, tmp_path, family, settings):
    source = saved(family, **settings).path

    first, report = run(tmp_path, source, state_for(build(source)), 3, saves=[2])
    second, resumed = run(tmp_path, source, state_for(build(source)), 5)

    assert report is None
    assert (resumed.step, resumed.same_layout, resumed.reset) == (2, True, [])
    assert first[:2] + second == unbroken(source, 5)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_moments_are_stored_as_transformers_would_store_them_as_weights(saved, tmp_path, family):
    source = saved(family).path
    state = state_for(build(source))
    run(tmp_path / "run", source, state, 2, saves=[2])

    step = tmp_path / "run" / "step-2"
    for name, tensor in pretrained(step).state_dict().items():
        assert torch.equal(tensor, state["model"].state_dict()[name])
    for moment in ("exp_avg", "exp_avg_sq"):
        model = pretrained(source)
        model.load_state_dict(training.moments(state, moment))
        model.save_pretrained(tmp_path / moment)
        found = stored(step / "training_state" / moment)
        torch.testing.assert_close(found, stored(tmp_path / moment), rtol=0, atol=0)
    assert not (step / "training_state" / "master").exists()


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "fp8-channel"}])
def test_a_folder_in_fewer_bits_loses_no_master_weight(saved, tmp_path, options):
    source = saved("llama").path
    run(tmp_path, source, state_for(build(source)), 2, saves=[2], **options)

    losses, _ = run(tmp_path, source, state_for(build(source)), 4)

    assert stored(tmp_path / "step-2")["model.layers.0.mlp.up_proj.weight"].itemsize < 4
    assert losses == unbroken(source, 4)[2:]


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        (torch.optim.SGD, {"lr": 0.1}),
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
        (torch.optim.Adam, {"lr": 0.01, "amsgrad": True}),
        (torch.optim.NAdam, {"lr": 0.01}),
        (torch.optim.Adagrad, {"lr": 0.01}),
        (torch.optim.RMSprop, {"lr": 0.001, "centered": True}),
        (torch.optim.Adafactor, {"lr": 0.01}),
    ],
)
def test_other_optimizers_resume_exactly(saved, tmp_path, optimizer, settings):
    source = saved("llama").path
    expected, _ = run(tmp_path, source, state_for(build(source), optimizer, **settings), 5, [2])

    losses, _ = run(tmp_path, source, state_for(build(source), optimizer, **settings), 5)

    assert losses == expected[2:]


def test_an_optimizer_of_another_kind_is_refused_unless_it_may_be_reset(saved, tmp_path):
    source = saved("llama").path
    run(tmp_path, source, state_for(build(source)), 1, saves=[1])
    state = state_for(build(source), torch.optim.SGD, lr=0.1, momentum=0.9)

    with dcp_hf.Checkpointer(tmp_path) as checkpoints:
        with pytest.raises(dcp_hf.Error, match="had Adam, not SGD"):
            checkpoints.load(state)
        with pytest.warns(UserWarning, match="without these:\n  optimizer"):
            assert checkpoints.load(state, allow_reset="optimizer") == 1

    assert not state["optimizer"].state


def test_random_states_are_kept(saved, tmp_path):
    source = saved("llama", attention_dropout=0.5).path

    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    expected = run(tmp_path, source, state_for(build(source)), 4, saves=[2])[0][2:], draws()

    assert (run(tmp_path, source, state_for(build(source)), 4)[0], draws()) == expected


def test_training_may_go_on_while_a_step_is_written(saved, tmp_path):
    source = saved("llama").path
    state = state_for(build(source))
    with dcp_hf.Checkpointer(tmp_path, source=source) as checkpoints:
        train(state, checkpoints.load(state), 2, checkpoints, saves=[2])
        for parameter, held in state["optimizer"].state.items():
            for tensor in (parameter.data, *held.values()):
                tensor.fill_(torch.nan)

    assert run(tmp_path, source, state_for(build(source)), 4)[0] == unbroken(source, 4)[2:]


def test_going_back_in_a_live_run_replaces_all_of_its_state(saved, tmp_path):
    source = saved("llama").path
    state = state_for(build(source))
    with dcp_hf.Checkpointer(tmp_path, source=source) as checkpoints:
        checkpoints.save(checkpoints.load(state), state)
        expected = train(state, 0, 4, checkpoints, saves=[2])
        for step in (2, 0):
            assert train(state, checkpoints.load(state, step=step), 4) == expected[step:]


def test_frozen_and_newly_trained_parameters(saved, tmp_path):
    source = saved("llama").path
    model = build(source)
    model.lm_head.requires_grad_(False)
    run(tmp_path, source, state_for(model), 2, saves=[2])
    state = state_for(build(source))

    _, report = run(tmp_path, source, state, 3)

    assert "lm_head.weight" not in stored(tmp_path / "step-2" / "training_state" / "exp_avg")
    assert report.reset == ["optimizer state of lm_head.weight"]
    steps = {
        n: int(state["optimizer"].state[p]["step"]) for n, p in state["model"].named_parameters()
    }
    assert steps.pop("lm_head.weight") == 1
    assert set(steps.values()) == {3}


class Scaled(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.scale = torch.nn.Parameter(torch.randn(()))

    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.loss = output.loss * (1 + self.scale**2)
        return output


def test_a_parameter_that_the_folder_drops_is_resumed_too(saved, tmp_path):
    checkpoint, options = saved("llama"), {"drop": "scale", "allow_missing": "scale"}
    state = state_for(Scaled(checkpoint.config))
    expected, _ = run(tmp_path, checkpoint.path, state, 4, saves=[2], **options)

    losses, _ = run(tmp_path, checkpoint.path, state_for(Scaled(checkpoint.config)), 4, **options)

    assert losses == expected[2:]
    assert "scale" not in stored(tmp_path / "step-2")


def test_added_tokens_keep_their_moments(saved, tmp_path):
    source = saved("llama").path
    model = pretrained(source).train()
    model.resize_token_embeddings(105, mean_resizing=False)
    with dcp_hf.Checkpointer(tmp_path, source=source) as checkpoints:
        expected = train(state_for(model), 0, 4, checkpoints, saves=[2])

    losses, report = run(tmp_path, source, state_for(build(tmp_path / "step-2")), 4)

    assert (losses, report.reset) == (expected[2:], [])


def test_a_module_without_a_config_resumes(tmp_path):
    def state():
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3))
        return state_for(model.to(memory_format=torch.channels_last))

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.randn(4, 2, 3, 3)).pow(3).sum().backward()
        state["optimizer"].step()

    first, second = state(), state()
    with dcp_hf.Checkpointer(tmp_path) as checkpoints:
        assert checkpoints.load(first) == 0
        step(first)
        checkpoints.save(1, first)
        step(first)
        checkpoints.load(second)
        step(second)

    expected = first["model"].state_dict()
    torch.testing.assert_close(second["model"].state_dict(), expected, rtol=0, atol=0)


def with_adapter(model, parallel=""):
    settings = {"r": 3, "target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}
    wrapped = adapters.wrap(model, default=settings | {"init_lora_weights": False})
    return training.shard(wrapped, parallel)


def test_a_peft_step_is_an_adapter_that_peft_opens(saved, tmp_path):
    source = saved("llama").path
    state = state_for(with_adapter(build(source)))
    expected, _ = run(tmp_path, source, state, 4, saves=[2, 4])

    resumed = state_for(with_adapter(build(source)))
    with dcp_hf.Checkpointer(tmp_path, source=source) as checkpoints:
        assert train(resumed, checkpoints.load(resumed, step=2), 4) == expected[2:]

    opened, tokens = (
        peft.PeftModel.from_pretrained(pretrained(source), tmp_path / "step-4"),
        training.batch(0),
    )
    assert torch.equal(opened(tokens).logits, state["model"](tokens).logits)
    moments = stored(tmp_path / "step-4" / "training_state" / "exp_avg")
    assert moments.keys() == stored(tmp_path / "step-4").keys()


def _ranks(folder, source, parallel, stop, saves=(), adapter=False):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model = with_adapter(build(source), parallel) if adapter else build(source, parallel)
    return run(folder, source, state_for(model), stop, saves)


@pytest.mark.parametrize(
    ("family", "saving", "loading"),
    [
        ("llama", (2, "ddp"), (3, "fsdp")),
        ("llama", (4, "fsdp+tp"), (2, "tp")),
        # Five ranks leave one of them without any of the four experts.
        ("qwen3_moe", (5, "fsdp"), (2, "fsdp")),
    ],
)
def test_ranks_resume_exactly_at_their_layout_and_closely_at_another(
    saved, tmp_path, family, saving, loading
):
    source = saved(family).path
    expected = worlds.run(saving[0], _ranks, tmp_path, source, saving[1], 5, [2])[0][0]

    same = worlds.run(saving[0], _ranks, tmp_path, source, saving[1], 5)
    other = worlds.run(loading[0], _ranks, tmp_path, source, loading[1], 5)

    assert all(losses == expected[2:] and not report.reset for losses, report in same)
    for losses, report in other:
        assert losses == pytest.approx(unbroken(source, 5)[2:], abs=2e-5)
        assert (report.same_layout, report.reset) == (False, ["random states"])


def test_an_adapter_resumes_under_fsdp_on_other_ranks(saved, tmp_path):
    source = saved("llama").path
    expected = worlds.run(4, _ranks, tmp_path, source, "fsdp", 5, [2], True)[0][0]

    assert worlds.run(4, _ranks, tmp_path, source, "fsdp", 5, (), True)[3][0] == expected[2:]
    losses, _ = run(tmp_path, source, state_for(with_adapter(build(source))), 5)
    assert losses == pytest.approx(expected[2:], abs=2e-5)


class Loader:
    def __init__(self, position):
        self.position = position

    def __iter__(self):
        return iter(range(self.position, 100))

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def _own_values(folder, source, saves, allow_reset=()):
    warnings.simplefilter("ignore")
    average = build(source, "fsdp")
    state = {"model": build(source, "fsdp"), "average": average}
    state |= {"loader": Loader(7 * saves), "seen": dist.get_rank() * saves, "best": 0.5 * saves}
    with dcp_hf.Checkpointer(folder, source=source) as checkpoints:
        try:
            checkpoints.load(state, allow_reset=allow_reset)
        except dcp_hf.Error as error:
            return str(error)
        if saves:
            average.load_state_dict(state["model"].state_dict())
            checkpoints.save(1, state)
    weights = {name: training.whole(each) for name, each in average.state_dict().items()}
    return state["loader"].position, state["seen"], state["best"], weights, checkpoints.report


def test_a_ranks_own_values_are_kept_for_its_layout_and_refused_in_another(saved, tmp_path):
    checkpoint = saved("llama")
    worlds.run(2, _own_values, tmp_path, checkpoint.path, 1)

    same = worlds.run(2, _own_values, tmp_path, checkpoint.path, 0)
    refused = worlds.run(3, _own_values, tmp_path, checkpoint.path, 0)
    reset = worlds.run(3, _own_values, tmp_path, checkpoint.path, 0, ["loader", "seen"])

    assert [each[:3] for each in same] == [(7, 0, 0.5), (7, 1, 0.5)]
    assert all(message.endswith("\n  loader\n  seen") for message in refused)
    for position, seen, best, average, report in reset:
        assert (position, seen, best) == (0, 0, 0.5)
        assert report.reset == ["loader", "random states", "seen"]
        torch.testing.assert_close(average, checkpoint.state, rtol=0, atol=0)


def _factored(folder, source, parallel, saves=()):
    warnings.simplefilter("ignore")
    state = state_for(build(source, parallel), torch.optim.Adafactor, lr=0.01)
    try:
        return run(folder, source, state, 4, saves)[0]
    except dcp_hf.Error as error:
        return str(error)


def test_factored_moments_are_refused_by_name_where_the_parameters_are_cut_otherwise(
    saved, tmp_path
):
    source = saved("llama").path
    expected = worlds.run(2, _factored, tmp_path, source, "ddp", [2])[0]

    assert _factored(tmp_path, source, "") == pytest.approx(expected[2:], abs=1e-5)
    for message in worlds.run(2, _factored, tmp_path, source, "fsdp"):
        assert "optimizer: row_var\n  optimizer: col_var" in message

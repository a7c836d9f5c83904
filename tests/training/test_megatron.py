"""A run with Megatron's optimizers resumes at any layout, and in another trainer."""

import warnings
from dataclasses import dataclass, field, replace

import pytest
import torch

import dcp_hf
from harness import worlds
from tests.support import megatron_training, training
from tests.support.loading import assert_same, stored
from tests.support.megatron_training import OVERLAPPED, Job, build, run, train
from tests.support.models import SETTINGS, VOCAB, pinned_megatron
from tests.support.mtp import with_mtp
from tests.support.saving import pretrained, read_json

pytestmark = pytest.mark.filterwarnings("ignore:The run goes on")

TWO = {"num_hidden_layers": 2}
TIED = {"tie_word_embeddings": True}
BF16 = {"dtype": torch.bfloat16}
SHARDED = BF16 | {"distributed": True}
DROPOUT = {"attention_dropout": 0.2, "hidden_dropout": 0.2}
# The first step overflows, and the scale then doubles and halves.
SCALED = {"initial_loss_scale": 2.0**19, "hysteresis": 1, "loss_scale_window": 2}
OFFLOADED = {
    "optimizer_cpu_offload": True,
    "optimizer_offload_fraction": 0.5,
    "pin_cpu_grads": False,
}
PRECISION_AWARE = {"use_precision_aware_optimizer": True}
# Only the order of fp32 sums differs. The losses are near 5, where a last bit is 5e-7.
CLOSE = 1e-5
EMBEDDING = "model.embed_tokens.weight"
FOLDERS = ("master", "exp_avg", "exp_avg_sq")


@dataclass
class Case:
    family: str
    job: Job
    settings: dict = field(default_factory=lambda: TWO)
    ranks: int = 2
    options: dict = field(default_factory=dict)
    # A tensor of `master/` which shows that the case is what its name says.
    stores: str = ""


SAME_LAYOUT = {
    "fp32, SGD": Case("llama", Job(optimizer={"optimizer": "sgd"}), ranks=1),
    "bf16 masters, TP, dropout": Case("qwen2", Job({"tp": 2}, config=DROPOUT, **BF16)),
    "fp16": Case("llama", Job(dtype=torch.float16, optimizer=SCALED), ranks=1),
    "overlapped buckets": Case("llama", Job(ddp=OVERLAPPED, **SHARDED)),
    "a quantized folder": Case("llama", Job(**BF16), ranks=1, options={"quantize": "fp8-channel"}),
    "distributed, fp32, torch's AdamW": Case("qwen3", Job(distributed=True, torch_adam=True)),
    "offloaded": Case("llama", Job(optimizer=OFFLOADED | PRECISION_AWARE, **SHARDED)),
    "offloaded, fp32": Case("llama", Job(optimizer=OFFLOADED, distributed=True), ranks=1),
    "offloaded, not distributed": Case("llama", Job(optimizer=OFFLOADED), ranks=1),
    "experts": Case("deepseek_v3", Job({"ep": 2}, **SHARDED)),
    "virtual stages, tied": Case("qwen3", Job({"pp": 2, "vpp": 2}, **SHARDED), TIED, ranks=4),
    "from scratch": Case("llama", Job({"tp": 2}, from_scratch=True, **SHARDED)),
    "from scratch, fp32": Case("llama", Job({"pp": 2}, from_scratch=True), TWO | TIED),
    "Gated DeltaNet": Case(
        "qwen3_next", Job(**SHARDED), TWO, stores="model.layers.0.linear_attn.norm.weight-1"
    ),
    "zero-centered norms, fp32": Case(
        "gemma3_text",
        Job(distributed=True, config={"layernorm_zero_centered_gamma": False}),
        TWO,
        stores="model.norm.weight+1",
    ),
    "MTP": Case(
        "glm4_moe",
        Job({"pp": 2}, config={"mtp_num_layers": 1}, **SHARDED),
        {},
        stores="model.layers.4.eh_proj.weight",
    ),
    "layer-wise Muon": Case("llama", Job(layer_wise=True, **BF16)),
    "LoRA, PEFT": Case("llama", Job(lora="peft", **SHARDED)),
    "LoRA, Megatron-Bridge": Case("qwen3", Job({"tp": 2}, lora="bridge")),
}


@pytest.fixture
def source_of(saved, specimen, tmp_path):
    def source(case):
        found = (saved if case.family in SETTINGS else specimen)(case.family, **case.settings)
        if case.job.config.get("mtp_num_layers"):
            return with_mtp(case.family, found, tmp_path / "source")[0]
        return found.path

    return source


def state_in(folder, step, name):
    return stored(folder / f"step-{step}" / "training_state" / name)


def _broken_twice(source, folder, case):
    job, start = case.job, {"source": source} | case.options
    if job.from_scratch:
        start = {"source": None, "config": read_json(source / "config.json")}
    unbroken, _ = run(folder, state=build(source, job), stop=5, saves=[2], **start)
    resumed, report = run(folder, state=build(source, job, seed=1), stop=3, saves=[3], **start)
    again, _ = run(folder, state=build(source, job, seed=2), stop=5, saves=[5], **start)
    return unbroken, resumed + again, report


@pytest.mark.parametrize("name", SAME_LAYOUT)
def test_at_the_same_layout_the_losses_are_those_of_an_unbroken_run(source_of, tmp_path, name):
    case, folder = SAME_LAYOUT[name], tmp_path / "run"
    if case.job.optimizer == OFFLOADED and not pinned_megatron():
        pytest.skip("this megatron-core offloads only the precision-aware optimizer")

    unbroken, resumed, report = worlds.run(
        case.ranks, _broken_twice, source_of(case), folder, case
    )[0]

    assert resumed == unbroken[2:]
    assert (report.same_layout, report.reset, report.inexact) == (True, [], [])
    assert case.job.lora or read_json(folder / "step-5" / "config.json")["vocab_size"] == VOCAB
    assert not case.stores or case.stores in state_in(folder, 5, "master")


def _go_back(source, folder):
    state = build(source, Job(ddp=OVERLAPPED, config=DROPOUT, **SHARDED))
    with dcp_hf.Checkpointer(folder, source=source) as checkpoints:
        checkpoints.save(checkpoints.load(state), state)
        unbroken = train(state, 0, 4, checkpoints, saves=[2])
        return unbroken, [train(state, checkpoints.load(state, step), 4) for step in (2, 2, 0)]


def test_a_live_run_goes_back_to_a_step_with_its_scheduler(saved, tmp_path):
    unbroken, repeated = worlds.run(2, _go_back, saved("llama", **TWO).path, tmp_path)[0]

    assert repeated == [unbroken[2:], unbroken[2:], unbroken]


def _at_other_layouts(source, folder, first, others):
    unbroken, _ = run(folder, source, build(source, first), 5, saves=[2])
    return unbroken, [run(folder, source, build(source, job), 5) for job in others]


def test_at_other_layouts_the_losses_are_close(saved, tmp_path):
    source = saved("qwen3_moe", **TWO | TIED).path
    # Adam's epsilon is changed to show that hyperparameters come from the step.
    job = Job(distributed=True, optimizer={"adam_eps": 1.0})
    others = [
        replace(job, parallel={"pp": 2}, torch_adam=True),
        replace(job, parallel={"ep": 2}, distributed=False),
    ]

    unbroken, results = worlds.run(
        2, _at_other_layouts, source, tmp_path, Job({"ep": 2}, distributed=True), others
    )[0]

    for losses, report in results:
        assert losses == pytest.approx(unbroken[2:], abs=CLOSE)
        assert set(report.reset) <= {"random states"}


def test_other_layouts_keep_every_bit_of_the_masters_and_moments(saved, tmp_path):
    source = saved("qwen3_moe", **TWO | TIED).path
    first = Job({"pp": 2, "ep": 2}, ddp=OVERLAPPED, **SHARDED)
    layouts = [{"tp": 2, "ep": 2, "etp": 2}, {"tp": 2, "ep": 4, "etp": 1}]
    others = [Job(each, **SHARDED) for each in layouts]

    worlds.run(4, _resaved, source, tmp_path, first, [*others, Job({"pp": 2}, **BF16)])

    masters = state_in(tmp_path, 2, "master")[EMBEDDING]
    assert not torch.equal(masters, masters.bfloat16().float())
    assert torch.equal(masters.bfloat16(), stored(tmp_path / "step-2")[EMBEDDING])
    for copy in ("copy-0", "copy-1", "copy-2"):
        for name in FOLDERS:
            assert_same(state_in(tmp_path / copy, 2, name), state_in(tmp_path, 2, name))


def _resaved(source, folder, first, others):
    run(folder, source, build(source, first), 2, saves=[2])
    for number, job in enumerate(others):
        run(folder, source, state := build(source, job), 2)
        with dcp_hf.Checkpointer(folder / f"copy-{number}", source=source) as copy:
            copy.save(2, state)


def _with_added_tokens(source, folder):
    megatron_training.VOCAB = VOCAB + 2
    job = Job({"tp": 2}, **SHARDED)
    unbroken, _ = run(folder, source, build(source, job), 5, saves=[3])
    resumed, _ = run(folder, None, build(source, job), 5)
    _, report = run(folder, source, state := build(source, Job(vocab=112, **SHARDED)), 3)
    with dcp_hf.Checkpointer(folder / "copy", source=source) as copy:
        copy.save(3, state)
    return unbroken, resumed, report


def test_other_padding_is_reported_and_added_tokens_keep_their_state(saved, tmp_path):
    source = saved("llama", **TWO).path

    unbroken, resumed, report = worlds.run(2, _with_added_tokens, source, tmp_path)[0]

    assert resumed == unbroken[3:]
    assert "padding rows of lm_head.weight" in report.reset
    assert read_json(tmp_path / "copy/step-3/config.json")["vocab_size"] == VOCAB + 2
    for name in FOLDERS:
        before, after = (
            state_in(each, 3, name)["lm_head.weight.extra_rows"]
            for each in (tmp_path, tmp_path / "copy")
        )
        assert before.all()
        assert torch.equal(after, torch.cat([before[:2], torch.zeros(112 - VOCAB - 2, 32)]))


def train_in_transformers(state, start, stop):
    losses = []
    for step in range(start + 1, stop + 1):
        tokens = megatron_training.batch(step)
        loss = state["model"](tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        losses.append(loss.item())
    return losses


def like_megatron(model):
    """Returns a state whose AdamW, like Megatron's, does not decay vectors."""
    groups = [
        {"params": [each for each in model.parameters() if each.dim() > 1]},
        {"params": [each for each in model.parameters() if each.dim() == 1], "weight_decay": 0.0},
    ]
    return {"model": model, "optimizer": torch.optim.AdamW(groups, **training.ADAM)}


def _there_and_back(source, folder, job):
    losses = []
    for stop in (2, 4, 6):
        if in_megatron := stop == 4:
            state = build(source, job)
        else:
            state = like_megatron(training.build(source, "fsdp"))
        with dcp_hf.Checkpointer(folder, source=source) as checkpoints:
            with warnings.catch_warnings(action="ignore"):
                start = checkpoints.load(state)
            losses += (train if in_megatron else train_in_transformers)(state, start, stop)
            checkpoints.save(stop, state)
    return losses, checkpoints.report


@pytest.mark.parametrize(
    ("family", "parallel", "ranks"), [("qwen2", {"tp": 2}, 4), ("qwen3_next", {"ep": 2}, 2)]
)
def test_a_run_goes_from_fsdp2_to_megatron_and_back(source_of, tmp_path, family, parallel, ranks):
    # Without padding, since its rows would take part in Megatron's softmax.
    job = Job(parallel, distributed=True, vocab=VOCAB + 1, scheduled=False)
    source = source_of(Case(family, job, TWO | {"vocab_size": VOCAB + 1}))
    alone = like_megatron(pretrained(source).train())
    expected = train_in_transformers(alone, 0, 4)
    for name in ("exp_avg", "exp_avg_sq"):
        holder = pretrained(source)
        holder.load_state_dict(training.moments(alone, name))
        holder.save_pretrained(tmp_path / name)
    expected += train_in_transformers(alone, 4, 6)

    losses, report = worlds.run(ranks, _there_and_back, source, tmp_path / "run", job)[0]

    assert losses == pytest.approx(expected, abs=CLOSE)
    assert "hyperparameters of optimizer" in report.reset
    for name in ("exp_avg", "exp_avg_sq"):
        found = state_in(tmp_path / "run", 4, name)
        for key, moment in stored(tmp_path / name).items():
            assert (found[key] - moment).norm() <= 1e-3 * moment.norm() + 1e-8, key


def _with_other_settings(source, folder):
    state = like_megatron(training.build(source))
    with dcp_hf.Checkpointer(folder, source=source) as checkpoints:
        train_in_transformers(state, checkpoints.load(state), 2)
        state["optimizer"].state[state["model"].lm_head.weight]["step"] -= 1
        checkpoints.save(2, state)
    job = Job(scheduled=False, **SHARDED)
    _, first = run(folder, source, build(source, job), 3, saves=[3])
    _, second = run(folder, source, state := build(source, replace(job, optimizer={"lr": 0.5})), 3)
    return first, second, {(g["lr"], g["step"]) for g in state["optimizer"].param_groups}


def test_step_counts_and_groups_that_cannot_be_kept_are_reported(saved, tmp_path):
    ((first, second, groups),) = worlds.run(
        1, _with_other_settings, saved("llama", **TWO).path, tmp_path
    )

    assert "step counts of optimizer" in first.reset
    assert second.reset == ["hyperparameters of optimizer"]
    assert groups == {(0.5, 3)}


def _refusals(source, folder):
    messages = {}

    def attempt(name, state, save=False):
        with (
            pytest.raises(dcp_hf.Error) as caught,
            dcp_hf.Checkpointer(folder, source=source) as checkpoints,
        ):
            checkpoints.save(1, state) if save else checkpoints.load(state)
        messages[name] = str(caught.value)

    state = build(source, Job(**SHARDED))
    (optimizer,) = state["optimizer"].chained_optimizers
    # Only Transformer Engine builds these.
    for config, name in (
        (optimizer.config, "use_precision_aware_optimizer"),
        (optimizer.ddp_config, "fp8_param_gather"),
    ):
        setattr(config, name, True)
        attempt(name, state)
        attempt(name, state, save=True)
        setattr(config, name, False)
    attempt('not in state["model"]', state | {"model": build(source, Job())["model"]}, save=True)
    run(folder, source, state, 1, saves=[1])
    attempt("had Adam, not SGD", build(source, Job(optimizer={"optimizer": "sgd"})))
    return messages


def test_an_optimizer_whose_state_would_be_lost_is_refused_by_name(saved, tmp_path):
    (messages,) = worlds.run(1, _refusals, saved("llama", **TWO).path, tmp_path)

    assert len(messages) == 4
    for name, message in messages.items():
        assert name in message

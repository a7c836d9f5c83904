"""A run with Megatron's optimizers resumes at any layout, and in another trainer."""

from dataclasses import dataclass, field

import pytest
import torch

from harness import worlds
from tests.support.megatron_training import OVERLAPPED, Job, build, run
from tests.support.models import VOCAB
from tests.support.mtp import with_mtp
from tests.support.saving import read_json

TWO = {"num_hidden_layers": 2}
TIED = {"tie_word_embeddings": True}
BF16 = {"dtype": torch.bfloat16}
SHARDED = BF16 | {"distributed": True}


@dataclass
class Case:
    family: str
    job: Job
    settings: dict = field(default_factory=lambda: TWO)
    ranks: int = 2


SAME_LAYOUT = {
    "fp32, SGD": Case("llama", Job(optimizer={"optimizer": "sgd"}), ranks=1),
    "bf16 masters, TP, dropout": Case(
        "qwen2", Job({"tp": 2}, config={"attention_dropout": 0.2, "hidden_dropout": 0.2}, **BF16)
    ),
    "fp16 with a loss scale that moves": Case(
        "llama",
        Job(
            dtype=torch.float16,
            optimizer={"initial_loss_scale": 2.0**17, "hysteresis": 1, "loss_scale_window": 2},
        ),
        ranks=1,
    ),
    "distributed, overlapped buckets": Case("llama", Job(ddp=OVERLAPPED, **SHARDED)),
    "distributed, fp32, torch's AdamW": Case("qwen3", Job(distributed=True, torch_adam=True)),
    "experts": Case("deepseek_v3", Job({"ep": 2}, **SHARDED)),
    "virtual stages, tied": Case("qwen3", Job({"pp": 2, "vpp": 2}, **SHARDED), TIED, ranks=4),
    "from scratch": Case("llama", Job({"tp": 2}, from_scratch=True, **SHARDED)),
    "from scratch, fp32": Case("llama", Job({"pp": 2}, from_scratch=True), TWO | TIED),
    "Gated DeltaNet, zero-centered norms": Case("qwen3_next", Job(**SHARDED), {}),
    "zero-centered norms, fp32": Case("gemma3_text", Job(distributed=True), {}),
    "MTP": Case("glm4_moe", Job({"pp": 2}, config={"mtp_num_layers": 1}, **SHARDED), {}),
    "LoRA, PEFT": Case("llama", Job(lora="peft", **SHARDED)),
    "LoRA, Megatron-Bridge": Case("qwen3", Job({"tp": 2}, lora="bridge")),
}


@pytest.fixture
def source_of(saved, specimen, tmp_path):
    def source(case):
        from tests.support.models import SETTINGS

        found = (saved if case.family in SETTINGS else specimen)(case.family, **case.settings)
        if case.job.config.get("mtp_num_layers"):
            return with_mtp(case.family, found, tmp_path / "source")[0]
        return found.path

    return source


def _broken_and_unbroken(source, folder, job):
    start = (
        {"source": None, "config": read_json(source / "config.json")}
        if job.from_scratch
        else {"source": source}
    )
    unbroken, _ = run(folder, state=build(source, job), stop=5, saves=[2], **start)
    resumed, report = run(folder, state=build(source, job, seed=1), stop=5, saves=[3], **start)
    again, _ = run(folder, state=build(source, job, seed=2), stop=5, **start)
    return unbroken, resumed, again, report


@pytest.mark.parametrize("name", SAME_LAYOUT)
def test_at_the_same_layout_the_losses_are_those_of_an_unbroken_run(source_of, tmp_path, name):
    case, folder = SAME_LAYOUT[name], tmp_path / "run"

    results = worlds.run(case.ranks, _broken_and_unbroken, source_of(case), folder, case.job)

    unbroken, resumed, again, report = results[0]
    assert all(loss < 20 for loss in unbroken)
    assert (resumed, again) == (unbroken[2:], unbroken[3:])
    assert (report.same_layout, report.reset, report.inexact) == (True, [], [])
    assert case.job.lora or read_json(folder / "step-3" / "config.json")["vocab_size"] == VOCAB

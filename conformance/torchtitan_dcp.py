"""`dcp_hf.convert` on what torchtitan's own manager saves. `torchtitan_runs.py` runs these too."""

from contextlib import closing
from dataclasses import replace

import pytest

import dcp_hf
from conformance.torchtitan_runs import assert_same_logits, assets, source  # noqa: F401
from harness import torchtitan_jobs as jobs
from harness import worlds


def train_with_the_stock_manager(job):
    """Makes every weight random, trains two steps, saves, and returns the model's logits."""
    from torchtitan.components.checkpointer import CheckpointManager

    manager = CheckpointManager.Config(interval=1, last_save_model_only=False)
    with closing(replace(job.config(), checkpointer=manager).build()) as trainer:
        jobs.randomize(trainer.engine.model_parts[0])
        if job.model == "qwen3_5":
            # Its layers have no CPU kernel for packed texts, so it is saved untrained.
            trainer.engine.save_checkpoint(last_step=True)
        else:
            trainer.train()
        return jobs._logits(trainer.engine)


@pytest.mark.parametrize(
    ("name", "ranks", "tp", "ep"),
    [
        ("llama", 4, 2, 1),
        ("qwen3", 2, 1, 1),
        ("qwen3_moe", 4, 1, 2),
        ("deepseek", 2, 2, 2),
        ("gpt_oss", 2, 1, 2),
        ("qwen3_5", 2, 1, 1),
    ],
)
def test_a_stock_step_converts_to_the_same_logits(assets, tmp_path, name, ranks, tp, ep):  # noqa: F811
    job = jobs.Job(name, assets, tmp_path, steps=2, tp=tp, ep=ep, ema=name == "llama")
    results = worlds.run(ranks, train_with_the_stock_manager, job)
    step = max((tmp_path / "checkpoint").glob("step-*"))
    assert len(list(step.glob("*.distcp"))) == ranks

    dcp_hf.convert(step, tmp_path / "out", source=source(tmp_path, name))

    assert_same_logits(results, tmp_path / "out")

"""What a Megatron job starts from, given `load`, `pretrained_checkpoint` and `save`.

The trainers' own loops are run by conformance/megatron_lm.py and conformance/megatron_bridge.py.
"""

import shutil
from pathlib import Path

import pytest
import torch

import dcp_hf
from dcp_hf.integrations.megatron_run.start import Kind, Settings, choose_start

TRACKER = "latest_checkpointed_iteration.txt"
DEFAULTS = {
    **dict.fromkeys(("load", "save", "pretrained_checkpoint", "ckpt_step", "save_retain_interval")),
    **dict.fromkeys(("finetune", "async_save", "exit_on_missing_checkpoint"), False),
    **dict.fromkeys(("load_optim", "load_rng", "save_optim"), True),
    "is_native": lambda path: Path(path, TRACKER).is_file(),
    "spelled": "{}={}".format,
}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    root = tmp_path_factory.mktemp("template")
    with dcp_hf.Checkpointer(root / "run") as checkpoints:
        for step in (2, 4):
            checkpoints.save(step, {"model": torch.nn.Linear(2, 2)})
    shutil.copytree(root / "run", root / "old")
    shutil.copytree(root / "run/step-2", root / "model", ignore=shutil.ignore_patterns("train*"))
    (root / "native/iter_0000009").mkdir(parents=True)
    (root / "native" / TRACKER).write_text("9")
    (root / "new/tensorboard").mkdir(parents=True)
    return root


@pytest.fixture(autouse=True)
def folders(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "root"))


def start(**settings):
    kind, path, _ = choose_start(Settings(**DEFAULTS | settings)).start
    return kind, path.removeprefix(f"{Path.cwd()}/")


@pytest.mark.parametrize(
    ("settings", "kind", "path"),
    [
        ({"save": "new"}, Kind.SCRATCH, ""),
        ({"load": "./absent/", "save": "absent"}, Kind.SCRATCH, ""),
        (
            {"load": "new", "save": "new", "pretrained_checkpoint": "old"},
            Kind.WEIGHTS,
            "old/step-4",
        ),
        ({"load": "model", "save": "new"}, Kind.WEIGHTS, "model"),
        ({"load": "model", "save": "model"}, Kind.WEIGHTS, "model"),
        ({"load": "org/name", "save": "new"}, Kind.WEIGHTS, "org/name"),
        ({"load": "new", "save": "absent"}, Kind.WEIGHTS, "new"),
        ({"load": "native", "save": "native"}, Kind.NATIVE, "native"),
        ({"load": "old", "save": "new"}, Kind.STEP, "old/step-4"),
        ({"load": "old", "save": "new", "ckpt_step": 2}, Kind.STEP, "old/step-2"),
        ({"load": "old", "save": "new", "finetune": True}, Kind.WEIGHTS, "old/step-4"),
        ({"load": "old/step-2"}, Kind.STEP, "old/step-2"),
        # Once `save` has a step, the same settings resume from it.
        ({"save": "run"}, Kind.STEP, "run/step-4"),
        ({"load": "removed", "save": "run", "finetune": True}, Kind.STEP, "run/step-4"),
        ({"load": "old", "save": "run", "ckpt_step": 2}, Kind.STEP, "run/step-4"),
        ({"load": "native", "save": "run", "ckpt_step": 2}, Kind.STEP, "run/step-4"),
        ({"load": "run", "save": "run", "ckpt_step": 2}, Kind.STEP, "run/step-2"),
        ({"load": "model", "save": "run", "ckpt_step": 2}, Kind.STEP, "run/step-2"),
    ],
)
def test_the_start(settings, kind, path):
    assert start(**settings) == (kind, path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"load": "run", "save": "run", "finetune": True}, "starts again at iteration 0"),
        ({"load": "run/step-2", "save": "run"}, "not the latest step"),
        ({"load": "run", "ckpt_step": 3}, "These are: 2, 4"),
        ({"load": "model", "save": "new", "ckpt_step": 2}, "no steps to load"),
        ({"load": "new", "save": "new", "exit_on_missing_checkpoint": True}, "no checkpoint"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(settings, message):
    with pytest.raises(dcp_hf.Error, match=message):
        start(**settings)


def test_a_damaged_latest_step_is_no_fresh_start():
    Path("run/step-4/model.safetensors.index.json").write_text("{")
    with pytest.raises(dcp_hf.Error, match=r"(?s)step-4 cannot be loaded.*These are: 2\."):
        start(load="model", save="run")


def test_a_later_checkpoint_of_megatrons_is_not_passed_over():
    shutil.copytree("native", "run", dirs_exist_ok=True)
    with pytest.raises(dcp_hf.Error, match="at iteration 9, after step-4"):
        start(load="run", save="run")

"""`dcp-hf inspect`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from dcp_hf.cli import main
from tests import models
from tests.loading import rewrite, stored


@pytest.fixture
def inspect(capsys):
    def run(path):
        status = main(["inspect", str(path), "--json"])
        found = json.loads(capsys.readouterr().out)
        assert main(["inspect", str(path)]) == status
        return status, found, capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in models.SETTINGS),
        ("qwen3_moe", {"stacked": True}),
        ("llama", {"tie_word_embeddings": True}),
    ],
)
def test_a_sound_checkpoint_is_described_and_has_no_problems(saved, inspect, family, settings):
    path = saved(family, **settings).path
    tensors = stored(path).values()

    status, found, text = inspect(path)

    total = {
        "tensors": len(tensors),
        "elements": sum(tensor.numel() for tensor in tensors),
        "bytes": sum(tensor.nbytes for tensor in tensors),
    }
    assert (status, found["family"], found["problems"]) == (0, family, [])
    assert (found["total"], found["dtypes"]) == (total, {"float32": total})
    assert list(found["files"]) == sorted(file.name for file in path.glob("*.safetensors"))
    assert f"Family      {family}" in text
    assert "No problems found." in text


def test_every_damaged_file_is_a_finding_and_a_stale_one_is_only_noted(saved, inspect, tmp_path):
    folder = shutil.copytree(saved("llama").path, tmp_path / "model")
    first, second, *_ = sorted(folder.glob("*.safetensors"))
    shutil.copy(first, folder / "consolidated.safetensors")
    status, found, _ = inspect(folder)
    assert (status, found["ignored"]) == (0, ["consolidated.safetensors"])

    first.write_bytes(first.read_bytes()[:-4])
    second.write_text("version https://git-lfs.github.com/spec/v1\n")
    status, found, text = inspect(folder)
    assert (status, len(found["problems"])) == (1, 2)
    assert f"{first.name} is " in text
    assert f"{second.name} is a Git LFS pointer" in text


@pytest.mark.parametrize(
    ("lost", "config", "named"),
    [
        ("model.layers.2.mlp.experts.3.up_proj.weight", {}, "experts.3.up_proj.weight"),
        ("model.layers.1.self_attn.k_proj.weight", {}, "layers.1.self_attn.k_proj.weight"),
        (None, {"num_key_value_heads": 4}, "is (16, 32), but config.json implies (32, 32)"),
        (None, {"num_hidden_layers": 10**9}, "model.layers.4.input_layernorm.weight"),
        (None, {"num_local_experts": 10**12}, "model.layers.0.mlp.experts.4.gate_proj.weight"),
    ],
)
def test_files_that_disagree_with_the_config_are_a_finding(
    saved, inspect, tmp_path, lost, config, named
):
    path = rewrite(saved("qwen3_moe").path, tmp_path, lambda t: t.pop(lost, None), **config)
    status, _, text = inspect(path)
    assert status == 1
    assert named in text


@pytest.mark.parametrize(
    "lost",
    [
        "lm_head.weight",
        "model.layers.1.mlp.gate.e_score_correction_bias",
        "model.layers.2.mlp.shared_experts.up_proj.weight",
        "model.layers.0.self_attn.q_a_layernorm.weight",
    ],
)
def test_a_familys_own_tensors_are_missed_too(saved, inspect, tmp_path, lost):
    status, _, text = inspect(rewrite(saved("deepseek_v3").path, tmp_path, lambda t: t.pop(lost)))
    assert status == 1
    assert text.endswith(f"not there:\n    {lost}\n")


def test_text_from_a_checkpoint_is_escaped(inspect, tmp_path):
    save_file({"w": torch.ones(2, dtype=torch.int8)}, tmp_path / "\x1b[31m.safetensors")
    config = {"model_type": "\x1b]0;title\x07", "quantization_config": {"quant_method": "a\rwq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    status, found, text = inspect(tmp_path)

    assert (status, found["family"], found["quantization"]) == (0, None, "a\rwq")
    assert all(line.isprintable() for line in text.split("\n"))
    assert r"\x1b]0;title\x07" in text


def test_misuse_exits_with_2(tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "gone")]) == 2
    assert "does not exist" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["inspect"])

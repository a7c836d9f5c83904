"""`dcp-hf inspect`, and what all commands share."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from dcp_hf.cli import main
from tests.support import models
from tests.support.commands import printed, run
from tests.support.loading import rewrite, stored


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in models.SETTINGS),
        ("qwen3_moe", {"stacked": True}),
        ("llama", {"tie_word_embeddings": True}),
    ],
)
def test_a_sound_checkpoint_is_described_and_has_no_problems(saved, family, settings):
    path = saved(family, **settings).path
    tensors = stored(path).values()

    status, found, text = run("inspect", path)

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


def test_every_damaged_file_is_a_finding_and_a_stale_one_is_only_mentioned(saved, tmp_path):
    folder = shutil.copytree(saved("llama").path, tmp_path / "model")
    first, second, *_ = sorted(folder.glob("*.safetensors"))
    shutil.copy(first, folder / "consolidated.safetensors")
    status, found, _ = run("inspect", folder)
    assert (status, found["ignored"]) == (0, ["consolidated.safetensors"])

    first.write_bytes(first.read_bytes()[:-4])
    second.write_text("version https://git-lfs.github.com/spec/v1\n")
    status, found, text = run("inspect", folder)
    assert (status, len(found["problems"])) == (1, 2)
    assert f"{first.name} is " in text
    assert f"{second.name} is a Git LFS pointer" in text


@pytest.mark.parametrize(
    ("lost", "config", "named"),
    [
        ("model.layers.2.mlp.experts.3.up_proj.weight", {}, "experts.3.up_proj.weight"),
        ("model.layers.1.self_attn.k_proj.weight", {}, "layers.1.self_attn.k_proj.weight"),
        (None, {"num_key_value_heads": 4}, "is (16, 32), but config.json implies (32, 32)"),
        (None, {"num_hidden_layers": 10**9}, "limit of 2,000"),
        (None, {"num_local_experts": 10**12}, "limit of 100,000"),
        (None, {"num_hidden_layers": 2000}, "model.layers.4.input_layernorm.weight"),
        (None, {"num_local_experts": 10**5}, "model.layers.0.mlp.experts.4.gate_proj.weight"),
    ],
)
def test_files_that_disagree_with_the_config_are_a_finding(saved, tmp_path, lost, config, named):
    path = rewrite(saved("qwen3_moe").path, tmp_path, lambda t: t.pop(lost, None), **config)
    status, _, text = run("inspect", path)
    assert status == 1
    assert named in text


@pytest.mark.parametrize(
    ("lost", "reason"),
    [
        ("lm_head.weight", " (from tie_word_embeddings=false)"),
        ("model.layers.1.mlp.gate.e_score_correction_bias", " (from first_k_dense_replace=1)"),
        ("model.layers.2.mlp.shared_experts.up_proj.weight", ""),
        ("model.layers.0.self_attn.q_a_layernorm.weight", ""),
    ],
)
def test_a_familys_own_tensors_are_missed_too(saved, tmp_path, lost, reason):
    status, _, text = run(
        "inspect", rewrite(saved("deepseek_v3").path, tmp_path, lambda t: t.pop(lost))
    )
    assert status == 1
    assert text.endswith(f"not there:\n    {lost}{reason}\n")


def test_text_from_a_checkpoint_is_escaped(tmp_path):
    save_file({"w": torch.ones(2, dtype=torch.int8)}, tmp_path / "\x1b[31m.safetensors")
    config = {"model_type": "\x1b]0;title\x07", "quantization_config": {"quant_method": "a\rwq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    status, found, text = run("inspect", tmp_path)

    assert (status, found["family"], found["quantization"]) == (0, None, "a\rwq")
    assert r"\x1b]0;title\x07" in text


@pytest.mark.parametrize("command", [["inspect"], ["verify"], ["diff", "."]])
def test_misuse_exits_with_2(command, tmp_path, capsys):
    assert main([*command, str(tmp_path / "gone")]) == 2
    assert "does not exist" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(command)


def test_a_pipe_that_closes_early_changes_nothing(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, contextlib.redirect_stdout(pipe):
        assert main(["inspect", str(tmp_path), "--json"]) == 0


MEASURED = """
import contextlib, io, re, sys
from dcp_hf.cli import commands, main

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

before = peak()
with contextlib.redirect_stdout(io.StringIO()):
    statuses = main(["verify", sys.argv[1]]), main(["diff", *sys.argv[1:]])
print(*statuses, peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_size_of_a_tensor(tmp_path):
    size, block = 512 << 20, bytes(1 << 20)
    entry = {"dtype": "F32", "shape": [2, size // 8], "data_offsets": [0, size]}
    header = json.dumps({"w": entry}).encode()
    header = len(header).to_bytes(8, "little") + header
    for name, last in (("a", b"\0"), ("b", b"\1")):
        with (tmp_path / f"{name}.safetensors").open("wb") as sparse:
            sparse.write(header)
            sparse.seek(size - 1, os.SEEK_CUR)
            sparse.write(last)
    crc = 0
    for _ in range(size // len(block)):
        crc = zlib.crc32(block, crc)
    sums = {"a.safetensors": {"header": zlib.crc32(header), "tensors": {"w": crc}}}
    index = {"metadata": {"dcp_hf_checksums": "sums.json"}, "weight_map": {"w": "a.safetensors"}}
    (tmp_path / "sums.json").write_text(json.dumps({"version": 1, "crc32": sums}))
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    command = [sys.executable, "-c", MEASURED, tmp_path, tmp_path / "b.safetensors"]
    verified, compared, growth = map(int, subprocess.check_output(command).split())

    assert (verified, compared) == (0, 1)
    assert growth < 100e6


def test_a_conversion_to_megatron_names_the_folder_that_each_trainer_takes(saved, tmp_path):
    status, text = printed("convert", saved("llama").path, tmp_path / "start", "--to", "megatron")
    folders = re.findall(r"(?:--load |checkpoint=|--mcore_model )([^,\n]+)", text)
    trackers = [Path(each, "latest_checkpointed_iteration.txt").read_text() for each in folders]
    assert status == 0
    assert trackers[:2] == ["release", "release"] and trackers[2].isdigit()

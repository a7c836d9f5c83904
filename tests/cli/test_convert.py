"""`dcp-hf convert`."""

import json
import subprocess
import sys

import pytest
import torch

from dcp_hf.cli import main
from tests.support import fp8
from tests.support.loading import rewrite, stored
from tests.support.quantized import SIZES, quantized
from tests.support.saving import assert_stores, files_of, pretrained, read_json


def convert(*arguments):
    return main(["convert", *map(str, arguments)])


@pytest.mark.parametrize(
    "case", ["fp8-block", "mxfp4", "ct-mixed", "awq", "modelopt-fp8-side-file"]
)
def test_to_bf16_gives_the_librarys_values(case, reference, tmp_path, capsys):
    source, values = reference(case)

    assert convert(source, tmp_path, "--dtype", "bf16", "--memory-budget", "1MiB", "--json") == 0

    assert_stores(tmp_path, {name: tensor.bfloat16() for name, tensor in values.items()})
    assert json.loads(capsys.readouterr().out)["carried"] == sorted(values)
    assert "quant" not in (tmp_path / "config.json").read_text() + " ".join(files_of(tmp_path))
    assert pretrained(tmp_path).dtype == torch.bfloat16


@pytest.mark.parametrize("method", [None, "unheard-of"])
def test_with_no_option_only_the_files_change(reference, tmp_path, method):
    source, out = reference("ct-mixed")[0], tmp_path / "out"
    if method:
        source = rewrite(source, tmp_path / "in", quantization_config={"quant_method": method})

    assert convert(source, out, "--max-shard-size", "300kB") == 0

    assert_stores(out, stored(source))
    assert read_json(out / "config.json") == read_json(source / "config.json")
    assert max(file.stat().st_size for file in out.glob("*.safetensors")) <= 300_000
    assert convert(source, tmp_path / "cast", "--dtype", "fp16") == (2 if method else 0)


def test_from_one_quantized_format_to_another(reference, tmp_path):
    source, values = reference("ct-nvfp4")
    assert convert(source, tmp_path, "--quantize", "fp8") == 0
    kept = {name: t for name, t in stored(source).items() if "_proj" not in name}
    assert_stores(tmp_path, quantized(values, "fp8") | kept)


def test_fp8_that_is_already_as_asked_is_copied(reference, tmp_path):
    source, _ = reference("fp8-block")
    assert convert(source, tmp_path, "--quantize", "fp8") == 0
    assert_stores(tmp_path, stored(source))


def test_a_folder_is_converted_in_place_only_when_asked(saved, tmp_path, capsys):
    folder, plain = fp8.quantized_and_plain(saved("llama").path, tmp_path, (16, 16))
    assert convert(folder, folder, "--dtype", "fp32") == 2
    assert "overwrite" in capsys.readouterr().err
    assert convert(folder, folder, "--dtype", "fp32", "--overwrite") == 0
    assert_stores(folder, stored(plain))


def test_torchrun_spreads_it_over_ranks(saved, tmp_path):
    source = saved("qwen3", **SIZES).path
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command = ["-m", "dcp_hf", "convert", source, tmp_path, "--quantize", "fp8", "--json"]

    done = subprocess.run(
        [sys.executable, *launch, *command], capture_output=True, text=True, timeout=180
    )

    assert done.returncode == 0, done.stderr
    assert_stores(tmp_path, quantized(stored(source), "fp8"))
    assert json.loads(done.stdout)["bytes_needed"] == sum(
        t.nbytes for t in stored(tmp_path).values()
    )
    assert len(list(tmp_path.glob("*.safetensors"))) == 2

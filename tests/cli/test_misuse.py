"""How the command starts, and what it says when it is misused."""

import json
import re
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

import dcp_hf
from dcp_hf.cli import arguments, main
from dcp_hf.cli.messages import with_flags
from dcp_hf.layouts.registry import FRAMEWORKS
from dcp_hf.quant.formats import FORMATS

IMPORTS = """
import sys
from dcp_hf.cli import main
try:
    main(sys.argv[1:])
finally:
    assert not {"torch", "numpy", "fsspec"} & set(sys.modules)
"""


@pytest.mark.representative
@pytest.mark.parametrize(
    ("command", "status", "shown"),
    [
        ("--version", 0, metadata.version("dcp-hf")),
        ("--help", 0, "convert"),
        ("plan --help", 0, "--stage-layers"),
        ("convert --help", 0, "--split-embedding"),
        ("convert --json", 2, '"error"'),
    ],
)
def test_help_and_usage_errors_do_not_wait_for_torch(command, status, shown):
    done = subprocess.run(
        [sys.executable, "-c", IMPORTS, *command.split()], capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    assert shown in done.stdout


def test_the_package_has_its_version_and_lists_its_names():
    assert dcp_hf.__version__ == metadata.version("dcp-hf")
    assert set(dcp_hf.__all__) <= set(dir(dcp_hf))
    assert not hasattr(dcp_hf, "HFLoader")


def test_the_names_may_first_be_used_while_a_model_is_built_on_the_meta_device():
    program = """
import gc, torch, dcp_hf
with torch.device("meta"), torch.inference_mode():
    dcp_hf.megatron
made = [each for each in gc.get_objects() if type(each) is torch.Tensor]
assert not [each for each in made if each.is_meta or each.is_inference()]
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True)


def test_the_flags_cover_every_layout_and_scheme():
    assert {name: each.options_class for name, each in FRAMEWORKS.items()} == arguments.LAYOUTS
    assert set(arguments.SCHEMES) == set(FORMATS)


def refusal(capsys, *words):
    try:
        status = main([*map(str, words), "--json"])
    except SystemExit as exit:
        status = exit.code
    output, errors = capsys.readouterr()
    message = json.loads(output)["error"]
    assert status == 2
    assert errors.endswith(f"dcp-hf: {message}\n")
    return message


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("frobnicate", "invalid choice"),
        ("inspect", "required: PATH"),
        ("inspect SRC --tp 2", "unrecognized arguments: --tp 2"),
        ("verify SRC --revision main", "--revision is for Hub ids"),
        ("plan SRC --tp two", "argument --tp"),
        ("plan SRC --tp 0", "--tp must be from 1"),
        ("plan SRC --tp 3", "choose another --tp."),
        ("plan SRC --pp 2 --stage-layers 9 9", "--stage-layers is [9, 9]"),
        ("plan SRC --memory-budget lots", "--memory-budget must be a size"),
        ("convert SRC SRC", "pass --overwrite"),
        ("convert SRC DST --max-shard-size big", "--max-shard-size must be a size"),
        ("convert SRC DST --source SRC", "--source is for other layouts"),
        ("convert SRC DST --from vllm --source SRC --revision main", "--revision is for Hub ids"),
        ("convert SRC DST --tp 2", "--tp"),
        ("convert SRC DST --from vllm", "give as --source"),
        ("convert SRC DST --to vllm --quantize fp8", "--quantize is for"),
        ("convert SRC DST --to vllm --norms plain --mtp", "no --mtp or --norms. It takes --tp,"),
        ("convert SRC DST --to megatron --norms odd", "--norms must be"),
        ("convert SRC DST --to megatron --indexer-rope last", "leave --indexer-rope out"),
        ("convert SRC DST --to mindformers --variant odd", "--variant must be"),
        ("convert SRC DST --to mindspeed --dualpipe", "give --vpp 2."),
        ("convert SRC DST --to trtllm --exclude a", "--exclude has no effect"),
        ("convert SRC DST --to trtllm --tp 2 --share-embedding", "--split-embedding vocab if --tp"),
        ("convert SRC DST.safetensors", "A conversion writes a folder"),
    ],
)
def test_misuse_gives_json_and_names_flags(saved, tmp_path, capsys, command, expected):
    paths = {"SRC": str(saved("llama").path), "DST": str(tmp_path / "out")}
    words = [re.sub("SRC|DST", lambda found: paths[found[0]], each) for each in command.split()]
    message = refusal(capsys, *words)
    assert expected in message
    assert not re.search(r"\w=|HF[A-Z]|[a-z]_[a-z]", re.sub(r"/\S+", "", message))


def test_a_path_that_looks_like_an_argument_is_shown_as_it_is(saved, tmp_path, capsys):
    folder = shutil.copytree(saved("llama").path, tmp_path / "run tp=2 memory_budget ep")
    assert f"{folder} " in refusal(capsys, "convert", folder, folder)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Or use HFReader(path, verify=False).", "Or use --no-verify."),
        ('Say so with HFReader(path, revision="main").', "Say so with --revision main."),
        ("Copy it: dcp.save({}, storage_writer=HFWriter(copy, source=src)).", None),
        ("These differ:\n  tp=2 in memory_budget", None),
        ("The source has layers.0.ep and a/tp, in the vllm layout.", None),
        ("The format has no place for these stacks of experts, in 4 layers:", None),
        ("It has no experts: leave experts out.", "It has no experts: leave --experts out."),
        ("layers must be from 1 to 4.", "--layers must be from 1 to 4."),
    ],
)
def test_only_arguments_that_have_flags_are_rewritten(message, expected):
    flags = arguments.parser().parse_args(["convert", "a", "b"]).parser.flags
    assert with_flags(message, flags, []) == (expected or message)

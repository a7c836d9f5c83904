"""This module lists each parser's files and the calls that read them, which may raise only
`dcp_hf.Error`.
"""

import contextlib
import io
import os
import re
import shutil
import warnings
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import dcp_hf
from dcp_hf import cli
from fuzz.damage import Choices, damaged


def command(*arguments):
    """`{}` stands for the folder, and `{out}` for a new one."""

    def call(folder, seed):
        out = folder.with_name("out")
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            cli.main([each.format(folder, out=out, seed=seed) for each in arguments])

    return call


@cache
def _stored(seed):
    return {n: t for file in seed.rglob("*.safetensors") for n, t in load_file(file).items()}


def _weights(seed):
    """Returns empty tensors for the weights, in the shapes of their stored or quantized data."""
    weights = {n: t for n, t in _stored(seed).items() if n.endswith(("weight", "bias", "a", "b"))}
    return {n: torch.empty(t.shape) for n, t in weights.items() if not n.endswith("qweight")}


def load(folder, seed):
    dcp.load(_weights(seed), storage_reader=dcp_hf.HFReader(folder))


def load_as_stored(folder, seed):
    state, planner = dict(_stored(seed)), dcp_hf.HFLoadPlanner(layout="plain", allow_missing="*")
    state = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    dcp.load(state, storage_reader=dcp_hf.HFReader(folder), planner=planner)


def save_beside(folder, seed):
    dcp.save(_weights(seed), storage_writer=dcp_hf.HFWriter(folder.with_name("out"), source=folder))


def save_over(folder, seed):
    dcp.save({"a": torch.ones(2)}, storage_writer=dcp_hf.HFWriter(folder, overwrite=True))


def megatron_config(folder, seed):
    dcp_hf.megatron.config(folder, strict=False)


@cache
def _wrapped(seed):
    import peft

    from tests.support.saving import pretrained

    return peft.PeftModel.from_pretrained(pretrained(seed.with_name("model llama")), seed)


def load_adapter(folder, seed):
    planner = dcp_hf.HFLoadPlanner(model=_wrapped(seed), adapter="default")
    dcp.load(_wrapped(seed).state_dict(), storage_reader=dcp_hf.HFReader(folder), planner=planner)


VERIFY, PLAN = command("verify", "{}"), command("plan", "{}", "--tp", "2", "--save")
DECODE, DIFF = command("convert", "{}", "{out}", "--dtype", "bf16"), command("diff", "{}", "{seed}")
READERS = [VERIFY, DECODE, DIFF, load, load_as_stored, save_beside, save_over]
EXPORTS = [
    command("convert", "{}", "{out}", "--to", framework)
    for framework in ("megatron", "vllm", "mindspeed", "trtllm", "mindformers")
]
CUTS = [command("convert", "{}", "{out}", flag, "2") for flag in ("--layers", "--experts")]
BACK = [DECODE, command("convert", "{}", "{out}", "--to", "vllm")]
OVER = command("convert", "{seed}/../model llama", "{}", "--to", "vllm", "--overwrite")
# Globs over the seeds, over the files to damage in them, and the calls.
TARGETS = {
    "header": [
        ("quantized *", ["*.safetensors"], [VERIFY, DECODE, load, load_as_stored, EXPORTS[3]]),
        ("model llama", ["*.safetensors"], [*READERS, PLAN, *EXPORTS]),
        ("per rank", ["*.safetensors"], READERS),
        ("adapter", ["*.safetensors"], [VERIFY, load_adapter]),
        ("converted *llm", ["*.safetensors"], BACK),
    ],
    "ckpt": [("ckpt", ["*.ckpt"], [DECODE])],
    "index": [
        ("saved", ["*.index.json"], [*READERS, PLAN]),
        ("model [ld]*", ["*.index.json"], [*READERS, PLAN, *EXPORTS]),
        ("interrupted", ["*.index.json"], READERS),
    ],
    "config": [
        ("model *", ["config.json"], [VERIFY, PLAN, megatron_config, DECODE, load, save_beside]),
        ("model *", ["config.json"], [megatron_config, *EXPORTS, *CUTS]),
        ("quantized *", ["config.json"], [VERIFY, DECODE, load, EXPORTS[1], EXPORTS[3]]),
    ],
    "side": [
        ("saved", ["*.checksums.json"], [VERIFY, save_over]),
        ("interrupted", ["*/record.json", "*/created.json"], [VERIFY, load, save_over]),
        ("adapter", ["adapter_config.json"], [load_adapter]),
        ("quantized modelopt-fp8-side-file", ["hf_quant_config.json"], [DECODE, EXPORTS[3]]),
        ("converted *", ["dcp_hf_layout.json"], [*BACK, OVER]),
        ("converted m*", ["*/.metadata", "*/metadata.json", "*.pt", "*.distcp", "*.txt"], BACK),
    ],
}


@cache
def _keys():
    """Returns every word that the package has in quotes, and so every key that it may look for."""
    files = sorted(Path(dcp_hf.__file__).parent.rglob("*.py"))
    return sorted({key for f in files for key in re.findall(r'"([a-z_0-9]{3,40})"', f.read_text())})


@cache
def _matching(seeds, pattern):
    return sorted(seeds.glob(pattern))


@cache
def _files(seed):
    return sorted(str(path.relative_to(seed)) for path in seed.rglob("*") if path.is_file())


def run(target, data, seeds, scratch):
    """`scratch` must be on the file system of `seeds`, and is emptied."""
    choices = Choices(data)
    pattern, globs, calls = choices.pick([e for e in TARGETS[target] if _matching(seeds, e[0])])
    seed, call = choices.pick(_matching(seeds, pattern)), choices.pick(calls)
    names = [name for name in _files(seed) if any(fnmatch(name, glob) for glob in globs)]
    shutil.rmtree(scratch, ignore_errors=True)
    folder = shutil.copytree(seed, scratch / "in", copy_function=os.link)
    for _ in range(4):
        if choices and names:
            file = folder / choices.pick(names)
            content = damaged(file.name, file.read_bytes(), choices, _keys())
            file.unlink()
            file.write_bytes(content)
    with contextlib.suppress(dcp_hf.Error), warnings.catch_warnings(action="ignore"):
        try:
            call(folder, seed)
        except dcp.CheckpointException as failure:
            ((error, _),) = failure.failures.values()
            # As documented, DCP's default planner has its own word for a size that differs.
            if not str(error).startswith("Size mismatch between saved"):
                raise error from None

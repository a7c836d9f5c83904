"""Writes the sound folders that the fuzzer damages: `python -m fuzz.seeds OUT`."""

import shutil
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf
from dcp_hf.storage.record import Record
from harness import references
from tests.support import adapters, mindformers, models, zoo
from tests.support.saving import pretrained


def own_seeds(out):
    """Writes the folders that have an index, or side files of ours."""
    source = models.save(out / "model llama", "llama", num_hidden_layers=2).path
    dcp_hf.convert(source, out / "saved", max_shard_size="40KB")
    for framework, options in {
        "vllm": {"tp": 2},
        "trtllm": {"tp": 2},
        "megatron": {},
        "mindspeed": {"pp": 2},
    }.items():
        dcp_hf.convert(source, out / f"converted {framework}", to=framework, **options)

    deepseek = mindformers.write(out / "deepseek", mindformers.weights(layers=3))
    dcp_hf.convert(deepseek, out / "ckpt", to="mindformers", ckpt=True)

    # A save that died as it replaced the checkpoint.
    waiting = shutil.copytree(out / "saved", out / "interrupted" / ".dcp-hf-0" / "files")
    names = sorted(file.name for file in waiting.iterdir() if file.name != "config.json")
    (waiting.parent / "record.json").write_bytes(Record(names, ["model.safetensors"]).encode())
    (waiting.parent / "created.json").write_text("[]")


def main(out):
    transformers.logging.disable_progress_bar()
    own_seeds(out)
    for family in models.SETTINGS.keys() - {"llama"}:
        models.save(out / f"model {family}", family)
    for family in zoo.ZOO:
        zoo.save(out / f"model {family}", family)
    for case in references.generate(out / "references").iterdir():
        (case / "checkpoint").rename(out / f"quantized {case.name}")
    shutil.rmtree(out / "references")

    settings = {"target_modules": adapters.ATTENTION, "rank_pattern": {"o_proj": 2}, "r": 4}
    settings |= {"alpha_pattern": {"layers.1.*q_proj": 3}, "modules_to_save": ["norm"]}
    adapters.wrap(pretrained(out / "model llama"), default=settings).save_pretrained(
        out / "adapter"
    )
    writer = dcp.HuggingFaceStorageWriter(str(out / "per rank"), save_distributed=True)
    dcp.save({"a": torch.ones(4, 3), "b": torch.ones(2)}, storage_writer=writer)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

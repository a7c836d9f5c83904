"""`dcp-hf convert`."""

import argparse
import os
from contextlib import ExitStack
from dataclasses import Field, fields
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from dcp_hf.cli.findings import facts
from dcp_hf.cli.flags import flag_for
from dcp_hf.conversion import api
from dcp_hf.errors import human_size, listing
from dcp_hf.layouts.stacks import STACKS
from dcp_hf.quant.formats import FORMS
from dcp_hf.storage.reader import HFReader
from dcp_hf.storage.report import Report

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# A rank that is done waits for the slowest, which may have a terabyte to go.
_TIMEOUT = timedelta(days=1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    layouts = ["hf", *STACKS]
    parser.add_argument("dst", metavar="DST", help="a folder, or a URL of one")
    parser.add_argument("--to", choices=layouts, default="hf", help="the layout to write (hf)")
    parser.add_argument(
        "--from", dest="layout", choices=layouts, help="SRC's layout, if another program wrote it"
    )
    parser.add_argument(
        "--source", metavar="PATH", help="the Hugging Face checkpoint that SRC came from"
    )
    change = parser.add_mutually_exclusive_group()
    dtypes = [*_DTYPES, *_DTYPES.values()]
    change.add_argument("--dtype", choices=dtypes, help="dequantise, and cast to this dtype")
    change.add_argument("--quantize", choices=FORMS, help="quantise the linear layers")
    for flag, default, what in (
        ("max-shard-size", "5GB", "file"),
        ("memory-budget", "256MiB", "rank's buffers"),
    ):
        parser.add_argument(
            f"--{flag}", default=default, metavar="SIZE", help=f"of each {what} ({default})"
        )
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint in DST")
    parser.add_argument(
        "--no-verify", dest="verify", action="store_false", help="ignore the source's checksums"
    )
    group = parser.add_argument_group("options of the layouts in brackets")
    for field, stacks in _options().values():
        flag_for(group, field, f"{field.metadata['help']} [{', '.join(stacks)}]")


def convert(options: argparse.Namespace) -> Report | None:
    """The report of all ranks, on the first. Under torchrun, they share the work out."""
    with ExitStack() as stack:
        if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
            dist.init_process_group("gloo", timeout=_TIMEOUT)
            stack.callback(dist.destroy_process_group)
        report = api.convert(
            HFReader(options.src, revision=options.revision, verify=options.verify),
            options.dst,
            to=options.to,
            layout=options.layout,
            source=options.source and HFReader(options.source, verify=options.verify),
            dtype=_DTYPES.get(options.dtype, options.dtype),
            quantize=options.quantize,
            max_shard_size=options.max_shard_size,
            overwrite=options.overwrite,
            memory_budget=options.memory_budget,
            **{name: value for name, value in vars(options).items() if name in _options()},
        )
        return None if dist.is_initialized() and dist.get_rank() else report


def render(report: Report) -> str:
    changed = f"{len(report.inexact):,} of them quantised, dequantised or rounded"
    written = f"{human_size(report.bytes_needed)} in {report.seconds:.1f} s"
    lines = facts([("Tensors", f"{len(report.carried):,}, {changed}"), ("Written", written)])
    if report.unused:
        lines += ["", listing("Left out, since the layout has no use for them", report.unused)]
    return "\n".join(lines)


def _options() -> dict[str, tuple[Field[Any], list[str]]]:
    """Each layout's options, with the layouts that have them."""
    found: dict[str, tuple[Field[Any], list[str]]] = {}
    for name, stack in STACKS.items():
        for field in fields(stack.options_class):
            found.setdefault(field.name, (field, []))[1].append(name)
    return found

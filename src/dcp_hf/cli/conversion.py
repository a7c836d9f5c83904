"""This module is `dcp-hf convert`, which also starts a process group under torchrun."""

import argparse
import os
import shlex
from contextlib import ExitStack
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from dcp_hf.cli.arguments import DTYPES, layout_options
from dcp_hf.cli.findings import labeled_lines
from dcp_hf.conversion import api
from dcp_hf.dcp.reader import HFReader
from dcp_hf.engine.report import Report
from dcp_hf.errors import human_size, listing, printable
from dcp_hf.layouts.megatron.torch_dist.files import SWIFT
from dcp_hf.storage.credentials import scrub
from dcp_hf.storage.locations import takes_revision

# A rank that is done waits for the slowest, which may have a terabyte to go.
_TIMEOUT = timedelta(days=1)


def convert(options: argparse.Namespace) -> Report | None:
    """Runs the conversion. It returns all ranks' report on rank 0, and None on the others."""
    with ExitStack() as stack:
        if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
            dist.init_process_group("gloo", timeout=_TIMEOUT)
            stack.callback(dist.destroy_process_group)
        src, source = _readers(options)
        report = api.convert(
            src,
            options.dst,
            to=options.to,
            layout=options.layout,
            source=source,
            dtype=DTYPES.get(options.dtype, options.dtype),
            quantize=options.quantize,
            layers=options.layers,
            experts=options.experts,
            max_shard_size=options.max_shard_size,
            overwrite=options.overwrite,
            memory_budget=options.memory_budget,
            **{name: getattr(options, name) for name in layout_options() if name in options},
        )
        return None if dist.is_initialized() and dist.get_rank() else report


def _readers(options: argparse.Namespace) -> tuple[HFReader, HFReader | None]:
    """Returns the readers of SRC and `--source`. `--revision` is for the first to take one."""
    reader = partial(HFReader, verify=options.verify)
    if options.source is None:
        return reader(options.src, revision=options.revision), None
    if not takes_revision(options.src):
        return reader(options.src), reader(options.source, revision=options.revision)
    return reader(options.src, revision=options.revision), reader(options.source)


def render(report: Report, options: argparse.Namespace) -> str:
    """Returns the text that tells what was written and what was left out."""
    changed = f"{len(report.inexact):,} of them quantized, dequantized or rounded"
    written = f"{human_size(report.bytes_needed)} in {report.seconds:.1f} s"
    lines = labeled_lines(
        [("Tensors", f"{len(report.carried):,}, {changed}"), ("Written", written)]
    )
    if options.to == "megatron":
        lines += ["", *_megatron_usage(shlex.quote(scrub(options.dst).rstrip("/")))]
    if report.unused:
        lines += ["", listing("Left out, since the layout has no use for them", report.unused)]
    return "\n".join(lines)


def _megatron_usage(folder: str) -> list[str]:
    """Returns lines that tell how each trainer loads the folder, since ms-swift's path differs."""
    lines = (
        f"Megatron-LM       --load {folder}, or --pretrained-checkpoint {folder}",
        f"Megatron-Bridge   checkpoint.pretrained_checkpoint={folder}",
        f"ms-swift          --mcore_model {folder}/{SWIFT}, with the original as --model",
    )
    return list(map(printable, lines))

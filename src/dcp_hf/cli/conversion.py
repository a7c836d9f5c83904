"""`dcp-hf convert`: a save that has no model, and carries every tensor over from its source."""

import argparse
import os
import warnings
from contextlib import ExitStack
from datetime import timedelta

import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict_saver import save

from dcp_hf.cli.findings import facts
from dcp_hf.errors import Error, human_size
from dcp_hf.planners.save import HFSavePlanner
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.reader import HFReader
from dcp_hf.storage.report import Report
from dcp_hf.storage.writer import HFWriter

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# A rank that is done waits for the slowest, which may have a terabyte to go.
_TIMEOUT = timedelta(days=1)


def convert(options: argparse.Namespace) -> Report | None:
    """The report of all ranks, on the first. Under torchrun, they share the tensors out."""
    source = HFReader(options.src, revision=options.revision)
    # A save would take a folder with only a config for a source, and find nothing to carry.
    _ = Checkpoint(options.src, options.revision).names
    writer = HFWriter(
        options.dst,
        source=source,
        dtype=DTYPES.get(options.dtype, options.dtype),
        quantize=options.quantize,
        max_shard_size=options.max_shard_size,
        overwrite=options.overwrite,
        memory_budget=options.memory_budget,
    )
    with ExitStack() as stack:
        if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
            dist.init_process_group("gloo", timeout=_TIMEOUT)
            stack.callback(dist.destroy_process_group)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        try:
            saved = save({}, storage_writer=writer, planner=HFSavePlanner(carry=["*"]))
        except CheckpointException as failure:
            error, _ = next(iter(failure.failures.values()))
            if not isinstance(error, Error):
                raise
            raise Error(str(error).replace("overwrite=True", "--overwrite")) from None
        report: Report = saved.storage_data
        return None if dist.is_initialized() and dist.get_rank() else report


def render(report: Report) -> str:
    changed = f"{len(report.inexact):,} of them quantised, dequantised or rounded"
    written = f"{human_size(report.bytes_needed)} in {report.seconds:.1f} s"
    return "\n".join(
        facts([("Tensors", f"{len(report.carried):,}, {changed}"), ("Written", written)])
    )

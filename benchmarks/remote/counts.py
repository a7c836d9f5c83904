"""This module counts the S3 requests of a large job's load, in a dry run on sparse files.

`tests/engine/test_requests.py` shows that a dry run counts what a store then sees.
"""

import dcp_hf
from benchmarks import deepseek
from dcp_hf.cli.dry_run import DryRun
from dcp_hf.layouts.megatron.options import ParallelSizes

LABEL = "remote, requests, DeepSeek-V3 in FP8 on 1,024 Megatron ranks"


def report(scratch):
    folder = deepseek.write(scratch / "requests", deepseek.V3 | deepseek.FP8, 163, sparse=True)
    sizes = ParallelSizes(tp=2, pp=8, ep=64, etp=1, dp=64)
    plan = DryRun(dcp_hf.HFReader(folder, verify=False), sizes, "s3").load()
    needed = sum(rank.bytes_needed for rank in plan.ranks)
    moved = sum(rank.bytes_moved for rank in plan.ranks)
    print(
        f"\n{LABEL}\n  {plan.requests:,} requests, which fetch {moved / needed:.3f} x the "
        f"{needed / 1e12:.2f} TB needed",
        flush=True,
    )

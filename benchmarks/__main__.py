"""Times loads and saves of Llama-8B-shaped layers against bare I/O and torch. Needs Linux."""

import argparse
import os
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks import (
    cases,
    checkpoints,
    compression,
    conversions,
    quantized,
    remote,
    saves,
    scale,
    share,
    small_tensors,
    sync,
    training,
)
from benchmarks.race import show
from harness import worlds

LAYERS = 5
run = partial(worlds.run, seconds=None)
# Label: the number of shards, whether all are cut by rows, and the state of the page cache. The
# cases that need it as written come first, since the others evict it.
ONE_RANK = {
    "warm, TP=1": (1, False, "as written"),
    "warm, TP=2": (2, False, "as written"),
    "warm, TP=8": (8, False, "as written"),
    "warm, TP=2, read back": (2, False, "read back"),
    "cold, 16-way rows": (16, True, "cold"),
    "cold, 100 MB of rows": (22, True, "cold"),
    "cold, one rank of TP=8": (8, False, "cold"),
}
# Label: the number of shards, whether all are of rows, the model's dtype, and whether the cache is
# cold. At 256 ranks, the attention's shards are thinner than a block.
VERIFIED = {
    "warm, TP=1": (1, False, torch.bfloat16, False),
    "warm, TP=1, into fp32": (1, False, torch.float32, False),
    "warm, TP=2": (2, False, torch.bfloat16, False),
    "warm, TP=8": (8, False, torch.bfloat16, False),
    "warm, FSDP=8": (8, True, torch.bfloat16, False),
    "warm, FSDP=256": (256, True, torch.bfloat16, False),
    "cold, TP=1": (1, False, torch.bfloat16, True),
}


def loads(options, scratch):
    model = cache(lambda: checkpoints.write(Path(scratch, "model"), LAYERS))
    for label, case in ONE_RANK.items():
        if options.only in f"load, {label}":
            show(
                f"load, {label}", *run(1, cases.one_rank, model(), LAYERS, *case, options.rounds)[0]
            )
    summed = cache(lambda: checkpoints.with_checksums(model(), Path(scratch, "summed")))
    for name, case in VERIFIED.items():
        if options.only in (label := f"checksums, {name}"):
            (results,) = run(1, cases.verified, summed(), LAYERS, *case, options.rounds)
            on, off = (1e3 * results[each].seconds for each in ("verified", "not"))
            print(f"\n{label}\n  {on:.1f} ms, {on / off:.2f} x the {off:.1f} ms of verify=False")
    if options.only in (label := "load, warm, Megatron TP=2, two ranks"):
        show(label, *run(2, cases.megatron, model(), LAYERS, options.rounds)[0])
    if options.only in (label := 'load, memory beyond the parameters, memory_budget="32MiB"'):
        print(f"\n{label}")
        for layers in (1, 10):
            folder = checkpoints.write(Path(scratch, f"{layers} layers"), layers)
            ((growth, held),) = run(1, cases.memory, folder, layers)
            print(f"  {held / 1e6:6,.0f} MB of parameters: {growth / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "--folder", type=Path, default=Path(".bench"), help="on the disk to measure"
    )
    parser.add_argument("--rounds", type=int, default=15, help="turns of each contender")
    parser.add_argument("--only", default="", help="run the cases whose label contains this")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    worlds.preload(
        [
            "benchmarks.cases",
            "benchmarks.remote",
            "benchmarks.saves",
            "benchmarks.scale",
            "benchmarks.share",
            "benchmarks.small_tensors",
            "benchmarks.sync",
            "benchmarks.training",
        ]
    )
    print(f"torch {torch.__version__}, {len(os.sched_getaffinity(0))} cores; medians")

    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        loads(options, scratch)
        saves.report(options, Path(scratch))
        training.report(options, Path(scratch))
        small_tensors.report(options, Path(scratch))
        quantized.report(options, Path(scratch))
        compression.report(options, Path(scratch))
        conversions.report(options, Path(scratch))
        sync.report(options)
        scale.report(options, Path(scratch))
        share.report(options, Path(scratch))
        remote.report(options, Path(scratch))


if __name__ == "__main__":
    main()

"""This module times unquantized conversions in one process against a copy of the folder. Both end
synced to disk.
"""

import os
import shutil
from functools import partial

import dcp_hf
from benchmarks import checkpoints, deepseek
from benchmarks.race import peak_growth, race
from harness import worlds

LAYERS = 2
DENSE = {
    "hf": {},
    "megatron": {},
    "vllm": {},
    "vllm, TP=2": {"tp": 2},
    "vllm, TP=8": {"tp": 8},
    "trtllm, TP=2 x PP=2": {"tp": 2, "pp": 2},
}
# The last two transpose every expert.
SPARSE = {
    "vllm, EP=2": {"tp": 2, "ep": 2},
    "mindspeed, grouped": {"moe_grouped_gemm": True, "mla_mm_split": True},
    "mindformers": {},
}
TARGETS = DENSE | SPARSE
ONE_LAYER = deepseek.V3 | {
    "vocab_size": 1024,
    "num_hidden_layers": 1,
    "num_nextn_predict_layers": 0,
    "first_k_dense_replace": 0,
    "n_routed_experts": 6,
}


def _clear(out):
    shutil.rmtree(out, ignore_errors=True)
    os.sync()


def _copy(source, out):
    """Copies the folder in the kernel, as `cp` does, and syncs it."""
    for file in shutil.copytree(source, out).iterdir():
        with file.open("rb") as copied:
            os.fsync(copied.fileno())


def _convert(source, out, target, **options):
    to = target.partition(",")[0]
    return dcp_hf.convert(source, out, to=to, progress=False, **TARGETS[target], **options)


def timed(source, scratch, targets, back, rounds):
    out = scratch / "out"
    contenders = {"copy": partial(_copy, source, out)}
    contenders["copy, not synced"] = partial(shutil.copytree, source, out)
    contenders |= {f"to {target}": partial(_convert, source, out, target) for target in targets}
    for target in back:
        _convert(source, converted := scratch / target, target)
        contenders[f"from {target}"] = partial(_convert, converted, out, "hf")
    return race(contenders, rounds, partial(_clear, out))


def memory(source, out, target):
    _clear(out)
    return peak_growth(partial(_convert, source, out, target, memory_budget="32MiB"))


def report(options, scratch):
    run = partial(worlds.run, 1, seconds=None)
    scratch /= "conversions"
    for label, write, targets, back in (
        (
            "convert, time, Llama",
            partial(checkpoints.write, layers=LAYERS),
            DENSE,
            ["megatron", "vllm, TP=2"],
        ),
        (
            "convert, time, DeepSeek",
            partial(deepseek.write, config=ONE_LAYER, files=2, sparse=False),
            SPARSE,
            ["mindformers"],
        ),
    ):
        if options.only not in label:
            continue
        source = write(scratch / label)
        size = sum(file.stat().st_size for file in source.iterdir())
        (results,) = run(timed, source, scratch, targets, back, options.rounds)
        print(f"\n{label}: {size / 1e6:,.0f} MB")
        for name, result in sorted(results.items(), key=lambda each: each[1].seconds):
            ratio = result.seconds / results["copy"].seconds
            print(f"  {name:<28}{1e3 * result.seconds:7.1f} ms  {ratio:5.2f} x copy", flush=True)
    if options.only in (label := 'convert, memory, memory_budget="32MiB"'):
        print(f"\n{label}")
        for layers in (1, 6):
            source = checkpoints.write(scratch / f"{layers} layers", layers)
            grown = {
                t: run(memory, source, scratch / "out", t)[0] for t in ("megatron", "vllm, TP=2")
            }
            print(
                f"  {layers} layers: "
                + "; ".join(f"{t} {n / 1e6:.0f} MB" for t, n in grown.items())
            )
    shutil.rmtree(scratch, ignore_errors=True)

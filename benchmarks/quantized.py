"""This module times loads and conversions of quantized checkpoints, each in a process of
its own.
"""

import json
import os
import shutil
import warnings
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import dcp_hf
from benchmarks import checkpoints
from benchmarks.floor import floors
from benchmarks.race import counter, peak_growth, race
from dcp_hf.cli import main
from harness import worlds

warnings.filterwarnings("ignore", "torch.distributed is disabled")

LAYERS, BLOCK = 5, 128
# As gpt-oss-20b has them, in one of its layers.
EXPERTS, WIDTH = 32, 2880
STACKS = {"gate_up_proj": 2 * WIDTH, "down_proj": WIDTH}


def _write(folder, tensors, scheme):
    folder.mkdir()
    save_file(tensors, folder / "model-00001-of-00001.safetensors", {"format": "pt"})
    index = {"weight_map": dict.fromkeys(tensors, "model-00001-of-00001.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    os.sync()
    return folder


def write_fp8(folder):
    """Writes the linear layers of the other benchmarks' model in FP8."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    pool = 100 * torch.randn(checkpoints.HIDDEN * checkpoints.FFN + 2**16, generator=generator)
    pool = pool.clamp(-448, 448).to(torch.float8_e4m3fn)
    for name, (shape, _) in checkpoints.tensors(LAYERS).items():
        if "_proj" in name:
            start = int(torch.randint(2**16, (), generator=generator))
            tensors[name] = pool[start : start + shape[0] * shape[1]].view(shape).clone()
            grid = [size // BLOCK for size in shape]
            tensors[f"{name}_scale_inv"] = 1e-3 * torch.rand(grid, generator=generator)
    return _write(folder, tensors, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]})


def write_mxfp4(folder):
    random = partial(torch.randint, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensors = {}
    for name, outputs in STACKS.items():
        tensors[f"experts.{name}_blocks"] = random(256, (EXPERTS, outputs, WIDTH // 32, 16))
        tensors[f"experts.{name}_scales"] = random(115, 125, (EXPERTS, outputs, WIDTH // 32))
    return _write(folder, tensors, {"quant_method": "mxfp4"})


def _stored(folder):
    return load_file(next(folder.glob("*.safetensors")))


def _values(folder):
    """Returns bf16 tensors to load the checkpoint's weights into."""
    if folder.name == "mxfp4":
        shapes = {f"experts.{name}": (EXPERTS, WIDTH, size) for name, size in STACKS.items()}
    else:
        shapes = {n: shape for n, (shape, _) in checkpoints.tensors(LAYERS).items() if "_proj" in n}
    return {name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}


def _load(state, folder, reader=partial(dcp_hf.HFReader, progress=False)):  # noqa: B008
    dcp.load(state, storage_reader=reader(str(folder)), no_dist=True)


def fp8_to_bf16(folder, threads, rounds):
    torch.set_num_threads(threads)
    ours, theirs = _values(folder), _values(folder)
    reader = partial(dcp.QuantizedHuggingFaceStorageReader, target_dtype=torch.bfloat16)
    contenders = {"dcp-hf": partial(_load, ours, folder)} | {
        f"torch (thread_count={n})": partial(_load, theirs, folder, partial(reader, thread_count=n))
        for n in (1, 4)
    }
    checkpoints.warm(folder)
    results = race(contenders, rounds)
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    return results


def mxfp4_to_bf16(folder, threads, rounds):
    """Races transformers, which has the stored tensors in memory already and allocates
    its results.
    """
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.set_num_threads(threads)
    ours, theirs = _values(folder), {}
    stored = {name: tensor.clone() for name, tensor in _stored(folder).items()}

    def decode():
        for name in ours:
            theirs[name] = convert_moe_packed_tensors(
                stored[f"{name}_blocks"], stored[f"{name}_scales"]
            )

    checkpoints.warm(folder)
    results = race({"dcp-hf": partial(_load, ours, folder), "transformers": decode}, rounds)
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)
    return results


def bit_for_bit(folder, threads, rounds):
    torch.set_num_threads(threads)
    stored = _stored(folder)
    state = {name: torch.zeros_like(tensor) for name, tensor in stored.items()}
    _load(state, folder)
    assert all(
        torch.equal(state[n].view(torch.uint8), t.view(torch.uint8)) for n, t in stored.items()
    )
    reads = [(*place, state[name]) for name, place in checkpoints.extents(folder).items()]
    checkpoints.warm(folder)
    return race(floors(reads) | {"dcp-hf": partial(_load, state, folder)}, rounds)


def _memory(call):
    """Returns how far the call lifts the peak resident set, and how much of that is pages of files.

    Those are the code of torch and other libraries, which is paged in once and is not a buffer.
    """
    before = counter("status", "RssFile")
    return peak_growth(call), 1024 * (counter("status", "RssFile") - before)


def _in_megabytes(grown, code):
    return f"{grown / 1e6:.0f} MB, of which library code is {code / 1e6:.0f} MB"


def load_memory(folder, threads):
    torch.set_num_threads(threads)
    state, reader = _values(folder), partial(dcp_hf.HFReader, memory_budget="32MiB", progress=False)
    checkpoints.evict(folder)
    return _memory(partial(_load, state, folder, reader))


def convert_memory(source, out, flag, value):
    """Returns the `_memory` of a conversion, and the seconds that it takes."""
    shutil.rmtree(out, ignore_errors=True)
    report = out.with_suffix(".json")
    with report.open("w") as file:
        os.dup2(file.fileno(), 1)
    arguments = ["convert", str(source), str(out), flag, value, "--memory-budget=32MiB", "--json"]
    return _memory(partial(main, arguments)), json.loads(report.read_text())["seconds"]


def report(options, scratch):
    run, cores = partial(worlds.run, 1, seconds=None), len(os.sched_getaffinity(0))
    folders = {}

    def folder(kind):
        if kind not in folders:
            folders[kind] = {"fp8": write_fp8, "mxfp4": write_mxfp4}[kind](scratch / kind)
        return folders[kind]

    # The other decoders take seconds a turn. torchrun leaves torch one thread.
    few = max(1, options.rounds // 5)
    for what, kind, case, other, rounds in (
        ("FP8 to bf16", "fp8", fp8_to_bf16, "torch", few),
        ("MXFP4 to bf16", "mxfp4", mxfp4_to_bf16, "transformers", few),
        ("FP8 bit for bit", "fp8", bit_for_bit, "floor", options.rounds),
    ):
        for threads in (cores, 1):
            if options.only in (label := f"quantized, {what}, torch threads: {threads}"):
                (results,) = run(case, folder(kind), threads, rounds)
                ours, theirs = results["dcp-hf"].seconds, results[other].seconds
                ratio = (
                    f"{ours / theirs:.2f} x floor"
                    if other == "floor"
                    else f"{theirs / ours:.1f} x faster"
                )
                print(f"\n{label}\n  {results[other].variant:<36}{1e3 * theirs:7.1f} ms")
                print(f"  {'dcp-hf':<36}{1e3 * ours:7.1f} ms  {ratio}", flush=True)

    if options.only in (label := 'quantized, memory beyond the parameters, memory_budget="32MiB"'):
        print(f"\n{label}")
        for kind in ("fp8", "mxfp4"):
            grown = (run(load_memory, folder(kind), threads)[0] for threads in (cores, 1))
            print(f"  load {kind} to bf16: {_in_megabytes(*max(grown))}")
        plain, out = scratch / "bf16", scratch / "converted"
        schemes = ("fp8", "fp8-channel", "mxfp4", "mxfp8", "nvfp4", "int4")
        steps = [(plain, out, "--quantize", scheme) for scheme in schemes]
        for step in [(folder("fp8"), plain, "--dtype", "bf16"), *steps]:
            ((grown, seconds),) = run(convert_memory, *step)
            print(
                f"  convert {' '.join(step[2:])}: {_in_megabytes(*grown)}; {seconds:.1f} s",
                flush=True,
            )

"""This module times quantizing to INT4, NVFP4 and MXFP8 against compressed-tensors' own functions.

That library leaves it to llm-compressor to find the range of each group, so that is done here with
the calls that llm-compressor makes. Neither side builds a model.
"""

import os
import shutil
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import dcp_hf
from benchmarks import checkpoints
from benchmarks.race import race
from harness import worlds

# These have more scales than a save keeps between their two uses, as any large model has.
LAYERS = 3
PRESETS = {"int4": "W4A16", "nvfp4": "NVFP4A16", "mxfp8": "MXFP8"}


def weights(layers):
    generator, state = torch.Generator().manual_seed(0), {}
    pool = 0.02 * torch.randn(checkpoints.HIDDEN * checkpoints.FFN + 2**16, generator=generator)
    for name, (shape, _) in checkpoints.tensors(layers).items():
        if "_proj" in name:
            start = int(torch.randint(2**16, (), generator=generator))
            state[name] = pool[start : start + shape[0] * shape[1]].view(shape).bfloat16()
    return state


def compressed(state, quantize):
    """Yields the tensors that compressed-tensors stores, with their names."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(PRESETS[quantize], ["Linear"])
    format = infer_module_format(torch.nn.Linear, scheme)
    compressor = BaseCompressor.get_value_from_registry(format.value)
    for name, weight in state.items():
        groups, module = weight.unflatten(1, (-1, scheme.weights.group_size)), {"weight": weight}
        low, high = groups.amin(2), groups.amax(2)
        if quantize == "nvfp4":
            module["weight_global_scale"] = generate_gparam(low.min(), high.max())
        module["weight_scale"], _ = calculate_qparams(
            low, high, scheme.weights, module.get("weight_global_scale")
        )
        for suffix, tensor in compressor.compress(module, scheme).items():
            yield name.removesuffix("weight") + suffix, tensor


def to_files(folder, quantize, threads, rounds):
    """Both sides end with their files on the disk."""
    torch.set_num_threads(threads)
    state = weights(LAYERS)

    def ours():
        writer = dcp_hf.HFWriter(folder, quantize=quantize, progress=False)
        dcp.save(state, storage_writer=writer, no_dist=True)

    def theirs():
        folder.mkdir()
        save_file(dict(compressed(state, quantize)), folder / "model.safetensors")

    def clear():
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()

    return race({"dcp-hf": ours, "compressed-tensors": theirs}, rounds, clear, os.sync)


def in_memory(folder, quantize, threads, rounds):
    """Both sides return all the stored tensors."""
    torch.set_num_threads(threads)
    state, shapes = weights(1), {}

    def keep(side, pairs):
        shapes[side] = {name: (tensor.shape, tensor.dtype) for name, tensor in dict(pairs).items()}

    def ours():
        buckets = dcp_hf.export_weights(state, quantize=quantize)
        keep("ours", (pair for bucket in buckets for pair in bucket))

    contenders = {
        "dcp-hf": ours,
        "compressed-tensors": lambda: keep("theirs", compressed(state, quantize)),
    }
    results = race(contenders, rounds)
    assert shapes["ours"] == shapes["theirs"]
    return results


def report(options, scratch):
    run, cores = partial(worlds.run, 1, seconds=None), len(os.sched_getaffinity(0))
    # compressed-tensors takes seconds a turn. torchrun leaves torch one thread.
    rounds = max(1, options.rounds // 5)
    for what, case, counts in (("save", to_files, [cores]), ("export", in_memory, [cores, 1])):
        for quantize, threads in ((each, count) for each in PRESETS for count in counts):
            if options.only in (
                label := f"compression, {what} {quantize}, torch threads: {threads}"
            ):
                (results,) = run(case, scratch / "compressed", quantize, threads, rounds)
                ours, theirs = (results[each].seconds for each in ("dcp-hf", "compressed-tensors"))
                print(f"\n{label}\n  {'compressed-tensors':<36}{1e3 * theirs:7.1f} ms")
                ratio = f"{theirs / ours:.1f} x faster"
                print(f"  {'dcp-hf':<36}{1e3 * ours:7.1f} ms  {ratio}", flush=True)

"""This module has the loads that are measured. Each function runs in a process of its own."""

import math
import os
import warnings
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import dcp_hf
from benchmarks import checkpoints
from benchmarks.floor import direct_floors, floors
from benchmarks.race import peak_growth, race

warnings.filterwarnings("ignore", "torch.distributed is disabled|Apex is not installed")


def _play_rank(layers, ways, rows_only=False, dtype=torch.bfloat16):
    """Returns the state dict of the second of `ways` ranks, and each local tensor with its box."""
    cores, rank = len(os.sched_getaffinity(0)), min(1, ways - 1)
    torch.set_num_threads(cores)
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=rank, world_size=ways, store=FakeStore())
    mesh, state, shards = init_device_mesh("cpu", (ways,)), {}, {}
    for name, (shape, dim) in checkpoints.tensors(layers).items():
        dim = 0 if rows_only else dim
        box = [slice(0, size) for size in shape]
        if dim is not None:
            length = math.ceil(shape[dim] / ways)
            box[dim] = slice(rank * length, (rank + 1) * length)
        local = torch.ones([part.stop - part.start for part in box], dtype=dtype)
        placement = Replicate() if dim is None else Shard(dim)
        whole = {"shape": torch.Size(shape), "stride": torch.empty(shape, device="meta").stride()}
        state[name] = DTensor.from_local(local, mesh, [placement], **whole) if ways > 1 else local
        shards[name] = local, tuple(box), 0 if dim is None else rank
    return state, shards


def _verify(folder, shards):
    for name, (file, _) in checkpoints.extents(folder).items():
        local, box, _ = shards[name]
        with safe_open(file, "pt") as stored:
            assert torch.equal(local, stored.get_slice(name)[box].to(local.dtype)), name


def one_rank(folder, layers, ways, rows_only, cache, rounds):
    """Times one rank's load with the machine to itself. Returns the results and the bytes needed.

    `cache` is "as written", "read back" or "cold". A kernel may cache a file that has just been
    written in huge pages. One that is read back as a cold load reads it is in small pages.
    """
    state, shards = _play_rank(layers, ways, rows_only)
    extents = checkpoints.extents(folder)
    reads = [
        (extents[name][0], extents[name][1] + skipped * local.nbytes, local)
        for name, (local, _, skipped) in shards.items()
    ]

    def load(reader):
        dcp.load(state, storage_reader=reader(str(folder)), no_dist=True)

    contenders = floors(reads) | {"dcp-hf": partial(load, partial(dcp_hf.HFReader, progress=False))}
    contenders["torch"] = partial(load, dcp.HuggingFaceStorageReader)
    contenders["torch, thread_count=4"] = partial(
        load, partial(dcp.HuggingFaceStorageReader, thread_count=4)
    )
    evict, cold = partial(checkpoints.evict, folder), cache == "cold"
    if cache != "as written":
        evict()
    if cold:
        contenders |= direct_floors(reads)
    else:
        checkpoints.warm(folder, read_ahead=False)
    contenders["dcp-hf"]()
    _verify(folder, shards)
    results = race(contenders, rounds, evict if cold else lambda: None)
    return results, sum(local.nbytes for local, _, _ in shards.values())


def verified(folder, layers, ways, rows_only, dtype, cold, rounds):
    """Times one rank's load of a folder that has checksums, with and without verifying them."""
    state, shards = _play_rank(layers, ways, rows_only, dtype)

    def load(verify):
        reader = dcp_hf.HFReader(folder, verify=verify, progress=False)
        dcp.load(state, storage_reader=reader, no_dist=True)
        assert not (verify and reader.report.unverified)

    load(verify=True)
    _verify(folder, shards)
    contenders = {"verified": partial(load, verify=True), "not": partial(load, verify=False)}
    return race(contenders, rounds, partial(checkpoints.evict, folder) if cold else lambda: None)


def megatron(folder, layers, rounds):
    """Two real ranks load at once. A turn, with `state_dict` in it, ends when both are done."""
    from harness import cpu_megatron  # isort: skip  (its patches must come first)
    from benchmarks import bridge

    parallel = cpu_megatron.Parallel(tp=2, config={"params_dtype": torch.bfloat16, "bf16": True})
    (model,) = cpu_megatron.build(checkpoints.config(layers), parallel)
    model.bfloat16()
    # Each rank's floor reads its own half of the files' bytes.
    files = sorted(folder.glob("*.safetensors"), key=lambda file: -file.stat().st_size)
    reads, free = [], [(file, file.stat().st_size // 2) for file in files]
    at = dict.fromkeys(files, 0)
    for weight in model.parameters():
        rest = weight.detach().view(-1)
        for file, half in free:
            part, rest = rest.tensor_split([min(len(rest), (half - at[file]) // 2)])
            if len(part):
                reads.append((file, dist.get_rank() * half + at[file], part))
                at[file] += part.nbytes
        if len(rest):  # Both ranks hold the norms, so together they need a little more.
            reads.append((files[0], 0, rest))

    def load():
        reader = dcp_hf.HFReader(folder, progress=False)
        dcp.load(dcp_hf.megatron.state_dict(model), storage_reader=reader)

    contenders = floors(reads) | {"dcp-hf": load, "mbridge": bridge.loader(model, folder, layers)}
    load()
    ours = [weight.detach().clone() for weight in model.parameters()]
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    contenders["mbridge"]()
    assert all(map(torch.equal, ours, model.parameters()))
    del ours
    checkpoints.warm(folder)
    results = race(contenders, rounds, dist.barrier, dist.barrier)
    return results, sum(weight.nbytes for weight in model.parameters())


def memory(folder, layers):
    """Returns how far a first load lifts the peak resident set, and the parameters' bytes.

    The rank is one of TP=2 in fp32, so that every byte passes through the scratch buffers. The
    cache is cold, which is when a load uses the most threads, each with its buffer.
    """
    state, shards = _play_rank(layers, 2, dtype=torch.float32)
    checkpoints.evict(folder)
    reader = dcp_hf.HFReader(folder, memory_budget="32MiB", progress=False)
    growth = peak_growth(partial(dcp.load, state, storage_reader=reader, no_dist=True))
    _verify(folder, shards)
    return growth, sum(local.nbytes for local, _, _ in shards.values())

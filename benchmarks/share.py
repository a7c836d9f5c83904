"""This module times loads with `share=True` on 4 gloo ranks, and their planning for 1,024.

The ranks share one host's cores and page cache, where a message costs more than a read. So a disk
shows what sharing costs, and an object store what it saves.
"""

import json
import math
import shutil
import time
from functools import cache, partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import dcp_hf
from benchmarks import checkpoints, deepseek
from benchmarks.race import peak_growth, race
from dcp_hf.cli.dry_run import DryRun
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.load.local_plan import plan_load
from dcp_hf.sharing.global_plan import plan_share
from dcp_hf.sharing.load import find_wanted
from dcp_hf.sharing.rounds import plan_rounds
from dcp_hf.state_dict.detect import Detector
from dcp_hf.storage.wire import packed, unpacked
from harness import stores, worlds
from harness.proxy import proxied

WORLD, BUDGET = 4, 256 << 20
MESHES = {"TP=2 x DP=2": [[0, 1], [2, 3]], "TP=4": [[0, 1, 2, 3]]}
JOBS = {
    "Llama 70B, TP=8 x DP=128": ("70B", ParallelSizes(tp=8, dp=128)),
    "DeepSeek-V3, Megatron": ("V3", ParallelSizes(tp=2, pp=8, ep=64, etp=1, dp=64)),
    "DeepSeek-V3, FSDP2": ("V3", ParallelSizes(fsdp=1024)),
}
run = partial(worlds.run, seconds=None)


def _state(layers, ranks):
    mesh, state = DeviceMesh("cpu", ranks), {}
    for name, (shape, dim) in checkpoints.tensors(layers).items():
        shape = [n // len(ranks[0]) if at == dim else n for at, n in enumerate(shape)]
        placements = [Replicate(), Replicate() if dim is None else Shard(dim)]
        local = torch.zeros(shape, dtype=torch.bfloat16)
        state[name] = DTensor.from_local(local, mesh, placements)
    return state


def _load(state, path, **options):
    reader = dcp_hf.HFReader(path, progress=False, **options)
    dcp.load(state, storage_reader=reader)
    return reader.report


def timed(path, options, ranks, rounds):
    state, expected = _state(1, ranks), _state(1, ranks)
    load = partial(_load, path=path, storage_options=options)
    reports = {"alone": load(expected), "share=True": load(state, share=True)}
    assert all(torch.equal(state[name].to_local(), expected[name].to_local()) for name in state)
    del expected
    contenders = {"alone": partial(load, state), "share=True": partial(load, state, share=True)}
    return race(contenders, rounds, dist.barrier, dist.barrier), reports


def growth_of(folder, layers):
    state = _state(layers, MESHES["TP=4"])
    return peak_growth(partial(_load, state, folder, share=True, memory_budget="64MiB"))


def _size(layers):
    return sum(2 * math.prod(shape) for shape, _ in checkpoints.tensors(layers).values())


def _show(label, ranks):
    print(f"\n{label}: {_size(1) / 1e6:,.0f} MB")
    results = ranks[0][0]
    for name, result in sorted(results.items()):
        read, received = (
            sum(getattr(reports[name], field) for _, reports in ranks) / _size(1)
            for field in ("bytes_moved", "bytes_received")
        )
        print(
            f"  {name:<12}{1e3 * result.seconds:7.0f} ms"
            f"{result.seconds / results['alone'].seconds:6.2f} x alone   the ranks read "
            f"{read:.3f} x the checkpoint, and receive {received:.2f} x",
            flush=True,
        )


def _sparse(folder, config, shapes):
    """Writes a checkpoint of zeros, in one sparse file."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    config.save_pretrained(folder)
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        out.truncate(8 + len(text) + end)
    return folder


def _llama_70b(folder):
    sizes, tensors = {checkpoints.HIDDEN: 8192, checkpoints.FFN: 28672}, checkpoints.tensors(80)
    shapes = {name: [sizes.get(n, n) for n in shape] for name, (shape, _) in tensors.items()}
    shapes["model.embed_tokens.weight"] = shapes["lm_head.weight"] = [128256, 8192]
    config = checkpoints.config(80)
    config.update({"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64})
    config.update({"vocab_size": 128256, "tie_word_embeddings": False})
    return _sparse(folder, config, shapes)


@gc_paused()
def planned(folder, sizes):
    """Times each step of planning, with the pickling that the coordinator's takes."""
    job = DryRun(dcp_hf.HFReader(folder), sizes, "s3")
    checkpoint, catalog, model = job._checkpoint, job._catalog, job.model
    places, detector = [model.coordinates(rank) for rank in range(model.world)], Detector(catalog)
    sent, first = {}, None
    for place in dict.fromkeys(places):
        load = plan_load(catalog, detector.groups(model.items(place)), ["*"])
        started = time.process_time()
        wanted = find_wanted(checkpoint, catalog, load, BUDGET, torch.device("meta"))
        sent[place] = packed(wanted.needs)
        first = first or (wanted.sources, time.process_time() - started)

    started = time.process_time()
    needs = {each: unpacked(each) for each in set(sent.values())}
    plans = plan_share([needs[sent[place]] for place in places], BUDGET)
    replies = [packed(each) for each in {id(plan): plan for plan in plans}.values()]
    coordinator, started = time.process_time() - started, time.process_time()
    rounds = plan_rounds(unpacked(replies[0]), first[0], 0)
    seconds = first[1] + time.process_time() - started

    transfers = [each for current in rounds for step in current.steps for each in step]
    peers = len({each.receiver for each in transfers if each.sender == 0})
    out = sum(each.span.stop - each.span.start for each in transfers if each.sender == 0)
    received = sum(current.received(0) for current in rounds)
    return (
        f"  rank 0 plans in {seconds:.2f} s, and the coordinator in {coordinator:.2f} s, for "
        f"{len(checkpoint.names):,} tensors and {len(needs):,} distinct needs\n"
        f"  {plans[0].rounds:,} rounds; plans of up to {max(map(len, replies)) / 1e3:.0f} kB; "
        f"rank 0 receives {received / 1e9:.1f} GB, and sends {out / 1e9:.1f} GB to {peers} peers"
    )


def _report_s3(cases, folder, scratch, rounds):
    if not shutil.which("minio"):
        print("\nshare, S3: not measured, since minio is not on PATH; .ci/run installs it")
        return
    # MinIO bypasses the page cache, and behind a disk every contender would look alike.
    memory = Path("/dev/shm")
    roomy = memory.is_dir() and shutil.disk_usage(memory).free > 2e9
    with (
        stores.minio(memory if roomy else scratch) as root,
        proxied(root.fresh().upload(folder), latency=0.03) as place,
    ):
        for label, ranks in cases.items():
            _show(label, run(WORLD, timed, place.url, place.options, ranks, rounds))


def report(options, scratch):
    folder = cache(lambda: checkpoints.write(scratch / "shared", 1))
    # A turn of four ranks takes a second or so.
    rounds = -(-options.rounds // 4)
    for name, ranks in MESHES.items():
        if options.only in (label := f"share, warm disk, {name}"):
            _show(label, run(WORLD, timed, folder(), None, ranks, rounds))
    remote = {f"share, S3 at 30 ms, {name}": ranks for name, ranks in MESHES.items()}
    if wanted := {label: ranks for label, ranks in remote.items() if options.only in label}:
        _report_s3(wanted, folder(), scratch, rounds)
    if options.only in (label := 'share, memory beyond the parameters, memory_budget="64MiB"'):
        print(f"\n{label}")
        for layers in (1, 10):
            shapes = {name: shape for name, (shape, _) in checkpoints.tensors(layers).items()}
            zeros = _sparse(scratch / f"shared {layers}", checkpoints.config(layers), shapes)
            growth = max(run(WORLD, growth_of, zeros, layers))
            print(f"  {_size(layers) / 1e6:6,.0f} MB of parameters: {growth / 1e6:.0f} MB")

    @cache
    def sparse(model):
        if model == "70B":
            return _llama_70b(scratch / "shared 70B")
        return deepseek.write(scratch / "shared V3", deepseek.V3 | deepseek.FP8, 163, sparse=True)

    for name, (model, sizes) in JOBS.items():
        if options.only in (label := f"share, planning for 1,024 ranks, {name}"):
            print(f"\n{label}\n{run(1, planned, sparse(model), sizes)[0]}", flush=True)

"""This module times saves of about 1 GB by two real ranks at TP=2, synced to disk."""

import math
import os
import shutil
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

import dcp_hf
from benchmarks import checkpoints
from benchmarks.floor import direct_write_floors
from benchmarks.race import peak_growth, race
from dcp_hf.engine import write
from dcp_hf.storage.stores.posix import start_writeback
from harness import worlds

LAYERS = 2
_CHUNK = 8 << 20


def _dtensors(source):
    mesh, state = init_device_mesh("cpu", (2,)), {}
    for name, (shape, dim) in checkpoints.tensors(LAYERS).items():
        local = torch.empty(
            [n // 2 if d == dim else n for d, n in enumerate(shape)], dtype=torch.bfloat16
        )
        state[name] = DTensor.from_local(local, mesh, [Replicate() if dim is None else Shard(dim)])
    dcp.load(state, storage_reader=dcp_hf.HFReader(source, progress=False))
    return lambda: state, [tensor.to_local() for tensor in state.values()]


def _megatron(source):
    from harness import cpu_megatron

    parallel = cpu_megatron.Parallel(tp=2, config={"params_dtype": torch.bfloat16, "bf16": True})
    (model,) = cpu_megatron.build(checkpoints.config(LAYERS), parallel)
    state = partial(dcp_hf.megatron.state_dict, model.bfloat16())
    dcp.load(state(), storage_reader=dcp_hf.HFReader(source, progress=False))
    return state, [weight.detach() for weight in model.parameters()]


MODELS = {"DTensor": _dtensors, "Megatron": _megatron}


def _writer(source, out, **options):
    return dcp_hf.HFWriter(out, source=source, progress=False, **options)


def clear(out):
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()
    dist.barrier()


def _verify(source, out):
    saved = checkpoints.extents(out)
    for name, (file, _) in checkpoints.extents(source).items():
        with safe_open(file, "pt") as theirs, safe_open(saved[name][0], "pt") as ours:
            assert torch.equal(theirs.get_tensor(name), ours.get_tensor(name)), name


def own_file(tensors, out, *, eager):
    """Writes one file per rank, as the floor. If `eager`, it starts writeback after each chunk, as
    dcp-hf does.
    """
    with (out / str(dist.get_rank())).open("wb", buffering=0) as file:
        for tensor in tensors:
            memory = memoryview(tensor.view(-1).view(torch.uint8).numpy())
            for at in range(0, len(memory), _CHUNK):
                size = file.write(memory[at : at + _CHUNK])
                if eager:
                    start_writeback(file.fileno(), file.tell() - size, size)
        os.fsync(file.fileno())


def _without_direct_io(state, source, out):
    with mock.patch.object(write, "MIN_SAVE_BYTES", math.inf):
        dcp.save(state(), storage_writer=_writer(source, out))


def _sync_folder(out):
    for path in out.rglob("*.safetensors") if dist.get_rank() == 0 else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _consolidated(state, out):
    writer = dcp.HuggingFaceStorageWriter(
        str(out), save_distributed=True, enable_consolidation=True
    )
    dcp.save(state, storage_writer=writer)
    _sync_folder(out)


def _gathered(state, out):
    whole = {name: tensor.full_tensor() for name, tensor in state.items()}
    if dist.get_rank() == 0:
        save_file(whole, out / "model.safetensors")
    _sync_folder(out)


def timed(kind, source, out, rounds):
    """Times each contender's save until both ranks are done."""
    state, tensors = MODELS[kind](source)
    clear(out)
    contenders = {
        "floor": partial(own_file, tensors, out, eager=False),
        "eager floor": partial(own_file, tensors, out, eager=True),
        "dcp-hf": lambda: dcp.save(state(), storage_writer=_writer(source, out)),
        "dcp-hf, no direct I/O": partial(_without_direct_io, state, source, out),
    }
    if kind == "DTensor":
        contenders |= direct_write_floors(tensors, out / str(dist.get_rank()))
        contenders["torch, consolidated"] = partial(_consolidated, state(), out)
        contenders["gather to rank 0"] = partial(_gathered, state(), out)
    contenders["dcp-hf"]()
    _verify(source, out)
    return race(contenders, rounds, partial(clear, out), dist.barrier, "write_bytes")


def memory(kind, source, out, dtype):
    """Returns how far a process's first save lifts its peak resident set."""
    state, _ = MODELS[kind](source)
    clear(out)
    writer = _writer(source, out, memory_budget="32MiB", dtype=dtype)
    return peak_growth(lambda: dcp.save(state(), storage_writer=writer))


def stalled(kind, source, out, rounds):
    """Times how long `async_save` blocks. The round that does not count is the first save."""
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    # DCP's process logs every request. A rank's own failure is reported through a file.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    state, tensors = MODELS[kind](source)
    copies, futures = [tensor.clone() for tensor in tensors], []

    def start(how):
        writer = _writer(source, out)
        futures.append(dcp.async_save(state(), storage_writer=writer, async_checkpointer_type=how))

    def settle():
        while futures:
            futures.pop().result()
        clear(out)

    # The thread goes first, since a process moves the buffer into shared memory for good.
    results = {}
    for how in AsyncCheckpointerType:
        contenders = {"copy": lambda: list(map(torch.Tensor.copy_, copies, tensors))}
        results[how.value] = race(contenders | {"dcp-hf": partial(start, how)}, rounds, settle)
        settle()
        start(how)
        futures.pop().result()
        _verify(source, out)
    return results


def report(options, scratch):
    labels = {
        (case, kind): f"save, {case}, {kind} TP=2"
        for case in ("time", "memory", "async")
        for kind in MODELS
    }
    wanted = {key: label for key, label in labels.items() if options.only in label}
    if not wanted:
        return
    source, out = checkpoints.write(scratch / "source", LAYERS), scratch / "out"
    size = sum(file.stat().st_size for file in source.glob("*.safetensors"))
    run = partial(worlds.run, 2, seconds=None)
    for (case, kind), label in wanted.items():
        print(f"\n{label}: {size / 1e6:,.0f} MB", flush=True)
        if case == "time":
            ranks = run(timed, kind, source, out, options.rounds)
            floor, eager = (ranks[0][name].seconds for name in ("floor", "eager floor"))
            for name, result in sorted(ranks[0].items(), key=lambda each: each[1].seconds):
                written = sum(each[name].disk_bytes for each in ranks) / size
                print(
                    f"  {name:<24}{1e3 * result.seconds:7.1f} ms  {result.seconds / floor:5.2f} x "
                    f"floor  {result.seconds / eager:5.2f} x eager floor  wrote {written:.3f} x"
                )
        elif case == "memory":
            for dtype in (None, torch.float32):
                grown = ", ".join(f"{n / 1e6:.0f}" for n in run(memory, kind, source, out, dtype))
                print(f'  memory_budget="32MiB", dtype={dtype}: {grown} MB beyond the parameters')
        else:
            ranks = run(stalled, kind, source, out, options.rounds)
            for how in ranks[0]:
                copy, ours = (max(r[how][n].seconds for r in ranks) for n in ("copy", "dcp-hf"))
                print(f"  {how:<8} stalls {1e3 * ours:5.1f} ms  {ours / copy:4.2f} x one copy")

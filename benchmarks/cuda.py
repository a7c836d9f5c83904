"""This module times one rank's loads into a GPU from a warm cache, and its saves to a
synced disk.

The floor moves the same bytes through pinned buffers, with a thread and a stream for each. With
`--device cpu` the same code runs unpinned, which tries the benchmark and measures nothing of use.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file

import dcp_hf
from benchmarks import checkpoints, quantized
from benchmarks.race import race, show
from dcp_hf.storage.stores.posix import start_writeback
from harness import worlds

LAYERS, _CHUNK = 5, 8 << 20


class Pinned:
    """This is the floor, which moves bytes through pinned buffers. Each of `places` is a file, a
    position in it, and the tensor whose bytes lie there.
    """

    def __init__(self, places, threads):
        self._chunks = [
            (file, position + at, tensor.view(-1).view(torch.uint8)[at : at + _CHUNK])
            for file, position, tensor in places
            for at in range(0, tensor.nbytes, _CHUNK)
        ]
        self._cuda = places[0][2].is_cuda
        self._buffers = torch.empty((threads, _CHUNK), dtype=torch.uint8, pin_memory=self._cuda)

    def load(self):
        def move(descriptor, position, chunk, buffer):
            os.preadv(descriptor, [buffer.numpy()], position)
            chunk.copy_(buffer)

        self._run(move, os.O_RDONLY)

    def save(self):
        def move(descriptor, position, chunk, buffer):
            os.pwrite(descriptor, buffer.copy_(chunk).numpy(), position)
            start_writeback(descriptor, position, len(buffer))

        self._run(move, os.O_WRONLY | os.O_CREAT)

    def _run(self, move, flags):
        descriptors = {file: os.open(file, flags, 0o644) for file in {c[0] for c in self._chunks}}
        pending = iter(self._chunks)

        def work(buffer):
            with torch.cuda.stream(torch.cuda.Stream()) if self._cuda else nullcontext():
                for file, position, chunk in pending:
                    move(descriptors[file], position, chunk, buffer[: len(chunk)])

        with ThreadPoolExecutor(len(self._buffers)) as pool:
            list(pool.map(work, self._buffers))
        for descriptor in descriptors.values():
            os.close(descriptor)


def _floors(places, direction):
    counts = {2, min(16, len(os.sched_getaffinity(0)))}
    return {f"floor ({n} threads)": getattr(Pinned(places, n), direction) for n in counts}


def _race(contenders, device, rounds, before=lambda: None, after=lambda: None):
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None
    return race(contenders, rounds, lambda: (before(), wait()), lambda: (wait(), after()))


def _direct(state, folder, device):
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt", device=device) as stored:
            for name in stored.keys():  # noqa: SIM118  (It is no mapping.)
                state[name].copy_(stored.get_tensor(name))


def _load(state, reader):
    dcp.load(state, storage_reader=reader(), no_dist=True)


def _on(device, shapes):
    return {n: torch.zeros(s, dtype=torch.bfloat16, device=device) for n, (s, _) in shapes.items()}


def load(folder, device, rounds):
    state, theirs = (_on(device, checkpoints.tensors(LAYERS)) for _ in range(2))
    places = [(*place, theirs[name]) for name, place in checkpoints.extents(folder).items()]
    contenders = _floors(places, "load") | {
        "dcp-hf": partial(_load, state, partial(dcp_hf.HFReader, folder, progress=False)),
        "safetensors": partial(_direct, theirs, folder, device),
    }
    for count in (1, 4):
        reader = partial(dcp.HuggingFaceStorageReader, str(folder), thread_count=count)
        contenders[f"torch (thread_count={count})"] = partial(_load, theirs, reader)
    checkpoints.warm(folder)
    results = _race(contenders, device, rounds)
    assert all(torch.equal(state[name], theirs[name]) for name in state)
    return results, sum(tensor.nbytes for tensor in state.values())


def decode(folder, device, rounds):
    """Times an FP8 load that dequantizes. The floor only moves the quantized data and scales."""
    shapes = {name: each for name, each in checkpoints.tensors(LAYERS).items() if "_proj" in name}
    state, theirs, file = (
        _on(device, shapes),
        _on(device, shapes),
        next(folder.glob("*.safetensors")),
    )
    qdata = torch.empty(file.stat().st_size, dtype=torch.uint8, device=device)
    reader = partial(
        dcp.QuantizedHuggingFaceStorageReader, str(folder), target_dtype=torch.bfloat16
    )
    contenders = _floors([(file, 0, qdata)], "load") | {
        "dcp-hf": partial(_load, state, partial(dcp_hf.HFReader, folder, progress=False)),
        "torch": partial(_load, theirs, reader),
    }
    checkpoints.warm(folder)
    results = _race(contenders, device, max(1, rounds // 5))
    assert all(torch.equal(state[name], theirs[name]) for name in state)
    return results, len(qdata)


def save(folder, device, rounds):
    state, out = _on(device, checkpoints.tensors(LAYERS)), folder.with_name("saved")
    _direct(state, folder, device)
    places = [
        (out / f.name, at, state[name]) for name, (f, at) in checkpoints.extents(folder).items()
    ]

    def clear():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        os.sync()

    def through(writer):
        dcp.save(state, storage_writer=writer(), no_dist=True)

    contenders = _floors(places, "save") | {
        "dcp-hf": partial(through, partial(dcp_hf.HFWriter, out, source=folder, progress=False)),
        "torch": partial(through, partial(dcp.HuggingFaceStorageWriter, str(out))),
        "safetensors": partial(save_file, state, out / "model.safetensors"),
    }
    clear()
    contenders["dcp-hf"]()
    _direct(back := _on("cpu", checkpoints.tensors(LAYERS)), out, "cpu")
    assert all(torch.equal(back[name], state[name].cpu()) for name in state)
    results = _race(contenders, device, max(1, rounds // 2), clear, os.sync)
    shutil.rmtree(out)
    return results, sum(tensor.nbytes for tensor in state.values())


def report(options, scratch):
    for case, name, write in (
        (load, "bf16", partial(checkpoints.write, layers=LAYERS)),
        (decode, "fp8", quantized.write_fp8),
        (save, "bf16", partial(checkpoints.write, layers=LAYERS)),
    ):
        if options.only in (label := f"{options.device}, {case.__name__}"):
            folder = scratch / name if (scratch / name).exists() else write(scratch / name)
            (found,) = worlds.run(1, case, folder, options.device, options.rounds, seconds=None)
            show(label, *found)

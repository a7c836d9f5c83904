"""This module times a save until it is synced, and what an async save costs a training loop."""

import math
import os
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

import dcp_hf
from gpu.results import PASSED, Result
from gpu.timings import floors
from gpu.timings.model import Model
from gpu.timings.turns import figures, take_turns, timed

# HFWriter's default, so that the floor writes as many files.
_FILE_BYTES = 5e9


def _state(model: Model) -> dict[str, torch.Tensor]:
    return {name: model.value(name) for name in model.shapes}


def _emptied(model: Model, name: str) -> Path:
    shutil.rmtree(folder := model.folder.with_name(name), ignore_errors=True)
    folder.mkdir()
    # The next turn would otherwise pay for this deletion.
    os.fsync(descriptor := os.open(folder.parent, os.O_RDONLY))
    os.close(descriptor)
    return folder


def _writer(model: Model) -> dcp_hf.HFWriter:
    return dcp_hf.HFWriter(_emptied(model, "saved"), source=model.folder, progress=False)


def save(model: Model) -> Result:
    state, files = _state(model), math.ceil(model.nbytes / _FILE_BYTES)

    def ours() -> float:
        call = partial(dcp.save, state, storage_writer=_writer(model), no_dist=True)
        return timed(call, model.device)

    def floor(each: floors.Floor, divisor: int = 1) -> float:
        folder, size = _emptied(model, "saved"), model.nbytes // files // divisor
        return timed(
            partial(each.write, {f"{folder}/{n}": size for n in range(files)}), model.device
        )

    candidates = floors.settings(cached=False, small=model.nbytes < 1e9)
    tuned = floors.tuned(candidates, model.device, partial(floor, divisor=12))
    contenders = {name: partial(floor, each) for name, each in tuned.items()}
    times = take_turns(contenders | {"dcp-hf": ours}, seconds=25)
    model.check_folder(model.folder.with_name("saved"))
    return Result(PASSED, figures=figures(times))


def _launch_rate(device: torch.device, done: Callable[[], bool]) -> float:
    """Returns how many tiny kernels this thread launches in a second, until `done`."""
    counter, started = torch.zeros((), dtype=torch.int64, device=device), time.perf_counter()
    while True:
        for _ in range(100):
            counter.add_(1)
        if done():
            return int(counter) / (time.perf_counter() - started)


def async_save(model: Model) -> Result:
    """The stall lasts until the call has returned and the device has changed the weights.

    So it includes a snapshot that the call only queues. The floor makes the same change.
    """
    state, device, rates = _state(model), model.device, []
    weights = list(state.values())
    rows = [weight[-1:] for weight in weights]
    host = torch.empty(model.nbytes // 2, dtype=torch.bfloat16, pin_memory=device.type != "cpu")
    copies = host.split([weight.numel() for weight in weights])

    def change() -> None:
        """Negates one row of each weight, which takes almost no time and undoes itself."""
        torch._foreach_neg_(rows)

    def copy() -> None:
        for weight, each in zip(weights, copies, strict=True):
            each.copy_(weight.view(-1), non_blocking=True)
        change()

    def floor() -> float:
        seconds = timed(copy, device)
        change()
        return seconds

    def ours() -> float:
        writer = _writer(model)
        until = time.perf_counter() + min(0.5, model.nbytes / 1e9)
        alone = _launch_rate(device, lambda: time.perf_counter() > until)
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        future = dcp.async_save(state, storage_writer=writer, no_dist=True)
        change()
        rows[0].sum().item()  # It waits for the current stream, as the next training step would.
        seconds = time.perf_counter() - started
        rates.append(_launch_rate(device, future.done) / alone)
        future.result()
        change()
        return seconds

    times = take_turns({"floor": floor, "dcp-hf": ours}, seconds=20, rounds=2)
    print("   launch rates:", *(f"{rate:.0%}" for rate in rates))
    model.check_folder(folder := model.folder.with_name("saved"))
    shutil.rmtree(folder)
    return Result(PASSED, figures=figures(times) | {"rate": statistics.median(rates[1:])})

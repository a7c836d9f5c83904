"""This module times loads from a warm or a cold page cache."""

import os
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from gpu.results import PASSED, Result
from gpu.timings import floors, peers
from gpu.timings.model import Model
from gpu.timings.turns import Call, figures, take_turns, timed, typical

# The tuned floors for a cold and for a warm cache. They serve every checkpoint.
_floors: dict[bool, dict[str, floors.Floor]] = {}


def _evict(model: Model) -> None:
    for file in model.files:
        with Path(file).open("rb") as handle:
            os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _sizes(model: Model, divisor: int = 1) -> dict[str, int]:
    return {file: Path(file).stat().st_size // divisor for file in model.files}


def _warm(model: Model) -> None:
    floors.Floor(floors.Setting(8, 1, direct=False), torch.device("cpu")).read(_sizes(model))


def _disk_bytes() -> int | None:
    """Returns how much this process has fetched from storage, if the kernel counts that."""
    counters = Path("/proc/self/io")
    lines = counters.read_text().splitlines() if counters.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith("read_bytes")), None)


def _turn(model: Model, cold: bool, call: Call) -> float:
    if cold:
        _evict(model)
    return timed(call, model.device)


def _checked_turn(model: Model, cold: bool, state: dict, views: dict, call: Call) -> float:
    for tensor in state.values():
        tensor.fill_(torch.nan)
    seconds = _turn(model, cold, call)
    for name, tensor in views.items():
        model.check(name, tensor)
    return seconds


def peer(name: str, model: Model, cold: bool) -> Result:
    state, views = model.allocate()
    ways = list(peers.LOADERS[name](model, views, cold).items())[: 1 if cold else None]
    if not cold:
        _warm(model)
    turn = partial(_checked_turn, model, cold, state, views)
    times = take_turns({way: partial(turn, call) for way, call in ways}, seconds=5)
    return Result(PASSED, figures={"seconds": min(map(typical, times.values()))})


def ours(model: Model, cold: bool) -> Result:
    import dcp_hf  # The other loaders' processes do without it.

    if model.kind == "MoE":
        # Stacked experts are transformers' layout, and a job that has them has imported this.
        import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    reader_class, (state, views) = dcp_hf.HFReader, model.allocate()

    def load() -> None:
        dcp.load(state, storage_reader=reader_class(model.folder, progress=False), no_dist=True)

    def floor(each: floors.Floor, divisor: int = 1) -> float:
        return _turn(model, cold, partial(each.read, _sizes(model, divisor)))

    if not cold:
        _warm(model)
    if cold not in _floors:
        candidates = floors.settings(cached=not cold, small=model.nbytes < 1e9)
        _floors[cold] = floors.tuned(
            candidates, model.device, partial(floor, divisor=1 + 11 * cold)
        )
    contenders = {"dcp-hf": partial(_checked_turn, model, cold, state, views, load)}
    contenders |= {name: partial(floor, each) for name, each in _floors[cold].items()}
    before = _disk_bytes()
    times = take_turns(contenders, seconds=16 if cold else 8, rounds=1 if cold else 3)

    note = ""
    if before is not None:
        fetched = (_disk_bytes() - before) / model.nbytes / sum(map(len, times.values()))
        if fetched < 0.9 if cold else fetched > 0.1:
            note = (
                f"The cache was not {'cold' if cold else 'warm'}: {fetched:.0%} came from the disk."
            )
    return Result(PASSED, note, figures(times))

"""This module times contenders in turns, for as many rounds as a few seconds allow."""

import statistics
import time
from collections.abc import Callable

import torch

Call = Callable[[], object]
_MOST_ROUNDS = 6


def timed(call: Call, device: torch.device) -> float:
    """Returns the seconds until the call has returned and the device has finished its work."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    started = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - started


def take_turns(
    contenders: dict[str, Callable[[], float]], seconds: float, rounds: int = 1
) -> dict[str, list[float]]:
    """Returns the times that the contenders return, in `rounds` and then in those that fit."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    started = time.perf_counter()
    for done in range(1, _MOST_ROUNDS + 1):
        for name, contender in contenders.items():
            times[name].append(contender())
        if done >= rounds and (time.perf_counter() - started) * (done + 1) / done > seconds:
            break
    for name, taken in times.items():
        print(f"   {name}:", *(f"{each:.3f}" for each in taken))
    return times


def typical(times: list[float]) -> float:
    """Returns the median, without the first turn if there are others."""
    return statistics.median(times[1:] or times)


def figures(times: dict[str, list[float]]) -> dict[str, float]:
    """Returns dcp-hf's times, and that of the fastest other contender as the floor."""
    floor = min(typical(taken) for name, taken in times.items() if name != "dcp-hf")
    return {"seconds": typical(times["dcp-hf"]), "first": times["dcp-hf"][0], "floor": floor}

"""Times contenders in turns, so that a drift in the machine's speed falls on all alike."""

import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    """A `Result` has one contender's medians over the rounds."""

    variant: str
    seconds: float
    disk_bytes: float


def counter(file, field):
    """Returns a number from one of this process's files under /proc."""
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def peak_growth(call):
    """Returns how far the call lifts this process's resident set, at its highest."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = counter("status", "VmRSS")
    call()
    return 1024 * (counter("status", "VmHWM") - before)


def race(contenders, rounds, before=lambda: None, after=lambda: None, traffic="read_bytes"):
    """Returns the result of each contender's fastest variant. A contender's name is what stands
    before a bracket.

    `before` is not timed and `after` is. One round comes first that does not count.
    """
    samples = {name: [] for name in contenders}
    shuffler = random.Random(0)
    for _ in range(1 + rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            before()
            disk, start = counter("io", traffic), time.perf_counter()
            contenders[name]()
            after()
            samples[name].append((time.perf_counter() - start, counter("io", traffic) - disk))
    results = [
        Result(name, *map(statistics.median, zip(*taken[1:], strict=True)))
        for name, taken in samples.items()
    ]
    slowest_first = sorted(results, key=lambda result: -result.seconds)
    return {result.variant.split(" (")[0]: result for result in slowest_first}


def show(label, results, needed):
    floor = results["floor"].seconds
    print(f"\n{label}: {needed / 1e6:,.0f} MB needed")
    for result in sorted(results.values(), key=lambda result: result.seconds):
        disk = result.disk_bytes / needed
        print(
            f"  {result.variant:<36}{1e3 * result.seconds:7.1f} ms  {result.seconds / floor:5.2f} x"
            + (f" floor   disk {disk:.2f} x needed" if disk > 0.01 else " floor"),
            flush=True,
        )

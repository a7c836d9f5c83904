"""This module prints a run's results: each part that is no timing, and then each target."""

from collections import Counter

from gpu import parts, results
from gpu.results import FAILED, NOT_RUN, PASSED, Result

MET, MISSED, NOT_JUDGED = "met", "MISSED", "not judged"
# The targets are for a checkpoint of at least this size, on a GPU.
GIGABYTES = 7
_OVER_READS = "over bare reads through pinned buffers"
# Each has its label, its part and case, and the most that its ratio to the floor may be.
_RATIOS = [
    *(
        (f"{cache} load, {model}, {_OVER_READS}", f"{cache} loads", f"{cache} {model}", 1.15)
        for cache in ("warm", "cold")
        for model in parts.MODELS
    ),
    ("FP8 into bf16, over moving the stored bytes", "warm loads", "warm FP8", 1.25),
    ("save, over bare writes through pinned buffers", "saves", "save dense", 1.25),
    ("async stall, over one copy to pinned memory", "saves", "async dense", 1.1),
]
_LAUNCH_RATE = 0.9
Results = dict[str, dict[str, Result]]


def _problems(found: Results) -> list[str]:
    """Returns a line for each reason for which cases failed or did not run."""
    cases: dict[tuple[str, str], list[str]] = {}
    for part, outcome in found.items():
        for case, result in outcome.items():
            if result.status != PASSED:
                name = part if case == part else f"{part}: {case.rpartition('::')[2]}"
                cases.setdefault((result.status, result.note.split("\n")[0]), []).append(name)
    lines = [
        f"{status}: {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}: {note}"[:200]
        for (status, note), names in sorted(cases.items())
    ]
    return lines[:20] + ["The log has more."] * (len(lines) > 20)


def _peers(found: Results, part: str, case: str) -> dict[str, Result]:
    """Returns each other loader's result in this case."""
    chosen = {}
    for peer in parts.PEERS:
        own = found[f"{part}, {peer}"][case]
        # Direct I/O, which several use by default, ignores the cache. It is timed only once, cold.
        cold = found[f"cold loads, {peer}"][case.replace("warm", "cold")]
        both = own.status == cold.status == PASSED
        chosen[peer] = min(own, cold, key=lambda each: each.figures["seconds"]) if both else own
    return chosen


def _targets(found: Results, judged: bool) -> list[tuple[str, str, str, str, str]]:
    """Returns each target's label, bound, measured ratio, verdict and details."""
    rows = []

    def verdict(met: bool, ours: Result) -> str:
        # A timing has a note if it is not what it was meant to be.
        return NOT_JUDGED if not judged or ours.note else MET if met else MISSED

    for label, part, case, most in _RATIOS:
        ours = found[f"{part}, dcp-hf"][case]
        seconds, floor, first, rate = map(ours.figures.get, ("seconds", "floor", "first", "rate"))
        if ours.status == PASSED:
            details = f"{seconds:.2f} s, first {first:.2f} s, floor {floor:.2f} s. {ours.note}"
            ratio = f"{seconds / floor:.2f}"
            rows.append(
                (label, f"<= {most}", ratio, verdict(seconds <= most * floor, ours), details)
            )
        else:
            rows.append((label, f"<= {most}", "", ours.status, ""))

        if label.endswith(_OVER_READS):
            peers = _peers(found, part, case)
            times = {p: each.figures["seconds"] for p, each in peers.items() if each.figures}
            details = ", ".join(
                f"{p} {times[p]:.2f} s" if p in times else f"{p} {peers[p].status}" for p in peers
            )
            ratio, status = "", results.worst([ours, *peers.values()]).status
            if seconds and times:
                ratio, ahead = f"{seconds / min(times.values()):.2f}", seconds < min(times.values())
                # One faster loader decides it, but being ahead takes them all.
                status = verdict(ahead, ours) if status == PASSED or not ahead else status
            rows.append(("  over the fastest other loader", "< 1", ratio, status, details))
        if case.startswith("async"):
            status = ours.status if rate is None else verdict(rate >= _LAUNCH_RATE, ours)
            shown = "" if rate is None else f"{rate:.0%}"
            rows.append(
                ("  kernel launch rate meanwhile", f">= {_LAUNCH_RATE:.0%}", shown, status, "")
            )
    return rows


def show(found: Results, judged: bool) -> int:
    """Prints the table, and returns the exit status."""
    print("", *_problems(found), "", sep="\n")
    for part, outcome in sorted(found.items(), key=lambda each: each[0].lower()):
        if not part.startswith(("warm loads", "cold loads", "saves")):
            counts = Counter(result.status for result in outcome.values())
            print(
                f"{part:<38}" + ", ".join(f"{n} {status}" for status, n in sorted(counts.items()))
            )
    rows = _targets(found, judged)
    print()
    for label, bound, ratio, status, details in [("", "target", "ratio", "", ""), *rows]:
        print(f"{label:<58}{bound:>7}{ratio:>7}  {status:<11} {details}".rstrip())
    if not judged:
        print(f"The targets are for a GPU, and a checkpoint of {GIGABYTES} GB or more.")
    statuses = {row[3] for row in rows} | {r.status for o in found.values() for r in o.values()}
    return 1 if statuses & {FAILED, MISSED} else 3 if statuses & {NOT_RUN, NOT_JUDGED} else 0

"""This module carries results from a part's processes to the table, as lines of JSON."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

PASSED, NOT_RUN, FAILED = "passed", "not run", "FAILED"
_WORST_LAST = [PASSED, NOT_RUN, FAILED]


class NotRun(Exception):
    """A case raises `NotRun` if this machine lacks what it needs."""


@dataclass(frozen=True)
class Result:
    """A `Result` is the outcome of one case, with what it measured if it is a timing."""

    status: str
    note: str = ""
    figures: dict[str, float] = field(default_factory=dict)


# It is recorded when a case starts, and stands if the process dies.
UNFINISHED = Result(FAILED, "it did not finish")


def record(case: str, result: Result) -> None:
    with Path(os.environ["RESULTS"]).open("a") as lines:
        lines.write(json.dumps([case, asdict(result)]) + "\n")


def attempt(case: str, call: Callable[[], Any]) -> None:
    """Runs a case and records its outcome. `call` may return a `Result`, or a note."""
    record(case, UNFINISHED)
    print(f"-- {case}", flush=True)
    try:
        outcome = call()
        result = outcome if isinstance(outcome, Result) else Result(PASSED, outcome or "")
    except NotRun as reason:
        result = Result(NOT_RUN, str(reason))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # DCP's CheckpointException is no Exception.
        traceback.print_exc(file=sys.stdout)
        last = str(error).strip().rpartition("\n")[2]
        result = Result(FAILED, f"{type(error).__name__}: {last}")
    print(f"   {result.status} {result.note} {result.figures or ''}", flush=True)
    record(case, result)


def read(file: Path) -> dict[str, Result]:
    """Returns the last result of each case."""
    # A process that was killed may have left half a line.
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {case: Result(**result) for case, result in map(json.loads, lines)}


def worst(results: list[Result]) -> Result:
    return max(results, key=lambda result: _WORST_LAST.index(result.status))

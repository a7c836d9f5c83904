"""This module runs parts, each in processes of its own, until a deadline."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpu import packages, results
from gpu.results import FAILED, NOT_RUN, PASSED, Result


@dataclass(frozen=True)
class Part:
    """A `Part` is a Python command that records a result for each of its cases.

    It finds the file to record in as `$RESULTS`. If it has no `cases` it may name its own, and
    if it names none its exit status is its result.
    """

    name: str
    arguments: list[str]
    # The limit in a run of ten minutes. Other runs scale it.
    seconds: float
    cases: tuple[str, ...] = ()
    ranks: int = 1
    environment: dict[str, str] = field(default_factory=dict)
    # The name of an earlier part that must have passed.
    after: str | None = None
    # Why this machine cannot run it.
    impossible: str | None = None


class Runner:
    """A `Runner` gathers the results of the parts that it runs, and their output in one log."""

    def __init__(self, minutes: float, log: Path, scratch: Path) -> None:
        self.results: dict[str, dict[str, Result]] = {}
        self._log, self._scratch, self._scale = log, scratch, minutes / 10
        self._started = time.monotonic()
        # The rest is for deleting the checkpoints.
        self._deadline = self._started + 57 * minutes
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def stop(self) -> None:
        """Ends the parts that are running, and starts no other."""
        self._stopped.set()

    def skip(self, part: Part, reason: str) -> None:
        self.results[part.name] = dict.fromkeys(part.cases or [part.name], Result(NOT_RUN, reason))

    def run(self, part: Part) -> None:
        started = time.monotonic()
        earlier = self.results[part.after].values() if part.after else ()
        if part.impossible:
            self.skip(part, part.impossible)
        elif any(result.status != PASSED for result in earlier):
            self.skip(part, f'it needs "{part.after}"')
        elif started >= self._deadline or self._stopped.is_set():
            self.skip(part, "no time was left")
        else:
            with tempfile.TemporaryDirectory(dir=self._scratch) as name:
                until = min(self._deadline, started + self._scale * part.seconds)
                failure = self._execute(part, Path(name), until)
                self.results[part.name] = _outcome(part, Path(name), failure)
                output = Path(name, "output").read_text(errors="replace")
            now, status = (
                time.monotonic(),
                results.worst([*self.results[part.name].values()]).status,
            )
            line = f"{now - self._started:4.0f} s  {part.name}: {status}, in {now - started:.0f} s"
            with self._lock, self._log.open("a") as log:
                log.write(f"\n==== {line}\n{output}")
                print(line, flush=True)

    def _execute(self, part: Part, folder: Path, until: float) -> str | None:
        """Runs the part's processes, and returns what went wrong with them."""
        processes = []
        try:
            with (folder / "output").open("a") as output:
                for rank in range(part.ranks):
                    own = {"RANK": rank, "WORLD_SIZE": part.ranks, "RESULTS": folder / f"{rank}"}
                    environment = part.environment | {k: str(v) for k, v in own.items()}
                    process = subprocess.Popen(
                        [sys.executable, "-u", "-X", "faulthandler", *part.arguments],
                        cwd=packages.ROOT,
                        env=os.environ | environment,
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        process_group=0,
                    )
                    processes.append(process)
            while True:
                codes = [process.poll() for process in processes]
                if code := next(filter(None, codes), 0):
                    last = (folder / "output").read_text(errors="replace").strip().split("\n")[-1]
                    return f"exit status {code}: {last}"
                if None not in codes:
                    return None
                if time.monotonic() > until or self._stopped.wait(0.05):
                    return "stopped at its time limit"
        finally:
            for process in processes:
                # Its group has its children too, such as the process of an async save.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _outcome(part: Part, folder: Path, failure: str | None) -> dict[str, Result]:
    """A case has passed only if every rank says so, and a failure of the processes always shows."""
    ranks = [results.read(folder / f"{rank}") for rank in range(part.ranks)]
    unreached = Result(NOT_RUN, "the part ended before it")
    outcome = {
        case: results.worst([recorded.get(case, unreached) for recorded in ranks])
        for case in part.cases or ranks[0]
    }
    if failure and results.UNFINISHED in outcome.values():
        ended = Result(FAILED, failure)
        return {
            case: ended if each == results.UNFINISHED else each for case, each in outcome.items()
        }
    if failure and all(result.status != FAILED for result in outcome.values()):
        return outcome | {part.name: Result(FAILED, failure)}
    return outcome or {part.name: Result(PASSED)}

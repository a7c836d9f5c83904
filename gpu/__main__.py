"""Checks and times dcp-hf on a GPU, and prints a table last. It needs torch and transformers.

The exit status is 0 if all passed and every target was met, 1 if something failed or a target was
missed, and 3 if neither happened but something was not run or not judged.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu import packages, parts, table, transformer_engine
from gpu.runner import Part, Runner

_MACHINE = """
import os, sys, torch
gpus, cores = torch.cuda.device_count(), len(os.sched_getaffinity(0))
if sys.argv[1] == "cuda" and not gpus:
    sys.exit(f"torch {torch.__version__} sees no GPU.")
device = f"{gpus} x {torch.cuda.get_device_name()}" if sys.argv[1] == "cuda" else "no GPU"
one, two = ("NCCL" if sys.argv[1] == "cuda" and gpus >= ranks else "gloo" for ranks in (1, 2))
print(f"{device}, {cores} cores, torch {torch.__version__}. One rank uses {one}, and two {two}")
"""


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries this script")
    add("--gigabytes", type=float, default=table.GIGABYTES, help="of each checkpoint, at least")
    add("--folder", type=Path, default=packages.HOME, help="on the disk to measure")
    add("--log", type=Path, default=packages.HOME / "log.txt", help="gets all output")
    add("--minutes", type=float, default=10, help="what has not run by then shows as not run")
    add("--only", type=re.compile, default="", help="run the parts whose names match this regex")
    add("--no-install", action="store_true", help="use only the packages that are there")
    add(
        "--pack",
        metavar="PYTHON",
        help="instead, fill .gpu/pack for a machine without network access that has this version "
        "of Python, such as 3.12",
    )
    options = parser.parse_args()
    if options.pack is not None and not re.fullmatch(r"3\.\d+", options.pack):
        parser.error("--pack takes a version of Python, such as 3.12")
    if not (options.gigabytes > 0 and options.minutes > 0):
        parser.error("--gigabytes and --minutes must be positive")
    return options


def _run(options: argparse.Namespace, runner: Runner, scratch: Path) -> None:
    device = options.device
    build, later = parts.build(device), parts.transformer_engine_checks(device)
    checks, (writing, timings) = (
        parts.checks(device),
        parts.timings(device, options.gigabytes, scratch),
    )
    chosen = [part for part in (*checks, *later, *timings) if options.only.search(part.name)]
    if not chosen:
        names = "\n  ".join(part.name for part in (*checks, *later, *timings))
        raise SystemExit(f"--only matches none of the parts:\n  {names}")
    wanted = {part.name for part in chosen} | {part.after for part in chosen}

    def run(part: Part) -> None:
        runner.run(part) if part.name in wanted else runner.skip(part, "--only left it out")

    if not options.no_install:
        runner.run(parts.installation())
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
        try:
            building = [pool.submit(run, build)] if build else []
            running = [pool.submit(run, part) for part in (writing, *checks)]
            for future in building:
                future.result()
            for future in running + [pool.submit(run, part) for part in later]:
                future.result()
        except BaseException:
            runner.stop()
            raise
    for part in timings:
        run(part)


def main() -> int:
    options = _options()
    if options.pack:
        packages.pack(options.pack)
        transformer_engine.pack(options.pack)
        size = sum(file.stat().st_size for file in packages.PACK.iterdir())
        print(f"{packages.PACK} has {size / 2**20:.1f} MiB. Copy it along with this clone.")
        return 0

    # The parts have process groups of their own, which must be ended with this one.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    for folder in (options.folder, options.log.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.resolve()) as scratch:
        runner = Runner(options.minutes, options.log, Path(scratch))
        command = [sys.executable, "-c", _MACHINE, options.device]
        machine = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if machine.returncode:
            raise SystemExit(
                "Run this with a CUDA build of torch and with transformers, in the active "
                "environment or that of $PYTHON. `--device cpu --gigabytes 0.01` needs no GPU."
            )
        options.log.write_text(machine.stdout)
        _run(options, runner, Path(scratch))
        print(f"\n{machine.stdout.strip()}. The log is {options.log}.")
        judged = options.device == "cuda" and options.gigabytes >= table.GIGABYTES
        status = table.show(runner.results, judged)
        sys.stdout.flush()
    return status


if __name__ == "__main__":
    sys.exit(main())

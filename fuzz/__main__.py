"""`python -m fuzz TARGET WORK SECONDS` fuzzes a target. It keeps each kind of finding and
goes on.
"""

import os
import resource
import signal
import sys
import traceback
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import atheris
import torch

with atheris.instrument_imports(include=["dcp_hf"]):
    import dcp_hf._api
    import dcp_hf.cli.commands

from fuzz import targets

# Of CPU time for one input, and of memory for the process: torch and the rest take about 1 GB.
SECONDS, BYTES = 20, 4 << 30


class Slow(BaseException):
    """A timeout raises this. It is not an `Exception`, which some of the code may catch."""


def interrupt(*_):
    raise Slow


def offline(event, _):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("a damaged file has led to a connection")


def main(target, work, seconds):
    def one(data):
        signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
        try:
            targets.run(target, data, work / "seeds", work / f"scratch {target}")
        except BaseException as finding:
            frames = traceback.extract_tb(finding.__traceback__)
            *_, last = (f for f in frames if f is frames[0] or "/dcp_hf/" in f.filename)
            kind = f"{target} {type(finding).__name__} {Path(last.filename).stem}.{last.name}"
            text = f"{data.hex()}\n{''.join(traceback.format_exception(finding))}"
            (work / "findings" / kind).write_text(text, errors="backslashreplace")
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    for folder in (work / "findings", corpus := work / f"corpus {target}"):
        folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    signal.signal(signal.SIGVTALRM, interrupt)
    sys.addaudithook(offline)
    flags = [f"-max_total_time={seconds}", "-max_len=48", "-len_control=0", "-rss_limit_mb=0"]
    flags += [f"-artifact_prefix={work}/findings/", "-print_final_stats=1", "-verbosity=0"]
    atheris.Setup([dcp_hf.__name__, str(corpus), *flags], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))

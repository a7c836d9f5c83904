"""This module runs the suite's tests that are marked `gpu`, and records a result for each.

Only the files that can have such tests are collected. Others import the clients of object stores,
or patch torch so that megatron-core runs on CPUs.
"""

import re
import sys

import pytest

from gpu import packages, results
from gpu.results import FAILED, NOT_RUN, PASSED, Result

_TAKES_ACCELERATOR = re.compile(r"^def test_\w+\([^)]*\baccelerator\b", re.MULTILINE)


def files(transformer_engine: bool) -> list[str]:
    """Returns the files with GPU tests that need Transformer Engine, or those that do not."""
    texts = {file: file.read_text() for file in sorted(packages.ROOT.glob("tests/**/test_*.py"))}
    return [
        str(file)
        for file, text in texts.items()
        if ("\nfrom tests.support.devices import" in text or _TAKES_ACCELERATOR.search(text))
        and ("\nfrom harness import cpu_engine" in text) == transformer_engine
    ]


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        results.record(report.nodeid, Result(FAILED, report.longreprtext.split("\n")[-1]))


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        results.record(item.nodeid, Result(NOT_RUN, "the part ended before it"))


def pytest_runtest_logstart(nodeid: str) -> None:
    results.record(nodeid, results.UNFINISHED)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        results.record(report.nodeid, Result(FAILED, crash.message if crash else ""))
    elif report.skipped:
        reason = getattr(report, "wasxfail", None) or report.longrepr[2]
        results.record(report.nodeid, Result(NOT_RUN, reason.removeprefix("Skipped: ")))
    elif report.when == "call":
        results.record(report.nodeid, Result(PASSED))


if __name__ == "__main__":
    options = ["-q", "-m", "gpu", "--tb=short", "--continue-on-collection-errors"]
    selected = files(transformer_engine=sys.argv[1:] == ["transformer_engine"])
    sys.exit(pytest.main([*options, "-p", "no:cacheprovider", "-p", "gpu.suite", *selected]))

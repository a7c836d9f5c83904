"""Derives each test's markers, among them `quick`, which `scripts/test --quick` selects.

A test is `quick` unless it is `multiprocess`, `server` or `slow`. The first two are derived here,
and so is `slow` for a test that needs a costly fixture. These markers are written by hand:

    @cuda, from `devices.py`               the test is marked `gpu`, and skipped without one
    @pytest.mark.slow                      the test is not quick
    @pytest.mark.long                      the test runs only with `--all`
    @pytest.mark.newer_megatron            the test runs only with `--megatron=0.21`
    @pytest.mark.representative            the test is quick, whatever its other markers
    @pytest.mark.representative("a", "b")  the cases with these ids are quick, and no others
"""

import inspect
import subprocess

import pytest
import torch

from harness import worlds
from tests.support.servers import require

SERVER_FIXTURES = {"moto", "minio", "seaweed", "gcs", "azure"}
# One runs the quantization libraries in another process, and the other downloads a real model.
SLOW_FIXTURES = {"reference", "published"}


def derive(item):
    """Adds the markers that follow from the test's fixtures and from the functions it calls."""
    fixtures = set(item.fixturenames)
    # A server can also be chosen by a parameter that names its fixture.
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    named = {each for each in parameters if isinstance(each, str)}
    definitions = item._fixtureinfo.name2fixturedefs.values()
    used = _globals_reached([item.function, *(each[-1].func for each in definitions)])
    if id(worlds) in used or id(subprocess) in used:
        item.add_marker("multiprocess")
    if SERVER_FIXTURES & (fixtures | named) or id(require) in used:
        item.add_marker("server")
    if SLOW_FIXTURES & fixtures:
        item.add_marker("slow")
    if item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
    if _is_quick(item):
        item.add_marker("quick")


def _globals_reached(functions):
    """Returns the ids of the globals that these functions name, following the tests' helpers."""
    found, pending = set(), list(functions)
    while pending:
        function = inspect.unwrap(pending.pop())
        for name in _names_in(function.__code__) & function.__globals__.keys():
            value = function.__globals__[name]
            if id(value) not in found:
                found.add(id(value))
                if inspect.isfunction(value) and value.__module__.startswith("tests."):
                    pending.append(value)
    return found


def _names_in(code):
    nested = (_names_in(each) for each in code.co_consts if inspect.iscode(each))
    return set(code.co_names).union(*nested)


def _is_quick(item):
    if chosen := item.get_closest_marker("representative"):
        return not chosen.args or item.callspec.id in chosen.args
    return not any(map(item.get_closest_marker, ("multiprocess", "server", "slow", "long")))


def unknown_cases(items):
    """Returns the cases that a `representative` marker names and that its test does not have."""
    named = {
        f"{item.nodeid.partition('[')[0]}[{case}]"
        for item in items
        for marker in item.iter_markers("representative")
        for case in marker.args
    }
    return sorted(named - {item.nodeid for item in items})

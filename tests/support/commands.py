"""Runs `dcp-hf` in this process and returns its exit status and output."""

import contextlib
import io
import json

import pytest

from dcp_hf.cli import main


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main(list(map(str, arguments))), output.getvalue()


def as_json(*arguments):
    """Returns the exit status and the result, which must be JSON without NaN or Infinity."""
    status, text = printed(*arguments, "--json")
    return status, json.loads(text, parse_constant=pytest.fail)


def run(*arguments):
    """Runs the command with and without `--json`, and returns the status, JSON and text."""
    status, found = as_json(*arguments)
    again, text = printed(*arguments)
    assert again == status
    assert all(line.isprintable() for line in text.split("\n"))
    return status, found, text

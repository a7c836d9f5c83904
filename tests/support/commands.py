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
    """The exit status and the result, which may not lean on Python's NaN and Infinity."""
    status, text = printed(*arguments, "--json")
    return status, json.loads(text, parse_constant=pytest.fail)


def run(*arguments):
    """The exit status, the JSON and the text."""
    status, found = as_json(*arguments)
    again, text = printed(*arguments)
    assert again == status
    assert all(line.isprintable() for line in text.split("\n"))
    return status, found, text

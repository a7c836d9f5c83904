"""Collects the public names that are too many to list by hand."""

import io
import json
import runpy
import sys
from contextlib import redirect_stdout
from unittest import mock

from dcp_hf import extend
from tests.released.cases import INPUTS


def command(*arguments):
    """Runs `python -m dcp_hf` in this process, and returns its exit status and its output."""
    status, output = 0, io.StringIO()
    with mock.patch.object(sys, "argv", ["dcp-hf", *map(str, arguments)]), redirect_stdout(output):
        try:
            runpy.run_module("dcp_hf", run_name="__main__")
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def family_names(model_type):
    """Returns the roles and sizes that a user's family or layout can refer to."""
    family = extend.family(model_type)
    return {"roles": " ".join(sorted(family.roles)), "sizes": " ".join(sorted(family.sizes))}


def json_keys(release, scratch):
    """Returns the keys in each command's JSON, with those of nested objects joined by slashes."""
    calls = {
        "inspect": [release / "fp8"],
        "plan": [INPUTS / "qwen3_moe", "--tp", 2, "--ep", 2, "--save"],
        "convert": [INPUTS / "llama", scratch / "converted"],
        "verify": [release / "plain"],
        "diff": [INPUTS / "lora/adapter_model.safetensors"],
    }
    calls["diff"].append(INPUTS / "tuned_lora/adapter_model.safetensors")
    outputs = {name: command(name, *arguments, "--json")[1] for name, arguments in calls.items()}
    return {name: sorted(set(_keys(json.loads(output)))) for name, output in outputs.items()}


def _keys(value):
    if isinstance(value, list):
        for each in value:
            yield from _keys(each)
    elif isinstance(value, dict):
        for key, inner in value.items():
            # A key with a dot is the name of a tensor or of a file.
            shown = "*" if "." in key else key
            yield shown
            yield from (f"{shown}/{each}" for each in _keys(inner))

"""The `dcp-hf` command. It exits with 0 if all is fine, 1 on a finding and 2 on misuse."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version

from dcp_hf.cli.inspection import inspect, render
from dcp_hf.errors import Error


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dcp-hf", description="Tools for Hugging Face safetensors checkpoints."
    )
    parser.add_argument("--version", action="version", version=version("dcp-hf"))
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "show a checkpoint's family, dtypes, sizes, files and problems, from its headers"
    command = commands.add_parser("inspect", help=summary, description=summary)
    command.add_argument("path", help="a folder, a .safetensors file or a Hub id")
    command.add_argument("--revision", help="a branch, tag or commit, for a Hub id")
    command.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(arguments)

    try:
        inspection = inspect(options.path, options.revision)
    except Error as error:
        print(f"dcp-hf: {error}", file=sys.stderr)
        return 2
    print(json.dumps(asdict(inspection), indent=2) if options.json else render(inspection))
    return 1 if inspection.problems else 0

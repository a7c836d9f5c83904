"""The `dcp-hf` command. It exits with 0 if all is fine, 1 on a finding and 2 on misuse."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any, NoReturn

from dcp_hf.cli import comparison, conversion, inspection, planning, verification
from dcp_hf.errors import Error
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.credentials import scrub
from dcp_hf.storage.urls import is_url

_PATH = "a folder, a .safetensors file, a URL of either, or a Hub id"
# The remedies in errors name Python's arguments.
_FLAGS = {
    "overwrite=True": "--overwrite",
    "HFReader(path, verify=False)": "--no-verify",
    'HFReader(path, revision="main")': "--revision main",
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        found, text, fine = _run(options)
    except Error as error:
        message = str(error)
        for argument, flag in _FLAGS.items():
            message = message.replace(argument, flag)
        print(f"dcp-hf: {message}", file=sys.stderr)
        return 2
    if found is None:
        return 0
    try:
        print(json.dumps(asdict(found), indent=2) if options.json else text, flush=True)
    except BrokenPipeError:
        # `head` has seen enough. Python flushes once more at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if fine else 1


def _run(options: argparse.Namespace) -> tuple[Any, str, bool]:
    """The result as a dataclass and as text, and whether all is fine. None prints nothing."""
    if options.command == "inspect":
        inspected = inspection.inspect(Checkpoint(options.path, options.revision))
        return inspected, inspection.render(inspected), not inspected.problems
    if options.command == "plan":
        plan = planning.plan(options)
        return plan, planning.render(plan), not (plan.missing or plan.unused)
    if options.command == "verify":
        verified = verification.verify(Checkpoint(options.path, options.revision))
        return verified, verification.render(verified), not verified.problems
    if options.command == "convert":
        report = conversion.convert(options)
        return report, conversion.render(report) if report else "", True
    sides = [
        Checkpoint(path, None if is_url(path) or os.path.lexists(path) else options.revision)
        for path in (options.a, options.b)
    ]
    compared = comparison.compare(*sides)
    return compared, comparison.render(compared), compared.identical


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """The message repeats the arguments, and a URL among them may hold credentials."""
        super().error(scrub(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="dcp-hf",
        description="Tools for Hugging Face safetensors checkpoints.",
        epilog="The exit status is 0 if all is fine, 1 on a finding and 2 on misuse.",
    )
    parser.add_argument("--version", action="version", version=version("dcp-hf"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *paths: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        for path in paths:
            added.add_argument(path, metavar=path.upper(), help=_PATH)
        added.add_argument("--json", action="store_true", help="print JSON")
        added.add_argument("--revision", help="a branch, tag or commit, for a Hub id")
        return added

    summary = "show a checkpoint's family, dtypes, sizes, files and problems, from its headers"
    command("inspect", summary, "path")
    summary = "show what each rank of a Megatron job would read and write, from the headers"
    plan = command("plan", summary, "path")
    planning.add_arguments(plan)
    summary = "write a checkpoint in another layout, dtype or quantisation; torchrun spreads it"
    convert = command("convert", summary, "src")
    conversion.add_arguments(convert)
    command("verify", "check a checkpoint's structure, and every byte if it has checksums", "path")
    command("diff", "compare two checkpoints tensor by tensor", "a", "b")
    return parser

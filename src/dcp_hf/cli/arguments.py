"""This module declares the command's arguments.

Nothing here imports torch, so that help and usage errors are quick.
"""

import argparse
from dataclasses import Field, fields
from typing import Any, NoReturn

from dcp_hf import __version__
from dcp_hf.conversion.dcp.options import DCP, DcpOptions
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.layouts.megatron.torch_dist.options import DistOptions
from dcp_hf.layouts.mindformers.options import MindFormersOptions
from dcp_hf.layouts.mindspeed.options import MindSpeedOptions
from dcp_hf.layouts.options import Options
from dcp_hf.layouts.trtllm.options import TrtllmOptions
from dcp_hf.layouts.vllm.options import VllmOptions
from dcp_hf.storage.credentials import scrub

# A test compares these two with `layouts.registry.FRAMEWORKS` and `quant.formats.FORMATS`.
LAYOUTS: dict[str, type[Options]] = {
    "megatron": DistOptions,
    "vllm": VllmOptions,
    "mindspeed": MindSpeedOptions,
    "trtllm": TrtllmOptions,
    "mindformers": MindFormersOptions,
}
SCHEMES = ("fp8", "fp8-channel", "mxfp8", "mxfp4", "nvfp4", "int4", "int4-g64", "int4-g32")
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_PATH = "a folder, a .safetensors file, a URL of either, or a Hub id"


class UsageError(Exception):
    """A `UsageError` means that the arguments cannot be parsed.

    `usage` is that of the command that refused them.
    """

    def __init__(self, message: str, usage: str) -> None:
        super().__init__(message)
        self.usage = usage


class Parser(argparse.ArgumentParser):
    """This argument parser raises `UsageError` in place of exiting."""

    @property
    def flags(self) -> dict[str, str]:
        """The flag that stands for each Python argument, by the argument's name."""
        return {
            action.dest: action.option_strings[0]
            for action in self._actions
            if action.option_strings
        }

    def error(self, message: str) -> NoReturn:
        # The message repeats the arguments, and a URL among them may hold credentials.
        raise UsageError(scrub(message), self.format_usage())


def parser() -> Parser:
    """Returns the parser of the whole command. Its result's `parser` is the subcommand's."""
    top = Parser(
        prog="dcp-hf",
        description="Tools for Hugging Face safetensors checkpoints.",
        epilog="The exit status is 0 if all is fine, 1 on a finding and 2 on misuse.",
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, *paths: str) -> Parser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(parser=added)
        for path in paths:
            added.add_argument(path, metavar=path.upper(), help=_PATH)
        added.add_argument("--json", action="store_true", help="print JSON, for an error too")
        added.add_argument("--revision", help="a branch, tag or commit, for a Hub id")
        return added

    summary = "show a checkpoint's family, dtypes, sizes, files and problems, from its headers"
    command("inspect", summary, "path")
    summary = (
        "show what each rank of a Megatron or FSDP2 job would read and write, from the headers"
    )
    _add_plan_arguments(command("plan", summary, "path"))
    summary = "write a checkpoint in another layout, dtype or quantization; torchrun spreads it"
    _add_convert_arguments(command("convert", summary, "src"))
    command("verify", "check a checkpoint's structure, and every byte if it has checksums", "path")
    command("diff", "compare two checkpoints tensor by tensor", "a", "b")
    return top


def layout_options() -> dict[str, tuple[Field[Any], list[str]]]:
    """Returns every option of a layout by name, with the layouts that have it."""
    by_name: dict[str, tuple[Field[Any], list[str]]] = {}
    for name, options in {**LAYOUTS, DCP: DcpOptions}.items():
        for field in fields(options):
            by_name.setdefault(field.name, (field, []))[1].append(name)
    return by_name


def _add_plan_arguments(command: Parser) -> None:
    for field in fields(ParallelSizes):
        _add_option(command, field, field.metadata["help"])
    command.add_argument("--save", action="store_true", help="plan a save too")
    command.add_argument("--store", choices=("disk", "s3"), help="what the job will use (as PATH)")
    command.add_argument(
        "--ranks-per-host", default=8, type=int, metavar="N", help="for a save (%(default)s)"
    )
    _add_sizes(command)


def _add_convert_arguments(command: Parser) -> None:
    layouts = ["hf", *LAYOUTS]
    command.add_argument("dst", metavar="DST", help="a folder, or a URL of one")
    command.add_argument("--to", choices=layouts, default="hf", help="the layout to write (hf)")
    command.add_argument(
        "--from",
        dest="layout",
        choices=[*layouts, DCP],
        help="SRC's layout, if another program wrote it",
    )
    command.add_argument(
        "--source", metavar="PATH", help="the Hugging Face checkpoint that SRC came from"
    )
    change = command.add_mutually_exclusive_group()
    dtypes = [*DTYPES, *DTYPES.values()]
    change.add_argument("--dtype", choices=dtypes, help="dequantize, and cast to this dtype")
    schemes = ", ".join(SCHEMES)
    change.add_argument(
        "--quantize", metavar="SCHEME", help=f"quantize the linear layers: {schemes} or source"
    )
    for part in ("layers", "experts"):
        about = f"keep only the first N {part}, for a small model to debug with"
        command.add_argument(f"--{part}", type=int, metavar="N", help=about)
    _add_sizes(command)
    command.add_argument("--overwrite", action="store_true", help="replace a checkpoint in DST")
    command.add_argument(
        "--no-verify", dest="verify", action="store_false", help="ignore the source's checksums"
    )
    group = command.add_argument_group("options of the layouts in brackets")
    for field, names in layout_options().values():
        _add_option(group, field, f"{field.metadata['help']} [{', '.join(names)}]")


def _add_sizes(command: Parser) -> None:
    """Adds the flags for the size of files and of buffers, which `plan` and `convert` share."""
    for flag, default, about in (
        ("--max-shard-size", "5GB", "of each saved file (%(default)s)"),
        ("--memory-budget", "256MiB", "of each rank's buffers (%(default)s)"),
    ):
        command.add_argument(flag, default=default, metavar="SIZE", help=about)


def _add_option(command: "argparse._ActionsContainer", field: Field[Any], about: str) -> None:
    """Adds the flag of a field of `Options`. If it is not given, the field's default applies."""
    flag, kind = "--" + field.name.replace("_", "-"), str(field.type)
    parsing: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    if "bool" not in kind:
        parsing = {
            "type": int if "int" in kind else str,
            "metavar": "N" if "int" in kind else "NAME",
            "nargs": "+" if "tuple" in kind else None,
        }
    command.add_argument(flag, default=argparse.SUPPRESS, help=about, **parsing)

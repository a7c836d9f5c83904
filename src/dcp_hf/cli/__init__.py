"""This package is the `dcp-hf` command. It exits with 0 if all is fine, 1 on a finding and 2 on
misuse.

`main` parses the arguments with `arguments.py`, which imports no torch, so that help and usage
errors are quick. `commands.py` then runs one subcommand:

- `inspect` (`inspection.py`) reads the headers and the config.
- `verify` (`verification.py`) also compares every byte with the checksums of the save.
- `diff` (`comparison.py`, `distance.py`) compares two checkpoints tensor by tensor.
- `plan` (`planning.py`, `dry_run.py`) runs the real planners for each rank of a simulated job.
- `convert` (`conversion.py`) calls `dcp_hf.convert`.

Each returns a dataclass. `--json` prints its fields, so their names are public, and otherwise the
module's `render` lays it out with `findings.py`. `messages.py` rewrites the library's errors and
warnings to name flags in place of Python arguments.

`inspect` and `plan` read no tensor data. `verify` and `diff` read it in tiles of a fixed size, and
`convert` keeps to `--memory-budget`.
"""

import json
import os
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict

from dcp_hf.cli.arguments import UsageError, parser
from dcp_hf.cli.messages import with_flags
from dcp_hf.errors import Error, printable
from dcp_hf.requirements import check_version

_PATHS = ("path", "src", "dst", "source", "a", "b")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        options = parser().parse_args(arguments)
    except UsageError as error:
        print(error.usage, end="", file=sys.stderr)
        # argparse takes any prefix of a flag for the flag.
        as_json = any(len(argument) > 2 and "--json".startswith(argument) for argument in arguments)
        raise SystemExit(_refuse(printable(str(error)), as_json=as_json)) from None

    def worded(message: object) -> str:
        paths = (vars(options).get(name) or "" for name in _PATHS)
        return with_flags(str(message), options.parser.flags, paths)

    formatter = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"dcp-hf: warning: {worded(message)}\n"
    try:
        check_version("torch")
        # This is the first import of torch.
        from dcp_hf.cli.commands import run

        result, text, fine = run(options)
    except Error as error:
        return _refuse(worded(error), as_json=options.json)
    finally:
        warnings.formatwarning = formatter
    if result is not None:
        _print(json.dumps(asdict(result), indent=2) if options.json else text)
    return 0 if fine else 1


def _refuse(message: str, *, as_json: bool) -> int:
    """Reports misuse, and returns the exit status."""
    print(f"dcp-hf: {message}", file=sys.stderr)
    # The ranks of torchrun share one standard output, which is to hold one JSON document.
    if as_json and ("TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK") == "0"):
        _print(json.dumps({"error": message}, indent=2))
    return 2


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:
        # `head` has seen enough. Python flushes once more at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

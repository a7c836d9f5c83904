"""This module runs the subcommand that the parsed arguments name."""

import argparse
from typing import Any

from dcp_hf.cli import comparison, conversion, inspection, planning, verification
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.locations import takes_revision


def run(options: argparse.Namespace) -> tuple[Any, str, bool]:
    """Returns the result, if this rank has one, its text, and whether all is fine."""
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
        return report, conversion.render(report, options) if report else "", True
    sides = [
        Checkpoint(path, options.revision if takes_revision(path) else None)
        for path in (options.a, options.b)
    ]
    compared = comparison.compare(*sides)
    return compared, comparison.render(compared), compared.identical

"""Flags from the fields of an `Options`."""

import argparse
from dataclasses import Field
from typing import Any


def flag_for(parser: "argparse._ActionsContainer", field: Field[Any], about: str) -> None:
    """One that is not given is absent from the result, so that the field's default applies."""
    flag = "--" + field.name.replace("_", "-")
    parser.add_argument(flag, default=argparse.SUPPRESS, help=about, **_parsing(field))


def _parsing(field: Field[Any]) -> dict[str, Any]:
    if "bool" in (kind := str(field.type)):
        return {"action": argparse.BooleanOptionalAction}
    each = int if "int" in kind else str
    return {
        "type": each,
        "metavar": "N" if each is int else "NAME",
        "nargs": "+" if "tuple" in kind else None,
    }

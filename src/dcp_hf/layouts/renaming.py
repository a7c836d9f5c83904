"""The planners' `rename` argument: a caller's function from one tensor name to another."""

import inspect
from collections.abc import Callable
from contextlib import suppress

from dcp_hf.errors import Error

Rename = Callable[[str], str]
_REMEDY = "Return the name unchanged to keep it; to skip a tensor, leave it out of the state dict."


def check_rename(rename: object) -> None:
    """Raises unless `rename` is None or can be called with a name."""
    if rename is None:
        return
    try:
        # Some built-in functions do not describe their parameters.
        with suppress(ValueError):
            inspect.signature(rename).bind("name")  # type: ignore[arg-type]
    except TypeError:
        what = "function cannot take one" if callable(rename) else f"is a {type(rename).__name__}"
        raise Error(
            f"rename must be a function that takes a name and returns one, and this {what}. For a "
            "dict of new names, pass rename=lambda name: names.get(name, name)."
        ) from None


def renamed(rename: Rename | None, name: str) -> str:
    """Returns the name that `rename` gives, and raises `Error` if it fails to give one."""
    if rename is None:
        return name
    try:
        result = rename(name)
    except Exception as cause:
        raise Error(
            f"rename raised {cause!r} for {name}, but must give a name. {_REMEDY}"
        ) from cause
    if not isinstance(result, str) or not result:
        raise Error(f"rename gave {result!r} for {name}, but must give a name. {_REMEDY}")
    return result

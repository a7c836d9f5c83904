"""How every command collects what it finds, and lays it out for a reader."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from dcp_hf.errors import Error, printable

# About a screenful. JSON is never cut.
_SHOWN = 50


@contextmanager
def noting(problems: dict[str, None]) -> Iterator[None]:
    """Turns an error into a key of `problems`: each tensor of a bad file raises the same one."""
    try:
        yield
    except Error as error:
        problems[str(error)] = None


def facts(rows: Iterable[tuple[str, str]]) -> list[str]:
    return [f"{label:<12}{printable(value)}" for label, value in rows]


def section(heading: str, entries: Sequence[str]) -> list[str]:
    """Nothing if there are no entries. A line break in an entry is kept, so escape names first."""
    if not entries:
        return []
    lines = ["", f"{heading} ({len(entries):,})"]
    lines += (f"  {line}" for entry in entries[:_SHOWN] for line in entry.split("\n"))
    if len(entries) > _SHOWN:
        lines.append("  ... --json lists the rest")
    return lines

"""This module collects the problems that a command finds, and lays out its text."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from dcp_hf.errors import Error, printable

# A section shows this many entries, which is about a screenful. JSON has them all.
_SHOWN = 50


@contextmanager
def collect_errors(problems: dict[str, None]) -> Iterator[None]:
    """Turns an `Error` in the block into a key of `problems`.

    The keys of a dict keep their order and drop repeats, since every tensor of a bad file raises
    the same error.
    """
    try:
        yield
    except Error as error:
        problems[str(error)] = None


def labeled_lines(rows: Iterable[tuple[str, str]]) -> list[str]:
    """Returns a line for each label and its value, with the values aligned."""
    return [f"{label:<12}{printable(value)}" for label, value in rows]


def section(heading: str, entries: Sequence[str]) -> list[str]:
    """Returns the lines of a list with a heading, or none if there are no entries.

    A line break in an entry is kept, so names from a checkpoint must be escaped first.
    """
    if not entries:
        return []
    lines = ["", f"{heading} ({len(entries):,})"]
    lines += (f"  {line}" for entry in entries[:_SHOWN] for line in entry.split("\n"))
    if len(entries) > _SHOWN:
        lines.append("  ... --json lists the rest")
    return lines

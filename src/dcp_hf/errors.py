"""This module defines the package's exception, and the formatting that messages share."""

from collections import defaultdict
from collections.abc import Iterable

# This many offenders show a pattern, and are few enough to read once for each rank.
_LISTED = 12
_LINE_CHARACTERS = 1000


class Error(Exception):
    """`Error` is raised for all that dcp-hf refuses. It names the file or key, cause and remedy.

    `dcp.load` wraps it in `CheckpointException`, whose `failures` holds one error per rank:

        try:
            dcp.load(state, storage_reader=HFReader(path))
        except dcp.CheckpointException as failure:
            error, _ = next(iter(failure.failures.values()))
    """

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


def printable(text: str) -> str:
    """Returns text from a checkpoint as one bounded line, with control characters escaped."""
    if len(text) > _LINE_CHARACTERS:
        text = f"{text[: _LINE_CHARACTERS // 2]}...{text[3 - _LINE_CHARACTERS // 2 :]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listing(heading: str, offenders: Iterable[str]) -> str:
    """Returns a message of a heading and an indented list of the first few offenders."""
    unique = list(dict.fromkeys(offenders))
    lines = [heading, *(f"  {printable(offender)}" for offender in unique[:_LISTED])]
    if len(unique) > _LISTED:
        lines.append(f"  ... and {len(unique) - _LISTED:,} more")
    return "\n".join(lines)


def human_size(size: int) -> str:
    """Formats a byte count in decimal units, as the Hub shows them."""
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} B"


class Problems:
    """`Problems` collects offenders by cause, so that one error reports them all."""

    def __init__(self) -> None:
        self._by_cause: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, cause: str, offender: str) -> None:
        self._by_cause[cause].append(offender)

    def raise_any(self) -> None:
        if self._by_cause:
            raise Error("\n".join(listing(*found) for found in self._by_cause.items()))

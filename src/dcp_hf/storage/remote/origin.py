"""A folder in some store, as one load sees it: each file at one version, or not at all.

A file's version is pinned when it is first listed or read, and every later answer is compared with
the pin before a byte of it is used. So a file that is replaced is an error, never a mix.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dcp_hf.errors import Error, human_size
from dcp_hf.storage import faults
from dcp_hf.storage.threads import share_out

_Result = TypeVar("_Result")

# Requests in flight. One connection to S3 carries some 85 MB/s, so these fill 20 Gb/s.
REQUESTS = 32
# A body is taken in pieces of about this size, which are still in cache when they are copied.
PIECE_BYTES = 512 << 10

# Is given the position and the bytes of each piece of a range, in order and once each.
Sink = Callable[[int, memoryview], object]


class Version(NamedTuple):
    size: int
    # An ETag, a generation or a time; empty if the store has none.
    tag: str


class Entry(NamedTuple):
    is_folder: bool
    version: Version | None = None


class Answer(NamedTuple):
    version: Version
    # Buffers, from the first byte that was asked for. They may stop short, or run on.
    pieces: Iterator[Any]


class Absent(Error):
    """The store answered 404."""


class Denied(Error):
    """The store answered 401 or 403, or there are no credentials."""


class Origin(ABC):
    """Names are relative to the folder. Any thread may call any method; failures are `Error`."""

    # Whether a body arrives piece by piece. If not, the client holds all of it, twice.
    streams = True

    def __init__(self, label: str) -> None:
        self.label = label
        # Files that need not exist. Without the right to list, S3 answers 403 for an absent one.
        self.optional: set[str] = set()
        self._pins: dict[str, Version] = {}
        self._listings: dict[str, Mapping[str, Entry] | None] = {}
        self._contents: dict[str, bytes] = {}
        self._failures: dict[str, Error] = {}

    @abstractmethod
    def _list(self, folder: str) -> Mapping[str, Entry] | None:
        """None if the store cannot list."""

    @abstractmethod
    def _get(self, name: str, start: int, end: int) -> AbstractContextManager[Answer]:
        """One request for a range that is not empty, though it may reach past the file's end."""

    @abstractmethod
    def _retrying(self, call: Callable[[], _Result]) -> _Result:
        """As `Remote.retrying`."""

    def url(self, name: str) -> str:
        """For messages: it holds no credentials."""
        return f"{self.label}/{name}" if name else self.label

    def listing(self, folder: str) -> Mapping[str, Entry] | None:
        """Empty if there is no such folder, and None if it cannot or may not be listed."""
        if folder not in self._listings:
            try:
                entries = self._explained(folder, partial(self._list, folder))
            except Absent:
                entries = {}
            except Denied:
                entries = None
            for name, entry in (entries or {}).items():
                if entry.version:
                    self._pin(f"{folder}/{name}".lstrip("/"), entry.version)
            self._listings[folder] = entries
        return self._listings[folder]

    def never_list(self, folder: str) -> None:
        self._listings[folder] = None

    def exists(self, name: str) -> bool:
        folder, _, last = name.rpartition("/")
        if (entries := self.listing(folder)) is not None:
            return last in entries and not entries[last].is_folder
        try:
            self.version(name)
        except Absent:
            return False
        except Denied:
            if name in self.optional:
                return False
            raise
        return True

    def version(self, name: str) -> Version:
        if name not in self._pins:
            self.read(name, 0, 1)
        return self._pins[name]

    def survey(self, names: Iterable[str]) -> None:
        """Pins these files, all at once. A listing usually has already."""
        concurrently(partial(self.version, name) for name in names if name not in self._pins)

    def fingerprint(self, names: Iterable[str]) -> str:
        """Equal on two ranks if they see the same versions of these files."""
        ordered = sorted(names)
        self.survey(ordered)
        versions = [self._comparable(self._pins.get(name)) for name in ordered]
        return hashlib.sha256(repr(versions).encode()).hexdigest()

    def content(self, name: str, limit: int, *, keep: bool = False) -> bytes:
        """A whole file, which with `keep` is fetched only this once."""
        if name in self._contents:
            return self._contents[name]
        pin = self._pins.get(name)
        found = b"" if pin and pin.size > limit else self.read(name, 0, limit)
        if (size := self._pins[name].size) > limit:
            raise Error(
                f"{self.url(name)} is {human_size(size)}, over the limit of {human_size(limit)}: "
                "check that it is the right file."
            )
        if keep:
            self._contents[name] = found
        return found

    def read(self, name: str, start: int, end: int) -> bytes:
        """Up to `end`, or to the file's end if that comes first."""
        found = bytearray()
        self.fetch(name, start, end, lambda _, piece: found.extend(piece))
        return bytes(found)

    def fetch(self, name: str, start: int, end: int, sink: Sink) -> None:
        """Likewise, but piece by piece. A body that breaks off is resumed where it did."""
        pin, at = self._pins.get(name), start
        if pin:
            end = min(end, pin.size)
        elif name in self._failures:
            raise type(self._failures[name])(str(self._failures[name]))

        def attempt() -> None:
            nonlocal at
            # A connection may also break after its last byte.
            if name in self._pins and at >= min(end, self._pins[name].size):
                return
            try:
                with self._get(name, at, end) as (version, pieces):
                    self._pin(name, version)
                    last = min(end, version.size)
                    for piece in _interruptible(pieces):
                        view = memoryview(piece)[: last - at]
                        sink(at, view)
                        at += len(view)
                        # Reading a body to its end keeps the connection, unless it runs on.
                        if len(view) < len(piece):
                            break
                    if at < last:
                        raise faults.Interrupted(f"the answer ended {last - at:,} bytes early")
            except Exception as cause:
                if faults.http_status(cause) != 416:
                    raise
                # No range of an empty file can be served, and nor can one of a file that shrank.
                self._pin(name, Version(0, ""))

        try:
            if start < end:
                self._explained(name, attempt)
        except (Absent, Denied) as failure:
            if pin and isinstance(failure, Absent):
                raise self._changed(name, "was removed (404)") from None
            self._failures[name] = failure
            raise

    def _comparable(self, version: Version | None) -> object:
        return version

    def _pin(self, name: str, version: Version) -> None:
        pin = self._pins.setdefault(name, version)
        if pin.size != version.size or (pin.size and pin.tag != version.tag):
            raise self._changed(name, "changed")

    def _changed(self, name: str, how: str) -> Error:
        return Error(
            f"{self.url(name)} {how} while it was being loaded: wait for whatever writes it to "
            "finish, and load again."
        )

    def _explained(self, name: str, call: Callable[[], _Result]) -> _Result:
        try:
            return self._retrying(call)
        except FileNotFoundError:
            raise Absent(f"{self.url(name)} does not exist (404): check the URL.") from None
        except PermissionError as cause:
            raise Denied(
                f"{self.url(name)} may not be read ({cause.strerror}): check the credentials, and "
                "what they allow."
            ) from None
        except OSError as cause:
            raise Error(
                f"{self.url(name)} cannot be read ({cause.strerror}): check the endpoint and the "
                "network, and try again."
            ) from None


def concurrently(calls: Iterable[Callable[[], object]]) -> None:
    """For calls that keep what they fetch. An absent or forbidden file is reported when used."""

    def work(taken: Iterator[Callable[[], object]]) -> None:
        for call in taken:
            with suppress(Absent, Denied):
                call()

    if pending := list(calls):
        share_out(pending, work, min(REQUESTS, len(pending)))


def _interruptible(pieces: Iterator[Any]) -> Iterator[Any]:
    """No client retries a body that it has begun to hand over."""
    try:
        yield from pieces
    except Exception as cause:
        raise faults.Interrupted(faults.describe(cause)) from None

"""This module shows a load each file of a remote store at one version, or not at all.

A file's version is pinned when it is first listed or read, and every later response is compared
with the pin before a byte of it is used. So a file that is replaced gives an error, never a mix of
two versions. Listings and failures are remembered too, so that no request is made twice.
"""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.storage import faults
from dcp_hf.storage.files import File, ReadRange, Receive, Sink, StorePath, changed, check_size
from dcp_hf.storage.stores.store import REQUESTS, Entry, FileVersion, Store
from dcp_hf.storage.threads import share_out


class NotFound(Error):
    """`NotFound` means that the store answered 404."""


class AccessDenied(Error):
    """`AccessDenied` means that the store answered 401 or 403, or there are no credentials."""


class PinnedStore:
    """A `PinnedStore` is what one load has seen of a store.

    Any thread may call any method, and failures are `Error`.

    Attributes:
        optional: The files that need not exist. See `StorePath.mark_optional`.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.optional: set[str] = set()
        self._pins: dict[str, FileVersion] = {}
        self._listings: dict[str, Mapping[str, Entry] | None] = {}
        self._contents: dict[str, bytes] = {}
        self._failures: dict[str, Error] = {}

    def listing(self, folder: str) -> Mapping[str, Entry] | None:
        """Lists a folder once. The result is None if it cannot or may not be listed."""
        if folder not in self._listings:
            entries: Mapping[str, Entry] | None
            try:
                with self._explained(folder):
                    entries = self.store.list(folder) if self.store.can_list else None
            except NotFound:
                entries = {}
            except AccessDenied:
                entries = None
            for name, (size, tag, _) in (entries or {}).items():
                if self.store.lists_versions and size is not None:
                    self._pin(f"{folder}/{name}".lstrip("/"), FileVersion(size, tag or ""))
            self._listings[folder] = entries
        return self._listings[folder]

    def never_list(self, folder: str) -> None:
        """Makes the load ask for this folder's files by name."""
        self._listings[folder] = None

    def exists(self, name: str) -> bool:
        """Tells whether there is a file of this name, from its folder's listing if there is one."""
        folder, _, last = name.rpartition("/")
        if (entries := self.listing(folder)) is not None:
            return last in entries and entries[last].size is not None
        try:
            self.version(name)
        except NotFound:
            return False
        except AccessDenied:
            if name in self.optional:
                return False
            raise
        return True

    def version(self, name: str) -> FileVersion:
        """Returns a file's pinned version, and reads one byte of it if there is none yet."""
        if name not in self._pins:
            self.read(name, 0, 1)
        return self._pins[name]

    def pin_all(self, names: Iterable[str]) -> None:
        """Pins these files concurrently. A listing has usually pinned them already."""
        if not self.store.is_immutable:
            concurrently(partial(self.version, name) for name in names if name not in self._pins)

    def fingerprint(self, names: Iterable[str]) -> str:
        """Returns a digest that is equal on ranks that see the same versions of these files."""
        ordered = sorted(names)
        self.pin_all(ordered)
        pins = [self._pins.get(name) for name in ordered]
        # Each process has a memory file system of its own, which it has filled at its own time.
        versions = pins if self.store.is_remote else [pin and pin.size for pin in pins]
        return hashlib.sha256(repr(versions).encode()).hexdigest()

    def content(self, name: str, limit: int, *, keep: bool = False) -> bytes:
        """Returns a whole file of at most `limit` bytes. With `keep`, it is not fetched again."""
        if name in self._contents:
            return self._contents[name]
        pin = self._pins.get(name)
        content = b"" if pin and pin.size > limit else self.read(name, 0, limit)
        check_size(self.store.url(name), self._pins[name].size, limit)
        if keep:
            self._contents[name] = content
        return content

    def read(self, name: str, start: int, end: int) -> bytes:
        """Returns the bytes up to `end`, or up to the end of the file if that comes first."""
        content = bytearray()
        self.fetch(name, start, end, lambda _, piece: content.extend(piece))
        return bytes(content)

    def fetch(self, name: str, start: int, end: int, sink: Sink) -> None:
        """Reads as `read` does, but piece by piece. A body that breaks off is resumed there."""
        with closing(_Range(self, name, start, end)) as opened:
            opened.receive(end, sink)

    def _pin(self, name: str, version: FileVersion) -> None:
        if self._pins.setdefault(name, version).differs_from(version):
            raise changed(self.store.url(name))

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        """Turns the store's failures into errors that name the file and a remedy."""
        try:
            yield
        except FileNotFoundError:
            raise NotFound(f"{self.store.url(name)} does not exist (404): check the URL.") from None
        except PermissionError as cause:
            raise AccessDenied(
                f"{self.store.url(name)} may not be read ({cause.strerror}): check the "
                "credentials, and what they allow."
            ) from None
        except OSError as cause:
            raise Error(
                f"{self.store.url(name)} cannot be read ({cause.strerror}): check the endpoint and "
                "the network, and try again."
            ) from None


class _Range:
    """A `_Range` is one request for a range of a file, whose body is taken as it is asked for."""

    def __init__(self, pinned: PinnedStore, name: str, start: int, end: int) -> None:
        self._pinned, self._name, self._position = pinned, name, start
        self._pin = pinned._pins.get(name)
        self._end = min(end, self._pin.size) if self._pin else end
        if not self._pin and (failure := pinned._failures.get(name)):
            raise type(failure)(str(failure))
        self._body: Generator[memoryview, None, None] | None = None
        # This is what has arrived beyond `_position`.
        self._rest = memoryview(b"")

    def receive(self, stop: int, sink: Sink) -> None:
        """Passes the bytes from where the last call stopped up to `stop` to `sink`."""
        pinned, name = self._pinned, self._name
        try:
            if self._position < self._end:
                with pinned._explained(name):
                    pinned.store.retrying(partial(self._attempt, stop, sink))
        except (NotFound, AccessDenied) as failure:
            if self._pin and isinstance(failure, NotFound):
                raise changed(pinned.store.url(name), "was removed (404)") from None
            pinned._failures[name] = failure
            raise

    def close(self) -> None:
        """Drops the response. A later `receive` requests the rest of the range."""
        body, self._body, self._rest = self._body, None, memoryview(b"")
        if body:
            body.close()

    def _attempt(self, stop: int, sink: Sink) -> None:
        body = self._body = self._body or self._request(self._position)
        try:
            # A body is read to its end, which keeps the connection.
            while self._position < stop or stop >= self._end:
                piece: memoryview | None = next(body, None) if not self._rest else self._rest
                if piece is None:
                    return
                wanted = stop - self._position
                view, self._rest = piece[:wanted], piece[wanted:]
                sink(self._position, view)
                self._position += len(view)
        except BaseException:
            self.close()
            raise

    def _request(self, position: int) -> Generator[memoryview, None, None]:
        """Requests the range from `position` on, and yields its pieces if the version is right."""
        pinned, name, end = self._pinned, self._name, self._end
        pin = pinned._pins.get(name)
        # A connection may also break after its last byte.
        if pin and position >= min(end, pin.size):
            return
        try:
            with pinned.store.request_range(name, position, end, pin) as (version, pieces):
                pinned._pin(name, version)
                last = min(end, version.size)
                for piece in _interruptible(pieces):
                    view = memoryview(piece)[: last - position]
                    yield view
                    position += len(view)
                    # The body runs on beyond the range.
                    if len(view) < len(piece):
                        break
                if position < last:
                    raise faults.Interrupted(f"the answer ended {last - position:,} bytes early")
        except Exception as cause:
            if faults.http_status(cause) != 416:
                raise
            # No range of an empty file can be served, and nor can one of a file that shrank.
            pinned._pin(name, FileVersion(0, ""))


@dataclass(frozen=True, repr=False)
class RemotePath(StorePath):
    """A `RemotePath` is a path in a `PinnedStore`.

    A folder has `is_dir`, but only a file `exists`.
    """

    pinned: PinnedStore = field(compare=False)
    key: str = ""

    def __str__(self) -> str:
        return self.pinned.store.url(self.key)

    __repr__ = __str__

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.pinned, PurePosixPath(self.key, name).as_posix())

    def __lt__(self, other: "RemotePath") -> bool:
        return self.key < other.key

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.key).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.pinned, self.key.rpartition("/")[0])

    @property
    def streams(self) -> bool:
        return self.pinned.store.streams

    @property
    def size(self) -> int:
        return self.pinned.version(self.key).size

    def exists(self) -> bool:
        return self.pinned.exists(self.key)

    def is_dir(self) -> bool:
        entry = (self.pinned.listing(self.parent.key) or {}).get(self.name)
        return not self.key or bool(entry and entry.size is None)

    def iterdir(self) -> "list[RemotePath]":
        return [self / name for name in self.pinned.listing(self.key) or ()]

    def can_list(self) -> bool:
        return self.pinned.listing(self.key) is not None

    def mark_optional(self) -> None:
        self.pinned.optional.add(self.key)

    def read_all(self, limit: int) -> bytes:
        return self.pinned.content(self.key, limit)

    @contextmanager
    def open_ranges(self, prefetch: int = 0) -> Iterator[tuple[ReadRange, File]]:
        front = self.pinned.read(self.key, 0, prefetch)

        def read(start: int, end: int) -> bytes:
            return front[start:end] + self.pinned.read(self.key, max(start, len(front)), end)

        yield read, File(self, self.size)

    def fetch(self, start: int, end: int, sink: Sink) -> None:
        self.pinned.fetch(self.key, start, end, sink)

    @contextmanager
    def open_response(self, start: int, end: int) -> Iterator[Receive]:
        with closing(_Range(self.pinned, self.key, start, end)) as opened:
            yield opened.receive

    def current_version(self) -> File:
        return File(self, 0)

    def pin_versions(self, files: Iterable[StorePath]) -> None:
        self.pinned.pin_all(file.key for file in files)

    def fingerprint(self, files: Iterable[StorePath]) -> str:
        return self.pinned.fingerprint(file.key for file in files)

    def cache_key(self, suffixes: tuple[str, ...]) -> object:
        entries = (self.pinned.listing(self.key) or {}).items()
        files = sorted((name, entry) for name, entry in entries if name.endswith(suffixes))
        return files if files and all(entry.version for _, entry in files) else None


def concurrently(calls: Iterable[Callable[[], object]]) -> None:
    """Makes calls that keep what they fetch. An absent or forbidden file is reported when used."""

    def work(taken: Iterator[Callable[[], object]]) -> None:
        for call in taken:
            with suppress(NotFound, AccessDenied):
                call()

    if pending := list(calls):
        share_out(pending, work, min(REQUESTS, len(pending)))


def _interruptible(pieces: Iterator[Any]) -> Iterator[Any]:
    """Makes any failure in a body a transient one. No client retries a body that has begun."""
    try:
        yield from pieces
    except Exception as cause:
        raise faults.Interrupted(faults.describe(cause)) from None

"""This module makes a store of any fsspec file system. One rank writes each file, in order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from dcp_hf.storage.files import changed
from dcp_hf.storage.stores.connection import Connection
from dcp_hf.storage.stores.store import Blocks, Entry, FileVersion, RangeResponse, Store

_Result = TypeVar("_Result")

# These are the keys under which file systems give a file's version, the most reliable first.
_TAGS = ("generation", "ETag", "etag", "blob_id", "mtime", "last_modified", "modify", "created")


class FsspecStore(Store):
    """An `FsspecStore` uses only those of fsspec's calls that take a path literally.

    The others expand `[`, `*` and `?`. A listing gives no versions, because `ls` and `info` need
    not give them in the same form.

    Args:
        budget: The memory that a save's uploads may take, or None if the store is only read.
    """

    def __init__(self, connection: Connection, budget: int | None = None) -> None:
        self._connection, self.label = connection, connection.label
        self.is_remote = connection.protocol != "memory"
        self._is_read_only = budget is None

    @property
    def _filesystem(self) -> Any:
        return self._connection.filesystem

    def retrying(self, call: Callable[[], _Result]) -> _Result:
        return self._connection.retrying(call)

    def split_file(self, suffixes: tuple[str, ...]) -> tuple[Store, str]:
        if not self._connection.root.endswith(suffixes):
            return self, ""
        parent, name = self._connection.split()
        return type(self)(parent), name

    def list(self, folder: str = "") -> dict[str, Entry]:
        path = self._connection.path(folder)

        def attempt() -> Any:
            with self._connection.exclusive():
                self._filesystem.invalidate_cache(path if self._is_read_only else None)
                return self._filesystem.ls(path, detail=True)

        try:
            listed = self.retrying(attempt)
        except FileNotFoundError:
            return {}
        return {
            name.rpartition("/")[2]: Entry(
                None if details["type"] == "directory" else details.get("size") or 0
            )
            for details in listed
            # Cloud consoles mark a folder with an empty object of its name.
            if (name := details["name"].strip("/")) != path.strip("/")
        }

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        # Without a range, an empty object can be read too.
        span = {"start": start, "end": end} if start or end else {}
        path = self._connection.path(name)
        return bytes(self.retrying(lambda: self._filesystem.cat_file(path, **span)))

    @contextmanager
    def request_range(
        self, name: str, start: int, end: int, pinned: FileVersion | None
    ) -> Iterator[RangeResponse]:
        """Asks for the version after the bytes, and before them too unless it is pinned."""
        path = self._connection.path(name)
        with self._connection.exclusive():
            before = pinned or self._current_version(path)
            end = min(end, before.size)
            body = self._filesystem.cat_file(path, start=start, end=end) if start < end else b""
            after = self._current_version(path)
        if before.differs_from(after):
            raise changed(self.url(name))
        yield RangeResponse(after, iter([body]))

    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        path = self._connection.path(name)

        def attempt() -> None:
            self._filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            with self._filesystem.open(path, "wb") as file:
                for block in blocks():
                    file.write(block)

        self.retrying(attempt)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.retrying(lambda: self._filesystem.rm_file(self._connection.path(name)))

    def remove_folder(self, name: str) -> None:
        for inner, entry in self.list(name).items():
            (self.remove_folder if entry.size is None else self.remove)(f"{name}/{inner}")
        # In an object store, a folder is gone with its last object.
        with suppress(OSError):
            self.retrying(lambda: self._filesystem.rmdir(self._connection.path(name)))

    def _current_version(self, path: str) -> FileVersion:
        self._filesystem.invalidate_cache(path)
        details = self._filesystem.info(path)
        tag = next((str(details[key]) for key in _TAGS if key in details), "")
        return FileVersion(details["size"], tag)

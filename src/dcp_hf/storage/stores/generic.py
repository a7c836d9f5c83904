"""Any fsspec file system as a store, in which one rank writes each file from start to end."""

from contextlib import suppress
from typing import Any

from dcp_hf.storage.stores.store import Blocks, Entry, Store
from dcp_hf.storage.urls import Remote


class FsspecStore(Store):
    """Uses only calls that take a path literally: fsspec's others expand `[`, `*` and `?`."""

    def __init__(self, remote: Remote) -> None:
        self._remote, self._filesystem, self.label = remote, remote.filesystem, remote.label
        self.is_remote = remote.protocol != "memory"

    def list(self, folder: str = "") -> dict[str, Entry]:
        path = self._path(folder)
        self._filesystem.invalidate_cache()
        try:
            entries = self._remote.retrying(lambda: self._filesystem.ls(path, detail=True))
        except FileNotFoundError:
            return {}
        return {
            name.rpartition("/")[2]: self._entry(entry)
            for entry in entries
            # Consoles mark a folder with an object of its name.
            if (name := entry["name"].strip("/")) != path.strip("/")
        }

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        # Without a range, an empty object can be read too.
        span = {"start": start, "end": end} if start or end else {}
        path = self._path(name)
        return bytes(self._remote.retrying(lambda: self._filesystem.cat_file(path, **span)))

    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        def write() -> None:
            self._filesystem.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
            with self._filesystem.open(self._path(name), "wb") as file:
                for block in blocks():
                    file.write(block)

        self._remote.retrying(write)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._remote.retrying(lambda: self._filesystem.rm_file(self._path(name)))

    def remove_folder(self, name: str) -> None:
        for inner, entry in self.list(name).items():
            (self.remove_folder if entry.size is None else self.remove)(f"{name}/{inner}")
        # In an object store, a folder is gone with its last object.
        with suppress(OSError):
            self._remote.retrying(lambda: self._filesystem.rmdir(self._path(name)))

    def _entry(self, details: dict[str, Any]) -> Entry:
        return Entry(None if details["type"] == "directory" else details["size"])

    def _path(self, name: str) -> str:
        return f"{self._remote.root}/{name}" if name else self._remote.root

"""The folder that a save writes to, seen through the few operations that every store has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, NamedTuple

from dcp_hf.errors import Error


class Abilities(NamedTuple):
    # Whether several ranks can write into one file, at any position.
    seeks: bool = False
    # Whether a file can be given another's name in one step, without copying it.
    renames: bool = False


class Store(ABC):
    """Names are relative, with `/` between their parts. Failures raise `OSError`."""

    # For messages. It never holds credentials.
    label: str

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, int | None]:
        """Each file's size, and None for each subfolder. Empty if there is no such folder."""

    @abstractmethod
    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes: ...

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """For writing from start to end, in place of any file of that name. Durable on exit."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file, if it is there."""

    @abstractmethod
    def remove_folder(self, name: str) -> None: ...

    def probe(self, folder: str, *, several_hosts: bool) -> Abilities:
        """May write in `folder`."""
        return Abilities()

    def rename(self, name: str, new: str) -> None:
        raise NotImplementedError

    def sync(self, folder: str = "") -> None:  # noqa: B027  (Most stores have nothing to do.)
        """Makes durable what has been renamed and removed in `folder`."""

    def put(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the store's failures into errors that name it."""
        try:
            yield
        except OSError as cause:
            where = cause.filename or self.label
            raise Error(
                f"{where} cannot be written ({cause.strerror or cause}): free some space, or check "
                "the folder and its permissions, and save again."
            ) from None


class FsspecStore(Store):
    """Uses only calls that take a path literally: fsspec's others expand `[`, `*` and `?`."""

    def __init__(self, filesystem: Any, root: str, protocol: str) -> None:
        self._filesystem, self._root = filesystem, root.rstrip("/")
        self.label = f"{protocol}://{self._root.lstrip('/')}"

    def list(self, folder: str = "") -> dict[str, int | None]:
        self._filesystem.invalidate_cache()
        try:
            entries = self._filesystem.ls(self._path(folder), detail=True)
        except FileNotFoundError:
            return {}
        return {
            entry["name"].rstrip("/").rpartition("/")[2]: (
                None if entry["type"] == "directory" else entry["size"]
            )
            for entry in entries
        }

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        return bytes(self._filesystem.cat_file(self._path(name), start=start, end=end))

    @contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        self._filesystem.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        with self._filesystem.open(self._path(name), "wb") as file:
            yield file

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(self._path(name))

    def remove_folder(self, name: str) -> None:
        for entry, size in self.list(name).items():
            (self.remove_folder if size is None else self.remove)(f"{name}/{entry}")
        # In an object store, a folder is gone with its last object.
        with suppress(OSError):
            self._filesystem.rmdir(self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

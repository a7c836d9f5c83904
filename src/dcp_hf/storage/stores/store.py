"""The folder that a save writes to, seen through the few operations that every store has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from dcp_hf.errors import Error

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Gives a file's content from its start. Each block lasts until the next is asked for.
Blocks = Callable[[], Iterable[bytes | memoryview]]


class Abilities(NamedTuple):
    # Whether several ranks can write into one file, at any position.
    seeks: bool = False
    # Whether a file can be given another's name in one step, without copying it.
    renames: bool = False
    # Whether a file can be replaced in one step, by a rename or otherwise.
    replaces: bool = False


class Entry(NamedTuple):
    # None for a folder.
    size: int | None
    # Set where the store can make a write conditional on it.
    version: str | None = None


class Store(ABC):
    """Names are relative, with `/` between their parts. Failures raise `OSError`."""

    # For messages. It never holds credentials.
    label: str
    # How many small requests are worth having in flight.
    concurrency = 1

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, Entry]:
        """Empty if there is no such folder."""

    @abstractmethod
    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes: ...

    @abstractmethod
    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        """Writes a file from start to end and durably, in place of any other. It may start over."""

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

    def abort_uploads(self, ours: Callable[[str], bool]) -> None:  # noqa: B027
        """Discards what has been sent of those files, which no listing of the folder shows."""

    def put(self, name: str, content: bytes) -> None:
        self.stream(name, len(content), lambda: [content])

    def swap(self, name: str, content: bytes, version: str | None) -> str | None:
        """Replaces that version of a file, or none, and gives the new one.

        Raises `FileExistsError` if the store has versions, and the file has another.
        """
        self.put(name, content)
        return None

    def each(self, call: Callable[[_Item], _Result], items: Iterable[_Item]) -> tuple[_Result, ...]:
        if self.concurrency == 1:
            return tuple(map(call, items))
        with ThreadPoolExecutor(self.concurrency, "dcp-hf") as pool:
            return tuple(pool.map(call, items))

    def together(self, *calls: Callable[[], object]) -> None:
        """In this order, unless requests can overlap."""
        self.each(lambda call: call(), calls)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the store's failures into errors that name it."""
        try:
            yield
        except OSError as cause:
            raise Error(
                f"{cause.filename or self.label} cannot be written ({cause.strerror or cause}): "
                "check that it is there, has room and allows it, and save again."
            ) from None

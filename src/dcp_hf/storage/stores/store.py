"""The folder that a save writes to, seen through the few operations that every store has."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple, TypeVar

from dcp_hf.errors import Error
from dcp_hf.storage import faults
from dcp_hf.storage.threads import thread_pool

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Control characters, which XML cannot hold, and bytes that are not UTF-8.
_UNSENDABLE = re.compile("[\x00-\x1f\ud800-\udfff]")

# Gives a file's content from its start. Each block lasts until the next is asked for.
Blocks = Callable[[], Iterable[bytes | memoryview]]
BLOCK_BYTES = 8 << 20
MAX_PARTS = 10_000


class Abilities(NamedTuple):
    # Whether several ranks can write into one file, at any position.
    seeks: bool = False
    # Whether a file can be given another's name in one step, without copying it.
    renames: bool = False
    # Whether a file can be replaced in one step, by a rename or otherwise.
    replaces: bool = False
    # False for a mount on which a file, once written, can be neither removed nor replaced.
    deletes: bool = True
    # Whether a rename is one step, even if it is a copy within a bucket and too dear for weights.
    renames_small: bool = False


class Entry(NamedTuple):
    # None for a folder.
    size: int | None
    # Set where the store can make a write conditional on it.
    version: str | None = None
    # On a file system, when it was last written, in nanoseconds.
    modified: int = 0


class PartSizes(NamedTuple):
    least: int
    best: int
    # Whether all parts but the last must have one size, as on R2.
    uniform: bool = False

    def for_file(self, size: int) -> "PartSizes":
        """In multiples of 8, so that a part can end between any two elements."""
        least = -(-max(self.least, size // (MAX_PARTS - 1) + 1) // 8) * 8
        return self._replace(least=least, best=max(least, self.best) // 8 * 8)


class Needs(NamedTuple):
    """What a save will ask of the store after its first weights have been uploaded."""

    reads: bool = False
    removes: bool = False
    multipart: bool = False


class Store(ABC):
    """Names are relative, with `/` between their parts. Failures raise `OSError`."""

    # For messages. It never holds credentials.
    label: str
    # How many small requests are worth having in flight.
    concurrency = 1
    # Whether it is a folder on a disk or a mount.
    is_local = False
    # Whether it is behind a network, and so may have outages.
    is_remote = True
    # Whether a write is atomic, and can be made conditional on the file's version.
    conditional_writes = False
    # The sizes of an upload's parts, which any rank may send. None without multipart uploads.
    part_sizes: PartSizes | None = None
    # How many parts one rank uploads at a time.
    in_flight = 1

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

    def names(self, folder: str) -> Set[str]:
        """Lists a folder's names alone, which spares a file system a call for each file."""
        return self.list(folder).keys()

    def wait_until_visible(self, name: str) -> None:  # noqa: B027  (Only mounts cache lookups.)
        """Waits until this host stops taking for absent a file that another host has made."""

    def add(self, name: str, content: bytes) -> None:
        """Writes a small file. Raises `FileExistsError` if the store can tell that it is there."""
        self.swap(name, content, None)

    def put(self, name: str, content: bytes) -> None:
        self.stream(name, len(content), lambda: [content])

    def blocks(self, name: str, size: int) -> Iterator[bytes]:
        """Reads a file that was listed with `size`, a block at a time."""
        for start in range(0, size, BLOCK_BYTES):
            yield self.read(name, start, min(size, start + BLOCK_BYTES))

    def copy(self, name: str, new: str, size: int) -> None:
        """Stands in for a rename. If the file is absent, it fails before `new` is touched."""
        self.read(name, 0, min(size, 1))
        self.stream(new, size, lambda: self.blocks(name, size))

    def move(self, name: str, new: str, size: int) -> None:
        """Copies a file that its own save no longer needs, so the store may remove it as well."""
        self.copy(name, new, size)

    def create(self, name: str, size: int, blocks: Blocks) -> None:
        """As `stream`, but may raise `FileExistsError` rather than replace a file."""
        self.stream(name, size, blocks)

    def entry(self, name: str) -> Entry | None:
        folder, _, last = name.rpartition("/")
        return self.list(folder).get(last)

    def accepts(self, name: str) -> bool:
        """Whether a file of this name can be written, listed and removed."""
        return not _UNSENDABLE.search(name)

    def prune(self, names: Iterable[str]) -> None:  # noqa: B027  (Most stores have no folders.)
        """Removes the subfolders that are empty now that these files are gone."""

    def swap(self, name: str, content: bytes, version: str | None) -> str | None:
        """Replaces that version of a file, or none, and gives the new one.

        Raises `FileExistsError` if the store has versions, and the file has another.
        """
        self.put(name, content)
        return None

    def make_folder(self, name: str) -> None:  # noqa: B027
        """Makes a folder with its parents, in a store that has empty folders."""

    def empty(self, name: str) -> None:  # noqa: B027
        """Frees the space of a file that cannot be removed, if the store lets it be overwritten."""

    def move_into(self, name: str, folder: str) -> None:
        """Moves a file, if it is there, into `folder`. Needs `Abilities.renames_small`."""
        raise NotImplementedError

    def reserve(self, name: str, header: bytes, size: int) -> bool:
        """Makes a file of `size` that starts with `header`. Returns whether it may be mapped."""
        raise NotImplementedError

    def opened(self, name: str, flags: int = 0) -> AbstractContextManager[int]:
        """Gives a descriptor for positioned writes. Needs `Abilities.seeks`."""
        raise NotImplementedError

    def sync_files(self, names: Iterable[str]) -> None:  # noqa: B027
        """Makes durable what any process of this host has written through `opened`."""

    def begin_upload(self, name: str, scratch: str) -> str:
        """Returns the id of a new upload. The store may keep its parts in the folder `scratch`."""
        raise NotImplementedError

    def put_part(self, name: str, upload: str, number: int, data: bytearray | memoryview) -> str:
        """Uploads a part, and returns its receipt. Numbers start at 1."""
        raise NotImplementedError

    def complete(self, name: str, upload: str, receipts: Sequence[str]) -> None:
        """Joins the parts of an upload into the file."""
        raise NotImplementedError

    def abort(self, name: str, upload: str) -> None:  # noqa: B027
        """Discards an upload. Parts that are kept in `scratch` go with that folder."""

    def preflight(self, scratch: str, needs: Needs) -> AbstractContextManager[None]:
        """Tests the store in the folder `scratch` while the block runs, so that it costs no time.

        The block's end raises `Error` if the store or the credentials cannot meet the needs.
        """
        return nullcontext()

    def each(self, call: Callable[[_Item], _Result], items: Iterable[_Item]) -> tuple[_Result, ...]:
        if self.concurrency == 1:
            return tuple(map(call, items))
        with thread_pool(self.concurrency) as pool:
            return tuple(pool.map(call, items))

    def together(self, *calls: Callable[[], object]) -> None:
        """In this order, unless requests can overlap."""
        self.each(lambda call: call(), calls)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the store's failures into errors that name it."""
        try:
            yield
        except faults.Unavailable as cause:
            raise Error(
                f"{self.label} cannot be written ({cause.strerror}): check the endpoint and the "
                "network, and save again."
            ) from None
        except OSError as cause:
            raise Error(
                f"{cause.filename or self.label} cannot be written ({cause.strerror or cause}): "
                "check that it is there, has room and allows it, and save again."
            ) from None

"""This module has the interface of a folder in any kind of storage, for loads and saves alike."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from io import BytesIO
from typing import Any, NamedTuple, TypeVar

from dcp_hf.errors import Error
from dcp_hf.storage import faults
from dcp_hf.storage.threads import thread_pool

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# How many requests a rank keeps in flight. One connection to S3 carries some 85 MB/s, so these
# fill 20 Gb/s.
REQUESTS = 32
# A response's body is taken in pieces of about this size, which are still in the CPU's cache when
# they are copied.
PIECE_BYTES = 512 << 10
# A whole file is copied in blocks of this size.
BLOCK_BYTES = 8 << 20
# S3 allows an upload no more parts than this.
MAX_PARTS = 10_000

# This matches control characters, which XML cannot hold, and bytes that are not UTF-8.
_UNSENDABLE = re.compile("[\x00-\x1f\ud800-\udfff]")

# A function that yields a file's content from its start. Each block is valid only until the next
# one is requested.
Blocks = Callable[[], Iterable[bytes | memoryview]]


class Abilities(NamedTuple):
    """An `Abilities` says what `Store.probe` has found that a save can do in a store.

    Attributes:
        seeks: Several ranks can write into one file, at any position.
        renames: A file can take another's name in one step, without being copied.
        replaces: A file can be replaced in one step, by a rename or otherwise.
        deletes: A file can be removed. On some mounts it can be neither removed nor replaced.
        renames_small: A rename is one step, though it may be a copy within a bucket and so too
            expensive for weights.
    """

    seeks: bool = False
    renames: bool = False
    replaces: bool = False
    deletes: bool = True
    renames_small: bool = False


class Entry(NamedTuple):
    """An `Entry` is one name in a folder listing.

    Attributes:
        size: The file's size, or None for a folder.
        version: The file's ETag or generation, if the store can make a write conditional on it.
        modified: When the file was last written, in nanoseconds. Only a local store gives it.
    """

    size: int | None
    version: str | None = None
    modified: int = 0


class FileVersion(NamedTuple):
    """A `FileVersion` is what tells one version of a remote file from another.

    Attributes:
        tag: An ETag, a generation or a time. It is empty if the store has none of these.
    """

    size: int
    tag: str

    def differs_from(self, other: "FileVersion") -> bool:
        """Compares two versions. Empty files are equal, since no range of one reveals its tag."""
        return self.size != other.size or (self.size > 0 and self.tag != other.tag)


class RangeResponse(NamedTuple):
    """A `RangeResponse` is a store's response to a request for a byte range.

    Attributes:
        version: The version of the file that the bytes belong to.
        pieces: Buffers that start at the first requested byte. They may stop short of the range's
            end, or run past it.
    """

    version: FileVersion
    pieces: Iterator[Any]


class PartSizes(NamedTuple):
    """A `PartSizes` gives the sizes that the parts of a multipart upload may have.

    Attributes:
        least: The smallest size of any part but the last.
        best: The size to aim for.
        uniform: All parts but the last must have the same size, as on R2.
    """

    least: int
    best: int
    uniform: bool = False

    def for_file(self, size: int) -> "PartSizes":
        """Returns sizes that keep a file within `MAX_PARTS`.

        They are multiples of 8, so that no part ends inside an element.
        """
        least = -(-max(self.least, size // (MAX_PARTS - 1) + 1) // 8) * 8
        return self._replace(least=least, best=max(least, self.best) // 8 * 8)


class Needs(NamedTuple):
    """A `Needs` says what a save will ask of the store after it has uploaded some weights."""

    reads: bool = False
    removes: bool = False
    multipart: bool = False


class Store(ABC):
    """A `Store` is a folder on a disk, in a bucket, on a web server or on the Hub.

    File names are relative to the folder, with `/` between their parts. Failures raise `OSError`,
    after a remote store has waited out any outage. The attributes and `probe` say which methods a
    store supports. The others raise `NotImplementedError`, or do nothing if nothing needs doing.

    Attributes:
        label: The folder's path or URL, for messages. It never holds credentials.
        is_local: The folder is on a disk or a mount.
        is_remote: The folder is behind a network, and so may have outages. `memory://` is neither.
        is_immutable: No file can ever change, as in a commit on the Hub.
        can_list: The folder can be listed. On a web server it cannot.
        lists_versions: A listing gives each file's version in the form that `request_range` does.
        streams: A response's body arrives piece by piece. If not, the client holds it all, twice.
        conditional_writes: A write is atomic, and `swap` makes it depend on the file's version.
        part_sizes: The sizes of an upload's parts, or None if there are no multipart uploads.
        in_flight: How many parts a rank uploads at a time.
        concurrency: How many small requests are worth having in flight.
    """

    label: str
    is_local = False
    is_remote = True
    is_immutable = False
    can_list = True
    lists_versions = False
    streams = False
    conditional_writes = False
    part_sizes: PartSizes | None = None
    in_flight = 1
    concurrency = 1

    # Listing and reading

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, Entry]:
        """Returns what lies directly in a folder, which is nothing if there is no such folder."""

    def names(self, folder: str) -> Set[str]:
        """Lists only the names in a folder, which spares a file system a call for each file."""
        return self.list(folder).keys()

    def entry(self, name: str) -> Entry | None:
        """Returns a name's entry in a new listing of its folder, or None if it has none."""
        folder, _, last = name.rpartition("/")
        return self.list(folder).get(last)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """Reads a range of whichever version of a file is there now."""
        raise NotImplementedError

    def blocks(self, name: str, size: int) -> Iterator[bytes]:
        """Reads a file that was listed with `size`, a block at a time."""
        for start in range(0, size, BLOCK_BYTES):
            yield self.read(name, start, min(size, start + BLOCK_BYTES))

    def request_range(
        self, name: str, start: int, end: int, pinned: FileVersion | None
    ) -> AbstractContextManager[RangeResponse]:
        """Makes one attempt to read a range together with its version. Call it within `retrying`.

        This is how a load reads from any store but a local one. The range is not empty, but may
        reach past the end of the file. `pinned` is the version that the caller expects, if any.
        """
        raise NotImplementedError

    def retrying(self, call: Callable[[], _Result]) -> _Result:
        """Calls `call`, and waits out an outage, as `outages.Endpoint.retrying` describes."""
        return call()

    def split_file(self, suffixes: tuple[str, ...]) -> tuple["Store", str]:
        """Returns the folder and the name of a file, if the store's URL has such a suffix.

        Otherwise it returns this store and an empty name.
        """
        return self, ""

    def wait_until_visible(self, name: str) -> None:  # noqa: B027
        """Waits until this host sees a file that another host has made. Mounts cache absence."""

    def url(self, name: str) -> str:
        """Returns a file's path or URL for messages. It holds no credentials."""
        return f"{self.label}/{name}" if name else self.label

    # Writing whole files

    def probe(self, folder: str, *, several_hosts: bool) -> Abilities:
        """Finds out what a save can do here. It may write files in `folder` to that end."""
        return Abilities()

    def preflight(self, scratch: str, needs: Needs) -> AbstractContextManager[None]:
        """Tests the store in the folder `scratch` while the block runs, so that it costs no time.

        The end of the block raises `Error` if the store or the credentials cannot meet the needs.
        A file system has nothing left to test after `probe`.
        """
        return nullcontext()

    def accepts(self, name: str) -> bool:
        """Tells whether a file of this name can be written, listed and removed."""
        return not _UNSENDABLE.search(name)

    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        """Writes a file durably, in place of any other. It may call `blocks` again to restart."""
        raise NotImplementedError

    def put(self, name: str, content: bytes) -> None:
        """Writes a small file, in place of any other."""
        self.stream(name, len(content), lambda: [content])

    def create(self, name: str, size: int, blocks: Blocks) -> None:
        """Writes as `stream` does, but may raise `FileExistsError` rather than replace a file."""
        self.stream(name, size, blocks)

    def add(self, name: str, content: bytes) -> None:
        """Writes a small file. Raises `FileExistsError` if the store can tell that it is there."""
        self.swap(name, content, None)

    def swap(self, name: str, content: bytes, version: str | None) -> str | None:
        """Replaces that version of a file, or creates it if that is None. Returns the new version.

        Raises `FileExistsError` if the store has conditional writes, and holds another version.
        """
        self.put(name, content)
        return None

    def make_folder(self, name: str) -> None:  # noqa: B027
        """Makes a folder and its parents, in a store that has empty folders."""

    def sync(self, folder: str = "") -> None:  # noqa: B027
        """Makes the renames and removals in `folder` durable."""

    # Copying, renaming and removing

    def copy(self, name: str, new: str, size: int) -> None:
        """Copies a file, where it cannot be renamed. If it is absent, `new` is not touched."""
        self.read(name, 0, min(size, 1))
        self.stream(new, size, lambda: self.blocks(name, size))

    def move(self, name: str, new: str, size: int) -> None:
        """Copies a file that its save no longer needs, so the store may remove it as well."""
        self.copy(name, new, size)

    def rename(self, name: str, new: str) -> None:
        """Renames a file in one step. It needs `Abilities.renames_small`."""
        raise NotImplementedError

    def move_into(self, name: str, folder: str) -> None:
        """Renames a file, if it is there, to some name in `folder`, which must exist already."""
        raise NotImplementedError

    def remove(self, name: str) -> None:
        """Removes a file, if it is there."""
        raise NotImplementedError

    def remove_folder(self, name: str) -> None:
        """Removes a folder with everything in it."""
        raise NotImplementedError

    def remove_known_folder(self, name: str, files: Sequence[str]) -> None:
        """Works like `remove_folder`, and may be quicker if the folder has only these files."""
        self.remove_folder(name)

    def prune(self, names: Iterable[str]) -> None:  # noqa: B027
        """Removes the subfolders that are empty now that these files are gone."""

    def empty(self, name: str) -> None:  # noqa: B027
        """Frees the space of a file that cannot be removed, if it may be overwritten."""

    # Positioned writes, which need `Abilities.seeks`

    def reserve(self, name: str, header: bytes, size: int) -> bool:
        """Makes a file of `size` that starts with `header`. Returns whether it may be mapped."""
        raise NotImplementedError

    def opened(self, name: str, flags: int = 0) -> AbstractContextManager[int]:
        """Opens a reserved file for reading and writing, and gives its descriptor."""
        raise NotImplementedError

    def sync_files(self, names: Iterable[str]) -> None:  # noqa: B027
        """Makes durable what any process of this host has written to these files."""

    # Multipart uploads, which need `part_sizes`. Any rank may send a part of any upload.

    def begin_upload(self, name: str, scratch: str) -> str:
        """Returns the id of a new upload. The store may keep its parts in the folder `scratch`."""
        raise NotImplementedError

    def put_part(self, name: str, upload: str, number: int, data: BytesIO) -> str:
        """Uploads one part, and returns its receipt. Parts are numbered from 1.

        The part is all of `data`, which the caller gives up. It comes as a stream because that is
        the only form which botocore sends without a copy.
        """
        raise NotImplementedError

    def complete(self, name: str, upload: str, receipts: Sequence[str]) -> None:
        """Joins the parts of an upload into the file."""
        raise NotImplementedError

    def abort(self, name: str, upload: str) -> None:  # noqa: B027
        """Discards an upload. Parts that are kept in `scratch` are removed with that folder."""

    def abort_uploads(self, ours: Callable[[str], bool]) -> None:  # noqa: B027
        """Discards the unfinished uploads of the files that `ours` picks. No listing shows them."""

    # Running calls

    def each(self, call: Callable[[_Item], _Result], items: Iterable[_Item]) -> tuple[_Result, ...]:
        """Applies `call` to each item, concurrently if the store gains from that."""
        if self.concurrency == 1:
            return tuple(map(call, items))
        with thread_pool(self.concurrency) as pool:
            return tuple(pool.map(call, items))

    def together(self, *calls: Callable[[], object]) -> None:
        """Makes the calls concurrently if the store gains from that, and otherwise in order."""
        self.each(lambda call: call(), calls)

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Turns the failures of a save's calls into errors that name the store and a remedy."""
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

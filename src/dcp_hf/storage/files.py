"""This module has the paths through which a load reads files, and implements them for local ones.

A local file is identified by its size and modification time. `pinning.py` has the paths into every
other kind of store. Whatever goes wrong becomes an `Error` that names the file.
"""

import json
import os
import resource
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import PosixPath
from typing import Any, NamedTuple, Self

from dcp_hf.errors import Error, human_size

_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_BYTES = 1024

# A function that returns a file's bytes from a start up to an end.
ReadRange = Callable[[int, int], bytes]
# A function that is given the position and the bytes of each piece of a range, in order and once.
Sink = Callable[[int, memoryview], object]
# A function that passes a response's next bytes, up to a position in the file, to a sink.
Receive = Callable[[int, Sink], None]


class File(NamedTuple):
    """A `File` is one version of a file.

    Inode numbers are left out, because FUSE mounts do not keep them.

    Attributes:
        modified: A local file's modification time. A remote file's path pins its version itself.
    """

    path: "StorePath"
    size: int
    modified: int = 0


class StorePath(ABC):
    """A `StorePath` is a file or a folder in any store, as one load sees it.

    `name`, `suffix`, `parent`, `/`, `exists`, `is_dir` and `iterdir` are as in `pathlib`, and `str`
    gives a path or URL without credentials.
    """

    __slots__ = ()

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def suffix(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def __truediv__(self, name: str, /) -> Self: ...

    @abstractmethod
    def __lt__(self, other: Any, /) -> bool: ...

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def iterdir(self) -> Iterable[Self]: ...

    @property
    def local(self) -> "LocalPath | None":
        """The same path with all of `pathlib`'s methods, or None if it is remote."""
        return None

    @property
    def is_remote(self) -> bool:
        """Whether the file is read by requests to a store, and not through a descriptor."""
        return self.local is None

    @property
    def streams(self) -> bool:
        """Whether `fetch` gets a range piece by piece. If not, the client holds it all, twice."""
        return False

    @property
    @abstractmethod
    def key(self) -> str:
        """The name within the store, however its URL was spelled. A local one is absolute."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The size of the file."""

    def is_listed(self) -> bool:
        """Tells whether the name is there. A broken link is, so that it is reported when read."""
        return self.exists()

    def can_list(self) -> bool:
        """Tells whether `iterdir` knows the folder's content. A store may refuse to list it."""
        return True

    def children(self) -> list[Self]:
        """Returns the folder's content in order, which is nothing if it cannot be listed."""
        try:
            return sorted(self.iterdir())
        except OSError:
            return []

    def mark_optional(self) -> None:  # noqa: B027
        """Says that the file need not exist, so that a denied request counts as its absence.

        S3 answers 403 for an absent file to those who may not list the folder.
        """

    @abstractmethod
    def read_all(self, limit: int) -> bytes:
        """Returns the whole file. Raises `Error` if it is larger than `limit`."""

    @abstractmethod
    def open_ranges(self, prefetch: int = 0) -> AbstractContextManager[tuple[ReadRange, File]]:
        """Opens the file, and gives `read(start, end)` and the version that it reads.

        The first `prefetch` bytes of a remote file are fetched in one request.
        """

    def fetch(self, start: int, end: int, sink: Sink) -> None:
        """Passes a range of a remote file to `sink` as it arrives. Local ones are `reopened`."""
        raise NotImplementedError

    def open_response(self, start: int, end: int) -> AbstractContextManager[Receive]:
        """Works like `fetch`, but lets the caller take the one response in several steps."""
        raise NotImplementedError

    @abstractmethod
    def current_version(self) -> File | None:
        """Returns the version of a local file that is there now, or None if there is none.

        For a remote file it makes no request, and gives neither size nor time.
        """

    def pin_versions(self, files: Iterable["StorePath"]) -> None:  # noqa: B027
        """Looks up these files of the same remote store all at once, ahead of their use."""

    def fingerprint(self, files: Iterable["StorePath"]) -> str:
        """Returns a digest of the versions of these files of the same remote store.

        It is empty for local files, whose times may differ between hosts that have equal copies.
        """
        return ""

    @abstractmethod
    def cache_key(self, suffixes: tuple[str, ...]) -> object:
        """Returns a value that changes whenever a file with such a suffix in this folder does.

        It is None if a change could go unnoticed.
        """


class LocalPath(PosixPath, StorePath):
    """A `LocalPath` is a path on a disk or a mount."""

    __slots__ = ()

    @property
    def local(self) -> "LocalPath":
        return self

    @property
    def key(self) -> str:
        return str(self.absolute())

    @property
    def size(self) -> int:
        return self.stat().st_size

    def is_listed(self) -> bool:
        return os.path.lexists(self)

    def read_all(self, limit: int) -> bytes:
        with _opened(self) as (descriptor, file):
            check_size(self, file.size, limit)
            return os.pread(descriptor, file.size, 0)

    @contextmanager
    def open_ranges(self, prefetch: int = 0) -> Iterator[tuple[ReadRange, File]]:
        with _opened(self) as (descriptor, file):
            yield lambda start, end: os.pread(descriptor, end - start, start), file

    def current_version(self) -> File | None:
        try:
            return _version(self, self.stat())
        except OSError:
            return None

    def cache_key(self, suffixes: tuple[str, ...]) -> object:
        try:
            files = {
                file.name: file.stat() for file in self.iterdir() if file.name.endswith(suffixes)
            }
        except OSError:
            return None
        return sorted((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in files.items())


@contextmanager
def reopened(file: File) -> Iterator[int]:
    """Gives a descriptor on that version of a local file.

    Raises:
        Error: If the file has changed since, or changes while the block runs. The block may raise
            `EOFError` to say that the file has become shorter.
    """
    with _opened(file.path) as (descriptor, current):
        if current == file:
            with suppress(EOFError):
                yield descriptor
                if _version(file.path, os.fstat(descriptor)) == file:
                    return
    raise changed(file.path)


def in_page_cache(file: File, position: int) -> bool:
    """Tells whether a byte of a local file is known to be cached. Some systems cannot say."""
    with _opened(file.path) as (descriptor, _), suppress(OSError, AttributeError):
        # The call starts a read of a missing page, which a fast disk may complete before it ends.
        blocks_read = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
        found = os.preadv(descriptor, [bytearray(1)], position, os.RWF_NOWAIT) == 1
        return found and resource.getrusage(resource.RUSAGE_THREAD).ru_inblock == blocks_read
    return False


@contextmanager
def _opened(path: StorePath) -> Iterator[tuple[int, File]]:
    """Gives a descriptor on which the kernel does not read ahead, into other ranks' bytes."""
    assert path.local is not None
    try:
        # Without O_NONBLOCK, opening a named pipe would wait forever.
        descriptor = os.open(path.local, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise Error(f"{path} is not a regular file: fetch the checkpoint again.")
            os.set_blocking(descriptor, True)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            yield descriptor, _version(path, status)
        finally:
            os.close(descriptor)
    except OSError as cause:
        raise Error(f"{path} cannot be read ({cause.strerror}): check the file.") from None


def _version(path: StorePath, status: os.stat_result) -> File:
    return File(path, status.st_size, status.st_mtime_ns)


def changed(path: object, how: str = "changed") -> Error:
    """Returns the error for a file that is no longer the version that the load began with."""
    return Error(
        f"{path} {how} while it was being loaded: wait for whatever writes it to finish, "
        "and load again."
    )


def check_size(path: object, size: int, limit: int) -> None:
    """Raises if a file is too large to be read whole."""
    if size > limit:
        raise Error(
            f"{path} is {human_size(size)}, over the limit of {human_size(limit)}: "
            "check that it is the right file."
        )


def is_lfs_pointer(file: File) -> bool:
    """Tells whether a local file is the pointer that Git LFS leaves in place of its content."""
    if file.path.is_remote or file.size >= _LFS_POINTER_BYTES:
        return False
    return file.path.read_all(_LFS_POINTER_BYTES).startswith(_LFS_POINTER)


def refuse_lfs_pointer(path: StorePath, start: bytes) -> None:
    """Raises if a file that begins with `start` is a Git LFS pointer."""
    if start.startswith(_LFS_POINTER):
        raise Error(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`.")


def read_json(path: StorePath, limit: int) -> dict[str, Any]:
    """Reads a file of at most `limit` bytes that holds a JSON object."""
    text = path.read_all(limit)
    refuse_lfs_pointer(path, text)
    return parse_object(text, str(path))


def parse_object(text: bytes | str, what: str) -> dict[str, Any]:
    """Parses a JSON object. `what` names the text in errors."""
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise Error(f"{what} is not valid JSON ({cause}): correct it or fetch it again.") from None
    if not isinstance(parsed, dict):
        raise Error(f"{what} is not a JSON object: correct it or fetch it again.")
    return parsed

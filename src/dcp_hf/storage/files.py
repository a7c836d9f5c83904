"""Opens a checkpoint's files, and turns what can go wrong into errors that name them."""

import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from dcp_hf.errors import Error, human_size
from dcp_hf.storage.remote.path import AnyPath, RemotePath

_LFS_POINTER = b"version https://git-lfs"
_LFS_POINTER_BYTES = 1024


class File(NamedTuple):
    """One version of a file. Inode numbers are left out: FUSE mounts do not keep them."""

    path: AnyPath
    size: int
    # A remote file's origin keeps track of its version.
    modified: int = 0


@contextmanager
def opened(path: Path) -> Iterator[tuple[int, File]]:
    """A descriptor on which the kernel does not read ahead, into other ranks' bytes."""
    try:
        # Without O_NONBLOCK, opening a named pipe would wait for ever.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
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


@contextmanager
def reopened(file: File) -> Iterator[int]:
    """A descriptor on the version whose header was read. Fails if it changes, before or during."""
    assert isinstance(file.path, Path)
    with opened(file.path) as (descriptor, found):
        if found == file:
            with suppress(EOFError):
                yield descriptor
                if _version(file.path, os.fstat(descriptor)) == file:
                    return
    raise changed(file.path)


def changed(path: AnyPath) -> Error:
    return Error(
        f"{path} changed while it was being loaded: wait for whatever writes it to finish, "
        "and load again."
    )


def current_version(path: Path) -> File | None:
    """Returns the version of a file that is there now, or None if there is none."""
    try:
        return _version(path, path.stat())
    except OSError:
        return None


def is_lfs_pointer(file: File) -> bool:
    if not isinstance(file.path, Path) or file.size >= _LFS_POINTER_BYTES:
        return False
    return read_bytes(file.path, _LFS_POINTER_BYTES).startswith(_LFS_POINTER)


@contextmanager
def front_of(path: AnyPath, expected: int) -> Iterator[tuple[Callable[[int, int], bytes], File]]:
    """Gives `read(start, end)`. The first `expected` bytes of a remote file take one request."""
    if isinstance(path, Path):
        with opened(path) as (descriptor, file):
            yield lambda start, end: os.pread(descriptor, end - start, start), file
        return
    origin, key = path.origin, path.key
    front = origin.read(key, 0, expected)

    def read(start: int, end: int) -> bytes:
        return front[start:end] + origin.read(key, max(start, len(front)), end)

    yield read, File(path, path.size)


def children(folder: AnyPath) -> list[AnyPath]:
    """In order. Nothing where the folder cannot be listed."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def in_page_cache(file: File, position: int) -> bool:
    """False also where the system cannot tell."""
    assert isinstance(file.path, Path)
    with opened(file.path) as (descriptor, _), suppress(OSError, AttributeError):
        return os.preadv(descriptor, [bytearray(1)], position, os.RWF_NOWAIT) == 1
    return False


def _version(path: Path, status: os.stat_result) -> File:
    return File(path, status.st_size, status.st_mtime_ns)


def refuse_lfs_pointer(path: AnyPath, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise Error(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull`.")


def read_bytes(path: AnyPath, limit: int) -> bytes:
    if isinstance(path, RemotePath):
        return path.origin.content(path.key, limit)
    with opened(path) as (descriptor, file):
        if file.size > limit:
            raise Error(
                f"{path} is {human_size(file.size)}, over the limit of {human_size(limit)}: "
                "check that it is the right file."
            )
        return os.pread(descriptor, file.size, 0)


def read_json(path: AnyPath, limit: int) -> dict[str, Any]:
    text = read_bytes(path, limit)
    refuse_lfs_pointer(path, text)
    return parse_object(text, str(path))


def parse_object(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise Error(f"{what} is not valid JSON ({cause}): correct it or fetch it again.") from None
    if not isinstance(parsed, dict):
        raise Error(f"{what} is not a JSON object: correct it or fetch it again.")
    return parsed

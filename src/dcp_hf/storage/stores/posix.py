"""This module makes a store of a local or mounted folder, with positioned writes if possible."""

import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import uuid4

from dcp_hf.storage import mounts
from dcp_hf.storage.stores.store import BLOCK_BYTES, Abilities, Blocks, Entry, Store

_LINUX = sys.platform == "linux"
_libc = ctypes.CDLL(None, use_errno=True)
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_UNSUPPORTED = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EOPNOTSUPP)

# These file systems overwrite reserved blocks in place, so a write through a mapping cannot run out
# of space, which would kill the process.
_OVERWRITING = (mounts.EXT4, mounts.XFS, mounts.TMPFS)
# What two hosts write into one file through a FUSE mount of an object store is not merged.
_FUSE = mounts.FUSE
_WRITEBACK_BYTES = 4 << 20
# This is FALLOC_FL_KEEP_SIZE, so that a file whose writer died is too short and is seen to be.
_KEEP_SIZE = 1
_PASSES = 3


class PosixStore(Store):
    """A `PosixStore` is a folder on a disk or a mount. `probe` finds out what the mount supports.

    Args:
        label: What messages call the folder, if not by its path.
    """

    is_local, is_remote = True, False

    def __init__(self, root: Path, label: str = "") -> None:
        self.root, self.label = root, label or str(root)

    def list(self, folder: str = "") -> dict[str, Entry]:
        listing: dict[str, Entry] = {}
        if not folder and not self.root.exists():
            mounts.wait_until_visible(self.root)
        with _unless_gone(folder), os.scandir(self.root / folder) as entries:
            for entry in entries:
                with _unless_gone(folder):
                    is_folder = entry.is_dir(follow_symlinks=False)
                    status = None if is_folder else entry.stat(follow_symlinks=False)
                    listing[entry.name] = (
                        Entry(status.st_size, None, status.st_mtime_ns) if status else Entry(None)
                    )
        return listing

    def names(self, folder: str) -> Set[str]:
        with _unless_gone(folder):
            return set(os.listdir(self.root / folder))  # noqa: PTH208  (only names are wanted)
        return set()

    def wait_until_visible(self, name: str) -> None:
        if not (path := self.root / name).exists():
            mounts.wait_until_visible(path, expected=True)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        with open(self.root / name, "rb", opener=_without_waiting) as file:
            size = os.fstat(file.fileno()).st_size if end is None else end
            return os.pread(file.fileno(), max(0, size - start), start)

    def blocks(self, name: str, size: int) -> Iterator[bytes]:
        """Reads to the file's end, since a link is listed with a size of its own."""
        with open(self.root / name, "rb", opener=_without_waiting) as file:
            for start in range(0, os.fstat(file.fileno()).st_size, BLOCK_BYTES):
                yield os.pread(file.fileno(), BLOCK_BYTES, start)

    def accepts(self, name: str) -> bool:
        return True

    def stream(self, name: str, size: int, blocks: Blocks) -> None:
        with self._create(name) as file:
            started = 0
            if size > _WRITEBACK_BYTES:
                self._allocate(file, size, _KEEP_SIZE)
            for block in blocks():
                file.write(block)
                # A page that is still being filled would go to the disk twice.
                if (written := file.tell() // _WRITEBACK_BYTES * _WRITEBACK_BYTES) > started:
                    start_writeback(file.fileno(), started, written - started)
                    started = written

    def add(self, name: str, content: bytes) -> None:
        with self._open_new(name) as file:
            file.write(content)

    @contextmanager
    def _create(self, name: str) -> Iterator[IO[bytes]]:
        """Gives a new file in place of any other, and makes it durable at the end of the block."""
        # The old file is removed first. It may be a link into the Hub cache, and some mounts
        # cannot truncate.
        self.remove(name)
        with self._open_new(name) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def _open_new(self, name: str) -> IO[bytes]:
        path = self._inside(name)
        # In a mounted bucket a folder goes with its last file, which another rank may be removing.
        for _ in range(_PASSES):
            with suppress(FileNotFoundError):
                self._make_folder(path.parent)
                return path.open("xb")
        return path.open("xb")

    def remove(self, name: str) -> None:
        self._inside(name).unlink(missing_ok=True)

    def remove_folder(self, name: str) -> None:
        def failed(call: object, path: str, failure: tuple[object, BaseException, object]) -> None:
            # Another save may be emptying it too. NFS keeps a removed file under a hidden name for
            # as long as it is open. mountpoint-s3 refuses to remove a folder that has held a file,
            # and drops it by itself once it is empty.
            code = getattr(failure[1], "errno", None)
            passing = (errno.ENOENT, errno.ESTALE, errno.ENOTEMPTY, errno.EBUSY)
            if code not in passing and (call, code) != (os.rmdir, errno.EPERM):
                raise failure[1]

        for _ in range(_PASSES):
            shutil.rmtree(self.root / name, onerror=failed)
            if not os.path.lexists(self.root / name):
                return

    def move_into(self, name: str, folder: str) -> None:
        try:
            self._inside(name).rename(self.root / folder / uuid4().hex)
        except (FileNotFoundError, NotADirectoryError):
            (self.root / folder).stat()

    def prune(self, names: Iterable[str]) -> None:
        parents = {parent for name in names for parent in Path(name).parents[:-1]}
        for parent in sorted(parents, reverse=True):
            with suppress(OSError):
                self._inside(str(parent)).rmdir()

    def probe(self, folder: str, *, several_hosts: bool) -> Abilities:
        first, second, seeks, renames = f"{folder}/probe", f"{folder}/probed", False, False
        # mountpoint-s3 uploads an empty file only some time after it is closed, and refuses to
        # remove it until then.
        self.add(first, b"0")
        try:
            self.remove(first)
        except OSError as cause:
            if cause.errno not in _UNSUPPORTED:
                raise
            return Abilities(deletes=False)
        for name in (first, second):
            self.add(name, b"0")
        fuse = self._kind() == _FUSE
        if not (bucket := fuse and self._is_bucket(first)):
            with _if_supported(), self.opened(first) as descriptor:
                os.ftruncate(descriptor, 2)
                os.pwrite(descriptor, b"b", 1)
                os.pwrite(descriptor, b"a", 0)
                seeks = not (several_hosts and fuse)
        with _if_supported():
            self.rename(first, second)
            renames = True
        # If another save has removed the files meanwhile, the failures say nothing of the mount.
        (self.root / (second if renames else first)).stat()
        # A bucket's rename may be a copy within the bucket, which is too much for a shard.
        return Abilities(seeks, renames and not bucket, replaces=renames, renames_small=renames)

    def _is_bucket(self, name: str) -> bool:
        """Tells whether a FUSE mount is of an object store, given a file on it.

        Such a mount may accept a write at any position, and upload the whole object again for it.
        Under Kubernetes its type is just "fuse", but unlike a file system it has no hard links.
        """
        if mounts.mount_type(self.root) != "fuse.gcsfuse":
            with suppress(OSError):
                os.link(self.root / name, self.root / f"{name}-link")
                return False
        return True

    def empty(self, name: str) -> None:
        with suppress(OSError):
            os.close(os.open(self._inside(name), os.O_WRONLY | os.O_TRUNC | os.O_NOFOLLOW))

    def rename(self, name: str, new: str) -> None:
        self._make_folder(self._inside(new).parent)
        self._inside(name).replace(self.root / new)

    def sync(self, folder: str = "") -> None:
        _sync_folder(self.root / folder)

    def sync_files(self, names: Iterable[str]) -> None:
        for name in names:
            with self.opened(name) as descriptor:
                os.fsync(descriptor)

    def make_folder(self, name: str) -> None:
        self._make_folder(self.root / name)

    def _make_folder(self, path: Path) -> None:
        if not path.is_dir():
            self._make_folder(path.parent)
            try:
                path.mkdir()
            except FileExistsError:
                # Another host has made it, and this one may still have it cached as absent.
                if not (mounts.wait_until_visible(path) and path.is_dir()):
                    raise
            _sync_folder(path.parent)

    def reserve(self, name: str, header: bytes, size: int) -> bool:
        with self._create(name) as file:
            if not (allocated := self._allocate(file, size)):
                os.ftruncate(file.fileno(), size)
            file.write(header)
        return allocated and self._kind() in _OVERWRITING

    def _allocate(self, file: IO[bytes], size: int, mode: int = 0) -> bool:
        """Tries to reserve space. `posix_fallocate` would write the whole file if it could not."""
        allocated = _LINUX and _call("fallocate64", file.fileno(), mode, *_range(0, size))
        if _LINUX and not allocated and (code := ctypes.get_errno()) in _FULL:
            raise OSError(code, os.strerror(code), str(self.root))
        return allocated

    @contextmanager
    def opened(self, name: str, flags: int = 0) -> Iterator[int]:
        descriptor = os.open(self.root / name, os.O_RDWR | flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _inside(self, name: str) -> Path:
        """Returns a name's path, unless a link leads it outside. Names may come from records."""
        path = self.root / name
        if "/" in name and not path.parent.resolve().is_relative_to(self.root.resolve()):
            raise OSError(errno.EXDEV, "a link leads out of the folder", str(path))
        return path

    def _kind(self) -> int | None:
        """Returns the file system's type as statfs(2) numbers it, or None if that is unknown."""
        return mounts.magic_number(self.root)


def start_writeback(descriptor: int, position: int, length: int) -> None:
    """Makes the disk start writing a range at once, and not only at the `fsync`."""
    if _LINUX:
        _call("sync_file_range", descriptor, *_range(position, length), 2)


def _call(function: str, *arguments: object) -> bool:
    return bool(getattr(_libc, function)(*arguments) == 0)


def _range(position: int, length: int) -> tuple[ctypes.c_int64, ctypes.c_int64]:
    return ctypes.c_int64(position), ctypes.c_int64(length)


def _without_waiting(path: str, flags: int) -> int:
    """Opens a file without blocking, since opening a named pipe would wait forever."""
    return os.open(path, flags | os.O_NONBLOCK)


def _sync_folder(path: Path) -> None:
    with _if_supported():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _unless_gone(folder: str) -> Iterator[None]:
    """Passes over what has been removed from `folder`.

    NFS reports a removal by another host as stale. That is believed only of a save's hidden folder,
    since a checkpoint that is taken for absent would be overwritten or cleared away.
    """
    gone = (errno.ENOENT, errno.ESTALE) if folder.startswith(".") else (errno.ENOENT,)
    try:
        yield
    except OSError as cause:
        if cause.errno not in gone:
            raise


@contextmanager
def _if_supported() -> Iterator[None]:
    """Ignores a call that the mount does not support, which each reports with its own errno."""
    try:
        yield
    except OSError as cause:
        if cause.errno in (*_FULL, errno.EIO):
            raise

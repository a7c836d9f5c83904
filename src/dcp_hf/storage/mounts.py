"""This module tells what kind of mount a path is on, and gets past what its client has cached.

An NFS client remembers that a name was absent, or which file it stood for, until the attributes of
its folder expire, after up to a minute. Opening the folder makes the client ask the server at once.
FUSE mounts of buckets have similar caches, which a listing of the folder updates.
"""

import ctypes
import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

# These are statfs(2)'s numbers for some file systems.
EXT4, XFS, TMPFS, FUSE = 0xEF53, 0x58465342, 0x01021994, 0x65735546
# This is longer than NFS's `acdirmax` and mountpoint-s3's `--metadata-ttl` are by default.
CACHE_SECONDS = 65
# gcsfuse remembers an absent name for 5 s. Without `--implicit-dirs` it also lists folders that it
# will never open, so a listed name is not worth the longer wait.
_LISTED_SECONDS = 10
_PAUSE_SECONDS = 0.25
_MOUNTS = Path("/proc/self/mountinfo")
# File systems whose type starts like this cache lookups, and do not hear of other hosts' changes.
_CACHING = ("nfs", "fuse", "cifs", "smb", "virtiofs", "9p")
_MAX_LINKS = 8
# This allows for the caches, and for a server whose clock differs from this host's.
_RECENT_SECONDS = 600

_libc = ctypes.CDLL(None)


def magic_number(path: Path) -> int | None:
    """Returns the file system's type as statfs(2) numbers it, or None if that is unknown."""
    status = (ctypes.c_ulong * 32)()
    known = sys.platform == "linux" and _libc.statfs(os.fsencode(path), status) == 0
    return status[0] if known else None


def mount_type(path: Path) -> str:
    """Returns the type of the mount that holds `path`, such as "nfs4", or "" if it is unknown."""
    real, longest, kind = Path(os.path.realpath(path)), 0, ""
    with suppress(OSError, IndexError):
        for line in _MOUNTS.read_text(errors="surrogateescape").splitlines():
            mount, _, system = line.partition(" - ")
            point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), mount.split(" ")[4])
            # A later mount hides an earlier one at the same place.
            if len(point) >= longest and f"{real}/".startswith(f"{point.rstrip('/')}/"):
                longest, kind = len(point), system.partition(" ")[0]
    return kind


def view() -> tuple[str, ...]:
    """Returns a value that is equal for the processes of one host that share user and mounts."""
    with suppress(OSError):
        return str(Path("/proc/self/ns/mnt").readlink()), str(os.getuid())
    return ()


def wait_until_visible(path: Path, *, expected: bool = False) -> bool:
    """Tells whether `path` exists, whatever this host has cached about it and its parents.

    It waits only if there is reason to think that the path's absence is a cached one.

    Args:
        expected: Whether another host is known to have made the path. A mount that does not look
            again when asked to, such as NFS with `nocto`, then gets time for its cache to expire.
    """
    started = time.monotonic()
    while True:
        absent = _open_parents(path)
        listed = absent is not None and _is_listed(absent)
        if absent is None or (listed and _open_parents(path) is None):
            return True
        patience = _LISTED_SECONDS if listed else 0
        if expected and (listed or mount_type(absent.parent).startswith(_CACHING)):
            patience = CACHE_SECONDS
        if time.monotonic() - started >= patience:
            return False
        time.sleep(_PAUSE_SECONDS)


def revalidate(path: Path) -> None:
    """Makes this host see a checkpoint's folder, or file, as another host has just left it."""
    with suppress(OSError, ValueError):
        # All ranks come here, so a file system that keeps its clients up to date is left alone.
        ends = {path, path.parent} if path.is_symlink() else {path}
        kinds = {mount_type(end) for end in ends}
        if all(kind and not kind.startswith(_CACHING) for kind in kinds):
            return
        if wait_until_visible(path):
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            if mount_type(path).startswith("nfs"):
                _refresh([file for file in files if file.suffix == ".safetensors"])


def _refresh(files: list[Path]) -> None:
    """Opens the weight files, if they may just have been rewritten in place.

    NFS keeps a file's size and time until the file is opened or its folder changes, and a load
    takes a difference between those and the open file's for a change.
    """
    if files and _open(last := files[-1], os.O_NONBLOCK):
        written = last.stat().st_mtime
        if written > max(last.parent.stat().st_mtime, time.time() - _RECENT_SECONDS):
            for file in files[:-1]:
                _open(file, os.O_NONBLOCK)


def _open_parents(path: Path) -> Path | None:
    """Opens each folder on the way to `path`, and returns the first name that is not there."""
    path = path.absolute()
    for _ in range(_MAX_LINKS):
        absent = None
        for step in (*reversed(path.parents), path):
            if not _open(step, os.O_DIRECTORY):
                absent = step
                break
        # A link such as `latest` leads through other folders, which are cached too.
        with suppress(ValueError):
            if (real := Path(os.path.realpath(path))) != path:
                path = real
                continue
        break
    return absent


def _open(path: Path, flags: int) -> bool:
    """Returns False if the path is absent. Any other failure is left to whoever uses the path."""
    try:
        os.close(os.open(path, os.O_RDONLY | flags))
    except FileNotFoundError:
        return False
    except (OSError, ValueError):
        pass
    return True


def _is_listed(path: Path) -> bool:
    with suppress(OSError):
        return path.name in os.listdir(path.parent)  # noqa: PTH208  (only names are wanted)
    return False

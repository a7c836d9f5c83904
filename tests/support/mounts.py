"""This module imitates file systems and loaders that tests cannot have, and can stop a save."""

import errno
import io
import json
import os
import sys
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from safetensors.torch import load_file

_CHANGES = {"open", "write", "pwrite", "flush", "fsync", "ftruncate", "close"}
_CHANGES |= {"mkdir", "rmdir", "unlink", "remove", "rename", "replace"}


def _failure(code, path=None):
    return OSError(code, os.strerror(code), *([str(path)] if path else ()))


def _unsupported(*_, **__):
    raise _failure(errno.ENOSYS)


def _path_of(path, dir_fd=None):
    if isinstance(path, int):
        return Path(f"/proc/self/fd/{path}").readlink()
    return (Path.cwd() if dir_fd is None else _path_of(dir_fd)) / os.fsdecode(path)


@contextmanager
def mountpoint(root=None, *, allow_delete=True, allow_overwrite=False, rmdir=errno.ENOENT):
    """Imitates mountpoint-s3: a file is written once, in order, and keeps its name and mode.

    A folder below `root` goes with its last file. Without a root, only a save's hidden ones do.
    Removing such a folder then fails with `rmdir`, which is EPERM while the mount remembers it.
    """
    plain_open, plain_unlink, plain_rmdir, dropped = os.open, os.unlink, os.rmdir, set()

    def is_implicit(folder):
        if root is None:
            return any(part.startswith((".dcp-hf-", ".converting-")) for part in folder.parts)
        return root in folder.parents

    def open_new(path, flags, *arguments, **options):
        replaces = allow_overwrite and flags & os.O_TRUNC
        if flags & (os.O_WRONLY | os.O_RDWR) and os.path.lexists(path) and not replaces:
            raise _failure(errno.EPERM, path)
        return plain_open(path, flags, *arguments, **options)

    def unlink(path, *, dir_fd=None):
        (path := _path_of(path, dir_fd)).lstat()
        if not allow_delete and (root is None or root in path.parents):
            raise _failure(errno.EPERM, path)
        plain_unlink(path)
        with suppress(OSError):
            for folder in takewhile(is_implicit, path.parents):
                plain_rmdir(folder)
                dropped.add(folder)

    def remove_folder(path, *, dir_fd=None):
        path = Path(str(_path_of(path, dir_fd)).replace(" (deleted)", ""))
        if path in dropped and not path.exists():
            raise _failure(rmdir, path)
        if any(each.is_file() for each in path.rglob("*")):
            raise _failure(errno.EPERM, path)
        plain_rmdir(path)

    refused = ("rename", "replace", "link", "chmod", "fchmod", "lseek", "pwrite", "ftruncate")
    calls = {"open": open_new, "unlink": unlink, "remove": unlink, "rmdir": remove_folder}
    with mock.patch.multiple(os, **calls, **dict.fromkeys(refused, _unsupported)):
        yield


def sequential_only():
    """Imitates mountpoint-s3 with --allow-delete, wherever the files are."""
    return mountpoint(rmdir=errno.EPERM)


@contextmanager
def gcsfuse(root):
    """Imitates gcsfuse, which takes any write. Yields the bytes uploaded, downloaded and copied.

    An object that is opened to be changed comes down whole. A changed file goes up whole at each
    fsync and close. A rename is a copy within the bucket. There are no hard links.
    """
    traffic, sent, lock = Counter(), {}, threading.Lock()
    plain = SimpleNamespace(**vars(os), file=io.open)

    def count(kind, path, size):
        with lock:
            traffic[kind] += size * (root in _path_of(path).parents)

    def upload(descriptor):
        status = os.fstat(descriptor)
        if descriptor in sent and sent[descriptor] != (status.st_size, status.st_mtime_ns):
            sent[descriptor] = status.st_size, status.st_mtime_ns
            count("up", descriptor, status.st_size)

    class Uploaded(io.BufferedWriter):
        def close(self):
            if not self.closed:
                self.flush()
                upload(self.fileno())
                del sent[self.fileno()]
            super().close()

    def open_file(path, mode="r", *arguments, **options):
        if mode not in ("xb", "wb"):
            return plain.file(path, mode, *arguments, **options)
        sent[(file := Uploaded(io.FileIO(path, mode))).fileno()] = None
        return file

    def open_descriptor(path, flags, *arguments, **options):
        descriptor = plain.open(path, flags, *arguments, **options)
        if flags & (os.O_WRONLY | os.O_RDWR):
            for kind in ("down", "up"):
                count(kind, descriptor, os.fstat(descriptor).st_size)
        return descriptor

    def pread(descriptor, *span):
        count("down", descriptor, len(content := plain.pread(descriptor, *span)))
        return content

    def rename(old, new):
        count("copied", old, Path(old).lstat().st_size)
        plain.replace(old, new)

    calls = {"open": open_descriptor, "pread": pread, "rename": rename, "replace": rename}
    with (
        mock.patch.multiple(os, **calls, fsync=upload, link=_unsupported),
        mock.patch.object(io, "open", open_file),
        mock.patch("dcp_hf.storage.stores.posix.PosixStore._kind", return_value=0x65735546),
    ):
        yield traffic


@contextmanager
def nfs(root, *, cto=True, seconds=60):
    """Imitates NFS clients, which remember that a name was absent. Yields `on(host)`, which puts
    the calling thread on a host.

    A client forgets after `seconds`, when it changes the folder itself, or when it opens the folder
    and `cto` is set. A thread that is on no host sees the server's files.
    """
    me, absent, lstat = threading.local(), defaultdict(dict), os.lstat

    def cached(plain, *, refreshes):
        def call(path=".", *arguments, **options):
            host = getattr(me, "host", None)
            if host is None or isinstance(path, int) or options.get("dir_fd") is not None:
                return plain(path, *arguments, **options)
            known, whole = absent[host], _path_of(path)
            if plain.__name__ == "mkdir" or "x" in str(arguments[:1]):
                known.pop(whole, None)
                return plain(path, *arguments, **options)
            for step in (
                each for each in (*reversed(whole.parents), whole) if root in each.parents
            ):
                if time.monotonic() < known.get(step, 0):
                    raise _failure(errno.ENOENT, path)
                try:
                    lstat(step)
                except FileNotFoundError:
                    known[step] = time.monotonic() + seconds
                    raise
            for name in [name for name in [*known] if refreshes and name.parent == whole]:
                known.pop(name, None)
            return plain(path, *arguments, **options)

        return call

    def rename(old, new, plain=os.replace):
        absent[getattr(me, "host", None)].pop(Path(new), None)
        plain(old, new)

    calls = {n: cached(getattr(os, n), refreshes=False) for n in ("stat", "lstat", "mkdir")}
    calls |= {n: cached(getattr(os, n), refreshes=cto) for n in ("open", "scandir", "listdir")}
    with (
        mock.patch.multiple(os, **calls, rename=rename, replace=rename),
        mock.patch.object(io, "open", cached(io.open, refreshes=False)),
        mock.patch("dcp_hf.storage.mounts.mount_type", return_value="nfs4"),
    ):
        yield lambda host: setattr(me, "host", host)


@contextmanager
def before_each_change(action):
    """Calls `action` before every call, from any thread, that may change a file system."""

    def profile(frame, event, function):
        if event == "c_call" and function.__name__ in _CHANGES:
            home = function.__module__ or type(function.__self__).__module__
            if home in ("posix", "io", "_io"):
                action()

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def as_vllm_would_read(folder):
    """Reads the files that vLLM would: every safetensors file, less those that an index omits."""
    json.loads((folder / "config.json").read_text())
    files, index = set(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    if consolidated := set(folder.glob("consolidated*.safetensors")):
        files = consolidated
    elif index.exists():
        files &= {folder / name for name in json.loads(index.read_text())["weight_map"].values()}
    if not files:
        raise FileNotFoundError(folder)
    return {name: tensor for file in sorted(files) for name, tensor in load_file(file).items()}

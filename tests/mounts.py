"""Stand-ins for file systems and loaders that the tests cannot have, and a way to stop a save."""

import errno
import json
import os
import sys
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

from safetensors.torch import load_file

_CHANGES = {"open", "write", "pwrite", "flush", "fsync", "ftruncate", "close"}
_CHANGES |= {"mkdir", "rmdir", "unlink", "remove", "rename", "replace"}


@contextmanager
def sequential_only():
    """As mountpoint-s3: a file is written once, from start to end, and keeps its name and mode."""
    plain_open = os.open

    def refuse(*_, **__):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def open_new(path, flags, *arguments, **options):
        if flags & (os.O_WRONLY | os.O_RDWR) and os.path.lexists(path):
            raise OSError(errno.EPERM, os.strerror(errno.EPERM), path)
        return plain_open(path, flags, *arguments, **options)

    with ExitStack() as patches:
        for name in (
            "rename",
            "replace",
            "link",
            "chmod",
            "fchmod",
            "lseek",
            "pwrite",
            "ftruncate",
        ):
            patches.enter_context(mock.patch.object(os, name, refuse))
        patches.enter_context(mock.patch.object(os, "open", open_new))
        yield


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
    """Its choice of files: every safetensors file, less those that an index does not name."""
    json.loads((folder / "config.json").read_text())
    files, index = set(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    if consolidated := set(folder.glob("consolidated*.safetensors")):
        files = consolidated
    elif index.exists():
        files &= {folder / name for name in json.loads(index.read_text())["weight_map"].values()}
    if not files:
        raise FileNotFoundError(folder)
    return {name: tensor for file in sorted(files) for name, tensor in load_file(file).items()}

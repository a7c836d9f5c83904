"""Turns the path or URL that a caller gives `HFWriter` into a store."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from dcp_hf.errors import Error
from dcp_hf.storage.posix import PosixStore
from dcp_hf.storage.source import URL
from dcp_hf.storage.store import FsspecStore, Store


def open_store(path: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Store:
    text = os.fspath(path)
    if not text or text.endswith(".safetensors"):
        raise Error(f"HFWriter saves a folder, with an index and a config: name one, not {text!r}.")
    url = URL.match(text)
    if not url:
        if options:
            raise Error(f"storage_options is for URLs, but {text} is a local path: leave it out.")
        local = Path(os.path.expanduser(text))  # noqa: PTH111  (Path's raises on an unknown user)
        return PosixStore(local.absolute())
    try:
        filesystem, root = url_to_fs(text, **options or {})
    except (ImportError, ValueError) as cause:
        raise Error(f"{url[1]}:// cannot be opened ({cause}): check the URL.") from None
    if type(filesystem) is LocalFileSystem:
        return PosixStore(Path(root))
    return FsspecStore(filesystem, root, url[1])

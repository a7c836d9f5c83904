"""Turns the path or URL that a caller gives `HFWriter` into a store."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.storage.azure_urls import check_not_connection_string
from dcp_hf.storage.stores.azure import AzureStore
from dcp_hf.storage.stores.gcs import GCSStore
from dcp_hf.storage.stores.generic import FsspecStore
from dcp_hf.storage.stores.posix import PosixStore
from dcp_hf.storage.stores.s3 import S3Store
from dcp_hf.storage.stores.store import Store
from dcp_hf.storage.urls import connect, is_url, local_path

_OBJECT_STORES: dict[str, type[S3Store | GCSStore | AzureStore]] = {
    "s3": S3Store,
    "s3a": S3Store,
    "gs": GCSStore,
    "gcs": GCSStore,
    "az": AzureStore,
    "abfs": AzureStore,
    "abfss": AzureStore,
}


def open_store(
    path: str | os.PathLike[str], options: Mapping[str, Any] | None, budget: int
) -> Store:
    check_not_connection_string(os.fspath(path))
    if is_url(path) and (local := local_path(os.fspath(path))):
        path, options = local, None
    store = _remote(os.fspath(path), options, budget) if is_url(path) else _local(path, options)
    if store.label.endswith(".safetensors") or not os.fspath(path):
        raise Error(f"HFWriter saves a folder, with an index: name one, not {store.label}.")
    return store


def _local(path: str | os.PathLike[str], options: Mapping[str, Any] | None) -> Store:
    # pathlib keeps one of a URL's two slashes.
    if (first := Path(path).parts[:1]) and first[0].endswith(":"):
        raise Error(f"The path starts as a {first[0]}// URL does: pass a URL as a str, not a Path.")
    if options:
        raise Error(f"storage_options is for URLs, but {path} is a local path: leave it out.")
    local = Path(os.path.expanduser(path))  # noqa: PTH111  (Path's raises on an unknown user)
    return PosixStore(local.absolute())


def _remote(url: str, options: Mapping[str, Any] | None, budget: int) -> Store:
    if kind := _OBJECT_STORES.get(url.partition(":")[0].lower()):
        return kind(url, options or {}, budget)
    remote = connect(url, options)
    return PosixStore(Path(remote.root)) if remote.protocol == "file" else FsspecStore(remote)

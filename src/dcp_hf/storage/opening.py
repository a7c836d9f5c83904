"""Opens a checkpoint's URL. The listing, the config and the index share one round trip."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from fsspec.implementations.local import LocalFileSystem

from dcp_hf.errors import Error
from dcp_hf.storage.folder import CONFIG, INDEX, SINGLE, limit_of
from dcp_hf.storage.remote.filesystems import AzureOrigin, FsspecOrigin, GcsOrigin
from dcp_hf.storage.remote.origin import Origin, concurrently
from dcp_hf.storage.remote.path import AnyPath, RemotePath
from dcp_hf.storage.remote.s3 import S3Origin
from dcp_hf.storage.remote.web import WebOrigin
from dcp_hf.storage.urls import connect, local_path

_ORIGINS = {
    "s3": S3Origin,
    "gs": GcsOrigin,
    "az": AzureOrigin,
    "http": WebOrigin,
    "https": WebOrigin,
}


def open_url(url: str, storage_options: Mapping[str, Any] | None) -> AnyPath:
    if local := local_path(url):
        return local
    remote = connect(url, storage_options)
    if type(remote.filesystem) is LocalFileSystem:
        return Path(remote.root or "/")
    kind = _ORIGINS.get(remote.protocol, FsspecOrigin)
    if not remote.root.endswith((".safetensors", ".index.json")):
        return _folder(kind(remote, remote.root, remote.label))
    root, _, name = remote.root.rpartition("/")
    origin = kind(remote, root, remote.label.removesuffix(f"/{name}"))
    return _file(origin, unquote(name) if kind is WebOrigin else name)


def _folder(origin: Origin) -> RemotePath:
    origin.optional.add(SINGLE)
    files = (partial(_keep, origin, name) for name in (CONFIG, INDEX))
    concurrently([partial(origin.listing, ""), *files])
    entries = origin.listing("")
    if entries is None and not any(map(origin.exists, (CONFIG, INDEX, SINGLE))):
        raise Error(
            f"{origin.label} cannot be listed, and has neither {SINGLE} nor {INDEX} (404): check "
            "the URL, or give that of a .safetensors file."
        )
    if entries == {}:
        raise Error(f"{origin.label} does not exist (404): check the URL.")
    return RemotePath(origin)


def _file(origin: Origin, name: str) -> RemotePath:
    # It may lie among a million other files, and its credentials may be for it alone.
    origin.never_list("")
    origin.optional.add(CONFIG)
    concurrently([partial(origin.version, name), partial(_keep, origin, CONFIG)])
    origin.version(name)
    return RemotePath(origin, name)


def _keep(origin: Origin, name: str) -> None:
    """Fetches a file that will probably be wanted. If it is, any failure is met again."""
    with suppress(Error):
        origin.content(name, limit_of(name), keep=True)

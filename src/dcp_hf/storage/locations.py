"""This module opens what the caller names: a local folder or file, a URL, or a model on the Hub.

`open_store` picks the store for a path or a URL. A save writes to that store, and `locate` finds a
load's checkpoint in it.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

from dcp_hf.errors import Error
from dcp_hf.storage import mounts, outages
from dcp_hf.storage.files import LocalPath, StorePath
from dcp_hf.storage.folder import CONFIG, INDEX, SINGLE, limit_of
from dcp_hf.storage.hub_ids import open_hub_url, open_repo
from dcp_hf.storage.pinning import PinnedStore, RemotePath, concurrently
from dcp_hf.storage.stores import hub_urls
from dcp_hf.storage.stores.azure import AzureStore
from dcp_hf.storage.stores.connection import Connection
from dcp_hf.storage.stores.gcs import GCSStore
from dcp_hf.storage.stores.generic import FsspecStore
from dcp_hf.storage.stores.http import HTTPStore
from dcp_hf.storage.stores.posix import PosixStore
from dcp_hf.storage.stores.s3 import S3Store
from dcp_hf.storage.stores.store import Store

_STORES: dict[str, type[FsspecStore]] = {
    "s3": S3Store,
    "gs": GCSStore,
    "az": AzureStore,
    "http": HTTPStore,
    "https": HTTPStore,
}
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]*://")
# pathlib keeps only one of a URL's two slashes.
_COLLAPSED_URL = re.compile(r"[a-z][a-z0-9]+:/")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_AZURE_CONNECTION_STRING = re.compile("(?i)(?:^|;)(?:AccountKey|SharedAccessSignature)=")


class Location(NamedTuple):
    """A `Location` says where a checkpoint is.

    Attributes:
        path: Its folder, its index or its one weight file.
        revision: For a model on the Hub, the commit that all its files come from.
        repo: For a model on the Hub, its id. The path may be in the Hub cache.
    """

    path: StorePath
    revision: str = ""
    repo: str = ""


def open_store(
    path: str | os.PathLike[str], options: Mapping[str, Any] | None, budget: int | None = None
) -> Store:
    """Returns the store for a local folder or a URL.

    Args:
        options: The caller's `storage_options`.
        budget: The memory that a save's uploads may take, or None if the store is only read.
    """
    text = os.fspath(path)
    _refuse_connection_string(text)
    store = _open_url(text, options, budget) if is_url(text) else _open_local(text, options)
    if budget is not None and (store.label.endswith(".safetensors") or not text):
        raise Error(f"HFWriter saves a folder, with an index: name one, not {store.label}.")
    return store


def locate(
    path: str | os.PathLike[str],
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Location:
    """Finds the checkpoint that a load is given. A local path wins over a Hub id of that name."""
    text = os.fspath(path)
    _refuse_connection_string(text)
    if isinstance(path, str) and ("://" in text or not os.path.lexists(text)):
        outages.resume_waiting()
        if on_hub := open_hub_url(text, revision, storage_options):
            return Location(*on_hub)
    if is_url(text):
        if revision is not None:
            raise Error("revision is for Hub ids, but the path is a URL: leave it out.")
        store = open_store(text, storage_options)
        return locate(Path(store.label)) if store.is_local else Location(_locate_in(store))
    if _COLLAPSED_URL.match(text) and not os.path.lexists(text):
        # The rest may hold credentials.
        scheme = text.partition(":")[0]
        raise Error(f"{scheme}:/ has lost a slash, as a URL does in a Path: give it as a string.")
    if storage_options:
        raise Error(f"storage_options is for URLs, but {text} is not one: leave it out.")
    local = expand_user(text)
    mounts.revalidate(local)
    if text and local.is_listed():
        if revision is not None:
            raise Error(f"revision is for Hub ids, but {text} is a local path: leave it out.")
        return Location(_follow_folder_links(local))
    if not isinstance(path, str) or not _HUB_ID.fullmatch(text) or local.suffix == ".safetensors":
        raise Error(f"{text!r} does not exist: give a folder, a .safetensors file or a Hub id.")
    # A name under a folder that exists is probably a mistyped path, and is not sent to the Hub.
    if revision is None and os.path.isdir(local.parts[0]):  # noqa: PTH112  (Path's may raise)
        raise Error(
            f"{text!r} does not exist, though the folder {local.parts[0]!r} does: check the path. "
            'If a Hub id is meant, say so with HFReader(path, revision="main").'
        )
    return Location(*open_repo(text, revision), text)


def is_url(path: str | os.PathLike[str]) -> bool:
    return _URL.match(os.fspath(path)) is not None


def expand_user(path: str) -> LocalPath:
    """Expands a leading `~`. Unlike `Path.expanduser`, it does not raise for an unknown user."""
    return LocalPath(os.path.expanduser(path))  # noqa: PTH111


def takes_revision(path: str) -> bool:
    """Tells whether a path is a Hub id, or the URL of a model there that names no revision."""
    if os.path.lexists(os.path.expanduser(path)):  # noqa: PTH111
        return False
    address = hub_urls.parse(path)
    return address.revision is None if address else not is_url(path)


def _refuse_connection_string(path: str) -> None:
    """Keeps a connection string that was given as a path out of messages and of folder names."""
    if _AZURE_CONNECTION_STRING.search(path):
        raise Error(
            "The path is an Azure connection string: put that in AZURE_STORAGE_CONNECTION_STRING, "
            "and give a URL such as az://container/folder."
        )


def _open_local(path: str, options: Mapping[str, Any] | None) -> Store:
    if (first := Path(path).parts[:1]) and first[0].endswith(":"):
        raise Error(f"The path starts as a {first[0]}// URL does: pass a URL as a str, not a Path.")
    if options:
        raise Error(f"storage_options is for URLs, but {path} is a local path: leave it out.")
    return PosixStore(expand_user(path).absolute())


def _open_url(url: str, options: Mapping[str, Any] | None, budget: int | None) -> Store:
    scheme, _, rest = url.partition("://")
    if scheme.lower() == "file":
        path = os.fsdecode(unquote_to_bytes(os.fsencode(re.sub("(?i)^localhost(?=/)", "", rest))))
        if not path or "\0" in path:
            raise Error(f"{url} names no file: give one such as file:///data/model.")
        return PosixStore(expand_user(path).absolute())
    outages.resume_waiting()
    connection = Connection(url, options)
    if connection.protocol == "file":
        return PosixStore(Path(connection.root or "/"))
    return _STORES.get(connection.protocol, FsspecStore)(connection, budget)


def _follow_folder_links(path: LocalPath) -> LocalPath:
    """Follows links to the folder once, so that one such as `latest` may move during a load.

    A link to a file is not followed, because in the Hub cache its target has no neighbors.
    """
    is_folder = os.path.isdir(path)  # noqa: PTH112  (Path's raises if access is denied)
    folder = path if is_folder else path.parent
    real = LocalPath(os.path.realpath(folder))
    if real == folder.absolute():
        return path
    return real if is_folder else real / path.name


def _locate_in(store: Store) -> RemotePath:
    """Checks that a URL names something. Its listing, config and index share one round trip."""
    store, name = store.split_file((".safetensors", ".index.json"))
    pinned = PinnedStore(store)
    if name:
        # The file may lie among a million others, and the credentials may be for it alone.
        pinned.never_list("")
        pinned.optional.add(CONFIG)
        concurrently([partial(pinned.version, name), partial(_prefetch, pinned, CONFIG)])
        pinned.version(name)
        return RemotePath(pinned, name)

    pinned.optional.add(SINGLE)
    prefetches = (partial(_prefetch, pinned, name) for name in (CONFIG, INDEX))
    concurrently([partial(pinned.listing, ""), *prefetches])
    entries = pinned.listing("")
    if entries is None and not any(map(pinned.exists, (CONFIG, INDEX, SINGLE))):
        raise Error(
            f"{store.label} cannot be listed, and has neither {SINGLE} nor {INDEX} (404): check "
            "the URL, or give that of a .safetensors file."
        )
    if entries == {}:
        raise Error(f"{store.label} does not exist (404): check the URL.")
    return RemotePath(pinned)


def _prefetch(pinned: PinnedStore, name: str) -> None:
    """Fetches a file that will probably be wanted. If it is, any failure comes up again then."""
    with suppress(Error):
        pinned.content(name, limit_of(name), keep=True)

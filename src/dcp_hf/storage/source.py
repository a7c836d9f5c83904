"""Turns what the caller names (a folder, a file, a URL or a Hub id) into a path."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.storage import hub_urls, mounts
from dcp_hf.storage.azure_urls import check_not_connection_string
from dcp_hf.storage.hub_ids import open_hub_url, open_repo
from dcp_hf.storage.opening import open_url
from dcp_hf.storage.remote.path import AnyPath
from dcp_hf.storage.urls import is_url

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_COLLAPSED_URL = re.compile(r"[a-z][a-z0-9]+:/")


class Source(NamedTuple):
    path: AnyPath
    # The commit that a Hub id resolved to.
    revision: str = ""
    repo: str = ""


def locate(
    path: str | os.PathLike[str],
    revision: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Source:
    text = os.fspath(path)
    check_not_connection_string(text)
    if on_hub := open_hub_url(path, revision, storage_options):
        return Source(*on_hub)
    if is_url(text):
        if revision is not None:
            raise Error("revision is for Hub ids, but the path is a URL: leave it out.")
        found = open_url(text, storage_options)
        return locate(found) if isinstance(found, Path) else Source(found)
    if _COLLAPSED_URL.match(text) and not os.path.lexists(text):
        # The rest may hold credentials.
        scheme = text.partition(":")[0]
        raise Error(f"{scheme}:/ has lost a slash, as a URL does in a Path: give it as a string.")
    if storage_options:
        raise Error(f"storage_options is for URLs, but {text} is not one: leave it out.")
    local = Path(os.path.expanduser(text))  # noqa: PTH111  (Path's raises on an unknown user)
    mounts.revalidate(local)
    if text and os.path.lexists(local):
        if revision is not None:
            raise Error(f"revision is for Hub ids, but {text} is a local path: leave it out.")
        return Source(_past_links(local))
    if not isinstance(path, str) or not _HUB_ID.fullmatch(text) or local.suffix == ".safetensors":
        raise Error(f"{text!r} does not exist: give a folder, a .safetensors file or a Hub id.")
    # A name under a folder that exists is probably a mistyped path, and is not sent to the Hub.
    if revision is None and os.path.isdir(local.parts[0]):  # noqa: PTH112  (Path's may raise)
        raise Error(
            f"{text!r} does not exist, though the folder {local.parts[0]!r} does: check the path. "
            'If a Hub id is meant, say so with HFReader(path, revision="main").'
        )
    return Source(*open_repo(text, revision), text)


def takes_revision(path: str) -> bool:
    """Tells whether a path is a Hub id, or the URL of a model there that names no revision."""
    if os.path.lexists(os.path.expanduser(path)):  # noqa: PTH111
        return False
    address = hub_urls.parse(path)
    return address.revision is None if address else not is_url(path)


def _past_links(path: Path) -> Path:
    """Follows links to the folder once, so that one such as `latest` may move during a load.

    A link to a file is not followed, because in the Hub cache its target has no neighbors.
    """
    is_folder = os.path.isdir(path)  # noqa: PTH112  (Path's raises if access is denied)
    folder = path if is_folder else path.parent
    real = Path(os.path.realpath(folder))
    if real == folder.absolute():
        return path
    return real if is_folder else real / path.name

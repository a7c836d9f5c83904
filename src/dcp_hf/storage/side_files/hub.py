"""This module gets the side files that a model's snapshot in the Hub cache lacks."""

import warnings
from collections.abc import Mapping
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.names import matches
from dcp_hf.storage.files import StorePath
from dcp_hf.storage.hub_ids import download, name_in_repo, path_on_hub, resolve
from dcp_hf.storage.side_files.search import (
    BOOKKEEPING,
    EXPORTS,
    TENSOR_FILES,
    is_never_copied,
    side_files,
)
from dcp_hf.storage.stores import hub_urls
from dcp_hf.storage.stores.hub_client import HubClient

# Files with these names may hold weights, so they are not fetched before they have been examined.
_MAYBE_WEIGHTS = ("*/*", *TENSOR_FILES, *EXPORTS, *BOOKKEEPING)

# The side files that this process has found among those, for each folder of the cache.
_examined: dict[StorePath, list[str]] = {}


def fetch_side_files(
    cached: StorePath, repo: str, commit: str, options: Mapping[str, Any] | None
) -> None:
    """Downloads what a save copies into `cached`, a folder of the cache, and no weights."""
    if hub_urls.is_offline():
        return
    try:
        client = HubClient(repo, options)
        remote, files = _on_hub(client, cached, commit)
        prefix = f"{remote.key}/" if remote.key else ""
        names = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
        download(client, commit, [prefix + n for n in names if not matches(n, _MAYBE_WEIGHTS)])
        # Their names alone do not tell these from a copy of the weights.
        maybe_weights = {n for n in names if matches(n, _MAYBE_WEIGHTS) and not is_never_copied(n)}
        if not all((cached / name).exists() for name in maybe_weights):
            if cached not in _examined:
                _examined[cached] = [f.name for f in side_files(remote) if f.name in maybe_weights]
            download(client, commit, [prefix + name for name in _examined[cached]])
    except Error as error:
        # On a cluster that is cut off from the Hub, this must not cost the weights.
        warnings.warn(f"Only cached side files are saved: {error}", stacklevel=1)


def uncached_file(
    cached: StorePath, repo: str, commit: str, options: Mapping[str, Any] | None
) -> StorePath | None:
    """Returns the Hub's copy of a file that the cache lacks, or None if there is none to be had.

    It is streamed and not downloaded, since every rank may want it.
    """
    if hub_urls.is_offline():
        return None
    try:
        remote, _ = _on_hub(HubClient(repo, options), cached, commit)
    except Error:
        return None
    return remote if remote.exists() else None


def _on_hub(client: HubClient, cached: StorePath, commit: str) -> tuple[StorePath, list[str]]:
    """Returns the Hub's counterpart of a path in the cache, and all the files of the commit."""
    _, files = resolve(client, commit, optional=True)
    name = name_in_repo(cached, client.repo, commit)
    return path_on_hub(client, commit, files, name), files

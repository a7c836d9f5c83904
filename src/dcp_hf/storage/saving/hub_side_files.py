"""Fetches the side files of a Hub repository into its snapshot in the cache."""

import glob
import warnings
from functools import cache

from dcp_hf.errors import Error
from dcp_hf.planners.globs import matches
from dcp_hf.storage.hub_ids import download
from dcp_hf.storage.remote.hub import HubOrigin
from dcp_hf.storage.remote.path import RemotePath
from dcp_hf.storage.saving import file_kinds as kinds
from dcp_hf.storage.saving.side_files import NOT_COPIED, side_files
from dcp_hf.storage.urls import STALL_SECONDS, retrying


def fetch_side_files(repo: str, commit: str) -> None:
    """Downloads what a save copies, and no copy of the weights."""
    try:
        download(repo, commit, ignore_patterns=list(NOT_COPIED))
        if names := _with_tensors(repo, commit):
            download(repo, commit, allow_patterns=list(map(glob.escape, names)))
    except (Error, OSError) as error:
        # On a cluster that is cut off from the Hub, this must not cost the weights.
        warnings.warn(f"Only cached side files are saved: {error}", stacklevel=1)


@cache
def _with_tensors(repo: str, commit: str) -> list[str]:
    """The side files that only their first bytes tell from a copy of the weights."""
    from huggingface_hub import constants, model_info

    if constants.HF_HUB_OFFLINE:
        return []
    info = retrying(
        lambda: model_info(repo, revision=commit, timeout=STALL_SECONDS), [], retried=True
    )
    files = [file.rfilename for file in info.siblings or ()]
    skipped = [f"{name}/*" for name in kinds.OTHER_FOLDERS]
    doubtful = {
        name
        for name in files
        if matches(name, NOT_COPIED) and not (kinds.is_never_copied(name) or matches(name, skipped))
    }
    remote = RemotePath(HubOrigin(repo, commit, files))
    return [file.name for file in side_files(remote) if file.name in doubtful] if doubtful else []

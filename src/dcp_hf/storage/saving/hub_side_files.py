"""Fetches the side files of a Hub repository into its snapshot in the cache."""

import glob
import warnings
from functools import cache

from dcp_hf.errors import Error
from dcp_hf.planners.globs import matches
from dcp_hf.storage import outages
from dcp_hf.storage.hub_ids import download
from dcp_hf.storage.remote.hub import HubOrigin
from dcp_hf.storage.remote.path import RemotePath
from dcp_hf.storage.saving import file_kinds as kinds
from dcp_hf.storage.saving.side_files import side_files
from dcp_hf.storage.urls import STALL_SECONDS

# What is not fetched before it is known to be a side file.
_NOT_AT_ONCE = ("*/*", *kinds.TENSOR_FILES, *kinds.EXPORTS, *kinds.BOOKKEEPING)


def fetch_side_files(repo: str, commit: str) -> None:
    """Downloads what a save copies, and no copy of the weights."""
    from huggingface_hub import constants

    try:
        download(repo, commit, ignore_patterns=list(_NOT_AT_ONCE))
        if not constants.HF_HUB_OFFLINE and (names := _others(repo, commit)):
            download(repo, commit, allow_patterns=list(map(glob.escape, names)))
    except (Error, OSError) as error:
        # On a cluster that is cut off from the Hub, this must not cost the weights.
        warnings.warn(f"Only cached side files are saved: {error}", stacklevel=1)


@cache
def _others(repo: str, commit: str) -> list[str]:
    """Lists the side files that their names alone do not tell from a copy of the weights."""
    from huggingface_hub import model_info

    info = outages.endpoint("The Hub").retrying(
        lambda: model_info(repo, revision=commit, timeout=STALL_SECONDS), brief=True
    )
    files = [file.rfilename for file in info.siblings or ()]
    doubtful = {n for n in files if matches(n, _NOT_AT_ONCE) and not kinds.is_never_copied(n)}
    remote = RemotePath(HubOrigin(repo, commit, files))
    return [file.name for file in side_files(remote) if file.name in doubtful] if doubtful else []

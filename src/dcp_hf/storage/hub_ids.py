"""Opens a Hub id: in the cache if its weights are there, else by range, else by download."""

import glob
import re
from functools import partial
from pathlib import Path
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.layouts.lora.config import ADAPTER_CONFIG
from dcp_hf.quant.schemes import SIDE_FILES
from dcp_hf.requirements import check_version
from dcp_hf.storage import folder, outages
from dcp_hf.storage.credentials import scrub, secrets_of
from dcp_hf.storage.remote.answers import NoRanges
from dcp_hf.storage.remote.hub import HubOrigin
from dcp_hf.storage.remote.origin import concurrently
from dcp_hf.storage.remote.path import AnyPath, RemotePath
from dcp_hf.storage.urls import STALL_SECONDS

_COMMIT = re.compile("[0-9a-f]{40}")


def open_repo(repo: str, revision: str | None) -> tuple[AnyPath, str]:
    """The folder, and the commit that every file of it comes from."""
    check_version("huggingface_hub")
    if resolved := _resolve(repo, revision):
        revision, files = resolved
        weights = sorted(file for file in files if file.endswith(".safetensors"))
        cached = _is_cached(repo, revision) or all(_in_cache(repo, revision, f) for f in weights)
        if not cached and (root := _streamed(repo, revision, files, weights[0])):
            return root, revision
    snapshot = _download_weights(repo, revision)
    return snapshot, snapshot.name


def _resolve(repo: str, revision: str | None) -> tuple[str, list[str]] | None:
    """The commit and its files. On None, `download` either uses the cache or says what is wrong."""
    try:
        from huggingface_hub import constants, model_info

        cached = _is_cached(repo, revision)
        if constants.HF_HUB_OFFLINE or (cached and _COMMIT.fullmatch(revision or "")):
            return None
        # With the weights at hand, a cluster that is cut off from the Hub should not wait for it.
        ask = partial(model_info, repo, revision=revision, timeout=STALL_SECONDS)
        info = outages.endpoint("The Hub").retrying(ask, brief=cached)
    except (ImportError, OSError, ValueError):
        return None
    return (info.sha, [file.rfilename for file in info.siblings or ()]) if info.sha else None


def _in_cache(repo: str, revision: str | None, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(repo, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _is_cached(repo: str, revision: str | None) -> bool:
    """Whether the weights that transformers would choose are."""
    if _in_cache(repo, revision, folder.SINGLE):
        return True
    index = _in_cache(repo, revision, folder.INDEX)
    return index is not None and all(f.exists() for f in set(folder.read_index(index).values()))


def _streamed(repo: str, commit: str, files: list[str], sample: str) -> RemotePath | None:
    """None if the server does not send ranges of `sample`, one of the weight files."""
    origin = HubOrigin(repo, commit, files)
    wanted = [name for name in (folder.CONFIG, folder.INDEX) if name in files]
    calls = [partial(origin.content, name, folder.limit_of(name), keep=True) for name in wanted]
    try:
        # From the second byte, so that the whole file cannot pass for the range.
        concurrently([*calls, partial(origin.read, sample, 1, 2)])
    except NoRanges:
        return None
    return RemotePath(origin)


def download(repo: str, revision: str | None, **patterns: Any) -> Path:
    """Fetches files into the Hub cache, and gives their folder there."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise Error(
            f"{repo} is not a local path. To read it from the Hub, install huggingface_hub "
            "(the extra `hub` of dcp-hf)."
        ) from None
    try:
        return Path(snapshot_download(repo, revision=revision, **patterns))
    # The client's failures (HTTP, transport, cache, validation) have no common base.
    except Exception as cause:
        said = scrub(str(cause), secrets_of("", {}))
        raise Error(
            f"{repo} is not a local path, and the Hub did not supply it ({said}). Check the "
            "name, the revision and `hf auth login`."
        ) from None


def _download_weights(repo: str, revision: str | None) -> Path:
    """The config, and the weights that transformers would choose."""

    def fetch(revision: str | None, patterns: list[str]) -> Path:
        return download(repo, revision, allow_patterns=patterns)

    configs = [folder.CONFIG, ADAPTER_CONFIG, *SIDE_FILES]
    snapshot = fetch(revision, [*configs, folder.SINGLE, folder.INDEX])
    if (snapshot / folder.SINGLE).exists():
        return snapshot
    if (snapshot / folder.INDEX).exists():
        files = set(folder.read_index(snapshot / folder.INDEX).values())
        shards = [glob.escape(folder.relative(file, snapshot)) for file in files]
        return fetch(snapshot.name, [*shards, "model*.checksums.json"])
    return fetch(snapshot.name, ["*.safetensors", "*.safetensors.index.json"])

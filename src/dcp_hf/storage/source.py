"""Turns what the caller names (a folder, a file or a Hub id) into a local path."""

import glob
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.storage import folder

URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]*)://")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class Source(NamedTuple):
    path: Path
    # The commit that a Hub id resolved to.
    revision: str = ""
    repo: str = ""


def locate(path: str | os.PathLike[str], revision: str | None = None) -> Source:
    text = os.fspath(path)
    if url := URL.match(text):
        # The rest of a URL may hold credentials.
        raise Error(
            f"{url[1]}:// URLs are not supported: give a local or mounted folder, or a Hub id."
        )
    local = Path(os.path.expanduser(text))  # noqa: PTH111  (Path's raises on an unknown user)
    if text and os.path.lexists(local):
        if revision is not None:
            raise Error(f"revision is for Hub ids, but {text} is a local path: leave it out.")
        return Source(local)
    if not isinstance(path, str) or not _HUB_ID.fullmatch(text) or local.suffix == ".safetensors":
        raise Error(f"{text!r} does not exist: give a folder, a .safetensors file or a Hub id.")
    # A name under a folder that exists is probably a mistyped path, and is not sent to the Hub.
    if revision is None and Path(local.parts[0]).is_dir():
        raise Error(
            f"{text!r} does not exist, though the folder {local.parts[0]!r} does: check the path. "
            'If a Hub id is meant, say so with revision="main".'
        )
    snapshot = _download_weights(text, revision)
    return Source(snapshot, snapshot.name, text)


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
        raise Error(
            f"{repo} is not a local path, and the Hub did not supply it ({cause}). Check the "
            "name, the revision and `hf auth login`."
        ) from None


def _download_weights(repo: str, revision: str | None) -> Path:
    """The config, and the weights that transformers would choose."""

    def fetch(revision: str | None, patterns: list[str]) -> Path:
        return download(repo, revision, allow_patterns=patterns)

    snapshot = fetch(revision, [folder.CONFIG, folder.SINGLE, folder.INDEX])
    if (snapshot / folder.SINGLE).exists():
        return snapshot
    if (snapshot / folder.INDEX).exists():
        files = set(folder.read_index(snapshot / folder.INDEX).values())
        shards = [glob.escape(str(file.relative_to(snapshot))) for file in files]
        return fetch(snapshot.name, [*shards, "model*.checksums.json"])
    snapshot = fetch(snapshot.name, ["*.safetensors", "*.safetensors.index.json"])
    if not any(snapshot.glob("*.safetensors")):
        raise Error(
            f"{repo} has no safetensors weights, and pickled ones (.bin) are never opened. If you "
            "trust them, convert them once: from_pretrained(name).save_pretrained(folder)."
        )
    return snapshot

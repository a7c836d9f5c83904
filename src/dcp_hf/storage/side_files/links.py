"""This module decides which symbolic links of a source are followed.

A saved folder is made to be published, and a cloned source may link to any file of the machine.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from dcp_hf.storage.folder import CONFIG

# The kernel follows no more links than this either.
_MAX_HOPS = 40
# git-annex keeps the content of a clone's large files here.
_ANNEX = (".git", "annex", "objects")


def stays_inside(path: Path, root: Path) -> bool:
    """Returns whether `path` leads to a visible file of `root`, or to its blob in the Hub cache."""
    root, target = Path(os.path.realpath(root)), Path(os.path.realpath(path))
    if target.is_relative_to(root):
        parts = target.relative_to(root).parts
        # .git/config and .env may hold credentials.
        return parts[:3] == _ANNEX or not any(part.startswith(".") for part in parts)
    repositories = {parent.parent for parent in root.parents if parent.name == "snapshots"}
    owners = set(_blob_owners(path))
    # A folder of links into the cache has the repository that its config or weights come from.
    linked = (
        r for file in (root / CONFIG, *root.glob("*.safetensors")) for r in _blob_owners(file)
    )
    return bool(owners & repositories) or any(
        repository in owners and repository.name.startswith("models--") for repository in linked
    )


def _blob_owners(path: Path) -> Iterator[Path]:
    """Yields the parent of each `blobs` folder that a chain of links passes through.

    The chain need not end there, since a blob may itself link to a shared store.
    """
    for _ in range(_MAX_HOPS):
        if not path.is_symlink():
            return
        target = path.parent / path.readlink()
        path = Path(os.path.realpath(target.parent), target.name)
        if path.parent.name == "blobs":
            yield path.parent.parent

"""What a save can do on a mount that makes files and never removes one.

That is mountpoint-s3 without `--allow-delete`. A checkpoint can be added to a folder there, with
its config and its index last, but nothing can be replaced or taken back.
"""

import warnings
from collections.abc import Callable, Iterable

from dcp_hf.errors import Error, human_size, listing
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store

_REMEDY = "mount it with --allow-delete (mountpoint-s3), or save to the bucket's s3:// URL"


def check_nothing_to_remove(store: Store, workspace: Workspace, names: Iterable[str]) -> None:
    """Raises if the save would have to replace or remove these files, and the mount cannot."""
    if not workspace.abilities.deletes and (names := sorted(names)):
        heading = (
            f"{store.label} does not let files be deleted, and these are in the way. Name a new "
            f"folder, {_REMEDY}:"
        )
        raise Error(listing(heading, names))


def tidy_up(store: Store, workspace: Workspace, discard: Callable[[], object]) -> None:
    """Calls `discard` to remove a committed save's workspace, if the store allows it.

    The save can no longer fail. It warns of what it leaves, unless that is a few bytes of marks.
    """
    left = f"The save is whole, but has left {store.label}/{workspace.name} behind"
    try:
        if workspace.abilities.deletes:
            discard()
        elif size := sum(e.size or 0 for e in store.list(f"{workspace.name}/staged").values()):
            staged = f"with {human_size(size)} of staged pieces that cannot be deleted there"
            warnings.warn(f"{left}, {staged}. To avoid that, {_REMEDY}.", stacklevel=1)
    except OSError as cause:
        warnings.warn(f"{left} ({cause}).", stacklevel=1)

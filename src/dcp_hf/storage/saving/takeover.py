"""Makes one save, or one conversion, the only one that goes on in a folder.

Each makes its workspace first, and lists the folder afterwards, so of any two at least one sees the
other. That one stops the other, or gives way. No lock is taken: a killed process could not release
one in an object store, and many cluster file systems have none.
"""

from collections.abc import Mapping

from dcp_hf.errors import Error
from dcp_hf.storage.saving.workspace import Workspace
from dcp_hf.storage.stores.store import Entry, Store


def workspaces_in(entries: Mapping[str, Entry], prefix: str) -> list[str]:
    return sorted(n for n, entry in entries.items() if entry.size is None and n.startswith(prefix))


def take_over(store: Store, own: Workspace, prefix: str, before: Mapping[str, Entry]) -> list[str]:
    """Starts `own`, and stops all other workspaces, whose names it returns.

    Args:
        before: The folder's listing from before `own` existed.
    """
    own.start(store)
    others = [name for name in workspaces_in(store.list(), prefix) if name != own.name]
    # Two that start together may see each other, and must not both be stopped.
    if any(name not in before and name < own.name for name in others):
        raise overtaken(store)
    for name in others:
        Workspace(name, own.abilities).revoke(store)
    return others


def overtaken(store: Store) -> Error:
    return Error(
        f"Another save has got ahead of this one in {store.label}: run one save at a time there."
    )

"""Makes one save, or one conversion, the only one that goes on in a folder.

Each makes its workspace first, and lists the folder afterwards, so of any two at least one sees the
other. That one stops the other, or gives way. No lock is taken: a killed process could not release
one in an object store, and many cluster file systems have none.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_WEIGHTS
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.folder import INDEX, LAYOUT_MANIFEST
from dcp_hf.storage.stores.store import Entry, Store

# One of these changes whenever a save or a conversion commits.
_COMMITTED = (INDEX, ADAPTER_WEIGHTS, LAYOUT_MANIFEST)


def workspaces_in(entries: Mapping[str, Entry], prefix: str) -> list[str]:
    return sorted(n for n, entry in entries.items() if entry.size is None and n.startswith(prefix))


@contextmanager
def new_workspace(store: Store, prefix: str, *, several_hosts: bool) -> Iterator[Workspace]:
    """Makes a workspace, which is removed again only if the block fails."""
    name = Workspace.new_name(prefix)
    try:
        try:
            abilities = store.probe(name, several_hosts=several_hosts)
        except FileNotFoundError:
            raise overtaken(store) from None
        yield Workspace(name, abilities)
    except BaseException:
        with suppress(OSError):
            store.remove_folder(name)
        raise


def take_over(store: Store, own: Workspace, prefix: str, before: Mapping[str, Entry]) -> list[str]:
    """Starts `own`, and stops all other workspaces, whose names it returns.

    Args:
        before: The folder's listing from before `own` existed.
    """
    own.start(store)
    now = store.list()
    others = [name for name in workspaces_in(now, prefix) if name != own.name]
    # Two that start together may see each other, and must not both be stopped.
    gives_way = any(name not in before and name < own.name for name in others)
    if gives_way or any(now.get(name) != before.get(name) for name in _COMMITTED):
        raise overtaken(store)
    for name in others:
        Workspace(name, own.abilities).revoke(store)
    return others


def overtaken(store: Store) -> Error:
    return Error(
        f"Another save has got ahead of this one in {store.label}: run one save at a time there."
    )

"""This module finishes or rolls back a save that has died, failed, or been stopped by another.

A save that has withdrawn its commit marker is finished from its recovery record. Any other is
rolled back, by removing the files that its workspace lists. Every step can be repeated, from any
process, and allows for the save being alive after all.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.storage.commit.listing import FolderListing, read_object
from dcp_hf.storage.commit.workspace import (
    CREATED_ADAPTER,
    CREATED_SIDE_FILES,
    CREATED_WEIGHTS,
    RUNNING,
    Workspace,
    discard,
)
from dcp_hf.storage.folder import INDEX, names_inside
from dcp_hf.storage.record import MARKER_BY_RECORD, RECORD, Record
from dcp_hf.storage.stores.store import Store

# The metadata of a provisional index has the name of its save's workspace under this key.
PROVISIONAL = "dcp_hf_provisional"


class UnfinishedSave:
    """An `UnfinishedSave` is a save whose workspace, the folder `name`, is still there."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name

    def record(self, kind: str = RECORD) -> Record | None:
        """Returns the recovery record if the save has gone too far to be rolled back."""
        store, path = self._store, f"{self._name}/{kind}"
        if kind not in store.list(self._name):
            return None
        if read_object(store, MARKER_BY_RECORD[kind]) is not None:
            return None
        return Record.parse(store.read(path), Path(store.label, path))

    def uncommitted_weights(self, folder: FolderListing) -> list[str]:
        """Returns the save's shards and checksum file, unless the folder's index names them."""
        committed = {INDEX, *folder.indexed}
        return [name for name in self._declared(CREATED_WEIGHTS) if name not in committed]

    def uncommitted_adapter(self) -> list[str]:
        """Returns the adapter files that the save writes in place, unless the config is there."""
        store = self._store
        if CREATED_ADAPTER in store.names(self._name) and not read_object(store, ADAPTER_CONFIG):
            return self._declared(CREATED_ADAPTER)
        return []

    def recover(self, actor: Workspace, known: Collection[str] = ()) -> None:
        """Finishes the save if it has to be finished, and otherwise rolls it back.

        Args:
            actor: The workspace of the save that does the work, which may be this save's own.
            known: Files that this save has created, in case another has removed its list of them.
        """
        store, name = self._store, self._name
        if not actor.abilities.deletes:
            Workspace(name, actor.abilities).stop(store)
            return
        entries = store.list(name)
        # If the save is alive after all, it sees this before it relies on its record.
        store.remove(f"{name}/{RUNNING}")
        created = [*self._declared(CREATED_WEIGHTS), *known]
        if actor.name == name and (CREATED_WEIGHTS not in entries or actor.revoked(store)):
            # The save never began, or a later one has taken over and may be finishing its record.
            if CREATED_WEIGHTS in entries and not MARKER_BY_RECORD.keys().isdisjoint(entries):
                return
            store.each(store.remove, set(known) - FolderListing.of(store).indexed if known else ())
            discard(store, name, known)
            return
        for kind in MARKER_BY_RECORD:
            if record := self.record(kind):
                self._finish(actor, record, kind)
                break
        else:
            self._roll_back(actor, created, entries)
        discard(store, name, created)

    def _finish(self, actor: Workspace, record: Record, kind: str) -> None:
        """Does what is left of the recovery record, and publishes the commit marker last."""
        store, marker = self._store, MARKER_BY_RECORD[kind]
        for name in record.publish:
            self._publish_if_staged(actor, name)
        now = FolderListing.of(store)
        if not (now.indexed if kind == RECORD else now.entries.keys()) & set(record.publish):
            raise Error(
                f"{store.label}/{self._name} is from a save that died, and lacks some files. "
                f"Check the weights beside it, restore {marker}, and save again."
            )
        actor.remove(store, record.remove)
        store.each(store.sync, {"", *(name.rpartition("/")[0] for name in record.publish)})
        self._publish_if_staged(actor, marker)
        store.sync()
        store.remove(f"{self._name}/{kind}")

    def _publish_if_staged(self, actor: Workspace, name: str) -> None:
        store, staged = self._store, f"{self._name}/files/{name}"
        if not (entry := store.entry(staged)):
            return
        # A save that is alive after all may get there first.
        with suppress(FileNotFoundError):
            if actor.abilities.renames_small:
                store.rename(staged, name)
            else:
                store.copy(staged, name, entry.size or 0)

    def _roll_back(self, actor: Workspace, created: list[str], entries: Collection[str]) -> None:
        """Removes what the save has created and the folder's checkpoint does not use.

        Args:
            entries: The names at the top of the save's workspace.
        """
        store = self._store
        # Without these files, a save that is alive after all can no longer commit.
        for name in (*MARKER_BY_RECORD, f"files/{INDEX}", f"files/{ADAPTER_WEIGHTS}"):
            store.remove(f"{self._name}/{name}")
        actor.remove(store, set(created) - {INDEX} - FolderListing.of(store).indexed)
        if CREATED_ADAPTER in entries:
            actor.remove(store, self.uncommitted_adapter())
        if not FolderListing.of(store).shards:
            actor.remove(store, self._declared(CREATED_SIDE_FILES))
        index = read_object(store, INDEX)
        if INDEX in created and (
            index is None or index.get("metadata") == {PROVISIONAL: self._name}
        ):
            actor.remove(store, [INDEX])

    def _declared(self, file_list: str) -> list[str]:
        return read_file_list(self._store, f"{self._name}/{file_list}")


def read_file_list(store: Store, path: str) -> list[str]:
    """Returns the files that a transaction has declared, or none if its list is not whole."""
    names = (read_object(store, path) or {}).get("files", [])
    return names_inside(names, Path(store.label, path))

"""What a save has put in a folder: how that is published, and how it is cleared away."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.storage import checksums
from dcp_hf.storage.commit.takeover import workspaces_in
from dcp_hf.storage.commit.workspace import RUNNING, Workspace
from dcp_hf.storage.folder import CONFIG, INDEX, SINGLE, WORKSPACE, names_inside
from dcp_hf.storage.record import CONFIGS, RECORD, Record
from dcp_hf.storage.stores.store import Entry, Store

# In the metadata of an index that stands in while a save is under way, with its workspace.
PROVISIONAL = "dcp_hf_provisional"
_CREATED, _BESIDE, _ADAPTER = "created.json", "beside.json", "adapter-created.json"

# Whatever some loader would take for the model. An adapter or a head of the caller's is not that.
_SHARD = re.compile(
    r"(?:model|(?:model(?:-[0-9a-f]+)?|consolidated|shard-[0-9]+-model)-[0-9]+-of-[0-9]+)"
    r"\.safetensors|pytorch_model(?:-[0-9]+-of-[0-9]+)?\.bin"
    r"|consolidated(?:\.[0-9]+)?\.(?:pth?|safetensors)"
)
_BOOKKEEPING = re.compile(
    r"(?:(?:model|consolidated)\.safetensors|pytorch_model\.bin)\.index\.json"
    r"|model(?:-[0-9a-f]+)?\.checksums\.json"
)


class Holdings(NamedTuple):
    """What a folder holds."""

    entries: dict[str, Entry]
    # Empty if there is no readable config.json.
    config: dict[str, Any]
    shards: list[str]
    # With their indexes and checksums, and in the order in which to remove them.
    files: list[str]
    # What the index names, whether it is there or not.
    indexed: set[str]
    # The checksum file, if the index names one that is there.
    checksums: str | None

    @classmethod
    def of(cls, store: Store) -> "Holdings":
        entries = store.list()
        present = {name for name, entry in entries.items() if entry.size is not None}
        index, config = store.each(
            lambda name: (name in present and read_object(store, name)) or {}, (INDEX, CONFIG)
        )
        weight_map, metadata = index.get("weight_map"), index.get("metadata")
        indexed = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
        named = indexed | {str(config.get("transformers_weights"))}
        sums = str(metadata.get(checksums.KEY)) if isinstance(metadata, dict) else ""
        indexed.add(sums)
        shards = [n for n in present if _SHARD.fullmatch(n) or (n in named and ".safetensors" in n)]
        # Loaders prefer model.safetensors to an index, so its removal brings the new weights.
        shards.sort(key=lambda name: (name != SINGLE, name))
        files = shards + sorted(filter(_BOOKKEEPING.fullmatch, present))
        return cls(entries, config, shards, files, indexed, sums if sums in present else None)


def read_object(store: Store, name: str, *span: int) -> dict[str, Any] | None:
    """None if the file is absent or is not a JSON object, as one that was cut short is not."""
    with suppress(FileNotFoundError, ValueError, RecursionError):
        if isinstance(parsed := json.loads(store.read(name, *span)), dict):
            return parsed
    return None


class Leftovers:
    """Of the save whose workspace is `name`. Every step can be repeated, from any process."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self.name = store, name

    @classmethod
    def all_in(cls, store: Store, entries: Mapping[str, Entry]) -> "list[Leftovers]":
        return [cls(store, name) for name in workspaces_in(entries, WORKSPACE)]

    def declare(self, weights: Iterable[str]) -> None:
        """Before any of them exists."""
        self._declare(_CREATED, weights)

    def declare_beside(self, side_files: Iterable[str]) -> None:
        """At the last moment, since until then a file of such a name would be somebody else's."""
        self._declare(_BESIDE, side_files)

    def declare_adapter(self) -> None:
        """Notes that an adapter's files are to be written under their final names."""
        self._declare(_ADAPTER, [ADAPTER_WEIGHTS, ADAPTER_CONFIG])

    def uncommitted_adapter(self) -> list[str]:
        """Returns such files of the save's, unless the adapter has got its config."""
        store = self._store
        unfinished = _ADAPTER in store.names(self.name) and not read_object(store, ADAPTER_CONFIG)
        return self._declared(_ADAPTER) if unfinished else []

    def record(self, kind: str = RECORD) -> Record | None:
        """Set if the save has gone too far to be taken back, and has not finished."""
        store, path = self._store, f"{self.name}/{kind}"
        if kind not in store.list(self.name) or read_object(store, CONFIGS[kind]) is not None:
            return None
        return Record.parse(store.read(path), Path(store.label, path))

    def uncommitted(self, holdings: Holdings) -> list[str]:
        """The save's shards and checksums, unless the index has come to name them."""
        return [n for n in self._declared(_CREATED) if n not in {INDEX, *holdings.indexed}]

    def clear(self, actor: Workspace, known: Iterable[str] = ()) -> None:
        """Finishes the save if it must be finished, and else takes it back.

        Args:
            actor: The workspace of the save that does so, which may be this one.
            known: Files of the save's, should another have removed its list of them.
        """
        if not actor.abilities.deletes:
            Workspace(self.name, actor.abilities).stop(self._store)
            return
        store, held = self._store, self._store.list(self.name)
        # Should the save be alive after all, it sees this before it relies on its record.
        store.remove(f"{self.name}/{RUNNING}")
        created = [*self._declared(_CREATED), *known]
        if actor.name == self.name and (_CREATED not in held or actor.revoked(store)):
            # It never began, or a later save has taken over, which may be finishing its record.
            if _CREATED in held and not CONFIGS.keys().isdisjoint(held):
                return
            store.each(store.remove, set(known) - Holdings.of(store).indexed if known else ())
            self.discard(known)
            return
        for kind in CONFIGS:
            if record := self.record(kind):
                self._carry_out(actor, record, kind)
                store.remove(f"{self.name}/{kind}")
                self.discard(created)
                return
        for name in (*CONFIGS, f"files/{INDEX}", f"files/{ADAPTER_WEIGHTS}"):
            store.remove(f"{self.name}/{name}")
        actor.remove(store, set(created) - {INDEX} - Holdings.of(store).indexed)
        if _ADAPTER in held:
            actor.remove(store, self.uncommitted_adapter())
        if not Holdings.of(store).shards:
            actor.remove(store, self._declared(_BESIDE))
        index = read_object(store, INDEX)
        if INDEX in created and (
            index is None or index.get("metadata") == {PROVISIONAL: self.name}
        ):
            actor.remove(store, [INDEX])
        self.discard(created)

    def discard(self, shards: Iterable[str] = ()) -> None:
        """A lost answer leaves an upload behind even in a save that succeeds."""
        names, store = set(shards), self._store
        store.together(
            lambda: store.abort_uploads(lambda n: n in names or n.startswith(f"{self.name}/")),
            lambda: store.remove_folder(self.name),
        )

    def _carry_out(self, actor: Workspace, record: Record, kind: str) -> None:
        store = self._store

        def publish(name: str) -> None:
            if not (entry := store.entry(waiting := f"{self.name}/files/{name}")):
                return
            # A save that is alive after all may get there first.
            with suppress(FileNotFoundError):
                if actor.abilities.renames_small:
                    store.rename(waiting, name)
                else:
                    store.copy(waiting, name, entry.size or 0)

        for name in record.publish:
            publish(name)
        now = Holdings.of(store)
        if not (now.indexed if kind == RECORD else now.entries.keys()) & set(record.publish):
            raise Error(
                f"{store.label}/{self.name} is from a save that died, and lacks some files. "
                f"Check the weights beside it, restore {CONFIGS[kind]}, and save again."
            )
        actor.remove(store, record.remove)
        store.each(store.sync, {"", *(name.rpartition("/")[0] for name in record.publish)})
        publish(CONFIGS[kind])
        store.sync()

    def _declare(self, manifest: str, names: Iterable[str]) -> None:
        self._store.put(f"{self.name}/{manifest}", json.dumps({"files": list(names)}).encode())
        self._store.sync(self.name)

    def _declared(self, manifest: str) -> list[str]:
        path = f"{self.name}/{manifest}"
        names = (read_object(self._store, path) or {}).get("files", [])
        return names_inside(names, Path(self._store.label, path))

"""What a save has put in a folder: how that is published, and how it is cleared away."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.storage import checksums
from dcp_hf.storage.folder import CONFIG, INDEX, SINGLE, WORKSPACE, names_inside
from dcp_hf.storage.record import RECORD, Record
from dcp_hf.storage.saving.workspace import RUNNING
from dcp_hf.storage.stores.store import Entry, Store

# In the metadata of an index that stands in while a save is under way, with its workspace.
PROVISIONAL = "dcp_hf_provisional"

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
        self._store, self._name = store, name

    @classmethod
    def all_in(cls, store: Store, holdings: Holdings) -> "list[Leftovers]":
        folders = sorted(name for name, entry in holdings.entries.items() if entry.size is None)
        return [cls(store, name) for name in folders if name.startswith(WORKSPACE)]

    def declare(self, weights: Iterable[str]) -> None:
        """Before any of them exists."""
        self._declare("created.json", weights)

    def declare_beside(self, side_files: Iterable[str]) -> None:
        """At the last moment, since until then a file of such a name would be somebody else's."""
        self._declare("beside.json", side_files)

    def record(self) -> Record | None:
        """Set if the save has gone too far to be taken back, and has not finished."""
        store, path = self._store, f"{self._name}/{RECORD}"
        if RECORD not in store.list(self._name) or read_object(store, CONFIG) is not None:
            return None
        return Record.parse(store.read(path), Path(store.label, path))

    def uncommitted(self, holdings: Holdings) -> list[str]:
        """The save's shards and checksums, unless the index has come to name them."""
        return [n for n in self._declared("created.json") if n not in {INDEX, *holdings.indexed}]

    def clear(self, known: Iterable[str] = ()) -> None:
        """Finishes the save if it must be finished, and else takes it back.

        `known` are files of the save's, should another have removed its list of them.
        """
        store, created = self._store, [*self._declared("created.json"), *known]
        # Should the save be alive after all, it sees this before it relies on its record.
        store.remove(f"{self._name}/{RUNNING}")
        if record := self.record():
            self._carry_out(record)
            store.remove(f"{self._name}/{RECORD}")
            self.discard(created)
            return
        for name in (RECORD, f"files/{INDEX}"):
            store.remove(f"{self._name}/{name}")
        store.each(store.remove, set(created) - {INDEX} - Holdings.of(store).indexed)
        if not Holdings.of(store).shards:
            store.each(store.remove, self._declared("beside.json"))
        index = read_object(store, INDEX)
        if INDEX in created and (
            index is None or index.get("metadata") == {PROVISIONAL: self._name}
        ):
            store.remove(INDEX)
        self.discard(created)

    def discard(self, shards: Iterable[str]) -> None:
        """A lost answer leaves an upload behind even in a save that succeeds."""
        names, store = set(shards), self._store
        store.together(
            lambda: store.abort_uploads(lambda n: n in names or n.startswith(f"{self._name}/")),
            lambda: store.remove_folder(self._name),
        )

    def _carry_out(self, record: Record) -> None:
        store = self._store
        renames = store.probe(self._name, several_hosts=False).renames

        def publish(name: str) -> None:
            folder, _, base = (waiting := f"{self._name}/files/{name}").rpartition("/")
            if base not in store.list(folder):
                return
            if renames:
                store.rename(waiting, name)
            else:
                store.put(name, store.read(waiting))

        for name in record.publish:
            publish(name)
        if not Holdings.of(store).indexed.intersection(record.publish):
            raise Error(
                f"{store.label}/{self._name} is from a save that died, and lacks some files. "
                "Check the weights beside it, restore config.json, and save again."
            )
        for name in record.remove:
            store.remove(name)
        store.sync()
        publish(CONFIG)
        store.sync()

    def _declare(self, manifest: str, names: Iterable[str]) -> None:
        self._store.put(f"{self._name}/{manifest}", json.dumps({"files": list(names)}).encode())
        self._store.sync(self._name)

    def _declared(self, manifest: str) -> list[str]:
        path = f"{self._name}/{manifest}"
        names = (read_object(self._store, path) or {}).get("files", [])
        return names_inside(names, Path(self._store.label, path))

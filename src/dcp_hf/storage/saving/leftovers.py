"""What a save has put in a folder: how that is published, and how it is cleared away."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dcp_hf.storage import checksums
from dcp_hf.storage.folder import CONFIG, INDEX, SINGLE, WORKSPACE, names_inside
from dcp_hf.storage.record import RECORD, Record
from dcp_hf.storage.store import Store

# In the metadata of an index that stands in while a save is under way.
PROVISIONAL = "dcp_hf_provisional"

# Whatever some loader would take for the model. An adapter or a head of the caller's is not that.
_SHARD = re.compile(
    r"(?:model|consolidated.*|(?:model(?:-[0-9]+)?|shard-[0-9]+-model)-[0-9]+-of-[0-9]+)"
    r"\.safetensors|pytorch_model(?:-[0-9]+-of-[0-9]+)?\.bin|consolidated.*\.pth?"
)
_BOOKKEEPING = re.compile(
    r"(?:(?:model|consolidated)\.safetensors|pytorch_model\.bin)\.index\.json"
    r"|model(?:-[0-9]+)?\.checksums\.json"
)


class Weights(NamedTuple):
    shards: list[str]
    # With their indexes and checksums, and in the order in which to remove them.
    files: list[str]
    # What the index names, whether it is there or not.
    indexed: set[str]


def weights_in(store: Store) -> Weights:
    present = {name for name, size in store.list().items() if size is not None}
    index = read_object(store, INDEX) or {}
    weight_map, metadata = index.get("weight_map"), index.get("metadata")
    indexed = set(map(str, weight_map.values())) if isinstance(weight_map, dict) else set()
    named = indexed | {str((read_object(store, CONFIG) or {}).get("transformers_weights"))}
    if isinstance(metadata, dict) and checksums.KEY in metadata:
        indexed.add(str(metadata[checksums.KEY]))
    shards = [n for n in present if _SHARD.fullmatch(n) or (n in named and ".safetensors" in n)]
    # Loaders prefer model.safetensors to an index, so its removal is what brings the new weights.
    shards.sort(key=lambda name: (name != SINGLE, name))
    return Weights(shards, shards + sorted(filter(_BOOKKEEPING.fullmatch, present)), indexed)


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
    def all_in(cls, store: Store) -> "list[Leftovers]":
        folders = sorted(name for name, size in store.list().items() if size is None)
        return [cls(store, name) for name in folders if name.startswith(WORKSPACE)]

    def declare(self, weights: Iterable[str]) -> None:
        """Before any of them exists."""
        self._declare("created.json", weights)

    def declare_beside(self, side_files: Iterable[str]) -> None:
        """At the last moment, since until then a file of such a name would be somebody else's."""
        self._declare("beside.json", side_files)

    def publish(self, name: str, *, renames: bool) -> None:
        waiting = f"{self._name}/files/{name}"
        if renames:
            self._store.rename(waiting, name)
        else:
            self._store.put(name, self._store.read(waiting))

    def record(self) -> Record | None:
        """Set if the save has gone too far to be taken back, and has not finished."""
        store, path = self._store, f"{self._name}/{RECORD}"
        if RECORD not in store.list(self._name) or read_object(store, CONFIG) is not None:
            return None
        return Record.parse(store.read(path), Path(store.label, path))

    def carry_out(self, record: Record, *, renames: bool) -> None:
        store = self._store

        def publish(names: Iterable[str]) -> None:
            for name in names:
                folder, _, base = f"{self._name}/files/{name}".rpartition("/")
                if base in store.list(folder):
                    self.publish(name, renames=renames)

        publish(record.publish)
        for name in record.remove:
            store.remove(name)
        store.sync()
        publish([CONFIG])
        store.sync()

    def uncommitted(self) -> list[str]:
        """The save's shards and checksums, unless the index has come to name them."""
        indexed = weights_in(self._store).indexed
        return [n for n in self._declared("created.json") if n not in indexed and n != INDEX]

    def clear(self) -> None:
        """Finishes the save if it must be finished, and else takes it back."""
        store = self._store
        if record := self.record():
            self.carry_out(record, renames=store.probe(self._name, several_hosts=False).renames)
            self.discard()
            return
        # Should the save be alive after all, it can no longer commit.
        for name in ("running", RECORD, f"files/{INDEX}"):
            store.remove(f"{self._name}/{name}")
        for name in self.uncommitted():
            store.remove(name)
        if not weights_in(store).shards:
            for name in self._declared("beside.json"):
                store.remove(name)
        index = read_object(store, INDEX)
        provisional = index is None or PROVISIONAL in str(index.get("metadata"))
        if provisional and INDEX in self._declared("created.json"):
            store.remove(INDEX)
        self.discard()

    def discard(self) -> None:
        self._store.remove(f"{self._name}/{RECORD}")
        self._store.remove_folder(self._name)

    def _declare(self, manifest: str, names: Iterable[str]) -> None:
        self._store.put(f"{self._name}/{manifest}", json.dumps({"files": list(names)}).encode())
        self._store.sync(self._name)

    def _declared(self, manifest: str) -> list[str]:
        path = f"{self._name}/{manifest}"
        names = (read_object(self._store, path) or {}).get("files", [])
        return names_inside(names, Path(self._store.label, path))

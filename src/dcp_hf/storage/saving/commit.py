"""Makes a save the folder's checkpoint, so that wherever it dies no loader finds a mix.

The index is the commit record. Until the new one is in place, the old one names the old shards. A
fresh folder gets an index that names an absent file, because without any, vLLM loads whatever
shards it finds. New shards never take an old one's name, and old weights are removed last.

Where one rename cannot do it (the config changes too, there is no rename, or the old weights have
no index to replace), a recovery record is written and `config.json` is removed first and written
last. In between, other loaders fail, and ours follows the record.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.storage import checksums
from dcp_hf.storage.folder import CONFIG, INDEX, SINGLE, UNFINISHED, encode_json
from dcp_hf.storage.header import MAX_HEADER_BYTES
from dcp_hf.storage.record import RECORD, Record
from dcp_hf.storage.saving.leftovers import PROVISIONAL, Leftovers, read_object, weights_in
from dcp_hf.storage.saving.workspace import Workspace
from dcp_hf.storage.store import Store


class Commit:
    """For the coordinator. Making one clears away dead saves, and leaves the checkpoint alone."""

    def __init__(self, store: Store, *, overwrite: bool, several_hosts: bool) -> None:
        self._store = store
        dead = Leftovers.all_in(store)
        spoken_for = {name for each in dead for name in each.uncommitted()}
        held = [name for name in weights_in(store).shards if name not in spoken_for]
        if not overwrite and (held or any(each.record() for each in dead)):
            heading = (
                f"{store.label} holds a checkpoint. Name a new folder, or pass overwrite=True:"
            )
            raise Error(listing(heading, held or [INDEX]))
        for each in dead:
            each.clear()

        self._present, self._old = store.list(), weights_in(store)
        name = Workspace.new_name()
        self._leftovers = Leftovers(store, name)
        try:
            self.workspace = Workspace(name, store.probe(name, several_hosts=several_hosts))
        except OSError:
            store.remove_folder(name)
            raise

    def names(self, shards: int) -> list[str]:
        """For the shards. The usual ones, unless the folder has one of them already."""
        taken = {*self._present, *self._old.indexed}
        for stem in (f"model-{n}" if n > 1 else "model" for n in count(1)):
            self._shards = [f"{stem}-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
            self._checksums = f"{stem}.checksums.json"
            if taken.isdisjoint([*self._shards, self._checksums]):
                break
        return self._shards

    def begin(self, config: Mapping[str, Any], side_files: Iterable[tuple[str, bytes]]) -> None:
        """Everything that can be refused or fail early does so here, before any tensor moves."""
        store, workspace, present = self._store, self.workspace, self._present
        fresh, standard = not self._old.shards, SINGLE in present or INDEX in present
        if not (fresh or standard or workspace.abilities.renames):
            raise Error(
                f"{store.label} holds weights without an index, and cannot rename files, so they "
                "cannot be replaced safely: save to a new folder."
            )
        indexing = fresh or SINGLE in present
        created = [*self._shards, self._checksums, *([INDEX] * (indexing and INDEX not in present))]
        workspace.start(store)
        self._leftovers.declare(created)
        if indexing:
            index = {"metadata": {PROVISIONAL: True}, "weight_map": self._provisional_map()}
            store.put(workspace.file(INDEX), encode_json(index))
            self._leftovers.publish(INDEX, renames=workspace.abilities.renames)
            store.sync()

        # With no config of its own, a save goes with the one that is there.
        old_config = read_object(store, CONFIG)
        config = {
            k: v for k, v in (config or old_config or {}).items() if k != "transformers_weights"
        }
        self._has_config = bool(config)
        self._one_step = fresh or (
            standard and workspace.abilities.renames and config == (old_config or {})
        )
        if config:
            store.put(workspace.file(CONFIG), encode_json(config))
        self._side_files = []
        for name, content in side_files:
            # In a folder without weights, a tokenizer is one that the caller has just put there.
            if not (fresh and name.partition("/")[0] in present):
                store.put(workspace.file(name), content)
                self._side_files.append(name)

    def finish(self, index: dict[str, Any], sums: bytes, sizes: Sequence[int]) -> None:
        """The shards are durable, and have `sizes`."""
        store, workspace, leftovers = self._store, self.workspace, self._leftovers
        renames = workspace.abilities.renames
        found = store.list(workspace.shard("").rstrip("/"))
        if wrong := [
            n for n, size in zip(self._shards, sizes, strict=True) if found.get(n) != size
        ]:
            heading = (
                f"These files did not arrive whole in {store.label}. Check it, and save again:"
            )
            raise Error(listing(heading, wrong))
        index["metadata"][checksums.KEY] = self._checksums
        store.put(workspace.file(self._checksums), sums)
        store.put(workspace.file(INDEX), encode_json(index))
        store.sync(workspace.file(""))
        workspace.check(store)

        weights = [*(self._shards if renames else ()), self._checksums]
        beside = [*self._side_files, *[CONFIG] * self._has_config]
        obsolete = [name for name in self._old.files if name != INDEX]
        if not self._one_step:
            record = Record([*weights, INDEX, *self._side_files], obsolete)
            store.put(f"{workspace.name}/{RECORD}", record.encode())
            store.sync(workspace.name)
            store.remove(CONFIG)
            store.sync()
            leftovers.carry_out(record, renames=renames)
        elif self._old.shards:
            self._publish(weights, [INDEX])
            for name in obsolete:
                store.remove(name)
            self._publish(beside)
        else:
            leftovers.declare_beside([name for name in beside if name not in self._present])
            self._publish([*weights, *beside], [INDEX])
            for name in obsolete:
                store.remove(name)
        leftovers.discard()

    def abort(self) -> None:
        """Takes back what can be taken back. What cannot is left to the next save."""
        with suppress(OSError, Error):
            self._leftovers.clear()

    def _publish(self, *stages: Iterable[str]) -> None:
        for names in stages:
            for name in names:
                self._leftovers.publish(name, renames=self.workspace.abilities.renames)
            self._store.sync()

    def _provisional_map(self) -> dict[str, str]:
        """Names the old weights, or else a file that is not there."""
        if SINGLE not in self._present:
            return UNFINISHED
        length = int.from_bytes(self._store.read(SINGLE, 0, 8), "little")
        header = read_object(self._store, SINGLE, 8, 8 + min(length, MAX_HEADER_BYTES)) or {}
        return {name: SINGLE for name in header if name != "__metadata__"} or UNFINISHED

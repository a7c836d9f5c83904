"""Makes a save the folder's checkpoint, so that wherever it dies no loader finds a mix.

The index is the commit record. Until the new one is in place, the old one names the old shards. A
fresh folder gets an index that names an absent file, because without any, vLLM loads whatever
shards it finds. New shards never take an old one's name, and old weights are removed last.

Where one step cannot do it (the config changes too, a file cannot be replaced atomically, or the
old weights have no index to replace), a recovery record is written and `config.json` is voided
first and written last. In between, other loaders fail, and ours follows the record.

In an object store the index is replaced only if it is still the version that the save last saw. So
of two saves at most one commits, and a save shuts out all others by rewriting the index as it is.
"""

import secrets
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.storage import checksums
from dcp_hf.storage.folder import CONFIG, INDEX, SINGLE, UNFINISHED, encode_json
from dcp_hf.storage.header import MAX_HEADER_BYTES
from dcp_hf.storage.record import RECORD, Record
from dcp_hf.storage.saving.leftovers import PROVISIONAL, Holdings, Leftovers, read_object
from dcp_hf.storage.saving.side_changes import COPIED, side_changes
from dcp_hf.storage.saving.workspace import Workspace
from dcp_hf.storage.stores.store import Store


class Commit:
    """For the coordinator. Making one clears away dead saves, and leaves the checkpoint alone."""

    def __init__(self, store: Store, *, overwrite: bool, several_hosts: bool) -> None:
        self._store = store
        self._look()
        if dead := Leftovers.all_in(store, self._old):
            spoken_for = {name for each in dead for name in each.uncommitted(self._old)}
            held = [name for name in self._old.shards if name not in spoken_for]
            self._refuse(held or [RECORD for each in dead if each.record()], overwrite=overwrite)
            self._shut_out_others()
            for each in dead:
                each.clear()
            self._look()
        # Weights under other names are not ours to remove, but their config would be replaced.
        others = [n for n in self._old.entries if n.endswith(".safetensors") and self._old.config]
        self._refuse(self._old.shards or others, overwrite=overwrite)

        name = Workspace.new_name()
        self._leftovers, self._taken_over = Leftovers(store, name), False
        # The small files of the new checkpoint. Where they can be renamed, they wait on disk.
        self._waiting: dict[str, bytes] = {}
        self._shards: list[str] = []
        try:
            self.workspace = Workspace(name, store.probe(name, several_hosts=several_hosts))
        except OSError:
            store.remove_folder(name)
            raise

    @property
    def old_config(self) -> Mapping[str, Any]:
        return self._old.config

    def names(self, shards: int) -> list[str]:
        """For the shards. The usual ones, if they are free and only a rename will give them."""
        taken = {*self._old.entries, *self._old.indexed}
        stems: Iterable[str] = (f"model-{n}" if n > 1 else "model" for n in count(1))
        if not self.workspace.abilities.renames:
            # Written under their final names, they must not be those of a save that is not dead.
            stems = (f"model-{secrets.token_hex(4)}" for _ in count())
        for stem in stems:
            self._shards = [f"{stem}-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
            self._checksums = f"{stem}.checksums.json"
            if taken.isdisjoint([*self._shards, self._checksums]):
                break
        return self._shards

    def begin(self, config: Mapping[str, Any], side_files: Iterable[tuple[str, bytes]]) -> None:
        """Everything that can be refused or fail early does so here, before any tensor moves."""
        store, workspace, present = self._store, self.workspace, self._old.entries
        fresh, standard = not self._old.shards, SINGLE in present or INDEX in present
        if not (fresh or standard or workspace.abilities.renames):
            raise Error(
                f"{store.label} holds weights without an index, and cannot rename files, so they "
                "cannot be replaced safely: save to a new folder."
            )
        indexing = fresh or SINGLE in present
        created = [*self._shards, self._checksums, *([INDEX] * (indexing and INDEX not in present))]
        store.together(lambda: self._leftovers.declare(created), lambda: workspace.start(store))
        if indexing:
            index = {"metadata": {PROVISIONAL: workspace.name}, "weight_map": self._old_map()}
            self._hold(INDEX, encode_json(index))
            self._publish([INDEX])

        config = {k: v for k, v in config.items() if k != "transformers_weights"}
        same = config == self._old.config
        self._one_step = fresh or (standard and workspace.abilities.replaces and same)
        written, self._stale, self._copied = side_changes(store, self._old, side_files)
        self._side_files = [self._hold(name, content) for name, content in written.items()]
        self._config = [self._hold(CONFIG, encode_json(config))] if config else []

    def finish(
        self, index: dict[str, Any], sums: Mapping[str, checksums.FileSums], sizes: Sequence[int]
    ) -> None:
        """The shards are durable, and have `sizes`."""
        store, workspace = self._store, self.workspace
        beside = [*self._side_files, *self._config]
        added = [name for name in beside if name not in self._old.entries]
        store.together(
            lambda: workspace.check(store),
            lambda: self._check_sizes(sizes),
            *([] if self._old.shards else [lambda: self._leftovers.declare_beside(added)]),
        )
        index["metadata"][checksums.KEY] = self._hold(
            self._checksums, checksums.encode(sums, {COPIED: self._copied})
        )
        self._hold(INDEX, encode_json(index))
        store.sync(workspace.file(""))

        weights = [*(self._shards if workspace.abilities.renames else ()), self._checksums]
        obsolete = [name for name in [*self._old.files, *self._stale] if name != INDEX]
        if not self._one_step:
            self._swap(Record([*weights, INDEX, *self._side_files], obsolete), weights)
        elif self._old.shards:
            self._publish(weights, [INDEX])
            self._remove(obsolete)
            self._publish(beside)
        else:
            self._publish([*weights, *beside], [INDEX])
            self._remove(obsolete)
        try:
            self._leftovers.discard(self._shards)
        except OSError as cause:
            left = f"{store.label}/{workspace.name}"
            warnings.warn(f"The save is whole, but has left {left} behind ({cause}).", stacklevel=1)

    def abort(self) -> None:
        """Takes back what can be taken back. What cannot is left to the next save."""
        with suppress(OSError, Error):
            if not self._taken_over:
                # Names with a random part are this save's alone.
                alone = not self.workspace.abilities.renames and self._shards
                self._leftovers.clear([*self._shards, self._checksums] if alone else ())

    def _check_sizes(self, sizes: Sequence[int]) -> None:
        found = self._store.list(self.workspace.shard("").rstrip("/"))
        expected = zip(self._shards, sizes, strict=True)
        if wrong := [
            name for name, size in expected if name not in found or found[name].size != size
        ]:
            heading = f"These files did not arrive whole in {self._store.label}. Save again:"
            raise Error(listing(heading, wrong))

    def _look(self) -> None:
        self._old = Holdings.of(self._store)
        self._versions = {name: entry.version for name, entry in self._old.entries.items()}

    def _refuse(self, held: list[str], *, overwrite: bool) -> None:
        if held and not overwrite:
            remedy = "Name a new folder, or pass overwrite=True"
            raise Error(listing(f"{self._store.label} holds a checkpoint. {remedy}:", held))

    def _swap(self, record: Record, weights: list[str]) -> None:
        store, workspace = self._store, self.workspace
        store.each(lambda n: store.put(workspace.file(n), self._waiting[n]), self._waiting)
        self._shut_out_others()
        store.put(f"{workspace.name}/{RECORD}", record.encode())
        store.sync(workspace.name)
        workspace.check(store)
        if self._versions.get(CONFIG):
            # Unlike a removal, this can be made conditional in every object store.
            self._replace(
                CONFIG, f"The save in {workspace.name} is replacing this file.\n".encode()
            )
        else:
            store.remove(CONFIG)
        store.sync()
        try:
            workspace.check(store)
            self._publish(weights, [INDEX])
        except Error:
            # A save that began just now is finishing this one, or has thrown its record away.
            self._taken_over = True
            now = Holdings.of(store)
            unchanged = now.indexed >= self._old.indexed and not now.config
            if self._old.config and unchanged and RECORD not in store.list(workspace.name):
                self._replace(CONFIG, encode_json(self._old.config))
            raise
        self._publish(self._side_files)
        self._remove(record.remove)
        self._publish(self._config)
        store.remove(f"{workspace.name}/{RECORD}")

    def _hold(self, name: str, content: bytes) -> str:
        if self.workspace.abilities.renames:
            self._store.put(self.workspace.file(name), content)
        else:
            self._waiting[name] = content
        return name

    def _publish(self, *stages: Iterable[str]) -> None:
        def publish(name: str) -> None:
            if self.workspace.abilities.renames:
                self._store.rename(self.workspace.file(name), name)
            elif name in (INDEX, CONFIG):
                self._replace(name, self._waiting[name])
            elif "/" in name:
                self._store.put(name, self._waiting[name])
            else:
                # One that has appeared or changed since the save began is somebody else's.
                with suppress(FileExistsError):
                    self._store.swap(name, self._waiting[name], self._versions.get(name))

        for names in stages:
            self._store.each(publish, names)
            self._store.sync()

    def _remove(self, names: Sequence[str]) -> None:
        # The first may be one that loaders prefer to the index.
        for stage in (names[:1], names[1:]):
            self._store.each(self._store.remove, stage)
        self._store.sync()

    def _replace(self, name: str, content: bytes) -> None:
        try:
            self._versions[name] = self._store.swap(name, content, self._versions.get(name))
        except FileExistsError:
            raise Error(
                f"Another save has got ahead of this one in {self._store.label}: run one save at a "
                "time there."
            ) from None

    def _shut_out_others(self) -> None:
        """S3 derives a version from the content, which therefore gets new trailing blanks."""
        if self._versions.get(INDEX):
            blanks = bytes(secrets.choice(b" \t") for _ in range(64))
            self._replace(INDEX, self._store.read(INDEX).rstrip() + blanks)

    def _old_map(self) -> dict[str, str]:
        """Names the old weights, or else a file that is not there."""
        size = self._old.entries[SINGLE].size if SINGLE in self._old.entries else None
        if not size or size <= 8:
            return UNFINISHED
        length = int.from_bytes(self._store.read(SINGLE, 0, 8), "little")
        header = read_object(self._store, SINGLE, 8, 8 + min(length, MAX_HEADER_BYTES)) or {}
        return {name: SINGLE for name in header if name != "__metadata__"} or UNFINISHED

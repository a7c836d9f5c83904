"""This module has the transaction that saves a model in Hugging Face's layout.

The index is the commit marker. Until the new index is in place, the old one names the old shards.
A fresh folder first gets a provisional index that names an absent file, because without any index
vLLM loads whatever shards it finds. New shards never take the name of an old one, and the old
weights are removed last.

Replacing the index is not enough if the config or the tokenizer changes too, if a file cannot be
replaced atomically, or if the old weights have no index. Then `config.json` is the marker, and the
files are swapped under a recovery record. Meanwhile other loaders fail, and `HFReader` follows it.

- In a mounted bucket or an object store, shards are written under their final names, which have a
  random part so that no other save uses them.
- In an object store, a save shuts out all others by giving the index a new version.
- A mount that cannot delete files could not replace a provisional index. There, the absence of
  `config.json` keeps other loaders away, and the presence of the workspace keeps `HFReader` away.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any, Protocol

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.storage import block_sums, checksums
from dcp_hf.storage.commit.listing import (
    FolderListing,
    check_no_adapter,
    check_no_other_layout,
    read_object,
)
from dcp_hf.storage.commit.recovery import PROVISIONAL, UnfinishedSave
from dcp_hf.storage.commit.side_changes import (
    CONFIG_KEY,
    COPIED_KEY,
    Amend,
    OldCheckpoint,
    SideFilePlanner,
)
from dcp_hf.storage.commit.transaction import NewShard, Receipts, SaveTransaction, overtaken
from dcp_hf.storage.commit.workspace import CREATED_SIDE_FILES, CREATED_WEIGHTS, workspaces_in
from dcp_hf.storage.folder import (
    CONFIG,
    CONVERSION_WORKSPACE,
    INDEX,
    SINGLE,
    UNFINISHED,
    WORKSPACE,
    encode_json,
)
from dcp_hf.storage.header import MAX_HEADER_BYTES
from dcp_hf.storage.record import ADAPTER_RECORD, RECORD, Record
from dcp_hf.storage.side_files.search import SideFile, is_read_by_loaders, is_tokenizer
from dcp_hf.storage.stores.store import Entry, Store

Config = Mapping[str, Any]


class ConfigResolver(Protocol):
    """A `ConfigResolver` reconciles the config of a save with the one that the folder has."""

    def resolve(
        self, present: Config, unedited: Config | None, /, *, overwrite: bool
    ) -> tuple[Config, Config]:
        """Returns the config to write, and the one that the next save is given as `unedited`.

        Args:
            present: The folder's config, which is empty if it has none.
            unedited: What that was before the user edited it, or None if the folder has no weights.
        """


class ModelTransaction(SaveTransaction):
    """A `ModelTransaction` makes a model the checkpoint of a folder."""

    _markers = (INDEX, CONFIG)

    def __init__(self, store: Store, *, overwrite: bool, several_hosts: bool) -> None:
        super().__init__(store, overwrite=overwrite, several_hosts=several_hosts)
        # Whether a later save has become responsible for this one's recovery record.
        self._taken_over = False
        self._list_folder()
        others = workspaces_in(self._old.entries, WORKSPACE)
        self._check_replaceable(others)
        with self._claiming():
            self._check_old_removable()
            self._recover_others(others)
            if self._old.shards and not self._has_standard_weights:
                self.workspace.use_renames(store)

    def stage(
        self,
        shards: Sequence[NewShard],
        config: ConfigResolver,
        side_files: Sequence[SideFile],
        amend: Amend,
        loaded_config: Config | None,
    ) -> None:
        """Stages the small files, and creates the shards for the ranks to write.

        Whatever can be refused or can fail early does so here, before any tensor is written.

        Args:
            amend: Applies the save's changes to the content of a `generation_config.json`.
            loaded_config: In a save over its own source, the config as the source has read it.
        """
        store, workspace, old = self._store, self.workspace, self._old
        names, self._checksum_file = self._choose_names(len(shards))
        copies = any(not isinstance(file.content, bytes) for file in side_files)
        removes = any(name != INDEX for name in old.model_files)
        with self._creating_shards(names, shards, copies=copies, removes=removes):
            if old.shards and not (self._has_standard_weights or workspace.abilities.renames):
                raise Error(
                    f"{store.label} holds weights without an index, and cannot rename files, so "
                    "they cannot be replaced safely: save to a new folder."
                )
            if CONFIG in old.entries and not old.config:
                self._refuse_mistyped_config()
            provenance = (old.checksums and read_object(store, old.checksums)) or {}
            # Another tool's model.safetensors may lie beside the index of an earlier save.
            recorded = None if SINGLE in old.entries else provenance.get(CONFIG_KEY)
            unedited = recorded if isinstance(recorded, dict) else loaded_config or old.config
            self._resolver, self._unedited_config = config, unedited if old.shards else None
            replaced = OldCheckpoint(old.config, provenance) if old.shards else None
            self._side_planner = SideFilePlanner(store, side_files, replaced, amend)
            small_files = self._plan(self._side_planner.list_relevant(old.entries), old.config)
            self._announce()
            store.each(self._stage, small_files)

    def publish(
        self, receipts: Receipts, index: dict[str, Any], sums: Mapping[str, block_sums.Section]
    ) -> None:
        """Commits the model, once all ranks have written their parts."""
        store, workspace = self._store, self.workspace
        self._complete_shards(receipts)
        with self._committing(uploads=self._shards):
            store.together(lambda: workspace.check(store), self._review_folder)
            index["metadata"][checksums.KEY] = self._checksum_file
            self._stage(SideFile.of(self._checksum_file, block_sums.encode(sums, self._provenance)))
            self._stage(SideFile.of(INDEX, encode_json(index)))
            store.sync(workspace.file(""))
            self._check_still_running()
            self._publish_all()
            if not workspace.abilities.replaces:
                # A save that began before the index was there has taken the shards for leftovers.
                workspace.check(store)

    def _roll_back(self) -> None:
        store, workspace = self._store, self.workspace
        if self._taken_over:
            return
        # Names with a random part belong to this save alone.
        random_names = self._shards and not workspace.abilities.renames
        known = [*self._shards, self._checksum_file] if random_names else []
        UnfinishedSave(store, workspace.name).recover(workspace, known)
        # Side files that this save has added must not stay beside the weights of another save.
        added = [name for name in self._written if name not in self._present]
        winner = FolderListing.of(store).checksums if added else None
        if winner and winner != self._checksum_file:
            theirs = (read_object(store, winner) or {}).get(COPIED_KEY, ())
            store.each(store.remove, (name for name in added if name not in theirs))

    # Claiming the folder.

    def _list_folder(self) -> None:
        self._old = FolderListing.of(self._store)
        self._versions = {name: entry.version for name, entry in self._old.entries.items()}

    @property
    def _has_standard_weights(self) -> bool:
        """Whether loaders find the old weights through an index or as `model.safetensors`."""
        return INDEX in self._old.entries or SINGLE in self._old.entries

    def _check_replaceable(self, workspaces: Iterable[str]) -> None:
        """Judges the folder as it will be once the saves in `workspaces` have been recovered."""
        store, old = self._store, self._old
        others = [UnfinishedSave(store, name) for name in workspaces]
        pending_adapter = any(save.record(ADAPTER_RECORD) for save in others)
        check_no_adapter(store, {ADAPTER_CONFIG: Entry(0)} if pending_adapter else old.entries)
        check_no_other_layout(store, old.entries)
        uncommitted = {name for save in others for name in save.uncommitted_weights(old)}
        weights = [name for name in old.shards if name not in uncommitted]
        if not weights and others:
            weights = [RECORD for save in others if save.record()]
        elif not weights and old.config:
            # Weights under other names are not ours to remove, but their config would be replaced.
            weights = [name for name in old.entries if name.endswith(".safetensors")]
        self._check_overwrite("a checkpoint", weights)

    def _check_old_removable(self) -> None:
        self._check_removable([*self._old.model_files, *self._old.entries.keys() & {CONFIG}])

    def _recover_others(self, workspaces: list[str]) -> None:
        """Stops all other saves in the folder, and finishes or rolls back each of them."""
        if not self._store.conditional_writes:
            # Another save may have begun, or ended, just now, and no write would reveal it.
            workspaces = self._stop_other_writers(self._old.entries)
            self._list_folder()
            self._check_replaceable(workspaces)
            self._check_old_removable()
        if workspaces:
            self._shut_out_others()
            for name in workspaces:
                UnfinishedSave(self._store, name).recover(self.workspace)
            self._list_folder()
            self._check_replaceable([])

    def _shut_out_others(self) -> None:
        """Gives the index a new version, so that the conditional writes of other saves fail."""
        if self._versions.get(INDEX):
            # S3 derives the version from the content, which therefore gets random trailing blanks.
            blanks = bytes(secrets.choice(b" \t") for _ in range(64))
            self._replace(INDEX, self._store.read(INDEX).rstrip() + blanks)

    # Staging.

    def _choose_names(self, shards: int) -> tuple[list[str], str]:
        """Returns unused names for the shards and the checksum file: the usual ones if it can."""
        taken = {*self._old.entries, *self._old.indexed}
        stems = (f"model-{n}" if n > 1 else "model" for n in count(1))
        if not self.workspace.abilities.renames:
            # Shards that are written under their final names must not meet those of a live save.
            stems = (f"model-{secrets.token_hex(4)}" for _ in count())
        while True:
            stem = next(stems)
            names = [f"{stem}-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
            checksum_file = f"{stem}.checksums.json"
            if taken.isdisjoint([*names, checksum_file]):
                return names, checksum_file

    def _refuse_mistyped_config(self) -> None:
        """Keeps a hand edit from being lost. A withdrawn or truncated config is just replaced."""
        store = self._store
        with suppress(FileNotFoundError):
            if store.read(CONFIG).rstrip().endswith(b"}") and read_object(store, CONFIG) is None:
                raise Error(f"{store.label}/{CONFIG} is not valid JSON: correct it, or remove it.")

    def _plan(self, present: dict[str, Entry], old_config: Config) -> list[SideFile]:
        """Decides on the config and the side files, and returns those that are to be written.

        Args:
            present: The folder's files that bear on this, from `SideFilePlanner.list_relevant`.
        """
        abilities = self.workspace.abilities
        config, next_unedited = self._resolver.resolve(
            old_config, self._unedited_config, overwrite=self._overwrite
        )
        write, self._stale, provenance = self._side_planner.plan(present, config)
        self._present, self._old_config = present, old_config
        self._versions = {INDEX: self._versions.get(INDEX)}
        self._versions |= {name: entry.version for name, entry in present.items()}
        self._provenance = {**provenance, CONFIG_KEY: next_unedited}
        # Where it could not be replaced, an equal config that has appeared meanwhile will do.
        already_there = config == old_config and not abilities.deletes
        self._side_files = [file.name for file in write]
        self._config_files = [CONFIG] if config and not already_there else []
        changed = {*self._side_files, *self._stale, *self._config_files}
        self._check_removable(present.keys() & changed)

        # The new weights must never be found with the old tokenizer, or with half of the new one.
        replaced = [name for name in self._side_files if name in present or is_tokenizer(name)]
        same = config == old_config and not any(map(is_read_by_loaders, (*replaced, *self._stale)))
        index_suffices = self._has_standard_weights and abilities.replaces and same
        self._needs_record = bool(self._old.shards) and not index_suffices
        if self._needs_record:
            # The recovery record sees to the removal of stale files, so they need no provenance.
            copied = provenance[COPIED_KEY].items()
            self._provenance[COPIED_KEY] = {n: sums for n, sums in copied if n not in self._stale}
        return [*write, *(SideFile.of(name, encode_json(config)) for name in self._config_files)]

    def _announce(self) -> None:
        """Declares the new weights, and hides them from loaders behind a provisional index."""
        store, workspace, old = self._store, self.workspace, self._old
        provisional = (not old.shards or SINGLE in old.entries) and workspace.abilities.deletes
        created = [*self._shards, self._checksum_file]
        if provisional and INDEX not in old.entries:
            created.append(INDEX)
        store.together(
            lambda: self._declare(CREATED_WEIGHTS, created),
            # In other stores, the workspace was started when the folder was claimed.
            *([lambda: workspace.start(store)] if store.conditional_writes else []),
        )
        if provisional:
            weight_map = self._provisional_weight_map()
            index = {"metadata": {PROVISIONAL: workspace.name}, "weight_map": weight_map}
            self._stage(SideFile.of(INDEX, encode_json(index)))
            self._check_still_running()
            store.together(lambda: self._publish([INDEX]), self._begin_uploads)

    def _provisional_weight_map(self) -> dict[str, str]:
        """Returns a map that names an old `model.safetensors`, or else a file that is not there."""
        size = self._old.entries[SINGLE].size if SINGLE in self._old.entries else None
        if not size or size <= 8:
            return UNFINISHED
        length = int.from_bytes(self._store.read(SINGLE, 0, 8), "little")
        header = read_object(self._store, SINGLE, 8, 8 + min(length, MAX_HEADER_BYTES)) or {}
        return {name: SINGLE for name in header if name != "__metadata__"} or UNFINISHED

    # Publishing.

    def _review_folder(self) -> None:
        """Checks the shards, and plans again if other files have arrived, as in an async save."""
        store, entries = self._store, self._store.list()
        self._check_shards(entries)
        converting = set(workspaces_in(entries, CONVERSION_WORKSPACE)) - self._old.entries.keys()
        if converting or entries.get(INDEX, Entry(None)).version != self._versions.get(INDEX):
            raise overtaken(store)
        check_no_adapter(store, entries)
        check_no_other_layout(store, entries)
        if (present := self._side_planner.list_relevant(entries)) != self._present:
            self.workspace.check(store)
            store.each(self._stage, self._plan(present, read_object(store, CONFIG) or {}))
        if not self._old.shards:
            # They are declared this late because until now a file of such a name was the user's.
            small_files = (*self._side_files, *self._config_files)
            self._declare(CREATED_SIDE_FILES, (n for n in small_files if n not in present))

    def _check_still_running(self) -> None:
        """Comes between staging an index and publishing it, unless that write is conditional."""
        if not self._store.conditional_writes:
            self.workspace.check(self._store)

    def _publish_all(self) -> None:
        weights = [*(self._shards if self.workspace.abilities.renames else ()), self._checksum_file]
        small_files = [*self._side_files, *self._config_files]
        obsolete = [name for name in (*self._old.model_files, *self._stale) if name != INDEX]
        if self._needs_record:
            self._swap(weights, obsolete)
        elif self._old.shards:
            self._publish(weights, [INDEX])
            self._remove(obsolete)
            self._publish(small_files)
        else:
            self._publish([*weights, *small_files], [INDEX])
            self._remove(obsolete)

    def _swap(self, weights: list[str], obsolete: list[str]) -> None:
        """Replaces the old checkpoint under a recovery record, with the config as the marker."""
        store, workspace, in_memory = self._store, self.workspace, self._in_memory
        # Whoever finishes the record needs these files too.
        store.each(lambda name: store.put(workspace.file(name), in_memory[name]), in_memory)
        self._shut_out_others()
        record = Record(publish=[*weights, INDEX, *self._side_files], remove=obsolete)
        with self._swapping(RECORD, record, old_markers=[CONFIG], new_markers=self._config_files):
            try:
                workspace.check(store)
                self._publish(weights, [INDEX])
            except Error:
                if not workspace.abilities.renames_small:
                    self._give_way()
                raise
            self._publish(self._side_files)
            if self._stale:
                workspace.check(store)
            self._remove(obsolete)

    def _give_way(self) -> None:
        """Leaves the folder to a save that has begun since this one wrote its record.

        That save is finishing the record, or has thrown it away. In the second case it has relied
        on the old config, which this save has withdrawn and must restore.
        """
        self._taken_over = True
        store, now = self._store, FolderListing.of(self._store)
        unchanged = now.indexed >= self._old.indexed and not now.config
        if self._old_config and unchanged and RECORD not in store.list(self.workspace.name):
            self._replace(CONFIG, encode_json(self._old_config))

    def _remove(self, names: Sequence[str]) -> None:
        # The first file may be one that loaders prefer to the index, so it goes before the others.
        for batch in (names[:1], names[1:]):
            self.workspace.remove(self._store, batch)
        self._store.sync()

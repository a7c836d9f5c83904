"""Makes a save the folder's checkpoint, so that wherever it dies no loader finds a mix.

The index is the commit record. Until the new one is in place, the old one names the old shards. A
fresh folder gets an index that names an absent file, because without any, vLLM loads whatever
shards it finds. New shards never take an old one's name, and old weights are removed last.

Where one step cannot do it (the config or the tokenizer changes too, a file cannot be replaced
atomically, or the old weights have no index to replace), a recovery record is written and
`config.json` is voided first and written last. In between, other loaders fail, and ours follows
the record.

Where files can be renamed, every change to the folder is a rename out of the workspace or into it.
A later save empties that workspace first, so one that it has stopped can change nothing more. In a
mounted bucket, shards alone are not renamed. They have names that no other save uses.

On a mount that removes nothing, only a fresh folder can be saved to. No index can stand in there.
The absence of `config.json` keeps other loaders away, and the workspace's presence keeps ours.

In an object store the index is replaced only if it is still the version that the save last saw. So
of two saves at most one commits, and a save shuts out all others by rewriting the index as it is.
"""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.saving import folder_config
from dcp_hf.saving.folder_config import FolderConfig
from dcp_hf.storage import checksums
from dcp_hf.storage.commit.leftovers import PROVISIONAL, Holdings, Leftovers, read_object
from dcp_hf.storage.commit.other_checkpoints import check_no_adapter, check_no_other_layout
from dcp_hf.storage.commit.side_changes import COPIED, Amend, Replaced, SidePlanner
from dcp_hf.storage.commit.takeover import new_workspace, overtaken, take_over, workspaces_in
from dcp_hf.storage.commit.write_once import check_nothing_to_remove, tidy_up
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
from dcp_hf.storage.side_files.kinds import is_read_by_loaders, is_tokenizer
from dcp_hf.storage.side_files.search import SideFile
from dcp_hf.storage.stores.store import Entry, Store


class Commit:
    """For the coordinator. Making one clears away dead saves, and leaves the checkpoint alone."""

    def __init__(self, store: Store, *, overwrite: bool, several_hosts: bool) -> None:
        self._store, self._overwrite = store, overwrite
        self._look()
        others = Leftovers.all_in(store, self._old.entries)
        self._check_replaceable(others)

        self._taken_over = False
        # The small files of the new checkpoint. Where they can be renamed, they wait on disk.
        self._waiting: dict[str, bytes] = {}
        # The sizes of the files that wait in the workspace.
        self._streamed: dict[str, int] = {}
        # Files that go from their source to their place, since a copy could not be removed.
        self._unread: dict[str, SideFile] = {}
        # Side files that this save has written straight to their places, where none was before.
        self._added: list[str] = []
        self._shards: list[str] = []
        with new_workspace(store, WORKSPACE, several_hosts=several_hosts) as self.workspace:
            self._leftovers = Leftovers(store, self.workspace.name)
            self._check_fresh()
            self._clear_away(others)
            if self._old.shards and self._old.entries.keys().isdisjoint((SINGLE, INDEX)):
                self.workspace.use_renames(store)

    @property
    def removes(self) -> bool:
        """Whether the commit will have to remove files of an old checkpoint."""
        return any(name != INDEX for name in self._old.files)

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

    def begin(
        self,
        config: FolderConfig,
        side_files: Iterable[SideFile],
        amend: Amend,
        loaded: Mapping[str, Any] | None,
    ) -> None:
        """Everything that can be refused or fail early does so here, before any tensor moves.

        Args:
            loaded: In a save over its own source, the folder's config as the source has it.
        """
        store, workspace, old = self._store, self.workspace, self._old
        fresh, self._standard = not old.shards, SINGLE in old.entries or INDEX in old.entries
        if not (fresh or self._standard or workspace.abilities.renames):
            raise Error(
                f"{store.label} holds weights without an index, and cannot rename files, so they "
                "cannot be replaced safely: save to a new folder."
            )
        if CONFIG in old.entries and not old.config:
            self._refuse_mistyped_config()
        notes = (old.checksums and read_object(store, old.checksums)) or {}
        # Another tool's model.safetensors may lie beside the index of an earlier save.
        noted = None if SINGLE in old.entries else notes.get(folder_config.NOTE)
        unedited = noted if isinstance(noted, dict) else loaded or old.config
        self._unedited = None if fresh else unedited
        self._folder_config = config
        replaced = None if fresh else Replaced(old.config, notes)
        self._sides = SidePlanner(store, side_files, replaced, amend)
        files = self._plan(self._sides.survey(old.entries), old.config)

        indexing = (fresh or SINGLE in old.entries) and workspace.abilities.deletes
        created = [*self._shards, self._checksums]
        created += [INDEX] * (indexing and INDEX not in old.entries)
        store.together(
            lambda: self._leftovers.declare(created),
            *([lambda: workspace.start(store)] if store.conditional_writes else []),
        )
        if indexing:
            index = {"metadata": {PROVISIONAL: workspace.name}, "weight_map": self._old_map()}
            self._hold(SideFile.of(INDEX, encode_json(index)))
            self._check_running()
            self._publish([INDEX])
        store.each(self._hold, files)

    def finish(
        self, index: dict[str, Any], sums: Mapping[str, checksums.FileSums], sizes: Sequence[int]
    ) -> None:
        """The shards are durable, and have `sizes`."""
        store, workspace = self._store, self.workspace
        try:
            store.together(lambda: workspace.check(store), lambda: self._look_again(sizes))
            index["metadata"][checksums.KEY] = self._checksums
            self._hold(SideFile.of(self._checksums, checksums.encode(sums, self._notes)))
            self._hold(SideFile.of(INDEX, encode_json(index)))
            store.sync(workspace.file(""))
            self._check_running()
            self._commit()
            if not workspace.abilities.replaces:
                # A save that began before the index was there has taken the shards for leftovers.
                workspace.check(store)
        except FileNotFoundError:
            # A later save has removed the workspace.
            workspace.check(store)
            raise
        tidy_up(store, workspace, lambda: self._leftovers.discard(self._shards))

    def abort(self) -> None:
        """Takes back what can be taken back. What cannot is left to the next save."""
        store = self._store
        with suppress(OSError, Error):
            if self._taken_over:
                return
            # Names with a random part are this save's alone.
            alone = not self.workspace.abilities.renames and self._shards
            self._leftovers.clear(self.workspace, [*self._shards, self._checksums] if alone else ())
            # They must not stay beside the weights of a save that has got ahead of this one.
            sums = Holdings.of(store).checksums if self._added else None
            if sums and sums != self._checksums:
                theirs = (read_object(store, sums) or {}).get(COPIED, ())
                store.each(store.remove, (name for name in self._added if name not in theirs))

    def _check_replaceable(self, others: Sequence[Leftovers]) -> None:
        """Judges the folder as it will be once the other saves have been cleared away."""
        store, old = self._store, self._old
        swapping = any(each.record(ADAPTER_RECORD) for each in others)
        check_no_adapter(store, {ADAPTER_CONFIG: Entry(0)} if swapping else old.entries)
        check_no_other_layout(store, old.entries)
        spoken_for = {name for each in others for name in each.uncommitted(old)}
        held = [name for name in old.shards if name not in spoken_for]
        if others:
            self._refuse(held or [RECORD for each in others if each.record()])
        else:
            # Weights under other names are not ours to remove, but their config would be replaced.
            self._refuse(
                held or [n for n in old.entries if n.endswith(".safetensors") and old.config]
            )

    def _check_fresh(self) -> None:
        """Refuses weights or a config on a mount that could not remove them."""
        present = [*self._old.files, *self._old.entries.keys() & {CONFIG}]
        check_nothing_to_remove(self._store, self.workspace, present)

    def _refuse_mistyped_config(self) -> None:
        """Keeps a hand edit from being lost. A config that was voided or cut short is replaced."""
        store = self._store
        with suppress(FileNotFoundError):
            if store.read(CONFIG).rstrip().endswith(b"}") and read_object(store, CONFIG) is None:
                raise Error(f"{store.label}/{CONFIG} is not valid JSON: correct it, or remove it.")

    def _clear_away(self, others: list[Leftovers]) -> None:
        store, workspace = self._store, self.workspace
        if not store.conditional_writes:
            # Here no write is conditional, and another save may have begun, or ended, just now.
            names = take_over(store, workspace, WORKSPACE, self._old.entries)
            self._look()
            self._check_replaceable(others := [Leftovers(store, name) for name in names])
            self._check_fresh()
        if others:
            self._shut_out_others()
            for each in others:
                each.clear(workspace)
            self._look()
            self._check_replaceable([])

    def _plan(self, present: dict[str, Entry], old_config: Mapping[str, Any]) -> list[SideFile]:
        """Decides on the config and the side files, and returns those that are to be written."""
        config, note = self._folder_config.resolve(
            old_config, self._unedited, overwrite=self._overwrite
        )
        write, self._stale, notes = self._sides.plan(present, config)
        self._present, self._old_config = present, old_config
        self._versions |= {name: None for name in self._versions if name != INDEX}
        self._versions |= {name: entry.version for name, entry in present.items()}
        self._notes = {**notes, folder_config.NOTE: note}
        # Where it could not be replaced, an equal config that has appeared meanwhile will do.
        there = config == old_config and not self.workspace.abilities.deletes
        self._side_files = [file.name for file in write]
        self._config = [CONFIG] * bool(config and not there)
        changed = present.keys() & {*self._side_files, *self._stale, *self._config}
        check_nothing_to_remove(self._store, self.workspace, changed)
        # The new weights must never be found with the old tokenizer, or with half of the new one.
        replaced = [name for name in self._side_files if name in present or is_tokenizer(name)]
        same = config == old_config and not any(map(is_read_by_loaders, (*replaced, *self._stale)))
        in_one_step = self._standard and self.workspace.abilities.replaces and same
        self._one_step = not self._old.shards or in_one_step
        if not self._one_step:
            # The recovery record sees to their removal.
            self._notes[COPIED] = {n: s for n, s in notes[COPIED].items() if n not in self._stale}
        return [*write, *(SideFile.of(name, encode_json(config)) for name in self._config)]

    def _look_again(self, sizes: Sequence[int]) -> None:
        """Checks the shards, and takes in what else has arrived, as happens in an async save."""
        store, shards = self._store, self.workspace.shard("").rstrip("/")
        entries = store.list()
        self._check_sizes(store.list(shards) if shards else entries, sizes)
        converting = set(workspaces_in(entries, CONVERSION_WORKSPACE)) - self._old.entries.keys()
        if converting or entries.get(INDEX, Entry(None)).version != self._versions.get(INDEX):
            raise overtaken(store)
        check_no_adapter(store, entries)
        check_no_other_layout(store, entries)
        if (present := self._sides.survey(entries)) != self._present:
            self.workspace.check(store)
            store.each(self._hold, self._plan(present, read_object(store, CONFIG) or {}))
        if not self._old.shards:
            beside = (*self._side_files, *self._config)
            self._leftovers.declare_beside(name for name in beside if name not in present)

    def _check_running(self) -> None:
        """Comes between staging an index and publishing it, unless the write is conditional."""
        if not self._store.conditional_writes:
            self.workspace.check(self._store)

    def _commit(self) -> None:
        weights = [*(self._shards if self.workspace.abilities.renames else ()), self._checksums]
        beside = [*self._side_files, *self._config]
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

    def _check_sizes(self, found: Mapping[str, Entry], sizes: Sequence[int]) -> None:
        expected = zip(self._shards, sizes, strict=True)
        if wrong := [
            name for name, size in expected if name not in found or found[name].size != size
        ]:
            heading = f"These files did not arrive whole in {self._store.label}. Save again:"
            raise Error(listing(heading, wrong))

    def _look(self) -> None:
        self._old = Holdings.of(self._store)
        self._versions = {name: entry.version for name, entry in self._old.entries.items()}

    def _refuse(self, held: list[str]) -> None:
        if held and not self._overwrite:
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
            workspace.remove(store, [CONFIG])
        store.sync()
        try:
            workspace.check(store)
            self._publish(weights, [INDEX])
        except Error:
            # A save that began just now is finishing this one, or has thrown its record away.
            if workspace.abilities.renames_small:
                raise
            self._taken_over = True
            now = Holdings.of(store)
            unchanged = now.indexed >= self._old.indexed and not now.config
            if self._old_config and unchanged and RECORD not in store.list(workspace.name):
                self._replace(CONFIG, encode_json(self._old_config))
            raise
        self._publish(self._side_files)
        if self._stale:
            workspace.check(store)
        self._remove(record.remove)
        self._publish(self._config)
        store.remove(f"{workspace.name}/{RECORD}")

    def _hold(self, file: SideFile) -> None:
        """Keeps a file until it is published, by when its source may be gone."""
        if isinstance(file.content, bytes) and not self.workspace.abilities.renames_small:
            self._waiting[file.name] = file.content
        elif not self.workspace.abilities.deletes:
            self._unread[file.name] = file
        else:
            self._store.stream(self.workspace.file(file.name), file.size, file.blocks)
            self._streamed[file.name] = file.size

    def _publish(self, *stages: Sequence[str]) -> None:
        def publish(name: str) -> None:
            if self.workspace.abilities.renames_small:
                self._store.rename(self.workspace.file(name), name)
            elif name in (INDEX, CONFIG):
                self._replace(name, self._waiting[name])
            elif file := self._unread.get(name):
                self._store.stream(name, file.size, file.blocks)
            elif name in self._streamed:
                self._store.move(self.workspace.file(name), name, self._streamed[name])
            else:
                # One that has appeared or changed since the save began is somebody else's.
                with suppress(FileExistsError):
                    self._store.swap(name, self._waiting[name], self._versions.get(name))
                    self._added += [name] * (name not in self._present)

        for names in stages:
            self._store.each(publish, names)
            for folder in sorted({"", *(name.rpartition("/")[0] for name in names)}, reverse=True):
                self._store.sync(folder)

    def _remove(self, names: Sequence[str]) -> None:
        # The first may be one that loaders prefer to the index.
        for stage in (names[:1], names[1:]):
            self.workspace.remove(self._store, stage)
        self._store.sync()

    def _replace(self, name: str, content: bytes) -> None:
        try:
            self._versions[name] = self._store.swap(name, content, self._versions.get(name))
        except FileExistsError:
            raise overtaken(self._store) from None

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

"""This module has the transaction that saves a LoRA adapter in PEFT's format.

The format has two files with fixed names. The config is the commit marker, since no loader takes
the weights without it. If the config stays the same and a file can be replaced atomically, the
weights are published in one step. Otherwise the files are swapped under a recovery record, during
which PEFT fails and `HFReader` follows the record.

On a mount without renames, a first adapter is written straight to its place, with the config last.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.storage.commit.listing import FolderListing, check_no_other_layout
from dcp_hf.storage.commit.recovery import UnfinishedSave
from dcp_hf.storage.commit.transaction import NewShard, Receipts, SaveTransaction
from dcp_hf.storage.commit.workspace import CREATED_ADAPTER, CREATED_WEIGHTS, workspaces_in
from dcp_hf.storage.folder import CONFIG, WORKSPACE, encode_json
from dcp_hf.storage.record import ADAPTER_RECORD, RECORD, Record
from dcp_hf.storage.side_files.search import SideFile
from dcp_hf.storage.stores.store import Store

_PICKLED = "adapter_model.bin"
_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, _PICKLED)


class AdapterTransaction(SaveTransaction):
    """An `AdapterTransaction` makes a LoRA adapter the content of a folder."""

    _markers = (ADAPTER_CONFIG,)

    def __init__(self, store: Store, *, overwrite: bool, several_hosts: bool) -> None:
        super().__init__(store, overwrite=overwrite, several_hosts=several_hosts)
        old = FolderListing.of(store)
        self._has_pickled = _PICKLED in old.entries
        # Whether the files are written under their final names, and not to the workspace.
        self._direct = False
        self._check_replaceable(old, workspaces_in(old.entries, WORKSPACE))
        with self._claiming():
            self._check_removable(old.entries.keys() & _FILES)
            others = self._stop_other_writers(old.entries)
            self._check_replaceable(FolderListing.of(store), others)
            for name in others:
                UnfinishedSave(store, name).recover(self.workspace)
            if store.is_local and not self.workspace.abilities.renames_small:
                present = store.list().keys() & _FILES
                self._direct = not present
                self._check_removable(present)

    def stage(self, shards: Sequence[NewShard], config: Mapping[str, Any]) -> None:
        """Creates the adapter's one weight file, for the ranks to write."""
        self._config = encode_json(config)
        # Where nothing can be renamed, the ranks write to the very path that is named here.
        final = self.workspace.abilities.renames or self._direct
        name = ADAPTER_WEIGHTS if final else self.workspace.file(ADAPTER_WEIGHTS)
        # Only a pickled adapter has to be removed. The other two files are replaced.
        with self._creating_shards([name], shards, copies=True, removes=self._has_pickled):
            self._declare(CREATED_WEIGHTS, [])
            if self._direct:
                self._declare(CREATED_ADAPTER, [ADAPTER_WEIGHTS, ADAPTER_CONFIG])

    def publish(self, receipts: Receipts) -> None:
        """Commits the adapter, once all ranks have written their parts."""
        self._complete_shards(receipts)
        with self._committing(uploads=self._shards):
            self.workspace.check(self._store)
            self._check_shards()
            if self._direct:
                self._add_config()
            else:
                self._publish_from_workspace()

    def _roll_back(self) -> None:
        UnfinishedSave(self._store, self.workspace.name).recover(self.workspace)

    def _check_replaceable(self, old: FolderListing, workspaces: Iterable[str]) -> None:
        """Judges the folder as it will be once the saves in `workspaces` have been recovered."""
        store = self._store
        others = [UnfinishedSave(store, name) for name in workspaces]
        model = old.shards or [CONFIG] * bool(old.config)
        if model := model or [RECORD for save in others if save.record()]:
            heading = (
                f"{store.label} holds a model, to which transformers would apply any adapter "
                "beside it. Give the adapter a folder of its own:"
            )
            raise Error(listing(heading, model))
        check_no_other_layout(store, old.entries)
        present = [name for name in _FILES if name in old.entries]
        uncommitted = {name for save in others if present for name in save.uncommitted_adapter()}
        adapter = [name for name in present if name not in uncommitted]
        adapter = adapter or [ADAPTER_RECORD for save in others if save.record(ADAPTER_RECORD)]
        self._check_overwrite("an adapter", adapter)

    def _add_config(self) -> None:
        """Commits weights that have been written under their final name."""
        store, workspace = self._store, self.workspace
        store.sync()
        workspace.check(store)
        store.put(ADAPTER_CONFIG, self._config)
        store.sync()
        # A save that began before the config was there has taken the weights for a leftover.
        workspace.check(store)

    def _publish_from_workspace(self) -> None:
        store, workspace, (weights,) = self._store, self.workspace, self._shards.values()
        self._in_workspace[ADAPTER_WEIGHTS] = weights.size
        entries = store.list()
        old, pickled = entries.get(ADAPTER_CONFIG), [_PICKLED] * (_PICKLED in entries)
        self._versions[ADAPTER_CONFIG] = old.version if old else None
        old_config = store.read(ADAPTER_CONFIG) if old else None
        if old_config == self._config and workspace.abilities.replaces:
            self._publish([ADAPTER_WEIGHTS])
            workspace.remove(store, pickled)
            return

        self._stage_in_workspace(SideFile.of(ADAPTER_CONFIG, self._config))
        store.sync(workspace.file(""))
        with self._swapping(
            ADAPTER_RECORD,
            Record(publish=[ADAPTER_WEIGHTS], remove=[_PICKLED]),
            old_markers=[ADAPTER_CONFIG] * bool(old),
            new_markers=[ADAPTER_CONFIG],
        ):
            try:
                self._publish([ADAPTER_WEIGHTS])
            except FileNotFoundError:
                # The withdrawn config was a later save's, which S3 cannot tell from an equal one.
                if (version := self._versions[ADAPTER_CONFIG]) and old_config is not None:
                    with suppress(FileExistsError):
                        store.swap(ADAPTER_CONFIG, old_config, version)
                raise
            workspace.remove(store, pickled)

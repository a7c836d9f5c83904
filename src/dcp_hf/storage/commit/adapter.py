"""Makes a save the folder's adapter, so that wherever it dies no loader finds a mix.

PEFT's format has two files of fixed names, and no loader takes the weights without the config. Both
gather in the workspace. Where replacing the weights in one step cannot do it, a recovery record is
written, and the config is voided first and written last. In between, PEFT fails, and `HFReader`
follows the record.

On a mount without renames, a first adapter is written straight to its place, with the config last.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.storage.commit.leftovers import Holdings, Leftovers
from dcp_hf.storage.commit.other_checkpoints import check_no_other_layout
from dcp_hf.storage.commit.takeover import new_workspace, overtaken, take_over
from dcp_hf.storage.commit.write_once import check_nothing_to_remove, tidy_up
from dcp_hf.storage.folder import CONFIG, WORKSPACE, encode_json
from dcp_hf.storage.record import ADAPTER_RECORD, RECORD, Record
from dcp_hf.storage.stores.store import Store

_PICKLED = "adapter_model.bin"
_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, _PICKLED)


class AdapterCommit:
    """For the coordinator, in the place of a `Commit`."""

    def __init__(self, store: Store, *, overwrite: bool, several_hosts: bool) -> None:
        self._store, self._overwrite = store, overwrite
        old = Holdings.of(store)
        # Whether the commit will have to remove a file. It replaces the other two.
        self.removes = _PICKLED in old.entries
        self._check_replaceable(old, Leftovers.all_in(store, old.entries))
        with new_workspace(store, WORKSPACE, several_hosts=several_hosts) as self.workspace:
            self._leftovers = Leftovers(store, self.workspace.name)
            check_nothing_to_remove(store, self.workspace, old.entries.keys() & _FILES)
            names = take_over(store, self.workspace, WORKSPACE, old.entries)
            others = [Leftovers(store, name) for name in names]
            self._check_replaceable(Holdings.of(store), others)
            for each in others:
                each.clear(self.workspace)
            self._direct = False
            if store.is_local and not self.workspace.abilities.renames_small:
                self._direct = not (held := store.list().keys() & _FILES)
                check_nothing_to_remove(store, self.workspace, held)

    def names(self, shards: int) -> list[str]:
        """Where nothing can be renamed, a shard is written to the very path that is given here."""
        final = self.workspace.abilities.renames or self._direct
        return [ADAPTER_WEIGHTS if final else self.workspace.file(ADAPTER_WEIGHTS)]

    def begin(self, config: Mapping[str, Any]) -> None:
        self._config = encode_json(config)
        self._leftovers.declare([])
        if self._direct:
            self._leftovers.declare_adapter()

    def finish(self, index: object, sums: object, sizes: Sequence[int]) -> None:
        store, workspace, (size,) = self._store, self.workspace, sizes
        try:
            self._commit(size)
        except FileNotFoundError:
            # A later save has removed the workspace.
            workspace.check(store)
            raise
        tidy_up(store, workspace, self._leftovers.discard)

    def abort(self) -> None:
        """Once the old adapter is gone, this puts the new one in place if it can."""
        with suppress(OSError, Error):
            self._leftovers.clear(self.workspace)

    def _check_replaceable(self, old: Holdings, others: Sequence[Leftovers]) -> None:
        label = self._store.label
        model = old.shards or [CONFIG] * bool(old.config)
        if model := model or [RECORD for each in others if each.record()]:
            heading = (
                f"{label} holds a model, to which transformers would apply any adapter "
                "beside it. Give the adapter a folder of its own:"
            )
            raise Error(listing(heading, model))
        check_no_other_layout(self._store, old.entries)
        held = [name for name in _FILES if name in old.entries]
        spoken_for = {name for each in others if held for name in each.uncommitted_adapter()}
        held = [name for name in held if name not in spoken_for]
        held = held or [ADAPTER_RECORD for each in others if each.record(ADAPTER_RECORD)]
        if held and not self._overwrite:
            remedy = "Name a new folder, or pass overwrite=True"
            raise Error(listing(f"{label} holds an adapter. {remedy}:", held))

    def _commit(self, size: int) -> None:
        store, workspace = self._store, self.workspace
        workspace.check(store)
        weights = ADAPTER_WEIGHTS if self._direct else workspace.file(ADAPTER_WEIGHTS)
        if not (entry := store.entry(weights)) or entry.size != size:
            raise Error(f"{ADAPTER_WEIGHTS} did not arrive whole in {store.label}: save again.")
        if self._direct:
            store.sync()
            workspace.check(store)
            store.put(ADAPTER_CONFIG, self._config)
            store.sync()
            # A save that began before the config was there has taken the weights for a leftover.
            workspace.check(store)
            return

        entries = store.list()
        old, pickled = entries.get(ADAPTER_CONFIG), [_PICKLED] * (_PICKLED in entries)
        previous = store.read(ADAPTER_CONFIG) if old else None
        if previous == self._config and workspace.abilities.replaces:
            self._publish(ADAPTER_WEIGHTS, size)
            workspace.remove(store, pickled)
            return

        store.put(workspace.file(ADAPTER_CONFIG), self._config)
        store.sync(workspace.file(""))
        record = f"{workspace.name}/{ADAPTER_RECORD}"
        store.put(record, Record([ADAPTER_WEIGHTS], [_PICKLED]).encode())
        store.sync(workspace.name)
        workspace.check(store)
        voided = self._void(old.version) if old else None
        try:
            self._publish(ADAPTER_WEIGHTS, size)
        except FileNotFoundError:
            # The config was that of a later save, which S3 cannot tell from an equal one.
            if voided and previous is not None:
                with suppress(FileExistsError):
                    store.swap(ADAPTER_CONFIG, previous, voided)
            raise
        workspace.remove(store, pickled)
        self._publish(ADAPTER_CONFIG, len(self._config))
        # With the config in place it no longer counts, and some roles may not delete.
        with suppress(PermissionError):
            store.remove(record)

    def _void(self, version: str | None) -> str | None:
        """Makes the old config unreadable. Returns its new version, where there are versions."""
        store, workspace = self._store, self.workspace
        if not version:
            workspace.remove(store, [ADAPTER_CONFIG])
            store.sync()
            return None
        try:
            note = f"The save in {workspace.name} is replacing this file.\n"
            return store.swap(ADAPTER_CONFIG, note.encode(), version)
        except FileExistsError:
            raise overtaken(store) from None

    def _publish(self, name: str, size: int) -> None:
        store, waiting = self._store, self.workspace.file(name)
        if self.workspace.abilities.renames_small:
            store.rename(waiting, name)
        else:
            store.move(waiting, name, size)
        store.sync()

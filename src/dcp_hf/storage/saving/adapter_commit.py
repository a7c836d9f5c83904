"""Makes a save the folder's adapter, so that wherever it dies no loader finds a mix.

PEFT's format has two files of fixed names, and no loader takes the weights without the config. So
the config is written last, and one that is to change is removed before the weights are replaced.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.lora.config import ADAPTER_CONFIG
from dcp_hf.storage.folder import encode_json
from dcp_hf.storage.saving.leftovers import Holdings, Leftovers
from dcp_hf.storage.saving.workspace import Workspace
from dcp_hf.storage.stores.store import Store

WEIGHTS = "adapter_model.safetensors"
_PICKLED = "adapter_model.bin"
_BLOCK_BYTES = 16 << 20


class AdapterCommit:
    """For the coordinator, in the place of a `Commit`."""

    def __init__(self, store: Store, *, overwrite: bool, several_hosts: bool) -> None:
        self._store, old = store, Holdings.of(store)
        self.old_config: Mapping[str, Any] = {}
        if model := old.shards or ["config.json"] * bool(old.config):
            heading = (
                f"{store.label} holds a model, to which transformers would apply any adapter "
                "beside it. Give the adapter a folder of its own:"
            )
            raise Error(listing(heading, model))
        held = [name for name in (ADAPTER_CONFIG, WEIGHTS, _PICKLED) if name in old.entries]
        if held and not overwrite:
            remedy = "Name a new folder, or pass overwrite=True"
            raise Error(listing(f"{store.label} holds an adapter. {remedy}:", held))
        for dead in Leftovers.all_in(store, old):
            dead.clear([] if held else [WEIGHTS])
        self._fresh, name = not held, Workspace.new_name()
        self._leftovers = Leftovers(store, name)
        try:
            self.workspace = Workspace(name, store.probe(name, several_hosts=several_hosts))
        except OSError:
            store.remove_folder(name)
            raise
        # Where it cannot be renamed, the file is written at once under the name that it is given.
        aside = not (self._fresh or self.workspace.abilities.renames)
        self._file = f"adapter{name}.part" if aside else WEIGHTS
        self._committing = False

    def names(self, shards: int) -> list[str]:
        return [self._file]

    def begin(self, config: Mapping[str, Any], side_files: Iterable[tuple[str, bytes]]) -> None:
        self._config = encode_json(config)
        self._leftovers.declare({self._file} - {WEIGHTS})
        self.workspace.start(self._store)

    def finish(self, index: object, sums: object, sizes: Sequence[int]) -> None:
        store, workspace, (size,) = self._store, self.workspace, sizes
        workspace.check(store)
        folder, _, name = (written := workspace.shard(self._file)).rpartition("/")
        if not (entry := store.list(folder).get(name)) or entry.size != size:
            raise Error(f"{WEIGHTS} did not arrive whole in {store.label}: save again.")
        store.put(waiting := workspace.file(ADAPTER_CONFIG), self._config)
        self._committing = True
        same = ADAPTER_CONFIG in store.list() and store.read(ADAPTER_CONFIG) == self._config
        if not (one_step := same and workspace.abilities.replaces):
            store.remove(ADAPTER_CONFIG)
            store.sync()
        if workspace.abilities.renames:
            store.rename(written, WEIGHTS)
        elif written != WEIGHTS:
            store.stream(WEIGHTS, size, lambda: self._blocks(written, size))
        store.remove(_PICKLED)
        store.sync()
        if not one_step and workspace.abilities.renames:
            store.rename(waiting, ADAPTER_CONFIG)
        elif not one_step:
            store.put(ADAPTER_CONFIG, self._config)
        store.sync()
        try:
            self._leftovers.clear()
        except OSError as cause:
            left = f"{store.label}/{workspace.name}"
            warnings.warn(f"The save is whole, but has left {left} behind ({cause}).", stacklevel=1)

    def abort(self) -> None:
        """Once the old adapter may be gone, the new one's files are kept, wherever they are."""
        with suppress(OSError, Error):
            if not self._committing:
                # Weights that have a config by now are another save's.
                ours = self._fresh and ADAPTER_CONFIG not in self._store.list()
                self._leftovers.clear([WEIGHTS] if ours else [])

    def _blocks(self, name: str, size: int) -> Iterator[bytes]:
        for start in range(0, size, _BLOCK_BYTES):
            yield self._store.read(name, start, min(size, start + _BLOCK_BYTES))


def check_no_adapter(store: Store) -> None:
    """For a merged model, to which transformers would apply the adapter a second time."""
    if ADAPTER_CONFIG in store.list():
        raise Error(
            f"{store.label} holds {ADAPTER_CONFIG}, so loaders would add that adapter to the "
            "merged weights: name another folder."
        )

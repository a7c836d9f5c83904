"""This module tells whether a step is complete, and begins, finishes and removes one.

A step is complete once its weights are committed, since that commit names its training state. While
a step is written or removed it has a marker file. So weights that are absent or unreadable mean an
unfinished step if the marker is there, and a damaged one if it is not.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from itertools import count
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.commit.listing import read_object
from dcp_hf.storage.files import read_json
from dcp_hf.storage.folder import CONFIG, INDEX, MAX_INDEX_BYTES, UNFINISHED
from dcp_hf.storage.header import read_header_text
from dcp_hf.storage.locations import expand_user, is_url, open_store
from dcp_hf.storage.side_files.search import is_tokenizer
from dcp_hf.storage.stores.store import Entry
from dcp_hf.training.manifest import MANIFEST, Manifest

# Under this key, the metadata of the index or of an adapter's file names the training state.
STATE_KEY = "dcp_hf_training_state"
_STATE = "training_state"
_STATE_FOLDER = re.compile(rf"{_STATE}(-[0-9]{{1,9}})?")
_UNFINISHED_MARKER = ".unfinished"
# This marks a step that the run has left behind, by going on from an earlier one.
_SUPERSEDED_MARKER = ".superseded"


class Condition(Enum):
    """A `Condition` is what a step's folder turns out to hold."""

    EMPTY = auto()
    UNFINISHED = auto()
    COMPLETE = auto()
    DAMAGED = auto()
    # It holds something that no `Checkpointer` has written.
    FOREIGN = auto()


class Status(NamedTuple):
    """A `Status` is a step's condition, with what was found on the way."""

    condition: Condition
    entries: Mapping[str, Entry]
    # The name of the training state's folder if the step is complete, and else what is wrong.
    detail: str = ""

    @property
    def superseded(self) -> bool:
        return _SUPERSEDED_MARKER in self.entries

    @property
    def is_vacant(self) -> bool:
        """Whether a save to the folder would replace nothing that could be loaded."""
        return self.condition in (Condition.EMPTY, Condition.UNFINISHED)


def has_training_state(entries: Mapping[str, Entry]) -> bool:
    """Returns whether a folder with these entries holds a step, whole or not."""
    return any(map(_STATE_FOLDER.fullmatch, entries))


def child(folder: str, name: str) -> str:
    """Returns the path or URL of a name in a folder."""
    if not is_url(folder):
        return str(expand_user(folder).absolute() / name)
    path, mark, query = folder.partition("?")
    return f"{path.rstrip('/')}/{name}{mark}{query}"


class StepFolder:
    """A `StepFolder` is the folder of one step. Only the coordinating rank changes it."""

    def __init__(self, path: str, storage_options: Mapping[str, Any] | None, budget: int) -> None:
        self.path, self._options = path, storage_options
        self.store = open_store(path, storage_options, budget)

    def status(self) -> Status:
        """Looks at the folder. A failure of the store raises, and is not taken for a condition."""
        entries = self.store.list()
        marked = _UNFINISHED_MARKER in entries
        if not has_training_state(entries):
            if marked and not {INDEX, ADAPTER_WEIGHTS} & entries.keys():
                return Status(Condition.UNFINISHED, entries)
            # A tokenizer may be saved into the folder ahead of the step.
            if all(is_tokenizer(name) or name == _SUPERSEDED_MARKER for name in entries):
                return Status(Condition.EMPTY, entries)
            return Status(Condition.FOREIGN, entries, "It has no training state.")
        try:
            return Status(Condition.COMPLETE, entries, self._committed_state(entries))
        except Error as cause:
            if marked and not self._has_commit_marker(entries):
                return Status(Condition.UNFINISHED, entries)
            return Status(Condition.DAMAGED, entries, str(cause))

    def step(self) -> int | None:
        """Returns the number under which the step was saved, or None if it is not complete."""
        if (status := self.status()).condition is not Condition.COMPLETE:
            return None
        name = f"{status.detail}/{MANIFEST}"
        return Manifest.parse(self.store.read(name), self.store.url(name)).step

    def _committed_state(self, entries: Mapping[str, Entry]) -> str:
        """Returns the training state that the committed weights name."""
        checkpoint = Checkpoint(self.path, None, self._options)
        root = checkpoint.roots[0]
        if root.name == INDEX:
            metadata = read_json(root, MAX_INDEX_BYTES).get("metadata")
        elif root.name == ADAPTER_WEIGHTS and checkpoint.side_config(ADAPTER_CONFIG):
            metadata = None
            with suppress(ValueError, AttributeError, RecursionError):
                metadata = json.loads(read_header_text(root)[1]).get("__metadata__")
        else:
            raise Error(f"It has neither {INDEX} nor {ADAPTER_CONFIG}.")
        name = metadata.get(STATE_KEY) if isinstance(metadata, dict) else None
        if not (isinstance(name, str) and _STATE_FOLDER.fullmatch(name) and name in entries):
            raise Error("Its weights do not belong to its training state: they have been replaced.")
        return name

    def _has_commit_marker(self, entries: Mapping[str, Entry]) -> bool:
        if ADAPTER_WEIGHTS in entries:
            return read_object(self.store, ADAPTER_CONFIG) is not None
        index = read_object(self.store, INDEX) if INDEX in entries else None
        return index is not None and index.get("weight_map") != UNFINISHED

    def begin(self, status: Status) -> str:
        """Marks the step as unfinished, and returns an unused name for its training state."""
        self._mark_unfinished(status)
        names = (f"{_STATE}-{number}" if number > 1 else _STATE for number in count(1))
        return next(name for name in names if name not in status.entries)

    def finish(self, before: Status) -> None:
        """Removes the markers and the state that was there `before`, where the store allows it."""
        with suppress(OSError):
            self.store.remove(_UNFINISHED_MARKER)
            if before.superseded:
                self.store.remove(_SUPERSEDED_MARKER)
            self.store.sync()
            for name in filter(_STATE_FOLDER.fullmatch, before.entries):
                self._remove_state(name)

    def supersede(self) -> None:
        """Keeps the step from being taken for the latest."""
        self.store.put(_SUPERSEDED_MARKER, b"")
        self.store.sync()

    def remove(self, status: Status) -> None:
        """Removes the step. If that is cut short, what is left is complete or unfinished."""
        store = self.store
        self._mark_unfinished(status)
        for name in (INDEX, ADAPTER_WEIGHTS, CONFIG):
            if name in status.entries:
                store.remove(name)
        store.sync()
        if status.condition is Condition.UNFINISHED:
            store.abort_uploads(lambda name: True)
        rest = {name: entry for name, entry in store.list().items() if name != _UNFINISHED_MARKER}
        store.each(store.remove, [name for name, entry in rest.items() if entry.size is not None])
        for name in (name for name, entry in rest.items() if entry.size is None):
            store.remove_folder(name)
        store.sync()
        store.remove(_UNFINISHED_MARKER)

    def discard(self) -> None:
        """Removes the step if there is one, and then its folder. A link is left as it is."""
        if self.store.is_local and os.path.islink(self.path):  # noqa: PTH114
            return
        if (status := self.status()).entries:
            self.remove(status)
        if self.store.is_local:
            self.store.remove_folder("")

    def is_at(self, path: str) -> bool:
        """Returns whether `path` is this folder, or lies in it."""
        label = self.store.label
        if self.store.is_local:
            label, path = os.path.realpath(label), os.path.realpath(path)
        return f"{path.rstrip('/')}/".startswith(f"{label.rstrip('/')}/")

    def _mark_unfinished(self, status: Status) -> None:
        if _UNFINISHED_MARKER not in status.entries:
            self.store.make_folder("")
            self.store.put(_UNFINISHED_MARKER, b"")
            self.store.sync()

    def _remove_state(self, name: str) -> None:
        self.store.abort_uploads(lambda file: file.startswith(f"{name}/"))
        self.store.remove_folder(name)

"""This module has the steps by which every save and conversion replaces a folder's checkpoint.

No lock is taken: a killed process could not release one in an object store, and many cluster file
systems have none. Instead, each writer makes its workspace first and lists the folder afterwards,
so of any two writers at least one sees the other. That one stops the other, or gives way.

How a file is published depends on the store:

- Where files can be renamed, every change to the folder is a rename out of the workspace or into
  it. A later writer empties that workspace first, so a writer that it has stopped can change
  nothing more.
- In an object store, a commit marker is replaced only if it is still the version that the writer
  last saw, so at most one of two writers commits.
- On a mount that cannot delete files (mountpoint-s3 without `--allow-delete`), a checkpoint can be
  added to a folder, but nothing can be replaced or rolled back.

A transaction that is not published is aborted, even after Ctrl-C or at the exit of the process.
Only a kill leaves its files to the next writer.
"""

import atexit
import json
import os
import signal
import sys
import threading
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from traceback import walk_stack
from types import FrameType
from typing import NamedTuple

from dcp_hf.errors import Error, human_size, listing
from dcp_hf.names import ADAPTER_WEIGHTS
from dcp_hf.storage.commit.workspace import RUNNING, Workspace, discard, workspaces_in
from dcp_hf.storage.folder import INDEX, LAYOUT_MANIFEST, WORKSPACE
from dcp_hf.storage.record import Record
from dcp_hf.storage.side_files.search import SideFile
from dcp_hf.storage.stores.store import Entry, Needs, Store

# One of these files changes whenever a save or a conversion commits.
_CHANGED_BY_COMMITS = (INDEX, ADAPTER_WEIGHTS, LAYOUT_MANIFEST)
_ALLOW_DELETE = "mount it with --allow-delete (mountpoint-s3), or save to the bucket's s3:// URL"
# The name of the function in DCP that calls all the steps of a save.
DCP_SAVE = "_save_state_dict"

# The store's receipt for each uploaded part, by shard number and part number.
Receipts = Mapping[tuple[int, int], str]


class Transaction(ABC):
    """A `Transaction` writes one checkpoint to a folder. It lives on the coordinating rank.

    A subclass says which files and commit markers its format has. Its constructor claims the folder
    and recovers what dead writers have left. After that, the caller must end with `publish`, or
    with `abort` if anything has failed, `publish` included.

    Attributes:
        workspace: The hidden folder of this transaction, which is sent to the other ranks.
    """

    workspace: Workspace
    _workspace_prefix = WORKSPACE
    # The commit markers. Finding one of them changed means that another writer has got ahead.
    _markers: Collection[str] = ()

    def __init__(self, store: Store, *, overwrite: bool, several_hosts: bool) -> None:
        self._store, self._overwrite, self._several_hosts = store, overwrite, several_hosts
        self._process = os.getpid()
        # The version of each file as it was last seen, in a store that has versions.
        self._versions: dict[str, str | None] = {}
        # A staged file is held in memory, or lies in the workspace (with this size), or is still
        # in its source.
        self._in_memory: dict[str, bytes] = {}
        self._in_workspace: dict[str, int] = {}
        self._in_source: dict[str, SideFile] = {}
        # The files other than markers that have been published from memory.
        self._written: list[str] = []
        # The lists of files that have been written to the workspace.
        self._declared: set[str] = set()

    def abort(self) -> None:
        """Rolls back what can be rolled back, and leaves the rest to the next writer."""
        atexit.unregister(self._abort_at_exit)
        with suppress(OSError, Error):
            self._roll_back()

    @abstractmethod
    def _roll_back(self) -> None:
        """Removes what this transaction has written, or finishes it if it has gone too far."""

    def _abort_at_exit(self) -> None:
        # A forked child inherits the handler.
        if os.getpid() == self._process:
            self.abort()

    # Claiming the folder.

    @contextmanager
    def _claiming(self) -> Iterator[None]:
        """Makes the workspace, and removes it again if the block fails."""
        store, name = self._store, Workspace.new_name(self._workspace_prefix)
        try:
            try:
                abilities = store.probe(name, several_hosts=self._several_hosts)
            except FileNotFoundError:
                raise overtaken(store) from None
            self.workspace = Workspace(name, abilities)
            yield
        except BaseException:
            with suppress(OSError):
                store.remove_folder(name)
            raise
        if store.is_local:
            # If DCP never calls `finish`, as when another rank dies, nothing else cleans up. A
            # remote store would need new threads, which Python refuses to start by then.
            atexit.register(self._abort_at_exit)

    def _stop_other_writers(self, before: Mapping[str, Entry]) -> list[str]:
        """Starts this workspace, stops all others of its kind, and returns their names.

        Args:
            before: A listing of the folder from before this workspace existed.
        """
        store, workspace = self._store, self.workspace
        workspace.start(store)
        now = store.list()
        others = [n for n in workspaces_in(now, self._workspace_prefix) if n != workspace.name]
        # Two writers that start together may see each other, and must not both be stopped.
        gives_way = any(name not in before and name < workspace.name for name in others)
        if gives_way or any(now.get(name) != before.get(name) for name in _CHANGED_BY_COMMITS):
            raise overtaken(store)
        for name in others:
            Workspace(name, workspace.abilities).revoke(store)
        return others

    def _check_overwrite(self, what: str, names: list[str]) -> None:
        """Raises if the folder holds these files of a checkpoint and may not be overwritten."""
        if names and not self._overwrite:
            remedy = "Name a new folder, or pass overwrite=True"
            raise Error(listing(f"{self._store.label} holds {what}. {remedy}:", names))

    def _check_removable(self, names: Iterable[str]) -> None:
        """Raises if these files have to be replaced or removed, and the mount cannot do that."""
        if not self.workspace.abilities.deletes and (names := sorted(names)):
            heading = (
                f"{self._store.label} does not let files be deleted, and these are in the way. "
                f"Name a new folder, {_ALLOW_DELETE}:"
            )
            raise Error(listing(heading, names))

    # Staging.

    def _declare(self, file_list: str, names: Iterable[str]) -> None:
        """Lists files that will be written outside the workspace, so that they can be removed."""
        content = json.dumps({"files": list(names)}).encode()
        self._write_durably(file_list, content)
        self._declared.add(file_list)

    def _write_durably(self, name: str, content: bytes) -> None:
        """Writes a file that recovery depends on to the top of the workspace."""
        self._store.put(f"{self.workspace.name}/{name}", content)
        self._store.sync(self.workspace.name)

    def _stage(self, file: SideFile) -> None:
        """Keeps a file until it is published, since its source may be gone by then."""
        abilities = self.workspace.abilities
        if isinstance(file.content, bytes) and not abilities.renames_small:
            self._in_memory[file.name] = file.content
        elif not abilities.deletes:
            # A copy in the workspace could never be removed.
            self._in_source[file.name] = file
        else:
            self._stage_in_workspace(file)

    def _stage_in_workspace(self, file: SideFile) -> None:
        self._store.stream(self.workspace.file(file.name), file.size, file.blocks)
        self._in_workspace[file.name] = file.size

    def _check_sizes(
        self, sizes: Mapping[str, int], remedy: str, top: Mapping[str, Entry] | None = None
    ) -> None:
        """Raises unless the files that the ranks have written have these sizes.

        Args:
            top: A new listing of the folder, if the caller has one. It saves a request.
        """
        listings, wrong = {} if top is None else {"": top}, []
        for name, size in sizes.items():
            parent, _, last = self.workspace.shard(name).rpartition("/")
            if parent not in listings:
                listings[parent] = self._store.list(parent)
            if listings[parent].get(last, Entry(None)).size != size:
                wrong.append(name.removeprefix(self.workspace.file("")))
        if wrong:
            heading = f"These files did not arrive whole in {self._store.label}. {remedy}:"
            raise Error(listing(heading, wrong))

    # Publishing.

    @contextmanager
    def _committing(self, uploads: Collection[str] = ()) -> Iterator[None]:
        """Removes the workspace once the block has committed the checkpoint.

        By then the transaction can no longer fail, so it only warns of what it has to leave behind.

        Args:
            uploads: The files for which unfinished uploads are looked for and discarded.
        """
        store, workspace = self._store, self.workspace
        try:
            yield
        except FileNotFoundError:
            # A later writer may have removed the workspace, which makes for a better error.
            workspace.check(store)
            raise
        left = f"The save is whole, but has left {store.label}/{workspace.name} behind"
        try:
            if not workspace.abilities.deletes:
                if size := workspace.staged_bytes(store):
                    staged = f"with {human_size(size)} of staged data that cannot be deleted there"
                    message = f"{left}, {staged}. To avoid that, {_ALLOW_DELETE}."
                    warnings.warn(message, stacklevel=1)
            elif uploads:
                discard(store, workspace.name, uploads, [RUNNING, *self._declared])
            else:
                store.remove_folder(workspace.name)
        except OSError as cause:
            warnings.warn(f"{left} ({cause}).", stacklevel=1)
        atexit.unregister(self._abort_at_exit)

    @contextmanager
    def _swapping(
        self, kind: str, record: Record, *, old_markers: Sequence[str], new_markers: Sequence[str]
    ) -> Iterator[None]:
        """Keeps other loaders out of the folder while the block does what `record` says.

        If the process dies in the block, `HFReader` follows the record, and the next save finishes
        it. Every file that it names must therefore be durable, in the workspace or in its place.

        Args:
            kind: The file name of the recovery record.
        """
        self._write_durably(kind, record.encode())
        self.workspace.check(self._store)
        if old_markers:
            self._withdraw(old_markers)
        yield
        self._publish(new_markers)
        # With the marker in place the record no longer counts, and some roles may not delete.
        with suppress(PermissionError):
            self._store.remove(f"{self.workspace.name}/{kind}")

    def _withdraw(self, markers: Collection[str]) -> None:
        """Removes commit markers durably, or makes them unreadable."""
        store, workspace = self._store, self.workspace
        versioned = [name for name in markers if self._versions.get(name)]
        for name in versioned:
            # Unlike a removal, a write can be made conditional in every object store.
            self._replace(name, f"The save in {workspace.name} is replacing this file.\n".encode())
        workspace.remove(store, (name for name in markers if name not in versioned))
        store.sync()

    def _publish(self, *batches: Sequence[str]) -> None:
        """Gives staged files their final names. Each batch is durable before the next begins."""
        for names in batches:
            self._store.each(self._publish_file, names)
            for folder in sorted({"", *(name.rpartition("/")[0] for name in names)}, reverse=True):
                self._store.sync(folder)

    def _publish_file(self, name: str) -> None:
        store, staged = self._store, self.workspace.file(name)
        if self.workspace.abilities.renames_small:
            store.rename(staged, name)
        elif file := self._in_source.get(name):
            store.stream(name, file.size, file.blocks)
        elif name in self._in_workspace:
            store.move(staged, name, self._in_workspace[name])
        elif name in self._markers:
            self._replace(name, self._in_memory[name])
        else:
            # A file that has appeared or changed since it was last seen is somebody else's.
            with suppress(FileExistsError):
                store.swap(name, self._in_memory[name], self._versions.get(name))
                self._written.append(name)

    def _replace(self, marker: str, content: bytes) -> None:
        """Writes a commit marker, unless the store can tell that another writer has changed it."""
        try:
            self._versions[marker] = self._store.swap(marker, content, self._versions.get(marker))
        except FileExistsError:
            raise overtaken(self._store) from None


class NewShard(NamedTuple):
    """A `NewShard` is a safetensors file that the ranks of a save are about to write."""

    header: bytes
    size: int
    # Whether ranks write into it at their own positions, so that it must be allocated first.
    in_place: bool
    # Whether ranks upload it in parts, so that the upload must be started first.
    multipart: bool


class StagedShards(NamedTuple):
    """A `StagedShards` says where the ranks of a save write its shards."""

    # The name of each shard, which `Workspace.shard` turns into its path.
    names: list[str]
    # The id of each multipart upload, by shard number.
    uploads: dict[int, str]
    # Whether the shards that are written in place may be mapped into memory.
    mappable: bool


class SaveTransaction(Transaction):
    """A `SaveTransaction` is a transaction whose shards are written by several ranks together.

    The coordinator creates such files before the ranks write, and completes them afterwards.
    """

    def __init__(self, store: Store, *, overwrite: bool, several_hosts: bool) -> None:
        super().__init__(store, overwrite=overwrite, several_hosts=several_hosts)
        self._shards: dict[str, NewShard] = {}
        self._uploads: dict[int, str] = {}
        self._mappable = not several_hosts

    @property
    def shards(self) -> StagedShards:
        """Where the ranks write, once the transaction has been staged."""
        return StagedShards(list(self._shards), self._uploads, self._mappable)

    def abort(self) -> None:
        store, (names, uploads, _) = self._store, self.shards
        with suppress(OSError):
            if uploads:
                store.each(lambda number: store.abort(names[number], uploads[number]), uploads)
        if self.workspace.local:
            self.workspace.remove_local()
        super().abort()

    @contextmanager
    def _creating_shards(
        self, names: Sequence[str], shards: Sequence[NewShard], *, copies: bool, removes: bool
    ) -> Iterator[None]:
        """Creates the shards after the block, while the store's permissions are being tested.

        Args:
            copies: Whether files will be copied from the workspace.
            removes: Whether files of an old checkpoint will be removed.
        """
        store, workspace = self._store, self.workspace
        self._shards = dict(zip(names, shards, strict=True))
        multipart = any(shard.multipart for shard in shards)
        # What ranks stage for each other is read back too.
        needs = Needs(copies or workspace.exchanges_data, removes, multipart)
        with store.preflight(workspace.name, needs):
            yield
            for name, shard in self._shards.items():
                if shard.in_place:
                    self._mappable &= store.reserve(workspace.shard(name), shard.header, shard.size)
            self._begin_uploads()

    def _begin_uploads(self) -> None:
        """Begins the shards' uploads, if that is still to do. Nothing shows of them in a folder."""
        store, names = self._store, list(self._shards)

        def begin(number: int) -> None:
            self._uploads[number] = store.begin_upload(names[number], self.workspace.parts)

        multipart = (n for n, shard in enumerate(self._shards.values()) if shard.multipart)
        if numbers := [number for number in multipart if number not in self._uploads]:
            store.each(begin, numbers)

    def _complete_shards(self, receipts: Receipts) -> None:
        """Makes the shards durable, now that all ranks have written their parts."""
        store, workspace, (names, uploads, _) = self._store, self.workspace, self.shards
        if not self._several_hosts:
            # With several hosts, each rank has synced what it wrote.
            in_place = (name for name, shard in self._shards.items() if shard.in_place)
            store.sync_files(map(workspace.shard, in_place))
        if uploads:
            parts: defaultdict[int, list[str]] = defaultdict(list)
            for (number, _), receipt in sorted(receipts.items()):
                parts[number].append(receipt)
            store.each(lambda n: store.complete(names[n], uploads[n], parts[n]), uploads)
        if workspace.local:
            workspace.remove_local()

    def _check_shards(self, top: Mapping[str, Entry] | None = None) -> None:
        sizes = {name: shard.size for name, shard in self._shards.items()}
        self._check_sizes(sizes, "Save again", top)


def overtaken(store: Store) -> Error:
    """Returns the error of a writer that has lost the folder to another."""
    return Error(
        f"Another save has got ahead of this one in {store.label}: run one save at a time there."
    )


@dataclass
class _Deferral:
    """A `_Deferral` is a SIGINT handler that defers the signal while the call in `frame` lasts."""

    frame: FrameType
    pending: bool = False

    def __call__(self, number: int, current: FrameType | None) -> None:
        if self.pending or not any(frame is self.frame for frame, _ in walk_stack(current)):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise KeyboardInterrupt
        self.pending = True


def defer_interrupt(within: str) -> None:
    """Defers Ctrl-C until `deliver_interrupt`, or until the caller named `within` has returned.

    An exception from one of a save's steps reaches all ranks, and the transaction is aborted. One
    that is raised between two steps, while the coordinator waits for the other ranks, would leave
    them waiting and the files behind. So the first Ctrl-C is deferred until the next step. A second
    one is raised at once.

    It does nothing outside the main thread, or if the program handles SIGINT itself.
    """
    handler = signal.getsignal(signal.SIGINT)
    if _in_main_thread() and handler is signal.default_int_handler:
        callers = (frame for frame, _ in walk_stack(sys._getframe()))
        if frame := next((caller for caller in callers if caller.f_code.co_name == within), None):
            signal.signal(signal.SIGINT, _Deferral(frame))


def deliver_interrupt() -> None:
    """Raises a Ctrl-C that has been deferred, and restores the default handler."""
    if _in_main_thread() and isinstance(handler := signal.getsignal(signal.SIGINT), _Deferral):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if handler.pending:
            raise KeyboardInterrupt


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

"""This module has the hidden folder in which a save gathers the files it has yet to publish.

    .dcp-hf-<id>/
      marks/running   is there while the save may go on. A rank that fails removes it, which works
                      on a full disk too, and so does a later save that takes the folder over.
      marks/stopped   takes the place of that removal on a mount that cannot delete files
      marks/          also shows how far each rank has got with staging; see marks.py
      created.json, beside.json, adapter-created.json
                      list what the save puts outside this folder, so that it can be rolled back
      record.json, adapter-record.json
                      say what is left to do once the old checkpoint cannot be kept
      removed/        receives old files, where they can be renamed. A later save removes it
                      first, so a save that it has stopped cannot remove the later one's files.
      staged/         holds chunks, LoRA factors and partial amax values for other ranks
      parts/          holds the parts of uploads that the store has yet to join
      files/          holds the new checkpoint's files, but shards only where they can be renamed

If the ranks cannot write into one file and all run on one machine, `staged/` is in that machine's
temporary folder instead. Through a mounted bucket, its bytes would go up and come down again.
"""

import shutil
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from dcp_hf.errors import Error
from dcp_hf.names import matches
from dcp_hf.storage import mounts, outages
from dcp_hf.storage.commit import marks
from dcp_hf.storage.commit.marks import Roster, State
from dcp_hf.storage.side_files.search import EXPORTS, TENSOR_FILES
from dcp_hf.storage.stores.posix import PosixStore
from dcp_hf.storage.stores.store import Abilities, Blocks, Entry, Store

# How long a rank waits with no sign of life from the others. It is torch's own limit for gloo.
PATIENCE_SECONDS = 30 * 60
# How long it waits for a rank that has not begun. One that cannot reach the folder cannot say so.
ARRIVAL_SECONDS = 90
# A poll that takes longer than this has met an outage.
_ANSWER_SECONDS = 2
# How often a busy or waiting rank checks whether the save has been stopped.
_CHECK_SECONDS = 5

RUNNING = "marks/running"
CREATED_WEIGHTS = "created.json"
CREATED_SIDE_FILES = "beside.json"
CREATED_ADAPTER = "adapter-created.json"
_REMOVED = "removed"

_IN_MEMORY_MOUNTS = ("tmpfs", "ramfs")
_WEIGHT_FILES = (*TENSOR_FILES, *EXPORTS)


class Stopped(Error):
    """`Stopped` means that another rank or save has stopped this one, which has not failed."""


@dataclass
class Workspace:
    """A `Workspace` is the hidden folder of one save or conversion.

    It holds no store, so it can be pickled.

    Attributes:
        name: The folder's name within the destination.
        abilities: What the destination's store has been found to support.
        roster: The ranks that stage data for others.
        local: The folder on this machine that holds `staged/`, if that is not in the store.
    """

    name: str
    abilities: Abilities
    roster: Roster = field(default_factory=Roster)
    local: Path | None = None
    _checked: float | None = None

    @staticmethod
    def new_name(prefix: str) -> str:
        """Returns a name that no other workspace has."""
        return prefix + uuid4().hex[:16]

    # Paths, which are relative to the destination.

    def file(self, name: str) -> str:
        """Returns the path at which a file of the new checkpoint waits to be published."""
        return f"{self.name}/files/{name}"

    def shard(self, name: str) -> str:
        """Returns the path to write a shard to. Where it is final, no index names it yet."""
        return self.file(name) if self.abilities.renames else name

    def chunks_file(self, rank: int, file: int) -> str:
        """Returns the path of the chunks that a rank stages for one shard."""
        return f"{self.name}/staged/{rank}-{file}.part"

    def amax_file(self, rank: int) -> str:
        """Returns the path of a rank's partial amax values, for scale blocks that span ranks."""
        return f"{self.name}/staged/{rank}.notes"

    def factors_file(self, rank: int) -> str:
        """Returns the path of the LoRA factors that a rank stages."""
        return f"{self.name}/staged/{rank}.factors"

    def norms_file(self, rank: int) -> str:
        """Returns the path of a rank's parts of DoRA's norms, for rows that span ranks."""
        return f"{self.name}/staged/{rank}.norms"

    @property
    def parts(self) -> str:
        """The folder in which a store may keep the parts of unfinished uploads."""
        return f"{self.name}/parts"

    @property
    def _marks(self) -> str:
        return f"{self.name}/marks"

    # Starting and stopping.

    def start(self, store: Store) -> None:
        """Marks the save as running."""
        if self.abilities.renames_small:
            store.make_folder(f"{self.name}/{_REMOVED}")
        store.put(f"{self.name}/{RUNNING}", b"")

    def join(self, store: Store) -> None:
        """Waits until this host sees the workspace, which it may have cached as absent."""
        store.wait_until_visible(self.name)

    def stop(self, store: Store) -> None:
        """Makes the next `check` of every rank fail."""
        if self.abilities.deletes:
            store.remove(f"{self.name}/{RUNNING}")
        else:
            with suppress(FileExistsError):
                store.add(f"{self._marks}/stopped", b"1")

    def revoke(self, store: Store) -> None:
        """Stops another save, in case it is alive, from changing the destination any further."""
        self.stop(store)
        if store.is_local:
            if self.abilities.deletes:
                store.remove_folder(f"{self.name}/{_REMOVED}")
            if not self.abilities.seeks:
                self.remove_local()

    def revoked(self, store: Store) -> bool:
        """Returns whether a later save has taken over.

        That is known only where files can be renamed.
        """
        return self.abilities.renames_small and _REMOVED not in store.list(self.name)

    def check(self, store: Store) -> Set[str]:
        """Raises `Stopped` if the save has been stopped. Returns the names in `marks/`."""
        names = store.names(self._marks)
        if "running" not in names or "stopped" in names:
            raise Stopped(
                f"The save under way in {store.label} is no longer to be seen. Give all ranks one "
                "path, on storage that they share, and run one save at a time there."
            )
        return names

    def check_periodically(self, store: Store) -> None:
        """Calls `check` at most every few seconds, so it can be called for each block."""
        now = time.monotonic()
        self._checked = self._checked or now
        if now - self._checked > _CHECK_SECONDS:
            self._checked = now
            self.check(store)

    # Changing the destination.

    def use_renames(self, store: Store) -> bool:
        """Renames shards even in a mounted bucket, for a save that nothing else would make safe.

        Returns:
            Whether shards can now be renamed.
        """
        if store.is_local:
            self.abilities = self.abilities._replace(renames=self.abilities.renames_small)
        return self.abilities.renames

    def remove(self, store: Store, names: Iterable[str]) -> None:
        """Removes files of the destination. Where they can be renamed, it fails once `revoked`."""
        names = list(names)
        if self.abilities.renames_small:
            for name in names:
                if self.abilities.renames or not matches(name, _WEIGHT_FILES):
                    store.move_into(name, f"{self.name}/{_REMOVED}")
                else:
                    # A mounted bucket would copy weights. A later save's shards have other names.
                    store.remove(name)
        else:
            store.each(store.remove, names)
        store.prune(names)

    # Passing data between ranks.

    @property
    def exchanges_data(self) -> bool:
        """Whether any rank stages data for another."""
        return any(self.roster.bits.values())

    def stage_locally(self, size: int) -> None:
        """Moves `staged/` to the temporary folder, if `size` is under half of its free space."""
        with suppress(OSError):
            local = self._local_folder()
            # Files in memory count toward the job's limit, at which its processes are killed.
            on_disk = mounts.mount_type(local.parent) not in _IN_MEMORY_MOUNTS
            if on_disk and 2 * size < shutil.disk_usage(local.parent).free:
                local.mkdir(mode=0o700)
                self.local = local

    def remove_local(self) -> None:
        """Removes what the save has staged on this machine. It works for a dead save too."""
        with suppress(OSError):
            shutil.rmtree(self.local or self._local_folder(), ignore_errors=True)

    def put_staged(self, store: Store, name: str, size: int, blocks: Blocks) -> None:
        """Writes a file that other ranks will `fetch`."""
        staging = self._staging_store(store)
        with staging.translating_errors():
            staging.stream(name, size, blocks)

    def announce(self, store: Store, rank: int, state: State) -> None:
        """Tells the ranks that `wait_for` this one that it has reached `state`."""
        marks.announce(store, self._marks, self.roster, rank, state)

    def wait_for(self, store: Store, ranks: Collection[int], state: State = "done") -> None:
        """Returns once these ranks have announced `state`.

        Raises:
            Error: If the save is stopped, or if the ranks make no progress for too long.
        """
        if not ranks:
            return
        watcher = marks.Watcher(store, self._marks, self.roster, ranks, state)
        pauses = self.roster.pauses()
        # A rank that is cut off from a remote store keeps trying, and cannot say so there.
        arrival = ARRIVAL_SECONDS + outages.LONGEST_SECONDS * store.is_remote
        waited, checked = 0.0, time.monotonic()
        while watcher.pending:
            started, progress = time.monotonic(), watcher.progress
            if thorough := started - checked > _CHECK_SECONDS:
                checked = started
            top = self.check(store) if thorough or watcher.at_top else None
            late = watcher.poll(top, thorough=thorough)
            # While the store does not answer this rank, the others cannot be expected to get on.
            waited += min(time.monotonic() - started, _ANSWER_SECONDS)
            if watcher.progress != progress:
                waited = 0.0
            if late and waited > (patience := PATIENCE_SECONDS if late.begun else arrival):
                raise Error(
                    f"Rank {late.rank} has not staged its data in {store.label}, and has made no "
                    f"progress for {patience} seconds. See whether it is still running, and give "
                    "all ranks one path, on storage that they share."
                )
            if watcher.pending:
                time.sleep(pause := next(pauses))
                waited += pause

    def fetch(self, store: Store, name: str, start: int, end: int) -> bytes:
        """Reads a range of a file that another rank has staged and announced."""
        staging = self._staging_store(store)
        try:
            content = staging.read(name, start, end)
        except FileNotFoundError:
            self.check(store)
            staging.wait_until_visible(name)
            content = staging.read(name, start, end)
        if len(content) != end - start:
            raise Error(f"{self.local or store.label}/{name} was cut short: save again.")
        return content

    def drop_staged(self, store: Store, name: str) -> None:
        """Frees the space of a staged file that no rank needs any more."""
        if self.local or self.abilities.deletes:
            self._staging_store(store).remove(name)
        else:
            store.empty(name)

    def staged_bytes(self, store: Store) -> int:
        """Returns the size of what is left in the store's `staged/`."""
        return sum(entry.size or 0 for entry in store.list(f"{self.name}/staged").values())

    def _staging_store(self, store: Store) -> Store:
        if self.local is None:
            return store
        return PosixStore(self.local, f"{self.local}, where the save to {store.label} stages,")

    def _local_folder(self) -> Path:
        return Path(tempfile.gettempdir(), f"dcp-hf-staged{self.name}")


def workspaces_in(entries: Mapping[str, Entry], prefix: str) -> list[str]:
    """Returns the names of the workspaces of one kind in a folder's listing."""
    return sorted(n for n, entry in entries.items() if entry.size is None and n.startswith(prefix))


def discard(store: Store, workspace: str, shards: Iterable[str], files: Sequence[str] = ()) -> None:
    """Removes a workspace, with any unfinished uploads into it or of these shards.

    A lost response leaves such an upload behind even in a save that succeeds. `files` names
    what the workspace is known to hold.
    """
    names = set(shards)
    store.together(
        lambda: store.abort_uploads(lambda n: n in names or n.startswith(f"{workspace}/")),
        lambda: store.remove_known_folder(workspace, files),
    )


def polls_per_second(roster: Roster) -> float:
    """Returns the most listings that one rank makes in a second of a long wait."""
    return 1 / roster.longest_pause + len(roster.groups_of(0)) / _CHECK_SECONDS

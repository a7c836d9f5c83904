"""The hidden folder in which a save gathers what is not yet part of the checkpoint.

.dcp-hf-<id>/
  marks/running   while the save may go on. A rank that fails removes it, which works on a full
                  disk too, and so does a later save that clears this one away.
  marks/stopped   in place of that removal, on a mount that removes nothing
  marks/          also how far each rank that stages has got; see marks.py
  created.json    what the save puts outside this folder, so that it can be taken back
  removed/        old files, where they can be renamed. A later save removes this folder first, so
                  a save that it has stopped cannot remove the files of that later one.
  record.json     what is left to do, once the old checkpoint cannot be kept
  staged/         pieces and LoRA factors for other ranks, and notes on cells that span ranks
  parts/          parts that a store has yet to join
  files/          the new checkpoint's files. Shards, only where they can be renamed later.

If ranks cannot write into one file, and all run on one machine, `staged/` is in that machine's
temporary folder instead. Through a mounted bucket, its bytes would go up and come down again.
"""

import shutil
import tempfile
import time
from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from uuid import uuid4

from dcp_hf.errors import Error
from dcp_hf.names import matches
from dcp_hf.storage import mounts, outages
from dcp_hf.storage.commit import marks
from dcp_hf.storage.commit.marks import Roster, State
from dcp_hf.storage.side_files import kinds
from dcp_hf.storage.stores.posix import PosixStore
from dcp_hf.storage.stores.store import Abilities, Blocks, Store

# How long a rank waits with no sign of life from the others: torch's own limit for gloo.
PATIENCE_SECONDS = 30 * 60
# The same, for a rank that has not begun. One that cannot reach the folder cannot say so there.
ARRIVAL_SECONDS = 90
# A poll that takes longer has met an outage.
_ANSWER_SECONDS = 2
_CHECK_SECONDS = 5
RUNNING = "marks/running"
_REMOVED = "removed"
_IN_MEMORY = ("tmpfs", "ramfs")
_WEIGHTS = (*kinds.TENSOR_FILES, *kinds.EXPORTS)


class Stopped(Error):
    """Not this rank's own failure."""


def polls_per_second(roster: Roster) -> float:
    """Returns the most listings that one rank makes in a second of a long wait."""
    return 1 / roster.longest_pause + len(roster.groups_of(0)) / _CHECK_SECONDS


@dataclass
class Workspace:
    name: str
    abilities: Abilities
    roster: Roster = field(default_factory=Roster)
    # The folder of this machine's own that holds `staged/`, if there is one.
    local: Path | None = None
    _checked: float | None = None

    @staticmethod
    def new_name(prefix: str) -> str:
        return prefix + uuid4().hex[:16]

    def file(self, name: str) -> str:
        return f"{self.name}/files/{name}"

    def shard(self, name: str) -> str:
        """Where a shard is written. Under its final name, the index keeps loaders away from it."""
        return self.file(name) if self.abilities.renames else name

    def parcel(self, rank: int, file: int) -> str:
        return f"{self.name}/staged/{rank}-{file}.part"

    def notes(self, rank: int) -> str:
        return f"{self.name}/staged/{rank}.notes"

    def factors(self, rank: int) -> str:
        return f"{self.name}/staged/{rank}.factors"

    @property
    def parts(self) -> str:
        return f"{self.name}/parts"

    def start(self, store: Store) -> None:
        if self.abilities.renames_small:
            store.make_folder(f"{self.name}/{_REMOVED}")
        store.put(f"{self.name}/{RUNNING}", b"")

    def stop(self, store: Store) -> None:
        if self.abilities.deletes:
            store.remove(f"{self.name}/{RUNNING}")
        else:
            with suppress(FileExistsError):
                store.add(f"{self._marks}/stopped", b"1")

    def stage_locally(self, size: int) -> None:
        """Moves `staged/` to the temporary folder, if `size` is under half of its free space."""
        with suppress(OSError):
            parent = (local := self._local_folder()).parent
            # Files in memory count towards the job's limit, at which its processes are killed.
            on_disk = mounts.mount_type(parent) not in _IN_MEMORY
            if on_disk and 2 * size < shutil.disk_usage(parent).free:
                local.mkdir(mode=0o700)
                self.local = local

    def remove_local(self) -> None:
        """Removes what the save has staged on this machine, even if the save is a dead one."""
        with suppress(OSError):
            shutil.rmtree(self.local or self._local_folder(), ignore_errors=True)

    def put_staged(self, store: Store, name: str, size: int, blocks: Blocks) -> None:
        """Writes a file that other ranks will `fetch`."""
        with (staging := self._staging(store)).explained():
            staging.stream(name, size, blocks)

    def drop_staged(self, store: Store, name: str) -> None:
        """Frees the space of a staged file that no rank needs any more."""
        if self.local or self.abilities.deletes:
            self._staging(store).remove(name)
        elif store.is_local:
            store.empty(name)

    def use_renames(self, store: Store) -> bool:
        """Turns to a mounted bucket's renames, for a save that nothing else would make safe.

        Returns whether the save now has renames.
        """
        if store.is_local:
            self.abilities = self.abilities._replace(renames=self.abilities.renames_small)
        return self.abilities.renames

    def revoke(self, store: Store) -> None:
        """Stops another save, should it be alive, from changing the folder any further."""
        self.stop(store)
        if store.is_local:
            if self.abilities.deletes:
                store.remove_folder(f"{self.name}/{_REMOVED}")
            if not self.abilities.seeks:
                self.remove_local()

    def revoked(self, store: Store) -> bool:
        """Whether a later save has taken the folder over. Known only where files can be renamed."""
        return self.abilities.renames_small and _REMOVED not in store.list(self.name)

    def remove(self, store: Store, names: Iterable[str]) -> None:
        """Removes files of the folder. Where they can be renamed, it fails once `revoked`."""
        if self.abilities.renames_small:
            for name in (names := list(names)):
                if self.abilities.renames or not matches(name, _WEIGHTS):
                    store.move_into(name, f"{self.name}/{_REMOVED}")
                else:
                    # A mounted bucket would copy them. A later save's shards have other names.
                    store.remove(name)
        else:
            store.each(store.remove, names := list(names))
        store.prune(names)

    def check(self, store: Store) -> Set[str]:
        """Raises if the save has been stopped. Returns the names at the top of `marks`."""
        names = store.names(self._marks)
        if "running" not in names or "stopped" in names:
            raise Stopped(
                f"The save under way in {store.label} is no longer to be seen. Give all ranks one "
                "path, on storage that they share, and run one save at a time there."
            )
        return names

    def check_now_and_then(self, store: Store) -> None:
        now = time.monotonic()
        self._checked = self._checked or now
        if now - self._checked > _CHECK_SECONDS:
            self._checked = now
            self.check(store)

    def join(self, store: Store) -> None:
        """Lets a rank's host catch up, should it have cached the save's folder as absent."""
        store.wait_until_visible(self.name)

    def announce(self, store: Store, rank: int, state: State) -> None:
        marks.announce(store, self._marks, self.roster, rank, state)

    def wait_for(self, store: Store, ranks: Iterable[int], state: State = "done") -> None:
        """Returns once these ranks have announced `state`. Raises if the save is stopped."""
        watch, pauses = (
            marks.Watch(store, self._marks, self.roster, ranks, state),
            self.roster.pauses(),
        )
        # A rank that is cut off from a remote store keeps trying, and cannot say so there.
        remote = store.is_remote
        arrival = ARRIVAL_SECONDS + outages.LONGEST_SECONDS * remote
        waited, checked = 0.0, time.monotonic()
        while watch.pending:
            started, progress = time.monotonic(), watch.progress
            if thorough := started - checked > _CHECK_SECONDS:
                checked = started
            top = self.check(store) if thorough or watch.at_top else None
            late = watch.poll(top, thorough=thorough)
            # While the store does not answer this rank, the others cannot be expected to get on.
            waited += min(time.monotonic() - started, _ANSWER_SECONDS)
            if watch.progress != progress:
                waited = 0.0
            if late and waited > (patience := PATIENCE_SECONDS if late[1] else arrival):
                raise Error(
                    f"Rank {late[0]} has not staged its pieces in {store.label}, and has got no "
                    f"further for {patience} seconds. See whether it is still running, and give "
                    "all ranks one path, on storage that they share."
                )
            if watch.pending:
                time.sleep(pause := next(pauses))
                waited += pause

    def fetch(self, store: Store, name: str, start: int, end: int) -> bytes:
        """Reads a range of a file that another rank has staged and announced."""
        staging = self._staging(store)
        try:
            content = staging.read(name, start, end)
        except FileNotFoundError:
            self.check(store)
            staging.wait_until_visible(name)
            content = staging.read(name, start, end)
        if len(content) != end - start:
            raise Error(f"{self.local or store.label}/{name} was cut short: save again.")
        return content

    def _staging(self, store: Store) -> Store:
        if self.local is None:
            return store
        return PosixStore(self.local, f"{self.local}, where the save to {store.label} stages,")

    def _local_folder(self) -> Path:
        return Path(tempfile.gettempdir(), f"dcp-hf-staged{self.name}")

    @property
    def _marks(self) -> str:
        return f"{self.name}/marks"

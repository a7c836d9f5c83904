"""The hidden folder in which a save gathers what is not yet part of the checkpoint.

.dcp-hf-<id>/
  marks/running   while the save may go on. A rank that fails removes it, which works on a full
                  disk too, and so does a later save that clears this one away.
  marks/          also who has begun to stage, who has staged its factors or notes, and who is done
  created.json    what the save puts outside this folder, so that it can be taken back
  removed/        old files, where they can be renamed. A later save removes this folder first, so
                  a save that it has stopped cannot remove the files of that later one.
  record.json     what is left to do, once the old checkpoint cannot be kept
  staged/         pieces and LoRA factors for other ranks, and notes on cells that span ranks
  parts/          parts that a store has yet to join
  files/          the new checkpoint's files. Shards, only where they can be renamed later.
"""

import time
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import Literal
from uuid import uuid4

from dcp_hf.errors import Error
from dcp_hf.storage.stores.posix import PosixStore
from dcp_hf.storage.stores.store import Abilities, Store

# How long a rank waits with no sign of life from the others: torch's own limit for gloo.
PATIENCE_SECONDS = 30 * 60
# The same, for a rank that has not begun. One that cannot reach the folder cannot say so there.
ARRIVAL_SECONDS = 90
_POLL_SECONDS = (0.002, 0.5)
_CHECK_SECONDS = 5
RUNNING = "marks/running"
_REMOVED = "removed"
State = Literal["begun", "lent", "noted", "done"]


class Stopped(Error):
    """Not this rank's own failure."""


@dataclass
class Workspace:
    name: str
    abilities: Abilities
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
        if isinstance(store, PosixStore) and self.abilities.renames:
            store.make_folder(store.root / self.name / _REMOVED)
        store.put(f"{self.name}/{RUNNING}", b"")

    def stop(self, store: Store) -> None:
        store.remove(f"{self.name}/{RUNNING}")

    def revoke(self, store: Store) -> None:
        """Stops another save, should it be alive, from changing the folder any further."""
        self.stop(store)
        if isinstance(store, PosixStore):
            store.remove_folder(f"{self.name}/{_REMOVED}")

    def revoked(self, store: Store) -> bool:
        """Whether a later save has taken the folder over. Known only where files can be renamed."""
        return self.abilities.renames and _REMOVED not in store.list(self.name)

    def remove(self, store: Store, names: Iterable[str]) -> None:
        """Removes files of the folder. Where they can be renamed, it fails once `revoked`."""
        if isinstance(store, PosixStore) and self.abilities.renames:
            for name in (names := list(names)):
                store.move_into(name, f"{self.name}/{_REMOVED}")
        else:
            store.each(store.remove, names := list(names))
        store.prune(names)

    def check(self, store: Store) -> Set[str]:
        """Raises if the save has been stopped. Returns the marks."""
        marks = store.list(f"{self.name}/marks").keys()
        if "running" not in marks:
            raise Stopped(
                f"The save under way in {store.label} is no longer to be seen. Give all ranks one "
                "path, on storage that they share, and run one save at a time there."
            )
        return marks

    def check_now_and_then(self, store: Store) -> None:
        now = time.monotonic()
        self._checked = self._checked or now
        if now - self._checked > _CHECK_SECONDS:
            self._checked = now
            self.check(store)

    def announce(self, store: Store, rank: int, state: State) -> None:
        store.put(f"{self.name}/marks/{rank}.{state}", b"")

    def wait_for(self, store: Store, ranks: Iterable[int], state: State = "done") -> None:
        """Lists the folder, since NFS remembers for a while that a name was not there."""
        pending, (pause, longest) = set(ranks), _POLL_SECONDS
        seen, heard = 0, time.monotonic()
        while pending:
            marks = self.check(store)
            pending = {rank for rank in pending if f"{rank}.{state}" not in marks}
            unseen = {rank for rank in pending if f"{rank}.begun" not in marks}
            if len(marks) != seen:
                seen, heard = len(marks), time.monotonic()
            patience = ARRIVAL_SECONDS if unseen else PATIENCE_SECONDS
            if pending and time.monotonic() - heard > patience:
                raise Error(
                    f"Rank {min(unseen or pending)} has not staged its pieces in {store.label}, "
                    f"and no rank has got further for {patience} seconds. See whether it is still "
                    "running, and give all ranks one path, on storage that they share."
                )
            time.sleep(pause if pending else 0)
            pause = min(longest, 1.3 * pause)

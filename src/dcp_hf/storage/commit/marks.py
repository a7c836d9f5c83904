"""This module has marks: small files by which the ranks of a save announce their progress.

They form a tree, so that no listing grows with the job. Up to 16 ranks put theirs straight into
`marks/`. In a larger job, each 16 ranks have a folder, each 16 of those another, and so on:

    marks/0-255/16-31/17.done    rank 17 has staged its chunks
    marks/0-255/16-31.done       so have all of ranks 16 to 31 that have any
    marks/0-255.done

A rank lists its folder after it has written its mark, so the last to arrive sees all the others and
writes the group's mark. A waiting rank polls one folder, however many ranks it waits for. A group's
mark only spares it a look inside, so a lost one delays a save but does not stop it.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dcp_hf.storage.stores.store import Store

# A rank has "begun", or has staged for others its LoRA "factors", its parts of DoRA's "norms", its
# partial "amax" values, or its chunks ("done").
State = Literal["begun", "factors", "norms", "amax", "done"]
# These are the suffixes of the marks' file names, which are part of the stored format.
_SUFFIXES: dict[State, str] = {
    "begun": "begun",
    "factors": "lent",
    "norms": "norms",
    "amax": "noted",
    "done": "done",
}
# More ranks to a folder make each listing longer. Fewer add two round trips for each further level.
FAN_OUT = 16
# In a small job, the pauses between polls grow from the first of these to the second.
_POLL_SECONDS = (0.002, 0.5)
# A larger job pauses for longer, so that its polls leave the store's request rate to the data.
_POLLS_PER_SECOND, _LONGEST_PAUSE = 500, 5.0
_NAME = re.compile(r"([0-9]{1,7})(?:-([0-9]{1,7}))?\.(\w+)")


def bits_of(ranks: Iterable[int]) -> int:
    """Returns a set of ranks as a bit mask, which is small enough to send to every rank."""
    return sum(1 << rank for rank in set(ranks))


def _span(first: int, last: int) -> int:
    """Returns the bit mask of the ranks from `first` to `last`, inclusive."""
    return (2 << last) - (1 << first) if first <= last else 0


def _lowest(bits: int) -> int:
    """Returns the lowest rank in a bit mask."""
    return (bits & -bits).bit_length() - 1


def _marked(names: Iterable[str], state: State) -> int:
    """Returns the ranks that a listing shows to have reached `state`."""
    bits = 0
    for match in map(_NAME.fullmatch, names):
        if match and match[3] == _SUFFIXES[state]:
            bits |= _span(int(match[1]), int(match[2] or match[1]))
    return bits


class _Group(NamedTuple):
    """A `_Group` is a range of ranks with a folder of marks, and its own mark in its parent."""

    name: str
    # The parent's folder, relative to `marks/`. It is empty or starts with a slash.
    parent: str
    bits: int

    @property
    def folder(self) -> str:
        return f"{self.parent}/{self.name}"


@dataclass(frozen=True)
class Roster:
    """A `Roster` says which ranks of a save will announce each state.

    Attributes:
        world: The number of ranks in the save.
        bits: The ranks that announce each state, as a bit mask.
    """

    world: int = 1
    bits: Mapping[State, int] = field(default_factory=dict)

    def expects(self, rank: int, state: State) -> bool:
        """Returns whether `rank` will announce `state`."""
        return bool(self.bits.get(state, 0) >> rank & 1)

    def groups_of(self, rank: int) -> list[_Group]:
        """Returns the groups that a rank is in, from the largest. A small job has none."""
        sizes, groups = [FAN_OUT], list[_Group]()
        while sizes[-1] < self.world:
            sizes.append(sizes[-1] * FAN_OUT)
        for size in reversed(sizes[:-1]):
            first, parent = rank // size * size, groups[-1].folder if groups else ""
            last = first + size - 1
            groups.append(_Group(f"{first}-{last}", parent, _span(first, last)))
        return groups

    @property
    def longest_pause(self) -> float:
        """The most seconds between two polls."""
        return min(_LONGEST_PAUSE, max(_POLL_SECONDS[1], self.world / _POLLS_PER_SECOND))

    def pauses(self) -> Iterator[float]:
        """Yields the seconds to sleep after each poll."""
        pause = _POLL_SECONDS[0] * max(1, self.world / FAN_OUT)
        while True:
            yield min(pause, self.longest_pause)
            pause = min(1.3 * pause, self.longest_pause)

    def requests(self) -> tuple[int, int]:
        """Counts the writes and the listings that all ranks' announcements take."""
        writes = listings = 0
        for state in self.bits:
            ranks = [rank for rank in range(self.world) if self.expects(rank, state)]
            writes += len(ranks)
            if state != "begun" and self.world > FAN_OUT:
                groups = {group for rank in ranks for group in self.groups_of(rank)}
                writes += len(groups)
                listings += len(ranks) + sum(bool(group.parent) for group in groups)
        return writes, listings


def announce(store: Store, root: str, roster: Roster, rank: int, state: State) -> None:
    """Writes a rank's mark under `root`, and then that of each group which it has completed."""
    groups, suffix = roster.groups_of(rank), _SUFFIXES[state]
    store.put(f"{root}{groups[-1].folder if groups else ''}/{rank}.{suffix}", b"")
    # Of several ranks that find a group complete, one writes its mark and the others fail to.
    with suppress(OSError):
        for group in reversed(groups) if state != "begun" else ():
            missing = group.bits & ~_marked(store.names(root + group.folder), state)
            if missing & roster.bits[state]:
                return
            store.add(f"{root}{group.folder}.{suffix}", str(rank).encode())


class LateRank(NamedTuple):
    """A `LateRank` is a rank that has not reached the state that another waits for."""

    rank: int
    begun: bool


class Watcher:
    """A `Watcher` follows the marks of the ranks that one rank waits for.

    Attributes:
        pending: The bit mask of the ranks that have not been seen to reach the state.
        progress: A number that grows whenever a new mark is seen.
    """

    def __init__(
        self, store: Store, root: str, roster: Roster, ranks: Iterable[int], state: State
    ) -> None:
        self._store, self._root, self._roster, self._state = store, root, roster, state
        self.pending, self.progress = bits_of(ranks), 0
        # The number of marks that each folder had when it was last listed.
        self._seen: dict[str, int] = {}
        # The number of levels down to the smallest group that holds all pending ranks.
        self._depth = 0

    @property
    def at_top(self) -> bool:
        """Whether the next poll starts at `marks/` itself."""
        return not self._depth

    def poll(self, top: Set[str] | None, *, thorough: bool) -> LateRank | None:
        """Updates `pending`. Returns a late rank, if the folders that it has listed show one.

        Args:
            top: A new listing of `marks/`, which is needed if `at_top`.
            thorough: Whether to look inside the first unfinished group, even if there are others.
        """
        depth = 0 if top is not None else self._depth
        while True:
            groups = self._roster.groups_of(_lowest(self.pending))
            folder, inside = (
                (groups[depth - 1].folder, groups[depth - 1].bits) if depth else ("", -1)
            )
            names = top if top is not None and not depth else self._store.names(self._root + folder)
            self.progress += max(0, len(names) - self._seen.get(folder, 0))
            self._seen[folder] = len(names)
            self.pending &= ~_marked(names, self._state)
            if not (late := self.pending & inside):
                return None
            if depth == len(groups):
                absent = late & ~_marked(names, "begun")
                return LateRank(_lowest(absent or late), begun=not absent)
            group = self._roster.groups_of(_lowest(late))[depth]
            # NFS would remember a folder as absent, so none is opened before it has been listed.
            if group.name not in names:
                return LateRank(_lowest(late), begun=False)
            depth += 1
            if not self.pending & ~group.bits:
                self._depth = max(self._depth, depth)
            elif not thorough:
                return None

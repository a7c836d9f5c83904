"""Marks are small files by which the ranks of a save tell each other how far they have got.

They form a tree, so that no listing grows with the job. Up to 16 ranks put theirs straight into
`marks/`. In a larger job, each 16 ranks have a folder, each 16 of those another, and so on:

    marks/0-255/16-31/17.done    rank 17 has staged its pieces
    marks/0-255/16-31.done       so have all of ranks 16 to 31 that have any
    marks/0-255.done

A rank lists its folder after it has marked it, so the last to arrive sees all the others, and marks
the group. A rank that waits polls one folder, however many ranks it waits for. A group's mark only
saves it the look inside, so a lost one delays a save and does not stop it.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from dcp_hf.storage.stores.store import Store

# A rank has begun; it has staged its LoRA factors; its notes on shared scales; its pieces.
State = Literal["begun", "lent", "noted", "done"]
# More ranks to a folder make each listing longer. Fewer add two round trips for each further level.
FAN_OUT = 16
# The first and the longest pause between polls, in a small job.
_POLL_SECONDS = (0.002, 0.5)
# In a larger job the pauses grow, so that its polls leave the store's request rate to the pieces.
_POLLS_PER_SECOND, _LONGEST_PAUSE = 500, 5.0
_NAME = re.compile(r"([0-9]{1,7})(?:-([0-9]{1,7}))?\.(\w+)")


def bits_of(ranks: Iterable[int]) -> int:
    """Returns a set of ranks as a number, which is small enough to send to every rank."""
    return sum(1 << rank for rank in set(ranks))


def _span(first: int, last: int) -> int:
    return (2 << last) - (1 << first) if first <= last else 0


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def _marked(names: Iterable[str], state: State) -> int:
    """Returns the ranks that a listing shows to have reached `state`."""
    bits = 0
    for match in map(_NAME.fullmatch, names):
        if match and match[3] == state:
            bits |= _span(int(match[1]), int(match[2] or match[1]))
    return bits


class _Group(NamedTuple):
    name: str
    # Relative to `marks`. It is "" or starts with a slash.
    parent: str
    bits: int

    @property
    def folder(self) -> str:
        return f"{self.parent}/{self.name}"


@dataclass(frozen=True)
class Roster:
    """Says which ranks of a save will announce each state."""

    world: int = 1
    bits: Mapping[State, int] = field(default_factory=dict)

    def expects(self, rank: int, state: State) -> bool:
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
    """Marks a rank in the folder `root`, and then each group that it is the last of."""
    groups = roster.groups_of(rank)
    store.put(f"{root}{groups[-1].folder if groups else ''}/{rank}.{state}", b"")
    # Of several ranks that find a group complete, one makes its mark and the others fail to.
    with suppress(OSError):
        for group in reversed(groups) if state != "begun" else ():
            missing = group.bits & ~_marked(store.names(root + group.folder), state)
            if missing & roster.bits[state]:
                return
            store.add(f"{root}{group.folder}.{state}", str(rank).encode())


class Watch:
    """Follows the marks of the ranks that one rank waits for.

    Attributes:
        pending: The ranks that have not been seen to reach the state.
        progress: A number that grows whenever a new mark is seen.
    """

    def __init__(
        self, store: Store, root: str, roster: Roster, ranks: Iterable[int], state: State
    ) -> None:
        self._store, self._root, self._roster, self._state = store, root, roster, state
        self.pending, self.progress = bits_of(ranks), 0
        self._seen: dict[str, int] = {}
        # The number of levels down to the smallest group that holds all pending ranks.
        self._depth = 0

    @property
    def at_top(self) -> bool:
        return not self._depth

    def poll(self, top: Set[str] | None, *, thorough: bool) -> tuple[int, bool] | None:
        """Updates `pending`. Returns a late rank and whether it has begun, if it finds one.

        Args:
            top: A new listing of `marks`, which is needed if `at_top`.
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
                return _lowest(absent or late), not absent
            group = self._roster.groups_of(_lowest(late))[depth]
            # NFS would remember a folder as absent, so none is opened before it has been listed.
            if group.name not in names:
                return _lowest(late), False
            depth += 1
            if not self.pending & ~group.bits:
                self._depth = max(self._depth, depth)
            elif not thorough:
                return None

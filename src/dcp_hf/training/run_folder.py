"""This module lists the steps of a run, picks the one to resume from, and prunes old ones."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dcp_hf.errors import Error, listing
from dcp_hf.names import ADAPTER_WEIGHTS
from dcp_hf.storage.folder import INDEX, SINGLE
from dcp_hf.storage.locations import open_store
from dcp_hf.training.step_folder import Condition, Status, StepFolder, child, has_training_state

_NUMBER = "(0|[1-9][0-9]{0,17})"
# transformers' Trainer has this in place of `step-`.
TRAINER_PREFIX = "checkpoint-"


class RunFolder:
    """A `RunFolder` is the folder that holds a run's `step-N` folders, as it was when it was made.

    Args:
        sources: The folders that the run's saves read. No step among them counts as foreign or is
            removed.
        prefix: What a trainer calls its folders in place of `step-`.
    """

    def __init__(
        self,
        path: str,
        storage_options: Mapping[str, Any] | None,
        budget: int,
        sources: Sequence[str] = (),
        prefix: str = "step-",
    ) -> None:
        self._path, self._options, self._budget = path, storage_options, budget
        self._store, self._sources = open_store(path, storage_options, budget), sources
        if not self._store.can_list:
            raise Error(f"{self._store.label} cannot be listed, so it cannot hold a run.")
        self._entries, self._prefix = self._store.list(), prefix
        matches = filter(None, map(re.compile(prefix + _NUMBER).fullmatch, self._entries))
        self.numbers = sorted((int(match[1]) for match in matches), reverse=True)

    def step(self, number: int) -> StepFolder:
        return StepFolder(child(self._path, f"{self._prefix}{number}"), self._options, self._budget)

    def occupied(self, numbers: Sequence[int]) -> Iterator[tuple[int, Status]]:
        """Yields those of the steps that hold something, apart from a source from elsewhere."""
        for number in numbers:
            status = (folder := self.step(number)).status()
            is_source = status.condition is Condition.FOREIGN and self._is_source(folder)
            if not (status.is_vacant or is_source):
                yield number, status

    def complete(self) -> list[int]:
        """Returns the complete steps that the run has not left behind, oldest first."""
        found = self.occupied(self.numbers[::-1])
        return [n for n, s in found if s.condition is Condition.COMPLETE and not s.superseded]

    def latest(self) -> int | None:
        """Returns the step to resume from, which may be damaged, or None for a new run."""
        found = dict[int, Status]()
        for number, status in self.occupied(self.numbers):
            if not status.superseded:
                return number
            found[number] = status
        # The steps that superseded these have been removed.
        return next(iter(found), None)

    def check_new(self, *, has_source: bool) -> None:
        """Raises if a folder without steps holds a checkpoint that the caller may have meant."""
        label = self._store.label
        if has_training_state(self._entries):
            raise Error(
                f"{label} is a step, and not a run. To resume it, name the folder above and pass "
                "load(state, step=N). To start from its weights, make it the source."
            )
        trainers = RunFolder(self._path, self._options, self._budget, self._sources, TRAINER_PREFIX)
        for number in reversed(trainers.complete()):
            if not self._is_source(trainers.step(number)):
                raise Error(
                    f"{label} holds a run of transformers' Trainer. To resume it here, rename "
                    f"{TRAINER_PREFIX}{number} to {self._prefix}{number}. To start anew, name "
                    "another folder."
                )
        if not has_source and not self._entries.keys().isdisjoint((INDEX, SINGLE, ADAPTER_WEIGHTS)):
            raise Error(
                f"{label} holds a model, and no steps. To start from it, make it the source."
            )

    def remedy(self, number: int) -> str:
        """Says what to do about a step that cannot be loaded."""
        earlier = self.occupied([each for each in self.numbers if each < number])
        before = next((n for n, status in earlier if status.condition is Condition.COMPLETE), None)
        if before is None:
            return "There is no complete step before it. If it is damaged, restore it or remove it."
        return (
            f"The step before it is step-{before}. If step-{number} is damaged, restore it or "
            f"remove it, or go back with load(state, step={before})."
        )

    def check_save(self, number: int, replaceable: Sequence[int], *, overwrite: bool) -> None:
        """Raises if saving this step would replace another run's step, or come before one."""
        folder = self.step(number)
        if self._is_source(folder) and folder.status().condition is Condition.FOREIGN:
            raise Error(f"{folder.store.label} is the run's source: save another step.")
        blocking = [
            f"step-{each}"
            for each, status in self.occupied([n for n in self.numbers if n >= number])
            if (
                not (overwrite and each == number)
                if status.condition is Condition.FOREIGN
                else not (overwrite or status.superseded or each in replaceable)
            )
        ]
        if blocking:
            heading = (
                f"step-{number} is to be saved in {self._store.label}, which already holds these. "
                "Resume with load(state), or from an earlier step with load(state, step=N); or "
                "name a new folder. overwrite=True replaces steps that a Checkpointer wrote:"
            )
            raise Error(listing(heading, blocking))

    def supersede_after(self, number: int) -> None:
        """Marks the later steps as left behind, now that the run has saved this one."""
        for later, status in self.occupied([each for each in self.numbers if each > number]):
            if status.condition is not Condition.FOREIGN and not status.superseded:
                self.step(later).supersede()

    def prune(self, newest: int, keep: int, every: int | None = None) -> None:
        """Removes all but the last `keep` steps up to `newest`, and the multiples of `every`."""
        kept = 1
        for number in (each for each in self.numbers if each < newest):
            status, name = (folder := self.step(number)).status(), f"{self._prefix}{number}"
            complete = status.condition is Condition.COMPLETE
            # A link is the user's, and may lead to another run.
            is_folder = self._entries[name].size is None
            ours = complete or status.condition is Condition.UNFINISHED or not status.entries
            lasting = every is not None and number % every == 0
            if complete and not status.superseded and (kept < keep or lasting):
                kept += 1
            elif ours and is_folder and not self._is_source(folder):
                folder.remove(status)
                self._store.remove_folder(name)

    def _is_source(self, folder: StepFolder) -> bool:
        return any(map(folder.is_at, self._sources))

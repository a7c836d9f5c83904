"""This module follows accelerate's prepared data loaders, so that they go on where they stopped.

A position is the generators' states at the start of the epoch, and the samples taken since. To
resume, the epoch is started again from those states, and the samples are skipped.
"""

import warnings
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

import torch
from accelerate import skip_first_batches
from accelerate.data_loader import DataLoaderShard, SeedableRandomSampler
from torch.utils.data import IterableDataset

from dcp_hf.errors import Error
from dcp_hf.training.random_state import get_random_state, set_random_state


def position_of(loader: Any, optimizers: list[Any]) -> "LoaderPosition":
    """Returns the loader's position, which is followed from the first call on."""
    if "position" not in vars(loader):
        if loader in loader.gradient_state.dataloader_references:
            raise Error(
                "A data loader was started before the Checkpointer saw it, so its position is "
                "unknown. Prepare it with checkpoints.prepare."
            )
        kind = StreamPosition if isinstance(loader.dataset, IterableDataset) else LoaderPosition
        loader.position = kind(loader, optimizers)
        # The script already holds this very object. accelerate hides `__class__` behind a property.
        base: Any = type(loader)
        vars(object)["__class__"].__set__(loader, _followed(base))
    position: LoaderPosition = loader.position
    return position


@cache
def _followed(base: Any) -> type:
    """Returns a subclass of one of accelerate's loaders that reports to its `position`."""

    def iterate(loader: Any) -> Any:
        return loader.position.follow(base.__iter__(loader))

    def begin(loader: Any) -> None:
        base.begin(loader)
        loader.position.note_start()

    return type(base.__name__, (base,), {"__iter__": iterate, "begin": begin})


class LoaderPosition:
    """A `LoaderPosition` is the same on all ranks, so a run may resume on others.

    Attributes:
        random: The state of torch's global generator at the start of the epoch, which may differ
            between ranks. It orders a sampler or a dataset that has no generator of its own.
    """

    def __init__(self, loader: Any, optimizers: list[Any]) -> None:
        self._loader, self._optimizers = loader, optimizers
        self._sampler = _outer_sampler(loader)
        while inner := {"batch_sampler", "sampler"} & getattr(self._sampler, "__dict__", {}).keys():
            self._sampler = getattr(self._sampler, min(inner))
        self._is_seedable = isinstance(self._sampler, SeedableRandomSampler)
        if not self._is_seedable and getattr(self._sampler, "generator", True) is None:
            # accelerate does this on several ranks, and one rank is to have the same order.
            seed = int(torch.empty((), dtype=torch.int64).random_())
            self._sampler.generator = torch.Generator().manual_seed(seed)
        if loader.persistent_workers and loader.generator is not None:
            # Such workers draw their seed only in a process's first epoch. If that came from the
            # sampler's generator, a resumed epoch would have another order.
            loader.base_dataloader.generator = loader.generator.clone_state()
        if loader.use_stateful_dataloader:
            # torchdata would begin with an iterator that it has made before the states were noted.
            loader.base_dataloader._initial_iter_for_state_dict = False
        # These are the state at the start of the present epoch, and the batches taken since.
        self._start: dict[str, Any] | None = None
        self._batches, self._resumes = 0, False
        self.random: dict[str, Any] = {}

    def _generators(self) -> dict[str, torch.Generator]:
        found = {
            "sampler": None if self._is_seedable else getattr(self._sampler, "generator", None),
            "loader": self._loader.generator,
            "shared": getattr(self._loader, "synchronized_generator", None),
        }
        if found["shared"] is found["sampler"]:
            del found["shared"]
        return {name: each for name, each in found.items() if isinstance(each, torch.Generator)}

    def _now(self, epoch: int) -> dict[str, Any]:
        return {
            "epoch": epoch,
            "generators": {name: each.get_state() for name, each in self._generators().items()},
            "seed": self._sampler.initial_seed if self._is_seedable else None,
            "samples": 0,
        }

    def _batch_size(self) -> int:
        """Returns how many samples all ranks take in one batch."""
        loader, sampler = self._loader, _outer_sampler(self._loader)
        size = getattr(sampler, "batch_size", None) or 1
        if not isinstance(loader, DataLoaderShard):
            return int(size * (1 if loader.split_batches else loader.state.num_processes))
        splits = getattr(sampler, "split_batches", False)
        return int(size * (1 if splits else getattr(sampler, "num_processes", 1)))

    def state_dict(self) -> dict[str, Any]:
        if self._start is None:
            return self._now(self._loader.iteration)
        # The loader reads one batch ahead, so it has already drawn all that the epoch needs.
        if self._loader.end_of_dataloader and not self._resumes:
            return self._now(self._start["epoch"] + 1)
        return self._start | {"samples": self._batches * self._batch_size()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._batches, repeated = divmod(state["samples"], self._batch_size())
        if repeated:
            message = f"The batch size has changed, so {repeated} samples are taken again."
            warnings.warn(message, stacklevel=1)
        self._loader.iteration = state["epoch"]
        if self._is_seedable and state["seed"] is not None:
            self._sampler.initial_seed = state["seed"]
        for name, generator in self._generators().items():
            if name in state["generators"]:
                generator.set_state(state["generators"][name])
        self._resumes = self._batches > 0
        self._start = state if self._resumes else None

    def note_start(self) -> None:
        """Is called when an epoch begins, once the ranks have agreed on their generator's state."""
        if not self._resumes:
            self._start, self._batches = self._now(self._loader.iteration), 0
            self.random = {"cpu": torch.get_rng_state()}

    def follow(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields the loader's own `batches`, without those that the resumed run has taken."""
        # A script that has set another epoch starts that one from its beginning.
        self._resumes &= bool(self._start and self._start["epoch"] == self._loader.iteration)
        trained = self._resumes

        def note_step(*arguments: object) -> None:
            nonlocal trained
            trained = True

        hooks = [each.optimizer.register_step_post_hook(note_step) for each in self._optimizers]
        try:
            for batch in self._resumed(batches) if self._resumes else batches:
                self._batches += 1
                yield batch
            self._start = None
        finally:
            for hook in hooks:
                hook.remove()
            # A loop that leaves early without having trained is an evaluation, and starts again.
            if not trained:
                self._start = None

    def _resumed(self, batches: Iterator[Any]) -> Iterator[Any]:
        loader, present, epoch = self._loader, get_random_state(), self._loader.iteration
        if self.random:
            torch.set_rng_state(self.random["cpu"])
        for batch in self._rest(batches):
            if self._resumes:
                set_random_state(present)
                self._resumes = False
            yield batch
        self._resumes, loader.iteration = False, epoch + 1

    def _rest(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields the epoch's batches after those that were taken."""
        loader = self._loader
        if not isinstance(loader, DataLoaderShard) or loader.batch_sampler is None:
            yield from islice(batches, self._batches, None)
            return
        # This copy of the loader skips indices, and so does not read their samples.
        loader.set_epoch(loader.iteration)
        for batch in (rest := skip_first_batches(loader, self._batches)):
            loader.end_of_dataloader = rest.end_of_dataloader
            yield batch


class StreamPosition(LoaderPosition):
    """A `StreamPosition` is a position in an `IterableDataset`, which ranks may cut themselves."""

    def __iter__(self) -> Iterator[Any]:
        """Being iterable makes it a rank's own value, which a load refuses at another layout."""
        yield from self._loader

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if state["samples"] and self._loader.use_stateful_dataloader and not self._resumes:
            state["torchdata"] = self._loader.state_dict()
        return state

    def _rest(self, batches: Iterator[Any]) -> Iterator[Any]:
        if self._loader.use_stateful_dataloader and self._start and "torchdata" in self._start:
            self._loader.load_state_dict(self._start["torchdata"])
            return batches
        return islice(batches, self._batches, None)


def _outer_sampler(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler

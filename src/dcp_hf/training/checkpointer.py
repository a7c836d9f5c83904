"""This module defines `Checkpointer`, which saves and resumes a training run."""

import operator
import os
import warnings
from collections.abc import Iterable, Mapping, MutableMapping
from types import TracebackType
from typing import Any, Self

import torch.distributed as dist

from dcp_hf.dcp.reader import HFReader
from dcp_hf.errors import Error
from dcp_hf.storage.credentials import scrub
from dcp_hf.training.load import Refusal, ResumeReport
from dcp_hf.training.run_folder import RunFolder
from dcp_hf.training.step_folder import child
from dcp_hf.training.step_io import StepIO, absolute


class Checkpointer:
    """Saves a training run as Hugging Face folders, and resumes it at any layout.

        state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
        with Checkpointer("s3://bucket/run", source="Qwen/Qwen3-30B-A3B", keep=3) as checkpoints:
            step = checkpoints.load(state)
            ...
            checkpoints.save(step, state)

    `state["model"]` is a transformers model (plain, DDP, FSDP2, TP or PEFT), a Megatron model, or a
    list of either's stages. Optimizers are torch's or Megatron's, under any key. Other values are
    `Stateful` or plain data. All ranks make the same calls, and an `Error` is raised on all.

    Args:
        path: The run's folder or URL. Step N is saved in its `step-N`.
        source: The checkpoint that the run starts from, as a path, a Hub id or an `HFReader`. It
            also gives each step its config, its tokenizer and its tensors' names.
        keep: How many steps to keep. By default all are.
        keep_every: With `keep`, steps whose numbers are multiples of this are never removed.
        group: A gloo group of the run's ranks, which nothing else uses during a save. By default
            one of all ranks is made.
        options: `HFWriter`'s `config`, `dtype`, `quantize`, `max_shard_size`, `overwrite`,
            `storage_options`, `memory_budget` and `progress`; `HFReader`'s `verify`; and the
            planners' `layout`, `rename`, `carry`, `drop`, `allow_missing` and `allow_unused`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        source: str | os.PathLike[str] | HFReader | None = None,
        keep: int | None = None,
        keep_every: int | None = None,
        group: "dist.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        self._path = absolute(path)
        self._keep = None if keep is None else _count("keep", keep, least=1)
        self._keep_every = None if keep_every is None else _count("keep_every", keep_every, least=1)
        self._io = StepIO(source=source, group=group, **options)
        self._io.share_storage_options(path)
        # The step of the last call. The first rank also knows the last one that has succeeded.
        self._last: int | None = None
        self._own: int | None = None
        # The steps that the caller has gone back from.
        self._abandoned: list[int] = []

    @property
    def report(self) -> ResumeReport | None:
        """What the last load has restored and reset, or None if it loaded no step."""
        return self._io.report

    @property
    def is_saving(self) -> bool:
        """Whether this rank's part of a save is under way."""
        return self._io.is_saving

    def folder(self, step: int) -> str:
        """Returns the path or URL of a step."""
        return child(self._path, f"step-{_count('step', step)}")

    def steps(self) -> list[int]:
        """Returns the complete steps, oldest first."""
        self._io.wait()
        return self._io.on_coordinator(lambda: self._run().complete())

    def latest(self) -> int | None:
        """Returns the step that `load` would resume from, or None if the run has none."""
        self._io.wait()
        return self._io.on_coordinator(lambda: self._run().latest())

    def load(
        self,
        state: MutableMapping[str, Any],
        step: int | None = None,
        *,
        allow_reset: Iterable[str] = (),
    ) -> int:
        """Restores the latest step and returns its number, or else loads the source and returns 0.

        Objects, tensors, lists and dicts are filled in place. Other values are replaced in `state`.

        Args:
            step: The step to load instead. Later ones are then replaced as the run reaches them.
            allow_reset: Globs over the keys of `state`. A matching value that cannot be restored
                is left as it is, and listed in `report.reset`.
        """
        number = self.latest() if step is None else _count("step", step)
        if number is None:
            has_source = self._io.source is not None
            self._io.on_coordinator(lambda: self._run().check_new(has_source=has_source))
            self._io.load_source(state)
            return 0
        self._io.wait()
        try:
            self._io.load(self.folder(number), state, allow_reset=allow_reset)
        except Error as error:
            remedy = self._io.on_coordinator(lambda: self._run().remedy(number))
            message = f"{scrub(self.folder(number))} cannot be loaded. {error}"
            message += "" if isinstance(error, Refusal) else f"\n{remedy}"
            raise Error(message) from error.__cause__
        self._last = self._own = number
        if step is not None:
            numbers = self._io.on_coordinator(lambda: self._run().numbers)
            self._abandoned = [each for each in numbers if each > number]
        return number

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Copies the state, and returns while the copy is written. It waits for the last save."""
        number, io = _count("step", step), self._io
        io.wait()
        replaceable = [*self._abandoned, *([number] if number == self._own else [])]

        def check(status: object = None) -> None:
            self._run().check_save(number, replaceable, overwrite=io.options.overwrite)

        # The save checks this too, but the usual mistake should not surface one save later.
        if self._last is None or number < self._last:
            io.on_coordinator(check)
        io.save(
            self.folder(number), state, step=number, check=check, after=lambda: self._tidy(number)
        )
        self._last = number

    def _tidy(self, newest: int) -> None:
        run, self._own = self._run(), newest
        run.supersede_after(newest)
        try:
            if self._keep:
                run.prune(newest, self._keep, self._keep_every)
        except OSError as cause:
            message = f"step-{newest} is saved, but older steps cannot be removed ({cause})."
            warnings.warn(message, stacklevel=1)

    def _run(self) -> RunFolder:
        options = self._io.options
        return RunFolder(
            self._path, options.storage_options, options.budget, self._io.live_sources()
        )

    def wait(self) -> None:
        """Waits until the last save is complete, and raises if it has failed."""
        self._io.wait()

    def close(self) -> None:
        """Waits like `wait`, and frees the copy of the state."""
        self._io.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()


def _count(argument: str, value: Any, least: int = 0) -> int:
    try:
        if not isinstance(value, bool) and least <= (number := operator.index(value)) < 10**18:
            return number
    except TypeError:
        pass
    raise Error(f"{argument} must be a whole number of at least {least}, not {value!r}.")

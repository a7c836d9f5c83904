"""This module defines `StepIO`, which saves and loads a step at any path."""

import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import torch.distributed as dist
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

from dcp_hf.collectives import groups
from dcp_hf.collectives.ranks import Ranks
from dcp_hf.dcp.reader import HFReader, as_reader
from dcp_hf.dcp.save_planner import HFSavePlanner
from dcp_hf.dcp.writer import HFWriter
from dcp_hf.errors import Error, listing
from dcp_hf.names import globs
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.state_dict.signature import Signature
from dcp_hf.storage.locations import expand_user, is_url, open_store
from dcp_hf.storage.options import check_path
from dcp_hf.training.coordinates import Coordinates, find_coordinates
from dcp_hf.training.load import ResumeReport, StepLoad
from dcp_hf.training.model import Model, Weights
from dcp_hf.training.optimizers import state_of
from dcp_hf.training.options import StepOptions, planning_options, unwrapping_errors
from dcp_hf.training.save import StepSave
from dcp_hf.training.step_folder import Condition, Status, StepFolder

_Result = TypeVar("_Result")
_Path = str | os.PathLike[str]
_logger = logging.getLogger("dcp_hf")

# These saves are under way. An exiting interpreter refuses work to thread pools before it joins
# threads or runs `atexit`, so only this hook can let them finish. A forked child has none.
_saves: set[Future[None]] = set()
threading._register_atexit(lambda: wait(_saves.copy()))  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_saves.clear)


class _Planned(NamedTuple):
    """A `_Planned` is what one save has worked out for state dicts of this `form`."""

    form: list[object]
    coordinates: list[Coordinates]
    layout: bytes


class StepIO:
    """A `StepIO` saves and loads steps at paths that its caller chooses, one at a time.

    All ranks make the same calls. `Checkpointer` documents the arguments and the state.

    Attributes:
        source: The reader from which saves take the config, the side files and the names.
        report: What the last load of a step has restored.
    """

    def __init__(
        self,
        *,
        source: _Path | HFReader | None = None,
        group: "dist.ProcessGroup | None" = None,
        **options: Any,
    ) -> None:
        self.options = StepOptions(**options)
        self.source = None if source is None else as_reader(source)
        self._given_source = self.source
        # The program may change its directory, after which a relative path names something else.
        given = os.fspath(self.source.path) if self.source else ""
        local = given and not is_url(given) and expand_user(given).absolute()
        self._source_folder = str(local) if local and os.path.lexists(local) else None
        if self.source and self.source is not source:
            self.source.path = (
                Path(self._source_folder) if self._source_folder else self.source.path
            )
            self.source.progress, self.source.verify = self.options.progress, self.options.verify
            self.source.memory_budget = self.options.budget
        # This checks the writer's arguments now, and not at the first save.
        self._writer = self.options.weights_writer("step", self.source)
        self._source_is_path = self.source is not source
        self.report: ResumeReport | None = None
        self._group, self._own_group = group, False
        self._ranks: Ranks | None = None
        self._thread: ThreadPoolExecutor | None = None
        self._pending: Future[None] | None = None
        self._model: Model | None = None
        self._planned: _Planned | None = None

    @property
    def ranks(self) -> Ranks:
        """The ranks of the run. The first use makes a gloo group, unless one was given.

        A save goes on beside training, so it cannot share a group with it.
        """
        if self._ranks is None:
            world = groups.resolve(self._group, "group")
            if self._group is None and world is not None and world.size() > 1:
                self._group, self._own_group = dist.new_group(backend="gloo"), True
            self._ranks = Ranks(self._group)
            if self._ranks.device.type != "cpu":
                raise Error('group must be a gloo group, such as dist.new_group(backend="gloo").')
        return self._ranks

    @property
    def _dcp_options(self) -> dict[str, Any]:
        return {"process_group": self._group, "no_dist": self.ranks.count == 1}

    def on_coordinator(self, call: Callable[[], _Result]) -> _Result:
        """Runs `call` on the first rank, and gives all ranks its result or its error."""

        def attempt(ranks: list[None]) -> list[_Result]:
            try:
                return [call()] * len(ranks)
            except OSError as cause:
                raise Error(f"The run's folder cannot be read ({cause}): check its path.") from None

        return self.ranks.plan_on_coordinator(0, None, attempt)

    def share_storage_options(self, path: _Path) -> None:
        """Gives a source in the same bucket as `path` the run's `storage_options`."""
        urls = [os.fspath(each) for each in (path, self.source.path)] if self.source else []
        same = urls and all(map(is_url, urls)) and len({urlsplit(url)[:2] for url in urls}) == 1
        if same and self.source and self._source_is_path:
            self.source.storage_options = self.options.storage_options

    def live_sources(self) -> list[str]:
        """Returns the folders whose files later saves or resumes may read."""
        report = self._writer.report
        needed = self.source is self._given_source or report is None or report.carried
        if not (self.source and needed):
            return []
        path = os.fspath(self.source.path)
        if is_url(path):
            return [open_store(path, self.source.storage_options).label]
        loaded = self.source._history.loaded_folder if self.source._history else None
        return [str(expand_user(path)), *filter(None, [loaded, self._source_folder])]

    def status(self, path: _Path) -> Status:
        """Returns what the folder holds, on all ranks."""
        self.wait()
        options = self.options.storage_options, self.options.budget
        return self.on_coordinator(lambda: StepFolder(absolute(path), *options).status())

    def load_source(self, state: Mapping[str, Any]) -> None:
        """Fills the model with the source's weights, or without a source calls `check`."""
        self.wait()
        model = self.ranks.run_step(lambda: self._model_of(state))
        # An optimizer that cannot be saved is refused now, and not at the first save.
        self.ranks.run_step(lambda: [state_of(value, ()) for value in state.values()])
        self.report = None
        if source := self._given_source:
            planner = self.options.load_planner(model, adapter=False, of_step=False)
            with unwrapping_errors():
                state_dict = {"model": model.state_dict()}
                dcp_load(state_dict, storage_reader=source, planner=planner, **self._dcp_options)
        else:
            self.check(state)

    def check(self, state: Mapping[str, Any]) -> None:
        """Raises now, and not at the first save, if no config.json describes a Megatron model."""

        def plan() -> None:
            if not (model := self._model_of(state)).adapter and model.megatron:
                self._plan(self._writer, self.options.save_planner(model), model.weights())

        self.ranks.run_step(plan)

    def load(
        self, path: _Path, state: MutableMapping[str, Any], *, allow_reset: Iterable[str] = ()
    ) -> ResumeReport:
        """Restores the state from the step at `path`."""
        self.report = None
        load, ranks, source = self._open(path), self.ranks, self._given_source
        model = ranks.run_step(lambda: self._model_of(state))
        report = self.report = load.run(state, model, globs(allow_reset))
        if not (model.adapter or (source and self.on_coordinator(lambda: _opens(source)))):
            self.source, self._planned = load.reader, None
            self._writer.report = None
        if ranks.own == 0 and (report.reset or report.inexact):
            lost = [*report.reset, *(f"the last bits of {name}" for name in report.inexact[:1])]
            heading = f"The run goes on from step {report.step} without these:"
            warnings.warn(listing(heading, lost), stacklevel=3)
        return report

    def read(self, path: _Path, key: str) -> Any:
        """Returns one plain value of the step at `path`, or None if it lacks the key.

        On another number of ranks, all get the first rank's value.
        """
        load = self._open(path)
        return self.ranks.run_step(lambda: load.read(key))

    def _open(self, path: _Path) -> StepLoad:
        self.share_storage_options(path)
        status = self.status(path)
        if status.condition is Condition.FOREIGN:
            raise Error(f"{status.detail} To start a run from its weights, make it the source.")
        if status.condition is not Condition.COMPLETE:
            raise Error(status.detail or "It is not there, or its save has not finished.")
        source, ranks = self._given_source, self.ranks
        return StepLoad(
            absolute(path), status.detail, self.options, source, ranks, self._dcp_options
        )

    def export(
        self, path: _Path, state: Mapping[str, Any], *, alone: bool = False, plain: bool = False
    ) -> None:
        """Saves only the model, in place of any at `path`, and returns once that is complete.

        Args:
            alone: Whether this rank holds the whole model, and saves it without the others.
            plain: Whether to keep the state dict's own names, and leave the source out.
        """
        if not alone:
            self.wait()
        elif self._pending:
            # All ranks are to raise its failure together, at a later call.
            self._pending.exception()
        model, options = self._model_of(state), self.options
        if plain:
            writer, planner = options.writer(absolute(path)), HFSavePlanner(layout="plain")
        else:
            writer = options.weights_writer(absolute(path), self.source)
            planner = options.save_planner(model)
        writer.options = replace(writer.options, overwrite=True)
        dcp_options: dict[str, Any] = {"no_dist": True} if alone else self._dcp_options
        with unwrapping_errors():
            dcp_save(model.state_dict(), storage_writer=writer, planner=planner, **dcp_options)

    def save(
        self,
        path: _Path,
        state: Mapping[str, Any],
        *,
        step: int = 0,
        check: Callable[[Status], None] | None = None,
        after: Callable[[], None] | None = None,
    ) -> None:
        """Copies the state, and starts to write it to `path`.

        Args:
            check: Is given the folder's status on the first rank, and raises to refuse the save. By
                default, only `overwrite=True` replaces a checkpoint.
            after: Runs on the first rank once the step is complete.
        """
        self.wait()
        self.share_storage_options(path)
        ranks, dcp_options = self.ranks, self._dcp_options
        save = ranks.run_step(lambda: self._copy(absolute(path), state, step))

        def check_vacant(status: Status) -> None:
            if not (status.is_vacant or self.options.overwrite):
                raise Error(
                    f"Step {step}'s folder is in use: name another, or pass overwrite=True."
                )

        def write() -> None:
            try:
                save.write(self.options, ranks, dcp_options, check or check_vacant)
                ranks.run_step(after if after and ranks.own == 0 else lambda: None)
            except Exception as error:
                error.add_note(f"This is from the save of step {step}.")
                # The next call raises it, but that may be hours away or never come.
                if ranks.own == 0:
                    _logger.error("The save of step %d has failed: %s", step, error)
                raise

        self._thread = self._thread or ThreadPoolExecutor(1, "dcp-hf-save")
        self._pending = self._thread.submit(write)
        _saves.add(self._pending)
        self._pending.add_done_callback(_saves.discard)

    def _copy(self, path: str, state: Mapping[str, Any], step: int) -> StepSave:
        model = self._model_of(state)
        weights, planner = model.weights(), self.options.save_planner(model)
        writer = self._writer = self.options.weights_writer(path, self.source)
        _, coordinates, layout = self._plan(writer, planner, weights)
        return StepSave(step, state, model, weights, coordinates, layout, writer, planner)

    def _plan(self, writer: HFWriter, planner: HFSavePlanner, weights: Weights) -> _Planned:
        form = Signature(weights.items).form
        if self._planned is None or self._planned.form != form:
            coordinates = find_coordinates(planning_options(writer, planner, weights), weights)
            self._planned = _Planned(form, coordinates, weights.layout_digest())
        return self._planned

    def _model_of(self, state: Mapping[str, Any]) -> Model:
        if not (isinstance(state, Mapping) and "model" in state):
            raise Error(
                'state must be a dict with the model under "model", such as {"model": model}.'
            )
        if keys := [repr(key) for key in state if not isinstance(key, str)]:
            raise Error(listing("The keys of state must be strings:", keys))
        model = Model(state["model"])
        # Listing a Megatron model's weights is slow, so the last model's list is kept.
        if not (self._model and self._model.megatron and self._model.is_like(model)):
            self._model = model
        return self._model

    def wait(self) -> None:
        """Waits for the save that is under way, and raises if it has failed."""
        if self._pending:
            # If Ctrl-C ends the wait, the save is still under way.
            self._pending.exception()
            pending, self._pending = self._pending, None
            pending.result()

    @property
    def is_saving(self) -> bool:
        """Whether this rank's part of a save is under way."""
        return bool(self._pending and not self._pending.done())

    def close(self) -> None:
        """Waits like `wait`, and frees the copy of the state, the thread and the group."""
        try:
            self.wait()
        finally:
            if not self._pending:
                self._release()

    def _release(self) -> None:
        if self._thread:
            self._thread.shutdown()
        self._writer.close()
        if self._own_group:
            if dist.is_initialized() and groups.is_registered(self._group):
                dist.destroy_process_group(self._group)
            self._group, self._own_group = None, False
        self._thread = self._ranks = self._model = self._planned = None


def _opens(source: HFReader) -> bool:
    """Returns whether a resumed run still has its source. If not, its first save would fail."""
    try:
        _ = SaveOptions(checkpoint=source._open_as_source()).source
    except Error as cause:
        message = f"Saves will take their config and tokenizer from the resumed step. {cause}"
        warnings.warn(message, stacklevel=1)
        return False
    return True


def absolute(path: _Path) -> str:
    """Returns a URL, or a path that stays right if the program changes its directory."""
    check_path("The path", path, "a path or a URL")
    text = os.fspath(path)
    return text if is_url(text) else open_store(text, None).label

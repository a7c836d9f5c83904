"""This module gives torchtitan a checkpoint manager whose every step is a Hugging Face folder.

    from dcp_hf.integrations.torchtitan import HFCheckpointManager

    config.checkpointer = HFCheckpointManager.Config(initial_load_path="Qwen/Qwen3-8B")

torchtitan's objects are stored as their plain state, and not by their classes, so that a run can go
on from a step of another trainer.
"""

import io
import json
import logging
import pickle
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.checkpointer.base import (
    DATALOADER,
    EMA,
    LR_SCHEDULER,
    MODEL,
    OPTIMIZER,
    TRAIN_STATE,
)
from torchtitan.tools import filesystem

from dcp_hf import model_config
from dcp_hf.config_overrides.overrides import Overrides
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.torchtitan.comparison import differences
from dcp_hf.layouts.torchtitan.description import describe
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.credentials import scrub
from dcp_hf.storage.folder import CONFIG
from dcp_hf.storage.side_files.search import is_tokenizer
from dcp_hf.training.checkpointer import Checkpointer
from dcp_hf.training.load import ResumeReport
from dcp_hf.training.step_io import StepIO
from dcp_hf.training.values import Encoded

_logger = logging.getLogger("dcp_hf")
# A dict with this one key stands for the pickle of its value.
_PICKLED = "dcp_hf.pickled"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# The step's number gives these, if another trainer has saved the step.
_DERIVED = (TRAIN_STATE, LR_SCHEDULER)
# The fields of the manager's config that stand for those arguments which errors name.
_FIELD_FOR = {
    "allow_reset": "exclude_from_loading",
    "load(state, step=": "load_step",
    "the source": "initial_load_path",
    "allow_missing": 'options={"allow_missing": [...]}',
    "allow_unused": 'options={"allow_unused": [...]}',
    "overwrite=True": 'options={"overwrite": True}',
}


class HFCheckpointManager(CheckpointManager):  # type: ignore[misc]
    """Saves and resumes a torchtitan run with a `Checkpointer`, in place of `CheckpointManager`."""

    @dataclass(kw_only=True, slots=True)
    class Config(CheckpointManager.Config):  # type: ignore[misc]
        """This has the fields of `CheckpointManager.Config`, of which these differ.

        Attributes:
            export_dtype: The dtype of every step's weights. By default it is the model's.
            last_save_model_only: Whether the last step leaves out the optimizer and the loader.
            options: Further arguments for `Checkpointer`, such as `storage_options` and `config`.
        """

        export_dtype: str | None = None
        last_save_model_only: bool = False
        # These may hold credentials, and torchtitan prints and logs its config.
        options: dict[str, Any] = field(default_factory=dict, repr=False)

        def __post_init__(self) -> None:
            # torchtitan's checks of these fields concern its own formats.
            names = (each.name for each in fields(CheckpointManager.Config))
            own = {n: getattr(self, n) for n in names if not n.startswith(("initial_", "last_"))}
            CheckpointManager.Config(**own, initial_load_model_only=False)
            if self.purge_exempt is not None:
                raise Error(
                    "purge_exempt is not supported. To keep every Nth step for good, set "
                    'options={"keep_every": N}.'
                )
            if taken := self.options.keys() & {"source", "keep", "dtype", "layout"}:
                raise Error(
                    f"options cannot have {', '.join(sorted(taken))}: the manager sets those from "
                    "initial_load_path, keep_latest_k and export_dtype."
                )

        def to_dict(self) -> dict[str, Any]:
            options = {k: v for k, v in self.options.items() if k != "storage_options"}
            return dict(CheckpointManager.Config.to_dict(replace(self, options=options)))

    def __init__(
        self,
        config: Config,
        *,
        model_parts: list[torch.nn.Module],
        optimizers: Any,
        lr_schedulers: Any,
        ema: Any,
        extra_states: dict[str, Any],
        sd_adapter: Any,
        base_folder: str = "",
    ) -> None:
        # The parent's constructor is left out, since it starts a thread that deletes steps.
        self._validate_extra_state_keys(extra_states)
        self._config, self._parts, self._optimizers = config, model_parts, optimizers
        self._others = {**extra_states, LR_SCHEDULER: lr_schedulers}
        self._others |= {} if ema is None else {EMA: ema}
        self.folder = filesystem.join(base_folder, config.folder)
        self.interval, self.load_only = config.interval, config.load_only
        self.enable_first_step_checkpoint = config.enable_first_step_checkpoint
        if unknown := set(config.exclude_from_loading) - {OPTIMIZER, *self._others}:
            raise Error(listing("exclude_from_loading names state that the run lacks:", unknown))
        self._model = describe(model_parts[0].config)
        self._assets: str | None = getattr(sd_adapter, "hf_assets_path", None)
        self._options = {"layout": "torchtitan", "dtype": config.export_dtype, **config.options}
        self._checkpoints: Checkpointer | None = None
        self._resources = ExitStack()

    # Loading.

    def load(self, step: int = -1) -> bool:
        """Resumes from a step, by default the latest, or else loads the initial weights.

        Returns whether anything was loaded.
        """
        self.close()
        with torch.no_grad(), _naming_fields():
            checkpoints = self._open(None)
            if (number := checkpoints.latest() if step == -1 else step) is None:
                return self._start()
            # Step 0 is torchtitan's seed checkpoint, which only initializes the model.
            state = self._state_to_fill() if number else {MODEL: self._parts}
            with self._keeping_learning_rates():
                checkpoints.load(state, None if step == -1 else step, allow_reset=_DERIVED)
            self._check(checkpoints.folder(number))
            self._hand_over(state, checkpoints.report)
        _logger.info("Loaded %s.", scrub(checkpoints.folder(number)))
        return True

    def _start(self) -> bool:
        """Begins a run whose folder has no step."""
        config = self._config
        source = config.initial_load_path or (self._assets if config.initial_load_in_hf else None)
        if not source:
            if config.initial_load_in_hf:
                raise Error("initial_load_in_hf needs an initial_load_path or an hf_assets_path.")
            self._open(self._describe_new_model())
            return False
        self._check(source)
        checkpoints, state, report = self._open(source), {MODEL: self._parts}, None
        if config.initial_load_model_only:
            checkpoints.load(state)
        else:
            options = {k: v for k, v in self._options.items() if k != "keep_every"}
            state, steps = self._state_to_fill(), StepIO(**options)
            with closing(steps), self._keeping_learning_rates():
                report = steps.load(source, state, allow_reset=_DERIVED)
        self._hand_over(state, report)
        _logger.info("Loaded %s.", scrub(source))
        return True

    def _open(self, source: str | None) -> Checkpointer:
        if self._checkpoints:
            self._checkpoints.close()
        keep = self._config.keep_latest_k or None
        self._checkpoints = Checkpointer(self.folder, source=source, keep=keep, **self._options)
        return self._checkpoints

    def _check(self, path: str) -> None:
        """Raises unless the model computes what the folder's config.json says."""
        # The run's credentials are for its own bucket, and the path may lie elsewhere.
        steps = StepIO(source=path, storage_options=self._options.get("storage_options"))
        steps.share_storage_options(self.folder)
        options = steps.source.storage_options if steps.source else None
        config = Checkpoint(path, None, options).config
        if (given := self._options.get("config")) is not None:
            config = Overrides.of(given).apply(config)
        # The load has a better message for a folder without a config.
        if config and (found := differences(self._model, config)):
            heading = (
                f"The model would not compute what the config.json of {scrub(path)} describes. "
                "Choose the flavor that fits it. If the model is meant to differ, give the new "
                'fields of config.json as options={"config": {...}}:'
            )
            raise Error(listing(heading, found))

    def _describe_new_model(self) -> str:
        """Returns a folder with the model's config.json and the run's tokenizer, and no weights.

        The assets themselves are no source, since they may be those of quite another model.
        """
        config = self._model.config()
        if found := differences(self._model, config):
            heading = (
                f"The config.json of a {config['model_type']} model cannot describe this one. Use "
                "torchtitan's own CheckpointManager for it:"
            )
            raise Error(listing(heading, found))
        folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory()))
        if self._assets and Path(self._assets).is_dir():
            given = model_config.text_of(Checkpoint(self._assets).config)
            if given.get("vocab_size") == self._model.text["vocab_size"]:
                tokens = {name: given[name] for name in _TOKEN_IDS if name in given}
                config = model_config.with_text(config, tokens)
            for file in Path(self._assets).iterdir():
                if file.is_file() and is_tokenizer(file.name):
                    shutil.copyfile(file, folder / file.name)
        (folder / CONFIG).write_text(json.dumps(config, indent=2))
        self._check(str(folder))
        return str(folder)

    def _state_to_fill(self) -> dict[str, Any]:
        """Returns the state for a load. None stands for a value that needs no memory ahead."""
        state = {MODEL: self._parts, OPTIMIZER: self._optimizers}
        for key, value in self._others.items():
            state[key] = (
                None if key in (DATALOADER, *_DERIVED) else _stored(value.state_dict(), key)
            )
        return {k: v for k, v in state.items() if k not in self._config.exclude_from_loading}

    @contextmanager
    def _keeping_learning_rates(self) -> Iterator[None]:
        """Keeps each group's `lr`, which is the scheduler's to set and may be a CUDA graph's."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        rates = [group["lr"] for group in groups]
        yield
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate

    def _hand_over(self, state: dict[str, Any], report: ResumeReport | None) -> None:
        """Gives the loaded values to torchtitan's objects."""
        step = report.step if report else 0
        derived = {
            TRAIN_STATE: {"step": step, "ntokens_seen": 0},
            LR_SCHEDULER: {"last_epoch": step},
        }
        for key, value in self._others.items():
            if key not in state:
                # An empty state makes the average start again from the loaded weights.
                if key == EMA:
                    value.load_state_dict({})
                continue
            try:
                value.load_state_dict(
                    _live(derived[key] if state[key] is None else state[key], key)
                )
            except (ValueError, LookupError, TypeError) as cause:
                raise Error(
                    f"The {key} of step {step} does not fit this run ({cause!r}). To start it "
                    f'afresh, set exclude_from_loading=["{key}"].'
                ) from cause
        # The scheduler's load sets no rate, and the optimizer's may have had other groups.
        for scheduler in self._others[LR_SCHEDULER] if LR_SCHEDULER in state else ():
            for group, rate in zip(
                scheduler.optimizer.param_groups, scheduler.get_last_lr(), strict=True
            ):
                is_tensor = isinstance(group["lr"], torch.Tensor)
                group["lr"] = group["lr"].fill_(rate) if is_tensor else rate

    # Saving.

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not self._should_save(curr_step, last_step):
            return False
        state: dict[str, Any] = {MODEL: self._parts}
        with _naming_fields():
            checkpoints = self._checkpoints or self._open(self._describe_new_model())
            if not (last_step and self._config.last_save_model_only):
                state[OPTIMIZER] = self._optimizers
                state |= {k: _stored(each.state_dict(), k) for k, each in self._others.items()}
            if DATALOADER in state:
                state[DATALOADER] = _of_all_ranks(state[DATALOADER])
            checkpoints.save(curr_step, state)
            if last_step or self._config.async_mode.lower() == "disabled":
                checkpoints.wait()
        return True

    def maybe_wait_for_staging(self) -> None:
        """Returns at once, since a save has copied the state before it returns."""

    def maybe_wait_for_saving(self) -> None:
        """Waits until the last save is complete, and raises if it has failed."""
        if self._checkpoints:
            self._checkpoints.wait()

    def close(self) -> None:
        """Waits for the last save, and frees its copy of the state."""
        with self._resources:
            if self._checkpoints:
                self._checkpoints.close()
        self._checkpoints = None


@contextmanager
def _naming_fields() -> Iterator[None]:
    """Adds to an error the config's fields for the arguments that it names."""
    try:
        yield
    except Error as error:
        if named := [name for text, name in _FIELD_FOR.items() if text in str(error)]:
            error.add_note(f"In torchtitan's checkpointer config, set {' or '.join(named)}.")
        raise


def _of_all_ranks(state: Any) -> Any:
    """Returns the union of the ranks' loader states, or this rank's own if they conflict.

    torchtitan's loaders keep each data-parallel rank's position under a key of its own. With all of
    those on every rank, a run resumes at another TP, PP or EP size without repeating data.
    """
    if not dist.is_initialized():
        return state
    states: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(states, state)
    if not all(isinstance(each, Mapping) for each in states):
        return state
    union = {key: value for each in states for key, value in each.items()}
    pairs = ((v, union[key]) for each in states for key, v in each.items() if v is not union[key])
    agree = all(Encoded.of("", a).digest() == Encoded.of("", b).digest() for a, b in pairs)
    return union if agree else state


class _PlainUnpickler(pickle.Unpickler):
    """A `_PlainUnpickler` reads containers, numbers and strings, and imports nothing."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it holds a {module}.{name}")


def _stored(value: Any, key: str) -> Any:
    """Returns a live object's state, with each pickle in it replaced by what that holds.

    The loader of a streaming dataset pickles its position, and unpickles what it is given back.
    """
    if isinstance(value, bytes):
        try:
            return {_PICKLED: _stored(_PlainUnpickler(io.BytesIO(value)).load(), key)}
        except (pickle.UnpicklingError, EOFError, ValueError, LookupError) as cause:
            raise Error(
                f"The state of {key} has bytes that are no pickle of plain data ({cause}), and so "
                "could run code when they are loaded. Have its state_dict return plain data."
            ) from None
    if isinstance(value, Mapping):
        return {name: _stored(each, key) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_stored(each, key) for each in value)
    return _plain(value, key)


def _live(value: Any, key: str) -> Any:
    """Undoes `_stored`. The only bytes in the result are pickles that this function has made."""
    if isinstance(value, Mapping):
        if value.keys() == {_PICKLED}:
            return pickle.dumps(_live(value[_PICKLED], key))
        return {name: _live(each, key) for name, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_live(each, key) for each in value)
    return _plain(value, key)


def _plain(value: Any, key: str) -> Any:
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    if value is None or is_numeric or isinstance(value, bool | int | float | str | torch.Tensor):
        return value
    raise Error(
        f"The state of {key} holds a {type(value).__name__}, which could hide a pickle. It may "
        "have only numbers, strings, tensors and numeric arrays, in dicts, lists and tuples."
    )

"""This module decides what a Megatron job starts from. It needs no process group."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from dcp_hf.errors import Error
from dcp_hf.storage.credentials import scrub
from dcp_hf.storage.folder import INDEX
from dcp_hf.storage.locations import expand_user, is_url, open_store
from dcp_hf.storage.stores import hub_urls
from dcp_hf.training.options import StepOptions
from dcp_hf.training.run_folder import RunFolder
from dcp_hf.training.step_folder import Condition, StepFolder
from dcp_hf.training.step_io import absolute

_BUDGET = StepOptions().budget
_TRACKER = "latest_checkpointed_iteration.txt"
# A folder that has such an entry is never taken for that of a new run.
_CHECKPOINT_ENTRY = re.compile(
    r"config\.json|.*\.(safetensors|bin|pth?|distcp|gguf)|iter_[0-9]+|release|mp_rank_.*"
)


class Kind(Enum):
    """A `Kind` says how a job's start is loaded."""

    SCRATCH = auto()
    # Only the weights of a Hugging Face checkpoint, at iteration 0.
    WEIGHTS = auto()
    STEP = auto()
    # A checkpoint in Megatron's own format, which the trainer loads itself.
    NATIVE = auto()


class Start(NamedTuple):
    """A `Start` is a checkpoint that a job can start from."""

    kind: Kind
    path: str = ""
    # The step's number, if it was picked from a run folder.
    number: int | None = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`Settings` are the trainer's settings for checkpoints, under Megatron's names.

    Attributes:
        hf_source: Gives the steps a config and a tokenizer, if the start has none.
        hf_config: Fields that override the config of the weights that the run starts from.
        is_native: The trainer's test for a checkpoint in its own format.
        spelled: Returns a setting and its value as the trainer's user writes them.
    """

    load: str | None
    save: str | None
    pretrained_checkpoint: str | None
    ckpt_step: int | None
    finetune: bool
    load_optim: bool
    load_rng: bool
    save_optim: bool
    async_save: bool
    exit_on_missing_checkpoint: bool
    save_retain_interval: int | None
    most_recent_k: int | None = None
    hf_source: str | None = None
    hf_config: Mapping[str, Any] | None = None
    is_native: Callable[[str], bool]
    spelled: Callable[[str, object], str]

    @property
    def loads_own_run(self) -> bool:
        """Whether `load` names the folder that is saved to, or nothing."""
        return not self.load or bool(self.save and _same(self.load, self.save))


class Choice(NamedTuple):
    """A `Choice` is the start of one job of a run.

    Attributes:
        origin: What the same settings start from while `save` has no step.
        own: Whether `start` is a step of `save`.
        pinned: Whether that step was asked for by its number.
    """

    start: Start
    origin: Start
    own: bool = False
    pinned: bool = False


def choose_start(settings: Settings) -> Choice:
    """Returns the latest step of `save` if it has one, and else what the other settings name."""
    try:
        return _choose(settings)
    except OSError as cause:
        raise Error(f"A checkpoint's folder cannot be read ({cause}): check its path.") from None


def _choose(settings: Settings) -> Choice:
    save, wanted, spelled = settings.save, settings.ckpt_step, settings.spelled
    has_steps = bool(save) and _run(save or "").latest() is not None
    origin = Start(Kind.WEIGHTS)
    # A run that has steps no longer needs its origin.
    with suppress(*(Error, OSError) if has_steps else ()):
        origin = _origin(settings)
    load_has_steps = origin.number is not None and not settings.loads_own_run
    if not has_steps or not save:
        if wanted is not None and not (load_has_steps or origin.kind is Kind.NATIVE):
            raise Error(f"{spelled('ckpt_step', wanted)} is set, but there are no steps to load.")
        if origin.kind is Kind.SCRATCH and settings.exit_on_missing_checkpoint:
            flag = spelled("exit_on_missing_checkpoint", True)
            raise Error(f"There is no checkpoint to load, and {flag} is set.")
        return Choice(origin, origin)

    if load_has_steps or (origin.kind is Kind.NATIVE and not settings.loads_own_run):
        wanted = None
    start = _step_of(save, wanted, settings)
    if wanted is None:
        _check_unambiguous(settings, origin, start)
    return Choice(start, origin, own=True, pinned=wanted is not None)


def _check_unambiguous(settings: Settings, origin: Start, latest: Start) -> None:
    """Raises if the settings ask for something else in `save` than its latest step."""
    save, spelled = settings.save or "", settings.spelled
    if settings.finetune and settings.load and origin.kind is Kind.SCRATCH:
        raise Error(
            f"{spelled('finetune', True)} starts again at iteration 0, but {scrub(save)} already "
            "has steps: leave it out to resume, or save to a new folder."
        )
    beside = origin.path.rstrip("/").rpartition("/")[0]
    if origin.kind is Kind.STEP and _same(beside, save) and not _same(origin.path, latest.path):
        raise Error(
            f"{scrub(origin.path)} is not the latest step of {scrub(save)}. Load that folder to "
            f"resume, add {spelled('ckpt_step', 'N')} to go back, or save to a new folder."
        )
    tracker = expand_user(save) / _TRACKER
    native = tracker.read_text(errors="replace").strip() if os.path.isfile(tracker) else ""  # noqa: PTH113
    if re.fullmatch("[0-9]{1,18}", native) and int(native) > (latest.number or 0):
        raise Error(
            f"{save} has a checkpoint in Megatron's own format at iteration {native}, after "
            f"step-{latest.number}. Save to a new folder, and move away the one that is unwanted."
        )


def _origin(settings: Settings) -> Start:
    load, pretrained = settings.load, settings.pretrained_checkpoint
    if load and not settings.loads_own_run:
        found = _inspect(load, settings.ckpt_step, settings)
    elif load and any(map(_CHECKPOINT_ENTRY.fullmatch, _entries(load))):
        found = Start(Kind.NATIVE if settings.is_native(load) else Kind.WEIGHTS, load)
    elif pretrained:
        return _without_state(_inspect(pretrained, None, settings))
    else:
        return Start(Kind.SCRATCH)
    return _without_state(found) if settings.finetune else found


def _without_state(start: Start) -> Start:
    return start._replace(kind=Kind.WEIGHTS) if start.kind is Kind.STEP else start


def _inspect(path: str, step: int | None, settings: Settings) -> Start:
    """Tells what a path holds. Whatever is not recognized is left for `HFReader` to refuse."""
    is_native = settings.is_native(path)
    entries = [] if is_native and is_url(path) else _entries(path)
    if entries and _run(path).latest() is not None:
        return _step_of(path, step, settings)
    if is_native and INDEX not in entries:
        return Start(Kind.NATIVE, path)
    status = StepFolder(absolute(path), None, _BUDGET).status() if entries else None
    # The load of a step says what is wrong with one that is damaged.
    is_step = status and status.condition not in (Condition.EMPTY, Condition.FOREIGN)
    return Start(Kind.STEP if is_step else Kind.WEIGHTS, path)


def _step_of(path: str, wanted: int | None, settings: Settings) -> Start:
    run = _run(path)
    number = run.latest() or 0 if wanted is None else wanted
    status = (folder := run.step(number)).status()
    if status.condition is not Condition.COMPLETE:
        problem = status.detail or "It is not there, or its save has not finished."
        steps = ", ".join(map(str, run.complete()[-12:])) or "none"
        raise Error(
            f"{scrub(folder.path)} cannot be loaded. {problem}\nRestore it or remove it, or pick "
            f"a complete step with {settings.spelled('ckpt_step', 'N')}. These are: {steps}."
        )
    return Start(Kind.STEP, folder.path, number)


def _entries(path: str) -> list[str]:
    """Lists a folder. A Hub id, a file and a web server's URL have no entries."""
    if hub_urls.parse(path) or not (is_url(path) or expand_user(path).is_dir()):
        return []
    store = open_store(path, None)
    return list(store.list()) if store.can_list else []


def _run(path: str) -> RunFolder:
    return RunFolder(absolute(path), None, _BUDGET)


def _same(one: str, other: str) -> bool:
    def canonical(path: str) -> str:
        return path.rstrip("/") if is_url(path) else os.path.realpath(expand_user(path))

    return canonical(one) == canonical(other)

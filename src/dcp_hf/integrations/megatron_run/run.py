"""This module loads a Megatron trainer's state, and saves it as the steps of a `Checkpointer`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import rerun_state_machine as rerun
from megatron.core.num_microbatches_calculator import update_num_microbatches

from dcp_hf.dcp.reader import HFReader
from dcp_hf.errors import Error
from dcp_hf.integrations.megatron_run.start import Choice, Kind, Settings
from dcp_hf.storage.credentials import scrub
from dcp_hf.training.checkpointer import Checkpointer
from dcp_hf.training.model import Model
from dcp_hf.training.random_state import get_random_state, set_random_state
from dcp_hf.training.step_io import StepIO

_COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")


class Trainer(NamedTuple):
    """A `Trainer` is the objects of a job whose state is saved.

    Attributes:
        progress: The object that has `consumed_train_samples` and the other counters.
    """

    model: Sequence[torch.nn.Module]
    optimizer: Any
    scheduler: Any
    progress: Any


class MegatronRun:
    """A `MegatronRun` serves the loads and saves of one job. All ranks make the same calls."""

    def __init__(self, settings: Settings, choice: Choice) -> None:
        self.settings, self.choice = settings, choice
        self._checkpoints: Checkpointer | None = None
        # This is called once the save that is under way is complete.
        self._on_saved: Callable[[], None] | None = None

    def load(
        self,
        trainer: Trainer,
        *,
        load_native: Callable[[], tuple[int, int]],
        batch_size: int,
        new_fields: dict[str, Any] | None = None,
    ) -> tuple[int, int]:
        """Loads the job's start, and returns its iteration and its count of FLOPs.

        Args:
            load_native: Runs the trainer's own load.
            batch_size: The global batch size, to count the samples of another trainer's step.
            new_fields: Fields for a config.json that is made from the model's settings.
        """
        settings, start, own = self.settings, self.choice.start, self.choice.own
        if own:
            # A step has all that later ones need, unless it holds only an adapter.
            base = HFReader(self.choice.origin.path) if Model(trainer.model).adapter else None
            run, step = self._open(base), start.number if self.choice.pinned else None
            return self._resume(
                trainer, batch_size, lambda state, reset: run.load(state, step, allow_reset=reset)
            )
        source, result = None if start.kind is Kind.STEP else self.reader(), (0, 0)
        fields = {**(new_fields or {}), **(settings.hf_config or {})}
        config = fields if fields and not source and start.kind is not Kind.STEP else None
        with closing(StepIO(source=source, config=config)) as io:
            if start.kind is Kind.WEIGHTS:
                io.load_source({"model": trainer.model})
                _say(f"Loaded the weights of {scrub(start.path)}.")
            elif start.kind is Kind.STEP:
                result = self._resume(
                    trainer,
                    batch_size,
                    lambda state, reset: io.load(start.path, state, allow_reset=reset).step,
                )
            elif settings.save:
                io.check({"model": trainer.model})
        if settings.save:
            self._open(io.source, config=config)
        return load_native() if start.kind is Kind.NATIVE else result

    def reader(self) -> HFReader | None:
        """Returns the checkpoint whose config.json describes the model, if there is one."""
        start, settings = self.choice.start, self.settings
        path = start.path if start.kind in (Kind.WEIGHTS, Kind.STEP) else settings.hf_source
        return HFReader(path, config=settings.hf_config) if path else None

    def _open(self, source: HFReader | None, **options: Any) -> Checkpointer:
        settings = self.settings
        every, last = settings.save_retain_interval, settings.most_recent_k
        keep = max(last, 1) if last is not None and last >= 0 else 1 if every else None
        self._checkpoints = Checkpointer(
            settings.save or "", source=source, keep=keep, keep_every=every, **options
        )
        return self._checkpoints

    def _resume(
        self, trainer: Trainer, batch_size: int, load: Callable[[dict[str, Any], list[str]], int]
    ) -> tuple[int, int]:
        settings, origin = self.settings, self.choice.origin
        model, optimizer, scheduler, progress = trainer
        # The options of `load` describe the run's origin, and not its own later steps.
        obeys = not self.choice.own or bool(settings.load and origin.kind is Kind.SCRATCH)
        with_optimizer = optimizer is not None and (settings.load_optim or not obeys)
        state = {"model": model, "megatron": None, "rerun": None}
        state |= {"optimizer": optimizer} if with_optimizer else {}
        may_lack_optimizer = not settings.load_optim or (
            self.choice.own and not settings.save_optim
        )
        random, bounds = get_random_state(), _bounds(optimizer) if with_optimizer else []
        try:
            step = load(state, ["megatron", "rerun", *["optimizer"] * may_lack_optimizer])
        except Error as error:
            raise Error(
                f"{error}\nIn this trainer, {settings.spelled('ckpt_step', 'N')} picks a step, "
                f"and {settings.spelled('load_optim', False)} starts the optimizer afresh."
            ) from None
        if obeys and not settings.load_rng:
            set_random_state(random)

        saved: Any = state["megatron"] or {"consumed_train_samples": step * batch_size}
        for name in _COUNTERS:
            setattr(progress, name, saved.get(name, 0))
        update_num_microbatches(consumed_samples=progress.consumed_train_samples, verbose=True)
        if with_optimizer and scheduler is not None:
            _restore_schedule(trainer, saved.get("scheduler"), bounds)
        if state["rerun"]:
            _restore_rerun(state["rerun"])
        _say(f"Resumed at iteration {step} from {scrub(self.choice.start.path)}.")
        return step, saved.get("floating_point_operations", 0)

    def save(
        self,
        iteration: int,
        trainer: Trainer,
        flops: float,
        data_iterator: Any,
        on_saved: Callable[[], None] | None,
    ) -> None:
        """Saves a step, and unless the saves are asynchronous waits for it."""
        if (checkpoints := self._checkpoints) is None:
            raise Error("The trainer saves without having loaded: this version is not supported.")
        if hasattr(getattr(data_iterator, "iterable", None), "save_state"):
            raise Error(
                "The data loader has a state of its own, as Energon's has, which a step does not "
                "hold: use the trainer's own checkpoints."
            )
        self.finalize(blocking=True)
        model, optimizer, scheduler, progress = trainer
        own = {name: getattr(progress, name) for name in _COUNTERS}
        own |= {
            "floating_point_operations": flops,
            "scheduler": scheduler and scheduler.state_dict(),
        }
        state = {"model": model, "megatron": own, "rerun": _rerun_state(data_iterator)}
        if optimizer is not None and self.settings.save_optim:
            state["optimizer"] = optimizer
        checkpoints.save(iteration, state)

        def announce() -> None:
            _say(f"Saved iteration {iteration} in {scrub(checkpoints.folder(iteration))}.")
            if on_saved:
                on_saved()

        self._on_saved = announce
        if not self.settings.async_save:
            self.finalize(blocking=True)

    def finalize(self, *, blocking: bool) -> None:
        """Ends the save that is under way. Unless `blocking`, all ranks must have done theirs."""
        if not (self._checkpoints and (on_saved := self._on_saved)):
            return
        if not blocking:
            busy = torch.tensor(
                [int(self._checkpoints.is_saving)], device=torch.cuda.current_device()
            )
            dist.all_reduce(busy)
            if busy.item():
                return
        self._on_saved = None
        self._checkpoints.wait()
        on_saved()

    def close(self) -> None:
        """Waits for this rank's part of the last save, and frees the copy of the state."""
        if self._checkpoints:
            self._checkpoints.close()


def _say(message: str) -> None:
    if dist.get_rank() == 0:
        print(f"dcp-hf: {message}", flush=True)


def _bounds(optimizer: Any) -> list[dict[str, float]]:
    """Returns the range of each group's learning rate."""
    return [{k: g[k] for k in ("max_lr", "min_lr") if k in g} for g in optimizer.param_groups]


def _restore_schedule(trainer: Trainer, saved: Any, bounds: list[dict[str, float]]) -> None:
    """Moves the scheduler to where it was, or in another trainer's run to the samples consumed."""
    scheduler = trainer.scheduler
    if saved:
        scheduler.load_state_dict(saved)
    if scheduler.override_opt_param_scheduler or not saved:
        # The step's groups have the range that the run had before, and it outranks the scheduler's.
        for group, own in zip(trainer.optimizer.param_groups, bounds, strict=True):
            group.update(own)
        scheduler.num_steps = trainer.progress.consumed_train_samples
        scheduler.step(increment=0)


def _rerun_state(data_iterator: Any) -> dict[str, Any] | None:
    """Returns the state of an iteration that Megatron wants to run again, if there is one."""
    machine = rerun.get_rerun_state_machine()
    state = machine.state_dict(data_iterator, "torch_dist")
    if not machine.validate_state_dict(state):
        return None
    return {**state, "state": state["state"].name, "sharded": state["sharded"].data}


def _restore_rerun(saved: Any) -> None:
    saved |= {"mode": rerun.RerunMode(saved["mode"]), "state": rerun.RerunState[saved["state"]]}
    if call := saved["sharded"]["failed_validation_call"]:
        saved["sharded"]["failed_validation_call"] = rerun.Call(rerun.Caller(*call[0]), call[1])
    rerun.get_rerun_state_machine().load_state_dict(saved)

"""This module defines a `Trainer` for transformers whose checkpoints are steps.

Trainer writes several files of its own into `checkpoint-N`. The folder is marked as unfinished
before those, and the weights are committed after them, so that the one commit covers them too.
"""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from dcp_hf.dcp.reader import HFReader
from dcp_hf.errors import Error, listing
from dcp_hf.integrations.accelerate import allocate, check_accelerator, ready_for_prepare
from dcp_hf.lora.wrappers import is_peft
from dcp_hf.training import modules
from dcp_hf.training.load import Refusal
from dcp_hf.training.random_state import get_random_state, set_random_state
from dcp_hf.training.run_folder import TRAINER_PREFIX, RunFolder
from dcp_hf.training.step_folder import Condition, StepFolder
from dcp_hf.training.step_io import StepIO, absolute

__all__ = ["Trainer", "TrainerMixin"]


class _Checkpoints:
    """A `_Checkpoints` decides which checkpoints a run resumes from, replaces or removes.

    Its methods run on the first rank.
    """

    def __init__(self, io: StepIO, path: str) -> None:
        self._io, self._path = io, absolute(path)

    def _run(self, *protected: str | None) -> RunFolder:
        sources = [*self._io.live_sources(), *filter(None, protected)]
        return RunFolder(self._path, None, self._io.options.budget, sources, TRAINER_PREFIX)

    def latest(self, before: int | None = None) -> str | None:
        """Returns the checkpoint to resume from, which may be damaged or transformers' own."""
        run = self._run()
        if before is not None:
            run.numbers = [each for each in run.numbers if each < before]
        number = run.latest()
        return None if number is None else run.step(number).path

    def check_start(self, resumed: str | None, step: int) -> None:
        """Raises if a run that starts at `step` would save over the checkpoints of another."""
        run = self._run()
        found = dict(run.occupied(run.numbers))
        if ahead := [n for n, s in found.items() if n > step and s.condition is Condition.FOREIGN]:
            heading = (
                f"The run starts at step {step}, and {self._path} has later checkpoints that "
                "dcp-hf did not write. It would replace them, or a resume would take them for the "
                "latest. Move them away, or name a new output_dir:"
            )
            raise Error(listing(heading, [f"{TRAINER_PREFIX}{number}" for number in ahead]))
        held = [] if self._io.options.overwrite else list(map(run.step, found))
        if held and not (resumed and any(each.is_at(resumed) for each in held)):
            heading = (
                f"{self._path} already holds these checkpoints. Pass resume_from_checkpoint=True, "
                'or name a new output_dir. checkpoint_options={"overwrite": True} replaces them:'
            )
            raise Error(listing(heading, [Path(each.path).name for each in held]))

    def begin(self, number: int, *, again: bool) -> bool:
        """Marks a checkpoint as unfinished, and returns whether it already has Trainer's files.

        A step that is saved `again` stays complete meanwhile. Any other is removed first.
        """
        folder = self._run().step(number)
        with folder.store.translating_errors():
            if again and folder.status().condition is Condition.COMPLETE:
                return True
            if any(map(folder.is_at, self._io.live_sources())):
                raise Error(f"{folder.path} is the run's source: name another output_dir.")
            # A link may lead to the checkpoint of another run.
            if (link := Path(folder.path)).is_symlink():
                link.unlink()
            if (status := folder.status()).entries:
                folder.remove(status)
            folder.begin(folder.status())
        return False

    def rotate(self, newest: int, limit: int | None, best: str | None) -> None:
        """Keeps the last `limit` checkpoints, of which the best is one, as Trainer does."""
        run = self._run(best)
        run.supersede_after(newest)
        if not limit or limit < 0:
            return
        last = [run.step(number) for number in run.complete()[-limit:]]
        best_is_older = bool(best) and not any(each.is_at(best or "") for each in last)
        with _warning_of_leftovers():
            run.prune(newest, max(1, limit - best_is_older))

    def keep_only(self, best: str) -> None:
        """Removes the other checkpoints, as Trainer does after a run with `save_total_limit=1`."""
        run, protected = self._run(), [*self._io.live_sources(), best]
        # If the best is in another folder, from which the run has resumed, the last one stays.
        if not any(run.step(number).is_at(best) for number in run.numbers):
            return
        with _warning_of_leftovers():
            for folder in map(run.step, run.complete()):
                if not any(map(folder.is_at, protected)):
                    folder.discard()


@contextmanager
def _warning_of_leftovers() -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        warnings.warn(f"Older checkpoints cannot be removed ({cause}).", stacklevel=1)


@contextmanager
def _with_attributes(target: object, **values: object) -> Iterator[None]:
    """Sets attributes for the length of a block."""
    before = {name: vars(target)[name] for name in values.keys() & vars(target).keys()}
    vars(target).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(target)[name]
        vars(target).update(before)


class TrainerMixin(transformers.Trainer):  # type: ignore[misc]
    """Gives a subclass of transformers' `Trainer` sharded loading and reshardable checkpoints.

        class SFTTrainer(TrainerMixin, trl.SFTTrainer): ...

    It must come first among the bases. Arguments other than these go to the other base.

    Args:
        source: The checkpoint that the model's weights are loaded from, unless the run resumes. The
            model may then be on the meta device.
        model_name: The attribute that holds the transformers model, if `model` is a module of your
            own with several.
        async_save: Whether training goes on while a checkpoint is written. `on_save` callbacks then
            run before it is complete.
        checkpoint_options: Those of `Checkpointer`'s options that concern reading and writing.
    """

    model: Any

    def __init__(
        self,
        *args: Any,
        source: str | os.PathLike[str] | HFReader | None = None,
        model_name: str | None = None,
        async_save: bool = False,
        checkpoint_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._step_io = StepIO(source=source, **checkpoint_options or {})
        self._has_source, self._async_save = source is not None, async_save
        self._model_name = model_name
        # Whether the model has been given its weights, and whether it was built without memory.
        self._weights_loaded = self._was_meta = False
        self._last_step: int | None = None
        # These two concern the checkpoint from which the run has resumed.
        self._resumes_stock = False
        self._random_state: dict[str, Any] | None = None
        super().__init__(*args, **kwargs)
        modules.check_kind(self._inner())

    def _inner(self, root: torch.nn.Module | None = None) -> torch.nn.Module:
        """Returns the transformers model, which is `self.model` unless a module is around it."""
        root = self.model if root is None else root
        unwrapped = self.accelerator.unwrap_model(root, keep_torch_compile=False)
        return modules.find_model(unwrapped, self._model_name)

    def create_accelerator_and_postprocess(self) -> None:
        # These are checked first, since the accelerator would otherwise ask for what they need.
        if self.args.deepspeed:
            raise Error("DeepSpeed is not supported: use FSDP2, or transformers' own Trainer.")
        if (self.args.fsdp_plugin_args or {}).get("fsdp_version") == 1:
            raise Error('FSDP1 is not supported: set fsdp_config={"version": 2}.')
        if self.args.save_on_each_node:
            raise Error(
                "All ranks write one checkpoint: share output_dir, and unset save_on_each_node."
            )
        if self.args.fsdp and self.args.fsdp_config.get("xla"):
            raise Error("FSDP on XLA is not supported: use transformers' own Trainer.")
        # Trainer refuses this under FSDP, since its own best model would be in another format.
        with _with_attributes(self.args, save_only_model=False):
            super().create_accelerator_and_postprocess()
        check_accelerator(self.accelerator)

    # Loading the source.

    def call_model_init(self, trial: Any = None) -> Any:
        self._weights_loaded = self._was_meta = False
        return super().call_model_init(trial)

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        self._was_meta |= modules.is_meta(self._inner(model))
        # Under FSDP2, the model gets its memory once it is sharded.
        if not (self.is_fsdp_enabled and modules.is_meta(model)):
            modules.allocate(model, self._inner(model), device)
            super()._move_model_to_device(model, device)

    def _ready_model(self, *, resumes: bool) -> None:
        self._was_meta |= modules.is_meta(self._inner())
        if self._was_meta and not self._weights_loaded:
            modules.check_loadable(self._inner(), self._has_source, resumes=resumes)
        ready_for_prepare(self.accelerator, self.model, self._inner())

    def _load_source(self) -> None:
        """Loads the source, unless the model has been loaded or trained already."""
        if self._weights_loaded:
            return
        if self._has_source or self._was_meta or modules.is_meta(self.model):
            self._ready_model(resumes=False)
            if self.is_fsdp_enabled and not any(
                isinstance(m, FSDPModule) for m in self.model.modules()
            ):
                self.model = self.model_wrapped = self.accelerator.prepare(self.model)
            allocate(self.accelerator, self.model, self._inner())
            self._step_io.load_source({"model": self._inner()})
        self._weights_loaded = True

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._load_source()
        return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        self._load_source()
        return super().predict(*args, **kwargs)

    # Resuming.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains as `Trainer.train` does. `True` resumes from the latest complete checkpoint, and
        starts the run if it has none.
        """
        try:
            path = self._find_checkpoint(resume_from_checkpoint)
            return super().train(path, *args, **kwargs)
        finally:
            self._step_io.close()

    def _find_checkpoint(self, wanted: Any) -> str | None:
        io, self._last_step, self._random_state = self._step_io, None, None
        path = None if wanted is True or not wanted else os.fspath(wanted)
        if wanted is True:
            path = io.on_coordinator(_Checkpoints(io, self.args.output_dir).latest)
        elif path and io.status(path).is_vacant:
            # transformers' `get_last_checkpoint` names the folder that a killed save has left.
            folder = Path(path)
            number = folder.name.removeprefix(TRAINER_PREFIX)
            if not (number.isdecimal() and folder.is_dir()):
                raise Error(
                    f"{path} holds no checkpoint. resume_from_checkpoint=True finds the last."
                )
            run = _Checkpoints(io, str(folder.parent))
            path = io.on_coordinator(lambda: run.latest(before=int(number)))
            if self.is_world_process_zero():
                warnings.warn(f"{wanted} is unfinished, and is passed over.", stacklevel=3)
        if wanted and not path and self.is_world_process_zero():
            warnings.warn("There is no complete checkpoint, so the run starts.", stacklevel=3)
        status = io.status(path) if path else None
        self._resumes_stock = bool(status and status.condition is Condition.FOREIGN)
        if path and status and status.condition is Condition.DAMAGED:
            raise self._unloadable(path, Error(status.detail))
        if path and status and TRAINER_STATE_NAME not in status.entries:
            raise self._unloadable(path, Error(f"It has no {TRAINER_STATE_NAME}."))
        if path and status and self._resumes_stock and not self.args.save_only_model:
            # Without either of these, Trainer starts both afresh and says nothing.
            has_optimizer = any(name.startswith("optimizer") for name in status.entries)
            if not (has_optimizer and SCHEDULER_NAME in status.entries):
                raise Error(
                    f"{path} has neither training_state nor Trainer's own optimizer and scheduler. "
                    "Restore them, or remove it to resume from the one before. To start a run from "
                    "its weights alone, make it the source."
                )
        return path

    def _unloadable(self, path: str, error: Error) -> Error:
        message = f"{path} cannot be loaded. {error}"
        if isinstance(error, Refusal):
            return Error(f"{message}\nTo start a run from its weights alone, make it the source.")
        return Error(
            f"{message}\nIf it is damaged, restore it, or remove it to resume from the one before."
        )

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, resumed: str | None, trial: Any
    ) -> Any:
        io, saves = self._step_io, self.args.save_strategy != "no"
        position = super()._init_training_state(max_steps, steps_per_epoch, epochs, resumed, trial)
        # `auto_find_batch_size` starts again in a folder that the run has saved in.
        if saves and self._last_step is None:
            run = _Checkpoints(io, self._get_output_dir(trial))
            io.on_coordinator(lambda: run.check_start(resumed, self.state.global_step))
        return position

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        self._ready_model(resumes=bool(resume_from_checkpoint))
        prepared = super()._prepare_for_training(
            max_steps, train_dataloader, resume_from_checkpoint
        )
        self._load_source()
        return prepared

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # A step's weights are loaded together with the optimizer.
        if self._resumes_stock:
            self._load_source()
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or self._resumes_stock:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        state, io = self._step_state(), self._step_io
        samples = state["samples_per_step"]
        allocate(self.accelerator, self.model, self._inner())
        try:
            report = io.load(checkpoint, state, allow_reset=["scaler"])
        except Error as error:
            raise self._unloadable(checkpoint, error) from None
        if state["samples_per_step"] != samples and not self.args.ignore_data_skip:
            raise Error(
                f"{checkpoint} took {state['samples_per_step']} samples in a step, and this run "
                f"takes {samples}, so Trainer would repeat or skip data. Change "
                "per_device_train_batch_size or gradient_accumulation_steps to match, or set "
                "ignore_data_skip=True to start the epoch again."
            )
        self._weights_loaded, self._last_step = True, report.step
        self._random_state = get_random_state() if report.same_layout else None

    def _load_rng_state(self, checkpoint: str | None) -> None:
        # Trainer sets the generators only once it has skipped the epoch's first batches.
        if self._resumes_stock:
            super()._load_rng_state(checkpoint)
        elif self._random_state:
            set_random_state(self._random_state)

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if self._step_io.status(best).condition is Condition.FOREIGN:
            super()._load_best_model()
        else:
            self._step_io.load(best, {"model": self._step_state()["model"]})

    # Saving.

    def _step_state(self) -> dict[str, Any]:
        state = {
            "model": modules.with_tensors_beside(self._inner(), self.model),
            "samples_per_step": self.get_total_train_batch_size(self.args),
        }
        rest = {
            "optimizer": self.optimizer,
            "scheduler": self.lr_scheduler,
            "scaler": getattr(self.accelerator, "scaler", None),
        }
        if self.args.save_only_model:
            return state
        return state | {key: value for key, value in rest.items() if value is not None}

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        io, step, limit = self._step_io, self.state.global_step, self.args.save_total_limit
        directory = self._get_output_dir(trial=trial)
        run, path = _Checkpoints(io, directory), os.path.join(directory, f"{TRAINER_PREFIX}{step}")  # noqa: PTH118
        io.wait()
        has_files = io.on_coordinator(lambda: run.begin(step, again=step == self._last_step))
        if not has_files:
            io.ranks.run_step(lambda: self._save_side_files(path))
        # What is left of Trainer's own save is its state, and whatever subclasses add.
        skipped = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
        with (
            _with_attributes(self, **dict.fromkeys(skipped, lambda *args, **kwargs: None)),
            _with_attributes(self.args, save_total_limit=None, push_to_hub=False),
            _with_attributes(self.state, save_to_json=self._save_trainer_state),
        ):
            super()._save_checkpoint(model, trial)
        io.on_coordinator(lambda: _sync(path))
        io.ranks.run_step(lambda: modules.use_live_config(io, self._inner()))
        best = self.state.best_model_checkpoint
        io.save(
            path,
            self._step_state(),
            step=step,
            check=lambda status: None,
            after=lambda: run.rotate(step, limit, best),
        )
        self._last_step = step
        if self.args.push_to_hub or not self._async_save:
            io.wait()
        if self.args.push_to_hub:
            self._push_from_checkpoint(path)

    def _save_trainer_state(self, path: str) -> None:
        """Writes `trainer_state.json` with a rename, since its checkpoint may be a complete one."""
        temporary = Path(path).with_name(f".{TRAINER_STATE_NAME}")
        type(self.state).save_to_json(self.state, str(temporary))
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)

    def _save_side_files(self, path: str) -> None:
        if not self.args.should_save:
            return
        Path(path).mkdir(parents=True, exist_ok=True)
        processor = self.processing_class
        if processor is None:
            processor = getattr(self.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(path)
        model: Any = self._inner()
        if not is_peft(model) and getattr(model, "can_generate", bool)():
            model.generation_config.save_pretrained(path)
        torch.save(self.args, Path(path, TRAINING_ARGS_NAME))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model as a Hugging Face folder. If it is sharded, all ranks must call this."""
        io, path = self._step_io, os.fspath(output_dir or self.args.output_dir)
        self._load_source()
        modules.reshard(self.model)
        state = {"model": self.accelerator.unwrap_model(self.model, keep_torch_compile=False)}
        # As in Trainer's own save, a module around the model is saved as its state dict.
        plain = state["model"] is not self._inner()

        def prepare() -> None:
            status = StepFolder(absolute(path), None, io.options.budget).status()
            if status.condition not in (Condition.EMPTY, Condition.FOREIGN):
                raise Error(
                    f"{path} is a checkpoint, which could not be resumed with other weights. It "
                    "already opens with from_pretrained: give save_model another folder."
                )
            self._save_side_files(path)
            modules.use_live_config(io, self._inner())

        if any(isinstance(each, DTensor) for each in self.model.parameters()):
            io.wait()
            io.ranks.run_step(prepare)
            io.export(path, state, plain=plain)
        elif self.args.should_save:
            prepare()
            io.export(path, state, plain=plain, alone=True)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        io, limit = self._step_io, self.args.save_total_limit
        io.wait()
        if limit != 1:
            return super()._finalize_training(trial, *args, **kwargs)
        # Trainer's own removal spares no source, and leaves a damaged folder if it is cut short.
        with _with_attributes(self.args, save_total_limit=2):
            output = super()._finalize_training(trial, *args, **kwargs)
        if best := self.state.best_model_checkpoint:
            io.on_coordinator(lambda: _Checkpoints(io, self._get_output_dir(trial)).keep_only(best))
        return output


def _sync(path: str) -> None:
    """Makes Trainer's files durable, so that the commit does not outlast them in a power cut."""
    store = StepFolder(path, None, 0).store
    with store.translating_errors():
        store.sync_files(name for name, entry in store.list().items() if entry.size)


class Trainer(TrainerMixin):
    """transformers' `Trainer`, with sharded loading and checkpoints that resume on any ranks.

        trainer = Trainer(model, args, train_dataset=data, source="Qwen/Qwen3-8B")
        trainer.train(resume_from_checkpoint=True)

    `TrainerMixin` documents the added arguments.
    """

"""This module defines Lightning strategies whose checkpoints are steps.

Lightning's own dict, with the loops, callbacks, schedulers and hyperparameters, is one of the
step's values. Lightning asks for it before the model has optimizers, so it is read first, and the
tensors at the end of `setup`.
"""

import argparse
import os
import warnings
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch import strategies
from lightning.pytorch.trainer.states import TrainerFn

from dcp_hf.dcp.reader import HFReader
from dcp_hf.errors import Error, listing
from dcp_hf.names import globs, matches
from dcp_hf.storage.credentials import scrub
from dcp_hf.storage.locations import is_url
from dcp_hf.tensors.pytorch import local_part
from dcp_hf.training import modules
from dcp_hf.training.load import Refusal
from dcp_hf.training.random_state import get_random_state, set_random_state
from dcp_hf.training.step_folder import Condition, Status, StepFolder
from dcp_hf.training.step_io import StepIO, absolute
from dcp_hf.training.values import Encoded

__all__ = ["DDPStrategy", "ModelParallelStrategy", "SingleDeviceStrategy", "read_checkpoint"]

_KEY = "lightning"
# This value has the number of ranks, and of those that take different data.
_RANKS = "lightning_ranks"
_Path = str | os.PathLike[str]


def read_checkpoint(path: _Path, **options: Any) -> dict[str, Any]:
    """Returns Lightning's dict from a checkpoint, such as its `hyper_parameters`, without tensors
    of the model or the optimizers. If there are several ranks, all must call it.
    """
    io = StepIO(**options)
    try:
        return _read(io, path)
    finally:
        io.close()


def _read(io: StepIO, path: _Path) -> dict[str, Any]:
    try:
        if _is_file(path):
            raise Error(
                "It is a file that Lightning itself wrote, and only a folder can be resumed."
            )
        if (checkpoint := io.read(path, _KEY)) is None:
            raise Error(
                "Lightning has not saved it. To start from its weights, make it the source."
            )
    except Error as error:
        raise Error(f"{scrub(os.fspath(path))} cannot be loaded. {error}") from None
    return dict(checkpoint)


def _is_file(path: _Path) -> bool:
    return not is_url(os.fspath(path)) and Path(path).is_file()


class _Nothing(dict[str, Any]):
    """A `_Nothing` is a checkpoint that Lightning migrates, and then takes for no checkpoint."""

    def __bool__(self) -> bool:
        return False


class _Steps(strategies.Strategy):  # type: ignore[misc]
    """A `_Steps` replaces the checkpoints of the strategy that follows it among a class's bases."""

    def __init__(
        self,
        *args: Any,
        source: _Path | HFReader | None = None,
        model_name: str | None = None,
        allow_reset: Iterable[str] = (),
        checkpoint_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if kwargs.get("start_method", "popen") != "popen":
            raise Error(
                "Ranks that Lightning spawns or forks are not supported: leave out start_method."
            )
        if not kwargs.get("save_distributed_checkpoint", True):
            raise Error(
                "A checkpoint already is a whole model: leave out save_distributed_checkpoint."
            )
        self._io = StepIO(source=source, **checkpoint_options or {})
        self._has_source, self._model_name = source is not None, model_name
        self._allow_reset = globs(allow_reset)
        self._loaded = weakref.WeakSet[torch.nn.Module]()
        # The checkpoint that `setup` is to load, and the entries of its state dict that are neither
        # parameters nor buffers.
        self._resumed: tuple[_Path, dict[str, Any]] | None = None
        self._random_state: dict[str, Any] | None = None
        self._to_remove: list[str] = []

    def _transformers_model(self) -> torch.nn.Module:
        return modules.find_model(self.lightning_module, self._model_name)

    def _state(self, *, optimizers: bool) -> dict[str, Any]:
        model = modules.with_tensors_beside(self._transformers_model(), self.lightning_module)
        return {"model": model} | (
            {"optimizer": list(self.optimizers)} if optimizers and self.optimizers else {}
        )

    # Loading.

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return False

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False

    def load_checkpoint(
        self, checkpoint_path: _Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        path: _Path | None = checkpoint_path
        fitting = self.lightning_module.trainer.state.fn == TrainerFn.FITTING
        if fitting and not _is_file(checkpoint_path):
            path = self._io.on_coordinator(lambda: self._pass_over_unfinished(checkpoint_path))
        if path is None:
            return _Nothing({"pytorch-lightning_version": pl.__version__})
        checkpoint = _read(self._io, path)
        if fitting and "optimizer_states" not in checkpoint:
            raise Error(
                f"{path} was saved with weights only. To start from those, make it the source."
            )
        if fitting and self._io.read(path, _RANKS) != self._rank_counts():
            self._reset_loaders(path, checkpoint["loops"]["fit_loop"]["state_dict"])
        self._resumed = path, {}
        return checkpoint

    def _rank_counts(self) -> list[int]:
        sampler = getattr(self, "distributed_sampler_kwargs", {})
        return [self._io.ranks.count, sampler.get("num_replicas", 1)]

    def _reset_loaders(self, path: _Path, loop: dict[str, Any]) -> None:
        """Drops the loaders' states, which on other ranks would repeat or skip data, or raises."""
        if not loop.pop("combined_loader", None):
            return
        label = scrub(os.fspath(path))
        if not matches("loader", self._allow_reset):
            raise Error(
                f"{label} has the data loaders' positions on other ranks, and here those would "
                "repeat or skip data. Resume with the same ranks, or to start the loaders afresh, "
                'give the strategy allow_reset=["loader"].'
            )
        if self.is_global_zero:
            warnings.warn(f"The run goes on from {label} without: loader.", stacklevel=1)

    def _folder(self, path: _Path) -> StepFolder:
        return StepFolder(absolute(path), self._io.options.storage_options, self._io.options.budget)

    def _pass_over_unfinished(self, path: _Path) -> _Path | None:
        """Returns `path`, or if that is unfinished, the latest complete checkpoint beside it."""
        folder = self._folder(path)
        status, is_there = folder.status(), folder.store.is_local and Path(path).is_dir()
        if not (status.is_vacant and (status.entries or is_there)):
            return path
        parent, _, name = folder.path.rstrip("/").rpartition("/")
        beside = [
            self._folder(f"{parent}/{each}")
            for each, entry in self._folder(parent).store.list().items()
            if entry.size is None and Path(each).suffix == Path(name).suffix
        ]
        for each in beside:
            if (other := each.status()).condition is Condition.DAMAGED:
                raise Error(
                    f"{scrub(folder.path)} is unfinished, and {scrub(each.path)} is damaged. "
                    f"{other.detail} Restore it or remove it, or name a checkpoint as ckpt_path."
                )
        steps = {each.path: step for each in beside if (step := each.step()) is not None}
        latest = max(steps, key=steps.__getitem__, default=None)
        outcome = (
            f"resumes from {scrub(latest)}"
            if latest
            else "starts, since it has no other checkpoint"
        )
        warnings.warn(f"{scrub(folder.path)} is unfinished. The run {outcome}.", stacklevel=1)
        # Otherwise Lightning would take the name for another run's, and go on with `last-v1.ckpt`.
        if status.condition is Condition.UNFINISHED or not status.entries:
            folder.discard()
        return latest

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if self._resumed:
            self._resumed[1].update(checkpoint["state_dict"])

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Does nothing, since `setup` has loaded the optimizers."""

    def setup(self, trainer: Any) -> None:
        root, model = self.lightning_module, self._transformers_model()
        resumed, self._resumed = self._resumed, None
        modules.check_kind(model)
        if modules.is_meta(model):
            modules.check_loadable(model, self._has_source, resumes=bool(resumed))
        # This keeps `ModelParallelStrategy` from emptying and resetting all of the module.
        modules.allocate(root, model, self.root_device)
        super().setup(trainer)
        for callback in trainer.checkpoint_callbacks:
            callback._link_checkpoint = _link
        if resumed:
            fitting = trainer.state.fn == TrainerFn.FITTING
            try:
                state = self._state(optimizers=fitting)
                report = self._io.load(resumed[0], state, allow_reset=self._allow_reset)
            except Error as error:
                hint = "\nIn Lightning, allow_reset is an argument of the strategy."
                message = f"{scrub(os.fspath(resumed[0]))} cannot be loaded. {error}"
                raise Error(message + hint * isinstance(error, Refusal)) from None
            if resumed[1]:
                root.load_state_dict(resumed[1], strict=False)
            self._random_state = get_random_state() if fitting and report.same_layout else None
        elif model not in self._loaded:
            self._io.load_source({"model": model})
        self._loaded.add(model)

    def on_train_start(self) -> None:
        super().on_train_start()
        state, self._random_state = self._random_state, None
        loop = self.lightning_module.trainer.fit_loop.epoch_loop
        # Starting the loader has drawn a seed, which within an epoch the unbroken run did not.
        if state and not loop.batch_progress.is_last_batch:
            set_random_state(state)

    # Saving.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        modules.reshard(self.lightning_module)
        return dict(self.lightning_module.state_dict())

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        """Returns nothing, since the step takes the state from the optimizer itself."""
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise Error("Give storage_options to the strategy, among its checkpoint_options.")
        io, path = self._io, self.broadcast(os.fspath(filepath))
        state = self._state(optimizers="optimizer_states" in checkpoint)
        state[_RANKS] = self._rank_counts()
        state[_KEY] = io.ranks.run_step(lambda: self._as_value(checkpoint))
        io.ranks.run_step(lambda: modules.use_live_config(io, self._transformers_model()))

        def check(status: Status) -> None:
            if self._has_source and self._is_source(path):
                raise Error(f"{scrub(path)} is the run's source: save to another path.")
            if status.condition is Condition.FOREIGN and not io.options.overwrite:
                raise Error(f"{scrub(path)} holds files that are no checkpoint: name another path.")

        io.save(path, state, step=checkpoint["global_step"], check=check)
        # Lightning removes the previous checkpoint as soon as this returns.
        io.wait()
        self._to_remove = [each for each in self._to_remove if each != path]
        self._remove_waiting()

    def _as_value(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Returns Lightning's dict as plain data, without the module's parameters and buffers."""
        root, value = self.lightning_module, dict(checkpoint)
        live = root.state_dict(keep_vars=True)
        own = set(map(id, modules.tensors_of(root)))
        stored = {key for key, each in live.items() if id(each) in own}
        entries = checkpoint.get("state_dict", {})
        if replaced := [
            key for key in entries if key in stored and not _shares_memory(entries[key], live[key])
        ]:
            heading = (
                "A hook has replaced these in the checkpoint's state_dict, as weight averaging "
                "does, but the module's own tensors are saved. Keep them under a key of their own:"
            )
            raise Error(listing(heading, replaced))
        value["state_dict"] = {key: each for key, each in entries.items() if key not in stored}
        for key in ("hyper_parameters", "datamodule_hyper_parameters"):
            if key in value:
                value[key] = _described(value[key])
                value.pop(key.replace("hyper_parameters", "hparams_type"), None)
        if sharded := Encoded.of(_KEY, value).sharded:
            heading = (
                "A hook has put these DTensors in the checkpoint. Make them buffers of the module:"
            )
            raise Error(listing(heading, sharded))
        return value

    def _is_source(self, path: str) -> bool:
        return any(map(self._folder(path).is_at, self._io.live_sources()))

    def remove_checkpoint(self, filepath: _Path) -> None:
        self._to_remove.append(os.fspath(filepath))
        self._remove_waiting()

    def _remove_waiting(self) -> None:
        """Removes the checkpoints that Lightning has given up, once nothing needs them.

        With `save_last="link"`, Lightning gives one up before it moves `last.ckpt` away from it.
        """
        paths, self._to_remove = self._to_remove, []
        for path in paths if self.is_global_zero else ():
            if self._is_source(path) or _is_linked(path):
                self._to_remove.append(path)
            elif (
                not _is_file(path)
                and self._folder(path).status().condition is not Condition.FOREIGN
            ):
                self._folder(path).discard()

    def teardown(self) -> None:
        try:
            self._remove_waiting()
            self._io.close()
        finally:
            # Moving a meta model to the CPU would raise, and hide why the run has not started.
            if self.lightning_module is None or not modules.is_meta(self.lightning_module):
                super().teardown()


def _link(trainer: Any, target: str, link: str) -> None:
    """Moves `last.ckpt` with one rename. Lightning removes it first, and a kill would lose it."""
    path = Path(link).absolute()
    if trainer.is_global_zero and path != Path(target).absolute():
        if path.is_dir() and not path.is_symlink():
            # An earlier run has saved it with `save_last=True`.
            trainer.strategy._folder(path).discard()
        temporary = path.with_name(f".{path.name}")
        temporary.unlink(missing_ok=True)
        temporary.symlink_to(os.path.relpath(target, path.parent))
        temporary.replace(path)
    trainer.strategy.barrier()


def _is_linked(path: str) -> bool:
    """Returns whether a link in the checkpoint's own directory leads to it."""
    links = () if is_url(path) else filter(Path.is_symlink, Path(path).parent.glob("*"))
    return any(link.resolve() == Path(path).resolve() for link in links)


def _shares_memory(entry: object, tensor: torch.Tensor) -> bool:
    return (
        isinstance(entry, torch.Tensor)
        and local_part(entry).data_ptr() == local_part(tensor).data_ptr()
    )


def _described(value: Any) -> Any:
    """Returns hyperparameters as plain data. What only a pickle could hold becomes text."""
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif hasattr(value, "to_json_string"):
        value = value.to_dict()
    if isinstance(value, Mapping):
        return {key: _described(each) for key, each in value.items()}
    try:
        if not isinstance(value, torch.nn.Module) and not Encoded.of(_KEY, value).sharded:
            return value
    except Error:
        pass
    return repr(value)


class ModelParallelStrategy(_Steps, strategies.ModelParallelStrategy):  # type: ignore[misc]
    """Lightning's `ModelParallelStrategy`, with checkpoints that are Hugging Face folders.

        strategy = ModelParallelStrategy(data_parallel_size=8, tensor_parallel_size=1, source=name)

    Arguments other than these are those of Lightning's class.

    Args:
        source: The checkpoint that the model's weights are loaded from, unless the run resumes. The
            model may then be on the meta device.
        model_name: The attribute that holds the transformers model, if the module has several.
        allow_reset: Globs over "loader", "optimizer" and "beside.*". What matches starts afresh if
            a resume cannot restore it.
        checkpoint_options: Those of `Checkpointer`'s options that concern reading and writing.
    """


class DDPStrategy(_Steps, strategies.DDPStrategy):  # type: ignore[misc]
    """Lightning's `DDPStrategy`, with the checkpoints and arguments of `ModelParallelStrategy`."""


class SingleDeviceStrategy(_Steps, strategies.SingleDeviceStrategy):  # type: ignore[misc]
    """Lightning's `SingleDeviceStrategy`, with those of `ModelParallelStrategy` likewise."""

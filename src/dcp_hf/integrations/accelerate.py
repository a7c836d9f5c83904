"""This module defines a `Checkpointer` that takes its state from an accelerate `Accelerator`."""

import os
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

import torch
from accelerate import DistributedType
from torch.distributed.fsdp import CPUOffloadPolicy

from dcp_hf.errors import Error, listing
from dcp_hf.integrations.accelerate_loaders import LoaderPosition, position_of
from dcp_hf.layouts.transformers.live import transformers_models
from dcp_hf.names import globs, matches
from dcp_hf.training import checkpointer, modules

__all__ = ["Checkpointer"]

_UNSUPPORTED = {
    DistributedType.DEEPSPEED: "DeepSpeed",
    DistributedType.MEGATRON_LM: "accelerate's Megatron-LM plugin",
    DistributedType.XLA: "XLA",
}


def check_accelerator(accelerator: Any) -> None:
    """Raises if the accelerator keeps the parameters or their state where a step cannot reach."""
    if name := _UNSUPPORTED.get(accelerator.distributed_type):
        raise Error(f"{name} is not supported: use FSDP2 or DDP, or the trainer's own checkpoints.")
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if plugin and plugin.fsdp_version != 2:
        raise Error("FSDP1 is not supported: set the FSDP version to 2.")


def ready_for_prepare(accelerator: Any, root: torch.nn.Module, model: torch.nn.Module) -> None:
    """Lets `accelerator.prepare` take a meta module. Under FSDP2 it stays on the meta device."""
    if not accelerator.is_fsdp2:
        allocate(accelerator, root, model)
    elif modules.is_meta(root):
        # That option broadcasts the first rank's weights, and no rank has any.
        accelerator.state.fsdp_plugin.cpu_ram_efficient_loading = False


def allocate(accelerator: Any, root: torch.nn.Module, model: torch.nn.Module) -> None:
    """Gives memory to what is on the meta device of `root`, which is `model` or holds it."""
    policy = accelerator.state.fsdp_plugin.cpu_offload if accelerator.is_fsdp2 else None
    offload = isinstance(policy, CPUOffloadPolicy)
    modules.allocate(root, model, accelerator.device, offload=offload)


class Checkpointer(checkpointer.Checkpointer):
    """Saves and resumes all that an `Accelerator` has prepared or registered.

        with Checkpointer(accelerator, "run", source="Qwen/Qwen3-8B", keep=3) as checkpoints:
            model, optimizer, loader = checkpoints.prepare(model, optimizer, loader)
            step = checkpoints.load()
            ...
            checkpoints.save(step)

    The arguments after the first are those of `dcp_hf.Checkpointer`. The step's weights are those
    of the first transformers model that was prepared. If one module holds several, `model_name` is
    the attribute of the one that is meant.
    """

    def __init__(
        self,
        accelerator: Any,
        path: str | os.PathLike[str],
        *,
        model_name: str | None = None,
        **options: Any,
    ) -> None:
        check_accelerator(accelerator)
        super().__init__(path, **options)
        self._accelerator, self._has_source = accelerator, options.get("source") is not None
        self._model_name = model_name
        # The models that `prepare` has given memory, and that are still to be loaded.
        self._empty: set[torch.nn.Module] = set()
        # The keys of the resumed step for which the accelerator had no object at the load.
        self._unclaimed: set[str] = set()

    def prepare(self, *objects: Any, **options: Any) -> Any:
        """Calls `accelerator.prepare`, and also takes a model on the meta device."""
        for root in objects:
            if isinstance(root, torch.nn.Module) and modules.is_meta(root):
                model = modules.find_model(root, self._model_name)
                self._empty.update([model] if modules.is_meta(model) else [])
                ready_for_prepare(self._accelerator, root, model)
        prepared = self._accelerator.prepare(*objects, **options)
        self._check_none_is_late(self._objects())
        return prepared

    def load(
        self,
        state: MutableMapping[str, Any] | None = None,
        step: int | None = None,
        *,
        allow_reset: Iterable[str] = (),
    ) -> int:
        """Restores the latest step and returns its number, or else loads the source and returns 0.

        Args:
            state: Further values, as for `dcp_hf.Checkpointer.load`.
        """
        accelerator, (model, root) = self._accelerator, self._models()
        resumes = step is not None or self.latest() is not None
        if model in self._empty or modules.is_meta(model):
            modules.check_loadable(model, self._has_source, resumes=resumes)
        if self._empty - {model}:
            raise Error("The source fills only the first model: build the others with memory.")
        allocate(accelerator, root, model)
        self._empty.clear()
        self._unclaimed.clear()
        self._positions()
        if not resumes:
            self._io.on_coordinator(lambda: self._run().check_new(has_source=self._has_source))
            self._io.load_source({"model": model})
            return 0
        whole, allow_reset = self._state(state or {}), globs(allow_reset)
        number = super().load(whole, step, allow_reset=[*allow_reset, "scaler", "epoch_random"])
        # Loaders after the first may be those of evaluations, which are prepared when needed.
        harmless, unused = [*allow_reset, "loader_*"], self.report.unused if self.report else []
        self._unclaimed = {key for key in unused if not matches(key, harmless)}
        for key in state or ():
            state[key] = whole[key]  # type: ignore[index]
        accelerator.step = whole["accelerator"]["accumulated"]
        for position, random in zip(self._positions(), whole["epoch_random"], strict=False):
            position.random = random
        multiplies = any(
            s.step_with_optimizer and not s.split_batches for s in accelerator._schedulers
        )
        before = whole["accelerator"]["processes"]
        moved = multiplies and before != accelerator.num_processes
        if moved and not matches("scheduler", allow_reset):
            raise Error(
                "A prepared scheduler takes a step for each process, so it would go on at another "
                f"pace. Resume on {before} processes; or pass load(allow_reset=['scheduler']), and "
                "then set its position for this number. A run that has "
                "Accelerator(step_scheduler_with_optimizer=False) does not depend on it."
            )
        return number

    def save(self, step: int, state: Mapping[str, Any] | None = None) -> None:
        """Copies the accelerator's state and `state`, and returns while the copy is written."""
        self._io.wait()
        self._io.ranks.run_step(lambda: modules.use_live_config(self._io, self._models()[0]))
        self._io.ranks.run_step(lambda: self._check_none_is_late(self._objects()))
        super().save(step, self._state(state or {}))

    def _check_none_is_late(self, keys: Iterable[str]) -> None:
        if late := sorted(self._unclaimed.intersection(keys)):
            heading = (
                "These were prepared or registered after load, and so have not been restored. Do "
                "that before load, or to start them afresh, name them in load(allow_reset=[...]):"
            )
            raise Error(listing(heading, late))

    def _models(self) -> tuple[torch.nn.Module, torch.nn.Module]:
        """Returns the model whose weights are the step's, and a module of all that are prepared."""
        unwrap = self._accelerator.unwrap_model
        models = list(
            dict.fromkeys(
                unwrap(each, keep_torch_compile=False) for each in self._accelerator._models
            )
        )
        if not models:
            raise Error("The accelerator has no model: call prepare(model, ...) first.")
        first = next(filter(transformers_models, models), models[0])
        modules.check_kind(model := modules.find_model(first, self._model_name))
        return model, torch.nn.ModuleList(models)

    def _positions(self) -> list[LoaderPosition]:
        """Returns the prepared loaders' positions, and begins to follow those that are new."""
        accelerator = self._accelerator
        return [position_of(each, accelerator._optimizers) for each in accelerator._dataloaders]

    def _objects(self) -> dict[str, Any]:
        """Returns what the accelerator has besides its models, by the keys of a step."""
        accelerator = self._accelerator
        kinds = {
            "optimizer": accelerator._optimizers,
            "scheduler": [each.scheduler for each in accelerator._schedulers],
            "loader": self._positions(),
            "scaler": [accelerator.scaler] if accelerator.scaler else [],
            "registered": accelerator._custom_objects,
        }
        return {
            f"{kind}_{n}" if n else kind: each
            for kind, objects in kinds.items()
            for n, each in enumerate(objects)
        }

    def _state(self, extra: Mapping[str, Any]) -> dict[str, Any]:
        accelerator, (model, root) = self._accelerator, self._models()
        state = {
            "model": modules.with_tensors_beside(model, root),
            "accelerator": {
                "accumulated": accelerator.step % accelerator.gradient_accumulation_steps,
                "processes": accelerator.num_processes,
            },
            "epoch_random": [position.random for position in self._positions()],
        }
        state |= self._objects()
        if taken := sorted(state.keys() & extra.keys()):
            raise Error(
                f"The accelerator's own state has the keys {taken}: leave them out of state."
            )
        return state | dict(extra)

"""This module has a checkpoint manager for Megatron-Bridge, whose steps are Hugging Face folders.

    from dcp_hf.integrations.megatron_bridge import MANAGER

    config.checkpoint.custom_manager_class = MANAGER

Importing it puts this module on Bridge's list of those that a config may name.
"""

from types import SimpleNamespace
from typing import Any

from megatron.bridge.training import fault_tolerance
from megatron.bridge.training.callbacks import CallbackContext, should_fire
from megatron.bridge.training.checkpointing import DefaultCheckpointManager
from megatron.bridge.training.utils.checkpoint_utils import checkpoint_exists
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix

from dcp_hf.errors import Error, listing
from dcp_hf.integrations.megatron_run.run import MegatronRun, Trainer
from dcp_hf.integrations.megatron_run.start import Choice, Kind, Settings, choose_start

__all__ = ["MANAGER", "HFCheckpointManager"]

MANAGER = f"{__name__}.HFCheckpointManager"
_FOLLOWED = (
    *("load", "save", "pretrained_checkpoint", "ckpt_step", "finetune", "load_optim", "load_rng"),
    *("save_optim", "async_save", "exit_on_missing_checkpoint", "save_retain_interval"),
    "most_recent_k",
)
_UNSUPPORTED = (
    "non_persistent_ckpt_type",
    "non_persistent_save_interval",
    "override_ckpt_iteration",
)
_REFUSED = "These need Bridge's own checkpoints. Unset them, or unset custom_manager_class:"

register_allowed_target_prefix(f"{__name__}.")


class HFCheckpointManager:
    """An `HFCheckpointManager` loads Hugging Face checkpoints, and saves `Checkpointer` steps."""

    def __init__(self, checkpoint_config: Any) -> None:
        self.checkpoint_config = config = checkpoint_config
        if unsupported := [name for name in _UNSUPPORTED if getattr(config, name, None)]:
            raise Error(listing(_REFUSED, (f"checkpoint.{name}" for name in unsupported)))
        settings = Settings(
            **{name: getattr(config, name) for name in _FOLLOWED},
            hf_source=config.hf_source_path,
            is_native=checkpoint_exists,
            spelled="checkpoint.{}={}".format,
        )
        self._run = MegatronRun(settings, choose_start(settings))
        # Bridge skips the load if it recognizes no checkpoint, and then trains from random weights.
        # It takes a manager's word only for local checkpoints, so this claims to have one.
        self.checkpointing_context = {
            "local_checkpoint_manager": SimpleNamespace(find_latest=lambda: 0)
        }
        # With PEFT it looks only at `load`, which must not be spelled as the base is. This holds
        # until the load.
        if config.pretrained_checkpoint:
            config.load = f"{config.pretrained_checkpoint}/"

    def load(self, ctx: Any) -> tuple[int, int]:
        """Loads the run's latest step or its origin, and returns the iteration and the FLOPs."""
        config, progress = ctx.state.cfg, ctx.state.train_state
        start, self.checkpoint_config.load = self._run.choice.start, self._run.settings.load
        _refuse_unsupported(config, self._run.choice)
        step, flops = self._run.load(
            _trainer(ctx),
            load_native=lambda: DefaultCheckpointManager(self.checkpoint_config).load(ctx),
            batch_size=config.train.global_batch_size,
        )
        if start.kind is Kind.STEP:
            progress.step, progress.floating_point_operations_so_far = step, flops
            fault_tolerance.on_checkpoint_loaded(is_local_chkpt=False, global_state=ctx.state)
        return step, flops

    def save(self, ctx: Any, callback_manager: Any = None) -> None:
        """Saves a step, and fires `on_checkpoint_save` once it is complete."""

        def on_saved() -> None:
            if should_fire(callback_manager, "on_checkpoint_save"):
                context = CallbackContext(
                    state=ctx.state,
                    model=ctx.model,
                    user_state=callback_manager.user_state,
                    optimizer=ctx.optimizer,
                )
                callback_manager.fire("on_checkpoint_save", context)

        fault_tolerance.on_checkpointing_start(ctx.state)
        step, flops = ctx.state.train_state.step, ctx.num_floating_point_operations_so_far
        self._run.save(step, _trainer(ctx), flops, ctx.train_data_iterator, on_saved)
        fault_tolerance.on_checkpointing_end(global_state=ctx.state, is_async_finalization=False)

    def finalize_async_saves(
        self, state: Any, blocking: bool = False, terminate: bool = False
    ) -> None:
        """Ends the save that is under way, and raises if it has failed."""
        self._run.finalize(blocking=blocking)
        if terminate:
            self._run.close()


def _trainer(ctx: Any) -> Trainer:
    return Trainer(ctx.model, ctx.optimizer, ctx.opt_param_scheduler, ctx.state.train_state)


def _refuse_unsupported(config: Any, choice: Choice) -> None:
    """Raises for what only the whole config shows."""
    checkpoint, start = config.checkpoint, choice.start.kind
    # Bridge has loaded an adapter's base from there, and a resume must find the same weights.
    has_base = choice.origin == (Kind.WEIGHTS, checkpoint.pretrained_checkpoint, None)
    found = {
        "peft, unless the run starts from a Hugging Face pretrained_checkpoint": (
            config.peft is not None and not has_base
        ),
        "dataset, if it is Energon's": "Energon" in type(config.dataset).__name__,
        "checkpoint.load_main_params_from_ckpt": checkpoint.load_main_params_from_ckpt
        and start is Kind.WEIGHTS,
    }
    if unsupported := [name for name, is_set in found.items() if is_set]:
        raise Error(listing(_REFUSED, unsupported))
    # `finetune()` relies on the check that `checkpointing_context` has answered.
    if start is Kind.SCRATCH and config._checkpoint_load_required:
        raise Error("There is no checkpoint to fine-tune: set checkpoint.pretrained_checkpoint.")

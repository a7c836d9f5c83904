"""This module reads Megatron-LM's flags about checkpoints, and refuses those that a step lacks."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from megatron.training.checkpointing import checkpoint_exists

from dcp_hf.errors import Error, listing
from dcp_hf.integrations.megatron_run.start import Choice, Kind, Settings
from dcp_hf.storage.locations import is_url

_UNSUPPORTED = (
    *("non_persistent_ckpt_type", "non_persistent_save_interval", "ckpt_convert_format"),
    *("moe_use_upcycling", "yaml_cfg", "override_ckpt_iteration", "freeze_all_layers"),
    *("perform_rl_step", "inprocess_restart", "logits_save_dir", "dataloader_save"),
)
# Only Megatron's own load follows these.
_NATIVE_ONLY = (
    "load_main_params_from_ckpt",
    "use_mp_args_from_checkpoint_args",
    "stream_ckpt_dequant",
)
# With these, Megatron puts files of its own under --save, which it takes for a local folder.
_LOCAL_ONLY = (
    *("log_progress", "enable_ft_package", "save_params_interval", "save_wgrads_interval"),
    *("save_dgrads_interval", "save_activations_interval", "save_tokens_per_expert_interval"),
)


def add_own(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds the launcher's own flags."""
    group = parser.add_argument_group("dcp-hf")
    group.add_argument(
        "--hf-source",
        help="A Hugging Face folder or Hub id whose config.json and tokenizer a run takes, if it "
        "starts from scratch or from a checkpoint in Megatron's format. No weights are loaded.",
    )
    group.add_argument(
        "--hf-config",
        type=json.loads,
        help="A JSON object of fields that override the config.json that the run starts from.",
    )
    return parser


def settings_of(args: Any) -> Settings:
    return Settings(
        load=args.load,
        save=args.save,
        pretrained_checkpoint=args.pretrained_checkpoint,
        ckpt_step=args.ckpt_step,
        finetune=args.finetune,
        load_optim=not args.no_load_optim,
        load_rng=not args.no_load_rng,
        save_optim=not args.no_save_optim,
        async_save=args.async_save,
        exit_on_missing_checkpoint=args.exit_on_missing_checkpoint,
        save_retain_interval=args.save_retain_interval,
        hf_source=args.hf_source,
        hf_config=args.hf_config,
        is_native=checkpoint_exists,
        spelled=_spelled,
    )


def _spelled(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    return (
        f"--{flag}" if value is True else f"--no-{flag}" if value is False else f"--{flag} {value}"
    )


def refuse_unsupported(args: Any, stated: Mapping[str, str]) -> None:
    """Raises for the flags that would have no effect, or a wrong one."""
    if flags := [stated[name] for name in _UNSUPPORTED if name in stated]:
        heading = "These need Megatron's own checkpoints. Leave them out, or run without dcp-hf:"
        raise Error(listing(heading, flags))
    flags = [stated[name] for name in _LOCAL_ONLY if name in stated]
    if args.wandb_project and not args.wandb_save_dir:
        flags.append("--wandb-project, without --wandb-save-dir")
    if flags and args.save and is_url(args.save):
        raise Error(listing("These write local files under --save, which is a URL:", flags))


def take_over(args: Any, stated: Mapping[str, str], choice: Choice) -> None:
    """Makes Megatron call its load in every case, and start none of its own workers."""
    if choice.origin.kind is not Kind.NATIVE and (
        flags := [stated[name] for name in _NATIVE_ONLY if name in stated]
    ):
        raise Error(listing("These apply only to a checkpoint in Megatron's own format:", flags))
    # Megatron loads if either is set. It would resume, and not fine-tune, from what `load` names.
    if not args.pretrained_checkpoint:
        args.load = args.load or args.save
    args.async_save = False
    args.use_checkpoint_args &= choice.origin.kind is Kind.NATIVE

"""This module replaces Megatron-LM's functions that parse the flags, load and save."""

import argparse
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from megatron.training import arguments, async_utils, checkpointing, ft_integration, global_vars

from dcp_hf.errors import Error
from dcp_hf.integrations.megatron_lm import model_flags, run_flags
from dcp_hf.integrations.megatron_run.run import MegatronRun, Trainer
from dcp_hf.integrations.megatron_run.start import Kind, choose_start


class Hooks:
    """Making a `Hooks` installs it. A command that names no checkpoint runs as it does without."""

    def __init__(self) -> None:
        self._run: MegatronRun | None = None
        _replace(arguments.parse_args, self._parse_args)
        _replace(checkpointing.load_checkpoint, self._load)
        _replace(checkpointing.save_checkpoint, self._save)
        _replace(async_utils.maybe_finalize_async_save, self._finalize)

    def close(self) -> None:
        if self._run:
            self._run.close()

    def _parse_args(self, original: Any, given: dict[str, Any]) -> Any:
        parsers, provider = [], given["extra_args_provider"]

        def extend(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
            parsers.append(provider(parser) if provider else parser)
            return run_flags.add_own(parsers[0])

        args = original(**given | {"extra_args_provider": extend})
        stated = _stated(parsers[0])
        run_flags.refuse_unsupported(args, stated)
        if not (args.load or args.save or args.pretrained_checkpoint or args.hf_source):
            return args
        settings = run_flags.settings_of(args)
        self._run = run = MegatronRun(settings, choose_start(settings))
        run_flags.take_over(args, stated, run.choice)
        model_flags.set_model_flags(args, stated, run)
        return args

    def _load(self, original: Any, given: dict[str, Any]) -> Any:
        # Megatron names a folder itself only for a second model, such as a teacher.
        if not self._run or isinstance(given.get("load_dir"), str):
            return original(**given)
        args, tokenizer = global_vars.get_args(), global_vars.get_tokenizer()
        model_flags.check_tokenizer(args, tokenizer.vocab_size)
        iteration, flops = self._run.load(
            _trainer(given["ddp_model"], given),
            load_native=lambda: original(**given),
            batch_size=args.global_batch_size,
            new_fields={"eos_token_id": tokenizer.eod},
        )
        if self._run.choice.start.kind is Kind.STEP:
            ft_integration.on_checkpoint_loaded(is_local_chkpt=False)
        return iteration, flops

    def _save(self, original: Any, given: dict[str, Any]) -> None:
        if not self._run:
            raise Error("The script does not take --save from Megatron's parser of flags.")
        ft_integration.on_checkpointing_start()
        self._run.save(
            given["iteration"],
            _trainer(given["model"], given),
            given["num_floating_point_operations_so_far"],
            given["train_data_iterator"],
            given.get("on_saved"),
        )
        ft_integration.on_checkpointing_end(is_async_finalization=False)

    def _finalize(self, original: Any, given: dict[str, Any]) -> None:
        if self._run:
            self._run.finalize(blocking=given["blocking"])
        if given["terminate"]:
            self.close()


def _replace(original: Any, hook: Callable[[Any, dict[str, Any]], Any]) -> None:
    """Puts `hook` in every module of Megatron's that has imported the function by its name."""
    signature, function = inspect.signature(original), original.__name__

    @functools.wraps(original)
    def replacement(*positional: Any, **keywords: Any) -> Any:
        bound = signature.bind(*positional, **keywords)
        bound.apply_defaults()
        return hook(original, bound.arguments)

    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get(function) is original:
            setattr(module, function, replacement)


def _stated(parser: argparse.ArgumentParser) -> dict[str, str]:
    """Returns the flags on the command line, by the attributes that they set."""
    words = {word.partition("=")[0] for word in sys.argv[1:]}
    return {a.dest: flag for a in parser._actions for flag in a.option_strings if flag in words}


def _trainer(model: Any, given: dict[str, Any]) -> Trainer:
    # Before 0.21, the counters are kept among the flags.
    progress = getattr(global_vars, "get_train_state", global_vars.get_args)()
    return Trainer(model, given["optimizer"], given["opt_param_scheduler"], progress)

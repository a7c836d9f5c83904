"""This module checks the arguments that `HFLoadPlanner` and `HFSavePlanner` share."""

from dcp_hf.errors import Error
from dcp_hf.layouts import custom
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.transformers.live import is_megatron_model, modules_in, transformers_models
from dcp_hf.lora.wrappers import is_peft
from dcp_hf.state_dict.detect import check_rename


def check_options(
    model: object, rename: object, layout: custom.Choice, adapter: str | None
) -> None:
    """Raises if an argument is of the wrong kind, so that a planner fails when it is made."""
    check_rename(rename)
    if adapter is not None and not (isinstance(adapter, str) and adapter):
        raise Error(f'adapter must be an adapter\'s name, such as "default", not {adapter!r}.')
    custom.resolve(layout)
    if megatron_model(model) is None:
        return
    modules = [] if is_megatron_model(model) else modules_in(model)
    if modules and not any(hasattr(module, "config") for module in modules):
        raise Error(
            f"model must be or hold a transformers, PEFT or megatron-core model, and a "
            f"{type(model).__name__} does not. Leave out model=: its state dict is enough."
        )
    MegatronSettings.of(model)


def megatron_model(model: object) -> object:
    """Returns the model, or None if it is transformers' or PEFT's and has no Megatron settings."""
    return None if transformers_models(model) or is_peft(model) else model

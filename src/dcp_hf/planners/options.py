"""The arguments that both planners take."""

from dcp_hf.errors import Error
from dcp_hf.layouts import custom
from dcp_hf.layouts.lora.live import is_peft
from dcp_hf.layouts.megatron.traits import Traits


def check_options(model: object, layout: custom.Choice, adapter: str | None) -> None:
    if adapter is not None and not (isinstance(adapter, str) and adapter):
        raise Error(f'adapter must be an adapter\'s name, such as "default", not {adapter!r}.')
    custom.resolve(layout)
    if megatron_model(model) is not None:
        Traits.of(model)


def megatron_model(model: object) -> object:
    """None for a model of PEFT's, which tells only of its adapters."""
    return None if is_peft(model) else model


def check_alone(**options: object) -> None:
    """For a load or save of an adapter by itself, where these options have no meaning."""
    if given := [name for name, value in options.items() if value]:
        raise Error(f"An adapter by itself is in PEFT's format: leave out {' and '.join(given)}.")

"""This module matches names against globs, and has the file names that several layers share."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

# The two files of a LoRA adapter in PEFT's format.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
# These are the names that torch's and Megatron's optimizers give their state.
OPTIMIZER_STATE = {"exp_avg", "exp_avg_sq", "momentum_buffer", "fp32_param", "param_groups"}


def matches(name: str, globs: Iterable[str]) -> bool:
    """Returns whether any of the case-sensitive globs matches `name`."""
    return any(fnmatchcase(name, glob) for glob in globs)


def globs(given: Iterable[str]) -> tuple[str, ...]:
    """Returns an argument that is one glob, or several, as a tuple."""
    # Taken letter by letter, "head.*" would hold the glob "*".
    return (given,) if isinstance(given, str) else tuple(given)

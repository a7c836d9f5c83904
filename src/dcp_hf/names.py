"""Case-sensitive globs over names, as the planners' options give them."""

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def globs(given: Iterable[str]) -> tuple[str, ...]:
    # Taken letter by letter, "head.*" would hold the glob "*".
    return (given,) if isinstance(given, str) else tuple(given)


ADAPTER_CONFIG = "adapter_config.json"


ADAPTER_WEIGHTS = "adapter_model.safetensors"

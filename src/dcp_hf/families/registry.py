"""The families that are known: ours, those registered by a call, and those of entry points."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from importlib.metadata import entry_points

from dcp_hf.errors import Error
from dcp_hf.families import (
    deepseek,
    dots,
    ernie,
    gemma,
    glm,
    gpt_oss,
    llama,
    llama4,
    mixtral,
    qwen,
    qwen_hybrid,
    qwen_vl,
)
from dcp_hf.families.family import Family

_OURS = (
    deepseek,
    dots,
    ernie,
    gemma,
    glm,
    gpt_oss,
    llama,
    llama4,
    mixtral,
    qwen,
    qwen_hybrid,
    qwen_vl,
)

FAMILIES = {
    family.name: family
    for module in _OURS
    for family in vars(module).values()
    if isinstance(family, Family)
}
_BUILT_IN = dict(FAMILIES)
# The names of those that a call has registered, each with the number of such calls.
CALLED: Counter[str] = Counter()


def register(family: Family) -> None:
    """Makes a family known in this process, in place of any other of its name."""
    if not isinstance(family, Family):
        raise Error(f"Expected a Family, as derive() gives, but got {type(family).__name__}.")
    FAMILIES[family.name] = family
    CALLED[family.name] += 1


def is_built_in(family: Family) -> bool:
    """A built-in family's `defaults` name every optional setting that its classes read."""
    return _BUILT_IN.get(family.name) is family


def check_called(names: Iterable[str]) -> None:
    """In the process of an async save, where a built-in family must not stand in for another."""
    if lacking := sorted(set(names) - CALLED.keys()):
        raise Error(
            f"The family {lacking[0]!r} is not registered in the process that saves: call "
            "register_family at the top level of the main module, or save in a thread."
        )


def find(model_type: object) -> Family | None:
    if not isinstance(model_type, str):
        return None
    return FAMILIES.get(model_type) or _installed(model_type)


def family(model_type: object) -> Family:
    """The family of a `model_type`, to derive another from."""
    if found := find(model_type):
        return found
    raise Error(
        f"No family is declared for the model_type {model_type!r}. Declaring one takes a few lines "
        "of your own code: see docs/extending.md, or help(dcp_hf.extend). These are built in: "
        f"{', '.join(sorted(FAMILIES))}."
    )


@cache
def _installed(model_type: str) -> Family | None:
    for entry in entry_points(group="dcp_hf.families", name=model_type):
        if not isinstance(found := entry.load(), Family):
            raise Error(f"The entry point {entry.value} must be a Family, as derive() gives.")
        return found
    return None

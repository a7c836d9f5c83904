"""This module finds a `model_type`'s family: a registered or built-in one, or an entry point's."""

import importlib
import pkgutil
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from functools import cache
from importlib.metadata import entry_points

from dcp_hf import model_config
from dcp_hf.errors import Error
from dcp_hf.families import builtin
from dcp_hf.families.family import Family
from dcp_hf.families.wrapper import Wrapper
from dcp_hf.model_config import Config


def _built_in_families() -> dict[str, Family]:
    """Imports every module in `builtin/`, and returns the families that they declare."""
    families: dict[str, Family] = {}
    for file in pkgutil.iter_modules(builtin.__path__):
        module = importlib.import_module(f"{builtin.__name__}.{file.name}")
        for variable, value in vars(module).items():
            is_public_family = isinstance(value, Family) and not variable.startswith("_")
            # A module also has the families that it imports to derive from.
            if is_public_family and families.setdefault(value.name, value) is not value:
                raise Error(f"Two built-in families are named {value.name!r}: rename one.")
    return families


_BUILT_IN = _built_in_families()
FAMILIES = dict(_BUILT_IN)
# How often `register` has been called for each name. Cached plans depend on it.
REGISTRATIONS: Counter[str] = Counter()


def register(family: Family) -> None:
    """Makes a family known in this process, in place of any other with its name."""
    if not isinstance(family, Family):
        raise Error(f"Expected a Family, as derive() gives, but got {type(family).__name__}.")
    FAMILIES[family.name] = family
    REGISTRATIONS[family.name] += 1


def check_registered(names: Iterable[str]) -> None:
    """Raises unless this process has registered the families that the caller's process has.

    An async save may run in another process, where a built-in family would otherwise be used in
    place of the one that replaced it.
    """
    if missing := sorted(set(names) - REGISTRATIONS.keys()):
        raise Error(
            f"The family {missing[0]!r} is not registered in the process that saves: call "
            "register_family at the top level of the main module, or save in a thread."
        )


def is_built_in(family: Family) -> bool:
    """Tells whether the family is built in, so that it declares every setting that it reads."""
    if isinstance(family, Wrapper) and family.declared:
        text, declared = family.texts[0], family.declared
        known = is_built_in(text) or any(text is each for each in declared.texts)
        return known and is_built_in(declared)
    return _BUILT_IN.get(family.name) is family


def find(model_type: object) -> Family | None:
    """Returns the family of a `model_type`, or None if there is none."""
    if not isinstance(model_type, str):
        return None
    return FAMILIES.get(model_type) or _from_entry_point(model_type)


def find_for(config: Config) -> Family | None:
    """Returns the family that describes a config, or None if there is none.

    A `Wrapper` is put around the language model that the nested config names.
    """
    outer = find(config.get("model_type"))
    if not isinstance(outer, Wrapper):
        return outer
    nested = model_config.text_of(config).get("model_type", outer.name)
    if nested == outer.name:
        return outer
    own = (each for each in outer.texts if each.name == nested and nested not in REGISTRATIONS)
    text = next(own, None) or find(nested)
    return outer.around(text) if text and not text.towers else None


def family(model_type: object) -> Family:
    """Returns the family of a `model_type`, such as "llama". Raises `Error` if there is none."""
    if found := find(model_type):
        return found
    alike = ", ".join(get_close_matches(str(model_type)[:100], FAMILIES, cutoff=0))
    raise Error(
        f"No family is declared for the model_type {model_type!r}. The nearest names are {alike}, "
        "and docs/families.md lists them all."
    )


@cache
def _from_entry_point(model_type: str) -> Family | None:
    for entry in entry_points(group="dcp_hf.families", name=model_type):
        if not isinstance(loaded := entry.load(), Family):
            raise Error(f"The entry point {entry.value} must be a Family, as derive() gives.")
        return loaded
    return None

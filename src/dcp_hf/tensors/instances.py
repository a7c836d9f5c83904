"""This module finds objects that a state dict does not lead to, through the garbage collector."""

import gc
from collections.abc import Callable, Iterable
from typing import Any

# Python 3.12 starts with a few hundred frozen objects. A program that has imported torch and then
# calls `gc.freeze` has a hundred thousand or more.
_FROZEN_BY_PYTHON = 10_000


def instances_of(classes: Iterable[type], wanted: Callable[[Any], bool]) -> list[Any]:
    """Returns the `wanted` live instances of these Python classes, and of their subclasses.

    Frozen objects are searched only if no other is wanted. The collector lists them only once they
    are unfrozen, and freezing them again also keeps all newer objects from being collected.
    """
    kinds = list(classes)
    for kind in kinds:
        kinds += type.__subclasses__(kind)

    def search() -> list[Any]:
        return [each for each in gc.get_referrers(*kinds) if type(each) in kinds and wanted(each)]

    if (found := search()) or gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        return found
    gc.unfreeze()
    try:
        return search()
    finally:
        gc.freeze()

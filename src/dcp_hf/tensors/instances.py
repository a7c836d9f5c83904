"""This module finds objects that a state dict does not lead to, through the garbage collector."""

import gc
from collections.abc import Iterable
from typing import Any


def instances_of(classes: Iterable[type]) -> list[Any]:
    """Returns the live instances of these Python classes, and of their subclasses."""
    kinds = list(classes)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    if not (found := _referring_to(kinds)) and gc.get_freeze_count():
        # The collector lists frozen objects only once they are unfrozen.
        gc.unfreeze()
        found = _referring_to(kinds)
        gc.freeze()
    return found


def _referring_to(kinds: list[type]) -> list[Any]:
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]

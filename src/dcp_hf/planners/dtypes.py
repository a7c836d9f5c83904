"""Which casts a load performs."""

from enum import Enum, auto

import torch

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Cast(Enum):
    EXACT = auto()
    # Rounds, and fails on a value that would become infinite.
    ROUNDED = auto()
    # Between integer types: fails on a value that would change.
    CHECKED = auto()
    # Would misread quantised codes, or integers, as weights.
    REFUSED = auto()


def cast_between(stored: torch.dtype, local: torch.dtype) -> Cast:
    if stored == local:
        return Cast.EXACT
    if stored in _FLOATS and local in _FLOATS:
        return Cast.EXACT if local.itemsize > stored.itemsize else Cast.ROUNDED
    if any(dtype.is_floating_point or dtype.is_complex for dtype in (stored, local)):
        return Cast.REFUSED
    return Cast.CHECKED

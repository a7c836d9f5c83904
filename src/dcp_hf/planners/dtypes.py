"""Which casts a load or a save performs."""

import math
from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto

import torch

from dcp_hf.catalog import FLOATS, TensorInfo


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
    if stored in FLOATS and local in FLOATS:
        return Cast.EXACT if local.itemsize > stored.itemsize else Cast.ROUNDED
    if any(dtype.is_floating_point or dtype.is_complex for dtype in (stored, local)):
        return Cast.REFUSED
    return Cast.CHECKED


def commonest_float(tensors: Iterable[TensorInfo]) -> torch.dtype | None:
    """The dtype of a model, as `config.json` states it."""
    elements: Counter[torch.dtype] = Counter()
    for (shape, dtype), count in Counter(tensors).items():
        if dtype in FLOATS:
            elements[dtype] += count * math.prod(shape)
    return max(elements, key=elements.__getitem__, default=None)

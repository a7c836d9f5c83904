"""Remembers how many rows of a Megatron embedding or head came from a checkpoint.

A load sets the remaining rows to zero. A later save can then tell rows that have been used for
added tokens from padding, which a model that was trained from scratch starts at random values.
"""

import torch
from torch.utils.weak import WeakIdKeyDictionary

_ROWS = WeakIdKeyDictionary()


def record_loaded_rows(parameter: torch.Tensor, rows: int) -> None:
    _ROWS[parameter] = rows


def loaded_rows(parameter: torch.Tensor) -> int:
    """Returns 0 for a parameter that this process has not loaded."""
    rows: int = _ROWS.get(parameter, 0)
    return rows

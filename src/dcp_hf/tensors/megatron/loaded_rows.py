"""This module remembers how many rows of a Megatron embedding or head a checkpoint filled.

A load sets the remaining rows to zero. A later save can then tell rows that have been used for
added tokens from padding, which a model that was trained from scratch starts at random values.
"""

import torch

# Kept on the parameter, as Megatron keeps its own facts. A weak reference to the parameter would
# make `torch.utils.swap_tensors` refuse it.
_ATTRIBUTE = "_dcp_hf_loaded_rows"


def record_loaded_rows(parameter: torch.Tensor, rows: int) -> None:
    """Notes on the parameter that a load has filled this many rows."""
    setattr(parameter, _ATTRIBUTE, rows)


def loaded_rows(parameter: torch.Tensor) -> int:
    """Returns the rows that a load has filled, or 0 if this process has not loaded it."""
    rows: int = getattr(parameter, _ATTRIBUTE, 0)
    return rows

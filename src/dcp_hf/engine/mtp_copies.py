"""Finds the MTP layers of a checkpoint whose embedding or head is their own, and not a duplicate.

A duplicate follows the live model when the rest of its layer is carried over from the source. A
tensor that differs from the model's is carried over with its layer.
"""

import math
from collections.abc import Iterable

from dcp_hf.engine.read import TensorReader
from dcp_hf.engine.ties import holds
from dcp_hf.families import MtpNames
from dcp_hf.pieces import Stored
from dcp_hf.planners.load.rank_plan import Tie
from dcp_hf.quant.decoded import Decoded
from dcp_hf.storage.checkpoint import Checkpoint

# A large embedding is compared in this many runs of rows, of about this many elements each.
_RUNS, _RUN_LENGTH = 8, 1 << 18
_BUDGET = 8 << 20


def own_copies(source: Checkpoint, naming: MtpNames, names: Iterable[str]) -> set[str]:
    """Returns those of `names` that differ in `source` from the embedding or head they repeat."""
    catalog, own = Decoded(source), set[str]()
    for name in names:
        if (original := naming.original(name)) is None or original not in catalog.names:
            continue
        first, second = (Stored(each, catalog.info(each).shape) for each in (original, name))
        transfer = TensorReader(source, _BUDGET)
        ties = (Tie(first, second, rows) for rows in _sampled_rows(first))
        if not all(holds(tie, catalog, transfer, _BUDGET) for tie in ties):
            own.add(name)
    return own


def _sampled_rows(tensor: Stored) -> list[range]:
    rows = tensor.shape[0] if tensor.shape else 1
    run = max(1, _RUN_LENGTH // max(1, math.prod(tensor.shape[1:])))
    if rows <= _RUNS * run:
        return [range(rows)]
    starts = (number * (rows - run) // (_RUNS - 1) for number in range(_RUNS))
    return [range(start, start + run) for start in starts]

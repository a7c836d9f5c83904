"""This module compares stored tensors that a model holds as one, such as an embedding and a head.

Both tensors are in a checkpoint here, so they are read and compared exactly. A save and a sync have
them in memory, spread over ranks, and compare checksums instead (see `checksums.py`).
"""

import math
from collections.abc import Iterable

import numpy as np
import torch

from dcp_hf.engine.buffers import BufferPool
from dcp_hf.engine.read import TensorReader, scan_reader
from dcp_hf.errors import Problems
from dcp_hf.families import MtpNames
from dcp_hf.pieces import Stored
from dcp_hf.planners.load.plan import Tie
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.storage.checkpoint import Checkpoint

_TIED = (
    "The model ties weights that differ in the checkpoint, so one would be lost. Build it untied:"
)

# An MTP layer's large embedding is compared in this many runs of rows, of about so many elements.
_SAMPLED_RUNS, _SAMPLED_RUN_LENGTH = 8, 1 << 18
_SAMPLING_BUDGET = 16 << 20


def check_ties(
    checkpoint: Checkpoint, catalog: DequantizedCatalog, ties: Iterable[Tie], budget: int
) -> TensorReader:
    """Raises if the tensors of a tie differ in its rows, which are those that this rank holds.

    The ties name tensors of `catalog`. It returns its reader, which has counted what was read.
    """
    reader, problems = scan_reader(checkpoint, budget), Problems()
    for tie in ties:
        if not _is_equal(tie, catalog, reader, budget):
            note_unequal(tie, problems)
    problems.raise_any()
    return reader


def distinct_mtp_tensors(
    source: Checkpoint,
    mtp: MtpNames,
    names: Iterable[str],
    catalog: DequantizedCatalog | None = None,
) -> set[str]:
    """Returns the MTP embeddings and heads among `names` that differ from the main model's.

    When an MTP layer is carried over from the source, a tensor that differs is carried over with
    it, while a mere duplicate follows the live model. `catalog` is that of `source`, if the caller
    has it already.
    """
    catalog, distinct = catalog or DequantizedCatalog(source), set[str]()
    reader = scan_reader(source, _SAMPLING_BUDGET)
    for name in names:
        if (original := mtp.original(name)) is None or original not in catalog.names:
            continue
        first, second = (Stored(each, catalog.info(each).shape) for each in (original, name))
        ties = (Tie(first, second, rows) for rows in _sampled_rows(first))
        if not all(_is_equal(tie, catalog, reader, _SAMPLING_BUDGET) for tie in ties):
            distinct.add(name)
    return distinct


def compared_elements(tie: Tie, catalog: DequantizedCatalog) -> tuple[torch.dtype, range]:
    """Returns the dtype in which a tie is compared, and which elements of the flattened tensors."""
    # One of the two may have been rounded, so both are read in the narrower dtype.
    dtype = min((catalog.info(name).dtype for name in _names(tie)), key=lambda each: each.itemsize)
    shape, width = tie.first.shape, math.prod(tie.first.shape[1:])
    return dtype, range(tie.rows.start * width, min(tie.rows.stop * width, math.prod(shape)))


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compares two vectors as bytes, so that a NaN equals itself."""
    one, other = one.view(torch.uint8), other.view(torch.uint8)
    # On the host, torch compares one element at a time.
    if one.is_cpu and other.is_cpu:
        return np.array_equal(one.numpy(), other.numpy())
    return torch.equal(one, other)


def note_unequal(tie: Tie, problems: Problems) -> None:
    """Adds to `problems` a tie whose tensors differ."""
    problems.add(tie.cause or _TIED, " and ".join(dict.fromkeys(_names(tie))))


def _is_equal(tie: Tie, catalog: DequantizedCatalog, reader: TensorReader, budget: int) -> bool:
    """Returns whether the tie's two tensors are equal in its rows, reading a tile at a time."""
    (first, second, _, _), (dtype, elements) = tie, compared_elements(tie, catalog)
    length = BufferPool(budget).for_scan_tiles(2) // dtype.itemsize
    tiles = (reader.tiles(expr, dtype, elements, length, catalog) for expr in (first, second))
    return first.shape == second.shape and all(map(same_bytes, *tiles))


def _names(tie: Tie) -> list[str]:
    return [next(expr.sources()).name for expr in (tie.first, tie.second)]


def _sampled_rows(tensor: Stored) -> list[range]:
    """Returns runs of rows that are spread evenly over a tensor, or all rows of a small one."""
    rows = tensor.shape[0] if tensor.shape else 1
    run = max(1, _SAMPLED_RUN_LENGTH // max(1, math.prod(tensor.shape[1:])))
    if rows <= _SAMPLED_RUNS * run:
        return [range(rows)]
    starts = (number * (rows - run) // (_SAMPLED_RUNS - 1) for number in range(_SAMPLED_RUNS))
    return [range(start, start + run) for start in starts]

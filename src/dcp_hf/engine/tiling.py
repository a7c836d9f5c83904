"""Reads a tensor of any size through one small buffer, however it is spread over files."""

import math
from collections import deque
from collections.abc import Iterable, Iterator

import torch

from dcp_hf.engine.read import TensorReader
from dcp_hf.engine.verifying import PartialSums, Verifier, combine
from dcp_hf.pieces import Expr, Stored, Window
from dcp_hf.quant.decoded import Decoded
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

# Large enough to keep several reads in flight, small enough to go unnoticed beside a model.
TILE_BYTES = 16 << 20


def read_tiles(
    transfer: TensorReader,
    expr: Expr,
    dtype: torch.dtype,
    elements: range,
    length: int,
    decoded: Decoded | None = None,
) -> Iterator[torch.Tensor]:
    """`elements` of the flattened tensor, `length` at a time. Each tile overwrites the last.

    `expr` is in the stored names, or else in those of `decoded`.
    """
    buffer = torch.empty(min(length, len(elements)), dtype=dtype, device="cpu")
    for start in elements[::length]:
        tile = buffer[: elements.stop - start]
        (window,) = Window.box([start], tile.shape, [1])
        copies = [Copy(*piece) for piece in expr.reshape([math.prod(expr.shape)]).pieces(window)]
        if decoded:
            copies = [copy.decoding(decoded) for copy in copies]
        transfer.fill(copies, LocalTensors.wrapping(tile))
        yield tile


def finish_verifying(checkpoint: Checkpoint, ranks: Iterable[PartialSums], budget: int) -> None:
    """Verifies every tensor that the ranks have read any of, and have not verified themselves."""
    verify_whole(checkpoint, combine(ranks), budget)


def verify_whole(checkpoint: Checkpoint, names: Iterable[str], budget: int) -> None:
    """Reads tensors only to verify them, because earlier reads overlapped or left gaps."""
    transfer = TensorReader(checkpoint, budget // 2, verifier=Verifier())
    for name in names:
        shape, dtype = checkpoint.info(name)
        length = min(TILE_BYTES, budget // 2) // dtype.itemsize
        deque(read_tiles(transfer, Stored(name, shape), dtype, range(math.prod(shape)), length), 0)

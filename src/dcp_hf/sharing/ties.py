"""This module compares tied tensors during a shared load, so that neither is read a second time.

Each tile of a tie is a staged tensor with two buffers. The load fills them as it fills any other,
and writing them back compares them.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from dcp_hf.engine.buffers import allocate
from dcp_hf.engine.read import flat_copies
from dcp_hf.engine.ties import compared_elements, note_unequal, same_bytes
from dcp_hf.errors import Problems
from dcp_hf.pieces import Shape
from dcp_hf.planners.load.plan import Tie
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensor, StagedTensor


@dataclass(frozen=True, eq=False, kw_only=True)
class _TieTile(StagedTensor):
    """A `_TieTile` takes `length` elements of two tensors. Its own gives the dtype and device."""

    length: int
    if_unequal: Callable[[], None]

    @property
    def shapes(self) -> list[Shape]:
        return [(self.length,)] * 2

    def read(self) -> list[torch.Tensor]:
        return [allocate(shape, self.tensor.dtype, self.tensor.device) for shape in self.shapes]

    def write(self, buffers: list[torch.Tensor]) -> None:
        if not same_bytes(*buffers):
            self.if_unequal()


def tie_tiles(
    catalog: DequantizedCatalog,
    ties: Iterable[Tie],
    problems: Problems,
    tile_bytes: int,
    device: torch.device,
) -> Iterator[tuple[LocalTensor, list[Copy]]]:
    """Yields each tile with the copies that fill it. Ties that fail are added to `problems`."""
    for tie in ties:
        if tie.first.shape != tie.second.shape:
            note_unequal(tie, problems)
            continue
        dtype, elements = compared_elements(tie, catalog)
        length, width = tile_bytes // dtype.itemsize, math.prod(tie.first.shape[1:]) or 1
        length = max(1, length // width * width or length)
        like, note = allocate(0, dtype, device), partial(note_unequal, tie, problems)
        for first in range(0, len(elements), length):
            tile = elements[first : first + length]
            copies = [
                copy._replace(slot=slot)
                for slot, expr in enumerate((tie.first, tie.second))
                for copy in flat_copies(expr, tile, catalog)
            ]
            yield _TieTile("tie", like, [], length=len(tile), if_unequal=note), copies

"""Checks that two tensors of which only one is sent, such as a tied head's, are equal.

Each is summed where it lies, with a weight for each position, so that the sum does not depend on
how it is sharded. Only the sums travel.
"""

from typing import NamedTuple

from dcp_hf.engine.buffers import BufferPool
from dcp_hf.engine.checksums import weighted_sum
from dcp_hf.errors import Problems
from dcp_hf.sync.ranks import Ranks
from dcp_hf.sync.sending import Shelf
from dcp_hf.tensors.copy import Copy

TIED = (
    "The receiver holds each of these pairs as one tensor, and the sender's differ, so one would "
    "be lost. Tie both sides alike, or for the factors of a fused layer, merge the adapter:"
)
UNEQUAL = (
    "The model has several tensors for each of these, and they differ. Tie them in the model, or "
    'untie them with config={"tie_word_embeddings": False}:'
)
# Leaves room in 64 bits to add up the terms of 65,536 ranks.
_MODULUS = 1 << 47


class Term(NamedTuple):
    """A part of the tensor that is sent (+1), or of the one that must equal it (-1)."""

    number: int
    sign: int
    held: Copy


class Witnesses(NamedTuple):
    """For every comparison, what to say and of whom if it fails; and this rank's terms."""

    comparisons: list[tuple[str, str]]
    terms: list[Term]

    def check(self, ranks: Ranks, shelf: Shelf | None, budget: int) -> None:
        if not self.comparisons:
            return
        sums, limit = [0] * len(self.comparisons), BufferPool(budget).for_sync().summed_elements
        with ranks.deferring():
            for number, sign, held in self.terms:
                assert shelf is not None
                sums[number] += sign * _sum(shelf, held, limit)
        ranks.agree()
        totals = ranks.total([each % _MODULUS for each in sums])
        problems = Problems()
        for comparison, total in zip(self.comparisons, totals, strict=True):
            if total % _MODULUS:
                problems.add(*comparison)
        problems.raise_any()


def _sum(shelf: Shelf, held: Copy, limit: int) -> int:
    total = 0
    for window in held.window.split(limit):
        values = shelf.tensors.read(held, window)
        # Stand-ins are in fp32, where the other tensor may not be.
        values = values.float() + held.shift if values.is_floating_point() else values
        total += weighted_sum(values, window)
    return total

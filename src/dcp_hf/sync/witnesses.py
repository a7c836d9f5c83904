"""Checks that two tensors of which only one is sent, such as a tied head's, are equal.

Each is summed where it lies, with a weight for each position, so that the sum does not depend on
how it is sharded. Only the sums travel.
"""

from typing import NamedTuple

import torch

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
_MIXER = 0x2545F4914F6CDD1D
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# The temporaries of a sum, for each element.
_BYTES = 48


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
        sums = [0] * len(self.comparisons)
        with ranks.deferring():
            for number, sign, held in self.terms:
                assert shelf is not None
                sums[number] += sign * _sum(shelf, held, max(1, budget // _BYTES))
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
        places = torch.tensor(window.start[0] + 1, device=values.device)
        for size, _, step, _ in window.axes:
            places = places[..., None] + step * torch.arange(size, device=values.device)
        places *= _MIXER
        places ^= places >> 29
        bits = values.view(_INTEGERS.get(values.element_size(), torch.int64))
        total += int(places.bitwise_or_(1).mul_(bits).sum())
    return total

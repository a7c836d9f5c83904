"""This module checks that two tensors are equal where only one is sent, as with a tied head.

Each rank sums the parts that it holds, with a weight for each position, so that the total does not
depend on how a tensor is sharded. Only the sums travel.
"""

from typing import NamedTuple

from dcp_hf.collectives.ranks import Ranks
from dcp_hf.engine.buffers import BufferPool
from dcp_hf.engine.checksums import weighted_sum
from dcp_hf.errors import Problems
from dcp_hf.sync.sending import SendTensors
from dcp_hf.tensors.copy import Copy

TIED = (
    "The receiver holds each of these pairs as one tensor, and the sender's differ, so one would "
    "be lost. Tie both sides alike, or for the factors of a fused layer, merge the adapter:"
)
UNEQUAL = (
    "The model has several tensors for each of these, and they differ. Tie them in the model, or "
    'untie them with config={"tie_word_embeddings": False}:'
)
# This leaves room in 64 bits to add up the terms of 65,536 ranks.
_MODULUS = 1 << 47


class ChecksumTerm(NamedTuple):
    """A `ChecksumTerm` is a part of a tensor that this rank adds to a comparison's sum."""

    # This is an index into `TieChecks.comparisons`.
    comparison: int
    # The sign is +1 for the tensor that is sent, and -1 for the one that must equal it.
    sign: int
    copy: Copy


class TieChecks(NamedTuple):
    """`TieChecks` lists the comparisons of all ranks, and this rank's terms in them."""

    # Each comparison is given as the heading of its error, and the names that the error lists.
    comparisons: list[tuple[str, str]]
    terms: list[ChecksumTerm]

    def check(self, ranks: Ranks, send_tensors: SendTensors | None, budget: int) -> None:
        """Raises on every rank if the terms of a comparison do not add up to zero."""
        if not self.comparisons:
            return
        sums, limit = [0] * len(self.comparisons), BufferPool(budget).for_sync().summed_elements
        with ranks.deferring_errors():
            for comparison, sign, copy in self.terms:
                assert send_tensors is not None
                sums[comparison] += sign * _checksum(send_tensors, copy, limit)
        ranks.raise_deferred()
        totals = ranks.total([each % _MODULUS for each in sums])
        problems = Problems()
        for (cause, names), total in zip(self.comparisons, totals, strict=True):
            if total % _MODULUS:
                problems.add(cause, names)
        problems.raise_any()


def _checksum(send_tensors: SendTensors, copy: Copy, limit: int) -> int:
    total = 0
    for window in copy.window.split(limit):
        values = send_tensors.read(copy, window)
        # A staging buffer may be in fp32 where the other tensor is not, so both are summed in fp32.
        values = values.float() + copy.shift if values.is_floating_point() else values
        total += weighted_sum(values, window)
    return total

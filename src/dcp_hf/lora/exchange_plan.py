"""Decides who stages which boxes of the factors for the ranks that want them in a merge."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from dcp_hf.errors import Error, listing
from dcp_hf.lora.merging import Key, covers, volume
from dcp_hf.lora.summary import LoraOptions, check_found, summaries_in
from dcp_hf.pieces import Box
from dcp_hf.planners.save.regions import LocalPlans
from dcp_hf.quant.weights import overlap

_UNCOVERED = (
    "The ranks' shards do not make up these factors. Every rank must call the save, with its whole "
    "state dict and without no_dist=True:"
)


class Loan(NamedTuple):
    """A box of a factor, in fp32, from byte `start` of what `rank` stages."""

    rank: int
    start: int
    box: Box

    @property
    def stop(self) -> int:
        return self.start + 4 * volume(self.box)


@dataclass
class Loans:
    """One rank's."""

    # In the order in which it stages them.
    lent: list[tuple[Key, Loan]] = field(default_factory=list)
    borrowed: dict[Key, list[Loan]] = field(default_factory=dict)


def plan_loans(lora: LoraOptions, local_plans: LocalPlans, world: int) -> list[Loans]:
    """A box is staged once, however many ranks have or want it."""
    loans, summaries = (
        [Loans() for _ in range(world)],
        summaries_in(local_plans),
    )
    if not lora.merge:
        return loans
    check_found(lora.adapter, (summary for summary, _ in summaries))
    holders = defaultdict[Key, dict[Box, int]](dict)
    for summary, ranks in summaries:
        for key, boxes in summary.needs.held.items():
            holders[key] = dict.fromkeys(boxes, ranks[0]) | holders[key]

    made: dict[tuple[Key, Box], Loan] = {}
    sizes, uncovered = Counter[int](), []
    for summary, ranks in summaries:
        for key, wanted in summary.needs.wanted.items():
            if not all(covers(holders[key], box) for box in wanted):
                uncovered.append(f"{key[1]} of {key[0]}")
            theirs = (box for box in holders[key] if box not in summary.needs.held[key])
            boxes = [box for box in theirs if any(overlap(box, each) for each in wanted)]
            for box in (box for box in boxes if (key, box) not in made):
                lender = holders[key][box]
                loan = made[key, box] = Loan(lender, sizes[lender], box)
                sizes[lender] = loan.stop
                loans[lender].lent.append((key, loan))
            for rank in ranks:
                loans[rank].borrowed[key] = [made[key, box] for box in boxes]
    if uncovered:
        raise Error(listing(_UNCOVERED, uncovered))
    return loans

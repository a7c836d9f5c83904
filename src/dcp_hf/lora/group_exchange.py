"""Passes LoRA factors between the sending ranks, where a merge needs more than a rank's own."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dcp_hf.lora.exchange_plan import plan_loans
from dcp_hf.lora.merging import Key, Merging, volume
from dcp_hf.lora.summary import LoraOptions
from dcp_hf.pieces import Box
from dcp_hf.planners.save.regions import LocalPlans
from dcp_hf.sync.ranks import Message, Ranks


class Errand(NamedTuple):
    """One message: these boxes in fp32, one after another."""

    lender: int
    borrower: int
    boxes: list[tuple[Key, Box]]


def errands(lora: LoraOptions, local_plans: LocalPlans, world: int) -> list[list[Errand]]:
    """By rank, those that it is either end of."""
    boxes: defaultdict[tuple[int, int], list[tuple[Key, Box]]] = defaultdict(list)
    for borrower, loans in enumerate(plan_loans(lora, local_plans, world)):
        for key, borrowed in loans.borrowed.items():
            for loan in borrowed:
                boxes[loan.rank, borrower].append((key, loan.box))
    found: list[list[Errand]] = [[] for _ in range(world)]
    for ends, each in boxes.items():
        for rank in ends:
            found[rank].append(Errand(*ends, each))
    return found


def prepare(ranks: Ranks, merging: Merging | None, own: Sequence[Errand]) -> list[Message]:
    """The merge may be read once the messages have passed."""
    if merging is None:
        return []
    messages, borrowed = [], defaultdict[Key, list[tuple[Box, torch.Tensor]]](list)
    for lender, borrower, boxes in own:
        sizes = [volume(box) for _, box in boxes]
        data = torch.empty(sum(sizes), dtype=torch.float32, device=ranks.device)
        for (key, box), flat in zip(boxes, data.split(sizes), strict=True):
            values = flat.view(*map(len, box))
            if lender == ranks.own:
                values.copy_(dict(merging.own(key))[box])
            else:
                borrowed[key].append((box, values))
        messages.append(Message(lender, borrower, data))
    merging.borrow = lambda key: borrowed.get(key, ())
    return messages

"""This module plans the exchanges of a merge: who sends each box that another rank lacks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dcp_hf.engine.exchange import ExchangePlan, SharedBox
from dcp_hf.errors import Error, listing
from dcp_hf.pieces import Box
from dcp_hf.quant.weights import overlap

# A factor goes by the name of the base weight that it is added to, and by "A", "B" or "M".
FactorKey = tuple[str, str]
# Under this kind, the boxes are those of the base weight, as outputs and inputs. What is sent for
# one is `squares_box`, which holds the sum of squares of each row.
NORMS = "The rows"

_UNCOVERED = (
    "The ranks' shards do not make up these factors. Every rank must call the save, with its whole "
    "state dict and without no_dist=True:"
)


class FactorBoxes(NamedTuple):
    """`FactorBoxes` tells the coordinator which parts of the factors a rank has and lacks."""

    held: dict[FactorKey, list[Box]]
    # These are the boxes that its merge needs, and that it does not hold in full.
    wanted: dict[FactorKey, list[Box]]


def plan_factor_exchange(
    replicas: Sequence[tuple[FactorBoxes, Sequence[int]]], world_size: int
) -> list[ExchangePlan]:
    """Returns each rank's part in the exchange, given each distinct set of boxes and its ranks.

    A box has one sender and one offset, however many ranks hold it or need it.
    """
    senders = defaultdict[FactorKey, dict[Box, int]](dict)
    for boxes, ranks in replicas:
        for key, held in boxes.held.items():
            senders[key] = dict.fromkeys(held, ranks[0]) | senders[key]

    plans = [ExchangePlan() for _ in range(world_size)]
    shared: dict[tuple[FactorKey, Box], SharedBox] = {}

    def share(key: FactorKey, box: Box) -> SharedBox:
        if (key, box) not in shared:
            sent = plans[sender := senders[key][box]].sent
            values = squares_box(box) if key[1] == NORMS else box
            sent.append(SharedBox(key, values, sender, sent[-1].stop if sent else 0))
            shared[key, box] = sent[-1]
        return shared[key, box]

    uncovered = []
    for boxes, ranks in replicas:
        for key, wanted in boxes.wanted.items():
            if not all(covers(senders[key], box) for box in wanted):
                uncovered.append(f"{key[1]} of {key[0]}")
            lacking = (box for box in senders[key] if box not in boxes.held[key])
            received = [share(key, b) for b in lacking if any(overlap(b, w) for w in wanted)]
            for rank in ranks:
                plans[rank].received[key] = received
    if uncovered:
        raise Error(listing(_UNCOVERED, uncovered))
    return plans


def squares_box(box: Box) -> Box:
    """Returns the box that stands for a box of a base weight, once each of its rows is summed."""
    return box[0], box[1][:1]


def covers(boxes: Iterable[Box], whole: Box) -> bool:
    """Returns whether the boxes cover `whole`. They must be equal or disjoint, as shards are."""
    parts = filter(None, (overlap(box, whole) for box in set(boxes)))
    return sum(map(_volume, parts)) == _volume(whole)


def _volume(box: Box) -> int:
    return math.prod(map(len, box))

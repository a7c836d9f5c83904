"""The leader's view of all senders: the HF tensors that they make up, and who has which part."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.engine.exchange import ExchangePlan, add_receivers
from dcp_hf.pieces import Expr, Window, contiguous_strides
from dcp_hf.planners.save.global_plan import GlobalSavePlan
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.regions import LocalPlans, LocalSavePlan
from dcp_hf.planners.save.replicas import ReplicaMap
from dcp_hf.saving import planning
from dcp_hf.sync.overlaps import overlaps, reversed_window
from dcp_hf.sync.sending import Bid
from dcp_hf.sync.witnesses import TIED, UNEQUAL, Term, Witnesses
from dcp_hf.tensors.copy import Copy

# One part of a tensor: the ranks that have it, and where.
Replicas = dict[int, Copy]


class Supply:
    """Proves, as a save does, that the parts make up each tensor exactly once.

    `in_use` is how many rows of the embedding and head are known to be tokens'.
    """

    def __init__(
        self, options: SaveOptions, bids: Sequence[Bid | None], hosts: Sequence[str], in_use: int
    ) -> None:
        self._bids = {rank: bid for rank, bid in enumerate(bids) if bid}
        planning.check_same_options({rank: bid.digest for rank, bid in self._bids.items()})
        alike: defaultdict[int, list[int]] = defaultdict(list)
        for rank, bid in self._bids.items():
            alike[id(bid)].append(rank)
        local_plans: LocalPlans = [(self._bids[r[0]].local_plan, r) for r in alike.values()]
        padded = any(local_plan.extra_rows for local_plan, _ in local_plans)
        tokenizers = planning.tokenizer_sizes(options) if padded else []
        local_plans = planning.settle_regions(options, local_plans, in_use, tokenizers)
        for local_plan, ranks in local_plans:
            self._bids |= dict.fromkeys(ranks, _settled(self._bids[ranks[0]], local_plan))
        # How many rows are sent, if that is more than the config counts.
        self.vocab_size = local_plans[0][0].summary.vocab_size
        self._hosts, self._load = hosts, [0] * len(hosts)

        add_receivers(factors := planning.plan_factors(options, local_plans, len(hosts)))
        # Each rank's part in the exchange of LoRA factors, if there is a merge.
        self.factors: Sequence[ExchangePlan | None] = factors or [None] * len(hosts)
        contents, stock = _contents(options, local_plans, hosts), ReplicaMap(local_plans)
        self.config = contents.config
        # Those that the options asks to have quantized.
        self.weights = {e.weight.name: e.weight for es in contents.encodings.values() for e in es}
        # Tensors whose values are computed on the way out, and so have more bits than their dtype.
        self.computed = {name for ranks in alike.values() for name in self._bids[ranks[0]].computed}
        # As values, layer by layer.
        self.tensors: dict[str, TensorInfo] = {}
        for name in sorted(stock.tensors, key=_naturally):
            info = stock.tensors[name]
            if name not in self.weights:
                info = contents.tensors[name]
            elif name in self.computed:
                info = info._replace(dtype=torch.promote_types(info.dtype, torch.float32))
            self.tensors[name] = info

        self.parts: dict[str, list[Replicas]] = {}
        self.witnesses = [Witnesses([], []) for _ in hosts]
        for name in self.tensors:
            first, *others = (
                [
                    {
                        r: self._bids[r].copies[n]
                        for ranks, n in holders
                        if n is not None
                        for r in ranks
                    }
                    for _, holders in parts
                ]
                for _, parts in stock.coverings(name)
            )
            self.parts[name] = first
            for other in others:
                self._witness(UNEQUAL, name, _any_replicas(first), _any_replicas(other))

    def choose(self, part: Replicas, receiver: int | None, size: int) -> int:
        """The receiver itself; else the least busy replica, on the receiver's host if any is."""
        if receiver is not None and receiver in part:
            return receiver
        hosts, load = self._hosts, self._load
        near = None if receiver is None else hosts[receiver]
        sender = min(part, key=lambda rank: (hosts[rank] != near, load[rank]))
        load[sender] += size
        return sender

    def compare(self, first: Expr, second: Expr) -> None:
        """Has each step check two tensors that a receiver holds as one."""
        names = " and ".join(next(expr.sources()).name for expr in (first, second))
        self._witness(TIED, names, *map(self._spelled, (first, second)))

    def _spelled(self, expr: Expr) -> list[tuple[int, Copy]]:
        """The parts, with windows onto the flattened expression."""
        whole = Window.box([0] * len(expr.shape), expr.shape, contiguous_strides(expr.shape))
        return [
            (rank, held._replace(window=reversed_window(overlap).flat((1,))))
            for stored, wanted in (piece for window in whole for piece in expr.pieces(window))
            if stored
            for rank, held in _any_replicas(self.parts[stored.name])
            for overlap in overlaps(stored.shape, held.window, wanted)
        ]

    def _witness(
        self, cause: str, label: str, first: list[tuple[int, Copy]], second: list[tuple[int, Copy]]
    ) -> None:
        if _memory(first) == _memory(second):
            return
        number = len(self.witnesses[0].comparisons)
        for each in self.witnesses:
            each.comparisons.append((cause, label))
        for sign, parts in ((1, first), (-1, second)):
            for rank, held in parts:
                self.witnesses[rank].terms.append(Term(number, sign, held))


def _settled(bid: Bid, local_plan: LocalSavePlan) -> Bid:
    """Returns the bid with its windows onto extra rows cut to those that `inventory` keeps."""
    held = list(bid.copies)
    for number in local_plan.extra_rows:
        (window,) = held[number].window.clip(0, 0, local_plan.regions[number].view.last + 1)
        held[number] = held[number]._replace(window=window)
    return bid._replace(local_plan=local_plan, copies=held)


def _memory(parts: list[tuple[int, Copy]]) -> set[tuple[int, Copy]]:
    """Returns the memory that the parts come from, whichever stored tensor they are of."""
    return {(rank, copy._replace(stored=None)) for rank, copy in parts}


def _any_replicas(parts: list[Replicas]) -> list[tuple[int, Copy]]:
    return [next(iter(part.items())) for part in parts]


def _contents(
    options: SaveOptions, local_plans: LocalPlans, hosts: Sequence[str]
) -> GlobalSavePlan:
    """Returns the global plan of a save of the same tensors, which makes all the checks."""
    if options.source and options.drop and not planning.saves_adapter(options):
        # What is not sent stays as the receiver has it, so the config still describes it.
        names = options.source.names
        local_plans = [
            (replace(plan, dropped=[name for name in plan.dropped if name not in names]), ranks)
            for plan, ranks in local_plans
        ]
        options = replace(options, carry=options.drop, drop=())
    return planning.plan_global(options, local_plans, hosts)


def _naturally(name: str) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]

"""The leader's view of all senders: the HF tensors that they make up, and who has which part."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from dcp_hf.catalog import TensorInfo
from dcp_hf.errors import Error, listing
from dcp_hf.pieces import Expr, Window, contiguous_strides
from dcp_hf.planners.blueprint import Recipe
from dcp_hf.planners.contents import Contents, plan_contents
from dcp_hf.planners.lora.contents import plan_adapter_contents
from dcp_hf.planners.offers import Inventory
from dcp_hf.planners.sharing import Stock
from dcp_hf.planners.vocabulary import Inventories, with_added_tokens
from dcp_hf.storage.saving.extras import tokenizer_sizes, without_own_copies
from dcp_hf.storage.saving.template import Template
from dcp_hf.sync import lending
from dcp_hf.sync.overlaps import overlaps, reversed_window
from dcp_hf.sync.sending import Bid, Held
from dcp_hf.sync.witnesses import TIED, UNEQUAL, Term, Witnesses

# One part of a tensor: the ranks that have it, and where.
Replicas = dict[int, Held]

_DISAGREEING = (
    "These ranks send with another source, config, dtype, quantize, drop or adapter than the first "
    "sending rank. Give all the same:"
)


class Supply:
    """Proves, as a save does, that the parts make up each tensor exactly once.

    `in_use` is how many rows of the embedding and head are known to be tokens'.
    """

    def __init__(
        self, template: Template, bids: Sequence[Bid | None], hosts: Sequence[str], in_use: int
    ) -> None:
        recipe, self._bids = template.recipe, {rank: bid for rank, bid in enumerate(bids) if bid}
        digest = next(iter(self._bids.values())).digest
        if odd := [f"rank {rank}" for rank, bid in self._bids.items() if bid.digest != digest]:
            raise Error(listing(_DISAGREEING, odd))
        alike: defaultdict[int, list[int]] = defaultdict(list)
        for rank, bid in self._bids.items():
            alike[id(bid)].append(rank)
        inventories: Inventories = [(self._bids[r[0]].inventory, r) for r in alike.values()]
        padded = any(inventory.extra for inventory, _ in inventories)
        tokens = tokenizer_sizes(template) if padded else []
        inventories = without_own_copies(template, inventories)
        inventories = with_added_tokens(recipe, inventories, in_use, tokens)
        for inventory, ranks in inventories:
            self._bids |= dict.fromkeys(ranks, _settled(self._bids[ranks[0]], inventory))
        # How many rows are sent, if that is more than the config counts.
        self.vocab_size = inventories[0][0].survey.vocab_size
        self._hosts, self._load = hosts, [0] * len(hosts)

        self.errands = lending.errands(recipe, inventories, len(hosts))
        contents, stock = _contents(recipe, inventories, hosts), Stock(inventories)
        self.config = contents.config
        # Those that the recipe asks to have quantised.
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
                        r: self._bids[r].held[n]
                        for ranks, n in holders
                        if n is not None
                        for r in ranks
                    }
                    for _, holders in parts
                ]
                for _, parts in stock.versions(name)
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

    def _spelled(self, expr: Expr) -> list[tuple[int, Held]]:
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
        self, cause: str, label: str, first: list[tuple[int, Held]], second: list[tuple[int, Held]]
    ) -> None:
        if set(first) == set(second):
            return
        number = len(self.witnesses[0].comparisons)
        for each in self.witnesses:
            each.comparisons.append((cause, label))
        for sign, parts in ((1, first), (-1, second)):
            for rank, held in parts:
                self.witnesses[rank].terms.append(Term(number, sign, held))


def _settled(bid: Bid, inventory: Inventory) -> Bid:
    """Returns the bid with its windows onto extra rows cut to those that `inventory` keeps."""
    held = list(bid.held)
    for number in inventory.extra:
        (window,) = held[number].window.clip(0, 0, inventory.offers[number].view.last + 1)
        held[number] = held[number]._replace(window=window)
    return bid._replace(inventory=inventory, held=held)


def _any_replicas(parts: list[Replicas]) -> list[tuple[int, Held]]:
    return [next(iter(part.items())) for part in parts]


def _contents(
    recipe: Recipe, inventories: Sequence[tuple[Inventory, Sequence[int]]], hosts: Sequence[str]
) -> Contents:
    """Those of a save, which makes all the checks."""
    if recipe.lora.alone:
        return plan_adapter_contents(recipe, inventories, hosts)
    names = recipe.source.names if recipe.source else {}
    if recipe.source:
        # What is not sent stays as the receiver has it, so the config still describes it.
        recipe = replace(recipe, carry=recipe.drop, drop=())
    valued = [
        (each._replace(dropped=[n for n in each.dropped if n not in names]), ranks)
        for each, ranks in inventories
    ]
    return plan_contents(recipe, valued, hosts)


def _naturally(name: str) -> list[tuple[str, int]]:
    return [(text, int(digits or -1)) for text, digits in re.findall(r"([^0-9]*)([0-9]*)", name)]

"""One rank's sending side: what it could supply, as a save would offer it, and the values."""

import socket
from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from dcp_hf.errors import Error, listing
from dcp_hf.layouts.lora.merging import Merging
from dcp_hf.layouts.megatron.gathers import check_gathered
from dcp_hf.layouts.outline import Items
from dcp_hf.layouts.targets import Target, local_view, wait_for_devices
from dcp_hf.pieces import Window
from dcp_hf.planners.blueprint import Recipe
from dcp_hf.planners.lora.stock import MergedStock, stocktaker_for
from dcp_hf.planners.offers import EXTRA, Draw, Inventory, Offer
from dcp_hf.planners.save import HFSavePlanner, HFStorageMeta
from dcp_hf.storage.reader import source_reader
from dcp_hf.storage.saving.samples import Samples, keys_of, take_samples
from dcp_hf.storage.saving.settings import Overrides, check_quantize, parse_dtype
from dcp_hf.storage.saving.template import Template
from dcp_hf.storage.transfer import check_allocated
from dcp_hf.sync.whereabouts import CHANGED, State, Whereabouts, items_of

_PACKED = (
    "The state dict holds these weights as the source's packed codes, which are not sent. Load the "
    "model in a floating-point dtype, or name them in HFSavePlanner(drop=[...]):"
)


class Held(NamedTuple):
    """A `Draw` without its tensor: `target` is a number."""

    target: int
    slot: int
    window: Window
    shift: float


class Bid(NamedTuple):
    """From a sending rank to the leader. Replicas' are equal."""

    # Of the options that all senders must share.
    digest: bytes
    inventory: Inventory
    # For each of its offers.
    held: list[Held]
    # The tensors that it dequantises, or merges an adapter into.
    computed: list[str]


class Shelf:
    """The sending side's memory, for one step."""

    def __init__(self, targets: list[Target], merging: Merging | None) -> None:
        check_allocated(targets)
        # The optimizer's kernels may still be queued, on any stream.
        wait_for_devices(target.tensor for target in targets)
        self.targets, self.merging = targets, merging
        # An expert's tensors are neighbours in the order of names, and come from two parameters.
        self._copies = lru_cache(maxsize=2)(_split)

    def view(self, target: int, slot: int, window: Window) -> torch.Tensor:
        """The buffer's side of the window."""
        held = self.targets[target]
        return local_view(self._copies(held)[slot] if held.staging else held.tensor, window)


class Sender:
    """Keeps no tensor."""

    def __init__(
        self,
        planner: HFSavePlanner | None,
        source: Any,
        config: object,
        group_size: int,
        dtype: torch.dtype | str | None = None,
        quantize: str | None = None,
    ) -> None:
        if not isinstance(planner, HFSavePlanner | None):
            raise Error(f"The sending side takes an HFSavePlanner, not a {type(planner).__name__}.")
        if planner and planner.carry:
            raise Error(
                "carry copies from the source's files, and a sync sends only what the model holds. "
                "Name those tensors in drop instead."
            )
        check_quantize(quantize, source)
        reader = source_reader(source)
        self._template = partial(
            Template, reader, Overrides.of(config), parse_dtype(dtype), quantize
        )
        self._planner, self._group_size = planner, group_size
        self.bid: Bid
        self.template: Template
        # How many rows of the embedding or head this rank has loaded from a checkpoint.
        self.loaded_rows = 0
        self._keys: list[int]
        self._whereabouts: Whereabouts

    @property
    def recipe(self) -> Recipe:
        return self.template.recipe

    def plan(self, state: State) -> None:
        """Needs no tensor's data."""
        targets, _ = self._adopt(state)
        self.loaded_rows = max((target.loaded_rows for target in targets), default=0)
        self._whereabouts = Whereabouts(items_of(state), targets)

    def shelf(self, state: State) -> Shelf:
        items, merging = items_of(state), None
        check_gathered((value for _, value in items), self.recipe.model)
        if (
            self.recipe.lora.adapter
            or (targets := self._whereabouts.find(items, self.recipe.model)) is None
        ):
            # An adapter's scaling is not in the state dict, and may have changed too.
            _, bid, targets, merging = self._take(state)
            if bid != self.bid:
                raise Error(CHANGED.format("The sending state dict"))
        return Shelf(targets, merging)

    def once(self, state: State) -> Shelf:
        """`plan` and `shelf` in one pass, for a single step."""
        targets, merging = self._adopt(state)
        check_gathered((value for _, value in items_of(state)), self.recipe.model)
        return Shelf(targets, merging)

    def samples(self, shelf: Shelf) -> Samples:
        """Returns the samples by which the leader compares replicas and finds added tokens."""
        draws = [Draw(shelf.targets[h.target], h.slot, h.window, h.shift) for h in self.bid.held]
        return take_samples(self.bid.inventory, self._keys, draws, shelf.merging)

    def _adopt(self, state: State) -> tuple[list[Target], Merging | None]:
        self.template, self.bid, targets, merging = self._take(state)
        self._keys = keys_of(self.bid.inventory) if self._group_size > 1 else []
        return targets, merging

    def _take(self, state: State) -> tuple[Template, Bid, list[Target], Merging | None]:
        items, options = self._request(state)
        template = self._template({**options, "writes_config": False})
        recipe = template.recipe
        stocktaker = stocktaker_for(recipe, items)
        inventory, draws = stocktaker.take(items)
        if packed := [name for name, form in inventory.coded.items() if form is None]:
            raise Error(listing(_PACKED, packed))
        kept = _values_once(inventory.offers, draws)
        targets = {_memory(draw.target): draw.target for _, draw in kept}
        numbers = {memory: number for number, memory in enumerate(targets)}
        held = [Held(numbers[_memory(d.target)], d.slot, d.window, d.shift) for _, d in kept]
        computed = {offer.name for offer, d in kept if d.target.staging and d.target.staging.lossy}
        offers = [offer for offer, _ in kept]
        extra = [number for number, offer in enumerate(offers) if offer.part]
        inventory = inventory._replace(offers=offers, coded={}, stored={}, extra=extra)
        bid = Bid(template.digest, inventory, held, sorted(computed))
        merging = stocktaker.merging if isinstance(stocktaker, MergedStock) else None
        if merging:
            # They refer back to it, and the cycle would pin the model's memory until a collection.
            merging.targets = []
        return template, bid, list(targets.values()), merging

    def _request(self, state: State) -> tuple[Items, dict[str, Any]]:
        if self._planner is None:
            return items_of(state), {}
        self._planner.set_up_planner(dict(state), HFStorageMeta())
        request = self._planner.create_local_plan().planner_data
        return request.items, request.options


def host() -> str:
    """Only a preference among replicas rests on it."""
    return socket.gethostname()


def _values_once(offers: list[Offer], draws: list[Draw]) -> list[tuple[Offer, Draw]]:
    """Without FP8 codes and scales, and without the second name of tied memory."""
    seen: defaultdict[Hashable, set[str]] = defaultdict(set)
    kept = []
    for offer, draw in zip(offers, draws, strict=True):
        names = seen[_memory(draw.target), draw.slot, draw.window, draw.shift, offer.spare]
        if offer.part in ("", *EXTRA) and offer.name not in names:
            names.add(offer.name)
            kept.append((offer, draw))
    return kept


def _memory(target: Target) -> Hashable:
    return target if target.staging else (target.identity, target.tensor.dtype)


def _split(target: Target) -> list[torch.Tensor]:
    assert target.staging is not None
    return target.staging.split()

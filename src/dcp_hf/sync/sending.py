"""One rank's sending side: what it could supply, as a save would offer it, and the values."""

import socket
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dcp_hf.dcp.reader import source_reader
from dcp_hf.dcp.save_planner import HFSavePlanner, with_planner_options
from dcp_hf.engine.buffers import wait_for_devices
from dcp_hf.engine.exchange import ExchangePlan
from dcp_hf.engine.samples import Samples, keys_of, take_samples
from dcp_hf.errors import Error, listing
from dcp_hf.lora.merge import Merge
from dcp_hf.planners.save.options import SaveOptions, parse_save_options
from dcp_hf.planners.save.regions import EXTRA_ROWS, LocalSavePlan, Region
from dcp_hf.saving.planning import options_digest, plan_local
from dcp_hf.state_dict.megatron import check_gathered
from dcp_hf.state_dict.signature import Signature
from dcp_hf.sync.ranks import Message, Ranks
from dcp_hf.sync.whereabouts import CHANGED, State, items_of
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import (
    LocalTensor,
    LocalTensors,
    check_allocated,
)

_PACKED = (
    "The state dict holds these weights as the source's packed codes, which are not sent. Load the "
    "model in a floating-point dtype, or name them in HFSavePlanner(drop=[...]):"
)


class Bid(NamedTuple):
    """From a sending rank to the leader. Replicas' are equal."""

    # Of the options that all senders must share.
    digest: bytes
    local_plan: LocalSavePlan
    # For each of its offers.
    copies: list[Copy]
    # The tensors that it dequantizes, or merges an adapter into.
    computed: list[str]


class Shelf(NamedTuple):
    """The sending side's memory, for one step."""

    tensors: LocalTensors
    merge: Merge | None

    def factor_messages(self, ranks: Ranks, plan: ExchangePlan | None) -> list[Message]:
        """Returns the messages of LoRA factors that must pass before a merged tensor is read."""
        if self.merge is None or plan is None:
            return []
        messages = self.merge.exchange_through_group(plan, ranks.own, ranks.device)
        return [Message(*message) for message in messages]


def _ready(tensors: LocalTensors, merge: Merge | None) -> Shelf:
    check_allocated(tensors)
    # The optimizer's kernels may still be queued, on any stream.
    wait_for_devices(local.tensor for local in tensors)
    return Shelf(tensors, merge)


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
        self._source = source_reader(source)
        self._arguments = parse_save_options(
            has_source=source is not None, config=config, dtype=dtype, quantize=quantize
        )
        self._planner, self._group_size = planner, group_size
        self.bid: Bid
        self.options: SaveOptions
        # How many rows of the embedding or head this rank has loaded from a checkpoint.
        self.loaded_rows = 0
        self._keys: list[int]

    def plan(self, state: State) -> None:
        """Needs no tensor's data."""
        local_tensors, _ = self._adopt(state)
        self.loaded_rows = max((local.loaded_rows for local in local_tensors), default=0)
        signature = Signature(items_of(state))
        self._form, self._places = signature.form, signature.places(local_tensors)

    def shelf(self, state: State) -> Shelf:
        items = items_of(state)
        check_gathered((value for _, value in items), self.options.model)
        # An adapter's scaling is not in the state dict, and may have changed too.
        if self._places is not None and not (self._planner and self._planner.adapter):
            signature = Signature(items, self.options.model)
            if signature.form == self._form:
                return _ready(signature.tensors_at(self._places), None)
        _, bid, local_tensors, merge = self._take(state)
        if bid != self.bid:
            raise Error(CHANGED.format("The sending state dict"))
        return _ready(local_tensors, merge)

    def once(self, state: State) -> Shelf:
        """`plan` and `shelf` in one pass, for a single step."""
        local_tensors, merge = self._adopt(state)
        check_gathered((value for _, value in items_of(state)), self.options.model)
        return _ready(local_tensors, merge)

    def samples(self, shelf: Shelf) -> Samples:
        """Returns the samples by which the leader compares replicas and finds added tokens."""
        factors = shelf.merge.local_factors() if shelf.merge else ()
        return take_samples(
            self.bid.local_plan, self._keys, self.bid.copies, shelf.tensors, factors
        )

    def _adopt(self, state: State) -> tuple[LocalTensors, Merge | None]:
        self.options, self.bid, local_tensors, merge = self._take(state)
        self._keys = keys_of(self.bid.local_plan) if self._group_size > 1 else []
        return local_tensors, merge

    def _take(self, state: State) -> tuple[SaveOptions, Bid, LocalTensors, Merge | None]:
        items = items_of(state)
        checkpoint = self._source._open_as_source() if self._source else None
        options = replace(self._arguments, checkpoint=checkpoint, writes_config=False)
        if self._planner:
            options = with_planner_options(options, self._planner, items)
        local_plan, copies, tensors, merge = plan_local(options, items)
        if packed := [name for name, form in local_plan.quantized.items() if form is None]:
            raise Error(listing(_PACKED, packed))
        kept = _values_once(local_plan.regions, copies, tensors)
        distinct = {_memory(tensors[copy.tensor]): tensors[copy.tensor] for _, copy in kept}
        numbers = {memory: number for number, memory in enumerate(distinct)}
        held = [copy._replace(tensor=numbers[_memory(tensors[copy.tensor])]) for _, copy in kept]
        computed = {offer.name for offer, copy in kept if tensors[copy.tensor].computed}
        regions = [offer for offer, _ in kept]
        extra = [number for number, offer in enumerate(regions) if offer.kind]
        local_plan = replace(local_plan, regions=regions, quantized={}, stored={}, extra_rows=extra)
        bid = Bid(options_digest(options), local_plan, held, sorted(computed))
        return options, bid, LocalTensors(distinct.values()), merge


def host() -> str:
    """Only a preference among replicas rests on it."""
    return socket.gethostname()


def _values_once(
    regions: list[Region], copies: list[Copy], tensors: LocalTensors
) -> list[tuple[Region, Copy]]:
    """Without FP8 codes and scales, and without the second name of tied memory."""
    seen: defaultdict[Hashable, set[str]] = defaultdict(set)
    kept = []
    for offer, copy in zip(regions, copies, strict=True):
        names = seen[
            _memory(tensors[copy.tensor]), copy.slot, copy.window, copy.shift, offer.fallback
        ]
        if offer.kind in ("", *EXTRA_ROWS) and offer.name not in names:
            names.add(offer.name)
            kept.append((offer, copy))
    return kept


def _memory(local: LocalTensor) -> Hashable:
    return local if local.staged else (local.identity, local.tensor.dtype)

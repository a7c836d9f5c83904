"""This module plans one rank's sending side as a save, and finds its tensors at each step."""

import socket
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dcp_hf.collectives.ranks import Message, Ranks
from dcp_hf.dcp.reader import source_reader
from dcp_hf.dcp.save_planner import HFSavePlanner, items_without_dcp, with_planner_options
from dcp_hf.engine.carried import SourceReader
from dcp_hf.engine.devices import wait_for_devices
from dcp_hf.engine.exchange import ExchangePlan
from dcp_hf.engine.samples import Samples, keys_of, take_samples
from dcp_hf.errors import Error, listing
from dcp_hf.lora.merge import Merge
from dcp_hf.pieces import Window
from dcp_hf.planners.save.options import SaveOptions, parse_save_options
from dcp_hf.planners.save.regions import EXTRA_ROWS, LocalSavePlan, Region
from dcp_hf.saving.planning import options_digest, plan_local
from dcp_hf.saving.unstacking import with_source
from dcp_hf.state_dict.megatron import check_gathered
from dcp_hf.state_dict.signature import Items, Signature
from dcp_hf.sync.quantized import ENCODED, EncodingPlan, SendQuantizer
from dcp_hf.sync.state import CHANGED, State
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import (
    LocalTensor,
    LocalTensors,
    check_allocated,
)

_PACKED = (
    "The state dict holds these weights as the source's packed quantized data, which is not sent. "
    "Load the model in a floating-point dtype, or name them in HFSavePlanner(drop=[...]):"
)


class SendPlan(NamedTuple):
    """A `SendPlan` tells the coordinator what one rank can send. Replicas' plans are equal."""

    # This is a digest of the options that all senders must share.
    digest: bytes
    local_plan: LocalSavePlan
    # There is one copy for each region of `local_plan`.
    copies: list[Copy]
    # The rank dequantizes these stored tensors, or merges an adapter into them.
    computed: list[str]


class SendTensors(NamedTuple):
    """`SendTensors` has the tensors that a `SendPlan`'s copies refer to, for one step."""

    local: LocalTensors
    # This is set if a LoRA adapter is merged into the weights as they are read.
    merge: Merge | None
    # `with_quantizer` sets this if the rank quantizes weights.
    quantizer: SendQuantizer | None = None

    def read(self, copy: Copy, window: Window | None = None) -> torch.Tensor:
        """Returns what a copy sends, or `window` of it. The next call may overwrite that."""
        if copy.tensor != ENCODED:
            return self.local.read(copy, window)
        assert self.quantizer is not None and copy.stored is not None
        return self.quantizer.read(copy.stored, (window or copy.window).local)

    def factor_messages(self, ranks: Ranks, plan: ExchangePlan | None) -> list[Message]:
        """Returns the messages of LoRA factors that must pass before a merged tensor is read."""
        if self.merge is None or plan is None:
            return []
        messages = self.merge.exchange_through_group(plan, ranks.own, ranks.device)
        return [Message(*message) for message in messages]


def exchange_norms(ranks: Ranks, tensors: SendTensors | None, plan: ExchangePlan | None) -> None:
    """Passes the parts of DoRA's norms, once the factors have passed. All ranks must call this."""
    if plan and plan.then:
        messages = ranks.run_step(
            lambda: tensors.factor_messages(ranks, plan.then) if tensors else []
        )
        with ranks.exchanging(messages):
            pass


def _ready_to_send(tensors: LocalTensors, merge: Merge | None) -> SendTensors:
    """Returns the tensors once they are known to have memory, and their values are final."""
    check_allocated(tensors)
    # The optimizer's kernels may still be queued, on any stream.
    wait_for_devices(local.tensor for local in tensors)
    return SendTensors(tensors, merge)


class Sender:
    """A `Sender` is one rank's sending side. It keeps its plan, but none of the model's tensors."""

    def __init__(
        self,
        planner: HFSavePlanner | None,
        source: Any,
        config: object,
        group_size: int,
        dtype: torch.dtype | str | None = None,
        quantize: str | None = None,
        *,
        is_coordinator: bool,
    ) -> None:
        if not isinstance(planner, HFSavePlanner | None):
            raise Error(f"The sending side takes an HFSavePlanner, not a {type(planner).__name__}.")
        self._source = source_reader(source)
        self._arguments = parse_save_options(
            has_source=source is not None, config=config, dtype=dtype, quantize=quantize
        )
        self._planner, self._group_size = planner, group_size
        self._is_coordinator = is_coordinator
        self.plan: SendPlan
        self.options: SaveOptions
        # This rank has loaded this many rows of the embedding or head from a checkpoint.
        self.loaded_rows = 0
        self._keys: list[int]

    def make_plan(self, state: State) -> None:
        """Sets `plan` and `options`. It reads no tensor data, so meta tensors will do."""
        planner, items = self._items_of(state)
        local_tensors, _ = self._set_plan(planner, items)
        self._planned_with = _arguments_of(planner)
        self.loaded_rows = max((local.loaded_rows for local in local_tensors), default=0)
        signature = Signature(items)
        self._form, self._places = signature.form, signature.places(local_tensors)

    def find_tensors(self, state: State) -> SendTensors:
        """Returns the plan's tensors in this step's state dict, or raises if the plan does not fit.

        It plans again only if the state dict's signature cannot show that the plan still holds.
        """
        planner, items = self._items_of(state)
        check_gathered((value for _, value in items), self.options.model)
        # An adapter's scaling is not in the state dict, and may have changed too.
        comparable = _arguments_of(planner) == self._planned_with and not (
            planner and planner.adapter
        )
        if self._places is not None and comparable:
            signature = Signature(items, self.options.model)
            if signature.form == self._form:
                return _ready_to_send(signature.tensors_at(self._places), None)
        _, send_plan, local_tensors, merge = self._plan_save(planner, items)
        if send_plan != self.plan:
            raise Error(CHANGED.format("The sending state dict"))
        return _ready_to_send(local_tensors, merge)

    def plan_and_find_tensors(self, state: State) -> SendTensors:
        """Does `make_plan` and `find_tensors` in one pass, for a plan that is used only once."""
        planner, items = self._items_of(state)
        local_tensors, merge = self._set_plan(planner, items)
        check_gathered((value for _, value in items), self.options.model)
        return _ready_to_send(local_tensors, merge)

    def samples(self, send_tensors: SendTensors) -> Samples:
        """Returns the samples by which the coordinator checks replicas and added tokens."""
        factors = send_tensors.merge.local_factors() if send_tensors.merge else ()
        return take_samples(
            self.plan.local_plan, self._keys, self.plan.copies, send_tensors.local, factors
        )

    def quantizer(
        self, ranks: Ranks, plan: EncodingPlan, send_tensors: SendTensors, budget: int
    ) -> SendQuantizer:
        """Returns this step's quantizer, which has read what it shares with other ranks."""
        copies, local = self.plan.copies, send_tensors.local
        return SendQuantizer(ranks, plan, copies, local, self._open_source, budget)

    def _open_source(self, budget: int) -> SourceReader:
        assert self._source is not None
        return SourceReader(self._source._open_as_source().tensor_source(), budget)

    def _items_of(self, state: State) -> tuple[HFSavePlanner | None, Items]:
        """Returns the planner and the state dict's leaves, as the planner's hooks leave them."""
        planner, items = items_without_dcp(
            self._planner, state, is_coordinator=self._is_coordinator
        )
        if planner and planner.carry:
            raise Error(
                "carry copies from the source's files, and a sync sends only what the model holds. "
                "Name those tensors in drop instead."
            )
        return planner, items

    def _set_plan(
        self, planner: HFSavePlanner | None, items: Items
    ) -> tuple[LocalTensors, Merge | None]:
        self.options, self.plan, local_tensors, merge = self._plan_save(planner, items)
        self._keys = keys_of(self.plan.local_plan) if self._group_size > 1 else []
        return local_tensors, merge

    def _plan_save(
        self, planner: HFSavePlanner | None, items: Items
    ) -> tuple[SaveOptions, SendPlan, LocalTensors, Merge | None]:
        """Plans a save of the state dict, and reduces that plan to what a sync sends."""
        checkpoint = self._source._open_as_source() if self._source else None
        options = with_source(replace(self._arguments, writes_config=False), checkpoint)
        if planner:
            options = with_planner_options(options, planner, items)
        local_plan, copies, tensors, merge = plan_local(options, items)
        if packed := [name for name, form in local_plan.quantized.items() if form is None]:
            raise Error(listing(_PACKED, packed))
        kept = _values_once(local_plan.regions, copies, tensors)
        distinct = {_memory(tensors[copy.tensor]): tensors[copy.tensor] for _, copy in kept}
        numbers = {memory: number for number, memory in enumerate(distinct)}
        renumbered = [
            copy._replace(tensor=numbers[_memory(tensors[copy.tensor])]) for _, copy in kept
        ]
        computed = {region.name for region, copy in kept if tensors[copy.tensor].computed}
        regions = [region for region, _ in kept]
        extra = [number for number, region in enumerate(regions) if region.kind]
        local_plan = replace(local_plan, regions=regions, quantized={}, stored={}, extra_rows=extra)
        send_plan = SendPlan(options_digest(options), local_plan, renumbered, sorted(computed))
        return options, send_plan, LocalTensors(distinct.values()), merge


def with_quantizer(
    ranks: Ranks,
    sender: Sender | None,
    send_tensors: SendTensors | None,
    plan: EncodingPlan | None,
    budget: int,
) -> SendTensors | None:
    """Returns the tensors, ready to be read quantized.

    Every rank calls it, after a merge's factors have arrived. `plan` is None on all ranks if
    nothing is quantized.
    """
    if plan is None:
        return send_tensors
    quantizer = ranks.run_step(
        lambda: (
            sender.quantizer(ranks, plan, send_tensors, budget) if sender and send_tensors else None
        )
    )
    with ranks.exchanging(quantizer.messages if quantizer else []):
        pass
    ranks.run_step(lambda: quantizer.finish_exchange() if quantizer else None)
    return send_tensors and send_tensors._replace(quantizer=quantizer)


def host() -> str:
    """Returns this host's name, which serves only to prefer a replica on the receiver's host."""
    return socket.gethostname()


def _arguments_of(planner: HFSavePlanner | None) -> object:
    """Returns the arguments that a plan depends on, which a subclass's hooks may set anew."""
    return planner and (planner.drop, planner.rename, planner.layout, planner.merge_adapter)


def _values_once(
    regions: list[Region], copies: list[Copy], tensors: LocalTensors
) -> list[tuple[Region, Copy]]:
    """Returns the regions and their copies, without FP8 data, scales and repeats of tied memory."""
    seen: defaultdict[Hashable, set[str]] = defaultdict(set)
    kept = []
    for region, copy in zip(regions, copies, strict=True):
        names = seen[
            _memory(tensors[copy.tensor]), copy.slot, copy.window, copy.shift, region.fallback
        ]
        if region.kind in ("", *EXTRA_ROWS) and region.name not in names:
            names.add(region.name)
            kept.append((region, copy))
    return kept


def _memory(local: LocalTensor) -> Hashable:
    """Returns a key that is equal for local tensors that are read from the same memory."""
    return local if local.staged else (local.identity, local.tensor.dtype)

"""One rank's receiving side: what it wants, as a load would read it, and where that goes."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import Metadata

from dcp_hf.catalog import Catalog, Listed, TensorInfo
from dcp_hf.dcp.load_planner import HFLoadPlanner
from dcp_hf.dcp.planner_options import megatron_model
from dcp_hf.engine.read import check_allocated
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.transformers.layout import VOCABULARY
from dcp_hf.lora.unwrapping import UnwrappingDetector
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.pieces import Expr, Window
from dcp_hf.planners.copy import Move
from dcp_hf.planners.load.plan import plan_load
from dcp_hf.planners.load.rank_plan import LocalLoadPlan
from dcp_hf.planners.load.usage import judge_unused
from dcp_hf.quant.decoded import Decoded
from dcp_hf.state_dict.values import is_megatron
from dcp_hf.sync.whereabouts import CHANGED, State, Whereabouts, items_of
from dcp_hf.tensors.local import LocalTensor, local_view, wait_for_devices
from dcp_hf.tensors.megatron.masters import update_masters

_ENCODED = (
    "These would arrive as codes and have to be decoded, which a sync does not do. Give the "
    "sending side its source, so that it sends values, or hold them here as the sender does:"
)


class Want(NamedTuple):
    """A `Fill` without its tensor."""

    # That of its slots.
    dtype: torch.dtype
    staged: bool
    moves: list[Move]


class Demand(NamedTuple):
    """From a receiving rank to the leader."""

    wants: list[Want]
    used: list[str]
    # Pairs of tensors that it holds as one.
    ties: list[tuple[Expr, Expr]]


class Adapter(Listed):
    """What an adapter's folder would show."""

    def __init__(
        self, tensors: Mapping[str, TensorInfo], fields: Mapping[str, Any], base: Listed
    ) -> None:
        super().__init__(tensors, {})
        self._fields, self._base = fields, base

    def side_config(self, file: str) -> Mapping[str, Any]:
        return self._fields if file == ADAPTER_CONFIG else {}

    def adapted(self) -> Catalog:
        return self._base


class Dock:
    """The receiving side's memory, for one step. One target at a time has its stand-ins."""

    def __init__(
        self,
        local_tensors: list[LocalTensor],
        wants: list[Want],
        finishes: list[Callable[[], None]],
    ) -> None:
        check_allocated(local_tensors)
        # The engine's kernels may still be reading the old weights, on any stream.
        wait_for_devices(target.tensor for target in local_tensors)
        self.local_tensors, self._wants, self._finishes = local_tensors, wants, finishes
        self._untouched = set(range(len(local_tensors)))
        self._open: tuple[int, list[torch.Tensor]] | None = None

    def view(self, target: int, slot: int, window: Window) -> torch.Tensor:
        """The buffer's side of the window. Asking for another target's stand-ins ends these."""
        held = self.local_tensors[target]
        if held.staging and not (self._open and self._open[0] == target):
            self._merge()
            with torch.inference_mode(held.tensor.is_inference()), torch.no_grad():
                self._open = target, held.staging.split()
        slots = self._open[1] if held.staging and self._open else [held.tensor]
        if target in self._untouched:
            self._untouched.remove(target)
            for (source, padding), at, *_ in self._wants[target].moves:
                if source is None:
                    local_view(slots[at], padding).zero_()
        return local_view(slots[slot], window)

    def close(self) -> None:
        for target in sorted(self._untouched):
            # It holds only padding, which the first look at it fills.
            for move in self._wants[target].moves[:1]:
                self.view(target, move.slot, move.piece.window)
        self._merge()
        for finish in self._finishes:
            finish()
        torch.autograd.graph.increment_version(
            [t.tensor for t in self.local_tensors if not t.staging]
        )
        wait_for_devices(target.tensor for target in self.local_tensors)

    def _merge(self) -> None:
        opened, self._open = self._open, None
        if opened and (held := self.local_tensors[opened[0]]).staging:
            with torch.inference_mode(held.tensor.is_inference()), torch.no_grad():
                held.staging.merge(opened[1])


class Receiver:
    """Needs no tensor's data to be made."""

    def __init__(self, state: State, planner: HFLoadPlanner | None, catalog: Catalog) -> None:
        if not isinstance(planner, HFLoadPlanner | None):
            kind = type(planner).__name__
            raise Error(f"The receiving side takes an HFLoadPlanner, not a {kind}.")
        self._planner, self._catalog = planner, Decoded(catalog)
        plan = self._plan(state)
        if coded := [m.weight.name for fill in plan.fills for m in fill.moves if m.weight]:
            raise Error(listing(_ENCODED, coded))
        self.demand, self.missing, self.inexact = _demand(plan), plan.missing, plan.inexact
        self._unjudged = plan
        self.bytes_needed = sum(
            move.piece.window.numel * target.tensor.element_size()
            for target, moves, _ in plan.fills
            for move in moves
            if move.piece.source
        )
        self._whereabouts = Whereabouts(items_of(state), [fill.target for fill in plan.fills])

    def judge(self, unused: list[str], *, warn: bool) -> None:
        """Once, after which it lets go of the plan and so of the tensors."""
        plan, self._unjudged = self._unjudged, LocalLoadPlan()
        judge_unused(plan, unused, self._planner.allow_unused if self._planner else (), warn=warn)

    def dock(self, state: State) -> Dock:
        # Only a plan knows what a transformers model derives from its weights and its config.
        model = self._planner and self._planner.model
        derives = self.missing or (model is not None and megatron_model(model) is None)
        if not derives and (local_tensors := self._whereabouts.find(items_of(state))) is not None:
            return Dock(local_tensors, self.demand.wants, [partial(update_masters, local_tensors)])
        plan = self._plan(state)
        if _demand(plan) != self.demand:
            raise Error(CHANGED.format("The receiving state dict"))
        finishes = [fill.finish for fill in plan.fills if fill.finish]
        return Dock([fill.target for fill in plan.fills], self.demand.wants, finishes + plan.after)

    def _plan(self, state: State) -> LocalLoadPlan:
        catalog = self._catalog
        if self._planner is None:
            return plan_load(catalog, UnwrappingDetector(catalog).groups(items_of(state)))
        # A planner keeps the state dict that it was set up with.
        planner = copy.copy(self._planner)
        planner.set_up_planner(dict(state), Metadata({}, storage_data=catalog))
        plan: LocalLoadPlan = planner.create_local_plan().planner_data
        return plan


def token_counts(state: State, planner: HFLoadPlanner | None) -> set[int]:
    """Returns the rows of the embeddings and heads of a transformers model, which never pads."""
    if getattr(planner, "layout", None) not in (None, "transformers"):
        return set()
    return {
        value.shape[0]
        for path, value in items_of(state)
        if isinstance(value, torch.Tensor) and not is_megatron(value) and value.dim() == 2
        if VOCABULARY.search(path[-1])
    }


def _demand(plan: LocalLoadPlan) -> Demand:
    wants = [Want(_dtype(target), bool(target.staging), moves) for target, moves, _ in plan.fills]
    ties = dict.fromkeys((tie.first, tie.second) for tie in plan.ties)
    return Demand(wants, sorted(plan.used), list(ties))


def _dtype(target: LocalTensor) -> torch.dtype:
    """Values wait in fp32 to be quantized, in stand-ins that are lossy or belong to no shard."""
    quantized = target.staging and (target.staging.lossy or not target.shards)
    return torch.float32 if quantized else target.tensor.dtype

"""This module plans one rank's receiving side as a load, and finds its tensors at each step."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from dcp_hf.catalog import Catalog, Listed, TensorInfo
from dcp_hf.dcp.load_planner import HFLoadPlanner, plan_without_dcp
from dcp_hf.dcp.planner_options import megatron_model
from dcp_hf.engine.devices import wait_for_devices
from dcp_hf.errors import Error, listing
from dcp_hf.layouts.transformers.layout import VOCABULARY
from dcp_hf.lora.load import base_weight_groups
from dcp_hf.lora.wrappers import may_have_adapter
from dcp_hf.names import ADAPTER_CONFIG
from dcp_hf.pieces import Expr
from dcp_hf.planners.load.local_plan import plan_load
from dcp_hf.planners.load.plan import LocalLoad, LocalLoadPlan
from dcp_hf.planners.load.usage import judge_unused
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.weights import QuantizedWeight
from dcp_hf.state_dict.detect import Detector
from dcp_hf.state_dict.megatron import refresh_caches
from dcp_hf.state_dict.signature import Signature
from dcp_hf.state_dict.values import is_megatron
from dcp_hf.sync.state import CHANGED, State, items_of
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import (
    LocalTensors,
    check_allocated,
)
from dcp_hf.tensors.megatron.masters import update_masters

_QUANTIZED = (
    "These would arrive as quantized data and have to be decoded, which a sync does not do. Leave "
    "out quantize and give the sending side its source, so that it sends values, or hold them here "
    "as they are sent:"
)


class ReceivePlan(NamedTuple):
    """A `ReceivePlan` tells the coordinator which windows of which tensors one rank needs."""

    copies: list[Copy]
    # Each local tensor is given as the dtype in which it takes values, and whether it is staged.
    tensors: list[tuple[torch.dtype, bool]]
    # These are the stored tensors behind the rank's names.
    used: list[str]
    # The rank holds each of these pairs as one tensor.
    ties: list[tuple[Expr, Expr]]


class AdapterCatalog(Listed):
    """An `AdapterCatalog` describes the LoRA adapter that is sent, as its folder would."""

    def __init__(
        self, tensors: Mapping[str, TensorInfo], fields: Mapping[str, Any], base: Listed
    ) -> None:
        super().__init__(tensors, {})
        self._fields, self._base = fields, base

    def side_config(self, file: str) -> Mapping[str, Any]:
        return self._fields if file == ADAPTER_CONFIG else {}

    def adapted(self) -> Catalog:
        return self._base


class QuantizedCatalog(Listed):
    """A `QuantizedCatalog` describes the tensors that are sent, if some are quantized `weights`."""

    def __init__(
        self,
        tensors: Mapping[str, TensorInfo],
        config: Mapping[str, Any],
        weights: Iterable[QuantizedWeight],
    ) -> None:
        super().__init__(tensors, config)
        self._shapes = {w.shape_record.name: w.shape for w in weights if w.shape_record}

    def integers(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]


class Receiver:
    """A `Receiver` is one rank's receiving side. Making it reads no tensor data.

    Attributes:
        plan: What the coordinator needs to know of this rank's load.
        padding: The copies that have no stored tensor, and so are filled with zeros.
        missing, inexact, bytes_needed: As in a load's `Report`.
    """

    def __init__(self, state: State, planner: HFLoadPlanner | None, catalog: Catalog) -> None:
        if not isinstance(planner, HFLoadPlanner | None):
            kind = type(planner).__name__
            raise Error(f"The receiving side takes an HFLoadPlanner, not a {kind}.")
        self._planner, self._catalog = planner, DequantizedCatalog(catalog)
        plan, tensors = load = self._plan_load(state)
        if quantized := [copy.weight.name for copy in plan.copies if copy.weight]:
            raise Error(listing(_QUANTIZED, quantized))
        self.plan, self.missing, self.inexact = _receive_plan(load), plan.missing, plan.inexact
        self._unjudged = plan
        self.bytes_needed = sum(
            copy.window.numel * tensors[copy.tensor].tensor.element_size()
            for copy in plan.copies
            if copy.stored
        )
        self.padding = [copy for copy in plan.copies if copy.stored is None]
        signature = Signature(items_of(state))
        self._form, self._places = signature.form, signature.places(tensors)

    def judge_unused(self, unused: list[str], *, warn: bool) -> None:
        """Raises or warns about the tensors that no rank receives, as a load does.

        Call it only once: it releases the load's plan, which would keep the tensors alive.
        """
        plan, self._unjudged = self._unjudged, LocalLoadPlan()
        judge_unused(plan, unused, self._planner.allow_unused if self._planner else (), warn=warn)

    def find_tensors(self, state: State) -> LocalTensors:
        """Returns the plan's tensors in this step's state dict, ready to be overwritten."""
        tensors = self._tensors_in(state)
        check_allocated(tensors)
        # The engine's kernels may still be reading the old weights, on any stream.
        wait_for_devices(local.tensor for local in tensors)
        return tensors

    def _tensors_in(self, state: State) -> LocalTensors:
        """Finds the tensors by the state dict's signature if it can, and else by planning again."""
        # Only a plan knows what a transformers model derives from its weights and its config.
        model = self._planner and self._planner.model
        derives = self.missing or (model is not None and megatron_model(model) is None)
        if not derives and self._places is not None:
            signature = Signature(items := items_of(state))
            if signature.form == self._form:
                tensors = signature.tensors_at(self._places)
                tensors.after_load.append(partial(update_masters, list(tensors)))
                values = [value for _, value in items]
                tensors.after_load.append(partial(refresh_caches, values, model))
                return tensors
        load = self._plan_load(state)
        if _receive_plan(load) != self.plan:
            raise Error(CHANGED.format("The receiving state dict"))
        return load.tensors

    def _plan_load(self, state: State) -> LocalLoad:
        catalog = self._catalog
        if self._planner is not None:
            return plan_without_dcp(self._planner, state, catalog)
        detector, items = Detector(catalog), items_of(state)
        wrapped = may_have_adapter(items)
        groups = base_weight_groups(detector, items) if wrapped else detector.groups(items)
        return plan_load(catalog, groups)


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


def _receive_plan(load: LocalLoad) -> ReceivePlan:
    plan, tensors = load
    ties = dict.fromkeys((tie.first, tie.second) for tie in plan.ties)
    kinds = [(local.dtype, local.staged) for local in tensors]
    return ReceivePlan(plan.copies, kinds, sorted(plan.used), list(ties))

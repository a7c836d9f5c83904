"""This module has `HFLoadPlanner`, which puts `plan_load` behind DCP's planner interface."""

import copy
import io
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem

from dcp_hf.dcp.planner_options import check_options, megatron_model
from dcp_hf.dcp.post_load import post_load_inits
from dcp_hf.errors import Error
from dcp_hf.layouts.custom import Choice
from dcp_hf.lora.load import base_weight_groups, plan_adapter_load
from dcp_hf.lora.model_adapters import ModelAdapters
from dcp_hf.lora.options import refuse_with_adapter
from dcp_hf.lora.wrappers import may_have_adapter
from dcp_hf.names import globs
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.load.local_plan import plan_load
from dcp_hf.planners.load.plan import LocalLoad
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.state_dict.detect import Detector
from dcp_hf.state_dict.values import flatten

_NO_ITEMS = "HFLoadPlanner plans pieces, not read items: subclass DefaultLoadPlanner for those."


class HFLoadPlanner(LoadPlanner):
    """Maps a state dict onto the checkpoint of an `HFReader`, with options.

    It is needed for megatron-core's own `sharded_state_dict()`, for a transformers model that was
    built on the meta device, and for any of the arguments. If planning fails on one rank, no rank
    has touched a tensor. It fills with zeros the rows of an embedding or head that the checkpoint
    lacks, which without it is done only for Megatron.

        dcp.load(
            model.sharded_state_dict(),
            storage_reader=HFReader(path),
            planner=HFLoadPlanner(model=model, allow_missing=["value_head.*"]),
        )

    Args:
        model: The model, for what its state dict cannot tell. A transformers model may be sharded,
            compiled, wrapped by PEFT or a list of pipeline stages. Its config is checked against
            the checkpoint's, and it gets what `from_pretrained` sets besides the stored weights:
            RoPE tables and other buffers, omitted tensors and ties. For Megatron's own dict, pass
            the model or its chunks, whose settings are checked too.
        allow_missing: Case-sensitive globs over HF names. A matching tensor that the checkpoint
            lacks keeps its present values, or is initialized if `model` has never set it.
        allow_unused: Likewise, for checkpoint tensors that no rank loads.
        rename: From a state-dict name (for Megatron, a global name) to the one the layout expects.
        layout: "megatron", "transformers", "torchtitan", "plain" (names and shapes as on disk),
            "vllm" (in one of its workers), a `dcp_hf.rank_layout`, or one of your own (see
            `dcp_hf.extend`). By default it is detected.
        adapter: The name of the model's LoRA adapter to fill from a folder in PEFT's format.
            Without it, a model that has adapters gets its base weights, and keeps its factors.
    """

    def __init__(
        self,
        *,
        model: object = None,
        allow_missing: Iterable[str] = (),
        allow_unused: Iterable[str] = (),
        rename: Callable[[str], str] | None = None,
        layout: Choice = None,
        adapter: str | None = None,
    ) -> None:
        check_options(model, rename, layout, adapter)
        if adapter:
            refuse_with_adapter(layout=layout)
        self.adapter = adapter
        self.model, self.rename, self.layout = model, rename, layout
        self.allow_missing, self.allow_unused = globs(allow_missing), globs(allow_unused)

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        metadata: Metadata | None = None,
        is_coordinator: bool = False,
    ) -> None:
        catalog = metadata and metadata.storage_data
        if not isinstance(catalog, DequantizedCatalog):
            raise Error("HFLoadPlanner works only with storage_reader=HFReader(path).")
        self._state_dict, self._catalog = state_dict, catalog

    def create_local_plan(self) -> LoadPlan:
        """The plan holds this rank's tensors. `HFReader` takes it out before DCP gathers plans."""
        return LoadPlan([], planner_data=_plan_local_load(self, self._state_dict, self._catalog))

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> NoReturn:
        raise Error(_NO_ITEMS)

    def resolve_tensor(self, read_item: ReadItem) -> NoReturn:
        raise Error(_NO_ITEMS)

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> NoReturn:
        raise Error(_NO_ITEMS)


def plan_without_dcp(
    planner: HFLoadPlanner, state_dict: Mapping[str, Any], catalog: DequantizedCatalog
) -> LocalLoad:
    """Returns the load that `planner` would plan under `dcp.load`, as a weight sync needs it."""
    if type(planner) is HFLoadPlanner:
        return _plan_local_load(planner, state_dict, catalog)
    # A subclass may override DCP's hooks, so it is planned through them. They are called on a copy,
    # since a planner keeps the state dict that it was set up with.
    planner = copy.copy(planner)
    planner.set_up_planner(dict(state_dict), Metadata({}, storage_data=catalog))
    load: LocalLoad = planner.create_local_plan().planner_data
    return load


@gc_paused()
def _plan_local_load(
    planner: HFLoadPlanner, state_dict: Mapping[str, Any], catalog: DequantizedCatalog
) -> LocalLoad:
    """Plans this rank's load of a model or an adapter, with the planner's arguments."""
    items = list(flatten(state_dict))
    model, rename, allowed = megatron_model(planner.model), planner.rename, planner.allow_missing
    if planner.adapter:
        load, group = plan_adapter_load(
            catalog,
            items,
            planner.adapter,
            ModelAdapters.of(planner.model),
            model=model,
            rename=rename,
            allow_missing=allowed,
        )
        for init in post_load_inits(planner.model, [group]):
            init.record(load.tensors)
        return load

    detector = Detector(catalog, model=model, rename=rename, layout=planner.layout)
    if may_have_adapter(items, planner.model, rename):
        groups = base_weight_groups(detector, items, planner.model)
    else:
        groups = detector.groups(items)
    inits = post_load_inits(planner.model, groups)
    for init in inits:
        init.check_config(catalog)
        init.tie()
    load = plan_load(catalog, groups, allowed, pad_vocabulary=True)
    for init in inits:
        init.finish(load, allowed)
    load.plan.whole_layers = bool(inits) and all(each.whole for each in inits)
    return load

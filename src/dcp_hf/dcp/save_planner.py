"""This module defines `HFSavePlanner`, which hands `HFWriter` the state dict and more options."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from torch.distributed.checkpoint.metadata import Metadata, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem

from dcp_hf.dcp.planner_options import check_options, megatron_model
from dcp_hf.errors import Error
from dcp_hf.layouts.custom import Choice, resolve
from dcp_hf.layouts.live import RankLayout
from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.layouts.transformers.live import transformers_models
from dcp_hf.layouts.transformers.settings import ModelConfig
from dcp_hf.lora.base_checks import check_base_save
from dcp_hf.lora.model_adapters import ModelAdapters
from dcp_hf.lora.options import LoraSaveOptions, refuse_with_adapter
from dcp_hf.lora.wrappers import is_peft
from dcp_hf.names import globs
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.saving.unstacking import with_experts
from dcp_hf.state_dict.signature import Items
from dcp_hf.state_dict.values import flatten


@dataclass
class HFStorageMeta(StorageMeta):
    """`HFStorageMeta` tells a planner that its storage writer is an `HFWriter`."""


class HFSavePlanner(SavePlanner):
    """Maps a state dict onto the folder of an `HFWriter`, with options.

    It is needed for megatron-core's own `sharded_state_dict()`, for DTensor shards that are not
    one box, and for any of the arguments.

        dcp.save(
            model.sharded_state_dict(),
            storage_writer=HFWriter(out, source=base),
            planner=HFSavePlanner(model=model, drop=["value_head.*"]),
        )

    Args:
        model: The model, as for `HFLoadPlanner`, so that `config.json` gets its settings.
            Megatron's own dict needs it. If PEFT has wrapped the model, it also gives its adapter's
            scaling and config.
        carry: Case-sensitive globs over Hugging Face names. A matching tensor that no rank holds is
            copied from the source.
        drop: Such globs for the tensors of the model or of the source that are not to be saved.
        rename: A function from a state-dict name (for Megatron, a global name) to the one that the
            layout expects, as for `HFLoadPlanner`. It must be picklable for a save in another
            process.
        layout: "megatron", "transformers", "torchtitan", "plain" (names and shapes as in the state
            dict), "vllm" (in one of its workers), a `dcp_hf.rank_layout`, or one of your own (see
            `dcp_hf.extend`). By default it is detected.
        adapter: The name of a LoRA adapter, which is then saved by itself, in PEFT's format.
        merge_adapter: Whether to save the whole model instead, with that adapter, or its only one,
            added to its weights. The model is not changed.
    """

    def __init__(
        self,
        *,
        model: object = None,
        carry: Iterable[str] = (),
        drop: Iterable[str] = (),
        rename: Callable[[str], str] | None = None,
        layout: Choice = None,
        adapter: str | None = None,
        merge_adapter: bool = False,
    ) -> None:
        check_options(model, rename, layout, adapter)
        if adapter and not merge_adapter:
            refuse_with_adapter(layout=layout, carry=carry)
        if merge_adapter and isinstance(resolve(layout), RankLayout):
            raise Error(
                "Plain tensors do not say how an adapter's factors are sharded: merge them with "
                "the model's own library, and leave merge_adapter out."
            )
        self.adapter, self.merge_adapter = adapter, merge_adapter
        self.model, self.rename, self.layout = model, rename, layout
        self.carry, self.drop = globs(carry), globs(drop)
        self._items: Items = []
        # These two stand in for the model in a planner that has been pickled.
        self._adapters = ModelAdapters()
        self._config: ModelConfig | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Replaces the model with its settings, which are all that another process needs."""
        model = None if megatron_model(self.model) is None else MegatronSettings.of(self.model)
        has_adapter = self.adapter or self.merge_adapter or is_peft(self.model)
        adapters = self._adapters | ModelAdapters.of(self.model) if has_adapter else self._adapters
        settings = {"model": model, "_adapters": adapters, "_config": self._live_config()}
        return vars(self) | settings | {"layout": resolve(self.layout), "_items": []}

    def set_up_planner(
        self,
        state_dict: dict[str, Any],
        storage_meta: StorageMeta | None = None,
        is_coordinator: bool = False,
    ) -> None:
        if not isinstance(storage_meta, HFStorageMeta):
            raise Error("HFSavePlanner works only with storage_writer=HFWriter(path).")
        self._items = list(flatten(state_dict))

    def create_local_plan(self) -> SavePlan:
        """Passes the state dict to `HFWriter`, which takes it out before DCP gathers the plans."""
        items, self._items = self._items, []
        return SavePlan([], planner_data=(self, items))

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return all_plans, Metadata({})

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> NoReturn:
        raise Error("HFSavePlanner plans pieces, not write items: subclass DefaultSavePlanner.")

    def _live_config(self) -> ModelConfig | None:
        """Returns the config of the transformers model, if that is the model to be saved."""
        if (self.adapter and not self.merge_adapter) or self.layout == "plain":
            return None
        configs = [ModelConfig.of(model.config) for model in transformers_models(self.model)]
        if len({config.full.get("model_type") for config in configs}) > 1:
            raise Error("model holds several transformers models: pass the one that is saved.")
        return configs[0] if configs else self._config


def items_without_dcp(
    planner: HFSavePlanner | None, state_dict: Mapping[str, Any], *, is_coordinator: bool
) -> tuple[HFSavePlanner | None, Items]:
    """Returns the planner and the items that `dcp.save` would give the writer, for a sync."""
    if planner is None or type(planner) is HFSavePlanner:
        return planner, list(flatten(state_dict))
    # A subclass may override DCP's hooks, so they are called. That happens on a copy, since they
    # may keep the state dict. `copy.copy` would lose the model, which `__getstate__` leaves out.
    copied = object.__new__(type(planner))
    vars(copied).update(vars(planner))
    copied.set_up_planner(
        state_dict=dict(state_dict), storage_meta=HFStorageMeta(), is_coordinator=is_coordinator
    )
    match copied.create_local_plan().planner_data:
        case HFSavePlanner() as planned, items:
            return planned, items
    raise Error(
        f"{type(planner).__name__}.create_local_plan must return the plan that HFSavePlanner "
        "makes: call super().create_local_plan(), and keep its planner_data."
    )


def with_planner_options(options: SaveOptions, planner: HFSavePlanner, items: Items) -> SaveOptions:
    """Returns the options with a planner's arguments added, for a save or a sync of `items`."""
    model = planner.model
    options = replace(
        options,
        model=megatron_model(model),
        live_config=planner._live_config(),
        carry=with_experts(planner.carry, options.checkpoint),
        drop=with_experts(planner.drop, options.checkpoint),
        rename=planner.rename,
        layout=resolve(planner.layout),
        trim_vocabulary=True,
    )
    if planner.adapter or planner.merge_adapter:
        adapters = (
            planner._adapters
            | ModelAdapters.of(model)
            | ModelAdapters.among(value for _, value in items)
        )
        return LoraSaveOptions.of(options, planner.adapter, adapters, merge=planner.merge_adapter)
    adapters = ModelAdapters.of(model) if is_peft(model) else planner._adapters
    if adapters.configs:
        check_base_save(adapters, items)
    return options


def _reduce_for_process(planner: HFSavePlanner) -> Any:
    """Pickles a planner for an async save's process, and names a function that cannot go there.

    `__getstate__` cannot check this, since `deepcopy` and cloudpickle use it too and take lambdas.
    """
    for name in ("rename", "layout"):
        try:
            pickle.dumps(getattr(planner, name))
        except (pickle.PicklingError, AttributeError, TypeError) as cause:
            raise Error(
                f"{name} cannot be sent to the process that saves ({cause}): define it with def at "
                "the top level of a module, or save in a thread."
            ) from None
    return planner.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


ForkingPickler.register(HFSavePlanner, _reduce_for_process)

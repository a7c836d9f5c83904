"""This module is the seam at which a save or a sync plans for an adapter instead of a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields

import torch

from dcp_hf.errors import Error, listing
from dcp_hf.lora import store_exchange
from dcp_hf.lora.base_lookup import base_vocab_size
from dcp_hf.lora.exchange_plan import Loans, plan_loans
from dcp_hf.lora.global_plan import plan_adapter_save
from dcp_hf.lora.local_plan import AdapterStock, MergedStock
from dcp_hf.lora.merging import Key, Merging
from dcp_hf.lora.names import marked
from dcp_hf.lora.summary import LoraOptions, check_alone
from dcp_hf.pieces import Box
from dcp_hf.planners.save.global_plan import GlobalSavePlan, plan_global_save
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.regions import LocalPlans, LocalSavePlan
from dcp_hf.state_dict.signature import Items
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors

_UNASKED = (
    "The model has a LoRA adapter, which a model's folder cannot hold. Pass HFSavePlanner(model="
    "model, adapter=NAME) to save it alone, or merge_adapter=True to add it to the weights; for "
    'the state dict as it is, layout="plain"; for the base weights alone, leave these out:'
)


@dataclass(frozen=True)
class LoraSaveOptions(SaveOptions):
    """`LoraSaveOptions` are those of a save that writes an adapter by itself, or merges one."""

    lora: LoraOptions = field(default_factory=LoraOptions)

    @classmethod
    def of(cls, options: SaveOptions, lora: LoraOptions) -> "LoraSaveOptions":
        values = {f.name: getattr(options, f.name) for f in fields(options) if f.init}
        if lora.alone:
            check_alone(quantize=options.quantize)
            values["writes_config"] = False
            if options.checkpoint:
                lora = lora._replace(base=options.checkpoint.pretrained_name)
            else:
                lora = lora._replace(base_rows=base_vocab_size(lora, options.stated))
            if options.overrides and options.overrides.of_adapter:
                lora, values["overrides"] = lora._replace(given=options.stated), None
        return cls(**values, lora=lora)

    @property
    def shared(self) -> list[object]:
        """The LoRA options that all ranks must agree on, as JSON values."""
        return [self.lora.adapter, self.lora.merge, self.lora.given]


class LoraSave:
    """A `LoraSave` plans one save of a model that has LoRA layers, on one rank.

    Attributes:
        merging: After `plan_local`, what adds the adapter to the weights, unless it is saved alone.
    """

    def __init__(self, options: SaveOptions) -> None:
        self._options = options
        self._lora = options.lora if isinstance(options, LoraSaveOptions) else LoraOptions()
        self.merging: Merging | None = None

    def plan_local(self, items: Items) -> tuple[LocalSavePlan, list[Copy], LocalTensors]:
        """Takes the place of `plan_local_save`."""
        if self._lora.alone:
            return AdapterStock(self._options, self._lora, items).take(items)
        stock = MergedStock(self._options, self._lora, items)
        planned = stock.take(items)
        self.merging = stock.merging
        return planned

    def plan_global(self, local_plans: LocalPlans, hosts: Sequence[str]) -> GlobalSavePlan:
        """Takes the place of `plan_global_save`."""
        if self._lora.alone:
            return plan_adapter_save(self._options, self._lora, local_plans, hosts)
        return plan_global_save(self._options, local_plans, hosts)

    def plan_exchange(self, local_plans: LocalPlans, world_size: int) -> list[Loans]:
        """Returns the factors that each rank sends and receives for a merge."""
        return plan_loans(self._lora, local_plans, world_size)

    def factors_to_sample(self) -> Iterable[tuple[tuple[Key, Box], torch.Tensor]]:
        """Returns this rank's parts of the factors that are merged, to compare with replicas'."""
        return self.merging.local_factors() if self.merging else ()

    def exchange(self, store: Store, workspace: Workspace, rank: int, own: Loans | None) -> int:
        """Exchanges factors through the store, and returns the bytes that this rank has sent."""
        if self.merging is None:
            return 0
        return store_exchange.exchange(store, workspace, rank, self.merging, own or Loans())


def lora_save(options: SaveOptions, items: Items = ()) -> LoraSave | None:
    """Returns the LoRA planning that the options or a rank's state dict call for, if any."""
    if options.overrides and options.overrides.of_adapter:
        raise Error(
            "config is a LoRA adapter's, but a model is being saved: leave it out, or pass "
            "HFSavePlanner(adapter=NAME) without merge_adapter."
        )
    if isinstance(options, LoraSaveOptions):
        return LoraSave(options)
    wrapped = {key: name for path, _ in items if (name := marked(key := ".".join(path)))}
    # Where the source's own names are such, or the caller asks for it, they are kept.
    theirs = wrapped and options.source and any(map(marked, options.source.names))
    if not wrapped or theirs or options.layout == "plain":
        return None
    if added := [key for key, name in wrapped.items() if name.kind != "base"]:
        raise Error(listing(_UNASKED, added))
    return LoraSave(options)

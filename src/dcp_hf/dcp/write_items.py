"""This module lets a save work with DCP's default planner, or another, through public hooks only.

1. `planner.create_local_plan` gives a write item for each box. A writer sees nothing else.
2. `writer.prepare_local_plan` takes all items out of the plan, and plans from meta tensors in their
   place. The default planner would drop items that share a name and an offset, and is slow to
   validate the rest.
3. `writer.write_data` sees the planner, and through it the real values. It plans again from those,
   and refuses if they are not the boxes that the items promised.

Our own values need no placeholder, since each puts itself in its item: see `Envelope`.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.tensor import DTensor

from dcp_hf.errors import Error, listing
from dcp_hf.state_dict.detect import MEGATRON_REMEDY
from dcp_hf.state_dict.envelope import Envelope
from dcp_hf.state_dict.signature import Items
from dcp_hf.state_dict.values import Path, Resolved
from dcp_hf.tensors.local import LocalTensor
from dcp_hf.tensors.pytorch import from_box, from_torch

_MISDESCRIBED = (
    "The planner describes each rank's shard as one contiguous block of its tensor, but these "
    "tensors are sharded in another way. Pass planner=HFSavePlanner():"
)


class WriteItems:
    """`WriteItems` turns the items of another planner's local plan back into a state dict.

    Attributes:
        complete: Whether `placeholders` already gives the real values.
    """

    def __init__(self, plan: SavePlan) -> None:
        if not plan.usable:
            raise Error("A planner that caches its plan shows HFWriter nothing: use HFSavePlanner.")
        self._items: defaultdict[str, list[WriteItem]] = defaultdict(list)
        for item in plan.items:
            self._items[item.index.fqn].append(item)
        self._paths = plan.planner_data if isinstance(plan.planner_data, Mapping) else {}
        self.complete = all(isinstance(i, Envelope) or not i.tensor_data for i in plan.items)
        own = {item.index.fqn: item.value for item in plan.items if isinstance(item, Envelope)}
        if without_model := [
            name
            for name, value in own.items()
            if isinstance(value, Resolved) and value.megatron and not value.model_settings
        ]:
            raise Error(listing(MEGATRON_REMEDY, without_model))

    def placeholders(self) -> Items:
        """Returns the flattened state dict, with a meta tensor for each tensor of the planner's."""

        def on_meta(item: WriteItem) -> torch.Tensor:
            assert item.tensor_data is not None
            sizes, dtype = item.tensor_data.chunk.sizes, item.tensor_data.properties.dtype
            return torch.empty(sizes, dtype=dtype, device="meta")

        return self._state_dict(on_meta)

    def values(self, planner: SavePlanner) -> Items:
        """Returns the flattened state dict with the real tensors, which it asks the planner for."""
        state_dict = getattr(planner, "state_dict", None)
        state_dict = state_dict if isinstance(state_dict, dict) else {}
        misdescribed = []

        def resolve(item: WriteItem) -> torch.Tensor:
            assert item.tensor_data is not None
            name, tensor = item.index.fqn, planner.resolve_data(item)
            if not isinstance(tensor, torch.Tensor) or tensor.shape != item.tensor_data.chunk.sizes:
                raise Error(listing(_MISDESCRIBED, [name]))
            if isinstance(value := state_dict.get(name), DTensor):
                described = [_local_tensor(other, tensor) for other in self._items[name]]
                if _boxes(from_torch(name, value)) != _boxes(described):
                    misdescribed.append(name)
            return tensor

        values = self._state_dict(resolve)
        if misdescribed:
            raise Error(listing(_MISDESCRIBED, misdescribed))
        return values

    def _state_dict(self, resolve: Callable[[WriteItem], torch.Tensor]) -> Items:
        values: list[tuple[Path, object]] = []
        for name, items in self._items.items():
            path = tuple(map(str, self._paths.get(name, ())))
            value = None
            if isinstance(items[0], Envelope):
                value = items[0].value
            elif items[0].tensor_data:
                value = Resolved([_local_tensor(item, resolve(item)) for item in items])
            # A subclass may have renamed the flattened keys.
            values.append((path if ".".join(path) == name else (name,), value))
        return values


def _local_tensor(item: WriteItem, tensor: torch.Tensor) -> LocalTensor:
    """Returns `tensor` as the box that the item describes."""
    assert item.tensor_data is not None
    shape, start = tuple(item.tensor_data.size), tuple(item.tensor_data.chunk.offsets)
    return from_box(item.index.fqn, tensor, shape, start)


def _boxes(local_tensors: list[LocalTensor]) -> list[object]:
    """Returns where the shards lie in their whole tensors, regardless of their local strides."""
    return [
        (window.start, [axis[:3] for axis in window.axes])
        for local in local_tensors
        for shard in local.shards
        for window in shard.windows
    ]

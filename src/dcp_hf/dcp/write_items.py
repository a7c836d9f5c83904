"""How a save gets by with DCP's default planner, or somebody else's, through public hooks only.

    planner.create_local_plan   gives a write item for each box, and a writer sees nothing else
    writer.prepare_local_plan   takes them all out of the plan, and plans from stand-ins for them.
                                The default planner would drop those that share a name and an
                                offset, and is slow to validate the rest.
    writer.write_data           sees the planner, and through it the values: plans again from those,
                                and refuses if they are not the boxes that the items promised

Our own values need no stand-in: each puts itself in its item (see `state_dict/envelope.py`).
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.tensor import DTensor

from dcp_hf.errors import Error, listing
from dcp_hf.state_dict.detect import MEGATRON_REMEDY
from dcp_hf.state_dict.envelope import Envelope
from dcp_hf.state_dict.values import Path, Resolved
from dcp_hf.tensors.local import LocalTensor
from dcp_hf.tensors.pytorch import from_box, from_torch


class WriteItems:
    def __init__(self, plan: SavePlan) -> None:
        if not plan.usable:
            raise Error("A planner that caches its plan shows HFWriter nothing: use HFSavePlanner.")
        self._items: defaultdict[str, list[WriteItem]] = defaultdict(list)
        for item in plan.items:
            self._items[item.index.fqn].append(item)
        self._paths = plan.planner_data if isinstance(plan.planner_data, Mapping) else {}
        carried = {item.index.fqn: item.value for item in plan.items if isinstance(item, Envelope)}
        # Whether the stand-ins are the values themselves.
        self.complete = all(isinstance(i, Envelope) or not i.tensor_data for i in plan.items)
        raw = [
            n
            for n, v in carried.items()
            if isinstance(v, Resolved) and v.megatron and not v.model_settings
        ]
        if raw:
            raise Error(listing(MEGATRON_REMEDY, raw))

    def stand_ins(self) -> list[tuple[Path, object]]:
        def on_meta(item: WriteItem) -> torch.Tensor:
            assert item.tensor_data is not None
            sizes, dtype = item.tensor_data.chunk.sizes, item.tensor_data.properties.dtype
            return torch.empty(sizes, dtype=dtype, device="meta")

        return self._values(on_meta)

    def values(self, planner: SavePlanner) -> list[tuple[Path, object]]:
        held = getattr(planner, "state_dict", None)
        held = held if isinstance(held, dict) else {}
        misdescribed = []

        def resolve(item: WriteItem) -> torch.Tensor:
            assert item.tensor_data is not None
            name, tensor = item.index.fqn, planner.resolve_data(item)
            if not isinstance(tensor, torch.Tensor) or tensor.shape != item.tensor_data.chunk.sizes:
                raise Error(listing(_MISDESCRIBED, [name]))
            if isinstance(value := held.get(name), DTensor):
                actual = _boxes(from_torch(name, value))
                if actual != _boxes([_target(i, tensor) for i in self._items[name]]):
                    misdescribed.append(name)
            return tensor

        values = self._values(resolve)
        if misdescribed:
            raise Error(listing(_MISDESCRIBED, misdescribed))
        return values

    def _values(self, resolve: Callable[[WriteItem], torch.Tensor]) -> list[tuple[Path, object]]:
        values: list[tuple[Path, object]] = []
        for name, items in self._items.items():
            path = tuple(map(str, self._paths.get(name, ())))
            value = None
            if isinstance(items[0], Envelope):
                value = items[0].value
            elif items[0].tensor_data:
                value = Resolved([_target(item, resolve(item)) for item in items])
            # A subclass may have renamed the flattened keys.
            values.append((path if ".".join(path) == name else (name,), value))
        return values


_MISDESCRIBED = (
    "The planner takes each rank's shard for one box, and these shards are not those boxes. Pass "
    "planner=HFSavePlanner():"
)


def _target(item: WriteItem, tensor: torch.Tensor) -> LocalTensor:
    assert item.tensor_data is not None
    shape, start = tuple(item.tensor_data.size), tuple(item.tensor_data.chunk.offsets)
    return from_box(item.index.fqn, tensor, shape, start)


def _boxes(local_tensors: list[LocalTensor]) -> list[object]:
    return [
        (window.start, [axis[:3] for axis in window.axes])
        for local in local_tensors
        for shard in local.shards
        for window in shard.windows
    ]

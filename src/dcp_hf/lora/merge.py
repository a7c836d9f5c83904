"""This module presents a model's base weights with an adapter added, without changing the model.

When a merged tensor is read, the rank adds `scale * B @ A` to a copy of its own shard. For that it
needs the matching rows of B and columns of A. Whatever it does not hold of those comes from other
ranks, through an exchange that `plan_factor_exchange` plans and `engine/exchange.py` carries out.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.engine.exchange import ExchangePlan, GroupExchange, Received, SharedBox, StoreExchange
from dcp_hf.errors import Error, Problems, listing
from dcp_hf.lora.model_adapters import LayerSettings
from dcp_hf.lora.selection import AdaptedLayer, AdapterSelection, NamedShard
from dcp_hf.pieces import Box, Shape, Window
from dcp_hf.quant.weights import overlap, part_of
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store
from dcp_hf.tensors.local import LocalTensor, Shard, StagedTensor, local_view

# A factor goes by the name of the base weight that it is added to, and by "A" or "B".
FactorKey = tuple[str, str]

_NO_SCALING = (
    "A merge takes each layer's scaling from the model, and none was found for these. Pass "
    "HFSavePlanner(model=model, ...), with the state dict as that model gives it:"
)
_MERGED_ALREADY = (
    "These layers have an adapter merged into their base weights already, which would count twice. "
    "Call unmerge_adapter() first:"
)
_NO_MATRIX = (
    "Only a floating-point matrix or stack of experts can have factors merged into it, and the "
    "state dict has none for these. Pass all of it, or save the adapter without merge_adapter:"
)
_UNCOVERED = (
    "The ranks' shards do not make up these factors. Every rank must call the save, with its whole "
    "state dict and without no_dist=True:"
)


class FactorBoxes(NamedTuple):
    """`FactorBoxes` tells the coordinator which parts of the factors a rank has and lacks."""

    held: dict[FactorKey, list[Box]]
    # These are the boxes that its merge needs, and that it does not hold in full.
    wanted: dict[FactorKey, list[Box]]


class _Update(NamedTuple):
    """An `_Update` is what is added to one base weight."""

    settings: LayerSettings
    # The shape of the base weight.
    shape: Shape
    # This rank's shards of "A" and of "B".
    factors: dict[str, list[NamedShard]]

    def boxes(self, window: Window) -> dict[str, Box]:
        """Returns the box of each factor that a box of the base weight depends on."""
        *stack, outputs, inputs = window.bounds
        if self.settings.transposed:
            outputs, inputs = inputs, outputs
        a_rows = self.factors["A"][0].shard.shape[0]
        rank, experts = a_rows // math.prod(self.shape[:-2]), stack[0] if stack else range(1)
        of_experts = range(experts.start * rank, experts.stop * rank)
        return {"A": (of_experts, inputs), "B": (outputs, range(a_rows))}


class Merge:
    """A `Merge` adds one adapter to this rank's shards of the base weights, as they are read.

    If it needs other ranks' factors, one of the two exchanges must come before the first read.
    """

    def __init__(self, updates: Mapping[str, _Update], shards: Iterable[Shard]) -> None:
        self._received: Callable[[FactorKey], Received] = lambda key: ()
        self._updates = updates
        held = {
            (weight, kind): [window.bounds for named in factor for window in named.shard.windows]
            for weight, update in updates.items()
            for kind, factor in update.factors.items()
        }
        wanted: defaultdict[FactorKey, list[Box]] = defaultdict(list)
        for shard in shards:
            if update := updates.get(weight := str(shard.name)):
                for window in shard.windows:
                    for kind, box in update.boxes(window).items():
                        if not _covers(held[weight, kind], box):
                            wanted[weight, kind].append(box)
        self.boxes = FactorBoxes(held, dict(wanted))

    def local_factors(self) -> Iterator[tuple[tuple[FactorKey, Box], torch.Tensor]]:
        """Yields every box of a factor that this rank holds, for the comparison of replicas."""
        for key in self.boxes.held:
            yield from (((key, box), values) for box, values in self._local_boxes(key))

    def exchange_through_store(
        self, plan: ExchangePlan, store: Store, workspace: Workspace, rank: int
    ) -> int:
        """Stages the factors that this rank sends, and returns their size in bytes.

        Those that it receives stay in the store, and are read when their layer is merged.
        """
        exchange = StoreExchange(plan, store, workspace, workspace.factors_file, "factors")
        self._received = exchange.read
        return exchange.run(rank, self._values_of)

    def exchange_through_group(
        self, plan: ExchangePlan, rank: int, device: torch.device
    ) -> list[tuple[int, int, torch.Tensor]]:
        """Returns the messages that the caller has to pass before it reads a merged tensor."""
        exchange = GroupExchange(plan, rank, device, self._values_of)
        self._received = exchange.read
        return exchange.messages

    @torch.inference_mode()
    def merged_buffers(self, base: LocalTensor) -> list[torch.Tensor]:
        """Returns copies of a base weight's buffers, with the adapter added.

        They keep their strides and are at least fp32, so that a save rounds only once.
        """
        dtype = torch.promote_types(base.tensor.dtype, torch.float32)
        buffers = [
            buffer.new_empty_strided(buffer.shape, buffer.stride(), dtype=dtype).copy_(buffer)
            for buffer in map(torch.Tensor.detach, base.read())
        ]
        for name, shape, windows, slot in base.shards:
            if not (windows and (update := self._updates.get(weight := str(name)))):
                continue
            experts, scale = math.prod(shape[:-2]), update.settings.scaling.scale
            a = self._assemble((weight, "A"), buffers[slot]).unflatten(0, (experts, -1))
            b = self._assemble((weight, "B"), buffers[slot]).unflatten(1, (-1, experts))
            for window in windows:
                boxes, out = update.boxes(window), _box_of(buffers[slot], window)
                rows, columns = (slice(r.start, r.stop) for r in (boxes["B"][0], boxes["A"][1]))
                out = out.mT if update.settings.transposed else out
                matrices = zip(window.bounds[0], out, strict=True) if shape[2:] else [(0, out)]
                for expert, matrix in matrices:
                    matrix.addmm_(b[rows, :, expert], a[expert, :, columns], alpha=scale)
        return buffers

    def _shards_of(self, key: FactorKey) -> list[NamedShard]:
        weight, kind = key
        return self._updates[weight].factors[kind]

    def _local_boxes(self, key: FactorKey) -> Iterator[tuple[Box, torch.Tensor]]:
        for local, shard, _ in self._shards_of(key):
            buffer = local.read()[shard.slot]
            yield from ((window.bounds, _box_of(buffer, window)) for window in shard.windows)

    def _values_of(self, shared: SharedBox) -> list[torch.Tensor]:
        return [dict(self._local_boxes(cast(FactorKey, shared.key)))[shared.box]]

    def _assemble(self, key: FactorKey, like: torch.Tensor) -> torch.Tensor:
        """Returns a tensor of the whole factor's shape, which is set where this rank needs it."""
        shape = self._shards_of(key)[0].shard.shape
        whole = like.new_empty(shape)
        for box, values in (*self._received(key), *self._local_boxes(key)):
            part_of(whole, tuple(map(range, shape)), box).copy_(values)
        return whole


@dataclass(frozen=True, eq=False, kw_only=True)
class _MergedTensor(StagedTensor):
    """A `_MergedTensor` is a base weight that is read with its adapter added."""

    base: LocalTensor
    merge: Merge

    @property
    def computed(self) -> bool:
        return True

    @property
    def shapes(self) -> list[Shape]:
        return self.base.shapes

    def read(self) -> list[torch.Tensor]:
        return self.merge.merged_buffers(self.base)


def merged_model(selection: AdapterSelection) -> tuple[Merge, list[LocalTensor]]:
    """Returns a merge, and local tensors that stand for the merged model without its wrappers.

    The merge does not refer to the tensors, since a cycle would keep the model's memory alive.
    """
    problems = Problems()
    updates = dict(update for layer in selection.layers for update in _updates_of(layer, problems))
    replaced = {named.name.base for named in selection.saved_modules}
    kept = (named for named in selection.base if named.name.base not in replaced)
    shards: defaultdict[LocalTensor, list[Shard]] = defaultdict(list)
    for local, shard, name in (*kept, *selection.saved_modules):
        shards[local].append(shard._replace(name=name.base))
        if name.base in updates and local.tensor.dtype not in FLOATS:
            problems.add(_NO_MATRIX, name.base)
    problems.raise_any()

    merge = Merge(updates, (shard for of_tensor in shards.values() for shard in of_tensor))
    tensors = []
    for wrapped, of_tensor in shards.items():
        local = replace(wrapped, shards=of_tensor)
        if any(shard.name in updates for shard in of_tensor):
            fields = local.label, local.tensor, local.shards, local.parameter, local.loaded_rows
            local = _MergedTensor(*fields, base=local, merge=merge)
        tensors.append(local)
    return merge, tensors


def plan_factor_exchange(
    replicas: Sequence[tuple[FactorBoxes, Sequence[int]]], world_size: int
) -> list[ExchangePlan]:
    """Returns each rank's part in the exchange, given each distinct set of boxes and its ranks.

    A box has one sender and one offset, however many ranks hold it or need it.
    """
    senders = defaultdict[FactorKey, dict[Box, int]](dict)
    for boxes, ranks in replicas:
        for key, held in boxes.held.items():
            senders[key] = dict.fromkeys(held, ranks[0]) | senders[key]

    plans = [ExchangePlan() for _ in range(world_size)]
    shared: dict[tuple[FactorKey, Box], SharedBox] = {}

    def share(key: FactorKey, box: Box) -> SharedBox:
        if (key, box) not in shared:
            sent = plans[sender := senders[key][box]].sent
            sent.append(SharedBox(key, box, sender, sent[-1].stop if sent else 0))
            shared[key, box] = sent[-1]
        return shared[key, box]

    uncovered = []
    for boxes, ranks in replicas:
        for key, wanted in boxes.wanted.items():
            if not all(_covers(senders[key], box) for box in wanted):
                uncovered.append(f"{key[1]} of {key[0]}")
            lacking = (box for box in senders[key] if box not in boxes.held[key])
            received = [share(key, b) for b in lacking if any(overlap(b, w) for w in wanted)]
            for rank in ranks:
                plans[rank].received[key] = received
    if uncovered:
        raise Error(listing(_UNCOVERED, uncovered))
    return plans


def _updates_of(layer: AdaptedLayer, problems: Problems) -> Iterator[tuple[str, _Update]]:
    """Yields the update of each of a layer's base weights, or records why there can be none."""
    if layer.settings is None or layer.settings.merged:
        problems.add(_MERGED_ALREADY if layer.settings else _NO_SCALING, layer.module)
        return
    for weight, b in layer.b.items():
        shape, a_shape = layer.shapes.get(weight, ()), layer.a[0].shard.shape
        sides = shape[-2:][::-1] if layer.settings.transposed else shape[-2:]
        matrices = len(shape) <= 3 and len(a_shape) == 2
        if matrices and b and sides == (b[0].shard.shape[0], a_shape[1]):
            yield weight, _Update(layer.settings, shape, {"A": layer.a, "B": b})
        else:
            problems.add(_NO_MATRIX, weight)


def _covers(boxes: Iterable[Box], whole: Box) -> bool:
    """Returns whether the boxes cover `whole`. They must be equal or disjoint, as shards are."""
    parts = filter(None, (overlap(box, whole) for box in set(boxes)))
    return sum(map(_volume, parts)) == _volume(whole)


def _volume(box: Box) -> int:
    return math.prod(map(len, box))


def _box_of(buffer: torch.Tensor, window: Window) -> torch.Tensor:
    """Returns the values under a window that is a plain box, with its dimensions of size one."""
    return local_view(buffer, window).view(list(map(len, window.bounds)))

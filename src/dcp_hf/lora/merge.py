"""This module presents a model's base weights with an adapter added, without changing the model.

When a merged tensor is read, the rank adds `scale * B @ A` to a copy of its own shard. For that it
needs the matching rows of B and columns of A. Whatever it does not hold of those comes from other
ranks, through an exchange that `plan_factor_exchange` plans and `engine/exchange.py` carries out.

DoRA then scales each row to the length that its magnitude gives. Where ranks share a row, they
exchange their sums of its squares in a second round.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.engine.exchange import ExchangePlan, GroupExchange, Received, SharedBox, StoreExchange
from dcp_hf.errors import Problems
from dcp_hf.lora.merge_plan import NORMS, FactorBoxes, FactorKey, covers, squares_box
from dcp_hf.lora.model_adapters import LayerSettings
from dcp_hf.lora.selection import AdaptedLayer, AdapterSelection, NamedShard
from dcp_hf.pieces import Box, Shape, Window
from dcp_hf.quant.weights import part_of
from dcp_hf.storage.commit.workspace import Workspace
from dcp_hf.storage.stores.store import Store
from dcp_hf.tensors.local import LocalTensor, Shard, StagedTensor, local_view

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


class _Update(NamedTuple):
    """An `_Update` is what is added to one base weight."""

    settings: LayerSettings
    # The shape of the base weight.
    shape: Shape
    # This rank's shards of "A" and of "B", and for DoRA of "M", as a matrix of one column.
    factors: dict[str, list[NamedShard]]
    # The name of a bias that is scaled like the rows.
    scaled_bias: str | None

    def sides(self, box: Box) -> Box:
        """Returns the outputs and the inputs of a box of the base weight."""
        return (box[-1], box[-2]) if self.settings.transposed else (box[-2], box[-1])

    def boxes(self, window: Window) -> dict[str, Box]:
        """Returns the box of each factor that a box of the base weight depends on."""
        stack, (outputs, inputs) = window.bounds[:-2], self.sides(window.bounds)
        a_rows = self.factors["A"][0].shard.shape[0]
        rank, experts = a_rows // math.prod(self.shape[:-2]), stack[0] if stack else range(1)
        of_experts = range(experts.start * rank, experts.stop * rank)
        boxes = {"A": (of_experts, inputs), "B": (outputs, range(a_rows)), "M": (outputs, range(1))}
        return {kind: boxes[kind] for kind in self.factors}

    def add(self, factors: Mapping[str, torch.Tensor], window: Window, out: torch.Tensor) -> None:
        """Adds `scale * B @ A` to the values `out` of a box of the base weight."""
        experts, scale = math.prod(self.shape[:-2]), self.settings.scaling.scale
        a, b = factors["A"].unflatten(0, (experts, -1)), factors["B"].unflatten(1, (-1, experts))
        rows, columns = map(_slice, self.sides(window.bounds))
        out = out.mT if self.settings.transposed else out
        matrices = zip(window.bounds[0], out, strict=True) if self.shape[2:] else [(0, out)]
        for expert, matrix in matrices:
            matrix.addmm_(b[rows, :, expert], a[expert, :, columns], alpha=scale)


class _HeldBox(NamedTuple):
    """A `_HeldBox` is where this rank has a box of a base weight."""

    local: LocalTensor
    slot: int
    window: Window


class Merge:
    """A `Merge` adds one adapter to this rank's shards of the base weights, as they are read.

    If it needs other ranks' factors, one of the two exchanges must come before the first read.
    """

    def __init__(
        self, updates: Mapping[str, _Update], shards: Mapping[LocalTensor, list[Shard]]
    ) -> None:
        self._readers: dict[Hashable, Callable[[FactorKey], Received]] = {}
        self._updates = updates
        # The weight whose rows each of these biases is scaled with.
        self._biases = {u.scaled_bias: weight for weight, u in updates.items() if u.scaled_bias}
        # The boxes of each weight under DoRA, by their outputs and inputs.
        self._rows = defaultdict[str, dict[Box, _HeldBox]](dict)
        held = {
            (weight, kind): [window.bounds for named in factor for window in named.shard.windows]
            for weight, update in updates.items()
            for kind, factor in update.factors.items()
        }
        wanted: defaultdict[FactorKey, list[Box]] = defaultdict(list)
        for local, shard in ((each, s) for each, of_tensor in shards.items() for s in of_tensor):
            if update := updates.get(weight := str(shard.name)):
                for window in shard.windows:
                    if "M" in update.factors:
                        sides = update.sides(window.bounds)
                        self._rows[weight][sides] = _HeldBox(local, shard.slot, window)
                    for kind, box in update.boxes(window).items():
                        if not covers(held[weight, kind], box):
                            wanted[weight, kind].append(box)
        self.boxes = FactorBoxes(held, dict(wanted))
        self.norm_boxes = FactorBoxes({}, {})
        for weight, boxes in self._rows.items():
            _, inputs = updates[weight].sides(tuple(map(range, updates[weight].shape)))
            self.norm_boxes.held[weight, NORMS] = list(boxes)
            if lacking := [
                (rows, inputs) for rows, _ in boxes if not covers(boxes, (rows, inputs))
            ]:
                self.norm_boxes.wanted[weight, NORMS] = [*lacking]

    def changes(self, name: str | None) -> bool:
        """Returns whether the merge changes the base tensor of that name."""
        return name in self._updates or name in self._biases

    def local_factors(self) -> Iterator[tuple[tuple[FactorKey, Box], torch.Tensor]]:
        """Yields every box of a factor that this rank holds, for the comparison of replicas."""
        for key in self.boxes.held:
            yield from (((key, box), values) for box, values in self._local_boxes(key))

    def exchange_through_store(
        self, plan: ExchangePlan, store: Store, workspace: Workspace, rank: int
    ) -> int:
        """Stages the factors and norms that this rank sends, and returns their size in bytes.

        Those that it receives stay in the store, and are read when their layer is merged.
        """
        exchanges = [StoreExchange(plan, store, workspace, workspace.factors_file, "factors")]
        if plan.then:
            exchanges += [StoreExchange(plan.then, store, workspace, workspace.norms_file, "norms")]
        for exchange in exchanges:
            self._readers |= dict.fromkeys(exchange.plan.received, exchange.read)
        return sum(exchange.run(rank, self._values_of) for exchange in exchanges)

    def exchange_through_group(
        self, plan: ExchangePlan, rank: int, device: torch.device
    ) -> list[tuple[int, int, torch.Tensor]]:
        """Returns the messages that the caller has to pass before it reads a merged tensor.

        Once they have passed, the caller repeats this with `plan.then`, if there is one.
        """
        exchange = GroupExchange(plan, rank, device, self._values_of)
        self._readers |= dict.fromkeys(plan.received, exchange.read)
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
        for name, _, windows, slot in base.shards:
            weight = self._biases.get(str(name), str(name))
            if not (windows and (update := self._updates.get(weight))):
                continue
            factors = self._factors(weight, buffers[slot])
            scales = self._row_scales(weight, factors) if "M" in factors else None
            for window in windows:
                out, outputs = _box_of(buffers[slot], window), window.bounds[0]
                if weight == name:
                    update.add(factors, window, out)
                    outputs, _ = update.sides(window.bounds)
                if scales is not None:
                    by_output = out if update.settings.transposed or weight != name else out.mT
                    by_output.mul_(scales[_slice(outputs)])
        return buffers

    def _factors(self, weight: str, like: torch.Tensor) -> dict[str, torch.Tensor]:
        return {
            kind: self._assemble((weight, kind), like) for kind in self._updates[weight].factors
        }

    def _row_scales(self, weight: str, factors: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Returns DoRA's magnitudes over the norms, which are set for the rows that are here."""
        magnitudes = factors["M"][:, 0]
        own = [(box, self._squares(weight, box, factors)) for box in self._rows[weight]]
        squares = torch.zeros_like(magnitudes)
        # All ranks that share a row add its parts in one order, and so get the same sum.
        parts = (*self._received((weight, NORMS)), *own)
        for (rows, _), part in sorted(parts, key=lambda each: each[0][1].start):
            squares[_slice(rows)] += part.to(squares).flatten()
        # Rows that only pad the vocabulary are zeros, and stay so.
        return torch.where(squares == 0, 0, magnitudes / squares.sqrt())

    @torch.inference_mode()
    def _squares(
        self, weight: str, box: Box, factors: Mapping[str, torch.Tensor] | None = None
    ) -> torch.Tensor:
        """Returns the sum of squares of each row in a box of the weight with `B @ A` added."""
        update, (local, slot, window) = self._updates[weight], self._rows[weight][box]
        dtype = torch.promote_types(local.tensor.dtype, torch.float32)
        values = _box_of(local.read()[slot], window).to(dtype, copy=True)
        update.add(factors or self._factors(weight, values), window, values)
        return values.square_().sum(0 if update.settings.transposed else 1)

    def _received(self, key: FactorKey) -> Received:
        return self._readers[key](key) if key in self._readers else ()

    def _shards_of(self, key: FactorKey) -> list[NamedShard]:
        weight, kind = key
        return self._updates[weight].factors[kind]

    def _local_boxes(self, key: FactorKey) -> Iterator[tuple[Box, torch.Tensor]]:
        for local, shard, _ in self._shards_of(key):
            buffer = local.read()[shard.slot]
            yield from ((window.bounds, _box_of(buffer, window)) for window in shard.windows)

    def _values_of(self, shared: SharedBox) -> list[torch.Tensor]:
        weight, kind = key = cast(FactorKey, shared.key)
        if kind != NORMS:
            return [dict(self._local_boxes(key))[shared.box]]
        return [
            self._squares(weight, b) for b in self._rows[weight] if squares_box(b) == shared.box
        ]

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

    The merge does not refer to those tensors, since a cycle would keep the model's memory alive.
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

    merge = Merge(updates, shards)
    tensors = []
    for wrapped, of_tensor in shards.items():
        local = replace(wrapped, shards=of_tensor)
        if any(merge.changes(shard.name) for shard in of_tensor):
            fields = local.label, local.tensor, local.shards, local.parameter, local.loaded_rows
            local = _MergedTensor(*fields, base=local, merge=merge)
        tensors.append(local)
    return merge, tensors


def _updates_of(layer: AdaptedLayer, problems: Problems) -> Iterator[tuple[str, _Update]]:
    """Yields the update of each of a layer's base weights, or records why there can be none."""
    if layer.settings is None or layer.settings.merged:
        problems.add(_MERGED_ALREADY if layer.settings else _NO_SCALING, layer.module)
        return
    for weight, b in layer.b.items():
        shape, a_shape = layer.shapes.get(weight, ()), layer.a[0].shard.shape
        sides = shape[-2:][::-1] if layer.settings.transposed else shape[-2:]
        matrices = len(shape) <= 3 and len(a_shape) == 2
        factors = {"A": layer.a, "B": b}
        if m := layer.magnitudes.get(weight):
            factors["M"] = [each.as_column() if len(each.shard.shape) == 1 else each for each in m]
            matrices &= len(shape) == 2 and factors["M"][0].shard.shape == (*sides[:1], 1)
        if matrices and b and sides == (b[0].shard.shape[0], a_shape[1]):
            yield weight, _Update(layer.settings, shape, factors, layer.scaled_bias)
        else:
            problems.add(_NO_MATRIX, weight)


def _slice(span: range) -> slice:
    return slice(span.start, span.stop)


def _box_of(buffer: torch.Tensor, window: Window) -> torch.Tensor:
    """Returns the values under a window that is a plain box, with its dimensions of size one."""
    return local_view(buffer, window).view(list(map(len, window.bounds)))

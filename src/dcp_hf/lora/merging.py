"""Shows a model's base weights with an adapter added, as targets that are made when they are read.

A rank adds `scale * B @ A` to a copy of its own shard, for which it needs the matching rows of B
and columns of A. What it does not hold of those, it *wants*; storage lends it other ranks' boxes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from dcp_hf.catalog import FLOATS
from dcp_hf.errors import Problems
from dcp_hf.lora.factors import Adapted, Held, Selection
from dcp_hf.lora.live import Settings
from dcp_hf.pieces import Box, Shape, Window
from dcp_hf.quant.weights import overlap, part_of
from dcp_hf.tensors.local import LocalTensor, Shard, StagedTensor, local_view

# A factor, by the base weight that it is added to, and "A" or "B".
Key = tuple[str, str]

_UNSCALED = (
    "A merge takes each layer's scaling from the model, and none was found for these. Pass "
    "HFSavePlanner(model=model, ...), with the state dict as that model gives it:"
)
_MERGED = (
    "These layers have an adapter merged into their base weights already, which would count twice. "
    "Call unmerge_adapter() first:"
)
_UNFIT = (
    "Only a floating-point matrix or stack of experts can have factors merged into it, and the "
    "state dict has none for these. Pass all of it, or save the adapter without merge_adapter:"
)


class Needs(NamedTuple):
    """What a rank tells the coordinator."""

    held: dict[Key, list[Box]]
    wanted: dict[Key, list[Box]]


class _Update(NamedTuple):
    settings: Settings
    # Of the base weight.
    shape: Shape
    factors: dict[str, list[Held]]

    def boxes(self, window: Window) -> dict[str, Box]:
        """What a box of the base weight needs of each factor."""
        *stack, outputs, inputs = window.bounds
        if self.settings.transposed:
            outputs, inputs = inputs, outputs
        ranks = self.factors["A"][0].shard.shape[0]
        rank, experts = ranks // math.prod(self.shape[:-2]), stack[0] if stack else range(1)
        own = range(experts.start * rank, experts.stop * rank)
        return {"A": (own, inputs), "B": (outputs, range(ranks))}


class Merging:
    """`targets` stand for the model without wrappers. Set `borrow` before any is read."""

    def __init__(self, selection: Selection) -> None:
        self.borrow: Callable[[Key], Iterable[tuple[Box, torch.Tensor]]] = lambda key: ()
        problems, replaced = Problems(), {each.name.base for each in selection.copies}
        self._updates = {
            weight: update
            for layer in selection.layers
            for weight, update in _updates(layer, problems)
        }
        shards: defaultdict[LocalTensor, list[Shard]] = defaultdict(list)
        kept = (each for each in selection.base if each.name.base not in replaced)
        for local, shard, name in (*kept, *selection.copies):
            shards[local].append(shard._replace(name=name.base))
            if name.base in self._updates and local.tensor.dtype not in FLOATS:
                problems.add(_UNFIT, name.base)
        problems.raise_any()
        self.local_tensors = [self._merged(replace(t, shards=each)) for t, each in shards.items()]

    @property
    def needs(self) -> Needs:
        held = {
            (weight, kind): [w.bounds for each in factor for w in each.shard.windows]
            for weight, update in self._updates.items()
            for kind, factor in update.factors.items()
        }
        wanted: defaultdict[Key, list[Box]] = defaultdict(list)
        for shard in (shard for local in self.local_tensors for shard in local.shards):
            if update := self._updates.get(weight := str(shard.name)):
                for kind, box in (each for w in shard.windows for each in update.boxes(w).items()):
                    if not covers(held[weight, kind], box):
                        wanted[weight, kind].append(box)
        return Needs(held, dict(wanted))

    def own(self, key: Key) -> Iterator[tuple[Box, torch.Tensor]]:
        for local, shard, _ in self._updates[key[0]].factors[key[1]]:
            memory = local.read()[shard.slot]
            yield from ((window.bounds, _box_of(memory, window)) for window in shard.windows)

    def local_factors(self) -> Iterator[tuple[tuple[Key, Box], torch.Tensor]]:
        """Yields each part of a factor that this rank holds, after what identifies the part."""
        for key in self.needs.held:
            yield from (((key, box), values) for box, values in self.own(key))

    def _merged(self, local: LocalTensor) -> LocalTensor:
        if not any(shard.name in self._updates for shard in local.shards):
            return local
        return _MergedTensor(
            local.label,
            local.tensor,
            local.shards,
            local.parameter,
            local.loaded_rows,
            base=local,
            merging=self,
        )

    @torch.inference_mode()
    def merged_values(self, local: LocalTensor) -> list[torch.Tensor]:
        """Laid out as the target is, in at least fp32, so that the save rounds only once."""
        dtype = torch.promote_types(local.tensor.dtype, torch.float32)
        slots = [
            each.new_empty_strided(each.shape, each.stride(), dtype=dtype).copy_(each)
            for each in map(torch.Tensor.detach, local.read())
        ]
        for name, shape, windows, slot in local.shards:
            if not (windows and (update := self._updates.get(weight := str(name)))):
                continue
            experts = math.prod(shape[:-2])
            a = self._whole((weight, "A"), slots[slot]).unflatten(0, (experts, -1))
            b = self._whole((weight, "B"), slots[slot]).unflatten(1, (-1, experts))
            for window in windows:
                boxes, out = update.boxes(window), _box_of(slots[slot], window)
                rows, columns = (slice(r.start, r.stop) for r in (boxes["B"][0], boxes["A"][1]))
                out = out.mT if update.settings.transposed else out
                matrices = zip(window.bounds[0], out, strict=True) if shape[2:] else [(0, out)]
                for expert, matrix in matrices:
                    scale = update.settings.scaling.scale
                    matrix.addmm_(b[rows, :, expert], a[expert, :, columns], alpha=scale)
        return slots

    def _whole(self, key: Key, like: torch.Tensor) -> torch.Tensor:
        """Set only where this rank needs it."""
        shape = self._updates[key[0]].factors[key[1]][0].shard.shape
        whole = like.new_empty(shape)
        for box, values in (*self.borrow(key), *self.own(key)):
            part_of(whole, tuple(map(range, shape)), box).copy_(values)
        return whole


@dataclass(frozen=True, eq=False, kw_only=True)
class _MergedTensor(StagedTensor):
    """A base weight that is read with its adapter added."""

    base: LocalTensor
    merging: Merging

    @property
    def computed(self) -> bool:
        return True

    @property
    def shapes(self) -> list[Shape]:
        return self.base.shapes

    def read(self) -> list[torch.Tensor]:
        return self.merging.merged_values(self.base)


def covers(boxes: Iterable[Box], whole: Box) -> bool:
    """For boxes that are equal or disjoint, as shards are."""
    parts = filter(None, (overlap(box, whole) for box in set(boxes)))
    return sum(map(volume, parts)) == volume(whole)


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def _updates(layer: Adapted, problems: Problems) -> Iterator[tuple[str, _Update]]:
    if layer.settings is None or layer.settings.merged:
        problems.add(_MERGED if layer.settings else _UNSCALED, layer.module)
        return
    for weight, b in layer.b.items():
        shape, a_shape = layer.shapes.get(weight, ()), layer.a[0].shard.shape
        sides = shape[-2:][::-1] if layer.settings.transposed else shape[-2:]
        if (
            len(shape) > 3
            or len(a_shape) != 2
            or not b
            or sides != (b[0].shard.shape[0], a_shape[1])
        ):
            problems.add(_UNFIT, weight)
        else:
            yield weight, _Update(layer.settings, shape, {"A": layer.a, "B": b})


def _box_of(memory: torch.Tensor, window: Window) -> torch.Tensor:
    """A shard's window is a plain box. This keeps its dimensions of size one."""
    return local_view(memory, window).view(list(map(len, window.bounds)))

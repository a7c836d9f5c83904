"""This module finds where each element of a parameter lies in the Hugging Face tensors.

It asks the planner of the weights' save, so the optimizer's state follows whatever rules map the
weights: a family's, an adapter's or the caller's own layout.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import torch

from dcp_hf.errors import Error
from dcp_hf.pieces import Shape, Window
from dcp_hf.planners.gc_pause import gc_paused
from dcp_hf.planners.save.options import SaveOptions
from dcp_hf.planners.save.regions import EXTRA_ROWS, PADDING
from dcp_hf.saving.planning import plan_local
from dcp_hf.tensors.local import LocalTensor, Shard
from dcp_hf.tensors.pytorch import local_part
from dcp_hf.training.model import Weights

# A tensor that the weights' save leaves out is stored under this prefix and the model's own name.
UNMAPPED = "unmapped."
# The rows of an embedding or head beyond the vocabulary are stored under its name and this suffix.
EXTRA = ".extra_rows"

# Most layers and experts have the same windows.
_shaped = lru_cache(maxsize=4096)(Window.shaped)


class Piece(NamedTuple):
    """A `Piece` ties elements of a stored tensor to addresses in a parameter's local memory."""

    name: str
    shape: Shape
    # This is a window onto the flattened tensor.
    window: Window
    # The stored weight is the parameter plus this. No moment is shifted.
    shift: float = 0.0
    # For rows beyond the vocabulary, the number of the first such row. `shape` then counts them.
    vocabulary: int = 0

    def of_elements(self, elements: range) -> "Iterator[Piece]":
        """Yields the parts that lie in a range of the parameter, with addresses in that range."""
        return (self._replace(window=part) for part in self.window.at_addresses(elements))

    def of_rows(self, start: float, stop: float) -> "Iterator[Piece]":
        """Yields the parts that lie in these rows of the stored tensor."""
        rows, width = math.prod(self.shape[:1]), math.prod(self.shape[1:])
        low, high = (int(min(max(row, 0), rows)) * width for row in (start, stop))
        return (self._replace(window=part) for part in self.window.clip(0, low, high))

    def stored_as(self, name: str, rows: range | None = None) -> "Piece":
        """Returns the same elements in the tensor `name`, which may have only these `rows`."""
        if rows is None:
            return self._replace(name=name)
        window = self.window.moved(0, -rows.start * math.prod(self.shape[1:]))
        return Piece(name, (len(rows), *self.shape[1:]), window, self.shift)

    @property
    def shifted_name(self) -> str:
        """The name under which the parameter's own values are stored, if there is a shift."""
        return f"{self.name}{-self.shift:+g}"

    def view(self, memory: torch.Tensor) -> torch.Tensor:
        """Returns the piece's elements in `memory`."""
        _, axes, offset = self.window
        sizes, strides = [a.size for a in axes], [a.stride for a in axes]
        return memory.as_strided(sizes, strides, memory.storage_offset() + offset)

    def local(self, memory: torch.Tensor) -> LocalTensor:
        """Returns the piece's elements in `memory` as a local tensor, for a load or a save."""
        windows = _shaped(self.window._replace(offset=0), self.shape)
        return LocalTensor(self.name, self.view(memory), [Shard(self.name, self.shape, windows)])


@dataclass
class Coordinates:
    """`Coordinates` says where one parameter or buffer is stored. It holds no tensor."""

    pieces: list[Piece] = field(default_factory=list)
    # The names of the stored tensors. A rank whose shard is empty still knows one of them.
    names: list[str] = field(default_factory=list)
    # The rows that the model never uses. Their gradients are zero, so their state is not stored.
    unused: list[Piece] = field(default_factory=list)


@gc_paused()
def find_coordinates(options: SaveOptions, weights: Weights) -> list[Coordinates]:
    """Returns the coordinates of each of `weights.owners`. Tied ones share one object."""
    proxies = {local: _proxy(local) for local in weights.owners}
    items = [
        (path, replace(value, local_tensors=[proxies[t] for t in value.local_tensors]))
        for path, value in weights.items
    ]
    plan, copies, tensors, _ = plan_local(options, items)
    originals = {id(proxy.tensor): local for local, proxy in proxies.items()}
    pieces, quantized = defaultdict[LocalTensor, list[Piece]](list), set()
    # Stored rows that the model discards have no state.
    held = {region.name: region.view.offset for region in plan.regions if region.origin == PADDING}
    for region, copy in zip(plan.regions, copies, strict=True):
        local = originals.get(id(tensors[copy.tensor].tensor))
        if local is None or not copy.stored or region.kind not in ("", *EXTRA_ROWS):
            quantized.add(local)
        # Any other region is a duplicate of this one, as a tied head is.
        elif region.name == copy.stored.name:
            piece = Piece(region.name, copy.stored.shape, copy.window, copy.shift)
            if region.name in held:
                rows = held[region.name] // math.prod(piece.shape[1:])
                piece = piece._replace(shape=(rows, *piece.shape[1:]))
            elif region.kind:
                shape = (local.shards[0].shape[0], *piece.shape[1:])
                piece = piece._replace(shape=shape, vocabulary=piece.shape[0])
            pieces[local].append(piece)

    by_owner = defaultdict[int, list[LocalTensor]](list)
    for local, owner in weights.owners.items():
        by_owner[id(owner)].append(local)
    found = {}
    for key, parts in by_owner.items():
        owner = weights.owners[parts[0]]
        if not quantized.isdisjoint(parts):
            found[key] = Coordinates()
            continue
        unused = [
            Piece(beside.name, beside.shape, window)
            for part in (parts if plan.unused else ())
            for name in {shard.name for shard in part.shards}
            for beside, window in plan.unused.get(str(name), ())
        ]
        if not (unused or any(part in pieces for part in parts)):
            pieces.update({part: _under_own_name(proxies[part]) for part in parts})
        found[key] = _of_owner(owner, {part: pieces[part] for part in parts}, unused)
    return [found[id(owner)] for owner in weights.owners.values()]


def _proxy(local: LocalTensor) -> LocalTensor:
    """Returns a plain tensor without data, whose shards are those of `local`.

    An empty shard becomes the first element, so that the plan shows what the tensor is called.
    """
    shards, shape, strides = local.shards, local.shapes[0], local.strides
    if _is_empty(local):
        ones = [tuple(min(1, size) for size in shard.shape) for shard in shards]
        shards = [
            shard._replace(windows=Window.box([0] * len(one), one, one))
            for shard, one in zip(shards, ones, strict=True)
        ]
    dtype = torch.float32 if local.computed else local.tensor.dtype
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return LocalTensor(local.label, tensor, shards, loaded_rows=local.loaded_rows)


def _is_empty(local: LocalTensor) -> bool:
    return not any(shard.windows for shard in local.shards)


def _under_own_name(local: LocalTensor) -> list[Piece]:
    return [
        Piece(UNMAPPED + shard.name, shard.shape, window.flat(shard.shape))
        for shard in local.shards
        if shard.name
        for window in shard.windows
    ]


def _of_owner(
    owner: torch.Tensor, parts: dict[LocalTensor, list[Piece]], unused: list[Piece]
) -> Coordinates:
    """Joins the pieces of a parameter's local tensors, which are tied or are views of it."""
    memory, joined = local_part(owner), dict[Piece, None]()
    names = list(
        dict.fromkeys(piece.name for pieces in (*parts.values(), unused) for piece in pieces)
    )
    for local, pieces in parts.items():
        start = 0 if local.staged else local.tensor.storage_offset() - memory.storage_offset()
        for piece in () if _is_empty(local) else pieces:
            window = piece.window._replace(offset=int(start) + piece.window.offset)
            joined[piece._replace(window=window)] = None
    covered = sum(
        view.numel for view in {piece.window.local.merged() for piece in (*joined, *unused)}
    )
    if covered < memory.numel() or any(len(local.shapes) > 1 for local in parts):
        if not owner.requires_grad:
            return Coordinates()
        raise Error(
            f"Only a part of {next(iter(parts)).label} has a place in the Hugging Face tensors, so "
            "its optimizer state would be lost. Have `drop` match all of a parameter, or none."
        )
    return Coordinates(list(joined), names, unused)

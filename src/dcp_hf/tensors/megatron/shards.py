"""This module makes local tensors of megatron-core's `ShardedTensor` and its factories.

Megatron spells one weight in several ways. All become one *global name*, with the layer and the
expert in the name and with gate and up as the two halves of `linear_fc1`:

    decoder.layers.mlp.experts.experts.linear_fc1.weight        layer and expert as leading axes
    decoder.layers.3.mlp.experts.experts.linear_fc1.weight      expert as a leading axis
    decoder.layers.3.mlp.experts.experts.5.linear_fc1.weight_v  the second half, on its own
    decoder.layers.3.mlp.experts.experts.5.linear_fc1.weight    the global name
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch

from dcp_hf.errors import Error
from dcp_hf.pieces import Shape, Window, contiguous_strides
from dcp_hf.requirements import check_version
from dcp_hf.tensors.local import LocalTensor, Shard, StagedTensor
from dcp_hf.tensors.megatron.loaded_rows import loaded_rows
from dcp_hf.tensors.pytorch import wrap

_UNNUMBERED = re.compile(r"(?:(?<=\blayers\.)|(?<=\bexperts\.experts\.))(?![0-9]+\.)")
# Megatron-Bridge stacks the attention of Gemma 4's two kinds of layers apart. A key that has its
# layer's number is in no stack, and does not need the kind.
_LAYER_KIND = re.compile(r"(?<=[0-9]\.self_attention)_(?:sliding|global)\b")
_GLU_HALF = re.compile(r"(.*\.linear_fc1\.(?:weight|bias))_([wv])")


def is_sharded(value: object) -> bool:
    """Returns whether `value` is one of Megatron's descriptions of a weight."""
    return _is_tensor(value) or (hasattr(value, "build_fn") and hasattr(value, "merge_fn"))


def is_bookkeeping(key: str, value: object) -> bool:
    """Returns whether an entry is Megatron's or Transformer Engine's state, and not a weight."""
    return (
        key.endswith("_extra_state")
        or type(value).__name__ == "LocalNonpersistentObject"
        or (hasattr(value, "unique_key") and not is_sharded(value))
    )


def check_unpadded(part: Any) -> None:
    """Refuses a shard that is padded within each tensor-parallel slice.

    The attribute that shows this is not a field of the dataclass, so a copy of `part` loses it.
    """
    if getattr(part, "gtp_pad_length", 0):
        raise Error(
            f"{part.key} is padded within each tensor-parallel slice, which cannot be mapped: "
            "choose a gtp_weight_remat_size that needs no padding."
        )


def from_megatron(entry: Any, tensor: object, parameter: torch.Tensor | None = None) -> LocalTensor:
    """Returns the shards that `entry` describes, as held in `tensor`, a view of `parameter`."""
    check_version("megatron.core")
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"{entry.key} has no data: pass the dict as sharded_state_dict() returns it.")
    if parameter is None:
        parameter = tensor if tensor._base is None else tensor._base
    local, rows = wrap(entry.key, tensor), loaded_rows(parameter)
    if _is_tensor(entry):
        if tuple(entry.local_shape) != tensor.shape:
            raise Error(f"{entry.key} has changed shape since its state dict was made: make anew.")
        shards = list(_shards(entry, local.strides, 0, 0))
        return replace(local, shards=shards, parameter=parameter, loaded_rows=rows)

    # Splitting a meta tensor shows the geometry, and whether the parts are views, at no cost.
    probe = torch.empty_strided(tensor.shape, local.strides, dtype=tensor.dtype, device="meta")
    parts = _tensors(replace(entry, data=probe).build())
    if all(part.data.untyped_storage() is probe.untyped_storage() for part in parts):
        shards = [
            shard
            for part in parts
            for shard in _shards(part, part.data.stride(), part.data.storage_offset(), 0)
        ]
        return replace(local, shards=shards, parameter=parameter, loaded_rows=rows)

    shards = [
        shard
        for slot, part in enumerate(parts)
        for shard in _shards(part, contiguous_strides(part.local_shape), 0, slot)
    ]
    return _FactoryTensor(
        entry.key,
        tensor,
        shards,
        parameter,
        rows,
        inner=local,
        factory=replace(entry, data=probe),
        part_shapes=[tuple(part.local_shape) for part in parts],
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _FactoryTensor(StagedTensor):
    """A `_FactoryTensor` has one buffer for each copy that a `ShardedTensorFactory` splits off."""

    # The tensor before it is split.
    inner: LocalTensor
    # Its data is on the meta device.
    factory: Any
    part_shapes: list[Shape]

    @property
    def computed(self) -> bool:
        return self.inner.computed

    @property
    def shapes(self) -> list[Shape]:
        return self.part_shapes

    def read(self) -> list[torch.Tensor]:
        parts = _tensors(replace(self.factory, data=self.inner.read()[0].detach()).build())
        return [part.data.contiguous() for part in parts]

    def write(self, buffers: list[torch.Tensor]) -> None:
        filled = iter(buffers)
        merged = self.factory.merge_fn(_map(self.factory.build(), lambda _: next(filled)))
        if self.inner.staged:
            self.inner.write([merged.contiguous()])
        else:
            self.tensor.copy_(merged)


def stored_shards(
    key: str, whole: Shape, start: Shape, shape: Shape, strides: Shape, offset: int
) -> Iterator[Shard]:
    """Returns the shards in a chunk of a `torch_dist` checkpoint, whose shape has leading axes."""
    part = SimpleNamespace(
        key=key, prepend_axis_num=0, global_shape=whole, global_offset=start, local_shape=shape
    )
    return _shards(part, strides, offset, 0)


def _shards(part: Any, strides: Sequence[int], offset: int, slot: int) -> Iterator[Shard]:
    """Yields one shard for each layer and expert that a `ShardedTensor` spans."""
    if getattr(part, "flattened_range", None) is not None:
        raise Error(f"{part.key} is flattened optimizer state: pass the model's weights only.")
    check_unpadded(part)
    key = _LAYER_KIND.sub("", part.key) if "self_attention_" in part.key else part.key
    sizes = (1,) * part.prepend_axis_num + tuple(part.local_shape)
    strides = (0,) * part.prepend_axis_num + tuple(strides)
    # Megatron-Bridge's one adapter for a rank's grouped experts has their key, but not their axis.
    segments = _UNNUMBERED.split(key, part.prepend_axis_num or -1 if ".adapter." in key else 0)
    numbered = len(segments) - 1
    if len(sizes) <= numbered or numbered < part.prepend_axis_num:
        segments, numbered = [key], 0

    shape, start = list(part.global_shape[numbered:]), list(part.global_offset[numbered:])
    if half := _GLU_HALF.fullmatch(key):
        segments[-1] = segments[-1][:-2]
        start[0] += shape[0] if half[2] == "v" else 0
        shape[0] *= 2
    for index in product(*map(range, sizes[:numbered])):
        numbers = [f"{part.global_offset[axis] + at}." for axis, at in enumerate(index)]
        name = "".join(a + b for a, b in zip(segments, [*numbers, ""], strict=True))
        at = offset + sum(i * stride for i, stride in zip(index, strides, strict=False))
        yield Shard(
            name, tuple(shape), Window.box(start, sizes[numbered:], strides[numbered:], at), slot
        )


def _is_tensor(value: object) -> bool:
    return hasattr(value, "prepend_axis_num") and hasattr(value, "global_offset")


def _tensors(built: Any) -> list[Any]:
    """Returns the `ShardedTensor`s in a factory's nested output."""
    found: list[Any] = []
    _map(built, found.append)
    return found


def _map(built: Any, visit: Callable[[Any], object]) -> Any:
    """Applies `visit` to a factory's nested output, which gives the form that `merge_fn` takes."""
    if isinstance(built, dict):
        return {key: _map(value, visit) for key, value in built.items()}
    if isinstance(built, list | tuple):
        return [_map(value, visit) for value in built]
    if _is_tensor(built):
        return visit(built)
    return built.unwrap() if hasattr(built, "unwrap") else built

"""This module makes local tensors of torch's own values: tensors, DTensors and ShardedTensors.

A DTensor's boxes come from its placements. DCP's chunk hook gives one box per rank, which is wrong
for a `_StridedShard` that no later `Shard` undoes.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as ShardPlacement
from torch.distributed.tensor.placement_types import _StridedShard

from dcp_hf.errors import Error
from dcp_hf.pieces import Shape, Window, contiguous_strides
from dcp_hf.tensors import megatron_fsdp, transformer_engine
from dcp_hf.tensors.local import LocalTensor, Shard, StagedTensor, addressable
from dcp_hf.tensors.megatron_fsdp import FlatShard
from dcp_hf.tensors.transformer_engine import has_one_scale

# The indices that a rank holds along one dimension, in local order.
Spans = list[range]
# One mesh dimension's cut: its size, this rank's coordinate, and the split factor.
Cut = tuple[int, int, int]


def from_torch(name: str, value: torch.Tensor) -> list[LocalTensor]:
    """Returns the local tensors of a state dict's value, whose whole tensor is called `name`."""
    shape = tuple(value.size())
    if isinstance(value, ShardedTensor):
        return [
            from_box(name, shard.tensor, shape, tuple(shard.metadata.shard_offsets))
            for shard in value.local_shards()
        ]
    if hasattr(value, "global_offsets"):
        return _boxes_within(name, value)
    local = value
    if isinstance(value, DTensor):
        if value.device_mesh.get_coordinate() is None:
            return []
        if (shard := megatron_fsdp.flat_shard(name, value)) is not None:
            return [_from_flat_shard(name, shard)]
        local = value._local_tensor
    if hasattr(local, "__create_chunk_list__") and hasattr(local, "__get_tensor_shard__"):
        return [
            from_box(
                name,
                local.__get_tensor_shard__(MetadataIndex(name, chunk.offsets, index)),
                shape,
                tuple(chunk.offsets),
            )
            for index, chunk in enumerate(local.__create_chunk_list__())
        ]
    if isinstance(value, DTensor):
        if has_one_scale(local) and local.shape != value.shape:
            raise Error(
                f"{name} is sharded and has one FP8 scale, on which its ranks would have to agree. "
                "Use Transformer Engine's blockwise or MXFP8 recipe, or ordinary parameters."
            )
        wrapped = wrap(name, local, value)
        wrapped.shards.append(Shard(name, shape, _windows(name, value, wrapped.strides)))
        return [wrapped]
    return [from_box(name, value, shape, (0,) * len(shape))]


def _from_flat_shard(name: str, shard: FlatShard) -> LocalTensor:
    """Returns Megatron-FSDP's part of a parameter, which torch's tensor parallelism may cut too."""
    shape, whole = tuple(shard.sharded.shape), shard.unsharded
    strides = contiguous_strides(local_part(whole).shape)
    if isinstance(whole, DTensor):
        windows = _windows(name, whole, strides)
    elif whole.shape == shape:
        windows = Window.box([0] * len(shape), shape, strides)
    else:
        raise Error(
            f"{name} is cut by Megatron's tensor parallelism, in a way that the tensor does not "
            "show. For a megatron-core model, pass dcp_hf.megatron.state_dict(model)."
        )
    local = wrap(name, local_part(shard.sharded), shard.sharded)
    local.shards.append(Shard(name, shape, windows).within(shard.elements))
    return local


def local_part(value: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in which this rank holds its part of a value."""
    return value._local_tensor if isinstance(value, DTensor) else value


def _boxes_within(name: str, value: Any) -> list[LocalTensor]:
    """Returns the boxes that the attributes of a DCP `CheckpointableTensor` describe."""
    boxes = zip(value.global_offsets, value.local_offsets, value.local_sizes, strict=True)
    return [
        from_box(
            name,
            value.detach()[tuple(slice(a, a + n) for a, n in zip(at, sizes, strict=True))],
            tuple(value.global_shape),
            tuple(start),
        )
        for start, at, sizes in boxes
    ]


def _windows(name: str, value: DTensor, strides: Sequence[int]) -> tuple[Window, ...]:
    """Returns the windows of the whole tensor that a DTensor's placements give this rank."""
    mesh, local = value.device_mesh, value._local_tensor
    # Megatron-FSDP's `fully_shard` notes each uneven shard's place on its state dict's values.
    if chunks := vars(local).get("__create_chunk_list__"):
        return Window.box(chunks()[0].offsets, local.shape, strides)
    orders = getattr(value._spec, "shard_order", None) or ()
    if any(sorted(order.mesh_dims) != list(order.mesh_dims) for order in orders):
        raise Error(
            f"{name} is cut in another order than that of its mesh's dimensions: redistribute it "
            "to its placements first."
        )
    cuts: list[list[Cut]] = [[] for _ in value.shape]
    for size, at, placement in zip(
        mesh.shape, mesh.get_coordinate() or (), value.placements, strict=True
    ):
        if isinstance(placement, _StridedShard):
            cuts[placement.dim].append((size, at, int(placement.split_factor)))
        elif isinstance(placement, ShardPlacement):
            cuts[placement.dim].append((size, at, 1))
        elif not placement.is_replicate():
            raise Error(
                f"{name} has the placement {placement}, so no rank holds its values: "
                "redistribute it to Shard or Replicate first."
            )

    readings = [
        _readings(size, tuple(along)) for size, along in zip(value.shape, cuts, strict=True)
    ]
    if local.numel() == 0 and any([] in options for options in readings):
        return ()
    held = [
        [spans for spans in options if _length(spans) == size]
        for options, size in zip(readings, local.shape, strict=False)
    ]
    if local.dim() != value.dim() or any(len(options) != 1 for options in held):
        raise Error(
            f"{name}: the placements {value.placements} of shape {tuple(value.shape)} do not tell "
            f"which part the local tensor of shape {tuple(local.shape)} is. Use sizes that the "
            "mesh divides evenly. Under Megatron-FSDP, pass dcp_hf.megatron.state_dict(model), or "
            "for a transformers model, model.state_dict(keep_vars=True)."
        )
    placed = [zip(spans, accumulate(map(len, spans), initial=0), strict=False) for (spans,) in held]
    return tuple(
        window
        for box in product(*placed)
        for window in Window.box(
            [span.start for span, _ in box],
            [len(span) for span, _ in box],
            strides,
            sum(at * stride for (_, at), stride in zip(box, strides, strict=True)),
        )
    )


@lru_cache(maxsize=1024)
def _readings(size: int, cuts: tuple[Cut, ...]) -> list[Spans]:
    """Returns the indices that the cuts leave this rank. Uneven sizes can give two answers.

    DTensor applies cuts in mesh order. FSDP2 cuts a parameter that TP has already cut, and records
    that as a split factor equal to the later cuts' product. The two agree where sizes divide.
    """
    readings = [_apply(size, cuts)]
    for at, (ranks, rank, factor) in enumerate(cuts):
        later = cuts[at + 1 :]
        if factor > 1 and factor == math.prod(cut[0] for cut in later):
            nested = _apply(size, [*cuts[:at], *later, (ranks, rank, 1)])
            if nested not in readings:
                readings.append(nested)
    return readings


def _apply(size: int, cuts: Sequence[Cut]) -> Spans:
    """Returns the indices that remain of a dimension after the cuts, taken in order."""
    spans = [range(size)] if size else []
    for ranks, rank, factor in cuts:
        groups = [_chunk(spans, factor, group) for group in range(factor)]
        spans = []
        for span in (span for group in groups for span in _chunk(group, ranks, rank)):
            if spans and spans[-1].stop == span.start:
                spans[-1] = range(spans[-1].start, span.stop)
            else:
                spans.append(span)
    return spans


def _chunk(spans: Spans, chunks: int, index: int) -> Spans:
    """Returns one chunk as `torch.chunk` cuts them, so the last ones may be short or empty."""
    width = -(-_length(spans) // chunks)
    low, taken = index * width, []
    for span in spans:
        if part := span[max(low, 0) : max(low + width, 0)]:
            taken.append(part)
        low -= len(span)
    return taken


def _length(spans: Spans) -> int:
    return sum(map(len, spans))


def wrap(label: str, tensor: torch.Tensor, owner: torch.Tensor | None = None) -> LocalTensor:
    """Returns the kind of local tensor that suits `tensor`. The caller adds its shards.

    `owner` is the DTensor that it is the local part of, if any.
    """
    if tensor.is_quantized or tensor.layout != torch.strided or tensor.is_nested:
        raise Error(
            f"{label} is a sparse, nested or torch-quantized tensor, which is not supported: build "
            "the model with ordinary parameters."
        )
    if addressable(tensor):
        return LocalTensor(label, tensor, [], dtensor=owner)
    if transformer_engine.is_quantized(tensor):
        transformer_engine.check_supported(label, tensor)
        owner = tensor if owner is None else owner
        return transformer_engine.TransformerEngineTensor(label, tensor, [], owner=owner)
    return StagedTensor(label, tensor, [])


def from_box(name: str, tensor: torch.Tensor, shape: Shape, start: Shape) -> LocalTensor:
    """Describes `tensor` as the box at `start` of a whole tensor of `shape`."""
    local = wrap(name, tensor)
    local.shards.append(Shard(name, shape, Window.box(start, tensor.shape, local.strides)))
    return local

"""A rank's local tensors, described as shards of named whole tensors."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from dcp_hf.errors import Error
from dcp_hf.pieces import Shape, View, Window, contiguous_strides
from dcp_hf.tensors import transformer_engine


class Shard(NamedTuple):
    """Part of the whole tensor `name`, held in one of its target's slots. No name: leave it be."""

    name: str | None
    shape: Shape
    windows: tuple[Window, ...]
    slot: int = 0


class Staging(NamedTuple):
    """Stand-ins for a tensor whose memory cannot be addressed directly.

    `split` gives contiguous buffers of `shapes` with the present values; `merge` writes them back.
    """

    shapes: list[Shape]
    split: Callable[[], list[torch.Tensor]]
    merge: Callable[[list[torch.Tensor]], object]
    # Whether the tensor holds its values quantized, and its codes if they can be had.
    lossy: bool = False
    scaled: transformer_engine.Scaled | None = None


@dataclass(frozen=True, eq=False)
class LocalTensor:
    """One local tensor. Its slots are its staging buffers, or else its own memory."""

    label: str
    tensor: torch.Tensor
    shards: list[Shard]
    staging: Staging | None = None
    # For a Megatron model: its own parameter or buffer, of which `tensor` may be only a view, and
    # how many rows a load has filled if that is the embedding or the head.
    parameter: torch.Tensor | None = None
    loaded_rows: int = 0

    @property
    def slots(self) -> list[View]:
        if self.staging:
            return [View.of(shape, contiguous_strides(shape)) for shape in self.staging.shapes]
        return [View.of(self.tensor.shape, self.tensor.stride())]

    @property
    def identity(self) -> Hashable:
        """Equal for targets that are the same memory, as tied weights are."""
        tensor = self.tensor
        if not addressable(tensor):
            return id(tensor)
        return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()

    @property
    def unallocated(self) -> bool:
        """On the meta device, or with its storage released, as offloading leaves it."""
        tensor = self.tensor
        if tensor.numel() == 0 or not addressable(tensor):
            return tensor.is_meta
        reach = sum(
            (n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        end = (tensor.storage_offset() + reach + 1) * tensor.element_size()
        return tensor.is_meta or tensor.untyped_storage().nbytes() < end


def addressable(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are simply the bytes at its strides."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def memory_of(
    label: str, tensor: torch.Tensor, owner: object = None
) -> tuple[Shape, Staging | None]:
    """The strides that windows onto `tensor` use, and its staging if it needs any.

    `owner` is the DTensor that it is the local part of, if any.
    """
    if tensor.is_quantized or tensor.layout != torch.strided or tensor.is_nested:
        raise Error(
            f"{label} is a sparse, nested or torch-quantized tensor, which is not supported: build "
            "the model with ordinary parameters."
        )
    if addressable(tensor):
        return tensor.stride(), None
    shape = tuple(tensor.shape)
    if transformer_engine.is_quantized(tensor):
        transformer_engine.check_supported(label, tensor)
        owner = tensor if owner is None else owner
        both = (
            partial(transformer_engine.dequantized, tensor),
            partial(transformer_engine.requantize, tensor, owner),
        )
        scaled = transformer_engine.scaled_of(tensor, owner)
        return contiguous_strides(shape), Staging([shape], *both, lossy=True, scaled=scaled)

    def split() -> list[torch.Tensor]:
        return [torch.empty(shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)]

    return contiguous_strides(shape), Staging([shape], split, lambda slots: tensor.copy_(slots[0]))


def local_view(tensor: torch.Tensor, window: Window) -> torch.Tensor:
    """The elements of `tensor` under a window, with one dimension for each of its axes."""
    shape, strides = [a.size for a in window.axes], [a.stride for a in window.axes]
    return tensor.detach().as_strided(shape, strides, tensor.storage_offset() + window.offset)


def from_box(name: str, tensor: torch.Tensor, shape: Shape, start: Shape) -> LocalTensor:
    """`tensor` as the box at `start` of a whole tensor of `shape`."""
    strides, staging = memory_of(name, tensor)
    shard = Shard(name, shape, Window.box(start, tensor.shape, strides))
    return LocalTensor(name, tensor, [shard], staging)


def wait_for_devices(tensors: Iterable[torch.Tensor]) -> bool:
    """Returns whether any of the tensors is on a CUDA device."""
    devices = {tensor.device for tensor in tensors if tensor.is_cuda}
    for device in devices:
        torch.cuda.synchronize(device)
    return bool(devices)

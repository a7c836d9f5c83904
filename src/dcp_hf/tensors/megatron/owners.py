"""This module traces a sharded state dict's tensors back to their parameters and buffers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor

from dcp_hf.errors import Error
from dcp_hf.pieces import Shape
from dcp_hf.tensors.local import addressable


@dataclass(frozen=True)
class Owner:
    """An `Owner` is the attribute of a module that holds a tensor, or a view of that attribute.

    It is looked up at each use, because `to`, `to_empty` and DDP replace tensors or their data.
    """

    module: torch.nn.Module
    attribute: str
    # Shape, strides and offset within the attribute, for a parameter that is stored in parts.
    view: tuple[Shape, Shape, int] | None = None

    def tensor(self) -> torch.Tensor:
        """Returns the tensor that the module holds now."""
        # A cast of the model narrows the router's bias, which Megatron widens again before use.
        if widen := getattr(type(self.module), "_maintain_float32_expert_bias", None):
            widen(self.module)
        return self.part_of(getattr(self.module, self.attribute))

    def part_of(self, whole: torch.Tensor) -> torch.Tensor:
        """Returns the owner's view of the attribute, or of a tensor that stands for it."""
        if self.view is None:
            return whole
        shape, strides, offset = self.view
        return whole.detach().as_strided(shape, strides, whole.storage_offset() + offset)


class Owners:
    """`Owners` indexes the parameters and buffers of a model's chunks by their memory."""

    def __init__(self, chunks: Iterable[torch.nn.Module]) -> None:
        self._held = [
            (tensor, Owner(module, attribute))
            for chunk in chunks
            for module in chunk.modules()
            for attribute, tensor in _own_tensors(module)
        ]
        self._by_identity = {id(tensor): owner for tensor, owner in self._held}

    def find(self, key: str, data: torch.Tensor) -> Owner:
        """Returns the owner of `data`, or raises if it is not the model's own memory."""
        if owner := self._by_identity.get(id(data)):
            return owner
        for tensor, owner in self._held if addressable(data) else ():
            if addressable(tensor) and tensor.untyped_storage() is data.untyped_storage():
                offset = int(data.storage_offset() - tensor.storage_offset())
                if tensor.is_contiguous() and 0 <= offset < tensor.numel():
                    view = (tuple(data.shape), data.stride(), offset)
                    return Owner(owner.module, owner.attribute, view)
        if any(isinstance(tensor, DTensor) for tensor, _ in self._held):
            raise Error(
                f"Under FSDP, sharded_state_dict() does not tell which part of {key} a rank holds: "
                "pass dcp_hf.megatron.state_dict(model) in its place."
            )
        raise Error(
            f"{key} in sharded_state_dict() is not the memory of a parameter or buffer of the "
            "model, so what is loaded into it would be lost, and what is saved from it stale. Make "
            "the dict anew, and have custom modules hand out their parameters."
        )


def _own_tensors(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for held in (module._parameters, module._buffers):
        yield from ((name, tensor) for name, tensor in held.items() if tensor is not None)

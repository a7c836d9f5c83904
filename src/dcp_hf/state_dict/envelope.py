"""This module carries one of our own values through DCP's default save planner to `HFWriter`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

_SCALAR = TensorWriteData(
    ChunkStorageMetadata(torch.Size(), torch.Size()), TensorProperties(), torch.Size()
)


@dataclass(frozen=True)
class Envelope(WriteItem):
    """An `Envelope` is a write item that holds its value.

    The value makes it, in DCP's `__create_write_items__` hook.
    """

    value: object = None

    @classmethod
    def of(cls, name: str, value: object) -> "Envelope":
        return cls(MetadataIndex(name, ()), WriteItemType.TENSOR, tensor_data=_SCALAR, value=value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Drops the value. Another writer leaves the item in its plan, which DCP then gathers."""
        return Envelope.of, (self.index.fqn, None)

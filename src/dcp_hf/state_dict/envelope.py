"""Gets one of our own values from DCP's default save planner to `HFWriter`."""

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
    """The write item that a value makes for itself, in DCP's `__create_write_items__` hook."""

    value: object = None

    @classmethod
    def of(cls, name: str, value: object) -> "Envelope":
        return cls(MetadataIndex(name, ()), WriteItemType.TENSOR, tensor_data=_SCALAR, value=value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another writer leaves the item in its plan, and the model must not be sent with it."""
        return Envelope.of, (self.index.fqn, None)

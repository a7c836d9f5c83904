"""This module flattens a state dict, and resolves each of its values to local tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch.distributed.checkpoint.planner import WriteItem

from dcp_hf.layouts.megatron.model import MegatronSettings
from dcp_hf.state_dict.envelope import Envelope
from dcp_hf.state_dict.megatron import MegatronWeight
from dcp_hf.tensors.local import LocalTensor
from dcp_hf.tensors.megatron.shards import from_megatron, is_sharded
from dcp_hf.tensors.pytorch import from_torch


@dataclass(frozen=True, eq=False)
class Resolved:
    """A `Resolved` has the local tensors of one value.

    It may itself stand in a state dict, for a value that is out of reach or has been copied.
    """

    local_tensors: list[LocalTensor]
    megatron: bool = False
    # These two are set for a `MegatronWeight`, which stands for one of its tensors' shards.
    model_settings: MegatronSettings | None = None
    global_name: str | None = None

    def __create_write_items__(self, name: str, value: object) -> list[WriteItem]:
        return [Envelope.of(name, self)]


def is_megatron(value: object) -> bool:
    """Returns whether a value describes a shard of a megatron-core model."""
    if isinstance(value, Resolved):
        return value.megatron
    return isinstance(value, MegatronWeight) or is_sharded(value)


class Resolver:
    """A `Resolver` gives the same local tensor to all values that share a Megatron parameter."""

    def __init__(self) -> None:
        self._local_tensors: dict[int, LocalTensor] = {}
        self._model_settings: dict[int, MegatronSettings] = {}

    def resolve(self, key: str, value: object) -> Resolved:
        """Returns the local tensors of a value that is a tensor or a Megatron shard."""
        if isinstance(value, Resolved):
            return value
        if isinstance(value, MegatronWeight):
            for entry in value.entries:
                if id(entry) not in self._local_tensors:
                    self._local_tensors[id(entry)] = entry.local()
            local_tensors = [self._local_tensors[id(entry)] for entry in value.entries]
            if id(value.model_settings) not in self._model_settings:
                self._model_settings[id(value.model_settings)] = value.model_settings.refreshed(
                    value.model
                )
            return Resolved(
                local_tensors,
                True,
                self._model_settings[id(value.model_settings)],
                value.global_name,
            )
        if isinstance(value, torch.Tensor):
            return Resolved(from_torch(key, value))
        return Resolved([from_megatron(value, getattr(value, "data", None))], megatron=True)


# The keys that lead to a value in a nested state dict.
Path = tuple[str, ...]


def flatten(value: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    """Yields each leaf of nested dicts and lists, with the keys that lead to it."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from flatten(inner, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from flatten(inner, (*path, str(index)))
    else:
        yield path, value

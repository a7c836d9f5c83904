"""A state dict's value of any kind, taken apart into targets."""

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
    """May itself stand in a state dict, for a value that is out of reach or has been copied."""

    local_tensors: list[LocalTensor]
    megatron: bool = False
    # For a value of `dcp_hf.megatron.state_dict`, which stands for one name among its targets'.
    model_settings: MegatronSettings | None = None
    global_name: str | None = None

    def __create_write_items__(self, name: str, value: object) -> list[WriteItem]:
        return [Envelope.of(name, self)]


def is_megatron(value: object) -> bool:
    if isinstance(value, Resolved):
        return value.megatron
    return isinstance(value, MegatronWeight) or is_sharded(value)


class Resolver:
    """Values that share a Megatron parameter get the same target."""

    def __init__(self) -> None:
        self._local_tensors: dict[int, LocalTensor] = {}
        self._model_settings: dict[int, MegatronSettings] = {}

    def resolve(self, key: str, value: object) -> Resolved:
        if isinstance(value, Resolved):
            return value
        if isinstance(value, MegatronWeight):
            for holding in value.holdings:
                if id(holding) not in self._local_tensors:
                    self._local_tensors[id(holding)] = holding.local()
            local_tensors = [self._local_tensors[id(holding)] for holding in value.holdings]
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
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from flatten(inner, (*path, str(key)))
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from flatten(inner, (*path, str(index)))
    else:
        yield path, value

"""A state dict's value of any kind, taken apart into targets."""

from dataclasses import dataclass

import torch
from torch.distributed.checkpoint.planner import WriteItem

from dcp_hf.layouts.dtensor import torch_targets
from dcp_hf.layouts.envelope import Envelope
from dcp_hf.layouts.megatron.leaves import MegatronWeight
from dcp_hf.layouts.megatron.shards import is_sharded, megatron_target
from dcp_hf.layouts.megatron.traits import Traits
from dcp_hf.layouts.targets import Target


@dataclass(frozen=True, eq=False)
class Resolved:
    """May itself stand in a state dict, for a value that is out of reach or has been copied."""

    targets: list[Target]
    megatron: bool = False
    # For a value of `dcp_hf.megatron.state_dict`, which stands for one name among its targets'.
    traits: Traits | None = None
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
        self._targets: dict[int, Target] = {}
        self._traits: dict[int, Traits] = {}

    def resolve(self, key: str, value: object) -> Resolved:
        if isinstance(value, Resolved):
            return value
        if isinstance(value, MegatronWeight):
            for holding in value.holdings:
                if id(holding) not in self._targets:
                    self._targets[id(holding)] = holding.target()
            targets = [self._targets[id(holding)] for holding in value.holdings]
            if id(value.traits) not in self._traits:
                self._traits[id(value.traits)] = value.traits.refreshed(value.model)
            return Resolved(targets, True, self._traits[id(value.traits)], value.global_name)
        if isinstance(value, torch.Tensor):
            return Resolved(torch_targets(key, value))
        return Resolved([megatron_target(value, getattr(value, "data", None))], megatron=True)

"""This module lists TensorRT-LLM's linear modules in terms of a family's roles."""

from typing import NamedTuple

from dcp_hf.families import Place
from dcp_hf.layouts.framework import ConversionSource


class LinearModule(NamedTuple):
    """A `LinearModule` is one of the linear modules of a TensorRT-LLM layer."""

    # The name within its layer.
    name: str
    # The roles of its weight, whose rows follow one another.
    roles: tuple[str, ...]
    # The dimension that tensor parallelism shards.
    dim: int
    # The roles of the module that the engine builder fuses this one with.
    beside: tuple[str, ...] = ()

    @property
    def routed(self) -> bool:
        """Whether its tensors are stacks, with a matrix for each expert."""
        return self.roles[0].startswith("expert_")

    def places(self, layer: int, experts: range) -> list[Place]:
        """Returns the place of each of the module's matrices in the model."""
        return [
            Place(layer=layer, expert=expert) for expert in (experts if self.routed else [None])
        ]


# The modules of a group must all be quantized in the same way.
ModuleGroup = tuple[LinearModule, ...]

_ATTENTION = (
    (LinearModule("attention.qkv", ("q", "k", "v"), 0),),
    (LinearModule("attention.dense", ("o",), 1),),
)
# `fc` is what Hugging Face calls the gate, and `gate` is not.
_DENSE = (
    (
        LinearModule("mlp.fc", ("gate",), 0, ("up",)),
        LinearModule("mlp.gate", ("up",), 0, ("gate",)),
    ),
    (LinearModule("mlp.proj", ("down",), 1),),
)
_ROUTED = (
    LinearModule("mlp.fc", ("expert_up", "expert_gate"), 0),
    LinearModule("mlp.proj", ("expert_down",), 1),
)
_SHARED = (
    (LinearModule("mlp.shared_expert.fc", ("shared_up", "shared_gate"), 0),),
    (LinearModule("mlp.shared_expert.proj", ("shared_down",), 1),),
)


def module_groups(source: ConversionSource) -> tuple[ModuleGroup, ...]:
    """Returns the linear modules of a layer, which are the same in every layer."""
    if not experts_of(source):
        return (*_ATTENTION, *_DENSE)
    return (*_ATTENTION, _ROUTED, *(_SHARED if has_shared_expert(source) else ()))


def experts_of(source: ConversionSource) -> range:
    """Returns the numbers of the routed experts, of which a dense model has none."""
    return range(source.sizes.experts if source.family.routed(source.sizes, 0) else 0)


def has_shared_expert(source: ConversionSource) -> bool:
    """Returns whether the layers have a shared expert."""
    return "shared_router" in source.family.beside_experts(source.sizes)


def layer_prefix(layer: int) -> str:
    return f"transformer.layers.{layer}."

"""TensorRT-LLM's linear modules, in roles."""

from typing import NamedTuple

from dcp_hf.families import Place
from dcp_hf.layouts.framework import ConversionSource


class LinearModule(NamedTuple):
    # Within its layer.
    name: str
    # Their rows follow one another.
    roles: tuple[str, ...]
    # What tensor parallelism cuts.
    dim: int
    # The roles of the module that the engine builder fuses this one with.
    beside: tuple[str, ...] = ()

    @property
    def routed(self) -> bool:
        """Whether its tensors are stacks, with a matrix for each expert."""
        return self.roles[0].startswith("expert_")

    def places(self, layer: int, experts: range) -> list[Place]:
        return [Place(layer=layer, expert=each) for each in (experts if self.routed else [None])]


# Modules that can only be quantized alike.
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
    """Every layer has the same."""
    if not experts_of(source):
        return (*_ATTENTION, *_DENSE)
    return (*_ATTENTION, _ROUTED, *(_SHARED if has_shared_expert(source) else ()))


def experts_of(source: ConversionSource) -> range:
    return range(source.sizes.experts if source.family.routed(source.sizes, 0) else 0)


def has_shared_expert(source: ConversionSource) -> bool:
    """Whether there is a shared expert."""
    return "shared_router" in source.family.beside_experts(source.sizes)


def layer_prefix(layer: int) -> str:
    return f"transformer.layers.{layer}."

"""The vocabulary in which a model family is declared.

A family gives each *role* ("q", "expert_gate", ...) its name on disk and its shape. Layouts are
written in roles, so a family and a layout meet without knowing of each other.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dcp_hf.errors import Error
from dcp_hf.pieces import Shape

LAYER = "model.layers.{layer}."


class Sizes:
    """A family's sizes as attributes, each read from `config.json` when first used."""

    def __init__(self, fields: "Mapping[str, Size]", config: Mapping[str, Any]) -> None:
        self.config = config
        self._fields = fields

    def __getattr__(self, name: str) -> int:
        if name not in self._fields:
            raise AttributeError(name)
        value = self._fields[name](self)
        setattr(self, name, value)
        return value


Size = Callable[[Sizes], int]


def setting(*keys: str, default: Size | int | None = None, least: int = 1) -> Size:
    """The size that `config.json` holds under the first of `keys` that is set."""

    def read(sizes: Sizes) -> int:
        for key in keys:
            value = sizes.config.get(key)
            if type(value) is int and least <= value < 2**63:
                return value
            if value is not None:
                raise Error(
                    f"config.json sets {key} to {value!r}, but it must be a whole number of at "
                    f"least {least}: correct the file."
                )
        if default is None:
            raise Error(f"config.json does not set {keys[0]}: restore the model's own config.json.")
        return default if isinstance(default, int) else default(sizes)

    return read


def switched(**roles: tuple[str, ...]) -> Callable[[Sizes], tuple[str, ...]]:
    """The roles of each keyword that `config.json` sets to true."""
    return lambda s: tuple(role for key in roles if s.config.get(key) for role in roles[key])


@dataclass(frozen=True)
class Stack:
    """All of a layer's experts in one tensor: the role is `part` of `parts` equal row ranges."""

    name: str
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class Weight:
    """How one role is stored.

    `name` may hold `{layer}`, `{expert}` and `{param}` (weight or bias). `shape` is the weight's; a
    bias has one element per row. `stack` is an alternative, used where the checkpoint has it.
    """

    name: str
    shape: Callable[[Sizes], Shape]
    stack: Stack | None = None


@dataclass(frozen=True)
class Family:
    """`name` is the `model_type` of `config.json`, and `stem` starts its transformers classes."""

    name: str
    stem: str
    sizes: Mapping[str, Size] = field(default_factory=dict)
    roles: Mapping[str, Weight] = field(default_factory=dict)
    # The roles that a layer's attention has, of those declared.
    attention: Callable[[Sizes], tuple[str, ...]] = lambda sizes: ("q", "k", "v", "o")
    # Those that an MoE layer has besides its router and routed experts.
    beside_experts: Callable[[Sizes], tuple[str, ...]] = lambda sizes: ()
    # Whether a layer is an MoE layer.
    routed: Callable[[Sizes, int], bool] = lambda sizes, layer: False
    # The roles that have a bias.
    biased: Callable[[Sizes], tuple[str, ...]] = lambda sizes: ()
    # Globs over tensors that a model need not load.
    optional: tuple[str, ...] = ()
    # Globs over tensors that a cast of the model leaves as they are.
    fp32: tuple[str, ...] = ()

    def derive(
        self,
        name: str,
        stem: str,
        *,
        sizes: Mapping[str, Size] | None = None,
        roles: Mapping[str, Weight] | None = None,
        **replaced: Any,
    ) -> "Family":
        """Adds to `sizes` and `roles`, and replaces any other field."""
        return replace(
            self,
            name=name,
            stem=stem,
            sizes={**self.sizes, **(sizes or {})},
            roles={**self.roles, **(roles or {})},
            **replaced,
        )

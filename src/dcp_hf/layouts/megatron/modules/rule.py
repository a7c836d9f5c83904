"""This module has the type of a row in the table of Megatron's modules, and its usual forms."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from dcp_hf.families import Sizes
from dcp_hf.layouts.megatron.arrangements import Arrangement, concatenated

# In a global name, the expert's number follows this.
EXPERTS = "mlp.experts.experts."


class Rule(NamedTuple):
    """A `Rule` is one row of the table: a module of Megatron's, and the roles that it holds."""

    # The name within its layer or model. `{}` stands for "weight" or "bias".
    name: str
    roles: tuple[str, ...]
    # The dimension of the weight that tensor parallelism splits. None if each rank has all of it.
    tp_dim: int | None = None
    arrange: Arrangement = concatenated
    # Whether each rank has its share of every role in turn, as with gate and up.
    split_by_role: bool = False
    # Whether it is a norm, whose weight may be zero-centered on either side.
    is_norm: bool = False
    # Whether the model may add zero rows, as it does to the vocabulary.
    padded: bool = False
    # Other names that layer specs give it.
    aliases: tuple[str, ...] = ()
    # The role of the norm that Transformer Engine may keep in it, as `layer_norm_weight`.
    folded_norm: str | None = None
    # If the sharded state dict has an entry for each role, the suffixes of those entries.
    sections: tuple[str, ...] = ()
    # When the module has an `_extra_state` entry in the sharded state dict.
    extra_state: Literal["always", "with_transformer_engine", "never"] = "never"
    # Further roles that a family must have, where other families use the name for something else.
    only_with: tuple[str, ...] = ()

    @property
    def required(self) -> tuple[str, ...]:
        """The roles that a family must have for the rule to apply."""
        return self.roles + self.only_with

    @property
    def folded_norm_name(self) -> str:
        return self.name.format("layer_norm_{}")


class Setting(NamedTuple):
    """A `Setting` pairs a field that a bridge's modules read with its source in `config.json`.

    It applies if the model's config has the field, and the family has `key` among its `defaults`,
    `constants` or `sizes`.
    """

    # An attribute of the model's `TransformerConfig`. It may be a dotted path.
    field: str
    key: str
    # Computes the field's value, if it is not that of `key`. A save then cannot write it back.
    value: Callable[[Sizes], Any] | None = None


def linear(module: str, *roles: str, **fields: Any) -> Rule:
    """Returns the rule for a linear layer's weight and bias."""
    return Rule(module + ".{}", roles, extra_state="always", **fields)


def norm(module: str, role: str, *aliases: str, arrange: Arrangement = concatenated) -> Rule:
    """Returns the rule for a norm, which layer specs may also name as one of `aliases`."""
    return Rule(
        module + ".{}",
        (role,),
        arrange=arrange,
        is_norm=True,
        aliases=tuple(alias + ".{}" for alias in aliases),
        extra_state="with_transformer_engine",
    )


def mlp(module: str, role_prefix: str, folded_norm: str | None = None) -> tuple[Rule, Rule]:
    """Returns the rules for a gated MLP whose roles start with `role_prefix`."""
    gate, up, down = (role_prefix + role for role in ("gate", "up", "down"))
    first = linear(module + "linear_fc1", gate, up, tp_dim=0, split_by_role=True)
    return first._replace(folded_norm=folded_norm), linear(module + "linear_fc2", down, tp_dim=1)


ATTENTION = "self_attention."

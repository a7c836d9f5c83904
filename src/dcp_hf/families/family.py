"""The vocabulary in which a model family is declared.

A family gives each *role* ("q", "expert_gate", ...) its name on disk and its shape. Layouts are
written in roles, so a family and a layout meet without knowing of each other.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dcp_hf.families.sizes import LayerTest, always, never
from dcp_hf.model_config import Size, Sizes
from dcp_hf.pieces import Expr, Shape


@dataclass(frozen=True)
class Weight:
    """How one role is stored.

        Weight("{block}self_attn.o_proj.{param}", lambda s: (s.hidden, s.heads * s.head_dim))

    Args:
        name: May hold `{base}`, `{top}` and `{towers}` (see `Prefixes`), `{block}` (a layer's
            prefix), `{layer}`, `{expert}`, and `{param}` ("weight" or "bias") or `{_bias}` (nothing
            or "_bias").
        shape: Of the stored weight as [out, in], for one expert. A bias has an element per row.
        take: Picks the role's rows from a tensor that holds several roles.
        stacked: Whether the tensor holds all of a layer's experts, along a first dimension.
        transposed: Whether the weight is stored as [in, out].
        either: Whether files have both orientations. `transposed` then only applies to new ones.
        otherwise: Another way, which is used if the checkpoint has that and not this.
    """

    name: str
    shape: Callable[[Sizes], Shape]
    take: Callable[[Sizes, Expr], Expr] | None = None
    stacked: bool = False
    transposed: bool = False
    either: bool = False
    otherwise: "Weight | None" = None

    def ways(self) -> "list[Weight]":
        return [self, *(self.otherwise.ways() if self.otherwise else ())]


class Prefixes(NamedTuple):
    """What stands before the names of the language model's body, of its head, and of the towers."""

    base: str
    top: str = ""
    towers: str = ""


class Tower(NamedTuple):
    """A part beside the language model, whose tensors are taken as they are."""

    # How its names start. Of several spellings, the last is for new files.
    spellings: tuple[str, ...]
    # The key of `config.json` that, if false, says that the model is without it.
    switch: str | None = None


@dataclass(frozen=True)
class Family:
    """`name` is the `model_type` of `config.json`, and `stem` starts its transformers classes."""

    name: str
    stem: str
    # The class that generates text, if it is not `stem` + "ForCausalLM".
    generator: str | None = None
    sizes: Mapping[str, Size] = field(default_factory=dict)
    roles: Mapping[str, Weight] = field(default_factory=dict)
    # The settings that apply where `config.json` is silent, and those that apply whatever it says.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    # Those that checkpoints use, the published ones first. A model without a head has none.
    prefixes: tuple[Prefixes, ...] = (Prefixes("model."), Prefixes(""))
    # By the name of their module in transformers.
    towers: Mapping[str, Tower] = field(default_factory=dict)
    # Whether the text config can tie the head against the outer one's word.
    tied_by_text: bool = False
    # Whether only transformers can say which modules it would load quantized, and by what names.
    irregular: bool = False
    # `{block}` for MTP layer `{layer}`, which is layer `{beyond}` if counted on from the others.
    mtp_block: str = "{base}layers.{beyond}."
    # The roles that a layer has, of those declared: its norms, its attention's, and in an MoE layer
    # those besides the router and the routed experts.
    norms: tuple[str, ...] = ("attention_norm", "mlp_norm")
    attention: Callable[[Sizes, int], tuple[str, ...]] = lambda sizes, layer: ("q", "k", "v", "o")
    beside_experts: Callable[[Sizes], tuple[str, ...]] = lambda sizes: ()
    # Whether a layer is an MoE layer, keeps to `sliding_window`, and applies RoPE.
    routed: LayerTest = never
    windowed: LayerTest = never
    rotated: LayerTest = always
    # The roles that have a bias.
    biased: Callable[[Sizes], tuple[str, ...]] = lambda sizes: ()
    # Whether a norm's role is stored less one, for a layer that computes with `1 + weight`.
    centred: Callable[[str], bool] = lambda role: False
    # Globs over tensors that a model need not load.
    optional: tuple[str, ...] = ()
    # Globs over tensors that a cast of the model leaves as they are.
    fp32: tuple[str, ...] = ()

    def derive(self, name: str, stem: str, **changes: Any) -> "Family":
        """Adds to `sizes`, `roles`, `defaults` and `constants`, and replaces any other field.

        family("llama").derive("mine", "Mine", biased=lambda sizes: ("q", "k", "v"))
        """
        for added in changes.keys() & {"sizes", "roles", "defaults", "constants"}:
            changes[added] = {**getattr(self, added), **changes[added]}
        changes.setdefault("generator", None)
        return replace(self, name=name, stem=stem, **changes)


def _share(
    part: int, widths: Callable[[Sizes], Shape], groups: Size
) -> Callable[[Sizes, Expr], Expr]:
    """A `take` for rows that come in `groups`, each with one run of every width in turn."""

    def take(sizes: Sizes, stored: Expr) -> Expr:
        count = groups(sizes)
        runs = [width // count for width in widths(sizes)]
        if count == 1:
            return stored.narrow(0, sum(runs[:part]), runs[part])
        grouped = stored.unflatten(0, (count, -1))
        return grouped.narrow(1, sum(runs[:part]), runs[part]).flatten(0, 1)

    return take


def fused(
    name: str,
    roles: tuple[str, ...],
    widths: Callable[[Sizes], Shape],
    *,
    groups: Size = lambda s: 1,
    columns: Callable[[Sizes], Shape] = lambda s: (s.hidden,),
    **options: Any,
) -> dict[str, Weight]:
    """Roles that share one stored tensor, in which they have `widths` rows."""
    return {
        role: Weight(
            name, lambda s: (sum(widths(s)), *columns(s)), _share(part, widths, groups), **options
        )
        for part, role in enumerate(roles)
    }

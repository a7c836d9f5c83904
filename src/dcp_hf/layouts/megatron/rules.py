"""This module looks up the table of Megatron's modules, whose rows are in `modules/`.

It is read in both directions: `rule_for` finds the rule for one of Megatron's names, and
`layer_rules` finds the module in which a layer keeps a role.
"""

import importlib
import pkgutil
import re
from collections.abc import Container, Iterator, Mapping
from functools import lru_cache
from typing import Any

from dcp_hf.families import Place
from dcp_hf.families.family import ROLE_KINDS
from dcp_hf.layouts.megatron import modules
from dcp_hf.layouts.megatron.modules.gpt import LATENT_LAYER
from dcp_hf.layouts.megatron.modules.rule import Rule, Setting

EMBEDDING = "embedding.word_embeddings.weight"
FINAL_NORM = "decoder.final_layernorm.weight"
HEAD = "output_layer.weight"

# The rules that share a name, each with "weight" or "bias". Those with the fewest roles are first.
_Candidates = tuple[tuple[Rule, str], ...]


def _rows(table: str) -> list[Any]:
    """Gathers one table from all of `modules/`."""
    files = (file.name for file in pkgutil.iter_modules(modules.__path__))
    imported = (importlib.import_module(f"{modules.__name__}.{file}") for file in files)
    return [row for module in imported for row in getattr(module, table, ())]


SETTINGS: list[Setting] = _rows("SETTINGS")
MODEL_RULES: list[Rule] = _rows("MODEL")
EXTENDING: frozenset[str] = frozenset(_rows("EXTENDING"))
# These are all the names of the final norm, which only the last pipeline stage has.
FINAL_NORMS = frozenset(
    name.format("weight")
    for rule in MODEL_RULES
    for name in (rule.name, *rule.aliases)
    if rule.roles == ("final_norm",)
)
_LAYER_RULES: list[Rule] = _rows("LAYER")
# The rules for the modules that megatron-core's own layer specs build.
STOCK_RULES = frozenset((*_rows("STOCK_LAYER"), *LATENT_LAYER))


def layer_rules(roles: Container[str], *, latent: bool) -> dict[str, Rule]:
    """Returns the modules for a family with these `roles`, each under its first role.

    They are megatron-core's own, wherever it has one.
    """
    usable = (
        rule
        for rule in _LAYER_RULES
        if all(role in roles for role in rule.required)
        and (rule.roles[0] != "q" or (rule in LATENT_LAYER) == latent)
    )
    # In both dicts, a later rule replaces an earlier one.
    by_name = {rule.name: rule for rule in sorted(usable, key=lambda rule: len(rule.required))}
    ranked = sorted(by_name.values(), key=lambda rule: (rule in STOCK_RULES, len(rule.roles)))
    return {rule.roles[0]: rule for rule in ranked}


def _spellings(rule: Rule) -> Iterator[tuple[str, Rule]]:
    """Yields every name that a row of the table covers, with the rule for that name alone."""
    for name in (rule.name, *rule.aliases):
        yield name, rule
    if rule.folded_norm:
        yield rule.folded_norm_name, Rule(rule.folded_norm_name, (rule.folded_norm,), is_norm=True)
    for section, role in zip(rule.sections, rule.roles, strict=False):
        name = f"{rule.name}.{section}"
        yield name, Rule(name, (role,), rule.tp_dim)


def _by_name(table: str) -> dict[str, _Candidates]:
    """Returns one table by name. A name without `{}` is a weight."""
    found: dict[str, _Candidates] = {}
    for name, rule in (spelling for row in _rows(table) for spelling in _spellings(row)):
        for param in ("weight", "bias") if "{}" in name else ("weight",):
            candidates = (*found.get(name.format(param), ()), (rule, param))
            found[name.format(param)] = tuple(sorted(candidates, key=lambda c: len(c[0].required)))
    return found


_LAYER_NAMES = _by_name("LAYER")
_MTP_NAMES = _by_name("MTP_LAYER") | {
    f"{inner_layer}.{name}": found
    for inner_layer in ("transformer_layer", "mtp_model_layer")
    for name, found in _LAYER_NAMES.items()
}
# The keys are what precedes a rule's name in a global name, without the layer's number.
_RULES_BY_PREFIX: Mapping[str, tuple[Place, Mapping[str, _Candidates]]] = {
    "": (Place(), _by_name("MODEL")),
    "decoder.layers.": (Place(), _LAYER_NAMES),
    "lightning_indexers.": (Place(), _by_name("BESIDE_LAYER")),
    "mtp.layers.": (Place(stack="mtp"), _MTP_NAMES),
    "vision_model.": (Place(stack="tower"), _by_name("TOWER")),
    "vision_model.decoder.layers.": (Place(stack="tower"), _by_name("TOWER_LAYER")),
}
_OUTER_MODEL = re.compile(r"(?:thinker\.)?(?:language_model\.)?")
_GLOBAL_NAME = re.compile(
    r"(?P<tower>vision_model\.)?"
    r"(?:(?P<stack>(?:decoder|mtp)\.layers\.|lightning_indexers\.)(?P<layer>[0-9]{1,9})\.)?"
    r"(?:(?P<experts>.*\.experts\.experts\.)(?P<expert>[0-9]{1,9})\.)?(?P<rest>.*)",
    re.DOTALL,
)


def within_model(name: str) -> str:
    """Removes the prefix that a multimodal model puts before the names of its `GPTModel`."""
    return _OUTER_MODEL.sub("", name, count=1)


def rule_for(name: str, roles: Container[str] = ROLE_KINDS) -> tuple[Rule, Place] | None:
    """Returns the rule for a global name, and the layer, expert and parameter that it names.

    If several rules have that name, the family's `roles` choose among them. The place is the same
    for all.
    """
    before, expert, after = split_at_expert(name)
    if (found := _parse_expert(before, after) if expert else _parse(name)) is None:
        return None
    candidates, (_, layer, _, stack) = found
    rule, param = candidates[0]
    if candidates[1:]:
        usable = (c for c in reversed(candidates) if all(role in roles for role in c[0].required))
        rule, param = next(usable, candidates[0])
    return rule, Place(param, layer, int(expert) if expert else found[1].expert, stack)


def split_at_expert(name: str) -> tuple[str, str, str]:
    """Returns what precedes `.experts.experts.`, the number after it, and what follows the number.

    The number is empty if the name is not an expert's.
    """
    before, marker, rest = name.rpartition(".experts.experts.")
    number, dot, after = rest.partition(".")
    valid = marker and dot and len(number) < 10 and number.isascii() and number.isdigit()
    return before, number if valid else "", after


@lru_cache(maxsize=64)
def _parse_expert(before: str, after: str) -> tuple[_Candidates, Place] | None:
    return _parse(f"{before}.experts.experts.0.{after}")


def _parse(name: str) -> tuple[_Candidates, Place] | None:
    match = _GLOBAL_NAME.fullmatch(within_model(name))
    parts = match.groupdict("") if match else {}
    place, rules = _RULES_BY_PREFIX.get(parts["tower"] + parts["stack"], (Place(), {}))
    if (found := rules.get(parts["experts"] + parts["rest"])) is None:
        return None
    layer, expert = (int(parts[key]) if parts[key] else None for key in ("layer", "expert"))
    # Without its number, an expert's name would be taken for the first expert's.
    if expert is None and ".experts.experts." in name:
        return None
    return found, Place(layer=layer, expert=expert, stack=place.stack)

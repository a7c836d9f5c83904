"""The table of Megatron's modules, as a whole."""

from dcp_hf.families import registry
from dcp_hf.layouts.megatron import rules


def test_no_family_has_two_rules_for_one_name_that_rank_alike():
    tables = [table for _, table in rules._RULES_BY_PREFIX.values()]
    shared = {name: each for table in tables for name, each in table.items() if each[1:]}
    assert "input_layernorm.weight" in shared
    ambiguous = set()
    for family in registry.FAMILIES.values():
        for name, candidates in shared.items():
            usable = [rule for rule, _ in candidates if family.roles.keys() >= set(rule.required)]
            best = [rule for rule in usable if len(rule.required) == len(usable[-1].required)]
            if len({(rule.roles, rule.arrange, rule.is_norm) for rule in best}) > 1:
                ambiguous.add((family.name, name))
    assert ambiguous == set()

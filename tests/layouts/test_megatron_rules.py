"""The table of Megatron's modules, as a whole."""

import pytest

from dcp_hf.catalog import Listed
from dcp_hf.families import registry
from dcp_hf.layouts.megatron import rules
from dcp_hf.layouts.megatron.layout import MegatronLayout
from tests.support.models import SETTINGS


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


def layout_of(family):
    return MegatronLayout(Listed({}, SETTINGS["llama"] | {"model_type": family}), None)


@pytest.mark.parametrize("family", ["llama", "glm4"])
@pytest.mark.parametrize("module", ["norm", "post_attention_layernorm", "self_attention.linear_q"])
def test_a_module_that_is_named_like_another_familys_gets_no_stored_tensor(family, module):
    name = f"decoder.layers.0.{module}.weight"
    assert rules.rule_for(name)
    assert set(layout_of(family).sources(name)) <= {name}


@pytest.mark.parametrize("module", ["embed_norm", "per_layer_embedding", "per_layer_model_proj"])
def test_an_added_module_keeps_its_name_although_another_family_has_it(module):
    assert rules.rule_for(name := f"{module}.weight")
    assert layout_of("llama").own_name(name) == name

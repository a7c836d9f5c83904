"""What is worked out for one layer or expert, and repeated, agrees with working out each."""

import random

import pytest
import torch
from transformers import CONFIG_MAPPING
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from dcp_hf.catalog import Listed
from dcp_hf.layouts.megatron.layout import MegatronLayout
from dcp_hf.layouts.transformers.renaming import conversion_groups
from dcp_hf.pieces import Window, contiguous_strides
from dcp_hf.storage.checkpoint import Checkpoint
from tests.support.loading import blanks, refusal, rewrite

NAMES = [
    f"model.layers.{layer}.{module}.experts.{expert}.{part}.weight"
    for layer in (0, 1, 10)
    for module, parts in (("mlp", ["gate_proj", "up_proj"]), ("block_sparse_moe", ["w1", "w2"]))
    for expert in (*range(13), 99, 100, 101, "shared")
    for part in parts
]
NAMES += ["model.layers.1.mlp.experts", "model.layers.1.mlp.gate.weight", "model.norm.weight"]


def assert_grouped_as_by_transformers(make_rules):
    """Compares with the loop of `from_pretrained`. Each side has its own rules and their state."""

    def divided():
        rules = make_rules()
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        return [rule for rule in rules if rule not in converters], converters

    rules, expected = divided(), {}
    for stored in sorted(NAMES, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(stored, *rules)
        expected.setdefault(name, {}).setdefault(pattern, []).append(stored)
    shuffled = random.Random(0).sample(NAMES, len(NAMES))
    found = conversion_groups(shuffled, *divided(), "absent", dict.fromkeys(expected, 0))
    assert list(found.items()) == list(expected.items())
    assert list(map(list, found.values())) == list(map(list, expected.values()))


def stacking(pattern):
    return loading.WeightConverter(pattern, "experts.stack", [loading.MergeModulelist()])


def test_every_model_type_groups_names_as_transformers_does():
    distinct = {repr(get_checkpoint_conversion_mapping(kind)): kind for kind in CONFIG_MAPPING}
    kinds = [kind for text, kind in distinct.items() if "experts" in text]
    assert len(kinds) > 5
    for kind in kinds:
        assert_grouped_as_by_transformers(lambda kind=kind: get_checkpoint_conversion_mapping(kind))


@pytest.mark.parametrize(
    "renamings",
    [
        [(r"experts\.5\.", "other.")],
        [(r"experts\.[3-6]\.", "other.")],
        [(r"experts\.\d1\.", "other.")],
        [(r"experts\.\d\d\.", "other.")],
        [(r"experts\.(\d+)\.w", r"experts.e\1.w"), (r"experts\.e5", "other")],
    ],
    ids=str,
)
def test_a_rule_may_single_out_experts_between_the_first_and_the_last(renamings):
    assert_grouped_as_by_transformers(
        lambda: [*(loading.WeightRenaming(*each) for each in renamings), stacking("experts.*.w1")]
    )


def test_a_rule_may_depend_on_the_names_before():
    class Counting(loading.WeightRenaming):
        calls = 0

        def rename_source_key(self, key):
            self.calls += 1
            return key.replace("experts.", "other.") if self.calls % 23 == 0 else key, None

    assert_grouped_as_by_transformers(lambda: [Counting("a", "b"), stacking("experts.*.w1")])


@pytest.mark.parametrize("expert", [0, 2])
@pytest.mark.parametrize(
    "damage", [lambda t: t.t().contiguous(), lambda t: t.to(torch.int16)], ids=["shape", "dtype"]
)
def test_an_expert_of_a_later_layer_is_checked_against_its_header(saved, tmp_path, expert, damage):
    checkpoint, name = saved("qwen3_moe"), f"model.layers.1.mlp.experts.{expert}.down_proj.weight"
    path = rewrite(checkpoint.path, tmp_path, lambda held: held.update({name: damage(held[name])}))
    assert name in refusal(blanks(checkpoint.state), path)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("lost", ["nothing", ".experts.0.", ".experts.2."])
@pytest.mark.parametrize("stacked", [False, True])
def test_a_megatron_expert_is_bound_as_if_it_were_the_first(saved, family, lost, stacked):
    stored = Checkpoint(saved(family, stacked=stacked).path)
    infos = {name: stored.info(name) for name in stored.names if lost not in name}
    catalog = Listed(infos, stored.config)

    def described(layout, name):
        expr, *rest = layout.bind(name)
        start, shape = [size // 4 for size in expr.shape], [size // 2 for size in expr.shape]
        (window,) = Window.box(start, shape, contiguous_strides(shape))
        return list(expr.pieces(window)), list(expr.sources()), layout.sources(name), rest

    shared = MegatronLayout(catalog, None)
    for layer in (0, 1):
        for expert in range(4):
            for module in ("linear_fc1", "linear_fc2"):
                name = f"decoder.layers.{layer}.mlp.experts.experts.{expert}.{module}.weight"
                assert described(shared, name) == described(MegatronLayout(catalog, None), name)

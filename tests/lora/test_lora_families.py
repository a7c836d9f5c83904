"""Adapters of the families whose layers Megatron, the files and transformers arrange apart."""

from functools import partial
from types import MethodType

import peft
import pytest
import torch

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from dcp_hf.lora.expressions import ColumnsOf, RowsOf, matrices_of
from dcp_hf.pieces import Stored, Window, concat
from harness import worlds
from tests.support import adapters, zoo
from tests.support.adapters import ATTENTION, assert_close, assert_far
from tests.support.loading import load
from tests.support.megatron_lora import LATENT, LINEAR, PLAIN, logits_of
from tests.support.megatron_models import as_bridge
from tests.support.saving import pretrained, refused, save

TARGETS = {*LINEAR, *LATENT, "in_proj", "out_proj", "router"}
# Gated attention and DeltaNet, weights fused on disk, stacks that are transposed or interleaved,
# and names that transformers changes.
FAMILIES = ["qwen3_next", "phi3", "gpt_oss", "llama4_text", "mixtral", "qwen2_5_vl"]


def reopened(checkpoint, folder=None):
    kind = zoo.model_class(checkpoint.config)
    return pretrained(folder or checkpoint.path, kind, attn_implementation="eager")


def export_and_import(family, checkpoint, folder):
    from harness import cpu_lora, cpu_megatron, towers

    routed = any("experts" in name for name in checkpoint.state)
    parallel = cpu_megatron.Parallel(tp=2, **{"ep": 2, "etp": 1} if routed else {})
    (model,) = chunks = cpu_megatron.build(checkpoint.path, parallel, vocab=128)
    normed = {n.split(".")[-2] for n, _ in model.named_modules() if n.endswith(".post_layernorm")}
    cpu_lora.wrap_with_bridge(chunks, **PLAIN | {"target_modules": TARGETS - normed})
    held = {}
    if family == "qwen2_5_vl":
        config = peft.LoraConfig(target_modules=["qkv"], r=2, lora_alpha=3)
        tower = reopened(checkpoint).model.visual
        held = {"visual": peft.inject_adapter_in_model(config, tower, "tuned")}
    if zoo.ZOO[family].towers:
        model = towers.Multimodal(model, held)
    state, source = dcp_hf.megatron.state_dict(model), {"source": checkpoint.path}
    load(state, checkpoint.path)
    cpu_lora.randomize([model])
    logits = logits_of(chunks)

    copies = {"peft_type": "LORA", "modules_to_save": ["lm_head", "embed_tokens"]}
    config = None if chunks[0].share_embeddings_and_output_weights else copies
    save(state, folder / "adapter", HFSavePlanner(adapter="tuned"), config=config, **source)
    save(state, folder / "merged", HFSavePlanner(merge_adapter=True), **source)
    for weight in cpu_lora.adapter_weights([model]).values():
        weight.detach().fill_(torch.nan)
    load(state, folder / "adapter", HFLoadPlanner(adapter="tuned"))
    assert torch.equal(logits_of(chunks), logits)
    return logits


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_gives_megatrons_logits(family, specimen, tmp_path):
    checkpoint = specimen(family)
    logits, _ = worlds.run(2, export_and_import, family, checkpoint, tmp_path)

    assert_far(logits, checkpoint.logits)
    merged = reopened(checkpoint, tmp_path / "merged")
    adapted = adapters.opened(reopened(checkpoint), tmp_path / "adapter")
    assert_close(zoo.logits_of(merged), logits)
    assert_close(zoo.logits_of(adapted), logits)
    # A tower's adapter has no part in those.
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict())
    if family == "qwen2_5_vl":
        name = "model.visual.blocks.1.attn.qkv.weight"
        assert_far(merged.state_dict()[name], checkpoint.state[name])


def with_adapters_described(layer, prefix="", sharded_offsets=(), metadata=None):
    own = type(layer).sharded_state_dict(layer, prefix, sharded_offsets, metadata)
    for name, child in layer.named_children():
        if name.endswith(("_proj", "_qkvz", "_ba")):
            own |= child.sharded_state_dict(f"{prefix}{name}.", sharded_offsets, metadata)
    return own


def through_delta_net(kind, checkpoint, folder):
    from harness import cpu_lora, cpu_megatron, hybrids

    edit = partial(as_bridge, kind, checkpoint.config) if kind else None
    chunks = cpu_megatron.build(checkpoint.path, cpu_megatron.Parallel(tp=2), vocab=128, edit=edit)
    lora = PLAIN | {"target_modules": ["in_proj", "in_proj_qkvz", "in_proj_ba", *LINEAR[:2]]}
    if kind is None:
        cpu_lora.wrap_with_bridge(chunks, **lora)
    else:
        chunks = cpu_lora.wrap_with_peft(chunks, tuned=lora)
    for module in chunks[0].modules():
        if isinstance(module, hybrids.ByKeyHead):
            module.sharded_state_dict = MethodType(with_adapters_described, module)
        elif isinstance(module, cpu_lora.PeftLayer):
            # The harness reorders a layer's output in a hook, which must see the adapter's too.
            base = module.base_layer
            module._forward_hooks, base._forward_hooks = base._forward_hooks, module._forward_hooks
    state = dcp_hf.megatron.state_dict(chunks)
    load(state, checkpoint.path)
    load(state, folder / "peft", HFLoadPlanner(adapter="tuned"))
    save(state, folder / "ours", HFSavePlanner(adapter="tuned"), source=checkpoint.path)
    return logits_of(chunks)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("qwen3_5_text", None), ("qwen3_5_text", "SplitByKeyHead"), ("qwen3_next", "ByKeyHead")],
    ids=["in six parts", "in_proj_qkvz and in_proj_ba", "in_proj by key head"],
)
def test_pefts_delta_net_adapter_gives_its_logits_and_comes_back(family, kind, specimen, tmp_path):
    checkpoint = specimen(family)
    parts = ("qkvz", "ba") if family == "qwen3_next" else ("qkv", "z", "b", "a")
    targets = [*ATTENTION, *(f"in_proj_{part}" for part in parts)]
    settings = PLAIN | {"target_modules": targets}
    expected = adapters.trained(checkpoint, tmp_path / "peft", fusable=True, **settings)

    assert_close(worlds.run(2, through_delta_net, kind, checkpoint, tmp_path)[0], expected)
    assert torch.equal(adapters.peft_logits(checkpoint, tmp_path / "ours"), expected)


def after_a_norm(checkpoint, folder):
    from harness import cpu_lora, cpu_megatron

    chunks = cpu_megatron.build(checkpoint.path, cpu_megatron.Parallel(), vocab=128)
    state = dcp_hf.megatron.state_dict(cpu_lora.wrap_with_bridge(chunks, **PLAIN))
    return refused(state, folder, HFSavePlanner(merge_adapter=True), source=checkpoint.path)


def test_an_adapter_that_is_added_after_a_norm_is_refused(specimen, tmp_path):
    (said,) = worlds.run(1, after_a_norm, specimen("glm4"), tmp_path)
    assert "end in a norm" in said and "layers.0.mlp.linear_fc2" in said


def evaluated(expr, tensors):
    result = torch.zeros(expr.shape, dtype=torch.int64)
    for source, window in expr.pieces(*Window.box((0, 0), expr.shape, result.stride())):
        flat, sizes = (
            window.flat(source.shape),
            [axis.size for axis in window.flat(source.shape).axes],
        )
        values = tensors[source.name].as_strided(sizes, [a.step for a in flat.axes], flat.start[0])
        result.as_strided(sizes, [axis.stride for axis in flat.axes], flat.offset).copy_(values)
    return result


def test_factors_follow_a_rule_that_reorders_columns_as_well_as_rows():
    def arranged(first, second, join):
        rows = join([part.unflatten(0, (2, -1)) for part in (first, second)], 1).flatten(0, 1)
        return rows.unflatten(1, (2, 3)).transpose(1, 2).flatten(1, 2)

    shapes = {"a": (2, 6), "q": (4, 2), "k": (2, 2)}
    values = {name: torch.randint(-99, 99, shape) for name, shape in shapes.items()}
    weight = arranged(Stored("q", (4, 6)), Stored("k", (2, 6)), concat)
    matrices = matrices_of(weight)
    b = RowsOf((6, 2), weight, {m: Stored(m.stored.name, shapes[m.stored.name]) for m in matrices})
    for matrix, row in matrices.items():
        a = ColumnsOf((2, 6), weight, matrix, row, Stored("a", (2, 6)))
        expected = arranged(values["q"] @ values["a"], values["k"] @ values["a"], torch.cat)
        assert torch.equal(evaluated(b, values) @ evaluated(a, values), expected)
    assert len(matrices) == 2
    assert matrices_of(concat([Stored("q", (4, 3)), Stored("k", (4, 3))], 1)) is None
    assert matrices_of(Stored("q", (4, 6)).reshape((2, 12))) is None

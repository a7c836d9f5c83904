"""Adapters of the families whose layers Megatron, the files and transformers arrange apart."""

import pytest
import torch

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests import adapters, zoo
from tests.adapters import assert_close, assert_far
from tests.loading import load
from tests.saving import pretrained, save
from tests.test_lora_megatron import LATENT, LINEAR, PLAIN, logits_of

TARGETS = [*LINEAR, *LATENT, "linear_q_proj", "in_proj", "out_proj", "router"]


def reopened(checkpoint, folder=None):
    kind = zoo.model_class(checkpoint.config)
    return pretrained(folder or checkpoint.path, kind, attn_implementation="eager")


def export_and_import(family, checkpoint, folder):
    from harness import cpu_lora, cpu_megatron, towers

    routed = any("experts" in name for name in checkpoint.state)
    parallel = cpu_megatron.Parallel(tp=2, **{"ep": 2, "etp": 1} if routed else {})
    (model,) = chunks = cpu_megatron.build(checkpoint.path, parallel, vocab=128)
    normed = {n.split(".")[-2] for n, _ in model.named_modules() if n.endswith(".post_layernorm")}
    cpu_lora.wrap_with_bridge(chunks, **PLAIN | {"target_modules": set(TARGETS) - normed})
    if zoo.ZOO[family].towers:
        model = towers.Multimodal(model, {})
    state, source = dcp_hf.megatron.state_dict(model), {"source": checkpoint.path}
    load(state, checkpoint.path)
    cpu_lora.randomize(chunks)
    logits = logits_of(chunks)
    copies = {"lora_alpha": 6, "modules_to_save": ["lm_head", "embed_tokens"]}
    config = None if chunks[0].share_embeddings_and_output_weights else copies
    save(state, folder / "adapter", HFSavePlanner(adapter="tuned"), config=config, **source)
    save(state, folder / "merged", HFSavePlanner(merge_adapter=True), **source)
    for weight in cpu_lora.adapter_weights(chunks).values():
        weight.detach().fill_(torch.nan)
    load(
        state,
        folder / "peft" if (folder / "peft").exists() else folder / "adapter",
        HFLoadPlanner(adapter="tuned"),
    )
    return logits, logits_of(chunks)


@pytest.mark.parametrize("family", [f for f, s in zoo.ZOO.items() if not s.like])
def test_peft_gives_megatrons_logits(family, specimen, tmp_path):
    checkpoint = specimen(family)
    logits, reloaded = worlds.run(2, export_and_import, family, checkpoint, tmp_path, seconds=20)[0]

    assert_far(logits, checkpoint.logits)
    assert torch.equal(reloaded, logits)
    assert_close(zoo.logits_of(reopened(checkpoint, tmp_path / "merged")), logits)
    assert_close(zoo.logits_of(adapters.opened(reopened(checkpoint), tmp_path / "adapter")), logits)

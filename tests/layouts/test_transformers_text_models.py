"""A text model's own class, on the checkpoint of the multimodal model that contains it."""

import pytest
import torch
import transformers

from dcp_hf import HFLoadPlanner, HFSavePlanner
from tests.support import models, zoo
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.saving import assert_stores, pretrained, save

OTHERS = ("mistral3", "internvl", "kimi_k25", "llama4", "ovis2_5", "qwen2_audio", "qwen3_asr")
OTHERS += ("llava_onevision1_5", "minicpmv4_6")


@pytest.mark.parametrize(
    "family", ["gemma3", *(pytest.param(family, marks=pytest.mark.long) for family in OTHERS)]
)
def test_it_loads_the_language_model_and_its_save_keeps_the_towers(family, specimen, tmp_path):
    checkpoint = specimen(family)
    model = models.blank(checkpoint.config.text_config)

    report = load(model.state_dict(), checkpoint.path, HFLoadPlanner(model=model))

    assert (zoo.logits_of(model) - checkpoint.logits).abs().max() < 1e-4
    towers = [n for n in stored(checkpoint.path) if any(t in n for t in zoo.ZOO[family].towers)]
    assert report.unused == sorted(towers)
    save(model.state_dict(), tmp_path / "same", source=checkpoint.path)
    assert_stores(tmp_path / "same", stored(checkpoint.path))

    models.randomize(model, seed=5)
    save(model.state_dict(), tmp_path / "new", HFSavePlanner(model=model), source=checkpoint.path)
    whole = pretrained(tmp_path / "new", zoo.model_class(family))
    assert (zoo.logits_of(whole) - zoo.logits_of(model)).abs().max() < 1e-4


def test_a_base_model_loads_too_and_a_missing_tensor_is_still_refused(specimen, tmp_path):
    checkpoint = specimen("gemma3")
    state = transformers.AutoModel.from_config(checkpoint.config.text_config).state_dict()
    load(state, checkpoint.path)
    for name, tensor in state.items():
        assert torch.equal(tensor, checkpoint.state["model.language_model." + name])

    lacking = rewrite(
        checkpoint.path, tmp_path, lambda t: t.pop("language_model.model.norm.weight")
    )
    assert "norm.weight" in refusal(state, lacking)

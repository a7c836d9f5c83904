"""Megatron models that classify, give rewards or only embed."""

import pytest
import torch
import transformers

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests.support.loading import load, refusal, stored
from tests.support.models import TOKENS, randomize
from tests.support.saving import assert_stores, pretrained, read_json, refused, save

HEAD = "lm_head.weight"


def classifier(path, labels, *, bias=False):
    from harness import cpu_megatron, layers

    (model,) = cpu_megatron.build(path, cpu_megatron.Parallel(tp=2, pp=2), vocab=128, tied=False)
    if model.post_process:
        model.output_layer = layers.Duplicated(32, labels, bias=bias)
    return model


def run(model):
    from harness import cpu_megatron

    return cpu_megatron.logits([model], TOKENS)


def per_token(model):
    with torch.no_grad():
        return model.score(model.model(TOKENS).last_hidden_state)


def load_classifier(path, folder):
    model = classifier(path, 3)
    load(dcp_hf.megatron.state_dict(model), path)
    save(dcp_hf.megatron.state_dict(model), folder, source=path)
    return run(model), refusal(
        dcp_hf.megatron.state_dict(classifier(path, 2)), path, HFLoadPlanner()
    )


def test_a_classifier_loads_from_score_and_saves_to_it(saved, tmp_path):
    kind = transformers.Qwen3ForSequenceClassification
    model = randomize(kind.from_pretrained(saved("qwen3").path, num_labels=3))
    model.save_pretrained(tmp_path / "in")

    *_, (logits, message) = worlds.run(4, load_classifier, tmp_path / "in", tmp_path / "out")

    assert (logits - per_token(model)).abs().max() < 1e-4
    assert "is (2, 32) in the model but (3, 32)" in message
    assert_stores(tmp_path / "out", stored(tmp_path / "in"))
    assert read_json(tmp_path / "out" / "config.json") == read_json(tmp_path / "in" / "config.json")


def add_head(path, folder, bias):
    torch.manual_seed(0)
    model = classifier(path, 1, bias=bias)
    state = dcp_hf.megatron.state_dict(model)
    message = refusal(state, path, HFLoadPlanner())
    load(state, path, HFLoadPlanner(allow_missing="score.*", allow_unused=HEAD))
    save(state, folder, HFSavePlanner(drop=HEAD), source=path)
    return run(model), message


@pytest.mark.parametrize(
    ("tied", "kind"),
    [
        (False, transformers.Qwen3ForSequenceClassification),
        (True, transformers.Qwen3ForSequenceClassification),
        (False, transformers.Qwen3ForTokenClassification),
    ],
)
def test_a_new_reward_head_makes_a_classifier_that_transformers_opens(saved, tmp_path, tied, kind):
    checkpoint = saved("qwen3", tie_word_embeddings=tied)
    bias = "Token" in kind.__name__
    *_, (rewards, message) = worlds.run(4, add_head, checkpoint.path, tmp_path, bias)

    assert "score.weight" in message
    assert read_json(tmp_path / "config.json")["architectures"] == [kind.__name__]
    assert (per_token(pretrained(tmp_path, kind)) - rewards).abs().max() < 1e-4


def embed(path, folder, drop):
    from harness import cpu_megatron

    (model,) = cpu_megatron.build(path, cpu_megatron.Parallel(tp=2), vocab=128, tied=False)
    model.post_process = False
    del model.output_layer
    state = dcp_hf.megatron.state_dict(model)
    message = (refusal(state, path), refused(state, folder, source=path)) if drop else ()
    load(state, path, HFLoadPlanner(allow_unused=drop))
    save(state, folder, HFSavePlanner(drop=drop), source=path)
    with torch.no_grad():
        return model(TOKENS, None, None).transpose(0, 1), message


@pytest.mark.parametrize("drop", [[], [HEAD]], ids=["a base model", "a language model"])
def test_a_model_without_a_head_gives_transformers_hidden_states(saved, tmp_path, drop):
    path, model = saved("qwen3").path, transformers.AutoModel.from_pretrained(saved("qwen3").path)
    if not drop:
        model.save_pretrained(path := tmp_path / "in")

    (hidden, messages), _ = worlds.run(2, embed, path, tmp_path / "out", drop)

    assert all(HEAD in message for message in messages)
    assert read_json(tmp_path / "out" / "config.json")["architectures"] == ["Qwen3Model"]
    for each in (model, pretrained(tmp_path / "out", transformers.AutoModel)):
        assert (each(TOKENS).last_hidden_state - hidden).abs().max() < 1e-4

"""Multi-token prediction layers, against transformers' own MTP module."""

import re

import pytest
import torch

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.models import TOKENS, VOCAB
from tests.support.mtp import APART, NAMINGS, with_mtp
from tests.support.saving import assert_stores, read_json, refused, save


def build(path, **parallel):
    from harness import cpu_megatron

    settings = {"mtp_num_layers": 1, "layernorm_zero_centered_gamma": False}
    return cpu_megatron.build(path, cpu_megatron.Parallel(**parallel, config=settings), vocab=128)


def predict_and_save(path, folder):
    from harness import cpu_megatron

    (model,) = chunks = build(path, tp=2, pp=2, ep=2, etp=1)
    load(dcp_hf.megatron.state_dict(model), path)
    outputs = []
    if model.post_process:
        model.mtp.register_forward_hook(lambda _, __, hidden: outputs.append(hidden.chunk(2)[1]))
    cpu_megatron.logits(chunks, TOKENS, labels=TOKENS)
    logits = model.output_layer(outputs[0])[0].detach().transpose(0, 1) if outputs else None
    # As training would, so that copies taken from the source would show.
    for name, tensor in model.named_parameters():
        tensor.data *= 2 if name.startswith(("embedding", "output_layer")) else 1
    return logits, save(dcp_hf.megatron.state_dict(model), folder, source=path).carried


@pytest.mark.representative("glm4_moe")
@pytest.mark.parametrize("family", NAMINGS)
def test_the_layer_predicts_as_transformers_does_and_its_copies_are_live(
    family, specimen, tmp_path
):
    path, expected = with_mtp(family, specimen(family), tmp_path / "in")
    results = worlds.run(4, predict_and_save, path, tmp_path / "out")

    for logits, carried in results[2:]:
        assert (logits[:, :-1, :VOCAB] - expected).abs().max() < 1e-4
        assert all("visual" in name for name in carried)
    saved = stored(path)
    for name, tensor in saved.items():
        if name.endswith(("embed_tokens.weight", "head.weight")):
            saved[name] = 2 * tensor
        # Qwen's norms are zero-centred on disk, and this model's are not.
        elif (
            NAMINGS[family] is APART
            and "norm" in name
            and not re.search("linear_attn|visual", name)
        ):
            saved[name] = tensor + 1 - 1
    assert_stores(tmp_path / "out", saved)


def add_mtp(path, folder, glob):
    (model,) = build(path, pp=2)
    state = dcp_hf.megatron.state_dict(model)
    message = refusal(state, path, HFLoadPlanner())
    for tensor in model.mtp.state_dict().values() if model.post_process else ():
        tensor is None or tensor.fill_(0.5)
    report = load(state, path, HFLoadPlanner(allow_missing=[glob]))
    save(state, folder, source=path)
    return message, report.missing


@pytest.mark.parametrize(
    ("family", "glob", "count"),
    [
        ("glm4_moe", "model.layers.4.*", "num_nextn_predict_layers"),
        ("hy_v3", "model.layers.4.*", "num_nextn_predict_layers"),
        ("qwen3_next", "mtp.*", "mtp_num_hidden_layers"),
    ],
)
def test_a_layer_that_the_checkpoint_lacks_is_refused_or_keeps_its_values(
    family, glob, count, specimen, tmp_path
):
    checkpoint, naming = specimen(family), NAMINGS[family]
    whole = stored(with_mtp(family, checkpoint, tmp_path / "reference")[0])
    new = whole.keys() - stored(checkpoint.path).keys()

    (message, _), (_, missing) = worlds.run(2, add_mtp, checkpoint.path, tmp_path / "out", glob)

    assert "allow_missing" in message
    assert naming.block in message
    assert set(missing) == new - naming.copies.keys()
    found = stored(tmp_path / "out")
    assert found.keys() == whole.keys()
    assert torch.equal(found[naming.own["eh_proj"] + ".weight"], torch.full((32, 64), 0.5))
    for name, original in naming.copies.items():
        assert torch.equal(found[name], whole[original])
    assert read_json(tmp_path / "out" / "config.json")[count] == 1


def leave_out_parts(path, folder):
    (model,) = build(path)
    state = dcp_hf.megatron.state_dict(model)
    load(state, path)
    partial = {name: value for name, value in state.items() if "hnorm" not in name}
    bare = {name: value for name, value in state.items() if not name.startswith("mtp.")}
    load(bare, path)
    config = read_json(path / "config.json")
    return (
        refusal(partial, path),
        refused(partial, folder, source=path),
        refused(bare, folder, config=config),
        save(state, folder, HFSavePlanner(drop="model.layers.4.*"), source=path),
    )


def test_mtp_is_loaded_and_saved_whole_or_not_at_all(specimen, tmp_path):
    checkpoint = specimen("glm4_moe")
    path, _ = with_mtp("glm4_moe", checkpoint, tmp_path / "in")
    ((loading, saving, bare, _),) = worlds.run(1, leave_out_parts, path, tmp_path / "out")
    assert "model.layers.4.hnorm.weight" in loading
    assert "model.layers.4.hnorm.weight" in saving
    assert "model.layers.4.eh_proj.weight" in bare
    assert_stores(tmp_path / "out", stored(checkpoint.path))
    assert read_json(tmp_path / "out" / "config.json")["num_nextn_predict_layers"] == 0


def test_the_count_follows_a_drop_and_what_transformers_ignores_is_carried(specimen, tmp_path):
    checkpoint = specimen("glm4_moe")
    extra = {f"model.layers.{n}.eh_proj.weight": torch.randn(32, 64) for n in (4, 5, 46)}
    path = rewrite(
        checkpoint.path,
        tmp_path / "in",
        lambda t: t.update(extra),
        num_mtp_layers=2,
        num_nextn_predict_layers=2,
    )
    planner = HFSavePlanner(drop="model.layers.5.*")
    report = save(checkpoint.state, tmp_path / "out", planner, source=path)
    assert report.carried == ["model.layers.4.eh_proj.weight", "model.layers.46.eh_proj.weight"]
    assert read_json(tmp_path / "out" / "config.json")["num_nextn_predict_layers"] == 1

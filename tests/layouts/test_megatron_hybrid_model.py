"""megatron-core's `HybridModel`, which counts a layer's attention and its MLP as a layer each."""

import pytest

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from dcp_hf.layouts.megatron.hybrid import gpt_model_name, paired_key, unpaired_key, unpaired_name
from harness import worlds
from tests.support.loading import load, refusal, stored
from tests.support.models import SETTINGS, TOKENS, VOCAB
from tests.support.mtp import with_mtp
from tests.support.saving import assert_stores, save

newer = pytest.mark.newer_megatron
EXPERTS = {"ep": 2, "etp": 1}


def through_halves(path, pattern, sizes, folder):
    from harness import cpu_megatron, cpu_training, halved  # noqa: F401

    # isort: split
    from megatron.core import dist_checkpointing

    (model,) = chunks = halved.build(path, cpu_megatron.Parallel(**sizes), pattern)
    report = load(dcp_hf.megatron.state_dict(model), path)
    first = cpu_megatron.logits(chunks, TOKENS)
    save(model.sharded_state_dict(), folder / "raw", HFSavePlanner(model=model), source=path)
    cpu_megatron.blanked(model)
    load(model.sharded_state_dict(), path, HFLoadPlanner(model=model))
    save(dcp_hf.megatron.state_dict(model), folder / "own", source=path)
    dist_checkpointing.save(model.sharded_state_dict(), str(folder / "theirs"))
    return report, first, cpu_megatron.logits(chunks, TOKENS)


@pytest.mark.parametrize(
    ("family", "pattern", "sizes"),
    [
        ("llama", "*-*-|*-*-", {}),
        ("qwen3_moe", "*E*E|*E*E", EXPERTS),
        pytest.param("qwen3", "*-*|-*-*-", {}, marks=newer, id="stages that part a layer"),
        pytest.param("deepseek_v3", "+-+E|+E+E", EXPERTS, marks=newer),
        pytest.param("deepseek_v32", "D-DE|DEDE", EXPERTS, marks=newer),
        pytest.param("qwen3_next", "GE*E|GE*E", EXPERTS, marks=newer),
    ],
)
def test_it_gives_transformers_logits_and_saves_what_it_loaded(
    family, pattern, sizes, saved, specimen, tmp_path
):
    checkpoint = (saved if family in SETTINGS else specimen)(family)
    (tmp_path / "theirs").mkdir()
    sizes = {"tp": 2, "pp": 2, **sizes}

    results = worlds.run(4, through_halves, checkpoint.path, pattern, sizes, tmp_path)

    for report, *both in results[2:]:
        assert not report.missing
        for logits in both:
            assert (logits[..., :VOCAB] - checkpoint.logits).abs().max() < 1e-4
    options = {"norms": "zero-centred" if family == "qwen3_next" else "plain"}
    options |= {"indexer_rope": "first"} if family == "deepseek_v32" else {}
    theirs, back = tmp_path / "theirs", tmp_path / "back"
    dcp_hf.convert(theirs, back, layout="megatron", source=checkpoint.path, **options)
    original = stored(checkpoint.path)
    original |= {n: t - 1 + 1 for n, t in original.items() if "linear_attn.norm" in n}
    for name in ("raw", "own", "back"):
        assert_stores(tmp_path / name, original)


def predict(path):
    from harness import cpu_megatron, halved

    parallel = cpu_megatron.Parallel(tp=2, config={"mtp_num_layers": 1})
    (model,) = chunks = halved.build(path, parallel, "*-*E*E*E/*E")
    load(dcp_hf.megatron.state_dict(model), path)
    outputs = []
    model.mtp.register_forward_hook(lambda _, __, hidden: outputs.append(hidden.chunk(2)[1]))
    cpu_megatron.logits(chunks, TOKENS, labels=TOKENS)
    return model.output_layer(outputs[0])[0].detach().transpose(0, 1)


@newer
def test_its_mtp_layer_predicts_as_transformers_does(specimen, tmp_path):
    path, expected = with_mtp("glm4_moe", specimen("glm4_moe"), tmp_path)
    for logits in worlds.run(2, predict, path):
        assert (logits[:, :-1, :VOCAB] - expected).abs().max() < 1e-4


def misbuilt(path):
    from harness import cpu_megatron, halved

    (swapped,) = halved.build(path, cpu_megatron.Parallel(), "*-*--**-")
    (model,) = halved.build(path, cpu_megatron.Parallel(), "*-*-*-*-")
    before = refusal(swapped.sharded_state_dict(), path, HFLoadPlanner(model=swapped))
    lenient = {"allow_missing": "*", "allow_unused": "*"}
    first_stage = {k: v for k, v in model.sharded_state_dict().items() if "final_norm" not in k}
    unseen = [
        refusal(model.sharded_state_dict(), path, HFLoadPlanner(**lenient)),
        refusal(first_stage, path, HFLoadPlanner(model=model.config, **lenient)),
    ]
    return before, unseen, all(t.isnan().all() for t in cpu_megatron.weights([model]).values())


def test_halves_are_never_taken_for_layers(saved):
    ((swapped, unseen, untouched),) = worlds.run(1, misbuilt, saved("llama").path)
    assert "decoder.layers.4.mlp.linear_fc1.weight is out of place" in swapped
    assert all("a HybridModel's keys" in message for message in unseen)
    assert untouched


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("language_model.decoder.layers.21.mlp.x", "language_model.decoder.layers.10.mlp.x"),
        ("mtp.layers.3.mtp_model_layer.layers.1.mlp.x", "mtp.layers.3.mtp_model_layer.mlp.x"),
        ("mtp.layers.3.eh_proj.weight", None),
        ("vision_model.decoder.layers.2.mlp.x", None),
        ("visual.blocks.layers.2.mlp.x", None),
    ],
)
def test_only_the_language_models_layers_are_paired(name, expected):
    assert gpt_model_name(name) == (expected or name)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("decoder.layers.6.inner_layer.self_attention.x", "decoder.layers.3.self_attention.x"),
        (
            "decoder.layers.6.hyper_connection.x",
            "decoder.layers.3.self_attention_hyper_connection.x",
        ),
        (
            "mtp.layers.1.mtp_model_layer.layers.1.hyper_connection.x",
            "mtp.layers.1.mtp_model_layer.mlp_hyper_connection.x",
        ),
        ("decoder.final_norm.weight", "decoder.final_layernorm.weight"),
    ],
)
def test_the_wrappers_of_hyper_connections_are_no_part_of_a_global_name(key, name):
    assert (gpt_model_name(key), paired_key(name, wrapped=True)) == (name, key)


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("decoder.layers.7.mixer.D", "decoder.layers.7.mixer.D"),
        ("mtp.layers.1.enorm.weight", "mtp.layers.3.enorm.weight"),
        ("mtp.layers.1.mtp_model_layer.layers.1.mlp.x", "mtp.layers.4.mtp_model_layer.mlp.x"),
        ("mtp.layers.1.final_layernorm.weight", "mtp.layers.5.final_layernorm.weight"),
    ],
)
def test_the_layers_within_mtp_layers_are_numbered_through(key, name):
    assert (unpaired_name(key, 3), unpaired_key(name, 3)) == (name, key)

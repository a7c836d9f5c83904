"""What is particular to Qwen4, Muse and Beam, whose layers only the bridges have."""

import json
import random
import re

import pytest
import torch
import transformers
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

import dcp_hf
from dcp_hf.catalog import Listed, TensorInfo
from dcp_hf.cli import main
from dcp_hf.families import Place, require_architecture
from dcp_hf.layouts.megatron.options import ParallelSizes
from dcp_hf.layouts.megatron.settings.translation import translate
from dcp_hf.pieces import Window
from dcp_hf.state_dict.simulated import SimulatedModel
from harness import worlds
from tests.support import megatron_training, training, zoo
from tests.support.loading import assert_same, load, refusal, rewrite, stored
from tests.support.saving import assert_stores, pretrained, read_json, refused, save
from tests.support.zoo.gated import QWEN4, add_mtp

pytestmark = pytest.mark.skipif("qwen4_exp" in zoo.TOO_NEW, reason="transformers is too old")

TABLE = "ple.ple_embedding.ngram_embedding."
# Each table maps the names that a bridge gives a layer's added modules to the stored names.
NVIDIA_QWEN4 = {
    "self_attention_hyper_connection.": "attn_hyper_connection.",
    "mlp_hyper_connection.": "mlp_hyper_connection.",
    "self_attention.indexer.": "self_attn.indexer.",
    "per_layer_embedding.": "ple.",
}
SWIFT_QWEN4 = {theirs: theirs for theirs in NVIDIA_QWEN4.values() if "indexer" not in theirs}
SWIFT_QWEN4["self_attention.indexer."] = "self_attn.indexer."
POST_NORMS = ("post_attention_layernorm.", "post_feedforward_layernorm.")
ADDED = {
    "Megatron-Bridge's Qwen4": ("qwen4_exp_text", NVIDIA_QWEN4),
    "mcore-bridge's Qwen4": ("qwen4_exp_text", SWIFT_QWEN4),
    "Megatron-Bridge's Muse Glimmer": (
        "muse_glimmer",
        {"self_attention.post_layernorm.": POST_NORMS[0], "mlp.post_layernorm.": POST_NORMS[1]},
    ),
    "mcore-bridge's Muse Glimmer": (
        "muse_glimmer",
        {name: name for name in POST_NORMS} | {"self_attention.gate_proj.": "self_attn.gate_proj."},
    ),
    "Megatron-Bridge's Beam": (
        "beam",
        {
            "post_self_attn_layernorm.": POST_NORMS[0],
            "post_mlp_layernorm.": POST_NORMS[1],
            "self_attention.output_gate_bias.bias": "self_attn.gate_bias",
        },
    ),
}


def with_added_weights(case, checkpoint, **fields):
    """Returns a model at TP=2, and each added tensor with the rows that a load must give it."""
    from harness import cpu_megatron, gated_layers

    family, added = ADDED[case]
    state = {re.sub(r"^model\.(language_model\.)?", "", n): t for n, t in checkpoint.state.items()}
    fields |= {"attention_output_gate": False} if "self_attention.gate_proj." in added else {}
    parallel, pairs = cpu_megatron.Parallel(tp=2, config=fields), []

    def attach(root, ours, theirs):
        for name, whole in state.items():
            if not name.startswith(theirs):
                continue
            split = any(part in name for part in (TABLE, "self_attn.gate_"))
            if TABLE in name and added is SWIFT_QWEN4:
                held = gated_layers.keep_on_host(root.ple.ple_embedding, whole)
            else:
                held = gated_layers.attach(root, ours + name[len(theirs) :], whole, split=split)
            pairs.append((held, gated_layers.own_rows(whole) if split else whole))

    if family == "qwen4_exp_text":
        model = gated_layers.without_norms(checkpoint.path, parallel)
        mixer = "final_layernorm." if added is NVIDIA_QWEN4 else "hyper_connection_mixer."
        attach(model.decoder, mixer, "hyper_connection_mixer.")
    else:
        (model,) = cpu_megatron.build(checkpoint.path, parallel)
    for number, layer in enumerate(model.decoder.layers):
        for ours, theirs in added.items():
            attach(layer, ours, f"layers.{number}.{theirs}")
    return model, pairs


def load_and_save(case, checkpoint, folder):
    model, pairs = with_added_weights(case, checkpoint)
    state, on_host = dcp_hf.megatron.state_dict(model), ADDED[case][1] is SWIFT_QWEN4
    if on_host:
        assert "load the model first" in refused(state, folder, source=checkpoint.path)
    report = load(state, checkpoint.path)
    assert pairs
    assert all(torch.equal(held, expected) for held, expected in pairs)
    assert not on_host or model.decoder.layers[0].ple.ple_embedding._host_table_loaded
    save(state, folder, source=checkpoint.path)
    return report.inexact, model.decoder.layers[1].self_attention.linear_qkv.weight.detach()


@pytest.mark.parametrize("case", ADDED)
def test_a_bridges_own_weights_get_their_rows_and_are_saved_again(case, specimen, tmp_path):
    family, added = ADDED[case]
    checkpoint = specimen(family)

    results = worlds.run(2, load_and_save, case, checkpoint, tmp_path / "out")

    original, (shifted, _) = stored(checkpoint.path), results[0]
    assert_stores(
        tmp_path / "out", {n: t - 1 + 1 if n in shifted else t for n, t in original.items()}
    )
    assert all(name.endswith((".linear_attn.norm.weight", "model.norm.weight")) for name in shifted)
    # Each rank has one KV head, whose queries and gates come first.
    parts = ("q", *["gate"] * ("self_attention.gate_proj." not in added), "k", "v")
    for rank, (_, fused) in enumerate(results if family != "qwen4_exp_text" else ()):
        names = (n for part in parts for n in original if f"1.self_attn.{part}_proj" in n)
        assert torch.equal(fused, torch.cat([original[n].chunk(2)[rank] for n in names]))


def with_other_settings(case, checkpoint, folder, fields, arguments):
    model, _ = with_added_weights(case, checkpoint)
    load(dcp_hf.megatron.state_dict(model), checkpoint.path)
    for core in (layer.self_attention.core_attention for layer in model.decoder.layers):
        core.softmax_scale = arguments.get("softmax_scale", core.softmax_scale)
    model.rotary_pos_emb.inv_freq **= arguments["exponent"]
    vars(model.config).update(fields)
    state = dcp_hf.megatron.state_dict(model)
    save(state, folder, source=checkpoint.path)
    return refusal(state, checkpoint.path)


def test_beams_other_rope_is_refused_and_saved_for_its_sliding_layers(specimen, tmp_path):
    changes = {"final_logit_softcapping": 7.0}, {"exponent": 2}
    case = "Megatron-Bridge's Beam"

    message, _ = worlds.run(2, with_other_settings, case, specimen("beam"), tmp_path, *changes)

    assert "rope_theta 300" in message
    assert "final_logit_softcapping is 7" in message
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    sliding = {"rope_type": "default", "rope_theta": 300.0**2}
    assert config.rope_parameters == {"sliding_attention": sliding, "full_attention": None}
    assert config.final_logit_softcapping == 7


def test_muses_other_scales_are_refused_and_saved_in_its_own_fields(specimen, tmp_path):
    fields = {"post_norm_epsilon": 0.5, "output_multiplier": 0.25}
    arguments = {"softmax_scale": 3 * 8**-0.5, "exponent": 0.5}
    case, checkpoint = "Megatron-Bridge's Muse Glimmer", specimen("muse_glimmer")

    message, _ = worlds.run(2, with_other_settings, case, checkpoint, tmp_path, fields, arguments)

    assert all(f"{name} is" in message for name in (*fields, "softmax_scale", "rotary_base"))
    text = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    assert (text.post_norm_eps, text.output_multiplier, text.qk_scale_factor) == (0.5, 0.25, 3)
    assert (text.rope_parameters["rope_theta"], text.layer_rope_theta) == (100, [100] * 3 + [0])


@pytest.mark.parametrize("family", ["qwen4_exp", "muse_glimmer", "muse_spark", "beam"])
def test_a_plan_covers_every_tensor_of_the_language_model(family, specimen, tmp_path, capsys):
    path, options = rewrite(specimen(family).path, tmp_path), ["--tp", "2", "--pp", "2", "--save"]
    if family == "qwen4_exp":
        add_mtp(path)
        options += ["--mtp-layers", "1"]

    assert main(["plan", str(path), *options]) == 0, capsys.readouterr()


@pytest.mark.parametrize("family", ["qwen4_moe", "muse_spark"])
def test_a_text_model_alone_has_the_tensors_of_its_multimodal_one(family, specimen):
    checkpoint = specimen(family)
    text = read_json(checkpoint.path / "config.json")["text_config"]
    text["architectures"] = [type(checkpoint.config).__name__.replace("Config", "ForCausalLM")]
    shapes = {
        name.replace("language_model.", ""): tuple(tensor.shape)
        for name, tensor in stored(checkpoint.path).items()
        if name.startswith(("model.language_model.", "lm_head."))
    }

    expected = require_architecture(Listed({}, text)).expected_tensors()

    assert {each.name: each.shape for each in expected} == shapes


def test_the_parts_of_a_table_are_those_that_transformers_makes():
    choose = random.Random(0).choice
    for _ in range(40):
        settings = QWEN4 | {
            "ngram_size": choose([2, 3, 6]),
            "ngram_vocab_size_base": choose([1, 2, 90, 1327, 31_397, 2_010_733]),
            "make_ngram_vocab_size_divisible_by": choose([1, 8, 128]),
            "split_ngram_parts": choose([1, 3, 128, 512]),
        }
        config = transformers.AutoConfig.for_model(
            "qwen4_exp_text", **json.loads(json.dumps(settings))
        )
        architecture = require_architecture(Listed({}, config.to_dict()))
        for index, layer in enumerate([0, 2]):
            with torch.device("meta"):
                table = Qwen4ExpTextNGramEmbedding(config, 20, layer, index).ngram_embedding.weight
            parts = architecture.tensor("ngram_table", Place(layer=layer)).sources()
            expected = table.chunk(config.split_ngram_parts)
            assert [each.shape for each in parts] == [each.shape for each in expected]


def test_a_rank_reads_only_its_own_parts_of_the_published_table():
    # The published model has 128 parts of 2,500,012 rows, which is 51B values.
    config = QWEN4 | {"model_type": "qwen4_exp_text", "ple_layer_ids": [1], "ple_embed_dim": 2560}
    config |= {"heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000}
    config |= {"make_ngram_vocab_size_divisible_by": 128, "split_ngram_parts": 128}
    expected = require_architecture(Listed({}, config)).expected_tensors()
    catalog = Listed(
        {each.name: TensorInfo(each.shape, torch.bfloat16) for each in expected}, config
    )
    model = SimulatedModel(catalog, ParallelSizes(tp=2))

    (value,) = (v for (name,), v in model.items(model.coordinates(1)) if "ngram_embedding" in name)

    ((shard,),) = (local.shards for local in value.local_tensors)
    pieces = list(model.layout.bind(shard.name).expr.pieces(*shard.windows))
    names = [f"model.layers.0.{TABLE}shard_{part}.weight" for part in range(64, 128)]
    assert [source.name for source, _ in pieces] == names
    (whole,) = Window.box((0, 0), (2_500_012, 160), (160, 1))
    assert {window.bounds for _, window in pieces} == {whole.bounds}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"split_ngram_parts": 6},
            r"shard_6.weight' is \(12, 5\), but config.json implies \(0, 5\)",
        ),
        ({"split_ngram_parts": 10**9}, "split_ngram_parts to 1,000,000,000, over the limit"),
        ({"ngram_vocab_size_base": 2**60}, "ngram_vocab_size_base .* over the limit"),
        ({"ple_layer_ids": [0, "2"]}, "ple_layer_ids .* whole numbers from 1 to 4"),
    ],
)
def test_a_config_that_cannot_be_the_tables_is_named(change, words, specimen, tmp_path, capsys):
    path = rewrite(specimen("qwen4_exp_text").path, tmp_path, **change)

    assert main(["inspect", str(path)]) != 0

    assert re.search(words, "".join(capsys.readouterr()))


def test_a_table_that_is_stored_whole_loads_too(specimen, tmp_path):
    checkpoint = specimen("qwen4_exp_text")
    pretrained(checkpoint.path).save_pretrained(tmp_path, save_original_format=False)
    assert f"model.layers.0.{TABLE}weight" in stored(tmp_path)

    assert main(["plan", str(tmp_path), "--tp", "2", "--save"]) == 0


def tables_in_fp8(tensors):
    """Stores each table as the published FP8 files do, with one scale for all of its parts."""
    for name in [name for name in tensors if TABLE in name]:
        scale = torch.tensor([0.003 * (1 + int(name.split(".")[2]))])
        tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        tensors[name.partition("shard_")[0] + "weight_scale"] = scale


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "fp8", "weight_block_size": [4, 4]},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        None,
    ],
)
def test_a_table_in_fp8_is_decoded_by_its_one_scale(settings, specimen, tmp_path):
    checkpoint = specimen("qwen4_exp_text")
    path = rewrite(checkpoint.path, tmp_path / "fp8", tables_in_fp8, quantization_config=settings)
    tensors, state = stored(path), transformers.Qwen4ExpForCausalLM(checkpoint.config).state_dict()

    load(state, path)
    save(state, tmp_path / "plain", source=path)
    save({}, tmp_path / "copy", dcp_hf.HFSavePlanner(carry=["*"]), source=path)

    for table in (f"model.layers.{layer}.{TABLE}" for layer in (0, 2)):
        parts = torch.cat([tensors[f"{table}shard_{part}.weight"].float() for part in range(7)])
        assert torch.equal(state[table + "weight"], parts * tensors[table + "weight_scale"])
    assert_same(pretrained(tmp_path / "plain").state_dict(), state)
    assert_stores(tmp_path / "copy", tensors)
    assert main(["inspect", str(path)]) == 0
    message = refused(state, tmp_path / "again", source=path, quantize="source")
    assert "a scale that it shares" in message


def test_a_run_resumes_with_the_moments_of_a_table_in_parts(specimen, tmp_path):
    checkpoint = specimen("qwen4_exp_text")

    def run(stop, saves=()):
        state = training.state_for(transformers.Qwen4ExpForCausalLM(checkpoint.config))
        return training.run(tmp_path, checkpoint.path, state, stop, saves)[0]

    unbroken = run(3, saves=[1])

    assert run(3) == unbroken[1:]
    assert stored(tmp_path / "step-1").keys() == stored(checkpoint.path).keys()


def train_in_megatron(source, folder, tp, saves):
    job = megatron_training.Job({"tp": tp}, distributed=True, builder="gated_layers")
    state = megatron_training.build(source, job)
    with dcp_hf.Checkpointer(folder, source=source) as checkpoints:
        return megatron_training.train(state, checkpoints.load(state), 4, checkpoints, saves)


@pytest.mark.long
def test_megatrons_moments_of_a_table_resume_at_another_tp(specimen, tmp_path):
    source = specimen("qwen4_exp_text").path

    unbroken, _ = worlds.run(2, train_in_megatron, source, tmp_path, 2, [2])
    resumed, _ = worlds.run(2, train_in_megatron, source, tmp_path, 1, [])

    assert resumed == pytest.approx(unbroken[2:], rel=1e-5)


@pytest.mark.parametrize("family", ["muse_spark", "qwen4_moe"])
def test_a_language_model_that_was_saved_alone_has_the_same_roles(family, specimen, tmp_path):
    whole = specimen(family)
    model = pretrained(whole.path, zoo.model_class(whole.config))
    model.model.language_model.save_pretrained(tmp_path)
    config, tensors = read_json(tmp_path / "config.json"), stored(tmp_path)
    assert config["model_type"] == f"{family}_text"

    assert main(["inspect", str(tmp_path)]) == 0
    infos = {name: TensorInfo(tuple(each.shape), each.dtype) for name, each in tensors.items()}
    expected = require_architecture(Listed(infos, config)).expected_tensors()
    assert {each.name: each.shape for each in expected} == {n: i.shape for n, i in infos.items()}


@pytest.mark.parametrize("base", [{}, {"rope_theta": 70.0}])
@pytest.mark.parametrize("rope", [None, {"rope_type": "default"}, {"rope_theta": 900.0}])
def test_muse_sparks_rope_base_has_transformers_default(base, rope):
    config = transformers.AutoConfig.for_model("muse_spark_text").to_dict()
    config |= {"rope_parameters": rope, "layer_rope_theta": None, **base}
    found = translate(config).arguments["rotary_base"]
    assert found == transformers.MuseSparkTextConfig(**config).rope_parameters["rope_theta"]

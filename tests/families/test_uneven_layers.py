"""Families whose layers differ in their sizes, lack a projection, or have norms only after."""

import copy
import json
import random

import pytest
import torch
import torch.distributed as dist
import transformers

import dcp_hf
from dcp_hf.catalog import Listed, TensorInfo
from dcp_hf.cli import main
from dcp_hf.families import require_architecture
from dcp_hf.layouts.megatron.layout import MegatronLayout
from dcp_hf.layouts.megatron.settings.translation import translate
from harness import worlds
from tests.support import megatron_training, zoo
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.megatron_training import Job
from tests.support.models import TOKENS, VOCAB
from tests.support.saving import assert_stores, read_json, refused, save
from tests.support.zoo import layered
from tests.support.zoo.layered import FULL, SLIDING

QKV = "decoder.layers.{}.self_attention.linear_qkv.weight"


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A dense Gemma 4 in which layer 1 has no values, and layers 2 and 3 no keys either."""
    changes = {"hidden_size_per_layer_input": 0, "use_double_wide_mlp": False}
    return zoo.save(tmp_path_factory.mktemp("gemma"), "gemma4_text", **changes).path


def through_uneven_layers(path, folder):
    from harness import cpu_megatron, uneven

    parallel = cpu_megatron.Parallel(tp=2)
    (model,) = uneven.build(path, parallel, vocab=128)
    load(dcp_hf.megatron.state_dict(model), path)
    held = {name: t.clone() for (_, name), t in cpu_megatron.weights([model]).items()}
    # Whatever the unused rows come to hold, they are not saved.
    for tensor in cpu_megatron.weights([model]).values():
        tensor[tensor == 0] = 7
    model.embedding.word_embeddings.weight.data[VOCAB - 64 * dist.get_rank() :] = 0
    save(dcp_hf.megatron.state_dict(model), folder / "same", source=path)
    wrong = (
        {"flags": {"attention_k_eq_v": False}},
        {"flags": {"is_kv_shared_layer": False}},
        {"own": {"window_size": (3, 0)}},
    )
    models = (uneven.build(path, parallel, vocab=128, **changes) for changes in wrong)
    return held, [refusal(dcp_hf.megatron.state_dict(each), path) for each in models]


def test_rows_that_no_stored_tensor_fills_are_cleared_and_never_saved(gemma, tmp_path):
    results = worlds.run(2, through_uneven_layers, gemma, tmp_path)

    tensors = stored(gemma)
    for layer, (groups, width) in enumerate([(4, 4), (2, 8)] * 2):
        prefix, unused = f"model.layers.{layer}.self_attn.", torch.zeros(groups * width, 32)
        query = tensors[prefix + "q_proj.weight"]
        key = tensors[prefix + "k_proj.weight"] if layer < 2 else unused
        value = tensors[prefix + "v_proj.weight"] if layer < 1 else unused
        by_group = zip(*(each.chunk(groups) for each in (query, key, value)), strict=True)
        expected = torch.cat([rows for group in by_group for rows in group])
        assert torch.equal(torch.cat([held[QKV.format(layer)] for held, _ in results]), expected)
    assert not results[0][0]["decoder.layers.3.self_attention.k_layernorm.weight"].any()
    assert_stores(tmp_path / "same", tensors)

    uses_values, uses_keys, window = results[0][1]
    assert "attention_k_eq_v is False, but config.json gives True, in layer 1" in uses_values
    assert "is_kv_shared_layer is False, but config.json gives True, in layers 2, 3" in uses_keys
    assert "sliding_window is 4, but config.json gives 3, in layers 0, 2" in window


def trained(path, folder, job, stop, saves=()):
    # Whatever memory a load takes for the optimizer's state, it must fill all of it.
    torch.use_deterministic_algorithms(True, warn_only=True)
    state = megatron_training.build(path, job)
    losses, _ = megatron_training.run(folder, path, state, stop, saves)
    assert all(each.isfinite().all() for each in state["model"][0].parameters())
    return losses


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "resumed"),
    [
        (1, Job(builder="uneven", torch_adam=True)),
        (2, Job(builder="uneven", distributed=True)),
        # These are more ranks than some layers have KV heads.
        (4, Job({"tp": 4}, builder="uneven")),
    ],
)
def test_a_run_with_unused_rows_resumes_at_other_sizes(gemma, tmp_path, ranks, resumed):
    job = Job({"tp": 2}, builder="uneven")
    whole, _ = worlds.run(2, trained, gemma, tmp_path / "whole", job, 5)
    worlds.run(2, trained, gemma, tmp_path / "run", job, 2, (2,))
    losses, *_ = worlds.run(ranks, trained, gemma, tmp_path / "run", resumed, 5, (4,))
    assert losses == pytest.approx(whole[2:], abs=1e-4)


def test_layers_that_are_stacked_by_kind_are_numbered_within_their_kind(gemma):
    infos = {name: TensorInfo(tuple(t.shape), t.dtype) for name, t in stored(gemma).items()}
    layout = MegatronLayout(Listed(infos, read_json(gemma / "config.json")), None)
    name = "decoder.layers.{}.self_attention_{}.linear_proj.weight".format
    for index, kind, layer in ((0, "sliding", 0), (0, "global", 1), (1, "sliding", 2)):
        assert layout.sources(name(index, kind)) == [
            f"model.layers.{layer}.self_attn.o_proj.weight"
        ]
    assert layout.bind(name(2, "global")) is None


def through_stock_step(path, by_kind, folder):
    from harness import cpu_megatron

    parallel = cpu_megatron.Parallel(tp=2, config={"attention_output_gate": True})
    (model,) = chunks = cpu_megatron.build(path, parallel, vocab=128)
    state = dcp_hf.megatron.state_dict(model)
    load(state, path)
    logits = cpu_megatron.logits(chunks, TOKENS)
    save(state, folder / "same", source=path)
    # This is the second channel of the first head's gate, which follows the two heads' queries.
    model.decoder.layers[0].self_attention.linear_qkv.weight.data[17] += 1
    return logits, refused(state, folder / "trained", source=path), refusal(state, by_kind)


@pytest.fixture(scope="module")
def even_step(tmp_path_factory):
    """A Step-3.5 whose layers have the same heads and RoPE, and its logits."""
    folder = tmp_path_factory.mktemp("step")
    text = layered.STEP | {
        "attention_other_setting": None,
        "rope_theta": 5e4,
        "partial_rotary_factors": None,
    }
    made = zoo.save(folder / "made", "step3p5", text_config=text)
    return rewrite(made.path, folder / "even", **text), made.logits


def test_head_gates_are_repeated_for_stock_attention_and_saved_only_while_equal(
    even_step, tmp_path
):
    path, expected = even_step
    by_kind = rewrite(path, tmp_path / "by kind", rope_theta=layered.STEP["rope_theta"])

    (logits, diverged, one_rope), _ = worlds.run(2, through_stock_step, path, by_kind, tmp_path)

    assert (logits[..., :VOCAB] - expected).abs().max() < 1e-4
    assert_stores(tmp_path / "same", stored(path))
    assert "several copies of one stored row" in diverged
    assert "model.layers.0.self_attn.g_proj.weight" in diverged
    assert "a RoPE of their own" in one_rope


def with_first_mlp_clamped(paths):
    from harness import cpu_megatron

    found = {}
    for limit, path in paths.items():
        parallel = cpu_megatron.Parallel(config={"attention_output_gate": True})
        (model,) = cpu_megatron.build(path, parallel)
        layer = model.decoder.layers[0]
        own = copy.copy(model.config)
        own.activation_func_clamp_value = limit
        layer.config = layer.self_attention.config = layer.mlp.config = own
        if limit < 7:
            found[limit] = refusal(dcp_hf.megatron.state_dict(model), path)
            layer.mlp.forward = layer.mlp.forward
        load(dcp_hf.megatron.state_dict(model), path)
    return found


def test_megatrons_clamp_stands_for_steps_only_where_they_agree_in_bf16(even_step, tmp_path):
    paths = {
        limit: rewrite(even_step[0], tmp_path / str(limit), swiglu_limits_shared=[limit, 0, 0, 0])
        for limit in (1.0, 7.0)
    }

    (refusals,) = worlds.run(1, with_first_mlp_clamped, paths)

    assert "is 1.0, which megatron-core applies before the activation" in refusals[1.0]
    gates, silu = torch.linspace(0.1, 40, 400), torch.nn.functional.silu
    for limit in paths:
        share = 1 - silu(gates.clamp(max=limit)) / silu(gates).clamp(max=limit)
        assert (share.max() > torch.finfo(torch.bfloat16).eps / 4) == (limit in refusals)


@pytest.mark.parametrize(
    "family", [family for family, each in layered.SPECIMENS.items() if not each.builder]
)
def test_plan_covers_every_tensor(family, specimen):
    assert main(["plan", str(specimen(family).path), "--tp", "2", "--pp", "2", "--save"]) == 0


def through_stock_layers(path, post_norms):
    from harness import cpu_megatron, uneven

    edit = uneven.with_norms_after if post_norms else None
    parallel = cpu_megatron.Parallel(tp=2, **{} if post_norms else {"ep": 2, "etp": 1})
    chunks = cpu_megatron.build(path, parallel, vocab=128, edit=edit)
    report = load(dcp_hf.megatron.state_dict(chunks), path)
    return report.unused, cpu_megatron.logits(chunks, TOKENS)


@pytest.mark.parametrize("family", ["exaone4", "minimax_m3_vl"])
def test_the_model_that_megatron_config_describes_gives_transformers_logits(family, specimen):
    made = specimen(family)
    (unused, logits), _ = worlds.run(2, through_stock_layers, made.path, family == "exaone4")
    assert (logits[..., :VOCAB] - made.logits).abs().max() < 1e-4
    beside = (".index_", *zoo.ZOO[family].towers)
    assert [name for name in unused if not any(word in name for word in beside)] == []


def with_scalar_gates(path, tp):
    from harness import cpu_megatron, uneven

    (model,) = uneven.with_scalar_gates(cpu_megatron.build(path, cpu_megatron.Parallel(tp=tp)))
    try:
        load(dcp_hf.megatron.state_dict(model), path)
    except dcp_hf.Error as error:
        return str(error)
    return model.decoder.layers[1].self_attention.linear_qkv.weight.data


@pytest.mark.long
def test_gates_with_one_row_for_each_head_follow_the_other_rows(even_step):
    path, _ = even_step
    tensors = stored(path)
    *qkv, gates = (tensors[f"model.layers.1.self_attn.{each}_proj.weight"] for each in "qkvg")
    by_group = zip(*(each.chunk(2) for each in qkv), strict=True)
    expected = torch.cat([*(rows for group in by_group for rows in group), gates])
    assert torch.equal(worlds.run(1, with_scalar_gates, path, 1)[0], expected)
    assert "with tensor parallelism" in worlds.run(2, with_scalar_gates, path, 2)[0]


def test_megatrons_own_checkpoint_of_such_layers_is_refused(gemma, saved, tmp_path):
    dcp_hf.convert(saved("llama").path, tmp_path / "megatron", to="megatron")
    with pytest.raises(dcp_hf.Error, match="does not show the window and the RoPE"):
        dcp_hf.convert(tmp_path / "megatron", tmp_path / "out", layout="megatron", source=gemma)


@pytest.mark.parametrize("family", ["step3p5", "step3p7"])
def test_steps_stacks_of_experts_are_quantized_or_refused(family, specimen, tmp_path):
    path = specimen(family).path
    with pytest.warns(UserWarning, match="ignores the scales of stacked"):
        dcp_hf.convert(path, tmp_path / "fp8", quantize="fp8")
    original, written = stored(path), stored(tmp_path / "fp8")
    for part in ("gate", "up", "down"):
        name = f"model.layers.1.moe.{part}_proj.weight"
        assert written[name].dtype == torch.float8_e4m3fn
        # Each expert is one block.
        values = written[name].float() * written[name + "_scale_inv"]
        torch.testing.assert_close(values, original[name], rtol=2**-4, atol=1e-4)
    for name in ("self_attn.g_proj.weight", "moe.gate.weight"):
        assert torch.equal(written["model.layers.1." + name], original["model.layers.1." + name])
    with pytest.raises(dcp_hf.Error, match="stacks of experts"):
        dcp_hf.convert(path, tmp_path / "rows", quantize="fp8-channel")


def test_steps_published_keys_and_transformers_own_mean_the_same(specimen):
    published = read_json(specimen("step3p7").path / "config.json")
    own = json.loads(specimen("step3p7").config.to_json_string())
    assert "per_layer_config" in own["text_config"].keys() - published["text_config"].keys()
    assert translate(published).values == translate(own).values
    assert translate(published).mismatches == translate(own).mismatches
    assert shapes_by_family(published) == shapes_by_family(own)


def shapes_by_family(config):
    tensors = require_architecture(Listed({}, config)).expected_tensors()
    return {each.name: each.shape for each in tensors}


@pytest.mark.parametrize("seed", range(8))
def test_any_gemma_4_has_the_tensors_that_transformers_gives_it(seed):
    draw = random.Random(seed)
    flags = ("attention_k_eq_v", "use_double_wide_mlp", "enable_moe_block", "attention_bias")
    settings = (
        layered.GEMMA_MOE
        | {flag: draw.random() < 0.5 for flag in flags}
        | {
            "num_hidden_layers": 12,
            "layer_types": [FULL, SLIDING, *draw.choices([FULL, SLIDING], k=10)],
            "num_kv_shared_layers": draw.choice([0, 1, 5]),
            "hidden_size_per_layer_input": draw.choice([0, 4]),
            "num_global_key_value_heads": draw.choice([None, 1]),
        }
    )
    if "gemma4_text" in zoo.TOO_NEW:
        pytest.skip("transformers has no Gemma 4")
    config = transformers.AutoConfig.for_model("gemma4_text", **json.loads(json.dumps(settings)))
    with torch.device("meta"):
        state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    expected = {name: tuple(t.shape) for name, t in state.items() if name != "lm_head.weight"}
    assert shapes_by_family(settings | {"model_type": "gemma4_text"}) == expected
    assert shapes_by_family(json.loads(config.to_json_string())) == expected


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma4_text", "per_layer_config", [1]),
        ("gemma4_text", "per_layer_config", {"1": 3}),
        ("gemma4_text", "rope_parameters", {FULL: 3}),
        ("mimo_v2_flash", "sliding_window_size", "128"),
        ("step3p5", "rope_theta", [1e4]),
        ("step3p5", "moe_layers_enum", 3),
        ("step3p5", "attention_other_setting", "x"),
        ("step3p5", "swiglu_limits", 7),
    ],
)
def test_a_damaged_setting_by_layer_is_an_error(family, key, value, specimen):
    config = read_json(specimen(family).path / "config.json")
    with pytest.raises(dcp_hf.Error, match=r"config\.json.*correct the file"):
        translate(config | {key: value})


def test_values_that_the_config_says_are_the_keys_are_not_passed_over(gemma):
    architecture = require_architecture(Listed({}, read_json(gemma / "config.json")))
    assert not architecture.optional("model.layers.1.self_attn.v_proj.weight")
    assert architecture.optional("model.layers.2.self_attn.v_proj.weight")

"""A Megatron model's settings against config.json, judged by transformers' logits."""

import argparse
import ast
import re
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.nn import functional

import dcp_hf
from dcp_hf import HFLoadPlanner, HFReader, HFSavePlanner, HFWriter
from harness import worlds
from tests.support import models
from tests.support.loading import load, refusal, rewrite
from tests.support.saving import read_json, refused, save

TOKENS = torch.randint(models.VOCAB, (1, 24), generator=torch.Generator().manual_seed(0))
YARN = {
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 8,
    "yarn_beta_fast": 16.0,
    "yarn_beta_slow": 0.1,
    "yarn_mscale": 2.0,
    "yarn_mscale_all_dim": 0.5,
    "yarn_correction_range_round_to_int": False,
}
LATENT_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 8}
LONG = {"arguments": {"rotary_base": 500}}


class Change(NamedTuple):
    family: str
    # What the refusal must name.
    named: str
    config: dict | None = None
    arguments: dict | None = None
    attributes: dict | None = None

    @property
    def built(self):
        return {name: getattr(self, name) or {} for name in self._fields[2:]}


SAYABLE = [
    Change("llama", "rotary_base", **LONG),
    Change("llama", "scaling", arguments={"seq_len_interpolation_factor": 3.0}),
    Change("qwen3", "llama3", arguments={"rope_scaling": True, "rotary_base": 1e5}),
    Change("qwen3", "yarn", arguments={"position_embedding_type": "yarn"}, attributes=YARN),
    # Megatron-Bridge's default for the rounding is None.
    Change(
        "qwen3",
        "truncate",
        arguments={"position_embedding_type": "yarn"},
        attributes=YARN | {"yarn_beta_slow": 0.05, "yarn_correction_range_round_to_int": None},
    ),
    Change("llama", "layernorm_epsilon", {"layernorm_epsilon": 0.01}),
    Change("llama", "activation_func", {"activation_func": functional.relu}),
    Change(
        "llama",
        "activation_func",
        {"activation_func": partial(functional.gelu, approximate="tanh")},
    ),
    Change("mistral", "window_size", {"window_size": (3, 0)}),
    Change("qwen3", "window_size", {"window_size": (3, 0), "window_attn_skip_freq": 2}),
    Change("qwen3_moe", "window_size", {"window_size": (3, 0)}),
    Change("qwen3_moe", "moe_router_topk", {"moe_router_topk": 3, "moe_router_pre_softmax": True}),
    Change("deepseek_v3", "scaling_factor", {"moe_router_topk_scaling_factor": None}),
    Change("deepseek_v3", "num_groups", {"moe_router_group_topk": 2}),
    Change("deepseek_v3", "rotary_base", {"rotary_base": 50}),
    Change("deepseek_v3", "yarn", LATENT_YARN | {"rotary_scaling_factor": 4, "mscale": 0.5}),
    Change("deepseek_v3", "yarn", LATENT_YARN | {"rotary_scaling_factor": 4, "mscale_all_dim": 2}),
    Change("phi3", "window_size", {"window_size": None}),
    Change("phi3", "rotary_percent", arguments={"rotary_percent": 0.5}),
    Change("gemma3_text", "softmax_scale", {"softmax_scale": 0.5}),
    Change("gemma3_text", "rotary_base", **LONG),
    Change("gpt_oss", "window_size", {"window_size": None}),
    Change("gpt_oss", "clamp_value", {"activation_func_clamp_value": 0.5}),
    Change(
        "gpt_oss",
        "scaling",
        arguments={"position_embedding_type": "rope"},
        attributes={"yarn_rotary_scaling_factor": 1},
    ),
    Change("ernie4_5_moe", "moe_router_topk", {"moe_router_topk": 3}),
    Change("mixtral", "yarn", arguments={"position_embedding_type": "yarn"}, attributes=YARN),
]
UNSAYABLE = [
    Change("llama", "rotary_percent", arguments={"rotary_percent": 0.5}),
    Change("llama", "position_embedding_type", arguments={"position_embedding_type": "none"}),
    Change("llama", "softmax_scale", {"softmax_scale": 1.0}),
    Change("llama", "softmax_type", {"softmax_type": "off-by-one"}),
    Change("llama", "window_size", {"window_size": (3, 0)}),
    Change("llama", "no_rope_freq", {"no_rope_freq": 2}),
    Change("llama", "qk_l2_norm", {"qk_l2_norm": True}),
    Change("llama", "glu_linear_offset", {"glu_linear_offset": 1.0}),
    Change("llama", "activation_func", {"activation_func": torch.sin}),
    Change("phi3", "scaling", arguments={"seq_len_interpolation_factor": 3.0}),
    Change("qwen3_moe", "score_function", {"moe_router_score_function": "sigmoid"}),
    Change("qwen3_moe", "scaling_factor", {"moe_router_topk_scaling_factor": 2.0}),
    Change("qwen3_moe", "window_size", {"window_size": (3, 0), "window_attn_skip_freq": 2}),
    Change("qwen3_5_text", "activation_func", {"activation_func": functional.gelu}),
    Change("gemma3_text", "yarn", arguments={"position_embedding_type": "yarn"}, attributes=YARN),
    Change("mixtral", "pre_softmax", {"moe_router_pre_softmax": True}),
    Change("deepseek_v3", "softmax_scale", {"rotary_scaling_factor": 40, "mscale_all_dim": 1}),
    Change("deepseek_v3", "layernorm_epsilon", {"layernorm_epsilon": 0.1}),
    Change("deepseek_v3", "moe_router_topk", {"moe_router_topk": 3}),
]
EQUIVALENT = [
    Change("llama", "", {"softmax_scale": 0.5, "window_size": (31, 0), "hidden_dropout": 0.3}),
    Change(
        "llama",
        "",
        {"activation_func": partial(functional.silu)},
        {"seq_len_interpolation_factor": 1},
    ),
    Change("llama", "", {"apply_query_key_layer_scaling": True}, {"rotary_base": 10_000}),
    Change(
        "llama",
        "",
        None,
        {"position_embedding_type": "yarn"},
        YARN | {"yarn_rotary_scaling_factor": 1},
    ),
    Change("mistral", "", {"window_size": None}),
    Change("qwen3_moe", "", {"moe_router_topk_scaling_factor": 1.0, "moe_z_loss_coeff": 0.1}),
    Change("qwen3_moe", "", {"moe_router_num_groups": 2, "moe_router_group_topk": 2}),
    Change("deepseek_v3", "", {"rotary_scaling_factor": 40, "beta_fast": 3}),
]


@pytest.fixture
def path_of(saved, specimen):
    return lambda family: (saved if family in models.SETTINGS else specimen)(family).path


def build(path, edit=None, **parallel):
    from harness import cpu_megatron

    return cpu_megatron.build(path, cpu_megatron.Parallel(**parallel), edit=edit)


def run(chunks):
    from harness import cpu_megatron

    return cpu_megatron.logits(chunks, TOKENS)


def theirs(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    with torch.no_grad():
        return model(TOKENS, use_cache=False).logits


def gap(logits, path):
    return (logits - theirs(path)).abs().max()


def remedy_in(message):
    return ast.literal_eval(re.search(r"HFReader\(path, config=(\{.*\})\)", message)[1])


def trained(path, **changes):
    """A model with the checkpoint's weights and other settings."""
    from harness import cpu_megatron

    sizes = {name: value for name, value in changes.items() if name in ("pp", "vpp")}
    load(dcp_hf.megatron.state_dict(loaded := build(path, **sizes)), path)
    weights = cpu_megatron.weights(loaded)
    for name, tensor in cpu_megatron.weights(chunks := build(path, **changes)).items():
        tensor.copy_(weights[name])
    return chunks


def follow_the_remedies(jobs):
    from harness import cpu_megatron

    results = []
    for path, change, out in jobs:
        state = dcp_hf.megatron.state_dict(chunks := build(path, **change.built))
        message = refusal(state, path)
        assert all(tensor.isnan().all() for tensor in cpu_megatron.weights(chunks).values())
        load(state, path, config=remedy_in(message))
        save(state, out, source=path)
        results.append((message, run(chunks)))
    return results


def test_a_load_that_differs_is_refused_and_a_save_says_what_the_model_computes(path_of, tmp_path):
    # A transformers without the field clamps at 7, and so cannot judge another limit.
    clamps = "swiglu_limit" in transformers.GptOssConfig.__dataclass_fields__
    changes = [each for each in SAYABLE if clamps or each.named != "clamp_value"]
    jobs = [(path_of(each.family), each, tmp_path / str(n)) for n, each in enumerate(changes)]
    (results,) = worlds.run(1, follow_the_remedies, jobs)
    for (path, change, out), (message, logits) in zip(jobs, results, strict=True):
        assert change.named in message.partition("Build it")[0], change
        assert gap(logits, out) < 2e-4 and gap(logits, path) > 1e-3, change


def try_all(jobs, out):
    results = []
    for path, change in jobs:
        state = dcp_hf.megatron.state_dict(chunks := trained(path, **change.built))
        results.append((refusal(state, path), refused(state, out, source=path), run(chunks)))
    return results


def test_what_config_json_cannot_say_is_neither_loaded_nor_saved(path_of, tmp_path):
    jobs = [(path_of(change.family), change) for change in UNSAYABLE]
    (results,) = worlds.run(1, try_all, jobs, tmp_path)
    for (path, change), (loading, saving, logits) in zip(jobs, results, strict=True):
        assert change.named in loading and "HFReader" not in loading, change
        assert change.named in saving and "cannot describe" in saving, change
        assert gap(logits, path) > 1e-3, change
    assert list(tmp_path.iterdir()) == []


def load_and_save_all(jobs, out):
    results = []
    for path, change in jobs:
        state = dcp_hf.megatron.state_dict(chunks := build(path, **change.built))
        load(state, path)
        save(state, out, source=path, overwrite=True)
        results.append((read_json(out / "config.json"), run(chunks)))
    return results


def test_settings_that_compute_alike_are_accepted_and_change_no_field(path_of, tmp_path):
    jobs = [(path_of(change.family), change) for change in EQUIVALENT]
    (results,) = worlds.run(1, load_and_save_all, jobs, tmp_path)
    for (path, change), (config, logits) in zip(jobs, results, strict=True):
        assert config == read_json(path / "config.json"), change
        assert gap(logits, path) < 2e-4, change


def staged(path, out):
    """The first stage holds only the dense layer, and so no router."""
    fields = {"rotary_base": 50, "moe_router_topk_scaling_factor": 0.5}
    changes = {"pp": 2, "config": fields | {"num_layers_in_first_pipeline_stage": 1}}
    state = dcp_hf.megatron.state_dict(chunks := build(path, **changes))
    load(state, path, config=remedy_in(refusal(state, path)))
    dcp.async_save(state, storage_writer=HFWriter(out / "async", source=path)).result()
    logits = run(chunks)
    chunks = trained(path, pp=2, vpp=2, config=fields)
    raw = {f"model{index}": chunk.sharded_state_dict() for index, chunk in enumerate(chunks)}
    save(raw, out / "virtual", HFSavePlanner(model=chunks), source=path)

    unlike = {"rotary_base": 50 + torch.distributed.get_rank()}
    state = dcp_hf.megatron.state_dict(trained(path, pp=2, config=unlike))
    return logits, refused(state, out / "unlike", source=path)


def test_the_stages_of_a_pipeline_give_one_remedy_and_one_config(saved, tmp_path):
    _, (logits, unlike) = worlds.run(2, staged, saved("deepseek_v3").path, tmp_path)
    assert gap(logits, tmp_path / "async") < 2e-4
    assert gap(logits, tmp_path / "virtual") < 2e-4
    assert "ranks have different settings" in unlike


def with_an_empty_stage(path, out):
    fields = {"layernorm_epsilon": 0.01, "account_for_embedding_in_pipeline_split": True}
    state = dcp_hf.megatron.state_dict(chunks := build(path, pp=2, config=fields))
    load(state, path, config=remedy_in(refusal(state, path)))
    save(state, out, source=path)
    return len(chunks[0].decoder.layers)


def test_a_stage_that_holds_only_the_embedding_agrees_with_the_others(saved, tmp_path):
    path = saved("llama", num_hidden_layers=1).path
    assert worlds.run(2, with_an_empty_stage, path, tmp_path) == [0, 1]
    assert transformers.AutoConfig.from_pretrained(tmp_path).rms_norm_eps == 0.01


def extend_the_context(path, out):
    from harness import cpu_megatron

    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    reader = HFReader(path, config={"rope_theta": 500.0, "rope_scaling": scaling})
    config, arguments = cpu_megatron.settings(reader, cpu_megatron.Parallel())
    attributes = {name: value for name, value in vars(config).items() if name.startswith("yarn_")}
    chunks = build(path, arguments=arguments, attributes=attributes)
    state = dcp_hf.megatron.state_dict(chunks)
    dcp.load(state, storage_reader=reader)
    save(state, out / "said", source=reader)
    list(dcp_hf.export_weights(state, source=reader))
    with pytest.raises(dcp_hf.Error) as unsaid:
        list(dcp_hf.export_weights(state, source=path))
    own = transformers.AutoConfig.from_pretrained(path)
    messages = [
        refused(state, out / "no", source=path, config={"rope_theta": 1e4}),
        refused(state, out / "no", source=reader, config={"rope_scaling": None}),
        refused(state, out / "no", config=own),
    ]
    save(state, out / "beside", source=path, config={"eos_token_id": 7})
    return run(chunks), str(unsaid.value), messages


def test_a_reader_says_it_once_and_a_writer_may_not_contradict_the_model(saved, tmp_path):
    ((logits, unsaid, messages),) = worlds.run(1, extend_the_context, saved("qwen3").path, tmp_path)
    assert gap(logits, tmp_path / "said") < 2e-4
    assert gap(logits, tmp_path / "beside") < 2e-4
    assert remedy_in(unsaid)["rope_theta"] == 500
    assert all("config= contradicts" in message for message in messages)


def change_between_saves(path, out):
    from megatron.core.models.common.embeddings import RotaryEmbedding

    (model,) = chunks = trained(path)
    state = dcp_hf.megatron.state_dict(chunks)
    save(state, out, source=path)
    model.rotary_pos_emb = RotaryEmbedding(8, 1.0, rotary_base=1234, use_cpu_initialization=True)
    save(state, out, source=path, overwrite=True)
    logits = run(chunks)
    model.rotary_pos_emb.inv_freq[1] *= 2
    return logits, refused(state, out, source=path, overwrite=True)


def test_a_dict_follows_a_rope_that_is_replaced_after_it_was_made(saved, tmp_path):
    ((logits, message),) = worlds.run(1, change_between_saves, saved("qwen3").path, tmp_path)
    assert read_json(tmp_path / "config.json")["rope_parameters"]["rope_theta"] == 1234
    assert gap(logits, tmp_path) < 2e-4
    assert "inv_freq" in message


def supply_with_own_layers(windowed, banded, frequencies):
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    class Windowed(DotProductAttention):
        def forward(self, query, key, value, _, **options):
            every = torch.ones(len(query), len(query), dtype=torch.bool)
            hidden = (every.triu(1) | every.tril(-4))[None, None]
            return super().forward(query, key, value, hidden, **options)

    def edit(layer):
        layer.self_attention.submodules.core_attention = Windowed

    own = build(windowed, edit, config={"window_size": None})
    load(dcp_hf.megatron.state_dict(own), windowed)
    patched = build(banded)
    message = refusal(dcp_hf.megatron.state_dict(patched), banded)
    patched[0].rotary_pos_emb.inv_freq = frequencies
    load(dcp_hf.megatron.state_dict(patched), banded)
    return run(own), run(patched), message


def test_what_the_callers_own_layers_supply_is_not_held_against_them(saved, tmp_path):
    windowed = rewrite(saved("mistral").path, tmp_path / "windowed", sliding_window=4)
    bands = {
        "low_freq_factor": 1.0,
        "high_freq_factor": 2.0,
        "original_max_position_embeddings": 16,
    }
    rope = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, **bands}
    banded = rewrite(saved("qwen3").path, tmp_path / "banded", rope_parameters=rope)
    table = transformers.AutoModel.from_pretrained(banded).rotary_emb.inv_freq
    ((own, patched, stock),) = worlds.run(1, supply_with_own_layers, windowed, banded, table)
    assert gap(own, windowed) < 2e-4
    assert gap(patched, banded) < 2e-4
    assert "'original_max_position_embeddings': 16" in stock


def at_the_strict_length(path, longrope):
    with pytest.warns(UserWarning, match="max_sequence_length is cut"):
        _, arguments = dcp_hf.megatron.config(path)
    chunks = build(path, arguments=arguments)
    load(dcp_hf.megatron.state_dict(chunks), path)
    state = dcp_hf.megatron.state_dict(longer := build(path))
    load(state, path, config=remedy_in(message := refusal(state, path)))
    assert torch.equal(run(longer), run(chunks))
    lacking = refusal(dcp_hf.megatron.state_dict(build(longrope)), longrope)
    return arguments["max_sequence_length"], run(chunks), message, lacking


@pytest.mark.parametrize("limit", [{"attention_chunk_size": 6}, {"floor_scale": 7}], ids=str)
def test_strict_settings_offer_just_the_length_that_is_computed_alike(specimen, tmp_path, limit):
    path = rewrite(specimen("llama4_text").path, tmp_path / "llama4", use_qk_norm=False, **limit)
    factors = {"rope_type": "longrope", "long_factor": [2.0, 2.0], "short_factor": [2.0, 2.0]}
    longrope = rewrite(specimen("phi3").path, tmp_path / "phi3", rope_parameters=factors)
    ((length, logits, longer, lacking),) = worlds.run(1, at_the_strict_length, path, longrope)
    gaps = (logits - theirs(path)).abs().amax(-1)[0]
    assert gaps[:length].max() < 2e-4 < gaps[length]
    assert "max_sequence_length is 32" in longer
    assert "longrope" in lacking
    assert "strict=False) and a module of your own for its rope" in lacking


def fold_the_query_norm(path):
    from megatron.core.transformer.identity_op import IdentityOp

    (model,) = build(path)
    for layer in model.decoder.layers:
        attention = layer.self_attention
        attention.linear_q_up_proj.layer_norm_weight = attention.q_layernorm.weight
        attention.q_layernorm = IdentityOp()
    return refusal(model.sharded_state_dict(), path, HFLoadPlanner(model=model))


def test_an_indexer_that_would_get_the_query_before_its_norm_is_refused(specimen):
    (message,) = worlds.run(1, fold_the_query_norm, specimen("deepseek_v32").path)
    assert "needs a q_layernorm of its own" in message


def without_the_model(path, out):
    (model,) = build(path)
    raw, dtypes = model.sharded_state_dict(), []
    messages = [refusal(raw, path, HFLoadPlanner(model=each)) for each in (None, model.config)]
    messages += [
        refused(raw, out, HFSavePlanner(model=each), source=path) for each in (None, model.config)
    ]
    for source in (path, out):
        (out / "config.json").write_bytes((path / "config.json").read_bytes())
        dtypes.append(dcp_hf.megatron.config(source)[0].params_dtype)
    return messages, dtypes


def test_a_raw_dict_needs_its_model_and_an_unnamed_dtype_is_the_stored_one(saved, tmp_path):
    def narrow(tensors):
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})

    path = rewrite(saved("llama").path, tmp_path / "in", narrow, dtype=None)
    (tmp_path / "out").mkdir()
    ((messages, dtypes),) = worlds.run(1, without_the_model, path, tmp_path / "out")
    assert all("HFLoadPlanner(model=model)" in message for message in messages)
    assert dtypes == [transformers.AutoModel.from_pretrained(path).dtype, torch.float32]
    assert dtypes[0] == torch.bfloat16


# What Megatron-LM records for a run with none of the options below.
USUAL = {
    "apply_layernorm_1p": False,
    "position_embedding_type": "rope",
    "rotary_base": 10000,
    "rotary_percent": 1.0,
    "use_rope_scaling": False,
    "rope_scaling_factor": 8.0,
    "rotary_seq_len_interpolation_factor": None,
    "rotary_scaling_factor": 1.0,
    "norm_epsilon": 1e-6,
    "swiglu": True,
    "window_size": None,
    "max_position_embeddings": 32,
    "moe_router_topk": 2,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "spec": None,
}
RECORDED = {
    "rotary_base": 100_000,
    "use_rope_scaling": True,
    "norm_epsilon": 0.01,
    "window_size": (3, 0),
    "moe_router_topk": 3,
    "moe_router_pre_softmax": True,
}


def as_recorded(path):
    same = ("window_size", "moe_router_topk", "moe_router_pre_softmax")
    config = {name: RECORDED[name] for name in same} | {"layernorm_epsilon": 0.01}
    return run(trained(path, config=config, arguments={"rotary_base": 1e5, "rope_scaling": True}))


def test_a_conversion_writes_the_recorded_settings_or_is_refused(saved, tmp_path):
    source, job, out = saved("qwen3_moe").path, tmp_path / "job", tmp_path / "out"
    dcp_hf.convert(source, job, to="megatron")
    (job / "dcp_hf_layout.json").unlink()

    def convert(norms=None, **arguments):
        torch.save({"args": argparse.Namespace(**USUAL | arguments)}, job / "release" / "common.pt")
        dcp_hf.convert(job, out, layout="megatron", source=source, overwrite=True, norms=norms)
        return read_json(out / "config.json")

    assert convert() == read_json(source / "config.json")
    assert convert("plain", save=tmp_path, norm_epsilon=0.5)["rms_norm_eps"] == 0.5
    convert(**RECORDED)
    assert gap(worlds.run(1, as_recorded, source)[0], out) < 2e-4
    with pytest.raises(dcp_hf.Error, match=r"rotary_percent is 0\.5"):
        convert(partial_rotary_factor=0.5)
    for name, value in {"rotary_percent": 0.5, "moe_router_score_function": "sigmoid"}.items():
        with pytest.raises(dcp_hf.Error, match=f"cannot describe(.|\n)*{name} is {value}"):
            convert(**{name: value})
    for damage in (
        {"rotary_base": "large"},
        {"window_size": ("a", 0)},
        {"norm_epsilon": float("nan")},
    ):
        with pytest.raises(dcp_hf.Error, match="The arguments in"):
            convert(**damage)


@pytest.mark.parametrize(
    ("family", "own"),
    [("qwen3", {}), ("deepseek_v3", {"multi_latent_attention": True, "rope_type": None})],
)
def test_a_conversion_follows_the_scaling_that_ms_swift_records(family, own, saved, tmp_path):
    source, job, out = saved(family).path, tmp_path / "job", tmp_path / "out"
    dcp_hf.convert(source, job, to="megatron")
    (job / "dcp_hf_layout.json").unlink()
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
    usual = {name: value for name, value in USUAL.items() if not name.startswith("moe_")}
    arguments = argparse.Namespace(**usual, **own, rope_scaling=scaling)
    torch.save({"args": arguments}, job / "release" / "common.pt")
    dcp_hf.convert(job, out, layout="megatron", source=source)
    rope = transformers.AutoConfig.from_pretrained(out).rope_parameters
    assert rope == scaling | {"rope_theta": 10000}


def test_a_conversion_from_mindspeed_writes_the_recorded_rope(saved, tmp_path):
    source, job = saved("qwen3").path, tmp_path / "job"
    dcp_hf.convert(source, job, to="mindspeed")
    bands = {
        "low_freq_factor": 1.0,
        "high_freq_factor": 2.0,
        "original_max_position_embeddings": 16,
    }
    recorded = {"rotary_base": 500, "rope_scaling_type": "llama3", "rope_scaling_factor": 4.0}
    (file,) = job.glob("release/*/*.pt")
    torch.save(torch.load(file) | {"args": argparse.Namespace(**recorded, **bands)}, file)
    dcp_hf.convert(job, tmp_path / "out", layout="mindspeed", source=source)
    rope = transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters
    assert rope == {"rope_type": "llama3", "rope_theta": 500, "factor": 4, **bands}
    torch.save(
        torch.load(file, weights_only=False)
        | {"args": argparse.Namespace(rope_scaling_type="longrope")},
        file,
    )
    with pytest.raises(dcp_hf.Error, match="cannot describe"):
        dcp_hf.convert(job, tmp_path / "other", layout="mindspeed", source=source)

"""Families that differ from others only in names: nested text types, and the published configs."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import dcp_hf
from dcp_hf import extend, model_config
from dcp_hf.catalog import Listed
from dcp_hf.families import architecture_of, registry
from harness import worlds
from tests.support import zoo
from tests.support.loading import load, refusal, rewrite, stored
from tests.support.models import SETTINGS, TOKENS, VOCAB
from tests.support.mtp import with_mtp
from tests.support.saving import assert_stores, pretrained, read_json, save
from tests.support.zoo import relatives
from tests.support.zoo.specimen import HEADS

MINISTRAL3 = HEADS | {"model_type": "ministral3", "rope_parameters": relatives.FAR_SCALED}


def language_model(path, **parallel):
    from harness import cpu_megatron

    return cpu_megatron.build(path, cpu_megatron.Parallel(**parallel), vocab=128)


def run_and_save(paths, folder):
    from harness import cpu_megatron

    found = []
    for path in paths:
        chunks = language_model(path, tp=2)
        load(dcp_hf.megatron.state_dict(chunks), path)
        save(dcp_hf.megatron.state_dict(chunks), folder / path.name, source=path)
        found.append(cpu_megatron.logits(chunks, TOKENS))
    return found


def check(cases, folder):
    """Checks each checkpoint's language model against its logits, and its save against it."""
    found, _ = worlds.run(2, run_and_save, list(cases), folder / "out")
    for (path, expected), logits in zip(cases.items(), found, strict=True):
        assert (logits[..., :VOCAB] - expected).abs().max() < 1e-4, path
        assert read_json(folder / "out" / path.name / "config.json") == read_json(
            path / "config.json"
        )
        written = stored(folder / "out" / path.name)
        torch.testing.assert_close(written, stored(path), rtol=0, atol=2e-7)


def test_a_wrapper_follows_its_nested_type(tmp_path):
    moe = SETTINGS["qwen3_moe"] | {"model_type": "qwen3_moe"}
    short = MINISTRAL3 | {"max_position_embeddings": 8}
    checkpoints = [
        zoo.save(tmp_path / "moe", "internvl", text_config=moe),
        zoo.save(tmp_path / "ministral3", "mistral3", text_config=short),
    ]
    check({each.path: each.logits for each in checkpoints}, tmp_path)


def test_a_family_that_is_derived_from_a_wrapper_keeps_its_changes_around_any_text(monkeypatch):
    head = extend.Weight("out.{param}", lambda s: (s.vocab, s.hidden))
    mine = extend.family("internvl").derive("mine", "Mine", roles={"head": head})
    monkeypatch.setitem(registry.FAMILIES, "mine", mine)

    def around(text):
        config = {"model_type": "mine", "llm_config": {"model_type": text}}
        return architecture_of(Listed({}, config))

    assert around("gpt_oss").name("head") == "out.weight"
    assert "sinks" in around("gpt_oss").family.roles
    assert around("gpt_oss").family.towers == mine.towers
    assert around("novel") is around("internvl") is None


def test_a_stored_head_decides_where_the_configs_levels_disagree_about_a_tie(specimen, tmp_path):
    checkpoint, kind = specimen("mistral3"), zoo.model_class("mistral3")

    def as_published(config):
        return {key: value for key, value in config.items() if key != "tie_word_embeddings"}

    published = with_config(checkpoint, tmp_path / "published", as_published)
    kind.from_pretrained(published).save_pretrained(tuned := tmp_path / "tuned")
    tied = zoo.save(tmp_path / "tied", "mistral3", tie_word_embeddings=True)
    for path in (tuned, tied.path):
        assert model_config.ties(read_json(path / "config.json")) == [True, False]

    expected = zoo.logits_of(kind.from_pretrained(tuned))
    check({published: checkpoint.logits, tuned: expected, tied.path: tied.logits}, tmp_path)


def at_length(path, length):
    chunks = language_model(path, arguments={"max_sequence_length": length})
    with pytest.warns(UserWarning, match="max_sequence_length is cut to 8"):
        dcp_hf.megatron.config(path)
    return refusal(dcp_hf.megatron.state_dict(chunks), path)


def test_stock_attention_is_refused_where_ministral_scales_its_queries(tmp_path):
    path = zoo.save(tmp_path, "mistral3", text_config=MINISTRAL3).path
    (message,) = worlds.run(1, at_length, path, 9)
    assert "above 8, but it scales queries from position 8 on" in message


def with_config(checkpoint, folder, edit, rename=lambda name: name):
    def renamed(tensors):
        tensors.update({rename(name): tensors.pop(name) for name in list(tensors)})

    path = rewrite(checkpoint.path, folder, renamed)
    (path / "config.json").write_text(json.dumps(edit(read_json(path / "config.json"))))
    return path


def respelled(**keys):
    return lambda config: {keys.get(key, key): value for key, value in config.items()}


def as_first_asr(name):
    name = name.replace("model.multi_modal_projector.linear_", "audio_tower.proj")
    name = name.replace("model.audio_tower", "audio_tower").replace("language_model.", "")
    return "thinker." + name


def test_the_configs_of_the_makers_own_code_are_read(specimen, tmp_path):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 8, "mscale": 1, "mscale_all_dim": 1}
    mla = zoo.save(tmp_path / "mla", "sarvam_mla", rope_parameters=yarn | {"rope_type": "yarn"})
    experts = respelled(n_routed_experts="num_experts", n_shared_experts="num_shared_experts")
    older = {"rope_parameters": None, "rope_scaling": yarn | {"type": "deepseek_yarn"}}
    cases = [
        (mla, lambda config: experts(config) | older | {"head_dim": 20, "use_qk_norm": True}),
        (specimen("sarvam_moe"), experts),
        (specimen("internlm3"), respelled(attention_bias="qkv_bias", mlp_bias="bias")),
        (specimen("ovis2_5"), respelled(text_config="llm_config")),
        (
            specimen("kimi_k25"),
            lambda c: c | {"text_config": c["text_config"] | {"model_type": "kimi_k2"}},
        ),
        (
            specimen("qwen3_asr"),
            lambda config: {
                "model_type": config.pop("model_type"),
                "dtype": "float32",
                "thinker_config": config,
            },
            as_first_asr,
        ),
    ]
    paths = [with_config(case[0], tmp_path / str(i), *case[1:]) for i, case in enumerate(cases)]
    check({path: case[0].logits for path, case in zip(paths, cases, strict=True)}, tmp_path)
    first_asr = Listed({}, read_json(paths[-1] / "config.json"))
    assert architecture_of(first_asr).name("head") == "thinker.lm_head.weight"


def test_qwen2_audio_may_leave_out_its_sizes():
    config = {"model_type": "qwen2_audio", "text_config": {"model_type": "qwen2"}}
    sizes, text = architecture_of(Listed({}, config)).sizes, transformers.Qwen2Config()
    expected = text.hidden_size, text.num_hidden_layers, text.num_attention_heads
    assert (sizes.hidden, sizes.layers, sizes.heads) == expected


@pytest.mark.long
@pytest.mark.parametrize("family", relatives.SPECIMENS)
def test_each_form_in_which_transformers_saves_is_read(family, specimen, tmp_path):
    checkpoint = specimen(family)
    built = zoo.model_class(checkpoint.config)._from_config(checkpoint.config)
    built.load_state_dict(checkpoint.state)
    built.save_pretrained(tmp_path / "built")
    built.save_pretrained(tmp_path / "in_memory", save_original_format=False)
    kind = type(built) if zoo.ZOO[family].towers else transformers.AutoModelForCausalLM
    kind.from_pretrained(checkpoint.path).save_pretrained(tmp_path / "loaded")
    forms = ("built", "in_memory", "loaded")
    check({tmp_path / form: checkpoint.logits for form in forms}, tmp_path)


def with_other_scale(path, folder):
    from harness import cpu_megatron

    chunks = language_model(path, config={"moe_router_topk_scaling_factor": 3.0})
    state = dcp_hf.megatron.state_dict(chunks)
    message = refusal(state, path)
    load(state, path, config={"router_scaling_factor": 3.0})
    save(state, folder, source=path)
    return message, cpu_megatron.logits(chunks, TOKENS)


def test_a_setting_is_checked_and_saved_under_the_familys_own_key(specimen, tmp_path):
    ((message, logits),) = worlds.run(1, with_other_scale, specimen("hy_v3").path, tmp_path)
    assert "moe_router_topk_scaling_factor is 3, but config.json gives 1.5" in message
    assert "routed_scaling_factor" not in read_json(tmp_path / "config.json")
    assert (zoo.logits_of(pretrained(tmp_path)) - logits[..., :VOCAB]).abs().max() < 1e-4


def as_thinker(checkpoint, folder):
    from harness import towers

    thinker = zoo.model_class(checkpoint.config)._from_config(checkpoint.config).thinker.model
    held = {"visual": thinker.visual, "audio_model": thinker.audio_tower}
    (language,) = language_model(checkpoint.path)
    model = towers.Thinking(towers.Multimodal(language, held))
    load(dcp_hf.megatron.state_dict(model), checkpoint.path)
    report = save(dcp_hf.megatron.state_dict(model), folder, source=checkpoint.path)
    return report.carried, thinker.audio_tower.state_dict()


def test_omni_has_megatron_bridges_names_and_keeps_its_voices(specimen, tmp_path):
    checkpoint = specimen("qwen2_5_omni")
    path = rewrite(checkpoint.path, tmp_path / "in")
    torch.save({"Ethan": {"cond": torch.ones(2)}}, path / "spk_dict.pt")

    ((carried, audio),) = worlds.run(
        1, as_thinker, replace(checkpoint, path=path), tmp_path / "out"
    )

    assert carried == sorted(zoo.ZOO["qwen2_5_omni"].extra)
    for name, tensor in audio.items():
        assert torch.equal(tensor, checkpoint.state["thinker.model.audio_tower." + name])
    assert_stores(tmp_path / "out", stored(path))
    assert "Ethan" in relatives.OMNI_FROM_PRETRAINED(tmp_path / "out").speaker_map


def quantize(path, folder):
    state = dcp_hf.megatron.state_dict(language_model(path))
    load(state, path)
    save(state, folder, source=path, quantize="fp8")


@pytest.mark.long
@pytest.mark.parametrize("family", relatives.SPECIMENS)
def test_fp8_is_for_the_language_models_projections_alone(family, specimen, tmp_path):
    checkpoint = specimen(family)
    worlds.run(1, quantize, checkpoint.path, tmp_path)
    quantized = {n for n, t in stored(tmp_path).items() if t.dtype == torch.float8_e4m3fn}
    towers = (*zoo.ZOO[family].towers, "talker", "token2wav")
    others = (*towers, "embed", "lm_head", "gate.weight", "in_proj_a.", "in_proj_b.")
    # transformers splits this tensor as it loads it, and would leave its scales behind.
    others += ("query_key_value",)
    matrices = {name for name, tensor in stored(checkpoint.path).items() if tensor.ndim == 2}
    assert quantized == {name for name in matrices if not any(each in name for each in others)}


def test_hy3s_mtp_layer_is_given_no_copies_of_the_embedding_and_head(specimen, tmp_path):
    path, _ = with_mtp("hy_v3", specimen("hy_v3"), tmp_path / "mtp")
    names = architecture_of(Listed({}, read_json(path / "config.json"))).mtp
    assert list(names.copies_in(0)) == []
    assert names.original("model.layers.4.embed_tokens.weight") == "model.embed_tokens.weight"

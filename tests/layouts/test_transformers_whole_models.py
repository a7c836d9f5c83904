"""A whole transformers model ends up as `from_pretrained` would make it, or is refused."""

import copy
import json
import pickle

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch.distributed.fsdp import fully_shard

from dcp_hf import Error, HFLoadPlanner, HFSavePlanner, Resharder, export_weights
from harness import worlds
from tests.support import adapters, models
from tests.support.adapters import logits_of
from tests.support.dtensors import shard_model
from tests.support.loading import assert_same, blanks, load, refusal, rewrite, stored
from tests.support.models import TOKENS
from tests.support.saving import pretrained, read_json, refused, save
from tests.support.transformers_models import TIED, emptied, fill, on_meta
from tests.support.transformers_models import save as save_class

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint has tensors that no rank loads")

ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}


def changed(config, **fields):
    return type(config).from_dict(config.to_dict() | fields)


def stage(model, layers, *, first=False, last=False):
    """Cuts the model down as torchtitan does, keeping the layers' numbers."""
    body = model.model
    body.layers = torch.nn.ModuleDict({str(n): body.layers[n] for n in layers})
    if not first:
        body.embed_tokens = None
    if not last:
        body.norm = model.lm_head = None
    return model


@pytest.mark.parametrize("no_planner", [True, False])
@pytest.mark.parametrize(
    ("family", "settings", "fields", "lost"),
    [
        ("qwen2", {}, {}, "q_proj.bias"),
        ("qwen3", {}, {"head_dim": 8}, "k_norm.weight"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {}, "down_proj.bias"),
        ("llama", {}, {"num_hidden_layers": 3}, "layers.3."),
        ("llama", TIED, TIED | {"num_hidden_layers": 1}, "layers.1."),
    ],
)
def test_a_whole_model_may_not_leave_tensors_of_its_layers_unused(
    saved, family, settings, fields, lost, no_planner
):
    path = saved(family, **settings).path
    state = models.blank(transformers.LlamaConfig(**models.SETTINGS["llama"] | fields)).state_dict()
    assert lost in refusal(state, path, None if no_planner else HFLoadPlanner())
    assert all(tensor.isnan().all() for tensor in state.values())
    load(state, path, HFLoadPlanner(allow_unused="model.layers.*"))
    assert_same(state, {name: saved(family, **settings).state[name] for name in state})


@pytest.mark.parametrize(
    "wanted",
    [
        ("embed_tokens",),
        ("embed_tokens", "model.norm", "lm_head", "q_proj"),
        ("embed_tokens", "layers.0.", "layers.1."),
        ("embed_tokens", "layers."),
        ("layers.1.", "layers.2."),
        ("embed_tokens", "layers.3.", "model.norm", "lm_head"),
        ("embed_tokens", "layers.0.", "layers.3.", "model.norm", "lm_head"),
        ("model.",),
    ],
    ids=" ".join,
)
def test_a_few_tensors_a_stage_or_a_base_model_need_no_argument(saved, wanted):
    checkpoint = saved("qwen2")
    expected = {n: t for n, t in checkpoint.state.items() if any(part in n for part in wanted)}
    load(state := blanks(expected), checkpoint.path)
    assert_same(state, expected)


def test_old_masks_and_the_mtp_layers_of_any_type_may_go_unused(tmp_path):
    model = save_class(tmp_path / "saved", "GraniteForCausalLM")
    extra = ("0.self_attn.rotary_emb.inv_freq", "1.attn.masked_bias", "2.eh_proj.weight")
    edit = lambda t: t.update({f"model.layers.{n}": torch.ones(1) for n in extra})  # noqa: E731
    state = blanks(model.state_dict())
    load(state, rewrite(tmp_path / "saved", tmp_path / "mtp", edit, num_nextn_predict_layers=1))
    assert_same(state, model.state_dict())
    assert "eh_proj" in refusal(state, rewrite(tmp_path / "saved", tmp_path / "more", edit))


def load_stages(checkpoint, other):
    """Gives the refusal of a pipeline that lacks the biases, and the logits of the right one."""
    rank = dist.get_rank()
    cut = {"layers": (2 * rank, 2 * rank + 1), "first": rank == 0, "last": rank == 1}
    wrong = stage(models.blank(other), **cut)
    said = refusal(wrong.state_dict(), checkpoint.path)
    alone = refusal(wrong.state_dict(), checkpoint.path, HFLoadPlanner(model=wrong), no_dist=True)
    model = emptied(stage(on_meta(checkpoint.config), **cut))
    fill(model, checkpoint.path)
    return said, alone, model.state_dict() | dict(model.named_buffers())


def test_the_stages_of_a_pipeline_are_judged_together_and_each_gets_its_tables(saved):
    checkpoint = saved("qwen2")
    expected = checkpoint.state | dict(pretrained(checkpoint.path).named_buffers())
    for said, alone, tensors in worlds.run(2, load_stages, checkpoint, saved("llama").config):
        assert "q_proj.bias" in said and "q_proj.bias" in alone
        assert "model.rotary_emb.inv_freq" in tensors
        assert_same(tensors, {name: expected[name] for name in tensors})


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("LlamaForCausalLM", TIED),
        ("Gemma3ForCausalLM", {}),
        ("GptOssForCausalLM", {}),
        ("BertForMaskedLM", {}),
        ("MarianMTModel", {"decoder_vocab_size": models.VOCAB}),
        ("T5ForConditionalGeneration", {}),
        ("LlavaForConditionalGeneration", {}),
    ],
)
def test_an_emptied_model_gets_all_that_from_pretrained_sets(tmp_path, class_name, settings):
    cls, config = (
        getattr(transformers, class_name),
        save_class(tmp_path, class_name, **settings).config,
    )
    model, reference = emptied(on_meta(config, cls)), cls.from_pretrained(tmp_path)
    state, seed = model.state_dict(), torch.get_rng_state()
    load(state, tmp_path, HFLoadPlanner(model=model))

    assert torch.equal(torch.get_rng_state(), seed)
    assert_same(state, reference.state_dict())
    assert_same(model.named_buffers(), reference.named_buffers())
    # A tied parameter is listed once.
    assert_same(model.named_parameters(), reference.named_parameters())


def test_omitted_tensors_are_set_without_the_model_too(tmp_path):
    model = save_class(tmp_path / "saved", "BartForConditionalGeneration")
    path = rewrite(tmp_path / "saved", tmp_path / "old", lambda t: t.pop("final_logits_bias"))
    state = blanks(model.state_dict())
    assert load(state, path).missing == ["final_logits_bias"]
    assert_same(state, type(model).from_pretrained(path).state_dict())


def test_the_rope_table_is_in_fp32_as_from_pretrained_has_it(saved):
    checkpoint = saved("llama")
    model = torch.compile(emptied(on_meta(checkpoint.config).bfloat16()), backend="eager")
    fill(model, checkpoint.path)
    reference = pretrained(checkpoint.path, dtype=torch.bfloat16)
    assert_same(model._orig_mod.named_buffers(), reference.named_buffers())


def load_sharded(checkpoint, sizes):
    model = emptied(shard_model(on_meta(checkpoint.config), sizes))
    fill(model, checkpoint.path)
    tied = model.lm_head.weight is model.model.embed_tokens.weight

    cls = transformers.AutoModelForSequenceClassification
    classifier = emptied(fully_shard(on_meta(checkpoint.config, cls)))
    fill(classifier, checkpoint.path, allow_missing="score.*")

    apart = fully_shard(emptied(on_meta(checkpoint.config)))
    said = refusal(apart.state_dict(), checkpoint.path, HFLoadPlanner(model=apart))
    apart.config.tie_word_embeddings = False
    fill(apart, checkpoint.path)
    resumed = emptied(fully_shard(on_meta(checkpoint.config, cls)))
    resumed.score.weight._local_tensor.data.normal_()
    planner = HFLoadPlanner(model=resumed, allow_missing="score.*")
    state = resumed.state_dict()
    assert "leave them out" in refusal(state, checkpoint.path, planner)
    head = state.pop("score.weight").full_tensor()
    load(state, checkpoint.path, planner)
    assert torch.equal(resumed.score.weight.full_tensor(), head)
    return logits_of(model), logits_of(apart), tied, classifier.score.weight.full_tensor(), said


@pytest.mark.parametrize("sizes", [{"fsdp": 2}, {"tp": 2}], ids=str)
def test_a_sharded_model_is_completed_alike_on_every_rank(saved, sizes):
    checkpoint = saved("qwen3", **TIED)
    cls = transformers.AutoModelForSequenceClassification
    whole = emptied(on_meta(checkpoint.config, cls))
    fill(whole, checkpoint.path, allow_missing="score.*")
    assert 0.01 < whole.score.weight.std() < 0.03
    for logits, untied, tied, score, said in worlds.run(2, load_sharded, checkpoint, sizes):
        adapters.assert_close(logits, checkpoint.logits)
        adapters.assert_close(untied, checkpoint.logits)
        assert tied and "tie_weights()" in said
        assert torch.equal(score, whole.score.weight)


def test_a_new_head_that_has_been_set_keeps_its_values(saved):
    checkpoint, cls = saved("llama"), transformers.AutoModelForSequenceClassification
    by_hand, trained = (emptied(on_meta(checkpoint.config, cls)) for _ in range(2))
    torch.nn.init.zeros_(by_hand.score.weight)
    fill(trained, checkpoint.path, allow_missing="score.*")
    trained.score.weight.data += 1
    for model in (cls.from_config(checkpoint.config), by_hand, copy.deepcopy(trained), trained):
        before = model.score.weight.clone()
        fill(model, checkpoint.path, allow_missing="score.*")
        assert torch.equal(model.score.weight, before)


@pytest.mark.parametrize("garbage", [0.0, 0.5, 1e30])
def test_a_new_head_is_set_after_init_empty_weights_and_after_a_second_to_empty(saved, garbage):
    checkpoint = saved("llama")
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForSequenceClassification.from_config(checkpoint.config)
    for _ in range(2):
        fill(emptied(model.to("meta"), garbage), checkpoint.path, allow_missing="score.*")
        assert 0.01 < model.score.weight.std() < 0.03


def test_an_unset_head_beside_the_model_is_refused(saved):
    checkpoint = saved("llama")
    body = on_meta(checkpoint.config, transformers.AutoModel)
    head = torch.nn.Linear(4, 1, bias=False, device="meta")
    critic = emptied(torch.nn.ModuleDict({"model": body, "value": head}), 0)
    planner = HFLoadPlanner(model=critic, allow_missing="value.*")
    assert "value.weight" in refusal(critic.state_dict(), checkpoint.path, planner)
    torch.nn.init.zeros_(critic.value.weight)
    load(critic.state_dict(), checkpoint.path, planner)
    assert torch.equal(body.norm.weight, checkpoint.state["model.norm.weight"])


def test_a_stored_head_or_its_bias_is_not_passed_over(saved, tmp_path):
    untied, bias = saved("llama"), {"lm_head.bias": torch.ones(models.VOCAB)}
    path = rewrite(untied.path, tmp_path, lambda tensors: tensors.update(bias))
    assert "lm_head.bias" in refusal(blanks(untied.state), path)

    tied = saved("llama", **TIED)
    for model in (models.blank(tied.config), emptied(on_meta(tied.config))):
        state = {n: p for n, p in model.named_parameters() if n != "lm_head.weight"}
        assert "lm_head.weight" in refusal(state, untied.path, HFLoadPlanner(model=model))
        load(state, tied.path, HFLoadPlanner(model=model))
        assert torch.equal(logits_of(model), tied.logits)
        embedding = {name: state[name] for name in state if "embed_tokens" in name}
        load(embedding, untied.path, HFLoadPlanner(model=model))
        assert torch.equal(model.lm_head.weight, untied.state["model.embed_tokens.weight"])


def test_garbage_that_nothing_would_set_is_refused_untouched(saved):
    checkpoint = saved("deepseek_v3")
    model = on_meta(checkpoint.config)
    model.model.register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    model.model.register_parameter("gain", torch.nn.Parameter(torch.empty(3, device="meta")))
    planner = HFLoadPlanner(model=emptied(model), allow_missing="*.gain")
    said = refusal(dict(model.named_parameters()), checkpoint.path, planner)
    assert all(name in said for name in ("model.table", "model.gain", "e_score_correction_bias"))
    assert model.lm_head.weight.eq(1e30).all()

    torch.nn.init.ones_(model.model.gain)
    fill(model, checkpoint.path, allow_missing=["*.gain", "*.table"])
    assert torch.equal(logits_of(model), checkpoint.logits)


@pytest.mark.representative("llama-{'rms_norm_eps': 0.1}")
@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", ROPE),
        ("llama", {"rms_norm_eps": 0.1}),
        ("llama", {"hidden_act": "relu"}),
        ("llama", {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 8}),
        ("mistral", {"sliding_window": 2}),
        ("qwen3_moe", {"num_experts_per_tok": 1}),
        ("deepseek_v3", {"routed_scaling_factor": 1.0}),
    ],
    ids=str,
)
def test_a_config_that_changes_logits_is_refused_on_load_and_followed_on_save(
    saved, tmp_path, family, fields
):
    checkpoint = saved(family)
    model = models.blank(changed(checkpoint.config, **fields))
    state, planner = model.state_dict(), HFLoadPlanner(model=model)
    assert next(iter(fields)) in refusal(state, checkpoint.path, planner)
    load(state, checkpoint.path, planner, config=fields)
    adapters.assert_far(logits_of(model), checkpoint.logits)

    stale = refused(state, tmp_path / "a", HFSavePlanner(model=model), config=checkpoint.config)
    assert next(iter(fields)) in stale
    save(state, tmp_path / "a", HFSavePlanner(model=model), source=checkpoint.path)
    save(state, tmp_path / "b", pickle.loads(pickle.dumps(HFSavePlanner(model=model))))
    for folder in "ab":
        assert torch.equal(logits_of(pretrained(tmp_path / folder)), logits_of(model))


def test_settings_for_training_and_old_spellings_are_no_difference(tmp_path):
    checkpoint = models.save(tmp_path / "new", "llama", **ROPE)
    path = rewrite(checkpoint.path, tmp_path / "old", rope_parameters=None, rope_theta=77.0)
    training = {"use_cache": False, "attention_dropout": 0.1, "max_position_embeddings": 4096}
    mistral = transformers.MistralConfig(**models.SETTINGS["llama"] | ROPE, sliding_window=None)
    for config in (changed(checkpoint.config, **training), mistral):
        fill(model := models.blank(config), path)
        assert torch.equal(logits_of(model), checkpoint.logits)


def test_a_class_that_computes_otherwise_with_the_same_tensors_is_refused(saved, tmp_path):
    checkpoint = saved("llama")
    model = models.blank(transformers.GemmaConfig(**models.SETTINGS["llama"], head_dim=4))
    state = model.state_dict()
    assert "model_type is 'gemma'" in refusal(state, checkpoint.path, HFLoadPlanner(model=model))
    load(state, checkpoint.path, HFLoadPlanner(model=model), config=model.config)
    fields = {"model_type": "gemma", "hidden_act": model.config.hidden_act}
    load(state, checkpoint.path, HFLoadPlanner(model=model), config=fields)

    arguments = state, tmp_path, HFSavePlanner(model=model)
    assert "config=model.config" in refused(*arguments, source=checkpoint.path)
    save(*arguments, source=checkpoint.path, config=model.config)
    assert read_json(tmp_path / "config.json")["architectures"] == ["GemmaForCausalLM"]
    assert torch.equal(logits_of(pretrained(tmp_path)), logits_of(model))


def test_a_classifier_is_saved_with_the_padding_token_that_it_pools_by(saved, tmp_path):
    path, cls = saved("llama").path, transformers.AutoModelForSequenceClassification
    model = cls.from_pretrained(path, num_labels=1)
    model.config.pad_token_id = int(TOKENS[0, -1])
    save(model.state_dict(), tmp_path, HFSavePlanner(model=model, drop="lm_head.*"), source=path)
    assert torch.equal(logits_of(pretrained(tmp_path, cls)), logits_of(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("class_name", "fields"),
    [("BertLMHeadModel", {"is_decoder": True}), ("LlamaForCausalLM", {"is_causal": False})],
)
def test_attention_in_other_directions_is_a_difference(tmp_path, class_name, fields):
    base, cls = tmp_path / "base", getattr(transformers, class_name)
    stored_as = save_class(base, class_name)
    model = cls(changed(stored_as.config, **fields)).eval()
    state, planner = model.state_dict(), HFLoadPlanner(model=model)
    assert next(iter(fields)) in refusal(state, base, planner)
    load(state, base, planner, config=fields)
    assert not torch.equal(logits_of(model), logits_of(stored_as))
    save(state, tmp_path / "out", HFSavePlanner(model=model), source=base)
    assert torch.equal(logits_of(pretrained(tmp_path / "out", cls)), logits_of(model))


def test_a_config_may_hold_what_json_cannot(saved):
    model = models.blank(copy.deepcopy(saved("llama").config))
    model.config.mesh = object()
    fill(model, saved("llama").path)
    assert torch.equal(logits_of(model), saved("llama").logits)


def test_a_model_is_not_exported_to_an_engine_with_other_settings(saved):
    checkpoint = saved("llama")
    model = pretrained(checkpoint.path, rms_norm_eps=0.1)
    options = {"source": checkpoint.path, "planner": HFSavePlanner(model=model)}
    with pytest.raises(Error, match="rms_norm_eps"):
        list(export_weights(model.state_dict(), **options))
    buckets = export_weights(model.state_dict(), config={"rms_norm_eps": 0.1}, **options)
    assert_same((pair for bucket in buckets for pair in bucket), checkpoint.state)


def test_added_tokens_are_saved_with_the_model_alone(saved, tmp_path):
    model = pretrained(saved("llama").path)
    model.resize_token_embeddings(models.VOCAB + 3)
    save(model.state_dict(), tmp_path, HFSavePlanner(model=model), source=saved("llama").path)
    assert torch.equal(logits_of(pretrained(tmp_path)), logits_of(model))


def test_a_text_model_loads_from_a_multimodal_checkpoint_and_saves_as_itself(specimen, tmp_path):
    checkpoint = specimen("qwen3_5")
    model = emptied(on_meta(checkpoint.config))
    fill(model, checkpoint.path)
    adapters.assert_close(logits_of(model), checkpoint.logits)
    planner = HFSavePlanner(model=model, drop=["model.visual.*", "mtp.*"])
    save(model.state_dict(), tmp_path, planner, source=checkpoint.path, config=model.config)
    assert read_json(tmp_path / "config.json")["architectures"] == ["Qwen3_5ForCausalLM"]


def sync_twice(checkpoint):
    model, sent = emptied(on_meta(checkpoint.config)), checkpoint.state
    first = model.state_dict()
    planner = HFLoadPlanner(model=model)
    resharder = Resharder(send=sent, receive=first, source=checkpoint.path, load_planner=planner)
    for state in (first, None, first):
        resharder.sync(send=sent, receive=state or model.state_dict())
    return logits_of(model)


def test_a_sync_completes_the_receiving_model(saved):
    checkpoint = saved("llama", **TIED)
    adapters.assert_close(worlds.run(1, sync_twice, checkpoint)[0], checkpoint.logits)


def test_a_module_of_no_known_library_is_no_model():
    with pytest.raises(Error, match="Leave out model="):
        HFLoadPlanner(model=torch.nn.Linear(1, 1))


@pytest.mark.parametrize("kind", ["exaone", "internlm3"])
def test_a_type_that_borrows_its_classes_loads_and_saves(tmp_path, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {kind}")
    config = transformers.AutoConfig.for_model(kind, **models.SETTINGS["llama"])
    reference = models.randomize(transformers.AutoModelForCausalLM.from_config(config))
    reference.save_pretrained(tmp_path / "base")
    model = models.blank(config)
    load(model.state_dict(), tmp_path / "base")
    assert torch.equal(logits_of(model), logits_of(reference))
    save(model.state_dict(), tmp_path / "out", config=config)
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "base"))


@pytest.mark.parametrize("name", ["Qwen3Moe", "Mixtral", "FlexOlmo"])
def test_a_tensor_for_each_expert_loads_from_stacks_and_saves_into_them(tmp_path, name):
    model = save_class(tmp_path / "apart", f"{name}ForCausalLM")
    model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    expected = stored(tmp_path / "apart")
    assert len(expected) > len(stored(tmp_path / "stacked"))
    state = blanks(expected)
    assert load(state, tmp_path / "stacked").unused == []
    assert_same(state, expected)
    save(state, tmp_path / "out", source=tmp_path / "stacked")
    assert_same(stored(tmp_path / "out"), stored(tmp_path / "stacked"))


@pytest.mark.parametrize("with_source", [False, True])
def test_t5_saves_a_head_of_its_own_as_the_errors_say(tmp_path, with_source):
    model, out = save_class(tmp_path / "new", "T5ForConditionalGeneration"), tmp_path / "out"
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    state, fields = model.state_dict(), {"tie_word_embeddings": False}
    options = {"config": model.config.to_dict() | fields}
    if with_source:
        old = rewrite(tmp_path / "new", tmp_path / "old")
        published = read_json(old / "config.json")
        del published["scale_decoder_outputs"]
        (old / "config.json").write_text(json.dumps(published))
        assert "tie_word_embeddings" in refused(state, out, source=old)
        assert "scale_decoder_outputs" in refused(state, out, source=old, config=fields)
        options = {"source": old, "config": fields | {"scale_decoder_outputs": True}}
    save(state, out, **options)
    again, inputs = emptied(on_meta(model.config, type(model))), {"decoder_input_ids": TOKENS}
    fill(again, out)
    for each in (type(model).from_pretrained(out), again):
        assert torch.equal(each(TOKENS, **inputs).logits, model(TOKENS, **inputs).logits)


@pytest.mark.parametrize("prefix", ["model.", "net.policy."])
def test_an_outer_prefix_is_named_with_a_rename_that_works(saved, tmp_path, prefix):
    checkpoint = saved("qwen3_moe")
    state = blanks(checkpoint.state)
    wrapped = {prefix + name: tensor for name, tensor in state.items()}
    said = refusal(wrapped, checkpoint.path)
    assert said == refusal(wrapped, checkpoint.path, DefaultLoadPlanner(allow_partial_load=True))
    assert f"rename=lambda name: name.replace({prefix!r}, '', 1)" in said
    rename = {"rename": lambda name: name.replace(prefix, "", 1)}
    load(wrapped, checkpoint.path, HFLoadPlanner(**rename))
    assert_same(state, checkpoint.state)

    said = refused(wrapped, tmp_path, HFSavePlanner(carry="*"), source=checkpoint.path)
    assert f"rename=lambda name: name.replace({prefix!r}, '', 1)" in said
    save(wrapped, tmp_path, HFSavePlanner(**rename), source=checkpoint.path)
    assert_same(stored(tmp_path), stored(checkpoint.path))


def test_a_conversion_that_keeps_a_name_is_not_skipped_for_a_broken_config(tmp_path):
    model = save_class(tmp_path / "saved", "Qwen3VLMoeForConditionalGeneration")
    path = rewrite(tmp_path / "saved", tmp_path / "broken", text_config={"hidden_size": "wide"})
    state = blanks(stored(path))
    assert state.keys() == model.state_dict().keys()
    with pytest.warns(UserWarning, match="No transformers model can be built"):
        assert "gate_up_proj is not in memory" in refusal(state, path)
    load(state, path, HFLoadPlanner(layout="plain"))
    assert_same(state, stored(path))


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.module.", "module._fsdp_wrapped_module."])
def test_wrappers_prefixes_are_not_stored_without_a_source_either(saved, tmp_path, prefix):
    state = saved("llama").state
    save({prefix + name: tensor for name, tensor in state.items()}, tmp_path)
    assert_same(stored(tmp_path), state)

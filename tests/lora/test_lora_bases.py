"""An adapter is only ever put together with the base weights that it goes with."""

import accelerate
import peft
import pytest
import torch

from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests.support import adapters, models
from tests.support.adapters import assert_close, logits_of
from tests.support.dtensors import shard_model
from tests.support.loading import assert_same, load, refusal, stored
from tests.support.saving import pretrained, refused, save
from tests.support.transformers_models import TIED, emptied, fill, on_meta
from tests.support.transformers_models import save as save_class

LORA = {"target_modules": ["q_proj", "v_proj"], "r": 4, "lora_alpha": 6}


@pytest.fixture
def llama(saved):
    return saved("llama", num_hidden_layers=2)


def wrapped(checkpoint, method=True, **settings):
    settings = LORA | {"init_lora_weights": method} | settings
    return adapters.wrap(pretrained(checkpoint.path), default=settings)


def alone(model):
    return HFSavePlanner(model=model, adapter="default")


def adapter_refusal(model, folder):
    return refusal(model.state_dict(), folder, HFLoadPlanner(model=model, adapter="default"))


@pytest.mark.parametrize("method", ["pissa", "pissa_niter_2", "olora"])
def test_base_weights_are_not_loaded_under_factors_that_were_taken_from_them(
    llama, tmp_path, method
):
    model = wrapped(llama, method)
    state, before = model.state_dict(), logits_of(model)
    for planner in (None, HFLoadPlanner(model=model)):
        assert "count twice" in refusal(state, llama.path, planner)
    assert torch.equal(logits_of(model), before)
    load({n: t for n, t in state.items() if "embed" in n}, llama.path, HFLoadPlanner(model=model))

    base = {name: tensor for name, tensor in state.items() if not adapters.is_adapters(name)}
    assert "residual" in refused(base, tmp_path, HFSavePlanner(model=model), source=llama.path)
    save(base, tmp_path, source=llama.path)
    fill(fresh := wrapped(llama), tmp_path)
    peft.set_peft_model_state_dict(fresh, peft.get_peft_model_state_dict(model))
    assert_close(logits_of(fresh), llama.logits)


@pytest.mark.parametrize("method", ["pissa", "olora"])
def test_such_an_adapter_is_saved_merged_and_resumed_as_peft_computes(llama, tmp_path, method):
    model = adapters.randomize(wrapped(llama, method))
    state, expected, folder = model.state_dict(), logits_of(model), tmp_path / "adapter"
    plain = peft.LoraConfig(**LORA)
    assert "init_lora_weights" in refused(state, folder, alone(model), config=plain)
    save(state, folder, alone(model))
    assert_close(adapters.peft_logits(llama, folder), expected)
    merging = HFSavePlanner(model=model, merge_adapter=True)
    save(state, tmp_path / "merged", merging, source=llama.path)
    assert_close(logits_of(pretrained(tmp_path / "merged")), expected)

    assert "likewise" in adapter_refusal(wrapped(llama), folder)
    fill(fresh := wrapped(llama, method), folder, adapter="default")
    assert_close(logits_of(fresh), expected)


def test_an_ordinary_adapter_does_not_go_with_a_changed_base(llama, tmp_path):
    adapters.trained(llama, tmp_path / "peft", **LORA)
    assert "for unchanged ones" in adapter_refusal(wrapped(llama, "pissa"), tmp_path / "peft")
    other = LORA | {"init_lora_weights": "olora"}
    both = adapters.wrap(pretrained(llama.path), default=LORA, other=other)
    assert "'other'" in adapter_refusal(both, tmp_path / "peft")
    assert "merge_adapter=True" in refused(both.state_dict(), tmp_path / "out", alone(both))


def test_a_base_that_was_changed_at_random_cannot_be_made_again(llama, tmp_path):
    model = wrapped(llama, "pissa_niter_2")
    assert "merge_adapter=True" in refused(model.state_dict(), tmp_path, alone(model))
    model.save_pretrained(tmp_path)
    assert "at random" in adapter_refusal(wrapped(llama, "pissa_niter_2"), tmp_path)


def test_nothing_is_loaded_under_a_merged_adapter_or_doras_magnitudes(llama, tmp_path):
    expected, model = adapters.trained(llama, tmp_path, **LORA), adapters.randomize(wrapped(llama))
    model.merge_adapter()
    assert "unmerge_adapter" in adapter_refusal(model, tmp_path)
    assert "unmerge_adapter" in refusal(model.state_dict(), llama.path, HFLoadPlanner(model=model))
    model.unmerge_adapter()
    fill(model, tmp_path, adapter="default")
    assert_close(logits_of(model), expected)


@pytest.mark.representative("{'modules_to_save': ['embed_tokens']}")
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_an_adapter_on_a_tied_pair_loads_from_our_folder_and_pefts(saved, tmp_path, settings):
    checkpoint = saved("llama", num_hidden_layers=2, **TIED)
    model = adapters.randomize(wrapped(checkpoint, **settings))
    model.save_pretrained(tmp_path / "peft")
    save(model.state_dict(), tmp_path / "ours", alone(model), source=checkpoint.path)
    assert_same(stored(tmp_path / "ours"), stored(tmp_path / "peft"))
    for folder in ("peft", "ours"):
        fresh = wrapped(checkpoint, **settings)
        fill(fresh, checkpoint.path)
        fill(fresh, tmp_path / folder, adapter="default")
        assert torch.equal(logits_of(fresh), logits_of(model))


@pytest.mark.parametrize("with_model", [False, True])
def test_base_weights_may_be_loaded_after_the_adapter(saved, tmp_path, with_model):
    checkpoint = saved("qwen2", num_hidden_layers=2)
    settings = {"modules_to_save": ["lm_head"], "bias": "lora_only"}
    trained = adapters.randomize(wrapped(checkpoint, **settings))
    trained.base_model.model.model.layers[0].self_attn.v_proj.base_layer.bias.data += 1
    trained.save_pretrained(tmp_path)
    model = adapters.wrap(models.blank(checkpoint.config), default=LORA | settings)
    fill(model, tmp_path, adapter="default")
    planner = HFLoadPlanner(model=model) if with_model else None
    assert load(model.state_dict(), checkpoint.path, planner).unused == []
    assert torch.equal(logits_of(model), logits_of(trained))

    fill(bare := model.unload(), checkpoint.path)
    assert torch.equal(logits_of(bare), checkpoint.logits)


def test_pefts_conversion_makes_such_an_adapter_an_ordinary_one(llama, tmp_path):
    model = wrapped(llama, "pissa_niter_2")
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    model.peft_config["default"].init_lora_weights = "pissa_niter_2"
    expected = logits_of(adapters.randomize(model))
    start = str(tmp_path / "start")
    model.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=start)
    fill(fresh := wrapped(llama, r=8, lora_alpha=12), tmp_path / "end", adapter="default")
    assert_close(logits_of(fresh), expected)


def from_meta(checkpoint, folder, garbage):
    def build():
        model = adapters.wrap(on_meta(checkpoint.config), default=LORA)
        shard_model(model.base_model.model, {"fsdp": 2})
        return emptied(model, garbage)

    fill(new := build(), checkpoint.path)
    a = new.base_model.model.model.layers[0].self_attn.q_proj.lora_A.default.weight.full_tensor()
    fill(resumed := build(), folder, adapter="default")
    fill(resumed, checkpoint.path)
    return logits_of(new), a, logits_of(resumed)


@pytest.mark.parametrize("garbage", [0.0, 1e30])
def test_emptied_factors_start_as_pefts_do_unless_they_were_loaded(llama, tmp_path, garbage):
    expected = adapters.trained(llama, tmp_path, **LORA)
    for new, a, resumed in worlds.run(2, from_meta, llama, tmp_path, garbage):
        assert_close(new, llama.logits)
        assert 0.05 < a.std() < 0.15
        assert_close(resumed, expected)


@pytest.mark.parametrize("garbage", [0.0, 0.5, 1e30])
def test_factors_are_set_after_init_empty_weights_too(llama, garbage):
    with accelerate.init_empty_weights():
        model = adapters.wrap(models.blank(llama.config), default=LORA)
    fill(emptied(model, garbage), llama.path)
    assert_close(logits_of(model), llama.logits)
    assert all(p.std() > 0.05 for name, p in model.named_parameters() if "lora_A" in name)


@pytest.mark.representative("GPTNeoXForCausalLM-dense-True")
@pytest.mark.parametrize("with_source", [False, True])
@pytest.mark.parametrize(
    ("class_name", "target"),
    [("GPTNeoXForCausalLM", "dense"), ("LlavaForConditionalGeneration", "q_proj")],
)
def test_an_adapter_takes_a_resized_vocabulary_along(tmp_path, class_name, target, with_source):
    base, options = tmp_path / "base", {"source": tmp_path / "base"} if with_source else {}
    cls = type(save_class(base, class_name))
    same, model, fresh = (cls.from_pretrained(base) for _ in range(3))
    for each in (model, fresh):
        each.resize_token_embeddings(models.VOCAB + 3, mean_resizing=False)
    for name, each in (("same", same), ("resized", model)):
        trained = adapters.randomize(adapters.wrap(each, default={"target_modules": [target]}))
        save(trained.state_dict(), tmp_path / name, alone(trained), **options)
    assert all("lora_" in name for name in stored(tmp_path / "same"))
    assert torch.equal(logits_of(adapters.opened(fresh, tmp_path / "resized")), logits_of(trained))


def test_factors_that_peft_has_loaded_into_an_emptied_model_are_kept(llama, tmp_path):
    expected = adapters.trained(llama, tmp_path, **LORA)
    model = peft.PeftModel.from_pretrained(emptied(on_meta(llama.config)), tmp_path)
    fill(model, llama.path)
    assert_close(logits_of(model), expected)

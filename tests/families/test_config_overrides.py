"""`config=` takes effect as transformers reads the result, however either side spells a field."""

import json

import pytest
import transformers

import dcp_hf
from dcp_hf.config_overrides.overrides import Overrides
from tests.support import models, zoo
from tests.support.loading import assert_same, rewrite, stored
from tests.support.saving import read_json, refused, save

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
OLD_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LINEAR = {"rope_type": "linear", "factor": 2.0}
PLAIN = {"rope_type": "default"}


def stored_config(family, **changes):
    settings = models.SETTINGS.get(family) or getattr(zoo.ZOO.get(family), "settings", {})
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings | changes)))
    return json.loads(config.to_json_string())


def read(config, fields):
    """What transformers makes of the config once it has these fields."""
    written = json.loads(json.dumps(Overrides.of(fields).apply(config)))
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(written)


@pytest.mark.parametrize(
    "source",
    [
        {"rope_parameters": LINEAR | {"rope_theta": 300.0}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_theta": 300.0},
        {"rope_scaling": LINEAR | {"rope_theta": 300.0}, "rope_theta": 300.0},
        {"rope_scaling": LINEAR, "rope_parameters": PLAIN, "rope_theta": 300.0},
    ],
)
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"rope_theta": 1e6}, LINEAR | {"rope_theta": 1e6}),
        ({"rope_scaling": OLD_YARN}, YARN | {"rope_theta": 300.0}),
        ({"rope_scaling": {"factor": 8.0}}, LINEAR | {"factor": 8.0, "rope_theta": 300.0}),
        ({"rope_scaling": None}, PLAIN | {"rope_theta": 300.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 300.0}),
        ({"rope_parameters": PLAIN | {"rope_theta": 5.0}}, PLAIN | {"rope_theta": 5.0}),
        ({"rope_parameters": YARN, "rope_theta": 5.0}, YARN | {"rope_theta": 5.0}),
    ],
)
def test_rope_in_any_spelling_of_the_file_and_of_the_caller(source, fields, expected):
    flat = {k: v for k, v in stored_config("qwen3").items() if k != "rope_parameters"} | source
    nested = {"model_type": "qwen3_vl", "text_config": flat | {"model_type": "qwen3_vl_text"}}
    for config, given in ((flat, fields), (nested, fields), (nested, {"text_config": fields})):
        rope = read(config, given).get_text_config().rope_parameters
        assert rope.pop("type", rope["rope_type"]) == rope["rope_type"]
        assert rope == expected


def test_rope_by_kind_of_layer_and_by_the_familys_default():
    gemma = stored_config("gemma3")
    rope = read(gemma, {"rope_theta": 7.0, "rope_scaling": LINEAR}).text_config.rope_parameters
    assert rope["full_attention"] == LINEAR | {"rope_theta": 7.0}
    assert rope["sliding_attention"] == PLAIN | {"rope_theta": 1e4}
    rope = read(gemma, {"rope_local_base_freq": 9.0}).text_config.rope_parameters
    assert [rope[f"{kind}_attention"]["rope_theta"] for kind in ("full", "sliding")] == [1e6, 9]
    silent = {k: v for k, v in stored_config("gpt_oss").items() if k != "rope_parameters"}
    assert read(silent, {"rope_theta": 7.0}).rope_parameters["rope_type"] == "yarn"
    assert read(silent, {"rope_scaling": None}).rope_parameters["rope_type"] == "default"


SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3}


@pytest.mark.parametrize(
    ("family", "fields", "attribute", "expected"),
    [
        ("qwen3", WINDOW, "layer_types", [FULL, FULL, FULL, SLIDING]),
        ("qwen3", {"num_hidden_layers": 2}, "layer_types", [FULL] * 2),
        ("qwen3", {"num_hidden_layers": 5}, "layer_types", [FULL] * 5),
        ("gemma3", {"sliding_window_pattern": 4}, "layer_types", [*[SLIDING] * 3, FULL]),
        ("llama4_text", {"no_rope_layer_interval": 2}, "no_rope_layers", [1, 0, 1, 0]),
        ("llama4_text", {"interleave_moe_layer_step": 4}, "moe_layers", [3]),
        ("glm4_moe_lite", {"first_k_dense_replace": 4}, "mlp_layer_types", ["dense"] * 4),
        ("deepseek_v3", {"qk_rope_head_dim": 2}, "qk_head_dim", 8),
        ("deepseek_v3", {"num_local_experts": 16}, "n_routed_experts", 16),
        ("qwen3_moe", {"num_experts": 16}, "num_local_experts", 16),
        ("mixtral", {"num_experts": 16}, "num_local_experts", 16),
        ("ernie4_5_moe", {"num_experts_per_tok": 3}, "moe_k", 3),
        ("gemma2", {"hidden_act": "relu"}, "hidden_activation", "relu"),
        ("gpt2", {"num_hidden_layers": 3}, "n_layer", 3),
        ("qwen3_omni_moe", {"text_config": {"rms_norm_eps": 0.5}}, "rms_norm_eps", 0.5),
        ("llama", {"num_labels": 1}, "id2label", {0: "LABEL_0"}),
        ("llama", {"sep_token_id": 3, "trained_by": "us"}, "trained_by", "us"),
    ],
)
def test_other_names_and_derived_fields_follow(family, fields, attribute, expected):
    config = stored_config(family, id2label={0: "a", 1: "b", 2: "c"})
    assert getattr(read(config, fields).get_text_config(), attribute) == expected


def test_either_name_of_the_dtype_replaces_the_other():
    for held, given in (("dtype", "torch_dtype"), ("torch_dtype", "dtype")):
        config = stored_config("llama") | {held: "float32"}
        assert str(read(config, {given: "float16"}).dtype) == "torch.float16"


@pytest.mark.parametrize(
    ("family", "fields", "named"),
    [
        ("llama", {"rope_thetta": 1e6}, "'rope_theta'"),
        ("llama", {"max_position_embedding": 64}, "'max_position_embeddings'"),
        ("llama", {"eos_tokne_id": 7}, "'eos_token_id'"),
        ("llama", {"RMS_norm_eps": 0.1}, "'rms_norm_eps'"),
        ("llama", {"rope_scaling": LINEAR | {"beta_fats": 2}}, "'beta_fast'"),
        ("gemma3", {"text_config": {"sliding_windows": 2}}, "'sliding_window'"),
        ("gemma3", {"vision_config": {"patch_sise": 2}}, "'patch_size'"),
        ("gpt2", {"n_layers": 2}, "'n_layer'"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "rope_type"),
        ("llama", {"rope_theta": 1.0, "rope_parameters": {"rope_theta": 2.0}}, "two values"),
        ("qwen3", {"sliding_window": 4}, "use_sliding_window"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused(family, fields, named):
    with pytest.raises(dcp_hf.Error, match=named):
        read(stored_config(family), fields)


@pytest.mark.parametrize("family", ["resnet", "gemma3n", "idefics3", "altclip", "blip"])
def test_a_whole_config_as_a_dict_is_taken_as_it_is(family):
    config = transformers.AutoConfig.for_model(family)
    whole = json.loads(config.to_json_string())
    for source in ({}, whole):
        written = Overrides.of(whole).apply(source)
        assert type(config).from_dict(written).to_json_string() == config.to_json_string()
    own = {"model_type": "not_installed", "hidden_sizes": [4, 8]}
    assert Overrides.of(own).apply({}) == own


def test_a_base_that_a_whole_config_would_hide_is_refused(saved, tmp_path):
    checkpoint = saved("llama")
    config = transformers.AutoConfig.from_pretrained(checkpoint.path)
    config.rope_theta = 1e6
    for given in (config, json.loads(config.to_json_string())):
        assert "two values for rope_theta" in refused(checkpoint.state, tmp_path, config=given)


def test_a_stated_dtype_is_written_and_the_tensors_keep_theirs(saved, tmp_path):
    checkpoint = saved("llama")
    options = {"source": checkpoint.path, "config": {"torch_dtype": "bfloat16"}}
    assert "dtype=" in refused(checkpoint.state, tmp_path, dtype="float16", **options)
    save(checkpoint.state, tmp_path, **options)
    assert str(transformers.AutoModel.from_pretrained(tmp_path).dtype) == "torch.bfloat16"
    assert_same(stored(tmp_path), stored(checkpoint.path))


def test_token_ids_and_sampling_reach_generation_config(saved, tmp_path):
    checkpoint, out = saved("llama"), tmp_path / "out"
    source = rewrite(checkpoint.path, tmp_path / "in", eos_token_id=2, bos_token_id=1)
    own = {"eos_token_id": [2, 3], "bos_token_id": 1, "do_sample": True, "top_k": 5}
    (source / "generation_config.json").write_text(json.dumps(own))

    def generation(**options):
        save(checkpoint.state, out, overwrite=True, **{"source": source} | options)
        return read_json(out / "generation_config.json")

    whole = transformers.AutoConfig.from_pretrained(source)
    assert generation() == generation(config=whole) == own
    assert generation(config={"eos_token_id": 2}) == own
    changes = {"eos_token_id": 7, "pad_token_id": 0, "temperature": 0.5}
    assert generation(config=changes) == own | changes
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert model.generation_config.eos_token_id == 7
    out = tmp_path / "reader"
    assert generation(source=dcp_hf.HFReader(source, config=changes)) == own | changes
    out, whole.bos_token_id = tmp_path / "whole", 9
    assert generation(config=whole) == own | {"bos_token_id": 9}

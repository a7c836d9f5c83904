"""`dcp_hf.megatron.config`. Every other test of Megatron's logits builds its model with it too."""

import copy
import json
import re
from importlib.util import find_spec

import pytest
import torch
import transformers

import dcp_hf
from dcp_hf import model_config
from dcp_hf.catalog import Listed
from dcp_hf.families import Architecture, registry
from harness import worlds
from tests.support import models, zoo
from tests.support.loading import load, rewrite
from tests.support.saving import read_json

TOKENS = torch.randint(models.VOCAB, (1, 48), generator=torch.Generator().manual_seed(0))
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
SCALINGS = {
    "linear": ("llama", {"rope_type": "linear", "factor": 3.0}),
    "llama3": ("llama", {"rope_type": "llama3", "factor": 32.0, **LLAMA3}),
    "yarn": ("qwen3", YARN),
    "yarn with every field": (
        "qwen2",
        YARN | {"attention_factor": 1.4, "beta_fast": 2, "beta_slow": 0.1, "truncate": False},
    ),
    "latent yarn": ("deepseek_v3", YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}),
    "latent yarn without mscale": ("deepseek_v3", YARN | {"mscale_all_dim": 0.7}),
}


def logits_from(paths):
    from harness import cpu_megatron

    found = []
    for path in paths:
        chunks = cpu_megatron.build(path, cpu_megatron.Parallel())
        load(dcp_hf.megatron.state_dict(chunks), path)
        found.append(cpu_megatron.logits(chunks, TOKENS))
    return found


@pytest.mark.parametrize(("family", "scaling"), SCALINGS.values(), ids=SCALINGS)
def test_rope_scaling_in_the_new_and_the_old_spelling(tmp_path, family, scaling):
    theta = {"rope_theta": 3e4 if "low_freq_factor" in scaling else 300.0}
    settings = {"rope_parameters": scaling | theta, "max_position_embeddings": 64}
    settings |= {"head_dim": 32} if family == "llama" else {}
    new = models.save(tmp_path / "new", family, **settings)
    older = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    old = rewrite(new.path, tmp_path / "old", rope_parameters=None, rope_scaling=older, **theta)
    unscaled = rewrite(new.path, tmp_path / "unscaled", rope_parameters=theta)
    model = models.blank(new.config)
    model.load_state_dict(new.state)
    expected = model(TOKENS).logits

    ((*scaled, plain),) = worlds.run(1, logits_from, [new.path, old, unscaled])

    for logits in scaled:
        assert (logits - expected).abs().max() < 2e-4
    assert (plain - expected).abs().max() > 1e-2


def configure(cases):
    """For each case: the settings or the error, and the warnings."""
    import warnings

    results = []
    for config, options in cases:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                made, arguments = dcp_hf.megatron.config(config, **options)
                result = {k: v for k, v in vars(made).items() if not callable(v)} | arguments
            except dcp_hf.Error as error:
                result = str(error)
        results.append((result, "".join(str(each.message) for each in caught)))
    return results


def configured(*cases):
    return worlds.run(1, configure, cases)[0]


GAPS = {family: each.gap for family, each in zoo.ZOO.items() if each.gap}
if find_spec("megatron.core.transformer.mla_qk_norm_config"):
    GAPS |= dict.fromkeys(("kimi_vl", "sarvam_mla"), "no norm before its query")
LIMITS = {family: each.limit for family, each in zoo.ZOO.items() if each.limit}
# The families for which the installed megatron-core has the config's fields.
BUILT = [f for f, each in zoo.ZOO.items() if not (each.newer and models.pinned_megatron())]


def test_it_says_just_which_families_stock_megatron_cannot_express(specimen):
    cases = [(specimen(f).path, {"strict": strict}) for f in BUILT for strict in (True, False)]
    results = iter(configured(*cases))
    for family in BUILT:
        (strictly, _), (leniently, warned) = next(results), next(results)
        assert leniently["num_layers"] == 4 * (1 + (zoo.ZOO[family].builder == "stock_hybrid"))
        if family in GAPS:
            assert GAPS[family] in strictly
            assert "strict=False" in strictly
            assert GAPS[family] in warned
        else:
            assert strictly == leniently
            assert LIMITS[family] in warned if family in LIMITS else "Stock" not in warned


def test_settings_that_megatron_has_no_field_for_or_that_are_damaged_are_named(saved):
    llama, latent = (read_json(saved(f).path / "config.json") for f in ("llama", "deepseek_v3"))
    cases = {
        "biases on these layers alone": llama | {"attention_bias": True},
        "longrope": llama | {"rope_scaling": {"type": "yarn", "long_factor": [1.0]}},
        "another low_freq_factor": llama
        | {"rope_scaling": SCALINGS["llama3"][1] | {"low_freq_factor": 2}},
        "lacks factor": llama | {"rope_scaling": {"type": "linear"}},
        "rms_norm_eps to '1e-6'": llama | {"rms_norm_eps": "1e-6"},
        "RoPE settings are 'yarn'": llama | {"rope_scaling": "yarn"},
        "'mish'": llama | {"hidden_act": "mish"},
        "limit of 2,000": llama | {"num_hidden_layers": 10**12},
        "docs/families.md": llama | {"model_type": "novel"},
        "has a model_type": {},
        "more heads": llama | {"hidden_size": 4, "head_dim": None},
        "partial_rotary_factor": llama | {"partial_rotary_factor": 10**400},
        "norm_topk_prob=False": latent | {"norm_topk_prob": False},
        "would by its best 3": latent | {"num_experts_per_tok": 3},
    }
    misuse = {"tensor_parallel": (llama, {"tensor_parallel": 2}), "refuses": (llama, {"tp": 3})}
    misuse["tp must be"] = (llama, {"tp": 0})
    cases = {named: (config, {}) for named, config in cases.items()} | misuse
    for named, (message, _) in zip(cases, configured(*cases.values()), strict=True):
        assert named in message


@pytest.mark.representative
def test_sizes_precision_and_overrides(saved, tmp_path):
    checkpoint = saved("qwen3_moe")
    path = rewrite(checkpoint.path, tmp_path, dtype=None, torch_dtype="bfloat16")
    sizes = {"tp": 2, "pp": 2, "vpp": 2, "ep": 4, "etp": 1, "context_parallel_size": 2}
    (sharded, _), (full, _), (half, _), (own, _) = configured(
        (str(path), sizes),
        (dcp_hf.HFReader(path), {"bf16": False, "hidden_dropout": 0.25}),
        (path, {"params_dtype": torch.float16}),
        (checkpoint.config, {}),
    )
    expected = {
        "tensor_model_parallel_size": 2,
        "pipeline_model_parallel_size": 2,
        "virtual_pipeline_model_parallel_size": 2,
        "expert_model_parallel_size": 4,
        "expert_tensor_parallel_size": 1,
        "context_parallel_size": 2,
        "vocab_size": 102,
        "bf16": True,
        "pipeline_dtype": torch.bfloat16,
    }
    assert {key: sharded[key] for key in expected} == expected
    assert (full["params_dtype"], full["hidden_dropout"]) == (torch.float32, 0.25)
    assert (half["fp16"], half["bf16"]) == (True, False)
    assert (own["num_moe_experts"], own["vocab_size"]) == (4, 101)


def test_windows_follow_layer_types_and_none_replaces_them(saved):
    kinds = ["full_attention", *["sliding_attention"] * 3]
    config = read_json(saved("mistral").path / "config.json") | {"layer_types": kinds}
    (mixed, _), (without, _) = configured((config, {}), (config, {"window_size": None}))
    assert (mixed["window_size"], mixed["window_attn_skip_freq"]) == ((4095, 0), [0, 1, 1, 1])
    assert without["window_size"] is None


def test_mistral_has_8_kv_heads_if_the_file_omits_them(saved):
    config = read_json(saved("mistral").path / "config.json") | {"num_attention_heads": 16}
    del config["num_key_value_heads"]
    (omitted, _), (null, _) = configured((config, {}), (config | {"num_key_value_heads": None}, {}))
    assert omitted["num_query_groups"] == 8
    assert "sets num_key_value_heads to None" in null


# The settings of a tiny model of each family that transformers has a config class for.
TINY = models.SETTINGS | {f: each.settings for f, each in zoo.ZOO.items() if not each.like}
TINY["qwen3_5_moe_text"] = TINY["qwen3_5_moe"]["text_config"]
# These sizes have a meaning when they are null. Where a config class keeps any other as null,
# transformers cannot build the model.
NULLABLE = {"head_dim", "q_lora_rank", "n_shared_experts", *model_config.MTP_COUNT_KEYS}
NULLABLE |= {"moe_latent_size"}


def decoded(config):
    """Returns a copy as transformers reads a file, which has an object in place of infinity."""
    return json.loads(
        json.dumps(config), object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o
    )


def filled_in(family, config):
    """Returns the config with every setting that transformers' class gives it."""
    made = transformers.CONFIG_MAPPING[family].from_dict(decoded(config))
    return json.loads(made.to_json_string(use_diff=False))


def sizes_of(family, config):
    """Returns each of the family's sizes, or the message of the error that reading it raises."""
    sizes = Architecture(registry.family(family), config, Listed({}, config)).sizes
    found = {}
    for name in registry.family(family).sizes:
        try:
            found[name] = getattr(sizes, name)
        except dcp_hf.Error as error:
            found[name] = str(error)
    return found


def changed(config, level, key, *value):
    """Returns a copy with `key` set to `value` at the level that `level` selects, or removed."""
    config = copy.deepcopy(config)
    del level(config)[key]
    level(config).update((key, each) for each in value)
    return config


def size_keys(family, config):
    """Yields each key whose value affects a size, with a function that selects its level."""
    sizes = sizes_of(family, config)
    for level in (model_config.text_of, lambda whole: whole.get("vision_config", {})):
        for key, value in level(config).items():
            if type(value) is int and sizes_of(family, changed(config, level, key, "?")) != sizes:
                yield level, key


def tiny_config(family):
    """Returns a config whose head counts are no default, so that no wrong default can match."""
    config = filled_in(family, TINY[family])
    text = model_config.text_of(config)
    text |= {"hidden_size": 336, "num_attention_heads": 42, "num_key_value_heads": 7}
    # This class refuses fewer KV heads than heads.
    text |= {"num_key_value_heads": 42} if family == "glm5_next" else {}
    for key in config.get("vision_config", {}).keys() & {"out_hidden_size", "text_hidden_size"}:
        config["vision_config"][key] = text["hidden_size"]
    if "out_hidden_size" in (audio := config.get("audio_config") or {}):
        audio["out_hidden_size"] = text["hidden_size"]
    return filled_in(family, config)


@pytest.mark.parametrize("value", [(), (None,)], ids=["omitted", "null"])
@pytest.mark.parametrize("family", TINY)
def test_a_size_that_is_not_set_is_transformers_default_or_an_error_that_names_it(family, value):
    whole = tiny_config(family)
    keys, wrong = list(size_keys(family, whole)), {}
    for level, key in keys:
        config = changed(whole, level, key, *value)
        ours = sizes_of(family, config)
        if any(re.search(rf"\b{key}\b", str(size)) for size in ours.values()):
            continue
        if key in model_config.MTP_COUNT_KEYS:
            assert ours["mtp_layers"] == 0
            continue
        try:
            filled = filled_in(family, config)
        except Exception as error:
            # An omitted size may get a default that does not suit the rest of the tiny model.
            if value:
                wrong[key] = f"transformers refuses it: {error}"
                continue
            default = level(filled_in(family, {}))[key]
            filled = changed(whole, level, key, default)
        if value and level(filled).get(key) is None and key not in NULLABLE:
            wrong[key] = "transformers has no default for a null"
        elif (theirs := sizes_of(family, filled)) != ours:
            wrong[key] = {n: (ours[n], theirs[n]) for n in ours if ours[n] != theirs[n]}
    assert {"num_attention_heads", "num_key_value_heads"} <= {key for _, key in keys}
    assert wrong == {}


@pytest.mark.parametrize("long", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_file_that_leaves_settings_out_gets_transformers_defaults(long, saved, specimen):
    """Each setting, left out one at a time, against what transformers fills in."""
    pairs = []
    for family in sorted(TINY.keys() - {"qwen3_5_moe_text"}):
        if long != (family in zoo.ZOO and (zoo.ZOO[family].long or not zoo.ZOO[family].builder)):
            continue
        checkpoint = (saved if family in models.SETTINGS else specimen)(family)
        whole = read_json(checkpoint.path / "config.json")
        for key in model_config.text_of(whole).keys() - {"model_type"}:
            pairs.append((family, key, changed(whole, model_config.text_of, key)))
    (differences,) = worlds.run(1, compare_defaults, pairs)
    assert len(pairs) > 900
    assert differences == []


def compare_defaults(pairs):
    transformers.logging.set_verbosity_error()
    differences = []
    for family, key, config in pairs:
        try:
            filled = transformers.CONFIG_MAPPING[family].from_dict(decoded(config))
        except Exception:
            continue
        (ours, _), (theirs, _) = configure([(each, {"strict": False}) for each in (config, filled)])
        if ours != theirs and not (isinstance(ours, str) and re.search(f"not set .*{key}", ours)):
            same = isinstance(ours, dict) and isinstance(theirs, dict)
            differences.append(
                (
                    family,
                    key,
                    [k for k in ours if ours[k] != theirs.get(k)]
                    if same
                    else (str(ours)[:90], str(theirs)[:90]),
                )
            )
    return [d for d in differences if d[2] != ["max_sequence_length"]]

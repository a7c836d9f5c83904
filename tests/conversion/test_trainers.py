"""What Megatron-LM, Megatron-Bridge and ms-swift need of a checkpoint, and what they record in one.

`scripts/conformance megatron_trainers ms_swift` runs the trainers themselves.
"""

import argparse
import itertools
import json
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
import yaml

import dcp_hf
from dcp_hf.conversion.megatron import recorded_settings, run_config
from dcp_hf.storage.stores.posix import PosixStore
from harness import worlds
from tests.support.loading import rewrite, stored
from tests.support.saving import assert_stores, files_of, read_json

TRACKER = "latest_checkpointed_iteration.txt"
SWIFT = "ms-swift/iter_0000000"
HEAD, DOWN = "output_layer.weight", "decoder.layers.mlp.linear_fc2.weight"


def common_state(place):
    """Reads it as megatron-core does, with torch's restricted unpickler."""
    with torch.serialization.safe_globals([argparse.Namespace]):
        return torch.load(place / "common.pt", weights_only=True)


def holds(place, source):
    """Whether DCP reads the source's first and last tensors from an iteration's folder."""
    state, weights = {HEAD: torch.empty(101, 32), DOWN: torch.empty(4, 32, 48)}, stored(source)
    dcp.load(state, checkpoint_id=place, no_dist=True)
    return torch.equal(state[HEAD], weights["lm_head.weight"]) and torch.equal(
        state[DOWN][0], weights["model.layers.0.mlp.down_proj.weight"]
    )


def test_each_trainer_finds_its_files_in_a_moved_folder_with_one_copy_of_the_weights(
    saved, tmp_path
):
    source = saved("llama").path
    dcp_hf.convert(source, tmp_path / "written", to="megatron")
    start = (tmp_path / "written").rename(tmp_path / "moved")
    assert {file.parent.name for file in start.rglob("*.distcp")} == {"release"}
    assert not any(path.is_symlink() for path in start.rglob("*"))

    # Megatron-LM loads no optimizer for a release, and compares its flags with any `args`.
    assert (start / TRACKER).read_text() == "release"
    assert "args" not in common_state(start / "release")
    assert holds(start / "release", source)

    for_bridge = yaml.safe_load((start / "release" / "run_config.yaml").read_text())
    sizes = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
    assert for_bridge["model"] == sizes
    assert for_bridge["checkpoint"]["save_optim"] is for_bridge["checkpoint"]["save_rng"] is False

    iteration = int((start / "ms-swift" / TRACKER).read_text())
    place = start / "ms-swift" / f"iter_{iteration:07}"
    assert iteration == common_state(place)["iteration"] == 0
    assert vars(common_state(place)["args"]) == sizes | {"no_save_optim": True, "no_save_rng": True}
    assert read_json(place / "metadata.json")["sharded_backend"] == "torch_dist"
    assert holds(place, source)


def test_the_files_for_trainers_stay_with_their_layout(saved, tmp_path):
    source, start = saved("llama").path, tmp_path / "start"
    dcp_hf.convert(source, start, to="megatron")
    dcp_hf.convert(start, tmp_path / "back")
    with pytest.raises(dcp_hf.Error, match="give the folder that contains it"):
        dcp_hf.convert(start / "ms-swift", tmp_path / "back", layout="megatron", source=source)
    dcp_hf.convert(source, start, to="mindspeed", overwrite=True)
    for folder in (start, tmp_path / "back"):
        assert not [name for name in files_of(folder) if "swift" in name or "yaml" in name]


def test_a_folder_without_the_files_for_trainers_converts_back_and_is_replaced(saved, tmp_path):
    source, start = saved("llama").path, tmp_path / "start"
    dcp_hf.convert(source, start, to="megatron")
    shutil.rmtree(start / "ms-swift")
    (start / "release" / "run_config.yaml").unlink()
    record = read_json(start / "dcp_hf_layout.json")
    record["files"] = [name for name in record["files"] if (start / name).exists()]
    (start / "dcp_hf_layout.json").write_bytes(dcp_hf.layouts.framework.json_document(record))
    dcp_hf.convert(start, tmp_path / "back")
    assert_stores(tmp_path / "back", stored(source))

    (start / "ms-swift").mkdir()
    (start / "ms-swift" / TRACKER).write_text("500")
    with pytest.raises(dcp_hf.Error, match=r"no conversion wrote(.|\n)*ms-swift"):
        dcp_hf.convert(source, start, to="megatron", overwrite=True)
    (start / "ms-swift").rename(tmp_path / "theirs")
    dcp_hf.convert(source, start, to="megatron", overwrite=True)
    assert holds(start / SWIFT, source)


def replace_and_keep_each_state(new, folder, layout, states):
    """Copies the folder before each rename and removal, which is how a kill there leaves it."""
    numbers = itertools.count()
    for name in ("rename", "move_into"):

        def copying(*arguments, real=getattr(PosixStore, name)):  # noqa: B008
            shutil.copytree(folder, states / str(next(numbers)), copy_function=os.link)
            return real(*arguments)

        setattr(PosixStore, name, copying)
    size = {"max_shard_size": "100KB"} if layout == "megatron" else {}
    dcp_hf.convert(new, folder, to=layout, overwrite=True, **size)


@pytest.mark.parametrize("layout", ["megatron", "mindspeed"])
def test_a_killed_overwrite_gives_no_trainer_a_mix_of_two_models(layout, saved, tmp_path):
    def negate(tensors):
        tensors.update({name: -tensor for name, tensor in tensors.items()})

    old, start = saved("llama").path, tmp_path / "start"
    new = rewrite(old, tmp_path / "new", negate)
    dcp_hf.convert(old, start, to="megatron", max_shard_size="100KB")
    worlds.run(1, replace_and_keep_each_state, new, start, layout, tmp_path / "states")
    seen = set()
    for folder in (tmp_path / "states").iterdir():
        for place in (folder / "release", folder / SWIFT):
            whole = (place / "metadata.json").exists()
            models = [each for each in (old, new) if whole and holds(place, each)]
            assert len(models) == whole, place
            seen.add((place.name, whole and models[0]))
        with pytest.raises(dcp_hf.Error, match="holds a checkpoint"):
            dcp_hf.convert(new, folder, to="megatron")
        # That conversion first finished the killed one, unless its files were not yet whole.
        if holds_megatron := (folder / "release" / "metadata.json").exists():
            assert (folder / SWIFT / "metadata.json").exists()
            assert holds(folder / SWIFT, new) == holds(folder / "release", new)
        assert holds_megatron == (folder / "ms-swift").exists()
    assert {("iter_0000000", old), ("iter_0000000", False), ("release", False)} <= seen


def named(target):
    return {"_call_": False, "_target_": target}


# The fields that Megatron-Bridge 0.8 records for the tiny Qwen3-MoE, of those that are read.
PROVIDER = {
    "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
    "transformer_layer_spec": named("megatron.bridge.models.gpt_provider.default_layer_spec"),
    "position_embedding_type": "rope",
    "rotary_base": 10000.0,
    "rotary_percent": 1.0,
    "rope_scaling": False,
    "rope_scaling_factor": 1.0,
    "seq_len_interpolation_factor": None,
    "seq_length": 32,
}
TRANSFORMER = {
    "activation_func": named("torch.nn.functional.silu"),
    "num_layers": 4,
    "num_attention_heads": 8,
    "num_query_groups": 2,
    "kv_channels": 8,
    "num_moe_experts": 4,
    "multi_latent_attention": False,
    "rotary_interleaved": False,
    "layernorm_epsilon": 1e-6,
    "layernorm_zero_centered_gamma": False,
    "window_size": None,
    "moe_router_topk": 2,
    "moe_router_pre_softmax": False,
    "moe_router_score_function": "softmax",
    "yarn_rotary_scaling_factor": None,
    "dsa_indexer_rope_interleaved": False,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


class Run:
    """A trainer's checkpoint, whose records a test rewrites."""

    def __init__(self, source, root):
        self.source, self.place, self.out = source, root / "start" / "release", root / "out"
        dcp_hf.convert(source, root / "start", to="megatron")
        self.file = self.place / "run_config.yaml"
        torch.save({}, self.place / "common.pt")

    def record(self, **fields):
        self.file.write_text(yaml.safe_dump({"model": PROVIDER | TRANSFORMER | fields}))
        return self

    def convert(self, **options):
        dcp_hf.convert(self.place, self.out, layout="megatron", source=self.source, **options)
        return transformers.AutoConfig.from_pretrained(self.out)

    def refusal(self, **options):
        with pytest.raises(dcp_hf.Error) as caught:
            self.convert(**options)
        assert not self.out.exists()
        return str(caught.value)


@pytest.fixture
def run(saved, tmp_path):
    return Run(saved("qwen3_moe").path, tmp_path)


def test_a_run_with_the_sources_settings_gives_the_source_with_no_arguments(run):
    text = run.record(moe_mlp_glu_interleave_size=32).file.read_text()
    text += "optimizer: !!python/name:os.mkdir ''\n"
    run.file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    run.convert()
    assert_stores(run.out, stored(run.source))
    assert read_json(run.out / "config.json") == read_json(run.source / "config.json")


def test_norms_come_from_the_run_config(run):
    assert "records 'plain'" in run.record().refusal(norms="zero-centred")
    run.record(layernorm_zero_centered_gamma=True).convert()
    expected = {k: v + 1 if "norm" in k else v for k, v in stored(run.source).items()}
    assert_stores(run.out, expected)


@pytest.mark.representative("fields0-rms_norm_eps-1e-05")
@pytest.mark.parametrize(
    ("fields", "name", "expected"),
    [
        ({"layernorm_epsilon": 1e-5}, "rms_norm_eps", 1e-5),
        ({"moe_router_topk": 3}, "num_experts_per_tok", 3),
        ({"moe_router_pre_softmax": True}, "norm_topk_prob", False),
        ({"window_size": [3, 0]}, "sliding_window", 4),
        ({"activation_func": named("torch._C._nn.gelu")}, "hidden_act", "gelu"),
        ({"rotary_base": 500}, "rope_parameters", {"rope_type": "default", "rope_theta": 500}),
        (
            {"seq_len_interpolation_factor": 2},
            "rope_parameters",
            {"rope_type": "linear", "factor": 2, "rope_theta": 1e4},
        ),
        (
            {"rope_scaling": True, "rope_scaling_factor": 32.0},
            "rope_parameters",
            {"rope_type": "llama3", "factor": 32, "rope_theta": 1e4, **LLAMA3},
        ),
        (
            {
                "position_embedding_type": "yarn",
                "rotary_scaling_factor": None,
                "yarn_rotary_scaling_factor": 4.0,
                "yarn_original_max_position_embeddings": 8,
            },
            "rope_parameters",
            YARN | {"rope_theta": 1e4},
        ),
    ],
)
def test_a_recorded_setting_is_written_into_the_config(fields, name, expected, run):
    assert getattr(run.record(**fields).convert(), name) == expected


def test_a_number_may_be_written_as_in_json(run):
    run.file.write_text(json.dumps({"model": PROVIDER | TRANSFORMER | {"layernorm_epsilon": 1e-5}}))
    assert run.convert().rms_norm_eps == 1e-5


def test_a_run_that_the_source_cannot_describe_is_refused(run):
    for fields, cause in [
        ({"num_attention_heads": 4}, "num_attention_heads is 4, but config.json gives 8"),
        ({"moe_router_score_function": "sigmoid"}, "moe_router_score_function is sigmoid"),
        ({"yarn_rotary_scaling_factor": 4.0}, "mscale comes to 1.13863"),
        ({"position_embedding_type": "none"}, "gives no RoPE"),
        ({"dense_grouped_gemm": True}, "use_grouped_gemm_for_dense_mlp"),
        ({"tensor_model_parallel_size": 2, "gtp_weight_remat_size": 2}, "may pad each slice"),
        ({"rotary_base": "large"}, "The arguments in"),
        ({"layernorm_zero_centered_gamma": "false"}, "the text 'false' for layernorm_zero"),
        ({"mtp_num_layers": "${mtp}"}, "for mtp_num_layers"),
    ]:
        assert cause in run.record(**fields).refusal()


def test_a_nested_config_is_preferred_to_the_arguments_except_for_yarn(run):
    model = PROVIDER | {"_target_": "megatron.training.models.gpt.GPTModelConfig"}
    inner = {name: value for name, value in TRANSFORMER.items() if "yarn" not in name}
    model |= {"transformer": inner | {"layernorm_epsilon": 0.01}, "position_embedding_type": "yarn"}
    run.file.write_text(yaml.safe_dump({"model": model}))
    arguments = argparse.Namespace(
        norm_epsilon=0.5, rotary_scaling_factor=4.0, yarn_original_max_position_embeddings=8
    )
    torch.save({"args": arguments}, run.place / "common.pt")
    config = run.convert()
    assert (config.rms_norm_eps, config.rope_parameters) == (0.01, YARN | {"rope_theta": 1e4})


def test_latent_attention_keeps_the_original_length_of_its_yarn(saved, tmp_path):
    run = Run(saved("deepseek_v3").path, tmp_path)
    latent = {"multi_latent_attention": True, "rope_type": "yarn", "rotary_scaling_factor": 4.0}
    latent |= {"original_max_position_embeddings": 8, "num_layers": 4}
    run.file.unlink()
    arguments = argparse.Namespace(**latent, use_rope_scaling=False, apply_layernorm_1p=False)
    torch.save({"args": arguments}, run.place / "common.pt")
    assert run.convert().rope_parameters == YARN | {"rope_theta": 1e4}

    model = PROVIDER | latent | {"layernorm_zero_centered_gamma": False}
    run.file.write_text(yaml.safe_dump({"model": model}))
    assert run.convert(overwrite=True).rope_parameters == YARN | {"rope_theta": 1e4}


def config_after(model, source):
    """Returns the config for a family that `--to megatron` does not write, and so has no `Run`."""
    settings = recorded_settings.megatron_settings(
        recorded_settings.as_arguments(model), hybrid=False
    )
    return recorded_settings.recorded_config(read_json(source / "config.json"), settings, "run")


def test_bridges_own_modules_are_read_as_they_compute(specimen):
    gemma, ernie = specimen("gemma3_text").path, specimen("ernie4_5_moe").path
    model = PROVIDER | {
        "_target_": "megatron.bridge.models.gemma.gemma3_provider.Gemma3ModelProvider",
        "num_layers": 4,
        "rotary_base": [1e4, 1e6],
        "window_size": 3,
        "interleaved_attn_pattern": [2, 1],
    }
    assert config_after(model, gemma) == read_json(gemma / "config.json")
    model |= {"rotary_base": [500, 2e6], "rope_scaling_factor": 8.0, "window_size": 5}
    config = config_after(model | {"interleaved_attn_pattern": [1, 1]}, gemma)
    config = transformers.AutoConfig.for_model(**config)
    assert config.sliding_window == 5
    assert config.layer_types == ["sliding_attention", "full_attention"] * 2
    assert config.rope_parameters == {
        "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 2e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500},
    }

    spec = named("megatron.bridge.models.ernie.ernie_router.ernie45_decoder_block_spec")
    model = {"_target_": PROVIDER["_target_"], "transformer_layer_spec": spec}
    model |= {"moe_router_score_function": "sigmoid"}
    assert config_after(model, ernie) == read_json(ernie / "config.json")


def test_ms_swift_needs_no_norms_and_its_overrides_are_followed(run):
    run.file.unlink()
    arguments = argparse.Namespace(mcore_model=None, megatron_extra_kwargs={"rotary_base": 500})
    torch.save({"args": arguments}, run.place / "common.pt")
    assert run.convert().rope_parameters["rope_theta"] == 500
    assert_stores(run.out, stored(run.source))


def test_a_base_that_ms_swift_may_have_ignored_is_not_guessed(run):
    run.file.unlink()
    arguments = argparse.Namespace(
        mcore_model=None, rope_scaling=YARN, megatron_extra_kwargs={"rotary_base": 500}
    )
    torch.save({"args": arguments}, run.place / "common.pt")
    assert "HFReader(path, config={'rope_theta': 500})" in run.refusal()
    run.source = dcp_hf.HFReader(run.source, config={"rope_theta": 500})
    assert run.convert().rope_parameters == YARN | {"rope_theta": 500}


def test_a_bad_run_config_is_refused_by_name_and_runs_nothing(run, tmp_path, monkeypatch):
    trap = tmp_path / "ran"
    doubling = "".join(f"  a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
    monkeypatch.setattr(run_config, "MAX_BYTES", 10_000)
    for content, cause in [
        (f"model: {{a: !!python/object/apply:os.mkdir [{trap}]}}", "constructor for the tag"),
        ("model:\n  a0: &a0 {b: 1}\n" + doubling, "more than 100,000 values"),
        ("model: &m {a: *m}", "more than 100,000 values"),
        ("model: " + "[" * 600, "nested too deeply"),
        ("model: {a: " + "1:" * 200 + "1}", "more than 100 digits"),
        ("model: {a: !!bool maybe}", "maybe"),
        ("model:\n  a: [1", "in line 2"),
        ("", "no model section"),
        ("model: \0", "unacceptable character"),
        ("#" * 10_001, "limit"),
    ]:
        run.file.write_text(content)
        message = run.refusal(norms="plain")
        assert "run_config.yaml" in message
        assert cause in message
    run.file.unlink()
    run.convert(norms="plain")
    call = {"_target_": "os.mkdir", "_call_": True, "_args_": [str(trap)]}
    run.record(activation_func=call).convert(overwrite=True)
    assert not trap.exists()

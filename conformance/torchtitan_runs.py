"""`HFCheckpointManager` in torchtitan's own `Trainer`, on CPU ranks. Arguments go to pytest.

transformers gives the expected logits and first losses, and an unbroken run the later losses.
`harness/cpu_torchtitan.py` says what stands in for CUDA.
"""

import json
import os
import pickle
import shutil
import sys
from dataclasses import replace

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

import huggingface_hub.constants
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import dcp_hf
from harness import torchtitan_jobs as jobs
from harness import torchtitan_models as models
from harness import worlds
from harness.torchtitan_jobs import TOKENS, Job
from tests.support.models import randomize

worlds.preload(["harness.torchtitan_jobs"])

# Each is a number of ranks, and the sizes of TP and EP. FSDP takes the rest.
WHOLE, FSDP = (1, 1, 1), (2, 1, 1)
LAYOUTS = [
    *((name, layout) for name in models.SETTINGS for layout in (WHOLE, FSDP)),
    *(("llama", (4, 2, 1)), ("qwen3", (2, 2, 1)), ("qwen3_5", (2, 2, 1))),
    *(("qwen3_moe", (4, 1, 2)), ("deepseek", (4, 2, 2)), ("gpt_oss", (2, 2, 2))),
]


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """A folder with a tokenizer of numbers, and texts of those."""
    folder, generator = tmp_path_factory.mktemp("assets"), torch.Generator().manual_seed(2)
    words = {str(number): number for number in range(models.VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="1", eos_token="2"
    )
    fast.save_pretrained(folder)
    rows = torch.randint(3, models.VOCAB, (200, 9), generator=generator).tolist()
    lines = (json.dumps({"text": " ".join(map(str, row))}) + "\n" for row in rows)
    (folder / "data.jsonl").write_text("".join(lines))
    return folder


def auto_class(config):
    has_tower = hasattr(config, "vision_config")
    return (
        transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    )


def source(folder, name, *, stacked=False, **changes):
    """Has transformers save a model with random weights, and returns the folder's path."""
    model_type, settings = models.SETTINGS[name]
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(settings | changes))
    )
    model = randomize(auto_class(config).from_config(config))
    model.save_pretrained(folder / "source", save_original_format=not stacked)
    return str(folder / "source")


def pretrained(path, **options):
    """Returns transformers' model of a folder, which must have exactly that model's tensors."""
    model, found = auto_class(transformers.AutoConfig.from_pretrained(path)).from_pretrained(
        path, attn_implementation="eager", output_loading_info=True, **options
    )
    # transformers has no MTP layer.
    unread = [name for name in found["unexpected_keys"] if not name.startswith("model.layers.2.")]
    assert not (found["missing_keys"] or unread)
    return model


def logits_of(model):
    return model(input_ids=TOKENS[None], use_cache=False).logits[0]


def loss_of(model):
    return torch.nn.functional.cross_entropy(logits_of(model), TOKENS.roll(-1))


def assert_same_logits(results, path):
    expected = logits_of(pretrained(path))
    for logits in results:
        torch.testing.assert_close(logits, expected, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(("name", "layout"), LAYOUTS, ids=str)
def test_a_loaded_model_gives_transformers_logits(assets, tmp_path, name, layout):
    (ranks, tp, ep), path = layout, source(tmp_path, name, stacked=layout == FSDP)
    job = Job(name, assets, tmp_path, {"initial_load_path": path}, tp=tp, ep=ep)

    assert_same_logits(worlds.run(ranks, jobs.logits_after_load, job), path)


@pytest.mark.parametrize(("name", "layout"), LAYOUTS, ids=str)
def test_transformers_gives_the_logits_of_a_model_made_from_scratch(assets, tmp_path, name, layout):
    ranks, tp, ep = layout

    results = worlds.run(ranks, jobs.logits_before_save, Job(name, assets, tmp_path, tp=tp, ep=ep))

    assert_same_logits(results, tmp_path / "checkpoint/step-0")


def test_the_vision_tower_sees_what_transformers_does(assets, tmp_path):
    path = source(tmp_path, "qwen3_5")
    pixels = torch.randn(16, 24, generator=torch.Generator().manual_seed(3))
    grid, job = (
        torch.tensor([[1, 4, 4]]),
        Job("qwen3_5", assets, tmp_path, {"initial_load_path": path}),
    )

    seen, _ = worlds.run(2, jobs.picture_after_load, job, pixels, grid)

    # torchtitan's merger approximates the GELU that transformers computes exactly.
    expected = pretrained(path).model.visual(pixels, grid).pooler_output
    torch.testing.assert_close(seen, expected, rtol=0, atol=3e-3)


def test_mtp_layers_are_stored_as_torchtitans_own_adapter_has_them(assets, tmp_path):
    job = Job("deepseek", assets, tmp_path, changes={"mtp_layers": 1})
    results = worlds.run(2, jobs.logits_before_save, job)

    (adapted,) = worlds.run(1, jobs.adapted_after_load, job)

    step = tmp_path / "checkpoint/step-0"
    stored = {k: v for file in step.glob("*.safetensors") for k, v in load_file(file).items()}
    assert "model.layers.2.shared_head.head.weight" in stored
    torch.testing.assert_close(stored, adapted, rtol=0, atol=0)
    assert_same_logits(results, step)


def test_pipeline_stages_load_and_save(assets, tmp_path):
    path = source(tmp_path, "llama")

    worlds.run(
        2, jobs.load_and_save, Job("llama", assets, tmp_path, {"initial_load_path": path}, pp=2)
    )

    assert_same_logits([logits_of(pretrained(path))], tmp_path / "checkpoint/step-0")


def test_the_example_is_a_recipe_that_torchtitan_accepts():
    from torchtitan.config.loader import ConfigLoader

    config = ConfigLoader().load(["--module", "examples.train_torchtitan", "--config", "qwen3"])

    assert config.checkpointer._owner is jobs.HFCheckpointManager
    assert config.to_dict()["checkpointer"]["initial_load_path"] == "Qwen/Qwen3-14B"


def killed(ranks, job, step):
    with pytest.raises(RuntimeError, match=r"exit codes \[.*-9"):
        worlds.run(ranks, jobs.train, replace(job, kill_after=step))


@pytest.mark.parametrize(
    ("name", "layout", "settings"),
    [
        ("llama", FSDP, {"ema": True}),
        ("qwen3", WHOLE, {}),
        ("qwen3_moe", (2, 1, 2), {}),
        ("deepseek", (2, 2, 2), {"changes": {"mtp_layers": 1}}),
        ("gpt_oss", FSDP, {}),
    ],
    ids=str,
)
def test_a_killed_run_resumes_with_the_same_losses(assets, tmp_path, name, layout, settings):
    ranks, tp, ep = layout
    unbroken = Job(
        name, assets, tmp_path / "unbroken", {"load_only": True}, tp=tp, ep=ep, **settings
    )
    job = replace(unbroken, output=tmp_path / "run", checkpointer={"async_mode": "async"})
    expected = worlds.run(ranks, jobs.train, unbroken)

    # The save of step 4 is under way at the kill.
    killed(ranks, job, 4)
    (job.output / "losses.jsonl").unlink()
    average = worlds.run(ranks, jobs.train, job)

    resumed = jobs.losses(job)
    assert min(resumed) in (3, 5)
    assert resumed == {n: loss for n, loss in jobs.losses(unbroken).items() if n >= min(resumed)}
    torch.testing.assert_close(average, expected, rtol=0, atol=0)
    assert bool(average[0]) == job.ema
    assert not (unbroken.output / "checkpoint").exists()


def approximately(losses, first):
    return pytest.approx({step: loss for step, loss in losses.items() if step >= first}, abs=2e-5)


def resumed(ranks, job):
    """Launches the job again, and returns the losses of that launch."""
    (job.output / "losses.jsonl").unlink(missing_ok=True)
    worlds.run(ranks, jobs.train, job)
    return jobs.losses(job)


def test_at_another_tp_size_the_data_goes_on_where_it_was(assets, tmp_path):
    job = Job("llama", assets, tmp_path, {"initial_load_path": source(tmp_path, "llama")})
    expected = resumed(2, job)

    again = replace(job, tp=2, checkpointer={"load_step": 2})

    assert resumed(4, again) == approximately(expected, 3)


def test_at_another_dp_size_the_loader_must_be_excluded(assets, tmp_path):
    path = source(tmp_path, "qwen3_moe")
    job = Job("qwen3_moe", assets, tmp_path, {"initial_load_path": path}, ep=2, same_batch=True)
    expected = resumed(2, job)
    shutil.rmtree(tmp_path / "checkpoint/step-6")

    with pytest.raises(RuntimeError, match=r'data-parallel.*exclude_from_loading=\["dataloader"\]'):
        resumed(1, replace(job, ep=1))
    again = replace(job, ep=1, checkpointer={"exclude_from_loading": ["dataloader"]})

    assert expected[1] == pytest.approx(loss_of(pretrained(path)).item(), abs=2e-5)
    assert resumed(1, again) == approximately(expected, 5)


def in_transformers(path, run, stop):
    """Trains as a job does, from the run's latest step. Saves step 2, and returns the losses."""
    model, losses = pretrained(path), {}
    optimizer = torch.optim.AdamW(model.parameters(), **jobs.ADAM)
    state = {"model": model, "optimizer": optimizer}
    with dcp_hf.Checkpointer(run, source=path) as checkpoints:
        for step in range(checkpoints.load(state) + 1, stop + 1):
            optimizer.param_groups[0]["lr"] = jobs.ADAM["lr"] * step / jobs.WARMUP
            (loss := loss_of(model)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[step] = loss.item()
            if step == 2:
                checkpoints.save(step, state)
    return losses


@pytest.mark.parametrize("name", ["llama", "deepseek_lite"])
def test_a_run_goes_from_transformers_to_torchtitan_and_back(assets, tmp_path, name):
    path, run = source(tmp_path, name), tmp_path / "checkpoint"
    expected = in_transformers(path, run, 6)
    fields = {"exclude_from_loading": ["dataloader"]}
    # transformers does not move the routers' biases.
    job = Job(name, assets, tmp_path, fields, steps=4, same_batch=True, freeze_bias=True)

    losses = resumed(2, job) | in_transformers(path, run, 6)

    assert losses == approximately(expected, 3)


def test_moments_in_bfloat16_stay_so(assets, tmp_path):
    job = Job("llama", assets, tmp_path, steps=2)
    worlds.run(1, jobs.train, job)

    narrow = replace(job, adam={"moment_dtype": "bfloat16"})

    assert worlds.run(1, jobs.moment_dtypes_after_load, narrow) == [{torch.bfloat16}]


@pytest.mark.parametrize(
    ("name", "changes", "stated", "message"),
    [
        # Every shape is the same with twice as many heads of half the size.
        ("llama", {"n_heads": 8, "n_kv_heads": 4}, {}, "num_attention_heads is 8, but .* gives 4"),
        ("llama", {}, {"rope_parameters": {"rope_theta": 50.0}}, "RoPE is .*llama3"),
        ("qwen3", {}, {"tie_word_embeddings": False}, "tie_word_embeddings is True"),
        ("qwen3_moe", {}, {"norm_topk_prob": False}, "norm_topk_prob is True"),
        ("deepseek", {"mscale": 1.0}, {}, "RoPE is .*'mscale': 1.0"),
        ("deepseek", {"router_num_limited_groups": 2}, {}, "n_group is 1, but .* gives 2"),
        ("gpt_oss", {}, {"sliding_window": 4}, r"sliding_window is \(3, None\)"),
        ("gpt_oss", {"load_balance_coeff": 1e-3}, {}, "Set load_balance_coeff to None"),
    ],
    ids=str,
)
def test_a_model_that_computes_something_else_is_refused(
    assets, tmp_path, name, changes, stated, message
):
    fields = {"initial_load_path": source(tmp_path, name, **stated)}

    with pytest.raises(RuntimeError, match=message):
        worlds.run(1, jobs.train, Job(name, assets, tmp_path, fields, changes=changes))


def test_a_deliberate_change_is_stated_and_saved(assets, tmp_path):
    path = source(tmp_path, "qwen3", rope_parameters={"rope_theta": 9.0})
    fields = {"initial_load_path": path, "options": {"config": {"rope_theta": 50.0}}}
    job = Job("qwen3", assets, tmp_path, fields, steps=1)

    worlds.run(1, jobs.train, job)

    results = worlds.run(1, jobs.logits_after_load, replace(job, checkpointer={}))
    assert_same_logits(results, tmp_path / "checkpoint/step-1")


def test_the_fields_of_the_config_are_honored(assets, tmp_path):
    fields = {"keep_latest_k": 2, "interval": 3, "export_dtype": "bfloat16", "folder": "steps"}
    job = Job("llama", assets, tmp_path, fields | {"enable_first_step_checkpoint": True}, steps=7)
    killed(1, job, 4)
    assert sorted(each.name for each in (tmp_path / "steps").iterdir()) == ["step-1", "step-3"]
    first = jobs.losses(job)

    second = resumed(1, replace(job, checkpointer=fields | {"last_save_model_only": True}))

    assert second[4] == first[4]
    assert sorted(each.name for each in (tmp_path / "steps").iterdir()) == ["step-6", "step-7"]
    assert pretrained(tmp_path / "steps/step-7").dtype == torch.bfloat16
    assert (tmp_path / "steps/step-6/training_state/exp_avg").exists()
    assert not (tmp_path / "steps/step-7/training_state/exp_avg").exists()
    fields = {"initial_load_path": str(tmp_path / "steps/step-6"), "initial_load_model_only": False}
    assert resumed(1, replace(job, checkpointer=fields)) == {7: second[7]}


def test_assets_give_a_new_model_only_its_tokenizer(assets, tmp_path):
    other = tmp_path / "source"
    source(tmp_path, "qwen3_moe", eos_token_id=5)
    shutil.copytree(assets, other, dirs_exist_ok=True)
    (other / "model.safetensors").unlink()
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00001.safetensors"}}
    (other / "model.safetensors.index.json").write_text(json.dumps(index))

    results = worlds.run(2, jobs.logits_before_save, Job("llama", other, tmp_path))

    step = tmp_path / "checkpoint/step-0"
    assert_same_logits(results, step)
    assert pretrained(step).config.eos_token_id == 5
    assert transformers.AutoTokenizer.from_pretrained(step).encode("7 8") == [7, 8]
    assert not (step / "data.jsonl").exists()
    # Step 0 is a seed, which any layout starts from.
    assert_same_logits(worlds.run(1, jobs.logits_after_load, Job("llama", other, tmp_path)), step)


def _load_in(folder, job):
    os.chdir(folder)
    os.environ["HF_HUB_CACHE"] = huggingface_hub.constants.HF_HUB_CACHE = str(folder)
    return jobs.logits_after_load(job)


@pytest.mark.parametrize("kind", ["relative", "hub", "url", "assets"])
def test_the_initial_weights_may_be_anywhere(assets, tmp_path, kind):
    path, repo = source(tmp_path, "qwen3"), tmp_path / "models--tiny--model"
    shutil.copytree(path, repo / "snapshots" / ("a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    shutil.copytree(assets, path, dirs_exist_ok=True)
    given = {"relative": "source", "hub": "tiny/model", "url": f"file://{path}", "assets": None}
    fields = {"initial_load_path": given[kind], "initial_load_in_hf": True}

    results = worlds.run(1, _load_in, tmp_path, Job("qwen3", tmp_path / "source", tmp_path, fields))

    assert_same_logits(results, path)


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_in_a_step_is_never_loaded(assets, tmp_path):
    path, run = source(tmp_path, "llama"), tmp_path / "checkpoint"
    job = Job("llama", assets, tmp_path, {"initial_load_path": path}, steps=2)
    worlds.run(1, jobs.train, job)
    model = pretrained(path)
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "dataloader": None}
    replaced = []

    def with_pickle(value):
        if not isinstance(value, dict):
            return value
        if "hf" in value:
            replaced.append(value["hf"])
            return value | {"hf": pickle.dumps(_Touches(tmp_path / "ran"))}
        return {key: with_pickle(each) for key, each in value.items()}

    with dcp_hf.Checkpointer(run) as checkpoints:
        checkpoints.load(state)
        checkpoints.save(3, state | {"dataloader": with_pickle(state["dataloader"])})

    with pytest.raises(RuntimeError, match="could hide a pickle"):
        worlds.run(1, jobs.train, job)
    assert replaced
    assert not any(isinstance(each, bytes) for each in replaced)
    assert not (tmp_path / "ran").exists()


def test_the_config_refuses_what_is_not_honored_and_logs_no_credentials():
    config = jobs.HFCheckpointManager.Config(options={"storage_options": {"secret": "hunter2"}})

    assert "hunter2" not in f"{config!r} {config.to_dict()}"
    with pytest.raises(dcp_hf.Error, match="purge_exempt"):
        replace(config, purge_exempt=object())
    with pytest.raises(ValueError, match="interval"):
        replace(config, interval=0)


if __name__ == "__main__":
    sys.exit(
        pytest.main(
            [
                __file__,
                __file__.replace("_runs.py", "_dcp.py"),
                "-q",
                "-p",
                "no:cacheprovider",
                *sys.argv[1:],
            ]
        )
    )

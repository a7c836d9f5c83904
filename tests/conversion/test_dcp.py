"""Ordinary DCP checkpoints, against transformers' logits. `conformance/` has the trainers' own."""

import copy
import os
import pickle
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import dcp_hf
from harness import worlds
from tests.support import fp8, loading, torchtitan, transformers_models, zoo
from tests.support.commands import printed
from tests.support.loading import rewrite, stored
from tests.support.models import TOKENS, VOCAB, randomize
from tests.support.mtp import with_mtp
from tests.support.saving import pretrained, read_json

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def tuned(source, cls=transformers.AutoModelForCausalLM, seed=5, **options):
    """Returns the source's model with other weights, so that none can come from the source."""
    return randomize(cls.from_pretrained(source, **options), seed)


def written(state, folder):
    dcp.save(state, checkpoint_id=folder / "step", no_dist=True)
    return folder / "step"


def assert_converts(step, source, model, **options):
    out = step.parent / "out"
    report = dcp_hf.convert(step, out, source=source, overwrite=True, **options)
    assert torch.equal(zoo.logits_of(pretrained(out, type(model))), zoo.logits_of(model))
    return report


def refusal(step, source, **options):
    with pytest.raises(dcp_hf.Error) as caught:
        dcp_hf.convert(step, step.parent / "refused", source=source, **options)
    assert not (step.parent / "refused").exists()
    return str(caught.value)


def train_and_save(source, folder):
    """Saves one step of FSDP2 as a plain loop does and as accelerate does, and returns logits."""
    from accelerate import Accelerator, FullyShardedDataParallelPlugin
    from accelerate.utils import save_fsdp_model, save_fsdp_optimizer

    model = tuned(source)
    for layer in model.model.layers:
        fully_shard(layer)
    optimizer = torch.optim.AdamW(fully_shard(model).parameters(), lr=0.01)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    rng = {str(dist.get_rank()): torch.get_rng_state()}
    state = {"model": weights, "optim": moments, "step": torch.tensor(1), "rng": rng, "epoch": 0}
    dcp.save({"app": state}, checkpoint_id=folder / "loop")

    accelerator = Accelerator(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    save_fsdp_model(plugin, accelerator, model, folder / "checkpoint-1")
    save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder / "checkpoint-1")
    return zoo.logits_of(model)


@pytest.fixture(scope="module")
def run(saved, tmp_path_factory):
    # Three ranks divide the rows unevenly, and leave one of them no expert.
    source, folder = saved("qwen3_moe").path, tmp_path_factory.mktemp("run")
    return source, folder, worlds.run(3, train_and_save, source, folder)[0]


@pytest.mark.parametrize("name", ["loop", "checkpoint-1", "checkpoint-1/pytorch_model_fsdp_0"])
def test_a_sharded_run_converts_without_naming_its_layout(run, name, tmp_path):
    source, folder, logits = run
    status, _ = printed("convert", folder / name, tmp_path / "out", "--source", source)
    assert status == 0
    torch.testing.assert_close(zoo.logits_of(pretrained(tmp_path / "out")), logits)
    assert stored(tmp_path / "out").keys() == stored(source).keys()
    assert (tmp_path / "out" / "generation_config.json").exists()


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_a_checkpoint_in_a_bucket_converts_to_another_framework(run, place, tmp_path):
    source, folder, logits = run
    for file in (folder / "checkpoint-1").rglob("*"):
        if file.is_file():
            place.put(str(file.relative_to(folder / "checkpoint-1")), file.read_bytes())
    reader = dcp_hf.HFReader(place.url, storage_options=place.options)
    dcp_hf.convert(reader, tmp_path / "vllm", source=source, to="vllm", tp=2, key_prefix="model")
    dcp_hf.convert(tmp_path / "vllm", tmp_path / "out")
    torch.testing.assert_close(zoo.logits_of(pretrained(tmp_path / "out")), logits)


def test_a_run_folder_and_an_unfinished_step_say_what_to_give(run, tmp_path):
    source, folder, _ = run
    assert "Give one of them:\n  checkpoint-1\n  loop" in refusal(folder, source)
    assert "is a DCP checkpoint, which does not say" in refusal(folder / "loop", None)
    assert "dcp-hf convert" in loading.refusal({"w": torch.empty(1)}, folder / "loop")
    copied = shutil.copytree(folder / "checkpoint-1", tmp_path / "copied")
    (copied / "pytorch_model_fsdp_0" / ".metadata").unlink()
    assert "did not finish" in refusal(copied, source)
    (copied / "pytorch_model_fsdp_1").mkdir()
    assert "more than one model" in refusal(copied, source)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen2_5_vl", "qwen3_vl_moe"])
def test_names_and_stacks_in_memory_become_the_stored_ones(specimen, family, tmp_path):
    source = specimen(family).path
    model = tuned(source, zoo.model_class(family))
    step = written({"state_dict": {f"net.{k}": v for k, v in model.state_dict().items()}}, tmp_path)
    assert_converts(step, source, model)
    assert stored(tmp_path / "out").keys() == stored(source).keys()


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForMaskedLM"])
def test_a_model_without_a_family_converts(name, tmp_path):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4} if "GPT2" in name else {}
    cls = type(transformers_models.save(tmp_path / "base", name, **sizes))
    model = tuned(tmp_path / "base", cls)
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    assert_converts(written(randomize(model, 6).state_dict(), tmp_path), tmp_path / "base", model)


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_torchtitans_names_convert_with_its_assets_folder(saved, family, tmp_path):
    model = tuned(saved(family).path)
    weights = torchtitan.state_of(replace(saved(family), state=model.state_dict()))
    moments = {f"state.{name}.exp_avg": torch.ones_like(each) for name, each in weights.items()}
    rest = {"optimizer": moments, "train_state": {"step": 3, "ntokens_seen": torch.tensor(9)}}
    assets = shutil.copytree(
        saved(family).path, tmp_path / "assets", ignore=shutil.ignore_patterns("*.safetensors")
    )
    report = assert_converts(written(weights | rest, tmp_path), assets, model)
    assert report.unused == ["train_state.ntokens_seen"]
    assert_converts(written({"model": weights}, tmp_path / "nested"), saved(family).path, model)


def test_a_config_alone_serves_as_the_source_also_in_the_same_folder(saved, tmp_path):
    model = tuned(saved("qwen3_moe").path)
    step = written({"model": model.state_dict()}, tmp_path)
    # A config that was made for a run from scratch names no class.
    model.config.architectures = None
    model.config.save_pretrained(step)
    (step / "tokenizer.json").write_text("{}")
    assert_converts(step, None, model, layout="dcp")
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_added_tokens_and_the_runs_dtype_reach_the_config(saved, tmp_path):
    model = tuned(saved("llama").path, dtype=torch.bfloat16)
    model.resize_token_embeddings(VOCAB + 3, mean_resizing=False)
    step = written({"model": randomize(model, 6).state_dict()}, tmp_path)
    assert_converts(step, saved("llama").path, model)
    assert read_json(tmp_path / "out" / "config.json")["dtype"] == "bfloat16"


def test_a_classifier_needs_its_own_config(saved, tmp_path):
    source = saved("llama").path
    cls = transformers.LlamaForSequenceClassification
    model = tuned(source, cls, num_labels=3, pad_token_id=0)
    step = written({"model": model.state_dict()}, tmp_path)
    assert "a folder with its own config.json" in refusal(step, source)
    model.config.save_pretrained(tmp_path / "config")
    assert_converts(step, tmp_path / "config", model)
    assert read_json(tmp_path / "out" / "config.json")["architectures"] == [cls.__name__]


def test_a_quantized_source_supplies_its_mtp_layer_dequantized(specimen, tmp_path):
    plain = specimen("glm4_moe")
    (tmp_path / "mtp").mkdir()
    with_layer, _ = with_mtp("glm4_moe", plain, tmp_path / "mtp")
    source, decoded = fp8.quantized_and_plain(with_layer, tmp_path / "sources")
    model = tuned(plain.path)
    dcp_hf.convert(
        written({"model": model.state_dict()}, tmp_path), tmp_path / "out", source=source
    )
    result, name = stored(tmp_path / "out"), "model.layers.4.self_attn.o_proj.weight"
    assert result.keys() == stored(decoded).keys()
    assert torch.equal(result[name], stored(decoded)[name])
    assert torch.equal(
        result["model.layers.4.embed_tokens.weight"], model.model.embed_tokens.weight
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(zoo.logits_of(loaded), zoo.logits_of(model))


@pytest.mark.parametrize("stores_head", [False, True])
def test_a_tied_head_must_equal_the_embedding(saved, stores_head, tmp_path):
    source = saved("llama", tie_word_embeddings=True).path
    if stores_head:
        head = {"lm_head.weight": stored(source)["model.embed_tokens.weight"].clone()}
        source = rewrite(source, tmp_path / "both", lambda tensors: tensors.update(head))
    model = tuned(source)
    assert_converts(written({"model": model.state_dict()}, tmp_path), source, model)
    assert stored(tmp_path / "out").keys() == stored(source).keys()

    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[-1, -1] += 1
    step = written({"model": model.state_dict()}, tmp_path / "untied")
    assert "Set tie_word_embeddings to false" in refusal(step, source)
    assert_converts(step, dcp_hf.HFReader(source, config={"tie_word_embeddings": False}), model)


def test_two_models_are_refused_until_one_is_named(saved, tmp_path, capsys):
    source = saved("llama").path
    student, teacher = tuned(source), tuned(source, seed=6)
    both = torch.nn.ModuleDict({"student": torch.compile(student), "teacher": teacher})
    step = written({"state_dict": both.state_dict()}, tmp_path)
    assert printed("convert", step, tmp_path / "out", "--source", source)[0] == 2
    listed = "--key-prefix:\n  'state_dict.student.'\n  'state_dict.teacher.'"
    assert listed in capsys.readouterr().err
    assert_converts(step, source, student, key_prefix="state_dict.student.")
    report = assert_converts(step, source, teacher, key_prefix="state_dict.teacher")
    assert len(report.unused) == len(student.state_dict())

    step = written({**student.state_dict(), "ema": teacher.state_dict()}, tmp_path / "flat")
    assert "''\n  'ema.'" in refusal(step, source)
    assert_converts(step, source, student, key_prefix="")


@pytest.mark.parametrize(
    "key",
    [
        "value_head.weight",
        "projection",
        "model.temperature",
        "model.v_head.norm.weight",
        "model.model.layers.0.mlp.up_proj.step",
        "model.model.layers.0.mlp.state.scale",
        "model.model.layers.4.mlp.up_proj.weight",
    ],
)
def test_what_may_be_a_weight_is_left_out_only_on_request(saved, key, tmp_path):
    source = saved("llama").path
    model = tuned(source)
    extra = torch.ones(() if key.endswith(("temperature", "step")) else 32)
    step = written({"model": model.state_dict(), key: extra}, tmp_path)
    assert key in refusal(step, source)
    assert assert_converts(step, source, model, skip_keys=[key]).unused == [key]


def test_lora_factors_are_refused(saved, tmp_path):
    source = saved("llama").path
    model = tuned(source)
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(init_lora_weights=False))
    step = written({"model": wrapped.state_dict()}, tmp_path)
    assert "merge_adapter=True" in refusal(step, source)
    assert_converts(step, source, model, skip_keys=["*.lora_*"])
    step = written({"model": peft.get_peft_model_state_dict(wrapped)}, tmp_path / "alone")
    assert "merge_adapter=True" in refusal(step, source)


def test_a_missing_or_quantized_weight_and_another_source_are_refused(saved, tmp_path):
    source, name = saved("llama").path, "model.layers.1.mlp.up_proj.weight"
    state = tuned(source).state_dict()
    step = written(state, tmp_path / "whole")
    assert "do not have the shapes" in refusal(step, saved("mistral").path)
    step = written(state | {name: state[name].to(torch.float8_e4m3fn)}, tmp_path / "fp8")
    assert f"HFWriter:\n  {name} is float8_e4m3fn" in refusal(step, source)
    del state[name]
    assert f"config.json:\n  {name}" in refusal(written(state, tmp_path / "part"), source)
    assert "names a weight" in refusal(written({"a": torch.ones(2)}, tmp_path / "none"), source)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_is_run(saved, tmp_path):
    source, trap = saved("llama").path, Trap(tmp_path / "sprung")
    model = tuned(source)
    step = written({"model": model.state_dict(), "loader": trap}, tmp_path)
    assert_converts(step, source, model)
    (step / ".metadata").write_bytes(pickle.dumps(trap))
    assert "Nothing was run" in refusal(step, source)
    assert not trap.path.exists()

"""Adapters on real megatron-core models in real gloo worlds must give PEFT's logits."""

from dataclasses import dataclass, field

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests import adapters
from tests.adapters import ATTENTION, CONFIG, MLP, STACKS, WEIGHTS, assert_close, assert_far
from tests.loading import load, refusal
from tests.models import TOKENS, VOCAB
from tests.saving import pretrained, read_json, refused, save

LINEAR = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
LATENT = ["linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj"]
PLAIN = {"target_modules": LINEAR, "r": 4, "lora_alpha": 6}
TWO = {"num_hidden_layers": 2}
EP = {"tp": 2, "ep": 2, "etp": 1}


@dataclass
class Case:
    family: str
    library: str
    parallel: dict = field(default_factory=dict)
    lora: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    grouped: bool = False

    @property
    def world(self):
        return torch.Size(self.parallel.get(kind, 1) for kind in ("tp", "pp", "dp")).numel()

    def checkpoint(self, saved):
        return saved(self.family, **TWO | self.settings)


def wrapped(case, checkpoint, **others):
    """Wrapped first, and then given its base weights. Its factors are NaN."""
    from harness import cpu_engine, cpu_lora, cpu_megatron

    chunks = cpu_megatron.build(
        checkpoint.config, cpu_megatron.Parallel(**case.parallel), vocab=128
    )
    if case.grouped:
        cpu_engine.grouped_experts(chunks)
    if case.library == "bridge":
        chunks = cpu_lora.wrap_with_bridge(chunks, **PLAIN | case.lora)
    else:
        chunks = cpu_lora.wrap_with_peft(chunks, tuned=PLAIN | case.lora, **others)
    for weight in cpu_lora.adapter_weights(chunks).values():
        weight.detach().fill_(torch.nan)
    report = load(dcp_hf.megatron.state_dict(chunks), checkpoint.path)
    assert report.missing == []
    for (_, name), weight in cpu_lora.adapter_weights(chunks).items():
        assert weight.isnan().all() != (".modules_to_save." in name), name
    return chunks


def tuned(case, checkpoint, **others):
    from harness import cpu_lora

    cpu_lora.randomize(chunks := wrapped(case, checkpoint, **others))
    return chunks


def logits_of(chunks):
    from harness import cpu_megatron

    logits = cpu_megatron.logits(chunks, TOKENS)
    return None if logits is None else logits[..., :VOCAB]


def raw(chunks):
    return {f"model{index}": chunk.sharded_state_dict() for index, chunk in enumerate(chunks)}


def planner(**options):
    return HFSavePlanner(adapter="tuned", **options)


def export_and_import(case, checkpoint, folder):
    from harness import cpu_lora

    chunks = tuned(case, checkpoint, other=PLAIN | {"r": 2})
    state, logits = dcp_hf.megatron.state_dict(chunks), logits_of(chunks)
    save(state, folder / "adapter", planner(), source=checkpoint.path)
    merging = planner(model=chunks, merge_adapter=True)
    report = save(raw(chunks), folder / "merged", merging, source=checkpoint.path)
    for (_, name), weight in cpu_lora.adapter_weights(chunks).items():
        weight.detach().mul_(1 if ".other." in name else torch.nan)
    load(raw(chunks), folder / "adapter", HFLoadPlanner(model=chunks, adapter="tuned"))
    return logits, logits_of(chunks), report


SAVED = {"modules_to_save": ["output_layer", "word_embeddings", "input_layernorm"]}
PATTERNS = {"rank_pattern": {"linear_fc1": 2}, "alpha_pattern": {r"1\.self_attention\..*": 9}}
ROUTED = {"target_modules": [*LINEAR, "router"]}
EXPORTS = {
    "TP above the KV heads, with copies": Case("qwen2", "peft", {"tp": 4}, SAVED),
    "patterns": Case("llama", "peft", {"tp": 2}, PATTERNS),
    "Megatron-Bridge, TP, PP and the head": Case(
        "qwen3", "bridge", {"tp": 2, "pp": 2}, {"target_modules": [*LINEAR, "output_layer"]}
    ),
    "grouped experts, rsLoRA": Case(
        "qwen3_moe", "peft", EP, ROUTED | {"use_rslora": True}, grouped=True
    ),
    "stacked experts": Case("qwen3_moe", "peft", EP, settings={"stacked": True}),
    "Megatron-Bridge, a shared adapter": Case("qwen3_moe", "bridge", EP, ROUTED, grouped=True),
    "latent attention, shared experts": Case(
        "deepseek_v3", "bridge", EP, {"target_modules": LINEAR + LATENT}, {"rope_interleave": False}
    ),
    "shared experts alone": Case(
        "deepseek_v3", "peft", {}, {"target_modules": ["shared_experts.linear_fc1", "linear_proj"]}
    ),
}


@pytest.mark.parametrize("case", EXPORTS.values(), ids=EXPORTS)
def test_an_exported_or_merged_adapter_gives_megatrons_logits(case, saved, tmp_path):
    checkpoint = case.checkpoint(saved)
    results = worlds.run(case.world, export_and_import, case, checkpoint, tmp_path)

    logits, reloaded, _ = results[-1]
    assert_far(logits, checkpoint.logits)
    assert_close(adapters.peft_logits(checkpoint, tmp_path / "adapter"), logits)
    assert_close(adapters.logits_of(pretrained(tmp_path / "merged")), logits)
    assert torch.equal(reloaded, logits)
    assert {file.name for file in (tmp_path / "adapter").iterdir()} == {WEIGHTS, CONFIG}
    inexact = {name for *_, report in results for name in report.inexact}
    assert "model.layers.1.self_attn.o_proj.weight" in inexact
    assert not [name for name in inexact if "norm" in name or "embed" in name]
    # mcore-bridge's ranks have all of the factors that their own shards need.
    assert any(report.bytes_staged for *_, report in results) == (case.library == "bridge")


def import_adapter(case, checkpoint, folder):
    chunks = wrapped(case, checkpoint)
    report = load(dcp_hf.megatron.state_dict(chunks), folder, HFLoadPlanner(adapter="tuned"))
    assert (report.missing, report.unused) == ([], [])
    return logits_of(chunks)


HEAD = {"modules_to_save": ["lm_head"]}
IMPORTS = {
    "virtual stages and a copy": (
        Case(
            "llama",
            "peft",
            {"tp": 2, "pp": 2, "vpp": 2},
            {"modules_to_save": ["output_layer"]},
            {"num_hidden_layers": 4},
        ),
        {"target_modules": ATTENTION + MLP} | HEAD,
    ),
    "Megatron-Bridge, q and v without k": (
        Case("qwen2", "bridge", {"tp": 2}, {"target_modules": ["linear_qkv"]}),
        {"target_modules": ["q_proj", "v_proj"]} | HEAD,
    ),
    "PEFT's stacks into separate experts": (
        Case("qwen3_moe", "peft", EP, grouped=True),
        {"target_modules": ATTENTION, "target_parameters": STACKS},
    ),
}


@pytest.mark.parametrize(("case", "settings"), IMPORTS.values(), ids=IMPORTS)
def test_pefts_own_adapter_gives_its_logits_in_megatron(case, settings, saved, tmp_path):
    checkpoint = case.checkpoint(saved)
    expected = adapters.trained(checkpoint, tmp_path, fusable=True, r=4, lora_alpha=6, **settings)
    assert_close(worlds.run(case.world, import_adapter, case, checkpoint, tmp_path)[-1], expected)

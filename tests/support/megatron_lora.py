"""Builds megatron-core models with LoRA adapters, as each library that has them wraps a model."""

from dataclasses import dataclass, field

import torch

import dcp_hf
from tests.support.loading import load
from tests.support.models import TOKENS, VOCAB

LINEAR = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
LATENT = ["linear_q_down_proj", "linear_q_up_proj", "linear_kv_down_proj", "linear_kv_up_proj"]
PLAIN = {"target_modules": LINEAR, "r": 4, "lora_alpha": 6}
TWO = {"num_hidden_layers": 2}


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
    """Returns a model that was wrapped first and then given its base weights, with NaN factors."""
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
        assert weight.isnan().all() != (".modules_to_save." in name and ".lora_" not in name), name
    return chunks


def tuned(case, checkpoint, **others):
    from harness import cpu_lora

    cpu_lora.randomize(chunks := wrapped(case, checkpoint, **others))
    return chunks


def logits_of(chunks):
    from harness import cpu_megatron

    logits = cpu_megatron.logits(chunks, TOKENS)
    return None if logits is None else logits[..., :VOCAB]

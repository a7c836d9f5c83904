"""A load with `share=` gives real models the bits that a load without it gives, and reads once."""

import pytest
import torch

import dcp_hf
from dcp_hf import HFLoadPlanner
from harness import worlds
from tests.support import adapters, fp8, megatron_lora, models
from tests.support.dtensors import shard_model
from tests.support.loading import load, refusal, rewrite
from tests.support.megatron_cases import CASES, TIED
from tests.support.megatron_models import build, error_from_logits, weights
from tests.support.sharing import assert_shares, stored_bytes, total


def load_megatron(checkpoint, folder, parallel):
    chunks = build(checkpoint, parallel)
    memory = weights(chunks).values()
    assert_shares(folder, lambda: dcp_hf.megatron.state_dict(chunks), memory)
    report = assert_shares(
        folder,
        lambda: {str(index): chunk.sharded_state_dict() for index, chunk in enumerate(chunks)},
        memory,
        lambda: HFLoadPlanner(model=chunks),
        budgets=["64KiB"],
    )
    assert total(report.bytes_received) > 0
    return error_from_logits(chunks, checkpoint)


@pytest.mark.representative("llama, tied across stages")
@pytest.mark.parametrize(
    "case",
    [
        "llama, tied across stages",
        "qwen3_moe, a factory that copies",
        "deepseek_v3, virtual stages and EP",
    ],
)
def test_megatron_models_get_the_same_bits(saved, case):
    case = CASES[case]
    models.skip_without_grouped(case.parallel)
    checkpoint = saved(case.family, **case.settings)
    errors = worlds.run(4, load_megatron, checkpoint, checkpoint.path, case.parallel)
    assert max(errors) < 1e-4


def load_dtensors(checkpoint, folder, sizes, dtype):
    model = shard_model(models.blank(checkpoint.config).to(dtype), sizes)
    assert_shares(folder, model.state_dict, model.parameters())
    with torch.no_grad():
        return model(models.TOKENS).logits if dtype == torch.float32 else None


def load_ties(checkpoint, equal, unequal):
    sizes = {"replicate": 3, "fsdp": 2}
    state = shard_model(models.blank(checkpoint.config), sizes).state_dict()
    assert "ties weights that differ" in refusal(state, unequal, share=True, memory_budget="16KiB")
    return load_dtensors(checkpoint, equal, sizes, torch.float32)


def test_hsdp_compares_a_stored_tie_and_reads_it_once(saved, tmp_path):
    checkpoint = saved("qwen3", num_hidden_layers=1, **TIED)
    head = checkpoint.state["model.embed_tokens.weight"].clone()
    equal = rewrite(checkpoint.path, tmp_path / "a", lambda t: t.update({"lm_head.weight": head}))
    head[77, 5] += 1
    unequal = rewrite(checkpoint.path, tmp_path / "b", lambda t: t.update({"lm_head.weight": head}))
    for logits in worlds.run(6, load_ties, checkpoint, equal, unequal):
        assert (logits - checkpoint.logits).abs().max() < 1e-4


def test_fp8_experts_are_decoded_and_cast_into_fsdp2_shards(saved, tmp_path):
    checkpoint = saved("deepseek_v3", num_hidden_layers=2)
    folder, _ = fp8.quantized_and_plain(checkpoint.path, tmp_path, (8, 8))
    worlds.run(3, load_dtensors, checkpoint, folder, {"fsdp": 3}, torch.bfloat16)


def load_adapter(case, checkpoint, folder):
    chunks = megatron_lora.wrapped(case, checkpoint)
    state, planner = dcp_hf.megatron.state_dict(chunks), HFLoadPlanner(adapter="tuned")
    report = load(state, folder, planner, share=True, memory_budget="8KiB")
    assert total(report.bytes_moved) == stored_bytes(folder)
    return megatron_lora.logits_of(chunks)


def test_an_adapter_with_factors_that_megatron_fuses_gives_pefts_logits(saved, tmp_path):
    case = megatron_lora.Case("llama", "peft", {"tp": 2})
    checkpoint, modules = case.checkpoint(saved), adapters.ATTENTION + adapters.MLP
    settings = megatron_lora.PLAIN | {"target_modules": modules}
    expected = adapters.trained(checkpoint, tmp_path, fusable=True, **settings)
    adapters.assert_close(worlds.run(2, load_adapter, case, checkpoint, tmp_path)[-1], expected)

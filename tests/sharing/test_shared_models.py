"""A load with `share=` gives real models the bits that a load without it gives, and reads once."""

import pytest
import torch

import dcp_hf
from dcp_hf import HFLoadPlanner
from harness import worlds
from tests.support import fp8, models
from tests.support.dtensors import shard_model
from tests.support.loading import rewrite
from tests.support.megatron_cases import CASES, TIED
from tests.support.megatron_models import build, error_from_logits, weights
from tests.support.sharing import assert_shares, total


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
        "qwen3_moe, stacked file into ETP",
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


def test_hsdp_over_tp_gives_transformers_logits_and_reads_a_stored_tie_once(saved, tmp_path):
    checkpoint = saved("qwen3", num_hidden_layers=1, **TIED)
    folder = rewrite(
        checkpoint.path,
        tmp_path,
        lambda stored: stored.update({"lm_head.weight": stored["model.embed_tokens.weight"] * 1}),
    )
    sizes = {"replicate": 3, "fsdp": 2}
    for logits in worlds.run(6, load_dtensors, checkpoint, folder, sizes, torch.float32):
        assert (logits - checkpoint.logits).abs().max() < 1e-4


def test_fp8_experts_are_decoded_and_cast_into_fsdp2_shards(saved, tmp_path):
    checkpoint = saved("deepseek_v3", num_hidden_layers=2)
    folder, _ = fp8.quantized_and_plain(checkpoint.path, tmp_path, (8, 8))
    worlds.run(3, load_dtensors, checkpoint, folder, {"fsdp": 3}, torch.bfloat16)

"""Real megatron-core models in real gloo worlds must give transformers' logits."""

import pytest
import torch

import dcp_hf
from harness import worlds
from tests.support.loading import load
from tests.support.megatron_cases import CASES
from tests.support.models import TOKENS, VOCAB, skip_without_grouped


def load_and_run(case, checkpoint):
    from harness import cpu_megatron

    parallel = cpu_megatron.Parallel(**case.parallel)
    chunks = cpu_megatron.build(checkpoint.config, parallel, vocab=128, key_map=case.keys)
    if case.metadata is None:
        report = load(dcp_hf.megatron.state_dict(chunks), checkpoint.path)
    else:
        state = {
            f"model{index}": chunk.sharded_state_dict(metadata=dict(case.metadata))
            for index, chunk in enumerate(chunks)
        }
        report = load(state, checkpoint.path, dcp_hf.HFLoadPlanner(model=chunks))
    weights = cpu_megatron.weights(chunks)
    assert not [name for name, tensor in weights.items() if tensor.isnan().any()]
    return report, sum(t.nbytes for t in weights.values()), cpu_megatron.logits(chunks, TOKENS)


@pytest.mark.representative("llama, every bias", "deepseek_v3, TP, EP and ETP")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_logits_equal_transformers(case, saved, record_property):
    skip_without_grouped(case.parallel)
    checkpoint = saved(case.family, **case.settings)
    sizes = {kind: case.parallel.get(kind, 1) for kind in ("tp", "pp", "cp", "dp")}
    world = sizes["tp"] * sizes["pp"] * sizes["cp"] * sizes["dp"]

    results = worlds.run(world, load_and_run, case, checkpoint)

    last_stage = [logits for _, _, logits in results if logits is not None]
    assert len(last_stage) == world // sizes["pp"]
    worst = max((logits[..., :VOCAB] - checkpoint.logits).abs().max() for logits in last_stage)
    record_property("largest_difference", float(worst))
    assert worst < 1e-4
    for logits in last_stage:
        assert torch.count_nonzero(logits[..., VOCAB:]) == 0, "padding rows must be zero"
    for report, held, _ in results:
        assert (report.missing, report.unused, report.inexact) == ([], [], [])
        assert 0 <= held - report.bytes_needed <= 2 * (128 - VOCAB) * 32 * 4, "all but padding"

"""Models that real PEFT has wrapped, whole and under FSDP2, judged by PEFT's own logits."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner
from harness import worlds
from tests import adapters, models
from tests.adapters import ATTENTION, CONFIG, MLP, STACKS, WEIGHTS, assert_close, logits_of
from tests.loading import assert_same, load, refusal
from tests.mounts import sequential_only
from tests.saving import pretrained, read_json, refused, save
from tests.test_dtensor import shard_model

TWO = {"num_hidden_layers": 2}
PLAIN = {"target_modules": ATTENTION + MLP, "r": 4, "lora_alpha": 6}
OTHER = {"target_modules": ["q_proj"], "r": 2, "modules_to_save": ["input_layernorm"]}


def tuned(checkpoint, **settings):
    model = adapters.wrap(pretrained(checkpoint.path), tuned=PLAIN | settings, other=OTHER)
    return adapters.randomize(model)


def load_and_save(checkpoint, settings, ranks, folder):
    model = adapters.wrap(models.blank(checkpoint.config), tuned=PLAIN | settings, other=OTHER)
    shard_model(model.base_model.model, {"fsdp": ranks})
    state = model.state_dict()
    load(state, folder / "peft" / "tuned", HFLoadPlanner(model=model, adapter="tuned"))
    factors = {name: t.to_local().clone() for name, t in state.items() if ".lora_" in name}
    load(state, checkpoint.path)
    assert_same({name: state[name].to_local() for name in factors}, factors)
    load(state, folder / "peft" / "tuned", HFLoadPlanner(model=model, adapter="tuned"))

    alone = HFSavePlanner(model=model, adapter="tuned")
    merging = HFSavePlanner(model=model, adapter="tuned", merge_adapter=True)
    save(state, folder / "adapter", alone)
    report = save(state, folder / "merged", merging, source=checkpoint.path)
    with sequential_only():
        save(state, folder / "staged", alone, memory_budget="8KiB")
    logits = logits_of(model)
    writer = dcp_hf.HFWriter(folder / "async", source=checkpoint.path)
    future = dcp.async_save({"model": state}, storage_writer=writer, planner=merging)
    for tensor in state.values():
        tensor.zero_()
    future.result()
    return logits, report


@pytest.mark.parametrize(
    ("family", "settings", "ranks"),
    [
        (
            "qwen2",
            {
                "target_modules": [*ATTENTION, *MLP, "embed_tokens"],
                "modules_to_save": ["lm_head"],
                "rank_pattern": {"o_proj": 2},
                "alpha_pattern": {"up_proj": 11},
                "use_rslora": True,
            },
            3,
        ),
        ("qwen3_moe", {"target_modules": [*ATTENTION, "gate"], "target_parameters": STACKS}, 3),
    ],
    ids=["dense", "stacked experts and the router"],
)
def test_fsdp2_loads_saves_and_merges_as_peft_does(saved, tmp_path, family, settings, ranks):
    checkpoint = saved(family, **TWO)
    model = tuned(checkpoint, **settings)
    model.save_pretrained(tmp_path / "peft")
    expected = logits_of(model)
    adapters.assert_far(expected, checkpoint.logits)

    results = worlds.run(ranks, load_and_save, checkpoint, settings, ranks, tmp_path)

    assert_close(results[0][0], expected)
    for way in ("adapter", "staged"):
        assert_close(adapters.peft_logits(checkpoint, tmp_path / way), expected)
        theirs = load_file(tmp_path / "peft" / "tuned" / WEIGHTS)
        assert_same(load_file(tmp_path / way / WEIGHTS), theirs)
    merged = model.merge_and_unload().state_dict()
    for way in ("merged", "async"):
        torch.testing.assert_close(pretrained(tmp_path / way).state_dict(), merged)
    assert all(report.bytes_staged for _, report in results[:2])

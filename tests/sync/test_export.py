"""`export_weights` gives the live model's tensors, whole, under their HF names."""

import weakref

import pytest
import torch
import torch.distributed as dist

import dcp_hf
from dcp_hf import HFSavePlanner, export_weights
from harness import worlds
from tests.support import adapters, fp8, models
from tests.support.dtensors import shard_model
from tests.support.loading import assert_same, load, stored
from tests.support.megatron_lora import Case, logits_of, tuned
from tests.support.saving import pretrained
from tests.support.syncing import (
    EMBEDDING,
    HEAD,
    TIED,
    TWO,
    error_of,
    gather_in_flight,
    step,
    stepped,
    trained,
)


def whole(state, **options):
    pairs = [pair for bucket in export_weights(state, **options) for pair in bucket]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def export_megatron(checkpoint, parallel):
    state = dcp_hf.megatron.state_dict(trained(checkpoint, parallel))
    options = {"source": checkpoint.path, "bucket_size": 6000}
    everywhere = list(export_weights(state, **options))
    return everywhere, list(export_weights(state, **options, rank=1, dtype="bfloat16"))


@pytest.mark.representative("TP and EP")
@pytest.mark.parametrize(
    ("family", "settings", "parallel"),
    [
        ("deepseek_v3", TWO, {"tp": 2, "ep": 2, "etp": 1}),
        ("qwen2", TIED, {"tp": 2, "pp": 2}),
    ],
    ids=["TP and EP", "TP and PP, tied"],
)
def test_megatrons_shards_come_whole_on_all_ranks_or_on_one(saved, family, settings, parallel):
    checkpoint = saved(family, **settings)
    ranks = worlds.run(2 * parallel.get("pp", 1), export_megatron, checkpoint, parallel)

    expected = stepped(stored(checkpoint.path))
    narrow = {name: t if "e_score" in name else t.bfloat16() for name, t in expected.items()}
    for rank, (everywhere, on_one) in enumerate(ranks):
        assert_same([pair for bucket in everywhere for pair in bucket], expected)
        assert_same([pair for bucket in on_one for pair in bucket], narrow if rank == 1 else {})
        assert len(on_one) == len(ranks[1][1])
        sizes = [[tensor.nbytes for _, tensor in bucket] for bucket in everywhere]
        assert all(sum(each) <= 6000 or len(each) == 1 for each in sizes)
        assert max(map(len, sizes)) > 1


def export_fsdp(checkpoint):
    model = shard_model(models.blank(checkpoint.config), {"fsdp": 3})
    load(model.state_dict(), checkpoint.path)
    step(parameter.to_local() for parameter in model.parameters())
    export = export_weights(model.state_dict(), config=checkpoint.config, quantize="fp8", rank=2)
    expected = stepped(stored(checkpoint.path))
    found = dict(pair for bucket in export for pair in bucket)
    assert_same(whole(model.state_dict(), source=checkpoint.path), expected)
    assert export.config["quantization_config"]["weight_block_size"] == [128, 128]

    for name in [name for name in expected if name.endswith(fp8.LINEAR)]:
        expected[name], expected[f"{name}_scale_inv"] = fp8.quantize(expected[name])
    assert found.keys() == (expected.keys() if dist.get_rank() == 2 else set())
    assert [name for name in found if not fp8.same_bits(found[name], expected[name])] == []


def test_blocks_that_span_fsdp_ranks_are_quantized_whole(saved):
    worlds.run(3, export_fsdp, saved("llama", **TIED, hidden_size=144, intermediate_size=200))


def test_the_sources_own_fp8_blocks_and_channels(saved, tmp_path):
    checkpoint = saved("qwen3_moe", **TWO)
    source, _ = fp8.quantized_and_plain(checkpoint.path, tmp_path, (16, 8), exponents=True)
    state, values = stepped(checkpoint.state), stepped(stored(checkpoint.path))
    name = "model.layers.1.mlp.experts.2.down_proj.weight"

    blocks = whole(state, source=source, quantize="source", bucket_size=1)
    assert blocks.keys() == stored(source).keys()
    qdata, scales = fp8.quantize(values[name], (16, 8), exponents=True)
    assert fp8.same_bits(blocks[name], qdata) and torch.equal(blocks[f"{name}_scale_inv"], scales)
    rows = whole(state, source=source, quantize="fp8-channel")
    qdata, scales = fp8.quantize(values[name], (1, 20))
    assert fp8.same_bits(rows[name], qdata) and torch.equal(rows[f"{name}_scale"], scales)
    assert_same(whole(state, source=source), values)


def test_a_model_that_holds_fp8_exports_its_values(saved, tmp_path):
    source, plain = fp8.quantized_and_plain(saved("llama", **TWO).path, tmp_path, (16, 8))
    assert_same(whole(stored(source), source=source), stored(plain))


def test_an_adapter_comes_as_peft_saves_it_or_merged(saved, tmp_path):
    checkpoint = saved("llama", **TWO)
    settings = {"target_modules": ["q_proj", "down_proj"], "r": 4, "lora_alpha": 6}
    model = adapters.randomize(adapters.wrap(pretrained(checkpoint.path), default=settings))
    model.save_pretrained(tmp_path)
    state, source = model.state_dict(), checkpoint.path

    export = export_weights(
        state, source=source, planner=HFSavePlanner(model=model, adapter="default")
    )
    assert_same([pair for bucket in export for pair in bucket], stored(tmp_path))
    assert (export.config["r"], export.config["lora_alpha"]) == (4, 6)
    assert "merge_adapter=True" in error_of(whole, state, source=source)
    merged = whole(state, source=source, planner=HFSavePlanner(model=model, merge_adapter=True))
    torch.testing.assert_close(merged, model.merge_and_unload().state_dict())


def export_merged(case, checkpoint):
    chunks = tuned(case, checkpoint)
    state, planner = dcp_hf.megatron.state_dict(chunks), HFSavePlanner(merge_adapter=True)
    return logits_of(chunks), whole(state, source=checkpoint.path, planner=planner)


@pytest.mark.representative
def test_a_merge_gets_the_factors_that_other_ranks_hold(saved):
    case = Case("qwen3", "bridge", {"tp": 2})
    checkpoint = case.checkpoint(saved)
    (logits, tensors), _ = worlds.run(2, export_merged, case, checkpoint)

    model = models.blank(checkpoint.config)
    model.load_state_dict(tensors)
    adapters.assert_far(logits, checkpoint.logits)
    adapters.assert_close(adapters.logits_of(model), logits)


def test_tensors_are_the_callers_own_and_are_not_kept(saved):
    checkpoint = saved("llama", **TWO)
    state = stepped(checkpoint.state)
    export = export_weights(state, source=checkpoint.path, bucket_size=1)
    ((_, tensor),) = next(export)
    tensor.zero_()
    reference = weakref.ref(tensor)
    del tensor
    assert reference() is None
    assert_same(state, stepped(checkpoint.state))


def test_nothing_comes_from_the_source(saved):
    checkpoint = saved("llama", **TWO)
    state, source = stepped(checkpoint.state), checkpoint.path
    frozen = {name: tensor for name, tensor in state.items() if name != EMBEDDING}

    assert EMBEDDING in error_of(whole, frozen, source=source)
    assert "drop" in error_of(whole, frozen, source=source, planner=HFSavePlanner(carry=EMBEDDING))
    for given in (state, frozen):
        assert_same(whole(given, source=source, planner=HFSavePlanner(drop=EMBEDDING)), frozen)


def test_a_head_that_is_tied_only_in_the_config_must_equal_the_embedding(saved):
    checkpoint = saved("llama", **TIED)
    state = stepped(checkpoint.state)
    assert_same(whole(state, source=checkpoint.path), stepped(stored(checkpoint.path)))
    state[HEAD] = state[HEAD].flip(0)
    assert "they differ" in error_of(whole, state, source=checkpoint.path)


def misuse(checkpoint):
    own, (model,) = dist.get_rank(), trained(checkpoint, {"tp": 2})
    state, options = dcp_hf.megatron.state_dict(model), {"source": checkpoint.path}
    errors = {}

    def take(count):
        for number, _ in enumerate(export_weights(state, **options, bucket_size=4000), 1):
            if number == count:
                break

    take(2)
    errors["stopped"] = take(2) if own else error_of(take, None)
    errors["never begun"] = (
        error_of(take, None) if own else bool(export_weights(state, **options, bucket_size=4000))
    )
    errors["half"] = error_of(whole, None if own else state, **options)
    errors["rank"] = error_of(whole, state, **options, rank=own)
    errors["size"] = error_of(whole, state, **options, bucket_size="big" if own else "1MB")
    errors["dtype"] = error_of(whole, state, **options, dtype="float16" if own else None)
    pending = HFSavePlanner(model=gather_in_flight(model) if own else model)
    errors["gather"] = error_of(whole, state, **options, planner=pending)
    intact = whole(state, **options)
    model.output_layer.weight.data[0, 0] = 1e6 if own else 0
    errors["overflow"] = error_of(whole, state, **options, dtype="float16", rank=0)
    return errors, intact


def test_a_rank_that_stops_or_fails_leaves_no_other_waiting(saved):
    checkpoint = saved("llama", **TWO)
    (first, intact), (second, _) = worlds.run(2, misuse, checkpoint, seconds=60)

    assert first["stopped"].startswith("On rank 1: The loop over export_weights ended")
    assert second["never begun"].startswith("On rank 0: The loop over export_weights ended")
    for errors in (first, second):
        assert "do not make up these tensors" in errors["half"]
        assert "differ in rank=" in errors["rank"]
        assert "bucket_size must be" in errors["size"]
        assert "another source, config, dtype" in errors["dtype"]
        assert "overlap_param_gather" in errors["gather"]
        assert "float16 cannot represent" in errors["overflow"]
    assert_same(intact, stepped(stored(checkpoint.path)))

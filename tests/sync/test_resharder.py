"""`Resharder` fills each receiving rank with the live model's values, and sends nothing else."""

import gc
import random
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.multiprocessing.reductions import StorageWeakRef

import dcp_hf
from dcp_hf import HFLoadPlanner, HFSavePlanner, Resharder, extend
from harness import worlds
from tests.support import adapters, fp8, models
from tests.support.loading import assert_same, stored
from tests.support.megatron_lora import Case, logits_of, tuned, wrapped
from tests.support.megatron_models import build, weights
from tests.support.saving import pretrained
from tests.support.syncing import (
    EMBEDDING,
    HEAD,
    TIED,
    TWO,
    error_of,
    gather_in_flight,
    nans,
    step,
    stepped,
    trained,
    vllm_tensors,
)


def synced(send, receive, **options):
    return Resharder(send=send, receive=receive, **options).sync(send=send, receive=receive)


def vllm(tp, rank):
    return HFLoadPlanner(layout=dcp_hf.rank_layout("vllm", tp=tp, tp_rank=rank))


@contextmanager
def traffic():
    """Counts the bytes that this rank sends and receives, and the most in one batch."""
    seen, real = Counter(), dist.batch_isend_irecv

    def batch(operations):
        for each in operations:
            seen["sent" if each.op is dist.isend else "received"] += each.tensor.nbytes
        seen["most"] = max(seen["most"], sum(each.tensor.nbytes for each in operations))
        return real(operations)

    with mock.patch.object(dist, "batch_isend_irecv", batch):
        yield seen


def megatron_to_vllm(checkpoint):
    own, (model,) = dist.get_rank(), trained(checkpoint, {"tp": 2, "ep": 2, "dp": 2})
    state, values, engines = dcp_hf.megatron.state_dict(model), stored(checkpoint.path), {}
    for tp in (4, 1):
        engine = nans(vllm_tensors(values, checkpoint.config, tp, own % tp))
        options = {"source": checkpoint.path, "load_planner": vllm(tp, own % tp)}
        engines[tp] = engine, Resharder(send=state, receive=engine, **options, memory_budget=8192)
    for steps in (1, 2):
        for tp, (engine, resharder) in engines.items():
            with traffic() as seen:
                report = resharder.sync(send=state, receive=engine)
            expected = vllm_tensors(stepped(values, steps), checkpoint.config, tp, own % tp)
            assert_same(engine, expected)
            assert 0 < report.bytes_moved == seen["received"] < report.bytes_needed
            assert report.bytes_needed <= sum(tensor.nbytes for tensor in engine.values())
            assert seen["most"] <= 8192
            assert (report.missing, report.unused, report.inexact) == ([], [], [])
        # The parameters get new memory, as they do when they are offloaded and brought back.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        step(model.parameters())


def test_megatron_at_tp2_by_ep2_fills_vllm_at_tp4_and_tp1_exactly(saved):
    worlds.run(4, megatron_to_vllm, saved("qwen3_moe", **TWO))


def on_separate_ranks(checkpoint):
    """Ranks 1 and 2 are the engine, 3 and 4 are replicas of the trainer, and 0 stays out."""
    own, group = dist.get_rank(), dist.new_group([1, 2, 3, 4])
    if own == 0:
        return error_of(Resharder, group=group)
    expected = vllm_tensors(stepped(stored(checkpoint.path)), checkpoint.config, 2, (own - 1) % 2)
    expected = {name: tensor.bfloat16() for name, tensor in expected.items()}
    if own > 2:
        sides, options = {"send": stepped(checkpoint.state)}, {"source": checkpoint.path}
    else:
        sides, options = {"receive": nans(expected)}, {"load_planner": vllm(2, own - 1)}
    meta = {side: {n: t.to("meta") for n, t in state.items()} for side, state in sides.items()}
    resharder = Resharder(**meta, **options, group=group)
    with traffic() as seen:
        resharder.sync(**sides)
    assert_same(sides.get("receive", expected), expected)
    return seen, sum(tensor.nbytes for tensor in expected.values())


@pytest.mark.representative
def test_replicas_share_the_sending_to_an_engine_on_other_ranks(saved):
    outside, *ranks = worlds.run(5, on_separate_ranks, saved("qwen2", **TIED))

    assert "not in the group" in outside
    # The trainer's fp32 is cast before it travels.
    assert all(0.9 * kept < seen["received"] <= 1.05 * kept for seen, kept in ranks[:2])
    assert 0.7 < ranks[2][0]["sent"] / ranks[3][0]["sent"] < 1.4


def random_slice(chance, values):
    """Returns a random slice of the values, permuted and padded, and the rule that gives it."""
    dim = chance.randrange(values.dim())
    start = chance.randrange(values.shape[dim])
    length = chance.randint(1, values.shape[dim] - start)
    order, extra = chance.sample(range(values.dim()), values.dim()), chance.choice([0, 0, 3])
    part = values.narrow(dim, start, length).permute(order)
    part = torch.cat([part, part.new_zeros(extra, *part.shape[1:])])
    if interleaved := chance.random() < 0.3:
        part = torch.stack([part, part], 1).flatten(0, 1)

    def rule(stored):
        expr = stored.narrow(dim, start, length).permute(order)
        expr = expr.padded(expr.shape[0] + extra)
        return extend.stack([expr, expr], 1).flatten(0, 1) if interleaved else expr

    return part, rule


def random_splits(seeds):
    own, dtypes = dist.get_rank(), [torch.float32, torch.bfloat16, torch.float16]
    meshes = [
        DeviceMesh("cpu", ranks) for ranks in ([0, 1, 2, 3], [[0, 1], [2, 3]], [1, 2, 3], [2])
    ]
    for seed in seeds:
        shared, private = random.Random(seed), random.Random(f"{seed} {own}")
        generator, send, receive, rules, expected = torch.manual_seed(seed), {}, {}, {}, {}
        # Only large parts travel straight between the two sides' own memory.
        large = seed % 10 == 0
        for name in "abc":
            shape = [shared.randint(1, 13) for _ in range(shared.randint(1, 3))]
            values = torch.randn((1201, 512) if large else shape, generator=generator)
            values, mesh = values.to(shared.choice(dtypes)), shared.choice(meshes)
            cuts = [Replicate(), *map(Shard, range(values.dim()))]
            if mesh.ndim == 1 and len(values) % (2 * mesh.size()) == 0:
                cuts += [_StridedShard(0, split_factor=2)] * 3
            placements = [shared.choice(cuts) for _ in range(mesh.ndim)]
            if own in mesh.mesh:
                send[name] = distribute_tensor(values, mesh, placements, src_data_rank=None)
            for key in (f"{name}{n}" for n in range(private.randint(own == 1, 2))):
                part, rules[key] = random_slice(private, values)
                expected[key] = part.to(private.choice([values.dtype, *dtypes])).contiguous()
                blank = nans(expected)[key]
                spaced = torch.stack([blank, blank], -1)[..., 1]
                receive[key] = spaced if private.random() < 0.3 else blank
        planner = HFLoadPlanner(
            layout=lambda key, source, rules=rules: rules[key](source.stored(key[0])),
            allow_unused="*",
        )
        budget = 1 << 24 if large else shared.choice([1024, 4096])
        with traffic() as seen:
            synced(
                send,
                receive,
                save_planner=HFSavePlanner(),
                load_planner=planner,
                memory_budget=budget,
            )
        assert_same(receive, expected)
        assert seen["most"] <= budget, seed


def test_any_split_fills_any_other():
    worlds.run(4, random_splits, range(24))


def zero_centered(chunks):
    """Returns the state dict, with norms marked as Transformer Engine's that use `1 + weight`."""
    for module in chunks[0].modules():
        module.zero_centered_gamma = True
    return dcp_hf.megatron.state_dict(chunks)


def between_megatrons(checkpoint):
    source, sending = checkpoint.path, zero_centered(trained(checkpoint, {"tp": 2}))
    receiving = zero_centered(chunks := build(checkpoint, {"pp": 2}))
    report = synced(sending, receiving, source=source)
    plain = nans(stored(source))
    synced(receiving, plain, source=source)
    return plain, weights(chunks), report


def test_zero_centered_norms_are_shifted_unless_both_sides_are(saved):
    checkpoint = saved("llama", **TIED)
    _, (plain, last_stage, _) = worlds.run(2, between_megatrons, checkpoint)

    expected = stepped(stored(checkpoint.path))
    assert_same(plain, {name: t + 1 if "norm" in name else t for name, t in expected.items()})
    assert torch.equal(
        last_stage[0, "decoder.final_layernorm.weight"], expected["model.norm.weight"]
    )
    padded = torch.cat([expected[EMBEDDING], torch.zeros(128 - models.VOCAB, 32)])
    assert torch.equal(last_stage[0, "output_layer.weight"], padded)


def into_fp8():
    mesh, values = DeviceMesh("cpu", [0, 1]), fp8.uneven(300, 260).bfloat16()
    send = {"w.weight": distribute_tensor(values, mesh, [Shard(1)], src_data_rank=None)}
    qdata, scales = torch.zeros(300, 260, dtype=fp8.E4M3), torch.zeros(3, 3)
    receive = {
        # The cut falls inside a block.
        "w.weight": distribute_tensor(qdata, mesh, [Shard(0)], src_data_rank=None),
        "w.weight_scale_inv": scales,
    }
    resharder = Resharder(send=send, receive=receive, memory_budget="64KiB")
    send["w.weight"].to_local().mul_(3)
    report = resharder.sync(send=send, receive=receive)
    expected = fp8.quantize(values * 3)
    assert fp8.same_bits(receive["w.weight"].to_local(), expected[0].chunk(2)[dist.get_rank()])
    assert torch.equal(scales, expected[1])
    assert report.inexact == ["w.weight"]
    return error_of(Resharder, send=send, receive={"w.weight": qdata})


@pytest.mark.representative
def test_fp8_data_is_made_with_its_scales_and_refused_without():
    assert all("A cast would misread" in error for error in worlds.run(2, into_fp8))


def with_transformer_engine_tensors():
    from harness import cpu_engine

    values = fp8.uneven(256, 384)
    quantized = cpu_engine.quantized(torch.zeros(256, 384), "blockwise-fp32")
    own, back = dist.get_rank(), {"w": torch.zeros(256, 384)}
    synced({} if own else {"w": values}, {"w": quantized} if own else {}, memory_budget="64KiB")
    synced({"w": quantized} if own else {}, back, memory_budget="64KiB")
    torch.testing.assert_close(back["w"], fp8.dequantize(*fp8.quantize(values)))


def test_transformer_engines_fp8_tensors_receive_and_send():
    worlds.run(2, with_transformer_engine_tensors)


def with_adapters(case, checkpoint):
    chunks, engine = tuned(case, checkpoint), models.blank(checkpoint.config)
    state, logits, source = dcp_hf.megatron.state_dict(chunks), logits_of(chunks), checkpoint.path
    merging = HFSavePlanner(merge_adapter=True)
    synced(state, engine.state_dict(), source=source, save_planner=merging, memory_budget="16KiB")
    other = wrapped(Case(case.family, "peft", case.parallel), checkpoint)
    alone = {"save_planner": HFSavePlanner(adapter="tuned")}
    alone["load_planner"] = HFLoadPlanner(adapter="tuned")
    synced(state, dcp_hf.megatron.state_dict(other), source=source, **alone)
    return logits, adapters.logits_of(engine), logits_of(other)


@pytest.mark.representative
def test_an_adapter_arrives_merged_or_by_itself(saved):
    case = Case("qwen3", "bridge", {"tp": 2})
    checkpoint = case.checkpoint(saved)
    for logits, merged, alone in worlds.run(2, with_adapters, case, checkpoint):
        adapters.assert_far(logits, checkpoint.logits)
        adapters.assert_close(merged, logits)
        adapters.assert_close(alone, logits)


def test_it_keeps_no_memory_alive_and_fills_the_memory_that_it_is_given(saved):
    checkpoint = saved("qwen3_moe", **TWO)
    model, engine = pretrained(checkpoint.path), models.blank(checkpoint.config)
    planners = {"save_planner": HFSavePlanner(), "load_planner": HFLoadPlanner()}
    resharder = Resharder(
        send=model.state_dict(), receive=engine.state_dict(), config=checkpoint.config, **planners
    )
    resharder.sync(send=model.state_dict(), receive=engine.state_dict())
    parameters = [*model.parameters(), *engine.parameters()]
    for parameter in parameters:
        parameter.data = parameter.data.clone()
    old = [StorageWeakRef(parameter.untyped_storage()) for parameter in parameters]
    gc.disable()
    try:
        resharder.sync(send=model.state_dict(), receive=engine.state_dict())
        for parameter in parameters:
            parameter.data = parameter.data.clone()
        assert all(storage.expired() for storage in old)
    finally:
        gc.enable()
    step(model.parameters())
    resharder.sync(send=model.state_dict(), receive=engine.state_dict())
    assert_same(engine.state_dict(), stepped(checkpoint.state))


def into_a_tie(checkpoint):
    mesh, values = DeviceMesh("cpu", [0, 1]), stepped(checkpoint.state)
    values[HEAD] = values[EMBEDDING].clone()
    state, engine = dict(values), nans(values)
    state[HEAD], state[EMBEDDING] = (
        distribute_tensor(values[HEAD].clone(), mesh, [Shard(dim)], src_data_rank=None)
        for dim in (0, 1)
    )
    engine[HEAD] = engine[EMBEDDING]
    resharder = Resharder(send=state, receive=engine, source=checkpoint.path, memory_budget=4096)
    resharder.sync(send=state, receive=engine)
    if dist.get_rank() == 1:
        rows = state[HEAD].to_local()
        rows[[3, 4]] = rows[[4, 3]]
    step(each for each in state.values() if each.dim() == 1)
    error = error_of(resharder.sync, send=state, receive=engine)
    assert_same(engine, stepped(checkpoint.state) | {HEAD: values[HEAD]})
    return error


def test_a_tied_receiver_is_filled_only_while_the_senders_two_tensors_are_equal(saved):
    for error in worlds.run(2, into_a_tie, saved("llama", **TWO)):
        assert "Tie both sides alike" in error


def test_what_is_dropped_must_be_allowed_to_be_missing(saved):
    checkpoint = saved("llama", **TWO)
    state = stepped(checkpoint.state)
    engine = nans(state)
    options = {"source": checkpoint.path, "save_planner": HFSavePlanner(drop=HEAD)}
    assert HEAD in error_of(synced, state, engine, **options)
    report = synced(state, engine, **options, load_planner=HFLoadPlanner(allow_missing=HEAD))
    assert report.missing == [HEAD] and engine.pop(HEAD).isnan().all()
    assert_same(engine, {name: state[name] for name in engine})


class Doubling(HFSavePlanner):
    """This planner changes names, values and its own options, and keeps the state dict."""

    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        self.kept = state_dict
        doubled = {name.removeprefix("actor."): 2 * value for name, value in state_dict.items()}
        doubled |= {"once": torch.ones(1)} if is_coordinator else {}
        super().set_up_planner(doubled, storage_meta, is_coordinator)

    def create_local_plan(self):
        self.drop = ("critic",)
        return super().create_local_plan()


def test_a_subclass_of_the_save_planner_sends_what_it_would_save(tmp_path):
    send, planner = {"actor.w": torch.arange(3.0), "critic": torch.ones(2)}, Doubling()
    wanted = {"w": torch.tensor([0.0, 2.0, 4.0]), "once": torch.ones(1)}
    dcp.save(send, storage_writer=dcp_hf.HFWriter(tmp_path), planner=Doubling())
    assert_same(stored(tmp_path), wanted)
    (bucket,) = dcp_hf.export_weights(send, planner=planner)
    assert_same(dict(bucket), wanted)

    receive = nans(wanted)
    resharder = Resharder(send=send, receive=receive, save_planner=planner)
    for values in ([2.0, 4.0, 6.0], [4.0, 6.0, 8.0]):
        send["actor.w"] += 1
        resharder.sync(send=send, receive=receive)
        assert_same(receive, wanted | {"w": torch.tensor(values)})

    storage = StorageWeakRef(send.pop("actor.w").untyped_storage())
    gc.collect()
    assert storage.expired(), "A planner has kept the state dict."


def test_options_that_a_save_planners_hook_changes_between_steps_are_refused():
    drops = iter([(), ("b",)])

    class Dropping(HFSavePlanner):
        def create_local_plan(self):
            self.drop = next(drops)
            return super().create_local_plan()

    send = {"a": torch.ones(2), "b": torch.zeros(2)}
    with pytest.raises(dcp_hf.Error, match="not what this Resharder was planned for"):
        synced(send, nans(send), save_planner=Dropping())


class Unwrapping(HFLoadPlanner):
    """This planner overrides both of DCP's planning hooks, as a user's subclass may."""

    def set_up_planner(self, state_dict, *arguments, **options):
        unwrapped = {name.removeprefix("engine."): value for name, value in state_dict.items()}
        super().set_up_planner(unwrapped, *arguments, **options)

    def create_local_plan(self):
        self.allow_missing = ("extra",)
        return super().create_local_plan()


def test_a_subclass_of_the_load_planner_plans_through_its_own_hooks():
    send, planner = {"w": torch.arange(6.0)}, Unwrapping()
    receive = {"engine.w": torch.zeros(6), "engine.extra": torch.ones(2)}
    report = synced(send, receive, load_planner=planner)
    assert_same(receive, {"engine.w": send["w"], "engine.extra": torch.ones(2)})
    assert report.missing == ["extra"]

    storage = StorageWeakRef(receive.pop("engine.w").untyped_storage())
    gc.collect()
    assert storage.expired(), "The caller's planner has kept the state dict."


def misuse(checkpoint):
    own, (model,) = dist.get_rank(), trained(checkpoint, {"tp": 2})
    wrapper, values = gather_in_flight(model), stored(checkpoint.path)
    (bucket,), state = wrapper.bucket_groups, dcp_hf.megatron.state_dict(wrapper)
    engine, source, errors = nans(values, torch.float16), checkpoint.path, {}

    def plan(send=state, receive=engine):
        return Resharder(send=send, receive=receive, source=source)

    def sync(receive=engine):
        return resharder.sync(send=state, receive=receive)

    errors["do not make up these tensors"] = error_of(plan, send=None if own else state)
    errors["some rank receive="] = error_of(plan, receive=None)
    errors["Expected a state dict"] = error_of(plan, send=model if own else state)
    errors["Sizes differ"] = error_of(plan, receive=engine | {HEAD: engine[HEAD][own:]})
    resharder = plan()
    bucket.param_gather_handle = own or None
    errors["overlap_param_gather"] = error_of(sync)
    bucket.param_gather_handle = None
    errors["receiving state dict is not"] = error_of(sync, nans(values) if own else engine)
    errors["send= or receive= is not"] = error_of(sync, None if own else engine)
    released = {name: tensor.clone() for name, tensor in engine.items()}
    released[HEAD].untyped_storage().resize_(0)
    errors["have no memory"] = error_of(sync, released if own else engine)
    assert all(tensor.isnan().all() for tensor in engine.values())
    sync()
    assert_same(engine, {name: tensor.half() for name, tensor in stepped(values).items()})
    model.output_layer.weight.data[0, 0] = 1e6 if own else 0
    errors["float16 cannot represent"] = error_of(sync)
    return errors


def test_a_failure_on_one_rank_is_an_error_on_all(saved):
    for errors in worlds.run(2, misuse, saved("llama", **TWO), seconds=60):
        assert {cause: error for cause, error in errors.items() if cause not in error} == {}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"save_planner": HFLoadPlanner()}, "takes an HFSavePlanner"),
        ({"load_planner": HFSavePlanner()}, "takes an HFLoadPlanner"),
        ({"memory_budget": "little"}, "memory_budget must be"),
    ],
)
def test_bad_arguments_are_refused(options, cause):
    assert cause in error_of(synced, {"a": torch.ones(2)}, {"a": torch.zeros(2)}, **options)

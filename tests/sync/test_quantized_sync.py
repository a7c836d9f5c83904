"""A sync quantizes on the ranks that send, and gives the tensors that a save would store."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from dcp_hf import HFLoadPlanner, HFSavePlanner, Resharder, export_weights
from harness import worlds
from tests.support import fp8
from tests.support.devices import DEVICES
from tests.support.loading import load, stored
from tests.support.quantized import SIZES, encoded, quantized
from tests.support.saving import pretrained, save
from tests.support.syncing import error_of, stepped

NAMES = [f"a.{each}_proj.weight" for each in "qkvo"]


def weights():
    return {name: fp8.uneven(7, 160, seed=n).bfloat16() for n, name in enumerate(NAMES)}


def whole(state, **options):
    return dict(pair for bucket in export_weights(state, **options) for pair in bucket)


def blanks(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if not fp8.same_bits(found[name].cpu(), expected[name])] == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantize", ["mxfp8", "mxfp4", "nvfp4", "int4-g32"])
def test_a_weights_stored_tensors_come_in_one_bucket(quantize, device):
    state, expected = (
        {n: t.to(device) for n, t in weights().items()},
        quantized(weights(), quantize),
    )

    buckets = list(export_weights(state, quantize=quantize, bucket_size=1))

    assert [{name.split(".")[1] for name, _ in each} for each in buckets] == [
        {f"{each}_proj"} for each in "koqv"
    ]
    assert_same_bits(dict(pair for bucket in buckets for pair in bucket), expected)


def test_a_stack_with_short_last_blocks_is_encoded_matrix_by_matrix():
    name, values = "mlp.experts.down_proj", fp8.uneven(3, 140, 130)
    assert_same_bits(whole({name: values}, quantize="fp8"), encoded(name, values, "fp8"))


def sharded_sync(source):
    mesh, rank = init_device_mesh("cpu", (3,)), dist.get_rank()

    def sharded(tensors, dims):
        return {
            name: distribute_tensor(tensor, mesh, [Shard(dim % tensor.dim())], src_data_rank=None)
            for (name, tensor), dim in zip(tensors.items(), dims, strict=False)
        }

    # Shards of 54 columns end within groups, words and blocks.
    state = sharded(weights(), [0, 1, 0, 1])
    for quantize in ("fp8", "mxfp8", "nvfp4", "int4-g32"):
        expected = quantized(weights(), quantize)
        assert_same_bits(whole(state, quantize=quantize, rank=1), expected if rank == 1 else {})
        receive = blanks(expected) if quantize == "fp8" else sharded(blanks(expected), [0] * 99)
        resharder = Resharder(send=state, receive=receive, quantize=quantize, memory_budget="8KiB")
        report = resharder.sync(send=state, receive=receive)
        own = expected if quantize == "fp8" else sharded(expected, [0] * 99)
        local = [{n: getattr(t, "_local_tensor", t) for n, t in s.items()} for s in (receive, own)]
        assert_same_bits(*local)
        assert (report.unused, report.inexact) == ([], sorted(NAMES))

    load(state, source)
    assert_same_bits(whole(state, source=source, quantize="source"), stored(source))
    send, receive = state, blanks(stored(source)) if rank == 2 else None
    resharder = Resharder(send=send, receive=receive, source=source, quantize="source")
    resharder.sync(send=send, receive=receive)
    assert_same_bits(receive or {}, stored(source) if rank == 2 else {})


def test_ranks_that_cut_groups_send_the_bytes_of_a_save(tmp_path):
    save({n: t.flip(0) for n, t in weights().items()}, tmp_path, quantize="nvfp4")
    worlds.run(3, sharded_sync, tmp_path)


@pytest.mark.parametrize("quantize", ["int4", "nvfp4"])
def test_a_resharder_fills_the_packed_model_that_transformers_holds(quantize, saved, tmp_path):
    checkpoint = saved("qwen3", **SIZES)
    state = {name: tensor.bfloat16() for name, tensor in checkpoint.state.items()}
    save(state, tmp_path, source=checkpoint.path, quantize=quantize)
    engine = pretrained(tmp_path, transformers.AutoModelForCausalLM).state_dict()
    resharder = Resharder(send=state, receive=engine, source=checkpoint.path, quantize=quantize)

    for steps in (1, 2):
        resharder.sync(send=stepped(state, steps), receive=engine)
        assert_same_bits(engine, quantized(stepped(state, steps), quantize))


@pytest.mark.parametrize("case", ["ct-int4-channel", "modelopt-mixed", "modelopt-fp8-side-file"])
def test_a_resharder_sends_the_sources_own_tensors(case, reference):
    source, values = reference(case)
    expected = {n: t for n, t in stored(source).items() if "weight" in n}
    send, receive = {name: tensor.bfloat16() for name, tensor in values.items()}, blanks(expected)
    load(send, source)

    resharder = Resharder(send=send, receive=receive, source=source, quantize="source")
    resharder.sync(send=send, receive=receive)

    assert_same_bits(receive, expected)


def test_a_weight_that_is_dropped_is_not_sent_from_the_source(tmp_path):
    save(weights(), tmp_path)
    state = stepped({name: weights()[name] for name in NAMES[1:]})
    found = whole(state, source=tmp_path, quantize="nvfp4", planner=HFSavePlanner(drop=NAMES[:1]))
    assert_same_bits(found, quantized(state, "nvfp4"))


def test_a_receiver_that_holds_values_is_refused():
    message = error_of(Resharder, send=weights(), receive=weights(), quantize="nvfp4")
    assert "Leave out quantize" in message and NAMES[0] in message


def test_an_engines_static_scales_are_left_as_they_are(reference):
    source, values = reference("ct-nvfp4")
    load(send := {name: tensor.bfloat16() for name, tensor in values.items()}, source)
    receive = {
        n: t if "input_global" in n else torch.zeros_like(t) for n, t in stored(source).items()
    }
    planner = HFLoadPlanner(allow_missing=["*.input_global_scale"])

    options = {"source": source, "quantize": "source", "load_planner": planner}
    Resharder(send=send, receive=receive, **options).sync(send=send, receive=receive)

    assert_same_bits(receive, stored(source))

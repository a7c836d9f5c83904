"""Loads onto a device are right however late it runs, and do not wait for it block by block."""

import tempfile
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dcp_hf import HFLoadPlanner
from dcp_hf.engine import staging
from dcp_hf.engine.read import TensorReader
from dcp_hf.pieces import Stored, Window
from dcp_hf.state_dict.values import Resolved
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors
from dcp_hf.tensors.pytorch import from_box
from harness.simulated_device import SIMULATED, Counts, simulate
from tests.support import fp8
from tests.support.accelerators import noise, to_host
from tests.support.algebra import shards
from tests.support.devices import cuda
from tests.support.loading import assert_same, load, refusal

# A ring then has two slots of 16 KiB, which each test goes round several times.
BUDGET = "64KiB"


def blank(tensors, device, dtype=None):
    return {n: torch.full_like(t, 113, dtype=dtype, device=device) for n, t in tensors.items()}


def fp8_folder(folder, shape):
    """Writes one FP8 weight, and returns the folder and the weight's values."""
    qdata, scales = fp8.quantize(fp8.uneven(*shape))
    fp8.write(folder, {"a.weight": qdata, "a.weight_scale_inv": scales}, fp8.settings())
    return folder, {"a.weight": fp8.dequantize(qdata, scales).bfloat16()}


@pytest.mark.parametrize("remote", [False, True], ids=["disk", "remote"])
def test_every_kind_of_tensor_arrives_exactly(accelerator, remote, tmp_path):
    tensors = {
        name: noise(96, 200, seed=seed)
        for seed, name in enumerate(["plain", "wider", "narrower", "transposed", "on the host"])
    }
    tensors |= {f"small.{n}": noise(3, n + 1, dtype=torch.float32, seed=n) for n in range(8)}
    tensors |= {"ids": torch.arange(-5, 5), "scalar": torch.tensor(2.5), "mask": noise(7) > 0}
    dtypes = {"wider": torch.float32, "narrower": torch.float16, "ids": torch.int8}
    dtypes |= {f"small.{n}": torch.bfloat16 for n in range(4)}
    expected = {name: t.to(dtypes.get(name, t.dtype)) for name, t in tensors.items()}
    state = blank(expected, accelerator)
    state["transposed"] = state["transposed"].T.contiguous().T
    state["on the host"] = state["on the host"].cpu()
    sharded, whole = {}, noise(40, 600)
    for name, (start, stop) in {"columns": (200, 400), "narrow columns": (5, 8)}.items():
        tensors[name], expected[name] = whole.clone(), whole[:, start:stop]
        state[name] = torch.empty(40, stop - start, dtype=whole.dtype, device=accelerator)
        sharded[name] = Resolved([from_box(name, state[name], (40, 600), (0, start))])
    path = fp8.write(tmp_path, tensors)
    if remote:
        path = f"memory://device{tmp_path}"
        content = (tmp_path / "model.safetensors").read_bytes()
        fsspec.filesystem("memory").pipe(f"{path}/model.safetensors", content)

    load(state | sharded, path, HFLoadPlanner(), memory_budget=BUDGET)

    assert_same(to_host(state), expected)


def test_every_bit_pattern_arrives_unchanged(accelerator, tmp_path):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    tensors = {str(dtype): bits.clone().view(dtype) for dtype in (torch.float16, torch.bfloat16)}
    tensors["fp8"] = bits.clone().view(fp8.E4M3)
    state = {name: torch.empty_like(t, device=accelerator) for name, t in tensors.items()}
    load(state, fp8.write(tmp_path, tensors))
    assert all(fp8.same_bits(t, tensors[name]) for name, t in to_host(state).items())


@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_is_decoded_on_the_device(accelerator, transposed, tmp_path):
    folder, expected = fp8_folder(tmp_path, (520, 256))
    state = blank(expected, accelerator)
    if transposed:
        state["a.weight"] = state["a.weight"].T.contiguous().T
    load(state, folder, memory_budget="256KiB")
    assert_same(to_host(state), expected)


@pytest.mark.parametrize(
    ("block", "scale_dtype", "dtype"),
    [
        ((128, 128), torch.float32, torch.bfloat16),
        ((1, 256), torch.bfloat16, torch.float32),
        ((256, 256), torch.float16, torch.float16),
    ],
    ids=["blocks", "channels", "tensor"],
)
def test_whole_fp8_blocks_take_two_kernels_and_give_the_same_bits(
    block, scale_dtype, dtype, tmp_path
):
    qdata, scales = fp8.quantize(fp8.uneven(256, 256), block)
    pair = {"a.weight": qdata, "a.weight_scale_inv": scales.to(scale_dtype)}
    fp8.write(tmp_path, pair, fp8.settings(block))
    expected = fp8.dequantize(*pair.values(), block).to(dtype)
    for columns in (slice(0, 256), slice(128, 256), slice(130, 200), slice(100, 200)):
        with simulate(columns.start) as device:
            canvas = torch.zeros(256, 256, dtype=dtype, device=SIMULATED)
            box = from_box("a.weight", canvas[:, columns], (256, 256), (0, columns.start))
            device.counts = counts = Counts()
            load({"a.weight": Resolved([box])}, tmp_path, HFLoadPlanner())
            # A narrow scale is widened first. The last shard has parts of two blocks.
            fused = counts.kernels == 2 + (scale_dtype != torch.float32)
            assert fused or (columns.start == 100 and block[1] == 128)
            assert fp8.same_bits(canvas.cpu()[:, columns], expected[:, columns])


def test_an_fp8_pair_is_quantized_with_no_read_back_for_each_tensor(tmp_path):
    weights = {f"{n}.weight": fp8.uneven(130, 130, seed=n) for n in range(3)}
    expected = {}
    for name, weight in weights.items():
        expected[name], expected[f"{name}_scale_inv"] = fp8.quantize(weight)
    with simulate() as device:
        state = {name: torch.empty_like(t, device=SIMULATED) for name, t in expected.items()}
        load(state, fp8.write(tmp_path, weights), HFLoadPlanner())
        assert device.counts.read_backs == 1
        assert all(fp8.same_bits(t, expected[name]) for name, t in to_host(state).items())


@pytest.mark.parametrize("case", ["awq", "gptq-desc-act", "modelopt-nvfp4"])
def test_packed_formats_are_decoded_with_no_read_back(case, reference):
    folder, expected = reference(case)
    with simulate(1) as device:
        state = blank(expected, SIMULATED)
        load(state, folder)
        assert device.counts.read_backs == 0
        assert_same(to_host(state), expected)


@settings(max_examples=25)
@given(
    shard=shards(),
    dtype=st.sampled_from([torch.int64, torch.int32]),
    budget=st.sampled_from([256, 2**16]),
    own_copy=st.sampled_from([16, 2**18]),
    seed=st.integers(0, 99),
)
def test_any_piece_arrives_as_torch_would_index_it(shard, dtype, budget, own_copy, seed):
    sources, expr, window, local, expected = shard
    with tempfile.TemporaryDirectory() as folder, simulate(seed), pytest.MonkeyPatch.context() as m:
        m.setattr(staging, "_OWN_COPY_BYTES", own_copy)
        fp8.write(Path(folder), {name: tensor.to(dtype) for name, tensor in sources.items()})
        local = torch.empty_strided(
            local.shape, local.stride(), dtype=local.dtype, device=SIMULATED
        )
        copies = [Copy(*piece) for piece in expr.pieces(window)]
        TensorReader(Checkpoint(folder), budget).fill(copies, LocalTensors.wrapping(local))
        assert torch.equal(local.cpu(), expected)


@pytest.mark.parametrize(
    ("stored", "local", "value"),
    [
        (torch.float32, torch.float16, -70000.0),
        (torch.int64, torch.int8, 200),
        (torch.uint8, torch.int8, 200),
    ],
)
def test_an_overflow_names_its_tensor_and_value(accelerator, stored, local, value, tmp_path):
    tensors = {f"t{n}": torch.ones(9, dtype=stored) for n in range(5)}
    tensors["t3"][0] = value
    if stored.is_floating_point:
        # These are not overflows, and must not hide one.
        tensors["t1"][:4] = torch.tensor([torch.inf, -torch.inf, torch.nan, 65510])
    message = refusal(blank(tensors, accelerator, local), fp8.write(tmp_path, tensors))
    assert f"t3 holds {value}, which" in message


def test_values_that_only_look_like_overflows_are_loaded(accelerator, tmp_path):
    tensors = {"a": torch.tensor([torch.inf, -torch.inf, 65510]), "b": torch.tensor([torch.inf])}
    for name, tensor in tensors.items():
        state = blank({name: tensor}, accelerator, torch.float16)
        load(state, fp8.write(tmp_path / name, {name: tensor}))
        assert_same(to_host(state), {name: tensor.half()})


def test_a_decoded_overflow_names_its_tensor_and_value(accelerator, tmp_path):
    qdata, scales = torch.ones(4, 4), torch.full((1, 1), 1000.0)
    qdata[2, 1] = 96
    pair = {"a.weight": qdata.to(fp8.E4M3), "a.weight_scale_inv": scales}
    state = blank({"a.weight": qdata}, accelerator, torch.float16)
    assert "a.weight holds 96000.0" in refusal(state, fp8.write(tmp_path, pair, fp8.settings()))


def counts_of_load(folder, expected, budget):
    """Returns what a load asks of the device, which must stay within the budget and be right."""
    with simulate() as device:
        state = blank(expected, SIMULATED)
        device.counts = counts = Counts()
        load(state, folder, memory_budget=budget)
        device.counts = Counts()
        assert 0 < device.pinned_bytes <= budget
        assert_same(to_host(state), expected)
    return counts


def test_bytes_that_need_no_cast_go_straight_into_the_parameter(tmp_path):
    tensors = {"w": noise(4000, 2048)}
    counts = counts_of_load(fp8.write(tmp_path, tensors), tensors, 5_000_000)
    # It waits for the device at the start, and for its two streams at the end.
    assert (counts.kernels, counts.read_backs, counts.stream_waits) == (0, 0, 3)
    assert counts.uploads > 20


def test_casts_are_checked_with_no_read_back_for_each_block(tmp_path):
    weight = noise(200, 1000, dtype=torch.float32)
    counts = counts_of_load(fp8.write(tmp_path, {"w": weight}), {"w": weight.half()}, 100_000)
    # Each stream reads back its values and their places.
    assert counts.uploads > 20 and counts.read_backs <= 4 and counts.stream_waits <= 3 + 4


def test_fp8_is_decoded_with_no_wait_for_each_block(tmp_path):
    counts = counts_of_load(*fp8_folder(tmp_path, (2560, 128)), 50_000)
    assert counts.uploads >= 10 and (counts.read_backs, counts.stream_waits) == (0, 3)


@pytest.mark.parametrize(("dtype", "kernels"), [(torch.bfloat16, 1), (torch.float16, 8)])
def test_small_tensors_cross_the_bus_together(dtype, kernels, tmp_path):
    tensors = {f"t{n}": noise(5, 7, seed=n) for n in range(60)}
    expected = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    counts = counts_of_load(fp8.write(tmp_path, tensors), expected, 2**24)
    assert counts.uploads == 1 and counts.kernels <= kernels


def test_neighbors_in_a_tensor_share_a_copy_whatever_their_order_in_the_file(tmp_path):
    # The file has them in the order 0, 1, 10, 11, 2.
    experts = {f"e{n}": noise(128, 128, seed=n) for n in range(12)}
    (window,) = Window.box((0, 0), (128, 128), (128, 1))
    copies = [
        Copy(Stored(name, (128, 128)), window._replace(offset=n * 128 * 128))
        for n, name in enumerate(experts)
    ]
    with simulate() as device:
        stack = torch.empty(12, 128, 128, dtype=torch.bfloat16, device=SIMULATED)
        reader = TensorReader(Checkpoint(fp8.write(tmp_path, experts)), 2**24)
        reader.fill(copies, LocalTensors.wrapping(stack))
        assert (device.counts.uploads, device.counts.kernels) == (1, 0)
        assert torch.equal(stack.cpu(), torch.stack(list(experts.values())))


@cuda
def test_a_load_leaves_the_current_stream_as_it_was(tmp_path):
    tensors = {"w": noise(4096, 4096)}
    with torch.Stream("cuda") as stream:
        state = blank(tensors, "cuda")
        load(state, fp8.write(tmp_path, tensors))
        assert torch.accelerator.current_stream() == stream
    assert_same(to_host(state), tensors)

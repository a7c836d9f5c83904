"""Saves from a device are right however late it runs, and do not wait for it batch by batch."""

import random
from contextlib import nullcontext

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_hf
from dcp_hf.engine import leases
from dcp_hf.engine.devices import RegisteredMemory
from dcp_hf.state_dict.values import Resolved
from dcp_hf.tensors.pytorch import from_box
from harness.simulated_device import SIMULATED, Counts, simulate
from tests.support import fp8
from tests.support.accelerators import noise, to_device
from tests.support.devices import cuda
from tests.support.hosts import save_as
from tests.support.loading import stored
from tests.support.mounts import sequential_only
from tests.support.saving import assert_stores, refused, save

# A batch then has 8 KiB.
BUDGET = "64KiB"


@pytest.fixture(autouse=True)
def no_buffers():
    leases.release_snapshot_buffers()
    yield
    leases.release_snapshot_buffers()


def mixed(device):
    """Returns tensors of many kinds, and the same on a device."""
    tensors = {f"small.{n}": noise(3, n + 1, dtype=torch.float32, seed=n) for n in range(8)}
    tensors |= {"large": noise(96, 200), "wide": noise(50, 99, dtype=torch.float32)}
    tensors |= {"ids": torch.arange(5), "scalar": torch.tensor(2.5), "empty": noise(0, 3)}
    state = to_device(tensors, device)
    for each in (tensors, state):
        each |= {"transposed": each["large"].T, "columns": each["wide"][:, 5:9]}
        each["on the host"] = noise(70, 70, seed=9)
    return tensors, state


def start(state, folder, **options):
    return dcp.async_save(state, storage_writer=dcp_hf.HFWriter(folder, **options))


@pytest.mark.parametrize("way", ["as it is", "cast", "cast and assembled"])
def test_every_kind_of_tensor_is_stored_exactly(accelerator, way, tmp_path):
    (tensors, state), dtype = mixed(accelerator), None if way == "as it is" else torch.float16
    with sequential_only() if "assembled" in way else nullcontext():
        save(state, tmp_path, dtype=dtype, memory_budget=BUDGET)
    if dtype:
        tensors = {n: t.to(dtype) if t.is_floating_point() else t for n, t in tensors.items()}
    assert_stores(tmp_path, tensors)


def test_weights_are_quantized_on_the_device(accelerator, tmp_path):
    weight = fp8.uneven(300, 130).bfloat16()
    state = to_device({"a.weight": weight}, accelerator)
    save(state, tmp_path, quantize="fp8", memory_budget="1MiB")
    qdata, scales = fp8.quantize(weight)
    assert_stores(tmp_path, {"a.weight": qdata, "a.weight_scale_inv": scales})


def test_hosts_that_share_a_block_agree_on_its_scale(accelerator, tmp_path):
    weight = fp8.uneven(200, 130).bfloat16()
    parts = {start: weight[start : start + 100].to(accelerator) for start in (0, 100)}
    states = [
        {"a.weight": Resolved([from_box("a.weight", part, (200, 130), (start, 0))])}
        for start, part in parts.items()
    ]
    save_as(states, "aa", tmp_path, quantize="fp8")
    qdata, scales = fp8.quantize(weight)
    assert_stores(tmp_path, {"a.weight": qdata, "a.weight_scale_inv": scales})


def test_a_value_that_cannot_be_stored_fails_the_save(accelerator, tmp_path):
    tensors = {f"t{n}.weight": torch.ones(4, 4) for n in range(4)}
    tensors["t1.weight"][3, 3], tensors["t2.weight"][0, 0] = torch.inf, -1e9
    state = to_device(tensors, accelerator)
    assert "t2.weight holds -1000000000.0" in refused(state, tmp_path, dtype=torch.float16)
    assert "t1.weight holds a NaN or an infinity" in refused(state, tmp_path, quantize="fp8")
    assert not stored(tmp_path)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16}, {"quantize": "fp8"}], ids=str)
def test_the_waits_of_a_save_do_not_grow_with_its_size(options, tmp_path):
    found = []
    for rows in (128, 1280):
        with simulate() as device:
            state = to_device({"a.weight": noise(rows, 128)}, SIMULATED)
            device.counts = counts = Counts()
            save(state, tmp_path / str(rows), memory_budget=200_000, **options)
            assert 0 < device.pinned_bytes <= 200_000
        found.append((counts.stream_waits, counts.read_backs))
    assert found[0] == found[1] and counts.downloads >= 10


def test_small_tensors_cross_the_bus_together(tmp_path):
    tensors = {f"t{n}": noise(5, 7, seed=n) for n in range(40)}
    with simulate() as device:
        save(to_device(tensors, SIMULATED), tmp_path)
        assert device.counts.downloads == 1
    assert_stores(tmp_path, tensors)


def test_an_async_save_keeps_the_values_of_its_step(accelerator, tmp_path):
    tensors, state = mixed(accelerator)
    for step in range(2):
        future = start(state, tmp_path / str(step))
        state["large"].neg_()
        future.result()
        assert_stores(tmp_path / str(step), tensors)
        tensors["large"].neg_()


@pytest.mark.parametrize("registering", [True, False])
def test_a_snapshot_is_queued_at_once_into_memory_of_its_size(registering, tmp_path):
    # This is just over a power of two.
    tensors = {f"t{n}": noise(33, 32, seed=n) for n in range(32)}
    size = sum(tensor.nbytes for tensor in tensors.values())
    with simulate(registering=registering) as device:
        state = to_device(tensors, SIMULATED)
        for step in range(2):
            device.counts = Counts()
            start(state, tmp_path / str(step)).result()
            assert device.counts == Counts(downloads=32, stream_waits=2)
            assert size <= device.pinned_bytes <= (size if registering else 1.05 * size)
        leases.release_snapshot_buffers()
        assert (device.pinned_bytes == 0) == registering
    assert_stores(tmp_path / "1", tensors)


@pytest.mark.parametrize("seed", range(5))
def test_blocks_hold_a_model_with_little_to_spare(seed):
    draw = random.Random(seed)
    hidden, layers = 64 * draw.randint(16, 128), draw.randint(16, 60)
    sizes = [2 * 151936 * hidden] * 2 + [2 * hidden, 2 * hidden**2, 7 * hidden**2] * 3 * layers
    blocks = leases._block_sizes(sizes)
    assert all(block.bit_count() == 1 for block in blocks) and sum(blocks) < 1.1 * sum(sizes)
    ends = [0] * len(blocks)
    for (block, at), size in sorted(
        zip(leases._fit(sizes, blocks, grow=False), sizes, strict=True)
    ):
        assert ends[block] <= at <= blocks[block] - size
        ends[block] = at + size


def test_a_snapshot_is_pinned_again_once_it_is_shared_with_a_process():
    with simulate() as device:
        memory = RegisteredMemory.of(5000, SIMULATED)
        memory.buffer.share_memory_()
        assert not device.is_pinned(memory.buffer)
        memory.renew()
        assert device.is_pinned(memory.buffer) and device.pinned_bytes == 5000


def test_a_snapshot_is_pinned_by_torch_if_the_runtime_refuses(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.simulated_device.Device._register", lambda *_: 1)
    with simulate() as device:
        start(to_device({"a": noise(64)}, SIMULATED), tmp_path).result()
        assert device.counts.downloads == 1
    assert_stores(tmp_path, {"a": noise(64)})


@cuda
def test_cuda_pins_memory_of_any_size():
    memory = RegisteredMemory.of(3 * 2**20 + 64, torch.device("cuda", 0))
    assert memory.buffer.is_pinned() and len(memory.buffer) == 3 * 2**20 + 64

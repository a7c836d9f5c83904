"""The simulated device finds races: without any one of the engine's waits, a result is wrong."""

import ctypes
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_hf
from dcp_hf.engine import leases
from harness.simulated_device import SIMULATED, Device, Event, Stream, simulate
from tests.support import fp8
from tests.support.accelerators import noise
from tests.support.loading import load, stored
from tests.support.saving import save

WEIGHT = noise(64, 512)
SEEDS = range(12)


def loads(device, folder):
    """Loads into a tensor that another stream has yet to initialize."""
    weight = torch.empty_like(WEIGHT, device=SIMULATED)
    on_another_stream(device, lambda: weight.fill_(113))
    load({"w": weight}, fp8.write(folder, {"w": WEIGHT}), memory_budget="32KiB")
    seen = weight.cpu()
    device.wait_for(*device.streams)
    return torch.equal(seen, WEIGHT) and torch.equal(weight.cpu(), WEIGHT)


def loads_staged(device, folder):
    """Loads by way of a staging buffer, which is first filled on the caller's stream."""
    weight = torch.zeros_like(WEIGHT, device=SIMULATED)._neg_view()
    load({"w": weight}, fp8.write(folder, {"w": WEIGHT}))
    return torch.equal(weight.cpu(), WEIGHT)


def trained(device):
    """Returns a weight that another stream has yet to update."""
    weight = (-WEIGHT).to(SIMULATED)
    on_another_stream(device, weight.neg_)
    return {"w": weight}


def saves(device, folder):
    save(trained(device), folder, memory_budget="128KiB")
    return torch.equal(stored(folder)["w"], WEIGHT)


def saves_async(device, folder):
    dcp.async_save(trained(device), storage_writer=dcp_hf.HFWriter(folder)).result()
    leases.release_snapshot_buffers()
    return torch.equal(stored(folder)["w"], WEIGHT)


def on_another_stream(device, work):
    own = device.current_stream()
    device.wait_for(own)
    device.set_stream(Stream(device))
    work()
    device.set_stream(own)


def is_right(scenario, seed, folder):
    with simulate(seed) as device:
        return scenario(device, folder)


@pytest.mark.parametrize(
    ("scenario", "owner", "wait"),
    [
        (loads, Event, "synchronize"),
        (loads, Event, "record"),
        (loads_staged, Stream, "wait_stream"),
        (loads, Stream, "synchronize"),
        (loads, Device, "synchronize"),
        (saves, Event, "synchronize"),
        (saves, Device, "synchronize"),
        (saves_async, Device, "synchronize"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_missing_wait_gives_wrong_values(scenario, owner, wait, tmp_path):
    with mock.patch.object(owner, wait, lambda *_: None):
        seed = next((s for s in SEEDS if not is_right(scenario, s, tmp_path / str(s))), None)
    assert seed is not None
    assert is_right(scenario, seed, tmp_path / "with the wait")


def test_the_host_cannot_touch_the_memory_of_the_device():
    with simulate():
        tensor = torch.ones(4, device=SIMULATED)
        with pytest.raises(TypeError, match="convert"):
            tensor.numpy()
        with pytest.raises(RuntimeError, match="same device"):
            tensor + torch.ones(4)
        with Path("/dev/zero").open("rb") as zeros, pytest.raises(OSError, match="Bad address"):
            zeros.raw.readinto((ctypes.c_char * 16).from_address(tensor.data_ptr()))


def test_reads_of_values_and_pageable_copies_are_counted_as_waits():
    with simulate() as device:
        tensor = torch.arange(4.0).to(SIMULATED, non_blocking=True)
        assert (device.counts.stream_waits, device.counts.read_backs) == (1, 0)
        assert (tensor.sum().item(), tensor.tolist()) == (6, [0, 1, 2, 3])
        assert (device.counts.stream_waits, device.counts.read_backs) == (3, 2)


def test_memory_that_is_freed_while_another_stream_reads_it_is_overwritten():
    with simulate() as device:
        held, out = [torch.ones(4, device=SIMULATED)], torch.zeros(4, device=SIMULATED)
        with mock.patch.object(device, "advance"):
            on_another_stream(device, lambda: out.copy_(held.pop()))
            device.wait_for(device.current_stream())
        device.synchronize()
        assert not (out.cpu() == 1).any()

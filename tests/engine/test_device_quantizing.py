"""INT4, NVFP4 and MXFP8 are encoded on the device that has the weights, with the host's bytes."""

import pytest

from dcp_hf import export_weights
from dcp_hf.state_dict.values import Resolved
from dcp_hf.tensors.pytorch import from_box
from harness.simulated_device import SIMULATED, Counts, simulate
from tests.support import fp8
from tests.support.hosts import save_as
from tests.support.loading import load, stored
from tests.support.quantized import quantized
from tests.support.saving import assert_stores, save

FP8 = ["mxfp8", "fp8-channel"]


def weights(rows=8):
    names = ("a.gate_proj.weight", "a.up_proj.weight")
    return {name: fp8.uneven(rows, 96, seed=n).bfloat16() for n, name in enumerate(names)}


def halves(tensors, device):
    """Returns the states of two ranks, which cut a group and a word."""
    return [
        {
            name: Resolved([from_box(name, t[:, a:b].contiguous().to(device), t.shape, (0, a))])
            for name, t in tensors.items()
        }
        for a, b in ((0, 43), (43, 96))
    ]


@pytest.mark.parametrize(
    "quantize", ["nvfp4", "int4-g32", *(pytest.param(n, marks=pytest.mark.long) for n in FP8)]
)
def test_a_save_and_a_save_in_the_sources_scheme(accelerator, quantize, tmp_path):
    tensors, first, second = weights(), tmp_path / "first", tmp_path / "second"
    save_as(halves(tensors, accelerator), "aa", first, quantize=quantize)
    assert_stores(first, quantized(tensors, quantize))

    load(tensors, first)
    save_as(halves(tensors, accelerator), "aa", second, source=first, quantize="source")
    assert_stores(second, quantized(tensors, quantize) if quantize == "mxfp8" else stored(first))


def test_an_export_stays_on_the_device(accelerator):
    state = {name: tensor.to(accelerator) for name, tensor in weights().items()}
    (bucket,) = export_weights(state, quantize="nvfp4")
    expected = quantized(weights(), "nvfp4")
    assert {name: tensor.device for name, tensor in bucket} == dict.fromkeys(expected, accelerator)
    assert all(fp8.same_bits(tensor.cpu(), expected[name]) for name, tensor in bucket)


@pytest.mark.parametrize("quantize", ["int4-g32", "nvfp4"])
def test_the_waits_do_not_grow_with_the_size_of_a_save(quantize, tmp_path):
    found = []
    for rows in (64, 320):
        with simulate() as device:
            state = {name: tensor.to(SIMULATED) for name, tensor in weights(rows).items()}
            device.counts = counts = Counts()
            save(state, tmp_path / str(rows), quantize=quantize, memory_budget=200_000)
        found.append((counts.stream_waits, counts.read_backs))
    assert found[0] == found[1] and counts.downloads

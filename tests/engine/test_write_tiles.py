"""Any piece, from any device, reaches the file as torch would index it, in bounded memory."""

import tempfile
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

import dcp_hf
from benchmarks.race import peak_growth
from dcp_hf.engine.crc import crc_of_terms, crc_term
from dcp_hf.engine.tiles import Tile
from dcp_hf.pieces import Window
from harness import worlds
from tests.support.devices import DEVICES
from tests.support.loading import stored
from tests.support.mounts import sequential_only
from tests.support.saving import assert_stores, save


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 7]), max_size=2),
    width=st.sampled_from([1, 5, 3000]),
    limit=st.sampled_from([700, 5000, 10**6]),
    data=st.data(),
)
def test_the_terms_of_any_tiles_add_up_to_zlibs_sum(shape, width, limit, data):
    whole = np.random.default_rng(0).integers(2**16, size=(*shape, width), dtype=np.uint16)
    dim = data.draw(st.integers(0, whole.ndim - 1))
    cut, terms = data.draw(st.integers(0, whole.shape[dim])), 0
    for at, part in zip((0, cut), np.split(whole, [cut], dim), strict=True):
        start, local = [at * (d == dim) for d in range(whole.ndim)], torch.tensor(part.copy())
        for box in Window.box(start, local.shape, local.stride()):
            for window in box.flat(whole.shape).split(limit):
                values = local.numpy().ravel()[window.offset :][: window.numel]
                terms ^= crc_term(Tile(window, 2, values.view(np.uint8)), whole.nbytes)
    assert crc_of_terms(terms, whole.nbytes) == zlib.crc32(whole)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("how", [dcp.save, lambda *a, **k: dcp.async_save(*a, **k).result()])
def test_weights_are_saved_from_their_device(saved, tmp_path, device, dtype, how):
    source = saved("qwen3_moe")
    state = {
        n: t.to(device).T.contiguous().T if t.dim() == 2 else t.to(device)
        for n, t in source.state.items()
    }
    how(
        state,
        storage_writer=dcp_hf.HFWriter(
            tmp_path, source=source.path, dtype=dtype, memory_budget="16KiB"
        ),
    )
    assert_stores(
        tmp_path, {name: tensor.to(dtype) for name, tensor in stored(source.path).items()}
    )


def save_a_large_stack(sequential):
    name, generator = "model.layers.0.mlp.experts.gate_up_proj", torch.Generator().manual_seed(0)
    # 268 MB, and laid out so that every byte must be both reordered and cast.
    stack = torch.empty(4, 4096, 4096).normal_(generator=generator).mT
    with (
        tempfile.TemporaryDirectory() as folder,
        sequential_only() if sequential else nullcontext(),
    ):
        options = {"dtype": "bfloat16", "memory_budget": "8MiB"}
        save({"warm up": torch.ones(1)}, Path(folder, "first"), **options)
        growth = peak_growth(lambda: save({name: stack}, Path(folder, "out"), **options))
        assert_stores(Path(folder, "out"), {name: stack.bfloat16()})
    return growth


@pytest.mark.parametrize("sequential", [False, True])
def test_an_expert_stack_larger_than_the_budget_streams(sequential):
    assert worlds.run(1, save_a_large_stack, sequential)[0] < 20e6

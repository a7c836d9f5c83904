"""Bytes reach the right place, whatever the geometry, the dtype, the budget and the kernel do."""

import ctypes
import errno
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from dcp_hf import Error, HFLoadPlanner, HFReader
from dcp_hf.engine import extents, scatter
from dcp_hf.engine.read import TensorReader
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors
from tests.support.algebra import read_box, shards
from tests.support.devices import DEVICES, cuda
from tests.support.loading import assert_same, blanks, load, refusal


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.fixture
def file(tmp_path):
    def write(**tensors):
        save_file(tensors, tmp_path / "weights.safetensors")
        return tmp_path / "weights.safetensors"

    return write


@pytest.mark.parametrize("device", DEVICES)
@given(
    shard=shards(),
    dtype=st.sampled_from([torch.int64, torch.int32]),
    budget=st.sampled_from([64, 1024, 2**28]),
    min_run=st.sampled_from([1, 24, 256]),
    max_gap=st.sampled_from([0, 40, 4096]),
)
def test_any_piece_is_read_as_torch_would_index_it(device, shard, dtype, budget, min_run, max_gap):
    sources, expr, window, local, expected = shard
    local = torch.empty_strided(local.shape, local.stride(), dtype=local.dtype, device=device)
    # Thresholds are lowered so that tiny tensors take every path that large ones do.
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.multiple(extents, _MIN_RUN=min_run, MAX_GAP=max_gap),
        mock.patch.multiple(scatter, _MAX_BUFFERS=6, MAX_GAP=max_gap),
    ):
        save_file({k: v.to(dtype) for k, v in sources.items()}, Path(folder) / "model.safetensors")
        copies = [Copy(*piece) for piece in expr.pieces(window)]
        TensorReader(Checkpoint(folder), budget).fill(
            copies, LocalTensors.wrapping(local.fill_(-1))
        )

    assert torch.equal(local.cpu(), expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("budget", [2**16, 2**28])
@pytest.mark.parametrize(
    "box",
    [
        (slice(0, 3000), slice(0, 4096)),
        (slice(1000, 2500), slice(0, 4096)),
        (slice(0, 3000), slice(1024, 3000)),
        (slice(7, 2999), slice(5, 8)),
    ],
    ids=["whole", "rows", "columns", "narrow columns"],
)
def test_large_boxes_are_exact_and_touch_nothing_around_them(file, box, budget, dtype, device):
    weight = noise(3000, 4096, dtype=torch.bfloat16)
    expected = torch.full(weight.shape, 113, dtype=dtype)
    canvas = expected.clone().to(device)
    expected[box] = weight[box]

    read_box(Checkpoint(file(w=weight)), [s.start for s in box], canvas[box], budget)

    assert torch.equal(canvas.cpu(), expected)


def test_a_row_shard_moves_only_its_own_bytes_and_none_through_a_buffer(file):
    transfer = read_box(Checkpoint(file(w=noise(64, 512))), (16, 0), torch.empty(16, 512))
    assert (transfer.bytes_needed, transfer.bytes_moved) == (16 * 512 * 4,) * 2
    assert (transfer.requests, transfer.bytes_staged) == (1, 0)


def test_column_shards_read_through_short_gaps_and_skip_long_ones(file):
    short = read_box(Checkpoint(file(w=noise(8, 512))), (0, 0), torch.empty(8, 128))
    assert (short.requests, short.bytes_moved, short.bytes_staged) == (1, (7 * 512 + 128) * 4, 0)

    long = read_box(Checkpoint(file(w=noise(8, 2**16))), (0, 0), torch.empty(8, 128))
    assert (long.requests, long.bytes_moved) == (8, 8 * 128 * 4)


def test_neighboring_tensors_share_requests(file):
    tensors = {f"t{i:04}": noise(3) + i for i in range(3000)}
    state = blanks(tensors)
    assert load(state, file(**tensors)).requests == 3
    assert_same(state, tensors)


def test_short_and_interrupted_reads_are_resumed(file, monkeypatch):
    weight, local, calls = noise(50, 300), torch.empty(50, 100), []
    real = scatter._preadv

    def unreliable(descriptor, table, count, position):
        calls.append(position)
        if len(calls) % 3 == 0:
            ctypes.set_errno(errno.EINTR)
            return -1
        address, length = (ctypes.c_uint64 * 2).from_address(table)
        return real(descriptor, (ctypes.c_uint64 * 2)(address, min(length, 333)), 1, position)

    monkeypatch.setattr(scatter, "_preadv", unreliable)
    read_box(Checkpoint(file(w=weight)), (0, 150), local)

    assert len(calls) > 200
    assert torch.equal(local, weight[:, 150:250])


def test_a_disk_error_names_the_file(file, monkeypatch):
    def failing(*_):
        ctypes.set_errno(errno.EIO)
        return -1

    monkeypatch.setattr(scatter, "_preadv", failing)
    message = refusal({"w": torch.empty(2048, 2048)}, file(w=noise(2048, 2048)))
    assert "weights.safetensors cannot be read (Input/output error)" in message


def test_a_file_replaced_after_its_header_was_read_is_an_error(file, tmp_path):
    path = file(w=noise(8, 8))
    os.utime(path, (0, 0))
    checkpoint = Checkpoint(path)
    checkpoint.info("w")
    save_file({"w": noise(8, 8) + 1}, tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "weights.safetensors")

    with pytest.raises(Error, match=r"weights\.safetensors changed while"):
        read_box(checkpoint, (0, 0), torch.empty(8, 8))


@pytest.mark.parametrize("change", ["truncated", "overwritten"])
def test_a_file_changed_during_the_read_is_an_error(file, monkeypatch, change):
    path, real = file(w=noise(64, 64)), scatter._preadv
    os.utime(path, (0, 0))

    def changing(*arguments):
        with path.open("r+b") as handle:
            handle.seek(1000)
            handle.truncate() if change == "truncated" else handle.write(b"other bytes")
        return real(*arguments)

    monkeypatch.setattr(scatter, "_preadv", changing)
    assert "changed while" in refusal({"w": torch.empty(64, 64)}, path)


def test_buffers_stay_within_the_budget(file, monkeypatch):
    weight, sizes, empty = noise(2048, 2048), [], torch.empty
    state = {"w": torch.empty(2048, 2048, dtype=torch.bfloat16)}
    path = file(w=weight)
    monkeypatch.setattr(torch, "empty", lambda n, **k: sizes.append(n) or empty(n, **k))

    report = load(state, path, memory_budget="4MiB")

    assert 0 < sum(sizes) <= 4 * 2**20 < report.bytes_staged
    assert torch.equal(state["w"], weight.bfloat16())


@pytest.mark.parametrize(
    ("budget", "size"), [("256MiB", 2**28), ("1.5 GB", 1_500_000_000), ("8kb", 8000), (4096, 4096)]
)
def test_budgets_are_read_in_the_usual_units(budget, size):
    assert HFReader("x", memory_budget=budget).memory_budget == size


@pytest.mark.parametrize("budget", ["lots", "", 0, -5, 256, None, "1e9"])
def test_a_budget_that_is_not_a_usable_size_is_refused(budget):
    with pytest.raises(Error, match="memory_budget"):
        HFReader("x", memory_budget=budget)


@cuda
def test_a_load_waits_for_kernels_that_are_still_initializing_the_tensor(file):
    weight = noise(4096, 4096)
    path, padded = file(**{"lm_head.weight": weight}), torch.empty(4100, 4096, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)
        padded.fill_(113)
    load({"lm_head.weight": padded}, path, HFLoadPlanner())
    torch.cuda.synchronize()
    assert torch.equal(padded.cpu(), torch.cat([weight, torch.zeros(4, 4096)]))

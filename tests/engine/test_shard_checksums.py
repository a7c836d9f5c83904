"""A rank verifies its own shards, reads little more for that, and reports what it has left.

Damage is a flipped bit in the weight file.
"""

import json
import random
import tempfile
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dcp_hf
from dcp_hf.engine import checksums, extents, scatter
from dcp_hf.engine.read import TensorReader
from dcp_hf.engine.scatter import Rows
from dcp_hf.pieces import Stored, Window
from dcp_hf.storage import blocks
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors
from harness import worlds
from tests.support.algebra import shards
from tests.support.block_sums import read_sections
from tests.support.checksums import flip, seal, spans
from tests.support.loading import blanks, load, refusal, stored
from tests.support.saving import assert_stores, save


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()


def flip_element(folder, name, shape, index):
    (file,) = folder.glob("*.safetensors")
    flip(file, spans(file)[1][name][2 * torch.arange(shape.numel()).view(shape)[index]])


def read(folder, boxes, budget=2**28):
    """Loads a box of each tensor. Returns the values, what is unverified, and the reader."""
    checkpoint = Checkpoint(folder, verify=True)
    reader, values = TensorReader(checkpoint, budget), {}
    reader.start_verifying(names=boxes)
    for name, box in boxes.items():
        shape, dtype = checkpoint.info(name)
        local = values[name] = torch.empty([part.stop - part.start for part in box], dtype=dtype)
        (window,) = Window.box([part.start for part in box], local.shape, local.stride())
        copies = [Copy(*piece) for piece in Stored(name, shape).pieces(window)]
        reader.fill(copies, LocalTensors.wrapping(local))
    return values, reader.finish_verifying(), reader


MATRIX, STACK = (512, 2048), (6, 256, 512)
# A shape, a box, and the most that verifying it may read.
BOXES = {
    "rows": (MATRIX, [(64, 128), (0, 2048)], 0),
    "columns": (MATRIX, [(0, 512), (768, 1024)], 0),
    "uneven rows": (MATRIX, [(171, 342), (0, 2048)], 2 * 2**18),
    "one row": (MATRIX, [(70, 71), (0, 2048)], 2**18),
    "uneven columns": (MATRIX, [(0, 512), (683, 1366)], 2**21),
    "rows and columns": (MATRIX, [(128, 256), (1024, 2048)], 2**19),
    "experts": (STACK, [(2, 4), (0, 256), (0, 512)], 0),
    "experts' rows": (STACK, [(2, 4), (128, 256), (0, 512)], 2**18),
    "a vector": ((5001,), [(2501, 5001)], 10_002),
    "odd rows": ((301, 333), [(100, 200), (111, 222)], 301 * 666),
}


@pytest.mark.parametrize("case", BOXES)
def test_a_shard_is_verified_by_itself(tmp_path, case):
    shape, bounds, extra = BOXES[case]
    whole, box = noise(*shape), tuple(slice(*each) for each in bounds)
    save({"w": whole}, tmp_path)

    values, unverified, reader = read(tmp_path, {"w": box})

    assert torch.equal(values["w"], whole[box]) and unverified == set()
    with mock.patch.object(Checkpoint, "sums", None):
        assert 0 <= reader.bytes_moved - read(tmp_path, {"w": box})[2].bytes_moved <= extra
    for corner in (tuple(low for low, _ in bounds), tuple(high - 1 for _, high in bounds)):
        flip_element(tmp_path, "w", whole.shape, corner)
        with pytest.raises(dcp_hf.Error, match="'w' does not match"):
            read(tmp_path, {"w": box}, budget=2**16)
        flip_element(tmp_path, "w", whole.shape, corner)


@settings(max_examples=60)
@given(
    shard=shards(),
    budget=st.sampled_from([64, 2**28]),
    min_run=st.sampled_from([1, 24, 256]),
    dtype=st.sampled_from([torch.int64, torch.int32]),
    data=st.data(),
)
def test_damage_under_any_pieces_is_found(shard, budget, min_run, dtype, data):
    sources, expr, window, local, expected = shard
    copies = [Copy(*piece) for piece in expr.pieces(window)]

    def verified(folder):
        reader = TensorReader(Checkpoint(folder, verify=True), budget)
        reader.start_verifying(copies)
        reader.fill(copies, LocalTensors.wrapping(local))
        return reader.finish_verifying()

    # Thresholds are lowered so that tiny tensors have many blocks, and take every path.
    small = {"_MAX_SEGMENT": 16, "_MIN_SEGMENT": 8, "_BAND_BYTES": 64, "_PAGE": 16}
    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.multiple(extents, _MIN_RUN=min_run, MAX_GAP=40),
        mock.patch.multiple(scatter, MAX_GAP=40),
        mock.patch.multiple(blocks, **small, _GROUPED_BYTES=256, _SMALL_BYTES=100),
        mock.patch.object(blocks.Grid, "choose", blocks.Grid.choose.__wrapped__),
    ):
        state = {key: tensor.to(dtype).contiguous() for key, tensor in sources.items()}
        save(state, folder := Path(name))
        assert_stores(folder, state)
        assert verified(folder) == set()
        assert torch.equal(local, expected)
        if used := [copy for copy in copies if copy.stored]:
            victim = data.draw(st.sampled_from(used))
            element = victim.window.flat(victim.stored.shape).start[0]
            (file,) = folder.glob("*.safetensors")
            flip(file, spans(file)[1][victim.stored.name][element * dtype.itemsize])
            with pytest.raises(dcp_hf.Error, match=f"'{victim.stored.name}' does not match"):
                verified(folder)


@pytest.mark.parametrize("width", [64, 65])
@pytest.mark.parametrize("every", [1, 2])
def test_summing_a_batch_of_short_rows_takes_little_memory(monkeypatch, width, every):
    grid = blocks.Grid.choose((1 << 20, width), 1)
    rows = np.frombuffer(random.Random(0).randbytes(width << 17), np.uint8).reshape(-1, width)

    def summed():
        sums = np.zeros(grid.blocks, blocks.WORD)
        for term in blocks.terms_of(grid, 3 * width, every * width, rows):
            term.add_to(sums, grid)
        return sums.tolist()

    with monkeypatch.context() as patched:
        patched.setattr(blocks, "_SEGMENTS_AT_ONCE", len(rows) * 2)
        in_one_pass = summed()
    tracemalloc.start()
    try:
        assert summed() == in_one_pass
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_read_may_span_several_tensors(tmp_path):
    save(
        {name: noise(rows, 300) for name, rows in zip("abcd", (1, 0, 400, 7), strict=True)},
        tmp_path,
    )
    checkpoint, rng = Checkpoint(tmp_path, verify=True), random.Random(0)
    file = checkpoint.chunks("a")[0].file
    content = torch.frombuffer(bytearray(file.path.read_bytes()), dtype=torch.uint8)
    start = spans(file.path)[0]

    def check():
        verifier, step = checksums.Verifier.of(checkpoint), rng.choice([100, 600, 816, 1200])
        cut, number = rng.randrange(1, step), (file.size - start) // step
        parts = ((start, cut), (start + cut, step - cut))
        address = content.data_ptr()
        verifier.add(file, [Rows(at, address + at, size, number, step, step) for at, size in parts])
        return verifier.unfinished()

    for _ in range(8):
        assert not check()
        content[at := rng.randrange(start, file.size)] ^= 1
        with pytest.raises(dcp_hf.Error, match="does not match"):
            check()
        content[at] ^= 1


def test_beyond_the_allowance_the_costliest_tensors_are_reported(tmp_path, monkeypatch):
    whole = noise(*MATRIX)
    save({"cheap": whole, "costly": whole.clone()}, tmp_path)
    boxes = {"cheap": (slice(0, 63), slice(0, 2048)), "costly": (slice(0, 65), slice(0, 2048))}
    monkeypatch.setattr(checksums, "_EXTRA_BYTES", 100_000)

    _, unverified, reader = read(tmp_path, boxes)

    assert (unverified, reader.bytes_moved - reader.bytes_needed) == ({"costly"}, 4096)
    # Its last row is in a block that stays incomplete. The others are still checked.
    flip_element(tmp_path, "costly", whole.shape, (64, 0))
    assert read(tmp_path, boxes)[1] == {"costly"}
    flip_element(tmp_path, "costly", whole.shape, (63, 0))
    with pytest.raises(dcp_hf.Error, match="'costly' does not match"):
        read(tmp_path, boxes)


def test_the_report_lists_all_that_is_used_if_nothing_is_verified(saved, tmp_path):
    dcp_hf.convert(saved("llama").path, tmp_path, quantize="fp8")
    state = blanks(stored(saved("llama").path))
    assert load(state, tmp_path).unverified == []
    assert load(state, tmp_path, verify=False).unverified == sorted(stored(tmp_path))
    assert load(state, saved("llama").path).unverified == sorted(state)


def test_a_tensor_that_was_added_to_a_file_is_reported(tmp_path):
    save({"old": noise(8)}, tmp_path)
    (file,), index = tmp_path.glob("*.safetensors"), tmp_path / "model.safetensors.index.json"
    save_file(tensors := {"new": noise(9), "old": noise(8)}, file)
    content = json.loads(index.read_text())
    index.write_text(json.dumps(content | {"weight_map": dict.fromkeys(tensors, file.name)}))
    assert load(blanks(tensors), tmp_path).unverified == ["new"]


WHOLE = {"rows": (256, 512), "columns": (256, 512), "uneven": (301, 77), "norm": (512,)}


def _on_two_ranks(root):
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    whole = {name: noise(*shape) for name, shape in WHOLE.items()}

    def sharded(tensors):
        return {
            name: distribute_tensor(
                tensor, mesh, [Shard(int(name == "columns"))], src_data_rank=None
            )
            if name != "norm"
            else tensor
            for name, tensor in tensors.items()
        }

    save(sharded(whole), root / "saved")
    state = sharded(blanks(whole))
    # Without DCP's collectives, each rank has only its own verdict.
    outcomes = [load(state, root / name, no_dist=True).unverified for name in ("saved", "old")]
    assert torch.equal(state["columns"].full_tensor(), whole["columns"])
    if rank:
        return [*outcomes, refusal(state, root / "damaged", no_dist=True)]
    return [*outcomes, load(state, root / "damaged", no_dist=True).unverified]


def test_ranks_save_the_sums_of_one_process_and_each_verifies_its_own_shards(tmp_path):
    whole = {name: noise(*shape) for name, shape in WHOLE.items()}
    save(whole, damaged := tmp_path / "damaged")
    flip_element(damaged, "columns", whole["columns"].shape, (3, 256))
    (old := tmp_path / "old").mkdir()
    save_file(whole, old / "a.safetensors")
    seal(old)

    first, second = worlds.run(2, _on_two_ranks, tmp_path)

    assert_stores(tmp_path / "saved", whole)
    sums = (folder / "model.checksums.json" for folder in (tmp_path / "saved", damaged))
    assert read_sections(next(sums)) == read_sections(next(sums))
    # Version 1 can verify only the tensor that is read whole.
    assert first[:2] == second[:2] == [[], ["columns", "rows", "uneven"]]
    assert first[2] == [] and "'columns' does not match" in second[2]

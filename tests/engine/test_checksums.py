"""Loads, saves and conversions check what they read against the checksums of a folder.

The sums come from the standard library's zlib, and damage is a flipped bit.
"""

import json
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import dcp_hf
from dcp_hf.cli import main
from dcp_hf.engine import checksums, crc, extents, scatter
from dcp_hf.engine.read import TensorReader, verify_across_ranks
from dcp_hf.pieces import Stored, Window
from dcp_hf.planners.save import replicas
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors
from harness import worlds
from tests.support.algebra import shards
from tests.support.checksums import flip, seal, spans
from tests.support.loading import assert_same, blanks, load, refusal, stored
from tests.support.saving import INDEX, message_of, pretrained, refused, save

DOWN = "model.layers.1.mlp.down_proj.weight"


def damage(folder, name, at=-4):
    """Flips a low bit, which leaves a number that nothing else would notice."""
    file = folder / json.loads((folder / INDEX).read_text())["weight_map"][name]
    flip(file, spans(file)[1][name][at])


@pytest.fixture
def folder(saved, tmp_path):
    dcp_hf.convert(saved("llama").path, tmp_path / "ours", max_shard_size="60kB")
    return tmp_path / "ours"


@settings(max_examples=100)
@given(
    shard=shards(),
    budget=st.sampled_from([64, 1024, 2**28]),
    min_run=st.sampled_from([1, 24, 256]),
    long_row=st.sampled_from([16, 2**16]),
    data=st.data(),
)
def test_any_pieces_pass_if_sound_and_fail_if_damaged(shard, budget, min_run, long_row, data):
    sources, expr, window, local, expected = shard
    copies = [Copy(*piece) for piece in expr.pieces(window)]

    def read(path):
        verifier = checksums.Verifier.of(checkpoint := Checkpoint(path, verify=True))
        TensorReader(checkpoint, budget, 1, verifier).fill(copies, LocalTensors.wrapping(local))
        verify_across_ranks(checkpoint, [verifier.unfinished()], 1024)

    with (
        tempfile.TemporaryDirectory() as name,
        mock.patch.multiple(extents, _MIN_RUN=min_run, MAX_GAP=40),
        mock.patch.multiple(scatter, MAX_GAP=40),
        mock.patch.multiple(crc, _LONG_ROW=long_row, _SPAN_BYTES=100),
    ):
        file = Path(name) / "a.safetensors"
        save_file({key: tensor.contiguous() for key, tensor in sources.items()}, file)
        read(seal(file.parent))
        assert torch.equal(local, expected)
        if used := sorted({copy.stored.name for copy in copies if copy.stored}):
            victim = data.draw(st.sampled_from(used))
            flip(file, data.draw(st.sampled_from(spans(file)[1][victim])))
            with pytest.raises(dcp_hf.Error, match=f"'{victim}' does not match"):
                read(file.parent)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("budget", ["1KiB", "256MiB"])
def test_a_load_names_the_damaged_tensor_and_reads_nothing_twice(folder, dtype, budget):
    expected = {name: tensor.to(dtype) for name, tensor in stored(folder).items()}
    state = blanks(expected)
    with mock.patch.object(
        TensorReader, "fill", autospec=True, side_effect=TensorReader.fill
    ) as fill:
        report = load(state, folder, memory_budget=budget)
    assert_same(state, expected)
    assert (fill.call_count, report.bytes_moved) == (1, report.bytes_needed)
    damage(folder, DOWN)
    assert f"{DOWN!r} does not match" in refusal(state, folder, memory_budget=budget)


def test_a_tensor_of_many_batches_is_verified(tmp_path):
    state = {"w": torch.randn(3 << 20, generator=torch.Generator().manual_seed(0))}
    save(state, tmp_path)
    load(loaded := blanks(state), tmp_path)
    assert_same(loaded, state)
    damage(tmp_path, "w", 5 << 20)
    assert "'w' does not match" in refusal(loaded, tmp_path)


@pytest.mark.parametrize("width", [300, 3000, 70_000])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
def test_column_shards_add_up_to_their_tensor(tmp_path, width, dtype):
    whole = torch.randint(256, (40, 3 * width), generator=torch.Generator().manual_seed(0)).byte()
    save({"w": whole}, tmp_path)

    def read():
        verifier = checksums.Verifier.of(checkpoint := Checkpoint(tmp_path, verify=True))
        for first in (2 * width, 0, 0, width):
            local = torch.empty(40, width + 5, dtype=dtype)[:, :width]
            (window,) = Window.box([0, first], local.shape, local.stride())
            copies = [Copy(*piece) for piece in Stored("w", tuple(whole.shape)).pieces(window)]
            TensorReader(checkpoint, 2**28, 1, verifier).fill(copies, LocalTensors.wrapping(local))
        assert not verifier.unfinished()

    read()
    damage(tmp_path, "w", 4 * width + 7)
    with pytest.raises(dcp_hf.Error, match="does not match"):
        read()


def test_a_fused_parameter_is_verified(saved, tmp_path):
    dcp_hf.convert(saved("qwen3_moe").path, tmp_path)
    state = pretrained(tmp_path).state_dict()
    load(state, tmp_path)
    damage(tmp_path, name := "model.layers.1.mlp.experts.2.up_proj.weight")
    assert name not in state
    assert f"{name!r} does not match" in refusal(state, tmp_path)


@pytest.mark.parametrize("name", [DOWN, f"{DOWN}_scale_inv"])
def test_quantized_data_and_scales_are_verified_as_they_are_decoded(saved, tmp_path, name):
    dcp_hf.convert(saved("llama").path, fp8 := tmp_path / "fp8", quantize="fp8")
    state = blanks(stored(saved("llama").path))
    load(state, fp8, memory_budget="4KiB")
    damage(fp8, name)
    assert f"{name!r} does not match" in refusal(state, fp8, memory_budget="4KiB")
    with pytest.raises(dcp_hf.Error, match="does not match"):
        dcp_hf.convert(fp8, tmp_path / "out", dtype="bfloat16")


def test_a_shape_that_planning_reads_is_verified(tmp_path):
    save({"a.weight_shape": torch.tensor([8, 30])}, tmp_path)
    assert Checkpoint(tmp_path, verify=True).integers("a.weight_shape") == (8, 30)
    damage(tmp_path, "a.weight_shape", 8)
    with pytest.raises(dcp_hf.Error, match="does not match"):
        Checkpoint(tmp_path, verify=True).integers("a.weight_shape")


def test_another_planner_s_items_are_verified(folder):
    class Own(dcp.DefaultLoadPlanner):
        def commit_tensor(self, item, tensor):
            pass

    damage(folder, DOWN)
    assert "does not match" in refusal(blanks(stored(folder)), folder, Own())


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_a_remote_folder_is_verified(folder, place):
    state = blanks(stored(folder))
    damage(folder, DOWN)
    place.upload(folder)
    assert f"{DOWN!r} does not match" in refusal(state, place.url, storage_options=place.options)


def test_a_changed_dtype_in_the_header_is_found(tmp_path):
    save({"w": torch.ones(4)}, ours := tmp_path / "ours")
    (file,) = ours.glob("*.safetensors")
    file.write_bytes(file.read_bytes().replace(b"F32", b"I32"))
    with pytest.raises(dcp_hf.Error, match="dtypes and shapes in the header"):
        dcp_hf.convert(ours, tmp_path / "out")


@pytest.mark.parametrize(
    "options",
    [{}, {"quantize": "fp8"}, {"to": "vllm", "tp": 4}, {"to": "megatron"}],
    ids=str,
)
def test_a_conversion_gives_damage_no_new_home(folder, tmp_path, options):
    dcp_hf.convert(folder, tmp_path / "sound", **options)
    damage(folder, DOWN)
    with pytest.raises(dcp_hf.Error, match=f"{DOWN!r} does not match"):
        dcp_hf.convert(folder, tmp_path / "out", **options)
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


def test_a_shard_that_is_read_by_itself_is_verified(folder, tmp_path):
    shard = folder / json.loads((folder / INDEX).read_text())["weight_map"][DOWN]
    load(state := blanks(load_file(shard)), shard)
    assert_same(state, load_file(shard))
    damage(folder, DOWN)
    assert f"{DOWN!r} does not match" in refusal(state, shard)


def test_only_carried_tensors_of_a_source_matter(folder, tmp_path):
    state = {name: tensor.clone() for name, tensor in stored(folder).items()}
    damage(folder, DOWN)
    save(state, tmp_path / "whole", source=folder)
    del state[DOWN]
    planner = dcp_hf.HFSavePlanner(carry=[DOWN])
    assert "does not match" in refused(state, tmp_path / "out", planner, source=folder)


def _convert_together(sound, damaged, out):
    replicas._MIN_SPLIT_BYTES = 256
    messages = []
    for number, options in enumerate([{}, {"to": "vllm", "tp": 2}]):
        with mock.patch("dcp_hf.engine.read.verify_whole") as second_read:
            dcp_hf.convert(sound, out / f"sound-{number}", **options)
        # Only the shards of very short rows overlap, since those are read with their gaps.
        assert dist.get_rank() or not any("mlp" in name for name in second_read.call_args.args[1])
        try:
            dcp_hf.convert(damaged, out / f"damaged-{number}", **options)
        except dcp_hf.Error as error:
            messages.append(str(error))
        except dcp.CheckpointException as failure:
            messages.append(message_of(failure))
    return messages


def test_a_tensor_that_ranks_share_out_is_verified_from_their_sums(saved, tmp_path):
    source = saved("llama", num_hidden_layers=1, intermediate_size=512).path
    dcp_hf.convert(source, sound := tmp_path / "sound")
    damage(damaged := shutil.copytree(sound, tmp_path / "damaged"), name := DOWN.replace("1", "0"))
    for messages in worlds.run(2, _convert_together, sound, damaged, tmp_path):
        assert [f"{name!r} does not match" in message for message in messages] == [True, True]


def test_each_remedy_for_an_edited_file_works(folder, tmp_path, capsys):
    file = folder / json.loads((folder / INDEX).read_text())["weight_map"][DOWN]
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors, file, {"format": "pt", "by": "another tool"})
    state = blanks(stored(folder))
    load(state, folder)

    save_file(tensors | {DOWN: 2 * tensors[DOWN]}, file)
    message = refusal(state, folder)
    assert "verify=False" in message
    load(state, folder, verify=False)
    assert_same(state, stored(folder))

    command = ["convert", str(folder), str(tmp_path / "out")]
    assert main(command) == 2
    assert "--no-verify" in capsys.readouterr().err
    assert main([*command, "--no-verify"]) == 0
    assert_same(stored(tmp_path / "out"), state)

    assert "delete its model*.checksums.json" in message
    next(folder.glob("model*.checksums.json")).unlink()
    load(state, folder)


@pytest.mark.parametrize("size", ["60kB", "1GB"])
def test_save_pretrained_over_our_folder_leaves_no_sums_in_force(folder, size):
    model = pretrained(folder)
    for weight in model.parameters():
        weight.data = weight.data + 1
    model.save_pretrained(folder, max_shard_size=size)
    load(state := blanks(model.state_dict()), folder)
    assert_same(state, model.state_dict())


def test_a_damaged_checksum_file_is_refused_before_anything_is_read(folder):
    (folder / "model.checksums.json").write_text("{")
    state = blanks(stored(folder))
    assert "verify=False" in refusal(state, folder)
    assert_same(state, blanks(state))
    load(state, folder, verify=False)

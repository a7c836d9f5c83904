"""`dcp-hf verify`. Expected sums come from the standard library's zlib."""

import json
import random
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from dcp_hf import HFWriter
from dcp_hf.cli.verification import verify
from dcp_hf.engine import crc
from dcp_hf.storage.checkpoint import Checkpoint
from tests.support.checksums import INDEX, SUMS, flip, seal, spans
from tests.support.commands import as_json, run
from tests.support.loading import rewrite, stored


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


@pytest.fixture
def folder(tmp_path):
    """No model. Names are one bit apart, as are files, so that a flip can turn one into another."""
    first = {"w0": torch.arange(3.0), "w1": torch.arange(3.0), "none": torch.empty(0, 2)}
    save_file(first, tmp_path / "s0.safetensors", {"format": "pt"})
    save_file({"w2": torch.tensor(7), "w3": torch.ones(3).bool()}, tmp_path / "s1.safetensors")
    assert b"} " in (tmp_path / "s0.safetensors").read_bytes(), "the header should be padded"
    return seal(tmp_path)


def test_a_sound_folder_need_not_hold_a_model(folder):
    save_file({}, folder / "empty.safetensors")

    status, found, text = run("verify", seal(folder))

    assert status == 0
    assert found == {
        "path": str(folder),
        "checksums": True,
        "intact": 5,
        "damaged": [],
        "problems": [],
    }
    assert text.endswith("5 tensors intact, 0 damaged\n\nNo problems found.\n")


def test_without_checksums_it_says_that_only_the_structure_was_checked(saved):
    status, found, text = run("verify", saved("llama").path)
    assert (status, found["checksums"], found["intact"]) == (0, False, 0)
    assert "only the structure was checked" in text


def test_it_finds_what_inspect_finds(saved, tmp_path):
    rewrite(saved("llama").path, tmp_path, lambda tensors: tensors.pop("model.norm.weight"))
    status, found = as_json("verify", tmp_path)
    assert (status, found["problems"]) == (1, as_json("inspect", tmp_path)[1]["problems"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["s0.safetensors", "s1.safetensors", INDEX, SUMS])
def test_every_flipped_byte_is_found_and_its_tensor_named(folder, name):
    rng, file = random.Random(name), folder / name
    data = file.read_bytes()
    start, tensors = spans(file) if file.suffix == ".safetensors" else (len(data), {})
    for position in range(data.index(b'"weight_map"') if name == INDEX else 0, len(data)):
        for mask in (1, 1 << rng.randrange(1, 8)):
            flip(file, position, mask)
            found = verify(Checkpoint(folder))
            flip(file, position, mask)

            assert found.problems, (position, mask)
            if position >= start:
                (owner,) = (tensor for tensor, span in tensors.items() if position in span)
                assert found.damaged == [owner]


def test_padding_that_is_still_valid_json_is_checked_too(folder):
    file = folder / "s0.safetensors"
    flip(file, spans(file)[0] - 1, ord(" ") ^ ord("\n"))
    status, _, text = run("verify", folder)
    assert status == 1
    assert "s0.safetensors: the header does not match its checksum" in text


@pytest.mark.parametrize("seed", range(10))
def test_sums_do_not_depend_on_how_the_reading_is_shared_out(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(crc, "_SCAN_BATCH_BYTES", rng.randint(20, 400))
    monkeypatch.setattr(crc, "_SCAN_BUFFER_BYTES", rng.randint(1, 100))
    sizes = [rng.choice([0, 1, 30, 1000]) for _ in range(12)]
    values = (torch.tensor(list(rng.randbytes(size)), dtype=torch.uint8) for size in sizes)
    save_file({f"w{at}": each for at, each in enumerate(values)}, tmp_path / "s.safetensors")

    status, found = as_json("verify", seal(tmp_path))

    assert (status, found["intact"]) == (0, len(sizes))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (INDEX, lambda c: c["weight_map"].pop("w1"), "The checksums put 'w1' in s0.safetensors"),
        (INDEX, lambda c: c["weight_map"].update(w1="s1.safetensors"), "does not hold 'w1'"),
        (SUMS, lambda c: c["crc32"].pop("s1.safetensors"), "puts 'w2' in s1.safetensors"),
        (
            SUMS,
            lambda c: c["crc32"]["s1.safetensors"].update(tensors={"\x1b\n": 0}),
            r"'\x1b\n' is in the checksums, but not in the file",
        ),
        (
            SUMS,
            lambda c: c["crc32"]["s1.safetensors"]["tensors"].pop("w2"),
            "'w2' is in the file, but not in the checksums",
        ),
        (SUMS, lambda c: c.update(crc32={}), "puts 'w0' in s0.safetensors"),
        (SUMS, lambda c: c.update(version=3), "has version 3"),
    ],
)
def test_the_index_the_files_and_the_sums_must_agree(folder, file, change, message):
    edit(folder / file, change)
    status, _, text = run("verify", folder)
    assert status == 1
    assert message in text


def test_lost_checksums_are_a_finding(folder):
    (folder / SUMS).unlink()
    status, found, text = run("verify", folder)
    assert (status, found["checksums"]) == (1, None)
    assert f"{SUMS} cannot be read" in text


def test_one_lost_file_does_not_hide_damage_in_another(folder):
    (folder / "s0.safetensors").unlink()
    flip(folder / "s1.safetensors", spans(folder / "s1.safetensors")[1]["w3"][0])

    status, found, text = run("verify", folder)

    assert (status, found["intact"], found["damaged"]) == (1, 1, ["w3"])
    assert "s0.safetensors" in text
    assert "s1.safetensors: 'w3' does not match its checksum" in text


def test_diff_sees_a_flip_though_the_recorded_sums_are_equal(folder, tmp_path_factory):
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    flip(copy / "s0.safetensors", spans(copy / "s0.safetensors")[1]["w1"][0])
    status, found = as_json("diff", folder, copy)
    assert (status, list(found["different"])) == (1, ["w1"])


@pytest.mark.parametrize(("family", "shard_size"), [("llama", "5GB"), ("qwen3_moe", 40_000)])
def test_a_saved_folder_is_sound_until_one_byte_is_flipped(saved, tmp_path, family, shard_size):
    rng, base = random.Random(family), saved(family).path
    state = stored(base)
    dcp.save(state, storage_writer=HFWriter(tmp_path, source=base, max_shard_size=shard_size))
    status, found = as_json("verify", tmp_path)
    assert (status, found["intact"]) == (0, len(state))
    assert as_json("diff", base, tmp_path)[0] == 0

    index = tmp_path / INDEX
    sums = tmp_path / json.loads(index.read_text())["metadata"]["dcp_hf_checksums"]
    weight_map = re.search(rb'"weight_map":\s*{[^}]*}', index.read_bytes()).span()
    # The notes on the side files and the config follow the sums, and are not covered by them.
    recorded = range(sums.read_bytes().index(b',"copied"'))
    places = [(index, range(*weight_map), None), (sums, recorded, None)] * 15
    shards = sorted(tmp_path.glob("*.safetensors"))
    for file in rng.choices(shards, k=15):
        start, tensors = spans(file)
        name = rng.choice(sorted(tensors))
        places += [(file, range(start), None), (file, tensors[name], name)]
    for file, span, owner in places:
        position, mask = rng.choice(span), 1 << rng.randrange(8)
        flip(file, position, mask)
        status, found = as_json("verify", tmp_path)
        flip(file, position, mask)

        assert status == 1, (file.name, position, mask)
        assert owner is None or found["damaged"] == [owner]

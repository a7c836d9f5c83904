"""Version 2 of the checksum file: as the manual describes it, read in part, and damaged.

`tests/support/block_sums.py` reads and writes it without this package.
"""

import json
import pickle
import random
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from dcp_hf import HFLoadPlanner
from dcp_hf.catalog import TensorInfo
from dcp_hf.engine.batches import Batch
from dcp_hf.engine.terms import TermCollector, add_up
from dcp_hf.errors import Error
from dcp_hf.pieces import Window
from dcp_hf.planners.save.files import WriteChunk
from dcp_hf.storage import block_sums as version_2
from dcp_hf.storage import checksums
from dcp_hf.storage.checkpoint import Checkpoint
from harness.proxy import proxied
from tests.support.block_sums import Section, block_sums, fields_of, read_sections, write_sections
from tests.support.checksums import INDEX, flip, spans
from tests.support.commands import as_json
from tests.support.loading import blanks, load, refusal
from tests.support.saving import save

SUMS = "model.checksums.json"


def noise(*shape, dtype=torch.bfloat16):
    return (100 * torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(dtype)


def test_a_save_writes_what_the_manual_says(tmp_path):
    state = {
        "matrix": noise(512, 2048),
        "stack": noise(3, 512, 1024, dtype=torch.int8),
        "odd": noise(301, 333),
        "narrow": noise(9001, 3, dtype=torch.float32),
        "vector": noise(5001, dtype=torch.float64),
        "scalar": noise(),
        "empty": noise(0, 4),
        'é,"sections":[': noise(5),
    }
    save(state, tmp_path, max_shard_size="2MB")

    sections = read_sections(tmp_path / SUMS)

    assert sections.keys() == {file.name for file in tmp_path.glob("*.safetensors")}
    for name, (header_crc, tensors) in sections.items():
        data, (start, places) = (tmp_path / name).read_bytes(), spans(tmp_path / name)
        header = json.loads(data[8:start])
        assert (header_crc, tensors.keys()) == (zlib.crc32(data[:start]), places.keys())
        for tensor, (kind, sums) in tensors.items():
            assert [kind[key] == header[tensor][key] for key in ("dtype", "shape")] == [True, True]
            assert sums == block_sums(data[places[tensor].start : places[tensor].stop], kind)
    assert load(blanks(state), tmp_path).unverified == []


def test_the_manual_s_example_is_right(tmp_path):
    save({"w": torch.arange(16, dtype=torch.uint8)}, tmp_path)
    ((_, tensors),) = read_sections(tmp_path / SUMS).values()
    assert tensors["w"][1] == [0x7162F44D74D7EAD8]


@pytest.fixture
def foreign(tmp_path):
    """A folder whose grid no save would choose, with the JSON object of its one section."""
    save_file({"w": noise(30, 50)}, file := tmp_path / "a.safetensors")
    index = {"metadata": {"dcp_hf_checksums": SUMS}, "weight_map": {"w": file.name}}
    (tmp_path / INDEX).write_text(json.dumps(index))
    data, (start, _) = file.read_bytes(), spans(file)
    kind = {"dtype": "BF16", "shape": [30, 50], "width": 70, "segment": 24}
    kind |= {"bands": 6, "groups": 2, "strips": 3}
    fields = fields_of(
        Section(zlib.crc32(data[:start]), {"w": (kind, block_sums(data[start:], kind))})
    )
    write_sections(tmp_path / SUMS, {file.name: fields})
    return fields


def test_any_grid_that_the_manual_allows_is_read(tmp_path, foreign):
    assert load(state := {"w": noise(30, 50)}, tmp_path).unverified == []
    assert as_json("verify", tmp_path)[1]["intact"] == 1
    flip(file := tmp_path / "a.safetensors", file.stat().st_size - 1)
    assert "'w' does not match" in refusal(state, tmp_path)
    assert as_json("verify", tmp_path)[1]["damaged"] == ["w"]


BAD_FIELDS = [
    {"header": "1"},
    {"names": ["w", "w"], "kind": [0, 0]},
    {"names": [["w"]]},
    {"names": "w"},
    {"kind": [1]},
    {"kind": [-1]},
    {"kind": [False]},
    {"kinds": [None]},
    {"kinds": 3},
    {"sums": "AAAA"},
    {"sums": "é"},
    {"sums": None},
]
BAD_KINDS = [
    *(
        {key: value}
        for key in ("width", "segment", "bands", "groups", "strips")
        for value in (0, 2**61, 1.0)
    ),
    {"segment": 20},
    {"groups": 4},
    {"strips": 2},
    {"dtype": "F4"},
    {"dtype": []},
    {"shape": [2**61] * 9},
    {"shape": [2**40, 2**20], "bands": 2**40},
    {"shape": "30"},
]


def test_a_malformed_section_is_refused_even_if_its_crc_is_right(tmp_path, foreign):
    changes = [*BAD_FIELDS, *({"kinds": [foreign["kinds"][0] | bad]} for bad in BAD_KINDS)]
    for fields in [[], None, *(foreign | change for change in changes)]:
        write_sections(tmp_path / SUMS, {"a.safetensors": fields})
        message = refusal(state := blanks({"w": noise(30, 50)}), tmp_path)
        assert f"{SUMS} is damaged" in message and "verify=False" in message, fields
        assert torch.equal(state["w"], blanks(state)["w"])


def test_a_file_outside_the_folder_is_refused(tmp_path, foreign):
    write_sections(tmp_path / SUMS, {"../a.safetensors": foreign})
    assert "not inside its folder" in refusal({"w": noise(30, 50)}, tmp_path)


def test_every_flipped_bit_and_every_cut_is_blamed_on_the_checksum_file(tmp_path, foreign):
    text, rng = (path := tmp_path / SUMS).read_bytes(), random.Random(0)
    for at in range(len(text) - len(b"]}")):
        flipped = bytes([text[at] ^ 1 << rng.randrange(8)])
        for damaged in (text[:at], text[:at] + flipped + text[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(Error, match=SUMS):
                Checkpoint(tmp_path, verify=True).prefetch_sums(["w"])


REFORMATTED = {
    "indented": lambda content: json.dumps(content, indent=2, ensure_ascii=False).encode(),
    "sorted": lambda content: json.dumps(content, sort_keys=True).encode(),
    "CRLF": lambda content: json.dumps(content, indent=4).replace("\n", "\r\n").encode(),
    "BOM": lambda content: json.dumps(content, separators=(",", ":")).encode("utf-8-sig"),
    "UTF-16": lambda content: json.dumps(content).encode("utf-16"),
    "last line": lambda content: json.dumps(content, separators=(",", ":")).encode() + b"\r\n",
}


@pytest.mark.parametrize("how", REFORMATTED)
def test_a_reformatted_file_verifies_as_before(tmp_path, how):
    save(state := {"é": noise(64, 512), "w": noise(30, 50)}, tmp_path, max_shard_size="66kB")
    fingerprint = Checkpoint(tmp_path, verify=True).sums.fingerprint
    content = json.loads((path := tmp_path / SUMS).read_bytes())
    path.write_bytes(REFORMATTED[how](content))

    assert load(blanks(state), tmp_path).unverified == []
    assert as_json("verify", tmp_path)[1]["intact"] == 2
    # Ranks compare this, and only some hosts' copies may have been reformatted.
    assert Checkpoint(tmp_path, verify=True).sums.fingerprint == fingerprint
    flip(file := max(tmp_path.glob("*.safetensors")), file.stat().st_size - 1)
    assert "does not match the checksum" in refusal(state, tmp_path)
    content["sections"][0]["header"] ^= 1
    path.write_bytes(REFORMATTED[how](content))
    assert f"{SUMS} is damaged or has been edited" in refusal(state, tmp_path)


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_a_load_fetches_the_sections_of_its_files_in_few_requests(tmp_path, place, monkeypatch):
    state = {f"w{number:02}": noise(64, 512) for number in range(12)}
    save(state, tmp_path, max_shard_size="70kB")
    place.upload(tmp_path)
    # The front then takes a second read, and a gap of three sections is skipped.
    monkeypatch.setattr(checksums, "_FIRST_READ", 300)
    monkeypatch.setattr(checksums, "_MAX_GAP", 700)
    with proxied(place) as counted:
        for names, requests in ((list(state), 1), (["w03", "w05", "w11"], 2)):
            counted.reset()
            wanted = blanks({name: state[name] for name in names})
            report = load(
                wanted,
                counted.url,
                HFLoadPlanner(allow_unused=["*"]),
                storage_options=counted.options,
            )
            assert report.unverified == []
            assert len([each for each in counted.log() if SUMS in each.path]) == 2 + requests
        fetched = [each.range.removeprefix("bytes=") for each in counted.log() if SUMS in each.path]
    size = sum(1 - int(a) + int(b) for a, b in (each.split("-") for each in fetched))
    assert size < 0.6 * (tmp_path / SUMS).stat().st_size


def test_the_sums_of_a_trillion_parameters_are_small():
    """These are the experts of Kimi K2 in FP8, with their scales."""
    layer = {}
    for expert in range(384):
        for name, rows, columns in (("gate", 2048, 7168), ("up", 2048, 7168), ("down", 7168, 2048)):
            prefix = f"model.layers.10.mlp.experts.{expert}.{name}_proj.weight"
            layer[prefix] = TensorInfo((rows, columns), torch.float8_e4m3fn)
            layer[f"{prefix}_scale_inv"] = TensorInfo((rows // 128, columns // 128), torch.float32)
    text = version_2.encode({"a": version_2.Section(0, add_up(layer, []))}, {})
    assert 60 * len(text) < 40e6


def test_a_rank_sends_only_the_terms_of_its_own_blocks_and_a_retry_counts_once():
    shape, collector = (16384, 16384), TermCollector()
    (window,) = Window.box([16 * 7, 0], [16, 16384], [16384, 1])
    window = window.flat(shape)
    chunk = WriteChunk("w", torch.bfloat16, shape, 0, 7, 0, window.local)
    data = np.frombuffer(random.Random(0).randbytes(2 * window.numel), np.uint8)

    assert collector.add(Batch.of(chunk, window), data)
    once = pickle.dumps(collector.terms())
    assert not collector.add(Batch.of(chunk, window), data)

    assert pickle.dumps(collector.terms()) == once
    # One rank of 1,024 has two bands, and a share in one group's 16 strips.
    assert len(collector.terms().values) == 2 + 16 and len(once) < 1000

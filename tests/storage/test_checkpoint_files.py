"""Which files are the checkpoint, and what a damaged or hostile one does."""

import json
import os
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError
from safetensors.torch import load_file, save, save_file

from dcp_hf import Error, HFLoadPlanner, HFReader
from dcp_hf.storage import checkpoint, header
from dcp_hf.storage.files import LocalPath
from dcp_hf.storage.record import Record
from tests.support.loading import assert_same, blanks, load, refusal

TENSORS = {name: torch.arange(12.0).view(3, 4) + 20 * i for i, name in enumerate("abcd")}
STALE = {name: -tensor for name, tensor in TENSORS.items()}
FIRST, SECOND = (f"model-0000{i}-of-00002.safetensors" for i in (1, 2))
INDEX = "model.safetensors.index.json"
WEIGHT_MAP = {"a": FIRST, "b": FIRST, "c": SECOND, "d": SECOND}
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def write_index(folder, **changes):
    (folder / INDEX).write_text(json.dumps({"weight_map": WEIGHT_MAP | changes}))


def raw_file(entries, data):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text + data


def loads(path, expected=TENSORS, **options):
    state = blanks(TENSORS)
    load(state, path, **options)
    assert_same(state, expected)


def fails(path, **options):
    """The error, which must not depend on the planner."""
    message = refusal(blanks(TENSORS), path, **options)
    assert message == refusal(blanks(TENSORS), path, HFLoadPlanner(), **options)
    return message


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my model [v2] (é)"
    folder.mkdir()
    for file in (FIRST, SECOND):
        save_file({k: v for k, v in TENSORS.items() if WEIGHT_MAP[k] == file}, folder / file)
    write_index(folder)
    return folder


def test_a_folder_loads_with_or_without_its_index(folder):
    loads(folder)
    loads(f"{folder}/")
    (folder / INDEX).unlink()
    (folder / f"._{FIRST}").write_bytes(b"what macOS leaves on a shared drive")
    save_file(STALE, folder / "consolidated.safetensors")
    loads(folder)


def test_one_file_loads_whatever_lies_beside_it(folder, monkeypatch):
    save_file(STALE, folder / "other.safetensors")
    loads(folder / "other.safetensors", STALE)
    monkeypatch.chdir(folder)
    loads("other.safetensors", STALE)


def test_the_index_decides_tensor_by_tensor(folder):
    for stale in ("consolidated.safetensors", "model-00001-of-00003.safetensors"):
        save_file(STALE, folder / stale)
    save_file({"a": STALE["a"], "c": TENSORS["c"], "d": TENSORS["d"]}, folder / SECOND)
    loads(folder)


def test_a_stale_index_beside_model_safetensors_is_ignored(folder):
    save_file(STALE, folder / "model.safetensors")
    (folder / SECOND).unlink()
    loads(folder, STALE)


def test_a_config_may_name_the_weights(folder):
    save_file(STALE, folder / "chosen.safetensors")
    (folder / "config.json").write_text('{"transformers_weights": "chosen.safetensors"}')
    loads(folder, STALE)
    (folder / "config.json").write_text('{"transformers_weights": "../chosen.safetensors"}')
    assert "not inside its folder" in fails(folder)


def test_without_an_index_a_repeated_tensor_or_a_lost_shard_is_an_error(folder):
    (folder / INDEX).unlink()
    save_file(STALE, folder / "old.safetensors")
    assert f"a is in {FIRST} and old.safetensors" in fails(folder)
    (folder / SECOND).unlink()
    assert SECOND in fails(folder)


def test_only_the_headers_that_are_needed_are_read(folder, monkeypatch):
    seen, real = [], checkpoint.read_header
    monkeypatch.setattr(checkpoint, "read_header", lambda path: seen.append(path) or real(path))
    with pytest.warns(UserWarning, match="no rank loads"):
        load(blanks({"c": TENSORS["c"], "d": TENSORS["d"]}), folder)
    assert seen == [folder / SECOND]


@pytest.mark.parametrize("keep", [0, 5, 8, 40, -1])
def test_truncated_shards_are_all_named(folder, keep):
    for file in (FIRST, SECOND):
        (folder / file).write_bytes((folder / file).read_bytes()[:keep])
    lines = fails(folder).splitlines()[1:]
    assert [FIRST in line for line in lines] == [True, False]
    assert SECOND in lines[1]
    assert all("cut short; fetch it again" in line for line in lines)


@pytest.mark.parametrize("file", [SECOND, INDEX, "config.json"])
def test_a_git_lfs_pointer_says_how_to_get_the_file(folder, file):
    (folder / file).write_bytes(LFS)
    assert f"{file} is a Git LFS pointer" in fails(folder)


def test_an_index_that_names_an_absent_file_or_tensor_is_an_error(folder):
    write_index(folder, c=FIRST)
    assert f"{FIRST} does not hold 'c'" in fails(folder)
    write_index(folder, c="gone.safetensors", d="x" * 255)
    assert "names files that are not there. Fetch them:\n  gone.safetensors" in fails(folder)


@pytest.mark.parametrize("name", ["x" * 256, "\xe9" * 128, "x/" * 5000])
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_name_too_long_for_a_file_is_refused(folder, name, interrupted):
    waiting = folder / ".dcp-hf-0" / "files" if interrupted else folder
    if interrupted:
        waiting.mkdir(parents=True)
        (folder / "config.json").unlink(missing_ok=True)
        (waiting.parent / "record.json").write_bytes(Record([INDEX], []).encode())
        (waiting / "config.json").write_text("{}")
    write_index(waiting, d=name)
    assert f"{INDEX} has a file name of over 255 bytes" in fails(folder)


@pytest.mark.parametrize(
    "name",
    ["../x.safetensors", "sub/../../x.safetensors", "..\\x.safetensors", "C:x", "", "a\0b", None],
)
def test_an_index_cannot_lead_out_of_its_folder(folder, name):
    save_file(TENSORS, folder.parent / "x.safetensors")
    write_index(folder, a=str(folder.parent / "x.safetensors") if name is None else name)
    assert "not inside its folder" in fails(folder)


@pytest.mark.parametrize(
    "text", ["", "[]", "{}", '{"weight_map": {}}', '{"weight_map": {"a": 1}}', "[" * 100_000]
)
def test_a_malformed_index_is_named(folder, text):
    (folder / INDEX).write_text(text)
    assert INDEX in fails(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_by_a_windows_editor_reads_the_same(folder, encoding):
    (folder / "config.json").write_text('{\r\n"_name": "é"\r\n}\r\n', encoding=encoding)
    (folder / INDEX).write_text(json.dumps({"weight_map": WEIGHT_MAP}), encoding=encoding)
    loads(folder)


def test_a_slip_in_a_hand_edited_config_is_located(folder):
    (folder / "config.json").write_text('{\n  "vocab_size": 3,\n}')
    message = fails(folder)
    assert "config.json is not valid JSON" in message
    assert "line " in message


def entry(begin, end, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


DAMAGE = {
    "overlap": (raw_file({"a": entry(0, 8), "b": entry(4, 12)}, bytes(12)), "overlap"),
    "same bytes": (raw_file({"a": entry(0, 8), "b": entry(0, 8)}, bytes(8)), "overlap"),
    "out of range": (raw_file({"a": entry(2**40, 2**40 + 8)}, bytes(8)), "out of range"),
    "negative": (raw_file({"a": entry(-8, 0)}, bytes(8)), "malformed"),
    "backwards": (raw_file({"a": entry(8, 0)}, bytes(8)), "is given -8"),
    "wrong size": (raw_file({"a": entry(0, 8, (3,))}, bytes(8)), "takes 12 bytes"),
    "fractional": (raw_file({"a": entry(0, 8, (2.0,))}, bytes(8)), "malformed"),
    "not an entry": (raw_file({"a": [1]}, b""), "malformed"),
    "trailing": (raw_file({"a": entry(0, 8)}, bytes(9)), "follow its last tensor"),
    "dtype": (raw_file({"a": entry(0, 8, dtype="F128")}, bytes(8)), "'F128'"),
    "dimensions": (raw_file({"a": entry(0, 4, [1] * 10**5)}, bytes(4)), "limit of 8 dim"),
    "huge header": ((2**62).to_bytes(8, "little") + b"{}", "limit of 100.0 MB"),
    "web page": (b"<!DOCTYPE html><html>Sign in</html>", "not a safetensors file"),
    "bad JSON": ((4).to_bytes(8, "little") + b'{"a"', "not valid JSON"),
}


@pytest.mark.parametrize(("content", "cause"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_header_names_the_file_and_the_cause(folder, content, cause):
    (folder / FIRST).write_bytes(content)
    message = fails(folder)
    assert FIRST in message
    assert cause in message


@given(st.lists(st.tuples(st.integers(0, 250), st.sampled_from(b'0189-,"[]{} \xff')), max_size=3))
def test_a_corrupted_header_reads_as_safetensors_reads_it_or_is_our_error(edits):
    content = bytearray(save(TENSORS))
    for at, byte in edits:
        content[at] = byte
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "model.safetensors"
        path.write_bytes(content)
        try:
            expected = load_file(path)
        except SafetensorError:
            with pytest.raises(Error):
                header.read_header(LocalPath(path))
        else:
            state = blanks(expected)
            load(state, path)
            assert_same(state, expected)


@pytest.mark.slow
def test_the_limits_admit_300_000_tensors_and_refuse_more_than_stated(tmp_path, monkeypatch):
    name = "model.layers.{}.mlp.experts.{}.gate_proj.weight_scale_inv".format
    entries = {name(*divmod(i, 384)): entry(8 * i, 8 * i + 8) for i in range(300_000)}
    values = torch.arange(600_000.0)
    (tmp_path / "model.safetensors").write_bytes(raw_file(entries, values.numpy().tobytes()))
    state = {name(781, 95): torch.empty(2)}

    load(state, tmp_path, HFLoadPlanner(allow_unused="*"))

    assert state[name(781, 95)].tolist() == [599_998, 599_999]
    monkeypatch.setattr(header, "MAX_TENSORS", 299_999)
    assert "300,000 tensors, over the limit" in refusal(state, tmp_path)


@pytest.mark.parametrize("file", [INDEX, "config.json"])
def test_an_enormous_json_file_is_refused_unread(folder, file):
    with (folder / file).open("wb") as sparse:
        sparse.truncate(2**36)
    assert "68.7 GB, over the limit" in fails(folder)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickles_are_never_opened_and_the_error_says_what_to_do(tmp_path):
    sprung = tmp_path / "sprung"
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(sprung)))
    assert "save_pretrained" in fails(tmp_path)
    assert "save_pretrained" in fails(tmp_path / "pytorch_model.bin")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "pytorch_model.bin"}}))
    assert "not a safetensors file" in fails(tmp_path)
    assert not sprung.exists()


def test_a_shard_that_is_no_regular_file_is_refused_without_waiting(folder):
    (folder / FIRST).unlink()
    os.mkfifo(folder / FIRST)
    assert f"{FIRST} is not a regular file" in fails(folder)


def test_names_from_a_checkpoint_cannot_drive_the_terminal(folder):
    write_index(folder, **{"\x1b[2Jx\nforged line": FIRST})
    with pytest.warns(UserWarning, match="no rank loads") as caught:
        loads(folder)
    assert any(r"\x1b[2Jx\nforged line" in str(warning.message) for warning in caught)


def test_paths_that_hold_no_checkpoint_are_explained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", pytest.fail)
    assert "holds no .safetensors file" in fails(tmp_path)
    (tmp_path / "runs").mkdir()
    for absent in (tmp_path / "gone", "runs/step-100", "./gone", "gone.safetensors", "", Path("x")):
        assert "does not exist" in fails(absent)
    assert 'revision="main"' in fails("runs/step-100")
    assert "revision is for Hub ids" in fails(tmp_path, revision="main")
    unknown = "nosuch://key:secret@bucket/model"
    for url, cause in ((unknown, "Protocol not known"), (Path(unknown), "give it as a string")):
        assert cause in fails(url)
        assert "secret" not in fails(url)
    assert "memory://gone does not exist" in fails("memory://gone")
    assert "revision is for Hub ids" in fails("memory://gone", revision="main")
    assert "storage_options is for URLs" in fails(tmp_path, storage_options={"anon": True})
    assert os.listdir(tmp_path) == ["runs"]  # noqa: PTH208


def test_metadata_describes_the_stored_tensors(folder):
    entries = HFReader(folder).read_metadata().state_dict_metadata
    described = {name: (each.size, each.properties.dtype) for name, each in entries.items()}
    assert described == {name: (tensor.shape, tensor.dtype) for name, tensor in TENSORS.items()}
    assert "e" not in entries

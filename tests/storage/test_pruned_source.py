"""A reader is one version of its checkpoint for every save, whatever becomes of the folder."""

import json
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import dcp_hf
from dcp_hf.storage import kept_source
from tests.support import fp8
from tests.support.folders import point
from tests.support.loading import assert_same, blanks, load, rewrite, stored
from tests.support.saving import INDEX, files_of, pretrained, read_json, refused, save

NORM, TOKENIZER = "model.norm.weight", b'{"model": {"vocab": {}}}'
CARRY = [NORM]


@pytest.fixture
def step(saved, tmp_path):
    folder = shutil.copytree(saved("llama").path, tmp_path / "step-1")
    (folder / "tokenizer.json").write_bytes(TOKENIZER)
    return folder


def loaded(path, like, **options):
    reader, state = dcp_hf.HFReader(path, **options), blanks(stored(like))
    dcp.load(state, storage_reader=reader)
    return reader, state


def without_norm(state):
    return {n: t for n, t in state.items() if n != NORM}, dcp_hf.HFSavePlanner(carry=CARRY)


def other_model(step, folder):
    return rewrite(step, folder, lambda tensors: tensors[NORM].add_(1), rms_norm_eps=0.5)


@pytest.mark.parametrize("loads", [True, False])
@pytest.mark.parametrize("gone", ["*", "*.safetensors", "config.json", "tokenizer.json"])
def test_a_reader_that_has_served_outlives_its_files(step, tmp_path, loads, gone):
    reader, state = loaded(step, step)
    reader = reader if loads else dcp_hf.HFReader(step)
    save(state, tmp_path / "step-2", source=reader)
    for file in step.glob(gone):
        file.unlink()
    dcp_hf.HFWriter(tmp_path).close()
    save(state, tmp_path / "step-3", source=pickle.loads(pickle.dumps(reader)))
    assert files_of(tmp_path / "step-3") == files_of(tmp_path / "step-2")
    assert (tmp_path / "step-3" / "tokenizer.json").read_bytes() == TOKENIZER


def test_a_pruned_source_serves_other_saves_and_exports(step, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader, state = loaded("step-1", step)
    list(dcp_hf.export_weights(state, source=reader))
    shutil.rmtree(step)
    assert_same(dict(*dcp_hf.export_weights(state, source=reader)), state)
    writer = dcp_hf.HFWriter("step-2", source=reader, dtype="bfloat16")
    dcp.async_save(state, storage_writer=writer, no_dist=True).result()
    assert pretrained(tmp_path / "step-2").dtype == torch.bfloat16
    assert (tmp_path / "step-2" / "tokenizer.json").read_bytes() == TOKENIZER


def test_a_writer_that_is_sent_to_another_process_leaves_the_source_kept(step, tmp_path):
    reader, state = loaded(step, step)
    pickle.dumps(dcp_hf.HFWriter(tmp_path / "step-2", source=reader))
    shutil.rmtree(step)
    writer = pickle.dumps(dcp_hf.HFWriter(tmp_path / "step-3", source=reader))
    dcp.save(state, storage_writer=pickle.loads(writer))
    assert (tmp_path / "step-3" / "tokenizer.json").read_bytes() == TOKENIZER


def test_a_pruned_source_keeps_its_quantization(saved, tmp_path):
    source, values = fp8.quantized_and_plain(saved("llama").path, tmp_path / "in", (16, 16))
    reader, state = loaded(source, values)
    save(state, tmp_path / "a", source=reader)
    save(state, tmp_path / "expected", source=source, quantize="source")
    shutil.rmtree(source)
    save(state, tmp_path / "b", source=reader, quantize="source")
    assert files_of(tmp_path / "b") == files_of(tmp_path / "expected")


@pytest.mark.parametrize("place", ["moto"], indirect=True)
def test_a_remote_source_may_be_pruned(step, tmp_path, place):
    place.upload(step)
    reader, state = loaded(place.url, step, storage_options=place.options)
    rest, planner = without_norm(state)
    save(rest, tmp_path / "a", planner, source=reader)
    place.clear()
    save(state, tmp_path / "b", source=reader)
    assert files_of(tmp_path / "b") == files_of(tmp_path / "a")


def test_tensors_cannot_be_carried_from_a_pruned_source(step, tmp_path):
    reader, state = loaded(step, step)
    rest, planner = without_norm(state)
    save(rest, tmp_path / "step-2", planner, source=reader)
    shutil.rmtree(step)
    message = refused(rest, tmp_path / "step-3", planner, source=reader)
    assert "removed or replaced" in message
    assert message.endswith(NORM)
    save(rest, tmp_path / "step-3", planner, source=tmp_path / "step-2")
    assert_same(stored(tmp_path / "step-3"), state)


def test_only_so_much_of_the_side_files_is_kept(step, tmp_path, monkeypatch):
    monkeypatch.setattr(kept_source, "MAX_SIDE_BYTES", 10_000)
    (step / "notes.txt").write_bytes(bytes(1_000_000))
    reader, state = loaded(step, step)
    save(state, tmp_path / "step-2", source=reader)
    assert (tmp_path / "step-2" / "notes.txt").stat().st_size == 1_000_000
    assert len(pickle.dumps(reader)) < 100_000
    shutil.rmtree(step)
    save(state, tmp_path / "step-3", source=reader)
    assert files_of(tmp_path / "step-3") == files_of(tmp_path / "step-2")
    for number in (2, 3):
        shutil.rmtree(tmp_path / f"step-{number}")
    assert "too large to keep" in refused(state, tmp_path / "step-4", source=reader)


def test_a_save_has_the_version_that_was_loaded_though_a_link_has_moved(step, tmp_path):
    reader, state = loaded(point(tmp_path / "latest", step), step)
    point(tmp_path / "latest", other_model(step, tmp_path / "other"))
    rest, planner = without_norm(state)
    save(rest, tmp_path / "out", planner, source=reader)
    assert_same(stored(tmp_path / "out"), state)
    assert pretrained(tmp_path / "out").config.rms_norm_eps == 1e-6


def test_a_save_has_the_commit_that_was_loaded(step, tmp_path, cache):
    cache(step, "a" * 40, "main")
    reader, state = loaded("org/tiny", step)
    cache(other_model(step, tmp_path / "other"), "b" * 40, "main")
    save(state, tmp_path / "out", source=reader)
    assert pretrained(tmp_path / "out").config.rms_norm_eps == 1e-6


@pytest.mark.parametrize("served", [True, False])
def test_another_model_in_the_same_folder_is_not_taken_for_the_source(step, tmp_path, served):
    reader, state = loaded(step, step)
    if served:
        save(state, tmp_path / "first", source=reader)
    other = other_model(step, tmp_path / "other")
    shutil.rmtree(step)
    other.rename(step)
    if served:
        save(state, tmp_path / "out", source=reader)
        assert pretrained(tmp_path / "out").config.rms_norm_eps == 1e-6
    else:
        assert "removed or replaced" in refused(state, tmp_path / "out", source=reader)


def test_a_run_may_carry_from_its_own_saves(step, tmp_path):
    """It resumes from `latest` and keeps only the last step; then it saves over that."""
    reader, state = loaded(point(latest := tmp_path / "latest", step), step)
    rest, planner = without_norm(state)
    for number in (2, 3, 4):
        save(rest, tmp_path / f"step-{number}", planner, source=reader)
        point(latest, f"step-{number}")
        shutil.rmtree(tmp_path / f"step-{number - 1}")
    for dtype in ("float64", "float32"):
        save(rest, latest, planner, source=reader, overwrite=True, dtype=dtype)
    assert_same(stored(latest), state)
    assert (latest / "tokenizer.json").read_bytes() == TOKENIZER


def test_tensors_are_still_carried_once_the_sources_config_is_edited(step, tmp_path):
    reader, state = loaded(step, step)
    edited = read_json(step / "config.json") | {"rms_norm_eps": 0.5}
    (step / "config.json").write_text(json.dumps(edited))
    rest, planner = without_norm(state)
    for name in "ab":
        save(rest, tmp_path / name, planner, source=reader)
        assert_same(stored(tmp_path / name), state)
        assert read_json(tmp_path / name / "config.json")["rms_norm_eps"] == 1e-6


def test_a_reader_that_has_loaded_nothing_follows_an_edit_of_its_folder(step, tmp_path):
    reader, state = dcp_hf.HFReader(step), stored(step)
    save(state, tmp_path / "a", source=reader)
    edited = read_json(step / "config.json") | {"rms_norm_eps": 0.5}
    (step / "config.json").write_text(json.dumps(edited))
    (step / "README.md").write_text("new")
    save(state, tmp_path / "b", source=reader)
    assert pretrained(tmp_path / "b").config.rms_norm_eps == 0.5
    assert (tmp_path / "b" / "README.md").read_text() == "new"


@pytest.mark.parametrize("pointers", [False, True])
def test_a_source_may_have_an_index_and_no_weights(step, tmp_path, pointers):
    state = {name: tensor.clone() for name, tensor in stored(step).items()}
    for file in step.glob("*.safetensors"):
        file.write_text("version https://git-lfs.github.com/spec/v1\n")
        if not pointers:
            file.unlink()
    assert (step / INDEX).exists()
    save(state, tmp_path / "out", source=step)
    load(again := blanks(state), tmp_path / "out")
    assert_same(again, state)
    assert pretrained(tmp_path / "out").config.model_type == "llama"

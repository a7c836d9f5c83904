"""Hub ids and the Hub's cache."""

import json
import shutil
import sys

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects

import dcp_hf
from harness import worlds
from tests import models
from tests.loading import assert_same, load, refusal

COMMIT, OLDER = "a" * 40, "b" * 40
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Puts a folder into an offline Hub cache, as blobs behind relative symlinks."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repo = tmp_path / "models--org--tiny"

    def add(folder, commit, ref):
        for part in ("blobs", "refs", f"snapshots/{commit}"):
            (repo / part).mkdir(parents=True, exist_ok=True)
        (repo / "refs" / ref).write_text(commit)
        for number, file in enumerate(folder.iterdir()):
            shutil.copy(file, repo / "blobs" / f"{commit}{number}")
            (repo / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{commit}{number}")
        return repo / "snapshots" / commit

    return add


def test_a_cached_repository_loads_by_id_by_revision_and_by_path(saved, cache):
    newer, older = saved("llama"), saved("qwen2", shard_size="1GB")
    cache(newer.path, COMMIT, "main")
    snapshot = cache(older.path, OLDER, "v1")
    for checkpoint, path, options in (
        (newer, "org/tiny", {}),
        (older, "org/tiny", {"revision": "v1"}),
        (older, snapshot, {}),
        (older, snapshot / "model.safetensors", {}),
    ):
        state = models.blank(checkpoint.config).state_dict()
        load(state, path, **options)
        assert_same(state, checkpoint.state)


def test_an_unknown_id_and_a_missing_client_are_explained(cache, monkeypatch):
    state = {"w": torch.empty(1)}
    assert "org/absent is not a local path, and the Hub did not" in refusal(state, "org/absent")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "install huggingface_hub" in refusal(state, "org/absent")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub: serves the folder `repo`, and records the revisions asked for."""
    repo, snapshot, revisions = tmp_path / "repo", tmp_path / COMMIT, []
    repo.mkdir()
    snapshot.mkdir()

    def download(_, revision, allow_patterns):
        revisions.append(revision)
        names = [file.name for file in repo.iterdir()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(repo / name, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return repo, snapshot, revisions


def test_only_the_indexed_files_are_fetched_and_all_from_one_commit(saved, hub):
    checkpoint, (repo, snapshot, revisions) = saved("llama"), hub
    shutil.copytree(checkpoint.path, repo, dirs_exist_ok=True)
    for extra in ("consolidated.safetensors", "pytorch_model.bin", "modeling_custom.py"):
        (repo / extra).touch()

    load(models.blank(checkpoint.config).state_dict(), "org/tiny", revision="main")

    index = json.loads((repo / "model.safetensors.index.json").read_text())
    wanted = {"config.json", "model.safetensors.index.json", *index["weight_map"].values()}
    assert {file.name for file in snapshot.iterdir()} == wanted
    assert revisions == ["main", COMMIT]


def test_a_repository_of_pickles_is_refused_without_fetching_them(hub):
    repo, snapshot, _ = hub
    (repo / "pytorch_model.bin").touch()
    assert "save_pretrained" in refusal({"w": torch.empty(1)}, "org/tiny")
    assert not list(snapshot.iterdir())


def load_by_id(config, tokens):
    from harness import cpu_megatron

    chunks = cpu_megatron.build(config, cpu_megatron.Parallel(tp=3), vocab=49_536)
    load(dcp_hf.megatron.state_dict(chunks), SMOL)
    return cpu_megatron.logits(chunks, tokens)[..., : config.vocab_size]


def test_a_published_model_loads_by_id_into_megatron(published):
    reference = transformers.AutoModelForCausalLM.from_pretrained(published(SMOL), dtype="float32")
    with torch.no_grad():
        expected = reference(models.TOKENS + 1000).logits
    for logits in worlds.run(3, load_by_id, reference.config, models.TOKENS + 1000):
        # Thirty layers deep, with logits in the tens, the order of additions shows.
        assert (logits - expected).abs().max() < 1e-5 * expected.abs().max()

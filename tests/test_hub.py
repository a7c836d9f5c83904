"""Hub ids and the Hub's cache."""

import itertools
import json
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from huggingface_hub.utils import filter_repo_objects
from safetensors import safe_open

import dcp_hf
from harness import worlds
from tests import models
from tests.loading import assert_same, blanks, load, refusal
from tests.web import served

COMMIT, OLDER = "a" * 40, "b" * 40
TOKEN = "hf_dummy_token_of_the_tests"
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
    """Stands in for the Hub: serves the folder `repo` at one commit, beside an empty cache.

    `resolved` and `downloaded` record the revisions that were asked for.
    """
    repo, snapshot = tmp_path / "org/tiny/resolve" / COMMIT, tmp_path / COMMIT
    repo.mkdir(parents=True)
    snapshot.mkdir()

    def info(_, revision, timeout):
        hub.resolved.append(revision)
        files = [SimpleNamespace(rfilename=file.name) for file in repo.iterdir()]
        return SimpleNamespace(sha=COMMIT, siblings=files)

    def download(_, revision, allow_patterns):
        hub.downloaded.append(revision)
        names = [file.name for file in repo.iterdir()]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(repo / name, snapshot)
        return str(snapshot)

    with served(tmp_path) as web:
        hub = SimpleNamespace(repo=repo, snapshot=snapshot, web=web, resolved=[], downloaded=[])
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub, "model_info", info)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_url", partial(huggingface_hub.hf_hub_url, endpoint=web.url)
        )
        yield hub


def test_an_id_that_is_not_cached_streams_from_one_commit(saved, hub, tmp_path):
    checkpoint = saved("llama")
    shutil.copytree(checkpoint.path, hub.repo, dirs_exist_ok=True)
    state = models.blank(checkpoint.config).state_dict()

    load(state, "org/tiny", revision="v1")

    assert_same(state, checkpoint.state)
    assert (hub.resolved, hub.downloaded) == (["v1"], [])
    assert all(request.headers["Range"] for request in hub.web.log)
    dcp.save(state, storage_writer=dcp_hf.HFWriter(tmp_path / "out", source="org/tiny"))
    assert (tmp_path / "out" / "generation_config.json").exists()
    assert (hub.resolved, hub.downloaded) == (["v1", None], [])


def test_a_cached_commit_is_not_streamed(saved, cache, hub):
    checkpoint = saved("llama")
    shutil.copytree(checkpoint.path, hub.repo, dirs_exist_ok=True)
    cache(checkpoint.path, COMMIT, "main")
    load(models.blank(checkpoint.config).state_dict(), "org/tiny")
    assert (hub.resolved, hub.web.log) == ([None], [])


def test_a_redirect_is_reused_until_it_expires_and_never_gets_the_token(saved, hub):
    checkpoint, signatures = saved("llama", shard_size="1GB"), itertools.count()
    shutil.copytree(checkpoint.path, hub.repo, dirs_exist_ok=True)
    state = models.blank(checkpoint.config).state_dict()
    with served(hub.repo) as store:
        hub.web.fault = lambda path: (
            path.endswith(".safetensors")
            and f"{store.url}/model.safetensors?Signature=hush{next(signatures)}"
        )
        store.fault = lambda path: 403 if path.endswith("hush0") and len(store.log) > 1 else None
        load(state, "org/tiny")
        assert_same(state, checkpoint.state)
        assert next(signatures) == 2 < len(store.log)
        assert all(TOKEN in request.headers["Authorization"] for request in hub.web.log)
        assert not any("Authorization" in request.headers for request in store.log)

        store.fault = lambda _: 403
        message = refusal(state, "org/tiny")
    assert f"hf://org/tiny@{COMMIT}/model.safetensors may not be read" in message
    assert "hush" not in message


def test_without_ranges_only_the_indexed_files_are_fetched_all_from_one_commit(saved, hub):
    checkpoint, hub.web.ranges = saved("llama"), False
    shutil.copytree(checkpoint.path, hub.repo, dirs_exist_ok=True)
    for extra in ("consolidated.safetensors", "pytorch_model.bin", "modeling_custom.py"):
        (hub.repo / extra).touch()

    load(models.blank(checkpoint.config).state_dict(), "org/tiny", revision="main")

    index = json.loads((hub.repo / "model.safetensors.index.json").read_text())
    wanted = {"config.json", "model.safetensors.index.json", *index["weight_map"].values()}
    assert {file.name for file in hub.snapshot.iterdir()} == wanted
    assert (hub.resolved, set(hub.downloaded)) == (["main"], {COMMIT})


def test_a_repository_of_pickles_is_refused_without_fetching_them(hub):
    (hub.repo / "pytorch_model.bin").touch()
    assert "save_pretrained" in refusal({"w": torch.empty(1)}, "org/tiny")
    assert not list(hub.snapshot.iterdir())


@pytest.mark.filterwarnings("ignore:The checkpoint has tensors that no rank loads")
def test_part_of_a_published_model_streams_and_leaves_no_file(published, tmp_path, monkeypatch):
    with safe_open(f"{published(SMOL)}/model.safetensors", "pt") as file:
        names = file.keys()
        expected = {name: file.get_tensor(name) for name in names if ".layers.7." in name}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        pytest.skip("HF_HUB_OFFLINE is set")
    state = blanks(expected)
    report = load(state, SMOL)
    assert_same(state, expected)
    assert report.bytes_moved == report.bytes_needed
    assert not list(tmp_path.iterdir())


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

"""Hub ids and URLs, the Hub's cache, and its quotas."""

import json
import shutil
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

import dcp_hf
from dcp_hf.storage import outages
from dcp_hf.storage.stores import hub as hub_store
from dcp_hf.storage.stores import job_cache
from harness import worlds
from tests.support import models
from tests.support.commands import as_json
from tests.support.hub import COMMIT, OLDER, TOKEN, use_hub
from tests.support.loading import assert_same, blanks, load, refusal
from tests.support.outages import TENSORS, WANTED, notices
from tests.support.saving import refused, save

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint has tensors that no rank loads")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
    assert "org/absent is not a local path, and the Hub cache" in refusal(state, "org/absent")
    assert "is not a local path" in refusal(state, "x" * 300)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "install huggingface_hub" in refusal(state, "org/absent")


@pytest.fixture
def plain(hub):
    """The Hub with `TENSORS` in one file."""
    save_file(TENSORS, hub.repo / "model.safetensors")
    return hub


def loads_wanted(path="org/tiny", **options):
    load(state := blanks(WANTED), path, **options)
    assert_same(state, WANTED)


def test_an_id_that_is_not_cached_streams_from_one_commit(saved, hub, tmp_path):
    checkpoint = saved("llama")
    shutil.copytree(checkpoint.path, hub.repo, dirs_exist_ok=True)
    state = models.blank(checkpoint.config).state_dict()

    load(state, "org/tiny", revision="v1")

    assert_same(state, checkpoint.state)
    first, *others = hub.site.log
    assert first.path.endswith("/revision/v1") and all(COMMIT in each.path for each in others)
    assert {hub.resolves(file.name) for file in hub.repo.glob("model*")} == {1}
    assert not hub.counts[403]
    dcp.save(state, storage_writer=dcp_hf.HFWriter(tmp_path / "out", source="org/tiny"))
    assert (tmp_path / "out" / "generation_config.json").exists()
    assert hub.counts["api"] == 2 and not hub.snapshot.exists()


def test_a_cached_commit_is_not_streamed(saved, cache, hub):
    checkpoint = saved("llama")
    shutil.copytree(checkpoint.path, hub.repo, dirs_exist_ok=True)
    cache(checkpoint.path, COMMIT, "main")
    load(models.blank(checkpoint.config).state_dict(), "org/tiny")
    assert hub.counts == {"api": 1}


@pytest.mark.parametrize("repo", ["org/tiny", "org/former"])
def test_an_address_is_renewed_once_when_it_expires_and_never_gets_the_token(plain, repo):
    def expire_after_the_header(path):
        plain.era = int(len(plain.cdn.log) > 2)

    plain.private, plain.cdn.fault = True, expire_after_the_header
    loads_wanted(repo)
    assert plain.resolves("model.safetensors") == 2
    assert all(TOKEN in request.headers["Authorization"] for request in plain.site.log)
    assert not any("Authorization" in request.headers for request in plain.cdn.log)

    plain.cdn.fault = lambda _: 403
    message = refusal(blanks(WANTED), repo)
    assert f"hf://{repo}@{COMMIT}/model.safetensors may not be read" in message
    assert "hush" not in message


def test_a_cdn_that_signs_only_single_ranges_serves_a_few_ranks_and_many_from_the_cache(
    plain, monkeypatch
):
    plain.signs_whole_files = False
    loads_wanted()
    assert plain.counts[403] == 2
    assert not any("Authorization" in request.headers for request in plain.cdn.log)

    plain.counts.clear()
    monkeypatch.setattr(hub_store, "world_size", lambda: 1024)
    message = refusal(blanks(WANTED), "org/tiny")
    assert "invalid range" in message and f"hf download org/tiny --revision {COMMIT}" in message
    assert plain.counts["resolvers"] == 2
    huggingface_hub.hf_hub_download("org/tiny", "model.safetensors", revision=COMMIT)
    loads_wanted()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["api", "resolvers"])
def test_a_rate_limit_is_waited_out_as_told_and_nothing_is_downloaded(
    plain, cache, tmp_path, caplog, kind
):
    # The cache has other weights under this branch's name.
    (stale := tmp_path / "stale").mkdir()
    save_file(blanks(TENSORS), stale / "model.safetensors")
    cache(stale, OLDER, "main")
    huggingface_hub.constants.HF_HUB_OFFLINE = False
    plain.limit(kind, 0.9)
    loads_wanted()
    assert plain.counts[kind] == 2 and not plain.snapshot.exists()
    assert "limits the rate of requests (HTTP 429). Waiting 1 s" in notices(caplog)[0]


@pytest.mark.parametrize("server", ["site", "cdn"])
@pytest.mark.parametrize("fault", [503, "reset"])
def test_an_outage_is_waited_out_or_reported_and_never_becomes_a_download(
    plain, monkeypatch, caplog, server, fault
):
    server, failures = getattr(plain, server), iter([fault] * 6)
    server.fault = lambda _: next(failures, None)
    loads_wanted()
    assert "The Hub is not answering" in notices(caplog)[0]

    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.1)
    server.fault = lambda _: fault
    assert ("503" if fault == 503 else "disconnected") in refusal(blanks(WANTED), "org/tiny")
    assert not plain.snapshot.exists()


def test_a_cluster_that_is_cut_off_uses_its_cache_and_says_which_commit(
    saved, cache, tmp_path, monkeypatch
):
    checkpoint = saved("llama")
    cache(checkpoint.path, OLDER, "main")
    state = models.blank(checkpoint.config).state_dict()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        use_hub(monkeypatch, f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path)
        with pytest.warns(UserWarning, match=f"from the Hub cache at commit {OLDER}"):
            load(state, "org/tiny")
        with pytest.warns(UserWarning, match="Only cached side files"):
            save(state, tmp_path / "out", source=dcp_hf.HFReader("org/tiny", revision=OLDER))
    assert_same(state, checkpoint.state)


def test_absent_private_and_gated_models_are_told_apart(plain, monkeypatch):
    state = blanks(WANTED)
    assert "does not exist or is private (HTTP 404" in refusal(state, "org/absent")
    assert "has no such revision" in refusal(state, "org/tiny", revision="v9")
    plain.gated = True
    assert f"ask for access at {plain.url}/org/tiny" in refusal(state, "org/tiny")
    plain.gated, plain.private = False, True
    monkeypatch.setenv("HF_TOKEN", "hf_revoked_token")
    message = refusal(state, "org/tiny")
    assert "refuses the token" in message and "revoked" not in message
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    assert "or is private (HTTP 401" in refusal(state, "org/tiny")
    loads_wanted("hf://org/tiny", storage_options={"token": TOKEN})


URLS = {
    "https://huggingface.co/org/tiny": "",
    "https://hf.co/org/tiny/?library=transformers#usage": "",
    "https://huggingface.co/org/tiny.git": "",
    "huggingface.co/org/tiny/tree/v1": "v1",
    "https://huggingface.co/org/tiny/tree/refs%2Fpr%2F1": "refs%2Fpr%2F1",
    "https://huggingface.co/org/tiny/blob/main/model.safetensors": "main",
    "https://huggingface.co/org/tiny/resolve/main/model.safetensors?download=true": "main",
    "https://huggingface.co/org/tiny/resolve/v1": "v1",
    "hf://org/tiny": "",
    "hf://org/tiny@refs/pr/1/model.safetensors": "refs%2Fpr%2F1",
}


@pytest.mark.parametrize(("url", "revision"), URLS.items())
def test_a_pasted_url_is_read_as_its_id_and_revision(plain, url, revision):
    loads_wanted(url)
    assert plain.site.log[0].path.partition("/revision/")[2] == revision


def test_a_url_may_name_a_subfolder_and_other_pages_name_the_id(saved, hub, tmp_path):
    checkpoint = saved("llama")
    shutil.copytree(checkpoint.path, hub.repo / "step 5")
    reader = dcp_hf.HFReader("https://huggingface.co/org/tiny/tree/main/step%205")
    dcp.load(state := models.blank(checkpoint.config).state_dict(), storage_reader=reader)
    assert_same(state, checkpoint.state)
    hub.branches.clear()
    save(state, tmp_path / "out", source=reader)
    assert (tmp_path / "out" / "generation_config.json").exists()

    for page in ("discussions/3", "blob/main/README.md"):
        assert 'give the id "org/tiny"' in refusal(state, f"https://hf.co/org/tiny/{page}")
    for url, revision in (("hf://org/tiny@v1", "main"), (f"hf://org/tiny@{COMMIT}", OLDER)):
        assert "The URL names the revision" in refusal(state, url, revision=revision)
    assert "is not a model's" in refusal(state, "https://huggingface.co/datasets/org/tiny")
    assert "does not exist" in refusal(state, f"hf://org/tiny@{COMMIT}/step 6")


def test_the_revision_flag_does_not_replace_the_one_in_a_url(cache, tmp_path):
    (folder := tmp_path / "upload").mkdir()
    for tensors, commit, branch in ((TENSORS, COMMIT, "main"), (WANTED, OLDER, "v1")):
        save_file(tensors, folder / "model.safetensors")
        cache(folder, commit, branch)
    for revision, status in ((OLDER, 1), ("v1", 1), (COMMIT, 0)):
        assert (
            as_json("diff", "hf://org/tiny@main", "org/tiny", "--revision", revision)[0] == status
        )


def test_offline_no_request_is_made_whatever_names_the_model(plain, cache, tmp_path, monkeypatch):
    (plain.repo / "config.json").write_text("{}")
    # As a program may do once huggingface_hub has been imported.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    others = ("hf://datasets/org/tiny", f"{plain.url}/datasets/org/tiny/resolve/main")
    for path in ("org/tiny", *URLS, *others):
        assert "HF_HUB_OFFLINE is set" in refusal(blanks(WANTED), path)
    assert "HF_HUB_OFFLINE is set" in refused(TENSORS, "hf://org/tiny")
    assert "`hf download org/tiny --revision v1`" in refusal(TENSORS, "hf://org/tiny@v1")
    cache(plain.repo, COMMIT, "main")
    for path in ("org/tiny", *(url for url, revision in URLS.items() if revision in ("", "main"))):
        loads_wanted(path)
    save(TENSORS, tmp_path / "out", source="org/tiny")
    assert not plain.site.log


def test_without_ranges_only_the_indexed_files_are_fetched_all_from_one_commit(saved, hub):
    checkpoint, hub.cdn.ranges = saved("llama"), False
    shutil.copytree(checkpoint.path, hub.repo, dirs_exist_ok=True)
    for extra in ("consolidated.safetensors", "pytorch_model.bin", "modeling_custom.py"):
        (hub.repo / extra).touch()

    load(state := models.blank(checkpoint.config).state_dict(), "org/tiny", revision="main")

    assert_same(state, checkpoint.state)
    index = json.loads((hub.repo / "model.safetensors.index.json").read_text())
    wanted = {"config.json", "model.safetensors.index.json", *index["weight_map"].values()}
    assert {file.name for file in hub.snapshot.iterdir()} == wanted
    assert all(COMMIT in each.path for each in hub.site.log[1:])


def test_a_repository_of_pickles_is_refused_without_fetching_them(hub):
    (hub.repo / "pytorch_model.bin").touch()
    assert "save_pretrained" in refusal({"w": torch.empty(1)}, "org/tiny")
    assert hub.counts == {"api": 1}


def use_every_way(url, tmp_path, checkpoint):
    """Rank 1 first reads the model by itself, which the other ranks must not be needed for."""
    use_hub(pytest.MonkeyPatch(), url, tmp_path)
    state = blanks(checkpoint.state)
    if dist.get_rank() == 1:
        load(state, "org/tiny", no_dist=True)
    dist.barrier()
    config, _ = dcp_hf.megatron.config("org/tiny")
    load(state := blanks(checkpoint.state), "org/tiny")
    assert_same(state, checkpoint.state)
    save(state, tmp_path / "out", source="org/tiny")
    return config.hidden_size


def test_the_requests_to_the_hub_do_not_grow_with_the_ranks(saved, hub, tmp_path):
    checkpoint = saved("llama")
    shutil.copytree(checkpoint.path, hub.repo, dirs_exist_ok=True)
    sizes = worlds.run(3, use_every_way, hub.url, tmp_path, checkpoint)
    assert sizes == [checkpoint.config.hidden_size] * 3
    # One for each time that rank 1 opened the branch.
    assert hub.counts["api"] == 4
    assert {hub.resolves(file.name) for file in hub.repo.iterdir()} == {1}


def test_a_reply_that_comes_after_another_rank_has_taken_over_is_still_shared(monkeypatch):
    """Behind a firewall that drops packets, a request takes a timeout for each of its addresses."""
    store, fetches = dist.HashStore(), []
    monkeypatch.setattr(job_cache, "_default_store", lambda: store)

    def fetch():
        fetches.append(None)
        time.sleep(0.25)
        return b"late", 60

    with ThreadPoolExecutor(16) as pool:
        ranks = [job_cache.JobCache("job") for _ in range(16)]
        found = pool.map(lambda rank: rank.get("key", fetch, timeout=0.1).value, ranks)
    assert set(found) == {b"late"} and len(fetches) < 8


def test_a_rank_takes_over_from_one_that_hangs_and_does_without_a_store_that_is_gone(monkeypatch):
    store, hanging = dist.HashStore(), threading.Event()
    monkeypatch.setattr(job_cache, "_default_store", lambda: store)

    def get(value, seconds=0):
        def fetch():
            hanging.set()
            time.sleep(seconds)
            return value, 60

        return job_cache.JobCache("job").get("key", fetch, timeout=0.1).value

    with ThreadPoolExecutor() as pool:
        pool.submit(get, b"late", 0.5)
        hanging.wait()
        assert [get(b"second"), get(b"third")] == [b"second"] * 2
    assert get(b"fourth") == b"second"
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    host = dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
    store = dist.TCPStore(*address)
    del host
    assert get(b"alone") == b"alone"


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

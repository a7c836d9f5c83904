"""Loads from URLs: S3 in moto and MinIO, GCS in its emulator, HTTP and memory."""

import json
import os
import random
import shutil
import signal
import sys
import tempfile
import tracemalloc
import uuid
import warnings
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

import dcp_hf
from dcp_hf import HFLoadPlanner, HFReader, HFWriter
from dcp_hf.engine import extents, requests
from dcp_hf.engine.read import TensorReader
from dcp_hf.storage import outages
from dcp_hf.storage.checkpoint import Checkpoint
from dcp_hf.storage.stores import generic, s3_obstore
from dcp_hf.tensors.copy import Copy
from dcp_hf.tensors.local import LocalTensors
from harness import worlds
from harness.proxy import proxied
from harness.stores import KEY, SECRET
from tests.support import models
from tests.support.algebra import read_box, shards
from tests.support.commands import as_json
from tests.support.dtensors import shard_model
from tests.support.loading import assert_same, blanks, load, refusal, stored
from tests.support.megatron_models import build, error_from_logits, weights
from tests.support.remote_loads import (
    INDEX,
    SINGLE,
    assert_a_url_serves_as_the_source_of_a_save,
    assert_an_object_replaced_during_a_load_is_an_error,
    assert_every_command_takes_a_url,
    everything_said,
    load_through_faults,
    noise,
    put_shards,
    replacing,
)
from tests.support.web import served

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint has tensors that no rank loads")


def on(*servers):
    return pytest.mark.parametrize("place", servers, indirect=True)


@pytest.fixture(params=["obstore", "s3fs"])
def s3_client(request, monkeypatch):
    pytest.importorskip(request.param)
    monkeypatch.setattr(s3_obstore, "_forked", request.param == "s3fs")
    return request.param


@pytest.fixture(autouse=True)
def brief_waits(monkeypatch):
    monkeypatch.setattr(outages, "PAUSE_SECONDS", (0.01, 0.01))
    monkeypatch.setattr(outages, "_endpoints", {})


def in_memory(folder):
    url = f"memory://{uuid.uuid4().hex}"
    fsspec.filesystem("memory").put(f"{folder}/", url, recursive=True)
    return url


def checkpoint_at(place):
    return Checkpoint(place.url, None, place.options)


def weight_requests(place):
    return [each for each in place.log() if ".safetensors" in each.path and INDEX not in each.path]


# Values


@pytest.mark.representative("moto")
def test_every_store_gives_what_safetensors_reads(saved, place):
    checkpoint = saved("qwen3_moe")
    place.upload(checkpoint.path)
    state = models.blank(checkpoint.config).state_dict()
    report = load(state, place.url, storage_options=place.options)
    assert_same(state, checkpoint.state)
    assert report.bytes_moved == report.bytes_needed == sum(t.nbytes for t in state.values())

    shard = min(checkpoint.path.glob("*.safetensors"))
    expected = {
        k: v for k, v in stored(checkpoint.path).items() if k.encode() in shard.read_bytes()
    }
    state = blanks(expected)
    load(
        state,
        f"{place.url}/{shard.name}",
        HFLoadPlanner(layout="plain"),
        storage_options=place.options,
    )
    assert_same(state, expected)


@pytest.mark.parametrize("shard_size", ["40KB", "1GB"])
def test_other_protocols_give_what_safetensors_reads(saved, tmp_path, shard_size):
    checkpoint = saved("llama", shard_size=shard_size)
    archive = shutil.make_archive(tmp_path / "model", "zip", checkpoint.path)
    with served(checkpoint.path) as web:
        for url in (
            in_memory(checkpoint.path),
            checkpoint.path.as_uri(),
            web.url,
            f"zip://::{archive}",
        ):
            state = models.blank(checkpoint.config).state_dict()
            load(state, url)
            assert_same(state, checkpoint.state)


@given(
    shard=shards(),
    dtype=st.sampled_from([torch.int64, torch.int32]),
    budget=st.sampled_from([64, 1024, 2**28]),
    max_gap=st.sampled_from([0, 40, 4096]),
    piece=st.sampled_from([3, 50, 1000]),
)
def test_any_piece_is_fetched_as_torch_would_index_it(shard, dtype, budget, max_gap, piece):
    sources, expr, window, local, expected = shard
    local = torch.empty_strided(local.shape, local.stride(), dtype=local.dtype)
    url = "memory://pieces/model.safetensors"
    fsspec.filesystem("memory").pipe_file(url, save({k: v.to(dtype) for k, v in sources.items()}))

    def in_pieces(version, pieces, answer=generic.RangeResponse):
        (body,) = pieces
        return answer(version, (body[at : at + piece] for at in range(0, len(body), piece)))

    # Thresholds are lowered so that tiny tensors take every path that large ones do.
    with (
        mock.patch.object(requests, "_MAX_GAP", max_gap),
        mock.patch.object(extents, "_MIN_RUN", 1),
        mock.patch.object(generic, "RangeResponse", in_pieces),
    ):
        copies = [Copy(*each) for each in expr.pieces(window)]
        TensorReader(Checkpoint(url), budget).fill(copies, LocalTensors.wrapping(local.fill_(-1)))

    assert torch.equal(local, expected)


def load_in_parallel(checkpoint, places):
    """Into Megatron at TP=2 x EP=2, as from disk, and into FSDP2."""
    chunks = build(checkpoint, {"tp": 2, "ep": 2})
    load(dcp_hf.megatron.state_dict(chunks), checkpoint.path)
    expected = {name: tensor.clone() for name, tensor in weights(chunks).items()}
    sharded = shard_model(models.blank(checkpoint.config), {"fsdp": 4}).state_dict()
    for place in places:
        with torch.no_grad():
            for tensor in (*weights(chunks).values(), *sharded.values()):
                tensor.fill_(torch.nan)
        load(dcp_hf.megatron.state_dict(chunks), place.url, storage_options=place.options)
        assert_same(weights(chunks), expected)
        report = load(sharded, place.url, storage_options=place.options)
        assert report.bytes_moved <= 1.05 * report.bytes_needed
        assert_same({k: v.full_tensor() for k, v in sharded.items()}, checkpoint.state)
    return error_from_logits(chunks, checkpoint)


def test_megatron_and_fsdp2_load_their_shards_from_s3_and_gcs(saved, moto, gcs):
    checkpoint = saved("qwen3_moe", num_hidden_layers=1)
    places = [root.fresh().upload(checkpoint.path) for root in (moto, gcs)]
    assert max(worlds.run(4, load_in_parallel, checkpoint, places)) < 1e-4


# Bytes, requests and memory


@on("minio")
def test_only_needed_bytes_are_fetched_but_column_shards_read_through(place):
    weight = noise(2048, 2048)
    experts = {f"expert.{number:02}": noise(64, 256, seed=number) for number in range(64)}
    place.put(SINGLE, save({"w": weight, **experts}))
    with proxied(place) as counted:
        checkpoint = checkpoint_at(counted)
        checkpoint.info("w")
        for box, most in (
            ((slice(512, 1024), slice(0, 2048)), 1),
            ((slice(0, 2048), slice(512, 1024)), 4),
        ):
            counted.reset()
            local = torch.empty(weight[box].shape)
            transfer = read_box(checkpoint, [each.start for each in box], local)
            assert torch.equal(local, weight[box])
            assert sum(each.down for each in counted.log()) == transfer.bytes_moved
            assert transfer.bytes_moved <= most * local.nbytes
            assert 1 < transfer.requests < 32

        for wanted, count in ((list(experts)[:8], 1), (list(experts)[::4], 16)):
            state = blanks({name: experts[name] for name in wanted})
            report = load(state, counted.url, storage_options=counted.options)
            assert_same(state, {name: experts[name] for name in wanted})
            assert (report.bytes_moved, report.requests) == (report.bytes_needed, count)


def test_a_short_gap_costs_no_request():
    tensors = {"a": noise(4096), "b": noise(8), "c": noise(4096)}
    fsspec.filesystem("memory").pipe_file("gap/model.safetensors", save(tensors))
    report = load(blanks({name: tensors[name] for name in "ac"}), "memory://gap")
    assert (report.requests, report.bytes_moved - report.bytes_needed) == (1, 32)


@on("moto")
def test_only_the_headers_that_are_needed_are_fetched_and_each_in_one_request(place):
    tensors = {name: noise(64, 64) for name in "abcdef"}
    put_shards(place, tensors)
    with proxied(place) as counted:
        for names, planner in (("c", None), ("bdf", HFLoadPlanner())):
            counted.reset()
            state = blanks({name: tensors[name] for name in names})
            load(state, counted.url, planner, storage_options=counted.options)
            fetched = sorted(Path(each.path).stem for each in weight_requests(counted))
            assert fetched == sorted(names * 2)
            # The listing, the config and the index.
            assert len(counted.log()) == len(fetched) + 3


@pytest.mark.parametrize("planner", [None, HFLoadPlanner()])
def test_headers_are_fetched_together(tmp_path, planner):
    tensors = {name: noise(4) for name in "abcdef"}
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    (tmp_path / INDEX).write_text(
        json.dumps({"weight_map": {n: f"{n}.safetensors" for n in tensors}})
    )
    with served(tmp_path) as web:
        # Each of these is answered only once all five have been asked for.
        web.gather(r"/[b-f]\.safetensors bytes=0-[1-9]", 5)
        load(blanks(tensors), web.url, planner)


@on("minio")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_buffers_stay_within_the_budget_and_nothing_goes_to_disk(place, dtype, monkeypatch):
    weight, budget = noise(4096, 2048), 8 << 20
    place.put(SINGLE, save({"w": weight}))
    # tracemalloc sees s3fs's buffers, but not obstore's.
    monkeypatch.setattr(s3_obstore, "_forked", True)
    monkeypatch.setattr(tempfile, "gettempdir", pytest.fail)
    checkpoint, local = checkpoint_at(place), torch.empty(4096, 1024, dtype=dtype)
    checkpoint.info("w")
    scratch, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda n, **k: scratch.append(n) or empty(n, **k))
    tracemalloc.start()
    try:
        read_box(checkpoint, (0, 1024), local, budget)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak + sum(scratch) <= budget
    assert torch.equal(local, weight[:, 1024:].to(dtype))


# Faults


def test_a_tenth_of_requests_may_fail(place):
    with proxied(place) as flaky:
        assert load_through_faults(flaky, 30, fraction=0.1)


@on("minio")
def test_listings_and_ranges_are_retried_whichever_client_reads(place, s3_client):
    with proxied(place) as flaky:
        for fault in ("503", "reset", "short"):
            only = "safetensors$" if s3_client == "obstore" else "list-type|safetensors$"
            met = load_through_faults(flaky, 2, fraction=1.0, faults=[fault], limit=1, only=only)
            assert met == {fault}


@on("minio")
def test_a_stalled_body_is_given_up_and_resumed(place, s3_client):
    weight = noise(256, 256)
    place.put(SINGLE, save({"w": weight}))
    with proxied(place) as flaky:
        options = flaky.options | {"config_kwargs": {"read_timeout": 1}}
        checkpoint, local = Checkpoint(flaky.url, None, options), torch.empty(256, 256)
        checkpoint.info("w")
        flaky.configure(fraction=1.0, faults=["stall"], limit=1, stall=3600)
        read_box(checkpoint, (0, 0), local)
    assert torch.equal(local, weight)


def test_a_web_server_is_retried_until_it_is_clear_that_it_will_not_answer(saved, monkeypatch):
    checkpoint, rng = saved("llama"), random.Random(0)
    state = models.blank(checkpoint.config).state_dict()
    with served(checkpoint.path) as web:
        web.fault = lambda _: rng.choice([503, "reset", "short", *[None] * 9])
        load(state, web.url)
        assert_same(state, checkpoint.state)
        web.fault = lambda _: 503
        monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.1)
        assert f"{web.url}/config.json cannot be read (503" in refusal(state, web.url)


def test_a_server_that_ignores_ranges_is_refused(tmp_path):
    save_file({"w": noise(1024, 1024)}, tmp_path / SINGLE)
    with served(tmp_path) as web:
        web.ranges = False
        assert "is not served by range" in refusal({"w": torch.empty(1024, 1024)}, web.url)


@pytest.mark.parametrize("rows", [64, 1, None], ids=["same size", "shorter", "removed"])
def test_an_object_replaced_during_a_load_is_an_error(place, rows):
    assert_an_object_replaced_during_a_load_is_an_error(place, rows)


def test_replacement_is_seen_in_other_stores_too(tmp_path):
    save_file({"w": noise(8)}, tmp_path / SINGLE)
    url, newer = in_memory(tmp_path), save({"w": noise(8, seed=1)})
    with replacing(lambda: fsspec.filesystem("memory").pipe_file(f"{url}/{SINGLE}", newer)):
        assert "changed while it was being loaded" in refusal({"w": torch.empty(8)}, url)
    with served(tmp_path) as web, replacing(lambda: (tmp_path / SINGLE).write_bytes(newer)):
        assert "changed while it was being loaded" in refusal({"w": torch.empty(8)}, web.url)


def load_different_versions(place):
    """Each rank reads a file of its own, and rank 1 opens the folder after both are replaced."""

    class Overtaken(HFReader):
        def set_up_storage_reader(self, metadata, *args, **kwargs):
            if dist.get_rank() == 0:
                metadata.storage_data.info("a")
                put_shards(place, {name: noise(8, seed=1) for name in "ab"})
            dist.barrier()
            super().set_up_storage_reader(metadata, *args, **kwargs)

    state = {"ab"[dist.get_rank()]: torch.zeros(8)}
    with pytest.raises(dcp.CheckpointException, match="see a different checkpoint"):
        dcp.load(state, storage_reader=Overtaken(place.url, storage_options=place.options))
    return not any(tensor.any() for tensor in state.values())


@on("moto")
def test_ranks_that_open_different_versions_load_nothing(place):
    put_shards(place, {name: noise(8) for name in "ab"})
    assert all(worlds.run(2, load_different_versions, place))


def test_403_and_404_fail_at_once_with_the_url(place):
    tensors = {name: noise(8) for name in "ab"}
    put_shards(place, tensors)
    with proxied(place, forbid=r"b\.safetensors") as guarded:
        options = {"storage_options": guarded.options}
        message = refusal(blanks(tensors), guarded.url, **options)
        assert f"{place.url}/b.safetensors may not be read (HTTP 403" in message
        # One for each client, at most.
        assert sum(each.status == 403 for each in guarded.log()) <= 2
        for absent in (f"{place.url}/gone", f"{place.url}/gone.safetensors"):
            assert f"{absent} does not exist (404)" in refusal(blanks(tensors), absent, **options)
        place.delete("a.safetensors")
        assert "Fetch them:\n  a.safetensors" in refusal(blanks(tensors), guarded.url, **options)
        guarded.configure(forbid="")
        assert "may not be read (HTTP 403" in refusal(blanks(tensors), guarded.url, **options)


@on("moto")
def test_the_right_to_list_is_not_needed(saved, place):
    checkpoint = saved("llama")
    state = models.blank(checkpoint.config).state_dict()
    # S3 then answers 403 for an absent file too.
    with proxied(place.upload(checkpoint.path), forbid=r"list-type|/model\.safetensors$") as blind:
        load(state, blind.url, storage_options=blind.options)
    assert_same(state, checkpoint.state)


# Credentials and clients


@on("minio")
def test_s3_credentials_are_used_but_never_shown(place, caplog):
    place.put(SINGLE, save({"w": noise(8)}))
    wrong, endpoint = "wrong/secret+value", {"endpoint_url": place.endpoint}
    inline = place.url.replace("://", f"://{KEY}:{{}}@")
    load({"w": torch.empty(8)}, inline.format(SECRET), storage_options=endpoint)
    for url, options in (
        (place.url, place.options | {"secret": wrong}),
        (inline.format(wrong), endpoint),
    ):
        said = everything_said(caplog, url, storage_options=options)
        assert f"{place.url}/config.json may not be read (HTTP 403" in said
        assert wrong not in said
        assert KEY not in said


def test_web_credentials_are_sent_but_never_shown(tmp_path, caplog, capsys, monkeypatch):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr(outages, "NOTICE_SECONDS", (0, 0))
    save_file({"w": noise(8)}, tmp_path / SINGLE)
    password, signature = "pass" + "-phrase", "Signature=a%2Fb%3D" + "hush"
    with served(tmp_path) as web:
        url = f"{web.url.replace('://', f'://user:{password}@')}/{SINGLE}?{signature}"
        load({"w": torch.empty(8)}, url)
        assert all(request.path.endswith(f"?{signature}") for request in web.log)
        assert all(request.headers["Authorization"].startswith("Basic ") for request in web.log)
        said = [json.dumps(as_json("inspect", url))]
        for status in (403, 404, 500):
            web.fault = lambda _, status=status: status
            said.append(everything_said(caplog, url))
        with pytest.raises(SystemExit):
            as_json("inspect", url, url)
    for text in (*said, capsys.readouterr().err):
        assert f"{web.url}/{SINGLE}" in text
        assert password not in text
        assert "hush" not in text


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_extra_says_what_to_install(scheme, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, f"{extra}fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    message = refusal({"w": torch.empty(1)}, f"{scheme}://bucket/model")
    assert f"pip install 'dcp-hf[{extra}]'" in message


@on("minio")
def test_obstore_reads_only_where_it_can_act_as_s3fs_would(place, monkeypatch):
    pytest.importorskip("obstore")
    place.put(SINGLE, save({"w": noise(8)}))

    def read_natively(**options):
        checkpoint = Checkpoint(place.url, None, options)
        checkpoint.info("w")
        store = checkpoint.folder.pinned.store
        return store._obstore is not None and not store._obstore_failures

    assert read_natively(**place.options)
    assert not read_natively(**place.options, version_aware=True)
    for name, value in place.environment.items():
        monkeypatch.setenv(name, value)
    assert read_natively(endpoint_url=place.endpoint)


def load_before_and_after_a_fork(place):
    state = {"w": torch.empty(8)}
    load(state, place.url, no_dist=True, storage_options=place.options)
    with warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            try:
                signal.alarm(50)
                read_box(checkpoint_at(place), (0,), state["w"].zero_())
            finally:
                os._exit(not torch.equal(state["w"], noise(8)))
    _, status = os.waitpid(child, 0)
    load(state, place.url, no_dist=True, storage_options=place.options)
    return status


@on("moto")
def test_a_forked_child_and_its_parent_can_both_load(place):
    place.put(SINGLE, save({"w": noise(8)}))
    assert worlds.run(1, load_before_and_after_a_fork, place, seconds=60) == [0]


# Saved folders


@on("moto", "gcs")
def test_a_url_serves_as_the_source_of_a_save(saved, place, tmp_path):
    assert_a_url_serves_as_the_source_of_a_save(saved, place, tmp_path)


def test_a_source_that_cannot_be_listed_gives_the_usual_side_files(saved, tmp_path):
    checkpoint = saved("llama")
    with served(checkpoint.path) as web, pytest.warns(UserWarning, match="cannot be listed"):
        dcp.save(checkpoint.state, storage_writer=HFWriter(tmp_path, source=web.url))
    assert (tmp_path / "generation_config.json").exists()


def test_a_swap_that_was_cut_short_gives_the_new_weights(place):
    put_shards(place, {name: noise(8) for name in "ab"})
    newer, workspace = {"a": noise(8, seed=1)}, place / ".dcp-hf-0123"
    put_shards(workspace / "files", newer)
    workspace.put("files/config.json", b'{"note": "new"}')
    record = {"version": 1, "publish": ["a.safetensors", INDEX], "remove": ["b.safetensors"]}
    workspace.put("record.json", json.dumps(record).encode())
    state = blanks(newer)
    load(state, place.url, storage_options=place.options)
    assert_same(state, newer)
    assert checkpoint_at(place).config == {"note": "new"}


@on("moto", "gcs")
def test_every_command_takes_a_url(saved, place, tmp_path, monkeypatch):
    assert_every_command_takes_a_url(saved, place, tmp_path, monkeypatch)

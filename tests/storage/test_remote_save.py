"""Saves to S3 (moto and MinIO) and GCS (an emulator), checked on what is downloaded afterwards."""

import logging
import re
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_hf
from dcp_hf.storage.stores import objects
from dcp_hf.storage.stores import store as interface
from dcp_hf.storage.stores.connection import Connection
from harness import stores, worlds
from harness.proxy import proxied
from tests.support import models
from tests.support.commits import OTHER_CONFIG, newer, views
from tests.support.dtensors import shard_model
from tests.support.hosts import cut, jobs, save_as
from tests.support.loading import load, stored
from tests.support.megatron_models import loaded
from tests.support.models import TOKENS
from tests.support.remote_saves import (
    MIB,
    assert_every_state_that_a_save_passes_through_is_safe,
    assert_holds,
    assert_the_next_save_clears_up_after_a_killed_one,
    before_each_request,
    to,
)
from tests.support.saving import INDEX, assert_stores, pretrained, read_json, refused, save

# Each rank's experts, and the column-sharded attention beside them, exceed the part minimum.
LARGE = {"num_hidden_layers": 1, "hidden_size": 1024, "head_dim": 256, "moe_intermediate_size": 320}
real_stores = pytest.mark.parametrize("place", ["minio", "gcs"], indirect=True)


def uploaded(place):
    return sum(request.up for request in place.log())


def save_sharded(kind, checkpoint, place):
    if kind == "FSDP2":
        state = shard_model(models.blank(checkpoint.config), {"fsdp": 2}).state_dict()
        load(state, checkpoint.path)
    else:
        state = dcp_hf.megatron.state_dict(loaded(checkpoint, {"tp": 2, "dp": 2, "ep": 2}))
    return save(state, **to(place, source=checkpoint.path))


@pytest.mark.parametrize(("kind", "world"), [("Megatron TP=2 x EP=2", 4), ("FSDP2", 2)])
def test_a_sharded_model_opens_in_transformers_bit_for_bit(saved, place, tmp_path, kind, world):
    checkpoint = saved("qwen3_moe", shard_size="1GB", **LARGE)
    with proxied(place) as counted:
        reports = worlds.run(world, save_sharded, kind, checkpoint, counted)
        sent, log = uploaded(counted), counted.log()

    assert_holds(place, tmp_path, stored(checkpoint.path))
    assert torch.equal(pretrained(tmp_path)(TOKENS).logits, checkpoint.logits)
    size = sum(place.objects().values())
    assert size > 30 * MIB and size <= sent < 2.1 * size
    assert sum(report.bytes_moved for report in reports) == pytest.approx(sent, rel=0.01)
    parcels = {m for r in log for m in re.findall(r"staged/([0-9]+)-(.*?)\.part", r.path)}
    shards = [name for name in place.objects() if name.endswith(".safetensors")]
    assert parcels and {int(file) for _, file in parcels} <= set(range(len(shards)))


@real_stores
@pytest.mark.parametrize(
    ("dim", "shape", "staged"),
    [(None, (1500, 1024), 0), (0, (3000, 1024), 0), (0, (1000, 1024), 0.5), (1, (1500, 1024), 0.5)],
    ids=["whole", "rows above the minimum", "rows below it", "columns"],
)
def test_only_fragments_below_the_part_minimum_are_staged(place, tmp_path, dim, shape, staged):
    tensors, states = cut(dim, 2, 4, shape)
    reports = save_as(states, "ab", **to(place, memory_budget="32MiB"))

    assert_holds(place, tmp_path, tensors)
    size = sum(tensor.nbytes for tensor in tensors.values())
    assert sum(report.bytes_staged for report in reports) <= staged * size
    assert all(0.3 < (r.bytes_moved - r.bytes_staged) / size < 0.7 for r in reports)


class Parted(objects.ObjectStore):
    """Takes tiny parts, and holds them to S3's rules."""

    def __init__(self, remote, sizes):
        super().__init__(remote, 32 * MIB)
        self.part_sizes = sizes

    def begin_upload(self, name, scratch):
        return f"{scratch}/{name}"

    def put_part(self, name, upload, number, data):
        self.put(f"{upload}.{number}", data.getvalue())
        return f"{upload}.{number}"

    def complete(self, name, upload, receipts):
        *parts, last = map(self.read, receipts)
        assert all(len(part) >= self.part_sizes.least for part in parts)
        assert len(receipts) <= interface.MAX_PARTS
        assert not self.part_sizes.uniform or len(set(map(len, parts))) == 1
        self.put(name, b"".join([*parts, last]))

    def _swap(self, name, content, version):
        self.put(name, content)


@settings(max_examples=100)
@given(jobs(), st.integers(8, 600), st.integers(1, 3), st.booleans())
def test_any_cut_gives_parts_that_s3_accepts(job, least, factor, uniform):
    tensors, states, hosts, options = job
    sizes = interface.PartSizes(least, least * factor, uniform)
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        mock.patch.object(interface, "MAX_PARTS", 20),
        mock.patch("dcp_hf.dcp.writer.open_store") as opened,
    ):
        opened.return_value = Parted(Connection(f"file://{folder}"), sizes)
        save_as(states, hosts, folder, **options)
        assert_stores(Path(folder), tensors)


@pytest.mark.filterwarnings("ignore:Setting block size")
def test_a_file_of_many_parts_is_composed_in_a_tree(gcs, tmp_path):
    place, (tensors, states) = gcs.fresh(), cut(1, 2, 1, (80, 256))
    with mock.patch.multiple(objects, MIN_PART=1024, _BEST_PART=1024), proxied(place) as counted:
        save_as(states, "ab", **to(counted))
        assert sum("/compose" in request.path for request in counted.log()) == 4
    assert_holds(place, tmp_path, tensors)


@real_stores
def test_with_a_tenth_of_requests_failing_a_save_is_still_exact(saved, place, tmp_path):
    tensors, states = cut(1, 2, 3, (1500, 1024))
    with proxied(place, fraction=0.1, stall=0.2, seed=1) as flaky:
        for _ in range(2):
            save_as(states, "ab", **to(flaky, overwrite=True, memory_budget="32MiB"))
        assert sum(bool(request.fault) for request in flaky.log()) > 3
    assert_holds(place, tmp_path, tensors)


@real_stores
def test_a_lost_answer_to_any_write_is_neither_a_failure_nor_litter(place, tmp_path):
    tensors, states = cut(1, 2, 2, (3000, 1024))
    # The requests that cannot simply be made twice.
    for only in (
        r"PUT.*index\.json|POST.*ifGenerationMatch",
        r"POST.*\?uploads|upload_id",
        r"POST.*(uploadId|compose)",
    ):
        with proxied(place, fraction=1, faults=("lost",), only=only, limit=1) as flaky:
            save_as(states, "ab", **to(flaky, overwrite=True, memory_budget="32MiB"))
            assert [request.fault for request in flaky.log() if request.fault] == ["lost"]
        assert place.unfinished() == []
    assert_holds(place, tmp_path, tensors)


def test_a_failed_save_leaves_the_prefix_as_it_was(place, source):
    before = {name: place.get(name) for name in place.upload(source.path).objects()}
    _, states = cut(1, 2, 3, (3000, 1024))
    states[1]["t2"].local_tensors[0].tensor[-1, -1] = 1e9
    with pytest.raises(dcp_hf.Error, match="t2 holds"):
        save_as(states, "ab", **to(place, overwrite=True, dtype="float16", config={"a": 1}))
    assert {name: place.get(name) for name in place.objects()} == before
    assert place.unfinished() == []


@pytest.mark.representative("moto")
def test_the_next_save_clears_up_after_a_killed_one(place, tmp_path):
    assert_the_next_save_clears_up_after_a_killed_one(place, tmp_path)


@real_stores
@pytest.mark.parametrize("start", ["fresh", "same", "config"])
def test_every_state_that_a_save_passes_through_is_safe(place, tmp_path, source, start):
    assert_every_state_that_a_save_passes_through_is_safe(place, tmp_path, source, start)


@real_stores
@pytest.mark.parametrize("start", ["fresh", "config"])
def test_of_two_racing_saves_at_most_one_commits(place, tmp_path, source, start):
    """The second runs whole between any two requests of the first, up to its commit."""
    config, outcomes = OTHER_CONFIG if start == "config" else {}, Counter()
    options = {"source": source.path, "overwrite": start != "fresh", "memory_budget": "1MiB"}
    for point in range(1, 100):
        here, calls, won = place / str(point), [], []
        if start != "fresh":
            here.upload(source.path)

        def intrude(here=here, calls=calls, point=point, won=won):
            calls.append(None)
            if len(calls) == point + 1:
                committed = b"checksums" in (here.get(INDEX) if INDEX in here.objects() else b"")
                won.append("late" if committed else None)
                with suppress(dcp.CheckpointException):
                    save(source.state, **to(here, config={"rival": 1}, **options))
                    won.append("old")

        with before_each_request(intrude), mock.patch.object(objects.ObjectStore, "concurrency", 1):
            try:
                dcp.async_save(
                    newer(source.state),
                    storage_writer=dcp_hf.HFWriter(**to(here, config=config, **options)),
                ).result()
                won.append("new")
            except dcp.CheckpointException:
                pass
        if "late" in won or won == ["new"]:
            break
        (winner,) = filter(None, won)
        assert views(here.download(tmp_path / str(point)), source, config) == (winner,) * 3
        folder = tmp_path / str(point)
        assert ("rival" in read_json(folder / "config.json")) == (winner == "old")
        assert len(list(folder.glob("*.safetensors"))) == 1
        outcomes[winner] += 1
    assert outcomes["old"] > 3


def test_refusals_come_at_once_and_name_the_url_but_no_secret(place, source, caplog):
    caplog.set_level(logging.INFO)
    absent = place.url.replace(stores.BUCKET, "no-such-bucket")
    message = refused(source.state, absent, storage_options=place.options)
    assert absent in message

    with proxied(place, forbid="^(PUT|POST)") as closed:
        message = refused(source.state, **to(closed))
        denied = Counter((r.method, r.path) for r in closed.log() if r.status == 403)
        # No request is repeated. The test of a store's conditions sends two together.
        assert all(count <= 1 + ("preflight" in path) for (_, path), count in denied.items())
    assert place.url in message and re.search("403|Forbidden", message)
    assert stores.SECRET not in message + caplog.text
    assert place.objects() == {}


def test_credentials_in_the_url_reach_no_file_or_report(minio, source, tmp_path):
    place = minio.fresh()
    url = place.url.replace("://", f"://{stores.KEY}:{stores.SECRET}@")
    options = {"storage_options": {"endpoint_url": place.endpoint}, "source": source.path}
    report = save(source.state, url, **options)
    texts = [str(report), refused(source.state, url, **options), *map(place.get, place.objects())]
    assert not [text for text in texts if stores.SECRET in str(text)]
    assert_holds(place, tmp_path, stored(source.path))


def test_a_url_that_has_become_a_path_is_not_taken_for_a_local_folder(
    source, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert "as a str" in refused(source.state, Path("s3://bucket/run"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("secret", ["/abcdEFGHsecret", "7/abcdEFGHsecret", "abcd/EFGH+secret"])
def test_a_secret_with_slashes_is_kept_out_of_errors(minio, source, secret):
    url = minio.fresh().url.replace("://", f"://{stores.KEY}:{secret}@")
    message = refused(source.state, url, storage_options={"endpoint_url": minio.endpoint})
    assert f"s3://{stores.BUCKET}/" in message and "EFGH" not in message


def test_any_prefix_that_can_be_read_back_is_taken_and_no_other(place, source, tmp_path):
    odd = place / "run [1] é#2"
    save(source.state, **to(odd))
    assert_holds(odd, tmp_path, source.state)
    for ending, named in [("?X-Amz-Signature=abcdef123", "query string"), ("//a", "two slashes")]:
        message = refused(source.state, place.url + ending, storage_options=place.options)
        assert named in message and "abcdef123" not in message


@real_stores
def test_an_upload_that_stalls_is_given_up_and_sent_again(place, tmp_path):
    tensors, states = cut(0, 2, 1, (3000, 1024))
    only = r"partNumber|name=.*/parts/"
    with (
        proxied(place, fraction=1, faults=("stall",), stall=600, only=only, limit=1) as slow,
        # Before the client's own limit, which applies only once the body is sent.
        mock.patch.multiple(objects, GRACE_SECONDS=3, _SLOWEST_BYTES_PER_SECOND=1e9),
        mock.patch("dcp_hf.storage.stores.connection.STALL_SECONDS", 600),
    ):
        save_as(states, "ab", **to(slow))
        assert "stall" in [request.fault for request in slow.log()]
    assert_holds(place, tmp_path, tensors)


def test_a_failure_to_tidy_up_does_not_fail_a_committed_save(minio, source, tmp_path):
    with (
        proxied(minio.fresh(), forbid=r"^DELETE|\?delete") as place,
        pytest.warns(UserWarning, match="The save is whole"),
    ):
        save(source.state, **to(place))
    assert stored(place.download(tmp_path)).keys() == source.state.keys()


def test_a_source_that_is_replaced_during_a_save_is_not_carried_from(minio, source, tmp_path):
    place, planner = minio.fresh().upload(source.path), dcp_hf.HFSavePlanner(carry="lm_head.*")
    file = read_json(source.path / INDEX)["weight_map"]["lm_head.weight"]
    planner.finish_plan = lambda plan: place.put(file, place.get(file)[:-1] + b"?") or plan
    state = {name: tensor for name, tensor in source.state.items() if name != "lm_head.weight"}
    reader = dcp_hf.HFReader(place.url, storage_options=place.options)
    assert "changed while" in refused(state, tmp_path, planner, source=reader)

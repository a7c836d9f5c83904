"""Loads from and saves to Azurite. Some of the tests for other object stores are run on it too."""

import base64
import itertools
import logging
import os
import pickle
import signal
import sys
import warnings
import weakref
from io import BytesIO
from unittest import mock

import pytest
import torch
from safetensors.torch import save as serialize

import dcp_hf
from dcp_hf.storage.locations import open_store
from dcp_hf.storage.stores import objects
from dcp_hf.storage.stores.connection import Connection
from harness import azurite, stores, worlds
from harness.proxy import proxied
from tests.support.commits import save_adapter, which_adapter
from tests.support.hosts import cut, save_as
from tests.support.loading import assert_same, blanks, load, refusal
from tests.support.remote_loads import (
    assert_a_url_serves_as_the_source_of_a_save,
    assert_an_object_replaced_during_a_load_is_an_error,
    assert_every_command_takes_a_url,
    everything_said,
    load_through_faults,
    put_shards,
)
from tests.support.remote_saves import (
    assert_every_state_that_a_save_passes_through_is_safe,
    assert_holds,
    before_each_request,
    to,
)
from tests.support.saving import INDEX, assert_stores, refused, save

PART = 16 << 10
HOST = f"{azurite.ACCOUNT}.dfs.core.windows.net"


@pytest.fixture
def place(azure):
    fresh = azure.fresh()
    yield fresh
    fresh.clear()


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(objects, "MIN_PART", PART)
    monkeypatch.setattr(objects, "_BEST_PART", PART)


def store_at(place):
    return open_store(place.url, place.options, 1 << 20)


def options(place):
    return {"storage_options": place.options}


# Saves


def test_ranks_stage_the_blocks_of_one_blob(place, small_parts, tmp_path):
    tensors, states = cut(0, 2, 1, (64, 256))
    with proxied(place) as counted:
        reports = save_as(states, "ab", **to(counted))
        paths = [r.path for r in counted.log() if r.method == "PUT" and "-of-" in r.path]
    assert_holds(place, tmp_path, tensors)
    assert all(report.bytes_moved and not report.bytes_staged for report in reports)
    assert len(paths) > 3 and ["comp=blocklist" in path for path in paths].count(True) == 1


def test_failed_and_killed_saves_leave_no_uncommitted_blocks(place, small_parts, tmp_path):
    tensors, states = cut(1, 2, 1, (64, 256))
    with (
        proxied(place, forbid="PUT.*-of-.*comp=blocklist") as closed,
        pytest.raises(dcp_hf.Error, match="HTTP 403 AuthorizationPermissionMismatch"),
    ):
        save_as(states, "ab", **to(closed))
    assert (place.objects(), place.unfinished()) == ({}, [])

    with mock.patch.object(dcp_hf.HFWriter, "finish"):
        save_as(states, "ab", **to(place))
    assert place.unfinished()
    save(tensors, **to(place))
    assert_holds(place, tmp_path, tensors)


def test_a_signature_that_may_not_delete_is_refused_only_for_an_overwrite(place, tmp_path):
    tensors = {"w": torch.randn(64, 64)}
    with proxied(place) as counted:

        def allowed(rights):
            credential = f"SharedAccessSignature={azurite.sas(rights)}"
            given = {"connection_string": azurite.connection_string(counted.port, credential)}
            return {"path": place.url, "storage_options": given, "overwrite": True}

        with pytest.warns(UserWarning, match="The save is whole"):
            save(tensors, **allowed("rwl"))
        save(tensors, **allowed("rwld"))
        counted.reset()
        assert "permission to delete (d)" in refused(tensors, **allowed("rwl"))
        assert sum(request.up for request in counted.log()) < tensors["w"].nbytes
        save(tensors, **allowed("rwld"))
    assert_holds(place, tmp_path, tensors)


def test_a_file_of_zeros_can_be_overwritten(place, tmp_path):
    place.put("model.safetensors", bytes(64))
    save(tensors := {"w": torch.randn(8)}, **to(place, overwrite=True))
    assert_holds(place, tmp_path, tensors)


def test_an_abort_spares_a_committed_blob_and_another_writers_blocks(place):
    store = store_at(place)
    first, second = store.begin_upload("file", ""), store.begin_upload("file", "")
    store.put_part("file", first, 1, BytesIO(b"first"))
    receipts = [store.put_part("file", second, 1, BytesIO(b"second"))]
    store.abort("file", first)
    store.complete("file", second, receipts)
    store.put_part("file", first, 2, BytesIO(b"late"))
    store.abort("file", first)
    store.abort("file", second)
    assert place.get("file") == b"second"


def test_a_lost_answer_to_any_write_is_neither_a_failure_nor_litter(place, small_parts, tmp_path):
    tensors, states = cut(1, 2, 1, (64, 256))
    content = tensors["t0"].numpy().tobytes()
    with proxied(place) as flaky:
        for only in (r"PUT.*index\.json", "comp=block&", "PUT.*comp=blocklist", "DELETE"):
            flaky.configure(fraction=1, faults=["lost"], only=only, limit=2)
            flaky.reset()
            save_as(states, "ab", **to(flaky, overwrite=True))
            assert "lost" in [request.fault for request in flaky.log()]
        assert_holds(place, tmp_path, tensors)

        flaky.configure(fraction=1, faults=["lost"], only="PUT.*comp=blocklist", limit=1)
        store_at(flaky).create("new", len(content), lambda: [content])
    with pytest.raises(FileExistsError):
        store_at(place).create("new", len(content), lambda: [bytes(len(content))])
    assert place.get("new") == content


def test_every_state_that_a_save_passes_through_is_safe(place, tmp_path, source):
    assert_every_state_that_a_save_passes_through_is_safe(place, tmp_path, source, "config")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_save_that_is_overtaken_just_before_its_commit_loses(place, tmp_path, overwrite):
    old, first, second = ({"w": torch.randn(8)} for _ in range(3))
    if overwrite:
        save(old, **to(place))
    swap, rivals = objects.ObjectStore.swap, [second]

    def overtaken(store, name, content, version):
        if name == INDEX and b"checksums" in content and rivals:
            save(rivals.pop(), **to(place, overwrite=overwrite))
        return swap(store, name, content, version)

    with mock.patch.object(objects.ObjectStore, "swap", overtaken):
        assert "got ahead" in refused(first, **to(place, overwrite=overwrite))
    assert_holds(place, tmp_path, second)


@pytest.mark.parametrize("size", [8, 2 * PART])
def test_a_copy_cannot_undo_the_write_of_a_save_that_has_taken_over(place, small_parts, size):
    store = store_at(place)
    store.in_flight = 1
    for point in itertools.count():
        place.put("waiting", bytes(size))
        place.put("final", b"old")
        steps = itertools.count()

        def take_over(steps=steps, point=point):
            if next(steps) == point:
                place.delete("waiting")
                place.put("final", b"later")

        with before_each_request(take_over):
            try:
                store.copy("waiting", "final", size)
            except OSError:
                assert place.get("final") == b"later"
            else:
                break
    assert point > 2 and "waiting" in place.objects() and place.get("final") == bytes(size)


def test_an_account_with_a_hierarchical_namespace_keeps_no_directory(
    place, small_parts, adapters, tmp_path
):
    tensors, states = cut(1, 2, 1, (64, 256))
    with proxied(place, quirks=["hierarchical"]) as account:
        store = store_at(account)
        store.put("model/old/deep/file", b"")
        store.remove("model/old/deep/file")
        assert store.list("model").keys() == {"old"}
        store.prune(["model/old/deep/file"])
        for _ in range(2):
            save_as(states, "ab", **to(account / "model", overwrite=True))
        for adapter in adapters:
            save_adapter(adapter, (account / "lora").url, storage_options=account.options)
        for folder in ("model", "lora"):
            assert store.list(folder).keys() == (place / folder).objects().keys()
        load(state := blanks(tensors), **to(account / "model"))
    assert_same(state, tensors)
    assert which_adapter(adapters, (place / "lora").download(tmp_path)) == 1


def test_a_file_that_data_lake_has_made_is_replaced_in_one_step(place, small_parts):
    content = torch.randn(PART).numpy().tobytes()
    place.put("final", b"old")
    place.put("waiting", content)
    with proxied(place, quirks=["hierarchical", f"data-lake:{place.key('final')}"]) as account:
        store = store_at(account)
        settings = store._filesystem.service_client._config
        with mock.patch.object(settings, "max_single_put_size", PART):
            store.copy("waiting", "final", len(content))
            assert settings.max_single_put_size == PART
        writes = [each.status for each in account.log() if each.method != "GET"]
    assert place.get("final") == content and 409 in writes and writes.count(201) == 1


def test_a_conversion_goes_to_a_container_and_back(place, source, small_parts, tmp_path):
    dcp_hf.convert(source.path, place.url, to="vllm", tp=2, storage_options=place.options)
    dcp_hf.convert(dcp_hf.HFReader(place.url, storage_options=place.options), tmp_path)
    assert_stores(tmp_path, source.state)


# Loads


def test_each_range_is_one_request(place):
    tensors = {name: torch.randn(64, 64) for name in "abc"}
    put_shards(place, tensors)
    with proxied(place) as counted:
        load(state := blanks(tensors), counted.url, dcp_hf.HFLoadPlanner(), **options(counted))
        # The listing, the config and the index, and each file's header and tensor.
        assert [request.method for request in counted.log()] == ["GET"] * 9
    assert_same(state, tensors)


@pytest.mark.filterwarnings("ignore:The checkpoint has tensors that no rank loads")
@pytest.mark.parametrize("rows", [64, 1, None], ids=["same size", "shorter", "removed"])
def test_a_blob_replaced_during_a_load_is_an_error(place, rows):
    assert_an_object_replaced_during_a_load_is_an_error(place, rows)


@pytest.mark.filterwarnings("ignore:The checkpoint has tensors that no rank loads")
def test_every_kind_of_fault_is_retried(place):
    with proxied(place) as flaky:
        for fault in ("503", "reset", "lost", "short"):
            settings = {"fraction": 1, "faults": [fault], "limit": 1, "only": "comp=list"}
            assert load_through_faults(flaky, 2, **settings) == {fault}
        assert load_through_faults(flaky, 8, fraction=0.3, faults=["503", "reset", "lost"])


def test_every_command_takes_a_url(saved, place, tmp_path, monkeypatch):
    assert_every_command_takes_a_url(saved, place, tmp_path, monkeypatch)


def test_a_url_serves_as_the_source_of_a_save(saved, place, tmp_path):
    assert_a_url_serves_as_the_source_of_a_save(saved, place, tmp_path)


def write_from_a_forked_child(place):
    (store := pickle.loads(pickle.dumps(store_at(place)))).put("parent", b"1")
    with warnings.catch_warnings(action="ignore"):
        if not (child := os.fork()):
            try:
                signal.alarm(30)
                store.put("child", store.read("parent") + b"2")
                # This is what an ordinary exit does.
                weakref.finalize._exitfunc()
            finally:
                os._exit(0)
    return os.waitpid(child, 0)[1], store.read("child")


def test_a_pickled_store_works_in_a_forked_child_which_can_then_exit(place):
    assert worlds.run(1, write_from_a_forked_child, place, seconds=60) == [(0, b"12")]


# URLs and credentials


def test_every_form_of_url_leads_to_the_same_blobs(place, tmp_path):
    tensors, odd = {"w": torch.randn(8)}, place / "run [1]+é#2 %41&a=b;c,(d)!'*:@$"
    save(tensors, **to(odd))
    assert_holds(odd, tmp_path, tensors)
    signed = azurite.connection_string(place.port, f"SharedAccessSignature={azurite.sas('r')}")
    for url, given in (
        (f"abfs://{stores.BUCKET}/{odd.prefix}/", odd.options),
        (f"abfss://{stores.BUCKET}@{HOST}/{odd.prefix}", odd.options),
        (f"az://{HOST.replace('dfs', 'blob')}/{stores.BUCKET}/{odd.prefix}", odd.options),
        # This signature does not allow a listing.
        (odd.url, {"connection_string": signed}),
    ):
        load(state := blanks(tensors), url, storage_options=given)
        assert_same(state, tensors)


def test_a_url_gives_the_account_and_a_signature_to_the_client(monkeypatch):
    """Making a client sends no request."""
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    remote = Connection("abfss://c@account.dfs.core.chinacloudapi.cn/a?sv=2026-01-01&sig=hushhush")
    assert remote.label == "abfss://c@account.dfs.core.chinacloudapi.cn/a" and remote.root == "c/a"
    endpoint, _, query = remote.filesystem.service_client.url.partition("?")
    assert endpoint == "https://account.blob.core.chinacloudapi.cn/" and "sig=hushhush" in query


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("az://c@other.dfs.core.windows.net/a", f"for the account {azurite.ACCOUNT}, not other"),
        ("az://name:hushhush@c/a", "cannot hold a key"),
        ("az://c/a?versionid=hushhush", "not a shared access signature"),
        ("az://c/a/../b", "without `//`"),
        ("az://c/run./a", "ends in a dot"),
        ("AccountName=a;AccountKey=hushhush", "is an Azure connection string"),
        ("az://", "needs a container"),
    ],
)
def test_a_url_that_would_lead_elsewhere_is_refused(place, url, named):
    with pytest.raises(dcp_hf.Error, match=named) as caught:
        open_store(url, place.options, 1 << 20)
    assert "hushhush" not in str(caught.value)


def test_refusals_come_at_once_with_azures_answer_and_no_secret(place, caplog):
    caplog.set_level(logging.INFO)
    tensors, key = {"w": torch.ones(8)}, base64.b64encode(b"a key that is wrong").decode()
    place.put("model.safetensors", serialize(tensors))
    forged = azurite.sas().partition("sig=")[0] + "sig=forged%2Fsignature"
    with proxied(place) as counted:
        for url, credential, answer in (
            (counted.url, f"AccountName={azurite.ACCOUNT};AccountKey={key}", "HTTP 403 Auth"),
            (counted.url, f"SharedAccessSignature={forged}", "HTTP 403 Auth"),
            ("az://absent/run", f"SharedAccessSignature={azurite.sas()}", "404 ContainerNotFound"),
        ):
            counted.reset()
            given = {"connection_string": azurite.connection_string(counted.port, credential)}
            said = [
                everything_said(caplog, url, storage_options=given),
                refused(tensors, url, storage_options=given, overwrite=True),
            ]
            assert all(url in text and answer in text for text in said)
            assert not any(credential[-10:] in text for text in said)
            assert len(counted.log()) < 8 and {r.method for r in counted.log()} == {"GET"}
    assert not [each for each in caplog.records if str(counted.port) in each.getMessage()]
    assert [each.name for each in place._store.service.list_containers()] == [stores.BUCKET]


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "az", raising=False)
    assert "pip install 'dcp-hf[azure]'" in refusal({"w": torch.empty(1)}, "abfss://c/model")

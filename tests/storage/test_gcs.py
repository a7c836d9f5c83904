"""What a save leaves GCS to bill, and the kinds of bucket that the harness models."""

from unittest import mock

import pytest
import torch
from safetensors.torch import save as serialize

import dcp_hf
from dcp_hf.storage.locations import open_store
from dcp_hf.storage.stores import objects
from dcp_hf.storage.stores.connection import Connection
from harness.services.gcs import bill, bucket
from tests.support.commits import save_adapter, which_adapter
from tests.support.hosts import cut, save_as
from tests.support.loading import assert_same, blanks, load, refusal
from tests.support.remote_saves import assert_holds, to
from tests.support.saving import refused

KIB = 1024
pytestmark = pytest.mark.parametrize("place", ["gcs"], indirect=True)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(objects, "MIN_PART", 4 * KIB)
    monkeypatch.setattr(objects, "_BEST_PART", 4 * KIB)


def charged(place):
    """The bytes billed for each reason and each folder of the workspace, beyond bookkeeping."""
    totals = {}
    for reason, name, size in bill(place):
        if not name.endswith((".json", "/")) and size:
            key = reason, name.split("/")[-2]
            totals[key] = totals.get(key, 0) + size
    return totals


def test_only_staged_pieces_are_billed_and_only_for_soft_delete(place, tmp_path):
    tensors, states = cut(1, 2, 1, (160, 256))
    with bucket(place, "versioned", "coldline", "hierarchical", "paged") as kind:
        reports = save_as(states, "ab", **to(kind))
        assert sum("/compose" in request.path for request in kind.log()) > 2
        assert charged(kind) == {("soft-deleted", "staged"): sum(r.bytes_staged for r in reports)}
        left = [name for reason, name, _ in bill(kind) if reason in ("noncurrent", "folder")]
        assert [name for name in left if ".dcp-hf-" in name] == []
    assert_holds(place, tmp_path, tensors)


@pytest.mark.parametrize("only", ["name=.*/parts/", r"/parts/.*/compose", r"safetensors/compose"])
def test_a_lost_answer_leaves_no_second_copy(place, tmp_path, only):
    tensors, states = cut(None, 1, 1, (140, 256))
    with bucket(place, fraction=1, faults=["lost"], only=only, limit=1) as flaky:
        save_as(states, "a", **to(flaky))
        assert [request.fault for request in flaky.log() if request.fault] == ["lost"]
        assert charged(flaky) == {}
    assert_holds(place, tmp_path, tensors)


def test_a_failed_save_leaves_no_old_versions_of_its_parts(place):
    _, states = cut(0, 2, 1, (16, 256))
    with bucket(place, "versioned", forbid="/compose") as closed:
        with pytest.raises(dcp_hf.Error, match="Forbidden"):
            save_as(states, "ab", **to(closed))
        assert charged(closed).keys() - {("soft-deleted", "staged")} == {("soft-deleted", "parts")}
    assert place.objects() == {}


def test_an_adapter_is_moved_into_place_even_if_the_answer_is_lost(place, adapters, tmp_path):
    only = r"/o/\w+/adapter_model.safetensors/compose"
    with bucket(place, fraction=1, faults=["lost"], only=only, limit=1) as flaky:
        save_adapter(adapters[1], flaky.url, storage_options=flaky.options)
        assert "lost" in [request.fault for request in flaky.log()]
        assert charged(flaky) == {}
    assert which_adapter(adapters, place.download(tmp_path)) == 1


def test_a_copy_keeps_its_source_and_an_absent_source_changes_nothing(place):
    store = open_store(place.url, place.options, 1 << 20)
    place.put("a", b"weights")
    store.copy("a", "b", 7)
    with pytest.raises(FileNotFoundError):
        store.move("absent", "b", 7)
    assert (place.get("a"), place.get("b")) == (b"weights", b"weights")


@pytest.mark.parametrize("quirks", [(), ("partial",)])
def test_a_resumable_upload_goes_on_from_what_gcs_has_kept(place, monkeypatch, quirks):
    monkeypatch.setattr(objects, "_BEST_PART", 512 * KIB)
    content = torch.randn(300_000).numpy().tobytes()
    with bucket(place, *quirks, fraction=0.5, faults=["lost", "503"], only="^PUT", seed=1) as flaky:
        open_store(flaky.url, flaky.options, 1 << 30).put("file", content)
        assert any(request.fault for request in flaky.log())
        assert sum(request.method == "POST" for request in flaky.log()) == 1
    assert place.get("file") == content


@pytest.mark.parametrize(
    ("quirk", "named"),
    [("zonal", r"zonal \(Rapid\) bucket.*appendable"), ("retention", "retention policy")],
)
def test_a_bucket_that_cannot_take_a_save_is_named_before_any_weight(place, llama, quirk, named):
    # The role may do nothing but to objects.
    with bucket(place, quirk, forbid=r"/b/\w+(/storageLayout)?(\?|$)") as kind:
        with pytest.raises(dcp_hf.Error, match=named):
            raise dcp_hf.Error(refused(llama.state, **to(kind)))
        assert sum(request.up for request in kind.log()) < KIB
    assert not [name for name in place.objects() if not name.startswith(".")]


@pytest.mark.parametrize(("forbid", "right"), [("^DELETE", "delete"), ("alt=media", "get")])
def test_a_missing_right_is_named_before_any_weight(place, llama, forbid, right):
    with bucket(place, forbid=forbid) as closed:
        assert f"allow storage.objects.{right}" in refused(llama.state, **to(closed))
        assert not [each for each in closed.log() if "/parts/" in each.path]


def test_a_zonal_bucket_is_read_in_whichever_way_it_allows(place):
    tensors = {"w": torch.randn(64, 64)}
    place.put("model.safetensors", content := serialize(tensors))
    with bucket(place, "zonal") as kind:
        load(state := blanks(tensors), kind.url, storage_options=kind.options)
        assert_same(state, tensors)

        kind.configure(quirks=["zonal", "grpc-only"])
        message = refusal(blanks(tensors), kind.url, storage_options=kind.options)
        assert "zonal (Rapid) bucket" in message and "only support gRPC" in message

        # Stands in for gcsfs's gRPC client, for which there is no server here.
        client = Connection(kind.url, kind.options).filesystem
        with mock.patch.object(client, "cat_file", lambda _, start, end: content[start:end]):
            load(state := blanks(tensors), kind.url, storage_options=kind.options)
        assert_same(state, tensors)

"""Saves to and loads from SeaweedFS, which shares no code with MinIO.

Its tests are in one file so that a single worker waits for it to start.
"""

import base64
import hashlib

import pytest

from dcp_hf.storage.locations import open_store
from dcp_hf.storage.stores import s3_obstore
from harness import stores
from tests.support.hosts import cut, save_as
from tests.support.loading import blanks, refusal
from tests.support.remote_saves import (
    assert_holds,
    assert_the_next_save_clears_up_after_a_killed_one,
    to,
)
from tests.support.s3_compatible import (
    KEY,
    OLD,
    assert_a_save_notices_one_that_has_got_ahead,
    assert_every_kind_of_save_works,
    assert_loads,
    encrypted,
    read_by_obstore,
    uneven,
)
from tests.support.saving import refused, save


@pytest.fixture
def place(seaweed):
    return seaweed.fresh()


def subfolders(place):
    """SeaweedFS lists one even if no object is left in it."""
    page = place._store.client.list_objects_v2(
        Bucket=stores.BUCKET, Prefix=place.key(""), Delimiter="/"
    )
    return [each["Prefix"] for each in page.get("CommonPrefixes", ())]


def test_every_kind_of_save_works_and_leaves_no_empty_folder(place, adapters, llama, tmp_path):
    assert_every_kind_of_save_works(place, place.options, adapters, llama, tmp_path)
    assert len(subfolders(place)) == 3
    assert not [each for kind in ("model", "adapter", "vllm") for each in subfolders(place / kind)]


def test_ranks_share_an_upload_whose_parts_differ_in_size(place, tmp_path):
    tensors, states = uneven()
    reports = save_as(states, "ab", **to(place))
    assert_holds(place, tmp_path, tensors)
    assert_loads(place, tensors)
    assert not any(report.bytes_staged for report in reports)


def test_pieces_are_staged_and_cleared_away(place, tmp_path):
    tensors, states = cut(1, 2, 2, (8, 16))
    assert any(report.bytes_staged for report in save_as(states, "ab", **to(place)))
    assert_holds(place, tmp_path, tensors)
    assert subfolders(place) == []


def test_a_subfolder_goes_with_its_last_file_and_no_sooner(place):
    store = open_store(place.url, place.options, 32 << 20)
    for name in ("gone/deep/file", "kept/gone", "kept/file"):
        place.put(name, b"x")
    assert store.list().keys() == {"gone", "kept"}
    store.each(store.remove, removed := ["gone/deep/file", "kept/gone"])
    store.prune(removed)
    assert subfolders(place) == [place.key("kept/")] and place.objects() == {"kept/file": 1}


def test_the_next_save_clears_up_after_a_killed_one(place, tmp_path):
    assert_the_next_save_clears_up_after_a_killed_one(place, tmp_path)
    assert subfolders(place) == []


def test_a_save_notices_one_that_has_got_ahead(place, tmp_path):
    assert_a_save_notices_one_that_has_got_ahead(place, tmp_path)


def test_wrong_credentials_get_the_stores_answer(place):
    wrong = {"storage_options": place.options | {"secret": "not-the-secret"}}
    assert "HTTP 403 SignatureDoesNotMatch" in refused(OLD, place.url, **wrong)
    save(OLD, **to(place))
    assert "HTTP 403 SignatureDoesNotMatch" in refusal(blanks(OLD), place.url, **wrong)


@pytest.mark.parametrize("form", ["bytes", "base64"])
def test_obstore_reads_with_a_customers_key(place, monkeypatch, form):
    monkeypatch.setattr(s3_obstore, "_forked", False)
    options = encrypted()
    save(OLD, place.url, storage_options=place.options | options)
    if form == "base64":
        digest = base64.b64encode(hashlib.md5(KEY).digest()).decode()
        options = encrypted(base64.b64encode(KEY).decode())
        options["s3_additional_kwargs"]["SSECustomerKeyMD5"] = digest
    assert read_by_obstore(place, **options)
    assert "customer key" in refusal(blanks(OLD), place.url, storage_options=place.options)

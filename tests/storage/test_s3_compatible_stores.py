"""Saves and loads on stores that depart from Amazon S3, with no option that says how.

The proxy imitates each departure. What a save has stored is judged on a download of it.
"""

import base64
import re
from collections import Counter
from unittest import mock

import pytest

import dcp_hf
from dcp_hf.storage.locations import open_store
from dcp_hf.storage.stores import s3_capabilities, s3_obstore
from dcp_hf.storage.stores.connection import Connection
from dcp_hf.storage.stores.store import Needs
from harness import stores
from harness.proxy import proxied
from tests.support.commits import save_adapter, which_adapter
from tests.support.hosts import cut, save_as
from tests.support.loading import blanks, refusal
from tests.support.remote_saves import MIB, assert_holds, to
from tests.support.s3_compatible import (
    KEY,
    NEW,
    OLD,
    assert_a_save_notices_one_that_has_got_ahead,
    assert_every_kind_of_save_works,
    assert_loads,
    encrypted,
    read_by_obstore,
    uneven,
)
from tests.support.saving import assert_stores, refused, save
from tests.support.servers import require

WEIGHTS = r"^(PUT|POST) .*(\.safetensors(\?partNumber.*|\?uploadId.*)?$|/staged/)"


@pytest.fixture(scope="module")
def behind(moto):
    """`behind(*quirks, **settings)`: a fresh prefix in moto, of which no save knows anything."""
    with proxied(moto) as proxy:

        def place(*quirks, **settings):
            proxy.configure(quirks=quirks, **settings)
            proxy.reset()
            s3_capabilities._learned.clear()
            return proxy.fresh()

        yield place


def lines(place):
    return [f"{request.method} {request.path}" for request in place.log()]


def sent_weights(place):
    return [line for line in lines(place) if re.search(WEIGHTS, line)]


def contents(place):
    return {name: place.get(name) for name in place.objects()}


CONDITIONS = [
    ("bare-if-match",),
    ("quoted-if-match",),
    ("if-match=400", "if-none-match=400"),
    ("if-match=501", "if-none-match=501"),
    ("if-match=ignored", "if-none-match=ignored"),
    ("if-match=501",),
    ("if-match=ignored",),
    ("if-match=403",),
    ("if-match=412",),
]


@pytest.mark.parametrize(
    "quirks",
    [
        ("bare-if-match", "requester-pays", "no-list-uploads"),
        ("if-match=400", "if-none-match=400", "no-checksums", "needs-digest", "no-delete-objects"),
    ],
    ids=" ".join,
)
def test_every_kind_of_save_works(behind, adapters, llama, tmp_path, quirks):
    place = behind(*quirks)
    options = place.options | ({"requester_pays": True} if "requester-pays" in quirks else {})
    assert_every_kind_of_save_works(place, options, adapters, llama, tmp_path)
    assert "requester-pays" not in quirks or 403 not in [each.status for each in place.log()]


@pytest.mark.parametrize("quirks", CONDITIONS, ids=" ".join)
def test_a_write_never_replaces_a_version_that_it_has_not_seen(behind, quirks):
    place = behind(*quirks)
    store = open_store(place.url, place.options, 32 * MIB)
    with store.preflight("scratch", Needs()):
        first = store.swap("file", b"first", None)
    assert store.list()["file"].version == first
    second = store.swap("file", b"second", first)
    for stale in (None, first):
        with pytest.raises(FileExistsError):
            store.swap("file", b"third", stale)
    assert place.get("file") == b"second"
    place.delete("file")
    with pytest.raises(FileExistsError):
        store.swap("file", b"third", second)


def assert_a_swap_is_atomic(place):
    """The other write comes after any comparison that could stand in for the condition."""
    store = open_store(place.url, place.options, 32 * MIB)
    version, put = store.swap("file", b"first", None), store._put

    def overtaken(*arguments, **condition):
        place.put("file", b"another's")
        return put(*arguments, **condition)

    with mock.patch.object(store, "_put", overtaken), pytest.raises(FileExistsError):
        store.swap("file", b"second", version)
    assert place.get("file") == b"another's"


@pytest.mark.parametrize("quirk", ["bare-if-match", "quoted-if-match", "ignores-bare-if-match"])
def test_either_spelling_of_an_etag_keeps_the_write_atomic(behind, quirk):
    assert_a_swap_is_atomic(behind(quirk))


@pytest.mark.parametrize("answers", [["403"], [None, "403"], [None, "400"]], ids=str)
def test_a_refusal_that_has_passed_does_not_turn_conditions_off(behind, answers):
    """The 403 is for a prefix that may not be read, and the 400 is a gateway's fault."""
    place = behind()
    for answer in answers:
        place.configure(quirks=[f"if-match={answer}"] if answer else [])
        save(OLD, **to(place.fresh()))
    place.configure()
    assert_a_swap_is_atomic(place)


def test_a_save_notices_one_that_has_got_ahead_though_conditions_are_ignored(behind, tmp_path):
    place = behind("if-match=ignored", "if-none-match=ignored")
    assert_a_save_notices_one_that_has_got_ahead(place, tmp_path)


@pytest.mark.parametrize("answer", ["InternalError", "empty"])
def test_an_upload_is_completed_again_after_a_200_that_failed(behind, tmp_path, answer):
    (tensors, states), place = uneven(), behind(f"complete={answer}:once")
    save_as(states, "ab", **to(place))
    assert_holds(place, tmp_path, tensors)


@pytest.mark.parametrize("answer", ["InvalidPart", "NoSuchUpload", "empty"])
def test_a_200_that_did_not_complete_an_upload_is_never_taken_for_the_older_object(behind, answer):
    place = behind(f"complete={answer}")
    place.put("file", old := bytes(6 * MIB))
    store = open_store(place.url, place.options, 32 * MIB)
    with pytest.raises(OSError, match="HTTP 200 with no" if answer == "empty" else answer):
        store.put("file", b"x" * len(old))
    assert place.get("file") == old and place.unfinished() == []
    # An error that cannot pass is not waited out as if it were an outage.
    assert sum(line.startswith("POST") and "uploadId" in line for line in lines(place)) <= 3


def test_a_shard_that_was_not_completed_costs_no_checkpoint(minio):
    with proxied(minio.fresh(), quirks=["complete=InvalidPart"]) as place:
        save(OLD, **to(place))
        before = contents(place)
        assert "InvalidPart" in refused(uneven()[0], **to(place, overwrite=True))
    assert contents(place) == before and place.unfinished() == []


@pytest.mark.parametrize("answer", ["InternalError:once", "AccessDenied", "empty"])
def test_a_200_that_did_not_copy_leaves_no_stale_adapter(behind, adapters, tmp_path, answer):
    place = behind()
    save_adapter(adapters[0], place.url, storage_options=place.options)
    place.configure(quirks=[f"copy={answer}"])
    save_adapter(adapters[1], place.url, storage_options=place.options)
    assert which_adapter(adapters, place.download(tmp_path)) == 1


def test_a_copy_that_would_outlast_the_read_timeout_is_not_left_to_the_store(behind, caplog):
    place, content = behind("slow-copy"), bytes(range(256)) * (24 << 10)
    store = open_store(place.url, place.options | {"config_kwargs": {"read_timeout": 1}}, 32 * MIB)
    place.put("large", content)
    store.copy("large", "copy", len(content))
    assert place.get("copy") == content and "is not answering" not in caplog.text


def test_a_200_without_a_listing_is_not_taken_for_an_empty_folder(behind):
    save(OLD, **to(place := behind()))
    place.configure(quirks=["list=empty:once"])
    assert "holds a checkpoint" in refused(NEW, **to(place))


def test_an_expired_token_does_not_turn_conditions_off_for_later_saves(behind):
    place = behind("expired-token")
    assert "HTTP 400 ExpiredToken" in refused(OLD, **to(place))
    place.configure()
    save(OLD, **to(place))
    (capabilities,) = s3_capabilities._learned.values()
    assert len(capabilities.conditions) == 2 and "refused" not in capabilities.conditions.values()


def test_parts_are_equal_unless_the_store_is_known_not_to_need_it(behind, minio, tmp_path):
    tensors, states = uneven()
    # moto, like R2 behind a proxy, has no header that identifies it.
    save_as(states, "ab", **to(place := behind("equal-parts")))
    assert_holds(place, tmp_path / "unknown", tensors)

    with proxied(minio, quirks=["equal-parts", "cloudflare"]) as proxy:
        save_as(states, "ab", **to(place := proxy.fresh()))
        assert_holds(place, tmp_path / "cloudflare", tensors)

        proxy.configure(quirks=["equal-parts"])
        with pytest.raises(dcp_hf.Error, match=r'same length.*"fixed_upload_size": True'):
            save_as(states, "ab", **to(place := proxy.fresh()))
        assert place.objects() == {}
        save_as(
            states, "ab", place.url, storage_options=place.options | {"fixed_upload_size": True}
        )
        assert_holds(place, tmp_path / "told", tensors)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quirks": ["no-multipart"]}, "takes no multipart uploads (HTTP 501 NotImplemented"),
        ({"quirks": ["complete=AccessDenied"]}, "HTTP 403 AccessDenied"),
        ({"forbid": "list-type"}, "HTTP 403 AccessDenied"),
        ({"forbid": r"^DELETE|\?delete"}, "allow s3:DeleteObject, or name a new folder"),
    ],
    ids=["multipart", "completion", "listing", "deletion"],
)
def test_what_a_store_cannot_do_is_found_before_any_weight_is_sent(behind, settings, named):
    save(OLD, **to(place := behind()))
    place.configure(**settings)
    place.reset()
    message = refused(uneven()[0], **to(place, overwrite=True))
    assert named in message and place.url in message and not sent_weights(place)
    place.configure()
    assert_loads(place, OLD)


def test_a_conversion_learns_first_that_there_are_no_multipart_uploads(behind, llama):
    place = behind("no-multipart")
    with pytest.raises(dcp_hf.Error, match="takes no multipart uploads"):
        dcp_hf.convert(llama.path, place.url, to="vllm", storage_options=place.options)
    assert not sent_weights(place) and place.objects() == {}


def test_without_the_right_to_delete_a_new_folder_can_be_saved_to(behind):
    place = behind(forbid=r"^DELETE|\?delete")
    with pytest.warns(UserWarning, match="The save is whole"):
        save(NEW, **to(place, overwrite=True))
    assert_loads(place, NEW)


def test_only_a_save_that_reads_back_needs_the_right_to_read(behind, tmp_path):
    place = behind("if-match=403", forbid=r"^(GET|HEAD) [^?]*$")
    with pytest.raises(dcp_hf.Error, match="allow s3:GetObject"):
        save_as(cut(1, 2, 2, (8, 16))[1], "ab", **to(place))
    assert not sent_weights(place)
    save(NEW, **to(other := place.fresh()))
    assert_holds(other, tmp_path, NEW)


def test_a_store_is_tested_once_in_a_process(minio):
    def tally(log):
        return Counter("preflight" in request.path for request in log)

    s3_capabilities._learned.clear()
    with proxied(minio) as proxy:
        counts = []
        for _ in range(2):
            proxy.reset()
            save(NEW, **to(proxy.fresh()))
            counts.append(tally(proxy.log()))
    assert [each[True] for each in counts] == [3, 0] and counts[0][False] == counts[1][False]


def test_a_checksum_that_the_caller_chooses_is_the_one_that_is_sent(minio, tmp_path):
    place, tensors = minio.fresh(), uneven()[0]
    chosen = {"s3_additional_kwargs": {"ChecksumAlgorithm": "SHA256", "Metadata": {"run": "7"}}}
    save(tensors, place.url, storage_options=place.options | chosen)
    assert_holds(place, tmp_path, tensors)
    (shard,) = (name for name in place.objects() if name.endswith(".safetensors"))
    found = place._store.client.head_object(
        Bucket=stores.BUCKET, Key=place.key(shard), ChecksumMode="ENABLED"
    )
    assert found["ChecksumSHA256"] and found["Metadata"]["run"] == "7"


def test_the_variable_that_turns_checksums_off_may_be_in_capitals(behind, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "WHEN_REQUIRED")
    place = behind("no-checksums")
    open_store(place.url, place.options, 32 * MIB).put("file", b"content")
    assert [request.status for request in place.log()] == [200]


@pytest.fixture(scope="module")
def minio_tls(tmp_path_factory):
    require("minio")
    with stores.minio(certificates=tmp_path_factory.mktemp("certificates")) as root:
        yield root


def decrypted(place, folder):
    """Downloads objects that can be read with the key, and not without it."""
    client, key = place._store.client, encrypted()["s3_additional_kwargs"]
    folder.mkdir()
    for name in place.objects():
        with pytest.raises(client.exceptions.ClientError):
            place.get(name)
        answer = client.get_object(Bucket=stores.BUCKET, Key=place.key(name), **key)
        (folder / name).write_bytes(answer["Body"].read())
    return folder


def test_a_customers_key_goes_with_every_request(minio_tls, adapters, tmp_path):
    place, (tensors, states) = minio_tls.fresh(), cut(1, 2, 2, (1500, 1024))
    options = {"storage_options": place.options | encrypted()}
    save(OLD, place.url, config={"a": 1}, **options)
    save_as(states, "ab", place.url, config={"a": 2}, overwrite=True, **options)
    assert_stores(decrypted(place, tmp_path / "model"), tensors)
    assert_loads(place, tensors, **encrypted())

    place = minio_tls.fresh()
    with mock.patch("dcp_hf.storage.stores.store.Store.copy", side_effect=AssertionError):
        for adapter in adapters:
            save_adapter(adapter, place.url, **options)
    assert which_adapter(adapters, decrypted(place, tmp_path / "adapter")) == 1


def test_a_wrong_or_absent_key_gets_the_stores_answer_and_no_key_is_shown(minio_tls):
    place, wrong = minio_tls.fresh(), b"not the key that it was saved by"
    save(OLD, place.url, storage_options=place.options | encrypted())
    before = place.objects()
    for key, named in ((wrong, "HTTP 403"), (wrong[:20], "HTTP 40"), (None, "Encryption")):
        options = {"storage_options": place.options | (encrypted(key) if key else {})}
        for message in (
            refusal(blanks(OLD), place.url, **options),
            refused(NEW, place.url, overwrite=True, **options),
        ):
            assert named in message
    assert place.objects() == before

    remote = Connection(place.url, place.options | encrypted())
    echoed = f"{KEY!r} {base64.b64encode(KEY).decode()}"
    assert remote.scrub(echoed).strip("b'\"* ") == ""


def test_obstore_reads_where_the_requester_pays(behind, monkeypatch):
    monkeypatch.setattr(s3_obstore, "_forked", False)
    save(OLD, **to(place := behind()))
    place.configure(quirks=["requester-pays"])
    assert read_by_obstore(place, requester_pays=True)
    assert read_by_obstore(place, s3_additional_kwargs={"RequestPayer": "requester"})
    assert "HTTP 403" in refusal(blanks(OLD), place.url, storage_options=place.options)

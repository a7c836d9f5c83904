"""The test servers and the proxy do what the tests of remote storage rely on."""

import json
import os
import random
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException, IncompleteRead
from urllib.parse import quote

import fsspec
import pytest

from harness import worlds
from harness.proxy import FAULTS, proxied
from harness.stores import BUCKET

on_s3 = pytest.mark.parametrize("place", ["moto", "minio"], indirect=True)
on_gcs = pytest.mark.parametrize("place", ["gcs"], indirect=True)
DATA = random.Random(0).randbytes(6 << 20)


def client(place):
    return fsspec.filesystem(place.scheme, skip_instance_cache=True, **place.options)


def ask(place, method, path, body=None, timeout=30):
    """One request, with no client library to retry it."""
    with closing(HTTPConnection("127.0.0.1", place.port, timeout=timeout)) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, response.read()


def media(place, name):
    return f"/storage/v1/b/{BUCKET}/o/{quote(place.key(name), safe='')}?alt=media"


def upload(place, name):
    return f"/upload/storage/v1/b/{BUCKET}/o?uploadType=media&name={place.key(name)}"


def test_a_folder_comes_back_as_it_went(place, tmp_path):
    files = {"empty": b"", "return": b"line\r", "deep/er": DATA[:100]}
    (tmp_path / "up" / "deep").mkdir(parents=True)
    for name, data in files.items():
        (tmp_path / "up" / name).write_bytes(data)
    (place / "ab").put("neighbor", b"x")
    down = (place / "a").upload(tmp_path / "up").download(tmp_path / "down")

    assert (place / "a").objects() == {name: len(data) for name, data in files.items()}
    assert {name: (down / name).read_bytes() for name in files} == files


@on_s3
def test_unfinished_uploads_are_found_by_prefix(place):
    for name in ("a/file", "ab/file"):
        client(place).call_s3("create_multipart_upload", Bucket=BUCKET, Key=place.key(name))
    assert (place / "a").unfinished() == ["file"]
    place.clear()
    assert place.unfinished() == []


def test_real_clients_work_through_the_proxy_which_counts_their_bytes(place):
    with proxied(place) as counted:
        files = client(counted)
        with files.open(f"{counted.url}/file", "wb", block_size=5 << 20) as file:
            file.write(DATA)
        assert len(DATA) <= sum(request.up for request in counted.log()) < len(DATA) + 2000
        counted.reset()
        assert files.cat_file(f"{counted.url}/file", start=5, end=3000005) == DATA[5:3000005]
        (read,) = [request for request in counted.log() if request.range]

    assert (read.method, read.range, read.status) == ("GET", "bytes=5-3000004", 206)
    assert (read.up, read.down) == (0, 3000000)
    assert place.get("file") == DATA


def _read(place):
    return client(place).cat_file(f"{place.url}/file"), os.environ["AWS_EC2_METADATA_DISABLED"]


def test_ranks_reach_a_place_and_are_kept_from_the_metadata_service(place):
    place.put("file", b"weights")
    assert worlds.run(1, _read, place) == [(b"weights", "true")]


def test_only_matching_requests_are_forbidden(place):
    place.put("open", b"x")
    place.put("shut", b"x")
    with proxied(place, forbid="GET .*/shut") as guarded:
        assert client(guarded).cat_file(f"{guarded.url}/open") == b"x"
        with pytest.raises(OSError, match="Forbidden"):
            client(guarded).cat_file(f"{guarded.url}/shut")


@on_gcs
def test_latency_is_added(place):
    with proxied(place, latency=0.3) as slow:
        start = time.monotonic()
        assert ask(slow, "GET", media(place, "absent"))[0] == 404
        assert time.monotonic() - start >= 0.3


@on_gcs
@pytest.mark.parametrize(
    ("fault", "error", "written"),
    [
        ("reset", ConnectionError, False),
        ("lost", ConnectionError, True),
        ("short", IncompleteRead, True),
        ("stall", TimeoutError, True),
    ],
)
def test_a_fault_strikes_before_or_after_the_server_acts(place, fault, error, written):
    with proxied(place, fraction=1, faults=[fault], limit=1, stall=60) as flaky:
        with pytest.raises(error):
            ask(flaky, "POST", upload(place, "file"), b"x", timeout=2 if fault == "stall" else 30)
        assert ask(flaky, "GET", media(place, "file"))[0] == (200 if written else 404)
        assert [request.fault for request in flaky.log()] == [fault, None]


@on_gcs
def test_a_seed_decides_which_requests_fail(place):
    place.put("file", b"weights")

    def outcome():
        try:
            return ask(flaky, "GET", media(place, "file"))[0]
        except (OSError, HTTPException):
            return None

    with proxied(place) as flaky:
        runs = []
        for _ in range(2):
            flaky.configure(fraction=0.5, seed=1, stall=0)
            runs.append([outcome() for _ in range(60)])
        assert {request.fault for request in flaky.log()} == {None, *FAULTS}
    assert runs[0] == runs[1]
    assert 20 <= runs[0].count(200) <= 40
    assert 503 in runs[0]


@on_gcs
@pytest.mark.parametrize("size", [1, len(DATA)], ids=["one request", "resumable"])
def test_gcs_creates_an_object_only_once_if_asked(place, size):
    files = client(place)
    files.pipe_file(f"{place.url}/file", DATA[:size], mode="create", chunksize=5 << 20)
    with pytest.raises(FileExistsError):
        files.pipe_file(f"{place.url}/file", bytes(size), mode="create", chunksize=5 << 20)
    assert place.get("file") == DATA[:size]


@on_gcs
def test_gcs_refuses_a_generation_that_was_replaced(place):
    old, new = (
        json.loads(ask(place, "POST", upload(place, "file"), data)[1])["generation"]
        for data in (b"old", b"new")
    )
    for condition, status in (("generation", 404), ("ifGenerationMatch", 412)):
        assert ask(place, "GET", f"{media(place, 'file')}&{condition}={old}")[0] == status
        assert ask(place, "GET", f"{media(place, 'file')}&{condition}={new}") == (200, b"new")


@on_gcs
def test_gcs_composes_at_most_32_objects(place):
    place.put("part", b"x")
    client(place).merge(f"{place.url}/whole", [f"{place.url}/part"] * 32)
    with pytest.raises(Exception, match="32"):
        client(place).merge(f"{place.url}/whole", [f"{place.url}/part"] * 33)
    assert place.get("whole") == b"x" * 32

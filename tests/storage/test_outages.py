"""Loads, saves and commands while a store is down. The waits are shortened, and nothing else."""

import re
import signal
import socket
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from types import SimpleNamespace

import fsspec
import pytest
import torch.distributed.checkpoint as dcp
from google.auth.credentials import Credentials
from google.auth.exceptions import RefreshError
from safetensors.torch import save as serialized
from werkzeug.serving import generate_adhoc_ssl_context

import dcp_hf
from dcp_hf.storage import faults, outages
from dcp_hf.storage.stores import connection
from harness import azurite, stores
from harness.proxy import OUTAGES, proxied
from tests.support.commands import as_json
from tests.support.hosts import cut, save_as
from tests.support.loading import assert_same, blanks, load, refusal
from tests.support.outages import TENSORS, WANTED, notices
from tests.support.saving import assert_stores, refused, save
from tests.support.web import served

pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint has tensors that no rank loads")

SINGLE = "model.safetensors"


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(outages, "_endpoints", {})
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 30)
    monkeypatch.setattr(outages, "PAUSE_SECONDS", (0.02, 0.05))
    monkeypatch.setattr(outages, "NOTICE_SECONDS", (0.05, 60))
    monkeypatch.setattr(outages, "BRIEF_SECONDS", 0.1)


def on(*servers):
    return pytest.mark.parametrize("place", servers, indirect=True)


def outage(kind, seconds, only="", skip=0, fault="reset"):
    """The proxy's settings for an outage that begins with a request that matches `only`."""
    trigger = {"fraction": 1, "faults": [fault], "only": only, "skip": skip, "limit": 1}
    return trigger | {"outage": (kind, seconds)}


def to(place, **options):
    return {"path": place.url, "storage_options": place.options, **options}


@contextmanager
def web_behind_a_proxy(folder):
    (folder / SINGLE).write_bytes(serialized(TENSORS))
    with served(folder) as web, proxied(stores.Place("moto", web.server_port, 0)) as flaky:
        yield flaky


def load_through(kinds, flaky, url, options, caplog):
    for kind in kinds:
        caplog.clear()
        flaky.configure(**outage(kind, 0.4, only=r"\.safetensors", skip=3, fault="short"))
        state, started = blanks(WANTED), time.monotonic()
        load(state, url, storage_options=options)
        assert_same(state, WANTED)
        assert time.monotonic() - started > 0.4
        # This silence ends before a request has timed out.
        if kind != "silence":
            waiting, back = notices(caplog)
            assert "is not answering" in waiting and "answers again" in back


@on("minio", "gcs", "azure")
def test_a_load_waits_out_an_outage_and_says_so_once(place, caplog):
    place.put(SINGLE, serialized(TENSORS))
    with proxied(place) as flaky:
        load_through(("refused", "503"), flaky, flaky.url, flaky.options, caplog)


@pytest.mark.slow
def test_a_load_from_a_web_server_waits_out_an_outage(tmp_path, caplog):
    with web_behind_a_proxy(tmp_path) as flaky:
        load_through(OUTAGES, flaky, flaky.endpoint, None, caplog)


@on("minio", "gcs", "azure")
def test_a_save_outlasts_an_outage_that_swallows_the_answer_to_a_write(place, tmp_path):
    tensors, states = cut(1, 2, 2, (30, 16))
    moments = {"refused": "staged/", "reset": r"index\.json"}
    with proxied(place) as flaky:
        for kind, moment in moments.items():
            flaky.reset()
            flaky.configure(**outage(kind, 0.2, f"^(?=PUT|POST).*(?:{moment})", fault="lost"))
            save_as(states, "ab", **to(flaky, overwrite=True))
            assert "lost" in [request.fault for request in flaky.log()], moment
            assert_stores(place.download(tmp_path / kind), tensors)
            assert place.unfinished() == []
            assert not [name for name in place.objects() if name.startswith(".")]


@on("minio")
def test_an_async_save_and_a_command_outlast_an_outage(place, monkeypatch):
    with proxied(place, **outage("refused", 0.3)) as flaky:
        dcp.async_save(TENSORS, storage_writer=dcp_hf.HFWriter(**to(flaky))).result()
        monkeypatch.setitem(fsspec.config.conf, "s3", flaky.options)
        flaky.configure(**outage("503", 0.3, only=r"\.safetensors$"))
        assert as_json("verify", flaky.url)[0] == 0
        assert "503" in [request.fault for request in flaky.log()]


@on("minio")
@pytest.mark.parametrize(("kind", "answer"), [("503", "HTTP 503"), ("silence", "imeout")])
def test_a_longer_outage_is_waited_for_only_once_and_loses_nothing(
    place, tmp_path, monkeypatch, kind, answer
):
    save(TENSORS, **to(place))
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 1)
    monkeypatch.setattr(connection, "STALL_SECONDS", 0.5)
    waits, pause = [], outages._Attempts.next_pause

    def noted(attempts, *arguments, **options):
        waits.append((attempts._began, time.monotonic()))
        return pause(attempts, *arguments, **options)

    monkeypatch.setattr(outages._Attempts, "next_pause", noted)
    with proxied(place, **outage(kind, 600, only=r"^PUT.*\.safetensors(\?|$)")) as flaky:
        message = refused(blanks(TENSORS), **to(flaky, overwrite=True))
        flaky.configure()
        load(state := blanks(TENSORS), **to(flaky))
    assert_same(state, TENSORS)
    assert place.url in message and answer in message
    # The clean-up calls that follow are not repeated.
    assert len({began for began, _ in waits if sum(b == began for b, _ in waits) > 1}) == 1


@on("minio")
def test_the_next_call_waits_again_after_a_failure_or_ctrl_c(place, monkeypatch):
    with proxied(place, **outage("503", 600)) as flaky:
        with monkeypatch.context() as patch:
            patch.setattr(outages, "PATIENCE_SECONDS", 0.05)
            assert "503" in refused(TENSORS, **to(flaky))
        flaky.configure(**outage("503", 0.2))
        save(TENSORS, **to(flaky))
        outages.stop_waiting()
        flaky.configure(**outage("503", 0.2))
        load(state := blanks(TENSORS), **to(flaky))
    assert_same(state, TENSORS)


@on("minio")
def test_an_upload_that_hangs_is_reported_before_it_times_out(place, monkeypatch, caplog):
    monkeypatch.setattr(outages, "NOTICE_SECONDS", (0.05, 0.2))
    with proxied(place, fraction=1, faults=["stall"], stall=0.6, only="^PUT", limit=1) as slow:
        save(WANTED, **to(slow))
    assert "has finished no request for" in notices(caplog)[0]


@on("minio")
def test_ctrl_c_ends_the_waits_of_all_threads(place, caplog):
    def interrupt_when_waiting():
        while not notices(caplog):
            time.sleep(0.02)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    place.put(SINGLE, serialized(TENSORS))
    with proxied(place) as flaky:
        for only, call in (
            (r"\.safetensors", lambda: load(blanks(WANTED), **to(flaky))),
            (r"^PUT.*\.safetensors(\?|$)", lambda: save(TENSORS, **to(flaky, overwrite=True))),
        ):
            caplog.clear()
            outages._endpoints.clear()
            flaky.configure(**outage("503", 600, only, skip=3 * ("PUT" not in only)))
            threading.Thread(target=interrupt_when_waiting, daemon=True).start()
            started = time.monotonic()
            with pytest.raises((KeyboardInterrupt, dcp.CheckpointException)) as caught:
                call()
            assert "KeyboardInterrupt" in f"{caught.typename} {caught.value}"
            assert time.monotonic() - started < 10


@pytest.fixture
def name_server(monkeypatch):
    """Resolves store.test to loopback, after the failures in the list that it gives."""
    failures, resolve = [], socket.getaddrinfo

    def fake(host, *arguments, **options):
        if host in ("store.test", b"store.test") and failures:
            raise socket.gaierror(failures.pop(), "Name or service not known")
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", fake)
    monkeypatch.setenv("no_proxy", "*")
    return failures


def test_an_unknown_host_fails_at_once_unless_it_has_answered_before(name_server):
    endpoint = outages.endpoint("http://store.test")

    def resolve():
        return socket.getaddrinfo("store.test", 80)

    name_server += [socket.EAI_NONAME] * 20
    with pytest.raises(OSError, match="not known"):
        endpoint.retrying(resolve)
    # The name server is down, which says nothing about the name.
    name_server[:] = [socket.EAI_AGAIN] * 10
    assert endpoint.retrying(resolve)
    name_server += [socket.EAI_NONAME] * 10
    assert endpoint.retrying(resolve)


def refusals_from(endpoint):
    """What a load says when each client is sent to this endpoint."""
    places = (stores.Place(server, 0, 0, "model") for server in ("minio", "gcs"))
    sources = [(place.url, place.options | {"endpoint_url": endpoint}) for place in places]
    account = f"AccountName={azurite.ACCOUNT};AccountKey={azurite.KEY}"
    connection = {"connection_string": f"BlobEndpoint={endpoint}/{azurite.ACCOUNT};{account}"}
    sources.append((f"az://{stores.BUCKET}/model", connection))
    return [
        refusal(blanks(WANTED), url, storage_options=options)
        for url, options in (*sources, (endpoint, None))
    ]


@pytest.mark.slow
def test_mistakes_that_look_like_outages_are_not_waited_for(tmp_path, name_server, caplog):
    name_server += [socket.EAI_NONAME] * 1000
    for message in refusals_from("http://store.test"):
        assert "not known" in message
    with served(tmp_path, generate_adhoc_ssl_context()) as web:
        for message in refusals_from(web.url):
            assert "certificate verify failed" in message
    assert not notices(caplog)


@on("gcs")
def test_a_token_server_that_is_down_is_waited_for_and_one_that_refuses_is_not(place, caplog):
    class Renewed(Credentials):
        def refresh(self, request):
            if failures:
                raise failures.pop()
            self.token = "dummy"

    place.put(SINGLE, serialized(TENSORS))
    options = {"storage_options": place.options | {"token": (token := Renewed())}}
    failures = []
    load(blanks(WANTED), place.url, **options)
    token.token, failures = None, [RefreshError("unavailable", retryable=True)] * 30
    load(blanks(WANTED), place.url, **options)
    assert len(notices(caplog)) == 2
    token.token, failures = None, [RefreshError("invalid_grant")] * 1000
    assert "may not be read (Invalid Credentials, 401" in refusal(
        blanks(WANTED), place.url, **options
    )


@pytest.mark.slow
def test_a_port_that_never_answered_is_waited_for_with_a_hint(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(outages, "PATIENCE_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        messages = refusals_from(f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert all(re.search("(?i)connect", each) for each in messages)
    assert notices(caplog) and all("is the address right?" in each for each in notices(caplog))


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"RateLimit": '"api";r=0;t=55'}, 55),
        ({"RateLimit": '"pages";r=9;t=200, "api"; r=0; t=55', "Retry-After": "3"}, 55),
        ({"RateLimit": '"api";r=3;t=55'}, None),
        ({"Retry-After": "soon", "RateLimit": "r=0;t=nan"}, None),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
    ],
)
def test_the_wait_that_a_server_asks_for_is_read_from_either_header(headers, seconds):
    error = OSError()
    error.response = SimpleNamespace(status_code=429, headers=headers)
    assert faults.retry_after(error) == seconds


def test_a_failure_that_arrives_after_an_outage_has_ended_is_not_a_new_outage(caplog):
    endpoint, answers = outages.Endpoint("the store"), {"late": 0, "early": 0}

    def early():
        answers["early"] += 1
        if answers["early"] <= 8:
            raise ConnectionResetError

    def late():
        answers["late"] += 1
        if answers["late"] == 1:
            # The whole outage passes while this request is in flight.
            endpoint.retrying(early)
            raise ConnectionResetError

    endpoint.retrying(late)

    assert answers == {"late": 2, "early": 9}
    waiting, back = notices(caplog)
    assert "is not answering" in waiting and "answers again" in back

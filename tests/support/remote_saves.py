"""This module has the checks of saves that run against more than one kind of object store."""

from unittest import mock

import dcp_hf
from dcp_hf.storage.stores import objects
from dcp_hf.storage.stores.connection import Connection
from tests.support.commits import OTHER_CONFIG, newer, views
from tests.support.hosts import cut, save_as
from tests.support.saving import assert_stores, save

MIB = 1 << 20


def to(place, **options):
    return {"path": place.url, "storage_options": place.options, **options}


def assert_holds(place, folder, expected):
    assert_stores(place.download(folder), expected)
    assert place.unfinished() == []


def assert_the_next_save_clears_up_after_a_killed_one(place, tmp_path):
    tensors, states = cut(1, 2, 2, (3000, 1024))
    place.put("notes.txt", b"the caller's own")
    with mock.patch.object(dcp_hf.HFWriter, "finish"):
        save_as(states, "ab", **to(place))
    assert any(name.startswith(".dcp-hf-") for name in place.objects())
    assert place.unfinished() or place.server == "gcs"

    save({"a": tensors["t0"][0]}, **to(place))
    assert_holds(place, tmp_path, {"a": tensors["t0"][0]})
    assert len(place.objects()) == 4 and "notes.txt" in place.objects()


def before_each_request(action):
    """Calls `action` before each request that the product makes."""
    retrying = Connection.retrying

    def counted(self, call):
        action()
        return retrying(self, call)

    return mock.patch.object(Connection, "retrying", counted)


def assert_every_state_that_a_save_passes_through_is_safe(place, tmp_path, source, start):
    config, states = OTHER_CONFIG if start == "config" else {}, {}
    if start != "fresh":
        place.upload(source.path)

    def snapshot():
        listed = place.objects()
        key = frozenset((n, size) for n, size in listed.items() if "/" not in n or "record" in n)
        if key not in states:
            states[key] = place.download(tmp_path / str(len(states)))

    with before_each_request(snapshot), mock.patch.object(objects.ObjectStore, "concurrency", 1):
        options = {"source": source.path, "config": config, "memory_budget": "1MiB"}
        save(newer(source.state), **to(place, overwrite=True, **options))
    snapshot()

    seen = [views(folder, source, config) for folder in states.values() if folder.exists()]
    assert len(seen) > 3 and seen[-1] == ("new",) * 3
    if start != "fresh":
        assert not [each for each in seen if "error" in (each if start == "same" else each[:1])]

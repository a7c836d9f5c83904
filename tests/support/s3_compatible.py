"""This module has the checks that every S3-compatible store must pass, modeled or real."""

import hashlib
from unittest import mock

import torch

import dcp_hf
from dcp_hf.storage.stores import objects, s3
from tests.support.commits import save_adapter, which_adapter
from tests.support.hosts import cut, states_of
from tests.support.loading import assert_same, blanks, load
from tests.support.remote_saves import assert_holds, to
from tests.support.saving import INDEX, files_of, refused, save

OLD, NEW = (cut(None, 1, count, (8, 16 * count))[0] for count in (2, 3))


def assert_loads(place, expected, **options):
    state = blanks(expected)
    load(state, place.url, storage_options=place.options | options)
    assert_same(state, expected)


def uneven():
    """Returns a tensor and two ranks' rows of it, which make parts of 5.5 and 6 MiB unless parts
    must be equal.
    """
    tensors = {"w": torch.randn(2944, 1024, generator=torch.Generator().manual_seed(0))}
    rows = (slice(0, 1408), slice(1408, 2944))
    boxes = [("w", (each, slice(0, 1024)), [rank]) for rank, each in enumerate(rows)]
    return tensors, states_of(tensors, boxes, 2)


def assert_every_kind_of_save_works(place, options, adapters, llama, tmp_path):
    """Checks a first save and an overwrite, of a model and of an adapter, and a conversion."""
    model = place / "model"
    for number, state in enumerate((OLD, NEW)):
        config = {"config": {"number": number}, "overwrite": bool(number)}
        save(state, model.url, storage_options=options, **config)
        assert_holds(model, tmp_path / str(number), state)
    assert_loads(model, NEW, **options)

    for adapter in adapters:
        save_adapter(adapter, (place / "adapter").url, storage_options=options)
    assert which_adapter(adapters, (place / "adapter").download(tmp_path / "adapter")) == 1

    dcp_hf.convert(llama.path, (place / "vllm").url, to="vllm", storage_options=options)
    dcp_hf.convert(llama.path, tmp_path / "local", to="vllm")
    assert files_of((place / "vllm").download(tmp_path / "vllm")) == files_of(tmp_path / "local")
    assert not [name for name in place.objects() if "/." in name]


def assert_a_save_notices_one_that_has_got_ahead(place, tmp_path):
    """Runs a whole second save just before the first would replace the index."""
    swap, waiting = objects.ObjectStore.swap, [NEW]
    save(OLD, **to(place))

    def intrude(store, name, *arguments):
        if name == INDEX and waiting:
            save(waiting.pop(), **to(place, overwrite=True))
        return swap(store, name, *arguments)

    with mock.patch.object(objects.ObjectStore, "swap", intrude):
        assert "Another save" in refused(OLD, **to(place, overwrite=True))
    assert_holds(place, tmp_path, NEW)


KEY = hashlib.sha256(b"a customer's own key").digest()


def encrypted(key=KEY):
    return {"s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key}}


def read_by_obstore(place, **options):
    """Loads `OLD`, and fails if s3fs fetches any weights."""
    fetch = s3.S3Store._request_through_obstore

    def insisting(*arguments):
        answer = fetch(*arguments)
        assert answer
        served.append(answer)
        return answer

    served = []
    with mock.patch.object(s3.S3Store, "_request_through_obstore", insisting):
        assert_loads(place, OLD, **options)
    return bool(served)

"""This module has the checks of loads that run against more than one kind of object store."""

import json
import logging
import traceback
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save

import dcp_hf
from dcp_hf import HFReader, HFWriter
from dcp_hf.engine.scatter import ScatterReader
from harness.stores import SECRET
from tests.support.commands import as_json
from tests.support.loading import assert_same, blanks, load, refusal, stored

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def put_shards(place, tensors):
    """Puts one file for each tensor, and an index."""
    for name, tensor in tensors.items():
        place.put(f"{name}.safetensors", save({name: tensor}))
    weight_map = {name: f"{name}.safetensors" for name in tensors}
    place.put(INDEX, json.dumps({"weight_map": weight_map}).encode())


def load_through_faults(flaky, count, **settings):
    """Loads every other tensor, in a request each, and returns the faults that were met."""
    tensors = {f"w{number:02}": noise(96, 96, seed=number) for number in range(2 * count)}
    flaky.put(SINGLE, save(tensors))
    flaky.reset()
    flaky.configure(stall=0.3, seed=3, **settings)
    wanted = dict(list(tensors.items())[::2])
    state = blanks(wanted)
    load(state, flaky.url, storage_options=flaky.options)
    assert_same(state, wanted)
    return {each.fault for each in flaky.log()} - {None}


def replacing(change):
    """Makes the change after the headers have been read, and before any tensor is."""
    read = ScatterReader.read
    return mock.patch.object(ScatterReader, "read", lambda *given: (change(), read(*given)))


def assert_an_object_replaced_during_a_load_is_an_error(place, rows):
    place.put(SINGLE, save({"v": noise(64, 64), "w": noise(64, 64)}))
    newer = rows and save({"v": noise(rows, 64, seed=1), "w": noise(rows, 64, seed=1)})
    state = {"w": torch.zeros(64, 64)}
    with replacing(lambda: place.put(SINGLE, newer) if newer else place.delete(SINGLE)):
        message = refusal(state, place.url, storage_options=place.options)
    assert message.startswith(f"{place.url}/{SINGLE}")
    assert "while it was being loaded" in message
    assert not state["w"].any()


def everything_said(caplog, url, **options):
    """Returns the text of a failed load's error, tracebacks, reader and logs, apart from botocore's
    debug log.
    """
    reader = HFReader(url, **options)
    with caplog.at_level(logging.INFO), caplog.at_level(logging.DEBUG, "fsspec"):  # noqa: SIM117
        with pytest.raises(dcp.CheckpointException) as caught:
            dcp.load({"w": torch.empty(8)}, storage_reader=reader)
    error, _ = caught.value.failures[0]
    assert isinstance(error, dcp_hf.Error)
    chain = "".join(traceback.format_exception(error))
    return f"{caught.value} {chain} {error.__context__!r} {reader!r} {caplog.text}"


def assert_a_url_serves_as_the_source_of_a_save(saved, place, tmp_path):
    checkpoint = saved("llama")
    side = {"tokenizer.json": b"{}", "additional_chat_templates/tool.jinja": b"t", "py.typed": b""}
    for name, content in side.items():
        place.put(name, content)
    source = HFReader(place.upload(checkpoint.path).url, storage_options=place.options)
    state = {k: v for k, v in checkpoint.state.items() if ".layers.3." not in k}
    planner = dcp_hf.HFSavePlanner(carry=["*.layers.3.*"])

    dcp.save(state, storage_writer=HFWriter(tmp_path, source=source), planner=planner)

    assert_same(stored(tmp_path), stored(checkpoint.path))
    assert {name: (tmp_path / name).read_bytes() for name in side} == side
    assert not any(SECRET.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def assert_every_command_takes_a_url(saved, place, tmp_path, monkeypatch):
    checkpoint = saved("llama", num_hidden_layers=1)
    dcp.save(checkpoint.state, storage_writer=HFWriter(tmp_path, source=checkpoint.path))
    monkeypatch.setitem(fsspec.config.conf, place.scheme, place.options)
    url = place.upload(tmp_path).url
    for command in ("inspect", "verify"):
        assert as_json(command, url) == (0, as_json(command, tmp_path)[1] | {"path": url})
    assert as_json("diff", url, checkpoint.path)[0] == 0

    (shard,) = tmp_path.glob("*.safetensors")
    place.put(shard.name, shard.read_bytes()[:-4] + bytes(4))
    (damaged,) = as_json("verify", url)[1]["damaged"]
    assert list(as_json("diff", url, tmp_path)[1]["different"]) == [damaged]

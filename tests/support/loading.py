"""This module has shorthand for a load that should work, and for one that should not."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import dcp_hf


def load(state, path, planner=None, *, no_dist=False, **options):
    reader = dcp_hf.HFReader(path, **options)
    dcp.load(state, storage_reader=reader, planner=planner, no_dist=no_dist)
    return reader.report


def refusal(state, path, planner=None, **options):
    """Returns the message of the `dcp_hf.Error` that the load must fail with."""
    with pytest.raises(dcp.CheckpointException) as caught:
        load(state, path, planner, **options)
    error, _ = next(iter(caught.value.failures.values()))
    assert isinstance(error, dcp_hf.Error), caught.value
    return str(error)


def blanks(tensors):
    """Returns tensors like these, filled with a value that none of them holds."""
    return {name: torch.full_like(tensor, 113) for name, tensor in tensors.items()}


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def rewrite(source, folder, edit=None, **config):
    """Writes a single-file copy of a checkpoint, with its tensors and its config edited."""
    tensors = {name: tensor.clone() for name, tensor in stored(source).items()}
    if edit:
        edit(tensors)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))
    return folder

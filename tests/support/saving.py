"""This module has shorthand for saves that should work or fail, and for reading the result."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import dcp_hf
from tests.support.block_sums import block_sums, read_sections
from tests.support.loading import stored

INDEX = "model.safetensors.index.json"


def save(state, path, planner=None, *, no_dist=False, **options):
    writer = dcp_hf.HFWriter(path, **options)
    dcp.save(state, storage_writer=writer, planner=planner, no_dist=no_dist)
    return writer.report


def message_of(failure):
    error, _ = next(iter(failure.failures.values()))
    assert isinstance(error, dcp_hf.Error), failure
    return str(error)


def refused(state, path, planner=None, **options):
    """Returns the message of the `dcp_hf.Error` that the save must fail with."""
    with pytest.raises(dcp.CheckpointException) as caught:
        save(state, path, planner, **options)
    return message_of(caught.value)


def read_json(path):
    return json.loads(path.read_text())


def files_of(folder):
    """Returns the content of every file, hidden ones too, and None for each subfolder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def raw(tensor):
    return (
        tensor.detach()
        .clone(memory_format=torch.contiguous_format)
        .reshape(-1)
        .view(torch.uint8)
        .numpy()
        .tobytes()
    )


def assert_stores(folder, expected):
    """Checks with safetensors that the folder has these exact tensors, with an index and
    checksums.
    """
    found = stored(folder)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert raw(found[name]) == raw(tensor), name
    index = read_json(folder / INDEX)
    assert index["weight_map"].keys() == expected.keys()
    assert set(index["weight_map"].values()) == {f.name for f in folder.glob("*.safetensors")}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    sections = read_sections(folder / index["metadata"]["dcp_hf_checksums"])
    for name, file in index["weight_map"].items():
        kind, sums = sections[file].tensors[name]
        assert sums == block_sums(raw(expected[name]), kind), name
    assert not list(folder.glob(".*"))


def pretrained(folder, cls=transformers.AutoModelForCausalLM, **options):
    """Calls `from_pretrained`, which must find every tensor and no other."""
    model, info = cls.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model.eval()


def awkward_tensors():
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(60, 70, generator=generator)
    return {
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(0, 3),
        "int64": torch.tensor([2**62 + 1, -1]),
        "bool": torch.tensor([True, False, True]),
        "fp8": matrix[:3].to(torch.float8_e4m3fn),
        "complex": torch.complex(matrix[0], matrix[1]).conj(),
        "transposed": matrix.T,
        "every other": matrix[1::2, 3::3].double(),
        "columns": matrix[:, 5:9],
        "expanded": matrix[:1].expand(4, 70),
        "parameter": torch.nn.Parameter(matrix.bfloat16()),
        "odd bytes": torch.arange(7, dtype=torch.uint8),
        'naïve "name"/..': matrix[2].half(),
    }

"""A header's entries are checked in bulk, which must accept and refuse what safetensors does."""

import json
import random

import pytest
import safetensors
import torch
from safetensors.torch import save

from dcp_hf.errors import Error
from dcp_hf.storage.files import LocalPath
from dcp_hf.storage.header import read_header

TENSORS = {
    "a": torch.ones(2, 1),
    "b": torch.ones(2, 1),
    "empty": torch.ones(0, 3),
    "scalar": torch.tensor(1, dtype=torch.int8),
    "last": torch.ones(3, dtype=torch.bfloat16),
}
ODD = [0, 1, 2, 8, -1, 1.0, True, None, "F32", "I32", "F16", "", [], {}, [2], [-2, -1], [0, 8]]


@pytest.mark.parametrize("seed", range(4))
def test_a_changed_entry_is_judged_as_safetensors_judges_it(tmp_path, seed):
    draw, content, path, verdicts = random.Random(seed), save(TENSORS), tmp_path / "file", set()
    end = 8 + int.from_bytes(content[:8], "little")
    for _ in range(200):
        header = json.loads(content[8:end])
        holder = header[draw.choice(list(TENSORS))]
        key = draw.choice(list(holder))
        if key != "dtype" and holder[key] and draw.random() < 0.7:
            holder, key = holder[key], draw.randrange(len(holder[key]))
        holder[key] = draw.choice(ODD)
        text = json.dumps(header).encode()
        path.write_bytes(changed := len(text).to_bytes(8, "little") + text + content[end:])
        try:
            theirs = {
                n: (t["shape"], bytes(t["data"])) for n, t in safetensors.deserialize(changed)
            }
        except safetensors.SafetensorError:
            theirs = None
        try:
            ours = {
                name: (list(chunk.shape), changed[chunk.position :][: chunk.size])
                for name, chunk in read_header(LocalPath(path)).items()
            }
        except Error:
            ours = None
        assert ours == theirs, header
        verdicts.add(ours is None)
    assert verdicts == {True, False}

"""The order of tensors in a file, the text that describes them, and who writes them."""

import json
import re
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.hosts import save_as, states_of
from tests.support.saving import INDEX, assert_stores, save

names = st.lists(
    st.sampled_from(["a", "é", '"', "\\", ".", " ", "0", "1", "10", ".experts."]), min_size=1
)


@settings(max_examples=25)
@given(
    st.lists(
        names.map("".join).filter(lambda name: not re.search(r"\d{18}", name)),
        min_size=1,
        unique=True,
    )
)
def test_a_file_is_in_natural_order_and_its_text_is_what_json_would_write(names):
    def natural(name):
        return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        save({name: torch.randn(2, 3) for name in names}, folder)
        index = (Path(folder) / INDEX).read_text()
        content = next(Path(folder).glob("*.safetensors")).read_bytes()
    assert index == json.dumps(json.loads(index), indent=2) + "\n"
    text = content[8 : 8 + int.from_bytes(content[:8], "little")].decode().rstrip()
    assert text == json.dumps(header := json.loads(text), separators=(",", ":"))
    assert list(header) == ["__metadata__", *sorted(names, key=natural)]


@pytest.mark.parametrize(
    ("dim", "shards", "busiest"),
    [(0, 8, 4), (0, 2, 1), (1, 8, 1)],
    ids=["FSDP2 by experts", "HSDP by experts", "FSDP2 by rows"],
)
def test_writers_are_unequal_only_if_few_ranks_hold_the_experts(tmp_path, dim, shards, busiest):
    world, boxes = 8, []
    tensors = {f"layers.{layer}.experts": torch.randn(2, 16, 8) for layer in range(8)}
    for name, tensor in tensors.items():
        step = -(-tensor.shape[dim] // shards)
        for shard, start in enumerate(range(0, tensor.shape[dim], step)):
            box = [slice(0, size) for size in tensor.shape]
            box[dim] = slice(start, start + step)
            boxes.append((name, tuple(box), range(shard, world, shards)))
    reports = save_as(states_of(tensors, boxes, world), "a" * world, tmp_path)

    assert_stores(tmp_path, tensors)
    written = [report.bytes_moved for report in reports]
    assert max(written) * world == busiest * sum(written)

"""Values besides the model and the optimizer come back as they were, and nothing is pickled."""

import math
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load

import dcp_hf
from dcp_hf.training.values import Encoded, decode_file, encode_file, restore

_KEYS = (
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
)
_VALUES = st.recursive(
    _KEYS | st.complex_numbers(allow_nan=False),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.sets(_KEYS)
        | st.dictionaries(_KEYS | st.tuples(_KEYS), inner)
    ),
    max_leaves=12,
)


def through_file(value):
    content = bytearray(b"".join(encode_file({"value": Encoded.of("value", value)})))
    load(bytes(content))  # safetensors accepts the file.
    return restore(None, decode_file(content, "file")["value"].decode(None))


@settings(max_examples=100)
@given(_VALUES)
def test_plain_data_comes_back_equal(value):
    back = through_file(value)

    assert (back, type(back)) == (value, type(value))


@pytest.mark.parametrize(
    "value",
    [
        Counter({3: 2}),
        OrderedDict(b=1, a=2),
        deque([1, (2,)], maxlen=5),
        frozenset({"a"}),
        range(2, 9, 3),
        torch.Size([2, 3]),
        torch.bfloat16,
        torch.device("cpu"),
        Path("a b/c"),
        math.nan,
        -0.0,
        2**200,
        np.float32(0.1),
        np.float64(0.1),
        np.arange(6, dtype=">u4").reshape(2, 3).T,
        np.zeros((0, 2)),
        np.array(["ab", "ü"]),
        [torch.ones(3, dtype=torch.uint8), torch.tensor(2.5).double(), torch.empty(0, 2)],
        torch.arange(6).bfloat16().view(2, 3).T,
        torch.tensor([True, False]),
    ],
    ids=repr,
)
def test_types_are_kept(value):
    assert repr(through_file(value)) == repr(value)


def test_containers_tensors_and_objects_are_filled_in_place(tmp_path):
    def state(seed):
        generator = torch.Generator().manual_seed(seed)
        return {
            "model": torch.nn.Linear(2, 2),
            "counters": {"tokens": seed, "history": [seed] * seed},
            "average": torch.full([3], seed),
            "nested": [{"generator": generator}, torch.amp.GradScaler("cpu", 2.0**seed)],
            "epoch": seed,
        }

    saved, target = state(5), state(2)
    counters, average, (inner, scaler) = target["counters"], target["average"], target["nested"]
    with dcp_hf.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(3, saved)
        checkpoints.load(target)

    assert counters == {"tokens": 5, "history": [5] * 5}
    assert (average.tolist(), scaler.get_scale(), target["epoch"]) == ([5, 5, 5], 32, 5)
    assert inner["generator"].initial_seed() == 5


@pytest.mark.parametrize("value", [object(), print, np.array([object()]), torch.eye(2).to_sparse()])
def test_what_only_a_pickle_could_hold_is_refused_by_name_before_anything_is_written(
    tmp_path, value
):
    with (
        dcp_hf.Checkpointer(tmp_path) as checkpoints,
        pytest.raises(dcp_hf.Error, match="extra/1/x is a"),
    ):
        checkpoints.save(1, {"model": torch.nn.Linear(2, 2), "extra": [0, {"x": value}]})

    assert not list(tmp_path.iterdir())


def test_a_value_that_is_absent_or_of_another_class_is_refused_before_the_model_changes(tmp_path):
    def state(kind):
        model = torch.nn.Linear(2, 2)
        return {"model": model, "scheduler": kind(torch.optim.SGD(model.parameters()), 0.5)}

    other = state(torch.optim.lr_scheduler.LinearLR) | {"new": 1}
    before = other["model"].weight.clone()
    with dcp_hf.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, state(torch.optim.lr_scheduler.ExponentialLR) | {"old": 2})
        with pytest.raises(dcp_hf.Error, match=r"(?s)from a ExponentialLR.*\n  new"):
            checkpoints.load(other)
        assert torch.equal(other["model"].weight, before)

        checkpoints.load(other := {"model": other["model"], "scheduler": None})

    assert (other["scheduler"]["gamma"], checkpoints.report.unused) == (0.5, ["old"])

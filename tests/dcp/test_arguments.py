"""A wrong `source=`, `rename=` or path is refused by the call that is given it."""

import copy

import pytest
import torch
import transformers

import dcp_hf
from tests.support.loading import refusal
from tests.support.saving import refused
from tests.support.syncing import error_of

STATE = {"w": torch.ones(4)}
PLANNERS = [dcp_hf.HFLoadPlanner, dcp_hf.HFSavePlanner]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (torch.nn.Linear(2, 2), "not a Linear"),
        (transformers.LlamaConfig(), "config="),
        ({"vocab_size": 8}, "config="),
        (["base"], "not a list"),
        (b"base", "not a bytes"),
        (False, "not a bool"),
        ("", "is empty"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_source_that_names_no_checkpoint_is_refused_at_once(source, cause, tmp_path):
    for message in (
        error_of(dcp_hf.HFWriter, tmp_path, source=source),
        error_of(dcp_hf.HFReader, tmp_path, source=source),
        error_of(dcp_hf.export_weights, STATE, source=source),
        error_of(dcp_hf.Resharder, send=STATE, receive=STATE, source=source),
        error_of(dcp_hf.convert, tmp_path, tmp_path / "out", source=source),
    ):
        assert message.startswith("source ") and cause in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [dcp_hf.HFReader, dcp_hf.HFWriter])
@pytest.mark.parametrize("path", [None, 3, b"folder"])
def test_a_path_of_another_type_is_refused_at_once(kind, path):
    assert f"{kind.__name__}'s path must be" in error_of(kind, path)


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("rename", [{"a": "b"}, {}, "a", ("a", "b"), lambda name, value: name])
def test_a_rename_that_cannot_be_called_with_a_name_is_refused_at_once(planner, rename):
    assert "names.get(name, name)" in error_of(planner, rename=rename)


@pytest.mark.parametrize("planner", PLANNERS)
@pytest.mark.parametrize("rename", [str, str.lower, {}.get, "a.{}".format, lambda n, extra=1: n])
def test_any_callable_of_one_name_is_taken_and_can_be_copied(planner, rename):
    assert copy.deepcopy(planner(rename=rename)).rename("W") == rename("W")


def test_a_rename_that_raises_is_named_with_the_tensor(saved, tmp_path):
    checkpoint, rename = saved("llama"), {}.__getitem__
    state = {"model.norm.weight": checkpoint.state["model.norm.weight"].clone()}
    for message in (
        refusal(state, checkpoint.path, dcp_hf.HFLoadPlanner(rename=rename)),
        refused(state, tmp_path / "out", dcp_hf.HFSavePlanner(rename=rename)),
        error_of(dcp_hf.export_weights, state, planner=dcp_hf.HFSavePlanner(rename=rename)),
    ):
        assert "rename raised KeyError('model.norm.weight') for model.norm.weight" in message
    assert not (tmp_path / "out").exists()

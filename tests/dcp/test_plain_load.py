"""Plain tensors: dtypes, nesting, options and the report."""

import gc
import io
import pickle
import warnings
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.testing._internal.two_tensor import TwoTensor

from dcp_hf import Error, HFLoadPlanner, HFReader
from tests.support import models
from tests.support.loading import assert_same, blanks, load, refusal

GENERATOR = torch.Generator().manual_seed(0)
TENSORS = {
    "fc.weight": torch.randn(6, 4, generator=GENERATOR),
    "fc.bias": torch.randn(6, generator=GENERATOR),
}
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=[None, HFLoadPlanner], ids=["no planner", "HFLoadPlanner"])
def planner(request):
    return request.param and request.param()


@pytest.fixture
def write(tmp_path):
    def folder(tensors=TENSORS):
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path

    return folder


def test_every_dtype_and_odd_shape_is_exact(write, planner):
    raw = torch.randint(256, (3, 16), dtype=torch.uint8, generator=GENERATOR)
    names = "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64"
    names += " complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in names.split()}
    tensors |= {"bool": raw > 127, "scalar": torch.tensor(2.5), "empty": torch.empty(0, 4)}
    state = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}

    report = load(state, write(tensors), planner)

    for name, tensor in tensors.items():
        assert bytes(state[name].untyped_storage()) == bytes(tensor.untyped_storage()), name
    assert report.bytes_needed == report.bytes_moved == sum(t.nbytes for t in tensors.values())
    assert (report.missing, report.unused, report.inexact, report.carried) == ([], [], [], [])


@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize("local", FLOATS)
def test_floats_convert_as_torch_does_and_rounding_is_reported(write, stored, local):
    values = torch.tensor([1 / 3, -1e-9, 300.7, torch.inf, -torch.inf, torch.nan], dtype=stored)
    state = {"w": torch.empty(6, dtype=local)}

    report = load(state, write({"w": values}))

    torch.testing.assert_close(state["w"], values.to(local), rtol=0, atol=0, equal_nan=True)
    have, get = torch.finfo(stored), torch.finfo(local)
    assert report.inexact == (["w"] if get.eps > have.eps or get.max < have.max else [])


@pytest.mark.parametrize(
    ("values", "stored", "local"),
    [
        ([1.0, 1e5], torch.float32, torch.float16),
        ([torch.nan, -1e5], torch.bfloat16, torch.float16),
        ([torch.inf, 1e300], torch.float64, torch.float32),
        ([1, 2**40], torch.int64, torch.int32),
        ([1, -1], torch.int8, torch.uint8),
        ([1, 200], torch.uint8, torch.int8),
        ([1, 2], torch.uint8, torch.bool),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_an_error(write, planner, values, stored, local):
    tensor = torch.tensor(values, dtype=stored)
    message = refusal({"big": torch.empty(2, dtype=local)}, write({"big": tensor}), planner)
    assert f"big holds {tensor[1].item()}" in message


def test_integers_convert_when_their_values_fit(write):
    state = {"ids": torch.empty(3, dtype=torch.int16), "mask": torch.empty(2, dtype=torch.bool)}
    load(state, write({"ids": torch.tensor([-5, 0, 999]), "mask": torch.tensor([1, 0]).byte()}))
    assert (state["ids"].tolist(), state["mask"].tolist()) == ([-5, 0, 999], [True, False])


@pytest.mark.parametrize(
    ("stored", "local"),
    [
        (torch.int8, torch.float32),
        (torch.float32, torch.int64),
        (torch.float8_e4m3fn, torch.bfloat16),
        (torch.bfloat16, torch.float8_e4m3fn),
        (torch.complex64, torch.float32),
    ],
)
def test_quantized_data_is_never_cast_to_or_from_weights(write, planner, stored, local):
    path = write({"w": torch.ones(2).to(stored)})
    message = refusal({"w": torch.empty(2, dtype=local)}, path, planner)
    assert f"w is {str(stored).removeprefix('torch.')}" in message


def test_views_and_parameters_are_filled_in_place(write, planner):
    canvas, bias = torch.zeros(8, 8), torch.nn.Parameter(torch.zeros(6))
    load({"fc.weight": canvas[2:6, 1:7].T, "fc.bias": bias}, write(), planner)

    expected = torch.zeros(8, 8)
    expected[2:6, 1:7] = TENSORS["fc.weight"].T
    assert torch.equal(canvas, expected)
    assert torch.equal(bias, TENSORS["fc.bias"])


def test_a_tensor_subclass_is_filled_through_its_own_copy(write, planner):
    state = {k: TwoTensor(v.clone(), v.clone()) for k, v in blanks(TENSORS).items()}
    report = load(state, write(), planner)
    assert_same({name: tensor.a for name, tensor in state.items()}, TENSORS)
    assert_same({name: tensor.b for name, tensor in state.items()}, TENSORS)
    assert report.bytes_staged == report.bytes_needed


@pytest.mark.parametrize("inside", [False, True])
def test_inference_tensors_load(write, inside):
    with torch.inference_mode():
        state = {name: tensor.double() for name, tensor in blanks(TENSORS).items()}
    with torch.inference_mode(inside):
        load(state, write())
    assert_same(state, {name: tensor.double() for name, tensor in TENSORS.items()})


def test_autograd_notices_that_a_saved_weight_changed(write):
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(4, 6)})
    output = model["fc"](torch.ones(1, 4, requires_grad=True)).sum()
    load(model.state_dict(), write())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_tensors_without_memory_of_their_own_are_refused(write, planner):
    released = torch.empty(6)
    released.untyped_storage().resize_(0)
    weight = torch.empty(6, 4)
    assert "no memory" in refusal({"fc.weight": weight, "fc.bias": released}, write(), planner)
    expanded = torch.empty(1).expand(6)
    assert "exactly once" in refusal({"fc.weight": weight, "fc.bias": expanded}, write(), planner)


def test_our_planner_refuses_meta_tensors(write):
    state = {name: tensor.to("meta") for name, tensor in TENSORS.items()}
    assert "to_empty" in refusal(state, write(), HFLoadPlanner())


@pytest.mark.parametrize(
    "nest",
    [lambda s: {"model": s}, lambda s: {"app": {"fc": s}}, lambda s: {"chunks": [s]}],
    ids=["one level", "a key that the names begin with", "a list"],
)
def test_outer_keys_are_not_part_of_a_name(write, planner, nest):
    state = blanks(TENSORS)
    assert load(nest(state), write(), planner).unused == []
    assert_same(state, TENSORS)


def test_outer_keys_count_where_the_checkpoint_was_saved_with_them(write, planner):
    other = {name: tensor + 1 for name, tensor in TENSORS.items()}
    both = {"teacher": TENSORS, "student": other}
    path = write({f"{who}.{k}": v for who, tensors in both.items() for k, v in tensors.items()})
    state = {"teacher": blanks(TENSORS), "student": blanks(TENSORS)}
    load(state, path, planner)
    assert_same(state, both)


def test_the_full_path_wins_where_both_it_and_the_bare_name_are_stored(write, planner):
    path = write({"weight": torch.ones(2), "ema.weight": torch.full([2], 2.0)})
    state = {"weight": torch.zeros(2), "ema": {"weight": torch.zeros(2)}}
    load(state, path, planner)
    assert (state["weight"].tolist(), state["ema"]["weight"].tolist()) == ([1, 1], [2, 2])


def test_extra_state_is_loaded_if_it_is_stored_and_else_passed_over(write, planner):
    tensors = TENSORS | {"fc._extra_state": torch.arange(3.0)}
    state = blanks(tensors) | {"norm._extra_state": torch.zeros(1)}
    assert load(state, write(tensors), planner).unused == []
    assert_same(state, tensors | {"norm._extra_state": torch.zeros(1)})


def test_a_module_loads_as_a_stateful_value(write, planner):
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(4, 6)})
    load({"model": model}, write(), planner)
    assert_same(model.state_dict(), TENSORS)


def test_all_missing_tensors_are_listed_at_once_and_nothing_is_touched(write, planner):
    state = blanks(TENSORS) | {f"extra.{i}": torch.zeros(1) for i in range(30)} | {"step": 7}
    message = refusal(state, write(), planner)
    assert "step (not a tensor)" in message
    assert "extra.0\n" in message
    assert "and 19 more" in message
    assert "allow_missing" in message
    assert_same({name: state[name] for name in TENSORS}, blanks(TENSORS))


@pytest.mark.parametrize(
    "lenient",
    [
        HFLoadPlanner(allow_missing=["head.*"]),
        HFLoadPlanner(allow_missing="head.*"),
        dcp.DefaultLoadPlanner(allow_partial_load=True),
    ],
)
def test_allowed_missing_tensors_keep_their_values(write, lenient):
    state = blanks(TENSORS) | {"head.weight": torch.ones(2)}
    assert load(state, write(), lenient).missing == ["head.weight"]
    assert_same(state, TENSORS | {"head.weight": torch.ones(2)})


@pytest.mark.parametrize("globs", [["HEAD.*"], "other.*"])
def test_a_glob_allows_only_what_it_matches(write, globs):
    state = blanks(TENSORS) | {"head.weight": torch.ones(2)}
    assert "head.weight" in refusal(state, write(), HFLoadPlanner(allow_missing=globs))


def test_loading_a_subset_gives_one_warning_unless_allowed(write, planner):
    state = {"fc.weight": torch.empty(6, 4)}
    with pytest.warns(UserWarning, match="no rank loads") as caught:
        assert load(state, write(), planner).unused == ["fc.bias"]
    assert sum("fc.bias" in str(warning.message) for warning in caught) == 1
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*no rank loads")
        assert load(state, write(), HFLoadPlanner(allow_unused=["*.bias"])).unused == ["fc.bias"]


def test_a_size_mismatch_is_an_error(write):
    state = {"fc.weight": torch.empty(4, 6), "fc.bias": torch.empty(8)}
    message = refusal(state, write(), HFLoadPlanner())
    assert "fc.weight is (4, 6) in the model but (6, 4) in the checkpoint" in message
    assert "fc.bias is (8,) in the model but (6,) in the checkpoint" in message
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch .* for fc\."):
        load(state, write())


def test_our_planner_pads_a_grown_vocabulary_and_never_cuts_one(write):
    rows = TENSORS["fc.weight"]
    path = write({"model.embed_tokens.weight": rows})
    state = {"model.embed_tokens.weight": torch.ones(8, 4)}
    load(state, path, HFLoadPlanner())
    assert torch.equal(state["model.embed_tokens.weight"], torch.cat([rows, torch.zeros(2, 4)]))

    assert "(5, 4)" in refusal(
        {"model.embed_tokens.weight": torch.ones(5, 4)}, path, HFLoadPlanner()
    )
    assert "(6, 4) in the checkpoint" in refusal({"nested": state}, path)
    (path / "config.json").write_text('{"vocab_size": 8}')
    assert "(6, 4) in the checkpoint" in refusal(state, path, HFLoadPlanner())


def test_rename_maps_the_models_names_to_the_checkpoints(write):
    state = {"dense.weight": torch.empty(6, 4), "dense.bias": torch.empty(6)}
    load({"model": state}, write(), HFLoadPlanner(rename=lambda name: name.replace("dense", "fc")))
    assert torch.equal(state["dense.weight"], TENSORS["fc.weight"])
    assert "rename gave None" in refusal(state, write(), HFLoadPlanner(rename={}.get))


def test_a_tie_is_filled_from_whichever_name_is_stored(write, planner):
    shared = torch.empty(6, 4)
    state = {"out.weight": shared, "fc.weight": shared.detach(), "fc.bias": torch.empty(6)}
    assert load(state, write(), planner).bytes_needed == (24 + 6) * 4
    assert torch.equal(shared, TENSORS["fc.weight"])


def test_a_tie_between_tensors_that_differ_on_disk_is_an_error(write, planner):
    weight = torch.randn(500, 40, generator=GENERATOR)
    tuned = weight.clone()
    tuned[401, 7] += 1e-6
    state = dict.fromkeys("ab", torch.empty(500, 40))
    for budget in ("4KiB", "1GiB"):
        path = write({"a": weight, "b": tuned})
        assert "a and b" in refusal(state, path, planner, memory_budget=budget)
    assert load(state, write({"a": weight, "b": weight.bfloat16()}), planner).unused == []
    assert torch.equal(state["b"], weight)


def test_a_reader_can_be_reused_and_sees_the_files_as_they_are_now(write, tmp_path):
    state, reader = blanks(TENSORS), HFReader("elsewhere/")
    dcp.load(state, storage_reader=reader, checkpoint_id=write())
    newer = {name: tensor * 2 for name, tensor in TENSORS.items()}
    write(newer)
    dcp.load(state, storage_reader=reader)
    assert_same(state, newer)
    assert reader.report.bytes_needed == (24 + 6) * 4
    assert pickle.loads(pickle.dumps(reader)).report == reader.report


def test_a_reader_does_not_keep_the_model_alive(write):
    state, reader = blanks(TENSORS), HFReader(write())
    dcp.load(state, storage_reader=reader, planner=HFLoadPlanner())
    weight = weakref.ref(state.pop("fc.weight"))
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    ("progress", "terminal", "shown"),
    [(None, True, True), (None, False, False), (True, False, True), (False, True, False)],
)
def test_the_bar_shows_on_a_terminal_or_when_asked(write, monkeypatch, progress, terminal, shown):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    load(blanks(TENSORS), write(), progress=progress)
    assert ("120/120" in screen.getvalue()) == shown


def test_arguments_that_cannot_be_honored_are_refused(write, tmp_path):
    with pytest.raises(Error, match="megatron, transformers, plain"):
        HFLoadPlanner(layout="unheard-of")
    with pytest.raises(Error, match="megatron-core model"):
        HFLoadPlanner(model=torch.nn.Linear(1, 1))
    dcp.save(TENSORS, checkpoint_id=tmp_path / "dcp")
    with pytest.raises(dcp.CheckpointException, match="only with storage_reader=HFReader"):
        dcp.load(blanks(TENSORS), checkpoint_id=tmp_path / "dcp", planner=HFLoadPlanner())


@pytest.mark.parametrize("planner", [lambda: None, HFLoadPlanner])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
def test_optimizer_state_in_a_load_points_to_the_checkpointer(saved, optimizer, planner):
    checkpoint = saved("qwen3_moe")
    model = models.blank(checkpoint.config)
    weights, moments = get_state_dict(model, optimizer(model.parameters()))
    message = refusal({"app": {"model": weights, "optim": moments}}, checkpoint.path, planner())
    assert "restored by dcp_hf.Checkpointer" in message
    assert "app.optim.state.model.embed_tokens.weight.step" in message
    assert "belong together" not in message

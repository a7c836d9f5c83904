"""Small tensors that share a buffer and a write reach the file as they would one by one."""

import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

import dcp_hf
from dcp_hf.engine import samples
from dcp_hf.pieces import Window
from tests.support.hosts import save_as
from tests.support.mounts import sequential_only
from tests.support.saving import assert_stores, files_of, refused, save

DTYPES = [torch.bfloat16, torch.float32, torch.float64, torch.uint8]
FORMS = {
    "whole": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.T,
    "column": lambda matrix: matrix[:, -1],
    "columns": lambda matrix: matrix[:, ::2],
    "scalar": lambda matrix: matrix[-1, -1],
    "expanded": lambda matrix: matrix[:1].expand(3, -1),
}
sizes = st.sampled_from([1, 2, 5, 16])
views = st.tuples(st.sampled_from(DTYPES), sizes, sizes, st.sampled_from(sorted(FORMS)))


def in_flat_buffers(described, seed):
    """Returns tensors that lie back to back in one buffer for each dtype, as under DDP."""
    generator = torch.Generator().manual_seed(seed)
    rest = {dtype: (torch.rand(8000, generator=generator) * 200).to(dtype) for dtype in DTYPES}
    state = {}
    for number, (dtype, rows, columns, form) in enumerate(described):
        matrix, rest[dtype] = rest[dtype].tensor_split([rows * columns])
        state[f"t{number}"] = FORMS[form](matrix.view(rows, columns))
    return state


@settings(max_examples=40)
@given(
    described=st.lists(views, min_size=2, max_size=30),
    dtype=st.sampled_from([None, torch.bfloat16]),
    sequential=st.booleans(),
    budgets=st.lists(st.sampled_from(["4KiB", "32MiB"]), min_size=2, max_size=2),
)
def test_each_save_stores_its_own_values_whatever_the_last_one_left(
    described, dtype, sequential, budgets
):
    for seed, budget in enumerate(budgets):
        state = in_flat_buffers(described, seed)
        expected = {
            n: t.to(dtype) if dtype and t.is_floating_point() else t for n, t in state.items()
        }
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            with sequential_only() if sequential else nullcontext():
                report = save(
                    state, folder, dcp_hf.HFSavePlanner(), dtype=dtype, memory_budget=budget
                )
            assert_stores(Path(folder), expected)
        assert report.inexact == sorted(n for n in state if state[n].dtype != expected[n].dtype)
        assert report.bytes_needed == sum(tensor.nbytes for tensor in expected.values())


@pytest.mark.parametrize("planner", [dcp.DefaultSavePlanner, dcp_hf.HFSavePlanner])
@pytest.mark.parametrize("size", [8, 256], ids=["packed", "alone"])
def test_a_save_follows_strides_and_ties_that_have_changed_since_the_last(tmp_path, planner, size):
    """The default planner shows neither at first, so its saves begin with the same plan."""
    for number, form in enumerate(["tied", "whole", "transposed", "padded", "whole", "tied"]):
        first, second = torch.randn(size, size), torch.randn(size, size)
        changed = {
            "whole": second,
            "tied": first,
            "transposed": second.T,
            "padded": torch.randn(size, 2 * size)[:, :size],
        }
        state = {"a": first, "b": changed[form], "c": torch.randn(size, size)}
        save(state, tmp_path / str(number), planner())
        assert_stores(tmp_path / str(number), state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_neighbors_in_a_file_share_a_write(tmp_path, dtype):
    state = {f"t{number}": torch.randn(3, 5) for number in range(300)}
    assert save(state, tmp_path, dtype=dtype).requests == 1
    assert_stores(tmp_path, {name: tensor.to(dtype) for name, tensor in state.items()})


def test_an_overflow_names_its_own_tensor_and_not_a_neighbor(tmp_path):
    state = {f"t{number}": torch.randn(4) for number in range(9)}
    state["t6"][2] = 1e9
    assert refused(state, tmp_path, dtype="float16").startswith("t6 holds 1000000000.0")


def test_memory_that_is_released_after_planning_is_not_read(tmp_path):
    state = {f"t{number}": torch.randn(4) for number in range(3)}

    def offloading(rank, write):
        state["t1"].untyped_storage().resize_(0)
        return write()

    with pytest.raises(dcp_hf.Error, match="released during the save"):
        save_as([state], "a", tmp_path, offloading)
    assert files_of(tmp_path) == {}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_replicas_on_the_host_and_on_a_device_give_the_same_sample(dtype, form):
    matrix = (torch.rand(100, 130, generator=torch.Generator().manual_seed(0)) * 200).to(dtype)
    tensor = form(matrix[3:])
    (box,) = Window.box([0] * tensor.dim(), tensor.shape, tensor.stride())
    window = box.flat(tensor.shape)
    on_device = samples._sample_on_device(tensor, window)
    assert samples._sample_on_host(tensor, window) == on_device.numpy().tobytes()

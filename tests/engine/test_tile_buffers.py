"""Quantizing and decoding reuse their buffers, so that memory does not grow with a checkpoint."""

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dcp_hf
from tests.support import fp8
from tests.support.loading import load, stored
from tests.support.quantized import encoded
from tests.support.saving import save

# This gives a save and a load one thread each, and a dispatch mode sees only its own thread.
BUDGET = 4 << 20
# Anything smaller is a few numbers for each block of a tile.
LARGE = 32 << 10
SCHEMES = ["fp8", "fp8-channel", "mxfp4", "nvfp4", "int4"]


class Allocations(TorchDispatchMode):
    """`Allocations` adds up the large tensors that torch's operators return in new memory."""

    def __init__(self):
        super().__init__()
        self.total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = storages([args, kwargs])
        new = [size for at, size in storages(result).items() if at not in given]
        self.total += sum(size for size in new if size >= LARGE)
        return result


def storages(values):
    tensors = (leaf for leaf in tree_leaves(values) if torch.is_tensor(leaf) and leaf.is_cpu)
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def weights(count, shape=(512, 2048)):
    names = (f"model.layers.{n}.mlp.down_proj.weight" for n in range(count))
    return {name: fp8.uneven(*shape, seed=n).bfloat16() for n, name in enumerate(names)}


def plain(folder, tensors):
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text("{}")
    return folder


def assert_quantized(folder, tensors, scheme):
    found = stored(folder)
    for name, values in tensors.items():
        for key, expected in encoded(name, values, scheme).items():
            assert fp8.same_bits(found[key], expected), key


def assert_within_budget(allocations):
    """All that was ever allocated counts, so this fails if any buffer is made for each tile."""
    assert 0 < allocations.total <= BUDGET


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("count", [1, 10])
def test_all_that_a_conversion_or_a_load_allocates_fits_in_the_budget(scheme, count, tmp_path):
    tensors = weights(count)
    source, packed = plain(tmp_path / "source", tensors), tmp_path / "packed"
    with Allocations() as quantizing:
        dcp_hf.convert(source, packed, quantize=scheme, memory_budget=BUDGET)
    assert_within_budget(quantizing)
    assert_quantized(packed, dict([tensors.popitem()]), scheme)

    with Allocations() as decoding:
        dcp_hf.convert(packed, tmp_path / "decoded", dtype=torch.bfloat16, memory_budget=BUDGET)
    assert_within_budget(decoding)

    state = {name: torch.empty_like(t) for name, t in stored(tmp_path / "decoded").items()}
    with Allocations() as loading:
        load(state, packed, memory_budget=BUDGET)
    assert_within_budget(loading)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_row_of_blocks_that_exceeds_the_budget_is_quantized_within_it(scheme, tmp_path):
    tensors = weights(1, (200, 7168))
    with Allocations() as allocations:
        save(tensors, tmp_path, config={}, quantize=scheme, memory_budget=BUDGET)
    assert_within_budget(allocations)
    assert_quantized(tmp_path, tensors, scheme)


def test_values_on_and_beside_each_tie_round_to_the_nearest_fp4_number(accelerator, tmp_path):
    quarters = torch.arange(25) / 4
    sizes = torch.cat([quarters.nextafter(torch.tensor(to)) for to in (0.0, 6.0)] + [quarters])
    # The 6 in each block makes its scale 1.
    values = torch.full((2 * len(sizes), 32), 6.0)
    values[:, 0] = values[:, 3] = torch.cat([sizes, -sizes])
    name = "model.layers.0.mlp.down_proj.weight"
    save({name: values.to(accelerator)}, tmp_path, config={}, quantize="mxfp4")
    assert_quantized(tmp_path, {name: values}, "mxfp4")

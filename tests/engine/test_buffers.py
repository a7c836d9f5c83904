"""One module divides the memory budget, and one pins memory and calls devices."""

import ast
from pathlib import Path

import pytest
import torch

import dcp_hf
from dcp_hf.engine.buffers import BufferPool, PinnedPool

PACKAGE = Path(dcp_hf.__file__).parent
DEVICE_NAMES = {
    *("cuda", "is_cuda", "accelerator", "get_device_module", "Stream", "Event"),
    *("pin_memory", "non_blocking", "fork_rng"),
}
# What may be used outside engine/devices.py. None of it moves a weight.
EXCEPTIONS = {
    # The GPU's compute capability decides which scales Transformer Engine makes.
    "tensors/transformer_engine.py": {"cuda", "is_cuda"},
    # A process group's backend decides which device its messages are sent from.
    "collectives/": {"get_device_module"},
    # Building a reference model forks the CPU's generator alone, with devices=[].
    "layouts/transformers/": {"fork_rng"},
    # A run keeps the state of the device's generator, and the device of the caller's own tensors.
    "training/": {"accelerator", "get_device_module"},
    # Megatron's ranks agree over its own NCCL group. The other is accelerate's `Accelerator`.
    "integrations/": {"cuda", "accelerator"},
}
BUDGETS = [2**10, 2**16, 3 * 2**20, 2**25, 2**28, 2**34]


def device_names(path):
    """Returns the names by which a source file reaches a device."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "threading":
            names.add(node.attr)
        elif isinstance(node, ast.keyword):
            names.add(node.arg)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            imported = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            if imported[0].startswith("torch") or not imported[0]:
                names.update(part for name in imported for part in name.split("."))
    return names & DEVICE_NAMES


def test_only_one_module_pins_memory_or_calls_a_device():
    used = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        if names := device_names(path):
            place = next((prefix for prefix in EXCEPTIONS if name.startswith(prefix)), name)
            used.setdefault(place, set()).update(names)
    assert used.pop("engine/devices.py") >= {"accelerator", "pin_memory", "non_blocking"}
    assert used == EXCEPTIONS


@pytest.mark.parametrize("budget", BUDGETS)
def test_the_scratch_buffers_of_a_load_take_at_most_half_of_the_budget(budget):
    pool = BufferPool(budget)
    remote = [pool.for_remote_reads(32, streams=streams) for streams in (False, True)]
    for threads, scratch_bytes, _ in (pool.for_disk_reads(), *remote):
        assert 0 < threads * scratch_bytes <= budget // 2


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("in_flight", [None, 32])
def test_reading_and_decoding_quantized_weights_fits_in_the_budget(budget, in_flight):
    pool = BufferPool(budget)
    threads, batch = pool.for_quantized_batches(in_flight, cached=False)
    reads = pool.for_quantized_reads(batch, streams=True)
    decoders, elements = pool.for_decoding(threads)
    assert 0 < threads * (batch + reads.scratch_bytes) + decoders * elements * 14 <= budget


@pytest.mark.parametrize("budget", [*BUDGETS, 10**8, 5 * 10**9])
@pytest.mark.parametrize("remote", [False, True])
def test_a_ring_fits_in_the_budget_although_torch_rounds_pinned_memory_up(budget, remote):
    pool = PinnedPool(budget, remote=remote)
    plain = pool.for_remote_reads(32, streams=True) if remote else pool.for_disk_reads()
    quantized = pool.for_quantized_batches(32 if remote else None, cached=False)
    sizes = set()
    for threads, size in (plain[:2], quantized):
        ring = pool.ring(torch.device("meta"), threads, size)
        assert ring.block_bytes >= ring.slot_bytes >= size and ring.block_bytes.bit_count() == 1
        assert ring.slots >= threads
        blocks = -(-ring.slots * ring.slot_bytes // ring.block_bytes)
        assert blocks * ring.block_bytes <= (budget / 2 if remote else budget * 3 / 4)
        sizes.add(ring.block_bytes)
    # The second ring can then reuse the memory that torch keeps from the first.
    assert len(sizes) == 1

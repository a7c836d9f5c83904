"""One module divides the memory budget, pins memory and calls CUDA."""

import ast
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch

import dcp_hf
from dcp_hf.engine.buffers import BufferPool

PACKAGE = Path(dcp_hf.__file__).parent
DEVICE_NAMES = {
    *("cuda", "is_cuda", "accelerator", "get_device_module", "Stream", "Event"),
    *("pin_memory", "non_blocking", "fork_rng"),
}
# What may be used outside engine/buffers.py. None of it allocates, copies or waits.
EXCEPTIONS = {
    # The GPU's compute capability decides which scales Transformer Engine makes.
    "tensors/transformer_engine.py": {"cuda", "is_cuda"},
    # A process group's backend decides which device its messages are sent from.
    "sync/": {"get_device_module"},
    # Building a reference model forks the CPU's generator alone, with devices=[].
    "layouts/transformers/": {"fork_rng"},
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


def test_only_the_buffers_module_pins_memory_or_calls_cuda():
    used = {}
    for path in PACKAGE.rglob("*.py"):
        name = path.relative_to(PACKAGE).as_posix()
        if names := device_names(path):
            place = next((prefix for prefix in EXCEPTIONS if name.startswith(prefix)), name)
            used.setdefault(place, set()).update(names)
    assert used.pop("engine/buffers.py") >= {"cuda", "pin_memory", "non_blocking"}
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
    reads = pool.for_quantized_reads(batch, remote=bool(in_flight), streams=True, on_cpu=True)
    decoders, elements = pool.for_decoding(threads, torch.device("cpu"))
    assert 0 < threads * (batch + reads.scratch_bytes) + decoders * elements * 14 <= budget


def test_a_device_is_given_its_own_copy_of_the_scratch_buffer():
    scratch = BufferPool(1024).scratch(100, pinned=False)
    with scratch.on_device(16, 32, torch.device("cpu")) as data:
        assert (data.data_ptr(), len(data)) == (scratch.buffer.data_ptr() + 16, 32)
    with scratch.on_device(16, 32, torch.device("meta")) as data:
        assert data.is_meta and len(data) == 32


@pytest.mark.parametrize("fails", [False, True])
def test_a_thread_waits_for_its_stream_before_its_buffer_can_be_refilled(fails):
    scratch, cuda = BufferPool(1024).scratch(64, pinned=False), mock.MagicMock()
    stream = cuda.Stream.return_value
    scratch.buffer[:] = torch.arange(64)
    with (
        mock.patch("torch.cuda", cuda),
        mock.patch("dcp_hf.engine.buffers.allocate", lambda size, device: torch.zeros(size).byte()),
        pytest.raises(OverflowError) if fails else nullcontext(),
        scratch.on_device(16, 8, torch.device("cuda", 0)) as data,
    ):
        assert data.tolist() == list(range(16, 24))
        stream.wait_stream.assert_called_once_with(cuda.current_stream.return_value)
        cuda.stream.assert_called_once_with(stream)
        stream.synchronize.assert_not_called()
        if fails:
            raise OverflowError
    stream.synchronize.assert_called_once_with()

"""This package simulates an accelerator, so that the code which a GPU runs is tested on a CPU.

    with simulate(seed=3) as device:
        weight = torch.empty(8, 8, device=SIMULATED)
        ...
    assert device.counts.read_backs == 0

Tensors on it are plain tensors of torch's PrivateUse1 backend (`kernels.py`). Their addresses are
not mapped, so the host cannot touch them. Each kernel and copy is queued on the current stream, and
runs as early or as late as the seed decides, within what streams and events allow (`streams.py`).
A missing wait therefore gives wrong values. As on CUDA:

- A copy is asynchronous only if it is `non_blocking`, pinned, contiguous and needs no cast.
- Memory belongs to the stream on which it was allocated. That stream overwrites it when it is
  allocated and again when it is freed, as the caching allocator's other users might.
- Pinned memory is rounded up to a power of two, and is kept for reuse.

Only `dcp_hf.engine.devices` sees the simulated `torch.accelerator`, `torch.Stream` and
`torch.Event`. The simulation says nothing about speed, or about which dtypes a real kernel has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from dcp_hf.engine import devices
from harness.simulated_device import kernels
from harness.simulated_device.kernels import SIMULATED
from harness.simulated_device.streams import Counts, Device, Event, Stream

__all__ = ["SIMULATED", "Counts", "Device", "Event", "Stream", "simulate"]


@contextmanager
def simulate(
    seed: int = 0, *, streams: bool = True, pinning: bool = True, registering: bool = True
) -> Iterator[Device]:
    """Runs the device. The options take away its streams, or one way to pin host memory."""
    device = Device(SIMULATED, seed, streams=streams, pinning=pinning, registering=registering)
    devices._side_streams.cache_clear()
    try:
        with kernels.running(device), mock.patch.object(devices, "torch", device.as_torch()):
            yield device
    finally:
        devices._side_streams.cache_clear()

"""The `accelerator` fixture runs a test on the simulated device in several ways, and on a GPU."""

import pytest
import torch

from harness.simulated_device import SIMULATED, simulate
from tests.support.devices import cuda

_SIMULATIONS = {
    **{f"seed {seed}": {"seed": seed} for seed in range(3)},
    "no streams": {"streams": False},
    "no pinning": {"pinning": False, "registering": False},
}


@pytest.fixture(params=[*_SIMULATIONS, pytest.param("cuda", marks=cuda)])
def accelerator(request):
    """A device that is not the CPU."""
    if request.param == "cuda":
        yield torch.device("cuda", 0)
        return
    with simulate(**_SIMULATIONS[request.param]):
        yield SIMULATED

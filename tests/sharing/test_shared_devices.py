"""A shared load onto a simulated device, with messages in host memory or on the device."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dcp_hf import HFLoadPlanner
from dcp_hf.collectives.ranks import Ranks
from harness import worlds
from harness.simulated_device import SIMULATED, simulate
from tests.support import fp8
from tests.support.loading import load, refusal
from tests.support.sharing import shard

QDATA, SCALES = fp8.quantize(fp8.uneven(256, 256))
STORED = {"a.weight": QDATA, "a.weight_scale_inv": SCALES, "b": fp8.uneven(256, 256, seed=1)}
VALUES = {"a.weight": fp8.dequantize(QDATA, SCALES), "b": STORED["b"]}


class DeviceRanks(Ranks):
    """`DeviceRanks` sends only from the device, and in its current stream's order, like NCCL."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._host, self.device = Ranks(*arguments), torch.empty(0, device=SIMULATED).device

    def total(self, numbers):
        return self._host.total(numbers)

    @contextmanager
    def exchanging(self, messages):
        messages = list(messages)
        assert all(m.data.device == self.device and m.data.is_contiguous() for m in messages)
        on_host = [each._replace(data=each.data.cpu()) for each in messages]
        with self._host.exchanging(on_host):
            yield
        for message, arrived in zip(messages, on_host, strict=True):
            if message.receiver == self.own:
                message.data.copy_(arrived.data)


def load_columns(folder, huge):
    rank, options = dist.get_rank(), {"share": True, "memory_budget": "1MiB"}
    start = 128 * (rank % 2)
    for ranks in (Ranks, DeviceRanks):
        with simulate(rank), mock.patch("dcp_hf.dcp.other_planners.Ranks", ranks):
            # The last rank keeps its model on the host.
            device = SIMULATED if rank < 2 else "cpu"
            memory = {n: torch.zeros(256, 128, dtype=torch.float16, device=device) for n in VALUES}
            state = {n: shard(n, t, (256, 256), (0, start))[n] for n, t in memory.items()}
            load(state, folder, HFLoadPlanner(layout="plain"), **options)
            for name, tensor in memory.items():
                assert torch.equal(tensor.cpu(), VALUES[name][:, start : start + 128].half())
            message = refusal(state, huge, HFLoadPlanner(layout="plain"), **options)
            assert "b holds 1000000.0" in message


@pytest.mark.representative
def test_values_are_decoded_cast_and_checked_on_the_device(tmp_path):
    huge = STORED | {"b": STORED["b"].clone()}
    huge["b"][7, 200] = 1e6
    folders = [
        fp8.write(tmp_path / name, tensors, fp8.settings())
        for name, tensors in (("good", STORED), ("huge", huge))
    ]
    worlds.run(3, load_columns, *folders)

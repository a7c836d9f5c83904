"""This module has the tensors that are loaded during an outage, and finds the notices logged."""

import torch

from dcp_hf.storage import outages

GENERATOR = torch.Generator().manual_seed(0)
TENSORS = {f"w{number:02}": torch.randn(96, 96, generator=GENERATOR) for number in range(16)}
# Each takes a request of its own.
WANTED = dict(list(TENSORS.items())[::2])


def notices(caplog):
    return [each.getMessage() for each in caplog.records if each.name == outages.__name__]

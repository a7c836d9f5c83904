"""Rounding by addition gives the numbers that torch's casts and `round` give."""

import pytest
import torch

from dcp_hf.quant.rounding import integer_codes, packed_pairs, round_sizes_
from dcp_hf.quant.tile_buffers import TileBuffers
from tests.support import fp8
from tests.support.devices import DEVICES


def around(numbers):
    return torch.cat([numbers, numbers.nextafter(numbers * 2), numbers.nextafter(numbers * 0)])


@pytest.mark.parametrize("device", DEVICES)
def test_sizes_on_and_beside_each_tie_round_as_fp8_does(device):
    numbers = torch.arange(127, dtype=torch.uint8).view(fp8.E4M3).float()
    sizes = around((numbers[1:] + numbers[:-1]) / 2)
    found = round_sizes_(sizes.to(device, copy=True), 3, 2**-6, sizes.to(device, copy=True))
    assert torch.equal(found.cpu(), sizes.to(fp8.E4M3).float())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("zero", "dtype"), [(128, torch.uint8), (0, torch.int8)])
def test_integers_on_and_beside_each_tie_round_to_even(zero, dtype, device):
    values = around(torch.arange(-128, 127) + 0.5)[None]
    found = integer_codes(values.to(device, copy=True), zero, TileBuffers())
    assert torch.equal(found.cpu().view(dtype), (values.round() + zero).to(dtype))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dim", [0, 1])
def test_every_pair_of_codes_is_packed_with_the_first_in_the_low_half(dim, device):
    expected = torch.arange(256).to(torch.uint8).unsqueeze(dim)
    codes = torch.cat([expected % 16, expected // 16], dim)
    assert torch.equal(packed_pairs(codes.to(device), dim, TileBuffers()).cpu(), expected)

"""The catalog finds the quantized weights by suffix, and must agree with each scheme on each."""

import random

import pytest
import torch

from dcp_hf.catalog import Listed, TensorInfo
from dcp_hf.quant.decoded import DequantizedCatalog
from dcp_hf.quant.schemes import SCHEMES
from dcp_hf.quant.schemes.fp8 import Undeclared
from dcp_hf.quant.schemes.scheme import Scheme, WeightTensors


def one_by_one(scheme, stored):
    candidates = {}
    for name in stored.names:
        if split := scheme.split(name):
            weight, suffix = split
            own = {"": weight} if weight in stored.names else {}
            candidates.setdefault(weight, own)[suffix] = name
    return {
        n: own for n, own in candidates.items() if scheme.recognizes(WeightTensors(stored, n, own))
    }


@pytest.mark.parametrize("kind", [*dict.fromkeys(SCHEMES.values()), Undeclared])
def test_weights_are_those_that_the_scheme_recognizes_one_by_one(kind):
    chance, scheme = random.Random(0), kind.__new__(kind)
    Scheme.__init__(scheme, {})
    for _ in range(300):
        endings = ["", ".weight", *chance.sample(list(kind.suffixes), chance.randint(1, 2))]
        names = chance.sample([m + end for m in ("a", "b", "c.weight") for end in endings], 7)
        dtypes = chance.choices([torch.float8_e4m3fn, torch.float32], k=len(names))
        stored = Listed({n: TensorInfo((2, 2), d) for n, d in zip(names, dtypes, strict=True)}, {})
        catalog = DequantizedCatalog(stored)
        catalog.scheme = scheme

        expected = one_by_one(scheme, stored)
        assert list(catalog.quantized_weights.items()) == list(expected.items())
        weight_of = {part: name for name, own in expected.items() for part in own.values()}
        assert list(catalog.names) == list(dict.fromkeys(weight_of.get(n, n) for n in stored.names))

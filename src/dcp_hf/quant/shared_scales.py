"""This module reads an FP8 table that is stored in parts, which all share one scale.

Qwen4's FP8 and NVFP4 releases keep their n-gram table in this way, whatever their scheme is:

    ngram_embedding.shard_0.weight, ngram_embedding.shard_1.weight, ...    FP8
    ngram_embedding.weight_scale                                           one number
"""

from collections.abc import Container, Iterable, Mapping
from itertools import count, takewhile

from dcp_hf.catalog import FLOATS
from dcp_hf.quant.schemes.scheme import WeightTensors
from dcp_hf.quant.weights import ELEMENT, FP8, TENSOR, Operand, QuantizedWeight, Role

_SCALE = ".weight_scale"


def parts_with_shared_scales(
    weights: Iterable[str], stored: Container[str]
) -> dict[str, dict[str, str]]:
    """Returns the parts of those of these weights that have one, each with its stored tensors."""
    parts: dict[str, dict[str, str]] = {}
    for module in (name.removesuffix(".weight") for name in weights):
        # A second scale would make it another format.
        if module + _SCALE in stored and f"{module}{_SCALE}_2" not in stored:
            names = takewhile(stored.__contains__, (f"{module}.shard_{n}.weight" for n in count()))
            parts |= {name: {_SCALE: module + _SCALE, "": name} for name in names}
    return parts


def shares_scale(weight: str, stored: Mapping[str, str]) -> bool:
    """Returns whether a weight with these stored tensors has the scale of another module."""
    return _SCALE in stored and stored[_SCALE] != weight.removesuffix(".weight") + _SCALE


def part_with_shared_scale(tensors: WeightTensors) -> QuantizedWeight:
    """Describes one part, or raises if its tensors do not fit."""
    shape, dtype = tensors.info("", FP8, 2)
    operands: dict[Role, Operand] = {
        "qdata": tensors.grid("", shape, [ELEMENT], [dtype]),
        "scale": tensors.grid(_SCALE, shape, [TENSOR], FLOATS),
    }
    return QuantizedWeight(tensors.name, shape, operands, shares_scale=True)
